"""Opens a comparison: checks its baselines, and pairs each of its rows with recorded work."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from workshop.batches import output, tables
from workshop.batches.compare import ENDED, ComparisonBatch, Pair
from workshop.batches.jobs import RowJob, check_expected, expected_column
from workshop.batches.opening import USUAL_JOBS, check_jobs, judge_path, new_record
from workshop.batches.roster import Assignment, Roster, RowRecord
from workshop.batches.row_runs import RowRuns
from workshop.batches.scores import Scorer
from workshop.batches.tables import Row, column_key
from workshop.engine import Engine, new_run
from workshop.engine.queueing import PinnedCatalog
from workshop.journal import Journal
from workshop.runtime.project import Project, own_model
from workshop.runtime.recorder import Recorder
from workshop.runtime.resume import reload
from workshop.runtime.resume.log import RunLog
from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.options import CompareStart, Options
from workshop.types.records import Baseline, BatchState, RunRecord
from workshop.util.text import counted


async def open_comparison(engine: Engine, start: CompareStart, options: Options) -> ComparisonBatch:
    """Check a comparison and pair its rows with their baselines. Its `compare` runs them."""
    if not start.baselines:
        raise WorkshopError("name a batch or some runs to compare with")
    baselines = list({run.id: run for run in map(engine.find, start.baselines)}.values())
    here, first = engine.project(None), baselines[0]
    agent = here.catalog.find(start.agent, paths=True) if start.agent else None
    start = replace(start, judge=judge_path(here, start.judge))
    project = here if first.settings.queued else engine.project(first.workspace)
    _check(baselines, start, has_agent=agent is not None)
    journal = project.journal
    catalog = PinnedCatalog(project, agent or reload.todays_entry(project, first))
    pinned = project.with_catalog(catalog)
    loaded = new_run.LoadedAgent.of(pinned, catalog.agent)
    options = await _with_models(project, first, loaded, options)
    identity = sorted(run.id for run in baselines), str(loaded.entry.path), options.model
    batch_id = new_run.run_id(new_run.fingerprint("compare", identity, options.roles))
    with output.owning(project, batch_id) as lease:
        state = _state(project, batch_id, first, start)
        record = new_record(project, batch_id, loaded, options, state)
        record.title, record.settings.baseline = f"compared with {first.label}", Baseline(first.id)
        record.settings.model = options.model or first.settings.model
        for_judge = replace(options, model=first.settings.model)
        scorer = Scorer(project, batch_id, state, for_judge, is_private=True)
        roster = Roster(project, batch_id)
        pairs, warnings = dict[str, Pair](), list[str]()
        for run in baselines:
            for row, pair in (
                _rows_of(project, run, state.expected, warnings)
                if run.is_batch
                else _turns_of(journal, run)
            ):
                pairs[copy := _id_of_copy(journal, batch_id, pair)] = pair
                roster.rows.add(Assignment(RowJob(row, {}, ""), RowRecord(copy)))
        if not roster.rows.count:
            raise WorkshopError(f"{first.label} has no finished row to compare with")
        if not journal.with_id(batch_id):
            journal.create(record, [])
        Path(state.output).unlink(missing_ok=True)
        recorder = Recorder(journal, record, journal.last_seq(batch_id))
        runs = RowRuns(pinned, record, roster, loaded, options)
        batch = ComparisonBatch(engine, recorder, lease, runs, scorer, pairs, first.agent)
    for warning in warnings:
        batch.warn(warning)
    return batch


def _check(baselines: Sequence[RunRecord], start: CompareStart, *, has_agent: bool) -> None:
    first = baselines[0]
    check_jobs(start.jobs, Options())
    for run in baselines:
        if run.settings.baseline:
            raise WorkshopError(f"{run.label} belongs to a comparison, and can't be a baseline")
        if run.status in ("running", "queued"):
            raise WorkshopError(f"{run.label} is {run.status}; compare it when it has stopped")
        if run.workspace != first.workspace or not (has_agent or run.agent == first.agent):
            raise WorkshopError(
                f"{first.label} and {run.label} are of different agents or folders; "
                "compare them separately"
            )
        if start.expected and not run.is_batch:
            raise WorkshopError(
                f"{run.label} is not a batch, so it has no column '{start.expected}'; "
                "a judge can score it",
                remedy=Remedy(hint=" (--judge AGENT)"),
            )
    if not Path(first.workspace).is_dir() and not first.settings.queued:
        raise WorkshopError(
            f"the folder of {first.label}, {first.workspace}, is gone; resume it in its new place",
            code=Code.FOLDER_GONE,
        )


async def _with_models(
    project: Project, baseline: RunRecord, loaded: new_run.LoadedAgent, options: Options
) -> Options:
    """Each row keeps its model, unless the user or an edit to the agent's `model:` names one."""
    providers, old = project.providers, baseline.settings.model
    model = str(providers.resolve(options.model, old)) if options.model else None
    if loaded.agent.model and not model:
        source = project.journal.first(baseline.id, "source")["source"]
        if replace(loaded.entry, copy=source.encode()).load().model != loaded.agent.model:
            model = own_model(loaded.agent, providers, old, [])
    if not (model or old):
        model = new_run.launch_model(project, loaded, replace(options, require_model=True), [])
    if isinstance(options.budget, str) and (priced := model or old):
        await providers.pricing.require(providers.resolve(priced))
    roles = new_run.resolved(providers, options.roles, model or old)
    return replace(options, model=model, roles=roles, reload=True)


