"""Resumes a recorded run, repeats its launch, or forks it."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from workshop.agentfile import AgentEntry
from workshop.engine import new_run, queueing
from workshop.engine.follower import Follower
from workshop.events import Wait
from workshop.journal import Entry, Lease
from workshop.runtime import kept_changes, waits
from workshop.runtime.file_history import Copies, FileChange
from workshop.runtime.local_run import LocalRun
from workshop.runtime.messages import InitialInput
from workshop.runtime.outcome import collect_output
from workshop.runtime.project import Project
from workshop.runtime.recorder import Recorder, now
from workshop.runtime.requests import Category, Reach
from workshop.runtime.resume import reload
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan, plan_fork, plan_resume
from workshop.runtime.resume.reload import PreparedReload
from workshop.runtime.snapshot_repository import Repository
from workshop.runtime.snapshots import Snapshot
from workshop.types.errors import Code, Failure, Remedy, WorkshopError
from workshop.types.messages import Json, split_off_files
from workshop.types.options import Fork, Options, Resume
from workshop.types.records import Outcome, RunRecord
from workshop.types.spending import Spending

_DUE_TO_WORKERS = ("queued", "interrupted", "waiting")


def can_resume(record: RunRecord, log: RunLog) -> bool:
    return record.status not in ("running", "queued") and bool(
        plan_resume(record, log, has_input=True)
    )


async def resume(
    project: Project, launch: Resume, options: Options, initial: InitialInput
) -> LocalRun | Follower:
    found = project.journal.find(launch.run)
    lease = await project.journal.off_loop(lambda: project.journal.own(found.id, found.label))
    try:
        record = project.journal.find(found.id)  # as its last owner left it
        if record.status == "running":
            record.status = "interrupted"
        log = RunLog.for_resume(project.journal, record.id)
        if launch.bookmark and log.has_gone_past(launch.bookmark):
            raise WorkshopError(f"run {record.label} has continued since", code=Code.NOT_WAITING)
        if options.queue:
            if await _hand_to_workers(project, record, log, launch, options, initial):
                lease.release()
                return Follower(project.journal, record, log.last_seq)
        elif run := await _take(project, record, lease, log, launch, options, initial):
            return run
    except BaseException:
        lease.release()
        raise
    lease.release()
    if initial.messages:
        advice = "a fork" if log.inputs else "a new run"
        raise WorkshopError(
            f"run {record.label} has ended and takes no more input; try {advice}",
            remedy=Remedy(hint=f": workshop fork {record.label} --at N") if log.inputs else None,
            code=Code.RUN_HAS_ENDED,
        )
    return _follow_finished(project, record, options, after=log.last_seq)


async def _hand_to_workers(
    project: Project,
    record: RunRecord,
    log: RunLog,
    launch: Resume,
    options: Options,
    initial: InitialInput,
) -> bool:
    """Queue the run, or return False if it has nothing more to do."""
    if initial.messages:
        raise WorkshopError("a queued run takes all of its input at the start")
    answer = _answer_of(launch, record, options)
    args = _args_of(launch, record)
    is_new_to_workers, is_reloaded_here = not record.settings.queued, options.reload
    options, earlier_answer = queueing.unmark(record, options)
    if not (options.reload or plan_resume(record, log, redo=options.redo)):
        return False
    if is_new_to_workers or is_reloaded_here:
        queueing.check_project(project, record)
        if is_new_to_workers:
            record.settings.place = queueing.place_of(Path(record.workspace))
        queueing.assign(project, record, _agent_here(project, record, must_exist=is_reloaded_here))
    _adjust(project, record, options)
    hidden = answer and (answer[0], project.secrets.hide(answer[1]))
    queueing.mark(record, options, hidden or earlier_answer, args)
    record.updated = now()
    project.journal.append(record, [])
    await project.journal.settled(record.id)
    return True


def _agent_here(project: Project, record: RunRecord, *, must_exist: bool) -> AgentEntry:
    """Find today's file of the run's agent. Without a reload, the run's own copy will do."""
    path = queueing.agent_path(project, record)
    if must_exist:
        here = replace(record, settings=replace(record.settings, path=path))
        return reload.todays_entry(project, here)
    own = project.journal.first(record.id, "source")
    return replace(project.catalog.recorded(Path(path), own["file"]), copy=own["source"].encode())


