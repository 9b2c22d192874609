"""Runs in other processes: starting one, following it, and posting to it."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from workshop import events, tracing
from workshop.events import Event, RunFinished, Wait
from workshop.journal import Entry, Journal
from workshop.journal.base import Streams
from workshop.runtime.outcome import Ending, cancelled
from workshop.runtime.recorder import Recorder, now
from workshop.types.errors import FAILED, Code, Remedy, WorkshopError, ignoring
from workshop.types.messages import Json
from workshop.types.options import BatchStart, CompareStart, Launch, Opening, Options, Post
from workshop.types.records import Outcome, RunRecord
from workshop.types.state import RunState
from workshop.util import open_files
from workshop.util.text import to_json
from workshop.util.threads import on_thread

_RETRY_SECONDS = 0.05
_PATIENCE_SECONDS = 10  # for a running run's channel to answer
_GLANCE_SECONDS = 0.5
_UNFINISHED = ("queued", "running", "interrupted", "waiting")
_QUEUED_SECONDS = 0.25  # between looks at a run that no worker has yet


class Follower:
    """Gives listeners a run's events after the seq `after`. The last is always `RunFinished`."""

    def __init__(self, journal: Journal, record: RunRecord, after: int = 0) -> None:
        self.record = record
        self.options = Options()
        self.history: list[Event] = []  # Listeners hear of everything.
        self.state = RunState(seq=after)
        self._remarks: list[Event] = []
        self._exit_code = 0
        self._journal, self._seq = journal, after
        self._listeners: list[Callable[[Event], None]] = [self.state.apply]
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: deque[Post] = deque()
        self._following: asyncio.Future[None] | None = None
        self._is_detached = self._is_cancelling = False

    def listen(self, listener: Callable[[Event], None]) -> None:
        self._listeners.append(listener)

    def post(self, post: Post) -> None:
        """Send a post once the channel is open. If the run refuses it, a warning says why."""
        self._is_cancelling |= post.kind == "cancel"
        self._unsent.append(post)
        self._flush()

    def warn(self, message: str, shell: str = "") -> None:
        """Add a warning of our own, just before the end."""
        self._remarks.append(events.Warned(message, shell))

    def note(self, text: str) -> None:
        self._remarks.append(events.Noted(text))

    def leave(self, exit_code: int, grace: float) -> None:
        """Stop following, which needs no `grace`. `finish` then gives the status `running`."""
        self._is_detached, self._exit_code = True, exit_code
        if self._following:
            self._following.cancel()

    async def finish(self) -> RunFinished:
        self._following = following = asyncio.ensure_future(self._follow())
        try:
            if not self._is_detached:
                await asyncio.wait([following])
        finally:
            following.cancel()
        if self._is_detached:
            self.record = replace(self.record, status="running", outcome=Outcome(self._exit_code))
        else:
            following.result()
        for remark in self._remarks:
            self._tell_own(remark)
        self._tell_own(finished := self.record.finished_event())
        return finished

    async def _follow(self) -> None:
        while self.record.status in ("running", "queued"):
            if streams := await _connect(self._journal, self.record.id):
                await self._hear_to_its_end(streams)
                continue
            self.record = self._journal.find(self.record.id)
            if self.record.status == "queued":
                if self._is_cancelling:
                    break
                await asyncio.sleep(_QUEUED_SECONDS)
        self._catch_up()
        if self.record.status == "interrupted":
            gone = "the run's process is gone"
            self.record.outcome = Outcome(FAILED, error=gone, code=Code.PROCESS_GONE)

    async def _hear_to_its_end(self, streams: Streams) -> None:
        reader, self._writer = streams
        try:
            with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                await self._hear(reader)
        finally:
            self._writer.close()
            self._writer = None
            if self._is_cancelling:  # The run may have gone to another worker without hearing it.
                self._unsent.append(Post("cancel"))

    async def _hear(self, reader: asyncio.StreamReader) -> None:
        greeting = await _greeting(self._journal, reader, self.record)
        self.options = Options(attended=greeting["attended"])
        self._catch_up(greeting["seq"])
        self.state.agent_mode = greeting.get("mode", "")
        for data in greeting["now"]:
            self._tell(events.from_json(data))
        self._flush()
        while True:
            message = json.loads(await reader.readuntil())
            if message.get("refused"):
                self._tell_own(events.Warned(message["refused"]))
            elif "kind" in message:
                event = events.from_json(message)
                if not event.is_recorded:
                    self._tell(event)
                elif event.provenance.seq > self._seq:  # Otherwise the journal has told it.
                    self._seq = event.provenance.seq
                    self._tell(event)

    def _catch_up(self, last: float = float("inf")) -> None:
        for entry in self._journal.entries(self.record.id, after=self._seq):
            if entry.is_event and entry.seq <= last:
                self._seq = entry.seq
                if not isinstance(event := entry.event(self.record.id), RunFinished):
                    self._tell(event)

    def _flush(self) -> None:
        while self._writer and self._unsent:
            self._writer.write(_encoded(self._unsent.popleft()))

    def _tell_own(self, event: Event) -> None:
        event.execution, event.time = self.record.id, now()
        event.provenance = events.Provenance(events.MAIN_TASK, self._seq + 1)
        self._tell(event)

    def _tell(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)


