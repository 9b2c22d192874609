"""A conversation as plain values, the same for every provider."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Image:
    url: str  # an address, or a `data:` URL in base64


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json
    problem: str | None = None  # why the model's arguments were unreadable; they are then {}


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: Json  # JSON Schema of an object


@dataclass(frozen=True)
class Native:
    """What a provider needs back with its own reply, such as signed reasoning."""

    model: str  # `provider/name`: no other model is ever sent `data`
    data: Any


@dataclass(frozen=True, eq=False)
class Message:
    role: Role
    parts: tuple[str | Image, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    native: Native | None = None
    # The same object comes back every round, so a provider keeps its encoding of it here.
    encoded: dict[object, Any] = field(default_factory=dict, repr=False)

    @property
    def text(self) -> str:
        return "\n\n".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int | None = None  # all input, cached or not
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


@dataclass(frozen=True)
class Reply:
    """One complete answer of a model."""

    text: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str = "stop"  # or tool_calls, length, refusal
    usage: Usage = Usage()
    native: Native | None = None
