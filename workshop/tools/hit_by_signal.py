"""Tells when a terminal's signal may have killed a process that a Python tool had started.

Unlike a command, such a process is in Workshop's own process group. The tool would carry on with
half of its work done, and what it returned would be recorded as its result.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

from workshop.tools.base import ToolError

_STARTS = frozenset(("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"))
_MESSAGE = "a signal reached the processes that this tool had started, so its outcome is unknown"


@dataclass(eq=False)
class _Call:
    has_processes: bool = False
    is_hit: bool = False


_under_way: set[_Call] = set()
_current: ContextVar[_Call | None] = ContextVar("call", default=None)


def note_signal() -> None:
    for call in list(_under_way):
        call.is_hit |= call.has_processes


@asynccontextmanager
async def unknown_if_hit() -> AsyncIterator[None]:
    _watch_starts()
    _under_way.add(call := _Call())
    token = _current.set(call)
    try:
        try:
            yield
        except ToolError:
            await _check(call)
            raise
        await _check(call)
    finally:
        _under_way.discard(call)
        _current.reset(token)


async def _check(call: _Call) -> None:
    if call.has_processes:
        await asyncio.sleep(0.002)  # The tool may have returned before the loop took the signal.
    if call.is_hit:
        raise ToolError(_MESSAGE, unknown=True) from None


@cache
def _watch_starts() -> None:
    def hear(event: str, _: object) -> None:
        if event in _STARTS and (call := _current.get()):
            call.has_processes = True

    sys.addaudithook(hear)
