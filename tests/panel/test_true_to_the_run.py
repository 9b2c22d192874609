"""The page shows what really happened, gives back all that was attached, and keeps the focus."""

import csv
import io
import json
import re

import pytest
from PIL import Image
from support.controls import press, say
from support.server import Fail, Say
from support.workshop import wait_for

expect = pytest.importorskip("playwright.sync_api").expect

PHONE = {"width": 390, "height": 740}
CHAT = """
local talk = messages.new():system('Be %s.')
while true do
  local text, available = user_input()
  if not available then return end
  pcall(models.loop, talk:user(text))
end
"""


def attach(page, **texts):
    """Attach these text files, and shot.png."""
    picture = io.BytesIO()
    Image.new("RGB", (30, 20), "teal").save(picture, "PNG")
    files = {f"{name}.txt": text.encode() for name, text in texts.items()}
    files["shot.png"] = picture.getvalue()
    chosen = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    with page.expect_file_chooser() as chooser:
        press(page, "Attach")
    chooser.value.set_files(chosen)


def contents(messages):
    return [message["content"] for message in messages]


def test_a_reloaded_chat_and_its_fork_show_what_was_sent(page, panel, server, workshop):
    workshop.agent(CHAT % "brief")
    run = panel.run("test", text="one")
    page.goto(f"{panel.url}#/run/{run}")
    expect(page.locator(".turn")).to_contain_text("echo: one")
    server.script("**Two** it is.", Fail(400, "not now"))
    for manner, message in (("merry", "two"), ("stern", "three")):
        workshop.agent(CHAT % manner)
        with page.expect_response("**/events"):
            panel.post(f"runs/{run}/post", kind="reload")
        panel.post(f"runs/{run}/post", kind="queue", text=message)
        expect(page.locator(".turn").last).to_contain_text(re.compile("Two|not now"))
    expect(page.locator("[data-kind=round_failed]")).to_be_visible()
    sent = [contents(request.messages) for request in server.requests]
    assert [messages[0] for messages in sent] == ["Be brief.", "Be merry.", "Be stern."]

    def shown(run):
        listed = json.loads(workshop("show", run, "--prompts", "--json").out)
        return [contents(prompt["messages"]) for prompt in listed]

    def check_first_prompt(expected, note):
        page.get_by_role("button", name="Prompt").first.click()
        expect(page.locator(".sent > p")).to_contain_text(note)
        expect(page.locator(".sent section pre")).to_have_text(expected)
        press(page, "Close")

    assert shown(run) == sent
    check_first_prompt(sent[0], "sent before")

    page.get_by_role("button", name="Fork here").last.click()
    expect(page.get_by_label("Message")).to_have_value("three")
    fork = page.url.rpartition("/")[2]
    assert shown(fork) == sent[:2]
    check_first_prompt(sent[0], "sent before")

    press(page, "Branches")
    expect(page.locator(".branches b")).to_have_text(["three", "two"])
    expect(page.locator(".branches p")).to_have_text([re.compile("not now"), "Two it is."])

    panel.post(f"runs/{run}/cancel")
    assert workshop("forget", run).code == 0
    check_first_prompt([], "has been erased")


