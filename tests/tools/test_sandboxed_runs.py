"""The walls as a real run sets them up."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.server import Say
from support.terminal import CTRL_U, ENTER, Terminal
from support.workshop import everything, wait_for

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux"),
    pytest.mark.usefixtures("has_sandbox"),
]


def test_workshops_own_settings_and_data_are_hidden(lua, workshop, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:  # /tmp would be hidden anyway.
        Path(home, "workshop.toml").write_text("# mine")
        monkeypatch.setenv("WORKSHOP_HOME", home)
        played = lua(f"print(tools.call('bash', {{ command = 'ls -A {home}' }}))", sandbox=True)
        assert played.printed == [""] and Path(home, "data").is_dir()
        assert not list(Path(home).glob("data/runs/*/tmp"))


def test_going_outside_is_not_covered_by_allowing_bash(lua):
    code = "tools.call('bash', { command = 'touch made', outside = true })"
    assert "refused" in lua(code, sandbox=True, allow=("bash",)).error
    assert not os.path.exists("made")


def test_a_kill_leaves_no_job(workshop):
    agent = workshop.agent("""
    tools.call('bash', { command = 'flock lock sh -c "touch up; sleep 60"', background = true })
    tools.call('job_output', { id = 1, timeout = 60 })
    """)
    before = set(os.listdir())
    process = workshop.start("run", str(agent), "--sandbox")
    wait_for(lambda: os.path.exists("up"))
    process.kill()
    workshop.finish(process)
    subprocess.run(["flock", "-w", "10", "lock", "true"], check=True)
    wait_for(lambda: set(os.listdir()) == before | {"lock", "up"})


def test_allowing_all_does_not_cover_going_outside(lua):
    code = "tools.call('bash', { command = 'echo >> made', outside = true })"
    assert "refused" in lua(code, sandbox=True, allow=("all",)).error
    assert lua(code, sandbox=True, allow=("all", "outside")).status == "completed"
    assert Path("made").read_text() == "\n"


@pytest.mark.parametrize("rule", [".env", ".E*", "{.env,other}", "**/.env", "{a/**/.env,.env}"])
def test_a_denied_name_is_hidden_at_any_depth(lua, workshop, rule):
    workshop.configure(f'[permissions]\ndeny = ["read({rule})"]')
    for name in (".env", "a/b/.env", "a/c/.env/inner", "a/open"):
        workshop.write(name, "fig")
    played = lua("return tools.call('bash', { command = 'grep -rls f[i]g; true' })", sandbox=True)
    assert played.result.split() == ["a/open"]


@pytest.mark.parametrize("folder", [".", "app"], ids=["at the root", "in a subfolder"])
def test_three_files_change_unasked_and_go_back_to_the_byte(workshop, server, monkeypatch, folder):
    for name in ("a.py", "b.py", "c.py"):
        workshop.write(f"{folder}/{name}", "x = 1")
    workshop.write(".gitignore", "*.log")
    workshop.write(".agents/skills/tea/SKILL.md", "---\ndescription: Tea\n---\nBoil water.")
    commit = "git init -q && git add -A && git -c user.name=t -c user.email=t@t commit -qm first"
    subprocess.run(f"{commit} && echo staged > note && git add note", shell=True, check=True)
    before = everything(workshop.project)
    job = "echo up > job.log; sleep 60"
    calls = [
        ("bash", {"command": job, "background": True}),
        ("edit", {"path": "a.py", "old_text": "1", "new_text": "2"}),
        ("read", {"path": "b.py"}),
        ("write", {"path": "b.py", "content": "x = 3"}),
        ("bash", {"command": "sed -i s/1/4/ c.py; until [ -s job.log ]; do sleep .01; done"}),
        ("skill", {"name": "tea"}),
    ]
    server.script(*(Say(calls=[call]) for call in calls), "Done.")
    monkeypatch.chdir(folder)
    with Terminal("coder", "--sandbox") as coder:
        coder.prompt().expect("· sandbox").send("go").expect("Done.").prompt()
        assert "Boil water." in server.requests[-1].last
        assert [Path(f"{name}.py").read_text()[-1] for name in "abc"] == ["2", "3", "4"]
        coder.send("/diff").expect("3 files changed after message 1").expect("+x = 4").prompt()
        coder.send("/undo").expect("→ Yes, restore 3 files").type(ENTER).expect("Restored 3 files")
        coder.expect("job 1 (echo up").prompt("go").send(f"{CTRL_U}/quit").finish()
        assert "Allow it?" not in coder.raw
    Path("job.log").unlink()  # Git ignores it, so it has stayed.
    assert everything(workshop.project) == before


def test_the_coder_is_told_once_of_walls_that_come_in_mid_turn(workshop, server):
    server.script(*(Say(calls=[("bash", {"command": f"touch {name}"})]) for name in "ab"), "Done.")
    assert workshop("run", "coder", "go", "--name", "job", "--park").code != 0
    done = workshop("answer", "job", "sandbox")
    assert done.code == 0, done.err
    assert ["run in a sandbox" in request.last for request in server.requests] == [
        False,
        True,
        False,
    ]


def test_the_coder_is_told_of_its_walls(workshop, server):
    assert workshop("run", "coder", "hi", "--sandbox").code == 0
    prompt = server.requests[0].messages[0]["content"]
    assert "workspace and /tmp" in prompt and prompt.count("network=true") == 1


def test_news_of_the_walls_waits_until_plan_mode_is_over(workshop, server):
    with Terminal("coder") as coder:
        coder.prompt().send("hello").until(lambda: len(server.requests) == 1)
        coder.prompt().send("/permissions sandbox").expect("The sandbox is on")
        coder.prompt().send("/plan a cache").expect("or your own answer").send("y")
        coder.until(lambda: len(server.requests) == 3)
    first, planning, working = server.requests
    assert "Plan mode" in planning.last and "sandbox" not in planning.last
    assert "replaces what you were told before: Commands run in a sandbox" in working.last
    assert working.messages[0] == first.messages[0]


@pytest.mark.needs("git")
def test_a_commit_has_the_identity_in_the_home_folder(lua, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    command = "git commit -q --allow-empty -m first && git log --format=%ae"
    code = f"print(tools.call('bash', {{ command = '{command}', git = true }}))"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:  # The sandbox has its own /tmp.
        Path(home, ".gitconfig").write_text("[user]\nname = t\nemail = t@home")
        monkeypatch.setenv("HOME", home)
        monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
        assert lua(code, sandbox=True, allow=("all", "git")).printed == ["t@home\n"]
