"""Starting, resuming and forking runs."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from workshop.config import Config, load
from workshop.errors import Failure, WorkshopError
from workshop.journal import Entry, Journal, RunRecord
from workshop.runtime import drafts, prepare
from workshop.runtime.attachments import Mail
from workshop.runtime.finished import FinishedRun
from workshop.runtime.launch import Fork, Launch, Opening, Options, Resume, Start
from workshop.runtime.output import collect_output
from workshop.runtime.past import Past, fork_point, inputs, resume_point
from workshop.runtime.recorder import now
from workshop.runtime.resources import Resources
from workshop.runtime.run import Run
from workshop.runtime.store import CHANGES
from workshop.tools import worktrees

NOTHING = Opening()


class Host(Resources):
    async def open(self, launch: Launch, options: Options, opening: Opening) -> Run | FinishedRun:
        match launch:
            case Start():
                return await self._start_once(launch, options, opening)
            case Resume():
                return self.resume(launch.run, options, opening)
            case Fork(name=str(name)) if self.journal.named(name):
                parent, mail = self.journal.find(launch.run), self._mail(opening, options)
                return self._again(
                    name, drafts.fingerprint(parent.id, launch.at, mail.messages), options
                )
            case Fork():
                return self.fork(launch.run, launch.at, options, opening, launch.name, launch.id)

    async def start(self, start: Start, options: Options, opening: Opening = NOTHING) -> Run:
        """A new run. Its name, if it has one, must be free."""
        mail = self._mail(opening, options)
        draft = await drafts.draft(self, start, options, mail)
        if run := self._create(draft, options, mail):
            return run
        raise _name_taken(start.name)

    async def _start_once(
        self, start: Start, options: Options, opening: Opening
    ) -> Run | FinishedRun:
        """A new run, or the one that the same start has already made under its name."""
        mail = self._mail(opening, options)
        draft = await drafts.draft(self, start, options, mail)
        if run := self._create(draft, options, mail):
            return run
        return self._again(draft.record.label, draft.record.settings.fingerprint, options)

    def _again(self, name: str, fingerprint: str, options: Options) -> Run | FinishedRun:
        earlier = self.journal.find(name)
        if earlier.settings.fingerprint != fingerprint:
            raise _name_taken(name)
        if earlier.status not in ("completed", "failed") or earlier.outcome.get("paused"):
            return self.resume(earlier.id, options)
        finished = self._finished(earlier, self.journal.entries(earlier.id), options, retell=True)
        model = earlier.settings.model
        if options.model and str(self.providers.resolve(options.model, model)) != model:
            finished.warn(f"run {name} has finished, on {model}; another model needs another name")
        return finished

    async def restart(self, record: RunRecord, options: Options) -> Run:
        """A new run of the same agent's file as it is now, with the same arguments."""
        start = next(entry for entry in self.journal.entries(record.id) if entry.kind == "start")
        program = start.data()["program"]
        path = record.settings.path
        again = Start(
            record.agent if self.catalog.lists(Path(path).parent) else path,
            is_path_allowed=True,
            args=prepare.given_args(program)[0],
            input=program.get("input", {}).get("text"),
        )
        own_roles = dict(record.settings.roles.items() - self.config.roles.items())
        model = options.model or record.settings.model
        given = Path(record.settings.store)  # only that of --store is absolute
        store = options.store or (given if given.is_absolute() else None)
        return await self.start(again, replace(options, model=model, roles=own_roles, store=store))

    def resume(
        self, reference: str, options: Options, opening: Opening = NOTHING
    ) -> Run | FinishedRun:
        mail = self._mail(opening, options)
        found = self.journal.find(reference)
        lock = self.journal.own(found.id, found.label)
        try:
            record = self.journal.find(found.id)  # as its last owner left it
            if record.status == "running":
                record.status = "interrupted"
            entries = self.journal.entries(record.id, superseded=True)
            has_input = options.attended or options.more_input
            if cut := resume_point(record, entries, bool(mail.messages), has_input):
                if mail.messages and not record.settings.takes_input:
                    raise WorkshopError(
                        f"{record.agent} never asks for input; resume it with no text, "
                        "and then type to steer it"
                    )
                past = Past.read(entries, cut)
                self._adjust(record, options)
                run = Run(self, record, lock, past, options)
                run.open_with(replace(mail, messages=[*past.unread_opening(), *mail.messages]))
                for text in past.untaken():
                    run.warn(f"the agent never got this, so send it again if you want it: {text}")
                return run
        except BaseException:
            lock.release()
            raise
        lock.release()
        if mail.messages:
            advice = f"workshop fork {record.label} --at N" if inputs(entries) else "a new run"
            raise WorkshopError(
                f"run {record.label} has ended and takes no more input; try {advice}"
            )
        return self._finished(record, entries, options, retell=False)

    def fork(
        self,
        reference: str,
        at: int,
        options: Options,
        opening: Opening = NOTHING,
        name: str | None = None,
        new_id: str | None = None,
    ) -> Run:
        """A new run that is this one up to just before its `at`th message."""
        drafts.check_name(name)
        mail = self._mail(opening, options)
        parent = self.journal.find(reference)
        entries = self.journal.entries(parent.id)
        cut = fork_point(parent, entries, at)
        kept = [entry for entry in Past.read(entries, cut).kept if not _is_finish(entry)]
        record = replace(
            parent,
            id=new_id or drafts.new_id(),
            name=name,
            settings=replace(
                parent.settings,
                fingerprint=drafts.fingerprint(parent.id, at, mail.messages),
                output=None,
            ),
            started=now(),
            updated=now(),
            status="running",
            tokens=0,
            title=parent.title if at > 1 else "",
            parent=parent.id,
            outcome={},
        )
        self._adjust(record, options)
        kept += drafts.as_entries(self, drafts.opening_of(mail), after=kept[-1].seq)
        if not self.run_folder(record).exists():  # else this id is taken, as we are about to hear
            self._rebuild_stores(record, kept)
        if run := self._create(drafts.Draft(record, kept, []), options, mail):
            return run
        raise _name_taken(record.label)

    async def forget(self, reference: str) -> RunRecord:
        record = self.journal.find(reference)
        lock = self.journal.own(record.id, record.label)
        try:
            await worktrees.check_removable(self.worktrees_folder(record))
            self.journal.forget(record)
            await worktrees.remove_all(Path(record.workspace), self.worktrees_folder(record))
            shutil.rmtree(self.run_folder(record), ignore_errors=True)
        finally:
            lock.release()
        return record

    def _mail(self, opening: Opening, options: Options) -> Mail:
        more_may_come = options.attended or options.more_input
        return Mail.of(opening, self.config.limits.text_bytes, more_may_come)

    def _create(self, draft: drafts.Draft, options: Options, mail: Mail) -> Run | None:
        """None if the name is taken."""
        lock = self.journal.own(draft.record.id, draft.record.label)
        if not self.journal.create(draft.record, draft.entries):
            lock.release()
            return None
        run = Run(self, draft.record, lock, Past.read(draft.entries), options)
        run.open_with(mail, is_recorded=True)
        for warning in draft.warnings:
            run.warn(warning)
        return run

    def _finished(
        self, record: RunRecord, entries: Sequence[Entry], options: Options, *, retell: bool
    ) -> FinishedRun:
        if record.status == "completed" and options.output:
            self._adjust(record, Options(output=options.output))
            collect_output(self, record)
        events = [entry for entry in entries if entry.is_event and not entry.superseded]
        earlier = [entry for entry in events[:-1] if retell and not _is_finish(entry)]
        end = events[-1].event(record.id) | ({"output": None} if options.output else {})
        return FinishedRun(record, [*(entry.event(record.id) for entry in earlier), end])

    def _adjust(self, record: RunRecord, options: Options) -> None:
        """Apply the flags of a resume or a fork."""
        settings, before = record.settings, record.settings.model
        if options.model:
            settings.model = str(self.providers.resolve(options.model, before))
        elif before is None:
            settings.model = self.config.model or self.providers.default_model()
        settings.roles = settings.roles | drafts.resolved(
            self.providers, options.roles, settings.model
        )
        settings.budget = options.budget or settings.budget
        if options.store:
            settings.store = str(options.store.resolve())
        if options.output:
            if not settings.output_name:
                raise WorkshopError(f"{record.agent} declares no output file")
            settings.output = str(options.output.resolve())
        if before and before != settings.model:
            settings.replaced = [*settings.replaced, before]

    def _rebuild_stores(self, record: RunRecord, entries: Sequence[Entry]) -> None:
        """Make again, in the fork's own folders, each change to a store that belongs to the run."""
        asked = {entry.request: entry for entry in entries if entry.kind == "request"}
        for answer in (entry for entry in entries if entry.kind == "answer"):
            request = asked[answer.request].data()
            args = request["args"]
            is_change = request["op"] == "store" and args["action"] in CHANGES
            is_own = is_change and args.get("store", record.settings.store).startswith("run/")
            if is_own and "error" not in answer.data():
                try:
                    self.store(record, args.get("store")).perform(args)
                except Failure as error:
                    raise WorkshopError(f"can't rebuild the store for the fork: {error}") from None


def config_for(launch: Launch, here: Config) -> Config:
    """A run that goes on has the settings of the folder that it started in."""
    if isinstance(launch, Start):
        return here
    with contextlib.closing(Journal(here.data)) as journal:
        workspace = Path(journal.find(launch.run).workspace)
    return load(workspace) if workspace != here.workspace and workspace.is_dir() else here


def _name_taken(name: str | None) -> WorkshopError:
    return WorkshopError(
        f"the name {name} belongs to a different run; pick another, or: workshop forget {name}"
    )


def _is_finish(entry: Entry) -> bool:
    return entry.kind == "note" and entry.data()["kind"] == "run_finished"