def test_a_run_shows_its_own_code_and_no_edit_is_lost(context, page, panel, workshop):
    file = workshop.agent("local parts = { 'all', 'done' }\nreturn table.concatenate(parts, ' ')")
    old = file.read_text()
    line = old[: old.index("concatenate")].count("\n") + 1
    run = panel.run("test")
    wait_for(lambda: panel.get(f"runs/{run}")["ending"])
    file.write_text(today := old.replace("local parts", "-- One.\n-- Two.\nlocal parts"))
    page.goto(f"{panel.url}#/run/{run}")
    press(page, "Code")
    expect(page.locator(".changed")).to_contain_text("has changed since the run read it")
    expect(page.locator(".copy .prose")).to_contain_text("+-- Two.")
    expect(page.locator(".copy .lines")).not_to_contain_text("Two")
    expect(page.locator(".cited")).to_contain_text(f"{line}return table.concatenate")

    page.get_by_role("link", name=f"Edit line {line}").click()
    box = page.get_by_label("Source")
    expect(box).to_be_focused()
    expect(page.locator(".changed")).to_contain_text(f"is now line {line + 2}")
    assert box.evaluate("it => it.value.slice(it.selectionStart)").startswith("return table")

    page.on("dialog", lambda dialog: dialog.accept())
    box.fill(today + "A slip.")
    press(page, "Discard")
    expect(box).to_have_value(today)

    second = context.new_page()
    second.set_viewport_size(PHONE)
    second.goto(f"{panel.url}#/edit/test")
    expect(second.get_by_label("Source")).to_have_value(today)
    box.fill(fixed := today.replace("concatenate", "concat"))
    second.get_by_label("Source").fill(today.replace("local", "locale"))
    second.get_by_role("link", name="Run", exact=True).click()
    expect(second.locator(".alert")).to_contain_text("Fix this first")
    second.get_by_role("button", name="Save").click(trial=True)  # Nothing covers it.
    second.get_by_label("Source").fill(today)
    expect(second.locator(".alert")).to_have_count(0)
    press(second, "Save")
    expect(second.get_by_text("Saved", exact=True)).to_be_visible()
    second.close()

    page.reload()
    expect(box).to_have_value(fixed)
    press(page, "Code")
    press(page, "Resume with today's file")
    expect(page.locator(".result")).to_contain_text("all done")
    assert file.read_text() == fixed

    file.unlink()
    page.reload()
    press(page, "Code")
    expect(page.locator(".copy .lines")).to_contain_text("table.concat(parts")


def test_attachments_come_back_as_they_were_and_are_sent_once(page, panel, server, workshop):
    workshop.agent(CHAT % "brief")
    server.script(Say("Let me see", hang=True), Say("Let me see", hang=True))
    run = panel.run("test", text="first")
    page.goto(f"{panel.url}#/run/{run}")
    expect(page.locator(".turn")).to_contain_text("Let me see")
    box, waiting = page.get_by_label("Message"), page.locator(".waiting li")

    def check_box(text):
        expect(box).to_have_value(text)
        expect(page.locator(".attached span")).to_have_text(["log.txt", "shot.png"])

    attach(page, log="a <b> line")
    say(page, "look", "Alt+Enter")
    expect(waiting).to_have_text(["queuedlooklog.txtshot.png"])
    say(page, "closely", "Alt+Enter")
    expect(waiting).to_have_count(2)
    press(page, "Cancel run")
    check_box("look\nclosely")
    page.reload()
    check_box("look\nclosely")
    expect(box).to_be_focused()

    box.press("Enter")  # The cancelled round is asked again first, and hangs again.
    expect(page.locator(".turn")).to_contain_text("Let me see")
    expect(waiting).to_have_text([re.compile(r"queuedlook\scloselylog.txtshot.png")])
    server.script(Fail(400, "not now"))
    press(page, "Stop")
    expect(page.locator("[data-kind=round_failed]")).to_contain_text("not now")
    expect(waiting).to_have_count(0)
    expect(page.locator(".message")).to_have_count(2)
    sent = server.requests[-1].messages[-1]
    assert sent["content"].startswith('look\nclosely\n\n<file name="log.txt">\na <b> line\n</file>')
    assert sent["images"]

    press(page, "Take it back")
    check_box("look\nclosely")
    box.press("Enter")
    expect(page.locator(".turn").last).to_contain_text("echo: look")
    assert server.requests[-1].messages[-1] == sent
    page.get_by_role("button", name="Fork here").last.click()
    check_box("look\nclosely")

    server.script(Say("Hmm", hang=True))
    box.press("Enter")
    expect(page.locator(".turn").last).to_contain_text("Hmm")
    attach(page, log="more")
    say(page, "and this")
    expect(waiting).to_contain_text(["steering"])
    press(page, "Stop")
    check_box("and this")

    second = page.context.new_page()  # It shows the same draft, and then sends another.
    second.goto(page.url)
    expect(second.get_by_label("Message")).to_have_value("and this")
    box.fill("and this too")
    say(second, "from elsewhere")
    expect(second.locator(".message").last).to_contain_text("from elsewhere")
    page.reload()
    expect(box).to_have_value("and this too")


