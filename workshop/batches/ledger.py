"""Knows which rows have ended and how, what to tell of them, and when to start no more."""

import contextlib
import json
import textwrap
import time
from collections import deque
from collections.abc import Iterator
from copy import copy
from typing import Literal

import msgspec
from msgspec.structs import replace

from workshop.batches.roster import Assignment, Roster
from workshop.batches.row_runs import own_store
from workshop.batches.scores import Grade
from workshop.batches.tables import Line
from workshop.engine.follower import record_end
from workshop.events import Wait
from workshop.providers.base import Refusal
from workshop.runtime.outcome import Ending, cancelled, failed
from workshop.runtime.project import Project
from workshop.types.errors import Code, WorkshopError
from workshop.types.records import Counts, Outcome, Progress, RowNotice, RunRecord, RunSummary
from workshop.util.files import write_atomically
from workshop.util.text import counted, one_line

Verdict = Literal["completed", "failed", "waiting"]
_GRADES = "grades.json"
_CHOICES = ("redo", "keep")
_CUT_OFF = (
    "a reply of {} was cut off at its output limit, so the result may be incomplete; set a higher "
    "max_tokens in the agent, and reload"
)

_MOST_REFUSALS = 3  # One alone may be about its row: some servers send a 403 for flagged text.
_MOST_OUTAGES = 10  # Each of these rows has been through its own retries.

_RATE_SECONDS = 30  # The rate is that of this much of the past.
_MOST_WARNINGS = 20
_MOST_UNSTARTED = 50


def verdict_of(run: RunSummary | RunRecord) -> Verdict | None:
    """Say how a row has ended, or return None if it was cut short and can simply be resumed."""
    if run.status == "completed" and run.outcome.cut_off:
        return "failed"
    if run.status == "completed" or run.status == "waiting":
        return run.status
    return "failed" if run.status == "failed" and not run.outcome.paused else None


def is_fatal_provider_error(outcome: Outcome) -> bool:
    return outcome.refusal in (Refusal.ACCOUNT, Refusal.MODEL) or outcome.code is Code.NO_MODEL


def saved_grades(project: Project, batch: RunRecord) -> dict[str, Grade]:
    """Return the grades of the rows that have a result, by their runs, as last saved."""
    state = batch.settings.batch
    with contextlib.suppress(OSError, msgspec.MsgspecError):  # The next command saves them again.
        if state and state.counts.scored:
            saved = (project.run_folder(batch) / _GRADES).read_bytes()
            return msgspec.json.decode(saved, type=dict[str, Grade])
    return {}


