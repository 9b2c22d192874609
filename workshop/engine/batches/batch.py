"""A batch that this process owns: it keeps some rows under way until none is left."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from workshop import events
from workshop.batch_records import BatchState, Counts, Progress, RowNotice
from workshop.engine.batches.brakes import Brakes
from workshop.engine.batches.jobs import Job
from workshop.engine.batches.ledger import Ledger, no_row_can_pass, verdict_of
from workshop.engine.batches.meter import Meter
from workshop.engine.batches.output import Line, OutputFile
from workshop.engine.batches.row_runs import RowError, RowRuns
from workshop.engine.batches.spool import Spool
from workshop.engine.run import Run
from workshop.errors import CANCELLED, COMPLETED, FAILED, WAITING, Code, WorkshopError
from workshop.journal import JournalError, Lease
from workshop.posts import Post
from workshop.records import Outcome, RunRecord, Standing
from workshop.results import BatchResult
from workshop.runtime.broadcast import Broadcast
from workshop.runtime.outcome import Ending, cancelled, failed
from workshop.runtime.recorder import Recorder, now
from workshop.spending import Spending
from workshop.state import RunState
from workshop.tables import Format

_REPORT_SECONDS = 0.2
_SAVE_SECONDS = 1


class Batch:
    """A batch is recorded as a run with no script, so it has a lease, a status and a channel."""

    def __init__(
        self,
        record: RunRecord,
        lease: Lease,
        rows: RowRuns,
        spool: Spool,
        form: Format,
        retry_failed: bool,
    ) -> None:
        assert record.settings.batch
        self.record, self._lease, self._rows, self._spool = record, lease, rows, spool
        self._state: BatchState = record.settings.batch
        self._state.counts, self._state.progress = Counts(spool.count), None
        self._journal, self._retry_failed = rows.project.journal, retry_failed
        self._had_outage = record.outcome.retryable
        self._ledger = Ledger(rows.project, record, spool, self._state.counts)
        self._output = OutputFile(self._state, form, self._ledger.lines, self._save)
        self._meter, self._brakes = Meter(self._state.counts), Brakes(record, self._state)
        self._running: set[Run] = set()
        self._cut_short: Ending | None = None
        self._finishing = asyncio.Lock()

    def warn(self, message: str) -> None:
        self._meter.warn(message)

    def cancel(self) -> None:
        self._stop(cancelled())

    def leave(self, exit_code: int) -> None:
        self._stop(Ending("interrupted", Outcome(exit_code)))

    async def finish(self, report: Callable[[Progress], object] = lambda _: None) -> BatchResult:
        """Run the rows. If the wait is cancelled or `report` raises, the batch is interrupted."""
        async with self._finishing:
            return await self._finish(report)

    async def stopped(self) -> None:
        async with self._finishing:
            self._lease.release()  # It may never have begun.

    async def _finish(self, report: Callable[[Progress], object]) -> BatchResult:
        run, journal, state = self.record, self._journal, RunState()
        with contextlib.closing(self._spool), contextlib.ExitStack() as stack:
            stack.callback(self._lease.release)
            recorder = Recorder(journal, run, journal.last_seq(run.id))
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
                    await self._work(report)
            finally:
                with self._stopping_at_faults():
                    self._output.finish()
                self._state.is_reloading &= bool(self._state.counts.left)
                self._sum_up()
                ending = self._ending()
                ending.outcome.allow = self._state.allow
                await recorder.conclude(*ending, self._lease)
        report(self._meter.read(0, run.spent))
        return BatchResult.of(run)

    async def _work(self, report: Callable[[Progress], object]) -> None:
        workers: list[asyncio.Task[None]] = []
        try:
            with self._stopping_at_faults():
                await self._take_stock()
                await self._ledger.cancel_former_rows()
                self._output.rewrite()
                jobs, saved = self._jobs_left(), time.monotonic()
                workers += (
                    asyncio.create_task(self._worker(jobs)) for _ in range(self._state.jobs)
                )
                while not all(worker.done() for worker in workers):
                    report(self._meter.read(len(self._running), self.record.spent))
                    await asyncio.wait(workers, timeout=_REPORT_SECONDS)
                    if time.monotonic() - saved > _SAVE_SECONDS:
                        self._sum_up()
                        self._save(wait=False)
                        saved = time.monotonic()
        except BaseException:
            self.leave(CANCELLED)
            raise
        finally:
            await asyncio.gather(*workers)

    async def _take_stock(self) -> None:
        """Count what earlier commands have spent, and the rows that they have ended."""
        spent = sum((row.spent for row in self._journal.rows_of(self.record.id)), Spending())
        self.record.spent, self.record.tokens = spent, spent.total_tokens
        if self._state.is_reloading:  # The edit may change a row that has ended.
            return
        for page in self._spool.pages():
            runs = self._journal.standings([job.id for job in page])
            for job in page:
                if (run := runs.get(job.id)) and self._is_ended(run):
                    self._ledger.add(job, "completed" if run.status == "completed" else "failed")
            await asyncio.sleep(0)

    def _is_ended(self, run: Standing) -> bool:
        if verdict_of(run) == "failed":
            return not (self._retry_failed or self._was_not_at_fault(run))
        return run.status == "completed"

    def _was_not_at_fault(self, run: Standing) -> bool:
        return no_row_can_pass(run.outcome) or (self._had_outage and run.outcome.retryable)

    def _jobs_left(self) -> Iterator[tuple[Job, Standing | None]]:
        """Yield the unfinished rows. Refused ones come last, in case the fault was theirs."""
        refused = set[str]()
        for job, run in self._jobs(lambda job: job not in self._ledger):
            if run and self._was_not_at_fault(run):
                refused.add(job.id)
            else:
                yield job, run
        if refused:
            yield from self._jobs(lambda job: job.id in refused)

    def _jobs(self, is_wanted: Callable[[Job], bool]) -> Iterator[tuple[Job, Standing | None]]:
        for page in self._spool.pages():
            jobs = list(filter(is_wanted, page))
            runs = self._journal.standings([job.id for job in jobs])
            yield from ((job, runs.get(job.id)) for job in jobs)

    async def _worker(self, jobs: Iterator[tuple[Job, Standing | None]]) -> None:
        with self._stopping_at_faults():
            while not (self._cut_short or self._brakes.reason) and (taken := next(jobs, None)):
                await self._do(*taken)
                await asyncio.sleep(0)  # A row that can't start has not waited for anything.

    async def _do(self, job: Job, earlier: Standing | None) -> None:
        counted = earlier.spent if earlier else Spending()
        watched: list[Run] = []

        def charge(run: RunRecord) -> None:
            nonlocal counted
            self.record.charge(run.spent.since(counted))
            counted = run.spent
            self._hold_to_budget()

        def hear(event: events.Event) -> None:
            if isinstance(event, events.UsageChanged):
                charge(watched[0].record)
            elif isinstance(event, events.Warned):
                self.warn(event.message)

        def watch(run: Run) -> None:
            watched.append(run)
            self._running.add(run)
            run.listen(hear)
            if self._cut_short:
                run.leave(CANCELLED)

        try:
            is_ended = bool(earlier and self._is_ended(earlier))
            run = await self._rows.finish(job, is_ended=is_ended, watch=watch)
        except RowError as error:
            return self._fail(job, None, error.message)
        finally:
            self._running.difference_update(watched)
        charge(run)
        self._take_end(job, run)

    def _take_end(self, job: Job, run: RunRecord) -> None:
        outcome, verdict = run.outcome, verdict_of(run)
        if outcome.code is Code.JOURNAL:
            raise JournalError(outcome.error or "")
        if not verdict:
            if not (self._cut_short or outcome.code is Code.BUDGET_SPENT):
                self._fail(job, run.id, outcome.error or f"the run is {run.status}")
            return
        line = self._ledger.line(job, run)
        self._ledger.add(job, verdict)
        self._output.add(line)
        if verdict == "failed":
            self._brakes.note_failure(outcome)
        elif verdict == "completed":
            self._brakes.note_success()
        if line.error:
            self._meter.notice(RowNotice(job.row.place, run.id, line.error, verdict == "waiting"))

    def _fail(self, job: Job, run: str | None, message: str) -> None:
        """Count a failure that no run records, so that the next command tries the row again."""
        self._ledger.add(job, "failed", message)
        self._output.add(Line(job.row.cells, None, message))
        self._brakes.note_failure(Outcome(error=message))
        self._meter.notice(RowNotice(job.row.place, run, message))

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
            return self._brakes.reason or Ending("interrupted", Outcome(FAILED))
        if counts.failed:
            ending = failed(f"{counts.failed:,} of {counts.rows:,} rows failed", Code.ROWS_FAILED)
            ending.outcome.retryable = bool(
                self._brakes.reason and self._brakes.reason.outcome.retryable
            )
            return ending
        if counts.waiting:
            return Ending("waiting", Outcome(WAITING))
        return Ending("completed", Outcome(COMPLETED))

    def _sum_up(self) -> None:
        self._state.progress = self._meter.summary(len(self._running), self.record.spent)

    def _save(self, wait: bool = True) -> None:
        self.record.updated = now()
        self._journal.append(self.record, [])
        if wait:
            self._journal.settle(self.record.id)

    def _take_post(self, post: Post) -> None:
        if post.kind != "cancel":
            raise WorkshopError(f"{self.record.label} is a batch, which can only be cancelled")
        self.cancel()

    def _stop(self, ending: Ending) -> None:
        if not self._cut_short or ending.status == "failed":
            self._cut_short = ending
        for run in self._running:
            run.leave(CANCELLED)

    @contextlib.contextmanager
    def _stopping_at_faults(self) -> Iterator[None]:
        try:
            yield
        except WorkshopError as error:
            self._stop(failed(error.message, error.code, paused=True))
        except Exception:
            self.leave(FAILED)
            raise
