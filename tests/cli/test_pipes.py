import os
import re
import signal
import subprocess
import sys

import pytest
from support.server import Fail, Raw, Say
from support.workshop import COMMAND, wait_for

pytestmark = pytest.mark.slow

PNG = b"\x89PNG\r\n\x1a\n" + b"\0" * 16


def roles_and_text(request):
    return [(message["role"], message["content"]) for message in request.messages]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_chat_relays_and_adds_nothing(workshop, server, api):
    workshop.configure(api=api)
    done = workshop("run", "chat", "hello", "there")
    assert (done.code, done.out, done.err) == (0, "echo: hello there\n", "")
    assert roles_and_text(server.requests[0]) == [("user", "hello there")]
    assert server.requests[0].tools == []


def test_piped_input_and_text_are_joined_by_a_blank_line(workshop, server):
    workshop("run", "chat", "sum up", stdin="a report\n")
    assert server.requests[0].last == "a report\n\nsum up"


def test_with_no_command_a_pipe_is_one_message(workshop):
    assert workshop(stdin="hi").out == "echo: hi\n"


def test_each_line_is_a_message_of_one_conversation(workshop, server):
    done = workshop("run", "chat", "--each-line", stdin="one\r\n\ntwo")
    assert done.out == "echo: one\necho: two\n"
    assert roles_and_text(server.requests[1]) == [
        ("user", "one"),
        ("assistant", "echo: one"),
        ("user", "two"),
    ]


