"""The handle on a run, whether it is in this process, is in another, or has finished."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from os import PathLike, fspath

from workshop.engine import follower
from workshop.engine.follower import Follower
from workshop.events import Event, RunFinished, ToolCallStarted
from workshop.journal import Journal
from workshop.runtime.local_run import LocalRun
from workshop.tools.mcp.servers import Servers
from workshop.types.errors import COMPLETED, FAILED, Code, WorkshopError
from workshop.types.options import Options, Post, answer_text
from workshop.types.records import RunRecord
from workshop.types.results import Result, RunFailed
from workshop.types.state import RunState

GRACE_SECONDS = 25  # Kubernetes kills a process 30 s after its SIGTERM.


class Run:
    """docs/reference/python.md describes the public part. Front ends also use the last methods."""

    def __init__(
        self,
        source: LocalRun | Follower,
        journal: Journal,
        on_finished: Callable[["Run"], None] = lambda run: None,
    ) -> None:
        self._source, self._journal, self._on_finished = source, journal, on_finished
        self._first_seq = source.state.seq
        self._running: asyncio.Future[RunFinished] | None = None
        self._unread: asyncio.Queue[Event | None] | None = None  # None follows the last event
        self._listener_fault: Exception | None = None

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def state(self) -> RunState:
        """How the run stands, as of the latest event."""
        return self._source.state

    async def send(
        self, text: str, *, attach: Iterable[str | PathLike[str]] = (), steer: bool = False
    ) -> None:
        """Send the agent its next message. With `steer`, the turn under way may take it."""
        files = tuple(fspath(file) for file in attach)
        await self._deliver(Post("message" if steer else "queue", text, files=files))

    async def answer(self, answer: str | bool, *, to: str | None = None) -> None:
        """Answer the question or the approval that is open, or the one that `to` names."""
        if self.state.finished:
            label = self.record.label
            raise WorkshopError(f"run {label} is not waiting in any process", code=Code.NOT_WAITING)
        await self._deliver(Post("answer", answer_text(answer), to or ""))

    async def reload(self) -> None:
        """Switch to today's files, as soon as no turn is under way. An event tells how it went."""
        await self._deliver(Post("reload"))

    async def stop(self) -> None:
        """Stop the turn under way. A conversation then waits for its next message."""
        await self._deliver(Post("stop"))

    async def end_input(self) -> None:
        """Say that no more messages or answers will come, so that a conversation ends."""
        if not self.state.finished:
            await self._deliver(Post("end_input"))

    async def cancel(self) -> None:
        """End the run where it stands, and wait for that. It can be resumed."""
        if self.is_local:
            self.post(Post("cancel"))
        else:
            await follower.cancel(self._journal, self.record)
        await self.finish()

    async def events(self) -> AsyncIterator[Event]:
        """Yield the run's events in order. A second loop continues where the first one stopped."""
        if self._unread is None:
            self._unread = unread = asyncio.Queue[Event | None]()
            for event in self._missed():
                unread.put_nowait(event)
            self.listen(unread.put_nowait)
            self.begin().add_done_callback(lambda _: unread.put_nowait(None))
        while (taken := await self._unread.get()) is not None:
            yield taken
        self._unread.put_nowait(None)
        await self.finish()

    async def result(self) -> Result:
        """Wait for the end of the run. It raises `RunFailed` if the run has failed."""
        finished = await self.finish()
        result = Result.of(self.record, finished)
        if result.status == "failed":
            raise RunFailed(result)
        return result

    async def _deliver(self, post: Post) -> None:
        if not self.is_local:
            await follower.send(self._journal, self.record, post)
        elif not self.state.finished:
            self.post(post)
        elif post.kind != "stop":
            raise WorkshopError(f"run {self.record.label} has ended", code=Code.RUN_HAS_ENDED)

    def _missed(self) -> list[Event]:
        """Return the events since this handle was made, for a reader that starts late."""
        state = self.state
        if state.seq == self._first_seq and not state.finished:
            return []
        entries = self._journal.entries(self.id, after=self._first_seq)
        heard = [one.event(self.id) for one in entries if one.is_event and one.seq <= state.seq]
        earlier = [event for event in heard if not isinstance(event, RunFinished)]
        return [*earlier, *([state.finished] if state.finished else state.live_events())]

    # For front ends

    @property
    def record(self) -> RunRecord:
        return self._source.record

    @property
    def is_local(self) -> bool:
        """Whether this process owns the run, rather than only following it."""
        return isinstance(self._source, LocalRun)

    @property
    def options(self) -> Options:
        """The run's options. For a followed run only `attended` is known, once it is joined."""
        return self._source.options

    @property
    def servers(self) -> Servers:
        """The MCP servers that the run uses."""
        if not isinstance(self._source, LocalRun):
            raise WorkshopError(f"run {self.record.label} has its MCP servers in another process")
        return self._source.servers

    def history(self) -> list[Event]:
        """Return the events from before this handle was made, which listeners will not hear."""
        return self._source.history

    def calls_to_resume(self) -> list[ToolCallStarted]:
        """Return the calls that began in the history, of which listeners hear only the end."""
        return [call.started for call in self.state.calls.values()]

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Call `listener` with each new event, once `state` has it. It must not block.

        If it raises, the run is left as a crash would leave it, and `finish` raises that fault.
        """

        def guarded(event: Event) -> None:
            try:
                listener(event)
            except Exception as fault:
                self._listener_fault = self._listener_fault or fault
                self.leave(FAILED)

        self._source.listen(guarded)

    def warn(self, message: str) -> None:
        self._source.warn(message)

    def post(self, post: Post) -> None:
        """Post to the run. A local run raises if it refuses, and any other sends a warning."""
        self._source.post(post)

    async def bookmark(self, named: Mapping[str, str]) -> None:
        """Give the place that the run has reached these names, each with some JSON.

        The run must be local, or have ended. A fork inherits no bookmark, and a reload voids all.
        """
        if isinstance(self._source, LocalRun) and not self.state.finished:
            self._source.bookmark(named)
            await self._journal.settled(self.id)
        else:
            await follower.bookmark(self._journal, self.record, named)

    def leave(self, exit_code: int = COMPLETED, grace: float = 0) -> None:
        """Let go of the run. A local one is interrupted, and any other continues without us.

        A local run's side effects that are under way get `grace` seconds to finish.
        """
        self._source.leave(exit_code, grace)

    @property
    def is_working(self) -> bool:
        """Whether a local run does more than wait for a person or through a long sleep."""
        return isinstance(self._source, LocalRun) and self._source.is_working

    def suspend(self, grace: float) -> None:
        """Let go of a local conversation between its turns, until a background task is due."""
        assert isinstance(self._source, LocalRun)
        self._source.suspend(grace)

    def begin(self) -> asyncio.Future[RunFinished]:
        """Start the run on the loop's next turn. A listener added before then misses nothing."""
        if self._running is None:
            self._running = asyncio.ensure_future(self._source.finish())
            self._running.add_done_callback(lambda _: self._on_finished(self))
        return self._running

    async def finish(self) -> RunFinished:
        """Wait for the last event. Giving up the wait does not end the run."""
        finished = await asyncio.shield(self.begin())
        if self._listener_fault:
            raise self._listener_fault
        return finished
