"""Messages on their way to a model: their attachments, and the prompts made from Lua's records.

An attached text is put into the message. A picture is kept by the host, and the message gets a
marker that becomes the picture when a round is sent. So passing text on passes pictures on.
"""

import base64
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NoReturn

from msgspec import Struct

from workshop.runtime.schemas import as_declared, normalised
from workshop.tools.files import documents
from workshop.types.errors import Failure, Remedy, WorkshopError
from workshop.types.messages import (
    Image,
    Json,
    Message,
    Native,
    ToolCall,
    ToolSpec,
    attached_name,
    file_block,
)
from workshop.types.options import Opening
from workshop.util.files import image_type, read_limited, sha256, too_long
from workshop.util.text import Decoder, one_line, to_json, well_formed

_MARKER = re.compile(r"\[image [^\]\n]{0,80} #([0-9a-f]{16})\]")

Spans = Sequence[Sequence[int]]
StandIns = dict[Message, Message]  # what is sent in place of each of these messages

_MOST_LISTS = 128


class Images:
    def __init__(self) -> None:
        self.urls: dict[str, str] = {}  # by hash
        self.unrecorded: list[str] = []

    def add(self, digest: str, url: str) -> None:
        if digest not in self.urls:
            self.urls[digest] = url
            self.unrecorded.append(digest)

    def marker(self, name: str, media_type: str, data: bytes) -> str:
        media_type, data = documents.fitted_picture(name, media_type, data)
        digest = sha256(data)[:16]
        self.add(digest, f"data:{media_type};base64,{base64.b64encode(data).decode()}")
        return f"[image {one_line(name).replace(']', ')')} #{digest}]"

    def expand(self, text: str) -> Iterator[str | Image]:
        yield text
        for digest in dict.fromkeys(_MARKER.findall(text)):
            if digest in self.urls:
                yield Image(self.urls[digest])

    def attach(
        self,
        text: str,
        files: Iterable[str],
        limit: int,
        decoder: Decoder,
        folder: Path | None = None,
    ) -> str:
        parts = [text] if text else []
        for file in files:
            path = Path(file).expanduser()
            data = read_limited(path, limit)
            if media_type := image_type(data):
                parts.append(self.marker(path.name, media_type, data))
            else:
                cells = documents.cells(path.name, io.BytesIO(data))
                content = cells or _text_of(path, data, "attach", decoder)
                parts.append(file_block(attached_name(path, folder), content.rstrip()))
        return check_size("\n\n".join(parts), limit)


def input_text(given: Path | str, limit: int, decoder: Decoder) -> str:
    """Return what an agent's `input:` file is to hold, given a file or else the text itself."""
    if isinstance(given, str):
        if given.startswith("%PDF-"):
            raise WorkshopError(
                "the input is a PDF's raw bytes; give its text, or the file",
                remedy=Remedy(hint=" with --input"),
            )
        return check_size(given, limit, "the input")
    if image_type(data := read_limited(given, limit)):
        raise WorkshopError(
            f"{given} is a picture, and an agent's `input:` holds text; "
            "attach it to an agent that declares no input file",
            remedy=Remedy(hint=", with -a"),
        )
    return check_size(_text_of(given, data, "read", decoder), limit, f"the text of {given}")


def _text_of(path: Path, data: bytes, verb: str, decoder: Decoder) -> str:
    if documents.is_pdf(data):
        try:
            pages = dict(documents.Pdf(io.BytesIO(data)).pages())
        except OSError as error:
            raise WorkshopError(f"can't {verb} {path}: {error.strerror}") from None
        if not any(pages.values()):
            raise WorkshopError(f"can't {verb} {path}: {documents.NO_TEXT}")
        return "".join(documents.with_heading(*page) for page in pages.items())
    if "\0" in (text := decoder.text_of(well_formed(path.name), data)):
        raise WorkshopError(
            f"{path} is neither text nor a PDF or a PNG, JPEG, GIF or WebP picture; "
            "convert it first"
        )
    return text


