import base64
import os
import stat
import subprocess
import sys
import threading

import pytest
from support.server import Fail, Say
from support.terminal import (
    ALT_ENTER,
    CTRL_C,
    CTRL_D,
    CTRL_G,
    CTRL_J,
    CTRL_R,
    CTRL_U,
    DOWN,
    ENTER,
    ESC,
    TAB,
    UP,
    Terminal,
    said,
)
from support.workshop import wait_for

pytestmark = pytest.mark.slow


def test_a_turn_is_drawn_once_and_ctrl_d_leaves(chat, server):
    reply = "# Hi\n\nSome **bold**.\n\n```python\ndef f(): ...\n```"
    server.script(Say(reply, usage=(8000, 192)))
    chat.send("hello")
    chat.expect("↑8k ↓192 · 25% of 32.8k").expect("def f()").prompt()
    assert chat.cell("bold").bold
    assert chat.cell("def").fg != "default"
    chat.type(CTRL_D)
    assert chat.finish() == 0
    assert chat.text.split("\n")[3:-2] == [
        "› hello",
        "",
        "Hi",
        "",
        "Some bold.",
        "",
        "── python",
        "def f(): ...",
    ]


def test_a_reply_taller_than_the_window_reaches_the_scrollback_whole(chat, server):
    code = "".join(f"line_{n} = {n}\n" for n in range(120))
    server.script(Say(f"```python\n{code}```\nThe end.", chunks=40, chunk_delay=0.02))
    chat.send("go")
    chat.expect("The end.").prompt()
    assert [line.strip() for line in chat.lines if "line_" in line] == code.splitlines()
    assert chat.text.count("──\n") == 1


@pytest.mark.parametrize("key", [CTRL_C, ESC])
def test_stopping_keeps_the_chat_and_what_was_said(chat, server, key):
    server.script(Say("Once upon", hang=True))
    chat.send("a story")
    chat.expect("Once upon").type(key)
    chat.expect("Stopped.").prompt().send("go on")
    chat.expect("echo: go on")
    marked = "Once upon\n\n[The user stopped this reply here.]"
    assert said(server) == [("user", "a story"), ("assistant", marked), ("user", "go on")]


def test_ctrl_c_twice_cancels(chat):
    chat.type(CTRL_C)
    chat.expect("Ctrl-C again").type(CTRL_C)
    assert chat.finish() == 130


def test_ctrl_d_during_a_turn_stops_it_and_leaves(chat, server):
    server.script(Say("Once upon", hang=True))
    chat.send("a story")
    chat.expect("Once upon").type(CTRL_D)
    assert chat.finish() == 0


def test_ctrl_c_gets_out_of_an_endless_loop(workshop):
    workshop.agent("user_input() print('spinning') pcall(function() while true do end end)")
    with Terminal("run", "test") as terminal:
        terminal.prompt().send("go")
        terminal.expect("spinning").type(CTRL_C)
        assert terminal.finish() == 130


def test_text_typed_during_a_turn_is_pinned_and_comes_back_on_a_stop(chat, server):
    server.script(Say("Working", hang=True))
    chat.send("first")
    chat.expect("Working").type(f"later{ALT_ENTER}")
    chat.expect("queued: later").type(ESC)
    chat.prompt("later")
    assert "queued:" not in chat.text
    assert len(server.requests) == 1


def test_a_paste_is_one_editable_message(chat, server):
    chat.paste("one\r\ntwo\rthree")
    chat.expect("  three").send("!")
    chat.expect("echo: one")
    assert [request.last for request in server.requests] == ["one\ntwo\nthree!"]


def test_every_way_to_start_a_new_line(chat, server):
    chat.send(f"a{CTRL_J}b\\{ENTER}c\x1b[13;2ud\x1b[27;2;13~e")
    chat.expect("echo: a")
    assert said(server) == [("user", "a\nb\nc\nd\ne")]


def test_narrowing_the_window_redraws_only_the_input(chat):
    chat.send("hello")
    chat.expect("echo: hello").prompt().type("half typed")
    before = len(chat.prompt("half typed").raw)
    chat.resize(40)
    chat.until(lambda: "half typed" in chat.raw[before:])
    assert "hello" not in chat.raw[before:]
    assert chat.text.count("half typed") == chat.text.count("echo: hello") == 1


def test_nothing_is_written_while_idle(chat):
    chat.send("hello")
    chat.expect("echo: hello").prompt()
    for _ in range(4):  # the turn's last frames may come late
        before = chat.raw
        chat.read(1)
        if chat.raw == before:
            break
    assert chat.raw == before