async def send(journal: Journal, run: RunRecord, post: Post) -> None:
    """Post to a run in any process, and raise if it refuses or is not running."""
    if streams := await _connect(journal, run.id):
        reader, writer = streams
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
            await _greeting(journal, reader, run)
            writer.write(_encoded(post))
            async for line in reader:
                if line.startswith(b'{"refused"'):
                    if why := json.loads(line)["refused"]:
                        raise WorkshopError(why)
                    return
    if post.kind != "cancel":
        raise WorkshopError(
            f"run {run.label} is not running",
            code=Code.RUN_HAS_ENDED,
            remedy=Remedy("resume", run.label),
        )


async def waits_of(journal: Journal, run: RunRecord) -> list[Wait]:
    """Return what a run wants of a person, most pressing first, or nothing if it replies slowly."""
    if run.status == "queued":
        return []
    if run.status != "running":
        return [wait for wait in run.outcome.waits if wait.kind != "sleep"]
    with contextlib.suppress(OSError, EOFError, ValueError, WorkshopError):
        async with asyncio.timeout(_GLANCE_SECONDS):
            if streams := await _connect(journal, run.id):
                with contextlib.closing(streams[1]):
                    greeting = await _greeting(journal, streams[0], run)
                if greeting["attended"]:
                    return RunState.of(map(events.from_json, greeting["now"])).waits
    return []


async def cancel(journal: Journal, run: RunRecord) -> RunRecord:
    """Cancel a run, wherever it is, and return it as it has ended."""
    follower = Follower(journal, journal.find(run.id), after=journal.last_seq(run.id))
    follower.post(Post("cancel"))
    await follower.finish()
    if follower.record.status not in _UNFINISHED:
        return follower.record
    with ignoring(Code.RUN_IS_LIVE):
        return await record_end(
            journal, run, cancelled(), lambda record: record.status in _UNFINISHED
        )
    await asyncio.sleep(_RETRY_SECONDS)  # A worker has just taken it.
    return await cancel(journal, run)


async def record_end(
    journal: Journal, run: RunRecord, ending: Ending, is_due: Callable[[RunRecord], bool]
) -> RunRecord:
    """End a run that has no owner, if `is_due` still holds once we have its lease."""
    lease = journal.own(run.id, run.label)
    try:
        if is_due(record := journal.find(run.id)):
            recorder = Recorder(journal, record, journal.last_seq(run.id))
            recorder.is_live = True
            await recorder.conclude(*ending, lease)
        return record
    finally:
        lease.release()


async def bookmark(journal: Journal, run: RunRecord, named: Mapping[str, str]) -> None:
    """Add bookmarks to a run that has no owner."""
    lease = journal.own(run.id, run.label)
    try:
        numbered = enumerate(named.items(), journal.last_seq(run.id) + 1)
        entries = [Entry(seq, "bookmark", 0, name, now(), data) for seq, (name, data) in numbered]
        journal.append(journal.find(run.id), entries)
        await journal.settled(run.id)
    finally:
        lease.release()


async def _connect(journal: Journal, run: str) -> Streams | None:
    """Join the run's channel, or return None once the run has no process."""
    deadline = now() + _PATIENCE_SECONDS
    while (record := journal.find(run)).status == "running":
        try:
            return await journal.connect(run)
        except OSError as error:  # The run is just starting, or just ending.
            if now() > deadline:
                raise WorkshopError(f"run {record.label} does not answer: {error}") from None
        await asyncio.sleep(_RETRY_SECONDS)
    return None


async def _greeting(journal: Journal, reader: asyncio.StreamReader, run: RunRecord) -> Json:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS + journal.lease_seconds):
            return dict(json.loads(await reader.readuntil()))
    except TimeoutError:
        advice = "if Ctrl-Z has suspended it, bring it back with fg"
        raise WorkshopError(f"run {run.label} does not answer; {advice}") from None


def _encoded(post: Post) -> bytes:
    files = tuple(os.path.abspath(os.path.expanduser(file)) for file in post.files)
    return (to_json(asdict(replace(post, files=files))) + "\n").encode()


class StartReport(msgspec.Struct):
    """The new process says which run it has started, or why it has not."""

    run: str | None = None
    message: str = "the run's process died as it started"
    code: Code | None = None
    remedy: Remedy | None = Remedy(hint="; try without --detach")


async def spawn(
    launch: Launch | BatchStart | CompareStart,
    options: Options,
    opening: Opening | None,
    workspace: Path,
) -> str:
    """Start the process, and return the run's id once it is running, or raise why it is not.

    A batch has no `opening`.
    """
    import pickle

    tracing.prepare()
    said = await on_thread(_start_process, pickle.dumps((launch, options, opening)), workspace)
    report = msgspec.json.decode(said, type=StartReport) if said else StartReport()
    if report.run is None:
        raise WorkshopError(report.message, code=report.code, remedy=report.remedy)
    return report.run


def _start_process(work: bytes, workspace: Path) -> bytes:
    # With -P nothing is imported from the workspace.
    command = [sys.executable, "-P", "-c", "from workshop.frontends.detached import main; main()"]
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command,
        cwd=workspace,
        env=os.environ | {open_files.INHERITED: str(open_files.users_limit())},
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(work)
    with process.stdout:
        return process.stdout.read()
