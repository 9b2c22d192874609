"""What was typed or picked is kept, controls do what they say, and errors lead on."""

import io
import re

import pytest
from PIL import Image
from support.controls import press, say
from support.panel import Panel
from support.server import Fail, Say
from support.workshop import wait_for

expect = pytest.importorskip("playwright.sync_api").expect


def choose(page, control, folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    with page.expect_file_chooser() as chooser:
        press(page, control)
    chooser.value.set_files([folder / name for name in files])


def answer_dialog(page, act, text=None, accept=True):
    """Do something that opens a dialog, and return what the dialog asked."""
    asked = []

    def answer(dialog):
        asked.append(dialog.message)
        dialog.accept(text) if accept else dialog.dismiss()

    page.once("dialog", answer)
    with page.expect_event("dialog"):
        act()
    return asked[0]


def test_a_draft_is_kept_sent_once_and_tried_again(page, panel, server, tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (30, 20), "teal").save(picture, "PNG")
    page.goto(f"{panel.url}#/run/{panel.run('chat')}")
    choose(page, "Attach", tmp_path, {"log.txt": b"line\n" * 4000, "shot.png": picture.getvalue()})
    choose(page, "Attach", tmp_path, {"huge.txt": b"x" * 13 * 2**20})
    expect(page.locator(".alert")).to_contain_text("a message can carry 12 MiB")
    page.get_by_label("Message").fill("look")
    page.get_by_role("link", name="New run").click()
    page.go_back()
    page.reload()
    expect(page.locator(".attached span")).to_have_text(["log.txt", "shot.png"])

    server.script(Fail(400, "not today"), Fail(400, "nor now"))
    page.route("**/post", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "Send")
    expect(page.locator(".attached li")).to_have_count(2)
    expect(page.locator("[data-kind=round_failed]")).to_contain_text("not today")
    expect(page.locator(".alert")).to_have_count(0)
    with page.expect_response("**/post"):
        press(page, "Send")
    expect(page.locator(".message > p")).to_have_text(["look"])
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 30)
    assert page.locator(".message").bounding_box()["height"] < 300

    press(page, "Retry")
    expect(page.locator("[data-kind=round_failed]")).to_contain_text("nor now")
    assert len(server.requests) == 2
    assert server.requests[1].messages == server.requests[0].messages
    expect(
        page.locator("#runs li").filter(has_text="2 branches").locator(".excerpt")
    ).to_contain_text("look")
    press(page, "Take it back")
    expect(page.get_by_label("Message")).to_have_value(re.compile("^look"))
    expect(page.locator(".message")).to_have_count(0)
    statuses = sorted(run["status"] for run in panel.get("runs")["runs"])
    assert statuses == ["cancelled", "cancelled", "running"]


def test_a_debate_offers_only_what_it_does_and_keeps_what_it_never_took(page, panel, server):
    server.script(Say("Tabs", hang=True))
    run = panel.run("debate", args={"topic": "Tabs"})
    page.goto(f"{panel.url}#/run/{run}")
    expect(page.get_by_label("Given")).to_have_text("topicTabsrounds3")
    expect(page.locator(".turn")).to_contain_text("Tabs")
    expect(page.get_by_label("Model")).to_be_hidden()
    asked = answer_dialog(page, lambda: page.keyboard.press("Escape"), accept=False)
    assert "will end the run" in asked
    say(page, "think of Makefiles")
    expect(page.locator(".waiting")).to_contain_text("think of Makefiles")
    page.get_by_role("link", name="New run").click()
    expect(page.locator(".tiles")).to_be_visible()
    panel.post(f"runs/{run}/cancel")
    for visit in (page.go_back, page.reload):
        visit()
        expect(page.locator(".doing")).to_have_text("The agent never got this")
        expect(page.get_by_label("Message")).to_have_value("think of Makefiles")


