"""Going on from a recorded run: resuming it, repeating its start, or forking it."""

from collections.abc import Sequence

from msgspec.structs import replace

from workshop.engine import new_run
from workshop.engine.follower import Follower
from workshop.errors import Code, Failure, WorkshopError
from workshop.journal import Entry
from workshop.launch import Fork, Opening, Options
from workshop.records import Outcome, RunRecord
from workshop.runtime.attachments import InitialInput
from workshop.runtime.local_run import LocalRun
from workshop.runtime.output import collect_output
from workshop.runtime.project import Project
from workshop.runtime.recorder import now
from workshop.runtime.requests import Nature
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan, fork_point, resume_point


def can_resume(record: RunRecord, log: RunLog) -> bool:
    point = resume_point(record, log, has_text=False, has_input=True)
    return record.status != "running" and point is not None


def resume(
    project: Project, found: RunRecord, options: Options, initial: InitialInput
) -> LocalRun | Follower:
    lock = project.journal.own(found.id, found.label)
    try:
        record = project.journal.find(found.id)  # as its last owner left it
        if record.status == "running":
            record.status = "interrupted"
        log = RunLog(record.id, project.journal.entries(record.id, superseded=True))
        if cut := resume_point(record, log, bool(initial.messages), options.has_input):
            if initial.messages and not record.settings.takes_input:
                raise WorkshopError(
                    f"{record.agent} never asks for input; resume it with no text, "
                    "and then type to steer it"
                )
            plan = Plan.read(log, cut)
            _adjust(project, record, options)
            run = LocalRun(project, record, lock, plan, options)
            run.open_with(replace(initial, messages=[*plan.unread_opening(), *initial.messages]))
            for text in plan.untaken():
                run.warn(f"the agent never got this, so send it again if you want it: {text}")
            return run
    except BaseException:
        lock.release()
        raise
    lock.release()
    if initial.messages:
        advice = f"workshop fork {record.label} --at N" if log.inputs else "a new run"
        raise WorkshopError(
            f"run {record.label} has ended and takes no more input; try {advice}",
            code=Code.RUN_HAS_ENDED,
        )
    return _told_again(project, record, options, after=log.entries[-1].seq)


def repeat(project: Project, earlier: RunRecord, options: Options) -> LocalRun | Follower:
    """The same launch again: the run goes on if it was cut short, and else is told again."""
    if earlier.status not in ("completed", "failed") or earlier.outcome.paused:
        return resume(project, earlier, options, InitialInput.of(Opening(), 0, False))
    finished, model = _told_again(project, earlier, options, after=0), earlier.settings.model
    if options.model and str(project.providers.resolve(options.model, model)) != model:
        finished.warn(
            f"run {earlier.label} has finished, on {model}; another model needs another name"
        )
    return finished


def _told_again(project: Project, record: RunRecord, options: Options, after: int) -> Follower:
    if record.status == "completed" and options.output:
        _adjust(project, record, Options(output=options.output))
        collect_output(project, record)
        record.outcome.output = None
    return Follower(project.journal, record, after)


def forked(
    project: Project, parent: RunRecord, fork: Fork, options: Options, initial: InitialInput
) -> new_run.NewRun:
    """A new run that is `parent` up to just before one of its messages."""
    new_run.check_name(fork.name)
    log = RunLog(parent.id, project.journal.entries(parent.id))
    plan = Plan.read(log, fork_point(parent, log, fork.at))
    kept = [entry for entry in plan.kept if not _is_finish(entry)]
    fingerprint = new_run.fingerprint(parent.id, fork.at, initial.messages)
    record = replace(
        parent,
        id=new_run.run_id(fork.key),
        name=fork.name,
        settings=replace(parent.settings, fingerprint=fingerprint, output=None),
        started=now(),
        updated=now(),
        status="running",
        tokens=0,
        title=parent.title if fork.at > 1 else "",
        parent=parent.id,
        outcome=Outcome(),
    )
    _adjust(project, record, options)
    kept += new_run.as_entries(project, new_run.opening_of(initial), after=kept[-1].seq)
    return new_run.NewRun(record, kept, set_up=lambda: _rebuild_stores(project, record, kept))


def _adjust(project: Project, record: RunRecord, options: Options) -> None:
    """Apply the flags of a resume or a fork."""
    settings, before, providers = record.settings, record.settings.model, project.providers
    if options.model:
        settings.model = str(providers.resolve(options.model, before))
    elif before is None:
        settings.model = project.config.model or providers.default_model()
    settings.roles = settings.roles | new_run.resolved(providers, options.roles, settings.model)
    settings.budget = options.budget or settings.budget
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
        is_store_change = request.kind.is_immediate and request.nature is Nature.CHANGES
        if is_store_change and key.startswith("run/") and "error" not in answer.data():
            try:
                project.store(record, key).perform(request.args)
            except Failure as error:
                raise WorkshopError(f"can't rebuild the store for the fork: {error}") from None


def _is_finish(entry: Entry) -> bool:
    return entry.kind == "note" and entry.data()["kind"] == "run_finished"