def test_a_picture_that_was_queued_outlives_a_kill(page, panel, server, workshop):
    workshop.agent(CHAT % "brief")
    server.script(Say("Let me see", hang=True))
    process = workshop.start("run", "test", "first", "-n", "doomed")
    wait_for(lambda: server.requests)
    page.goto(f"{panel.url}#/run/doomed")
    expect(page.locator(".turn")).to_contain_text("Let me see")
    attach(page)
    say(page, "look", "Alt+Enter")
    expect(page.locator(".waiting li")).to_contain_text("shot.png")
    process.kill()
    workshop.finish(process)
    expect(page.locator(".doing")).to_have_text("The agent never got this")
    expect(page.locator(".attached span")).to_have_text(["shot.png"])
    press(page, "Send")
    expect(page.locator(".turn").last).to_contain_text("echo: look")
    assert server.requests[-1].messages[-1]["images"]
    expect(page.locator(".message")).to_have_count(2)
    expect(page.locator(".warning")).to_have_count(0)


def test_a_row_is_found_and_resumed_and_its_batch_follows(page, panel, server, workshop):
    workshop.agent("return models.infer(args)")
    topics = ["owls", "", "moths", *(f"topic {at}" for at in range(50))]
    workshop.write("rows.csv", "id,topic\n" + "".join(f"1{topic},{topic}\n" for topic in topics))
    failing = {"owls", "moths"}
    server.respond = lambda request: Fail(400, "not now") if request.last in failing else "fine"
    workshop("batch", "test", "rows.csv", "-o", "out.csv", "--text", "topic")
    failing.clear()
    page.goto(panel.url)
    page.get_by_label("Search runs").fill("owls")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("owls")
    press(page, "Resume")
    expect(page.locator(".result")).to_contain_text("fine")

    page.get_by_role("link", name="its batch").click()
    expect(page.locator(".figures")).to_contain_text("53/53 rows, 2 failed")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    with download.value.path().open(encoding="utf-8-sig") as output:
        assert [row["result"] for row in csv.DictReader(output)] == ["fine", "", "", *["fine"] * 50]
    assert len(server.requests) == 53  # The other failed row was left alone.

    for name, then in (("Next", "Previous"), ("First", "Next")):
        # A poll that overtakes the turn of the page must not cost the focus.
        page.evaluate("addEventListener('click', () => dispatchEvent(new Event('runs')))")
        page.get_by_role("button", name=name).press("Enter")
        expect(page.get_by_role("button", name=then)).to_be_focused()


def test_a_server_of_ones_own_is_added_and_reopens_with_its_model(page, panel, server, workshop):
    server.models |= {"second": 1000}
    page.goto(f"{panel.url}#/models")
    page.get_by_text("Another server").click()
    page.get_by_label("Name").fill("OpenAI")
    page.get_by_label("Its address").fill(f"{server.url}/old")
    press(page, "Add the server")
    expect(page.locator(".alert")).to_contain_text("built-in provider")
    page.get_by_label("Name").fill("Home")
    press(page, "Add the server")
    model = page.get_by_label("Model", exact=True)
    page.get_by_label("Address", exact=True).fill(address := f"{server.url}/v1")
    press(page, "Connect")
    expect(page.locator(".alert")).to_contain_text("Saved the address")
    expect(model).to_have_value("home/m")
    model.fill("second")
    press(page, "Use this model")
    expect(page.locator(".alert")).to_contain_text("Saved home/second")
    page.get_by_text("in use").click()
    expect(model).to_have_value("home/second")
    expect(page.get_by_label("Address", exact=True)).to_have_value(address)
    assert workshop("run", "chat", "hello").out.strip() == "echo: hello"
    assert server.requests[-1].model == "second"


def test_the_inbox_names_a_folder_and_takes_no_blank_answer(page, panel, workshop, tmp_path):
    file = workshop.agent("""
        local name = ui.ask('Which name?')
        return name .. select(2, pcall(tools.call, 'bash', { command = 'rm -r build' })).message
    """)
    (other := tmp_path / "other").mkdir()
    workshop.project = other  # The panel stays in the first folder.
    assert workshop("run", file, "-n", "far", "--park").code == 3
    page.goto(f"{panel.url}#/inbox")
    expect(page.locator(".folder code")).to_have_text(str(other.resolve()))
    answer = page.get_by_label("Your answer")
    for text in ("  ", "Ann"):
        answer.fill(text)
        answer.press("Enter")
    expect(page.get_by_role("button", name="Refuse")).to_be_enabled()
    expect(page.locator(".folder")).to_be_visible()
    page.get_by_placeholder("If you refuse").fill("not that")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    page.goto(f"{panel.url}#/run/far")
    expect(page.locator(".result")).to_contain_text(re.compile("Ann.*not that"))

    page.get_by_text("More", exact=True).press("Enter")
    with page.expect_download():
        page.get_by_role("link", name="Markdown").press("Enter")
    expect(page.get_by_text("More", exact=True)).to_be_focused()


