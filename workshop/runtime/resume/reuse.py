"""Copies an earlier attempt's exchange into the live log."""

from collections.abc import Iterator

from workshop.messages import Json
from workshop.runtime.resume.exchanges import Exchange
from workshop.text import to_json

# These tell of one process or attempt, and not of the request during which they came.
_NOT_COPIED = ("run_started", "run_finished", "reused")


def answer_of(exchange: Exchange) -> str:
    """The recorded answer, with the attempt in which its work was really done."""
    assert exchange.answer
    body = exchange.answer.body
    if "reused" in exchange.data:
        return body
    return f'{body[:-1]}{"," if exchange.data else ""}"reused":{exchange.done_in}}}'


def notes_of(exchange: Exchange, request: int) -> Iterator[tuple[bool, Json, str]]:
    """The host's events about it, each with whether it followed the answer, and with its JSON.

    A round that a crash or a cancel cut off was asked again, so only its last try is told.
    """
    answered_at = exchange.marker.seq
    notes = [(entry, entry.data()) for entry in exchange.notes]
    restarts = [it.seq for it, data in notes if data["kind"] == "run_started"]
    last_try = max((seq for seq in restarts if seq < answered_at), default=0)
    for entry, data in notes:
        is_void = entry.seq < last_try and "round" in data
        if is_void or data["kind"] in _NOT_COPIED:
            continue
        if data.get("round", request) == request:
            yield entry.seq > answered_at, data, entry.body
        else:
            data["round"] = request
            yield entry.seq > answered_at, data, to_json(data)
