"""A Lua state on a thread of its own, which serves one run after another.

Starting the thread and loading the library's code would be a quarter of a short run's work. So
those are kept for the next run, which gets a new world in them: see sandbox.lua.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from workshop.lua.compiling import compiled, new_state
from workshop.threads import refuse_suspension

_STACK_BYTES = 8 * 2**20  # Deep recursion in Lua overruns the small stacks of some platforms.
_MOST_IDLE = 16
_IDLE_SECONDS = 1
_MOST_KEPT_BYTES = 4 * 2**20  # A state that has grown past this is freed, and not kept.
_stack_size_lock = threading.Lock()  # The size is a setting of the whole process.
_idle: list["Interpreter"] = []
os.register_at_fork(after_in_child=_idle.clear)  # Their threads stay behind.


class Interpreter:
    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules
        self._jobs = queue.SimpleQueue[tuple[Callable[[], str], Future[str]] | None]()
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

    def submit(self, work: Callable[[], str]) -> Future[str]:
        outcome: Future[str] = Future()
        outcome.set_running_or_notify_cancel()
        self._jobs.put((work, outcome))
        return outcome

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
            work, outcome = job
            try:
                outcome.set_result(work())
            except Exception as error:  # Otherwise whoever waits for the job would wait for ever.
                outcome.set_exception(error)

    def _is_worth_keeping(self) -> bool:
        is_small = self._new_world and self._state.get_memory_used() < _MOST_KEPT_BYTES
        return bool(is_small) and len(_idle) < _MOST_IDLE

    def _claim(self) -> bool:
        """Take this interpreter off the idle list. If two threads try at once, one succeeds."""
        with contextlib.suppress(ValueError):
            _idle.remove(self)
            return True
        return False
