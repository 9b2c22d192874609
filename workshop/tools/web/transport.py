"""The HTTP plumbing that `fetch`, `search` and the `[apis]` tools share."""

from contextlib import suppress

import httpx2

from workshop.text import decode
from workshop.threads import on_thread

MAX_REDIRECTS = 5


async def bare_transport(url: httpx2.URL) -> httpx2.AsyncHTTPTransport:
    """Make a transport that has no cookies or proxy, and never repeats or redirects by itself."""
    tls = await on_thread(httpx2.create_ssl_context) if url.scheme == "https" else None
    return httpx2.AsyncHTTPTransport(verify=tls or False, trust_env=False)


def network_fault(error: httpx2.HTTPError) -> str:
    if isinstance(error, httpx2.TimeoutException):
        return "the connection timed out"
    return str(error) or "the connection was lost"


async def read_up_to(response: httpx2.Response, limit: int) -> tuple[bytes, bool]:
    """Return the body, and whether there was more. It is inflated in pieces, up to `limit`."""
    body = bytearray()
    async for piece in response.aiter_bytes():
        body += piece
        if len(body) > limit:
            return bytes(body[:limit]), True
    return bytes(body), False


def decoded(body: bytes, charset: str | None) -> str:
    # What is labelled Latin-1 is nearly always Windows-1252 or UTF-8, which `decode` tells apart.
    if charset and charset.lower() not in ("iso-8859-1", "latin1", "us-ascii"):
        with suppress(LookupError, ValueError):
            return body.decode(charset, "replace").removeprefix("\ufeff")
    return decode(body)[0]
