import json
import subprocess
from pathlib import Path

import pytest
from support.play import play
from support.server import Fail, Say
from support.workshop import wait_for

from workshop.providers.endpoints import SMALL_MODEL

ROLES = {"advocate": "lab/a", "challenger": "lab/b", "chair": "lab/c"}
SIDES = {"first": "lab/one", "second": "lab/two"}
CONTEST = Path(__file__).parents[2] / "agents/contest.md"


@pytest.fixture(autouse=True)
def nothing_is_refused(workshop, server):
    yield
    assert server.refused == []


def direction(action):
    return json.dumps({"action": action, "assessment": "Close.", "focus": "Cost."})


def debaters(server, *actions):
    chair = iter(actions)
    server.respond = lambda request: (
        next(chair) if request.model == "c" else f"point {len(server.requests)}"
    )


def test_debate_ends_when_the_chair_says(server):
    debaters(server, direction("continue"), f"```json\n{direction('conclude')}\n```")
    played = play("debate", "Tabs", roles=ROLES)
    assert json.loads(played.result) == {
        "direction": json.loads(direction("conclude")),
        "iterations": 2,
        "stopped_by": "condition",
    }
    assert [request.model for request in server.requests] == list("abcabc")
    room = server.requests[-1].last
    seen = ["Tabs", "advocate: point 1", "challenger: point 2", "chair: {", "challenger: point 5"]
    assert sorted(seen, key=room.index) == seen


def test_debate_ends_at_the_limit(server):
    debaters(server, direction("continue"))
    result = json.loads(play("debate", "Tabs", args={"rounds": 1}, roles=ROLES).result)
    assert (result["iterations"], result["stopped_by"]) == (1, "limit")


def test_an_invalid_chair_is_asked_again_and_never_heard(server):
    debaters(server, direction("dance"), direction("continue"), "We are done.", direction("sing"))
    played = play("debate", "Tabs", roles=ROLES)
    assert (played.exit_code, played.result) == (1, None)
    assert [request.model for request in server.requests] == list("abccabcc")
    assert "'dance' is not one of" in server.requests[3].last
    assert "dance" not in json.dumps(server.requests[4].body)


@pytest.mark.usefixtures("embedded_model")
@pytest.mark.timeout(600)
def test_a_real_model_in_the_chair_is_held_to_the_schema(server):
    server.script("Tabs let each reader choose a width.", "Spaces look the same everywhere.")
    played = play("debate", "Tabs or spaces", args={"rounds": 1}, roles={"chair": SMALL_MODEL})
    said = json.loads(played.result)["direction"]
    assert said.keys() == {"action", "assessment", "focus"}
    assert said["action"] in ("continue", "conclude", "unresolved")
    assert played.of_kind("assistant_reply")[-1]["model"] == SMALL_MODEL


@pytest.mark.slow
def test_debate_survives_a_kill_in_round_two(workshop, server):
    server.script("a1", "b1", direction("continue"), "a2", Say("b", hang=True))
    process = workshop.start("run", "debate", "Tabs", "-n", "x", "--role", "chair=lab/c")
    wait_for(lambda: server.hanging)
    process.kill()
    workshop.finish(process)
    server.script("b2", direction("unresolved"))
    assert json.loads(workshop("resume", "x", "--quiet").out)["iterations"] == 2
    assert len(server.requests) == 7 and server.requests[-1].model == "c"
    assert "advocate: a2\n\nchallenger: b2" in server.requests[-1].last


def polite(request):
    if "chat is over" in request.last:
        return "bye"
    if request.messages[-1]["role"] == "user" or "call listen" in request.last.lower():
        return Say(calls=[("listen", {})])
    return Say(calls=[("say", {"message": f"{request.model} {len(request.messages)}"})])


def lines(played):
    return [event["speaker"] for event in played.of_kind("say")]


def test_duet_takes_turns(server):
    server.respond = polite
    played = play("duet", "Rain", args={"lines": 5}, roles=SIDES)
    assert played.result == "5 lines were said."
    assert lines(played) == ["first", "second", "first", "second", "first"]
    heard = [request.last for request in server.requests if request.model == "two"]
    assert played.of_kind("say")[0]["text"] in heard


def test_say_refuses_what_breaks_the_rules(server):
    def say(text):
        return ("say", {"message": text})

    def respond(request):
        if request.model == "two":
            return polite(request)
        calls = [say("é" * 201), say("é" * 200), say("again"), ("listen", {}), say("late")]
        return Say(calls=calls) if len(request.messages) == 2 else "bye"

    server.respond = respond
    assert play("duet", "Rain", args={"lines": 2}, roles=SIDES).result == "2 lines were said."
    told = [request for request in server.requests if request.model == "one"][-1].messages[3:]
    expected = ["over 200", "Said", "not your turn", "is over", "Error: The chat is over"]
    assert all(part in message["content"] for part, message in zip(expected, told, strict=True))


