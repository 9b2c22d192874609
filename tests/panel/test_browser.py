import json
import re

import pytest
from support.controls import press, say
from support.server import Say
from support.workshop import wait_for

expect = pytest.importorskip("playwright.sync_api").expect

CONCLUDE = json.dumps({"action": "conclude", "assessment": "Tabs have it.", "focus": ""})


def test_a_debate_outlives_its_page_and_its_server(context, page, panel, server):
    server.models |= {"b": 32768}
    server.script("Tabs **adapt**.", Say("Spaces are the sa", hang=True))
    page.goto(panel.url)
    page.get_by_role("link", name="debate").click()
    page.get_by_label("topic").fill("Tabs or spaces")
    page.get_by_label("challenger").select_option("lab/b")
    page.get_by_role("button", name="Start").dblclick()
    expect(page.locator(".turn strong")).to_have_text("adapt")
    page.close()

    page = context.new_page()
    page.goto(panel.url)
    page.get_by_role("link", name="Tabs or spaces").click()
    expect(page.locator(".turn").last).to_contain_text("Spaces are the sa")
    assert [request.model for request in server.requests] == ["m", "b"]
    page.get_by_role("button", name="Prompt").first.click()
    sent = [message["content"] for message in server.requests[0].body["messages"]]
    expect(page.locator("dialog section pre").first).to_have_text(sent[0])
    expect(page.get_by_role("dialog")).to_contain_text("10 in · 5 out")
    page.keyboard.press("Escape")
    press(page, "Cancel run")
    expect(page.locator(".turn").last).to_contain_text("not accepted")
    expect(page.locator(".bar .status")).to_have_text("cancelled")

    panel.stop()
    panel.start()
    server.script("Spaces line up.", CONCLUDE)
    page.goto(panel.url + page.url[page.url.index("#") :])
    press(page, "Resume")
    expect(page.locator(".result")).to_contain_text('"stopped_by": "condition"')
    page.reload()
    speakers = ["advocate", "challenger", "challenger", "chair"]
    expect(page.locator(".turn:visible > header b")).to_have_text(speakers)
    page.get_by_role("button", name="Prompt").last.click()
    expect(page.get_by_role("dialog")).to_contain_text("You chair a debate")
    assert "Spaces are the sa" not in json.dumps(server.requests[-1].body)
    assert (len(panel.get("runs")["runs"]), len(server.requests)) == (1, 4)


def test_a_chat_streams_stops_switches_and_forks(page, panel, server):
    server.models |= {"b": 32768}
    markup = "<img src=x onerror=alert(1)> ![cat](http://127.0.0.1/cat) [go](javascript:alert(1))"
    server.script(Say(f"# Plan\n\n{markup}\n\n- one", chunks=9, chunk_delay=0.02, hang=True))
    page.goto(f"{panel.url}#/run/{panel.run('chat')}")
    say(page, "<b>first</b>")
    expect(page.locator(".turn li")).to_have_text("one")
    expect(page.locator(".turn h1")).to_have_text("Plan")
    expect(page.locator("main img, .message p b, a[href^=javascript]")).to_have_count(0)
    say(page, "later", "Alt+Enter")
    expect(page.locator(".waiting")).to_have_text("queuedlater")
    page.keyboard.press("Escape")
    expect(page.locator(".turn mark")).to_have_text("stopped")
    expect(page.get_by_label("Message")).to_have_value("later")

    page.get_by_label("Model").select_option("lab/b")
    expect(page.locator(".notice")).to_have_text("Model: lab/b")
    press(page, "Send")
    expect(page.locator(".turn").last).to_contain_text("echo: later")
    assert server.requests[-1].model == "b"

    page.get_by_role("button", name="Fork here").last.click()
    expect(page.get_by_role("link", name="forked from")).to_be_visible()
    expect(page.locator(".message p")).to_have_text(["<b>first</b>"])
    expect(page.get_by_label("Message")).to_have_value("later")
    page.get_by_label("Search runs").fill("later")
    expect(page.locator("#runs li")).to_have_count(1)
    page.get_by_text("More").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Markdown").click()
    assert "Plan" in download.value.path().read_text()


def test_approving_and_steering_on_a_phone(page, panel, server, workshop):
    server.script(Say(calls=[("write", {"path": "a.txt", "content": "wide " * 99})]), "Written.")
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(f"{panel.url}#/run/{panel.run('coder', text='Write it')}")
    expect(page.get_by_label("Approval")).to_contain_text("a.txt")
    assert not (workshop.project / "a.txt").exists()
    assert page.locator("main").evaluate("it => it.scrollWidth") == 375
    expect(page.get_by_role("button", name="Steer")).to_be_in_viewport(ratio=1)
    say(page, "and be brief")
    expect(page.locator(".waiting")).to_contain_text("and be brief")
    press(page, "Allow once")
    expect(page.locator(".turn").last).to_contain_text("Written.")
    expect(page.locator(".tool summary")).to_have_text("writea.txtdone")
    assert "and be brief" in server.requests[-1].last
    assert (workshop.project / "a.txt").exists()
    press(page, "Runs")
    expect(page.get_by_role("link", name="Write it")).to_be_visible()


