"""Writes a run's entries to the journal, and only then tells its listeners, in any process."""

import asyncio
import contextlib
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping

from workshop.events import MAIN_TASK, Event, Provenance, RunFinished, RunStarted, Status
from workshop.journal import FROM_LUA, Entry, Journal, JournalError, Lease, Mark
from workshop.runtime.requests import Request
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Post
from workshop.types.records import Outcome, RunRecord
from workshop.types.state import RunState
from workshop.util import fast_json
from workshop.util.text import to_json

_MOST_UNSENT_BYTES = 2**26  # a follower further behind is dropped, and catches up from the journal


def now() -> float:
    return round(time.time(), 3)


class Recorder:
    def __init__(
        self,
        journal: Journal,
        run: RunRecord,
        last_seq: int,
        hide_keys: Callable[[str], str] = str,
    ) -> None:
        self.run = run
        self.seq = last_seq
        self.listeners: list[Callable[[Event], None]] = []
        self.is_live = False  # Until then nothing is written, since a replay may yet diverge.
        self.on_entry: Callable[[Entry], None] | None = None
        self._journal, self._hide_keys = journal, hide_keys
        self._entries: list[Entry] = []
        self._marks: dict[int, Mark] = {}
        self._events = deque[Event]()
        self._is_publishing = self._is_gathering = False

    def add(self, kind: str, body: str, request: int = 0, task: str = MAIN_TASK) -> Entry:
        """Add an entry, with keys hidden. Lua is given the recorded body, so it sees no key."""
        body = body if kind in FROM_LUA else self._hide_keys(body)
        self.seq += 1
        self._entries.append(entry := Entry(self.seq, kind, request, task, now(), body))
        if self.on_entry:
            self.on_entry(entry)
        return entry

    def mark(self, marks: Mapping[int, Mark]) -> None:
        """Mark earlier entries. The marks are written with the next entry."""
        self._marks.update(marks)

    @property
    def unwritten(self) -> list[Entry]:
        return self._entries

    def append(self, entries: Iterable[Entry], marks: Mapping[int, Mark]) -> list[Entry]:
        """Write what another recorder has gathered in one transaction, and return it renumbered."""
        added = [Entry(seq, *entry[1:]) for seq, entry in enumerate(entries, self.seq + 1)]
        self.seq += len(added)
        self._entries += added
        self.mark(marks)
        self.write()
        return added

    def add_event(
        self, event: Event, task: str = MAIN_TASK, section: str = "", by: str = "note"
    ) -> None:
        """Add an event. `by` is `event` if Lua sent it, so that a resume expects it again."""
        event.section = section
        if event.is_recorded:
            self.add(by, fast_json.dump(event.as_body()).decode(), task=task)
        else:
            self.seq += 1
        event.execution, event.time = self.run.id, now()
        event.provenance = Provenance(task, self.seq)
        self._events.append(event)

    def emit(self, event: Event, request: Request | None = None) -> None:
        self.add_event(event, *((request.task, request.section) if request else ()))
        self.commit()

    async def declare(self, request: Request, intent: Json) -> None:
        """Record that a side effect is about to happen. It may begin once this has returned."""
        self._add_intent(request, intent)
        await self.settled()

    def intend(self, request: Request, intent: Json) -> None:
        """Do what `declare` does, for a caller that can't await."""
        self._add_intent(request, intent)
        self._journal.settle(self.run.id)

    def _add_intent(self, request: Request, intent: Json) -> None:
        if not self.is_live:
            raise JournalError("the run can record nothing more, so it may have no more effects")
        request.has_acted = True
        changes = {"changes": request.changes} if request.changes else {}
        self.add("intent", to_json(intent | changes), request.id, request.task)
        self.commit()

    def reserve(self, kind: str, request: Request) -> Entry:
        """Make an entry with its place in the log, which the caller will fill in and commit."""
        self.seq += 1
        return Entry(self.seq, kind, request.id, request.task, now(), "")

    async def settled(self) -> None:
        await self._journal.settled(self.run.id)

    def go_live(self, started: RunStarted) -> None:
        """Make the run's first change in this process. Listeners hear of `started` first."""
        early, self._events = self._events, deque()
        self._entries = [entry for entry in self._entries if not entry.is_event]
        for event in (started, *early):
            self.add_event(event)
        self.is_live = True
        self.commit()

    @contextlib.contextmanager
    def one_commit(self) -> Iterator[None]:
        """Put off the body's commits until its end. The body must not await or start an effect."""
        was_gathering, self._is_gathering = self._is_gathering, True
        try:
            yield
        finally:
            self._is_gathering = was_gathering
            self.commit()

    def commit(self) -> None:
        if self.is_live and not self._is_gathering:
            self.write()
            self.publish()

    def write(self) -> None:
        if self.is_live and (self._entries or self._marks):
            self.run.updated = now()
            self._journal.append(self.run, self._entries, self._marks)
            self._entries, self._marks = [], {}

    def save_record(self) -> None:
        """Save a change to the record that no entry comes with."""
        if self.is_live:
            self._journal.append(self.run, [], {})

    async def conclude(self, status: Status, outcome: Outcome, lock: Lease) -> RunFinished:
        self.run.status, self.run.outcome = status, outcome
        self.add_event(finished := self.run.finished_event())
        self.write()
        if self.is_live:
            await self.settled()
        lock.release()  # Whoever hears of the end may take the run at once.
        self.publish()
        return finished

    def discard(self) -> None:
        """Give up what could not be written. From here on events only reach the listeners."""
        self.is_live, self._entries = False, []
        self._events.clear()

    def publish(self) -> None:
        if self._is_publishing:  # A listener has posted, and what that caused waits its turn.
            return
        self._is_publishing = True
        try:
            while self._events:
                event = self._events.popleft()
                for listener in self.listeners:
                    listener(event)
        finally:
            self._is_publishing = False


