"""Reads a batch's table and its agent, and finds the batch on record or records it."""

import asyncio
import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from workshop import lua
from workshop.agentfile import AgentEntry
from workshop.batches import migration, tables
from workshop.batches.batch import Batch
from workshop.batches.jobs import JobMaker, RowJob, Spool, wanted_columns
from workshop.batches.output import (
    check_is_ours,
    ctime_of,
    find_batch_id,
    follow_move,
    own_batch,
    place_today,
)
from workshop.batches.roster import Assignment, Roster
from workshop.batches.row_runs import Hold, RowPoller, RowRuns
from workshop.batches.scores import Scorer
from workshop.engine import Engine, new_run, queueing
from workshop.engine.archive import not_compared
from workshop.engine.queueing import PinnedCatalog, pin_of
from workshop.journal import Mark
from workshop.providers import HOW_TO_GET_A_MODEL, NO_MODEL
from workshop.runtime import waits
from workshop.runtime.project import Project
from workshop.runtime.recorder import Recorder, now
from workshop.runtime.resume.reload import todays_entry
from workshop.types.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.types.messages import Json
from workshop.types.options import BatchStart, Options, Resume
from workshop.types.records import BatchState, RunRecord, RunSettings
from workshop.util.files import is_within
from workshop.util.text import ENCODING_FLAG, to_json, well_formed

USUAL_JOBS, MOST_JOBS = 8, 256
USUAL_QUEUED, MOST_QUEUED = 256, 10_000
_NO_WORKER = (
    "no worker has taken a row yet; unless they are busy, start `workshop worker` in a folder of "
    "the project '{}'"
)
_HAS_CHANGED = (
    "{} has changed, and the batch keeps its own copy; "
    "to take the new text and redo what it changes, reload"
)


async def open_batch(engine: Engine, launch: BatchStart | Resume, options: Options) -> Batch:
    """Open a batch in this process and read its rows. Its `finish` runs them."""
    if isinstance(launch, Resume):
        record = not_compared(engine.find(launch.run))
        project = engine.project(str(launch.moved_to or record.workspace))
        start, options = _resumed(project, record, launch, options)
        batch = await _open(project, start, options, engine.hold, record.id)
    else:
        batch = await _open(engine.project(None), launch, options, engine.hold)
    engine.open_batches.add(batch)
    return batch


async def recount(engine: Engine, record: RunRecord) -> None:
    """Update a stopped batch's counts and output, if rows have since ended on their own."""
    state = record.settings.batch
    if not state or record.status in ("running", "queued") or record.settings.baseline:
        return
    is_stale = any(row.updated > record.updated for row in engine.runs(batch=record.id, limit=1))
    if waiting := state.counts.waiting:  # One may have been answered while the batch still ran.
        is_stale |= not engine.rows(record, status="waiting", skip=waiting - 1, limit=1)
    if not is_stale or engine.runs(batch=record.id, status="running"):
        return
    if state.rows and ctime_of(Path(state.rows)) != state.rows_ctime:
        raise WorkshopError("the table has changed too, so resume the batch")
    batch = await open_batch(engine, Resume(record.id), Options(allow=state.allow))
    await batch.recount(record)


