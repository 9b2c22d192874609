"""The round that the HTTP protocols share: post, read the events, and adapt to a rejection."""

import asyncio
import contextlib
import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar

import httpx2

from workshop.config.values import Config
from workshop.providers import faults
from workshop.providers.base import (
    Listener,
    ModelInfo,
    ModelName,
    ModelRequest,
    ProviderError,
    Refusal,
    Rejected,
    Warnings,
)
from workshop.providers.caching import MarkField, PromptCache
from workshop.providers.encoding import Encoder, overlaid, with_list
from workshop.providers.endpoints import Endpoint
from workshop.providers.http.connection import Connection, ModelList, read_text, was_dropped
from workshop.providers.prices import token_count
from workshop.providers.reply_builder import ReplyBuilder, event_limit
from workshop.types.messages import Json, Reply
from workshop.util import fast_json, threads

# A complaint often names no field. These are then dropped in turn, the least useful first.
_SUSPECTS: dict[Refusal | None, tuple[str, ...]] = {
    Refusal.THINKING: (
        *("reasoning.summary", "reasoning.effort", "reasoning_effort", "reasoning"),
        *("thinking", "chat_template_kwargs", "output_config.effort"),
    ),
    Refusal.SCHEMA: ("response_format", "text.format", "output_config.format"),
}
_TOOL_NUMBER = r"(?:tools|function_declarations)[.\[](\d+)"

_WINDOW_FIELDS = (
    *("max_input_tokens", "context_length", "max_model_len"),
    *("context_window", "meta.n_ctx"),
)
_PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class OptionalParts:
    """Remembers each refusal for one model and one value, since another value may be taken."""

    def __init__(self, optional_fields: Sequence[str]) -> None:
        self._named = optional_fields
        self._all = dict.fromkeys([*optional_fields, *_SUSPECTS[Refusal.THINKING]])
        self._refused: set[bytes] = set()

    def remove_refused(self, fields: Json) -> dict[str, str]:
        """Take out of `fields` what their model has refused, and describe each by its path."""
        removed = {}
        for path, key in self._in_use(fields) if self._refused else ():
            if key in self._refused:
                _remove(fields, path)
                removed[path] = f"`{path}`"
        for tool in list(fields.get("tools", ())) if self._refused else ():
            if _tool_key(fields, tool) in self._refused:
                fields["tools"].remove(tool)
                name = _tool_name(tool)
                removed[f"tools.{name}"] = f"the tool `{name}` for its schema"
        if fields.get("tools") == []:
            del fields["tools"]
        return removed

    def mark_refused(self, error: ProviderError, fields: Json) -> bytes | None:
        """Mark what `error` is about as refused, and return a key for `unmark`."""
        if error.refusal is Refusal.SCHEMA and (tool := _tool_named_in(str(error), fields)):
            self._refused.add(key := _tool_key(fields, tool))
            return key
        in_use = dict(self._in_use(fields))
        named = [path for path in self._named if re.search(rf"\b{re.escape(path)}\b", str(error))]
        for path in (*named, *_SUSPECTS.get(error.refusal, ())):
            if path in in_use:
                self._refused.add(in_use[path])
                return in_use[path]
        return None

    def unmark(self, keys: Sequence[bytes]) -> None:
        """Send these again, since the request was refused without them too."""
        self._refused.difference_update(keys)

    def _in_use(self, fields: Json) -> Iterator[tuple[str, bytes]]:
        for path in self._all:
            outer, _, name = path.rpartition(".")
            holder = fields.get(outer) if outer else fields
            if isinstance(holder, dict) and name in holder:
                yield path, fast_json.dump([fields.get("model"), path, holder[name]])