def test_history_is_private_and_outlives_the_chat(chat, workshop):
    chat.send("remember me")
    chat.expect("echo: remember me").prompt().send("/quit")
    assert chat.finish() == 0
    (history,) = workshop.home.rglob("history")
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    with Terminal() as again:
        again.expect("lab/m").type(UP + UP)
        again.prompt("remember me").type(f"{CTRL_C}{CTRL_R}qui")
        again.expect("Search: qui").expect("› /quit")


def test_history_keeps_no_key_and_nothing_of_a_forgotten_run(workshop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-real-key-1")
    for name, text in (("kept", "use sk-the-real-key-1"), ("private", "xylophonic")):
        with Terminal("chat", "-n", name) as chat:
            chat.expect("lab/m").prompt().send(text)
            chat.expect("echo: ").prompt().send("/quit")
            assert chat.finish() == 0
    assert workshop("forget", "private").code == 0
    (history,) = workshop.home.rglob("history")
    assert [line for line in history.read_text().splitlines() if line[:1] == "+"] == [
        "+use [key]",
        "+/quit",
    ]


def test_the_editor_writes_the_message(workshop):
    script = workshop.write("ed.py", "import sys\nopen(sys.argv[1], 'a').write(' and more')")
    with Terminal(env={"EDITOR": f"{sys.executable} {script}"}) as terminal:
        terminal.prompt().type(f"draft{CTRL_G}")
        terminal.prompt("draft and more").type(ENTER)
        terminal.expect("echo: draft and more")


def test_the_model_menu_is_searched_and_counts_from_the_next_turn(chat, server):
    server.models.update({"big-one": 200_000, "big-two": 8192})
    chat.send("/model")
    chat.expect("→ lab/m").type("big")
    chat.expect("→ lab/big-one").type(DOWN + ENTER)
    chat.expect("chat · lab/big-two").send("hi")
    chat.expect("echo: hi")
    assert server.requests[-1].model == "big-two"


def test_enter_in_the_model_menu_waits_for_the_list(chat, server):
    entered = threading.Event()

    class Slow(dict):
        def items(self):
            entered.wait(15)
            return super().items()

    chat.send("hi")
    chat.expect("echo: hi").prompt()  # the first list has come
    server.models = Slow(small=8192)
    chat.send("/model")
    chat.expect("Looking").type(f"sma{ENTER}")
    chat.expect("Model › sma")
    entered.set()
    chat.expect("chat · lab/small")


def test_the_question_of_a_tool_can_be_answered_or_stopped(workshop, server):
    workshop.agent(
        """
        tools.add{ name = 'ask', description = 'Ask.', run = function() return (user_input()) end }
        local talk = messages.new()
        while true do pcall(models.loop, talk:user((input.ask()))) end
    """,
        front="plugins: [user-input]",
    )
    server.script(*[Say(calls=[("ask", {})])] * 2)
    with Terminal("run", "test") as terminal:
        terminal.prompt().send("go")
        terminal.expect("Waiting for your answer").send("blue")
        terminal.until(lambda: len(server.requests) == 2).expect("● ask")
        terminal.expect("Waiting for your answer").type(ESC)
        terminal.expect("Stopped").prompt().send("on")
        terminal.expect("echo: on")
    assert server.requests[1].last == "blue"


def test_a_line_that_begins_with_a_folder_is_a_message(chat):
    chat.send("/usr is full")
    chat.expect("echo: /usr is full")


def test_a_model_picked_during_a_turn_is_not_shown_with_the_old_window(chat, server):
    picked = threading.Event()
    server.models["big"] = 200_000
    server.respond = lambda request: picked.wait(15) and f"echo: {request.last}"
    chat.send("one")
    chat.until(lambda: server.requests).send("/model lab/big")
    chat.expect("chat · lab/big")
    picked.set()
    chat.expect("echo: one").expect("↑10 ↓5").prompt()
    assert "% of" not in chat.text
    chat.send("two")
    chat.expect("% of 200k")


def test_a_wrong_model_or_command_is_explained(chat, server):
    chat.send("/model lab/")
    chat.expect("✗").prompt("/model lab/").send(f"{CTRL_U}/modle")
    chat.expect("did you mean 'model'?").prompt().send("/etc/hosts is a file")
    chat.expect("echo: /etc/hosts is a file")
    assert server.requests[-1].model == "m"


def test_completion_of_commands_models_and_paths(chat, workshop):
    workshop.write("notes/plan.txt", "x")
    chat.type("/mo")
    chat.expect("Choose the model").type(TAB)
    chat.expect("  lab/m ").type("lab/")
    chat.until(lambda: "lab/\n" in chat.text and "local/" not in chat.text).type(TAB)
    chat.prompt("/model lab/m").type(f"{CTRL_U}see no{TAB}")
    chat.prompt("see notes/").type(TAB)
    chat.prompt("see notes/plan.txt")


def test_an_attachment_goes_with_the_next_message_only(chat, workshop, server):
    workshop.write("my notes.txt", "the secret word")
    chat.send("/attach missing.txt")
    chat.expect("missing.txt does not exist").prompt("/attach missing.txt")
    chat.send(f"{CTRL_U}/attach my notes.txt")
    chat.expect("attached: my notes.txt").send("read it")
    chat.expect("echo:").prompt().send("thanks")
    chat.expect("echo: thanks")
    assert "the secret word" in server.requests[0].last
    assert server.requests[1].last == "thanks"


def test_new_forgets_the_conversation_and_keeps_the_model(chat, server):
    chat.send("/model lab/other")
    chat.expect("chat · lab/other").send("one")
    chat.expect("echo: one").prompt().send("/new\rtwo")
    chat.expect("echo: two")
    assert said(server) == [("user", "two")]
    assert server.requests[-1].model == "other"


def test_a_broken_agent_leaves_the_chat_going_and_a_good_one_takes_over(chat, workshop):
    workshop.write("agents/bad.md", "---\nmodel: a\nmodel: [\n---\nHi")
    workshop.agent("while select(2, user_input()) do print('mine') end", name="good")
    chat.send("/agent bad")
    chat.expect("✗ agents/bad.md:").prompt("/agent bad").send(f"{CTRL_U}/agent")
    chat.expect("→ chat").send("good")
    chat.expect("good · lab/m").send("hi")
    chat.expect("mine")


def test_new_restarts_an_agent_that_was_given_by_its_path(workshop, server):
    workshop.write("elsewhere/chat.md", "---\ndescription: x\n---\nBe brief.")
    with Terminal("run", "elsewhere/chat.md") as terminal:
        terminal.prompt().send("/new\rhi")
        terminal.expect("echo: hi")
    assert said(server) == [("system", "Be brief."), ("user", "hi")]


def test_another_agent_keeps_its_own_model_unless_one_was_picked(chat, workshop):
    workshop.write("agents/own.md", "---\nmodel: lab/mine\n---\nBe brief.")
    chat.send("/agent own")
    chat.expect("own · lab/mine")


def test_closing_the_window_ends_the_process(chat, server):
    server.script(Say("Once upon", hang=True))
    chat.send("a story")
    chat.expect("Once upon").process.ptyproc.fileobj.close()
    wait_for(lambda: not chat.process.isalive())
    assert chat.process.exitstatus == 129


NOTING_FAILED_FRAMES = """
import pathlib, runpy
from prompt_toolkit.output.vt100 import Vt100_Output

def noting(output, flush=Vt100_Output.flush):
    try:
        flush(output)
    except OSError:
        pathlib.Path("failed").touch()
        raise

Vt100_Output.flush = noting
runpy.run_module("workshop", run_name="__main__")
"""


def test_a_screen_that_cannot_be_drawn_on_raises_nothing(workshop, server):
    command, failed = [sys.executable, "-c", NOTING_FAILED_FRAMES], workshop.project / "failed"
    (keys, stdin), (screen, stdout) = os.openpty(), os.openpty()
    process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE)
    try:
        while "›".encode() not in os.read(screen, 2**16):
            pass
        os.close(screen)
        for count in (1, 2):
            failed.unlink(missing_ok=True)
            os.write(keys, b"hi")
            wait_for(failed.exists)
            os.write(keys, b"\r")
            wait_for(lambda count=count: len(server.requests) == count)
        process.terminate()
        assert process.communicate(timeout=30)[1] == b"" and process.returncode in (129, 143)
    finally:
        process.kill()
        for descriptor in (keys, stdin, stdout):
            os.close(descriptor)


