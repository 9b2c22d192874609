"""Keeps a coding CLI's processes between rounds, one for each conversation.

When the CLI calls one of Lua's tools, the round ends with that call while the CLI waits, and the
next round answers it. The CLI is read only during a round, so all that it asks belongs to one.
"""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from workshop.config.values import Config
from workshop.providers import faults
from workshop.providers.base import (
    Action,
    Listener,
    ModelInfo,
    ModelName,
    ModelRequest,
    Overflow,
    ProviderContext,
    ProviderError,
    Refusal,
)
from workshop.providers.encoding import Encoder
from workshop.providers.endpoints import Endpoint
from workshop.types.messages import Image, Json, Message, Native, Reply, ToolCall, Usage
from workshop.util.fast_json import dump
from workshop.util.processes import Child
from workshop.util.text import to_json

_WHOLE_RESULTS = 100_000  # This many characters of the latest tool results are passed on whole.
_REMEMBERED = 2000  # An older result is clipped to this many.
_HANDOVER = (
    "You are taking over a conversation. This is its record, one JSON object a line. All that it "
    "tells of has happened, so repeat none of it. Long arguments and results are shortened where "
    "marked; read a file again before you rely on it. Go on from its end, as the assistant."
)

Parts = Sequence[str | Image]

_SHOWN = 50_000  # The operator sees this many characters of a tool's result.
_UNFINISHED = "This had not finished, so its outcome is unknown."

_MAX_IDLE = 4  # Each process that is kept between rounds takes hundreds of megabytes.


def first_message(messages: Sequence[Message], lost_steps: list[Json]) -> Iterator[str | Image]:
    """Yield a record of the conversation so far, if there is one, then the user's message."""
    said = [message for message in messages if message.role != "system"]
    last = said.pop().parts if said[-1].role == "user" and not lost_steps else ()
    if said:
        lines = [line for message in said for line in _record(message)]
        room = _WHOLE_RESULTS
        for line in reversed(lines):
            if line["role"] == "tool":
                line["text"] = clipped(line["text"], max(room, _REMEMBERED))
                room -= len(line["text"])
        if lost_steps:
            lines.append({"role": "assistant", "before it was interrupted": lost_steps})
        yield "\n".join([_HANDOVER, *(to_json(line) for line in lines)])
        yield from (part for message in said for part in message.parts if isinstance(part, Image))
    yield from last


def _record(message: Message) -> Iterator[Json]:
    data = message.native.data if message.native else None
    if isinstance(data, str) and data.startswith('{"steps":'):  # Either CLI may have written it.
        yield from ({"role": "assistant", **step} for step in json.loads(data)["steps"])
    calls = [{"tool": call.name, "arguments": call.arguments} for call in message.tool_calls]
    yield {"role": message.role, "text": message.text} | ({"calls": calls} if calls else {})


def clipped(text: str, limit: int = _REMEMBERED) -> str:
    if len(text) <= limit:
        return text
    mark = f"[… {len(text) - limit:,} characters are left out here …]"
    return f"{text[: limit // 2]}\n{mark}\n{text[-limit // 2 :]}"


