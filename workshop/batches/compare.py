"""A comparison: a batch whose rows are private copies of recorded runs, each reloaded.

Every command takes every row from the top, so the report is always of today's files. The cache
makes that free for whatever is unchanged, and so it is also how a killed comparison resumes.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from workshop import events
from workshop.agentfile import AgentEntry
from workshop.batches import output, tables
from workshop.batches.batch import Batch, Report
from workshop.batches.jobs import RowJob, Spool, check_expected, expected_column
from workshop.batches.ledger import is_fatal_provider_error
from workshop.batches.opening import USUAL_JOBS, check_jobs, judge_path
from workshop.batches.roster import Assignment, Roster, RowRecord
from workshop.batches.row_runs import Hold, RowError, RowPoller, RowRuns
from workshop.batches.scores import Case, Grade, Scorer, input_of
from workshop.batches.tables import Row, cell_text, column_key
from workshop.engine import Engine, new_run
from workshop.engine.queueing import PinnedCatalog
from workshop.engine.run import Run
from workshop.journal import Entry, Journal, Mark
from workshop.providers import NO_MODEL
from workshop.runtime.local_run import LocalRun
from workshop.runtime.outcome import Ending
from workshop.runtime.project import Project, own_model
from workshop.runtime.recorder import Recorder, now
from workshop.runtime.requests import Category, Reach
from workshop.runtime.resume import reload
from workshop.runtime.resume.history import IncompatibleReload
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan
from workshop.types.errors import CANCELLED, COMPLETED, Code, Remedy, WorkshopError
from workshop.types.options import CompareStart, Options
from workshop.types.records import Baseline, BatchState, Outcome, RunRecord, RunSettings, RunSummary
from workshop.types.results import ComparedRow, Comparison, RowChange, Side, Totals, sign_test
from workshop.types.spending import Spending
from workshop.util.files import write_atomically
from workshop.util.text import counted

_MOST_INPUT = 2000  # characters of a row's input in the report
_REPORT = "report.json"
_ENDED = ("completed", "failed")


class _Pair(Struct, frozen=True):
    """A row's job carries this in place of args."""

    baseline: Baseline
    until: int = 0  # the seq at which its turn ended
    message: str = ""  # of that turn

    @classmethod
    def of(cls, row: Assignment) -> "_Pair":
        return msgspec.convert(row.job.args, cls)


# Opening


async def open_comparison(
    engine: Engine, start: CompareStart, options: Options
) -> "ComparisonBatch":
    """Check a comparison and pair its rows with their baselines. Its `compare` runs them."""
    if not start.baselines:
        raise WorkshopError("name a batch or some runs to compare with")
    baselines = list({run.id: run for run in map(engine.find, start.baselines)}.values())
    here, first = engine.project(None), baselines[0]
    agent = here.catalog.find(start.agent, paths=True) if start.agent else None
    start = replace(start, judge=judge_path(here, start.judge))
    project = here if first.settings.queued else engine.project(first.workspace)
    batch = await _open(project, baselines, agent, start, options, engine.hold)
    engine.open_batches.add(batch)
    return batch


def saved_comparison(engine: Engine, record: RunRecord) -> Comparison | None:
    """Return what a comparison found, if its latest command finished on this machine."""
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        if record.status == "completed":
            saved = (engine.home.run_folder(record) / _REPORT).read_bytes()
            return msgspec.json.decode(saved, type=Comparison)
    return None