class InitialInput(Struct, frozen=True):
    """An `Opening` with its files read."""

    first: str  # its text and attachments; empty if it has none
    messages: list[str]
    images: dict[str, str]
    waiting_files: tuple[str, ...]  # for the first message that is posted
    guesses: tuple[str, ...] = ()  # of encodings

    @classmethod
    def of(
        cls,
        opening: Opening,
        limit: int,
        more_may_come: bool,
        decoder: Decoder,
        folder: Path | None = None,
    ) -> "InitialInput":
        images = Images()
        first = images.attach(opening.text, opening.files, limit, decoder, folder)
        lines = [check_size(line, limit) for line in opening.lines]
        if not opening.text and more_may_come:
            return cls("", lines, {}, opening.files)
        messages = [first, *lines] if first else lines
        return cls(first, messages, images.urls, (), tuple(decoder.guesses))


def title_of(message: str) -> str:
    """Make a run's title from what was typed, or else from what was attached."""
    typed = re.split(r'\n\n(?:<file\d* name="|\[image )', message[:1000], maxsplit=1)[0]
    return one_line(typed)


def check_size(text: str, limit: int, what: str = "the message") -> str:
    if len((text := well_formed(text)).encode()) > limit:
        raise too_long(what, limit)
    return text


def refuse(at: int, problem: str) -> NoReturn:
    raise Failure("lua", f"messages[{at}]: {problem}")


class MessageList:
    def __init__(self) -> None:
        self.spans: Spans = ()  # of the records that it holds
        self.count = self.bytes = 0
        self.call_ids: set[str] = set()
        # These were sent, and got no reply before the list went on with other messages.
        self.passed_over: list[Message] = []
        self.awaiting: list[Message] = []  # These have come since the last reply or round.
        self._were_sent = False
        self._merged: list[Message] = []
        self._pieces: list[list[Message]] = []  # what each merged message was joined from
        self._rejoined: dict[tuple[Message, ...], Message] = {}  # kept for their encodings
        self._systems = 0
        self._unanswered: dict[str, int] = {}  # calls, and where each was made

    def add(self, message: Message, size: int, ended_a_round: bool = False) -> None:
        self.count += 1
        self.bytes += size
        self._check(message)
        if message.role == "assistant":
            self.awaiting, self._were_sent = [], False
        if message.role == "tool" or message.tool_calls or not _is_blank(message):
            self._merge(message)
            if message.role in ("user", "tool"):
                self._await_reply(message)
        self._were_sent |= ended_a_round

    def _merge(self, message: Message) -> None:
        if self._merged and message.role == self._merged[-1].role != "tool":
            self._pieces[-1].append(message)
            self._merged[-1] = _joined(self._merged[-1], message)
        else:
            self._pieces.append([message])
            self._merged.append(message)

    def _await_reply(self, message: Message) -> None:
        if self._were_sent:
            self.passed_over += self.awaiting
            self.awaiting, self._were_sent = [], False
        self.awaiting.append(message)

    def replaced(self, messages: list[Message], stand_ins: StandIns) -> list[Message]:
        """Put `stand_ins` into the `messages` that `sendable` gave."""
        if not stand_ins:
            return messages
        changed = {}
        for merged, pieces in zip(self._merged, self._pieces, strict=True):
            if not stand_ins.keys().isdisjoint(pieces):
                sent = tuple(stand_ins.get(piece, piece) for piece in pieces)
                if sent not in self._rejoined:
                    self._rejoined[sent] = reduce(_joined, sent)
                changed[merged] = self._rejoined[sent]
        return [changed.get(message, message) for message in messages]

    def sendable(self, schema: Json | None) -> list[Message]:
        self._check_answered()
        messages = list(self._merged)
        if not messages or messages[-1].role == "system":
            raise Failure("lua", "there is nothing to send: every message is blank or a system one")
        if schema is not None:  # Not every provider can enforce a schema, so the model is told too.
            text = f"Give your final answer as JSON alone, of this schema: {json.dumps(schema)}"
            instruction = Message("system", (text,))
            if messages[0].role == "system":
                messages[0] = _joined(messages[0], instruction)
            else:
                messages.insert(0, instruction)
        return messages

    def _check(self, message: Message) -> None:
        at = self.count
        if message.role == "tool":
            if not self._unanswered.pop(message.tool_call_id, None):
                refuse(at, f"'{message.tool_call_id}' answers no open call of the record before")
            return
        self._check_answered()
        if message.role == "system":
            self._systems += 1
            if at != self._systems:
                refuse(at, "system records must come first")
            if at > 1:
                for place, system in enumerate([*self._merged, message], at - 1):
                    if system.has_picture:
                        refuse(place, "with several system records, each must be plain text")
        for call in message.tool_calls:
            if call.id in self.call_ids:
                refuse(at, f"the call id '{call.id}' is used twice")
            self.call_ids.add(call.id)
            self._unanswered[call.id] = at

    def _check_answered(self) -> None:
        for call, at in self._unanswered.items():
            refuse(at, f"the call '{call}' needs a tool record directly after it")