def test_the_keyboard_meets_no_surprises(page, panel, server):
    server.models |= {"b": 32768, "c": 32768}
    server.script(Say(calls=[("bash", {"command": "true\n" * 60 + "echo last"})]))
    page.goto(f"{panel.url}#/run/{panel.run('coder', text='Go')}")
    expect(page.locator("nav .status")).to_have_text("needs approval")
    expect(page.locator(".bar .status")).to_have_text("needs approval")
    expect(page.locator(".approval .more")).to_be_visible()
    page.locator(".approval pre").evaluate("it => it.scrollTop = it.scrollHeight")
    expect(page.locator(".approval .more")).to_be_hidden()
    page.get_by_text("More", exact=True).click()
    page.get_by_role("button", name="Prompt").press("Escape")
    expect(page.locator(".menu[open]")).to_have_count(0)
    for key in ("End", "Escape"):
        page.get_by_label("Model").press(key)
    expect(page.get_by_label("Model")).to_have_value("lab/m")
    assert panel.get("runs")["runs"][0]["waits_for"] == "approval"
    page.get_by_role("button", name="Prompt").press("Escape")
    expect(page.locator("nav .status")).to_have_text("your turn")
    expect(page.locator(".bar .status")).to_have_text("your turn")

    say(page, "/compct")
    expect(page.locator(".alert")).to_contain_text("There is no command /compct")
    expect(page.get_by_label("Message")).to_have_value("/compct")
    expect(page.get_by_label("Model").locator("option", has_text="lab/c")).to_have_count(1)
    for key in ("End", "ArrowUp", "Tab"):
        page.get_by_label("Model").press(key)
    expect(page.locator(".notice")).to_have_text(["Model: lab/c"])
    assert len(server.requests) == 1


def test_a_double_click_approves_one_command(page, panel, workshop):
    workshop.agent("""
        tools.add('bash')
        for _, name in ipairs{ 'one', 'two' } do tools.call('bash', { command = '> ' .. name }) end
    """)
    page.goto(f"{panel.url}#/run/{panel.run('test')}")
    expect(page.get_by_role("button", name="Allow once")).to_be_enabled()
    page.evaluate("""() => new MutationObserver(() => {
        if (document.querySelector('.approval')?.textContent.includes('two'))
          document.querySelector('.approval button').click();
    }).observe(document.querySelector('footer'), { childList: true, subtree: true })""")
    press(page, "Allow once")
    expect(page.get_by_label("Approval")).to_contain_text("two")
    page.evaluate("document.querySelector('.approval button').remove()")
    press(page, "Refuse")
    expect(page.locator(".bar .status")).to_have_text("failed")
    assert (workshop.project / "one").exists() and not (workshop.project / "two").exists()


def test_a_failed_chair_is_read_and_replaced(page, panel, server):
    server.models |= {"bad": 32768, "good": 32768}
    server.respond = lambda request: CONCLUDE if request.model == "good" else "Words."
    page.goto(f"{panel.url}#/run/{panel.run('debate', text='Tabs', roles={'chair': 'lab/bad'})}")
    failed = page.locator("[data-kind=round_failed]")
    expect(failed.locator("header small")).to_have_text("lab/bad")
    failed.get_by_role("button", name="Prompt").click()
    expect(page.get_by_role("dialog")).to_contain_text("You chair a debate")
    page.keyboard.press("Escape")
    page.get_by_label("chair").select_option("lab/good")
    expect(page.get_by_label("Message")).to_be_hidden()
    press(page, "Resume")
    expect(page.locator(".result")).to_contain_text('"stopped_by": "condition"')


