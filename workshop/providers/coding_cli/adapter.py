"""What the coding CLIs share: a process for each conversation, spoken to in lines of JSON.

When the CLI calls one of Lua's tools, the round ends with that call while the CLI waits, and the
next round answers it. The CLI is read only during a round, so all that it asks belongs to one.
"""

import asyncio
import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from workshop.config.values import Limits
from workshop.messages import Image, Json, Message, Native, Reply, ToolCall, Usage
from workshop.providers import faults
from workshop.providers.base import (
    Action,
    Child,
    Listener,
    ModelInfo,
    ModelName,
    Overflow,
    ProviderContext,
    ProviderError,
    Request,
)
from workshop.providers.encoding import Encoder, dump
from workshop.providers.endpoints import Endpoint

Parts = Sequence[str | Image]

_WHOLE_RESULTS = 100_000  # characters of the latest results of Lua's tools, in a handover
_MOST_WAITING = 4  # processes kept between rounds; each takes hundreds of megabytes
_REMEMBERED, _SHOWN = 2000, 50_000  # characters of a tool's result
_UNFINISHED = "This had not finished, so its outcome is unknown."
_HANDOVER = (
    "You are taking over a conversation. This is its record, one JSON object a line. All that it "
    "tells of has happened, so repeat none of it. Go on from its end, as the assistant."
)


class Session(ABC):
    """One process. A subclass speaks its protocol."""

    name: ClassVar[str]
    login: ClassVar[str]  # the command that logs in
    models: ClassVar[tuple[str, ...]]

    def __init__(self, program: str, request: Request, listener: Listener) -> None:
        self.program, self.request, self.listener = program, request, listener
        self.names = Encoder(request)
        self.steps: list[Json] = []  # what its own tools have done in this round
        self.usage = Usage()
        self.approved: set[str] = set()
        self.running: dict[str, tuple[str, Json]] = {}  # by the CLI's id: our id, and the step
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._errors = ""
        self._child: Child | None = None
        self._seen: list[object] = []
        self._last: Reply | None = None
        self._answer: Callable[[Parts], None] = self.say

    @abstractmethod
    async def open(self) -> None:
        """Start the process and its conversation."""

    @abstractmethod
    def say(self, parts: Parts) -> None:
        """Begin a turn."""

    @abstractmethod
    async def handle(self, message: Json) -> Reply | None:
        """Act on one line of the CLI's. A reply ends the round."""

    # Rounds

    def continues(self, request: Request) -> bool:
        """Whether `request` is the last one with its reply and one more message."""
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

    async def round(self, request: Request, listener: Listener, lost: list[Json]) -> Reply:
        """`lost` are the steps of rounds that never gave a reply."""
        self.request, self.listener, self.steps = request, listener, lost
        try:
            if self._child:
                self._answer(request.messages[-1].parts)
            else:
                opening = list(_opening(request.messages, lost))
                await self.open()
                self.say(opening)
            while not (reply := await self.handle(await self.receive())):
                pass
        finally:
            for call in list(self.running):
                self.end_tool(call, _UNFINISHED, ok=False)
        self._seen, self._last = list(map(_content, request.messages)), reply
        native = Native(request.model.id, dump({"steps": self.steps}).decode())
        return replace(reply, native=native) if self.steps else reply

    def text(self, delta: str) -> None:
        self._text.append(delta)
        self.listener.text(delta)

    def thinking(self, delta: str) -> None:
        self._thinking.append(delta)
        self.listener.thinking(delta)

    def count(self, usage: Usage) -> None:
        """One request of the CLI's. The latest tells how long the conversation is."""
        self.context.spend((self.usage.prompt_tokens or 0) + (self.usage.completion_tokens or 0))
        self.usage = usage

    def new_paragraph(self) -> None:
        if any(map(str.strip, self._text)):
            self.text("\n\n")

    def retrying(self, attempt: int, seconds: float, message: str) -> None:
        self._text, self._thinking = [], []
        self.listener.retrying(attempt, seconds, f"{self.name}: {message}")

    def reply(self, finish_reason: str = "stop") -> Reply:
        """All that was said since the last call."""
        reply = Reply("".join(self._text), "".join(self._thinking), (), finish_reason, self.usage)
        self._text, self._thinking, self.usage, self._answer = [], [], Usage(), self.say
        return reply

    def call_lua(self, name: str, arguments: Any, answer: Callable[[Parts], None]) -> Reply:
        arguments = arguments if isinstance(arguments, dict) else {}
        call = ToolCall(_new_id(), self.names.own_name(name), arguments)
        reply = replace(self.reply("tool_calls"), tool_calls=(call,))
        self._answer = answer
        return reply

    @property
    def system(self) -> str:
        return "\n\n".join(each.text for each in self.request.messages if each.role == "system")

    def not_logged_in(self) -> ProviderError:
        return ProviderError(f"{self.name} is not logged in; run `{self.login}`")

    # Its own tools

    @property
    def context(self) -> ProviderContext:
        assert self.request.context
        return self.request.context

    def start_tool(self, call: str, name: str, arguments: Json) -> None:
        so_far, own_id = self.reply("tool_calls"), _new_id()
        step = {"said": so_far.text, "tool": name, "arguments": _clipped(json.dumps(arguments))}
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
            step["result"] = _clipped(text)
            self.listener.tool_ended(own_id, _clipped(text, _SHOWN), ok, diff if ok else "")

    def check_approved(self, call: str) -> None:
        """For a tool that has acted. Another version, or a managed policy, might not ask first."""
        if call not in self.approved:
            raise ProviderError(
                f"{self.name} used a tool without asking, so it was stopped; update it, and check "
                "that no managed policy of its own allows tools"
            )

    # The process

    @property
    def is_alive(self) -> bool:
        return bool(self._child and not self._child.input.is_closing())

    async def start(self, arguments: list[str], keys: Sequence[str], **variables: str) -> None:
        self._child = await self.context.start([self.program, *arguments], keys, **variables)
        self._reading_errors = asyncio.create_task(self._read_errors(self._child))

    async def _read_errors(self, child: Child) -> None:
        while data := await child.errors.read(2**16):
            self._errors = (self._errors + data.decode(errors="replace"))[-500:]
        child.input.close()  # only now, or it would take that as an answer and ask its model again

    def send(self, **message: Any) -> None:
        assert self._child
        self._child.input.write(dump(message) + b"\n")

    async def receive(self) -> Json:
        assert self._child
        while line := await self._child.output.readline():
            if line.startswith(b"{") and line.endswith(b"\n"):
                message: Json = json.loads(line)
                return message
        await asyncio.wait([self._reading_errors], timeout=1)
        raise ProviderError(f"{self.name} ended early: {self._errors.strip() or 'no reason given'}")

    def close(self) -> None:
        if self._child:
            self._child.kill()


