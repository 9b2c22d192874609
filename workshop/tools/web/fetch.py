"""Fetches one page. Every hop is checked, so that nothing can steer it into a private network."""

import asyncio
import re
import socket
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_network

import httpx2
from msgspec import Struct

from workshop.config.values import WebConfig
from workshop.tools.base import Approval, Context, Result, ToolError, View
from workshop.tools.cutting import head
from workshop.types.messages import Json
from workshop.util import network
from workshop.util.network import (
    MAX_REDIRECTS,
    decoded,
    network_fault,
    port_of,
    real_address,
    user_agent,
)
from workshop.util.text import one_line, size, well_formed
from workshop.util.threads import on_thread, preload

EXEMPTING = "the user can exempt a host with allow_hosts in [web]"
# A resolver reads 127.1, 2130706433 and 0x7f.1 as addresses too.
_ENDS_IN_NUMBER = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)\.?$")
_IPV6_UNICAST = ip_network("2000::/3")
# Tunnels and reserved ranges that some versions of Python call global.
_SPECIAL = tuple(
    map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20"))
)

MAX_CHARS = 40_000  # for a model
CONNECT_SECONDS, TOTAL_SECONDS = 5, 20
HEADERS = {
    "Accept": "text/html, application/xhtml+xml, text/*;q=0.9, */*;q=0.8",
    "Accept-Encoding": "gzip, deflate",
}


class FetchFailed(Exception):
    """The reason why there is no page, which a model gets as an ordinary result."""


class Page(Struct, frozen=True):
    url: httpx2.URL
    source: str
    is_html: bool
    is_cut: bool


async def fetch(config: WebConfig, arguments: Json, context: Context) -> Result:
    try:
        url = httpx2.URL(arguments["url"].strip())
        check_url(url, config.allow_hosts)
    except (httpx2.InvalidURL, ValueError) as error:
        raise ToolError(f"that is not a URL: {one_line(str(error))}") from None
    except FetchFailed as reason:
        return _explanation(url, str(reason), context)
    # Before the look-up, since a name alone can carry a secret out.
    summary = one_line(f"fetch {url}")
    await context.require(Approval("fetch", summary, str(url), has_effects=False, host=url.host))
    try:
        async with asyncio.timeout(TOTAL_SECONDS):
            page = await _download(url, config, context)
            if not context.is_raw:
                return await _for_reading(page, arguments, context)
        text = context.secrets.hide(well_formed(page.source))
        return Result(text[: int(arguments.get("max_chars", len(text)))])
    except FetchFailed as reason:
        return _explanation(url, str(reason), context)
    except TimeoutError:
        return _explanation(url, f"timed out after {TOTAL_SECONDS} s", context)
    except httpx2.HTTPError as error:
        return _explanation(url, network_fault(error), context)


async def _for_reading(page: Page, arguments: Json, context: Context) -> Result:
    mode, text, is_cut = "plain", page.source, page.is_cut
    if page.is_html:
        from workshop.tools.web.article import extract

        mode, text, is_cut = await on_thread(extract, text, str(page.url), arguments.get("raw"))
    text, asked = context.secrets.hide(well_formed(text)), int(arguments.get("max_chars", 0))
    if is_cut and not context.is_for_model and not 0 < asked <= len(text):
        raise ToolError(
            f"{one_line(str(page.url), 200)} is too long to give whole; pass max_chars for its "
            "start, or call the tool with { raw = true } for its HTML"
        )

    def heading(is_truncated: bool) -> str:
        return f"url: {page.url}\ntruncated: {str(is_truncated).lower()}\nextraction: {mode}\n\n"

    most, data = min(asked or MAX_CHARS, MAX_CHARS), text[: asked or None]
    is_long = len(text) > most or not head(heading(False) + text).endswith(text)
    shown = heading(is_cut or is_long)
    view = View(shown + text, characters=len(shown) + most)
    whole = heading(is_cut or data != text) + data if context.wants_whole else ""
    return Result(whole, view=view)


def _explanation(url: httpx2.URL, reason: str, context: Context) -> Result:
    message = f"could not fetch {one_line(str(url), 200)}: {one_line(reason, 400)}"
    if context.is_raw or context.wants_whole:  # A script would take it for the page.
        raise ToolError(message)
    return Result(message, failed=True)


async def _download(url: httpx2.URL, config: WebConfig, context: Context) -> Page:
    allow_hosts = config.allow_hosts
    targets = await _targets(url, allow_hosts)
    for hop in range(MAX_REDIRECTS + 1):
        async with AsyncExitStack() as stack:
            response = await _open(url, targets, config.contact, stack)
            if not response.has_redirect_location:
                return await _page(url, response, config, context)
        location = response.headers["location"]
        if hop == MAX_REDIRECTS:
            break
        try:
            url = url.join(location)
            check_url(url, allow_hosts)
            context.rules.check_host(url.host)
            targets = await _targets(url, allow_hosts)
        except (ToolError, FetchFailed, httpx2.InvalidURL, ValueError) as error:
            raise FetchFailed(
                f"refused the redirect to {one_line(location, 200)}: {error}"
            ) from None
    raise FetchFailed(f"more than {MAX_REDIRECTS} redirects")