async def _open(
    project: Project,
    baselines: Sequence[RunRecord],
    agent: AgentEntry | None,
    start: CompareStart,
    options: Options,
    hold: Hold,
) -> "ComparisonBatch":
    """`project` is that of the baselines' folder, and `agent` the one to take in their place."""
    journal, first = project.journal, baselines[0]
    _check(baselines, start, has_agent=agent is not None)
    catalog = PinnedCatalog(project, agent or reload.todays_entry(project, first))
    pinned = project.with_catalog(catalog)
    loaded = new_run.LoadedAgent.of(pinned, catalog.agent)
    options = await _with_models(project, first, loaded, options)
    identity = sorted(run.id for run in baselines), str(loaded.entry.path), options.model
    batch_id = new_run.run_id(new_run.fingerprint("compare", identity, options.roles))
    with contextlib.ExitStack() as undo:
        lease = output.own_batch(project, batch_id)
        undo.callback(lease.release)
        record = _record(project, batch_id, first, loaded, start, options)
        state = record.settings.batch
        assert state
        for_judge = replace(options, model=first.settings.model)
        scorer = Scorer.of(project, batch_id, state, for_judge, is_private=True)
        rows, warnings = Spool(project.config.data, Assignment), list[str]()
        undo.callback(rows.close)
        for baseline in baselines:
            found = (
                _rows_of(project, baseline, state.expected, warnings) if baseline.is_batch else None
            )
            for row, pair in found or _turns_of(journal, baseline):
                rows.add(_assignment(journal, batch_id, row, pair))
        if not rows.count:
            raise WorkshopError(f"{first.label} has no finished row to compare with")
        if not journal.with_id(batch_id):
            journal.create(record, [])
        Path(state.output).unlink(missing_ok=True)
        recorder = Recorder(journal, record, journal.last_seq(batch_id))
        roster, poller = Roster(journal, batch_id), RowPoller(journal, lambda: None)
        runs = _ComparedRuns(pinned, record, roster, loaded, options, hold, poller)
        form = tables.format_for(Path(state.output), (), tables.Style())
        batch = ComparisonBatch(recorder, lease, runs, rows, form, False, scorer)
        undo.pop_all()
    batch.found.before.agent, batch.found.after.agent = first.agent, loaded.agent.stem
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
        source = project.journal.entries(baseline.id, kind="source")[0].data()["source"]
        if replace(loaded.entry, copy=source.encode()).load().model != loaded.agent.model:
            model = own_model(loaded.agent, providers, old, [])
    if not (model or old):
        model = new_run.launch_model(project, loaded.agent, loaded.needs, options, [])
        if not model and loaded.needs.needs_selection:
            raise WorkshopError(NO_MODEL, code=Code.NO_MODEL)
    if isinstance(options.budget, str) and (priced := model or old):
        await providers.pricing.require(providers.resolve(priced))
    roles = new_run.resolved(providers, options.roles, model or old)
    return replace(options, model=model, roles=roles, reload=True)


def _record(
    project: Project,
    batch_id: str,
    first: RunRecord,
    loaded: new_run.LoadedAgent,
    start: CompareStart,
    options: Options,
) -> RunRecord:
    """A comparison is scored as its baseline was, unless it is told otherwise."""
    state = BatchState(str(project.config.data / "runs" / batch_id / "rows.jsonl"))
    scoring = start if start.expected or start.judge else first.settings.batch or start
    state.expected, state.judge = scoring.expected, scoring.judge
    if first.settings.batch:
        state.decimal_mark = first.settings.batch.decimal_mark
    state.jobs = start.jobs or USUAL_JOBS
    settings = RunSettings(
        loaded.store,
        options.model or first.settings.model,
        budget=options.budget,
        path=str(loaded.entry.path),
        takes_input=False,
        batch=state,
        baseline=Baseline(first.id),
    )
    where = str(project.config.workspace), first.library
    record = RunRecord(batch_id, None, loaded.agent.stem, *where, settings, now(), now())
    record.title, record.batch = f"compared with {first.label}", batch_id
    return record


def _rows_of(
    project: Project, batch: RunRecord, expected: str | None, warnings: list[str]
) -> Iterator[tuple[Row, _Pair]]:
    """Pair the rows of a batch's table, or else of its output, with their runs."""
    state, journal = batch.settings.batch, project.journal
    assert state
    paths = [output.place_today(batch, path) for path in (state.rows, state.output) if path]
    roster, left_out, columns = Roster(journal, batch.id), 0, dict[str, None]()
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
            if run and run.status in _ENDED and not run.outcome.paused:
                yield row, _Pair(Baseline(run.id))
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


