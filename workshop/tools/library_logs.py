"""Keeps a library's log records off the terminal while it works for us, and only then.

With no handler set up, `logging` prints warnings to stderr. A program that has set up handlers
still gets every record, and so does one that uses the same library itself.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_quiet = ContextVar("is_quiet", default=False)


def _may_print(record: logging.LogRecord) -> bool:
    return not _is_quiet.get()


@contextmanager
def quiet_logs() -> Iterator[None]:
    """Silence unhandled records in this task, and in the tasks and threads that it starts."""
    if logging.lastResort:
        logging.lastResort.addFilter(_may_print)
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
