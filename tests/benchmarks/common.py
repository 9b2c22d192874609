"""A scratch Workshop with a loopback server, for the benchmarks."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pexpect

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.server import ModelServer
from support.workshop import Workshop

WORKSHOP = str(Path(sys.executable).with_name("workshop"))
REPEATS = int(os.environ.get("REPEATS", "11"))


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, ModelServer() as server:
        home, project = Path(folder, "home"), Path(folder, "project")
        home.mkdir()
        project.mkdir()
        for name in set(os.environ) - {"PATH", "LANG"}:
            del os.environ[name]
        os.environ.update(HOME=str(home), WORKSHOP_HOME=str(home), TERM="xterm-256color")
        server.models["m"] = 10**9
        with contextlib.chdir(project), Workshop(home, project, server) as workshop:
            yield workshop


@dataclass
class Cost:
    seconds: float
    mib: float
    out: str


def cost(*command, stdin=b"", env=None):
    """The wall time and peak memory of a command, which must succeed."""
    with tempfile.TemporaryDirectory() as folder:
        # A child of this process would start with this process's peak, so GNU time stands between.
        timed = ["/usr/bin/time", "-f", "%M", "-o", f"{folder}/peak", *map(str, command)]
        began = time.perf_counter()
        done = subprocess.run(timed, input=stdin, capture_output=True, env=env)
        seconds = time.perf_counter() - began
        assert done.returncode == 0, done.stderr.decode()
        return Cost(seconds, int(Path(folder, "peak").read_text()) / 1024, done.stdout.decode())


def in_turns(measures, repeats=REPEATS):
    """Each measure's results. The first time round only warms the caches."""
    results = defaultdict(list)
    for _ in range(repeats + 1):
        for name, measure in measures.items():
            results[name].append(measure())
    return {name: values[1:] for name, values in results.items()}


def until_shown(command, pattern):
    began = time.perf_counter()
    with pexpect.spawn(str(command[0]), command[1:], encoding="utf-8", dimensions=(40, 100)) as it:
        it.delaybeforesend = None
        while query := it.expect([pattern, r"\x1b\[6n", r"\x1b\[0?c"]):
            it.send("\x1b[1;1R" if query == 1 else "\x1b[?62c")  # as a terminal would
        return time.perf_counter() - began
