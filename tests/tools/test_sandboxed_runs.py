"""The walls as a real run sets them up."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.workshop import wait_for

from workshop.tools.sandbox import probe

IN_CI = bool(os.environ.get("CI"))
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")


@pytest.fixture(autouse=True)
def has_sandbox():
    if fault := asyncio.run(probe()):
        (pytest.fail if IN_CI else pytest.skip)(fault)


def test_workshops_own_settings_and_data_are_hidden(lua, workshop, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:  # /tmp would be hidden anyway.
        Path(home, "workshop.toml").write_text("# mine")
        monkeypatch.setenv("WORKSHOP_HOME", home)
        played = lua(f"print(tools.call('bash', {{ command = 'ls -A {home}' }}))", sandbox=True)
        assert played.printed == ["(no output)"] and Path(home, "data").is_dir()
        assert not list(Path(home).glob("data/runs/*/tmp"))


def test_going_outside_is_not_covered_by_allowing_bash(lua):
    code = "tools.call('bash', { command = 'touch made', outside = true })"
    assert "refused" in lua(code, sandbox=True, allow=("bash",)).error
    assert not os.path.exists("made")


def test_a_kill_leaves_no_job_and_no_placeholder(workshop):
    agent = workshop.agent("""
    tools.call('bash', { command = 'flock lock sh -c "touch up; sleep 60"', background = true })
    tools.call('job_output', { id = 1, timeout = 60 })
    """)
    before = set(os.listdir())
    process = workshop.start("run", str(agent), "--sandbox")
    wait_for(lambda: os.path.exists("up"))
    assert os.path.isdir(".claude")
    process.kill()
    workshop.finish(process)
    subprocess.run(["flock", "-w", "10", "lock", "true"], check=True)
    wait_for(lambda: set(os.listdir()) == before | {"lock", "up"})
