"""A resume, a reload or a batch's reload gives what a fresh run would give, or else it asks.

Generated pipelines go through edits, outages, refusals, cancels and kills. Whenever one completes,
it is compared with a fresh run of the same files. Meanwhile the world logs each call that reaches
it, and support/resume_rules.py judges that log: nothing is paid for or done twice unless the
operator said so, and a question comes just where the rules call for one.

WORKSHOP_TEST_CASES sets how many cases there are, and WORKSHOP_TEST_SEED the first one's seed. A
seed fixes the pipeline and what the operator draws. The order of the tasks' answers is left free.
"""

import asyncio
import contextlib
import difflib
import itertools
import json
import os
import re
import traceback
from collections import Counter
from random import Random
from typing import NamedTuple
from unittest import mock

import pytest
from support.resume_rules import EFFECTS, LOGGED, Fault, Referee
from support.scripts import PYTHON_TOOLS, Author
from support.world import TEXT, World, result_of

from workshop import Code, WorkshopError
from workshop.journal import JournalError, SqliteJournal
from workshop.types.options import Post

pytestmark = pytest.mark.slow

GROUP = 40  # cases in one test, which are enough for the floors to hold by a wide margin
CASES = int(os.environ.get("WORKSHOP_TEST_CASES", GROUP))
FIRST_SEED = int(os.environ.get("WORKSHOP_TEST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + CASES)
MOST_ATTEMPTS = 150

TOOLS = ("bash", "write", "edit", "api.request", *PYTHON_TOOLS)
STALE_CHOICES = ("redo", "keep", "redo all", "keep all")
ROUTINE = ("began", "answered")  # events of the log that a case's history leaves out


class Ending(NamedTuple):
    """How a run or a batch has ended."""

    status: str
    code: Code | None = None
    error: str | None = None
    remedy: object = None
    text: str | None = None  # A batch has none.
    waits: tuple = ()

    @classmethod
    def of(cls, result):
        return cls(**{name: getattr(result, name) for name in cls._fields if hasattr(result, name)})


class Process:
    """One start or resume. It logs what the journal takes, and meets its trouble at some commit."""

    def __init__(self, world, random, trouble=None, commit=0):
        self.world, self.random = world, random
        self.trouble, self.commits_left = trouble, commit
        self.run = None
        self.has_started = self.was_interrupted = False

    def play(self, pipeline, run_id, flags):
        append = SqliteJournal.append

        def troubled_append(journal, run, entries, *args, **options):
            self.meet_trouble()
            append(journal, run, entries, *args, **options)
            for entry in entries:
                self.log_entry(entry, (run.id, entry.request))

        async def work(shop):
            if pipeline.rows:
                return await shop.batch("main", pipeline.rows, output=self.world.output, **flags)
            return await result_of(self.launch(shop, run_id, **flags))

        try:
            with mock.patch.object(SqliteJournal, "append", troubled_append):
                ending = Ending.of(self.world.process(work))
        except JournalError as error:
            ending = Ending("failed", error.code, str(error))
        if ending.status != "completed":
            self.world.drain()
        for wait in () if pipeline.rows else ending.waits:
            self.log_question(wait)
        return ending

    async def launch(self, shop, run_id, answer=None, **flags):
        if answer:
            self.run = await shop.answer(run_id, self.answer_to(answer), to=answer.id, **flags)
        elif run_id:
            self.run = await shop.resume(run_id, **flags)
        else:
            self.run = await shop.start("main", **flags)
        self.run.listen(self.hear)
        return self.run

    def meet_trouble(self):
        """A kill is a journal that takes nothing more, from one commit on."""
        self.commits_left -= 1
        if self.trouble and self.commits_left < 0 and not self.was_interrupted:
            self.was_interrupted = True
            self.world.log("trouble", self.trouble)
            if self.trouble != "kill":
                self.post_soon(Post(self.trouble))
        if self.trouble == "kill" and self.was_interrupted:
            raise JournalError("killed")

    def log_entry(self, entry, request):
        """Log which effects have begun, and which calls have had their answers recorded."""
        requests = self.world.tool_requests
        if entry.kind == "request":
            found = entry.data()["op"] == "tool" and re.search(TEXT, entry.body)
            requests[request] = found and found[0]
        elif entry.kind == "intent" and requests.get(request):
            self.world.log("began", requests[request])
        elif entry.kind == "answer" and entry.data().get("error", {}).get("kind") != "stopped":
            texts = set(re.findall(f"(?:ok|down):({TEXT})", entry.body))
            if "value" in entry.data() and requests.get(request):
                texts.add(requests[request])
            for text in texts:
                self.world.log("answered", text)

    def hear(self, event):
        self.has_started |= event.kind == "run_started"
        if event.kind == "question_asked":
            self.log_question(event.wait)
            self.post_soon(Post("answer", self.answer_to(event.wait), event.wait.id))

    def post_soon(self, post):
        def send():
            with contextlib.suppress(WorkshopError):  # The question or the run may have ended.
                if self.run:
                    self.run.post(post)

        asyncio.get_running_loop().call_soon(send)

    def log_question(self, wait):
        events = {STALE_CHOICES: "stale", ("redo", "skip"): "unknown", (): "question"}
        self.world.log(events[tuple(wait.choices)], wait.text)

    def answer_to(self, wait):
        if not wait.choices:
            self.world.log("called", wait.text)
            return f"ok:{wait.text}"
        if "skip" in wait.choices:
            self.world.log("order", "redo unknown")
        elif self.random.random() < 0.4:
            self.world.log("order", "redo all")
            return "redo all"
        else:
            self.world.log("permit", wait.text)
        return "redo"


class Case:
    """One pipeline, and an operator who edits it and does as each remedy says."""

    def __init__(self, seed, world, fresh_world):
        self.seed, self.world, self.fresh_world = seed, world, fresh_world
        self.random = random = Random(seed)
        self.author = Author(Random(f"author {seed}"))
        self.referee = Referee(self.pipeline)
        self.is_batch = bool(self.pipeline.rows)
        self.edits_left = random.choice([0, 1, 2, 2, 3, 4])
        self.bad_luck = random.choice([0, 0.2, 0.5]) if self.edits_left else 0.8
        self.troubles_left = 5
        self.flags = {"allow": set(TOOLS)}  # for every attempt
        if not self.is_batch:
            self.flags["attended"] = random.random() < 0.4
            if not self.flags["attended"] and random.random() < 0.15:
                self.flags["allow"] -= {"bash", "bill", "write"}
        self.run_id, self.outage = None, []
        self.is_reload_due = self.redoes_stale = self.has_retried = False
        self.versions, self.history, self.attempts = [self.pipeline], [], 0

    @property
    def pipeline(self):
        return self.author.pipeline

    def play(self):
        self.world.reset(self.pipeline)
        self.draw_outage()
        has_budget = not self.is_batch and self.random.random() < 0.1
        ending = self.attempt({"budget": 40} if has_budget else {})
        while True:
            if ending.status == "completed":
                self.compare(ending)
                if not self.edits_left:
                    return
            ending = self.attempt(self.react_to(ending), previous=ending)

    # The operator

    def react_to(self, ending):
        """Fix what went wrong, perhaps edit the files, and return the flags to go on with."""
        random, flags = self.random, self.follow_remedy(ending)
        if ending.code in (Code.PROVIDER, Code.SCRIPT, Code.ROWS_FAILED):
            self.set_outage([text for text in self.outage if random.random() < 0.2])
            if not self.is_batch:
                self.referee.retry_rounds()
            if self.pipeline.of_kind("typo"):
                self.take_edit(self.author.fix_typos())
        if self.edits_left and (ending.status == "completed" or random.random() < 0.2):
            self.edits_left -= 1
            self.take_edit(
                ", ".join(self.author.edit() for _ in range(random.choice([1, 1, 1, 2])))
            )
        if self.is_reload_due:
            flags |= {"reload": True, "model": f"lab/{self.pipeline.model}"}
        elif ending.waits and self.is_batch:  # Its question is answered by this flag alone.
            self.redoes_stale = True
        elif ending.waits:
            return flags | {"answer": random.choice(ending.waits)}
        return flags | ({"stale": "redo"} if self.redoes_stale else {})

    def follow_remedy(self, ending):
        remedy, cut_off, flags = ending.remedy, self.referee.cut_off, {}
        if ending.code is Code.ROWS_FAILED:
            return {"retry_failed": True} | ({"unknown": "redo"} if cut_off else {})
        if remedy:
            self.flags["allow"] |= set(remedy.allow)
        if remedy and remedy.budget:
            flags["budget"] = remedy.budget
        if remedy and remedy.unknown:
            if not cut_off:
                raise Fault("an outcome is unknown, although nothing was cut off")
            may_skip = all(call.is_skippable for call in cut_off)
            flags["unknown"] = "skip" if may_skip and self.random.random() < 0.4 else "redo"
        if any(call.is_by_model for call in cut_off):
            flags["unknown"] = "redo"  # Otherwise the model is told, and takes another course.
        return flags

    def take_edit(self, what):
        self.history.append(f"edit: {what}")
        self.versions.append(self.pipeline)
        self.world.save(self.pipeline)
        self.referee.edited(self.pipeline)
        self.is_reload_due, self.redoes_stale = True, self.random.random() < 0.1
        self.draw_outage()

    def draw_outage(self):
        calls = self.referee.plan.of_kind("round", "get", *EFFECTS)
        texts = Counter(call.text for call in calls if not call.is_by_model)
        share = self.random.choice([0, 0, 0.3] if self.edits_left else [0, 0.3, 0.3])
        self.set_outage(
            [text for text in texts if texts[text] == 1 and self.random.random() < share]
        )

    def set_outage(self, texts):
        self.outage = texts
        self.world.set_outage(texts)

    def draw_process(self):
        random = self.random
        trouble = random.choice(["kill"] * 3 + ([] if self.is_batch else ["cancel", "stop"]))
        is_troubled = self.troubles_left > 0 and random.random() < self.bad_luck
        self.troubles_left -= is_troubled
        commit = random.randint(0, random.choice([4, 15, 50]))
        return Process(self.world, Random(random.random()), is_troubled and trouble, commit)

    def attempt(self, flags, previous=None):
        if self.is_batch:
            flags["model"] = f"lab/{self.pipeline.model}"
        if "unknown" in flags:
            self.world.log("order", f"{flags['unknown']} unknown")
        if "stale" in flags:
            self.world.log("order", "redo all")
        self.attempts += 1
        shown = {name: getattr(value, "id", value) for name, value in flags.items()}
        self.history.append(f"{'resume' if previous else 'start'} {shown or ''}")
        process = self.draw_process()
        try:
            ending = process.play(self.pipeline, self.run_id, self.flags | flags)
        finally:
            log = self.world.take_log()
            self.history += [f"    {event} {text}" for event, text in log if event not in ROUTINE]
        self.history.append(f"    => {ending.status} {ending.code or ''} {ending.error or ''}")
        if not process.was_interrupted:
            self.history += [
                f"       {row['error']}" for row in self.world.rows() if row.get("error")
            ]
        self.run_id = self.run_id or (process.run and process.run.id)
        if process.has_started or (self.is_batch and not process.was_interrupted):
            self.is_reload_due = False  # The journal has taken the new files.

        if self.is_batch and self.asks_about_shared_files(flags, ending):
            self.take_edit("nothing, but reload")
        elif self.is_batch and ending.status == "waiting":
            log.append(("stale", None))
        self.judge(log, process.was_interrupted)
        events = {event for event, _ in log}
        if "stale" in flags and "stale" in events:
            raise Fault("a stale question was asked although `stale` had answered it")
        has_moved = "reload" in flags or events & {"called", "failed", "trouble"}
        is_stuck = ending.status == "failed" and ending == previous and not has_moved
        if is_stuck or self.attempts > MOST_ATTEMPTS:
            raise Fault("the run is at a dead end", ending.error)
        return ending

    def asks_about_shared_files(self, flags, ending):
        """A retried row can't rebuild a file that other rows changed too. Only a reload can."""
        self.has_retried = "reload" not in flags and (self.has_retried or "retry_failed" in flags)
        is_about_the_store = any(": store." in wait.text for wait in ending.waits)
        return self.has_retried and is_about_the_store

    # The properties

    def judge(self, log, was_interrupted):
        referee = self.referee
        listeners = {
            "order": referee.order,
            "permit": referee.permit,
            "question": referee.asked_a_person,
            "stale": referee.asked_if_stale,
            "began": referee.began,
            "called": lambda text: referee.called(text, has_failed=False),
            "failed": lambda text: referee.called(text, has_failed=True),
            "answered": referee.answered,
        }
        for event, text in log:
            if event in listeners:
                listeners[event](text)
        referee.process_ended(was_interrupted=was_interrupted)

    def compare(self, ending):
        """Compare the run with a fresh one, or with the plan alone if it went on past a trouble."""
        plan = self.referee.plan
        expected = plan.outcome
        if self.attempts > 1 and not any(call.is_troubled for call in plan.calls):
            expected, calls = self.run_afresh()
            self.check_same("a fresh run's {} is not the plan's", expected, plan.outcome)
            if calls != Counter(call.text for call in plan.of_kind(*LOGGED)):
                raise Fault("a fresh run's calls are not the plan's", calls)
            self.referee.counts["compared"] += 1
        self.check_same("the {} is not the fresh run's", self.world.outcome(ending), expected)
        self.referee.completed()

    def run_afresh(self):
        world, flags = self.fresh_world, {"allow": TOOLS, "model": f"lab/{self.pipeline.model}"}
        world.reset(self.pipeline)
        flags |= {} if self.is_batch else {"attended": True}
        ending = Process(world, self.random).play(self.pipeline, None, flags)
        if ending.status != "completed":
            raise Fault("the fresh run did not complete", ending.error)
        calls = Counter(text for event, text in world.take_log() if event == "called")
        return world.outcome(ending), calls

    def check_same(self, kind, got, expected):
        wanted = self.comparable(expected, expected)
        for name, text in self.comparable(got, expected).items():
            if text != wanted[name]:
                raise Fault(kind.format(name), f"\n{difference(wanted[name], text)}")

    def comparable(self, outcome, expected):
        """Give each part as text, without what is left to timing or is never taken back."""
        store = dict(outcome.store)
        if "notes" in store:
            store["notes"] = ";".join(sorted(store["notes"].split(";")))
        if self.is_batch:
            store.pop("draft", None)
        workspace = {
            name: text
            for name, text in outcome.workspace.items()
            if name in expected.workspace or not name.endswith(".fmt")
        }
        documents = {path: outcome.documents.get(path) for path in expected.documents}
        parts = {"store": store, "workspace": workspace, "API": documents}
        texts = {name: json.dumps(part, indent=0, sort_keys=True) for name, part in parts.items()}
        return {"result": "\n".join(outcome.results)} | texts

    def __str__(self):
        again = f"WORKSHOP_TEST_SEED={self.seed} WORKSHOP_TEST_CASES=1"
        parts = [again, f"The first version:\n{self.versions[0]}"]
        for number, (old, new) in enumerate(itertools.pairwise(self.versions), 1):
            parts.append(f"Edit {number}:\n{difference(str(old), str(new))}")
        if len(self.versions) > 1:
            parts.append(f"The last version:\n{self.versions[-1]}")
        return "\n\n".join([*parts, "\n".join([f"With {self.flags}:", *self.history])])


def difference(old, new):
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), n=1, lineterm="")
    return "\n".join(list(lines)[2:])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", SEEDS[::GROUP])