async def _take(
    project: Project,
    record: RunRecord,
    lease: Lease,
    log: RunLog,
    launch: Resume,
    options: Options,
    initial: InitialInput,
) -> LocalRun | None:
    """Make the run this process's own, or return None if it has nothing more to do."""
    early_answer, args = _answer_of(launch, record, options), _args_of(launch, record)
    is_for_workers = record.settings.queued and record.status in _DUE_TO_WORKERS
    if options.on_worker and not is_for_workers:
        return None  # Someone has taken it or cancelled it since the worker looked.
    left_behind = None
    if record.settings.queued:
        left_behind = queueing.commands_left_behind(project, record, log)
        options, queued_answer = queueing.unmark(record, options)
        if not options.reload:  # A reload treats a file that differs as someone else's edit.
            queueing.check_files(project, record)
        project = queueing.adopt(project, record, log)
        early_answer = early_answer or queued_answer
    has_failed = record.status == "failed" and not record.outcome.paused
    was_waiting, unread, untaken = record.status == "waiting", log.unread_opening(), log.untaken()
    if was_waiting:
        allow = tuple(dict.fromkeys([*record.outcome.allow, *options.allow]))
        # If a person had been approving, what they have yet to see waits for them.
        is_left_alone = record.outcome.attended and not options.attended
        park = options.park or record.outcome.park or is_left_alone
        options = replace(options, allow=allow, park=park)
    if record.settings.model and options.attended:
        with contextlib.suppress(WorkshopError):  # Its libraries load while the log is replayed.
            project.providers.preload(project.providers.resolve(record.settings.model))
    if launch.moved_to:
        project.relocate(record, launch.moved_to)
    has_more_heap = project.config.limits.lua_heap_bytes > record.settings.heap_bytes
    reloaded = None
    if options.reload or (has_more_heap and record.status == "failed"):
        _adjust(project, record, options)
        if options.reload and not os.path.isdir(record.workspace):
            raise WorkshopError(
                f"the run's folder {record.workspace} is gone, and its files with it",
                code=Code.FOLDER_GONE,
                remedy=Remedy("resume", record.label, reload=True, needs_folder=True),
            )
        reloaded = await reload_in_place(project, record, log, options, args)
        plan: Plan | None = reloaded.plan(project.journal, log)
    else:
        has_text, has_input = bool(initial.messages), options.has_input
        plan = plan_resume(record, log, has_text=has_text, has_input=has_input, redo=options.redo)
    if not plan:
        return None
    if initial.messages and not (record.settings.takes_input or log.inputs or reloaded):
        raise WorkshopError(
            f"{record.agent} never asks for input; resume it with no text, "
            "and then type to steer it"
        )
    _adjust(project, record, options)
    run = LocalRun(project, record, lease, plan, options, reloaded)
    run.waits.early_answer = early_answer
    if left_behind:
        run.warn(left_behind)
    if options.on_worker and project.config.project_trusted and not record.settings.trusted:
        run.warn(
            "this worker's folder has never had the code that was queued, so the run is not "
            "trusted here; give the worker the same files"
        )
    if has_failed and not (reloaded or record.batch) and (changed := _changed(project, record)):
        run.warn(
            f"{changed}; this retry uses the old text, and a reload takes the new", " (--reload)"
        )
    run.open_with(replace(initial, messages=[*unread, *initial.messages]))
    for message in untaken:
        if was_waiting:
            run.put_back(message)
        elif not (initial.first and split_off_files(message.as_typed)[0] in initial.first):
            run.warn(
                f"the agent never got this, so send it again if you want it: {message.as_typed}"
            )
    return run


def _args_of(launch: Resume, record: RunRecord) -> Json | None:
    order = record.outcome.order
    return order.args if order and launch.args is None else launch.args


def _answer_of(launch: Resume, record: RunRecord, options: Options) -> tuple[Wait, str] | None:
    """Check the launch's answer. We hold the lease, so only one of two finds the run waiting."""
    if launch.answer is None:
        return None
    if record.status != "waiting":
        raise WorkshopError(
            f"run {record.label} is not waiting for an answer: its status is {record.status}",
            code=Code.NOT_WAITING,
        )
    if options.reload:
        raise WorkshopError("an edited file may ask something else, so reload first, then answer")
    wait = waits.pick(list(record.outcome.waits), launch.answer_to)
    return wait, wait.accept(launch.answer)


async def reload_in_place(
    project: Project, record: RunRecord, log: RunLog, options: Options, args: Json | None = None
) -> PreparedReload:
    reloaded = await reload.prepare_reload(project, record, log, options, args)
    recorder = Recorder(project.journal, record, log.last_seq)
    recorder.is_live = True
    reloaded.commit(project, recorder)
    return reloaded


async def repeat(project: Project, earlier: RunRecord, options: Options) -> LocalRun | Follower:
    """Resume a run whose launch is repeated. If it has finished, only report its events again."""
    is_ordered = options.reload or options.redo or options.unknown or options.stale
    if earlier.status not in ("completed", "failed") or earlier.outcome.paused or is_ordered:
        return await resume(project, Resume(earlier.id), options, new_run.NO_INPUT)
    finished, model = _follow_finished(project, earlier, options, after=0), earlier.settings.model
    if any(project.journal.entries(earlier.id, kind="intent")):  # Its calls look as if made now.
        finished.note(f"Nothing was run: this is the record of {earlier.label}, which had ended.")
    if options.model and str(project.providers.resolve(options.model, model)) != model:
        finished.warn(
            f"run {earlier.label} has finished, on {model}; another model needs another name"
        )
    return finished


