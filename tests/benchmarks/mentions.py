"""`@` among 20,000 files, in a pseudo-terminal: python tests/benchmarks/mentions.py (Linux)"""

import itertools
import statistics
import time
from pathlib import Path

from common import WORKSHOP, scratch
from support.terminal import CTRL_U, Terminal

WORDS = [
    "account",
    "billing",
    "client",
    "engine",
    "gateway",
    "ledger",
    "parser",
    "render",
    "session",
    "worker",
]
IGNORED = "*.pyc\n__pycache__/\nnode_modules/\n/build\n/dist\n.env\n*.log\n.venv/\n"
# They match everything, a name, letters strewn over a path, and nothing.
QUERIES = ("@srcee", "@parser_test", "@gwldgrsesswrk", "@eeeeeeeeeq")


def cpu_seconds(terminal):
    """The main thread's, which is the one that answers keys."""
    return int(Path(f"/proc/{terminal.process.pid}/schedstat").read_text().split()[0]) / 1e9


def press(terminal, typed):
    """Return the wall and CPU milliseconds until the frame with this key and its list is drawn."""
    began, before = time.perf_counter(), cpu_seconds(terminal)
    terminal.type(typed[-1]).until(lambda: terminal.cursor_line == f"› {typed}")
    return (time.perf_counter() - began) * 1000, (cpu_seconds(terminal) - before) * 1000


def type_queries(terminal, queries=QUERIES):
    keys = []
    for query in queries:
        terminal.type(CTRL_U).prompt()
        keys += [press(terminal, query[:end]) for end in range(1, len(query) + 1)]
    return keys


def report(what, keys):
    wall, cpu = zip(*keys, strict=True)
    print(
        f"{what}, {len(keys)} keys: median {statistics.median(wall):.0f} ms, worst {max(wall):.0f};"
        f" CPU median {statistics.median(cpu):.0f} ms, worst {max(cpu):.0f}"
    )


with scratch() as workshop:
    workshop.write(".gitignore", IGNORED)
    for *folders, name, ending in itertools.product(*[WORDS] * 4, (".py", "_test.py")):
        workshop.write("/".join(["src", *folders, name + ending]), "")
    with Terminal(command=[WORKSHOP]) as chat:
        chat.expect("lab/m").prompt()
        began = time.perf_counter()
        report("The first @", [press(chat, "@")])
        chat.expect("→ ")
        print(f"Its first paths: {time.perf_counter() - began:.2f} s")
        chat.type("worker/worker/worker/worker_").expect("→ src/worker/worker/worker/worker_test")
        print(f"The last path of the folder: {time.perf_counter() - began:.2f} s")
        report("Once it is read", type_queries(chat))
        workshop.write("new.txt", "")
        report("While it is read again", type_queries(chat, QUERIES[:2]))
