"""The pane beside a run: its code, its timeline, its changes to files and its branches."""

import re

import pytest
from support.controls import press, say
from support.server import Fail, Say
from support.turns import COMMIT, sh

from workshop import config

expect = pytest.importorskip("playwright.sync_api").expect

CHAT = """
tools.add('write')
local talk = messages.new():system('Be %s.')
while true do
  local text, available = user_input()
  if not available then return end
  pcall(models.loop, talk:user(text))
end
"""


def test_a_failure_is_traced_fixed_and_resumed_beside_the_run(page, panel, server, workshop):
    workshop.configure("price = { input = 1000, output = 2000 }")
    file = workshop.agent("""
        local function ask(topic) models.infer('About ' .. topic) end
        tasks.join{ tasks.spawn(ask, 'tides'), tasks.spawn(ask, 'moons') }
        return table.concatenate({ 'all', 'done' }, ' ')
    """)
    page.goto(f"{panel.url}#/run/{panel.run('test')}")
    expect(page.locator(".reuse")).to_contain_text("A resume reuses 2 rounds")

    press(page, "Timeline")
    expect(page.locator(".timeline > header")).to_contain_text("30 tokens$0.040")
    page.locator("[data-kind=round] summary").last.click()
    expect(page.locator(".cited")).to_contain_text("7local function ask")
    page.locator(".about").get_by_role("button", name="Prompt").click()
    expect(page.get_by_role("dialog")).to_contain_text("About moons")
    page.keyboard.press("Escape")
    press(page, "Edit line 7")
    box, selected = page.get_by_label("Source"), "it => it.value.slice(it.selectionStart)"
    expect(box).to_be_focused()
    assert box.evaluate(selected).startswith("local function ask")

    press(page, "Code")
    page.get_by_role("link", name="Edit line 9").click()
    expect(box).to_be_focused()
    assert box.evaluate(selected).startswith("return table.concatenate")
    box.fill(file.read_text().replace("concatenate", "concat"))
    press(page, "Save and reload")
    expect(page.locator(".result")).to_contain_text("all done")
    expect(page.locator(".notice", has_text="reused 2 rounds")).to_be_visible()
    assert len(server.requests) == 2


def test_an_approval_fits_beside_the_pane(page, panel, server, workshop):
    server.script(Say(calls=[("write", {"path": "notes.txt", "content": "A line.\n" * 30})]))
    page.set_viewport_size({"width": 1100, "height": 760})
    page.goto(f"{panel.url}#/run/{panel.run('coder', text='Take notes')}")
    press(page, "Timeline")
    for name in ("Allow once", "Refuse", "Steer"):
        expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)
    assert page.locator("footer > form").bounding_box()["height"] < 150


def test_a_chat_is_edited_live_and_its_turn_is_undone_with_its_files(page, panel, server, workshop):
    workshop.configure('[permissions]\nallow = ["write"]')
    (trusted := config.load().user_agents).mkdir(parents=True)  # Rules serve only such agents.
    file = workshop.agent(CHAT % "brief").rename(trusted / "test.md")
    notes = workshop.project / "notes.txt"
    page.goto(f"{panel.url}#/run/{panel.run('test', text='one')}")
    expect(page.locator(".turn")).to_contain_text("echo: one")
    press(page, "Code")
    box = page.get_by_label("Source")
    box.fill(file.read_text().replace("pcall(", "models.infer('More') pcall("))
    box.press("Control+Enter")
    expect(page.locator(".warning")).to_contain_text("Not reloaded")
    expect(box).not_to_have_attribute("aria-busy", "true")
    box.fill(file.read_text().replace("models.infer('More') ", "").replace("brief", "merry"))
    box.press("Control+Enter")
    expect(page.locator(".notice", has_text="Reloaded")).to_be_visible()
    expect(box).to_be_focused()

    def write(content):
        return Say(calls=[("write", {"path": "notes.txt", "content": content})])

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    server.script(write("first\n"), Fail(400, "not now"), write("second\n"), "Written.")
    say(page, "two")
    expect(page.locator("[data-kind=round_failed]")).to_contain_text("not now")
    said = [message["content"] for message in server.requests[1].messages]
    assert said == ["Be merry.", "one", "echo: one", "two"]
    press(page, "Retry")
    expect(page.locator(".plan.listing")).to_have_text("deletenotes.txt")
    press(page, "Yes, restore 1 file")
    expect(page.locator(".turn").last).to_contain_text("Written.")

    press(page, "Changes")
    expect(page.locator(".changes summary")).to_have_text("notes.txtadded+1")
    expect(page.locator(".changes pre")).to_contain_text("+second")
    notes.write_text("mine\n")
    press(page, "Undo this turn")
    expect(page.locator(".plan.listing")).to_contain_text("edited since")
    press(page, "Overwrite all even the 1 edited since")
    expect(page.locator(".alert")).to_contain_text("Restored 1 file")
    expect(page.get_by_label("Message")).to_have_value("two")
    assert not notes.exists()
    press(page, "Take back the restore")
    press(page, "Yes, restore 1 file")
    expect(page.locator(".alert")).to_contain_text("Restored 1 file")
    assert notes.read_text() == "mine\n"

    expect(page.locator("#runs li")).to_have_text([re.compile("3 branches")])
    press(page, "Branches")
    expect(page.locator(".branches b")).to_have_text(["two", "two", "one"])
    page.get_by_role("link", name="The original").click()
    expect(page.locator("[data-kind=round_failed]")).to_contain_text("not now")
    expect(page.locator(".branches [aria-current=true]")).to_contain_text("The original")


def test_an_undo_names_what_it_cannot_take_back(page, panel, server, workshop):
    sh(f"touch a; {COMMIT}")
    workshop.configure('[permissions]\nallow = ["bash"]')
    (trusted := config.load().user_agents).mkdir(parents=True)
    workshop.agent(CHAT.replace("'write'", "'bash'") % "brief").rename(trusted / "test.md")
    server.script(Say(calls=[("bash", {"command": "git branch side"})]), "Branched.")
    page.goto(f"{panel.url}#/run/{panel.run('test', text='go')}")
    expect(page.locator(".turn").last).to_contain_text("Branched.")
    press(page, "Changes")
    press(page, "Undo this turn")
    expect(page.locator(".warned")).to_contain_text("git's branches")
    press(page, "Go back")
    expect(page.get_by_label("Message")).to_have_value("go")