class Ledger:
    """The ledger keeps only an id for each row, since the results are in the journal."""

    def __init__(self, project: Project, batch: RunRecord, roster: Roster) -> None:
        self._project, self._batch, self._roster = project, batch, roster
        self._counts = batch.batch_state.counts = Counts(roster.rows.count)
        self._ended: dict[str, str | None] = {}  # with the error, if no run has that
        self._grades: dict[str, Grade] = {}
        self._failed: set[str] = set()  # of those, the rows that gave no result
        self._grades_saved = 0
        self._stale: set[str] = set()  # the rows that wait to hear what to do about a stale call
        self.needs_reload = False  # To redo means to rebuild a file that the rows share.
        self.outdated_files: list[str] = []  # Rows that have left the table had added to these.

    def __contains__(self, row: Assignment) -> bool:
        return row.id in self._ended

    def add(
        self,
        row: Assignment,
        verdict: Verdict,
        error: str | None = None,
        grade: Grade | None = None,
    ) -> None:
        self._ended[row.id] = error
        if grade and grade.passed is not None:
            self._grades[row.id] = grade
            if verdict != "completed":
                self._failed.add(row.id)
            self._counts.scored += 1
            self._counts.passed += grade.passed
        setattr(self._counts, verdict, getattr(self._counts, verdict) + 1)

    def save_grades(self) -> None:
        """Keep them for the panel, since the output may be in any form and may have been edited."""
        if self._grades_saved == len(self._grades):
            return
        grades = {run: grade for run, grade in self._grades.items() if run not in self._failed}
        path = self._project.run_folder(self._batch) / _GRADES
        with contextlib.suppress(OSError):  # The score and the output do not depend on this file.
            write_atomically(path, msgspec.json.encode(grades), 0o600)
            self._grades_saved = len(self._grades)

    def add_stale(self, row: Assignment, question: Wait) -> None:
        self.needs_reload |= question.is_about_shared_file
        self.add(row, "waiting")
        self._stale.add(row.id)

    def reopen_stale(self) -> None:
        self.needs_reload, self.outdated_files = False, []
        self._counts.waiting -= len(self._stale)
        while self._stale:
            del self._ended[self._stale.pop()]

    def question(self, seq: int) -> Wait | None:
        """Make one question of those that the rows have about stale calls, with the first of them.

        It also asks about outdated files. Its id has the batch's `seq`, so that a late answer can't
        reach a later question.
        """
        if not (self._stale or self.outdated_files):
            return None
        outdated = self.outdated_files and outdated_text(self.outdated_files)
        for row, run in self._roster.with_runs(lambda row: row.id in self._stale):
            if example := run and run.outcome.stale_question:  # Someone may have answered this one.
                count = len(self._stale)
                place = row.job.row.place.removeprefix(f"{self._batch.workspace}/")
                heading = f"{count:,} rows have stale calls. The first is {place}:"
                heading = heading if count > 1 else f"1 row has a stale call. It is {place}:"
                text = f"{heading}\n{textwrap.indent(example.text, '  ')}"
                if outdated:
                    text += f"\nAlso, {outdated}."
                if self.needs_reload:
                    text += "\nTo rebuild a file that the rows share, redo reloads all of them."
                return Wait("question", f"{seq}.stale", text, _CHOICES)
        return Wait("question", f"{seq}.shared.stale", outdated, _CHOICES) if outdated else None

    async def cancel_former_rows(self) -> None:
        """Cancel the runs of edited or deleted rows, so that none is listed as failed or woken."""
        journal = self._project.journal
        former = {row.id for row in journal.rows_of(self._batch.id) if _is_open(row)}
        if former:
            former.difference_update(row.id for row in self._roster.rows)
        for run in former:
            with contextlib.suppress(WorkshopError):  # Someone has just taken it or erased it.
                record = journal.find(run)
                ending = cancelled("its row has left the batch's table", record.outcome.cause)
                await record_end(journal, record, ending, _is_open)

    def lines(self) -> Iterator[Line]:
        for row, run in self._roster.with_runs(self.__contains__) if self._ended else ():
            if error := self._ended[row.id]:
                yield self.graded(row, Line(row.cells, None, error))
            elif run:  # Otherwise someone has just forgotten it.
                yield self.graded(row, self.line(row, run))

    def graded(self, row: Assignment, line: Line) -> Line:
        return line._replace(grade=self._grades.get(row.id, ()))

    def line(self, row: Assignment, run: RunSummary | RunRecord) -> Line:
        outcome, cells = run.outcome, row.cells
        if question := outcome.stale_question:
            return Line(cells, None, f"waiting for redo or keep: {one_line(question.text, 500)}")
        if run.status == "waiting":
            return Line(cells, None, _waiting_text(run))
        if run.status != "completed":
            return Line(cells, None, outcome.error or f"the run is {run.status}")
        error = outcome.cut_off and _CUT_OFF.format(outcome.cut_off)
        if outcome.result is not None:
            result = json.loads(outcome.result) if outcome.is_data else outcome.result
            return Line(cells, result, error)
        try:
            return Line(cells, self._output_of(run.id) or outcome.last_reply or "", error)
        except WorkshopError as fault:
            return Line(cells, None, fault.message)

    def _output_of(self, run: str) -> str | None:
        if not self._batch.settings.output_name:
            return None
        settings = replace(self._batch.settings, store=own_store(self._batch.agent))
        return self._project.output(replace(self._batch, id=run, settings=settings))


