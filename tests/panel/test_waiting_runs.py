import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from support.controls import press
from support.workshop import wait_for

from workshop import Workshop
from workshop.journal import Entry

expect = pytest.importorskip("playwright.sync_api").expect

CHAT = """
local talk = messages.new()
while true do
  local text, available = user_input()
  if not available then return end
  print('%s ' .. text)
  models.loop(talk:user(text))
end
"""


async def reload(run):
    async with Workshop() as shop:
        await (await shop.attach(run)).reload()


def test_a_run_with_no_process_is_approved_and_answered(workshop, page, panel):
    workshop.agent("""
        tools.call('bash', { command = 'echo once >> made' })
        return ui.ask('Ship <b>it</b>?', { choices = { 'ship', 'hold' } }) .. ui.ask('Why?')
    """)
    assert workshop("run", "test", "--park").code == 3
    page.goto(panel.url)
    page.get_by_role("link", name="needs approval").click()
    expect(page.get_by_label("Approval")).to_contain_text("echo once >> made")
    press(page, "Allow once")
    expect(page.get_by_label("Question")).to_contain_text("Ship <b>it</b>?")
    press(page, "hold")
    page.get_by_label("Your answer").fill(" for now")
    page.get_by_label("Your answer").press("Enter")
    expect(page.locator(".result")).to_contain_text("hold for now")
    expect(page.locator(".message").first).to_contain_text("Ship <b>it</b>?")
    assert (workshop.project / "made").read_text() == "once\n"


def test_a_live_question_is_answered_here_or_elsewhere(workshop, page, panel):
    workshop.agent("return ui.ask('One?', { choices = { 'a', 'b' } }) .. ui.ask('Two?')")
    run = panel.run("test")
    page.goto(f"{panel.url}#/run/{run}")
    press(page, "b")
    expect(page.get_by_label("Question")).to_contain_text("Two?")
    assert "blank" in panel.http.post(f"runs/{run}/post", json={"kind": "answer", "text": " "}).text
    assert workshop("answer", run, "ee").code == 0
    expect(page.locator(".result")).to_contain_text("bee")
    expect(page.get_by_label("Question")).to_have_count(0)


def test_a_message_wakes_a_chat_and_the_page_follows_a_reload(workshop, page, panel):
    workshop.configure("[limits]\ndetached_idle_seconds = 2")
    workshop.agent(CHAT % "old")
    run = panel.run("test", text="one")
    wait_for(lambda: panel.get(f"runs/{run}")["status"] == "waiting")
    page.goto(f"{panel.url}#/run/{run}")
    page.get_by_label("Message").fill("two")
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".turn").last).to_contain_text("echo: two")

    workshop.agent(CHAT % "new")
    with ThreadPoolExecutor() as pool:  # Playwright has this thread's loop.
        pool.submit(asyncio.run, reload(run)).result()
    expect(page.locator(".notice", has_text="Reloaded")).to_have_count(1)
    expect(page.locator(".printed")).to_have_text(["new one", "new two"])
    expect(page.locator(".message p")).to_have_text(["one", "two"])


def test_a_run_with_no_process_shows_its_cost_and_what_it_waits_for(workshop, page, panel):
    workshop.configure(
        "price = { input = 1000, output = 2000 }\n[limits]\ndetached_idle_seconds = 2"
    )
    workshop.agent("models.infer('Hi') ui.ask('Go on?') return user_input()")
    run = panel.run("test")
    panel.post(f"runs/{run}/post", kind="queue", text="for later")
    wait_for(lambda: panel.get(f"runs/{run}")["status"] == "waiting")
    page.goto(f"{panel.url}#/run/{run}")
    expect(page.locator(".waiting")).to_have_text("queuedfor later")
    expect(page.locator(".bar .facts")).to_contain_text("$0.02")

    with contextlib.closing(workshop.journal()) as journal:
        record = journal.find(run)
        for number in range(100):
            later = replace(record, id=f"{number:012}", status="completed", updated=time.time())
            journal.create(later, [])
        assert panel.get("runs")["runs"][100]["id"] == run
        record.status = "queued"  # Only a shared journal would do this by itself.
        seq = journal.last_seq(run) + 1
        journal.append(record, [Entry(seq, "untaken", 0, "0", time.time(), "{}")])
    page.reload()
    expect(page.locator(".bar .facts")).to_contain_text("waiting for a worker")
    press(page, "Cancel run")
    expect(page.locator(".bar .status")).to_have_text("cancelled")


def test_a_spent_budget_is_raised_from_the_page(workshop, page, panel):
    workshop.agent("models.infer('One') return models.infer('Two')")
    assert workshop("run", "test", "-n", "mine", "--budget", "15").code == 1
    page.goto(f"{panel.url}#/run/mine")
    press(page, "Raise the budget to 30 tokens and resume")
    expect(page.locator(".result")).to_contain_text("echo: Two")


def test_a_question_with_choices_can_take_another_answer(workshop, page, panel):
    workshop.agent("return 'took ' .. ui.ask('Which?', { choices = { 'red' }, other = true })")
    assert "choices: red, or your own answer" in workshop("run", "test").err
    page.goto(panel.url)
    page.get_by_role("link", name="needs an answer").click()
    expect(page.get_by_role("button", name="red", exact=True)).to_be_visible()
    page.get_by_label("Your answer").fill("teal")
    page.get_by_label("Your answer").press("Enter")
    expect(page.locator(".result")).to_contain_text("took teal")