def test_an_agent_adds_commands_and_speakers(workshop):
    workshop.agent("""
        commands.add("greet", "Say hello", function(name) ui.say("ann", "Hello, " .. name) end)
        user_input()
        error("boom")""")
    with Terminal("run", "test") as terminal:
        terminal.expect("test · lab/m").prompt().type("/gr")
        terminal.expect("Say hello").send("eet bob")
        terminal.expect("ann\nHello, bob").prompt().send("bye")
        assert terminal.finish() == 1
        assert terminal.text.endswith("✗ agents/test.md:9: boom")


def test_a_command_that_is_added_late_is_offered_for_what_was_typed(workshop):
    workshop.agent("""
        while not store.exists("go") do time.sleep(0.05) end
        commands.add("greet", "Say hello", function() end)
        user_input()""")
    with Terminal("run", "test", "--store", "kept") as terminal:
        terminal.expect("test · lab/m").type("/gr").expect("› /gr")
        workshop.write("kept/go", "")
        terminal.expect("Say hello")


def test_piped_input_is_the_first_message_and_the_terminal_gives_the_next(workshop):
    with Terminal(command=["sh", "-c", "echo piped | workshop run chat -i"]) as terminal:
        terminal.expect("echo: piped").prompt().send("typed")
        terminal.expect("echo: typed")