def outdated_text(files: list[str]) -> str:
    names = one_line(", ".join(files), 200)
    return f"rows that have since been edited or removed still count in {names}"


def _is_open(run: RunSummary | RunRecord) -> bool:
    return run.status in ("failed", "waiting")


def _waiting_text(run: RunSummary | RunRecord) -> str:
    for wait in run.outcome.waits:
        if wait.takes_answer:
            wanted = "an answer to:" if wait.kind == "question" else "approval to"
            return f"waiting for {wanted} {wait.text}"
    return "waiting for a sleep to end"


class CircuitBreaker:
    def __init__(self, batch: RunRecord) -> None:
        self._batch = batch
        self._failures = self._refusals = self._outages = 0
        self._reason: Ending | None = None

    @property
    def reason(self) -> Ending | None:
        batch = self._batch
        if not self._reason and batch.settings.budget and batch.has_spent_budget:
            overrun = batch.spent.describe_overrun(batch.settings.budget)
            return failed(overrun, Code.BUDGET_SPENT, paused=True)
        return self._reason

    def note_success(self) -> None:
        self._refusals = self._outages = 0

    def note_failure(self, outcome: Outcome) -> None:
        self._failures += 1
        self._refusals += is_fatal_provider_error(outcome)
        self._outages += outcome.retryable
        if self._reason:
            return
        if self._refusals >= _MOST_REFUSALS or self._outages >= _MOST_OUTAGES:
            message = f"no row is getting through: {outcome.error}"
            self._reason = failed(message, outcome.code or Code.PROVIDER, paused=True)
            self._reason.outcome.refusal = outcome.refusal
            self._reason.outcome.retryable = outcome.retryable
        elif self._failures == self._batch.batch_state.max_failures:
            message = f"{counted(self._failures, 'row')} failed, the most that this batch allows"
            self._reason = failed(message, Code.ROWS_FAILED, paused=True)


class Meter:
    def __init__(self, batch: RunRecord) -> None:
        self._batch = batch
        self._samples = deque[tuple[float, int]]()  # when, and how many rows were left
        self._notices: list[RowNotice] = []
        self._warnings: dict[str, str] = {}  # with what a terminal adds to each
        self._warnings_told = 0
        self._unstarted: list[RowNotice] = []

    def notice(self, notice: RowNotice) -> None:
        self._notices.append(notice)
        if not notice.run and len(self._unstarted) < _MOST_UNSTARTED:
            self._unstarted.append(replace(notice, message=one_line(notice.message, 300)))

    def warn(self, message: str, shell: str) -> None:
        """Every row may have the same warning, so each is told once."""
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings[message] = shell

    def restart(self) -> None:
        """Forget the rate so far, since time has passed in which no row could run."""
        self._samples.clear()

    def summary(self, running: int) -> Progress:
        """Report every warning so far, and the first of the failures that no run records."""
        notices, warnings = tuple(self._unstarted), tuple(self._warnings)
        return replace(self._progress(running), notices=notices, warnings=warnings)

    def read(self, running: int) -> Progress:
        """Report what is new since the last reading."""
        notices, self._notices = tuple(self._notices), []
        warnings = tuple(self._warnings)[self._warnings_told :]
        self._warnings_told += len(warnings)
        shell = {warning: words for warning in warnings if (words := self._warnings[warning])}
        return replace(self._progress(running), notices=notices, warnings=warnings, shell=shell)

    def _progress(self, running: int) -> Progress:
        counts = copy(self._batch.batch_state.counts)
        now, left, samples = time.monotonic(), counts.left, self._samples
        if len(samples) < 2 or samples[-1][1] != left:
            samples.append((now, left))
        while len(samples) > 10 and now - samples[1][0] > _RATE_SECONDS:  # Slow rows need longer.
            samples.popleft()
        then, left_then = samples[0]
        rate = (left_then - left) / (now - then) if left < left_then and now > then else None
        return Progress(counts, running, self._batch.spent, rate, left / rate if rate else None)
