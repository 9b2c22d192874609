"""A scratch Workshop with a loopback server, for the benchmarks."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.server import ModelServer
from support.workshop import Workshop

WORKSHOP = str(Path(sys.executable).with_name("workshop"))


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