def _turns_of(journal: Journal, run: RunRecord) -> Iterator[tuple[Row, _Pair]]:
    """A conversation has a row for each message, and any other run is one row."""
    log = RunLog(run.id, journal.entries(run.id))
    asked = [old for old in log.exchanges.done if old.request.is_between_turns]
    messages = [old for old in asked if old.is_message]
    if len(messages) < 2 and run.status in _ENDED:
        yield Row(run.label, {}), _Pair(Baseline(run.id))
        return
    if not messages:
        raise WorkshopError(f"run {run.label} is {run.status}, so it has no result to compare with")
    asks = [
        entry.seq for entry in log.of("request") if log.requests[entry.request].is_between_turns
    ]
    for turn, message in enumerate(messages, 1):
        seq, text = message.marker.seq, message.data["value"].get("text")
        until = next((ask for ask in asks if ask > seq), None)
        if text is not None and (until or run.status in _ENDED):
            baseline = Baseline(run.id, turn, seq if turn > 1 else 0)
            place = f"{run.label}, message {log.message_seqs.index(seq) + 1}"
            yield Row(place, {}), _Pair(baseline, until or 0, text)


def _assignment(journal: Journal, batch: str, row: Row, pair: _Pair) -> Assignment:
    """A baseline that has continued or been reloaded since gets a new copy."""
    version = pair.until or journal.last_seq(pair.baseline.run, kind="answer")
    run = new_run.run_id(f"{batch}/{pair.baseline.run}/{pair.baseline.turn}/{version}")
    return Assignment(RowJob(row, msgspec.to_builtins(pair), ""), RowRecord(run, "", "", "", ""))


# Running


class _ComparedRuns(RowRuns, frozen=True):
    async def finish(
        self, row: Assignment, *, is_ended: bool, watch: Callable[[Run], None]
    ) -> RunRecord:
        project, journal, options = self.project, self.project.journal, self.options
        lease = journal.own(row.id, row.id)
        try:
            record = journal.with_id(row.id) or self._copy(row)
            settings = record.settings
            if options.model not in (None, settings.model):
                settings.model, settings.replaced = options.model, []
            settings.roles, settings.budget = settings.roles | options.roles, None
            log = RunLog.for_resume(journal, row.id)
            reloaded = await reload.prepare_reload(project, record, log, options)
            recorder = Recorder(journal, record, log.last_seq)
            recorder.is_live = True
            reloaded.commit(project, recorder)
            plan = Plan(RunLog.for_resume(journal, row.id))
            run = LocalRun(project, record, lease, plan, options, reloaded)
        except BaseException as error:
            lease.release()
            if isinstance(error, IncompatibleReload):
                raise RowError(error.message, code=Code.DIVERGED) from None
            raise
        if not _Pair.of(row).baseline.turn:
            run.open_with(replace(new_run.NO_INPUT, messages=log.unread_opening()))
        return await self.follow(run, watch)

    def _copy(self, row: Assignment) -> RunRecord:
        journal, pair = self.project.journal, _Pair.of(row)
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
            id=row.id,
            name=None,
            agent=self.batch.agent,
            workspace=self.batch.workspace,
            settings=settings,
            started=now(),
            tokens=0,
            spent=Spending(),
            carried=Spending(),
            parent=old.id,
            batch=self.batch.id,
        )
        if pair.until:
            record.status, record.outcome = "completed", Outcome()
        journal.create(record, entries)
        return record


