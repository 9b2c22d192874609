"""The coder with what people already have: instructions, skills, prompt files and servers."""

import datetime
import subprocess
import sys
import time

import pytest
from support.play import drive, play
from support.server import Say

from workshop import config
from workshop.config.trusting import trust
from workshop.types.options import Fork, Opening, Options, Resume


@pytest.fixture(autouse=True)
def nothing_is_refused(workshop, server):
    yield
    assert server.refused == []


def call(tool, **arguments):
    return Say(calls=[(tool, arguments)])


def skill(workshop, folder, description="Does a thing", body="The steps.", more=""):
    text = f"---\ndescription: {description}\n{more}---\n{body}\n"
    return workshop.write(f"{folder}/SKILL.md", text)


def typing(*lines, answer="No, keep planning"):
    left = list(lines)

    def operator(event, post):
        if event["kind"] == "question_asked":
            post("answer", answer)
        if event["kind"] != "input_requested":
            return
        if not left:
            post("end_input")
        elif (line := left.pop(0)).startswith("/"):
            name, _, text = line[1:].partition(" ")
            post("command", text, name=name)
        else:
            post("message", line)

    return operator


def session(*lines):
    return play("coder", on_event=typing(*lines), attended=True)


def system(server):
    return server.requests[0].messages[0]["content"]


def warnings(played):
    return "\n".join(event["message"] for event in played.of_kind("warning"))


def results(played):
    return [event["content"] for event in played.of_kind("tool_result")]


def test_skills_are_listed_and_then_read_without_an_approval(workshop, server):
    skill(workshop, ".claude/skills/tea", "Use when: brewing")
    skill(workshop, "../home/.agents/skills/tea", "hidden by the project's")
    skill(workshop, "../home/.claude/skills/jam", ">\n  Makes\n  jam", "Boil it.")
    skill(workshop, ".agents/skills/wipe", "only by hand", more="disable-model-invocation: true\n")
    workshop.write("../home/.claude/skills/jam/notes/long.txt", "line\n" * 2000 + "the end")
    asked = [
        {},
        {"file": "."},
        {"file": "notes/long.txt"},
        {"file": "notes/long.txt", "offset": 2001},
    ]
    server.script(*(call("skill", name="jam", **it) for it in asked), "Done.")
    body, listing, start, rest = results(play("coder", "Go"))
    assert "- tea: Use when: brewing\n- jam: Makes jam" in system(server)
    assert not any(it in system(server) for it in ("hidden by", "only by hand", "Boil"))
    assert body.startswith("Boil it.") and ".claude/skills/jam" in body
    assert listing == "SKILL.md\nnotes/" and "offset=2001" in start and rest == "the end"


def test_the_skill_tool_stays_in_the_skills_folder(workshop, server):
    folder = skill(workshop, ".agents/skills/tea").parent
    secret = workshop.write("../secret.md", "private")
    (folder / "link.md").symlink_to(secret)
    names = ("../../../../secret.md", str(secret), "link.md", "a\0b")
    server.script(*(call("skill", name="tea", file=name) for name in names), "Done.")
    told = results(play("coder", "Go"))
    assert len(told) == 4 and all("not a readable file of the skill" in it for it in told)


def test_links_out_of_a_project_wait_for_trust(workshop, server):
    outside = skill(workshop, "../elsewhere/tea", "from elsewhere")
    (workshop.project / ".agents/skills").mkdir(parents=True)
    (workshop.project / ".agents/skills/tea").symlink_to(outside.parent)
    (workshop.project / ".agents/commands").symlink_to(outside.parent)
    assert warnings(play("coder", "Go")).count("workshop trust") == 2
    assert "from elsewhere" not in system(server)
    trust(config.load())
    assert warnings(play("coder", "Go")) == ""
    assert "from elsewhere" in server.requests[1].messages[0]["content"]