def test_a_start_whose_reply_is_lost_is_retried_as_one_run(page, panel):
    page.goto(f"{panel.url}#/start/chat")
    page.route("**/api/runs", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    press(page, "Start")
    expect(page).to_have_url(re.compile("#/run/"))
    assert len(panel.get("runs")["runs"]) == 1


def test_a_long_run_opens_at_its_end_and_pages_back(page, panel, workshop):
    workshop.agent("for n = 1, 200 do ui.say('counter', 'n' .. n) end")
    run = panel.run("test")
    wait_for(lambda: panel.get(f"runs/{run}")["ending"])
    page.goto(f"{panel.url}#/run/{run}")
    expect(page.get_by_text("n200")).to_be_in_viewport()
    for _ in range(3):
        expect(page.get_by_text("Earlier turns are not shown.")).to_be_visible()
        with page.expect_response("**/events?before=*"):
            press(page, "Show earlier")
    expect(page.locator(".turn .prose")).to_have_text([f"n{n}" for n in range(1, 201)])
    expect(page.locator(".earlier")).to_be_empty()
    press(page, "↓ Latest")
    expect(page.get_by_text("n200")).to_be_in_viewport()


def test_an_agent_is_made_checked_and_saved(page, panel, server, workshop):
    page.goto(f"{panel.url}#/new")
    expect(page.get_by_label("Name")).to_be_focused()
    page.keyboard.type("helper\n")
    expect(page.get_by_text("No faults")).to_be_visible()
    good = page.get_by_label("Source").input_value()
    page.get_by_label("Source").fill(good.replace("while true do", "while true od"))
    line = good.splitlines().index("while true do") + 1
    expect(page.locator(".gutter .faulty")).to_have_text(str(line))
    expect(page.locator(".faults")).to_contain_text(f"Line {line}")
    page.get_by_label("Source").fill(good.replace("concise", "cheerful"))
    page.keyboard.press("Control+s")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert "cheerful" in (workshop.project / "agents/helper.md").read_text()
    page.get_by_label("Source").fill(good.replace("concise", "patient"))
    page.get_by_role("link", name="Run", exact=True).click()
    page.wait_for_url("**/start/helper")
    assert "patient" in (workshop.project / "agents/helper.md").read_text()
    assert server.requests == []


def test_a_page_notices_a_crash_and_a_resume_from_elsewhere(page, panel, server, workshop):
    server.script(Say("Half a", hang=True), "A whole reply.")
    process = workshop.start("run", "chat", "Hello", "-n", "mine")
    wait_for(lambda: server.hanging)
    page.goto(f"{panel.url}#/run/mine")
    expect(page.locator(".turn")).to_contain_text("Half a")
    process.kill()
    expect(page.locator(".bar .status")).to_have_text("interrupted")
    assert workshop("resume", "mine").code == 0
    expect(page.locator(".turn .prose")).to_have_text(["A whole reply."])
    expect(page.locator(".bar .status")).to_have_text("completed")
    expect(page.get_by_placeholder("Resume with a message")).to_be_visible()
    say(page, "And more")
    expect(page.locator(".turn").last).to_contain_text("echo: And more")


def test_files_go_with_the_next_message_and_stay_if_it_is_refused(page, panel, server):
    def attach(**files):
        with page.expect_file_chooser() as chooser:
            press(page, "Attach")
        given = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
        chooser.value.set_files(given)

    page.goto(f"{panel.url}#/run/{panel.run('chat')}")
    attach(notes="café".encode(), blob=b"\0\1", shot=b"\x89PNG\r\n\x1a\n")
    say(page, "look")
    expect(page.locator(".alert span")).to_have_text(re.compile("^blob is neither text nor"))
    press(page, "Remove blob")
    page.keyboard.press("Enter")
    expect(page.locator(".turn").last).to_contain_text("echo: look")
    assert '<file name="notes">\ncafé\n</file>' in server.requests[-1].last
    assert server.requests[-1].messages[-1]["images"]

    press(page, "Cancel run")
    expect(page.locator(".bar .status")).to_have_text("cancelled")
    page.get_by_placeholder("Resume with a message").evaluate("""box => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File(["pasted"], "more.txt"));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }""")
    say(page, "again")
    expect(page.locator(".turn").last).to_contain_text("echo: again")
    assert server.requests[-1].last == 'again\n\n<file name="more.txt">\npasted\n</file>'


def test_an_output_file_is_shown_and_offered(page, panel, workshop):
    front = "output: {path: out/résumé.md, description: A report}"
    workshop.agent(
        "store.write('out/résumé.md', '**Done** <b>') return '**Done** <b>'", front=front
    )
    page.goto(panel.url)
    page.get_by_role("link", name="test").click()
    press(page, "Start")
    expect(page.locator(".result strong")).to_have_text("Done")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == "**Done** <b>"


def test_an_agents_module_is_opened_checked_and_saved(page, panel, workshop):
    workshop.agent("return require 'shop.word'")
    module = workshop.write("agents/lib/shop/word.lua", "--\nreturn stor.read('a')\n")
    page.goto(f"{panel.url}#/edit/test")
    expect(page.locator(".faults")).to_contain_text("agents/lib/shop/word.lua:2")
    expect(page.locator(".gutter .faulty")).to_have_count(0)
    page.get_by_role("link", name="shop.word", exact=True).click()
    expect(page.locator(".gutter .faulty")).to_have_text("2")
    page.get_by_label("Source").fill("return require 'csv'\n")
    expect(page.get_by_text("No faults")).to_be_visible()
    page.keyboard.press("Control+s")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert module.read_text() == "return require 'csv'\n"
