import asyncio
import os
import subprocess
from pathlib import Path

import pytest
from support.tools import Bench
from support.workshop import wait_for

from workshop.tools.base import ToolError
from workshop.tools.shell.bash import MAX_RUNNING

AWAIT_GO = "until test -e go; do sleep .02; done"
START = """
tools.call('bash', { command = 'echo $$ >pid; echo ready; exec sleep 60', background = true })
tools.call('job_output', { id = 1, ['until'] = 'ready' })
"""


def is_alive():
    pid = Path("pid").read_text().strip()
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def in_one_run(scenario):
    bench = Bench()

    async def call(tool, **arguments):
        return (await bench.start(tool, **arguments)).text

    async def run():
        try:
            await scenario(bench, call)
        finally:
            await bench.jobs.end()

    asyncio.run(run())


def test_waiting_gives_each_piece_of_output_once():
    async def scenario(bench, call):
        assert await call("job_list") == "(no jobs)"
        await call("bash", command=f"echo one; {AWAIT_GO}; echo two; exit 3", background=True)
        first = await call("job_output", id=1, until="one")
        assert first.startswith("one\n\n[job 1 (echo one;") and first.endswith("running]")
        assert (await call("job_output", id=1, timeout=0)).startswith("(no new output)")
        bench.put("go")
        last = await call("job_output", id=1)
        assert last.startswith("two\n\n") and last.endswith("ended with code 3]")
        assert (await call("job_list")).endswith("ended with code 3")
        assert len(bench.approvals) == 1 and not bench.shown

    in_one_run(scenario)


@pytest.mark.parametrize(("ending", "tool"), [("wait", "job_stop"), (":", "job_output")])
@pytest.mark.needs("ps")
def test_a_jobs_children_end_with_it(ending, tool):
    async def scenario(bench, call):
        await call("bash", command=f"sleep 60 & echo $! >pid; echo up; {ending}", background=True)
        await call("job_output", id=1, until="")
        assert "running" not in await call(tool, id=1)
        wait_for(lambda: not is_alive())

    in_one_run(scenario)


def test_a_key_that_spans_two_reads_is_hidden():
    async def scenario(bench, call):
        bench.secrets.add("sk-0123456789")
        bench.put("job.sh", f"printf 'key sk-0123'; {AWAIT_GO}; echo 456789")
        await call("bash", command="bash job.sh", background=True)
        text = await call("job_output", id=1, until="key")
        bench.put("go")
        text += await call("job_output", id=1)
        assert "0123" not in text and "456789" not in text

    in_one_run(scenario)


def test_an_unknown_job_and_one_too_many_are_refused():
    async def scenario(bench, call):
        with pytest.raises(ToolError, match="no job 7"):
            await call("job_stop", id=7)
        for _ in range(MAX_RUNNING):
            await call("bash", command="sleep 60", background=True)
        with pytest.raises(ToolError, match="job_stop"):
            await call("bash", command="touch made", background=True)
        assert not os.path.exists("made")

    in_one_run(scenario)


@pytest.mark.needs("ps")
def test_a_job_ends_with_the_run_and_is_named(lua):
    played = lua(START, allow=("bash",))
    (warning,) = played.of_kind("warning")
    assert "exec sleep 60): stopped as the run ended" in warning["message"]
    wait_for(lambda: not is_alive())


@pytest.mark.needs("ps")
def test_a_job_dies_with_workshop_and_is_gone_after_a_resume(workshop):
    rest = f"""
    pcall(tools.call, 'bash', {{ command = 'touch waiting; {AWAIT_GO}' }})
    print(tools.call('job_list', {{}}))
    print(tools.call('bash', {{ command = 'true', background = true }}))
    """
    agent = workshop.agent(START + rest)
    process = workshop.start("run", str(agent), "--allow", "bash", "--name", "killed")
    wait_for(lambda: os.path.exists("waiting"))
    assert is_alive()
    process.kill()
    workshop.finish(process)
    wait_for(lambda: not is_alive())
    done = workshop.finish(workshop.start("resume", "killed", "--allow", "bash"))
    assert "exec sleep 60): gone" in done.out and "Started job 2" in done.out
