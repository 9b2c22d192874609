"""The one way out over HTTP: through the user's proxy, trusting the user's certificates."""

import functools
import ipaddress
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx2

from workshop.types.errors import causes
from workshop.util import open_files
from workshop.util.text import decode
from workshop.util.threads import on_thread

# OpenSSL's variables replace the system's authorities. The others add to them.
_REPLACING = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_ADDING = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=16)

MAX_REDIRECTS = 5

_CARRYING_IPV4 = (ipaddress.ip_network("::ffff:0:0/96"), ipaddress.ip_network("64:ff9b::/96"))


class Blocked(httpx2.ConnectError):
    """A proxy, a certificate or this machine kept a request from its server. It says what to do."""


class Transport(httpx2.AsyncBaseTransport):
    """Sends a request once, by the route that its host calls for. It keeps no cookies."""

    def __init__(self) -> None:
        self._routes: dict[tuple[str, bytes], tuple[str | None, httpx2.AsyncHTTPTransport]] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, proxy = request.url, None
        if name := request.extensions.get("sni_hostname"):  # It is pinned to one address.
            url = url.copy_with(host=name)
        try:
            proxy, route = await self._route(url)
            response = await route.handle_async_request(request)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, OSError) as error:
            if not isinstance(error, Blocked) and (why := _explain(error, url, proxy)):
                raise Blocked(why, request=request) from None
            raise
        if proxy and response.status_code == 407:
            await response.aclose()
            raise Blocked(_through_proxy(url, proxy, "407 Proxy Authentication Required"))
        return response

    async def _route(self, url: httpx2.URL) -> tuple[str | None, httpx2.AsyncHTTPTransport]:
        origin = url.scheme, url.netloc
        if origin not in self._routes:
            address = proxy_for(url)
            has_tls_proxy = bool(address and address.startswith("https:"))
            # Loading the certificates costs time and memory that plain HTTP has no use for.
            needs_tls = url.scheme == "https" or has_tls_proxy
            tls = await on_thread(_shared_tls, *_certificate_settings()) if needs_tls else None
            proxy = address and httpx2.Proxy(address, ssl_context=tls if has_tls_proxy else None)
            route = httpx2.AsyncHTTPTransport(tls or False, limits=_LIMITS, proxy=proxy or None)
            self._routes.setdefault(origin, (address, route))
        return self._routes[origin]

    async def aclose(self) -> None:
        for _, route in list(self._routes.values()):
            await route.aclose()


def client(**options: Any) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=Transport(), **options)


@asynccontextmanager
async def response_to(request: httpx2.Request) -> AsyncIterator[httpx2.Response]:
    """Send one request, and give its response before the body is read. No redirect is followed."""
    async with Transport() as route, aclosing(await route.handle_async_request(request)) as reply:
        yield reply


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


def network_fault(error: httpx2.HTTPError) -> str:
    if isinstance(error, httpx2.TimeoutException):
        return "the connection timed out"
    return str(error) or "the connection was lost"


def user_agent(contact: str | None) -> str:
    """Make the User-Agent header. `contact` is the user's own, for a site's owner to write to."""
    return f"Workshop/{version()} (AI agent{f'; {contact}' if contact else ''})"


@functools.cache
def version() -> str:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name="workshop")), "unknown")


def port_of(url: httpx2.URL) -> int:
    return url.port if url.port is not None else 443 if url.scheme == "https" else 80


