"""Keeps what a Python tool prints off the real streams, while other tasks go on using them."""

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

_diversion: ContextVar[TextIO | None] = ContextVar("diversion", default=None)


class _Switch:
    """Stands in for a standard stream, and is that stream to all but a tool's task and thread."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(_diversion.get() or self._stream, name)


class _Sink(io.BytesIO):
    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: Any) -> int:
        self._show(self._decoder.decode(data))
        return len(data)


@contextmanager
def diverted(show: Callable[[str], None]) -> Iterator[None]:
    # The switches stay in place: a tool that was stopped may go on printing.
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _Switch | None):
            setattr(sys, name, _Switch(stream))
    sink = io.TextIOWrapper(_Sink(show), "utf-8", "replace", line_buffering=True)
    token = _diversion.set(sink)
    try:
        yield
    finally:
        _diversion.reset(token)
        if not sink.closed:
            sink.flush()