@pytest.mark.parametrize(
    ("silent", "reply", "result"),
    [
        ("one", "I would rather not.", "0 lines were said."),
        ("two", Say("No.", delay=0.3), "1 line was said."),
    ],
)
def test_a_side_that_never_speaks_releases_the_other(server, silent, reply, result):
    def respond(request):
        if request.model == "two" == silent and len(request.messages) == 2:
            return Say(calls=[("listen", {})])
        return reply if request.model == silent else polite(request)

    server.respond = respond
    assert play("duet", "Rain", roles=SIDES).result == result


def test_a_side_that_fails_releases_the_other(server):
    server.respond = lambda request: (
        Fail(400, "gone") if request.model == "one" else polite(request)
    )
    played = play("duet", "Rain", roles=SIDES)
    assert played.exit_code == 1 and "gone" in played.error


@pytest.mark.slow
def test_duet_survives_a_kill(workshop, server):
    server.respond = lambda request: (
        Say("...", hang=True) if len(server.requests) == 9 else polite(request)
    )
    process = workshop.start("run", "duet", "Rain", "--arg", "lines=8", "-n", "x")
    wait_for(lambda: server.hanging)
    process.kill()
    workshop.finish(process)
    assert workshop("resume", "x", "--quiet").out == "8 lines were said.\n"


def test_a_stopped_duet_continues_at_its_first_resume(workshop, server):
    def respond(request):  # second's round is the older, so it is the first to be stopped
        is_opening = request.model == "one" and len(request.messages) == 2
        return polite(request) if is_opening else Say("...", hang=True)

    server.respond, streaming = respond, set()

    def operator(event, post):
        if event["kind"] == "text_delta" and len(streaming) < 2:
            streaming.add(event["round"])
            if len(streaming) == 2:
                post("stop")

    played = play("duet", "Rain", args={"lines": 2}, roles=SIDES, on_event=operator, attended=True)
    assert played.status == "cancelled"
    server.respond = polite
    assert workshop("resume", played.run, "--quiet").out == "2 lines were said.\n"


def test_text_for_an_agent_that_never_asks_is_refused_before_any_round(workshop, server):
    server.script(Fail(400, "down"))
    workshop("run", "debate", "Tabs", "-n", "x")
    done = workshop("resume", "x", "a note")
    assert done.code == 2 and "never asks for input" in done.err and len(server.requests) == 1


def ralph(allow=("all",), on_event=None, **args):
    return play("ralph", "Fix it", args={"pause": 0, **args}, allow=allow, on_event=on_event)


def test_ralph_forgives_a_round_and_ends_on_the_check(server):
    server.script(Fail(400, "hiccup"), "Not yet", Say(calls=[("bash", {"command": "touch ok"})]))
    assert ralph(check="test -f ok").result == "The check passed after round 3."
    assert [len(request.messages) for request in server.requests] == [2, 2, 2, 4]
    assert {request.messages[1]["content"] for request in server.requests} == {"Fix it"}


def test_ralph_without_a_check_does_every_round(server):
    assert ralph(rounds=2).result == "All 2 rounds are done."
    server.script(Fail(400, "hiccup"))
    assert ralph(rounds=2).result == "All 2 rounds are done, of which 1 failed."


@pytest.mark.parametrize(
    ("reply", "moment"),
    [
        (Say("...", hang=True), "text_delta"),
        (Say(calls=[("bash", {"command": "echo go; sleep 60"})]), "tool_output"),
    ],
)
def test_ralph_does_not_forgive_a_stop(server, reply, moment):
    server.script(reply)
    played = ralph(on_event=lambda event, post: event["kind"] == moment and post("stop"))
    assert (played.status, len(server.requests)) == ("cancelled", 1)


@pytest.mark.slow
def test_ralph_that_runs_out_of_credit_fails_and_can_resume(workshop, server):
    server.script("One", *[Fail(402, "no credit")] * 3)
    played = ralph(rounds=6)
    assert (played.exit_code, len(server.requests)) == (1, 4)
    assert "All 6 rounds are done" in workshop("resume", played.run).out


def test_ralph_stops_if_it_may_not_run_the_check(server):
    played = ralph(allow=(), check="true")
    assert played.exit_code == 1 and "--allow bash" in played.of_kind("warning")[0]["shell"]