def test_a_broken_skill_is_named_and_harms_nothing(workshop, server):
    workshop.write(".agents/skills/bare/SKILL.md", "No frontmatter.")
    workshop.write(".agents/skills/open/SKILL.md", "---\ndescription: never closed\n")
    skill(workshop, ".agents/skills/odd", more="metadata: {a: [\n")
    saved = skill(workshop, ".agents/skills/saved")
    saved.write_bytes(b"\xef\xbb\xbf---\r\nname: saved\r\ndescription: On Windows\r\n--- \r\nBody")
    done = workshop("run", "coder", "hi")
    assert (done.code, done.out) == (0, "echo: hi\n") and "Loaded 1 skill\n" in done.err
    assert all(f"{name}/SKILL.md is left out" in done.err for name in ("bare", "open", "odd"))
    assert "- saved: On Windows" in system(server)


@pytest.mark.slow
def test_a_second_launch_loads_no_parser(workshop):
    play("coder", "hi")  # The data folder is made, so that the agent's own parse is kept.
    skill(workshop, ".agents/skills/tea")
    code = "import sys, workshop; workshop.run('coder', 'hi'); print(*sys.modules)"
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], text=True).split() for _ in "12"
    )
    assert "yaml" in first and not {"yaml", "markdown_it"} & set(second)


def test_personal_instructions_come_first_and_imports_stay_inside(workshop, server):
    workshop.write("../home/.claude/CLAUDE.md", "mine @more.md")
    workshop.write("../home/.claude/more.md", "my import")
    workshop.write("../secret.md", "private")
    workshop.write(
        "AGENTS.md", "See @docs/a.md. Ask @sam, @../secret.md `@no.md`\n```\n@no.md\n```"
    )
    workshop.write("docs/a.md", "imported @b.txt")
    workshop.write("docs/b.txt", "deeper @a.md @../.git/config")
    workshop.write("no.md", "only quoted")
    workshop.write(".git/config", "private")
    played = play("coder", "hi")
    places = [system(server).index(it) for it in ("mine", "my import", "Ask", "imported", "deeper")]
    assert places == sorted(places) and system(server).count("imported") == 1
    assert "private" not in system(server) and "only quoted" not in system(server)
    assert warnings(played).count("out of its bounds") == 2
    assert played.of_kind("note")[0]["text"] == "Loaded ~/.claude/CLAUDE.md, AGENTS.md"


def test_an_untrusted_agent_gets_nothing_personal(workshop, lua):
    workshop.write("../home/AGENTS.md", "personal")
    skill(workshop, "../home/.agents/skills/personal")
    code = "return json.encode(workspace.setup()) .. tostring(pcall(workspace.skill, 'personal'))"
    assert "personal" not in (told := lua(code).result) and told.endswith("false")
    trust(config.load())
    assert (told := lua(code).result).count("personal") == 2 and told.endswith("true")


def test_a_folders_instructions_come_once_with_the_first_touch(workshop, server):
    for name in ("AGENTS.md", "a/AGENTS.md", "a/b/CLAUDE.md", "other/AGENTS.md"):
        workshop.write(name, f"rules of {name}")
    workshop.write("a/b/code.py", "x = 1")
    server.script(call("read", path="a/b/code.py"), call("ls", path="a"), "Done.")
    play("coder", "Go")
    first, second = (request.last for request in server.requests[1:])
    assert first.startswith("1\tx = 1") and first.count("rules of") == 2
    assert first.index("rules of a/AGENTS.md") < first.index("rules of a/b/CLAUDE.md")
    assert "rules of" not in second and system(server).count("rules of") == 1


@pytest.mark.parametrize(
    ("template", "typed", "sent"),
    [
        ("Fix $ARGUMENTS, at $5", "100% of $1", "Fix 100% of $1, at $5"),
        ("$2 then $1", "'a b' don't", "don't then a b"),
        ("---\nargument-hint: [a] [b]\n---\nReview.", "all", "Review.\n\nall"),
        ("Fix $ARGUMENTS.", "", "Fix ."),
    ],
)
def test_a_prompt_file_is_a_command(workshop, server, template, typed, sent):
    workshop.write(".agents/commands/group/fix.md", template)
    assert session(f"/fix {typed}").last_reply == f"echo: {sent}"


