"""Whether two runs ask the same thing, and if not, where they first differ."""

import json
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from workshop.messages import Json
from workshop.runtime.attachments import Images
from workshop.runtime.message_list import Spans
from workshop.runtime.message_log import MessageLog
from workshop.runtime.requests import Nature, Request
from workshop.text import printable

_ROUND_OPTIONS = ("model", "schema", "temperature", "top_p", "seed", "max_tokens", "thinking")
# It is tried only from the start of a word, or a long text with no spaces would take minutes.
_PLACE = re.compile(r"(?<![^\s\"])[^\s\"]*\.(?:md|lua):\d+", re.I)
_CONTEXT = 40  # characters around a difference
_sorted_json = json.JSONEncoder(sort_keys=True).encode


def without_places(text: str) -> str:
    """Remove each `file:line`, since an error's line moves whenever the file is edited."""
    return _PLACE.sub("", text)


def position_of(request: Request) -> Hashable:
    """Return a key that is equal for requests at the same point of a script."""
    return request.op, request.kind.position and request.kind.position(request.args)


def without_caller(args: Json) -> str:
    """Return the arguments as JSON, without the call's id and whether it is repeatable."""
    asked = {name: value for name, value in args.items() if name not in ("call", "repeatable")}
    return _sorted_json(asked)


class RequestKeys:
    """Makes keys that are equal for requests that ask the same thing.

    `normalise` is applied to all text before it is compared.
    """

    def __init__(self, message_log: MessageLog, normalise: Callable[[str], str] = str) -> None:
        # The message log must have taken a round before that round's key is made.
        self.message_log = message_log
        self._normalise = normalise
        self._hashes: dict[tuple[int, ...], int] = {}  # of lists, by their start and last span

    @classmethod
    def after(
        cls, rounds: Iterable[Request], normalise: Callable[[str], str] = str
    ) -> "RequestKeys":
        message_log = MessageLog(Images())
        for request in rounds:
            message_log.take(request.args)
        return cls(message_log, normalise)

    def of(self, request: Request) -> Hashable:
        args = request.args
        if request.nature is Nature.SLEEPS:
            return request.op, request.task
        if request.nature is not Nature.PAYS:
            return request.op, self._normalise(without_caller(args))
        options = json.dumps([args.get(name) for name in _ROUND_OPTIONS], sort_keys=True)
        return options, self._hash(args.get("tools", ())), self._hash(args.get("messages", ()))

    def content(self, request: Request) -> Json:
        args = request.args
        if request.nature is not Nature.PAYS:
            return args
        lists = {
            name: self.message_log.records(args.get(name, ())) for name in ("messages", "tools")
        }
        return lists | {name: args.get(name) for name in _ROUND_OPTIONS}

    def _hash(self, spans: Spans) -> int:
        """Hash a message list. Starting from an earlier round's hash keeps a chat linear."""
        whole = 0
        for span in spans:
            (number, count), start, added = span, whole, list[int]()
            for left in range(min(count, len(self.message_log)), 0, -1):  # It may be damaged.
                if (start, number, left) in self._hashes:
                    whole = self._hashes[start, number, left]
                    break
                number, record = self.message_log.link(number)
                added.append(hash(self._normalise(_sorted_json(record))))
            for own in reversed(added):
                whole = hash((whole, own))
            self._hashes[start, *span] = whole
        return whole


def first_difference(recorded: Any, now: Any, path: str = "") -> str | None:
    pairs: list[tuple[str, Any, Any]] = []
    if isinstance(recorded, dict) and isinstance(now, dict):
        for key in recorded | now:
            pairs.append((f"{path}.{key}".lstrip("."), recorded.get(key), now.get(key)))
    elif isinstance(recorded, list) and isinstance(now, list):
        for at in range(max(len(recorded), len(now))):
            old, new = (side[at] if at < len(side) else None for side in (recorded, now))
            pairs.append((f"{path}[{at + 1}]", old, new))
    else:
        old, new = (json.dumps(side, ensure_ascii=False) for side in (recorded, now))
        if without_places(old) == without_places(new):
            return None
        shared = min(len(old), len(new))
        start = max(0, next((at for at in range(shared) if old[at] != new[at]), shared) - _CONTEXT)
        return f"{path}\n  recorded: {_excerpt(old, start)}\n  now:      {_excerpt(new, start)}"
    return next(filter(None, (first_difference(old, new, at) for at, old, new in pairs)), None)


def _excerpt(text: str, start: int) -> str:
    end = start + 3 * _CONTEXT
    shown = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
    return "nothing" if text == "null" else printable(shown)
