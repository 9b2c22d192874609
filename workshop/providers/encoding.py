"""Encodes a request for any protocol: names, ids and schemas are fitted, and messages are cached.

A schema may lose rules on the way, since the host checks each reply and call against all of it.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from workshop.providers import faults
from workshop.providers.base import ModelRequest, ProviderError, Refusal
from workshop.providers.caching import Marks
from workshop.providers.endpoints import Quirks
from workshop.types.messages import Image, Json, Message, ToolCall, ToolSpec
from workshop.util.fast_json import dump
from workshop.util.files import sha256
from workshop.util.text import plain_name, to_json

_KEPT = ("type", "description", "enum", "const")
_UNSUPPORTED = ("allOf", "prefixItems", "patternProperties", "$dynamicRef")
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "$ref", "not", "enum")
_MAX_NODES = 2000


_WITHDRAWN = "native withdrawn"

_PICTURE_NOTE = "[A picture is left out here, since this model refused it.]"


def with_list(fields: Json, name: str, items: Iterable[bytes]) -> bytes:
    """Encode `fields` with one more field, a list of items that are already encoded."""
    pieces = list(filter(None, items)) or [b""]  # One join copies a long history only once.
    pieces[0] = b'%s,"%s":[%s' % (dump(fields)[:-1], name.encode(), pieces[0])
    pieces[-1] += b"]}"
    return b",".join(pieces)


def overlaid(fields: Json, extra: Json) -> Json:
    """Lay the user's `body` over a request's fields. Tables that both have are merged."""
    return fields | {
        name: overlaid(fields[name], value)
        if isinstance(value, dict) and isinstance(fields.get(name), dict)
        else value
        for name, value in extra.items()
    }


def anthropic_block(part: str | Image) -> Json:
    """Make a block for the Messages API. It is here so that Claude Code needs no SDK."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not part.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": part.url}}
    head, _, data = part.url.removeprefix("data:").partition(",")
    source = {"type": "base64", "media_type": head.partition(";")[0], "data": data}
    return {"type": "image", "source": source}


def call_id(given: str) -> str:
    """Fit a call's id, which may be another provider's, to the strictest protocol."""
    return plain_name(given, 40)


def short_call_id(given: str) -> str:
    """Fit a call's id to Mistral's nine letters and digits."""
    if len(given) == 9 and given.isascii() and given.isalnum():
        return given
    return sha256(given.encode(errors="replace"))[:9]


def _readable(name: str) -> str:
    return plain_name(name, distinct=False)


class Encoder:
    """Encodes one request's tools and history, and maps tools' names to the wire and back."""

    def __init__(
        self, request: ModelRequest, quirks: Quirks | None = None, marks: Marks | None = None
    ) -> None:
        self.marks = marks or Marks()
        self.request, self.quirks = request, (quirks or Quirks()).for_model(request.model.name)
        self._own_names = {
            tool.name: tool.name for tool in request.tools if _readable(tool.name) == tool.name
        }
        self._clashes: dict[str, str] = {}
        for name in sorted({tool.name for tool in request.tools} - set(self._own_names)):
            if _readable(name) in self._own_names:
                self._clashes[name] = plain_name(name)
            self._own_names[self.wire_name(name)] = name
        self._cache_key = f"{request.model.id} {self._clashes} {self.marks.mark}"

    def wire_name(self, name: str) -> str:
        return self._clashes.get(name) or _readable(name)

    def own_name(self, wire_name: str) -> str:
        return self._own_names.get(wire_name, wire_name)

    def tool(self, tool: ToolSpec, schema_field: str = "parameters") -> Json:
        if (schema := tool.encoded.get(plain_object)) is None:
            schema = tool.encoded[plain_object] = plain_object(tool.parameters)
        name = self.wire_name(tool.name)
        return {"name": name, "description": tool.description, schema_field: schema}

    def function(self, call: ToolCall) -> Json:
        return {"name": self.wire_name(call.name), "arguments": to_json(call.arguments)}

    def marked(self, message: Message, blocks: list[Json]) -> list[Json]:
        """Put the cache's breakpoint among a message's `blocks`, if it has one."""
        if blocks and message in self.marks.blocks:
            blocks[self.marks.blocks[message]] |= self.marks.mark
        return blocks

    def each(
        self, messages: Iterable[Message], encode: Callable[["Encoder", Message], list[Json]]
    ) -> list[bytes]:
        """Encode the messages with `encode`, and keep the result on each for later rounds."""
        # Every round looks this up in every message, which is quickest if it is the same object.
        key = sys.intern(f"{self._cache_key} {id(encode)}")
        return [
            message.encoded.get(key)
            or message.encoded.setdefault(key, dump(encode(self, message))[1:-1])
            for message in messages
        ]

    def native(self, message: Message) -> Any:
        """Return the data that this model asked to get back with `message`, if it wrote it."""
        native = message.native
        if not native or native.model != self.request.model.id or _WITHDRAWN in message.encoded:
            return None
        try:
            return json.loads(native.data)
        except (TypeError, ValueError):
            return None

    def withdraw_native(self) -> bool:
        """Send these messages without native data from now on. Return whether any had some."""
        signed = [message for message in self.request.messages if self.native(message)]
        for message in signed:
            message.encoded.clear()
            message.encoded[_WITHDRAWN] = True
        return bool(signed)

    def in_order(self, message: Message) -> Iterator[tuple[str | ToolCall | None, Json]]:
        """Yield a reply's text and calls in their first order, each with its native fields.

        A native block, such as signed reasoning, comes as None with its fields. The layout holds
        only positions, so an edited message is sent as it is now.
        """
        layout = self.native(message)
        layout = layout if isinstance(layout, list) else []
        text, calls = message.text, list(message.tool_calls)
        lengths = [slot["text"] for slot in layout if "text" in slot]
        held: list[Json] = []  # Reasoning is refused unless something follows it.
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


