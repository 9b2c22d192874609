"""What a launch costs: `import workshop`, a one-shot and the first prompt.

    python tests/benchmarks/startup.py [PYTHON]

PYTHON is an interpreter that has another version of Workshop. The two then take turns.
"""

import os
import resource
import shutil
import statistics
import sys
from functools import partial

from common import cost, in_turns, scratch, until_shown

IMPORT = """
import time
began = time.perf_counter()
import workshop
print(time.perf_counter() - began)
"""


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def one_shot(python):
    done = cost(python, "-m", "workshop", "run", "chat", "hi")
    assert "echo: hi" in done.out
    return done.seconds


def first_prompt(python):
    return until_shown([python, "-m", "workshop"], "›")


def with_cpu(launch, python, home):
    """CPU time varies less than the clock's on a busy machine."""
    os.environ["WORKSHOP_HOME"] = str(home)
    before = cpu_of_children()
    return launch(python), cpu_of_children() - before


if __name__ == "__main__":
    pythons = [sys.executable, *sys.argv[1:]]
    with scratch() as workshop:
        # In one home, each version would discard the other's cache of parsed agents.
        homes = {
            python: shutil.copytree(workshop.home, f"{workshop.home}{at}")
            for at, python in enumerate(pythons)
        }
        imports = in_turns({"": lambda: float(cost(sys.executable, "-c", IMPORT).out)})[""]
        print(f"import workshop: {statistics.median(imports) * 1000:.1f} ms")
        for launch in (one_shot, first_prompt):
            print(launch.__name__)
            measures = {it: partial(with_cpu, launch, it, homes[it]) for it in pythons}
            for python, pairs in in_turns(measures).items():
                seconds, cpu = map(statistics.median, zip(*pairs, strict=True))
                print(f"  {seconds:.3f} s, {cpu:.3f} s of CPU  {python}")