def test_a_menu_works_in_a_tiny_window(workshop):
    with Terminal(columns=24, lines=6) as terminal:
        terminal.prompt().send("/agent")
        terminal.expect("→ chat").type(ENTER)
        terminal.expect("New conversation")


def test_copy_and_help(chat):
    chat.send("hi")
    chat.expect("echo: hi").prompt().send("/copy")
    chat.expect("clipboard").send("/help")
    chat.expect("/attach").expect("Alt-Enter")
    assert f"\x1b]52;c;{base64.b64encode(b'echo: hi').decode()}\x07" in chat.raw


def test_a_failed_round_is_shown_and_nothing_typed_is_lost(chat, server):
    server.script(Fail(401, "bad key"))
    chat.send("one")
    chat.expect("bad key").prompt().send("two")
    chat.expect("echo: one")
    assert said(server) == [("user", "one\n\ntwo")]


def test_a_retry_shows_its_wait_and_can_be_stopped(chat, server):
    server.script(Fail(429, "slow down", {"Retry-After": "20"}))
    chat.send("hi")
    chat.expect("slow down").expect("Trying again in 20s").type(ESC)
    chat.expect("Stopped.").prompt()
    assert len(server.requests) == 1


def test_a_blank_or_cut_off_reply_is_told(chat, server):
    server.script(Say("half", finish="length"), Say(""))
    chat.send("one")
    chat.expect("half").expect("limit").prompt().send("two")
    chat.until(lambda: "blank" in chat.text or "empty" in chat.text)


def test_control_sequences_and_markup_stay_text(chat, server):
    server.script(Say(chunks=["\x1b]0;owned\x07\x1b", "[2J\x9b1m<b>[red]x[/red]</b> end"]))
    chat.send("hi")
    chat.expect("<b>[red]x[/red]</b> end")
    assert not any(sequence in chat.raw for sequence in ("\x1b]0;", "\x1b[2J", "\x9b"))


def test_no_color(workshop, server):
    server.script("# Title\n\n```python\nimport os\n```")
    with Terminal(env={"NO_COLOR": "1"}) as terminal:
        terminal.prompt().send("hi")
        terminal.expect("import os").prompt()
        assert "38;5" not in terminal.raw


def test_a_dumb_terminal_gets_plain_lines(workshop, server):
    server.models["other"] = 4096
    with Terminal(env={"TERM": "dumb"}) as terminal:
        terminal.expect("\n>").send("/model")
        terminal.expect("a number or a name").send("lab/other")
        server.script(Say("First part.\n\nSecond\n", hang=True))
        terminal.expect("Model: lab/other").send("one")
        terminal.expect("First part.").type(CTRL_C)
        terminal.expect("Stopped.").send("two")
        terminal.expect("echo: two").type(CTRL_D)
        assert terminal.finish() == 0
        assert "\x1b" not in terminal.raw


def test_an_unattended_run_is_drawn_without_an_input_line(workshop, server):
    server.script(Say("# Hi\n\n- one\n- two", chunks=6, chunk_delay=0.05))
    with Terminal("run", "chat", "hello") as terminal:
        assert terminal.finish() == 0
        assert terminal.text == "Hi\n\n- one\n- two"


def test_an_unattended_run_sends_errors_to_stderr(workshop, server):
    server.script(Fail(401, "bad key"))
    with Terminal(command=["sh", "-c", "workshop run chat hi 2>errors"]) as terminal:
        assert terminal.finish() == 1
        assert terminal.text == ""
    assert (workshop.project / "errors").read_text().count("bad key") == 1


def test_ctrl_c_cancels_an_unattended_run(workshop, server):
    server.script(Say("Once upon", hang=True))
    with Terminal("run", "chat", "hello") as terminal:
        terminal.expect("Once upon").type(CTRL_C)
        assert terminal.finish() == 130
        assert terminal.text.count("Once upon") == 1
    wait_for(lambda: not server.hanging)
