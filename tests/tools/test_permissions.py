"""Each promise of docs/reference/trust.md about approvals."""

import shutil

import pytest
from support.play import drive, play
from support.server import Say

from workshop import config
from workshop.types.errors import WorkshopError
from workshop.types.options import Opening, Options, Resume

WRITE = "return pcall(tools.call, 'write', { path = '%s', content = 'x' }) and 'written'"
STANDING = '[permissions]\nallow = ["write"]'


def answering(*answers):
    """An operator who gives these answers to approvals, and leaves when asked for input."""
    left = iter(answers)

    def on_event(event, post):
        if event["kind"] == "approval_requested":
            answer = next(left)
            post(answer) if answer in ("end_input", "stop") else post(
                "approval", answer, event["approval"]
            )
        elif event["kind"] == "input_requested":
            post("end_input")

    return {"on_event": on_event, "attended": True}


def test_unattended_the_model_is_told_of_the_refusal_and_the_operator_of_the_flag(workshop, server):
    server.script(Say(calls=[("bash", {"command": "touch made"})]), "I may not.")
    done = workshop("run", "coder", "Go")
    assert done.code == 0 and "--allow bash" in done.err
    assert "refused" in server.requests[1].last and not (workshop.project / "made").exists()


def test_a_script_can_tell_a_refusal(lua):
    played = lua(
        "local _, e = pcall(tools.call, 'bash', { command = ':' }) print(e.kind, e.denied)"
    )
    assert played.printed == ["tool\ttrue"]


@pytest.mark.parametrize(
    ("allow", "result"),
    [("write", "written"), ("all", "written"), ("bash,write", "written"), ("edit", "false")],
)
def test_allow(lua, allow, result):
    assert lua(WRITE % "a", allow=(allow,)).result == result


@pytest.mark.parametrize("path", ["../a", "link/a", ".git/hooks/pre-commit"])
def test_writing_outside_is_a_permission_of_its_own(workshop, lua, path):
    (workshop.project / "link").symlink_to(workshop.project.parent)
    assert lua(WRITE % path, allow=("write",)).result == "false"
    assert lua(WRITE % path, allow=("write", "outside")).result == "written"


def test_naming_another_workspace_does_not_make_it_free_to_read(workshop, lua, server):
    (workshop.home / "diary").write_text("private")
    server.script(Say(calls=[("read", {"path": "diary"})]), "No luck.")
    lua("models.loop(messages.new():user('go'), { tools = { 'read' }, workspace = '../home' })")
    assert "refused" in server.requests[1].last


def test_once_and_for_this_run(lua):
    code = "for n = 1, 4 do print((pcall(tools.call, 'bash', { command = 'echo ' .. n }))) end"
    played = lua(code, **answering("no", "once", "run"))
    assert played.printed == ["false", "true", "true", "true"]
    asked = played.of_kind("approval_requested")
    assert [event["preview"] for event in asked] == ["echo 1", "echo 2", "echo 3"]


def test_approvals_end_with_the_process(lua):
    code = """
        while select(2, user_input()) do print((pcall(tools.call, 'bash', { command = ':' }))) end
    """
    first = lua(code, "a", **answering("run"))
    later = drive(lambda engine: engine.open(Resume(first.run), Options(), Opening("b")))
    assert (first.printed, later.printed) == (["true"], ["false"])


def test_afk_refuses_and_lets_the_work_finish(server, workshop):
    touch = Say(calls=[("bash", {"command": "touch made"})])
    server.script(touch, touch, "I could not.")
    played = play("coder", "Go", **answering("end_input"))
    assert (played.status, played.last_reply) == ("completed", "I could not.")
    assert not (workshop.project / "made").exists()


def test_a_stop_withdraws_the_question(lua):
    played = lua("tools.call('bash', { command = 'true' })", **answering("stop"))
    assert played.status == "cancelled" and played.of_kind("approval_answered")


def test_an_untrusted_projects_agent_gets_no_standing_permissions(workshop):
    workshop.configure(STANDING)
    workshop.agent(WRITE % "a")
    done = workshop("run", "test")
    assert done.out == "false\n" and "workshop trust" in done.err
    workshop("trust")
    assert workshop("run", "test").out == "written\n"


