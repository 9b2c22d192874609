"""Reloads a run with today's files: a new attempt from the top, which reuses the old one's work."""

import asyncio
import contextlib
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from workshop import lua
from workshop.agentfile import Agent, AgentEntry, build_args, defaulted, programs
from workshop.agentfile.programs import Needs
from workshop.events import CommandsChanged
from workshop.journal import Entry, Journal, Mark
from workshop.runtime.context import RunContext
from workshop.runtime.messages import input_text
from workshop.runtime.outcome import OutcomeJudge
from workshop.runtime.project import Project, prepare_program
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Category
from workshop.runtime.resume.exchanges import Exchange
from workshop.runtime.resume.history import ConversationHistory, HistoryReplay, IncompatibleReload
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan, failures_to_retry, set_aside_from
from workshop.types.errors import Failure, WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Options
from workshop.types.records import Outcome, RunRecord
from workshop.util.text import Decoder, counted, to_json, well_formed

MOST_REPLAY_SECONDS = 60
_RELOADED_SETTINGS = (
    *("store", "path", "trusted", "output_name", "heap_bytes"),
    *("reads_selection", "takes_input", "replaced"),
)


class PreparedReload(Struct):
    """A new attempt that is known to fit, and of which nothing is recorded yet."""

    record: RunRecord
    entries: list[Entry]
    marks: dict[int, Mark]
    warnings: list[str]
    is_edited: bool
    vm: lua.Vm | None = None  # It has been through the history, if there is one.
    commands: CommandsChanged = field(default_factory=lambda: CommandsChanged([]))
    store_changes: list[Json] = []

    def commit(self, project: Project, recorder: Recorder) -> None:
        """Record the new attempt. The run is then like one interrupted after its last turn."""
        run = recorder.run
        run.library, run.status, run.outcome = self.record.library, "running", Outcome()
        for name in _RELOADED_SETTINGS:
            setattr(run.settings, name, getattr(self.record.settings, name))
        self.entries = recorder.append(self.entries, self.marks)
        for args in () if run.settings.baseline else self.store_changes:
            with contextlib.suppress(Failure):  # Another run has changed that file meanwhile.
                project.store(run, args.get("store")).perform(args)

    def plan(self, journal: Journal, before: RunLog) -> Plan:
        """Plan the committed attempt, without reading back a history that was just written."""
        if journal.has_set_aside(before.run):
            return Plan(RunLog.for_resume(journal, before.run))
        lasting = [entry for entry in before.entries if entry.seq not in self.marks]
        return Plan(RunLog(before.run, lasting + self.entries))


def todays_entry(project: Project, record: RunRecord) -> AgentEntry:
    """Find the file that now has the agent's name, or else the one at its recorded path."""
    path = Path(record.settings.path)
    by_name = project.catalog.lists(path.parent) or _was_built_in(project, record, path)
    return project.catalog.find(record.agent if by_name else record.settings.path, paths=True)


def _was_built_in(project: Project, record: RunRecord, path: Path) -> bool:
    """An upgrade may have moved the built-in agents, so their old folder says nothing."""
    own = project.journal.entries(record.id, kind="source")[:1]
    return any(
        project.catalog.recorded(path, entry.data()["file"]).origin == "builtin" for entry in own
    )


def changed_files(project: Project, record: RunRecord) -> list[str]:
    """List the agent files that differ today from the run's own copies."""
    changed = []
    for pinned in map(Entry.data, project.journal.entries(record.id, kind="source")):
        with contextlib.suppress(WorkshopError):  # If it is gone, there is nothing to reload.
            entry = project.catalog.named_by(pinned) or todays_entry(project, record)
            if not entry.has_source(pinned["source"]):
                changed.append(entry.file)
    return changed


async def prepare_reload(
    project: Project, old: RunRecord, log: RunLog, options: Options, args: Json | None = None
) -> PreparedReload:
    """Prepare a new attempt from the top, without recording anything.

    Without `options.reload` the code stays as it is, and only the limits are today's.
    """
    record = replace(old, settings=replace(old.settings))
    record.settings.heap_bytes = max(old.settings.heap_bytes, project.config.limits.lua_heap_bytes)
    recorder = Recorder(project.journal, record, 0, project.secrets.hide)
    unattended = Options(allow=options.allow, tools=options.tools)
    run = RunContext(
        project, recorder, unattended, OutcomeJudge(False, []), is_checking_reload=True
    )
    retried = failures_to_retry(old, log, is_reload=options.reload)
    history = _history_of(old, log, retried)
    marks = set_aside_from(log, 0, retried, redo=options.redo)
    reloaded = PreparedReload(record, recorder.unwritten, marks, [], options.reload)

    recorder.add("attempt", to_json({"has_history": True} if history else {}))
    start = log.start
    if options.reload:
        start = start | await _todays_start(run, start["program"], args, reloaded.warnings)
        marks |= {entry.seq: Mark.DISCARDED for entry in log.of("source")}
        if not history and (options.model or options.roles):
            record.settings.replaced = []  # The new models count for the rounds that are done too.
    else:
        run.sub_agents, run.modules = log.pinned("name"), log.pinned("module")
    start_body = recorder.add("start", to_json(start)).body
    if run_started := next(log.of("note"), None):
        recorder.add("note", run_started.body)
    if history:
        await _follow(history, run, start_body, log, reloaded)
    return reloaded