def test_a_parked_chat_has_the_focus_and_a_dead_server_is_not_busy(page, panel, server, workshop):
    workshop.configure("[limits]\ndetached_idle_seconds = 1")
    workshop.agent(CHAT % "brief")
    run = panel.run("test")
    wait_for(lambda: panel.get(f"runs/{run}")["status"] == "waiting")
    page.goto(f"{panel.url}#/run/{run}")
    expect(page.get_by_label("Message")).to_be_focused()
    server.script(Say("Let me see", hang=True))
    say(page, "hello")
    expect(page.locator(".turn")).to_contain_text("Let me see")
    panel.stop()
    expect(page.locator(".bar .status")).to_have_text("not connected")
    expect(page.locator(".alert")).to_contain_text("does not answer")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    expect(page.locator("[data-kind=round_started]")).to_have_count(0)
    panel.start()  # so that it can cancel the run


def test_a_sub_agent_of_one_round_has_its_bar_and_no_error_has_a_flag(page, panel, workshop):
    workshop.agent("return models.infer('Inner')", name="helper")
    workshop.agent("agents.run('helper') models.infer('Outer') models.infer('Third')")
    workshop("run", "test", "-n", "spent", "--budget", "20")
    page.goto(f"{panel.url}#/run/spent")
    press(page, "Timeline")
    expect(page.locator(".timeline > header")).to_contain_text("30 tokens")
    expect(page.locator(".span[data-kind=round]:not([data-state=unfinished])")).to_have_count(2)
    expect(page.locator(".ending .fault")).to_contain_text("budget")
    expect(page.locator(".ending")).not_to_contain_text("--")


def test_two_tabs_keep_their_own_attachments(page, panel, server, workshop):
    workshop.agent(CHAT % "brief")
    page.goto(f"{panel.url}#/run/{panel.run('test', text='first')}")
    expect(page.locator(".turn")).to_contain_text("echo: first")

    def check(tab, text, *names):
        tab.wait_for_timeout(200)  # for the files to be stored
        tab.reload()
        expect(tab.get_by_label("Message")).to_have_value(text)
        expect(tab.locator(".attached span")).to_have_text(list(names))

    page.get_by_label("Message").fill("mine")
    attach(page, one="1")
    second = page.context.new_page()
    second.goto(page.url)
    check(second, "mine", "one.txt", "shot.png")
    press(second, "Remove one.txt")
    press(second, "Remove shot.png")
    attach(second, two="2")
    check(page, "mine", "one.txt", "shot.png")
    check(second, "mine", "two.txt", "shot.png")
    say(page, "sent")
    expect(page.locator(".turn").last).to_contain_text("echo: sent")
    assert "one.txt" in (sent := str(server.requests[-1].messages)) and "two.txt" not in sent
    check(second, "mine", "two.txt", "shot.png")


def test_a_prompt_has_only_what_reached_the_model(page, panel, server, workshop):
    workshop.agent("""
        tools.add('read')
        tools.add('ls')
        for _ = 1, 2 do models.loop(messages.new():user('Hi'), { temperature = 0.5, seed = 4 }) end
        models.loop(messages.new():user(string.rep('word ', 90000)))
    """)
    server.script(
        Fail(400, "Unsupported parameter: 'temperature' is not supported with this model."),
        Fail(400, "Invalid schema for function 'read': it is too deep."),
    )
    page.goto(f"{panel.url}#/run/{panel.run('test')}")
    expect(page.locator(".ending")).to_contain_text("does not fit")
    assert len(server.requests) == 4
    for at, request in enumerate(server.requests[2:]):
        page.get_by_role("button", name="Prompt").nth(at).click()
        expect(page.locator(".sent .warning")).to_contain_text("temperature, tools.read")
        tools, options, _ = map(json.loads, page.locator(".sent .fold pre").all_text_contents())
        assert tools == [tool["function"] for tool in request.body["tools"]]
        assert options == {"seed": request.body["seed"]} and "temperature" not in request.body
        press(page, "Close")
    page.get_by_role("button", name="Prompt").last.click()
    expect(page.locator(".sent")).to_contain_text("never sent")


