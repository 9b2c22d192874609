"""A conversation as plain values, the same for every provider."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


UPLOADS = "workshop-upload-"  # The temporary folders of uploaded files begin so.
_ATTACHED = re.compile(
    r'(?:\A|\n\n)(?:<(file\d*) name="([^\n]{1,255})">\n(.*?)(?:\n</\1>(?=\n\n|\Z)|\Z)'
    r"|\[image ([^\]\n]{0,80}) #([0-9a-f]{16})\])",
    re.S,
)


def without_none(**fields: Any) -> Json:
    """Drop the fields that are None, which Lua would read as json.null rather than nil."""
    return {name: value for name, value in fields.items() if value is not None}


def attached_name(path: Path, folder: Path | None) -> str:
    """Name a file of the workspace by its path there, and any other, such as an upload, alone."""
    path = Path(os.path.abspath(path))
    if not (folder and path.is_relative_to(folder)):
        return path.name
    name = path.relative_to(folder).as_posix()
    return path.name if UPLOADS in name or len(name) > 255 else name


def file_block(name: str, text: str) -> str:
    """Wrap a text that is attached to a message, in a tag that the text itself does not close."""
    taken = set(re.findall(r"\n</(file\d*)>", text))
    tags = ("file", *(f"file{number}" for number in range(2, len(taken) + 2)))
    tag = next(tag for tag in tags if tag not in taken)
    return f'<{tag} name="{name}">\n{text}\n</{tag}>'


def parse_attachments(message: str) -> tuple[str, list[dict[str, str]]]:
    """Split a message into what was typed and its attachments.

    Each attachment has a `name`, and either its `text` or its picture's `hash`.
    """
    attached = [
        {"name": file, "text": text} if file else {"name": picture, "hash": digest}
        for _, file, text, picture, digest in _ATTACHED.findall(message)
    ]
    return _ATTACHED.sub("", message), attached


def split_off_files(message: str) -> tuple[str, list[str]]:
    """Split a message into what was typed and its attachments, each as a message holds it."""
    return _ATTACHED.sub("", message), [found[0].lstrip() for found in _ATTACHED.finditer(message)]


def as_one_message(messages: Iterable[str]) -> str:
    """Join messages that go back to the operator, with all of their attachments at the end."""
    parts = list(map(split_off_files, messages))
    typed = "\n".join(text for text, _ in parts if text)
    return "\n\n".join(filter(None, [typed, *(file for _, files in parts for file in files)]))


class Image(Struct, frozen=True):
    url: str  # an address, or a `data:` URL in base64


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: Json
    problem: str | None = None  # why the model's arguments were unreadable; they are then {}


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: Json  # JSON Schema of an object
    encoded: dict[object, Any] = {}  # A provider caches its encoding of the tool here.


class Native(Struct, frozen=True):
    """What a provider needs back with its own reply, such as signed reasoning."""

    model: str  # `provider/name`: no other model is ever sent `data`
    data: Any


class Message(Struct, frozen=True, eq=False):
    role: Role
    parts: tuple[str | Image, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    native: Native | None = None
    # The same object comes back every round, so a provider keeps its encoding of it here.
    encoded: dict[object, Any] = {}

    @property
    def has_picture(self) -> bool:
        return Image in map(type, self.parts)

    @property
    def text(self) -> str:
        return "\n\n".join(part for part in self.parts if isinstance(part, str))


class Usage(Struct, frozen=True):
    prompt_tokens: int | None = None  # all input, cached or not
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_tokens: int | None = None  # the part of the input that was put in the cache
    cost: float | None = None  # in dollars, if the server says


class Reply(Struct, frozen=True):
    """One complete answer of a model."""

    text: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str = "stop"  # or tool_calls, length, refusal, error
    usage: Usage = Usage()
    native: Native | None = None
    vendor_reason: str = ""  # the server's own word for why it finished
    queued_seconds: float = 0  # It waited so long for an embedded model to load or to be free.
