"""The seam between Lua and the host: what a script asks, and what it is answered."""

import enum
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from workshop.errors import Failure
from workshop.events import Event
from workshop.messages import Json, without_none
from workshop.records import RunRecord


class Answer(Struct):
    value: Any = None
    error: Failure | None = None
    events: list[Event] = []  # These are recorded with the answer, so only if Lua is given it.

    @classmethod
    def from_json(cls, data: Json) -> "Answer":
        return cls(data.get("value"), Failure(**data["error"]) if "error" in data else None)

    def as_json(self) -> Json:
        return {"error": self.error.as_json()} if self.error else without_none(value=self.value)


def stopped(**fields: Any) -> Failure:
    return Failure("stopped", "Stopped by the operator.", **fields)


class Nature(enum.Enum):
    """What a request does to the world, which decides how a later attempt may treat it."""

    LOOKS_UP = enum.auto()  # the host's own state
    READS = enum.auto()
    PAYS = enum.auto()  # for a model's round
    CHANGES = enum.auto()  # or may: whether a tool really did is told by its intent
    SLEEPS = enum.auto()
    LISTENS = enum.auto()  # to the operator


class RequestKind(Struct, frozen=True):
    """One row of the table in `request_table.py`."""

    # A plain function runs at the moment when Lua is given its answer, so it acts in the
    # journal's order. A coroutine function runs beside the other requests.
    handler: Callable[[Any, "Request"], Answer | Awaitable[Answer]]
    nature: Nature | Callable[[Json], Nature]
    label: str | Callable[[Json], str]  # what messages call the request
    is_stoppable: bool = False
    # A replay uses this value for a look-up that the recorded run never made.
    stand_in: Callable[[RunRecord, Json], object] | None = None

    @property
    def is_immediate(self) -> bool:
        return not inspect.iscoroutinefunction(self.handler)


class Request(Struct):
    id: int
    op: str
    kind: RequestKind
    args: Json
    task: str
    section: str
    place: str | None  # file:line
    hold: bool  # Lua takes no other answer before this one.
    time: float  # when it was first asked, in whichever process
    intent: Json | None = None  # left by a process that died before it answered
    # A handler sets these if it has something to say or to put right.
    when_stopped: Callable[[], Answer] = lambda: Answer(error=stopped())
    when_unanswered: Callable[[str], None] = lambda reason: None

    @property
    def nature(self) -> Nature:
        nature = self.kind.nature
        return nature if isinstance(nature, Nature) else nature(self.args)

    @property
    def label(self) -> str:
        label = self.kind.label
        return label if isinstance(label, str) else label(self.args)

    @property
    def awaits_message(self) -> bool:
        return self.kind.nature is Nature.LISTENS and not self.hold

    @property
    def is_between_turns(self) -> bool:
        return self.awaits_message and not self.args.get("within_turn")

    @property
    def is_stoppable(self) -> bool:
        return self.kind.is_stoppable and not self.is_between_turns