async def _open(
    project: Project, start: BatchStart, options: Options, hold: Hold, known: str | None = None
) -> Batch:
    """Find the batch by its output file, unless its id is `known`, or create it. Read its rows."""
    _check(start, options)
    if options.queue:
        queueing.check(project, options)
    journal, entry = project.journal, project.catalog.find(start.agent, paths=True)
    output = well_formed(os.path.realpath(start.output))
    batch_id = known or find_batch_id(project, start, entry.name, output)
    with contextlib.ExitStack() as undo:
        lease = own_batch(project, batch_id)
        undo.callback(lease.release)
        earlier, roster = journal.with_id(batch_id), Roster(journal, batch_id)
        is_old = earlier is not None and not roster.load()
        if earlier:
            follow_move(project, earlier, entry, output)
            _check_is_its_agent(project, start, entry, earlier)
            migration.upgrade_state(earlier.batch_state)
        state, warnings = _state(start, options, output, earlier), dict[str, str]()
        check_is_ours(state)
        if earlier and start.expected is None and start.judge is None:  # It is scored as before.
            state.judge = state.judge and str(place_today(earlier, state.judge))
            state.judge = judge_path(project, state.judge)
        else:
            state.expected = start.expected or None
            state.judge = judge_path(project, start.judge) or None
        catalog = PinnedCatalog(project, entry)
        if earlier and not options.reload:
            pins = [pin.data() for pin in journal.entries(batch_id, kind="source")]
            catalog.restore(migration.pins(journal, earlier) if is_old else pins)
            warnings |= {_HAS_CHANGED.format(file): " with --reload" for file in catalog.edited}
        unpinned, project = project, project.with_catalog(catalog)
        loaded = new_run.LoadedAgent.of(project, catalog.agent)
        options = await _for_rows(project, loaded, options, earlier, warnings)
        _check_args(start, loaded, is_outdated=entry.file in catalog.edited)
        rows = undo.enter_context(contextlib.closing(Spool(project.config.data, Assignment)))
        with contextlib.closing(Spool(project.config.data, RowJob)) as jobs:
            maker, form = await _read(project, start.rows, state, loaded, jobs, warnings)
            if earlier and is_old:
                await migration.fill_roster(journal, earlier, roster, jobs, maker)
            await roster.assign(jobs, maker, rows, takes_input=loaded.needs.may_take_input)
        scorer = Scorer.of(unpinned, batch_id, state, options)
        record = _record(project, batch_id, start, state, loaded, options, earlier)
        recorder = _save(project, record, catalog, roster)
        poller = RowPoller(journal, lambda: batch.warn(_NO_WORKER.format(project.config.name)))
        runs = RowRuns(project, record, roster, loaded, options, hold, poller)
        batch: Batch = Batch(recorder, lease, runs, rows, form, scorer, start.retry_failed)
        undo.pop_all()
    for warning, shell in warnings.items():
        batch.warn(warning, shell)
    return batch


def _resumed(
    project: Project, record: RunRecord, launch: Resume, options: Options
) -> tuple[BatchStart, Options]:
    """Rebuild the batch's latest command, with `options` over it. Failed rows are tried again."""
    state, settings = record.batch_state, record.settings
    if launch.answer is not None:
        options = replace(options, stale=_choice(record, launch.answer, launch.answer_to))
    if not state.rows:
        answer = ", and choose redo or keep for stale calls" if record.outcome.waits else ""
        raise WorkshopError(
            f"the rows of batch {record.label} came from a pipe or a program; repeat that "
            f"instead{answer}",
            remedy=Remedy(hint=" with --stale") if answer else None,
        )
    if launch.moved_to:
        project.relocate(record, launch.moved_to)
    elif not os.path.isdir(record.workspace):
        raise WorkshopError(
            f"the batch's folder {record.workspace} is gone",
            code=Code.FOLDER_GONE,
            remedy=Remedy("resume", record.label, needs_folder=True),
        )
    start = BatchStart(
        str(todays_entry(project, record).path),
        place_today(record, state.rows),
        place_today(record, state.output),
        text=state.text,
        sheet=state.sheet,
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
        encoding=options.encoding or state.encoding,
        queue=options.queue or state.queue,
        sandbox=options.sandbox or state.sandbox,
        store=options.store or (Path(settings.store) if os.path.isabs(settings.store) else None),
    )


