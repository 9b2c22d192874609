"""A reply while it streams in, whatever the wire."""

import json
import sys
from typing import Any

from msgspec import Struct

from workshop.messages import Json, Native, Reply, ToolCall, Usage
from workshop.providers.base import Listener, ProviderError
from workshop.providers.encoding import Encoder, dump
from workshop.text import one_line, size, well_formed

OPEN, CLOSE = "<think>", "</think>"
MOST_DEPTH = 100  # Lua takes 128 levels, and a value reaches it inside others
MOST_TOKENS = 2**40


class OpenCall(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []
    fields: Json = {}


class ThinkSplitter:
    """Parts a leading <think> block from the answer. Later tags are the answer's own words."""

    def __init__(self) -> None:
        self._state = "start"
        self._held = ""

    def feed(self, delta: str, last: bool = False) -> tuple[str, str]:
        """The thinking and the text that are now certain."""
        rest, self._held, thinking = self._held + delta, "", ""
        if self._state == "start":
            start = rest.lstrip()
            if start.startswith(OPEN):
                self._state, rest = "thinking", start.removeprefix(OPEN)
            elif OPEN.startswith(start) and not last:
                self._held, rest = rest, ""
            else:
                self._state = "text"
        if self._state == "thinking":
            thinking, closed, rest = rest.partition(CLOSE)
            if closed:
                self._state = "gap"
            elif not last and (at := thinking.rfind("<")) >= 0 and CLOSE.startswith(thinking[at:]):
                thinking, self._held = thinking[:at], thinking[at:]
        if self._state == "gap" and (rest := rest.lstrip()):
            self._state = "text"
        return thinking, rest


class _Channel:
    """Text that arrives in pieces, which may part the halves of a surrogate pair."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._half = ""

    def add(self, delta: str, last: bool) -> str:
        delta, self._half = self._half + delta, ""
        if not last and "\ud800" <= delta[-1:] <= "\udbff":
            delta, self._half = delta[:-1], delta[-1]
        self.pieces.append(well_formed(delta))
        return self.pieces[-1]


class ReplyBuilder:
    """Each wire's subclass feeds its events in through `take`."""

    def __init__(self, encoder: Encoder, listener: Listener, limit: int) -> None:
        self.calls: list[OpenCall] = []
        self.finish: str | None = None
        self.usage = Usage()
        self._encoder, self._listener, self._limit = encoder, listener, limit
        self._size = 0
        self._splitter = ThinkSplitter()
        self._text, self._thinking = _Channel(), _Channel()

    def take(self, event: Json) -> bool:
        """Read one event. True if it was the last."""
        raise NotImplementedError

    def native(self) -> Any:
        """What the model needs back with this reply, as JSON data."""
        raise NotImplementedError

    def count(self, piece: str) -> str:
        self._size += len(piece.encode("utf-8", "replace"))
        if self._size > self._limit:
            raise ProviderError(f"the reply is larger than the limit of {size(self._limit)}")
        return piece

    def text(self, delta: str) -> None:
        self._show(*self._splitter.feed(self.count(delta)))

    def thinking(self, delta: str) -> None:
        self._show(self.count(delta), "")

    def _show(self, thinking: str, text: str, last: bool = False) -> None:
        if thinking := self._thinking.add(thinking, last):
            self._listener.thinking(thinking)
        if text := self._text.add(text, last):
            self._listener.text(text)

    def reply(self) -> Reply:
        if self.finish is None:
            raise ProviderError("the reply ended before it was complete", retryable=True)
        self._show(*self._splitter.feed("", last=True), last=True)
        calls = () if self.finish == "refusal" else tuple(map(self._close, self.calls))
        finish = self.finish
        if finish not in ("length", "refusal"):
            finish = "tool_calls" if calls else "stop"
        # Kept as one string, the data comes back from Lua and the journal exactly as it left.
        data = _checked(self.native())
        native = Native(self._encoder.request.model.id, dump(data).decode()) if data else None
        text, thinking = "".join(self._text.pieces), "".join(self._thinking.pieces)
        return Reply(text, thinking, calls, finish, self.usage, native)

    def _close(self, call: OpenCall) -> ToolCall:
        raw = "".join(call.arguments).strip()
        arguments, problem = {}, None
        try:
            if not raw and self.finish == "length" and call is self.calls[-1]:
                raise ValueError("none arrived")
            value = read_value(raw or "{}")
            if isinstance(value, dict):
                arguments = value
            elif value is not None:
                problem = f"the arguments must be a JSON object, not {one_line(raw)}"
        except (ValueError, RecursionError) as error:
            problem = f"the arguments are not valid JSON ({error}): {one_line(raw, 200)}"
            if self.finish == "length":
                problem = "the reply reached its output limit before the arguments were complete"
        name = self._encoder.own_name(well_formed(call.name))
        return ToolCall(well_formed(call.id), name, arguments, problem)


class _Pieces(list[str]):
    """A string that is still arriving. Adding to a `str` would copy it for every piece."""


def extend(block: Json, name: str, piece: str) -> None:
    """Add to a string of `block`, which is JSON data again once it has been `joined`."""
    if not isinstance(block.get(name), _Pieces):
        block[name] = _Pieces([block.get(name) or ""])
    block[name].append(piece)


def joined(block: Json) -> Json:
    return {name: "".join(v) if isinstance(v, _Pieces) else v for name, v in block.items()}


def event_limit(text_bytes: int) -> int:
    """The size of an event that holds a whole reply. JSON may spell a byte with six."""
    return 6 * text_bytes + 2**20


def tokens(counts: Any, *path: str) -> int | None:
    """The count at `path`, if the server gave one."""
    for name in path:
        counts = counts.get(name) if isinstance(counts, dict) else None
    return counts if type(counts) is int and 0 <= counts < MOST_TOKENS else None


def read_value(text: str) -> Any:
    """JSON that a model wrote. Raises ValueError unless it can be recorded and sent back."""
    return json.loads(dump(_checked(json.loads(text))))


def _checked(value: Any, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise ValueError(f"it nests over {MOST_DEPTH} deep")
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            _checked(member, depth + 1)
    elif isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError(f"{one_line(json.dumps(value), 20)} is not a finite number")
    return value
