"""The HTTP client for one endpoint: its key, its timeouts, and its failures put into words."""

import asyncio
import contextlib
import functools
import ipaddress
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import httpx2

from workshop.providers import faults
from workshop.providers.base import ProviderError
from workshop.providers.endpoints import Endpoint
from workshop.types.messages import Json
from workshop.util import network
from workshop.util.text import KEY_MARK, well_formed

_PROTOCOL_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent"}
_PROTOCOL_HEADERS |= {"content-type", "content-length", "anthropic-version", "authorization"}
_CREDENTIAL_HEADERS = ("authorization", "x-amz-security-token")

LIST_SECONDS = 4
FAILED_LIST_SECONDS = 60  # After a failure, the list is not asked for again for this long.

Entries = dict[str, Json]

_parsed = functools.lru_cache(httpx2.URL)


class Connection:
    """Owns the client that requests go through, whether or not a vendor's SDK makes them."""

    def __init__(self, endpoint: Endpoint, idle_seconds: float | None, vendor: str) -> None:
        idle_seconds = idle_seconds or _usual_idle_seconds(endpoint.host)
        self._endpoint, self._idle_seconds = endpoint, idle_seconds
        self._keeps_sdk_headers = endpoint.quirks.vendor == vendor
        self.client = network.client(
            timeout=httpx2.Timeout(idle_seconds, connect=5, pool=None),
            event_hooks={"request": [self._authorize], "response": [self._check_status]},
        )

    @functools.cached_property
    def _has_password(self) -> bool:
        return bool(httpx2.URL(self._endpoint.url).userinfo)

    @property
    def sdk_options(self) -> dict[str, Any]:
        """The options that make an SDK's client use this connection, and never retry."""
        options = {"http_client": self.client, "timeout": self.client.timeout, "max_retries": 0}
        return options | {"default_headers": self._endpoint.headers}

    async def get_json(self, url: str, headers: Mapping[str, str] = {}) -> Any:
        return (await self.client.get(url, headers=headers)).json()

    def post_json(
        self, url: str, body: bytes, headers: Mapping[str, str] = {}
    ) -> contextlib.AbstractAsyncContextManager[httpx2.Response]:
        """Post `body`, and give the response before it is read."""
        headers = {"content-type": "application/json", **headers}
        return self.client.stream("POST", _parsed(url), content=body, headers=headers)

    @contextlib.asynccontextmanager
    async def explaining_faults(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Turn a network fault into a `ProviderError` that says whether to retry."""
        try:
            # Keep-alive comments reset the idle timeout, so only this ends a stream of them.
            async with asyncio.timeout(seconds):
                yield
        except Exception as error:
            raise self._explained(_cause(error), seconds) from None

    def _explained(self, error: BaseException, seconds: float | None) -> BaseException:
        address, retried = self._endpoint.address, functools.partial(ProviderError, retryable=True)
        match error:
            case network.Blocked():
                return retried(f"cannot connect to {address}: {error}", retries=2)
            case httpx2.ConnectError() | httpx2.ConnectTimeout():
                why = f"({str(error) or 'timed out'}); is the server running?"
                return retried(f"cannot connect to {address} {why}", retries=2)
            case httpx2.TimeoutException():
                why = f"{self._idle_seconds:g} s; `idle_seconds` under [limits] allows more"
                return retried(f"{address} sent nothing for {why}", retries=1)
            case TimeoutError() if seconds:
                why = f"{seconds:g} s; `reply_seconds` under [limits] allows more"
                return retried(f"{address} did not finish its reply in {why}", retries=0)
            case httpx2.SSEError():
                return ProviderError(f"the reply is larger than the limit: {error}")
            case httpx2.RequestError():
                why = str(error) or type(error).__name__
                return retried(f"the connection to {address} broke ({why})")
        return error

    async def _authorize(self, request: httpx2.Request) -> None:
        """Send this server its own key, and nothing that an SDK found for another."""
        if self._endpoint.cloud:
            return  # The SDK has signed the request, headers and all.
        if not self._keeps_sdk_headers:
            for name in set(request.headers) - _PROTOCOL_HEADERS:
                del request.headers[name]
        if key := self._endpoint.key:
            request.headers["authorization"] = f"Bearer {key}"
        elif not self._has_password:
            request.headers.pop("authorization", None)
        request.headers.update(self._endpoint.headers)

    async def _check_status(self, response: httpx2.Response) -> None:
        if not response.is_success:
            body = await read_text(response, 2**16)
            if self._endpoint.cloud:
                body = _without_tokens(body, response.request)
            status, advice = response.status_code, self._endpoint.key_advice
            url = response.request.url.copy_with(userinfo=b"", query=None)
            raise faults.from_status(status, body, response.headers, advice, str(url))


async def read_text(response: httpx2.Response, limit: int) -> str:
    body, _ = await network.read_up_to(response, limit)
    return body.decode("utf-8-sig", "replace").strip()


def _without_tokens(body: str, request: httpx2.Request) -> str:
    """Hide any token that a cloud's SDK fetched, since `Secrets` does not know of those."""
    for name in _CREDENTIAL_HEADERS:
        if token := request.headers.get(name, "").rpartition(" ")[2]:
            body = body.replace(token, KEY_MARK)
    return body


def was_dropped(error: Exception) -> bool:
    """Tell whether `error` means that the server closed the connection."""
    return isinstance(_cause(error), httpx2.RemoteProtocolError | httpx2.ReadError)


def _cause(error: Exception) -> BaseException:
    """Return the real fault, which an SDK wraps in an error of its own."""
    is_wrapped = type(error).__module__.startswith(("anthropic", "openai"))
    return error.__cause__ if is_wrapped and error.__cause__ else error


def _usual_idle_seconds(host: str) -> float:
    """Allow a local server longer: it may load its model, or hold back a long tool call."""
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_private:
            return 900
    return 900 if network.is_loopback(host) or host.endswith(".local") else 300


class ModelList:
    """Caches what `fetch` returns. A round continues without the list if it can't be had."""

    def __init__(self, fetch: Callable[[], Awaitable[list[Json]]], address: str) -> None:
        self._fetch, self._address = fetch, address
        self._task: asyncio.Task[Entries | Exception] | None = None
        self._asked_at = 0.0

    async def fresh(self) -> Entries:
        """Ask the server again, and raise if it gives no list."""
        self.forget()
        outcome = await self._load()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def entry(self, name: str) -> Json:
        """Return what the list says of a model, which may be nothing."""
        await self._load()
        return self.cached_entry(name)

    def cached_entry(self, name: str) -> Json:
        """Look a model up without making or awaiting a request."""
        entries = self._outcome
        if not isinstance(entries, dict):
            return {}
        if name in entries:
            return entries[name]
        for listed, entry in entries.items():
            alias = re.sub(r"(:latest|-\d{8})$", "", listed)
            # A llama.cpp server with one model answers to any name.
            if name == alias or (len(entries) == 1 and entry.get("owned_by") == "llamacpp"):
                return entry
        return {}

    def forget(self) -> None:
        if self._task and self._task.done():
            self._task = None

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    @property
    def _outcome(self) -> Entries | Exception | None:
        return self._task.result() if self._task and self._task.done() else None

    async def _load(self) -> Entries | Exception:
        is_old = time.monotonic() - self._asked_at > FAILED_LIST_SECONDS
        if not self._task or (is_old and isinstance(self._outcome, Exception)):
            self._task = asyncio.create_task(self._ask())
            self._asked_at = time.monotonic()
        return await asyncio.shield(self._task)  # Other rounds may be waiting for it too.

    async def _ask(self) -> Entries | Exception:
        try:
            async with asyncio.timeout(LIST_SECONDS):
                return {well_formed(entry["id"]): entry for entry in await self._fetch()}
        except TimeoutError:
            return ProviderError(f"no list of models came within {LIST_SECONDS} s")
        except (ValueError, LookupError, TypeError, AttributeError):
            return ProviderError(f"{self._address} sent no list of models; check base_url")
        except Exception as error:
            return error
