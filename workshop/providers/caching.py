"""Decides where a request marks the vendor's prompt cache. docs/guides/money.md says why."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable
from itertools import accumulate
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from workshop.providers.base import ModelRequest, ProviderError
from workshop.types.messages import Image, Json, Message
from workshop.util.files import sha256

Parts = tuple[str | Image, ...]
# Each value is the field that marks a block: Anthropic's, or OpenAI's from GPT-5.6 on.
MarkField = Literal["cache_control", "prompt_cache_breakpoint"]

GPT_WITH_MARKS = r"(?i)gpt-(5\.[6-9]|[6-9])"
GPT_WITHOUT_MARKS = r"(?i)gpt-([34]|5(?!\.[6-9])|oss)|\bo\d\b"
LONGEST_WAIT = 10  # seconds, for another round to write a prefix

_COMPLAINT = r"(?i)cache_control|prompt_cache_(breakpoint|options)|prompt caching"
_SHORTEST = 2048  # characters. No vendor caches fewer than 512 tokens.
_LIFETIME = 300  # seconds, the shortest for which a vendor keeps a prefix
_MOST_REMEMBERED = 256


class Marks(Struct, frozen=True):
    """The breakpoints of one request."""

    mark: Json = {}  # It is added to a block, and is empty if the model takes no marks.
    blocks: dict[Message, int] = {}  # the place of the marked block in each marked message
    fields: Json = {}  # for the request's body
    prefixes: tuple[int, ...] = ()  # a hash of each prefix that is long enough to be cached


def cache_key(request: ModelRequest) -> str:
    """Name a prompt by its beginning, so that every run which begins so gets the same cache."""
    pieces = [f"{tool.name} {tool.description}" for tool in request.tools] + [request.system]
    if sum(map(len, pieces)) < _SHORTEST:
        opening = (message.text for message in request.messages if message.role != "system")
        pieces.append(next(opening, "")[:_SHORTEST])
    return sha256("\n".join(pieces).encode(errors="replace"))[:32]


class PromptCache:
    """What this process knows of one provider's cache."""

    def __init__(self, body: Json) -> None:
        self._body = body  # the user's own fields
        self._refusing: set[str] = set()  # models
        self._openings: dict[int, str] = {}  # the text with which several prompts began
        self._used_at: dict[int, float] = {}  # by prefix
        self._writing: dict[int, asyncio.Event] = {}  # by prefix

    def marked(self, request: ModelRequest, field: MarkField | None) -> tuple[ModelRequest, Marks]:
        """Choose the breakpoints. The request comes back with a copy of each marked message."""
        if not field or request.model.name in self._refusing:
            return request, Marks()
        messages = list(request.messages)
        places = self._places(request, messages)
        fields: Json = {}
        mark: Json = {"mode": "explicit"}
        texts = [_parts_until(messages, at, block) for at, block in places.items()]
        if field == "cache_control":
            texts.append([])  # The tools have a mark of their own.
            mark = {"type": "ephemeral"}
            if isinstance(own := self._body.get(field), dict):  # The marks must agree on a `ttl`.
                mark = fields[field] = mark | own
        else:
            # OpenAI marks the last message unless told not to, and looks back without limit.
            if places.get(len(messages) - 1) != -1:
                fields["prompt_cache_options"] = {"mode": "explicit"}
            places = {at: block for at, block in places.items() if messages[at].role != "tool"}
        for at in places:  # A list may hold one message twice.
            messages[at] = replace(messages[at], encoded={})
        blocks = {messages[at]: block for at, block in places.items()}
        prefixes = tuple(filter(None, (_prefix(request, parts) for parts in texts)))
        return replace(request, messages=messages), Marks({field: mark}, blocks, fields, prefixes)

    def _places(self, request: ModelRequest, messages: list[Message]) -> dict[int, int]:
        """Return the marked block of each marked message, of which there are at most three."""
        roles, last = [message.role for message in messages], len(messages) - 1
        places = [roles.count("system") - 1]
        if "assistant" in roles:
            # The round before ended here. Many calls would put it past the vendor's look-back.
            places += [last - roles[::-1].index("assistant") - 1, last]
        elif request.tools:
            places.append(last)
        chosen = {at: -1 for at in places if at >= 0 and roles[at] != "assistant"}
        if last in places or roles[last] != "user":
            return chosen
        # Most such rounds are never continued, so only text that was seen before is worth a write.
        message, shared = messages[last], self._shared_opening(request, messages[last])
        if shared and shared == message.text:
            chosen[last] = -1
        elif request.is_one_shot and not message.has_picture:
            cut = shared.rfind("\n") + 1
            parts = message.text[:cut], message.text[cut:]
            if cut >= _SHORTEST and all(map(str.strip, parts)):
                messages[last], chosen[last] = replace(message, parts=parts, encoded={}), 0
        return chosen

    def _shared_opening(self, request: ModelRequest, message: Message) -> str:
        """Return the text that `message` has in common with all those that began like it."""
        if len(text := message.text) < _SHORTEST or message.has_picture:
            return ""
        key = hash((request.model.name, request.system, text[:_SHORTEST]))
        shared = self._openings.get(key, "")
        if not text.startswith(shared):
            differing = (at for at, char in enumerate(text) if char != shared[at])
            shared = text[: next(differing, None)]
        _remember(self._openings, key, shared or text)
        return shared

    def was_refused(self, request: ModelRequest, marks: Marks, error: ProviderError) -> bool:
        """Say whether `error` is about the marks. If so, this model gets no more of them."""
        if not (marks.mark and not error.retryable and re.search(_COMPLAINT, str(error))):
            return False
        self._refusing.add(request.model.name)
        return True

    @contextlib.asynccontextmanager
    async def turn(self, marks: Marks) -> AsyncIterator[Callable[[], None]]:
        """Wait while another round writes one of these prefixes, so as to read it and not pay too.

        A prefix can be read once its reply begins. The block is given a function to say so.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_WAIT):
                while busy := self._writing.keys() & marks.prefixes:
                    await self._writing[busy.pop()].wait()
        stale, written = time.monotonic() - _LIFETIME, asyncio.Event()
        new = [
            prefix
            for prefix in marks.prefixes
            if prefix not in self._writing and self._used_at.get(prefix, stale) <= stale
        ]
        self._writing |= dict.fromkeys(new, written)

        def release() -> None:
            while new:
                del self._writing[new.pop()]
            written.set()

        def reply_began() -> None:
            if not written.is_set():
                for prefix in marks.prefixes:
                    _remember(self._used_at, prefix, time.monotonic())
                release()

        try:
            yield reply_began
        finally:
            release()


def _parts_until(messages: list[Message], at: int, block: int) -> list[Parts]:
    return [*map(attrgetter("parts"), messages[:at]), messages[at].parts[: block + 1 or None]]


def _prefix(request: ModelRequest, messages: list[Parts]) -> int | None:
    """Hash the tools and the parts of these messages, unless they are too short to be cached."""
    pieces = (tuple(tool.description for tool in request.tools), *messages)
    lengths = (len(part) for parts in pieces for part in parts if isinstance(part, str))
    is_long = any(total >= _SHORTEST for total in accumulate(lengths))
    return hash((request.model.name, pieces)) if is_long else None


def _remember(memory: dict[int, Any], key: int, value: Any) -> None:
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > _MOST_REMEMBERED:
        del memory[next(iter(memory))]
