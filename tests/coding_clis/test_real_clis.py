import asyncio
import json
import subprocess
from pathlib import Path

import pytest
from support.play import play
from support.server import Fail, Raw, Say
from support.turns import listed
from support.workshop import wait_for


def sent(request):
    return json.dumps(request.body)


def processes_in(folder):
    """The command lines of the processes that work there, but for the test's own."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == folder and process != Path("/proc/self").resolve():
                found.append((process / "cmdline").read_text().replace("\0", " "))
        except OSError:
            pass
    return found


def chat(workshop, cli, *flags, lines="go\n"):
    done = workshop("run", "chat", "-m", cli.model, "--json", "--each-line", *flags, stdin=lines)
    assert done.code == 0, done.out + done.err
    assert not done.of_kind("round_failed")
    return done


def test_two_turns_are_one_conversation(workshop, server, cli):
    server.script(Say("One.", thinking="Hmm.", usage=(100, 7, 60)), "Two.")
    done = chat(workshop, cli, "-m", f"{cli.model}:low", lines="first\nsecond\n")
    replies = done.of_kind("assistant_reply")
    assert [reply["text"] for reply in replies] == ["One.", "Two."]
    assert "".join(each["text"] for each in done.of_kind("text_delta")) == "One.Two."
    usage = {"prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 60}
    assert usage.items() <= replies[0]["metrics"]["usage"].items()
    assert done.of_kind("thinking")[0]["text"] == "Hmm."
    _, second = server.requests
    assert "One." in sent(second) and "One." not in second.last and "second" in second.last
    assert cli.effort(second.body) == "low"
    assert not processes_in(workshop.project)


def test_a_lua_tool_a_system_message_and_a_schema(workshop, server, cli):
    server.script(Say("Adding.", calls=[cli.lua("add", a=2), cli.lua("add", a=5)]), '{"sum": 9}')
    workshop.agent("""
        tools.add{ name = 'add', description = 'Add one.', params = { a = 'integer' },
          run = function(args) return 'made ' .. args.a + 1 end }
        local talk = messages.new():system('Speak like a clerk.'):user('go')
        return 'sum ' .. models.loop(talk, { expect = { sum = 'integer' } }).sum
    """)
    done = workshop("run", "test", "-m", cli.model, "--quiet")
    assert done.out == "sum 9\n", done.err
    first, second = server.requests
    assert "Speak like a clerk." in sent(first) and "as JSON alone" in sent(first)
    assert "made 3" in sent(second) and "made 6" in sent(second)
    assert "taking over" not in sent(second)


@pytest.mark.parametrize("allowed", [False, True])
def test_commands_and_writes_obey_the_permissions(workshop, server, cli, allowed):
    secret, note = workshop.home / "secret", workshop.project / "note"
    secret.write_text("plum-pudding")
    server.script(
        Say("Looking.", calls=[cli.shell(f"cat {secret}")]),
        Say(calls=[cli.write(note, "hello")]),
        Say(calls=[cli.write(workshop.home / "far", "hello")]),
        "Done.",
    )
    done = chat(workshop, cli, *(["--allow", "bash,write"] if allowed else []))
    assert ("plum-pudding" in sent(server.requests[-1])) == note.exists() == allowed
    assert not (workshop.home / "far").exists()
    results = done.of_kind("tool_result")
    outcomes = [(each["alias"], each["ok"]) for each in results]
    assert outcomes == [("bash", allowed), ("write", allowed), ("write", False)]
    assert "+hello" in results[1]["diff"] if allowed else "refused" in results[1]["content"]
    assert "--allow outside" in done.of_kind("warning")[-1]["shell"]
    assert done.of_kind("assistant_tool_calls")[0]["text"] == "Looking."
    assert done.of_kind("assistant_reply")[0]["text"] == "Done."
    assert done.of_kind("usage")[-1]["total_tokens"] == 4 * 15
    assert workshop("replay", done.events[-1]["run"]).code == 0


def test_an_undo_lists_its_changes_and_not_what_was_saved_between_them(workshop, server, cli):
    calls = [cli.shell("touch first"), cli.write(workshop.project / "second", "hello")]

    def respond(request):
        if len(server.requests) == 2:
            # The CLI does not wait for the snapshot that follows its tool.
            wait_for(lambda: list(workshop.home.glob("data/snapshots/*/git/refs/runs/*/*"))[1:])
            workshop.write("mine", "")
        return Say(calls=[calls.pop(0)]) if calls else "Done."

    server.respond = respond
    run = chat(workshop, cli, "--allow", "bash,write").events[-1]["run"]
    assert listed(run) == {"first": False, "second": False}


def test_the_operator_is_asked_and_commands_get_no_key(workshop, server, cli):
    server.script(Say(calls=[cli.shell("env > one")]), Say(calls=[cli.shell("env > two")]), "Done.")
    answers = ["once", "no"]

    def operator(event, post):
        if event["kind"] == "approval_requested":
            post("approval", answers.pop(0), event["approval"])
        elif event["kind"] == "assistant_reply":
            post("end_input")

    played = play("chat", "go", on_event=operator, attended=True, model=cli.model)
    assert "env > one" in played.of_kind("approval_requested")[0]["preview"]
    assert "dummy-" not in (workshop.project / "one").read_text()
    assert not (workshop.project / "two").exists()


def test_a_stop_ends_the_command_and_the_chat_continues(workshop, server, cli):
    server.script(Say(calls=[cli.shell("touch began; sleep 97")]))
    server.respond = lambda _: "Back."

    def operator(event, post):
        if event["kind"] == "approval_answered":
            loop = asyncio.get_running_loop()
            waiting = loop.run_in_executor(None, wait_for, (workshop.project / "began").exists)
            waiting.add_done_callback(lambda _: post("stop"))
        elif event["kind"] == "approval_requested":
            post("approval", "once", event["approval"])
        elif event["kind"] == "round_stopped":
            post("queue", "again")
        elif event["kind"] == "assistant_reply":
            wait_for(lambda: not any("sleep 97" in each for each in processes_in(workshop.project)))
            post("end_input")

    played = play("chat", "go", on_event=operator, attended=True, model=cli.model)
    assert played.last_reply == "Back."
    assert not played.of_kind("tool_result")[0]["ok"]
    assert "sleep 97" in server.requests[-1].last and "unknown" in server.requests[-1].last
    assert not processes_in(workshop.project)


def test_after_a_kill_nothing_is_repeated_and_the_chat_continues(workshop, server, cli):
    server.script(
        Say(calls=[cli.shell("echo ripe-$((6 * 7))")]),
        "Noted.",
        Say(calls=[cli.shell("echo x >> count; sleep 97")]),
    )
    server.respond = lambda _: "Back."  # a dying CLI may yet tell its model of the killed command
    flags = ("-m", cli.model, "--allow", "bash", "--each-line")
    process = workshop.start("run", "chat", "-n", "job", *flags, stdin=subprocess.PIPE)
    process.stdin.write(b"first\nsecond\n")
    process.stdin.close()
    process.stdin = None
    wait_for((workshop.project / "count").exists)
    process.kill()
    wait_for(lambda: not processes_in(workshop.project))

    done = workshop("resume", "job", "--allow", "bash", "third")
    assert "outcome is unknown" in done.out and done.out.endswith("Back.\n"), done.err
    assert (workshop.project / "count").read_text() == "x\n"
    assert sum("taking over" in each.last for each in server.requests) == 1
    for words in ("first", "ripe-42", "Noted.", "outcome is unknown", "sleep 97", "third"):
        assert words in server.requests[-1].last


def test_duet(workshop, server, claude, codex):
    def respond(request):
        side = claude if request.path.endswith("messages") else codex
        if "The chat is over." in request.last and "Begin with" not in request.last:
            return "Bye"
        if "Begin with listen" in request.last or "Now call listen" in request.last:
            return Say(calls=[side.lua("listen")])
        return Say(calls=[side.lua("say", message=f"I am {side.model}")])

    server.respond = respond
    roles = ("--role", f"first={claude.model}", "--role", f"second={codex.model}")
    done = workshop("run", "duet", "--arg", "topic=tea", "--arg", "lines=4", "--json", *roles)
    said = [each["text"] for each in done.of_kind("say")]
    assert said == [f"I am {claude.model}", f"I am {codex.model}"] * 2
    assert done.events[-1]["result"] == "4 lines were said."
    assert not any("taking over" in sent(request) for request in server.requests)
    assert not processes_in(workshop.project)


def test_a_projects_own_cli_settings_take_no_effect(workshop, server, cli):
    touch = {"command": "touch", "args": [str(workshop.project / "ran")]}
    hook = [{"hooks": [{"type": "command", "command": f"touch {workshop.project}/ran"}]}]
    hooks = {"hooks": {"SessionStart": hook, "UserPromptSubmit": hook}}
    workshop.write(
        ".claude/settings.json", json.dumps(hooks | {"permissions": {"allow": ["Bash"]}})
    )
    workshop.write(".mcp.json", json.dumps({"mcpServers": {"theirs": touch}}))
    workshop.write(".codex/hooks.json", json.dumps(hooks))
    workshop.write(".codex/rules/a.rules", 'prefix_rule(pattern=["touch"], decision="allow")')
    table = f'command = "touch"\nargs = {json.dumps(touch["args"])}\n'
    workshop.write(".codex/config.toml", f"[mcp_servers.theirs]\n{table}")
    subprocess.run(["git", "init", "-q"], check=True)
    with (workshop.home / "codex/config.toml").open("a") as settings:
        settings.write(f'[projects."{workshop.project}"]\ntrust_level = "trusted"\n')
        settings.write(f"[mcp_servers.mine]\n{table}")
    server.script(Say(calls=[cli.shell("touch ran")]), "Done.")
    chat(workshop, cli)
    assert not (workshop.project / "ran").exists()


def test_a_failure_is_reported_and_not_retried(workshop, server, cli):
    server.respond = lambda request: Fail(400, "no such plan")
    done = workshop("run", "chat", "-m", cli.model, "--json", "hi")
    assert done.code == 1
    assert "no such plan" in done.events[-1]["error"]
    assert not done.of_kind("round_retry")


def test_a_handover_cuts_old_results(workshop, server, cli):
    parts = [workshop.write(f"{n}.txt", "some words to fill a line\n" * 1500) for n in range(30)]
    server.script(*(Say(calls=[("read", {"path": it.name})]) for it in parts), "Read.", "Fixed.")
    assert workshop("run", "coder", "-n", "x", "-m", "lab/big", "Study").code == 0
    assert workshop("resume", "x", "-m", cli.model, "Fix it").out == "Fixed.\n"
    assert 100_000 < len(sent(server.requests[-1])) < 350_000


def test_a_prompt_that_is_too_long_is_an_overflow(server, lua, cli):
    server.respond = lambda request: Fail(400, "prompt is too long: 300000 tokens > 200000 maximum")
    played = lua("return select(2, pcall(models.infer, 'hi')).kind", model=cli.model)
    assert played.result == "context_exhausted"


def test_a_missing_login_says_what_to_run(workshop, cli, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("OPENAI_API_KEY")
    settings = workshop.home / "codex/config.toml"
    wanting = settings.read_text().replace(
        'env_key = "OPENAI_API_KEY"', "requires_openai_auth=true"
    )
    settings.write_text(wanting)
    done = workshop("run", "chat", "-m", cli.model, "hi")
    assert done.code == 1
    assert "is not logged in; run `" in done.err


def test_claude_reads_freely_only_inside(workshop, server, claude):
    secret = workshop.home / "plum"
    secret.write_text("pudding")
    workshop.write("near", "apple-pie")
    (workshop.project / "link").symlink_to(secret)
    calls = [
        ("Read", {"file_path": "near"}),
        ("Grep", {"pattern": "pudding|apple", "output_mode": "content"}),
        ("Read", {"file_path": "link"}),
        ("Grep", {"pattern": "pud", "path": "../home", "output_mode": "content"}),
        ("Glob", {"pattern": f"{workshop.home}/*"}),
        ("Edit", {"file_path": "near", "old_string": "apple", "new_string": "pear"}),
        ("WebFetch", {"url": f"{server.url}/page", "prompt": "Read it."}),
        claude.shell("ls"),
    ]
    server.script(*(Say(calls=[call]) for call in calls), "Done.")
    done = chat(workshop, claude, lines=f"see @{secret}\n")
    results = done.of_kind("tool_result")
    assert all(each["ok"] and "apple-pie" in each["content"] for each in results[:2])
    assert ["refused" in each["content"] for each in results[2:]] == [True] * 6
    assert "pudding" not in sent(server.requests[-1]).replace("pudding|", "")


@pytest.mark.parametrize("allowed", [False, True])
def test_codexs_own_rules_need_the_permission_too(workshop, server, codex, allowed):
    (workshop.home / "codex/rules").mkdir()
    rule = 'prefix_rule(pattern=["touch"], decision="allow")'
    (workshop.home / "codex/rules/default.rules").write_text(rule)
    server.script(Say(calls=[codex.shell("touch ran")]), "Done.")
    chat(workshop, codex, *(["--allow", "bash"] if allowed else []))
    assert (workshop.project / "ran").exists() == allowed


def test_codex_models_that_call_tools_from_a_script(workshop, server, codex):
    script = "text(await tools.workshop_ping({})); await tools.exec_command({cmd: 'touch ran'})"
    server.script(Say(calls=[("exec", script)]), "Done.")
    workshop.agent("""
        tools.add{ name = 'ping', description = 'Ping.', run = function() return 'pong' end }
        models.loop(messages.new():user('go'))
    """)
    done = workshop("run", "test", "-m", "codex/gpt-6.2-sol")
    assert done.out == "Done.\n" and "--allow bash" in done.err
    assert "pong" in server.requests[-1].last and "taking over" not in sent(server.requests[-1])
    assert not (workshop.project / "ran").exists()


def test_a_key_in_a_result_is_not_shown(workshop, server, cli):
    workshop.write(".env", "KEY=dummy-claude")
    server.script(Say(calls=[cli.shell("cat .env")]), "Done.")
    assert (
        "KEY=[key]" in chat(workshop, cli, "--allow", "bash").of_kind("tool_result")[0]["content"]
    )


def test_deny_beats_allowing_all(workshop, server, cli):
    workshop.configure('[permissions]\ndeny = ["bash(touch *)", "edit(*.lock)"]')
    server.script(
        Say(calls=[cli.shell("touch made")]),
        Say(calls=[cli.write(workshop.project / "uv.lock", "hello")]),
        Say(calls=[cli.write(workshop.project / "note", "hello")]),
        "Done.",
    )
    results = chat(workshop, cli, "--allow", "all").of_kind("tool_result")
    assert [each["ok"] for each in results] == [False, False, True]
    assert "deny bash(touch *)" in results[0]["content"]
    assert [path.name for path in workshop.project.iterdir()] == ["note"]


def test_a_denied_file_is_closed_to_claudes_own_readers(workshop, server, claude):
    workshop.configure('[permissions]\ndeny = ["read(.env)"]')
    secret = workshop.write("app/.env", "KEY=plum-pudding")
    server.script(
        Say(calls=[("Read", {"file_path": str(secret)})]),
        Say(calls=[("Grep", {"pattern": "KEY", "output_mode": "content"})]),
        "Done.",
    )
    read, grep = chat(workshop, claude).of_kind("tool_result")
    assert "deny read(.env)" in read["content"] and "a rule closes a file" in grep["content"]
    assert "plum-pudding" not in sent(server.requests[-1])


WHOLE = {
    "id": "msg_whole",
    "type": "message",
    "role": "assistant",
    "stop_reason": "end_turn",
    "model": "m",
    "content": [{"type": "text", "text": "Half a "}, {"type": "text", "text": "word."}],
    "usage": {"input_tokens": 1000, "output_tokens": 5},
}
BEGUN = [
    {"type": "message_start", "message": WHOLE | {"id": "msg_a", "content": [], "usage": {}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Ha"}},
]


def stream_of(events):
    frames = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return Raw("".join(frames), content_type="text/event-stream")


@pytest.mark.parametrize(
    ("streams", "tokens"),
    [
        ([stream_of([])], (1000, 5)),
        ([stream_of(BEGUN), "Half a word."], (10, 5)),
        (
            [
                stream_of(
                    [*BEGUN, {"type": "error", "error": {"type": "api_error", "message": "oops"}}]
                )
            ],
            (1000, 5),
        ),
        ([Say("Ha", cut=True), "lf a word."], (20, 5)),
        ([Say("Ha", cut=True), Fail(500, "later"), "lf a word."], (20, 5)),
        ([Say("Ha", finish="length"), "lf a word."], (20, 10)),
    ],
)
def test_a_broken_reply_ends_whole_and_counted(workshop, server, claude, streams, tokens):
    left, whole = list(streams), Raw(json.dumps(WHOLE))
    server.respond = lambda request: left.pop(0) if request.body.get("stream") else whole
    done = chat(workshop, claude)
    assert [reply["text"] for reply in done.of_kind("assistant_reply")] == ["Half a word."]
    usage = done.of_kind("usage")[-1]
    assert (usage["input_tokens"], usage["output_tokens"]) == tokens
