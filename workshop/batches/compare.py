"""Runs a comparison: a batch whose rows are private copies of recorded runs, each reloaded.

Every command takes every row from the top, so the report is always of today's files. The cache
makes that free for whatever is unchanged, and so it is also how a killed comparison resumes.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from workshop import events
from workshop.batches import tables
from workshop.batches.batch import Batch, Report
from workshop.batches.ledger import is_fatal_provider_error
from workshop.batches.roster import Assignment
from workshop.batches.row_runs import RowRuns
from workshop.batches.scores import Case, Grade, Scorer, input_of
from workshop.batches.tables import cell_text
from workshop.engine import Engine, new_run
from workshop.engine.resume import reload_in_place
from workshop.journal import Entry, Lease, Mark
from workshop.runtime.local_run import LocalRun
from workshop.runtime.outcome import Ending
from workshop.runtime.recorder import Recorder, now
from workshop.runtime.requests import Category, Reach
from workshop.runtime.resume.history import IncompatibleReload
from workshop.runtime.resume.log import RunLog
from workshop.types.errors import CANCELLED, COMPLETED, Code, WorkshopError
from workshop.types.records import Baseline, Outcome, RunRecord, RunSummary
from workshop.types.results import ComparedRow, Comparison, RowChange, Side, Totals, sign_test
from workshop.types.spending import Spending
from workshop.util.files import write_atomically
from workshop.util.text import counted

_MOST_INPUT = 2000  # characters of a row's input in the report
_REPORT = "report.json"
ENDED = ("completed", "failed")


class Pair(Struct, frozen=True):
    """The recorded work with which one row is compared."""

    baseline: Baseline
    until: int = 0  # the seq at which its turn ended
    message: str = ""  # of that turn


def saved_comparison(engine: Engine, record: RunRecord) -> Comparison | None:
    """Return what a comparison found, if its latest command finished on this machine."""
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        if record.status == "completed":
            saved = (engine.home.run_folder(record) / _REPORT).read_bytes()
            return msgspec.json.decode(saved, type=Comparison)
    return None


class ComparisonBatch(Batch):
    def __init__(
        self,
        engine: Engine,
        recorder: Recorder,
        lease: Lease,
        runs: RowRuns,
        scorer: Scorer,
        pairs: dict[str, Pair],
        old_agent: str,
    ) -> None:
        """`pairs` are by the ids of the rows."""
        form = tables.format_for(Path(recorder.run.batch_state.output), (), tables.Style())
        super().__init__(engine, recorder, lease, runs, scorer, form)
        self._pairs, self._compared = pairs, dict[str, ComparedRow]()
        self._found = Comparison(self.record.id, Totals(old_agent), Totals(self.record.agent))

    async def compare(self, report: Report = lambda _: None) -> Comparison:
        """Run the rows. A part of them would give a misleading score, so that raises."""
        result, counts = await self.finish(report), self._state.counts
        if counts.left or result.status != "completed":
            why = result.error or "the comparison was interrupted"
            error = WorkshopError(
                f"{why}\n{len(self._compared):,} of {counted(counts.rows, 'row')} were compared, "
                "and repeating the comparison does not pay for them again",
                code=result.code,
            )
            error.exit_code = error.exit_code if result.error else result.exit_code or CANCELLED
            raise error
        return self._found

    async def _take_stock(self) -> None:
        """No row has ended, and the budget is for this command."""

    def _ending(self) -> Ending:
        """Rows that fail are a finding, and no fault. The record keeps what all commands spent."""
        ending, self._found.paid = super()._ending(), self.record.spent
        self.record.spent = self._spent_by_rows()
        if self._state.counts.left:
            return ending
        self._save_report()
        return Ending("completed", Outcome(COMPLETED))

    def _save_report(self) -> None:
        """Complete the report, and keep it for the panel and for `show`."""
        found, progress = self._found, self._state.progress
        found.rows = [self._compared[row.id] for row in self._roster.rows]
        found.warnings = list(progress.warnings) if progress else []
        found.has_later_turns = any(pair.baseline.turn > 1 for pair in self._pairs.values())
        _count(found, is_scored=self._scorer.is_on)
        path = self._runs.project.run_folder(self.record) / _REPORT
        with contextlib.suppress(OSError):  # The caller still gets the report.
            path.unlink(missing_ok=True)
            write_atomically(path, msgspec.json.encode(found), 0o600)

    async def _do(self, row: Assignment, earlier: RunSummary | None) -> None:
        pair, journal = self._pairs[row.id], self._journal
        old = journal.find(pair.baseline.run)
        entries = journal.entries(old.id)
        old_log = RunLog(old.id, [one for one in entries if not pair.until or one.seq < pair.until])
        given = pair.message or input_of(journal, old.id)
        before = self._side(old, old_log, row)
        # The baseline is graded first, so a judge's fault is found before any row is paid for.
        if not await self._grade(row, before, given):
            return
        after_log = None
        try:
            run = await self._follow(await self._reloaded_copy(row.id))
        except IncompatibleReload as error:
            after, is_diverged = Side(None, error=error.message), True
        else:
            is_diverged = run.outcome.code is Code.DIVERGED
            is_paused = run.outcome.paused and not is_diverged
            if run.status not in ENDED or is_paused or _is_outage(run):
                return self._stop_for(run)
            after_log = RunLog(run.id, journal.entries(run.id))
            after = self._side(run, after_log, row)
        if not await self._grade(row, after, given):
            return
        expected = self._scorer.expected(row.cells)
        change = "diverged" if is_diverged else _change(before, after)
        shown, place = cell_text(given)[:_MOST_INPUT], self._short(row.job.row.place)
        self._compared[row.id] = ComparedRow(place, shown, expected, change, before, after)
        self._ledger.add(row, "failed" if after.error else "completed", grade=Grade(after.passed))
        self._add_rounds(self._found.before, old_log, pair.baseline)
        if after_log:
            self._add_rounds(self._found.after, after_log, pair.baseline)

    def _short(self, place: str) -> str:
        """Leave out the workspace, or the folder that the panel made for an uploaded table."""
        if Path(place).parent.parent == self._runs.project.config.data / "batches":
            return Path(place).name
        return place.removeprefix(f"{self.record.workspace}/")

    async def _reloaded_copy(self, row: str) -> LocalRun:
        project, journal, options = self._runs.project, self._journal, self._runs.options
        with contextlib.ExitStack() as undo:
            undo.callback((lease := journal.own(row, row)).release)
            record = journal.with_id(row) or self._copy(row)
            settings = record.settings
            if options.model not in (None, settings.model):
                settings.model, settings.replaced = options.model, []
            settings.roles, settings.budget = settings.roles | options.roles, None
            log = RunLog.for_resume(journal, row)
            reloaded = await reload_in_place(project, record, log, options)
            plan = reloaded.plan(journal, log)
            run = LocalRun(project, record, lease, plan, options, reloaded)
            undo.pop_all()
        if not self._pairs[row].baseline.turn:
            run.open_with(replace(new_run.NO_INPUT, messages=log.unread_opening()))
        return run

    def _copy(self, row: str) -> RunRecord:
        journal, pair = self._journal, self._pairs[row]
        old = journal.find(pair.baseline.run)
        entries = RunLog.for_resume(journal, old.id).all_entries
        # The baseline's changes to files are not the copy's to take back.
        entries = [
            entry._replace(superseded=Mark.DISCARDED) if entry.kind == "change" else entry
            for entry in entries
            if entry.seq < (pair.until or entry.seq + 1)
            and entry.kind not in ("snapshot", "bookmark", "untaken")
        ]
        settings = replace(old.settings, baseline=pair.baseline, output=None, queued=False)
        record = replace(
            old,
            id=row,
            name=None,
            agent=self.record.agent,
            workspace=self.record.workspace,
            settings=settings,
            started=now(),
            spent=Spending(),
            carried=Spending(),
            parent=old.id,
            batch=self.record.id,
        )
        if pair.until:
            record.status, record.outcome = "completed", Outcome()
        journal.create(record, entries)
        return record

    def _stop_for(self, run: RunRecord) -> None:
        """A row that an outage or a stop has ended says nothing of the edit."""
        if not self._cut_short and run.outcome.code is not Code.BUDGET_SPENT:
            raise WorkshopError(
                run.outcome.error or f"a row is {run.status}", code=run.outcome.code
            )

    def _side(self, run: RunRecord, log: RunLog, row: Assignment) -> Side:
        outcome, pair = run.outcome, self._pairs[row.id]
        is_earlier_turn = pair.until and not run.settings.baseline
        if is_earlier_turn or (pair.baseline.turn and run.status == "completed"):
            return _shown(log, pair.baseline.turn)
        if run.status != "completed" or outcome.cut_off:
            return Side(run.id, error=outcome.error or f"a reply of {outcome.cut_off} was cut off")
        if outcome.result is not None:
            return Side(run.id, json.loads(outcome.result) if outcome.is_data else outcome.result)
        try:
            output = None if run.settings.baseline else self._runs.project.output(run)
        except WorkshopError as error:
            return Side(run.id, error=error.message)
        if output or row.cells:  # A row of a batch has the result that its table got.
            return Side(run.id, output or outcome.last_reply or "")
        return _shown(log, 0)

    async def _grade(self, row: Assignment, side: Side, given: object) -> bool:
        case = Case(row.cells, lambda: given, side.result, side.error)
        if grade := await self._scorer.grade(case, self._follow):
            side.passed, side.reason = grade
        return grade is not None

    def _add_rounds(self, totals: Totals, log: RunLog, baseline: Baseline) -> None:
        found = self._found
        for answer in (entry for entry in _turn(log, baseline.turn) if entry.kind == "answer"):
            request, data = log.requests[answer.request], answer.data()
            is_new = totals is found.after and not data.get("reused")
            if request.reach in (Reach.SERVER, Reach.WEB):
                found.live_reads += is_new and "error" not in data
            elif request.category is Category.MODEL_CALL and (reply := data.get("value")):
                found.new_rounds += is_new
                found.reused_rounds += totals is found.after and not is_new
                metrics = reply.get("metrics") or {}
                usage = metrics.get("usage", {})
                tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
                cached = usage.get("cached_tokens", 0)
                totals.spent += Spending(sum(tokens), *tokens, cached, usage.get("cost"))
                client = metrics.get("client", {})
                totals.seconds += (client.get("e2e_ms", 0) - client.get("queued_ms", 0)) / 1000
                if (model := reply.get("model")) and model not in totals.models:
                    totals.models.append(model)


def _is_outage(run: RunRecord) -> bool:
    outcome = run.outcome
    return run.status == "failed" and (outcome.retryable or is_fatal_provider_error(outcome))


def _count(found: Comparison, *, is_scored: bool) -> None:
    for row in found.rows:
        found.fixed += row.before.passed is False and row.after.passed is True
        found.broken += row.before.passed is True and row.after.passed is False
        found.diverged += row.change == "diverged"
        found.changed += row.change not in ("diverged", "same")
        found.before.failed += bool(row.before.error)
        found.after.failed += bool(row.after.error) and row.change != "diverged"
        for totals, side in ((found.before, row.before), (found.after, row.after)):
            totals.total += side.passed is not None or not is_scored
            totals.passed = (totals.passed or 0) + bool(side.passed) if is_scored else None
    found.p_value = sign_test(found.fixed, found.broken) if is_scored else None


def _turn(log: RunLog, turn: int) -> Iterator[Entry]:
    """Yield the entries of one turn, which for the first include the start. 0 stands for all."""
    messages = 0
    for entry in log.entries:
        is_input = (
            entry.kind in ("request", "answer") and log.requests[entry.request].is_between_turns
        )
        if is_input and entry.kind == "answer":
            messages += bool(entry.data().get("value"))
        elif is_input and 0 < turn <= messages:
            return
        elif turn < 2 or messages >= turn:
            yield entry


def _shown(log: RunLog, turn: int) -> Side:
    """The result of a turn is all that the user was shown in it."""
    texts, error = list[str](), None
    for event in (entry.event(log.run) for entry in _turn(log, turn) if entry.is_event):
        if isinstance(event, events.Printed | events.Said):
            texts.append(event.text)
        elif isinstance(event, events.AssistantReply) and event.shown:
            texts.append(event.text)
            error = None
        elif isinstance(event, events.RoundFailed) and event.shown:
            error = event.message
    return Side(log.run, None if error else "\n".join(texts), error)


def _change(before: Side, after: Side) -> RowChange:
    if before.passed != after.passed:
        return "fixed" if after.passed else "broken"
    # An error names a line, which any edit may move.
    is_same = bool(before.error) == bool(after.error)
    return "same" if is_same and _as_shown(before.result) == _as_shown(after.result) else "changed"


def _as_shown(result: object) -> object:
    """To Python false equals 0, and an earlier release recorded both as text."""
    return cell_text(result) if isinstance(result, int | float) else result
