import subprocess

import pytest
from support.server import Say
from support.terminal import ESC, Terminal

pytestmark = pytest.mark.slow

SHIFT_TAB = "\x1b[Z"


def write(path):
    return Say(calls=[("write", {"path": path, "content": "new\n"})])


def in_mode(terminal, mode):
    def status_line():
        return terminal.text.rpartition("\n")[2].removeprefix("coder · lab/m · ")

    return terminal.until(lambda: status_line().split(" (")[0].split("  ")[0] == mode, mode)


def test_one_key_steps_through_the_modes(workshop, has_sandbox):
    with Terminal("run", "coder") as coder:
        in_mode(coder.prompt(), "ask").type("a draft")
        for mode in ("accept edits", "sandbox", "plan · sandbox", "ask"):
            in_mode(coder.type(SHIFT_TAB), mode)
        in_mode(coder.type(SHIFT_TAB * 3), "plan · sandbox").prompt("a draft")


def test_only_ordinary_edits_are_accepted(workshop, server):
    secret = workshop.write(".env", "A=1")
    edit = Say(calls=[("edit", {"path": ".env", "old_text": "1", "new_text": "2"})])
    touch = Say(calls=[("bash", {"command": "touch b"})])
    server.script(write("a"), write("workshop.toml"), write("../out"), edit, touch)
    with Terminal("run", "coder") as coder:
        in_mode(coder.prompt().type(SHIFT_TAB), "accept edits").send("go")
        for subject in ("? write workshop.toml", "out (outside", "? edit .env", "touch b"):
            coder.expect(subject)
            coder.until(lambda: "Allow it?" in coder.text.rpartition("\n? ")[2]).send("n")
        coder.expect("echo: ")
    assert sorted(path.name for path in workshop.project.iterdir()) == [".env", "a"]
    assert secret.read_text() == "A=1"


def test_the_mode_lasts_for_forks_new_conversations_and_resumes(workshop, server):
    with Terminal("run", "coder", "-n", "first") as coder:
        in_mode(coder.prompt().send("/permissions edits"), "accept edits").send("one")
        coder.expect("echo: one").prompt().send("/retry").expect("Trying message 1 again")
        in_mode(coder.prompt(), "accept edits").send("/new").expect("New conversation")
        in_mode(coder.prompt(), "accept edits")
    with Terminal("resume", "first") as coder:
        in_mode(coder.prompt(), "accept edits").send("/new").expect("New conversation")
        in_mode(coder.prompt(), "accept edits")


def test_the_sandbox_lasts_for_a_new_conversation_after_a_resume(workshop, has_sandbox):
    with Terminal("run", "coder", "--sandbox", "-n", "first") as coder:
        coder.prompt().send("one").expect("echo: one").prompt()
    with Terminal("resume", "first") as coder:
        in_mode(coder.prompt().send("/new").expect("New conversation").prompt(), "sandbox")


def test_a_sandbox_that_was_left_stays_off_in_a_fork(workshop, has_sandbox):
    with Terminal("run", "coder", "--sandbox") as coder:
        in_mode(coder.prompt().send("/permissions ask"), "ask").send("one")
        coder.expect("echo: one").prompt().send("/retry").expect("Trying message 1 again")
        in_mode(coder.prompt(), "ask")


def test_during_a_turn_the_key_skips_plan_and_answers_nothing(workshop, server, has_sandbox):
    server.script(write("a"))
    with Terminal("run", "coder", "go", "-i") as coder:
        coder.expect("Allow it?")
        for mode in ("accept edits", "sandbox", "ask"):
            in_mode(coder.type(SHIFT_TAB), mode)
        coder.type(ESC).expect("Not allowed")
    assert not list(workshop.project.iterdir())


def test_the_sandbox_of_the_settings_cannot_be_left(workshop, has_sandbox):
    workshop.configure("[permissions]\nsandbox = true")
    with Terminal("run", "coder") as coder:
        for mode in ("plan · sandbox", "sandbox"):
            in_mode(coder.prompt().type(SHIFT_TAB), mode)
        coder.send("/permissions ask").expect("not one of this run's modes: sandbox")


@pytest.mark.parametrize("columns", [16, 30, 50])
def test_a_narrow_status_line_keeps_the_mode(workshop, columns):
    with Terminal("run", "coder", "-m", "lab/" + "long" * 20, "hi", "-i", columns=columns) as coder:
        coder.expect("echo: hi").prompt().type(SHIFT_TAB)
        coder.until(lambda: "accept edits" in coder.text.rpartition("\n")[2])


def test_status_lists_how_the_run_stands(workshop, server):
    subprocess.run(["git", "init", "-q", "-b", "trunk"], check=True)
    job = Say(calls=[("bash", {"command": "sleep 60", "background": True})])
    stop = Say(calls=[("job_stop", {"id": 1})])
    server.script(job, Say("Started.", usage=(16000, 384)), stop, "Ended.")
    with Terminal("run", "coder", "go", "-i", "--allow", "all", columns=200) as coder:
        coder.expect("Started.").prompt().send("/status")
        coder.expect(f"Folder   {workshop.project}\nBranch   trunk\nModel    lab/m")
        coder.expect("Mode     all allowed\nContext  16,384 of 32,768 tokens (50%)")
        coder.expect("16,010 in, 389 out\nJob      1: sleep 60").send("end it")
        coder.expect("Ended.").prompt().send("/status").expect("Jobs     none")


@pytest.mark.parametrize("yes", ["1", "Yes"])
def test_what_is_said_about_a_plan_goes_to_the_model_which_plans_on(workshop, server, yes):
    server.script("Plan A.", write("early"), "Plan B.", write("a"), "Done.")
    with Terminal("run", "coder", "--allow", "all") as coder:
        coder.prompt().send("/plan it").expect("Plan A.").expect("or your own answer")
        coder.send("yes, but smaller").expect("Plan B.").expect("or your own answer")
        coder.send(yes).expect("Done.")
    assert server.requests[1].last.startswith("yes, but smaller\n\n[Plan mode:")
    assert [path.name for path in workshop.project.iterdir()] == ["a"]
