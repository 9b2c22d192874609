"""Reads a batch's table and its agent, and finds the batch on record or records it."""

import asyncio
import contextlib
import copy
import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from workshop import lua, tables
from workshop.agentfile import Entry
from workshop.agentfile.pinned import PinnedCatalog
from workshop.batch_records import BatchState
from workshop.engine import new_run, queueing
from workshop.engine.batches.batch import Batch
from workshop.engine.batches.jobs import JobMaker, wanted_columns
from workshop.engine.batches.output import check_is_ours
from workshop.engine.batches.queued_rows import RowPoller
from workshop.engine.batches.row_runs import Hold, RowRuns
from workshop.engine.batches.spool import Spool
from workshop.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.journal import Lease, Mark
from workshop.launch import BatchStart, Options
from workshop.paths import is_within
from workshop.providers import NO_MODEL
from workshop.records import RunRecord, Settings
from workshop.runtime.project import Project
from workshop.runtime.recorder import now
from workshop.runtime.resume.reload import todays_entry
from workshop.text import well_formed

USUAL_JOBS, MOST_JOBS = 8, 256
USUAL_QUEUED, MOST_QUEUED = 256, 10_000


async def open_batch(project: Project, start: BatchStart, options: Options, hold: Hold) -> Batch:
    """Find the batch by its output file, or create it, and read all of its rows."""
    _check(start, options)
    if options.queue:
        queueing.check(project, options)
    project, journal = _pinned(project), project.journal
    output = well_formed(os.path.realpath(start.output))
    batch_id = new_run.run_id(f"batch {output}")
    with contextlib.ExitStack() as undo:
        lease = _own(project, batch_id)
        undo.callback(lease.release)
        earlier = journal.with_id(batch_id)
        state, warnings = _state(start, options, output, earlier), list[str]()
        check_is_ours(state)
        entry = _entry(project, start, options, earlier, warnings)
        loaded = new_run.LoadedAgent.of(project, entry)
        options = await _for_rows(project, loaded, options, earlier, warnings)
        options = replace(options, reload=state.is_reloading)
        _check_args(start, loaded)
        spool = undo.enter_context(contextlib.closing(Spool(project.config.data)))
        form = await _read(start.rows, batch_id, state, loaded, spool)
        record = _record(project, batch_id, start, state, loaded, options, earlier)
        rows = RowRuns(project, batch_id, loaded, options, hold, RowPoller(journal))
        batch = Batch(record, lease, rows, spool, form, start.retry_failed)
        undo.pop_all()
    for warning in warnings:
        batch.warn(warning)
    return batch


def resumed(project: Project, record: RunRecord, options: Options) -> tuple[BatchStart, Options]:
    """Rebuild the batch's latest command, with `options` over it. Failed rows are tried again."""
    state, settings = record.settings.batch, record.settings
    assert state
    if not state.rows:
        raise WorkshopError(
            f"the rows of batch {record.label} came from a pipe or a program; repeat that instead"
        )
    start = BatchStart(
        str(todays_entry(project, record).path),
        Path(state.rows),
        Path(state.output),
        text=state.text,
        args=state.args,
        jobs=state.jobs,
        max_failures=state.max_failures,
        retry_failed=record.status == "failed" and not state.counts.left,
    )
    kept_allow = state.allow if record.status == "waiting" else ()
    return start, replace(
        options,
        model=options.model or settings.model,
        roles=settings.roles | options.roles,
        allow=tuple(dict.fromkeys([*kept_allow, *options.allow])),
        park=options.park or state.park,
        queue=options.queue or state.queue,
        sandbox=options.sandbox or state.sandbox,
        store=options.store or (Path(settings.store) if os.path.isabs(settings.store) else None),
    )


def _check(start: BatchStart, options: Options) -> None:
    new_run.check_name(start.name)
    tables.format_for(start.output, (), tables.Style())
    most = MOST_QUEUED if options.queue else MOST_JOBS
    if start.jobs is not None and not 1 <= start.jobs <= most:
        raise WorkshopError(f"--jobs takes 1 to {most}, not {start.jobs}")
    if start.max_failures is not None and start.max_failures < 1:
        raise WorkshopError("--max-failures takes a number from 1")
    if isinstance(rows := start.rows, Path):
        with contextlib.suppress(OSError):
            if rows.samefile(start.output):
                raise WorkshopError(f"{start.output} is the input; give another --output")
        if rows.is_dir() and is_within(start.output, rows):
            raise WorkshopError(f"{start.output} would become a row; put it outside {rows}")


def _check_args(start: BatchStart, loaded: new_run.LoadedAgent) -> None:
    declared = loaded.agent.args or {}
    for name in start.args:
        if name not in declared:
            message = f"{loaded.entry.name} has no arg '{name}'{did_you_mean(name, declared)}"
            raise WorkshopError(message, code=Code.BAD_ARGUMENTS)


def _pinned(project: Project) -> Project:
    """Copy the project with a catalog whose agent files stay as they are first read."""
    _ = project.toolbox  # It is made now, so that the copy shares it and it gets closed.
    pinned = copy.copy(project)
    pinned.catalog = PinnedCatalog(project.config)
    return pinned


