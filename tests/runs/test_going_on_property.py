"""Generated agents go through failures, refusals, cancels, edits and kills, and on to their end.

WORKSHOP_TEST_CASES sets how many cases there are, and WORKSHOP_TEST_SEED the first one's seed. A
seed fixes the script and its troubles. The order in which tasks get their answers is left free.
"""

import asyncio
import itertools
import os
import re
import shutil
from collections import Counter
from random import Random
from typing import NamedTuple

import pytest
from support.scripts import ROUNDS, Script
from support.server import Fail, Say

from workshop import RunFailed, Workshop
from workshop.errors import Code
from workshop.journal import JournalError, SqliteJournal
from workshop.posts import Post

CASES = int(os.environ.get("WORKSHOP_TEST_CASES", 50))
FIRST_SEED = int(os.environ.get("WORKSHOP_TEST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + CASES)
BATCH = 25  # cases that share an engine, so that few tests pay for setting one up
MOST_RESUMES = 40
ALLOWED = ("act", "check")  # `deploy` is refused until a remedy says to allow it

# These are the user's own tools, which a project's agent must be allowed to call.
TOOLS = """
import asyncio
from pathlib import Path

async def _do(tool, label, seen):
    log = Path("effects")
    number = 1_000_000 + len(log.read_text().splitlines())
    with log.open("a") as file:
        file.write(f"{tool} {label} {seen} #{number}\\n")
    await asyncio.sleep(number % 3 / 500)
    return f"#{number}"
""" + "".join(
    f'''
async def {name}(label: str, seen: str) -> str:
    """Leave a line in the log of effects."""
    return await _do("{name}", label, seen)
'''
    for name in (*ALLOWED, "deploy")
)


class Work(NamedTuple):
    """Something that was paid for or done. Its value is unlike that of any other work."""

    kind: str  # round, note, or a tool's name
    label: str  # A turn's tool call and second round add `.call` and `.reply` to their step's.
    seen: str
    value: str

    @property
    def step(self):
        return self.label.partition(".")[0]


class Case:
    """One script, the world that it works on, and an operator who does as the remedies say."""

    def __init__(self, seed, shop, workshop, monkeypatch):
        self.seed, self.shop, self.workshop = seed, shop, workshop
        self.random = random = Random(seed)
        self.script = Script(random)
        rounds = [step.label for step in self.script.of_kind(*ROUNDS)]
        rounds += [f"{step.label}.reply" for step in self.script.of_kind("turn")]
        self.failures = {it: random.choice([1, 1, 2]) for it in rounds if random.random() < 0.25}
        troubles = [None, "kill", "kill", "kill", "cancel", "stop"]
        self.troubles = random.choices(troubles, k=random.randint(1, 5))
        self.edits = random.choice([0, 0, 0, 1, 2])
        self.is_reload_due = False
        self.history = []
        self.run = self.trouble = None
        self.commits_left = 0
        self.rounds, self.values = [], itertools.count(1)
        self.work = []  # in the order of the attempts that did it
        self.answered, self.failed = set(), set()  # values; labels
        self.ordered_again = Counter()
        self.may_skip = False

        shutil.rmtree(self.stores, ignore_errors=True)
        workshop.write("effects", "")
        self.save()
        workshop.server.respond = self.respond
        monkeypatch.setattr(SqliteJournal, "append", self.with_trouble(SqliteJournal.append))

    @property
    def stores(self):
        return self.shop.engine.config.data / "stores"

    def save(self):
        for name, text in self.script.files().items():
            self.workshop.write(f"agents/{name}.md", text)

    # The world

    def respond(self, request):
        label, seen = request.messages[0]["content"].split()
        if request.messages[-1]["role"] == "tool":
            label, seen = f"{label}.reply", f"{seen} after {request.last}"
        if self.failures.get(label):
            self.failures[label] -= 1
            return Fail(400, f"{label} fails")
        number = next(self.values)
        self.rounds.append(Work("round", label, seen, value := f"#{number}"))
        if request.tools and len(request.messages) == 1:
            return Say(calls=[("act", {"label": f"{label}.call", "seen": value})])
        return Say(value, chunks=1, delay=number % 3 / 500)

    def with_trouble(self, append):
        """A kill is a journal that takes nothing more, from one commit on."""

        def troubled(*args, **options):
            self.commits_left -= 1
            if self.trouble == "kill" and self.commits_left < 0:
                raise JournalError("killed")
            if self.trouble in ("cancel", "stop") and self.commits_left == 0:
                asyncio.get_running_loop().call_soon(lambda: self.run.post(Post(self.trouble)))
            return append(*args, **options)

        return troubled

    # The operator

    async def play(self):
        budget = self.random.choice([None] * 7 + [60])
        result = await self.attempt(allow=ALLOWED, budget=budget)
        while result.status != "completed" or self.edits or self.is_reload_due:
            assert len(self.history) < MOST_RESUMES, "the run does not come to its end"
            result = await self.attempt(**self.flags_after(result))
        self.check_the_trail(result.text)

    def flags_after(self, result):
        random, remedy = self.random, result.remedy
        flags = {"allow": {*ALLOWED, *(remedy.allow if remedy else ())}}
        if remedy and remedy.budget:
            flags["budget"] = remedy.budget
        if remedy and remedy.unknown:
            flags["unknown"] = random.choice(["redo", "skip"])
        elif result.code is Code.SCRIPT and self.script.of_kind("typo"):
            self.script.mend()
            self.take_edit("mend the typo")
        elif result.status == "failed" and result.code is not Code.JOURNAL:
            assert remedy or self.is_reload_due, "the failure is a dead end"
        if result.code is Code.PROVIDER and random.random() < 0.05:
            flags["redo"] = True
        if self.edits and (result.status == "completed" or random.random() < 0.4):
            self.edits -= 1
            self.take_edit(self.script.edit())
        return flags | ({"reload": True} if self.is_reload_due else {})

    def take_edit(self, what):
        self.history.append(f"edit: {what}")
        self.is_reload_due = True
        self.save()

    async def attempt(self, **flags):
        self.trouble = self.troubles.pop() if self.troubles else None
        self.commits_left = self.random.randint(1, self.random.choice([4, 15, 60]))
        trouble = f", {self.trouble} at commit {self.commits_left}" if self.trouble else ""
        self.history.append(f"{'resume' if self.run else 'start'} {flags}{trouble}")
        self.note_orders(flags)
        if self.run:
            self.run = await self.shop.resume(self.run.id, **flags)
        else:
            self.run = await self.shop.start("main", "start", **flags)
        self.run.listen(self.hear)
        try:
            result = await self.run.result()
        except RunFailed as failure:
            result = failure.result
        self.read_the_journal()
        new = list((Counter(self.all_work()) - Counter(self.work)).elements())
        self.work += new
        lines = [" ".join(it) + (" (no answer)" * (not self.is_answered(it))) for it in new]
        lines.append(f"=> {result.status} {result.code or ''} {result.error or ''}")
        self.history[-1] += "".join(f"\n    {line}" for line in lines)
        self.check_nothing_was_done_twice()
        return result

    def hear(self, event):
        if event.kind == "run_started":  # The journal has taken the new files.
            self.is_reload_due = False

    def note_orders(self, flags):
        self.may_skip |= flags.get("unknown") == "skip"
        if flags.get("redo"):
            self.ordered_again = Counter(self.work)
        elif flags.get("unknown") == "redo":
            self.ordered_again |= Counter(it for it in self.work if not self.is_answered(it))

    # What happened

    def all_work(self):
        effects = (self.workshop.project / "effects").read_text().splitlines()
        notes = "".join(file.read_text() for file in self.stores.rglob("notes")).splitlines()
        return [
            *self.rounds,
            *(Work(*line.split()) for line in effects),
            *(Work("note", *line.split(), "noted") for line in notes),
        ]

    def read_the_journal(self):
        """Find which work has had its answer, and which steps have had an error for one."""
        asked = {}
        for entry in self.shop.engine.log(self.run.record).all_entries:
            if entry.kind == "request":
                asked[entry.request] = re.findall(r'"(s\d+)[ ."]', entry.body)
                if (request := entry.data())["op"] == "tools":  # A stop can hit this look-up too.
                    users = self.script.of_kind(request["args"]["name"])
                    asked[entry.request] = [step.label for step in users]
            elif entry.kind == "answer" and "error" in entry.data():
                # A turn's second round does not name its step, so it may be that of any turn.
                turns = [step.label for step in self.script.of_kind("turn")]
                self.failed.update(asked[entry.request] or turns)
            elif entry.kind == "answer":
                self.answered.update(re.findall(r"#\d+", entry.body))

    def is_answered(self, work):
        return work.kind == "note" or work.value in self.answered

    # The properties

    def check_nothing_was_done_twice(self):
        reached = self.script.reached_by(self.failed | self.script.edited)
        done = Counter()
        for work in (Counter(self.work) - self.ordered_again).elements():
            if work.kind in ("round", "check") and not self.is_answered(work):
                continue
            if work.step not in reached:  # It sees what it saw, so it can't even ask differently.
                done[work.kind, work.label, "although no change reached it"] += 1
            elif work.kind != "check":
                done[work.kind, work.label, f"with {work.seen}"] += 1
        for (kind, label, how), times in done.items():
            wanted = self.script.times(label.partition(".")[0])
            assert times <= wanted, f"the {kind} {label} was done {times} times, {how}"

    def check_the_trail(self, text):
        """Every step of the latest files was taken, and had its own answer to what it asked."""
        lines = [line.split() for line in text.splitlines()[1:] if line]
        missing = Counter(self.script.certain()) - Counter(label for label, _, _ in lines)
        assert not missing, f"the result lacks {list(missing)}"
        unclaimed = Counter((it.step, it.seen.split()[0], it.value) for it in self.work)
        for label, seen, value in lines:
            if not (value == "skipped" and self.may_skip):
                assert unclaimed[label, seen, value], f"{label} {seen} never gave {value}"
                unclaimed[label, seen, value] -= 1

    def __str__(self):
        again = f"WORKSHOP_TEST_SEED={self.seed} WORKSHOP_TEST_CASES=1"
        return "\n".join([again, "", str(self.script), *self.history])


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_nothing_is_done_twice_and_every_run_ends(workshop, first):
    (workshop.home / "tools").mkdir()
    (workshop.home / "tools/effects.py").write_text(TOOLS)

    async def play_all():
        async with Workshop() as shop:
            for seed in range(first, min(first + BATCH, SEEDS.stop)):
                with pytest.MonkeyPatch.context() as monkeypatch:
                    case = Case(seed, shop, workshop, monkeypatch)
                    try:
                        await case.play()
                    except Exception as fault:
                        fault.add_note(str(case))
                        raise

    asyncio.run(play_all())