def _tool_named_in(complaint: str, fields: Json) -> Json | None:
    """Find the tool that a complaint names or numbers. Of several numbers, the last counts."""
    tools: list[Json] = fields.get("tools", [])
    for tool in tools:
        if re.search(rf"(function|tool) ['\"`]{re.escape(_tool_name(tool))}['\"`]", complaint):
            return tool
    places = re.findall(_TOOL_NUMBER, complaint.partition("\n")[0])
    return tools[int(places[-1])] if places and int(places[-1]) < len(tools) else None


def _tool_name(tool: Json) -> str:
    return str(tool.get("function", tool).get("name"))


def _tool_key(fields: Json, tool: Json) -> bytes:
    return fast_json.dump([fields.get("model"), tool])


def _remove(fields: Json, path: str) -> None:
    outer, _, name = path.rpartition(".")
    (fields[outer] if outer else fields).pop(name)
    if outer and not fields[outer]:
        del fields[outer]


class HttpAdapter(ABC):
    """A provider behind a URL. A subclass speaks one protocol."""

    vendor: ClassVar[str]  # whose protocol it is
    path: ClassVar[str]  # where a round is posted
    headers: ClassVar[dict[str, str]] = {}
    history_field: ClassVar[str] = "messages"
    reply_builder: ClassVar[type[ReplyBuilder]]
    optional_fields: ClassVar[tuple[str, ...]]  # A round does without these if they are refused.

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        self.endpoint, self.quirks = endpoint, endpoint.quirks
        self.connection = Connection(endpoint, config.limits.idle_seconds, self.vendor)
        self.model_list = ModelList(self._list_models, endpoint.address)
        self.warnings = Warnings()
        self._reply_limit = config.limits.text_bytes
        self._reply_seconds = config.limits.reply_seconds
        self._optional = OptionalParts(self.optional_fields)
        self._cache = PromptCache(endpoint.body)

    @property
    def base_url(self) -> str:
        return self.endpoint.url

    @abstractmethod
    def mark_field(self, model: str) -> MarkField | None:
        """Name the field that marks a block for this model's prompt cache, if it takes one."""

    @abstractmethod
    async def fields(self, encoder: Encoder, listener: Listener) -> Json:
        """Return the request's body without its messages."""

    @abstractmethod
    def history(self, encoder: Encoder) -> Iterable[bytes]:
        """Encode the items of `history_field`."""

    @abstractmethod
    async def fetch_models(self) -> list[Json]:
        """Return the server's entry for each model. Each has an `id`."""

    def post(self, body: bytes) -> AbstractAsyncContextManager[httpx2.Response]:
        """Give the response before its body is read."""
        return self.connection.post_json(self.base_url + self.path, body, self.headers)

    async def get(self, path: str) -> Any:
        return await self.connection.get_json(self.base_url + path, self.headers)

    # Rounds

    async def round(self, request: ModelRequest, listener: Listener) -> Reply:
        marked, marks = self._cache.marked(request, self.mark_field(request.model.name))
        try:
            return await self._round(Encoder(marked, self.quirks, marks), listener)
        except ProviderError as error:
            if not self._cache.was_refused(request, marks, error):
                raise
        warning = f"{request.model.id} refused the prompt cache's marks; continuing without them"
        self.warnings.give(listener, warning)
        return await self._round(Encoder(request, self.quirks), listener)

    async def _round(self, encoder: Encoder, listener: Listener) -> Reply:
        request = encoder.request
        fields = await self.fields(encoder, listener) | encoder.marks.fields
        marked: list[bytes] = []
        while True:
            for path, part in self._optional.remove_refused(fields).items():
                listener.leaving_out(path)
                warning = f"{request.model.id} refused {part}; continuing without it"
                self.warnings.give(listener, warning)
            try:
                return await self._try(fields, encoder, listener)
            except Rejected as error:
                if self.adapt(str(error), fields, encoder):
                    continue
                if error.refusal is Refusal.SIGNATURE and encoder.withdraw_native():
                    warning = f"{request.model.id} refused earlier reasoning; continuing without it"
                    self.warnings.give(listener, warning)
                elif option := self._optional.mark_refused(error, fields):
                    marked.append(option)
                else:
                    self._optional.unmark(marked)
                    raise

    async def _try(self, fields: Json, encoder: Encoder, listener: Listener) -> Reply:
        whole = overlaid(fields, self.endpoint.body)
        body = with_list(whole, self.history_field, self.history(encoder))
        async with self._cache.turn(encoder.marks) as reply_began:
            builder = self.reply_builder(encoder, listener, self._reply_limit, reply_began)
            try:
                async with self.connection.explaining_faults(self._reply_seconds):
                    await self._exchange(body, builder)
                return _finish(builder)
            except ProviderError:
                if builder.usage.prompt_tokens and encoder.request.context:
                    encoder.request.context.spend(builder.usage)  # A failed try is billed too.
                raise

    async def _exchange(self, body: bytes, builder: ReplyBuilder) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                response = await stack.enter_async_context(self.post(body))
            except Exception as error:
                # A server may close a kept connection just as it is reused, so try once more.
                if not was_dropped(error):
                    raise
                response = await stack.enter_async_context(self.post(body))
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
            if body := await read_text(response, limit):
                _feed(builder, body)
            return
        response.headers["content-type"], response.encoding = "text/event-stream", "utf-8"
        events: Any = aiter(httpx2.EventSource(response, limit))
        async with contextlib.aclosing(events):
            async for event in events:
                if event.data.strip() == "[DONE]" or (event.data and _feed(builder, event.data)):
                    break
            await _drain(events)

    def adapt(self, complaint: str, fields: Json, encoder: Encoder) -> bool:
        """Reword a rejected request, if that loses nothing. Return whether it changed."""
        return False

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
        async with self.connection.explaining_faults():
            return await self.fetch_models()

    async def preload(self, model: ModelName) -> None:
        if not self.endpoint.context:
            await self.model_list.entry(model.name)

    async def close(self) -> None:
        await self.model_list.close()
        await self.connection.client.aclose()