def _choice(batch: RunRecord, answer: str, to: str | None) -> Literal["redo", "keep"]:
    if batch.status == "running":
        raise WorkshopError(
            f"batch {batch.label} is running; if it asks at a terminal, answer it there",
            code=Code.NOT_WAITING,
        )
    if not batch.outcome.waits:
        raise WorkshopError(
            f"batch {batch.label} has no question",
            remedy=Remedy(
                hint=f"; to list the rows that wait: "
                f"workshop runs --batch {batch.id} --status waiting"
            ),
            code=Code.NOT_WAITING,
        )
    choice = waits.pick(list(batch.outcome.waits), to).accept(answer.removesuffix(" all"))
    return "redo" if choice == "redo" else "keep"


def judge_path(project: Project, judge: str | None) -> str | None:
    return judge and well_formed(str(project.catalog.find(judge, paths=True).path))


def check_jobs(jobs: int | None, options: Options) -> None:
    most = MOST_QUEUED if options.queue else MOST_JOBS
    if jobs is not None and not 1 <= jobs <= most:
        raise WorkshopError(
            f"1 to {most} rows can run at once, not {jobs}", remedy=Remedy(hint=" (--jobs)")
        )


def _check(start: BatchStart, options: Options) -> None:
    new_run.check_name(start.name)
    tables.format_for(start.output, (), tables.Style())
    check_jobs(start.jobs, options)
    if start.max_failures is not None and start.max_failures < 1:
        raise WorkshopError(
            "the most failures is a number from 1", remedy=Remedy(hint=" (--max-failures)")
        )
    if isinstance(rows := start.rows, Path):
        with contextlib.suppress(OSError):
            if rows.samefile(start.output):
                raise WorkshopError(
                    f"{start.output} is the input; choose another output",
                    remedy=Remedy(hint=" with --output"),
                )
        if rows.is_dir() and is_within(start.output, rows):
            raise WorkshopError(f"{start.output} would become a row; put it outside {rows}")


def _check_args(start: BatchStart, loaded: new_run.LoadedAgent, *, is_outdated: bool) -> None:
    declared = loaded.agent.args or {}
    for name in start.args:
        if name not in declared:
            hint = " in the batch's own copy; reload to use the edit" if is_outdated else ""
            raise WorkshopError(
                f"{loaded.entry.name} has no arg '{name}'{did_you_mean(name, declared) or hint}",
                remedy=Remedy(hint=" (--reload)") if is_outdated else None,
                code=Code.BAD_ARGUMENTS,
            )


def _check_is_its_agent(
    project: Project, start: BatchStart, entry: AgentEntry, earlier: RunRecord
) -> None:
    is_same = well_formed(str(entry.path)) == earlier.settings.path
    if not is_same and (entry.name != earlier.agent or todays_entry(project, earlier) != entry):
        raise WorkshopError(
            f"{start.output} belongs to a batch of {earlier.settings.path}; choose another output, "
            "or remove the file and erase that batch",
            code=Code.NAME_TAKEN,
            remedy=Remedy("forget", earlier.label),
        )


def _state(
    start: BatchStart, options: Options, output: str, earlier: RunRecord | None
) -> BatchState:
    before = earlier.batch_state if earlier else BatchState(output)
    rows = start.rows
    can_read_again = isinstance(rows, Path) and (rows.is_file() or rows.is_dir())
    return replace(
        before,
        rows=well_formed(os.path.realpath(str(rows))) if can_read_again else None,
        rows_ctime=ctime_of(rows),
        text=start.text,
        sheet=start.sheet,
        encoding=options.encoding,
        args=start.args,
        jobs=start.jobs or (USUAL_QUEUED if options.queue else USUAL_JOBS),
        max_failures=start.max_failures,
        allow=options.allow,
        park=options.park,
        queue=options.queue,
        sandbox=options.sandbox,
        reloads=before.reloads + bool(earlier and options.reload),
    )


