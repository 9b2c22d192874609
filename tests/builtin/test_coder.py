import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
from support.play import drive, play
from support.server import Fail, Say
from support.workshop import wait_for

from workshop.types.options import Fork, Opening, Options

TEST = "python -B -m unittest -q"


@pytest.fixture(autouse=True)
def nothing_is_refused(workshop, server):
    yield
    assert server.refused == []


def call(name, **arguments):
    return Say(calls=[(name, arguments)])


def is_summary(request):
    return request.messages[0]["content"].startswith("Summarise")


def test_the_file_is_short():
    assert len((Path(__file__).parents[2] / "builtin/coder.md").read_text().splitlines()) <= 150


@pytest.mark.slow
@pytest.mark.needs("git")
def test_it_fixes_a_failing_test(workshop, server):
    subprocess.run(["git", "init", "-q"], check=True)
    code = workshop.write("calc.py", "def add(a, b):\n    return a - b\n")
    workshop.write(
        "test_calc.py",
        """
        import unittest, calc
        class Test(unittest.TestCase):
            def test_add(self): self.assertEqual(calc.add(2, 2), 4)
        """,
    )
    server.script(
        call("bash", command=TEST),
        call("grep", pattern="def add"),
        call("read", path="calc.py"),
        call("edit", path="calc.py", old_text="a - b", new_text="a + b"),
        call("bash", command=TEST),
        "Fixed the sign.",
    )
    done = workshop("run", "coder", "Fix the test", "--allow", "edit", "--allow", "bash")
    assert (done.code, done.out) == (0, "Fixed the sign.\n")
    results = [request.last for request in server.requests[1:]]
    assert "FAILED" in results[0] and "calc.py" in results[1] and "a - b" in results[2]
    assert "OK" in results[4] and "a + b" in code.read_text()
    assert server.requests[0].tools[:7] == ["read", "write", "edit", "ls", "find", "grep", "bash"]
    assert {"job_output", "job_stop", "fetch", "explore"} <= set(server.requests[0].tools)


def test_arguments_are_offered_and_recalled_in_their_natural_order(server):
    server.script(call("edit", path="a", old_text="b", new_text="c"), "Done.")
    play("coder", "Go")
    body, order = server.requests[1].body, ["path", "old_text", "new_text"]
    assert list(body["tools"][2]["function"]["parameters"]["properties"])[:3] == order
    recalled = body["messages"][2]["tool_calls"][0]["function"]["arguments"]
    assert list(json.loads(recalled)) == order


def test_a_list_of_edits_is_recalled_in_that_order_too(server):
    server.script(call("edit", path="a", edits=[{"old_text": "b", "new_text": "c"}]), "Done.")
    play("coder", "Go")
    recalled = server.requests[1].body["messages"][2]["tool_calls"][0]["function"]["arguments"]
    assert list(json.loads(recalled)["edits"][0]) == ["old_text", "new_text"]
    assert "x-order" not in str(server.requests[1].body)


def test_a_fork_recalls_a_call_as_its_parent_did(lua, server):
    server.script(call("edit", path="a", old_text="b", new_text="c"))
    parent = lua(
        """
        local talk = messages.new()
        models.loop(talk:user((user_input())), { tools = { 'edit' } })
        models.loop(talk:user((user_input())), { tools = {} })
        """,
        *("one", "two"),
    )
    drive(lambda engine: engine.open(Fork(parent.run, 2), Options(), Opening("two")))
    assert server.requests[3].body["messages"] == server.requests[2].body["messages"]


def test_the_prompt_has_the_projects_instructions_from_the_root_down(workshop, server, monkeypatch):
    (workshop.project.parent / "AGENTS.md").write_text("above the repository")
    (workshop.project / ".git").mkdir()
    workshop.write("AGENTS.md", "at the root {{ as is }}")
    workshop.write("CLAUDE.md", "passed over")
    workshop.write("a/b/CLAUDE.md", "in the folder")
    (workshop.project / "a/AGENTS.md").symlink_to(workshop.project.parent / "AGENTS.md")
    monkeypatch.chdir("a/b")
    play("coder", "hi")
    prompt = server.requests[0].messages[0]["content"]
    assert prompt.index("at the root {{ as is }}") < prompt.index("in the folder")
    assert "above the" not in prompt and "passed over" not in prompt