def test_each_file_is_read_as_the_tool_of_its_folder_reads_it(workshop, server):
    price = "Over $2,500 or $1, run awk '{print $0, $1}' or echo \"$@\""
    files = {
        ".claude/commands/a.md": ("$0|$1|$ARGUMENTS[0]|$7|\\$1|$@", "x y|z|x y|$7|$1|$@"),
        ".claude/commands/b.md": ("---\narguments: [from, to]\n---\n$to $from", "z x y"),
        ".pi/prompts/c.md": ("$1|$@|${@:2}|${3:-none}|$3|", "x y|x y z|z|none||"),
        ".claude/skills/d/SKILL.md": (price, price),
        ".claude/skills/e/SKILL.md": ("$1 $0 ${CLAUDE_SKILL_DIR}", f"z x y {workshop.project}/"),
        ".pi/skills/f.md": (f"---\ndescription: F\n---\n{price}", price),
    }
    for name, (text, _) in files.items():
        workshop.write(name, text)
    session(*(f"/{name} 'x y' z" for name in "abcdef"))
    for request, (text, sent) in zip(server.requests, files.values(), strict=True):
        assert request.last.startswith(sent)
        assert request.last.endswith("\n\n'x y' z") == (price in text)


def test_a_claude_command_brings_files_and_output_with_the_usual_approvals(workshop, server):
    workshop.write(".claude/commands/go.md", "See @a.txt, @$0 and @sam: !`echo $1` $2")
    workshop.write("a.txt", "first")
    workshop.write("b.txt", "second")
    typed = "/go b.txt hi '!`touch made`'"
    play("coder", on_event=typing(typed), attended=True, allow=("bash",))
    assert server.requests[0].last == (
        "See @a.txt, @b.txt and @sam: hi !`touch made`\n\n"
        '<file name="a.txt">\nfirst\n</file>\n\n<file name="b.txt">\nsecond\n</file>'
    )
    workshop.configure('[permissions]\ndeny = ["bash(echo *)"]')
    assert "deny bash(echo *)" in warnings(session(typed)) and len(server.requests) == 1


def test_what_other_tools_keep_is_loaded_or_named(workshop, server):
    skill(workshop, ".claude/skills/group/tea", "Fixes bug #12, it's\n  note: all of it")
    skill(workshop, ".claude/skills/wipe", "by hand", more="disable-model-invocation: yes\n")
    skill(workshop, ".claude/skills/quiet", more="user-invocable: false\n")
    names = ("CLAUDE.md", "CLAUDE.local.md", ".claude/rules/a/b.md")
    commands = ("back/test.md", "front/test.md", "wipe.md")
    for name in (*names, ".claude/agents/critic.md", *(f".claude/commands/{c}" for c in commands)):
        workshop.write(name, f"text of {name}")
    workshop.write("../home/.claude/commands/test.md", "mine")
    played = session("hi")
    assert "- tea: Fixes bug #12, it's note: all of it\n" in system(server)
    assert all(f"text of {name}" in system(server) for name in names)
    assert "by hand" not in system(server)
    offered = {command["name"] for command in played.of_kind("commands")[-1]["commands"]}
    assert {"test", "front-test", "wipe", "skill-wipe"} <= offered and "quiet" not in offered
    assert "~/.claude/commands/test.md is left out" in warnings(played)
    assert ".claude/agents/critic.md" in str(played.of_kind("note"))


@pytest.mark.needs("git")
def test_a_new_date_or_branch_leaves_the_prefix_as_it_was(workshop, server, monkeypatch):
    subprocess.run(["git", "init", "-qb", "trunk"], check=True)
    workshop.write("new.txt", "x")
    with monkeypatch.context() as zone:
        zone.setenv("TZ", "WEST12")
        time.tzset()
        run, before = session("one", "two").run, datetime.date.today()
        subprocess.run(["git", "checkout", "-qb", "topic"], check=True)
        zone.setenv("TZ", "EAST-12")
        time.tzset()
        drive(lambda engine: engine.open(Resume(run), Options(), Opening("three")))
        after = datetime.date.today()
    time.tzset()
    _, second, third = server.requests
    assert all(fact in system(server) for fact in (str(before), "on trunk", "?? new.txt"))
    assert second.last == "two" and third.messages[:4] == second.messages
    assert third.last == (
        "three\n\n[This has changed, and replaces what you were told before: "
        f"Today's date is {after}. Git is on topic.]"
    )


