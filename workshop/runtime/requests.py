"""The seam: what Lua asks, and what the host answers."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from workshop.errors import Failure
from workshop.journal import Entry, to_json
from workshop.messages import Json

_STOPPABLE = ("round", "tool", "sleep", "tools", "model", "input")


def without_none(**fields: Any) -> Json:
    """Lua reads a missing field as nil, but a null one as json.null."""
    return {name: value for name, value in fields.items() if value is not None}


class Answer(Struct):
    value: Any = None
    error: Failure | None = None
    # Recorded with the answer, and so only if Lua is given it.
    events: list[Json] = []

    @classmethod
    def from_json(cls, data: Json) -> "Answer":
        return cls(data.get("value"), Failure(**data["error"]) if "error" in data else None)

    def as_json(self) -> Json:
        return {"error": self.error.as_json()} if self.error else without_none(value=self.value)


def stopped(**fields: Any) -> Failure:
    return Failure("stopped", "Stopped by the operator.", **fields)


class Asked(Struct):
    id: int
    op: str
    args: Json
    task: str
    section: str
    place: str | None  # file:line
    hold: bool  # Lua takes no other answer before this one
    time: float  # when it was first asked, in whichever process
    intent: Json | None = None  # left by a process that died before it answered
    # A handler sets these if it has something to say or to put right.
    when_stopped: Callable[[], Answer] = lambda: Answer(error=stopped())
    when_unanswered: Callable[[str], None] = lambda reason: None

    @property
    def is_between_turns(self) -> bool:
        return self.op == "input" and not self.args.get("within_turn")

    @property
    def is_stoppable(self) -> bool:
        return self.op in _STOPPABLE and not self.is_between_turns

    @property
    def signature(self) -> str:
        return to_json([self.task, self.op, self.args])

    @classmethod
    def from_entry(cls, entry: Entry) -> "Asked":
        return cls.from_json(entry.data(), entry.time)

    @classmethod
    def from_json(cls, data: Json, time: float) -> "Asked":
        return cls(
            data["id"],
            data["op"],
            data["args"],
            data["task"],
            data.get("section", ""),
            data.get("place"),
            data.get("hold", False),
            time,
        )