def test_a_form_is_kept_and_each_run_shows_its_own(page, panel, server, workshop, tmp_path):
    server.models |= {"b": 32768}
    front = """
        store: agent
        args: {count: {type: integer}}
        input: {path: in.txt, description: The text}
        output: {path: out.txt, description: A copy}
    """
    workshop.agent(
        """
        store.write('out.txt', store.read('in.txt'))
        for n = 1, 70 do ui.say('counter', n == 2 and '新しいMacBookを買う' or 'n' .. n) end
        return { total = argv.count }
        """,
        front=front,
    )
    page.goto(f"{panel.url}#/start/test")
    page.get_by_label("count").fill("1e30")
    choose(page, "Choose a file", tmp_path, {"a.txt": b"first zebra"})
    page.get_by_label("Model").select_option("lab/b")
    page.get_by_role("link", name="Edit").click()
    expect(page.get_by_label("Source")).to_be_visible()
    page.go_back()
    page.reload()
    expect(page.get_by_label("in.txt")).to_have_value("first zebra")
    expect(page.get_by_label("Model")).to_have_value("lab/b")
    press(page, "Start")
    expect(page.locator(".alert span")).to_have_text(re.compile('whole number, not "1e30"$'))
    page.get_by_label("count").fill("7")
    press(page, "Start")
    expect(page.locator(".result dd")).to_have_text("7")

    second = panel.run("test", args={"count": 8}, input="second okapi")
    wait_for(lambda: panel.get(f"runs/{second}")["ending"])
    page.reload()
    expect(page.locator(".result").last).to_contain_text("first zebra")
    expect(page.locator(".bar").get_by_role("link", name="Download")).to_be_in_viewport()
    assert "second okapi" in panel.http.get(f"runs/{second}/export/md").text.split("given")[-1]
    assert [run["id"] for run in panel.get("runs?words=kapi")["runs"]] == [second]

    page.keyboard.press("Control+k")
    page.keyboard.type("macbook")
    page.locator(".excerpt", has_text="新しいMacBook").first.click()
    expect(page.locator(".found")).to_contain_text("MacBook")
    expect(page.locator(".found")).to_be_in_viewport()


def test_the_editor_strands_no_text(page, panel, workshop):
    file = workshop.agent("return argv.topci", front="args: {topic: {type: string}}")
    page.goto(f"{panel.url}#/edit/test")
    box = page.get_by_label("Source")
    expect(page.locator(".faults")).to_contain_text("topci")
    good = file.read_text().replace("topci", "topic")
    box.fill(good.replace("argv", "agrv"))
    page.get_by_role("link", name="Run", exact=True).click()
    expect(page.locator(".alert")).to_contain_text("agents/test.md:8")
    assert "agrv" in box.evaluate("it => it.value.slice(it.selectionStart, it.selectionEnd)")

    held = []
    page.route("**/agents/test", lambda route: held.append(route), times=1)
    for text in (good + "one", good + "two"):
        box.fill(text)
        box.press("Control+s")
    held[0].continue_()
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert file.read_text() == good + "two"

    box.fill(good + "mine")
    file.write_text(good + "theirs")
    answer_dialog(page, page.reload)
    press(page, "Save")
    press(page, "Overwrite it")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert file.read_text() == good + "mine"

    file.rename(file.with_name("moved.md"))
    box.fill(good + "later")
    answer_dialog(page, lambda: press(page, "Save as…"), "rescued")
    expect(page.locator("h1")).to_have_text("rescued")
    assert file.with_name("rescued.md").read_text() == good + "later"

    copy = file.with_name("chat.md")
    page.goto(f"{panel.url}#/edit/chat")
    expect(page.locator("h1")).to_have_text("chat")
    box.press("Control+s")
    built_in = box.input_value()
    box.fill(built_in + "more")
    assert not copy.exists()
    assert "hides the built-in" in answer_dialog(page, lambda: press(page, "Save"))
    assert "comes back" in answer_dialog(page, lambda: press(page, "Delete"))
    expect(box).to_have_value(built_in)
    assert not copy.exists()

    page.goto(f"{panel.url}#/new")
    page.get_by_label("Name").fill("coder")
    assert "built-in coder" in answer_dialog(page, lambda: press(page, "Create"), accept=False)
    assert not file.with_name("coder.md").exists()