def test_each_line_answers_before_the_input_ends(workshop):
    process = workshop.start("run", "chat", "--each-line", stdin=subprocess.PIPE)
    process.stdin.write(b"one\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"echo: one\n"
    assert workshop.finish(process).code == 0


def test_what_goes_to_stdout(workshop):
    workshop.agent("""
        print('a', 1)
        ui.say('Ann', 'hello')
        log('kept back')
        models.infer('private')
        models.loop(messages.new():user('public'))
        return 'the result'
    """)
    done = workshop("run", "test")
    assert (done.out, done.err) == ("a\t1\nAnn: hello\necho: public\nthe result\n", "")
    assert workshop("run", "test", "--quiet").out == "the result\n"
    assert "kept back" in workshop("run", "test", "--verbose").err


def test_a_result_that_repeats_the_last_reply_is_written_once(workshop):
    workshop.agent("local t = messages.new():user('x') models.loop(t) return t[2].content")
    assert workshop("run", "test").out == "echo: x\n"


def test_quiet_gives_the_last_reply_if_there_is_no_result(workshop):
    assert workshop("run", "chat", "--each-line", "--quiet", stdin="a\nb\n").out == "echo: b\n"


def test_json_is_one_event_a_line(workshop):
    from workshop.events import KINDS

    events = workshop("run", "chat", "hi", "--json").events
    assert events[0]["kind"] == "run_started"
    end = events[-1]
    assert (end["kind"], end["status"], end["result"]) == ("run_finished", "completed", None)
    assert end["run"] == events[0]["execution"]
    seqs = [event["provenance"]["seq"] for event in events]
    assert seqs == sorted(set(seqs))
    for event in events:
        own = set(event) - {"kind", "execution", "section", "provenance", "time"}
        assert own <= set(KINDS[event["kind"]].__struct_fields__), event
        assert event["provenance"]["task"] == "0"


def test_output_is_utf8_in_any_locale_and_obeys_no_control_sequence(workshop, server, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    server.script("café \x1b]0;title\x07\x1b[31m☕")
    assert workshop("run", "chat", "é").out == "café ☕\n"
    assert server.requests[0].last == "é"


def test_a_reply_that_breaks_off_late_leaves_nothing_in_a_pipe(workshop, server):
    server.script(Say("the first try", cut=True, chunks=4, chunk_delay=0.2), "whole")
    done = workshop("run", "chat", "hi")
    assert (done.code, done.out) == (0, "whole\n")


def test_bytes_that_are_not_utf8_are_sent_with_a_warning(workshop):
    done = workshop("run", "chat", stdin=b"caf\xe9")
    assert (done.code, done.out) == (0, "echo: café\n")
    assert "not UTF-8" in done.err


def test_the_encoding_of_a_file_is_named_or_given(workshop):
    (workshop.project / "a.txt").write_bytes(data := "Доставка была медленной".encode("cp1251"))
    done = workshop("run", "chat", "see", "-a", "a.txt")
    assert "Доставка" in done.out and done.err.count("a.txt is not UTF-8, so cp1251") == 1
    done = workshop("run", "chat", "-a", "a.txt", "--encoding", "koi8-r", stdin=data)
    assert done.out.count(data.decode("koi8-r")) == 2 and not done.err


def test_an_idle_stdin_is_named(workshop):
    process = workshop.start("run", "chat", "hi", stdin=subprocess.PIPE)
    assert b"--no-stdin" in process.stderr.readline()
    assert workshop.finish(process).out == "echo: hi\n"
    process = workshop.start("run", "chat", "hi", "--no-stdin", stdin=subprocess.PIPE)
    assert process.stdout.readline() == b"echo: hi\n"


def test_a_reader_that_leaves_ends_the_run_quietly(workshop):
    workshop.agent("while true do print('line') end")
    process = workshop.start("run", "test")
    assert process.stdout.readline() == b"line\n"
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_oversized_input_is_refused(workshop, server):
    workshop.configure("[limits]\ntext_bytes = 2048")
    done = workshop("run", "chat", stdin="x" * 3000)
    assert (done.code, server.requests) == (2, [])
    assert "2 KiB" in done.err


def test_attachments(workshop, server):
    workshop.write("notes.txt", "buy milk")
    (workshop.project / "cat.png").write_bytes(PNG)
    assert workshop("run", "chat", "look", "-a", "notes.txt", "-a", "cat.png").code == 0
    [message] = server.requests[0].messages
    assert "look" in message["content"] and "buy milk" in message["content"]
    assert len(message["images"]) == 1

    (workshop.project / "a.bin").write_bytes(b"\0\1\2")
    for name, problem in [("a.bin", "neither text"), ("gone.txt", "can't read gone.txt")]:
        done = workshop("run", "chat", "look", "-a", name)
        assert done.code == 2 and problem in done.err


def test_a_chat_that_never_got_going_fails(workshop, server):
    server.script(Fail(401, "bad key"))
    done = workshop("run", "chat", "--each-line", stdin="a\nb\n")
    assert (done.code, done.out, len(server.requests)) == (1, "", 1)
    assert done.err.count("bad key") == 1


def test_after_a_failed_round_two_user_records_go_as_one(workshop, server):
    server.script("fine", Fail(400, "not now"))
    done = workshop("run", "chat", "--each-line", stdin="a\nb\nc\n")
    assert done.code == 0 and "not now" in done.err
    assert roles_and_text(server.requests[-1])[-1] == ("user", "b\n\nc")
    assert server.refused == []


def test_a_blank_reply_is_told_and_never_sent(workshop, server):
    server.script("fine", " \n")
    done = workshop("run", "chat", "--each-line", stdin="a\nb\nc\n")
    assert "blank reply" in done.err
    assert server.refused == [] and server.requests[-1].last == "b\n\nc"


@pytest.mark.parametrize(
    "fault", [Say("half a", cut=True), Say("half", drop=True), Fail(529, "overloaded")]
)
def test_a_passing_fault_is_retried_and_leaves_no_trace_on_stdout(workshop, server, fault):
    server.script(fault, "whole")
    done = workshop("run", "chat", "hi")
    assert (done.code, done.out) == (0, "whole\n")
    assert "Trying again" in done.err


def test_a_web_page_is_not_a_reply(workshop, server):
    server.respond = lambda request: Raw("<html>Sign in</html>")
    done = workshop("run", "chat", "hi")
    assert (done.code, done.out) == (1, "")


def test_a_long_retry_after_is_shown_and_can_be_stopped(workshop, server):
    server.script(Fail(429, "slow down", {"Retry-After": "90"}))
    process = workshop.start("run", "chat", "hi")
    assert b"in 90s" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert workshop.finish(process).code == 130


def test_a_reply_at_the_output_limit_comes_with_a_warning(workshop, server):
    server.script(Say("as far as", finish="length"))
    done = workshop("run", "chat", "hi")
    assert (done.code, done.out) == (0, "as far as\n")
    assert "output limit" in done.err


def test_thinking_stays_out_of_the_pipe(workshop, server):
    server.script(Say("<think>hm</think>yes", chunks=["<thi", "nk>hm</th", "ink>yes"]))
    assert workshop("run", "chat", "hi").out == "yes\n"


def test_a_tool_result_that_overflows_the_window_is_an_error(workshop, server):
    server.models["m"] = 8192
    server.script(Say(calls=[("big", {})]))
    workshop.agent("""
        tools.add{ name = 'big', run = function() return ('x'):rep(100000) end }
        pcall(models.loop, messages.new():user('go'))
    """)
    done = workshop("run", "test")
    assert (done.code, len(server.requests)) == (1, 1)
    assert "8,192" in done.err


@pytest.mark.parametrize(
    "lua",
    [
        "while true do end",
        "while true do pcall(function() while true do end end) end",
        "xpcall(error, function() while true do end end)",
        "function f() while true do pcall(f) end end f()",
        "local x <close> = setmetatable({}, {__close = function() while true do end end})",
        "('a'):rep(3000):find('.-.-.-.-b')",
        "table.move({}, 1, 1e15, 2)",
    ],
)
def test_ctrl_c_gets_out_of_any_script_and_the_run_is_saved(workshop, lua):
    workshop.agent(f"print('started');\n{lua}")
    process = workshop.start("run", "test", "-n", "stuck")
    assert process.stdout.readline() == b"started\n"
    process.send_signal(signal.SIGINT)
    assert workshop.finish(process).code == 130
    assert workshop.journal().find("stuck").status == "cancelled"


def test_an_agent_that_uses_no_model_needs_none(workshop):
    (workshop.home / "workshop.toml").unlink()
    workshop.agent("return args:upper()")
    assert workshop("run", "test", "abc").out == "ABC\n"


def test_a_chat_with_no_model_says_how_to_get_one(workshop):
    (workshop.home / "workshop.toml").unlink()
    without_local = "import sys; sys.modules['mistralrs'] = None; import workshop.__main__"
    done = subprocess.run(
        [sys.executable, "-c", without_local, "run", "chat", "hi"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "ANTHROPIC_API_KEY" in done.stderr


def test_a_terminated_run_is_interrupted(workshop, server):
    server.script(Say("...", hang=True))
    process = workshop.start("run", "chat", "hi", "-n", "x")
    wait_for(lambda: server.hanging)
    process.terminate()
    assert workshop.finish(process).code == 143
    assert workshop.journal().find("x").status == "interrupted"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["run chat hi --no-stdin", "export x", "agents"])
def test_stdout_that_cannot_be_written_is_an_error(workshop, command):
    workshop("run", "chat", "hi", "-n", "x")
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, *command.split()], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and re.fullmatch(b"error: .*No space.*\n", done.stderr)


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["rnu"], "did you mean 'run'"),
        (["run", "caht"], "did you mean 'chat'"),
        (["run", "chat", "--role", "x"], "LABEL=MODEL"),
        (["run", "chat", "-i"], "needs a terminal"),
        (["run", "chat", "-m", "anthropic/claude-opus-5-6"], "ANTHROPIC_API_KEY"),
    ],
)
def test_bad_usage_exits_2(workshop, args, hint):
    done = workshop(*args)
    assert done.code == 2 and hint in done.err


