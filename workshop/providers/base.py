"""What the host asks of a provider, whatever its wire protocol."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from workshop.errors import Failure
from workshop.messages import Json, Message, Reply, ToolCall, ToolSpec

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ModelName(Struct, frozen=True):
    provider: str
    name: str
    effort: str | None = None

    @property
    def id(self) -> str:
        return f"{self.provider}/{self.name}"

    def __str__(self) -> str:
        return f"{self.id}:{self.effort}" if self.effort else self.id


class ModelInfo(Struct, frozen=True):
    id: str  # provider/name
    context: int | None = None
    thinks: str | None = None  # always, never or optional, where that is known
    note: str = ""


class Choice(Struct, frozen=True):
    """A line of the first-run menu."""

    label: str
    model_or_provider: str  # without a slash it is a provider, whose models `catalog` lists
    hint: str


class Action(Struct, frozen=True):
    """Something that a model is about to do with a tool of its own."""

    tool: str  # the Workshop tool whose permission it needs
    subject: str  # a command, a path, an address or a query
    preview: str = ""
    is_path: bool = False


class Child(Struct, frozen=True):
    input: asyncio.WriteTransport
    output: asyncio.StreamReader
    errors: asyncio.StreamReader
    kill: Callable[[], None]  # along with all that it started


class ProviderContext(Protocol):
    """The user's machine, for a model that has tools of its own."""

    @property
    def folder(self) -> Path: ...

    async def start(self, command: list[str], keys: Iterable[str], **variables: str) -> Child:
        """A process in `folder` that ends with the run. It gets no keys but the named ones."""

    async def refusal(self, action: Action) -> str | None:
        """Call this before acting. Once it allows a side effect, the round is never repeated."""

    def diff(self, name: str, new: str, old: str | None = None) -> str:
        """A change as the operator is shown it. Without `old`, it is to all of the file `name`."""

    def spend(self, tokens: int) -> None:
        """Count tokens that no reply tells of against the run's budget."""


class Request(Struct, frozen=True):
    """One round. The messages are checked and merged: no blanks, every call has its result."""

    model: ModelName
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    schema: Json | None = None  # the reply's JSON Schema; the host checks the reply as well
    temperature: float | None = None
    max_tokens: int | None = None
    thinking: bool | None = None
    conversation: str = ""  # the same for every round of one message list
    context: ProviderContext | None = None

    @property
    def wants_thinking(self) -> bool | None:
        """As the script says, or else the model's effort. None leaves it to the model."""
        if self.thinking is None and self.model.effort:
            return self.model.effort != "none"
        return self.thinking


class Listener(Protocol):
    """Told of a round while it is under way."""

    def text(self, delta: str) -> None: ...

    def thinking(self, delta: str) -> None: ...

    def retrying(self, attempt: int, seconds: float, message: str) -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...

    def warning(self, message: str) -> None: ...

    def tool_started(self, call: ToolCall, so_far: Reply) -> None:
        """The model uses a tool of its own. `so_far` led up to it, and is no part of the reply."""

    def tool_ended(self, call_id: str, text: str, ok: bool, diff: str = "") -> None: ...


class ProviderError(Failure):
    """A round failed. The message is the provider's own and never holds a key."""

    def __init__(
        self, message: str, *, retryable: bool = False, wait: float | None = None, retries: int = 4
    ) -> None:
        super().__init__("internal", message)
        self.retryable = retryable  # worth another try
        self.wait = wait  # seconds, where the server named them
        self.retries = retries  # how many further tries a retryable fault deserves


class Rejected(ProviderError):
    """The server found fault with the request itself."""


class Overflow(Failure):
    """The conversation does not fit the model's window."""

    def __init__(self, message: str, reason: str = "provider") -> None:
        super().__init__("context_exhausted", message, reason=reason)


class Provider(Protocol):
    async def round(self, request: Request, listener: Listener) -> Reply:
        """One try. Cancelling the task ends it."""

    async def models(self) -> list[ModelInfo]: ...

    async def info(self, model: ModelName) -> ModelInfo: ...

    async def preload(self, model: ModelName) -> None: ...

    async def close(self) -> None: ...
