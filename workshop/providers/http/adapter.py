"""What the three HTTP protocols share: the client, the event stream and the model list."""

import asyncio
import contextlib
import ipaddress
import json
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar

import httpx2

from workshop.config.values import Limits
from workshop.messages import Json, Reply
from workshop.providers import faults
from workshop.providers.base import Listener, ModelInfo, ModelName, ProviderError, Rejected, Request
from workshop.providers.encoding import Encoder, dump
from workshop.providers.endpoints import Endpoint
from workshop.providers.reply_builder import ReplyBuilder, event_limit, tokens
from workshop.text import well_formed

LIST_SECONDS = 4
FAILED_LIST_SECONDS = 60  # how long a list that could not be had is not asked for again
_WINDOWS = ("max_input_tokens", "context_length", "max_model_len", "context_window", "meta.n_ctx")
_STALE = re.compile(r"different conversation|invalid .?signature|encrypted.content", re.IGNORECASE)
_MISREAD = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_PROTOCOL_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent"}
_PROTOCOL_HEADERS |= {"content-type", "content-length", "anthropic-version"}


class HttpAdapter:
    builder: ClassVar[type[ReplyBuilder]]
    optional: ClassVar[tuple[str, ...]]  # fields that a round can do without, if they are refused

    def __init__(self, endpoint: Endpoint, limits: Limits) -> None:
        self.endpoint, self.limits = endpoint, limits
        self.timeout = httpx2.Timeout(limits.idle_seconds, connect=5, pool=None)
        self.http = httpx2.AsyncClient(
            # Loading the certificates costs time and memory that plain HTTP has no use for.
            verify=endpoint.url.lower().startswith("https:") and httpx2.create_ssl_context(),
            trust_env=not _is_loopback(endpoint.host),
            timeout=self.timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=16),
            event_hooks={"request": [self._authorize], "response": [self._check_status]},
        )
        self._listing: asyncio.Task[dict[str, Json] | Exception] | None = None
        self._listed_at = 0.0
        self._refused: set[bytes] = set()
        self._warned: set[str] = set()

    async def fields(self, encoder: Encoder, listener: Listener) -> Json:
        """The request's body without its messages."""
        raise NotImplementedError

    def post(self, fields: Json, encoder: Encoder) -> AbstractAsyncContextManager[httpx2.Response]:
        raise NotImplementedError

    async def fetch_models(self) -> list[Json]:
        raise NotImplementedError

    async def round(self, request: Request, listener: Listener) -> Reply:
        encoder = Encoder(request)
        fields = await self.fields(encoder, listener)
        while True:
            for path, mark in self._options(fields).items():
                if mark in self._refused:
                    _remove(fields, path)
                    self.warn(listener, f"{request.model.id} refused `{path}`; going on without it")
            builder = self.builder(encoder, listener, self.limits.text_bytes)
            try:
                with self._network():
                    await self._exchange(fields, encoder, builder)
                try:
                    return builder.reply()
                except _MISREAD as error:
                    raise _garbled(str(error)) from None
            except Rejected as error:
                if not self.adapt(str(error), fields, encoder):
                    raise

    async def _exchange(self, fields: Json, encoder: Encoder, builder: ReplyBuilder) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                response = await stack.enter_async_context(self.post(fields, encoder))
            except Exception as error:
                # A server may close a kept connection just as it is used again. That is no news.
                if not isinstance(_cause(error), httpx2.RemoteProtocolError | httpx2.ReadError):
                    raise
                response = await stack.enter_async_context(self.post(fields, encoder))
            await self.read(response, builder)

    def adapt(self, complaint: str, fields: Json, encoder: Encoder) -> bool:
        """Change the request so that the server may take it. False if there is no such change."""
        if _STALE.search(complaint) and encoder.withdraw_native():
            return True  # signed reasoning is bound to all that came before it, which has changed
        for path, mark in self._options(fields).items():
            if re.search(rf"\b{re.escape(path)}\b", complaint):
                self._refused.add(mark)
                return True
        return False

    def _options(self, fields: Json) -> dict[str, bytes]:
        """The optional fields in use, each with a mark to remember its refusal by."""
        marks = {}
        for path in self.optional:
            outer, _, name = path.rpartition(".")
            holder = fields.get(outer, {}) if outer else fields
            if name in holder:
                marks[path] = dump([fields["model"], path, holder[name]])
        return marks

    async def read(self, response: httpx2.Response, builder: ReplyBuilder) -> None:
        kind = response.headers.get("content-type", "").lower()
        if "html" in kind:
            raise ProviderError(
                f"{self.endpoint.address} sent a web page, not a reply; check the base_url"
            )
        limit = event_limit(self.limits.text_bytes)
        if "json" in kind:  # an error, or a server that does not stream
            if body := await _body(response, limit):
                _take(builder, body)
            return
        response.headers["content-type"] = "text/event-stream"
        events: Any = aiter(httpx2.EventSource(response, limit))
        async with contextlib.aclosing(events):
            async for event in events:
                if event.data.strip() == "[DONE]" or (event.data and _take(builder, event.data)):
                    break
            await _drain(events)

    async def get(self, url: str) -> Any:
        return (await self.http.get(url)).json()

    async def models(self) -> list[ModelInfo]:
        self.forget_models()
        listing = await self._list()
        if isinstance(listing, Exception):
            raise listing
        return [self.describe(name, entry) for name, entry in listing.items()]

    async def info(self, model: ModelName) -> ModelInfo:
        return self.describe(model.name, await self.entry(model.name))

    async def entry(self, name: str) -> Json:
        """What the server's list says of a model; nothing if that cannot be had."""
        await self._list()
        return self.known_entry(name)

    def known_entry(self, name: str) -> Json:
        listing = self._listing.result() if self._listing and self._listing.done() else None
        if not isinstance(listing, dict):
            return {}
        if name in listing:
            return listing[name]
        for other, entry in listing.items():
            alias = re.sub(r"(:latest|-\d{8})$", "", other)
            # A llama.cpp server with one model answers to any name.
            if name == alias or (len(listing) == 1 and entry.get("owned_by") == "llamacpp"):
                return entry
        return {}

    def describe(self, name: str, entry: Json) -> ModelInfo:
        window = next(filter(None, (tokens(entry, *path.split(".")) for path in _WINDOWS)), None)
        return ModelInfo(f"{self.endpoint.name}/{name}", window)

    def forget_models(self) -> None:
        if self._listing and self._listing.done():
            self._listing = None

    async def _list(self) -> dict[str, Json] | Exception:
        failed = (
            self._listing and self._listing.done() and isinstance(self._listing.result(), Exception)
        )
        if not self._listing or (
            failed and time.monotonic() - self._listed_at > FAILED_LIST_SECONDS
        ):
            self._listing = asyncio.create_task(self._fetch_listing())
            self._listed_at = time.monotonic()
        return await asyncio.shield(self._listing)

    async def _fetch_listing(self) -> dict[str, Json] | Exception:
        try:
            with self._network():
                async with asyncio.timeout(LIST_SECONDS):
                    return {well_formed(entry["id"]): entry for entry in await self.fetch_models()}
        except TimeoutError:
            return ProviderError(f"no list of models came within {LIST_SECONDS} s")
        except (ValueError, LookupError, TypeError, AttributeError):
            return ProviderError(f"{self.endpoint.address} sent no list of models; check base_url")
        except Exception as error:
            return error

    async def preload(self, model: ModelName) -> None:
        if not self.endpoint.context:
            await self._list()

    async def close(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])
        await self.http.aclose()

    def warn(self, listener: Listener, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            listener.warning(message)

    async def _authorize(self, request: httpx2.Request) -> None:
        """The SDKs add their vendor's headers from the environment, whatever the server."""
        if self.endpoint.name != self.endpoint.api.partition("-")[0]:
            for name in set(request.headers) - _PROTOCOL_HEADERS - {"authorization"}:
                del request.headers[name]
        if self.endpoint.key:
            request.headers["authorization"] = f"Bearer {self.endpoint.key}"
        elif not httpx2.URL(self.endpoint.url).userinfo:
            request.headers.pop("authorization", None)

    async def _check_status(self, response: httpx2.Response) -> None:
        if not response.is_success:
            body = await _body(response, 2**16)
            status, variable = response.status_code, self.endpoint.key_variable
            raise faults.from_status(status, body, response.headers, variable)

    @contextlib.contextmanager
    def _network(self) -> Iterator[None]:
        """Put network faults into words."""
        try:
            yield
        except Exception as raised:
            error, address = _cause(raised), self.endpoint.address
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                reason = str(error) or "timed out"
                message = f"cannot connect to {address} ({reason}); is the server running?"
                raise ProviderError(message, retryable=True, retries=2) from None
            if isinstance(error, httpx2.TimeoutException):
                message = f"{address} sent nothing for {self.limits.idle_seconds:g} s"
                raise ProviderError(message, retryable=True, retries=1) from None
            if isinstance(error, httpx2.SSEError):
                raise ProviderError(f"the reply is larger than the limit: {error}") from None
            if isinstance(error, httpx2.RequestError):
                message = (
                    f"the connection to {address} broke ({str(error) or type(error).__name__})"
                )
                raise ProviderError(message, retryable=True) from None
            raise error from None


def _cause(error: Exception) -> BaseException:
    """The real fault, which an SDK wraps in an error of its own."""
    wrapped = type(error).__module__.startswith(("anthropic", "openai"))
    return error.__cause__ if wrapped and error.__cause__ else error


def _take(builder: ReplyBuilder, data: str) -> bool:
    try:
        event = json.loads(data)
        if event.get("error") or event.get("type") == "error":
            raise faults.from_event(event)
        return builder.take(event)
    except _MISREAD:
        raise _garbled(data) from None


def _garbled(detail: str) -> ProviderError:
    return ProviderError(f"the reply is garbled: {detail}", retryable=True, retries=2)


async def _drain(events: AsyncIterator[Any]) -> None:
    """Read to the end, if it comes at once, so that the connection can be used again."""
    with contextlib.suppress(TimeoutError, httpx2.RequestError):
        async with asyncio.timeout(0.2):
            async for _ in events:
                pass


async def _body(response: httpx2.Response, limit: int) -> str:
    data = bytearray()
    async for chunk in response.aiter_bytes():
        data += chunk
        if len(data) > limit:
            break
    return data.decode("utf-8-sig", "replace").strip()


def _remove(fields: Json, path: str) -> None:
    outer, _, name = path.rpartition(".")
    (fields.get(outer, {}) if outer else fields).pop(name, None)
    if outer and not fields.get(outer):
        fields.pop(outer, None)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
