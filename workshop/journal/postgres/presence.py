"""This process as the others see it: its heartbeat, and channels to them through the database.

A channel carries the same bytes as a run's socket does on one machine. So following a run on
another machine needs no port, no address and no second protocol.
"""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable

from msgspec import Struct

from workshop.journal.base import MOST_LINE_BYTES, JournalError, Serve, Streams
from workshop.journal.postgres.database import Database

LEASE_SECONDS = 15
HEARTBEAT_SECONDS = 3
_BUSY_SECONDS, _QUIET_SECONDS = 0.05, 0.25  # between two looks, with and without a channel open

_BEAT = f"""
WITH gone AS (
    DELETE FROM processes WHERE expires < now() - interval '1 hour' AND id != %(me)s
), unread AS (
    DELETE FROM relay WHERE recipient NOT IN (SELECT id FROM processes WHERE expires > now())
    AND recipient != %(me)s
), alive AS (
    INSERT INTO processes VALUES (%(me)s, now() + interval '{LEASE_SECONDS} seconds')
    ON CONFLICT (id) DO UPDATE SET expires = excluded.expires
)
SELECT id FROM processes WHERE expires > now() AND id = ANY(%(peers)s)
"""
_RELEASE = "UPDATE runs SET owner = NULL WHERE key = %s AND epoch = %s"
_EXCHANGE = """
WITH sent AS (
    INSERT INTO relay (recipient, sender, channel, data)
    SELECT recipient, %(me)s, channel, data
    FROM unnest(%(to)s::text[], %(channels)s::text[], %(data)s::bytea[])
        AS given (recipient, channel, data)
), taken AS (DELETE FROM relay WHERE recipient = %(me)s RETURNING *)
SELECT sender, channel, data FROM taken ORDER BY number
"""


class _End(Struct):
    """Our end of a channel. Its name is that of the run, a colon, and a random word."""

    peer: str
    loop: asyncio.AbstractEventLoop
    incoming: asyncio.Queue[bytes | None]


class Presence:
    def __init__(self, database: Database, before_sending: Callable[[], None]) -> None:
        self.id = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.served: dict[str, tuple[asyncio.AbstractEventLoop, Serve]] = {}  # by run
        self._database, self._before_sending = database, before_sending
        self._ends: dict[tuple[bool, str], _End] = {}  # by whether we own the run, and by name
        self._outgoing: list[tuple[str, str, bytes | None]] = []
        self._unreleased: list[tuple[int, int]] = []
        self._tasks: set[asyncio.Future[None]] = set()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._is_stopping = threading.Event()

    def start(self) -> None:
        with self._starting:
            if not self._thread:
                self._beat()
                self._thread = threading.Thread(target=self._work, name="presence", daemon=True)
                self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._is_stopping.set()
            self._thread.join()
            self._thread = None
            self._is_stopping.clear()
            with contextlib.suppress(JournalError):  # Otherwise its lease runs out by itself.
                self._exchange()
                self._database.query("DELETE FROM processes WHERE id = %s", [self.id])

    def release(self, key: int, epoch: int) -> None:
        """Give up a run. If the server is away, the next heartbeat to reach it does so first."""
        try:
            self._database.query(_RELEASE, [key, epoch])
        except JournalError:
            self._unreleased.append((key, epoch))

    async def connect(self, run: str, owner: str) -> Streams:
        name = f"{run}:{os.urandom(6).hex()}"
        end = _End(owner, asyncio.get_running_loop(), asyncio.Queue())
        self._ends[False, name] = end
        self._outgoing.append((owner, _channel(name, from_owner=False), b""))
        return await self._streams(False, name, end)

    # On a run's loop

    async def _streams(self, is_owner: bool, name: str, end: _End) -> Streams:
        near, far = socket.socketpair()
        self._start_task(self._pump(is_owner, name, end, far))
        return await asyncio.open_unix_connection(sock=near, limit=MOST_LINE_BYTES)

    def _start_task(self, work: Awaitable[None]) -> None:
        """Start a task and hold it, since the collector would free one that waits for a stream."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _pump(self, is_owner: bool, name: str, end: _End, far: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=far)
        channel = _channel(name, from_owner=is_owner)

        async def deliver() -> None:
            while (data := await end.incoming.get()) is not None:
                writer.write(data)
            writer.close()

        delivering = asyncio.ensure_future(deliver())
        try:
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(2**20):
                    self._outgoing.append((end.peer, channel, data))
        finally:
            delivering.cancel()
            writer.close()
            self._ends.pop((is_owner, name), None)
            self._outgoing.append((end.peer, channel, None))

    async def _accept(self, name: str, end: _End, serve: Serve) -> None:
        await serve(*await self._streams(True, name, end))

    # On the thread

    def _work(self) -> None:
        last_beat = time.monotonic()
        while not self._is_stopping.wait(_BUSY_SECONDS if self._ends else _QUIET_SECONDS):
            try:
                if is_due := time.monotonic() - last_beat >= HEARTBEAT_SECONDS:
                    self._beat()
                    last_beat = time.monotonic()
                # Even with nothing to serve, someone may be calling on a run that has just ended.
                if is_due or self.served or self._ends or self._outgoing:
                    self._exchange()
            except JournalError:  # Bytes may be lost, so whoever follows must connect again.
                for end in list(self._ends.values()):
                    _give(end, None)

    def _beat(self) -> None:
        while self._unreleased:
            self._database.query(_RELEASE, self._unreleased[0])
            del self._unreleased[0]
        ends = list(self._ends.values())
        values = {"me": self.id, "peers": [end.peer for end in ends]}
        alive = {peer for (peer,) in self._database.query(_BEAT, values)}
        for end in ends:
            if end.peer not in alive:
                _give(end, None)

    def _exchange(self) -> None:
        sending = [self._outgoing.pop(0) for _ in range(len(self._outgoing))]
        if sending:
            self._before_sending()  # A follower reads from the journal what the channel refers to.
        values = {
            "me": self.id,
            "to": [recipient for recipient, _, _ in sending],
            "channels": [channel for _, channel, _ in sending],
            "data": [data for _, _, data in sending],
        }
        with self._database.connection() as connection:
            received = connection.execute(_EXCHANGE, values).fetchall()
        for sender, channel, data in received:
            self._receive(sender, channel[0] == ">", channel[1:], data)

    def _receive(self, sender: str, is_owner: bool, name: str, data: bytes | None) -> None:
        if end := self._ends.get((is_owner, name)):
            _give(end, data)
        elif is_owner and data == b"" and (served := self.served.get(name.partition(":")[0])):
            loop, serve = served
            self._ends[True, name] = end = _End(sender, loop, asyncio.Queue())
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: self._start_task(self._accept(name, end, serve)))
        elif data is not None:
            self._outgoing.append((sender, _channel(name, from_owner=is_owner), None))


def _channel(name: str, *, from_owner: bool) -> str:
    """Mark a channel's name with the direction in which its bytes travel."""
    return f"<{name}" if from_owner else f">{name}"


def _give(end: _End, data: bytes | None) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        end.loop.call_soon_threadsafe(end.incoming.put_nowait, data)
