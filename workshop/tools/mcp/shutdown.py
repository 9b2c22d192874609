"""Shortens the SDK's waits for a server's process to end while one of ours is closing."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from mcp.client import stdio

GRACE_SECONDS = 0.5  # The SDK waits two seconds at each step, which the user feels on leaving.

_lock = Lock()
_closing: list[tuple[float, float]] = []


@contextmanager
def short_grace() -> Iterator[None]:
    """Shorten the SDK's global timeouts, and restore them once no server of ours is closing."""
    with _lock:
        _closing.append((stdio.PROCESS_TERMINATION_TIMEOUT, stdio.FORCE_KILL_TIMEOUT))
        stdio.PROCESS_TERMINATION_TIMEOUT = stdio.FORCE_KILL_TIMEOUT = GRACE_SECONDS
    try:
        yield
    finally:
        with _lock:
            stdio.PROCESS_TERMINATION_TIMEOUT, stdio.FORCE_KILL_TIMEOUT = _closing.pop()