class CodingCli:
    """A provider, once it has a kind of session."""

    session: ClassVar[type[Session]]

    def __init__(self, endpoint: Endpoint, limits: Limits) -> None:
        self._endpoint = endpoint
        self._sessions: dict[tuple[str, str], Session] = {}  # the longest unused first
        self._lost: dict[tuple[str, str], list[Json]] = {}

    async def round(self, request: Request, listener: Listener) -> Reply:
        key = request.conversation, request.model.id
        session = self._sessions.pop(key, None)  # so two rounds at once never share one
        if session and not session.continues(request):
            session.close()
            session = None
        session = session or self.session(self._endpoint.program, request, listener)
        try:
            reply = await session.round(request, listener, self._lost.pop(key, []))
        except BaseException as error:
            session.close()
            if session.steps:
                self._lost[key] = session.steps
            if isinstance(error, ProviderError) and faults.is_overflow(str(error)):
                raise Overflow(str(error)) from None
            raise
        if other := self._sessions.pop(key, None):
            other.close()
        self._sessions[key] = session
        if len(self._sessions) > _MOST_WAITING:
            self._sessions.pop(next(iter(self._sessions))).close()
        return reply

    async def models(self) -> list[ModelInfo]:
        return [ModelInfo(f"{self._endpoint.name}/{name}") for name in self.session.models]

    async def info(self, model: ModelName) -> ModelInfo:
        return ModelInfo(model.id)  # no window: the CLI compacts for itself

    async def preload(self, model: ModelName) -> None:
        pass

    async def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()


def _content(message: Message) -> object:
    return message.role, message.parts, message.tool_calls


def _settings(request: Request) -> tuple[object, ...]:
    """What a process is given once, at its start."""
    folder = request.context and request.context.folder
    return request.model, list(request.tools), request.schema, request.thinking, folder


def _opening(messages: Sequence[Message], lost: list[Json]) -> Iterator[str | Image]:
    """A new process's first message: the user's own, after a record of any that came before."""
    said = [message for message in messages if message.role != "system"]
    last = said.pop().parts if said[-1].role == "user" and not lost else ()
    if said:
        lines = [line for message in said for line in _record(message)]
        room = _WHOLE_RESULTS
        for line in reversed(lines):
            if line["role"] == "tool":
                line["text"] = _clipped(line["text"], max(room, _REMEMBERED))
                room -= len(line["text"])
        lines += [{"role": "assistant", "before it was interrupted": lost}] if lost else []
        yield "\n".join([_HANDOVER, *(dump(line).decode() for line in lines)])
        yield from (part for message in said for part in message.parts if isinstance(part, Image))
    yield from last


def _record(message: Message) -> Iterator[Json]:
    data = message.native.data if message.native else None
    if isinstance(data, str) and data.startswith('{"steps":'):  # of either CLI
        yield from ({"role": "assistant", **step} for step in json.loads(data)["steps"])
    calls = [{"tool": call.name, "arguments": call.arguments} for call in message.tool_calls]
    yield {"role": message.role, "text": message.text} | ({"calls": calls} if calls else {})


def _clipped(text: str, limit: int = _REMEMBERED) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[…]\n{text[-limit // 2 :]}"


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:16]}"
