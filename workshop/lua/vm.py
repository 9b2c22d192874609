"""One run's sandboxed VM. It steps on another thread, so a busy script never stalls the host."""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from workshop.errors import Failure
from workshop.lua.interpreter import Interpreter

VERSION = "5.5"  # Each run records it, since a script may not replay on another.
MOST_UNREAD = 5000  # outputs, after which a script that only prints has to wait
QUICK_STEP = 0.005  # seconds
READ_EVERY = 0.05  # seconds, during a long step

Step = tuple[int, str]  # a request's id and its answer; id 0 starts the run
Output = tuple[str, str]  # request, cancel, event or end, and its JSON


@functools.cache
def library() -> dict[str, str]:
    """Return the prelude's source, by module. A run keeps the one that it started with."""
    files = sorted(Path(__file__).parent.glob("prelude/*.lua"))
    return {file.stem: file.read_text("utf-8") for file in files}


class Vm:
    def __init__(
        self, modules: Mapping[str, str], heap_bytes: int, unedited: Container[int] = ()
    ) -> None:
        self._unedited = unedited  # recorded rounds, counted from 1; see prelude/history.lua
        self._heap_bytes = heap_bytes
        self._outputs: deque[Output] = deque()
        self._closed = False
        self._read_at_once: Callable[[list[Output]], None] | None = None
        self._interpreter = Interpreter.borrow(modules)
        self._has_begun = False

    async def run(self, steps: Sequence[Step], read: Callable[[list[Output]], None]) -> None:
        """Take the steps in order, handing what Lua sends to `read` as it comes."""
        await asyncio.sleep(0)  # However quick the steps are, the loop gets its turns.
        job = self._submit(steps)
        # Most steps are over at once. Blocking for them keeps the two threads from contending for
        # the GIL, which Lua needs for each of its callbacks.
        with contextlib.suppress(TimeoutError):
            job.result(QUICK_STEP)
        later = None if job.done() else asyncio.wrap_future(job)
        while later and not (await asyncio.wait([later], timeout=READ_EVERY))[0]:
            read(self._take_outputs())
        read(self._take_outputs())
        if fault := job.result():
            raise Failure("lua", fault)

    async def drive(self, steps: Iterable[Step], read: Callable[[list[Output]], None]) -> None:
        """Run `steps` and `read` on the VM's thread, so each step can depend on the last."""

        def each_then_read() -> Iterable[Step]:
            for step in steps:
                yield step
                read(self._take_outputs())

        self._read_at_once = read
        try:
            if fault := await asyncio.wrap_future(self._submit(each_then_read())):
                raise Failure("lua", fault)
        finally:
            self._read_at_once = None

    def _take_outputs(self) -> list[Output]:
        return [self._outputs.popleft() for _ in range(len(self._outputs))]

    def close(self) -> None:
        """Interrupt whatever is running, and free the VM."""
        if not self._closed:
            self._closed = True
            self._interpreter.give_back()

    def _receive(self, kind: bytes, text: bytes) -> None:
        if self._read_at_once and len(self._outputs) > MOST_UNREAD:
            self._read_at_once(self._take_outputs())
        while len(self._outputs) > MOST_UNREAD and not self._closed:
            time.sleep(0.005)
        self._outputs.append((kind.decode("utf-8", "replace"), text.decode("utf-8", "replace")))

    def _submit(self, steps: Iterable[Step]) -> Future[str]:
        if self._closed:  # Its interpreter may be another run's by now.
            raise Failure("lua", "cancelled")
        return self._interpreter.submit(functools.partial(self._take_steps, steps))

    def _take_steps(self, steps: Iterable[Step]) -> str:
        """Take the steps, and return the fault that ended them, or an empty text."""
        if not self._has_begun:
            self._interpreter.begin_world(
                self._receive, lambda: self._closed, self._unedited.__contains__, self._heap_bytes
            )
            self._has_begun = True
        for request, answer in steps:
            if fault := self._interpreter.step(request, answer):
                return fault
        return ""
