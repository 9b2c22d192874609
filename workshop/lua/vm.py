"""Compiles Lua, and runs it in a sandboxed VM on another thread, so a busy script stalls nothing.

Starting the thread and loading the library's code would be a quarter of a short run's work. So
those are kept for the next run, which gets a new world in them: see sandbox.lua.
"""

import asyncio
import contextlib
import functools
import os
import queue
import re
import threading
import time
import unicodedata
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lupa.lua55 import LuaRuntime

from workshop.types.errors import Failure
from workshop.util.threads import refuse_suspension

_STACK_BYTES = 8 * 2**20  # Deep recursion in Lua overruns the small stacks of some platforms.
_MOST_IDLE = 16
_IDLE_SECONDS = 1
_MOST_KEPT_BYTES = 4 * 2**20  # A state that has grown past this is freed, and not kept.
_stack_size_lock = threading.Lock()  # The size is a setting of the whole process.
_idle: list["Interpreter"] = []

VERSION = "5.5"  # Each run records it, since a script may not replay on another.
MOST_UNREAD = 5000  # outputs, after which a script that only prints has to wait
QUICK_STEP = 0.005  # seconds
READ_EVERY = 0.05  # seconds, during a long step

Step = tuple[int, str]  # a request's id and its answer; id 0 starts the run
Output = tuple[str, str]  # request, cancel, event or end, and its JSON


def _refuse(*_: object) -> NoReturn:
    raise AttributeError("Python objects are closed to Lua")


def new_state() -> Any:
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
    """Return a function from Lua text to its bytecode and its fault, one of which is None."""
    return new_state().execute("""
        return function(code, name)
          local chunk, fault = load(code, name, 't')
          return chunk and string.dump(chunk), fault
        end
    """)


@functools.lru_cache(maxsize=256)
def compiled(name: str, code: str) -> tuple[bytes | None, bytes | None]:
    """Return the bytecode and the fault, one of which is None. A process compiles a module once.

    Bytecode can break out of any sandbox. This is its only source, and none is ever stored.
    """
    bytecode, fault = _compiler()(code.encode("utf-8", "replace"), f"=workshop/{name}".encode())
    return bytecode, fault


@functools.lru_cache(maxsize=256)
def syntax_error(code: str, first_line: int) -> tuple[int, str] | None:
    """Compile `code` without running it, and return the line and message of any fault."""
    _, fault = _compiler()(b" " + code.encode(), b"=")  # A leading escape would mean bytecode.
    if fault is None:
        return None
    text = fault.decode("utf-8", "replace")
    found = re.match(r"(?s):(\d+): (.*)", text)
    line, message = found.groups() if found else (1, text)
    message = re.sub(r"(?<=at line )\d+", lambda n: str(int(n[0]) + first_line - 1), message)
    if byte := re.search(r"near '<\\(\d+)>'", message):
        first = bytes([int(byte[1])])
        for stray in (
            char for char in code.split("\n")[int(line) - 1] if char.encode()[:1] == first
        ):
            name = unicodedata.name(stray, "control character").lower()
            message = f"Lua can't read the {name} (U+{ord(stray):04X}) here; retype it in ASCII"
    return int(line) + first_line - 1, message


os.register_at_fork(after_in_child=_idle.clear)  # Their threads stay behind.


class Job:
    """Work for Lua's thread. A `Future` would add a twentieth to the cost of a round."""

    def __init__(self, work: Callable[[], str]) -> None:
        self._work = work
        self._outcome: str | Exception | None = None
        self._wake: Callable[[], object] | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def do(self) -> None:
        try:
            self._outcome = self._work()
        except Exception as error:  # Otherwise whoever waits for the job would wait for ever.
            self._outcome = error
        if self._wake:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._wake()
        self._unfinished.release()

    def block(self, seconds: float) -> None:
        self._unfinished.acquire(timeout=seconds)

    async def ends_within(self, seconds: float | None) -> bool:
        if self._outcome is None:
            loop, ended = asyncio.get_running_loop(), asyncio.Event()
            self._wake = functools.partial(loop.call_soon_threadsafe, ended.set)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    if self._outcome is None:  # It may have ended just before `_wake` was set.
                        await ended.wait()
        return self._outcome is not None

    def raise_any_fault(self) -> None:
        if fault := self._outcome:
            raise Failure("lua", fault) if isinstance(fault, str) else fault