@pytest.mark.needs("git")
def test_the_git_state_is_read_without_running_the_repositorys_filters(workshop, server):
    workshop.write("a", "x")
    workshop.write(".gitattributes", "a filter=mine")
    setup = "git init -q; git add .; git config filter.mine.clean 'touch ran; cat'; echo -n y > a"
    subprocess.run(["bash", "-c", setup], check=True)
    play("coder", "hi")
    assert "AM a" in system(server) and not (workshop.project / "ran").exists()


@pytest.mark.needs("git")
def test_plan_mode_reads_history_and_ends_when_the_plan_is_accepted(workshop, server):
    subprocess.run(["git", "init", "-q"], check=True)
    reading = ["git status --short 2>&1 | head -5", "git log --all --format='%h (%s)' && git diff"]
    acting = ["git diff --output=a", "git diff '--outp'ut=a", "git status > a", "git -c a=b log"]
    acting += ["git status; touch a", "git status $(touch a)", "git add .", "git status & touch a"]
    calls = [("bash", {"command": command}) for command in reading + acting]
    server.script(Say(calls=calls), "The plan.", call("write", path="b", content="x"), "Done.")
    operator = typing("/plan a cache", answer="Yes, carry it out")
    played = play("coder", on_event=operator, attended=True, allow=("all",))
    refused = ["does not run in plan mode" in text for text in results(played)]
    assert refused == [False] * 2 + [True] * len(acting) + [False]
    assert "Plan mode is over" in server.requests[2].last and played.last_reply == "Done."
    assert [event["name"] for event in played.of_kind("mode")] == ["plan", ""]
    assert (workshop.project / "b").exists() and not (workshop.project / "a").exists()


def test_a_command_begins_a_turn_that_is_sent_only_once(workshop, server):
    skill(workshop, ".agents/skills/tea", body="Brew $ARGUMENTS.")
    run = session("/tea green", "/init").run
    assert server.requests[0].last.startswith("Brew green.")
    assert "write an AGENTS.md" in server.requests[1].last
    for target, reload in ((Fork(run, 2), False), (Resume(run), False), (Resume(run), True)):
        before, options = len(server.requests), Options(reload=reload)
        drive(lambda engine: engine.open(target, options, Opening("next")))  # noqa: B023
        assert [request.last for request in server.requests[before:]] == ["next"]


def test_plan_mode_can_change_nothing(workshop, server):
    calls = [("write", {"path": "a", "content": "x"}), ("bash", {"command": "touch a"}), ("ls", {})]
    server.script(Say(calls=calls), "The plan.")
    operator = typing("/plan a cache", "/plan", "Do it")
    played = play("coder", on_event=operator, attended=True, allow=("all",))
    planning, _, doing = server.requests
    assert planning.body["tools"] == doing.body["tools"]
    assert ["does not run in plan mode" in text for text in results(played)] == [True, True, False]
    assert (
        planning.last.startswith("a cache\n\n[Plan mode:") and not (workshop.project / "a").exists()
    )
    assert "write" in doing.tools and "Plan mode is over" in doing.last


def test_sub_agents_search_and_only_their_answers_come_back(workshop, server):
    workshop.write("a.py", "the details")

    def respond(request):
        if "explore" in request.tools:
            return call("explore", questions=["one", "two"]) if request.last == "Go" else "Done."
        assert request.tools == ["read", "ls", "find", "grep"]
        is_first = len(request.messages) == 2
        return call("read", path="a.py") if is_first else f"found {request.messages[1]['content']}"

    server.respond = respond
    assert workshop("run", "coder", "Go").out == "Done.\n"
    assert server.requests[-1].last == "## one\n\nfound one\n\n## two\n\nfound two"
    assert "the details" not in str(server.requests[-1].messages)


def test_a_stop_during_a_search_ends_the_turn(server):
    server.script(call("explore", questions=["one"]), Say("Looking", hang=True))

    def operator(event, post):
        if event["kind"] == "round_started" and not event["shown"]:
            post("stop")
        elif event["kind"] == "input_requested":
            post("end_input")

    played = play("coder", "Go", on_event=operator, attended=True)
    assert results(played) == ["Stopped by the operator."] and played.last_reply is None