def reading_for_ever(workshop, server, rounds, summary="The gist.", words=200):
    """Each round adds a token and a quarter a word, and the server counts them honestly."""
    server.models["m"] = 6000
    workshop.write("part.txt", "word " * words)

    def respond(request):
        size = len(json.dumps(request.messages)) // 4
        assert size < 6000
        if is_summary(request):
            return summary
        is_done = sum(not is_summary(other) for other in server.requests) > rounds
        reading = ("read", {"path": "part.txt", "limit": 100 + len(server.requests)})  # no repeat
        return "Done." if is_done else Say(calls=[reading], usage=(size, 5))

    server.respond = respond


def test_it_crosses_the_window_three_times(workshop, server):
    reading_for_ever(workshop, server, 45)
    played = play("coder", "Read on")
    assert (played.status, played.last_reply) == ("completed", "Done.")
    summaries = [at for at, request in enumerate(server.requests) if is_summary(request)]
    assert len(summaries) >= 3
    for at in summaries:
        asking, after = server.requests[at : at + 2]
        assert asking.tools == [] and asking.body["max_tokens"] <= 1000
        assert "The gist." in after.messages[1]["content"] and 4 <= len(after.messages) <= 14
    assert "The gist." in server.requests[summaries[1]].last
    assert workshop("show", played.run, "--json").out.count('"tool_result"') == 45


def test_large_records_are_not_summarised_in_every_round(workshop, server):
    reading_for_ever(workshop, server, 14, words=700)
    assert play("coder", "Read on").last_reply == "Done."
    assert 3 <= sum(map(is_summary, server.requests)) <= 5


def test_results_that_overflow_on_their_own_are_cut(workshop, server):
    server.models["m"] = 6000
    workshop.write("part.txt", "word " * 2000)
    server.script(Say(calls=[("read", {"path": "part.txt"})] * 8), "Done.")
    played = play("coder", "Read them")
    assert played.last_reply == "Done." and played.of_kind("round_failed") == []
    assert all("[cut to fit]" in it["content"] for it in server.requests[1].messages[3:])
    assert len(played.of_kind("tool_result")[0]["content"]) >= 10000


@pytest.mark.parametrize("stump", ["", "The user asked to"])
def test_a_summary_that_reasoning_crowds_out_is_asked_for_again(server, stump):
    overflow, cut = Fail(400, "maximum context length"), Say(stump, thinking="Hm", finish="length")
    server.script(*["ok"] * 8, overflow, cut, "The gist.", "Fits.")
    assert play("coder", *"abcdefghi").last_reply == "Fits."
    assert server.requests[-2].body["chat_template_kwargs"] == {"enable_thinking": False}
    assert "so far:\n\nThe gist.\n\n[End" in server.requests[-1].messages[1]["content"]


def test_a_summary_is_no_success(workshop, server):
    reading_for_ever(workshop, server, 45)
    reading = server.respond
    server.respond = lambda request: (
        Fail(400, "no credit") if any(map(is_summary, server.requests[:-1])) else reading(request)
    )
    played = play("coder", "Read on")
    assert played.exit_code == 1 and "no credit" in played.error


