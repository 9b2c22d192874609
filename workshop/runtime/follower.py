"""A hold on a run that another process owns: the journal for the past, its socket for the rest."""

import asyncio
import contextlib
import json
import os
from collections import deque
from collections.abc import Callable

from msgspec.structs import asdict, replace

from workshop.errors import COMPLETED, FAILED, WorkshopError
from workshop.journal import Journal, RunRecord, to_json
from workshop.journal.records import as_event
from workshop.json_events import LIVE, Event, Post
from workshop.messages import Json
from workshop.runtime.broadcast import MOST_LINE_BYTES, address
from workshop.runtime.recorder import Recorder, now
from workshop.runtime.verdict import cancelled

_RETRY_SECONDS = 0.05
_PATIENCE_SECONDS = 10  # for a running run's socket to answer
_GLANCE_SECONDS = 0.5

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Follower:
    """Tells of the events after `after`, and ends with a run_finished, as every `Link` does."""

    def __init__(self, journal: Journal, record: RunRecord, after: int = 0) -> None:
        self.record = record
        self.attended = False  # whether the run waits for a person; known once it is joined
        self._journal, self._seq = journal, after
        self._listeners: list[Callable[[Event], None]] = []
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: deque[Post] = deque()
        self._following: asyncio.Future[None] | None = None
        self._is_detached = False

    @property
    def id(self) -> str:
        return self.record.id

    def history(self) -> list[Event]:
        return []  # `finish` tells of everything, from the start

    def listen(self, listener: Callable[[Event], None]) -> None:
        self._listeners.append(listener)

    def post(self, post: Post) -> None:
        """If the run refuses it, a warning event says why."""
        self._unsent.append(post)
        self._flush()

    def detach(self) -> None:
        """Stop following. `finish` then gives the status `running`."""
        self._is_detached = True
        if self._following:
            self._following.cancel()

    async def finish(self) -> Event:
        self._following = following = asyncio.ensure_future(self._follow())
        try:
            if not self._is_detached:
                await asyncio.wait([following])
        finally:
            following.cancel()
        if self._is_detached:
            self.record = replace(self.record, status="running", outcome={"exit_code": COMPLETED})
        else:
            following.result()
        return self._tell(self._own(self.record.finished_event()))

    async def _follow(self) -> None:
        while streams := await _connect(self._journal, self.id):
            reader, self._writer = streams
            try:
                with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                    await self._hear(reader)
            finally:
                self._writer.close()
                self._writer = None
        self.record = self._journal.find(self.id)
        self._catch_up()
        if self.record.status == "interrupted":
            error = f"the run's process is gone; to go on: workshop resume {self.record.label}"
            self.record.outcome = {"error": error, "exit_code": FAILED}

    async def _hear(self, reader: asyncio.StreamReader) -> None:
        greeting = await _greeting(reader, self.record)
        self.attended = greeting["attended"]
        self._catch_up(greeting["seq"])
        for event in greeting["now"]:
            self._tell(event)
        self._flush()
        while True:
            message = json.loads(await reader.readuntil())
            if message.get("refused"):
                self._tell(self._own({"kind": "warning", "message": message["refused"]}))
            elif message.get("kind") in LIVE:
                self._tell(message)
            elif "kind" in message and (seq := message["provenance"]["seq"]) > self._seq:
                self._seq = seq
                self._tell(message)

    def _catch_up(self, last: float = float("inf")) -> None:
        for entry in self._journal.entries(self.id, after=self._seq):
            if entry.is_event and entry.seq <= last:
                self._seq = entry.seq
                if (event := entry.event(self.id))["kind"] != "run_finished":
                    self._tell(event)

    def _flush(self) -> None:
        while self._writer and self._unsent:
            self._writer.write(_encoded(self._unsent.popleft()))

    def _own(self, body: Event) -> Event:
        return as_event(body | {"section": ""}, self.id, "0", self._seq + 1, now())

    def _tell(self, event: Event) -> Event:
        for listener in self._listeners:
            listener(event)
        return event


async def send(journal: Journal, run: RunRecord, post: Post) -> None:
    """Post to a run in any process. Raises if it refuses, or is not running."""
    if streams := await _connect(journal, run.id):
        reader, writer = streams
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
            await _greeting(reader, run)
            writer.write(_encoded(post))
            async for line in reader:
                if line.startswith(b'{"refused"'):
                    if why := json.loads(line)["refused"]:
                        raise WorkshopError(why)
                    return
    if post.kind != "cancel":
        raise WorkshopError(f"run {run.label} is not running; try: workshop resume {run.label}")


async def waits_for(journal: Journal, run: RunRecord) -> str | None:
    """What a running run wants of a person: approval or input. None if it is slow to say."""
    if run.status != "running":
        return None
    with contextlib.suppress(OSError, EOFError, ValueError, WorkshopError):
        async with asyncio.timeout(_GLANCE_SECONDS):
            if streams := await _connect(journal, run.id):
                with contextlib.closing(streams[1]):
                    greeting = await _greeting(streams[0], run)
                kinds = {event["kind"] for event in greeting["now"]}
                for wanted in ("approval", "input") if greeting["attended"] else ():
                    if f"{wanted}_requested" in kinds:
                        return wanted
    return None


async def cancel(journal: Journal, run: RunRecord) -> RunRecord:
    """Cancel a run, wherever it is, and return it as it has ended."""
    follower = Follower(journal, run, after=journal.last_seq(run.id))
    follower.post(Post("cancel"))
    await follower.finish()
    if follower.record.status != "interrupted":
        return follower.record
    lock = journal.own(run.id, run.label)
    try:
        recorder = Recorder(journal, journal.find(run.id), journal.last_seq(run.id))
        if recorder.run.status in ("running", "interrupted"):
            recorder.is_live = True
            recorder.conclude(cancelled(), lock)
        return recorder.run
    finally:
        lock.release()


async def _connect(journal: Journal, run: str) -> _Streams | None:
    """None once the run has no process."""
    deadline = now() + _PATIENCE_SECONDS
    while (record := journal.find(run)).status == "running":
        try:
            return await asyncio.open_unix_connection(address(journal, run), limit=MOST_LINE_BYTES)
        except OSError as error:  # it is just starting, or just ending
            if now() > deadline:
                raise WorkshopError(f"run {record.label} does not answer: {error}") from None
        await asyncio.sleep(_RETRY_SECONDS)
    return None


async def _greeting(reader: asyncio.StreamReader, run: RunRecord) -> Json:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return dict(json.loads(await reader.readuntil()))
    except TimeoutError:
        advice = "if Ctrl-Z has suspended it, bring it back with fg"
        raise WorkshopError(f"run {run.label} does not answer; {advice}") from None


def _encoded(post: Post) -> bytes:
    files = tuple(os.path.abspath(os.path.expanduser(file)) for file in post.files)
    return (to_json(asdict(replace(post, files=files))) + "\n").encode()
