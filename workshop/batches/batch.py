"""A batch that this process owns: it keeps some rows under way until none is left."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace

from workshop import events
from workshop.batches.jobs import PAGE_ROWS
from workshop.batches.ledger import (
    CircuitBreaker,
    Ledger,
    Meter,
    is_fatal_provider_error,
    outdated_text,
    verdict_of,
)
from workshop.batches.output import OutputFile
from workshop.batches.roster import Assignment, RowAndRun
from workshop.batches.row_runs import (
    QueuedRow,
    RowError,
    RowPoller,
    RowRuns,
    SharedFiles,
    files_added_to,
)
from workshop.batches.scores import UNSCORED, Case, Grade, Scorer, input_of
from workshop.batches.tables import Format, Line
from workshop.engine import Engine
from workshop.engine.follower import Follower
from workshop.engine.run import GRACE_SECONDS, Run
from workshop.journal import JournalError, Lease
from workshop.runtime.local_run import LocalRun
from workshop.runtime.outcome import Ending, cancelled, failed
from workshop.runtime.recorder import Broadcast, Recorder, now
from workshop.types.errors import CANCELLED, COMPLETED, FAILED, WAITING, Code, WorkshopError
from workshop.types.options import Post
from workshop.types.records import Outcome, Progress, RowNotice, RunRecord, RunSummary
from workshop.types.results import BatchResult
from workshop.types.spending import Spending
from workshop.types.state import RunState

_REPORT_SECONDS = 0.2
_SAVE_SECONDS = 1

Report = Callable[[Progress], object]
Ask = Callable[[events.Wait], Awaitable[str | None]]  # gives one of its choices, or no answer


class Batch:
    """A batch is recorded as a run with no script, so it has a lease, a status and a channel."""

    def __init__(
        self,
        engine: Engine,
        recorder: Recorder,
        lease: Lease,
        runs: RowRuns,
        scorer: Scorer,
        form: Format,
        retry_failed: bool = False,
    ) -> None:
        self.record = record = recorder.run
        self._engine, self._recorder, self._lease = engine, recorder, lease
        self._runs, self._roster, self._journal = runs, runs.roster, runs.project.journal
        self._state, self._scorer, self._retry_failed = record.batch_state, scorer, retry_failed
        self._had_outage, self._state.progress = record.outcome.retryable, None
        self._ledger = Ledger(runs.project, record, runs.roster)
        self._output = OutputFile(self._state, form, lambda: self._ledger.lines(), self._save)
        self._meter, self._breaker = Meter(record), CircuitBreaker(record)
        self._poller = RowPoller(runs.project, self.warn)
        self._running: set[Run] = set()
        self._cut_short: Ending | None = None
        self._asking: asyncio.Future[str | None] | None = None
        self._finishing = asyncio.Lock()
        engine.open_batches.add(self)

    def warn(self, message: str, shell: str = "") -> None:
        self._meter.warn(message, shell)

    def cancel(self, grace: float = 0) -> None:
        self._stop(cancelled(), grace)

    def leave(self, exit_code: int, grace: float = 0) -> None:
        """Start nothing more. Side effects under way get `grace` seconds to finish."""
        self._stop(Ending("interrupted", Outcome(exit_code)), grace)

    async def finish(self, report: Report = lambda _: None, ask: Ask | None = None) -> BatchResult:
        """Run the rows. If the wait is cancelled or `report` raises, the batch is interrupted.

        Once no row can get further, `ask` is given one question about all of their stale calls.
        """
        return await self._finish(report, lambda: self._work(report, ask))

    async def recount(self, earlier: RunRecord) -> None:
        """Write the counts and the output as the rows stand, without running or judging any."""

        async def count() -> None:
            await self._take_stock()
            await self._find_outdated_files(is_rebuilt=False)
            self._output.rewrite()
            for row, summary in self._roster.with_runs(lambda row: row not in self._ledger):
                await self._count_as_it_is(row, summary)
            # While rows are left, what stopped the batch still holds.
            if self._state.counts.left and earlier.outcome.code is not Code.ROWS_FAILED:
                self._cut_short = self._cut_short or Ending(earlier.status, earlier.outcome)

        await self._finish(lambda _: None, count)

    async def _count_as_it_is(self, row: Assignment, summary: RunSummary | None) -> None:
        if not summary:
            try:
                await self._runs.prepare(row)
            except RowError as error:
                self._fail(row, None, error.message)
        elif verdict_of(summary) and row.record.reload_after is None:
            needs_no_judge = summary.status == "waiting" or self._known_grade(row, summary)
            if needs_no_judge:
                await self._take_end(row, self._journal.find(row.id))

    async def stopped(self) -> None:
        async with self._finishing:
            self._lease.release()  # It may never have begun.

    async def _finish(self, report: Report, work: Callable[[], Awaitable[None]]) -> BatchResult:
        run, journal, recorder, state = self.record, self._journal, self._recorder, RunState()
        async with self._finishing, contextlib.AsyncExitStack() as stack:
            stack.callback(lambda: self._roster.rows.close())
            stack.callback(self._lease.release)
            broadcast = Broadcast(self._take_post, False, state)
            recorder.listeners += [state.apply, broadcast.tell]
            run.status, run.outcome = "running", Outcome()
            recorder.go_live(
                events.RunStarted(
                    run.id, run.agent, run.name, run.settings.model, run.workspace, False
                )
            )
            try:
                async with broadcast.serving(journal, run.id, self.warn):
                    with self._stopping_at_faults():
                        await work()
            finally:
                with self._stopping_at_faults():
                    self._output.finish()
                self._sum_up()
                ending = self._ending()
                ending.outcome.allow = self._state.allow
                await recorder.conclude(*ending, self._lease)
        report(self._meter.read(0))
        return BatchResult.of(run)

    async def _work(self, report: Report, ask: Ask | None) -> None:
        runs, options = self._runs, self._runs.options
        await self._take_stock()
        await self._ledger.cancel_former_rows()
        await self._take_back_shared_files(is_rebuilt=options.reload)
        await self._run_rows(report)
        while choice := await self._stale_choice(options.stale, ask, report):
            if choice == "redo" and self._ledger.needs_reload:
                runs.options = options
                await self._reload_rows()
            else:
                runs.options = replace(options, stale="redo" if choice == "redo" else "keep")
                self._roster.settle()
                self._ledger.reopen_stale()
            self._meter.restart()
            await self._run_rows(report)

    async def _run_rows(self, report: Report) -> None:
        self._output.rewrite()
        rows, saved = self._rows_left(), time.monotonic()
        workers = [asyncio.create_task(self._worker(rows)) for _ in range(self._state.jobs)]
        try:
            with self._stopping_at_faults():
                while not all(worker.done() for worker in workers):
                    report(self._meter.read(len(self._running)))
                    await asyncio.wait(workers, timeout=_REPORT_SECONDS)
                    self._output.flush()
                    if time.monotonic() - saved > _SAVE_SECONDS:
                        self._sum_up()
                        self._save(wait=False)
                        saved = time.monotonic()
        finally:
            await asyncio.gather(*workers)
        if self._state.queue:  # Workers may have ended rows before this command followed them.
            self.record.spent = self._spent_by_rows()
        if doubt := self._scorer.doubt():
            self.warn(*doubt)

    async def _reload_rows(self) -> None:
        """Run every row again from the top, with the batch's own copy of the agent."""
        self._state.reloads += 1
        await self._roster.set_rows(self._roster.rows.pages(), self._state.reloads)
        self._ledger = Ledger(self._runs.project, self.record, self._roster)
        self._sum_up()
        self._save()
        await self._take_back_shared_files(is_rebuilt=True)

    async def _take_back_shared_files(self, *, is_rebuilt: bool) -> None:
        files = SharedFiles(self._runs.project, self.record, self._runs.options.store)
        if await files.take_back(self._roster.rows):
            await self._find_outdated_files(is_rebuilt=is_rebuilt)
        else:
            await self._reload_rows()

    async def _find_outdated_files(self, *, is_rebuilt: bool) -> None:
        """An edited row runs as a new one, so a total would otherwise count it twice."""
        files = await files_added_to(self._journal, self._roster.unsettled, self._roster.rows)
        if files and is_rebuilt:
            self.warn(f"{outdated_text(files)}; a file that others have changed can't be rebuilt")
        if is_rebuilt or not files:
            self._roster.settle()
        else:
            self._ledger.outdated_files, self._ledger.needs_reload = files, True

    async def _stale_choice(self, given: str | None, ask: Ask | None, report: Report) -> str | None:
        """Find out what to do about the rows' stale calls. A choice may be `given` in advance."""
        if self._is_stopping or not (question := self._question()):
            return None
        if given and (
            self._ledger.needs_reload if given == "redo" else self._ledger.outdated_files
        ):
            return given
        if not ask:
            return None
        report(self._meter.read(0))
        self._sum_up()
        self._save()
        self._asking = asking = asyncio.ensure_future(ask(question))
        await asyncio.wait([asking])
        return None if asking.cancelled() else asking.result()

    def _question(self) -> events.Wait | None:
        return None if self._state.counts.left else self._ledger.question(self._recorder.seq)

    async def _take_stock(self) -> None:
        """Count what earlier commands have spent, and the rows that they have ended."""
        self.record.spent = self._spent_by_rows()
        current = self._roster.with_runs(lambda row: row.record.reload_after is None)
        for count, (row, run) in enumerate(current):
            # A row that has no grade yet is left until the judge has seen it.
            if run and self._is_ended(run) and (grade := self._known_grade(row, run)):
                self._ledger.add(row, verdict_of(run) or "failed", grade=grade)
            if count % PAGE_ROWS == 0:
                await asyncio.sleep(0)

    def _spent_by_rows(self) -> Spending:
        return sum((row.spent for row in self._journal.rows_of(self.record.id)), Spending())

    def _is_ended(self, run: RunSummary) -> bool:
        if run.status == "failed" and verdict_of(run):
            return not (self._retry_failed or self._was_not_at_fault(run))
        return run.status == "completed"

    def _was_not_at_fault(self, run: RunSummary) -> bool:
        return is_fatal_provider_error(run.outcome) or (self._had_outage and run.outcome.retryable)

    def _rows_left(self) -> Iterator[RowAndRun]:
        """Yield the unfinished rows. Refused ones come last, in case the fault was theirs."""
        refused = set[str]()
        for row, run in self._roster.with_runs(lambda row: row not in self._ledger):
            if run and self._was_not_at_fault(run):
                refused.add(row.id)
            else:
                yield row, run
        if refused:
            yield from self._roster.with_runs(lambda row: row.id in refused)

    @property
    def _is_stopping(self) -> bool:
        return bool(self._cut_short or self._breaker.reason)

    async def _worker(self, rows: Iterator[RowAndRun]) -> None:
        while not self._is_stopping:
            async with self._scorer.on_trial():
                with self._stopping_at_faults():
                    if self._is_stopping or not (taken := next(rows, None)):
                        return
                    await self._do(*taken)
            await asyncio.sleep(0)  # A row that can't start has not waited for anything.

    async def _do(self, row: Assignment, earlier: RunSummary | None) -> None:
        is_ended = bool(earlier and self._is_ended(earlier))
        try:
            run = await self._runs.finish(row, self._follow, is_ended=is_ended)
        except RowError as error:
            return self._fail(row, None, error.message)
        await self._take_end(row, run)

    async def _follow(self, source: LocalRun | Follower) -> RunRecord:
        """Finish a row's run or a judge's, and charge the batch what it spends meanwhile."""
        if isinstance(source, Follower) and source.record.settings.queued:
            source = QueuedRow(self._poller, source.record)
        run, counted = self._engine.hold(source), source.record.spent

        def hear(event: events.Event) -> None:
            nonlocal counted
            if isinstance(event, events.UsageChanged | events.RunFinished):
                self.record.spent += run.record.spent.since(counted)
                counted = run.record.spent
                self._hold_to_budget()
            elif isinstance(event, events.Warned):
                self.warn(event.message, event.shell)

        run.listen(hear)
        self._running.add(run)
        if self._cut_short:
            run.leave(CANCELLED)
        try:
            await run.finish()
        finally:
            self._running.remove(run)
        return run.record

    def _case(self, row: Assignment, line: Line) -> Case:
        return Case(row.cells, lambda: input_of(self._journal, row.id), line.result, line.error)

    def _known_grade(self, row: Assignment, run: RunSummary) -> Grade | None:
        if not self._scorer.is_on:  # Then its result, which may be in a file, need not be read.
            return UNSCORED
        return self._scorer.known(self._case(row, self._ledger.line(row, run)))

    async def _take_end(self, row: Assignment, run: RunRecord) -> None:
        outcome, verdict = run.outcome, verdict_of(run)
        if outcome.code is Code.JOURNAL:
            raise JournalError(outcome.error or "")
        if not verdict:
            if not (self._cut_short or outcome.code is Code.BUDGET_SPENT):
                self._fail(row, run.id, outcome.error or f"the run is {run.status}")
            return
        line = self._ledger.line(row, run)
        if outcome.stale_question:  # The batch asks for all such rows, so this one has no notice.
            self._ledger.add_stale(row, outcome.stale_question)
            return self._output.add(line)
        case = self._case(row, line)
        grade = UNSCORED if verdict == "waiting" else await self._scorer.grade(case, self._follow)
        if not grade:
            return
        self._ledger.add(row, verdict, grade=grade)
        self._output.add(self._ledger.graded(row, line))
        if verdict == "failed":
            self._breaker.note_failure(outcome)
        elif verdict == "completed":
            self._breaker.note_success()
        if line.error:
            asks = any(wait.takes_answer for wait in run.outcome.waits)
            self._meter.notice(
                RowNotice(row.job.row.place, run.id, line.error, verdict == "waiting", asks)
            )

    def _fail(self, row: Assignment, run: str | None, message: str) -> None:
        """Count a failure that no run records, so that the next command tries the row again."""
        line = Line(row.cells, None, message)
        self._ledger.add(row, "failed", message, self._scorer.known(self._case(row, line)))
        self._output.add(self._ledger.graded(row, line))
        self._breaker.note_failure(Outcome(error=message))
        self._meter.notice(RowNotice(row.job.row.place, run, message))

    def _hold_to_budget(self) -> None:
        """Once the budget is spent, let each row finish its present round and then pause."""
        if self.record.has_spent_budget:
            for run in self._running:
                run.record.settings.budget = max(run.record.tokens, 1)

    def _ending(self) -> Ending:
        counts, cut_short = self._state.counts, self._cut_short
        if cut_short and (counts.left or cut_short.status == "failed"):
            return cut_short
        if counts.left:
            return self._breaker.reason or Ending("interrupted", Outcome(FAILED))
        had_outage = bool(self._breaker.reason and self._breaker.reason.outcome.retryable)
        if question := self._question():
            return Ending("waiting", Outcome(WAITING, retryable=had_outage, waits=(question,)))
        if counts.failed:
            ending = failed(f"{counts.failed:,} of {counts.rows:,} rows failed", Code.ROWS_FAILED)
            ending.outcome.retryable = had_outage
            return ending
        if counts.waiting:
            return Ending("waiting", Outcome(WAITING))
        return Ending("completed", Outcome(COMPLETED))

    def _sum_up(self) -> None:
        self._roster.save(self._recorder)
        self._ledger.save_grades()
        self._state.progress = self._meter.summary(len(self._running))

    def _save(self, wait: bool = True) -> None:
        self.record.updated = now()
        if self._recorder.unwritten:
            self._recorder.write()
        else:
            self._journal.append(self.record, [])
        if wait:
            self._journal.settle(self.record.id)

    def _take_post(self, post: Post) -> None:
        if post.kind != "cancel":
            raise WorkshopError(f"{self.record.label} is a batch, which can only be cancelled")
        self.cancel()

    def _stop(self, ending: Ending, grace: float) -> None:
        if not self._cut_short or ending.status == "failed":
            self._cut_short = ending
        if self._asking:
            self._asking.cancel()
        for run in self._running:
            run.leave(CANCELLED, grace)

    @contextlib.contextmanager
    def _stopping_at_faults(self) -> Iterator[None]:
        try:
            yield
        except WorkshopError as error:
            self._stop(
                failed(error.message, error.code, shell=error.shell, paused=True), GRACE_SECONDS
            )
        except BaseException as fault:
            if not self._cut_short:  # The Ctrl-C that began a grace may have closed a pipe too.
                self.leave(FAILED if isinstance(fault, Exception) else CANCELLED)
            raise