def test_a_resume_gives_what_a_fresh_run_gives_or_asks(tmp_path, caplog, first):
    caplog.set_level("CRITICAL", "asyncio")  # It would report each task that a kill has left.
    seeds, faults, counts = range(first, min(first + GROUP, SEEDS.stop)), [], Counter()
    with contextlib.ExitStack() as stack:
        worlds = World(tmp_path / "resumed", stack), World(tmp_path / "fresh", stack)
        for seed in seeds:
            case = Case(seed, *worlds)
            try:
                case.play()
            except Fault as fault:
                faults.append((case, fault.kind, str(fault)))
            except Exception as error:
                faults.append((case, type(error).__name__, traceback.format_exc()))
            counts += case.referee.counts

    if faults:
        summary = [f"{len(faults)} of {len(seeds)} cases failed"]
        summary += [f"  seed {case.seed}: {kind}" for case, kind, _ in faults]
        case, _, message = min(faults, key=lambda fault: len(str(fault[0])))
        pytest.fail(
            "\n".join([*summary, "", f"The shortest is {case}", "", message]), pytrace=False
        )
    if len(seeds) == GROUP:  # The cases must reach each side of the rules, and seldom the gaps.
        assert counts["compared"] >= GROUP, counts
        assert counts["asked"] >= GROUP / 8, counts
        assert counts["reused unasked"] >= GROUP / 4, counts
        assert counts["left open"] <= counts["reloads"] / 3, counts


@pytest.mark.parametrize("seed", [643, 1138, 1251, 1468])
def test_a_rare_case_that_the_usual_seeds_never_reach(tmp_path, caplog, seed):
    caplog.set_level("CRITICAL", "asyncio")
    with contextlib.ExitStack() as stack:
        case = Case(seed, World(tmp_path / "resumed", stack), World(tmp_path / "fresh", stack))
        case.play()
    assert case.referee.counts["compared"]