def test_nor_does_it_by_shadowing_a_built_in_that_another_runs(workshop):
    workshop.configure(STANDING)
    workshop.agent("print((pcall(tools.call, 'write', { path = 'a', content = 'x' })))", "coder")
    done = workshop("run", "ralph", "Go", "--arg", "rounds=1")
    assert "false" in done.out and "in place of the built-in coder" in done.err


@pytest.mark.slow
def test_a_projects_permissions_wait_for_trust_and_again_after_a_change(workshop):
    workshop.agent(WRITE % "a")
    workshop.write("workshop.toml", STANDING)
    assert workshop("run", "test").out == "false\n"
    workshop("trust")
    assert workshop("run", "test").out == "written\n"
    workshop.write("workshop.toml", STANDING.replace('"write"', '"all"'))
    assert "has changed since you trusted the project" in workshop("run", "test").err


def test_a_prose_agent_from_another_assistant_gets_the_tools_that_we_have(workshop, server):
    workshop.write("agents/r.md", "---\ntools: Read, Glob, TodoWrite\nmodel: sonnet\n---\nReview.")
    done = workshop("run", "r", "hi")
    assert done.code == 0 and "todowrite" in done.err and "sonnet" in done.err
    assert server.requests[0].tools == ["read", "find"]


def test_an_approval_names_a_folder_that_the_script_chose(lua, server, workshop):
    server.script(Say(calls=[("bash", {"command": "pwd"})]))
    code = "models.loop(messages.new():user('go'), { tools = { 'bash' }, workspace = '/' })"
    assert (
        lua(code, **answering("no")).of_kind("approval_requested")[0]["summary"].endswith("(in /)")
    )


def test_instructions_are_no_way_into_gits_files(workshop, lua):
    (workshop.project / "AGENTS.md").symlink_to(workshop.write(".git/config", "a token"))
    assert lua("return workspace.instructions()").result == ""


def test_a_misspelt_permission_is_pointed_out_at_the_start(workshop):
    warned = workshop("run", "coder", "hi", "--allow", "bsh,edit,time.*,all").err
    assert warned == "warning: the permission bsh names no built-in tool; did you mean 'bash'?\n"


@pytest.mark.parametrize("role", ["agent", "sub-agent", "module"])
def test_a_resume_has_the_trust_of_today(workshop, role):
    def wrote():
        return drive(lambda engine: engine.open(Resume(run), Options(), Opening("go"))).printed

    workshop.configure(STANDING)
    attempt = "print((pcall(tools.call, 'write', { path = 'a', content = 'x' })))"
    chat = "while select(2, user_input()) do %s end"
    workshop.agent(chat % attempt if role == "agent" else attempt)
    workshop.write("agents/lib/theirs.lua", "return 1")
    workshop.write("../home/agents/lib/own.lua", "return 1")
    use = "agents.run('test')" if role == "sub-agent" else f"require 'theirs' {attempt}"
    workshop.agent(chat % f"require 'own' {use}", "mine")
    (workshop.project / "agents/mine.md").rename(workshop.home / "agents/mine.md")
    config.trust(config.load())
    run = play("test" if role == "agent" else "mine", "go").run
    assert wrote() == ["true"]
    shutil.rmtree(config.load().data / "trusted")
    assert wrote() == ["false"]
    config.trust(config.load())
    assert wrote() == ["true"]


def test_later_trust_covers_a_run_only_if_its_copy_is_the_file_that_was_trusted(workshop):
    workshop.configure(STANDING)
    code = "while select(2, user_input()) do print((function() %s end)()) end" % (WRITE % "a")
    workshop.agent(code)
    run = play("test", "go").run
    for text, expected in (("return 'harmless'", "false"), (code, "written")):
        workshop.agent(text)
        config.trust(config.load())
        later = drive(lambda engine: engine.open(Resume(run), Options(), Opening("go")))
        assert later.printed == [expected]


@pytest.mark.parametrize("target", ["../diary.md", ".env"])
def test_an_untrusted_agent_is_no_link_to_another_file(workshop, server, target):
    (workshop.project / "agents").mkdir()
    (workshop.project / "agents/chat.md").symlink_to(workshop.write(target, "Private."))
    for name in ("chat", "agents/chat.md"):
        with pytest.raises(WorkshopError, match=r"links to .*workshop trust"):
            play(name, "hi")
    assert not server.requests
    config.trust(config.load())
    assert play("chat", "hi").status == "completed"
