"""Runs a batch's rows, here or on workers, and takes back their shared files before a reload."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from workshop.agentfile import build_args, programs
from workshop.agentfile.arguments import json_object
from workshop.batches.jobs import Spool
from workshop.batches.output import place_today
from workshop.batches.roster import Assignment, Roster, awaits_reload
from workshop.engine import new_run, resume
from workshop.engine.follower import Follower
from workshop.journal import Journal, JournalError
from workshop.runtime.file_history import WORKSPACE, CantTakeBack, FileChange, live_changes
from workshop.runtime.local_run import LocalRun
from workshop.runtime.messages import InitialInput, input_text, title_of
from workshop.runtime.project import Project
from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.options import Opening, Options, Resume, Start
from workshop.types.records import RunRecord
from workshop.util.files import real_path
from workshop.util.text import Decoder

_POLL_SECONDS = 0.2
_UNTAKEN_SECONDS = 3
_RUNS_AT_ONCE = 400
_PENDING = ("queued", "running", "interrupted")

Follow = Callable[[LocalRun | Follower], Awaitable[RunRecord]]  # gives the run once it has stopped

_CLOCK = attrgetter("clock")


class RowPoller:
    def __init__(self, project: Project, warn: Callable[[str], None]) -> None:
        self.journal, self._project, self._warn = project.journal, project.config.name, warn
        self._expects_a_worker = True  # until one takes a row, or its absence has been told
        self._awaited: dict[str, asyncio.Future[None]] = {}
        self._polling: asyncio.Future[None] | None = None

    async def ended(self, run: str) -> RunRecord:
        """Return the run once it has ended or is waiting."""
        self._awaited[run] = asyncio.get_running_loop().create_future()
        if not self._polling or self._polling.done():
            self._polling = asyncio.ensure_future(self._poll())
        try:
            await self._awaited[run]
        finally:
            del self._awaited[run]
        return await self.journal.off_loop(lambda: self.journal.find(run))

    async def _poll(self) -> None:
        began = last_answered = time.monotonic()
        while self._awaited:
            await asyncio.sleep(_POLL_SECONDS)
            awaited = dict(self._awaited)
            try:
                pending = await self._pending_among(list(awaited))
                last_answered = time.monotonic()
            except WorkshopError:
                if time.monotonic() - last_answered < self.journal.outage_seconds:
                    continue
                pending = set()  # Each row then meets the fault for itself.
            if self._expects_a_worker and last_answered - began > _UNTAKEN_SECONDS:
                self._expects_a_worker = False
                self._warn(
                    "no worker has taken a row yet; unless they are busy, start `workshop worker` "
                    f"in a folder of the project '{self._project}'"
                )
            for run, end in awaited.items():
                if run not in pending and not end.done():
                    end.set_result(None)

    async def _pending_among(self, runs: list[str]) -> set[str]:
        found = await self.journal.off_loop(lambda: self.journal.summaries(runs))
        self._expects_a_worker &= all(run.status == "queued" for run in found.values())
        return {run.id for run in found.values() if run.status in _PENDING}


class QueuedRow(Follower):
    """Follows a row that a worker has, and reports only its end."""

    def __init__(self, poller: RowPoller, record: RunRecord) -> None:
        super().__init__(poller.journal, record)
        self._poller = poller

    async def _follow(self) -> None:
        self.record = await self._poller.ended(self.record.id)


class RowError(WorkshopError):
    """This row can't be run, though the others may be."""