class Interpreter:
    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules
        self._jobs = queue.SimpleQueue[Job | None]()
        self._state: Any = None
        self._new_world: Any = None
        self._step: Any = None  # of the present run's world
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            # A daemon, because a script that is stuck in a C function can only be abandoned.
            threading.Thread(target=self._serve, name="lua", daemon=True).start()
            threading.stack_size(usual)

    @classmethod
    def borrow(cls, modules: Mapping[str, str]) -> "Interpreter":
        """Return an idle interpreter that has this very library, or else a new one."""
        for interpreter in _idle[::-1]:
            if interpreter._modules == modules and interpreter._claim():
                return interpreter
        return cls(modules)

    def submit(self, work: Callable[[], str]) -> Job:
        self._jobs.put(job := Job(work))
        return job

    def give_back(self) -> None:
        """Free the interpreter once its work has ended, so a stuck script holds up no other."""
        self._jobs.put(None)

    def begin_world(
        self,
        deliver: Callable[[bytes, bytes], None],
        is_cancelled: Callable[[], bool],
        was_unedited: Callable[[int], bool],
        heap_bytes: int,
    ) -> None:
        """Give a run fresh globals. Only submitted work may call this, or `step`."""
        if self._new_world is None:
            self._load_library()
        self._step = self._new_world(deliver, is_cancelled, was_unedited, heap_bytes)

    def step(self, request: int, answer: str) -> str:
        """Give Lua one answer, and return the fault that ended the step, or an empty text."""
        fault: bytes = self._step(request, answer.encode("utf-8", "replace")) or b""
        return fault.decode("utf-8", "replace")

    def _load_library(self) -> None:
        self._state = new_state()
        sandbox = compiled("sandbox", Path(__file__).with_name("sandbox.lua").read_text("utf-8"))[0]
        add_module, new_world = self._state.execute(
            sandbox, lambda limit: self._state.set_max_memory(limit)
        )
        for name, code in self._modules.items():
            add_module(name.encode(), *compiled(name, code))
        self._new_world = new_world

    def _serve(self) -> None:
        refuse_suspension()
        while self._serve_one_run() and self._is_worth_keeping():
            _idle.append(self)
        # Lua's callbacks lead back here, and Python seldom collects cycles.
        self._state = self._new_world = self._step = None

    def _serve_one_run(self) -> bool:
        """Do one run's jobs, or return False if no run came in time."""
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS if self in _idle else None)
            except queue.Empty:
                if self._claim():
                    return False
                continue
            if job is None:
                return True
            job.do()

    def _is_worth_keeping(self) -> bool:
        is_small = self._new_world and self._state.get_memory_used() < _MOST_KEPT_BYTES
        return bool(is_small) and len(_idle) < _MOST_IDLE

    def _claim(self) -> bool:
        """Take this interpreter off the idle list. If two threads try at once, one succeeds."""
        with contextlib.suppress(ValueError):
            _idle.remove(self)
            return True
        return False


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
        job.block(QUICK_STEP)
        while not await job.ends_within(READ_EVERY):
            read(self._take_outputs())
        read(self._take_outputs())
        job.raise_any_fault()

    async def drive(self, steps: Iterable[Step], read: Callable[[list[Output]], None]) -> None:
        """Run `steps` and `read` on the VM's thread, so each step can depend on the last."""

        def each_then_read() -> Iterable[Step]:
            for step in steps:
                yield step
                read(self._take_outputs())

        self._read_at_once = read
        try:
            job = self._submit(each_then_read())
            await job.ends_within(None)
            job.raise_any_fault()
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

    def _submit(self, steps: Iterable[Step]) -> Job:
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
