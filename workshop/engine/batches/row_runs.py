"""Gets one row's run to its end. Nothing else in a batch knows where or how a row runs."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from workshop.engine import going_on, new_run
from workshop.engine.batches.jobs import Job
from workshop.engine.batches.queued_rows import QueuedRow, RowPoller
from workshop.engine.follower import Follower
from workshop.engine.run import Run
from workshop.errors import Code, WorkshopError
from workshop.files import read_limited
from workshop.journal import JournalError
from workshop.launch import Opening, Options, Resume, Start
from workshop.records import RunRecord
from workshop.runtime.attachments import InitialInput, title_of
from workshop.runtime.local_run import LocalRun
from workshop.runtime.project import Project
from workshop.runtime.resume import reload
from workshop.text import decode

Hold = Callable[[LocalRun | Follower], Run]


class RowError(WorkshopError):
    """This row can't be run, though the others may be."""


class RowRuns(Struct, frozen=True):
    project: Project  # Its catalog is pinned.
    batch: str
    loaded: new_run.LoadedAgent
    options: Options
    hold: Hold
    poller: RowPoller

    async def finish(self, job: Job, *, is_ended: bool, watch: Callable[[Run], None]) -> RunRecord:
        """Start the row's run or go on with it, and return it when it ends or waits.

        One that `is_ended` goes on only if a reload finds its files changed. `watch` is given
        the run before it begins.
        """
        journal = self.project.journal
        earlier = await journal.off_loop(lambda: journal.with_id(job.id))
        if not earlier:
            source = await self._start(job)
        elif earlier.status == "running":  # A worker has it, or someone has answered it elsewhere.
            source = Follower(journal, earlier, journal.last_seq(earlier.id))
        else:
            is_edited = self.options.reload and bool(reload.changed_files(self.project, earlier))
            if not is_edited and (is_ended or self._would_still_wait(earlier)):
                return earlier
            source = await self._resume(earlier, replace(self.options, reload=is_edited))
        if isinstance(source, Follower) and source.record.settings.queued:
            source = QueuedRow(self.poller, source.record)
        watch(run := self.hold(source))
        await run.finish()
        return run.record

    async def new_run(self, job: Job) -> tuple[new_run.NewRun, InitialInput]:
        """Prepare the row's run, without recording it."""
        agent, limit = self.loaded.agent, self.project.config.limits.text_bytes
        opening, given = Opening(job.text, (job.file,) if job.file else ()), None
        try:
            if not (job.text.strip() or job.file or job.args or agent.args):
                raise WorkshopError("the message is empty")
            if agent.input:
                given = decode(read_limited(Path(job.file), limit))[0] if job.file else job.text
                opening = Opening()
            initial = InitialInput.of(opening, limit, False)
        except WorkshopError as error:
            raise RowError(error.message) from None
        start = Start(agent.stem, args=job.args, input=given, key=job.key)
        try:
            new = await new_run.started(self.project, start, self.options, initial, self.loaded)
        except WorkshopError as error:
            if error.code is Code.BAD_ARGUMENTS:
                raise RowError(error.message, code=error.code) from None
            raise
        record = new.record
        record.batch = self.batch
        record.title = record.title or title_of(self.project.secrets.hide(job.file or job.text))
        if agent.input or agent.output:  # Rows would overwrite one another's files.
            record.settings.store = own_store(agent.stem)
        return new, initial

    async def _start(self, job: Job) -> LocalRun | Follower:
        new, initial = await self.new_run(job)
        if created := await new_run.create(self.project, new, self.options, initial):
            return created
        return Follower(self.project.journal, self.project.journal.find(job.id), 0)

    async def _resume(self, earlier: RunRecord, options: Options) -> LocalRun | Follower:
        try:
            return await going_on.resume(
                self.project, Resume(earlier.id), options, new_run.NO_INPUT
            )
        except JournalError:
            raise
        except WorkshopError as error:
            if error.code is Code.RUN_IS_LIVE and earlier.settings.queued:  # A worker was first.
                return Follower(self.project.journal, earlier)
            raise RowError(error.message, code=error.code) from None

    def _would_still_wait(self, run: RunRecord) -> bool:
        is_due = run.wakes_at is not None and run.wakes_at <= time.time()
        allows_more = not set(self.options.allow) <= set(run.outcome.allow)
        return run.status == "waiting" and not (is_due or allows_more)


def own_store(agent: str) -> str:
    return f"run/{agent}"