async def _todays_start(
    run: RunContext, recorded: Json, args: Json | None, warnings: list[str]
) -> Json:
    project, record = run.project, run.record
    entry = project.with_store(todays_entry(project, record))
    agent, settings = programs.load(entry), record.settings
    given = programs.given_args(recorded)
    if args is not None:
        given = args, given[1]
    program = await prepare_program(
        project,
        agent,
        build_args(agent, *given),
        settings.roles,
        settings.model,
        warnings,
        run.own_tools,
    )
    program["defaulted"] = defaulted(agent, *given)
    if agent.input:
        if "input" not in recorded:
            raise IncompatibleReload(
                f"{agent.file} now needs an input file, which this run was not given"
            )
        program["input"] = {
            "path": agent.input.path,
            "text": _todays_input(run, recorded["input"]["text"], warnings),
        }
    is_same_file = well_formed(str(entry.path)) == settings.path
    warnings += agent.warnings if is_same_file else programs.announcements(agent, entry)
    _adopt(record, agent, entry, Needs.of(agent, project.catalog))
    run.permissions.is_trusted = entry.trusted
    record.library = project.journal.pin(lua.library())
    run.recorder.add("source", to_json({"file": agent.file, "source": agent.source}))
    return {"program": program, "fanout_arms": project.config.limits.fanout_arms}


def _todays_input(run: RunContext, recorded: str, warnings: list[str]) -> str:
    """Read the input file again, unless it was replaced by the output or may be another's."""
    settings = run.record.settings
    if settings.input in (None, settings.output) or settings.baseline or settings.queued:
        return recorded
    if not (path := Path(str(settings.input))).is_file():
        warnings.append(f"{path} is gone, so the run keeps its own copy of the input")
        return recorded
    decoder = Decoder(settings.encoding)
    text = input_text(path, run.project.config.limits.text_bytes, decoder)
    warnings += decoder.guesses
    return text


def _adopt(record: RunRecord, agent: Agent, entry: AgentEntry, needs: Needs) -> None:
    settings, path = record.settings, well_formed(str(entry.path))
    if path != settings.path and settings.store.startswith("stores/"):
        # Another file gets no notes of the old.
        settings.store = programs.store_key(agent, entry, settings.user)
    settings.path, settings.trusted = path, entry.trusted
    settings.output_name = agent.output.path if agent.output else None
    settings.reads_selection, settings.takes_input = needs.reads_selection, needs.may_take_input


def _history_of(
    record: RunRecord, log: RunLog, retried: list[Exchange]
) -> ConversationHistory | None:
    """Return what a conversation has done, or None for a pipeline, which may take a message too."""
    if (baseline := record.settings.baseline) and baseline.turn > 1:
        done = sorted((old for old in log.exchanges.done if old.is_live), key=lambda old: old.order)
        later = [old.asked_at for old in done if old.is_message][baseline.turn - 1 :]
        cut = min(later, default=log.last_seq + 1)
        return ConversationHistory(
            [old for old in done if old.marker.seq < cut], is_unfinished=False
        )
    if record.batch or not log.message_seqs:
        return None
    ran_out = [seq for seq, text in log.inputs if text is None]
    limit = min([log.last_seq + 1, *(old.marker.seq for old in retried), *ran_out])
    asking = (one.seq for one in log.of("request") if log.requests[one.request].is_between_turns)
    asked_at = max((seq for seq in asking if seq < limit), default=0)
    live = [old for old in log.exchanges.done if old.is_live and old.marker.seq < limit]
    last_turn = [old for old in live if old.marker.seq > asked_at and old.answer]
    has_spoken = any(old.request.args.get("shown") for old in last_turn)
    is_unfinished = has_spoken and record.status != "completed"
    is_unfinished &= any(old.is_message for old in last_turn)
    exchanges = [old for old in live if old.marker.seq < asked_at]
    exchanges += last_turn if is_unfinished else []
    if not any(old.is_message for old in exchanges):
        return None
    return ConversationHistory(
        sorted(exchanges, key=lambda old: old.marker.seq), is_unfinished=is_unfinished
    )


async def _follow(
    history: ConversationHistory,
    run: RunContext,
    start: str,
    log: RunLog,
    reloaded: PreparedReload,
) -> None:
    record, exchanges = run.record, list(history.untaken)
    # Looking for edits in each round's list would take the square of the conversation's length.
    unedited = log.unedited_rounds()
    reloaded.vm = vm = lua.Vm(
        run.project.journal.library(record.library), record.settings.heap_bytes, unedited
    )
    replay = HistoryReplay(vm, run, history, is_edited=reloaded.is_edited)
    try:
        async with asyncio.timeout(MOST_REPLAY_SECONDS):
            await replay.run(start)
    except BaseException as error:
        vm.close()
        if isinstance(error, TimeoutError):
            raise IncompatibleReload(
                "the file never got through the conversation; does it loop?"
            ) from None
        raise
    unedited.clear()
    if replay.has_ended:  # Another VM will send that end to the stepper.
        vm.close()
        reloaded.vm = None
    reloaded.commands = replay.commands
    for exchange in exchanges:
        # Work that was left out stays, so that it is named when the run ends.
        if exchange not in history.untaken or exchange.request.category is not Category.CHANGE:
            reloaded.marks[exchange.marker.seq] = Mark.DISCARDED
    for turn, args in replay.store_changes:
        if turn == 0 or args.get("store", record.settings.store).startswith("run/"):
            reloaded.store_changes.append(args)
    if left_out := len(replay.store_changes) - len(reloaded.store_changes):
        reloaded.warnings.append(
            f"the new code would have made {counted(left_out, 'change')} to the store in earlier "
            "turns; other runs share that store, so it changes only from now on"
        )
