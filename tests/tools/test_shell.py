import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.tools import Bench
from support.workshop import wait_for

from workshop.tools.base import ToolError
from workshop.tools.cutting import MAX_BYTES
from workshop.tools.shell.capture import MAX_SAVED_BYTES

DAEMON = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(60)"
# A plain child, one that ignores TERM, one in its own group and an orphan in its own session.
TREE = f"""
echo $$ >>pids
sleep 60 & echo $! >>pids
(trap '' TERM; exec sleep 60) & echo $! >>pids
set -m; sleep 60 & echo $! >>pids
({shlex.quote(sys.executable)} -S -c '{DAEMON}' >>pids &{" wait" * (sys.platform != "linux")})
echo started; wait
"""


@pytest.fixture
def bench():
    return Bench()


def pids():
    return Path("pids").read_text().split() if os.path.exists("pids") else []


def living():
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids())], capture_output=True)
    return [state for state in states.stdout.split() if not state.startswith(b"Z")]


def saved(text):
    return Path(re.search(r" is in (.+); use read", text)[1])


def test_it_asks_then_merges_and_streams(bench):
    command = "echo out; echo err >&2; pwd"
    assert bench("bash", command=command) == f"out\nerr\n{bench.folder}\n" == "".join(bench.shown)
    assert [(asked.preview, asked.language) for asked in bench.approvals] == [(command, "bash")]
    assert bench("bash", command=":") == "(no output)" and not bench.scratch.exists()
    bench.refuses = True
    bench.error("bash", command="touch made")
    assert os.listdir() == []


@pytest.mark.parametrize(("ending", "code"), [("exit 3", 3), ("kill -9 $$", 137), ("kill 0", 143)])
def test_a_failure_has_the_output_and_the_code(bench, ending, code):
    with pytest.raises(ToolError) as caught:
        bench("bash", command=f"echo why; {ending}")
    assert (str(caught.value), caught.value.fields) == (
        f"why\n\n[Exit code {code}]",
        {"exit_code": code, "is_output": True},
    )


def test_no_input_no_terminal_and_only_the_given_environment(bench, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "secret")
    command = "cat; (: </dev/tty) 2>/dev/null || echo none; echo [$LAB_KEY$LC_CTYPE]; yes | head -1"
    assert bench("bash", command=command) == "none\n[]\ny\n"


def test_output_is_made_plain(bench):
    command = r"printf '\033[31mred\033[0m\r\n10%%\r99%%\ncaf\351 \303'; sleep .1; printf '\251'"
    assert bench("bash", command=command) == "red\n99%\ncaf\ufffd é"


def test_commands_that_no_shell_could_take(bench):
    assert "NUL" in bench.error("bash", command="echo \0")
    assert "in a file" in bench.error("bash", command=": " + "x" * 2**17)
    assert bench("bash", command=": " + "x" * (2**17 - 3)) == "(no output)"


@pytest.mark.parametrize("count", [2001, 100_000])
def test_the_tail_is_kept_and_the_whole_saved(bench, count):
    text = bench("bash", command=f"seq {count}")
    assert text.startswith(f"{count - 1999}\n") and f"last 2000 of {count} lines" in text
    assert saved(text).read_text().split() == [str(number + 1) for number in range(count)]
    assert saved(text).stat().st_mode & 0o777 == 0o600
    assert bench("read", path=str(saved(text))).startswith("1\n2\n")


def test_one_long_line_keeps_its_end(bench):
    text = bench("bash", command="printf %0300000d 7")
    assert text.startswith("0" * (MAX_BYTES - 1) + "7\n\n[Output is cut")


def test_a_flood_is_bounded(bench):
    text = bench("bash", command="yes | head -c 100000000; echo end")
    assert "y\nend\n\n" in text and "The first 64 MiB" in text
    assert saved(text).stat().st_size == MAX_SAVED_BYTES
    assert len("".join(bench.shown)) < 400_000 and bench.shown[-1].endswith("end\n")
    saved(text).unlink()


def test_output_that_cannot_be_saved_is_still_given(bench):
    bench.put("../scratch")
    assert bench("bash", command="seq 100000").endswith("It is not saved.]")


@pytest.mark.needs("ps")
def test_a_timeout_kills_the_tree(bench):
    error = bench.error("bash", command=TREE, timeout=3)
    assert error.startswith("started\n") and "Timed out after 3 s" in error
    wait_for(lambda: not living())


@pytest.mark.needs("ps")
def test_a_stop_kills_the_tree(bench):
    bench.stop(lambda: len(pids()) == 5, "bash", command=TREE)
    wait_for(lambda: not living())


def test_a_stopped_command_may_tidy_up(bench):
    bench.stop(lambda: bench.shown, "bash", command="trap ': >tidied' EXIT; echo go; sleep 60")
    assert os.path.exists("tidied")


@pytest.mark.needs("ps")
def test_the_tree_dies_with_workshop(workshop):
    workshop.write("tree.sh", TREE)
    agent = workshop.agent("tools.call('bash', { command = 'bash tree.sh' })")
    process = workshop.start("run", str(agent), "--allow", "bash")
    wait_for(lambda: len(pids()) == 5)
    assert len(living()) == 5
    process.kill()
    workshop.finish(process)
    wait_for(lambda: not living())


def test_a_background_job_holds_nothing_up_and_lives_on(bench):
    job = "for _ in $(seq 400); do test -e go && break; sleep .05; done; seq 100000 && : >finished"
    assert bench("bash", command=f"({job}) & echo left") == "left\n"
    assert not os.path.exists("finished")
    bench.put("go")
    wait_for(lambda: os.path.exists("finished"))
