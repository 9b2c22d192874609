from support.server import Say
from support.terminal import ENTER, Terminal


def bash(command):
    return Say(calls=[("bash", {"command": command})])


def test_a_rule_is_shown_saved_listed_and_revoked(workshop, server):
    server.script(bash("ls -a"), bash("ls -l"), "Listed.", bash("ls"), "Very well.")
    with Terminal("run", "coder") as coder:
        coder.prompt().send("go")
        coder.expect("a: for this run: every bash call")
        coder.expect("r: always in this project: bash(ls *)").send("r")
        coder.expect("saved for this project;").expect("Listed.").prompt().send("/permissions")
        coder.expect("allow bash(ls *)  (saved for this project)").send("/permissions revoke")
        coder.expect("Revoke").type(ENTER)
        coder.expect("Revoked bash(ls *)").prompt().send("again")
        coder.expect("Allow it?").send("n use the ls tool")
        coder.expect("Not allowed: use the ls tool").expect("Very well.")
    assert "use the ls tool" in server.requests[-1].last


def test_the_status_line_follows_the_mode(workshop, server):
    with Terminal("run", "coder", "--allow", "all") as coder:
        coder.prompt().expect("· all allowed").send("/permissions revoke all")
        coder.until(lambda: "· all allowed" not in coder.text).send("/permissions revoke all")
        coder.expect("neither a saved rule")