class CliProcess(ABC):
    """Runs the rounds of one conversation. A subclass speaks one CLI's protocol."""

    name: ClassVar[str]
    login: ClassVar[str]  # the command that logs in
    models: ClassVar[tuple[str, ...]]

    def __init__(self, program: str, request: ModelRequest, listener: Listener) -> None:
        self.program, self.request, self.listener = program, request, listener
        self.encoder = Encoder(request)
        self.steps: list[Json] = []  # what its own tools have done in this round
        self.usage = Usage()
        self.approved: set[str] = set()
        self.acts_unasked = False  # The user's own rules let it run some commands at any time.
        self.running: dict[str, tuple[str, Json]] = {}  # by the CLI's id: our id, and the step
        self._text: list[str] = []
        self._kept = 0  # the pieces of that text which a retry continues from
        self._thinking: list[str] = []
        self._child: Child | None = None
        self._seen: list[object] = []
        self._last: Reply | None = None
        self._answer: Callable[[Parts], None] = self.begin_turn

    @abstractmethod
    async def open(self) -> None:
        """Start the process and its conversation."""

    @abstractmethod
    def begin_turn(self, parts: Parts) -> None:
        """Send the user's message."""

    @abstractmethod
    async def handle(self, message: Json) -> Reply | None:
        """Act on one line of the CLI's. A reply ends the round."""

    # Rounds

    def continues(self, request: ModelRequest) -> bool:
        """Tell whether `request` is the last one with its reply and one more message."""
        before, last = self.request, self._last
        if not (last and self.is_alive and len(request.messages) == len(self._seen) + 2):
            return False
        *known, reply, new = request.messages
        return (
            _settings(request) == _settings(before)
            and list(map(_content, known)) == self._seen
            and (reply.role, reply.text.strip()) == ("assistant", last.text.strip())
            and [call.id for call in reply.tool_calls] == [call.id for call in last.tool_calls]
            and new.role == ("tool" if last.tool_calls else "user")
        )

    async def round(
        self, request: ModelRequest, listener: Listener, lost_steps: list[Json]
    ) -> Reply:
        """Run one round. `lost_steps` are what the CLI did in rounds that never gave a reply."""
        self.request, self.listener, self.steps = request, listener, lost_steps
        try:
            if self.acts_unasked:
                await self.context.begin_acting()
            if self._child:
                self._answer(request.messages[-1].parts)
            else:
                opening = list(first_message(request.messages, lost_steps))
                await self.open()
                self.begin_turn(opening)
            while not (reply := await self.handle(await self.receive())):
                if not (self.running or self.acts_unasked):
                    await self.context.end_acting()
        finally:
            for call in list(self.running):
                self.end_tool(call, _UNFINISHED, ok=False)
            await self.context.end_acting()
        self._seen, self._last = list(map(_content, request.messages)), reply
        native = Native(request.model.id, to_json({"steps": self.steps}))
        return replace(reply, native=native) if self.steps else reply

    def text(self, delta: str) -> None:
        self._text.append(delta)
        self.listener.text(delta)

    def thinking(self, delta: str) -> None:
        self._thinking.append(delta)
        self.listener.thinking(delta)

    def record_usage(self, usage: Usage) -> None:
        """Note one request of the CLI's. The reply reports the latest; the others are charged."""
        self.context.spend(self.usage)
        self.usage = usage

    def new_paragraph(self) -> None:
        if any(map(str.strip, self._text)):
            self.text("\n\n")

    def keep_text(self) -> None:
        """Note that the text so far has entered the CLI's conversation."""
        self._kept = len(self._text)

    def drop_unkept_text(self) -> None:
        if len(self._text) > self._kept:
            self.retrying(1, 0, "the reply broke off")

    def retrying(self, attempt: int, seconds: float, message: str) -> None:
        self._text, self._thinking = self._text[: self._kept], []
        self.listener.retrying(attempt, seconds, f"{self.name}: {message}")
        if self._text:  # The listener has taken all of it back.
            self.listener.text("".join(self._text))

    def reply(self, finish_reason: str = "stop") -> Reply:
        """Return all that the model has said since the last call, and start afresh."""
        reply = Reply("".join(self._text), "".join(self._thinking), (), finish_reason, self.usage)
        self._text, self._thinking, self.usage, self._answer = [], [], Usage(), self.begin_turn
        self._kept = 0
        return reply

    def call_lua(self, name: str, arguments: Any, answer: Callable[[Parts], None]) -> Reply:
        """End the round with a call of a Lua tool. The next round gives `answer` its result."""
        arguments = arguments if isinstance(arguments, dict) else {}
        call = ToolCall(_new_id(), self.encoder.own_name(name), arguments)
        reply = replace(self.reply("tool_calls"), tool_calls=(call,))
        self._answer = answer
        return reply

    def not_logged_in(self) -> ProviderError:
        return ProviderError(f"{self.name} is not logged in; run `{self.login}`")

    # Its own tools

    @property
    def context(self) -> ProviderContext:
        assert self.request.context
        return self.request.context

    def start_tool(self, call: str, name: str, arguments: Json) -> None:
        so_far, own_id = self.reply("tool_calls"), _new_id()
        step = {"said": so_far.text, "tool": name, "arguments": clipped(json.dumps(arguments))}
        self.steps.append(step)
        self.running[call] = own_id, step
        self.listener.tool_started(ToolCall(own_id, name, arguments), so_far)

    def short_path(self, path: str) -> str:
        folder = self.context.folder
        return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else path

    async def refusal(self, call: str, actions: Sequence[Action]) -> str | None:
        for action in actions:
            if refusal := await self.context.refusal(action):
                return refusal
        self.approved.add(call)
        return None

    def end_tool(self, call: str, text: str, ok: bool, diff: str = "") -> None:
        if call in self.running:
            own_id, step = self.running.pop(call)
            step["result"] = clipped(text)
            self.listener.tool_ended(own_id, clipped(text, _SHOWN), ok, diff if ok else "")

    def check_approved(self, call: str) -> None:
        """Stop the CLI if a tool acted unasked, as another version or a policy might let it."""
        if call not in self.approved:
            raise ProviderError(
                f"{self.name} used a tool without asking, so it was stopped; update it, and check "
                "that no managed policy of its own allows tools"
            )

    # The process

    @property
    def is_alive(self) -> bool:
        return bool(self._child and self._child.is_alive)

    async def start(self, arguments: list[str], keys: Sequence[str], **variables: str) -> None:
        self._child = await self.context.start([self.program, *arguments], keys, **variables)

    def send(self, **message: Any) -> None:
        assert self._child
        self._child.send(dump(message) + b"\n")

    async def receive(self) -> Json:
        assert self._child
        while line := await self._child.output.readline():
            if line.startswith(b"{") and line.endswith(b"\n"):
                message: Json = json.loads(line)
                return message
        reason = (await self._child.last_words())[-500:] or "no reason given"
        raise ProviderError(f"{self.name} ended early: {reason}")

    def close(self) -> None:
        if self._child:
            # Its input stays open, or it would take that for an answer and call its model again.
            self._child.kill()