def refuses_pictures(request: ModelRequest, error: ProviderError) -> bool:
    refusal = error.refusal or faults.classify(str(error))  # A coding CLI gives only words.
    is_final = refusal is Refusal.PICTURE and not error.retryable
    return is_final and any(message.has_picture for message in request.messages)


def without_pictures(message: Message) -> Message:
    """Return `message` with a note in place of each picture."""
    parts = tuple(_PICTURE_NOTE if isinstance(part, Image) else part for part in message.parts)
    return replace(message, parts=parts, encoded={})


def withdraw_pictures(request: ModelRequest) -> bool:
    """Mark the pictures as left out for this model, and return whether there were any.

    Those in the user's latest message stay, because they are the question.
    """
    messages = request.messages[:-1] if request.messages[-1].role == "user" else request.messages
    shown = [message for message in messages if message.has_picture]
    for message in shown:
        message.encoded[_PICTURE_NOTE, request.model.id] = without_pictures(message)
    return bool(shown)


def without_withdrawn(request: ModelRequest) -> ModelRequest:
    key = _PICTURE_NOTE, request.model.id
    messages: list[Message] = [message.encoded.get(key, message) for message in request.messages]
    return replace(request, messages=messages)


class _Inexpressible(Exception):
    pass


def closed(schema: Json, *, all_required: bool = False) -> Json | None:
    """Close every object of `schema` and fill in its references. Return None if that fails."""
    nodes = 0

    def convert(node: Any, inside: tuple[str, ...]) -> Json:
        nonlocal nodes
        nodes += 1
        if not isinstance(node, dict) or nodes > _MAX_NODES or any(w in node for w in _UNSUPPORTED):
            raise _Inexpressible
        if reference := node.get("$ref"):
            if reference in inside:
                raise _Inexpressible
            return convert(_target(schema, reference), (*inside, reference))
        result = {word: node[word] for word in _KEPT if word in node}
        kinds = node.get("type", [])
        if options := node.get("anyOf") or node.get("oneOf"):
            if "properties" in node:
                raise _Inexpressible
            return {"anyOf": [convert(option, inside) for option in options]}
        if "object" in kinds or "properties" in node:
            fields, required = node.get("properties") or {}, node.get("required") or []
            if node.get("additionalProperties", not fields) is not False:
                raise _Inexpressible
            if set(required) - set(fields) or (all_required and set(fields) - set(required)):
                raise _Inexpressible
            result.setdefault("type", "object")
            result["properties"] = {
                name: convert(member, inside) for name, member in fields.items()
            }
            result |= {"required": required, "additionalProperties": False}
        if "array" in kinds:
            result["items"] = convert(node.get("items"), inside)
        if not result.keys() - {"description"}:
            raise _Inexpressible
        return result

    try:
        return convert(schema, ())
    except _Inexpressible:
        return None


def for_openai(schema: Json) -> Json | None:
    """Make the format that both of OpenAI's protocols take. It is strict if no answer is lost."""
    if schema.get("type") != "object":
        return None
    strict = closed(schema, all_required=True)
    return {"name": "reply", "schema": strict or schema, "strict": bool(strict)}


def plain_object(schema: Json) -> Json:
    """Give a tool's schema the root that vendors demand: one object, with no alternatives."""
    properties: dict[str, list[Any]] = {}
    followed: dict[str, list[str]] = {}

    def gather(node: Any) -> list[str]:
        """Collect the properties of every branch, and return those that are always required."""
        if not isinstance(node, dict):
            return []
        for name, member in (node.get("properties") or {}).items():
            if member not in properties.setdefault(name, []):
                properties[name].append(member)
        required = list(node.get("required") or [])
        if isinstance(reference := node.get("$ref"), str):
            if reference not in followed:
                followed[reference] = []  # This ends a cycle.
                followed[reference] = gather(_target(schema, reference))
            required += followed[reference]
        for part in node.get("allOf") or ():
            required += gather(part)
        for word in ("anyOf", "oneOf"):
            first, *others = [gather(option) for option in node.get(word) or [True]]
            required += [name for name in first if all(name in other for other in others)]
        return required

    required = list(dict.fromkeys(gather(schema)))
    merged = {
        name: ways[0] if len(ways) == 1 else {"anyOf": ways} for name, ways in properties.items()
    }
    kept = {word: value for word, value in schema.items() if word not in _NOT_AT_ROOT}
    return kept | {"type": "object", "properties": merged, "required": required}


def _target(schema: Json, reference: str) -> Any:
    if not reference.startswith("#/"):
        return None
    node: Any = schema
    for name in reference.split("/")[1:]:
        node = node.get(name) if isinstance(node, dict) else None
    return node