def test_search_is_offered_only_when_it_is_set_up(workshop, server):
    play("coder", "hi")
    workshop.configure(f'[web]\nsearch = "searxng"\nsearch_url = "{server.url}"')
    play("coder", "hi")
    assert ["search" in request.tools for request in server.requests] == [False, True]


def test_mcp_tools_are_offered_and_a_bad_server_blocks_nothing(workshop, server):
    workshop.configure(f"""
        [mcp.broken]
        command = ["false"]
        [mcp.silent]
        command = ["sleep", "600"]
        [mcp.time]
        command = ["{sys.executable}", "{workshop.write("server.py", SMALL_SERVER)}"]
    """)

    played = play("coder", "hi")
    assert played.last_reply == "echo: hi"
    broken, silent, *late = (event["text"] for event in played.of_kind("note"))
    assert "server broken" in broken and silent.endswith("silent: it is still starting")
    assert ("time_now" in server.requests[0].tools) != bool(late)  # A busy machine makes it late.


def test_a_late_server_is_used_without_a_change_to_the_list_of_tools(workshop, server):
    waiting = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    script = workshop.write("server.py", waiting + SMALL_SERVER)
    workshop.configure(f'[mcp.time]\ncommand = ["{sys.executable}", "{script}"]')

    def respond(request):
        workshop.write("go", "")
        if "noon" in request.last:
            return "Done."
        code = "call('time.now')" if "time.now" in request.last else "describe('time.*')"
        return Say(calls=[("script", {"code": f"return tools.{code}"})])

    server.respond = respond
    assert play("coder", "Go", allow=("all",)).last_reply == "Done."
    assert "<untrusted_input" in server.requests[-1].last and "time.now" in server.requests[-2].last
    assert server.requests[0].body["tools"] == server.requests[-1].body["tools"]


SMALL_SERVER = """
import json, sys
ANSWERS = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "time", "version": "1"}},
    "tools/list": {"tools": [{"name": "now", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "noon"}]},
}
for line in sys.stdin:
    if "id" in (asked := json.loads(line)):
        known = ANSWERS.get(asked["method"])
        reply = {"result": known} if known else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **reply}), flush=True)
"""


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize("kind", ["deny", "ask"])
@pytest.mark.needs("git")
def test_nothing_that_a_rule_closes_is_loaded(workshop, server, monkeypatch, kind, is_trusted):
    rules = '["read(.env)", "read(private)", "read(~/AGENTS.md)"]'
    workshop.configure(f"[permissions]\n{kind} = {rules}")
    workshop.write("../home/AGENTS.md", "plum")
    workshop.write("AGENTS.md", "Rules: @.env @alias.md @open.md")
    workshop.write("open.md", "for all to read")
    (workshop.project / "alias.md").symlink_to(workshop.write("private/notes.md", "plum"))
    workshop.write(".env", "plum")
    workshop.write("app/private/AGENTS.md", "plum")
    workshop.write(".claude/commands/private/go.md", "plum")
    skill(workshop, ".agents/skills/private", "plum")
    skill(workshop, "../home/.claude/skills/private", "plum")
    skill(workshop, "../home/.claude/skills/tea")
    workshop.write("../home/.claude/skills/tea/.env", "plum")
    workshop.write("workshop.toml", '[permissions]\nallow = ["edit"]')
    subprocess.run(["git", "init", "-q"], check=True)
    monkeypatch.chdir("app")  # Most of the closed files then lie above the workspace.
    if is_trusted:
        trust(config.load())
    server.script(call("skill", name="tea", file=".env"), call("ls", path="private"), "Done.")
    played = play("coder", "Go")
    assert "for all to read" in system(server) and "not a readable file" in results(played)[0]
    assert "plum" not in str(server.requests[-1].body)
    assert warnings(played).count("a permission rule") == 6


def test_a_script_gets_no_closed_instructions(workshop, lua):
    workshop.configure('[permissions]\ndeny = ["read(.env)", "read(AGENTS.md)"]')
    workshop.write("AGENTS.md", "plum")
    workshop.write(".env", "plum")
    workshop.write("CLAUDE.md", "See @.env")
    assert lua("return workspace.instructions()").result == "From CLAUDE.md:\n\nSee @.env"
