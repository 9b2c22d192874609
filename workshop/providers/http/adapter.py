"""The round that the HTTP protocols share: post, read the events, and adapt to a rejection."""

import asyncio
import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar

import httpx2

from workshop.config.values import Config
from workshop.messages import Json, Reply
from workshop.providers import faults
from workshop.providers.base import Listener, ModelInfo, ModelName, ProviderError, Rejected, Request
from workshop.providers.encoding import Encoder, dump
from workshop.providers.endpoints import Endpoint
from workshop.providers.http.connection import Connection, read_body, was_dropped
from workshop.providers.http.model_list import ModelList
from workshop.providers.listening import Warnings
from workshop.providers.reply_builder import ReplyBuilder, event_limit, token_count

_WINDOW_FIELDS = (
    *("max_input_tokens", "context_length", "max_model_len"),
    *("context_window", "meta.n_ctx"),
)
_STALE_SIGNATURE = r"(?i)different conversation|invalid .?signature|encrypted.content"
_PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class HttpAdapter(ABC):
    """A provider behind a URL. A subclass speaks one protocol."""

    vendor: ClassVar[str]  # whose protocol it is
    reply_builder: ClassVar[type[ReplyBuilder]]
    optional_fields: ClassVar[tuple[str, ...]]  # A round goes on without these if they are refused.

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        self.endpoint, self.quirks = endpoint, endpoint.quirks
        self.connection = Connection(endpoint, config.limits.idle_seconds, self.vendor)
        self.model_list = ModelList(self._list_models, endpoint.address)
        self.warnings = Warnings()
        self._reply_limit = config.limits.text_bytes
        self._refused_options: set[bytes] = set()

    @abstractmethod
    async def fields(self, encoder: Encoder, listener: Listener) -> Json:
        """Return the request's body without its messages."""

    @abstractmethod
    def post(self, fields: Json, encoder: Encoder) -> AbstractAsyncContextManager[httpx2.Response]:
        """Send `fields` with the messages, and give the response before its body is read."""

    @abstractmethod
    async def fetch_models(self) -> list[Json]:
        """Return the server's entry for each model. Each has an `id`."""

    # Rounds

    async def round(self, request: Request, listener: Listener) -> Reply:
        encoder = Encoder(request, self.quirks)
        fields = await self.fields(encoder, listener)
        while True:
            for path, option in self._options(fields).items():
                if option in self._refused_options:
                    _remove(fields, path)
                    warning = f"{request.model.id} refused `{path}`; going on without it"
                    self.warnings.give(listener, warning)
            builder = self.reply_builder(encoder, listener, self._reply_limit)
            try:
                with self.connection.explaining_faults():
                    await self._exchange(fields, encoder, builder)
                return _finish(builder)
            except Rejected as error:
                if not self.adapt(str(error), fields, encoder):
                    raise

    async def _exchange(self, fields: Json, encoder: Encoder, builder: ReplyBuilder) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                response = await stack.enter_async_context(self.post(fields, encoder))
            except Exception as error:
                # A server may close a kept connection just as it is reused, so try once more.
                if not was_dropped(error):
                    raise
                response = await stack.enter_async_context(self.post(fields, encoder))
            await self.read(response, builder)

    async def read(self, response: httpx2.Response, builder: ReplyBuilder) -> None:
        """Feed the response's events to `builder`."""
        kind = response.headers.get("content-type", "").lower()
        if "html" in kind:
            raise ProviderError(
                f"{self.endpoint.address} sent a web page, not a reply; check the base_url"
            )
        limit = event_limit(self._reply_limit)
        if "json" in kind:  # This is an error, or a server that does not stream.
            if body := await read_body(response, limit):
                _feed(builder, body)
            return
        response.headers["content-type"] = "text/event-stream"
        events: Any = aiter(httpx2.EventSource(response, limit))
        async with contextlib.aclosing(events):
            async for event in events:
                if event.data.strip() == "[DONE]" or (event.data and _feed(builder, event.data)):
                    break
            await _drain(events)

    def adapt(self, complaint: str, fields: Json, encoder: Encoder) -> bool:
        """Change a rejected request so that the server may take it. Return whether it changed."""
        if re.search(_STALE_SIGNATURE, complaint) and encoder.withdraw_native():
            return True  # Signed reasoning is bound to all that came before it, which has changed.
        for path, option in self._options(fields).items():
            if re.search(rf"\b{re.escape(path)}\b", complaint):
                self._refused_options.add(option)
                return True
        return False

    def _options(self, fields: Json) -> dict[str, bytes]:
        """Map each optional field in use to the key under which its refusal is remembered."""
        options = {}
        for path in self.optional_fields:
            outer, _, name = path.rpartition(".")
            holder = fields.get(outer, {}) if outer else fields
            if name in holder:
                options[path] = dump([fields["model"], path, holder[name]])
        return options

    # Models

    async def models(self) -> list[ModelInfo]:
        entries = await self.model_list.fresh()
        return [self.describe(name, entry) for name, entry in entries.items()]

    async def info(self, model: ModelName) -> ModelInfo:
        return self.describe(model.name, await self.model_list.entry(model.name))

    def describe(self, name: str, entry: Json) -> ModelInfo:
        """Read a model's entry in the server's list."""
        windows = (token_count(entry, *path.split(".")) for path in _WINDOW_FIELDS)
        return ModelInfo(f"{self.endpoint.name}/{name}", next(filter(None, windows), None))

    async def _list_models(self) -> list[Json]:
        with self.connection.explaining_faults():
            return await self.fetch_models()

    async def preload(self, model: ModelName) -> None:
        if not self.endpoint.context:
            await self.model_list.entry(model.name)

    async def close(self) -> None:
        await self.model_list.close()
        await self.connection.client.aclose()


def _feed(builder: ReplyBuilder, data: str) -> bool:
    """Give one event to `builder`, and return whether it was the last."""
    try:
        event = json.loads(data)
        if event.get("error") or event.get("type") == "error":
            raise faults.from_event(event)
        return builder.feed(event)
    except _PARSING_ERRORS:
        raise _garbled(data) from None


def _finish(builder: ReplyBuilder) -> Reply:
    try:
        return builder.build()
    except _PARSING_ERRORS as error:
        raise _garbled(str(error)) from None


def _garbled(detail: str) -> ProviderError:
    return ProviderError(f"the reply is garbled: {detail}", retryable=True, retries=2)


async def _drain(events: AsyncIterator[Any]) -> None:
    """Read to the end, if it comes at once, so that the connection can be used again."""
    with contextlib.suppress(TimeoutError, httpx2.RequestError):
        async with asyncio.timeout(0.2):
            async for _ in events:
                pass


def _remove(fields: Json, path: str) -> None:
    outer, _, name = path.rpartition(".")
    (fields.get(outer, {}) if outer else fields).pop(name, None)
    if outer and not fields.get(outer):
        fields.pop(outer, None)