async def _targets(url: httpx2.URL, allow_hosts: Collection[str]) -> list[str]:
    name, port = url.raw_host.decode(), port_of(url)
    proxy = network.proxy_for(url)
    if proxy and is_exempt(url, allow_hosts):
        return [name]  # Any address will do, so the proxy may look it up.
    try:
        found = await on_thread(socket.getaddrinfo, name, port, 0, socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        unchecked = f", and one that the proxy finds can't be checked; {EXEMPTING}"
        raise FetchFailed(
            f"DNS has no address for {url.host}{unchecked if proxy else ''}"
        ) from None
    unique = dict.fromkeys(str(entry[4][0]) for entry in found)
    return permitted(url, list(unique), allow_hosts)


async def _open(
    url: httpx2.URL, targets: list[str], contact: str | None, stack: AsyncExitStack
) -> httpx2.Response:
    """Connect to a checked address, even by proxy, since the name's next look-up could differ."""
    headers = HEADERS | {"Host": url.netloc.decode(), "User-Agent": user_agent(contact)}
    extensions = {
        "sni_hostname": url.raw_host.decode().removesuffix("."),
        "timeout": httpx2.Timeout(None, connect=CONNECT_SECONDS).as_dict(),
    }
    *earlier, last = (
        httpx2.Request("GET", url.copy_with(host=target), headers=headers, extensions=extensions)
        for target in targets
    )
    for request in earlier:
        with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
            return await stack.enter_async_context(network.response_to(request))
    return await stack.enter_async_context(network.response_to(last))


async def _page(
    url: httpx2.URL, response: httpx2.Response, config: WebConfig, context: Context
) -> Page:
    if not response.is_success:
        is_anonymous = response.status_code in (403, 429) and not config.contact
        advice = "; some sites want `contact` set under [web]" if is_anonymous else ""
        raise FetchFailed(f"HTTP {response.status_code} {response.reason_phrase}{advice}")
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_html = kind in ("text/html", "application/xhtml+xml")
    is_data = kind.endswith(("/json", "+json", "/xml", "+xml"))
    if not (is_html or is_data or kind.startswith("text/")):
        raise FetchFailed(f"its content type is {kind or 'missing'}, not HTML, text, JSON or XML")
    body, is_cut = await network.read_up_to(response, context.text_bytes)
    if is_cut and (is_html or is_data or context.is_raw):  # Only a text's start is of any use.
        raise FetchFailed(f"it is over the size limit of {size(context.text_bytes)}")
    charset = response.charset_encoding
    if is_html:
        article = await preload("workshop.tools.web.article")
        charset = charset or article.declared_charset(body)
    return Page(url, await on_thread(decoded, body, charset), is_html, is_cut)


def is_public(text: str) -> bool:
    address = real_address(text)
    if address.version == 6 and address not in _IPV6_UNICAST:
        return False
    is_special = address.is_multicast or any(address in block for block in _SPECIAL)
    return address.is_global and not is_special


def is_exempt(url: httpx2.URL, allow_hosts: Collection[str]) -> bool:
    """Say whether `allow_hosts` lists the URL's host, alone or with its port."""
    host = url.host.removesuffix(".")
    written = f"[{host}]" if ":" in host else host
    return any(entry in allow_hosts for entry in (host, written, f"{written}:{port_of(url)}"))


def check_url(url: httpx2.URL, allow_hosts: Collection[str]) -> None:
    """Apply the rules that need no look-up."""
    exempt = is_exempt(url, allow_hosts)
    if not url.scheme or (url.scheme in ("http", "https") and not url.host):
        raise ToolError("that is not a whole URL; write one like https://example.com/page")
    if url.scheme != "https" and not (exempt and url.scheme == "http"):
        advice = f"; {EXEMPTING}" if url.scheme == "http" else ""
        raise FetchFailed(f"the scheme must be https, not {url.scheme}{advice}")
    if url.userinfo:
        raise ToolError("a URL may not hold a user name or password")
    if not 0 < port_of(url) < 2**16:
        raise ToolError(f"there is no port {url.port}")
    if exempt:
        return
    if port_of(url) not in (80, 443):
        raise ToolError(f"the port must be 80 or 443, not {url.port}; {EXEMPTING}")
    if ":" in url.host or _ENDS_IN_NUMBER.search(url.host):
        raise ToolError(f"{url.host} is an IP address, and fetch needs a name; {EXEMPTING}")


def permitted(url: httpx2.URL, found: list[str], allow_hosts: Collection[str]) -> list[str]:
    """Return those of the host's addresses that may be connected to."""
    kept = found if is_exempt(url, allow_hosts) else list(filter(is_public, found))
    if not kept:
        raise ToolError(f"{url.host} has no public address; {EXEMPTING}")
    return kept
