"""What every wire does to a request: fit names and ids, and encode each message only once."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workshop.messages import Image, Json, Message, ToolCall, ToolSpec
from workshop.providers.base import Request
from workshop.text import well_formed

_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
_WITHDRAWN = "native withdrawn"


def dump(value: Any) -> bytes:
    return well_formed(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def dump_each(values: Iterable[Any]) -> bytes:
    """The inside of a JSON array."""
    return dump(list(values))[1:-1]


def with_list(fields: Json, name: str, items: Iterable[bytes]) -> bytes:
    """`fields` as JSON, with one more: a list of items that are encoded already."""
    return b'%s,"%s":[%s]}' % (dump(fields)[:-1], name.encode(), b",".join(filter(None, items)))


def anthropic_block(part: str | Image) -> Json:
    """For the Messages API, and for Claude Code, which must not load its SDK."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not part.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": part.url}}
    head, _, data = part.url.removeprefix("data:").partition(",")
    source = {"type": "base64", "media_type": head.partition(";")[0], "data": data}
    return {"type": "image", "source": source}


def call_id(given: str) -> str:
    return given if 0 < len(given) <= 40 and not _UNFIT.search(given) else _marked(given, 40)


def _marked(text: str, length: int) -> str:
    return f"{_UNFIT.sub('_', text)[: length - 9]}_{zlib.crc32(dump(text)):08x}"


def _plain(name: str) -> str:
    return _UNFIT.sub("_", name) if 0 < len(name) <= 64 else _marked(name, 64)


class Encoder:
    """One request's view of its tools and history."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._own = {
            tool.name: tool.name for tool in request.tools if _plain(tool.name) == tool.name
        }
        self._clashes: dict[str, str] = {}
        for name in sorted({tool.name for tool in request.tools} - set(self._own)):
            if _plain(name) in self._own:
                self._clashes[name] = _marked(name, 64)
            self._own[self.wire_name(name)] = name
        self._key = f"{request.model.id} {self._clashes}"

    def wire_name(self, name: str) -> str:
        return self._clashes.get(name) or _plain(name)

    def own_name(self, wire_name: str) -> str:
        return self._own.get(wire_name, wire_name)

    def tool(self, tool: ToolSpec, schema_field: str = "parameters") -> Json:
        schema = {"type": "object", **tool.parameters}
        schema["properties"] = schema.get("properties") or {}
        schema["required"] = schema.get("required") or []
        name = self.wire_name(tool.name)
        return {"name": name, "description": tool.description, schema_field: schema}

    def function(self, call: ToolCall) -> Json:
        return {"name": self.wire_name(call.name), "arguments": dump(call.arguments).decode()}

    def once(self, message: Message, encode: Callable[["Encoder", Message], list[Json]]) -> bytes:
        key = self._key, encode
        encoded: bytes | None = message.encoded.get(key)
        if encoded is None:
            encoded = message.encoded[key] = dump_each(encode(self, message))
        return encoded

    def native(self, message: Message) -> Any:
        """What this model asked to get back with `message`, if it was this model's."""
        native = message.native
        if not native or native.model != self.request.model.id or _WITHDRAWN in message.encoded:
            return None
        try:
            return json.loads(native.data)
        except (TypeError, ValueError):
            return None

    def withdraw_native(self) -> bool:
        """Send these messages without their native data from now on. False if they had none."""
        signed = [message for message in self.request.messages if self.native(message)]
        for message in signed:
            message.encoded.clear()
            message.encoded[_WITHDRAWN] = True
        return bool(signed)

    def in_order(self, message: Message) -> Iterator[tuple[str | ToolCall | None, Json]]:
        """A reply's text and calls, each with its native fields, among its native blocks (None).

        The layout holds only places, so an edited record is sent as it is now.
        """
        layout = self.native(message)
        layout = layout if isinstance(layout, list) else []
        text, calls = message.text, list(message.tool_calls)
        lengths = [slot["text"] for slot in layout if "text" in slot]
        held: list[Json] = []  # reasoning is refused unless something follows it
        if not lengths:
            at = next((at for at, slot in enumerate(layout) if "call" in slot), len(layout))
            layout.insert(at, {"text": 0, "fields": {}})
        for slot in layout + [{"call": True, "fields": {}}] * len(calls):
            piece: str | ToolCall
            if "text" in slot:
                length = slot["text"] if sum(lengths) == len(message.text) else len(text)
                piece, text = text[:length], text[length:]
                if not piece.strip():
                    continue
            elif "call" in slot:
                if not calls:
                    continue
                piece = calls.pop(0)
            else:
                held.append(slot["fields"])
                continue
            yield from ((None, block) for block in held)
            held.clear()
            yield piece, slot["fields"]