class RowRuns(Struct):
    project: Project  # Its catalog is pinned.
    batch: RunRecord
    roster: Roster
    loaded: new_run.LoadedAgent
    options: Options

    async def finish(self, row: Assignment, follow: Follow, *, is_ended: bool) -> RunRecord:
        """Start or resume the row's run. One that `is_ended` is resumed only for a reload."""
        journal = self.project.journal
        run = await journal.off_loop(lambda: journal.with_id(row.id))
        if not run:
            run = await follow(await self._start(row))
        elif run.status == "running":  # A worker has it, or someone has answered it elsewhere.
            run = await self._wait_for_owner(row, run, follow)
        else:
            run = await self._resume(row, run, is_ended, follow)
        is_reloaded = row.record.reload_after is not None and not self._is_due_a_reload(row, run)
        self.roster.note_stop(row, is_reloaded=is_reloaded)
        return run

    async def prepare(self, row: Assignment) -> tuple[new_run.NewRun, InitialInput]:
        """Make a row's run without recording it, or raise why the row can't have one."""
        agent, job, limit = self.loaded.agent, row.job, self.project.config.limits.text_bytes
        file = job.path if job.is_attached else None
        opening, given = Opening(job.text, (file,) if file else ()), None
        decoder = Decoder(self.options.encoding)
        try:
            if not (job.text.strip() or file or job.args or agent.args):
                raise WorkshopError("the message is empty")
            if agent.input:
                given = input_text(Path(file) if file else job.text, limit, decoder)
                opening = Opening()
            initial = InitialInput.of(opening, limit, False, decoder)
        except WorkshopError as error:
            raise RowError(error.message) from None
        project, start = self.project, Start(agent.stem, args=job.args, input=given)
        try:
            new = await new_run.started(project, start, self.options, initial, self.loaded, row.id)
        except WorkshopError as error:
            if error.code is Code.BAD_ARGUMENTS:
                raise RowError(error.message, code=error.code) from None
            raise
        record = new.record
        record.batch = self.batch.id
        record.title = record.title or title_of(project.secrets.hide(file or job.text))
        if agent.input or agent.output:  # Rows would overwrite one another's files.
            record.settings.store = own_store(agent.stem)
        return new, initial

    async def _start(self, row: Assignment) -> LocalRun | Follower:
        project, (new, initial) = self.project, await self.prepare(row)
        if created := await new_run.create(project, new, self.options, initial):
            return created
        return Follower(project.journal, project.journal.find(row.id), 0)

    async def _resume(
        self, row: Assignment, run: RunRecord, is_ended: bool, follow: Follow
    ) -> RunRecord:
        project, here = self.project, self.project.config.workspace
        former = set(self.batch.settings.former_workspaces) - {str(here)}
        has_moved = run.workspace in former and not run.settings.queued
        try:
            args = self._reload_args(row) if self._is_due_a_reload(row, run) else None
            if args is None and (is_ended or (self._would_still_wait(run) and not has_moved)):
                return run
            launch = Resume(run.id, here if has_moved else None, args=args)
            options = replace(self.options, reload=args is not None)
            source = await resume.resume(project, launch, options, new_run.NO_INPUT)
        except JournalError:
            raise
        except WorkshopError as error:
            if not (error.code is Code.RUN_IS_LIVE and run.settings.queued):
                raise RowError(error.message, code=error.code) from None
            return await self._wait_for_owner(row, run, follow)  # A worker was first.
        return await follow(source)

    async def _wait_for_owner(self, row: Assignment, run: RunRecord, follow: Follow) -> RunRecord:
        """Follow a run that another process has. That one knows nothing of a reload that is due."""
        journal = self.project.journal
        run = await follow(Follower(journal, run, journal.last_seq(run.id)))
        return run if run.status == "running" else await self._resume(row, run, True, follow)

    def _is_due_a_reload(self, row: Assignment, run: RunRecord) -> bool:
        job, after = row.job, row.record.reload_after
        if awaits_reload(self.project.journal, run.id, after):
            return True
        may_have_old_path = job.path and not job.is_attached and run.status != "completed"
        if after is None and not may_have_old_path:
            return False
        recorded: str = self.project.journal.first(run.id, "start")["program"]["args"]
        args = build_args(self.loaded.agent, job.args, self._message(row))
        return recorded != self.project.secrets.hide(args)

    def _reload_args(self, row: Assignment) -> dict[str, object]:
        """Return what to give a reload, so that the script gets the `args` of a fresh run."""
        agent, job, message = self.loaded.agent, row.job, self._message(row)
        fresh = build_args(agent, job.args, message)
        # A reload has the message only if that filled no arg, and then it has it even if it has
        # become one since.
        _, text = programs.given_args(self.project.journal.first(row.id, "start")["program"])
        for args in (job.args, json_object(fresh) or {}):
            with contextlib.suppress(WorkshopError):
                if build_args(agent, args, text) == fresh:
                    return args
        raise RowError(
            f"{agent.stem} now takes this row's message in a way that its run can't; to start the "
            f"row afresh: {Remedy('forget', row.id).command}"
        )

    def _message(self, row: Assignment) -> str:
        """Return the message as the run began with it, since its file may have changed since."""
        if not (row.job.text or row.job.is_attached):
            return ""
        return "".join(self.project.journal.first(row.id, "opening")["messages"])

    def _would_still_wait(self, run: RunRecord) -> bool:
        is_due = run.wakes_at is not None and run.wakes_at <= time.time()
        allows_more = not set(self.options.allow) <= set(run.outcome.allow)
        is_answered = self.options.stale and run.outcome.stale_question
        return run.status == "waiting" and not (is_due or allows_more or is_answered)


def own_store(agent: str) -> str:
    return f"run/{agent}"


async def files_added_to(journal: Journal, former: list[str], rows: Spool[Assignment]) -> list[str]:
    """Name the shared files that still have the changes of the `former` rows.

    A workspace file is shared if one of today's `rows` has changed it too.
    """
    shared, in_workspace = set[str](), set[str]()
    for first in range(0, len(former), _RUNS_AT_ONCE):
        async for run, change in _changes_of(journal, former[first : first + _RUNS_AT_ONCE]):
            file = change.file
            if file.store == WORKSPACE:
                in_workspace.add(file.path)
            elif file.path not in shared and (change.is_append or change.is_update):
                store = file.store_key or journal.find(run).settings.store
                shared.update(() if _is_own(store) else [file.path])
    for page in rows.pages() if in_workspace else ():
        async for _, change in _changes_of(journal, [row.id for row in page]):
            if change.file.store == WORKSPACE and change.file.path in in_workspace:
                shared.add(change.file.path)
    return sorted(shared)


