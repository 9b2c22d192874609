"""The CPU time of everyday operations on a small and a large input, through each interface.

python tests/benchmarks/operations.py [CASE [SIZE ...]]
"""

import contextlib
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

from common import WORKSHOP, cost, scratch
from msgspec.structs import replace
from scale import record_chat
from support.copies import multiply
from support.panel import Panel
from support.play import play
from support.server import Say
from support.turns import SHELL

from workshop.events import Wait
from workshop.types.records import Outcome

REPLY = "Reply **{}**. " + "Some more words. " * 20 + "\n\n- a `b`\n- c\n\n```python\nprint(1)\n```"
INTERFACES = ("Command", "Panel", "Python")


class Meter:
    """Runs operations, and adds what each took to its row of the table."""

    def __init__(self, panel, table):
        self.panel, self.table = panel, table

    def __call__(self, label, command=None, route=None, body=None, python=None):
        """Measure it through each interface that is given, and return the panel's response."""
        if command:
            with self._timed(label, "Command"):
                self.table[label]["MiB"].append(cost(WORKSHOP, *command.split()).mib)
        if python:
            with self._timed(label, "Python"):
                cost(sys.executable, "-c", f"import workshop; workshop.{python}")
        if route:
            with self._timed(label, "Panel"):
                response = self.panel.http.request("POST" if body else "GET", route, json=body)
            return response.raise_for_status()

    @contextlib.contextmanager
    def _timed(self, label, interface):
        before = self._spent()
        yield
        self.table[label][interface].append(self._spent() - before)

    def _spent(self):
        """The CPU time so far of the panel, and of its children and ours that have ended."""
        stat = Path(f"/proc/{self.panel.process.pid}/stat").read_text()
        ticks = stat.rpartition(")")[2].split()[11:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(os.times()[2:4])


def runs(workshop, count, measure):
    """A tenth of them are chats that wait for a message."""
    workshop.server.respond = lambda request: "Herons nest in tall trees near water. " * 10
    ended, idle = (play("chat", f"Where do herons nest, {word}?").run for word in ("COPY", "then"))
    with contextlib.closing(workshop.journal()) as journal:
        record, waits = journal.find(idle), Outcome(waits=(Wait("input", "input"),))
        journal.append(replace(record, status="waiting", outcome=waits), [])
        multiply(journal, ended, count * 9 // 10)
        multiply(journal, idle, count // 10)
        old = journal.runs(before=time.time() - count * 53, limit=1)[0].id
    measure("The latest runs", "runs --limit 100", "runs")
    measure("Those of a rare agent", "runs --agent coder", "baselines?agent=coder")
    measure("The inbox", route="inbox")
    measure("Opening an old run", f"show {old[:10]}", f"runs/{old[:10]}")
    measure("Its branches", route=f"runs/{old}/branches")
    measure("A new run", "run chat hi", python="run('chat', 'hi')")
    measure("Searching for a rare word", "runs copy7x", "runs?words=copy7x")
    measure("For two words that all have", "runs tall water --limit 100", "runs?words=tall+water")
    measure("All runs as JSON", "runs --json")
    measure("Forgetting one", f"forget {old}")
    measure("Forgetting a tenth", f"forget --older-than {count * 48}s")


def sections(workshop, count, measure):
    section = "## S{0}\nSay {{{{ args }}}}.\n```lua\nvar.n{0} = models.infer(prose)\n```\n"
    source = "".join(map(section.format, range(count)))
    workshop.write("agents/test.md", source)
    measure("`check`", "check test", "agents/test/check", {"source": source})


def turns(workshop, count, measure):
    record_chat(count, REPLY)
    for name, form in {"Markdown": "md", "HTML": "html", "JSON Lines": "jsonl"}.items():
        measure(f"`export` as {name}", f"export long --format {form}", f"runs/long/export/{form}")


def files(workshop, count, measure):
    for number in range(count):
        workshop.write(f"src/{number}.txt", f"value {number}\n" * 50)
    run = play(workshop.agent(SHELL), "sed -i s/value/price/ src/*", allow=("all",)).run
    route, key = f"runs/{run}/command", {"key": "0" * 16}
    measure("Listing an undo", route=route, body=key | {"line": "/undo"})
    measure("Restoring its files", route=route, body=key | {"answer": "yes"})
    assert all(path.read_text().startswith("value") for path in Path("src").iterdir())


def rows(workshop, count, measure):
    def edit(word):
        workshop.server.respond = lambda request: Say(word, chunks=1)
        workshop.agent(f"return models.infer('Is this {word}? ' .. args)")

    edit("bad")
    workshop.write("rows.csv", "text,label\n" + "".join(f"T{n},good\n" for n in range(count)))
    workshop("batch", "test", "rows.csv", "--expected=label", "-oout.csv", "-nfirst")
    edit("good")
    measure("`compare`, where all change", "compare first")
    edit("fair")
    measure("`compare`, where all change", python="compare('first')")
    with contextlib.closing(workshop.journal()) as journal:
        made = journal.batches()[0].id
    measure("Its report", f"show {made}", f"comparisons/{made}/page")


def calls(workshop, count, measure):
    workshop.write("a.txt", "one line\n")
    code = f"for _ = 1, {count} do tools.call('read', {{ path = 'a.txt' }}) end return 'read all'"
    call = Say(calls=[("script", {"code": code})])
    workshop.server.respond = lambda request: "Done." if "read all" in request.last else call
    measure("A script that reads files", "run coder go -n first", python="run('coder', 'go')")
    measure("Opening its run", "show first", "runs/first/events")


SIZES = {
    runs: (100, 100_000),
    sections: (40, 4000),
    turns: (20, 2000),
    files: (20, 2000),
    rows: (10, 1000),
    calls: (20, 2000),
}


def print_rows(case, sizes):
    table = defaultdict(lambda: defaultdict(list))
    for size in sizes:
        with scratch() as workshop, Panel(workshop) as panel:
            case(workshop, size, Meter(panel, table))
    heading = f"{'; '.join(f'{size:,}' for size in sizes)} {case.__name__}"
    for label, row in table.items():
        times = ["; ".join(f"{seconds:.2f}" for seconds in row[name]) for name in INTERFACES]
        memory = "; ".join(f"{mib:.0f}" for mib in row["MiB"])
        print(f"| {' | '.join([heading, label, *times, memory])} |".replace("  ", " "), flush=True)
        heading = ""


def main(name=None, *sizes):
    print(f"| Sizes | Operation | {' | '.join(INTERFACES)} | The command's MiB |\n{'|---' * 6}|")
    for case, usual in SIZES.items():
        if name in (None, case.__name__):
            print_rows(case, [*map(int, sizes)] or usual)


if __name__ == "__main__":
    main(*sys.argv[1:])