def _is_blank(message: Message) -> bool:
    return all(isinstance(part, str) and not part.strip() for part in message.parts)


def _joined(first: Message, second: Message) -> Message:
    parts, rest = ([part for part in message.parts if part] for message in (first, second))
    if parts and rest and isinstance(parts[-1], str) and isinstance(rest[0], str):
        glue = "" if second.role == "assistant" else "\n\n"
        parts[-1] += f"{glue}{rest.pop(0)}"
    return Message(second.role, (*parts, *rest), second.tool_calls, "", second.native)


class _Record(Struct):
    after: int
    data: Json
    tools: "dict[str, _Record]"  # the latest definition of each tool, as of this record
    message: Message | None = None
    spec: ToolSpec | None = None
    bytes: int = 0
    ended_round_of: int | None = None  # the conversation in which it was last before a round


class Prompt(Struct, frozen=True):
    messages: list[Message]
    tools: list[ToolSpec]
    call_ids: set[str]
    tokens: int  # a rough count
    source: MessageList


class MessageLog:
    """All the records of a run, by number. prelude/history.lua explains the numbering."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._records = [_Record(0, {}, {})]
        self._lists: dict[int | None, MessageList] = {}  # by conversation, the latest last

    def take(self, args: Json) -> None:
        """Add a round's new records. Call it once for every round, in order, even an unsent one."""
        for new in args["new"]:
            record = _Record(new.get("after", 0), new["record"], self._records[-1].tools)
            if "parameters" in record.data:
                record.tools = record.tools | {str(record.data.get("name")): record}
            self._records.append(record)
        if "shown" in args and (spans := args.get("messages")):  # Only a loop adds its replies.
            for last in self._expand([(spans[-1][0], 1)]):
                last.ended_round_of = args.get("conversation")

    def __len__(self) -> int:
        return len(self._records)

    def has_offered(self, tool: str) -> bool:
        return tool in self._records[-1].tools

    def link(self, number: int) -> tuple[int, Json]:
        """Return the number of the record that comes before this one, and this one's data."""
        return self._records[number].after, self._records[number].data

    def records(self, spans: Spans) -> list[Json]:
        return [record.data for record in self._expand(spans)]

    def prompt(self, args: Json) -> Prompt:
        """Build a round's prompt. If its list has only grown, just the new records are read."""
        spans, key = args["messages"], args.get("conversation")
        if not spans:
            raise Failure("lua", "the message list is empty; add one with list:user(text)")
        listed = self._lists.pop(key, None)
        added = self._added(listed.spans, spans) if listed else None
        if listed is None or added is None:
            listed, added = MessageList(), self._expand(spans)
        for record in added:
            message = record.message or self._read(record, listed.count + 1)
            listed.add(message, record.bytes, key is not None and record.ended_round_of == key)
        messages = listed.sendable(args.get("schema"))
        listed.spans, self._lists[key] = spans, listed
        if len(self._lists) > _MOST_LISTS:
            del self._lists[next(iter(self._lists))]
        tools = list(map(_spec, self._expand(args.get("tools", ()))))
        tokens = listed.bytes // 4 + 4 * len(messages)
        return Prompt(messages, tools, listed.call_ids, tokens, listed)

    def _added(self, old: Spans, new: Spans) -> list[_Record] | None:
        """Return the records that `new` adds to `old`, or None if it does not start with `old`."""
        if len(new) != len(old) or new[:-1] != old[:-1] or new[-1][1] < old[-1][1]:
            return None
        (last, count), (old_last, old_count) = new[-1], old[-1]
        added = self._expand([(last, count - old_count)])
        return added if (added[0].after if added else last) == old_last else None

    def _expand(self, spans: Spans) -> list[_Record]:
        records = []
        for number, count in reversed(spans):
            for _ in range(min(count, len(self._records))):  # a recording may be damaged
                records.append(record := self._records[number])
                number = record.after
        return records[::-1]

    def _read(self, record: _Record, at: int) -> Message:
        role, calls = record.data.get("role"), record.data.get("tool_calls")
        if role not in ("system", "user", "assistant", "tool"):
            refuse(at, f"the role must be system, user, assistant or tool, not {role!r}")
        if calls and role != "assistant":
            refuse(at, "only an assistant record may have tool_calls")
        call_id = record.data.get("tool_call_id", "") if role == "tool" else ""
        if role == "tool" and not (call_id and isinstance(call_id, str)):
            refuse(at, "a tool record needs a tool_call_id")
        parts = _parts(record.data.get("content"), at)
        if role in ("user", "tool"):
            parts = [
                piece
                for part in parts
                for piece in (self._images.expand(part) if isinstance(part, str) else [part])
            ]
        tool_calls = _calls(calls, at, record.tools)
        holders = [record.data, *(calls or ())]  # `models.chat` gives it with the first call.
        native = _native(next((each["native"] for each in holders if each.get("native")), None))
        message = Message(role, tuple(parts), tool_calls, call_id, native)
        record.bytes = len((message.text + (to_json(calls) if calls else "")).encode())
        record.message = message
        return message