def _content(message: Message) -> object:
    return message.role, message.parts, message.tool_calls


def _settings(request: ModelRequest) -> tuple[object, ...]:
    """Return what a process is given only once, at its start."""
    folder = request.context and request.context.folder
    return request.model, list(request.tools), request.schema, request.thinking, folder


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:16]}"


class CliAdapter:
    """A provider behind a coding CLI. A subclass names the class that speaks to it."""

    process_type: ClassVar[type[CliProcess]]

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        self._endpoint = endpoint
        self._idle: dict[tuple[str, str], CliProcess] = {}  # The longest unused is first.
        self._lost_steps: dict[tuple[str, str], list[Json]] = {}

    async def round(self, request: ModelRequest, listener: Listener) -> Reply:
        key = request.conversation, request.model.id
        process = self._idle.pop(key, None)  # Two rounds at once must never share one.
        if process and not process.continues(request):
            process.close()
            process = None
        process = process or self.process_type(self._endpoint.program, request, listener)
        try:
            reply = await process.round(request, listener, self._lost_steps.pop(key, []))
        except BaseException as error:
            process.close()
            if process.steps:
                self._lost_steps[key] = process.steps
            if isinstance(error, ProviderError) and faults.classify(str(error)) is Refusal.TOO_LONG:
                raise Overflow(str(error)) from None
            raise
        if other := self._idle.pop(key, None):
            other.close()
        self._idle[key] = process
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(next(iter(self._idle))).close()
        return reply

    async def models(self) -> list[ModelInfo]:
        return [ModelInfo(f"{self._endpoint.name}/{name}") for name in self.process_type.models]

    async def info(self, model: ModelName) -> ModelInfo:
        return ModelInfo(model.id)  # It has no window, since the CLI compacts for itself.

    async def preload(self, model: ModelName) -> None:
        pass

    async def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()