class ComparisonBatch(Batch):
    @cached_property
    def found(self) -> Comparison:
        return Comparison(self.record.id)

    @cached_property
    def _compared(self) -> dict[str, ComparedRow]:
        return {}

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
        return self.found

    async def _take_stock(self) -> None:
        """No row has ended, and the budget is for this command."""

    def _ending(self) -> Ending:
        """Rows that fail are a finding, and no fault. The record keeps what all commands spent."""
        ending, self.found.paid = super()._ending(), self.record.spent
        self.record.spent = Spending()
        for row in self._journal.rows_of(self.record.id):
            self.record.charge(row.spent)
        if self._state.counts.left:
            return ending
        self._save_report()
        return Ending("completed", Outcome(COMPLETED))

    def _save_report(self) -> None:
        """Complete the report, and keep it for the panel and for `show`."""
        found, progress = self.found, self._state.progress
        found.rows = [self._compared[row.id] for page in self._spool.pages() for row in page]
        found.warnings = list(progress.warnings) if progress else []
        found.p_value = sign_test(found.fixed, found.broken) if self._scorer else None
        path = self._runs.project.run_folder(self.record) / _REPORT
        with contextlib.suppress(OSError):  # The caller still gets the report.
            path.unlink(missing_ok=True)
            write_atomically(path, msgspec.json.encode(found), 0o600)

    def _is_ended(self, run: RunSummary) -> bool:
        return False

    async def _do(self, row: Assignment, earlier: RunSummary | None) -> None:
        pair, journal = _Pair.of(row), self._journal
        old = journal.find(pair.baseline.run)
        entries = journal.entries(old.id)
        old_log = RunLog(old.id, [one for one in entries if not pair.until or one.seq < pair.until])
        given = pair.message or input_of(journal, old.id)
        before = self._side(old, old_log, row)
        # The baseline is graded first, so a judge's fault is found before any row is paid for.
        if not await self._grade_side(row, before, given):
            return
        after_log = None
        try:
            run = await self._run_row(row, earlier)
        except RowError as error:
            after, is_diverged = Side(None, error=error.message), True
        else:
            is_diverged = run.outcome.code is Code.DIVERGED
            is_paused = run.outcome.paused and not is_diverged
            if run.status not in _ENDED or is_paused or self._is_outage(run):
                return self._stop_for(run)
            after_log = RunLog(run.id, journal.entries(run.id))
            after = self._side(run, after_log, row)
        if not await self._grade_side(row, after, given):
            return
        expected = self._scorer.expected(row.cells) if self._scorer else None
        change = _change(before, after, is_diverged=is_diverged)
        shown, place = cell_text(given)[:_MOST_INPUT], row.job.row.place
        place = place.removeprefix(f"{self.record.workspace}/")
        self._count(ComparedRow(place, shown, expected, change, before, after), row, is_diverged)
        self._add_rounds(self.found.before, old_log, pair.baseline)
        if after_log:
            self._add_rounds(self.found.after, after_log, pair.baseline)

    def _is_outage(self, run: RunRecord) -> bool:
        return run.status == "failed" and (
            run.outcome.retryable or is_fatal_provider_error(run.outcome)
        )

    def _stop_for(self, run: RunRecord) -> None:
        """A row that an outage or a stop has ended says nothing of the edit."""
        if not self._cut_short and run.outcome.code is not Code.BUDGET_SPENT:
            raise WorkshopError(
                run.outcome.error or f"a row is {run.status}", code=run.outcome.code
            )

    def _side(self, run: RunRecord, log: RunLog, row: Assignment) -> Side:
        outcome, pair = run.outcome, _Pair.of(row)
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

    async def _grade_side(self, row: Assignment, side: Side, given: object) -> bool:
        if not (scorer := self._scorer):
            return True
        case = Case(row.cells, lambda: given, side.result)
        grade = scorer.without_result(row.cells) if side.error else await self._grade(case)
        if grade:
            side.passed, side.reason = grade
        return grade is not None

    def _count(self, compared: ComparedRow, row: Assignment, is_diverged: bool) -> None:
        found, before, after = self.found, compared.before, compared.after
        self._compared[row.id] = compared
        self._ledger.add(row, "failed" if after.error else "completed", grade=Grade(after.passed))
        found.fixed += before.passed is False and after.passed is True
        found.broken += before.passed is True and after.passed is False
        found.diverged += is_diverged
        found.changed += not is_diverged and compared.change != "same"
        found.has_later_turns |= _Pair.of(row).baseline.turn > 1
        for totals, side in ((found.before, before), (found.after, after)):
            totals.failed += bool(side.error) and not (is_diverged and side is after)
            totals.total += side.passed is not None or not self._scorer
            totals.passed = (totals.passed or 0) + bool(side.passed) if self._scorer else None

    def _add_rounds(self, totals: Totals, log: RunLog, baseline: Baseline) -> None:
        found = self.found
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


def _change(before: Side, after: Side, *, is_diverged: bool) -> RowChange:
    if is_diverged:
        return "diverged"
    if before.passed != after.passed:
        return "fixed" if after.passed else "broken"
    # An error names a line, which any edit may move.
    is_same = (before.result, bool(before.error)) == (after.result, bool(after.error))
    return "same" if is_same else "changed"