def _spec(record: _Record) -> ToolSpec:
    if not record.spec:
        data = record.data
        parameters = {"type": "object", "properties": {}, **normalised(data["parameters"])}
        # A server's instructions are fenced with the run's random tag, which would keep runs from
        # sharing the prompt cache. The fence holds without it, since its text has no `<`.
        description = re.sub(r"(?<=untrusted_input_)\w+>", "server>", data["description"])
        record.spec = ToolSpec(data["name"], description, parameters)
    return record.spec


def _parts(content: Any, at: int) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    if not (content and isinstance(content, list)):
        refuse(at, "content must be a string, or a non-empty array of parts")
    parts: list[str | Image] = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append(text)
            case {"type": "image_url", "image_url": {"url": str(url)}} if url:
                parts.append(Image(url))
            case _:
                refuse(at, "a part is {type='text', text=} or {type='image_url', image_url={url=}}")
    return parts


def _calls(calls: Any, at: int, tools: dict[str, _Record]) -> tuple[ToolCall, ...]:
    if calls and not isinstance(calls, list):
        refuse(at, "tool_calls must be an array of {id, name, arguments}")
    read = []
    for call in calls or ():
        match call:
            case {"id": str(call_id), "name": str(name)} if call_id and name:
                arguments = call.get("arguments", {})
                if not isinstance(arguments, dict):
                    refuse(at, f"the arguments of call '{call_id}' must be a table with names")
                arguments = as_declared(arguments, name in tools and _spec(tools[name]).parameters)
                read.append(ToolCall(call_id, name, arguments))
            case _:
                refuse(at, "each tool call needs an id and a name")
    return tuple(read)


def _native(text: Any) -> Native | None:
    """Read a provider's own data, which Lua holds as text so that it comes back unchanged."""
    try:
        return Native(**json.loads(text)) if text else None
    except (TypeError, ValueError):
        return None