def test_a_script_shows_the_message_that_it_began_with(page, panel, workshop):
    workshop.agent("return #args")
    Image.new("RGB", (30, 20), "teal").save(workshop.project / "shot.png")
    workshop.write("log.txt", "a line")
    typed = f"Count these.\n{'More words. ' * 20}Zebra."
    workshop("run", "test", typed, "-a", "log.txt", "-a", "shot.png", "-n", "count")
    page.goto(f"{panel.url}#/run/count")
    assert page.locator(".message > p").text_content() == typed
    expect(page.locator(".message pre")).to_have_text("a line")
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 30)
    exported = panel.http.get("runs/count/export/html").text
    assert "Zebra." in exported and "data:image/png" in exported
    assert [run["name"] for run in panel.get("runs?words=zebra")["runs"]] == ["count"]

    workshop.agent("return 1", front="input: {path: in.txt, description: The text}")
    page.goto(f"{panel.url}#/run/{panel.run('test', input='word ' * 5000)}")
    expect(page.get_by_label("Given")).to_contain_text("The start of 25,000 characters")


def test_a_command_and_a_file_of_tags_come_back_from_a_cancel(page, panel, server, workshop):
    workshop.write(".claude/commands/review.md", "Review $ARGUMENTS now.")
    server.models["other"] = 32768
    server.script(Say("Let me see", hang=True))
    page.goto(f"{panel.url}#/run/{panel.run('coder', text='first')}")
    expect(page.locator(".turn")).to_contain_text("Let me see")
    attach(page, pack=(pack := '<file name="a">\n1\n</file>\n\n<file2>\n2\n</file2>\n\nThe end'))
    say(page, "/review this")
    expect(page.locator(".waiting li")).to_have_text(["queued/review thispack.txtshot.png"])
    press(page, "Cancel run")
    expect(page.locator(".doing")).to_have_text("The agent never got this")
    expect(page.get_by_label("Message")).to_have_value("/review this")
    page.get_by_label("Model", exact=True).select_option("lab/other")
    press(page, "Send")
    expect(page.locator(".turn").last).to_contain_text("echo: Review this now.")
    expect(page.locator(".message > p")).to_have_text(["first", "Review this now."])
    assert page.locator(".message pre").all_text_contents() == [pack]
    sent = server.requests[-1]
    assert pack in sent.last and sent.messages[-1]["images"] and sent.model == "other"
    expect(page.locator(".warning")).to_have_count(0)


def test_an_unedited_file_is_not_changed_whatever_ends_its_lines(page, panel, workshop):
    workshop.write("agents/lib/old.lua", "-- An old Mac's.\rreturn {}\r")
    file = workshop.agent("require('old') return 1")
    file.write_bytes(file.read_bytes().rstrip().replace(b"\n", b"\r\n"))
    page.goto(f"{panel.url}#/run/{panel.run('test')}")
    expect(page.locator(".result")).to_be_visible()
    press(page, "Code")
    expect(page.get_by_label("Source")).to_have_value(re.compile("require"))
    page.get_by_role("link", name="old", exact=True).click()
    expect(page.get_by_label("Source")).to_have_value(re.compile("Mac"))
    expect(page.locator(".changed")).to_be_empty()


def test_a_table_that_is_wider_than_a_phone_says_so_at_its_edge(page, panel, server):
    server.script(f"|{'heading|' * 9}\n|{'-|' * 9}\n|{'cell|' * 9}")
    page.set_viewport_size(PHONE)
    page.goto(f"{panel.url}#/run/{panel.run('chat', text='A table')}")
    expect(page.locator(".bar .status")).to_have_text("your turn")
    table = page.locator(".turn table")

    def edge_brightness():
        picture = Image.open(io.BytesIO(table.screenshot())).convert("L")
        return picture.getpixel((picture.width - 2, 3))

    shaded = edge_brightness()
    table.evaluate("it => (it.scrollLeft = it.scrollWidth)")
    assert shaded < edge_brightness() - 10
