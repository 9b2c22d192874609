"""The part of the engine that starts no run: it reads the settings, the journal and the files."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from workshop import config
from workshop.agentfile import Catalog, programs
from workshop.config.mcp_servers import LentServers
from workshop.engine import new_run
from workshop.events import Event, Reused
from workshop.journal import open_journal
from workshop.journal.entries import Recording
from workshop.providers import Providers
from workshop.runtime import kept_changes
from workshop.runtime.project import Project
from workshop.runtime.resume.log import RunLog
from workshop.tools.base import Tool
from workshop.tools.mcp.servers import Servers
from workshop.types.changes import Change, FileRestore, Restored, RestorePlan
from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.messages import Json
from workshop.types.records import Bookmark, RunRecord
from workshop.util.processes import Child
from workshop.util.text import visible_line
from workshop.util.threads import on_thread

if TYPE_CHECKING:
    from workshop.engine.undo import Undo


class CommandOutput(Struct, frozen=True):
    text: str  # cut as a tool's output is, and with no key in it
    exit_code: int | None  # None if it was stopped


class Workspace:
    """What the operator does in a run's folder by hand, in which the run takes no part."""

    def __init__(self, project: Project, record: RunRecord) -> None:
        self.folder = Path(record.workspace)
        self.scratch = project.run_folder(record) / "output"  # It is erased with the run.
        self.secrets = project.secrets

    def paths(self) -> Iterator[str]:
        """Yield what git would not ignore, relative to the folder. A folder ends in a slash."""
        from workshop.tools.files.scanner import Walk

        top = str(self.folder)
        prefix = len(os.path.join(top, ""))
        for entry in Walk(top, top, include_ignored=False).entries():
            yield entry.path[prefix:] + "/" * entry.is_dir(follow_symlinks=False)

    async def run(
        self, command: str, show: Callable[[str], None], stop: asyncio.Event
    ) -> CommandOutput:
        """Run a command with no approval, sandbox or time limit. `show` gets output as it comes."""
        from workshop.tools.base import Result
        from workshop.tools.cutting import for_model
        from workshop.tools.shell.capture import Capture
        from workshop.tools.shell.process import start

        if "\0" in command:
            raise WorkshopError("a command can't hold a NUL character")
        capture = Capture(self, show)
        child = Child(take=capture.add)
        try:
            await start(child, command, self.folder, dict(os.environ))
        except OSError as error:
            raise WorkshopError(f"can't run a command in {self.folder}: {error.strerror}") from None
        stopping = asyncio.ensure_future(stop.wait())
        try:
            await asyncio.wait([child.exited, stopping], return_when=asyncio.FIRST_COMPLETED)
            code = child.code
        finally:
            stopping.cancel()
            await child.stop()
        return CommandOutput(for_model(Result("", view=capture.finish().view), self), code)