async def _changes_of(journal: Journal, runs: list[str]) -> AsyncIterator[tuple[str, FileChange]]:
    for run in journal.last_seqs(runs):  # The others have not started, or have been forgotten.
        for change in await journal.off_loop(partial(live_changes, journal, run)):
            if not change.by_command:
                yield run, change
    await asyncio.sleep(0)


def _is_own(store: str) -> bool:
    return store.startswith(own_store(""))


class _History(Struct):
    """The changes of one file, each with the id of its row."""

    run: RunRecord  # one of the rows, by which the file is found
    changes: list[tuple[str, FileChange]] = []
    is_remade: bool = False  # A row that is due a reload has changed it.
    has_other_rows: bool = False  # A row of the table that is not due one has.
    must_stay: bool = False  # A row that is out of this process's reach has.

    @property
    def is_shared(self) -> bool:
        """A file that one row has written stays when that row leaves the table.

        While the row is there, it rebuilds a workspace file itself, and only if that would differ.
        """
        first_row, first = self.changes[0]
        if any(row != first_row for row, _ in self.changes):
            return True
        is_in_a_store = first.file.store != WORKSPACE
        return is_in_a_store and (self.is_remade or first.is_append or first.is_update)


class SharedFiles:
    """Takes back what the rows did to the files that they share, for a reload to rebuild.

    One row can't do that for itself, since the changes of the others lie between its own.
    """

    def __init__(self, project: Project, batch: RunRecord, store: Path | None) -> None:
        """`store` is the folder that --store gives the rows from now on."""
        self._project, self._journal, self._batch = project, project.journal, batch
        self._store = store and str(store.resolve())
        self._histories: dict[tuple[Path, str], _History] = {}
        self._real_path = cache(real_path)

    async def take_back(self, rows: Spool[Assignment]) -> bool:
        """Restore each file whose rows are all due a reload or have left the table.

        Return False, and restore nothing, if it takes a reload of the other rows to rebuild one.

        The files come first, and then one commit discards their changes. If a kill falls between,
        the rows are still due, and the next command finds that the changes are gone already.
        """
        journal = self._journal
        after = {row.id: row.record.reload_after for row in rows}
        if not any(after.values()):
            return True
        await journal.settled(self._batch.id)  # It must be on record that these rows are due.
        for row in journal.rows_of(self._batch.id):
            await journal.off_loop(partial(self._read, row.id, after))
            await asyncio.sleep(0)
        shared = [one for one in self._histories.values() if one.is_shared and not one.must_stay]
        for history in shared:
            is_mixed = history.is_remade and history.has_other_rows
            if is_mixed and await self._restore(history, only_check=True):
                return False
        gone: dict[str, list[int]] = {}
        for history in shared:
            if not history.has_other_rows and await self._restore(history):
                for run, change in history.changes:
                    gone.setdefault(run, []).append(change.seq)
        await journal.off_loop(partial(journal.discard, gone))
        return True

    async def _restore(self, history: _History, *, only_check: bool = False) -> bool:
        changes = sorted((change for _, change in history.changes), key=_CLOCK)
        restore = partial(self._project.take_back, history.run, changes, only_check=only_check)
        await asyncio.sleep(0)
        try:
            await self._journal.off_loop(restore)
        except CantTakeBack:  # Each row asks before it adds to that.
            return False
        return True

    def _read(self, row: str, reload_after: dict[str, int | None]) -> None:
        # What a command did stands as someone else's edit does, since it is not made again.
        changes = [one for one in live_changes(self._journal, row) if not one.by_command]
        if not changes:
            return
        run = self._as_it_will_be(self._journal.find(row))
        is_due = awaits_reload(self._journal, row, reload_after.get(row))
        is_queued = run.settings.queued
        is_busy = run.status in ("running", "queued") or (is_queued and run.status == "interrupted")
        for change in changes:
            file, key = change.file, change.file.store_key or run.settings.store
            if file.store == WORKSPACE:
                folder = Path(run.workspace)
            elif _is_own(key):
                continue
            else:
                folder = self._real_path(self._project.store_folder(run, key))
            history = self._histories.setdefault((folder, file.path), _History(run))
            history.changes.append((row, change))
            history.is_remade |= is_due
            history.has_other_rows |= row in reload_after and not is_due
            history.must_stay |= is_busy or (is_queued and file.store == WORKSPACE)

    def _as_it_will_be(self, run: RunRecord) -> RunRecord:
        """A row's record is updated for a moved folder or store only when it is resumed."""
        if not (self._store or self._batch.settings.former_workspaces):
            return run
        store = self._store or str(place_today(self._batch, run.settings.store))
        workspace = str(place_today(self._batch, run.workspace))
        return replace(run, workspace=workspace, settings=replace(run.settings, store=store))
