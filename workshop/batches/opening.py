"""Reads a batch's table and its agent, and finds the batch on record or records it."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from workshop import lua
from workshop.agentfile import Agent
from workshop.batches import migration, tables
from workshop.batches.batch import Batch
from workshop.batches.jobs import PAGE_ROWS, JobMaker, RowJob, Spool, wanted_columns
from workshop.batches.output import (
    check_is_ours,
    ctime_of,
    find_batch_id,
    follow_move,
    owning,
    place_today,
)
from workshop.batches.roster import Roster
from workshop.batches.row_runs import RowRuns
from workshop.batches.scores import Scorer
from workshop.engine import Engine, new_run, queueing
from workshop.engine.archive import not_compared
from workshop.engine.queueing import PinnedCatalog, pin_of
from workshop.journal import Mark
from workshop.runtime import waits
from workshop.runtime.project import Project
from workshop.runtime.recorder import Recorder, now
from workshop.runtime.resume.reload import todays_entry
from workshop.types.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.types.messages import Json
from workshop.types.options import BatchStart, Options, Resume
from workshop.types.records import BatchState, RunRecord
from workshop.util.files import is_within
from workshop.util.text import ENCODING_FLAG, to_json, well_formed

USUAL_JOBS, MOST_JOBS = 8, 256
USUAL_QUEUED, MOST_QUEUED = 256, 10_000
# A batch's state has these fields of its latest command, which a resume repeats.
_KEPT_OF_THE_START = ("text", "sheet", "args", "max_failures")
_KEPT_OPTIONS = ("park", "encoding", "queue", "sandbox")
_HAS_CHANGED = (
    "{} has changed, and the batch keeps its own copy; "
    "to take the new text and redo what it changes, reload"
)


async def open_batch(engine: Engine, launch: BatchStart | Resume, options: Options) -> Batch:
    """Open a batch in this process and read its rows. Its `finish` runs them."""
    if not isinstance(launch, Resume):
        return await _Opener(engine.project(None), launch, options).open(engine)
    record = not_compared(engine.find(launch.run))
    project = engine.project(str(launch.moved_to or record.workspace))
    return await _Opener(project, *_resumed(project, record, launch, options)).open(
        engine, record.id
    )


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


class _Opener:
    def __init__(self, project: Project, start: BatchStart, options: Options) -> None:
        _check(start, options)
        if options.queue:
            queueing.check(project, options)
        self._project, self._start, self._options = project, start, options
        self._journal, self._entry = project.journal, project.catalog.find(start.agent, paths=True)
        self._output = well_formed(os.path.realpath(start.output))
        self._warnings: dict[str, str] = {}  # with what a terminal adds to each

    async def open(self, engine: Engine, known: str | None = None) -> Batch:
        """Find the batch by its output file, unless its id is `known`, or else create it."""
        project, start, journal = self._project, self._start, self._journal
        batch_id = known or find_batch_id(project, start, self._entry.name, self._output)
        with owning(project, batch_id) as lease:
            earlier, roster = journal.with_id(batch_id), Roster(project, batch_id)
            is_old = earlier is not None and not roster.load()
            if earlier:
                follow_move(project, earlier, self._entry, self._output)
                self._check_is_its_agent(earlier)
                migration.upgrade_state(earlier.batch_state)
            state, catalog = self._state(earlier), PinnedCatalog(project, self._entry)
            if earlier and not self._options.reload:
                pins = [pin.data() for pin in journal.entries(batch_id, kind="source")]
                catalog.restore(migration.pins(journal, earlier) if is_old else pins)
            for file in catalog.edited:
                self._warnings[_HAS_CHANGED.format(file)] = " with --reload"
            pinned = project.with_catalog(catalog)
            loaded = new_run.LoadedAgent.of(pinned, catalog.agent)
            options = self._for_rows(loaded, earlier)
            self._check_args(loaded, is_outdated=self._entry.file in catalog.edited)
            maker, jobs, form = await self._read(state, loaded.agent)
            if earlier and is_old:
                await migration.fill_roster(journal, earlier, roster, jobs, maker)
            await roster.assign(jobs, maker, takes_input=loaded.needs.may_take_input)
            scorer = Scorer(project, batch_id, state, options, is_private=False)
            record = self._recorded(new_record(project, batch_id, loaded, options, state), earlier)
            recorder = _save(project, record, catalog, roster)
            runs = RowRuns(pinned, record, roster, loaded, options)
            batch = Batch(engine, recorder, lease, runs, scorer, form, start.retry_failed)
        for warning, shell in self._warnings.items():
            batch.warn(warning, shell)
        return batch

    def _check_is_its_agent(self, earlier: RunRecord) -> None:
        entry, path = self._entry, earlier.settings.path
        if well_formed(str(entry.path)) == path:
            return
        if entry.name != earlier.agent or todays_entry(self._project, earlier) != entry:
            raise WorkshopError(
                f"{self._start.output} belongs to a batch of {path}; choose another output, "
                "or remove the file and erase that batch",
                code=Code.NAME_TAKEN,
                remedy=Remedy("forget", earlier.label),
            )

    def _check_args(self, loaded: new_run.LoadedAgent, *, is_outdated: bool) -> None:
        declared = loaded.agent.args or {}
        for name in sorted(self._start.args.keys() - declared):
            hint = " in the batch's own copy; reload to use the edit" if is_outdated else ""
            raise WorkshopError(
                f"{loaded.entry.name} has no arg '{name}'{did_you_mean(name, declared) or hint}",
                remedy=Remedy(hint=" (--reload)") if is_outdated else None,
                code=Code.BAD_ARGUMENTS,
            )

    def _state(self, earlier: RunRecord | None) -> BatchState:
        start, options, rows = self._start, self._options, self._start.rows
        before = earlier.batch_state if earlier else BatchState(self._output)
        check_is_ours(before)
        expected, judge = start.expected, start.judge
        if earlier and expected is None and judge is None:  # It is scored as before.
            expected = before.expected
            judge = before.judge and str(place_today(earlier, before.judge))
        can_read_again = isinstance(rows, Path) and (rows.is_file() or rows.is_dir())
        return replace(
            before,
            **{name: getattr(start, name) for name in _KEPT_OF_THE_START},
            **{name: getattr(options, name) for name in _KEPT_OPTIONS},
            rows=well_formed(os.path.realpath(str(rows))) if can_read_again else None,
            rows_ctime=ctime_of(rows),
            jobs=start.jobs or (USUAL_QUEUED if options.queue else USUAL_JOBS),
            allow=options.allow,
            expected=expected or None,
            judge=judge_path(self._project, judge) or None,
            reloads=before.reloads + bool(earlier and options.reload),
        )

    def _for_rows(self, loaded: new_run.LoadedAgent, earlier: RunRecord | None) -> Options:
        """Settle the model and the budget once, so that every row has the same."""
        project, options = self._project, replace(self._options, require_model=True)
        doubts = [] if options.store else project.follow_move(loaded.entry, loaded.agent)
        model = new_run.launch_model(project, loaded, options, doubts)
        self._warnings |= dict.fromkeys(doubts, "")
        keeps_results = earlier and earlier.tokens and not options.reload
        if earlier and keeps_results and earlier.settings.model not in (None, model):
            warning = (
                f"the rows that have finished on {earlier.settings.model} stay as they are; "
                f"to have them all on {model}, reload"
            )
            self._warnings[warning] = " with --reload"
        budget = options.budget or (earlier.settings.budget if earlier else None)
        return replace(options, model=model, budget=budget)

    async def _read(
        self, state: BatchState, agent: Agent
    ) -> tuple[JobMaker, Spool[RowJob], tables.Format]:
        rows, config = self._start.rows, self._project.config
        jobs, wanted = Spool(config.data, RowJob), wanted_columns(state, agent)
        with tables.open_table(
            rows, wanted, has_columns=bool(state.text), encoding=state.encoding, sheet=state.sheet
        ) as table:
            maker = JobMaker(state, agent, table.folder)
            for job in maker.jobs(table, config.data):
                jobs.add(job)
                if jobs.count % PAGE_ROWS == 0:
                    await asyncio.sleep(0)
        for warning in (*table.guesses, *table.warnings):
            shell = ENCODING_FLAG if warning in table.guesses else ""
            self._warnings[warning.replace(f"{config.workspace}/", "")] = shell
        columns, state.decimal_mark = list(maker.columns), table.style.decimal_mark
        grading = ["pass", "reason"] if state.judge else ["pass"] if state.expected else []
        form = tables.format_for(Path(state.output), columns, table.style, jobs.count, grading)
        return maker, jobs, form

    def _recorded(self, record: RunRecord, earlier: RunRecord | None) -> RunRecord:
        """Record a new batch, or give the `earlier` one the settings and name of this command."""
        state, name = record.batch_state, self._start.name
        title = f"{os.path.basename(state.rows or 'rows')} → {os.path.basename(state.output)}"
        if earlier:
            record.settings.former_workspaces = earlier.settings.former_workspaces
            record = replace(earlier, settings=record.settings, title=title, status="running")
            has_name = not name or self._journal.rename(record, name)
        else:
            record.name, record.title = name, title
            source = new_run.as_entries(self._project, [("source", pin_of(self._entry))])
            has_name = self._journal.create(record, source)
        if not has_name:
            raise WorkshopError(f"another run is named {name}; pick another", code=Code.NAME_TAKEN)
        return record


def new_record(
    project: Project,
    batch_id: str,
    loaded: new_run.LoadedAgent,
    options: Options,
    state: BatchState,
) -> RunRecord:
    settings = loaded.settings(options)
    settings.model, settings.roles = options.model, options.roles
    settings.takes_input, settings.batch = False, state
    where = well_formed(str(project.config.workspace)), project.journal.pin(lua.library())
    return RunRecord(
        batch_id, None, loaded.agent.stem, *where, settings, now(), now(), batch=batch_id
    )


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
        **{name: getattr(state, name) for name in _KEPT_OF_THE_START},
        jobs=state.jobs,
        retry_failed=record.status == "failed" and not state.counts.left,
    )
    kept_allow = state.allow if record.status == "waiting" else ()
    return start, replace(
        options,
        model=options.model or settings.model,
        roles=settings.roles | options.roles,
        allow=tuple(dict.fromkeys([*kept_allow, *options.allow])),
        **{name: getattr(options, name) or getattr(state, name) for name in _KEPT_OPTIONS},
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
