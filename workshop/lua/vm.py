"""One sandboxed VM on a thread of its own, so that a busy script never stalls the host."""

import asyncio
import contextlib
import functools
import queue
import re
import threading
import time
import unicodedata
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

from lupa.lua55 import LuaRuntime

from workshop.errors import Failure
from workshop.threads import refuse_suspension

VERSION = "5.5"  # each run records it, since a script may not replay on another
HERE = Path(__file__).parent
STACK_BYTES = 8 * 2**20  # deep recursion in Lua overruns the small stacks of some platforms
MOST_UNREAD = 5000  # outputs, after which a script that only prints has to wait
QUICK_STEP = 0.005  # seconds
READ_EVERY = 0.05  # seconds, during a long step

Step = tuple[int, str]  # a request's id and its answer; id 0 starts the run
Output = tuple[str, str]  # request, cancel, event or end, and its JSON
_Job = tuple[Iterable[Step], Future[str]]  # steps, and the fault that ends them if any
_stack_size_lock = threading.Lock()  # The size is a setting of the whole process.


@functools.cache
def library() -> dict[str, str]:
    """Today's implementation of the language, by module. A run keeps the one it started with."""
    return {file.stem: file.read_text("utf-8") for file in sorted(HERE.glob("prelude/*.lua"))}


def _refuse(*_: object) -> NoReturn:
    raise AttributeError("Python objects are closed to Lua")


def _runtime() -> Any:
    return LuaRuntime(
        encoding=None,
        register_eval=False,
        register_builtins=False,
        attribute_filter=_refuse,
        max_memory=0,
        string_hash_seed=1,
    )


@functools.cache
def _compiler() -> Any:
    """A function from Lua text to its bytecode and its fault, one of which is None."""
    return _runtime().execute("""
        return function(code, name)
          local chunk, fault = load(code, name, 't')
          return chunk and string.dump(chunk), fault
        end
    """)


@functools.lru_cache(maxsize=256)
def _compiled(name: str, code: str) -> tuple[bytes | None, bytes | None]:
    """Compiling the library is most of a VM's start, so a process does it once.

    Bytecode can break out of any sandbox. This is its only source, and none is ever stored.
    """
    bytecode, fault = _compiler()(code.encode("utf-8", "replace"), f"=workshop/{name}".encode())
    return bytecode, fault


@functools.cache
def _sandbox() -> bytes | None:
    return _compiled("sandbox", (HERE / "sandbox.lua").read_text("utf-8"))[0]


def syntax_error(code: str, first_line: int) -> tuple[int, str] | None:
    """The line and message of the fault in `code`, which is compiled but not run."""
    _, fault = _compiler()(b" " + code.encode(), b"=")  # A leading escape would mean bytecode.
    if fault is None:
        return None
    text = fault.decode("utf-8", "replace")
    line, message = found.groups() if (found := re.match(r"(?s):(\d+): (.*)", text)) else (1, text)
    message = re.sub(r"(?<=at line )\d+", lambda n: str(int(n[0]) + first_line - 1), message)
    if byte := re.search(r"near '<\\(\d+)>'", message):
        first = bytes([int(byte[1])])
        for stray in (it for it in code.split("\n")[int(line) - 1] if it.encode()[:1] == first):
            name = unicodedata.name(stray, "control character").lower()
            message = f"Lua can't read the {name} (U+{ord(stray):04X}) here; retype it in ASCII"
    return int(line) + first_line - 1, message


class Vm:
    def __init__(
        self, modules: Mapping[str, str], heap_bytes: int, unedited: Container[int] = ()
    ) -> None:
        self._unedited = unedited  # recorded rounds, counted from 1; see prelude/history.lua
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._outputs: deque[Output] = deque()
        self._closed = False
        self._read_at_once: Callable[[list[Output]], None] | None = None
        self._lua: Any = None
        with _stack_size_lock:
            usual = threading.stack_size(STACK_BYTES)
            # A daemon, because a script that is stuck in a C function can only be abandoned.
            threading.Thread(target=self._work, args=(modules, heap_bytes), daemon=True).start()
            threading.stack_size(usual)

    async def run(self, steps: Sequence[Step], read: Callable[[list[Output]], None]) -> None:
        """Take the steps in order, handing what Lua sends to `read` as it comes."""
        await asyncio.sleep(0)  # however quick the steps are, the loop gets its turns
        job: Future[str] = Future()
        job.set_running_or_notify_cancel()
        self._jobs.put((steps, job))
        # Most steps are over at once. Standing still for them spares two threads a fight over
        # the interpreter lock, which Lua needs for each of its callbacks.
        with contextlib.suppress(TimeoutError):
            job.result(QUICK_STEP)
        later = None if job.done() else asyncio.wrap_future(job)
        while later and not (await asyncio.wait([later], timeout=READ_EVERY))[0]:
            read(self._take_outputs())
        read(self._take_outputs())
        if fault := job.result():
            raise Failure("lua", fault)

    async def drive(self, steps: Iterable[Step], read: Callable[[list[Output]], None]) -> None:
        """As `run`, but `read` and `steps` run on the VM's thread, so each can follow the other."""

        def each_then_read() -> Iterable[Step]:
            for step in steps:
                yield step
                read(self._take_outputs())

        job: Future[str] = Future()
        job.set_running_or_notify_cancel()
        self._read_at_once = read
        self._jobs.put((each_then_read(), job))
        try:
            if fault := await asyncio.wrap_future(job):
                raise Failure("lua", fault)
        finally:
            self._read_at_once = None

    def _take_outputs(self) -> list[Output]:
        return [self._outputs.popleft() for _ in range(len(self._outputs))]

    def close(self) -> None:
        """Interrupt whatever is running, and free the VM."""
        self._closed = True
        self._jobs.put(None)

    def _receive(self, kind: bytes, text: bytes) -> None:
        if self._read_at_once and len(self._outputs) > MOST_UNREAD:
            self._read_at_once(self._take_outputs())
        while len(self._outputs) > MOST_UNREAD and not self._closed:
            time.sleep(0.005)
        self._outputs.append((kind.decode("utf-8", "replace"), text.decode("utf-8", "replace")))

    def _work(self, modules: Mapping[str, str], heap_bytes: int) -> None:
        refuse_suspension()
        step = None
        while job := self._jobs.get():
            steps, outcome = job
            try:
                step = step or self._boot(modules, heap_bytes)
                faults = (step(request, text.encode("utf-8", "replace")) for request, text in steps)
                outcome.set_result(next(filter(None, faults), b"").decode("utf-8", "replace"))
            except Exception as error:  # or whoever waits for the job would wait for ever
                outcome.set_exception(error)
        self._lua = None  # Lua's callbacks lead back here, and Python seldom collects cycles.

    def _boot(self, modules: Mapping[str, str], heap_bytes: int) -> Any:
        self._lua = _runtime()
        add_module, step = self._lua.execute(
            _sandbox(),
            self._receive,
            lambda: self._closed,
            lambda count: count in self._unedited,
            lambda limit: self._lua.set_max_memory(limit),
            heap_bytes,
        )
        for name, code in modules.items():
            add_module(name.encode(), *_compiled(name, code))
        return step