def _own(project: Project, batch_id: str) -> Lease:
    try:
        return project.journal.own(batch_id, batch_id)
    except WorkshopError as error:
        if error.code is not Code.RUN_IS_LIVE:
            raise
        raise WorkshopError(
            f"batch {batch_id} is writing that output in another process; wait for it, or end it "
            f"with: workshop cancel {batch_id}",
            code=error.code,
        ) from None


def _state(
    start: BatchStart, options: Options, output: str, earlier: RunRecord | None
) -> BatchState:
    before = (earlier and earlier.settings.batch) or BatchState(output)
    rows = start.rows
    can_read_again = isinstance(rows, Path) and (rows.is_file() or rows.is_dir())
    return replace(
        before,
        rows=well_formed(os.path.realpath(str(rows))) if can_read_again else None,
        text=start.text,
        args=start.args,
        jobs=start.jobs or (USUAL_QUEUED if options.queue else USUAL_JOBS),
        max_failures=start.max_failures,
        allow=options.allow,
        park=options.park,
        queue=options.queue,
        sandbox=options.sandbox,
        is_reloading=before.is_reloading or bool(earlier and options.reload),
    )


def _entry(
    project: Project,
    start: BatchStart,
    options: Options,
    earlier: RunRecord | None,
    warnings: list[str],
) -> Entry:
    """Return the agent's file, or the batch's own copy if it was edited and not reloaded."""
    entry = project.catalog.find(start.agent, paths=True)
    if not earlier:
        return entry
    is_same = well_formed(str(entry.path)) == earlier.settings.path
    if not is_same and (entry.name != earlier.agent or todays_entry(project, earlier) != entry):
        raise WorkshopError(
            f"{start.output} belongs to a batch of {earlier.settings.path}; give another --output, "
            "or remove the file and erase that batch",
            code=Code.NAME_TAKEN,
            remedy=Remedy("forget", earlier.label),
        )
    source = project.journal.entries(earlier.id, kind="source")[-1].data()["source"]
    if options.reload or project.secrets.hide(entry.text()) == source:
        return entry
    if earlier.settings.batch and earlier.settings.batch.is_reloading:
        return entry
    warnings.append(
        f"{entry.file} has changed, and the batch goes on with its own copy; "
        "--reload takes the new text, and redoes what it changes"
    )
    return replace(entry, copy=source.encode(), trusted=entry.trusted and earlier.settings.trusted)


async def _for_rows(
    project: Project,
    loaded: new_run.LoadedAgent,
    options: Options,
    earlier: RunRecord | None,
    warnings: list[str],
) -> Options:
    """Settle the model and the budget once, so that every row has the same."""
    model = new_run.launch_model(project, loaded.agent, loaded.needs, options, warnings)
    if model is None and loaded.needs.needs_selection:
        raise WorkshopError(NO_MODEL, code=Code.NO_MODEL)
    if earlier and earlier.tokens and earlier.settings.model not in (None, model):
        warnings.append(
            f"the rows that have finished on {earlier.settings.model} stay as they are; "
            f"to have them all on {model}, give another --output"
        )
    budget = options.budget or (earlier.settings.budget if earlier else None)
    return replace(options, model=model, budget=budget)


async def _read(
    rows: Path | Iterable[object],
    batch_id: str,
    state: BatchState,
    loaded: new_run.LoadedAgent,
    spool: Spool,
) -> tables.Format:
    opened: contextlib.AbstractContextManager[tables.Table]
    if isinstance(rows, Path):
        wanted = wanted_columns(state, loaded.agent)
        opened = tables.open_table(rows, wanted, has_columns=bool(state.text))
    else:
        opened = contextlib.nullcontext(tables.table_of(rows))
    with opened as table:
        maker = JobMaker(batch_id, state, loaded.agent, table)
        for job in maker.jobs():
            spool.add(job)
            if spool.count % 1000 == 0:
                await asyncio.sleep(0)
    return tables.format_for(Path(state.output), list(maker.columns), table.style)


def _record(
    project: Project,
    batch_id: str,
    start: BatchStart,
    state: BatchState,
    loaded: new_run.LoadedAgent,
    options: Options,
    earlier: RunRecord | None,
) -> RunRecord:
    journal, entry, agent = project.journal, loaded.entry, loaded.agent
    settings = Settings(
        store=str(options.store.resolve()) if options.store else loaded.store,
        model=options.model,
        roles=options.roles,
        budget=options.budget,
        output_name=agent.output.path if agent.output else None,
        path=well_formed(str(entry.path)),
        trusted=entry.trusted,
        takes_input=False,
        batch=state,
    )
    title = f"{os.path.basename(state.rows or 'rows')} → {os.path.basename(state.output)}"
    source = [("source", {"file": agent.file, "source": agent.source})]
    taken = WorkshopError(f"another run is named {start.name}; pick another", code=Code.NAME_TAKEN)
    if earlier:
        if start.name and not journal.rename(earlier, start.name):
            raise taken
        record = replace(earlier, settings=settings, title=title, status="running")
        old = {it.seq: Mark.DISCARDED for it in journal.entries(batch_id, kind="source")}
        journal.append(record, new_run.as_entries(project, source, journal.last_seq(batch_id)), old)
        return record
    workspace, library = well_formed(str(project.config.workspace)), journal.pin(lua.library())
    record = RunRecord(batch_id, start.name, agent.stem, workspace, library, settings, now(), now())
    record.title, record.batch = title, batch_id
    if not journal.create(record, new_run.as_entries(project, source)):
        raise taken
    return record