def _state(project: Project, batch_id: str, first: RunRecord, start: CompareStart) -> BatchState:
    """A comparison is scored as its baseline was, unless it is told otherwise."""
    state = BatchState(str(project.config.data / "runs" / batch_id / "rows.jsonl"))
    scoring = start if start.expected or start.judge else first.settings.batch or start
    state.expected, state.judge = scoring.expected, scoring.judge
    if first.settings.batch:
        state.decimal_mark = first.settings.batch.decimal_mark
    state.jobs = start.jobs or USUAL_JOBS
    return state


def _rows_of(
    project: Project, batch: RunRecord, expected: str | None, warnings: list[str]
) -> Iterator[tuple[Row, Pair]]:
    """Pair the rows of a batch's table, or else of its output, with their runs."""
    state, journal = batch.batch_state, project.journal
    paths = [output.place_today(batch, path) for path in (state.rows, state.output) if path]
    roster, left_out, columns = Roster(project, batch.id), 0, dict[str, None]()
    if not (path := next(filter(Path.exists, paths), None)):
        raise WorkshopError(f"the table and the output of batch {batch.label} are gone: {paths[0]}")
    if not roster.load():
        raise WorkshopError(f"batch {batch.label} is of an older format; repeat its command first")
    is_input = path == paths[0] and bool(state.rows)
    with tables.open_table(
        path,
        [*roster.used_columns, *expected_column(state.expected)[: bool(state.expected)]],
        has_columns=bool(state.text),
        encoding=state.encoding if is_input else None,
        sheet=state.sheet if is_input else None,
    ) as table:
        for row, run_id in roster.runs_of(table.rows):
            columns |= dict.fromkeys(row.cells)
            run = journal.summaries([run_id]).get(run_id) if run_id else None
            if run and run.status in ENDED and not run.outcome.paused:
                yield row, Pair(Baseline(run.id))
            else:
                left_out += 1
    check_expected(expected, table.name, list(columns))
    if expected and column_key(column := expected_column(expected)[0]) in roster.used_columns:
        raise WorkshopError(
            f"the column '{column}' reached the agent of batch {batch.label}, so it can't score it"
        )
    if left_out:
        warnings.append(
            f"left out {counted(left_out, 'row')} of {table.name} that the batch has not finished"
        )


def _turns_of(journal: Journal, run: RunRecord) -> Iterator[tuple[Row, Pair]]:
    """A conversation has a row for each message, and any other run is one row."""
    log = RunLog(run.id, journal.entries(run.id))
    asked = [old for old in log.exchanges.done if old.request.is_between_turns]
    messages = [old for old in asked if old.is_message]
    if len(messages) < 2 and run.status in ENDED:
        yield Row(run.label, {}), Pair(Baseline(run.id))
        return
    if not messages:
        raise WorkshopError(f"run {run.label} is {run.status}, so it has no result to compare with")
    asks = [
        entry.seq for entry in log.of("request") if log.requests[entry.request].is_between_turns
    ]
    for turn, message in enumerate(messages, 1):
        seq, text = message.marker.seq, message.data["value"].get("text")
        until = next((ask for ask in asks if ask > seq), None)
        if text is not None and (until or run.status in ENDED):
            baseline = Baseline(run.id, turn, seq if turn > 1 else 0)
            place = f"{run.label}, message {log.message_seqs.index(seq) + 1}"
            yield Row(place, {}), Pair(baseline, until or 0, text)


def _id_of_copy(journal: Journal, batch: str, pair: Pair) -> str:
    """A baseline that has continued or been reloaded since gets a new copy."""
    version = pair.until or journal.last_seq(pair.baseline.run, kind="answer")
    return new_run.run_id(f"{batch}/{pair.baseline.run}/{pair.baseline.turn}/{version}")