async def _for_rows(
    project: Project,
    loaded: new_run.LoadedAgent,
    options: Options,
    earlier: RunRecord | None,
    warnings: dict[str, str],
) -> Options:
    """Settle the model and the budget once, so that every row has the same."""
    doubts = [] if options.store else project.follow_move(loaded.entry, loaded.agent)
    model = new_run.launch_model(project, loaded.agent, loaded.needs, options, doubts)
    warnings |= dict.fromkeys(doubts, "")
    if model is None and loaded.needs.needs_selection:
        raise WorkshopError(NO_MODEL, code=Code.NO_MODEL, remedy=Remedy(hint=HOW_TO_GET_A_MODEL))
    keeps_results = earlier and earlier.tokens and not options.reload
    if earlier and keeps_results and earlier.settings.model not in (None, model):
        warning = (
            f"the rows that have finished on {earlier.settings.model} stay as they are; "
            f"to have them all on {model}, reload"
        )
        warnings[warning] = " with --reload"
    budget = options.budget or (earlier.settings.budget if earlier else None)
    return replace(options, model=model, budget=budget)


async def _read(
    project: Project,
    rows: Path | Iterable[object],
    state: BatchState,
    loaded: new_run.LoadedAgent,
    spool: Spool[RowJob],
    warnings: dict[str, str],
) -> tuple[JobMaker, tables.Format]:
    opened: contextlib.AbstractContextManager[tables.Table]
    if isinstance(rows, Path):
        wanted = wanted_columns(state, loaded.agent)
        opened = tables.open_table(
            rows, wanted, has_columns=bool(state.text), encoding=state.encoding, sheet=state.sheet
        )
    else:
        opened = contextlib.nullcontext(tables.table_of(rows))
    with opened as table:
        maker = JobMaker(state, loaded.agent, table.folder)
        for job in maker.jobs(table, project.config.data):
            spool.add(job)
            if spool.count % 1000 == 0:
                await asyncio.sleep(0)
    for warning in (*table.guesses, *table.warnings):
        shell = ENCODING_FLAG if warning in table.guesses else ""
        warnings[warning.replace(f"{project.config.workspace}/", "")] = shell
    columns, state.decimal_mark = list(maker.columns), table.style.decimal_mark
    grading = ["pass", "reason"] if state.judge else ["pass"] if state.expected else []
    return maker, tables.format_for(Path(state.output), columns, table.style, spool.count, grading)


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
    settings = RunSettings(
        store=str(options.store.resolve()) if options.store else loaded.store,
        model=options.model,
        roles=options.roles,
        budget=options.budget,
        output_name=agent.output.path if agent.output else None,
        path=well_formed(str(entry.path)),
        trusted=entry.trusted,
        takes_input=False,
        former_workspaces=earlier.settings.former_workspaces if earlier else [],
        batch=state,
    )
    title = f"{os.path.basename(state.rows or 'rows')} → {os.path.basename(state.output)}"
    taken = WorkshopError(f"another run is named {start.name}; pick another", code=Code.NAME_TAKEN)
    if earlier:
        if start.name and not journal.rename(earlier, start.name):
            raise taken
        return replace(earlier, settings=settings, title=title, status="running")
    workspace, library = well_formed(str(project.config.workspace)), journal.pin(lua.library())
    record = RunRecord(batch_id, start.name, agent.stem, workspace, library, settings, now(), now())
    record.title, record.batch = title, batch_id
    if not journal.create(record, new_run.as_entries(project, [("source", pin_of(entry))])):
        raise taken
    return record


def _save(project: Project, record: RunRecord, catalog: PinnedCatalog, roster: Roster) -> Recorder:
    """Save the record with its pins and its rows, in one commit, since each needs the others."""
    journal = project.journal
    recorder = Recorder(journal, record, journal.last_seq(record.id))
    recorder.mark({pin.seq: Mark.DISCARDED for pin in journal.entries(record.id, kind="source")})

    def save_pin(pin: Json) -> None:
        recorder.add("source", project.secrets.hide(to_json(pin)))
        recorder.write()

    roster.save(recorder)
    catalog.save_with(save_pin)
    recorder.is_live = True
    recorder.write()
    return recorder
