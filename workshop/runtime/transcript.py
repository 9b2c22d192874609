"""Rebuilds a round's messages from the records that Lua has sent, and checks them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from workshop.errors import Failure
from workshop.messages import Image, Json, Message, Native, ToolCall, ToolSpec
from workshop.runtime.attachments import Images
from workshop.runtime.schemas import normalised


@dataclass(slots=True)
class _Record:
    after: int
    data: Json
    message: Message | None = None
    spec: ToolSpec | None = None
    bytes: int = 0


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    tools: list[ToolSpec]
    call_ids: set[str]
    tokens: int  # a rough count


class Transcript:
    """All the records of a run, by number. prelude/history.lua explains the numbering."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._records = [_Record(0, {})]
        self._joined: dict[tuple[Message, ...], Message] = {}
        self._wishes: dict[str, Message] = {}

    def take(self, args: Json) -> None:
        """Every round must come through here once, in order, whether or not it is sent."""
        self._records += (_Record(new.get("after", 0), new["record"]) for new in args["new"])

    def records(self, spans: Sequence[Sequence[int]]) -> list[Json]:
        return [record.data for record in self._expand(spans)]

    def prompt(self, args: Json) -> Prompt:
        records = self._expand(args["messages"])
        if not records:
            raise Failure("lua", "the message list is empty; add one with list:user(text)")
        for at, record in enumerate(records, 1):
            if not record.message:
                self._read(record, at)
        messages = [record.message for record in records if record.message]
        call_ids = _check_order(messages)
        merged = self._merge(messages)
        if all(message.role == "system" for message in merged):
            raise Failure("lua", "there is nothing to send: every message is blank or a system one")
        if "schema" in args:
            merged = self._asking_for(args["schema"], merged)
        tokens = sum(record.bytes for record in records) // 4 + 4 * len(merged)
        return Prompt(
            merged, list(map(_spec, self._expand(args.get("tools", ())))), call_ids, tokens
        )

    def _asking_for(self, schema: Json, messages: list[Message]) -> list[Message]:
        """Not every provider can hold a reply to a schema, so the model is told of it too."""
        text = f"Give your final answer as JSON alone, of this schema: {json.dumps(schema)}"
        wish = self._wishes.setdefault(text, Message("system", (text,)))
        if messages[0].role == "system":
            return [self._join((messages[0], wish)), *messages[1:]]
        return [wish, *messages]

    def _expand(self, spans: Sequence[Sequence[int]]) -> list[_Record]:
        records = []
        for number, count in reversed(spans):
            for _ in range(min(count, len(self._records))):  # a recording may be damaged
                records.append(record := self._records[number])
                number = record.after
        return records[::-1]

    def _read(self, record: _Record, at: int) -> None:
        role, calls = record.data.get("role"), record.data.get("tool_calls")
        if role not in ("system", "user", "assistant", "tool"):
            _refuse(at, f"the role must be system, user, assistant or tool, not {role!r}")
        if calls and role != "assistant":
            _refuse(at, "only an assistant record may have tool_calls")
        call_id = record.data.get("tool_call_id", "") if role == "tool" else ""
        if role == "tool" and not (call_id and isinstance(call_id, str)):
            _refuse(at, "a tool record needs a tool_call_id")
        parts = _parts(record.data.get("content"), at)
        if role in ("user", "tool"):
            parts = [
                piece
                for part in parts
                for piece in (self._images.expand(part) if isinstance(part, str) else [part])
            ]
        message = Message(
            role, tuple(parts), _calls(calls, at), call_id, _native(record.data.get("native"))
        )
        record.bytes = len(message.text.encode()) + (len(json.dumps(calls)) if calls else 0)
        record.message = message

    def _merge(self, messages: list[Message]) -> list[Message]:
        groups: list[list[Message]] = []
        for message in messages:
            if message.role != "tool" and not message.tool_calls and _is_blank(message):
                continue
            if groups and message.role == groups[-1][0].role != "tool":
                groups[-1].append(message)
            else:
                groups.append([message])
        return [group[0] if len(group) == 1 else self._join(tuple(group)) for group in groups]

    def _join(self, group: tuple[Message, ...]) -> Message:
        if group not in self._joined:
            last, parts = group[-1], list[str | Image]()
            glue = "" if last.role == "assistant" else "\n\n"
            for message in group:
                rest = [part for part in message.parts if part]
                if parts and rest and isinstance(parts[-1], str) and isinstance(rest[0], str):
                    parts[-1] += f"{glue}{rest.pop(0)}"
                parts += rest
            self._joined[group] = Message(last.role, tuple(parts), last.tool_calls, "", last.native)
        return self._joined[group]


def _refuse(at: int, problem: str) -> NoReturn:
    raise Failure("lua", f"messages[{at}]: {problem}")


def _is_blank(message: Message) -> bool:
    for part in message.parts:  # a plain loop: this runs over the whole list in every round
        if not isinstance(part, str) or (part and not part.isspace()):
            return False
    return True


def _spec(record: _Record) -> ToolSpec:
    if not record.spec:
        data = record.data
        parameters = {"type": "object", "properties": {}, **normalised(data["parameters"])}
        record.spec = ToolSpec(data["name"], data["description"], parameters)
    return record.spec


def _parts(content: Any, at: int) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    if not (content and isinstance(content, list)):
        _refuse(at, "content must be a string, or a non-empty array of parts")
    parts: list[str | Image] = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append(text)
            case {"type": "image_url", "image_url": {"url": str(url)}} if url:
                parts.append(Image(url))
            case _:
                _refuse(
                    at, "a part is {type='text', text=} or {type='image_url', image_url={url=}}"
                )
    return parts


def _calls(calls: Any, at: int) -> tuple[ToolCall, ...]:
    if calls and not isinstance(calls, list):
        _refuse(at, "tool_calls must be an array of {id, name, arguments}")
    read = []
    for call in calls or ():
        match call:
            case {"id": str(call_id), "name": str(name)} if call_id and name:
                arguments = call.get("arguments", {})
                if not isinstance(arguments, dict):
                    _refuse(at, f"the arguments of call '{call_id}' must be a table with names")
                read.append(ToolCall(call_id, name, arguments))
            case _:
                _refuse(at, "each tool call needs an id and a name")
    return tuple(read)


def _native(text: Any) -> Native | None:
    """Lua holds this as text, so that it comes back exactly as the provider gave it."""
    try:
        return Native(**json.loads(text)) if text else None
    except (TypeError, ValueError):
        return None


def _check_order(messages: list[Message]) -> set[str]:
    """Returns the ids of the calls."""
    ids: set[str] = set()
    unanswered: list[str] = []
    systems = caller = 0
    for at, message in enumerate(messages, 1):
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                _refuse(at, f"'{message.tool_call_id}' answers no open call of the record before")
            unanswered.remove(message.tool_call_id)
            continue
        if unanswered:
            break
        if message.role == "system":
            systems += 1
            if at != systems:
                _refuse(at, "system records must come first")
        for call in message.tool_calls:
            if call.id in ids:
                _refuse(at, f"the call id '{call.id}' is used twice")
            ids.add(call.id)
            unanswered.append(call.id)
            caller = at
    if unanswered:
        _refuse(caller, f"the call '{unanswered[0]}' needs a tool record directly after it")
    for at, message in enumerate(messages[:systems] if systems > 1 else (), 1):
        if any(isinstance(part, Image) for part in message.parts):
            _refuse(at, "with several system records, each must be plain text")
    return ids