@pytest.mark.slow
def test_ralph_survives_a_kill(workshop, server):
    server.script("one", Say("...", hang=True))
    process = workshop.start(
        "run", "ralph", "Go", "--arg", "pause=0", "--arg", "rounds=3", "-n", "x"
    )
    wait_for(lambda: server.hanging)
    process.kill()
    workshop.finish(process)
    assert workshop("resume", "x", "--quiet").out == "All 3 rounds are done.\n"
    assert len(server.requests) == 4


def git(*arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=<>", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
@pytest.mark.needs("git")
def test_contest_leaves_two_branches_and_the_checkout_as_it_was(workshop, server):
    workshop.write("a.txt", "old")
    for command in ("init", "add .", "commit -m start"):
        git(*command.split())
    workshop.write("a.txt", "my unsaved work")

    def respond(request):
        if request.model == "m":
            assert "+by l" in request.last and "+by r" in request.last
            return '{"winner": "right", "why": "Neater."}'
        write = ("write", {"path": "a.txt", "content": f"by {request.model}"})
        lock = ("write", {"path": "A.lock", "content": "pinned\n" * 9000})
        read = ("read", {"path": "a.txt"})
        return Say(calls=[read, lock, write]) if len(request.messages) == 2 else "Done."

    server.respond = respond
    played = play(CONTEST, "Change it", roles={"left": "lab/l", "right": "lab/r"}, allow=("write",))
    assert played.result == f"workshop/{played.run}/right", played.error
    assert git("show", f"{played.result}:a.txt") == "by r"
    assert git("show", f"workshop/{played.run}/left:a.txt") == "by l"
    assert git("status", "--porcelain") == " M a.txt\n"
    assert (workshop.project / "a.txt").read_text() == "my unsaved work"
    speakers = {event["speaker"] for event in played.of_kind("assistant_tool_calls")}
    assert speakers == {"left", "right"}
    assert "uncommitted changes" in played.of_kind("warning")[0]["message"]
    assert git("worktree", "list").count("detached") == 2
    (by_hand,) = workshop.home.glob("**/worktrees/left/a.txt")
    by_hand.write_text("by hand")
    assert "on no branch" in workshop("forget", played.run).err
    git("-C", by_hand.parent, "commit", "-am", "By hand")
    assert "on no branch" in workshop("forget", played.run).err
    git("-C", by_hand.parent, "branch", "mine")
    workshop("forget", played.run)
    assert len(git("worktree", "list").splitlines()) == 1
    assert git("show", f"{played.result}:a.txt") == "by r"


@pytest.mark.slow
@pytest.mark.needs("git")
def test_a_contest_that_a_provider_failed_is_resumed(workshop, server):
    for command in ("init", "commit --allow-empty -m start"):
        git(*command.split())
    write = Say(calls=[("write", {"path": "a.txt", "content": "new"})])

    def respond(request):
        if request.model == "down":
            return Fail(400, "out of order")
        if not request.tools:
            return '{"winner": "left", "why": "First."}'
        return write if len(request.messages) == 2 else "Done."

    server.respond = respond
    failed = workshop("run", CONTEST, "Go", "-m", "lab/down", "--allow", "write", "-n", "x")
    assert failed.code == 1 and "--allow" not in failed.err.partition("to resume")[0]
    done = workshop("resume", "x", "-m", "lab/m", "--allow", "write", "--quiet")
    assert done.out.endswith("/left\n"), done.err


@pytest.mark.needs("git")
def test_a_worktree_keeps_its_branch_when_a_chat_resumes(workshop):
    for command in ("init", "commit --allow-empty -m start"):
        git(*command.split())
    workshop.agent(
        """
        local tree = workspace.worktree('w')
        while true do
          local name = input.ask()
          tools.call('write', { path = tree.path .. '/' .. name, content = '' })
          tree:commit(name)
        end
    """,
        front="plugins: [user-input]",
    )
    run = play("test", "one", allow=("write",)).run
    assert workshop("resume", run, "two", "--allow", "write").code == 0
    assert git("ls-tree", "--name-only", f"workshop/{run}/w") == "one\ntwo\n"
    (workshop.project / ".git").rename(workshop.project / "moved")
    assert "save what you need" in workshop("forget", run).err


@pytest.mark.needs("git")
def test_a_worktree_needs_approval_and_a_repository(lua):
    code = "return select(2, pcall(workspace.worktree, 'a')).message"
    assert "refused" in lua(code).result
    assert "needs a git repository" in lua(code, allow=("worktree",)).result
