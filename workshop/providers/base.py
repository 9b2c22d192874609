"""The interface between the host and a provider, whatever its wire protocol."""

import enum
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol, Self

from msgspec import Struct

from workshop.types.errors import Code, Failure
from workshop.types.messages import Json, Message, Reply, ToolCall, ToolSpec, Usage, without_none
from workshop.util.processes import Child

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def split_effort(name: str) -> tuple[str, str]:
    """Split `model:effort`. Any other colon belongs to the model's name, as in `qwen3:8b`."""
    model, colon, effort = (part.strip() for part in name.rpartition(":"))
    return (model, effort) if colon and effort.lower() in EFFORTS else (name.strip(), "")


class ModelName(Struct, frozen=True):
    """A model's full name, which is written `provider/name[:effort]`."""

    provider: str
    name: str
    effort: str | None = None

    @property
    def id(self) -> str:
        return f"{self.provider}/{self.name}"

    def __str__(self) -> str:
        return f"{self.id}:{self.effort}" if self.effort else self.id


class ModelInfo(Struct, frozen=True):
    """What a provider tells about one of its models."""

    id: str  # provider/name
    context: int | None = None  # the window, in tokens
    thinks: str | None = None  # always, never or optional, where that is known
    note: str = ""


class Choice(Struct, frozen=True):
    """A line of the first-run menu."""

    label: str
    model_or_provider: str  # without a slash it is a provider, whose models `catalog` lists
    hint: str
    url: str | None = None  # of a server that the user runs, without any password


class Action(Struct, frozen=True):
    """Something that a model is about to do with a tool of its own."""

    tool: str  # the Workshop tool whose permission it needs
    subject: str  # a command, a path, an address or a query
    preview: str = ""
    is_path: bool = False
    is_open_ended: bool = False  # It stands for commands that will not be shown one by one.
    glob: str = ""  # A search is only of the files that fit it.


class ProviderContext(Protocol):
    """What a run lends to a model with tools of its own: a folder, processes and approvals."""

    @property
    def folder(self) -> Path: ...

    async def start(self, command: list[str], keys: Iterable[str], **variables: str) -> Child:
        """Start a process in `folder` that ends with the run. It gets only the named keys."""

    async def refusal(self, action: Action) -> str | None:
        """Ask for permission before acting, and return the reason if it is refused.

        Once a side effect has been allowed, the round is never repeated.
        """

    async def begin_acting(self) -> None:
        """Say that files may change from now on. An action that is allowed says so by itself."""

    async def end_acting(self) -> None:
        """Say that its tools are at rest, so that later changes to files are someone else's."""

    def diff(self, name: str, new: str, old: str | None = None) -> str:
        """Show a change for the operator. Without `old`, `new` replaces the whole file."""

    def spend(self, usage: Usage) -> None:
        """Charge the run's budget for tokens that no reply will report."""


class ModelRequest(Struct, frozen=True):
    """What one round asks of a model. No message is blank, and every call has its result."""

    model: ModelName
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    schema: Json | None = None  # the reply's JSON Schema; the host checks the reply as well
    temperature: float | None = None
    max_tokens: int | None = None
    thinking: bool | None = None
    conversation: str = ""  # the same for every round of one message list
    context: ProviderContext | None = None
    top_p: float | None = None
    seed: int | None = None
    is_one_shot: bool = False  # No conversation will continue from its reply.

    @property
    def system(self) -> str:
        opening = takewhile(lambda message: message.role == "system", self.messages)
        return "\n\n".join(message.text for message in opening)

    @property
    def sampling(self) -> Json:
        """The options for drawing tokens that the script has set."""
        return without_none(temperature=self.temperature, top_p=self.top_p, seed=self.seed)

    @property
    def wants_thinking(self) -> bool | None:
        """Whether to think, by the script's option or else the effort. None means no preference."""
        if self.thinking is None and self.model.effort:
            return self.model.effort != "none"
        return self.thinking


