import subprocess

import pytest
from support.server import Say
from support.terminal import CTRL_U, ENTER, ESC, Terminal

pytestmark = pytest.mark.slow

FILES = {"a.py": b"x = 1\r\n", "b.py": b"y = 1"}
CHANGED = {"a.py": b"x = 2\r\n", "c.py": b"z = 3\n"}


def files(workshop):
    return {path.name: path.read_bytes() for path in workshop.project.glob("*.py")}


@pytest.fixture
def coder(workshop, server):
    """The coder has changed three files of a repository, each with another tool."""
    for name, data in FILES.items():
        (workshop.project / name).write_bytes(data)
    subprocess.run("git init -q && git add -A", shell=True, check=True)
    calls = [
        ("edit", {"path": "a.py", "old_text": "1", "new_text": "2"}),
        ("bash", {"command": "rm b.py"}),
        ("write", {"path": "c.py", "content": "z = 3\n"}),
    ]
    server.script(Say(calls=calls), "Done.")
    allowed = [word for name, _ in calls for word in ("--allow", name)]
    with Terminal("run", "coder", *allowed) as terminal:
        terminal.prompt().send("go").expect("Done.").prompt()
        assert files(workshop) == CHANGED
        yield terminal


def test_three_files_are_shown_undone_and_put_back(coder, workshop):
    coder.send("/diff").expect("3 files changed after message 1").expect("added c.py")
    assert "deleted b.py\n  1 -y = 1" in coder.text
    coder.send("/diff 7").expect("from 1 to 1").prompt("/diff 7").send(f"{CTRL_U}/undo")
    coder.expect("bring back  b.py").expect("→ Yes, restore 3 files").type(ESC)
    coder.expect("Nothing was changed").prompt()
    assert files(workshop) == CHANGED
    coder.send("/undo").expect("→ Yes").type(ENTER).expect("Restored 3 files").prompt("go")
    assert files(workshop) == FILES
    coder.send(f"{CTRL_U}/unrestore").expect("→ Yes").send("y")
    coder.until(lambda: coder.text.count("Restored 3 files") == 2)
    assert files(workshop) == CHANGED


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("", FILES | {"a.py": b"mine"}), ("no", CHANGED | {"a.py": b"mine"}), ("overwrite", FILES)],
)
def test_an_edited_file_is_overwritten_only_by_choice(coder, workshop, answer, expected):
    (workshop.project / "a.py").write_text("mine")
    coder.send("/fork 1").expect("a.py (edited since)").expect("→ Yes, restore 2").send(answer)
    coder.expect("Forked before message 1").prompt("go")
    assert files(workshop) == expected


def test_a_retry_during_a_turn_begins_from_the_restored_files(coder, workshop, server):
    append = Say(calls=[("bash", {"command": "echo once >> c.py"})])
    server.script(append, Say("Hmm", hang=True), append, "Again.")
    coder.send("more").expect("Hmm").send("/retry")
    coder.expect("→ Yes, restore 1 file").type(ENTER).expect("Again.").prompt()
    assert files(workshop)["c.py"] == b"z = 3\nonce\n"
    coder.send("/diff all").expect("3 files changed in this conversation")


def test_what_cannot_go_back_is_named_before_the_question(coder, server):
    commit = "git -c user.name=t -c user.email=t@t commit -qm first"
    command = f"echo built > .git/info/exclude; touch built d.py; {commit}"
    server.script(Say(calls=[("bash", {"command": command})]), "Committed.")
    coder.send("commit").expect("Committed.").prompt().send("/undo")
    coder.expect("can't be taken back").expect("!  a commit or checkout").expect("change to built")
    coder.expect("→ Yes, restore 1 file")


def test_a_binary_file_is_given_by_its_size(coder, server):
    server.script(Say(calls=[("bash", {"command": "head -c 90 /dev/zero > blob"})]), "Built.")
    coder.send("build").expect("Built.").prompt()
    coder.send("/diff").expect("+(binary, 90 bytes, ")


def test_the_model_is_told_only_of_what_is_left_of_a_turn(coder, workshop, server):
    def say(text, reply):
        server.script(reply)
        coder.send(text).expect(reply).prompt()
        return server.requests[-1].last

    (workshop.project / "a.py").write_text("mine")
    coder.send("/undo").expect("→ Yes, restore 2").type(ENTER).expect("Restored 2").prompt("go")
    told = say(f"{CTRL_U}next", "One.")
    assert told.startswith("[The user took back") and told.endswith(":\n- a.py]\n\nnext")
    assert say("/retry", "Two.") == told
    coder.send("/reload").expect("eloaded").prompt()
    assert say("more", "Three.") == "more"
    assert server.requests[-1].messages[:2] == server.requests[-2].messages


def test_the_model_is_told_of_files_that_are_unrestored(coder, server):
    coder.send("/undo").expect("→ Yes").type(ENTER).expect("Restored 3 files").prompt("go")
    coder.send(f"{CTRL_U}/unrestore").expect("→ Yes").send("y")
    coder.until(lambda: coder.text.count("Restored 3 files") == 2)
    server.script("Seen.")
    coder.prompt().send("commit").expect("Seen.")
    assert server.requests[-1].last.endswith(":\n- a.py\n- b.py\n- c.py]\n\ncommit")


def test_the_model_of_a_fork_is_told_what_stayed(workshop, server):
    server.script(Say(calls=[("write", {"path": "c.py", "content": "z"})]), "Done.")
    assert workshop("run", "coder", "go", "--allow", "write", "-n", "first").code == 0
    assert workshop("fork", "first", "--at", "1", "again").code == 0
    assert server.requests[-1].last.endswith(":\n- c.py]\n\nagain")