def test_commands_refusals_and_a_failure_that_is_fixed(page, panel, server, workshop):
    script = """
        ui.note('An aside')
        models.infer('Hello')
        pcall(tools.call, 'bash', { command = 'ls' })
        local wait = '; until [ -e go ]; do sleep 0.1; done'
        local function echo(name) tools.call('bash', { command = 'echo ' .. name .. wait }) end
        tasks.join{ tasks.spawn(echo, 'ant'), tasks.spawn(echo, 'bee') }
        %s
    """
    workshop.agent(script % "error('oops')")
    page.goto(f"{panel.url}#/run/{panel.run('test')}")
    expect(page.locator(".note")).to_have_text("An aside")
    expect(page).to_have_title(re.compile(r"^\(1\) "))
    expect(page.locator(".meanings")).to_contain_text("every bash call")
    page.get_by_placeholder("If you refuse").fill("not that")
    page.reload()
    press(page, "Refuse")
    expect(page.locator(".tool").first).to_contain_text("not that")
    expect(page.locator(".tool small").first).to_have_text("refused")
    for name in ("ant", "bee"):
        expect(page.get_by_label("Approval")).to_contain_text(f"echo {name}")
        press(page, "Allow once")
    expect(page.locator(".tool[open] .output")).to_have_text(["ant", "bee"])
    workshop.write("go", "")

    expect(page.get_by_role("link", name="Edit line 13")).to_be_visible()
    workshop.agent(script % "return 'mended'")
    press(page, "Resume with today's file")
    press(page, "Refuse")  # A resume asks again for what was refused.
    expect(page.locator(".result")).to_contain_text("mended")
    assert len(server.requests) == 1


def test_what_is_picked_on_a_run_that_fails_in_view_is_kept(page, panel, workshop, server):
    server.models["other"] = 1000
    server.script("A draft.", Fail(400, "not today"))
    workshop.agent("models.infer('Draft') ui.ask('Go?', {choices = {'go'}}) models.infer('Go')")
    page.route("**/api/models", lambda route: route.abort(), times=1)
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/api/models")):
        page.goto(f"{panel.url}#/start/test")
    expect(page.locator("form > .fault")).to_contain_text("does not answer")
    press(page, "Start")
    page.get_by_label("Quiet rounds").check()
    press(page, "go")
    expect(page.locator(".ending")).to_contain_text("not today")
    page.get_by_label("Model", exact=True).select_option("lab/other")
    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("lab/other")
    expect(page.get_by_text("A draft.")).to_be_visible()


def test_a_long_question_fits_a_phone(page, panel, workshop):
    choices = ", ".join(f"'{'a choice of many words, ' * 6}{at}'" for at in range(20))
    workshop.agent(f"return ui.ask('Which?', {{choices = {{{choices}}}}})", "long-name-" * 6)
    page.set_viewport_size({"width": 390, "height": 600})
    page.goto(f"{panel.url}#/run/{panel.run('long-name-' * 6)}")
    expect(page.get_by_label("Question")).to_be_visible()
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=0.99)
    page.goto(f"{panel.url}#/inbox")
    expect(page.locator(".inbox .question")).to_be_visible()
    for part in ("main", ".question"):
        assert page.locator(part).evaluate("it => it.scrollWidth <= it.clientWidth")


def test_the_end_of_a_run_stays_in_view_when_its_box_goes(page, panel, workshop, server):
    server.script("A line.\n\n" * 60)
    workshop.agent("""
        models.loop(messages.new():user('Write'))
        ui.ask('Go?', {choices = {'go'}})
        error(string.rep('a long fault ', 100))
    """)
    page.goto(f"{panel.url}#/run/{panel.run('test')}")
    press(page, "go")
    expect(page.get_by_text("Run failed")).to_be_in_viewport()


def test_a_draft_outlives_a_server_that_was_given_no_port(page, panel, workshop):
    run = panel.run("chat")
    page.goto(f"{panel.url}#/run/{run}")
    page.get_by_label("Message").fill("half a thought")
    page.close()
    panel.stop()
    panel.port = 0
    panel.start()
    page = page.context.new_page()
    page.goto(f"{panel.url}#/run/{run}")
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    with Panel(workshop) as second:
        assert second.port != panel.port
