"""Copies an earlier attempt's exchange into the live log."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from workshop.lua.vm import Step
from workshop.messages import Json
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Request
from workshop.runtime.resume.exchanges import Exchange
from workshop.text import to_json

# These tell of one process or attempt, and not of the request during which they came.
_NOT_COPIED = ("run_started", "run_finished", "reused")


class Note(NamedTuple):
    """One of the host's own events about a request."""

    data: Json
    body: str  # the same, as JSON
    follows_answer: bool


def copy(
    exchange: Exchange, request: Request, recorder: Recorder, add_note: Callable[[Note], object]
) -> Step:
    """Record the exchange's intent and answer as those of `request`, with its notes around them."""
    notes = list(_notes(exchange, request.id))
    for note in notes:
        if not note.follows_answer:
            add_note(note)
    if exchange.intents:
        recorder.add("intent", exchange.intents[-1].body, request.id, request.task)
    answer = recorder.add("answer", _answer(exchange), request.id, request.task)
    for note in notes:
        if note.follows_answer:
            add_note(note)
    return request.id, answer.body


def _answer(exchange: Exchange) -> str:
    """Return the recorded answer, with the attempt in which its work was really done."""
    assert exchange.answer
    body = exchange.answer.body
    if "reused" in exchange.data:
        return body
    return f'{body[:-1]}{"," if exchange.data else ""}"reused":{exchange.done_in}}}'


def _notes(exchange: Exchange, request: int) -> Iterator[Note]:
    """Yield the exchange's notes, with `request` as the number of their round.

    A round that a crash or a cancel cut off was asked again, so only its last try is included.
    """
    answered_at = exchange.marker.seq
    notes = [(entry, entry.data()) for entry in exchange.notes]
    restarts = [it.seq for it, data in notes if data["kind"] == "run_started"]
    last_try = max((seq for seq in restarts if seq < answered_at), default=0)
    for entry, data in notes:
        is_void = entry.seq < last_try and "round" in data
        if is_void or data["kind"] in _NOT_COPIED:
            continue
        body = entry.body
        if data.get("round", request) != request:
            data["round"] = request
            body = to_json(data)
        yield Note(data, body, entry.seq > answered_at)