class Archive:
    def __init__(self, folder: Path | None, lent: LentServers) -> None:
        loaded = lent.added_to(config.load(folder))
        self._journal = open_journal(loaded)
        self.home = Project(loaded, self._journal, lent=lent)

    # What there is in this engine's own folder

    @property
    def config(self) -> config.Config:
        return self.home.config

    @property
    def catalog(self) -> Catalog:
        return self.home.catalog

    @property
    def providers(self) -> Providers:
        return self.home.providers

    @property
    def servers(self) -> Servers:
        return self.home.toolbox.servers

    @property
    def is_shared(self) -> bool:
        """Whether the journal is one that several machines use."""
        return not self._journal.is_local

    async def tools(self) -> tuple[list[Tool], list[str]]:
        """Return every tool that loads, and the reasons why the others don't."""
        return await self.home.toolbox.everything()

    def refresh(self) -> None:
        """Read the settings again, as each launch does."""
        self.project(None)

    def save_server(self, name: str, address: str) -> str:
        """Save the address of a server that the user runs, and return its name as a provider."""
        name = name.strip().lower()
        if self.providers.is_vendor(name):
            raise WorkshopError(f"{name} is a built-in provider; give your server another name")
        config.save_address(self.config, name, address)
        self.refresh()
        return name

    def project(self, workspace: str | None) -> Project:
        project = self.home.afresh(Path(workspace) if workspace else None)
        if project.config.workspace == self.config.workspace:
            self.home = project
        return project

    # What is recorded

    def find(self, reference: str) -> RunRecord:
        """Return the run that has this name, or whose id starts with it."""
        return self._journal.find(reference)

    def runs(self, words: str = "", **filters: Any) -> list[RunRecord]:
        """List runs, the latest first. `Journal.runs` describes the filters."""
        return self._journal.runs(words, **filters)

    def branches(self, record: RunRecord) -> list[RunRecord]:
        """List the run and the other branches of its conversation, the oldest first."""
        return self._journal.branches(record)

    def batches(self) -> list[RunRecord]:
        return self._journal.batches()

    def rows(
        self, batch: RunRecord, *, status: str | None, skip: int, limit: int
    ) -> list[RunRecord]:
        """Return a page of a batch's runs, in the order in which they began."""
        return self._journal.page_of_rows(batch.id, status, skip, limit)

    def bookmarks(self, name: str, *, limit: int, run: str | None = None) -> list[Bookmark]:
        """Return the places that `Run.bookmark` has given this name, the newest run's first."""
        return self._journal.bookmarks(name, limit=limit, run=run)

    def log(self, record: RunRecord) -> RunLog:
        return RunLog(no_batch(record).id, self._journal.entries(record.id, superseded=True))

    def parent_logs(self, record: RunRecord) -> Iterator[RunLog]:
        """Yield the logs of the runs that this one was forked from, the nearest first."""
        while record.parent and (parent := self._journal.with_id(record.parent)):
            yield self.log(record := parent)

    def unread_messages(self, record: RunRecord) -> list[str]:
        """Return the messages that came with a resume, and that the agent has yet to ask for."""
        resumes = self._journal.entries(record.id, kind="opening")[1:]
        if not (record.settings.takes_input and resumes and resumes[-1].data()["messages"]):
            return []
        return RunLog(record.id, self._journal.entries(record.id)).unread_opening()

    def latest_events(self, record: RunRecord, *, before: int | None, limit: int) -> list[Event]:
        """Return the events before a seq, the latest first."""
        before = before or self._journal.last_seq(record.id) + 1
        entries = self._journal.latest_events(record.id, before=before, limit=limit)
        return [entry.event(record.id) for entry in entries]

    def program(self, record: RunRecord) -> Json:
        """Return the program that the run was started with, including its args and input file."""
        log = RunLog(no_batch(record).id, self._journal.entries(record.id, kind="start"))
        return dict(log.start["program"])

    def sources(self, record: RunRecord) -> list[Json]:
        """Return the run's copies of its files. Sub-agents have `name`, and modules `module`."""
        return [entry.data() for entry in self._journal.entries(record.id, kind="source")]

    def pictures(self, record: RunRecord) -> dict[str, str]:
        """Return the run's pictures as `data:` URLs, by the hash in their markers."""
        return RunLog(record.id, self._journal.entries(record.id, kind="image")).images

    def events_with(self, record: RunRecord, text: str, *, limit: int) -> list[Event]:
        """Return the first events that may mention `text`, in any of their fields."""
        entries = self._journal.events_with(record.id, text, limit=limit)
        return [entry.event(record.id) for entry in entries]

    def recording(self, record: RunRecord) -> Recording:
        return self._journal.recording(no_batch(record))

    def can_resume(self, record: RunRecord) -> bool:
        from workshop.engine import resume

        return resume.can_resume(record, RunLog.for_resume(self._journal, record.id))

    def reusable(self, record: RunRecord) -> Reused:
        """Count the work that a resume would not do again, unless an edit changes what it asks."""
        from workshop.runtime.resume.plan import reusable

        return reusable(record, RunLog.for_resume(self._journal, record.id))

    def waiting(self) -> list[RunRecord]:
        """List the runs that wait, with no process, for an answer or for a sleep to end."""
        return self._journal.waiting()

    def changed_files(self, record: RunRecord) -> list[str]:
        """List the run's agent files that have been edited, and that a reload would take."""
        from workshop.runtime.resume import reload

        return reload.changed_files(self.project(record.workspace), record)

    def workspace(self, record: RunRecord) -> Workspace:
        return Workspace(self.home, record)

    def rename(self, record: RunRecord, name: str) -> None:
        new_run.check_name(name)
        if not self._journal.rename(record, name):
            raise WorkshopError(f"another run is named {name}; pick another", code=Code.NAME_TAKEN)

    def store_folder(self, record: RunRecord) -> Path:
        return self.home.store_folder(record)

    def output(self, record: RunRecord) -> str | None:
        return self.home.output(record)

    async def replay(
        self, source: Path | str, agent: str | None = None, *, loose: bool = False
    ) -> int:
        """Check an agent against a run or an exported file, and count the requests that match."""
        from workshop.runtime.replay import replay

        if isinstance(source, Path):
            recording = Recording.read(source)
        else:
            recording = self.recording(self.find(source))
        today = programs.load(self.catalog.find(agent, paths=True)) if agent else None
        catalog = self.catalog if agent else None
        heap_bytes = self.config.limits.lua_heap_bytes
        return await replay(recording, today, heap_bytes, catalog, loose=loose)

    # The files that a run's turns changed

    def changing_turns(self, record: RunRecord) -> list[int]:
        """List the messages whose turns may have changed files."""
        from workshop.engine.turn_changes import changing_turns

        return changing_turns(self._journal, record)

    async def changes(self, record: RunRecord, turn: int | None = None) -> list[Change]:
        """Return what one message's turn did to the files, or else what all of the turns did."""
        from workshop.engine.turn_changes import TurnChanges

        turns = TurnChanges(self.home, record, turn or 1, turn)
        return await on_thread(self._undo(record).changes, turns)

    async def plan_restore(self, record: RunRecord, before: int) -> RestorePlan:
        """Plan how to put the files back as they were before that message."""
        from workshop.engine.turn_changes import TurnChanges

        return await on_thread(self._undo(record).plan, TurnChanges(self.home, record, before))

    async def plan_unrestore(self, record: RunRecord) -> RestorePlan:
        """Plan how to undo the last restore that was made for this run."""
        return await on_thread(self._undo(record).plan_unrestore)

    async def restore(self, record: RunRecord, files: Sequence[FileRestore]) -> Restored:
        """Carry out a plan, or a part of one. What undoes it is kept with the run `record`."""
        return await on_thread(self._undo(record).restore, files)

    async def note_kept_changes(self, parent: RunRecord, fork: RunRecord, at: int) -> None:
        """Have a fork's model told what is left of its parent's turns from message `at` on."""
        kept_changes.save(self.home.run_folder(fork), await self._kept_changes(parent, at))

    def note_unrestored(self, record: RunRecord, at: int, names: Sequence[str]) -> None:
        """Have the model told of these files with message `at`."""
        kept = kept_changes.load(folder := self.home.run_folder(record))
        kept.setdefault(at, []).extend(map(visible_line, names))
        kept_changes.save(folder, kept)

    async def _kept_changes(self, parent: RunRecord, at: int) -> kept_changes.KeptChanges:
        plan = RestorePlan()
        with contextlib.suppress(WorkshopError):  # The conversation can still go back.
            if any(turn >= at for turn in self.changing_turns(parent)):
                plan = await self.plan_restore(parent, at)
        names = [*plan.irreversible, *(file.name for file in plan.files)]
        inherited = kept_changes.load(self.home.run_folder(parent))
        return kept_changes.for_fork(inherited, at, list(map(visible_line, names)))

    def _undo(self, record: RunRecord) -> "Undo":
        from workshop.engine.undo import Undo

        return Undo(self.home, record)


def not_compared(record: RunRecord) -> RunRecord:
    if record.settings.baseline:
        raise WorkshopError(f"{record.label} belongs to a comparison; repeat `workshop compare`")
    return record


def no_batch(record: RunRecord) -> RunRecord:
    if record.is_batch:
        raise WorkshopError(
            f"{record.label} is a batch, and this needs one run",
            remedy=Remedy(hint=f"; to list its rows: workshop runs --batch {record.id}"),
        )
    return record