def _follow_finished(project: Project, record: RunRecord, options: Options, after: int) -> Follower:
    if record.status == "completed" and options.output:
        _adjust(project, record, Options(output=options.output))
        collect_output(project, record)
        record.outcome.output = None
    finished = Follower(project.journal, record, after)
    if changed := _changed(project, record):
        remedy = Remedy("resume", record.label, record.outcome.allow, reload=True)
        ending = "error" if record.status == "failed" else "result"
        finished.warn(
            f"{changed}, so its {ending} is that of the old text",
            f"; to use the new one: {remedy.command}",
        )
    return finished


def _changed(project: Project, record: RunRecord) -> str | None:
    if files := reload.changed_files(project, record):
        return f"{' and '.join(files)} changed after this run {record.status}"
    return None


def forked(
    project: Project,
    parent: RunRecord,
    fork: Fork,
    options: Options,
    initial: InitialInput,
    changes: kept_changes.KeptChanges,
) -> new_run.NewRun:
    """Prepare a new run that shares the log of `parent` up to just before one of its messages."""
    new_run.check_name(fork.name)
    log = RunLog(parent.id, project.journal.entries(parent.id))
    plan = plan_fork(parent, log, fork.at, fork.bookmark)
    kept = [entry for entry in plan.kept.entries if _is_inherited(entry, fork.at)]
    fingerprint = new_run.fingerprint(parent.id, fork.at, initial.messages)
    carried = parent.spent if fork.carries_spending else Spending()
    record = replace(
        parent,
        id=new_run.run_id(fork.key),
        name=fork.name,
        settings=replace(parent.settings, fingerprint=fingerprint, output=None, queued=False),
        started=now(),
        updated=now(),
        status="running",
        spent=carried,
        carried=carried,
        title=parent.title if fork.at > 1 else "",
        parent=parent.id,
        outcome=Outcome(),
    )
    if parent.settings.queued:
        queueing.adopt(project, record, log)
    if options.queue:
        queueing.assign(project, record, _agent_here(project, parent, must_exist=False))
    _adjust(project, record, options)
    kept += new_run.as_entries(project, new_run.opening_of(initial), after=kept[-1].seq)

    def set_up() -> None:
        _rebuild_stores(project, record, kept)
        _keep_snapshots(project, parent, record, kept)
        kept_changes.save(project.run_folder(record), changes)

    return new_run.NewRun(record, kept, {}, set_up=set_up)


def _adjust(project: Project, record: RunRecord, options: Options) -> None:
    """Apply the flags of a resume or a fork."""
    settings, before, providers = record.settings, record.settings.model, project.providers
    if options.model:
        settings.model = str(providers.resolve(options.model, before))
    elif before is None:
        settings.model = project.config.model or providers.default_model()
    settings.roles = settings.roles | new_run.resolved(providers, options.roles, settings.model)
    settings.budget = options.budget or settings.budget
    settings.sandbox |= options.sandbox
    if options.store:
        settings.store = str(options.store.resolve())
    if options.output:
        if not settings.output_name:
            raise WorkshopError(f"{record.agent} declares no output file")
        settings.output = str(options.output.resolve())
    if before and before != settings.model:
        settings.replaced = [*settings.replaced, before]


def _rebuild_stores(project: Project, record: RunRecord, entries: Sequence[Entry]) -> None:
    """Make again, in the fork's own folders, each change to a store that belongs to the run."""
    log = RunLog(record.id, entries)
    for answer in log.of("answer"):
        request = log.requests[answer.request]
        key = request.args.get("store", record.settings.store)
        is_store_change = request.reach is Reach.STORE and request.category is Category.CHANGE
        if is_store_change and key.startswith("run/") and "error" not in answer.data():
            try:
                project.store(record, key).perform(request.args)
            except Failure as error:
                raise WorkshopError(f"can't rebuild the store for the fork: {error}") from None


def _keep_snapshots(
    project: Project, parent: RunRecord, record: RunRecord, entries: Sequence[Entry]
) -> None:
    """Make the fork's snapshots outlast its parent. Any that are gone don't stop the fork."""
    data = project.config.data
    snapshots = {Snapshot.of(entry).id for entry in entries if entry.kind == "snapshot"} - {""}
    with contextlib.suppress(WorkshopError, OSError):
        Copies(data, record).inherit(Copies(data, parent))
        if snapshots:
            Repository(data, record).keep(snapshots)


def _is_inherited(entry: Entry, at: int) -> bool:
    if entry.kind == "snapshot":  # After a reload, those of later turns come before the cut too.
        return Snapshot.of(entry).turn < at
    if entry.kind == "change":
        return FileChange.of(entry).turn < at
    is_end = entry.kind == "note" and entry.data()["kind"] == "run_finished"
    return not (is_end or entry.kind == "bookmark")