class VendorAdapter(HttpAdapter):
    """Speaks a protocol that has an SDK, whose import takes several times as long as a launch.

    The SDK is used where its import is hidden, while a person types, and where it has something to
    add: a cloud's sign-in, or a setting of its own. Otherwise the same request is posted directly.
    """

    headers: ClassVar = {"accept": "application/json"}  # as the SDK sends them

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        super().__init__(endpoint, config)
        self._sdk: Any = self.make_client() if endpoint.needed_sdk else None

    @abstractmethod
    def make_client(self) -> Any:
        """Return the SDK's client."""

    async def send(self, body: bytes) -> Any:
        """Post through the SDK. Its typed methods would walk and encode the whole history again."""
        return await self.open_stream(content=body)

    async def open_stream(self, **payload: Any) -> Any:
        return await self._sdk.post(
            self.path,
            **payload,
            options={"headers": {"Content-Type": "application/json"}},
            cast_to=object,
            stream=True,
            stream_cls=importlib.import_module(self.vendor).AsyncStream[object],
        )

    @contextlib.asynccontextmanager
    async def _post_by_sdk(self, body: bytes) -> AsyncIterator[httpx2.Response]:
        async with await self.send(body) as stream:
            yield stream.response

    def post(self, body: bytes) -> AbstractAsyncContextManager[httpx2.Response]:
        return self._post_by_sdk(body) if self._sdk else super().post(body)

    async def get(self, path: str) -> Any:
        return await (self._sdk.get(path, cast_to=object) if self._sdk else super().get(path))

    async def preload(self, model: ModelName) -> None:
        await threads.preload(self.vendor)
        self._sdk = self._sdk or self.make_client()
        await super().preload(model)


def _feed(builder: ReplyBuilder, data: str) -> bool:
    """Give one event to `builder`, and return whether it was the last."""
    try:
        event = fast_json.load(data)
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