def test_input_that_is_missing_or_would_be_ignored_is_pointed_out(workshop):
    assert "got none" in workshop("run", "chat").err
    workshop.agent("return argv.topic", front="args: {topic: {type: string}}")
    assert workshop("run", "test", stdin="text").err == ""
    for flags in ([], ["--each-line"]):
        done = workshop("run", "test", "--arg", "topic=t", *flags, stdin="text")
        assert "never asks for input" in done.err


def test_a_reused_call_is_not_shown_as_if_it_ran_again(workshop):
    call = "tools.call('bash', { command = 'echo ran >> log' })"
    workshop.agent(f"{call} return ('x'):uper()")
    first = workshop("run", "test", "-n", "x", "--allow", "bash")
    assert "did you mean ':upper'" in first.err and "not run again" not in first.err
    workshop.agent(f"{call} return ('x'):upper()")
    second = workshop("resume", "x", "--reload")
    assert second.out == "X\n" and "bash was not run again" in second.err
    assert (workshop.project / "log").read_text() == "ran\n"


def test_a_reload_does_not_call_a_current_read_old(workshop):
    workshop.write("notes", "tea")
    workshop.agent("return tools.call('read', { path = 'notes' })")
    workshop("run", "test", "-n", "x")
    again = workshop("resume", "x", "--reload")
    assert again.out == "tea\n" and "not run again" not in again.err


def test_a_call_that_a_resume_makes_is_shown(workshop):
    workshop.agent("tools.call('bash', { command = 'echo ran >> log' })")
    assert workshop("run", "test", "-n", "x").code == 1
    assert '· bash {"command": "echo ran >> log"}' in workshop("resume", "x", "--allow", "bash").err
    repeated = workshop("run", "test", "-n", "x")
    assert "Nothing was run" in repeated.err and (workshop.project / "log").read_text() == "ran\n"


def test_a_skipped_call_is_not_shown_as_if_it_ran_again(workshop):
    workshop.agent("tools.call('bash', { command = 'sleep 60', timeout = 1 })")
    assert workshop("run", "test", "-n", "x", "--allow", "bash").code == 1
    assert "skipped, with its outcome unknown" in workshop("resume", "x", "--unknown", "skip").err


def test_arms_that_are_all_refused_give_one_error_meant_for_a_person(workshop):
    write = "tools.call('write', { path = name, content = '' })"
    workshop.agent(f"fanout(function(name) {write} end, {{ 'a', 'b', 'c', 'd' }})")
    done = workshop("run", "test")
    assert done.code == 1 and 'in the fanout for item 1, "a"' in done.err
    assert "Traceback" not in done.err and "don't try" not in done.err


def test_a_piped_line_that_looks_like_a_command_is_warned_of(workshop):
    done = workshop("run", "chat", "--each-line", stdin="/memory\n")
    assert done.out == "echo: /memory\n" and "/memory is sent as text" in done.err