class Broadcast:
    """A running run's channel, on which other processes hear its events and post to it.

    Both ways it carries JSON lines. The run sends {"seq", "attended", "now", "mode"} first: the
    journal has the events up to `seq`, and `now` are the live ones that still hold. Events follow,
    and a {"refused": why or null} for each post.
    """

    def __init__(self, post: Callable[[Post], None], attended: bool, state: RunState) -> None:
        self._post, self._attended = post, attended
        self._state = state
        self._is_local = True  # whether those who connect are on this machine
        self._has_ended = False
        self._followers: dict[asyncio.StreamWriter, asyncio.Task[None] | None] = {}

    @contextlib.asynccontextmanager
    async def serving(
        self, journal: Journal, run: str, warn: Callable[[str], None]
    ) -> AsyncIterator[None]:
        self._is_local = journal.is_local
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    await stack.enter_async_context(journal.serving(run, self._serve))
                except OSError as error:
                    warn(f"other processes can't attach to this run or cancel it: {error}")
                yield
        finally:
            self._has_ended = True
            serving = [task for task in self._followers.values() if task]
            for writer in self._followers:
                writer.transport.abort()  # They read the end from the journal.
            await asyncio.gather(*serving)

    @property
    def has_followers(self) -> bool:
        return bool(self._followers)

    def tell(self, event: Event) -> None:
        if self._followers:
            line = _line(event.as_json())
            for writer in self._followers:
                if writer.transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
                    writer.transport.abort()
                elif not writer.is_closing():
                    writer.write(line)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._has_ended:  # It was accepted just before the end, and nothing else would close it.
            return writer.close()
        now = [event.as_json() for event in self._state.live_events()]
        greeting = {"seq": self._state.seq, "attended": self._attended, "now": now}
        # The event that set the mode may lie before the place where the follower begins.
        writer.write(_line(greeting | {"mode": self._state.agent_mode}))
        self._followers[writer] = asyncio.current_task()
        try:
            with contextlib.suppress(ConnectionError, ValueError, TypeError):
                async for line in reader:
                    writer.write(_line({"refused": self._refusal(Post(**json.loads(line)))}))
        finally:
            del self._followers[writer]
            writer.close()

    def _refusal(self, post: Post) -> str | None:
        if post.files and not self._is_local:  # Their paths would name our files, not the sender's.
            return "files can't be attached through a shared journal; put their text in the message"
        try:
            self._post(post)
        except WorkshopError as error:
            return str(error)
        return None


def _line(value: object) -> bytes:
    return (to_json(value) + "\n").encode()