@pytest.mark.slow
def test_a_picture_that_is_refused_blocks_nothing(workshop, server):
    (workshop.project / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    refusal = Fail(400, "this model does not support image input")
    busy = Fail(429, "rate limit exceeded for images", {"retry-after": "0"})
    server.script(call("read", path="a.png"), busy, refusal, call("ls"), "I can't see it.")
    played = play("coder", "Look")
    assert played.last_reply == "I can't see it."
    assert "without the pictures" in played.of_kind("warning")[0]["message"]
    assert [at for at, it in enumerate(server.requests) if "image_url" in str(it.body)] == [1, 2]
    assert "picture is left out" in server.requests[3].last


def test_a_picture_that_is_the_question_is_never_left_out(workshop, server):
    (workshop.project / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    server.script(Fail(400, "this model does not support image input"))
    done = workshop("run", "coder", "What is it?", "-a", "a.png")
    assert done.code == 1 and "choose another model" in done.err


def test_a_failed_summary_changes_nothing(workshop, server):
    reading_for_ever(workshop, server, 15, summary=Fail(400, "no summaries"))
    assert play("coder", "Read on").last_reply == "Done."
    assert any(map(is_summary, server.requests)) and len(server.requests[-1].messages) == 32


def test_a_providers_overflow_compacts_and_tries_again(server):
    server.script(*["ok"] * 8, Fail(400, "maximum context length exceeded"), "The gist.", "Fits.")
    played = play("coder", *"abcdefghi")
    assert played.last_reply == "Fits." and played.of_kind("round_failed") == []
    assert "The gist." in server.requests[-1].messages[1]["content"]


def test_a_first_message_that_is_too_long_does_not_block_the_second(server):
    server.models["m"] = 4000
    server.respond = lambda request: "The gist." if is_summary(request) else "Fits."
    posts = iter([{"kind": "message", "text": "short"}])

    def operator(event, post):
        if event["kind"] == "input_requested":
            post(**next(posts, {"kind": "end_input"}))

    assert play("coder", "word " * 9000, on_event=operator, attended=True).last_reply == "Fits."


def test_the_compact_command(server):
    posts = iter([{"kind": "command", "name": "compact"}, {"kind": "message", "text": "more"}])

    def operator(event, post):
        if event["kind"] == "input_requested":
            post(**next(posts, {"kind": "end_input"}))

    played = play("coder", *"abcdefgh", on_event=operator, attended=True)
    assert "Summarised" in played.of_kind("note")[-1]["text"] and is_summary(server.requests[-2])
    assert "Later messages follow" in server.requests[-2].messages[0]["content"]
    summary = server.requests[-1].messages[1]["content"]
    assert summary.startswith("Summary of the conversation")
    assert summary.endswith("What follows came later, and may have outdated it.]\n\nh")


@pytest.mark.slow
def test_a_command_cut_off_by_a_kill_does_not_run_again(workshop, server):
    server.script(call("bash", command="echo ran >> log; sleep 60"), "I will check.")
    process = workshop.start("run", "coder", "Go", "--allow", "bash", "-n", "x")
    wait_for((workshop.project / "log").exists)
    process.kill()
    workshop.finish(process)
    assert workshop("resume", "x", "--allow", "bash").out == "I will check.\n"
    assert (workshop.project / "log").read_text() == "ran\n"
    assert "outcome is unknown" in server.requests[-1].last


@pytest.mark.needs("ps")
def test_a_stop_during_a_command_kills_it_and_the_chat_continues(workshop, server):
    server.script(call("bash", command="sleep 60 & echo $!; wait"))
    children = []

    def operator(event, post):
        if event["kind"] == "tool_output":
            children.append(int(event["text"]))
            post("stop")
        elif event["kind"] == "input_requested":
            post("message", "hi") if len(server.requests) == 1 else post("end_input")

    played = play("coder", "Go", on_event=operator, attended=True, allow=("bash",))
    assert played.last_reply == "echo: hi"
    told = server.requests[-1].messages[-2]["content"]
    assert told == f"{children[0]}\n\n[Stopped by the operator.]"
    state = ["ps", "-o", "stat=", "-p", str(children[0])]
    wait_for(lambda: subprocess.run(state, capture_output=True).stdout.strip()[:1] in (b"", b"Z"))


def test_a_line_typed_during_a_tool_goes_before_the_next_round(server):
    server.script(call("ls"), "Right.", "And that.")

    def operator(event, post):
        if event["kind"] == "tool_call_started":
            post("message", "use tabs")
            post("queue", "next turn")
        elif event["kind"] == "input_requested":
            post("end_input")

    play("coder", "Go", on_event=operator, attended=True)
    assert [request.last for request in server.requests] == ["Go", "use tabs", "next turn"]
    assert server.requests[1].messages[-2]["role"] == "tool"


def test_keys_reach_no_command_and_no_tool_result(workshop, server, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "sk-very-secret")
    workshop.configure('api_key_env = "LAB_KEY"')
    workshop.write(".env", f"LAB_KEY={os.environ['LAB_KEY']}")
    server.script(
        call("bash", command="echo [$LAB_KEY]"), call("bash", command="cat .env; exit 1"), "Done."
    )
    play("coder", "Go", allow=("bash",))
    assert server.requests[1].last.strip() == "[]" and "LAB_KEY=[key]" in server.requests[2].last


def test_a_hidden_key_survives_changes_to_its_file(workshop, server, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "sk-very-secret")
    workshop.configure('api_key_env = "LAB_KEY"')
    path = workshop.write(".env", "LAB_KEY=sk-very-secret\nPORT=1\n")
    server.script(
        call("read", path=".env"),
        call("write", path=".env", content="OTHER=[key]\n"),
        call("write", path=".env", content="LAB_KEY=[key]\nPORT=2\n"),
        call("edit", path=".env", old_text="PORT=2", new_text="PORT=3"),
        "Done.",
    )
    play("coder", "Go", allow=("write", "edit", "read(.env)"))
    assert "not clear where that key belongs" in server.requests[2].last
    assert path.read_text() == "LAB_KEY=sk-very-secret\nPORT=3\n"


def test_the_request_in_hand_outlasts_every_summary(workshop, server):
    reading_for_ever(workshop, server, 45)
    reads = itertools.count()

    def operator(event, post):
        if event["kind"] == "tool_result" and next(reads) == 10:
            post("message", "leave vendor/ alone")

    play("coder", "Read on, to the end", on_event=operator)
    assert sum(map(is_summary, server.requests)) >= 3
    opening = server.requests[-1].messages[1]["content"]
    assert opening.endswith("Read on, to the end\n\nleave vendor/ alone")


def test_no_message_of_the_users_is_cut_from_what_is_summarised(workshop, server):
    server.models["m"] = 3000
    server.respond = lambda request: "The gist." if is_summary(request) else "word " * 300
    server.script(*[Say("word " * 300, usage=None)] * 5)
    wishes = [f"wish {number} " + "x" * 700 for number in range(12)]
    play("coder", *wishes)
    summarised = "".join(request.last for request in server.requests if is_summary(request))
    still_there = str(server.requests[-1].messages)
    assert summarised and all(wish in summarised or wish in still_there for wish in wishes)


def test_the_summariser_gets_a_plan_whole(server):
    server.models["m"] = 8000
    plan = "".join(f"Step {number}: change one more file.\n" for number in range(400))
    server.script(Say(plan, usage=None))
    server.respond = lambda it: "The gist." if is_summary(it) else Say("ok " * 900, usage=None)
    play("coder", *"abcdefgh")
    assert any(plan in request.last for request in server.requests if is_summary(request))


def test_files_that_come_with_a_command_go_with_its_message(workshop, server):
    files = [str(workshop.write(f"src/{part}/lists.py", f"in {part}")) for part in "ab"]
    posts = iter([("command", "compare them", "plan", tuple(files)), ("message", "more")])

    def operator(event, post):
        if event["kind"] == "input_requested":
            post(*next(posts, ["end_input"]))
        elif event["kind"] == "question_asked":
            post("answer", "No, keep planning")

    play("coder", on_event=operator, attended=True)
    for part in "ab":
        assert f'<file name="src/{part}/lists.py">\nin {part}\n</file>' in server.requests[0].last
    assert "<file" not in server.requests[1].last


def test_compact_takes_a_focus_shows_the_summary_and_updates_the_gauge(workshop, server):
    server.respond = lambda it: "The gist." if is_summary(it) else Say("ok " * 400, usage=None)
    posts = iter([{"kind": "command", "name": "compact", "text": "keep the parser notes"}])

    def operator(event, post):
        if event["kind"] == "input_requested":
            post(**next(posts, {"kind": "end_input"}))

    played = play("coder", *"abcdefghij", on_event=operator, attended=True)
    assert "keep the parser notes" in server.requests[-1].messages[0]["content"]
    assert played.of_kind("say")[0]["text"] == "The gist."
    fullest = max(event.get("context_tokens", 0) for event in played.of_kind("usage"))
    assert played.of_kind("context")[0]["tokens"] < 0.8 * fullest
