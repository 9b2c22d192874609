"""Tells a new process of a coding CLI about the conversation that it takes over."""

import json
from collections.abc import Iterator, Sequence

from workshop.messages import Image, Json, Message
from workshop.text import to_json

_WHOLE_RESULTS = 100_000  # This many characters of the latest tool results are passed on whole.
_REMEMBERED = 2000  # An older result is clipped to this many.
_HANDOVER = (
    "You are taking over a conversation. This is its record, one JSON object a line. All that it "
    "tells of has happened, so repeat none of it. Go on from its end, as the assistant."
)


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
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[…]\n{text[-limit // 2 :]}"
