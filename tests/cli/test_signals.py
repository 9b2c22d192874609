"""A first signal lets commands finish and starts nothing new. A second ends the process at once."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from support.cluster import Cluster
from support.workshop import wait_for

from workshop import Workshop

pytestmark = pytest.mark.slow

# The first command holds until the file `go` exists.
AGENT = """
local held = 'echo began %s >> log; until test -e go; do sleep 0.02; done; echo ended %s >> log'
tools.call('bash', { command = held:format(args, args) })
tools.call('bash', { command = 'echo next ' .. args .. ' >> log' })
return args
"""
RUN = ("run", "test", "a", "-n", "job", "--allow", "bash", "--quiet")
BATCH = ("batch", "test", "rows.txt", "-o", "out.csv", "-j", 2, "-n", "job", "--allow", "bash")


@pytest.fixture(autouse=True)
def agent(workshop):
    workshop.agent(AGENT)
    workshop.write("rows.txt", "a\nb\nc\n")


def logged(folder=Path()):
    log = folder / "log"
    return sorted(log.read_text().splitlines()) if log.exists() else []


def lines(rows, *stages):
    return sorted(f"{stage} {row}" for row in rows for stage in stages)


def signalled(workshop, command, held, number):
    process = workshop.start(*command)
    wait_for(lambda: logged() == lines(held, "began"))
    os.killpg(process.pid, number)  # A terminal signals the whole group.
    notice = process.stderr.readline().decode()
    assert f"waiting up to 25 s for {len(held)} tool call" in notice and "(bash)" in notice
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
@pytest.mark.parametrize(("command", "held", "rows"), [(RUN, "a", "a"), (BATCH, "ab", "abc")])
def test_a_first_signal_lets_commands_finish(workshop, number, command, held, rows):
    process = signalled(workshop, command, held, number)
    Path("go").touch()
    assert workshop.finish(process).code == 128 + number
    assert logged() == lines(held, "began", "ended")
    assert workshop("resume", "job", "--allow", "bash").code == 0
    assert logged() == lines(rows, "began", "ended", "next")


@pytest.mark.parametrize(("command", "held"), [(RUN, "a"), (BATCH, "ab")])
def test_a_second_signal_ends_it_at_once(workshop, command, held):
    process = signalled(workshop, command, held, signal.SIGINT)
    process.send_signal(signal.SIGINT)
    assert process.wait(15) == 130 and workshop.journal().find("job").status == "cancelled"
    assert logged() == lines(held, "began")


CONVERT = '''
import subprocess

def convert(check: bool) -> int:
    """Convert it."""
    command = "echo began >> log; until test -e go; do sleep 0.02; done"
    return subprocess.run(command, shell=True, check=check).returncode
'''


@pytest.mark.parametrize("check", ["true", "false"])
def test_a_python_tool_whose_process_is_hit_by_ctrl_c_has_an_unknown_outcome(workshop, check):
    (workshop.home / "tools").mkdir()
    (workshop.home / "tools/convert.py").write_text(CONVERT)
    workshop.agent(f"return tools.call('convert', {{ check = {check} }})")
    process = workshop.start(*RUN, "--allow", "convert")
    wait_for(logged)
    os.killpg(process.pid, signal.SIGINT)
    assert workshop.finish(process).code != 0
    Path("go").touch()
    resume = ("resume", "job", "--allow", "convert")
    assert workshop(*resume).code == 1 and logged() == ["began"]
    assert workshop(*resume, "--unknown", "redo").out == "0\n"


def test_the_wait_for_a_command_has_an_end(workshop):
    async def leave():
        async with Workshop() as shop:
            batch = await shop.open_batch("test", ["a"], output="out.csv", allow="bash")
            return await batch.finish(lambda _: logged() and batch.leave(143, grace=0.3))

    assert asyncio.run(leave()).status == "interrupted" and logged() == ["began a"]


def test_a_worker_hands_a_run_back_once_its_command_has_finished(shared):
    cluster = Cluster(shared)
    first = cluster.add_worker("--allow", "bash")
    shared("run", "test", "a", "-n", "job", "--queue")
    wait_for(lambda: logged(first.folder))
    first.send_signal(signal.SIGTERM)
    wait_for(lambda: "waiting up to 25 s for 1 tool call (bash)" in cluster.logs())
    (first.folder / "go").touch()
    assert first.wait(30) == 0 and logged(first.folder) == lines("a", "began", "ended")
    second = cluster.add_worker("--allow", "bash")
    assert shared("attach", "job", "--quiet").out == "a\n" and logged(second.folder) == ["next a"]
