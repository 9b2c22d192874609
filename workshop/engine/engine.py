"""Starts, resumes, forks and follows runs, each with the settings of its own folder."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

from msgspec.structs import replace

from workshop import tracing
from workshop.agentfile import programs
from workshop.config.mcp_servers import NO_LENT_SERVERS, LentServers
from workshop.engine import follower, new_run, queueing
from workshop.engine.archive import Archive, no_batch, not_compared
from workshop.engine.follower import Follower
from workshop.engine.run import Run
from workshop.events import Wait
from workshop.runtime.local_run import LocalRun
from workshop.runtime.messages import InitialInput
from workshop.runtime.project import Project
from workshop.types.errors import CANCELLED, Code, Remedy, WorkshopError, ignoring
from workshop.types.options import (
    BatchStart,
    CompareStart,
    Fork,
    Launch,
    Opening,
    Options,
    Post,
    Resume,
    Start,
)
from workshop.types.records import RunRecord
from workshop.util.text import Decoder

NO_OPENING = Opening()
_RIVAL_SECONDS = 0.05
_LEAVING_SECONDS = 0.25


class OpenBatch(Protocol):
    """What the engine needs of a batch in this process, to stop it together with its runs."""

    def leave(self, exit_code: int, grace: float) -> None: ...

    async def stopped(self) -> None: ...


class Engine(Archive):
    def __init__(self, folder: Path | None = None, lent: LentServers = NO_LENT_SERVERS) -> None:
        super().__init__(folder, lent)
        self._runs: set[Run] = set()  # that this engine holds and that have not finished
        self.open_batches: WeakSet[OpenBatch] = WeakSet()
        self.on_interrupt: list[Callable[[int], object]] = []

    async def has_sandbox(self) -> bool:
        """Say whether the sandbox's walls hold on this machine."""
        from workshop.tools.shell.process import probe

        return await probe() is None

    # Starting runs

    async def open(self, launch: Launch, options: Options, opening: Opening = NO_OPENING) -> Run:
        """Start, resume or fork a run in this process, or raise what keeps it from starting."""
        if earlier := self._keyed(launch):
            return self.attach(earlier.id)
        parent = (
            None if isinstance(launch, Start) else no_batch(not_compared(self.find(launch.run)))
        )
        moved_to = launch.moved_to if isinstance(launch, Resume) else None
        if self._answers_a_queued_run(launch):
            options = replace(options, queue=True, attended=False)
        # The folder of a queued run is that of some worker, and means nothing here.
        has_folder = parent and not (parent.settings.queued or options.on_worker)
        folder = moved_to or (parent.workspace if parent and has_folder else None)
        project = self.project(str(folder) if folder else None)
        return await self._open_in(project, launch, options, opening)

    async def _open_in(
        self, project: Project, launch: Launch, options: Options, opening: Opening
    ) -> Run:
        if options.queue:
            queueing.check(project, options)
        limit, decoder = project.config.limits.text_bytes, Decoder(options.encoding)
        initial = InitialInput.of(
            opening, limit, options.has_input, decoder, project.config.workspace
        )
        if isinstance(launch, Start):
            new = await new_run.started(project, launch, options, initial)
        else:
            from workshop.engine import resume  # A first run has no use for all of this.

            if isinstance(launch, Resume):
                return self.hold(await resume.resume(project, launch, options, initial))
            parent = self.find(launch.run)
            # A bookmark's fork answers a client, which has the conversation in its own hands.
            kept = {} if launch.bookmark else await self._kept_changes(parent, launch.at)
            new = resume.forked(project, parent, launch, options, initial, kept)
        return await self._create_once(project, new, options, initial)

    async def _create_once(
        self, project: Project, new: new_run.NewRun, options: Options, initial: InitialInput
    ) -> Run:
        """Create the run, or resume the one that the same launch has made before.

        A launch is known again by its name or by its key, and the journal lets only one have it.
        """
        if created := await new_run.create(project, new, options, initial):
            return self.hold(created)
        if keyed := self._journal.with_id(new.record.id):
            return self.attach(keyed.id)
        earlier = self.find(new.record.label)
        if earlier.settings.fingerprint != new.record.settings.fingerprint:
            raise WorkshopError(
                f"the name {earlier.label} belongs to a different run, so pick another or erase it",
                code=Code.NAME_TAKEN,
                remedy=Remedy("forget", earlier.label),
            )
        from workshop.engine import resume

        return self.hold(await resume.repeat(project, earlier, options))

    async def detach(self, launch: Launch, options: Options, opening: Opening = NO_OPENING) -> Run:
        """Open a run in a process of its own, which outlives this one."""
        if options.queue or self._answers_a_queued_run(launch):
            return await self.open(launch, options, opening)
        if options.tools:
            raise WorkshopError("a detached run can't call this process's functions")
        if earlier := self._keyed(launch):
            return self.attach(earlier.id)
        try:
            return await self._spawn(self.home, launch, options, opening)
        except WorkshopError as error:
            if error.code is Code.RUN_IS_LIVE and _key_of(launch):
                await asyncio.sleep(_RIVAL_SECONDS)  # Another process is recording this launch.
                return await self.detach(launch, options, opening)
            raise

    async def restart(self, record: RunRecord, options: Options, *, detached: bool = False) -> Run:
        """Start a new run with the same arguments and mode, from the agent's file as it is now."""
        project, settings = self.project(record.workspace), self.find(record.id).settings
        program = self.log(record).start["program"]
        again = Start(
            record.agent if project.catalog.lists(Path(settings.path).parent) else settings.path,
            is_path_allowed=True,
            args=programs.given_args(program)[0],
            input=program.get("input", {}).get("text"),
            user=settings.user,
        )
        given = Path(settings.store)  # Only the folder of --store is absolute.
        options = replace(
            options,
            model=options.model or settings.model,
            roles=dict(settings.roles.items() - project.config.roles.items()),
            store=options.store or (given if given.is_absolute() else None),
            sandbox=options.sandbox or settings.sandbox,
            accepts_edits=settings.accepts_edits,
        )
        open_run = self._spawn if detached else self._open_in
        return await open_run(project, again, options, NO_OPENING)

    async def _spawn(
        self, project: Project, launch: Launch, options: Options, opening: Opening
    ) -> Run:
        options = replace(options, leaves_when_idle=True)
        return self.attach(await follower.spawn(launch, options, opening, project.config.workspace))

    async def detach_batch(
        self, launch: BatchStart | CompareStart | Resume, options: Options
    ) -> RunRecord:
        """Open a batch or a comparison in a process of its own, which runs the rows."""
        return self.find(await follower.spawn(launch, options, None, self.config.workspace))

    # Runs in any process

    def attach(self, reference: str, *, after: int = 0) -> Run:
        """Follow a run in any process, from the first event after the seq `after`."""
        return Run(Follower(self._journal, self.find(reference), after), self._journal)

    async def post(self, reference: str, post: Post) -> None:
        """Post to a run, and raise if it refuses or has ended. One that waits gets a process."""
        with ignoring(Code.RUN_HAS_ENDED):
            return await self._deliver(self.find(reference), post)
        await asyncio.sleep(_LEAVING_SECONDS)  # It may have been giving up its process.
        await self._deliver(self.find(reference), post)

    async def _deliver(self, record: RunRecord, post: Post) -> None:
        if record.status == "waiting":
            if post.kind in ("answer", "approval"):
                answer = Resume(record.id, answer=post.text, answer_to=post.name)
                if record.is_batch:
                    await self.detach_batch(answer, Options())
                else:
                    await self.detach(answer, Options(attended=record.outcome.attended))
                return
            await self.wake(record, attended=True)
        await follower.send(self._journal, record, post)

    async def wake(self, record: RunRecord, *, attended: bool) -> None:
        """Give a waiting run a process of its own, unless it is for the workers to wake."""
        if record.settings.queued:
            return
        with ignoring(Code.RUN_IS_LIVE):  # Someone else may be first.
            await self.detach(Resume(record.id), Options(attended=attended))

    async def cancel(self, reference: str) -> RunRecord:
        """Cancel a run. A batch's waiting rows are cancelled too, so that none of them wakes."""
        record = await follower.cancel(self._journal, self.find(reference))
        if record.is_batch:
            for row in self.runs(batch=record.id, status="waiting"):
                await follower.cancel(self._journal, row)
        return record

    async def waits_of(self, record: RunRecord) -> list[Wait]:
        """Return what a run wants of a person, whether or not it has a process."""
        return await follower.waits_of(self._journal, record)

    # Ending

    @property
    def calls_under_way(self) -> list[str]:
        """The tools that this process's runs are in, with one name for each call."""
        states = (run.state for run in self._runs if run.is_local and not run.state.finished)
        return [call.started.alias for state in states for call in state.calls.values()]

    def interrupt(self, exit_code: int, grace: float = 0) -> None:
        """Leave every run of this process as a crash would, but with its children ended.

        Side effects that are under way get `grace` seconds to finish.
        """
        for batch in self.open_batches:
            batch.leave(exit_code, grace)
        for run in list(self._runs):
            run.leave(exit_code, grace)
        for callback in list(self.on_interrupt):
            callback(exit_code)

    async def runs_finished(self) -> None:
        await asyncio.gather(*(run.finish() for run in self._runs), return_exceptions=True)

    async def close(self, exit_code: int = CANCELLED) -> None:
        """Runs that are still under way are interrupted, and can be resumed."""
        self.interrupt(exit_code)
        await self.runs_finished()
        await asyncio.gather(*(batch.stopped() for batch in self.open_batches))
        for project in self.home.family:
            await project.close()
        self._journal.close()

    def hold(self, source: LocalRun | Follower) -> Run:
        if isinstance(source, LocalRun):  # Only the process that does the work traces it.
            tracing.follow(source)
        run = Run(source, self._journal, on_finished=self._runs.discard)
        self._runs.add(run)
        return run

    def _answers_a_queued_run(self, launch: Launch) -> bool:
        if isinstance(launch, Resume) and launch.answer is not None:
            return self.find(launch.run).settings.queued
        return False

    def _keyed(self, launch: Launch) -> RunRecord | None:
        key = _key_of(launch)
        return self._journal.with_id(new_run.run_id(key)) if key else None


def _key_of(launch: Launch) -> str | None:
    return launch.key if isinstance(launch, Start | Fork) else None