def real_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Read an IP address. One of IPv6 that only carries one of IPv4 is taken for that."""
    address = ipaddress.ip_address(text)
    is_carrier = any(address in network for network in _CARRYING_IPV4)
    return ipaddress.IPv4Address(address.packed[-4:]) if is_carrier else address


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".removesuffix(".").endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def proxy_for(url: httpx2.URL) -> str | None:
    """Return the address of the proxy that requests for `url` go through, if there is one."""
    if is_loopback(url.host):
        return None
    settings = getproxies()
    written = (settings.get(url.scheme) or settings.get("all", "")).strip()
    exceptions = settings.get("no", "").lower().replace(",", " ").split()
    if not written or any(_covers(entry, url) for entry in exceptions):
        return None
    if proxy_bypass(url.host):  # A Mac has exceptions in its own settings too.
        return None
    address = _usual_spelling(written)
    with suppress(httpx2.InvalidURL, ValueError):
        proxy = httpx2.Proxy(address).url
        if proxy.host and (proxy.port or 0) < 2**16:
            return address
    raise Blocked(  # The value is not quoted, since it may hold a password.
        f"{_proxy_setting(url)} names no proxy that can be used; write it as http://HOST:PORT "
        "or socks5://HOST:PORT, with any password percent-encoded"
    )


def _usual_spelling(proxy: str) -> str:
    scheme, _, rest = proxy.strip().rpartition("://")
    scheme = {"": "http", "socks": "socks5"}.get(scheme.lower(), scheme.lower())
    return f"{scheme}://{rest}"


def _covers(entry: str, url: httpx2.URL) -> bool:
    """Tell whether an entry of NO_PROXY, a network or a domain with any port, takes in `url`."""
    with suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False)
    port = port_of(url)
    name = entry.removeprefix(f"{url.scheme}://").rstrip("/").removesuffix(f":{port}").strip(".[]")
    host = url.raw_host.decode().removesuffix(".")
    return fnmatchcase(host, name) or host.endswith(f".{name}")


def _proxy_setting(url: httpx2.URL) -> str:
    names = (f"{url.scheme}_proxy", f"{url.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    return next(filter(os.environ.get, names), "the system's proxy setting")


def _certificate_settings() -> list[tuple[str, str]]:
    return [(name, path) for name in (*_REPLACING, *_ADDING) if (path := os.environ.get(name))]


def tls_context() -> ssl.SSLContext:
    """Make a context that trusts the system's authorities, and those that variables name."""
    try:
        context = httpx2.create_ssl_context()
    except OSError as error:
        if open_files.shortage(error):
            raise
        path = os.environ.get("SSL_CERT_FILE")
        raise Blocked(f"SSL_CERT_FILE names {path}, which is no PEM file of certificates") from None
    for name, path in _certificate_settings():
        # Like curl, accept a company's authority that lacks extensions which Python 3.13 demands.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if name in _ADDING:
            _add_authorities(context, path)  # Another program's stale setting stops nothing.
    return context


@functools.lru_cache(1)
def _shared_tls(*settings: tuple[str, str]) -> ssl.SSLContext:
    return tls_context()


def _add_authorities(context: ssl.SSLContext, path: str) -> bool:
    path = os.path.expanduser(path)
    try:
        context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
    except OSError:
        return False
    return True


def _explain(error: Exception, url: httpx2.URL, proxy: str | None) -> str | None:
    """Say why no connection was made, unless the server itself is the likely cause."""
    if shortage := open_files.shortage(error):
        return shortage
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = getattr(cause, "verify_message", None) or str(cause)
            return f"its certificate is not trusted ({reason.rstrip('.')}); {_certificate_advice()}"
    return proxy and _through_proxy(url, proxy, str(error).rstrip(".") or "timed out")


def _certificate_advice() -> str:
    settings = _certificate_settings()
    for name, path in settings:
        if not _add_authorities(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), path):
            return f"{name} names {path}, which is no PEM file of certificates"
    if settings:
        return f"check that {' or '.join(name for name, _ in settings)} holds its authority"
    return "if your company signs it, set NODE_EXTRA_CA_CERTS or REQUESTS_CA_BUNDLE to its PEM file"


def _through_proxy(url: httpx2.URL, proxy: str, reason: str) -> str:
    setting, place = _proxy_setting(url), httpx2.URL(proxy).netloc.decode()
    advice = f"check {setting}, or add {url.host} to NO_PROXY"
    if reason.startswith("407"):
        advice = f"put USER:PASSWORD@ before the host in {setting}"
    return f"no way through the proxy at {place} ({reason}); {advice}"


def variables_for_child() -> dict[str, str]:
    """Return the settings with which a program that inherits little can get out as we do."""
    variables = dict(_certificate_settings())
    if bundle := next(filter(os.path.isfile, reversed(variables.values())), None):
        variables.setdefault("NODE_EXTRA_CA_CERTS", bundle)  # Node reads none of the others.
    proxies = {
        name: _usual_spelling(value)
        for name, value in os.environ.items()
        if name.upper() in _PROXY_VARIABLES and value.strip()
    }
    if proxies:
        exceptions = getproxies().get("no", "")
        direct = "*" if exceptions == "*" else f"{exceptions},localhost,127.0.0.1,::1".lstrip(",")
        proxies |= {"NO_PROXY": direct, "no_proxy": direct}
        proxies["NODE_USE_ENV_PROXY"] = os.environ.get("NODE_USE_ENV_PROXY", "1")
    return variables | proxies
