"""Times snapshots of a repository of 20,000 files. The CPU time includes git's."""

import os
import statistics
import subprocess
import time
from types import SimpleNamespace

from common import REPEATS, scratch

from workshop.snapshots.repository import Repository


def timed(repository):
    began, cpu = time.perf_counter(), sum(os.times()[:4])
    with repository.locked():
        repository.keep([repository.take()])
    return time.perf_counter() - began, sum(os.times()[:4]) - cpu


with scratch() as workshop:
    for number in range(20_000):
        workshop.write(f"src/{number // 100}/{number}.py", f"value = {number}\n" * 50)
    subprocess.run("git init -q && git -c core.bigFileThreshold=1 add -A", shell=True, check=True)
    settings = SimpleNamespace(former_workspaces=[])
    run = SimpleNamespace(id="run", workspace=str(workshop.project), settings=settings)
    repository = Repository(workshop.home / "data", run)
    print("first: {:.2f} s, {:.2f} s of CPU".format(*timed(repository)))
    for name in ("unchanged", "one changed"):
        costs = []
        for number in range(REPEATS):
            if name == "one changed":
                workshop.write("src/0/0.py", f"value = {number}")
            costs.append(timed(repository))
        medians = map(statistics.median, zip(*costs, strict=True))
        print("{}: {:.2f} s, {:.2f} s of CPU".format(name, *medians))