class Listener(Protocol):
    """Hears of a round while it is under way. An exception from it ends the round."""

    def text(self, delta: str) -> None: ...

    def thinking(self, delta: str) -> None: ...

    def call_arriving(self, name: str, path: str, characters: int) -> None:
        """Report how far the long arguments of a call have come, and the path that they name."""

    def retrying(self, attempt: int, seconds: float, message: str) -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...

    def warning(self, message: str) -> None: ...

    def leaving_out(self, part: str) -> None:
        """Say that the request goes without this option, or without the tool `tools.NAME`."""

    def tool_started(self, call: ToolCall, so_far: Reply) -> None:
        """Report a call of the model's own tool. `so_far` is what it wrote before the call."""

    def tool_ended(self, call_id: str, text: str, ok: bool, diff: str = "") -> None: ...


class Refusal(enum.StrEnum):
    """What a server has refused, which decides how a round recovers."""

    TOO_LONG = "too_long"
    OPTION = "option"
    THINKING = "thinking"  # the option that turns reasoning on or off
    SIGNATURE = "signature"  # earlier reasoning, once the history before it has changed
    PICTURE = "picture"
    SCHEMA = "schema"
    MESSAGE = "message"  # This is also the class of a rejection that gives no known reason.
    RATE_LIMIT = "rate_limit"
    ACCOUNT = "account"  # the key, its rights or its credit
    MODEL = "model"


class ProviderError(Failure):
    """A round failed. The message is the provider's own and never holds a key."""

    code = Code.PROVIDER

    def __init__(
        self,
        message: str,
        refusal: Refusal | None = None,
        status: int | None = None,
        *,
        retryable: bool = False,
        wait: float | None = None,
        retries: int = 4,
    ) -> None:
        fields = without_none(status=status, refusal=refusal and refusal.value)
        super().__init__("internal", message, retryable=retryable, **fields)
        self.refusal, self.status, self.retryable = refusal, status, retryable
        self.wait = wait  # seconds, where the server named them
        self.retries = retries  # the most further tries, if it is retryable

    def reworded(self, message: str) -> Self:
        """Return the same failure with another message, and without the chain of its causes."""
        error = type(self)(message)
        vars(error).update(vars(self), message=message)
        return error


class Rejected(ProviderError):
    """The server found fault with a part of the request, and may take it without that part."""


class Overflow(ProviderError):
    """The conversation does not fit the model's window."""

    def __init__(self, message: str, reason: str = "provider", status: int | None = None) -> None:
        super().__init__(message, Refusal.TOO_LONG, status)
        self.kind, self.fields["reason"] = "context_exhausted", reason


class Provider(Protocol):
    """One way to reach models. Each protocol's module has a class `Adapter` that fits this."""

    async def round(self, request: ModelRequest, listener: Listener) -> Reply:
        """Make one try, since the caller does the retrying. Cancelling the task ends it."""

    async def models(self) -> list[ModelInfo]:
        """List the models that are on offer now."""

    async def info(self, model: ModelName) -> ModelInfo:
        """Describe one model. This is called before every round, so it should be cached."""

    async def preload(self, model: ModelName) -> None:
        """Do ahead of time whatever would delay the first round."""

    async def close(self) -> None:
        """Release every connection and process."""


class ListenerFailed(BaseException):
    """Carries a listener's exception out through an adapter.

    Like a cancellation it is no `Exception`, so the adapter cleans up but never takes it for a
    garbled reply, a refused option or a broken connection.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class GuardedListener:
    """Passes each call on to any listener, and raises `ListenerFailed` if that raises."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            try:
                if self._listener:
                    getattr(self._listener, name)(*arguments, **options)
            except Exception as error:
                raise ListenerFailed(error) from None

        return call


class Warnings:
    """Gives each warning once, however many rounds have cause for it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, listener: Listener, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            listener.warning(message)

    def sampling(self, listener: Listener, request: ModelRequest, *supported: str) -> Json:
        """Return the request's sampling options that a protocol has, and warn of the others."""
        for name in request.sampling:
            if name not in supported:
                listener.leaving_out(name)
                self.give(listener, f"{request.model.id} takes no {name}; continuing without it")
        return {name: value for name, value in request.sampling.items() if name in supported}
