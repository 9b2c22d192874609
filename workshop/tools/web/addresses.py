"""Decides where `fetch` may go, so that no page or model can steer it into a private network."""

import re
from collections.abc import Collection
from ipaddress import IPv4Address, ip_address, ip_network
from typing import TYPE_CHECKING

from workshop.tools.base import ToolError

if TYPE_CHECKING:
    from httpx2 import URL

EXEMPTING = "the user can exempt a host with allow_hosts in [web]"
# A resolver reads 127.1, 2130706433 and 0x7f.1 as addresses too.
_ENDS_IN_NUMBER = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)\.?$")
_CARRYING_IPV4 = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))
_IPV6_UNICAST = ip_network("2000::/3")
# Tunnels and reserved ranges that some versions of Python call global.
_SPECIAL = tuple(
    map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20"))
)


class Unfetched(Exception):
    """The reason why there is no page, which the model gets as an ordinary result."""


def is_public(text: str) -> bool:
    address = ip_address(text)
    if any(address in network for network in _CARRYING_IPV4):
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _IPV6_UNICAST:
        return False
    is_special = address.is_multicast or any(address in network for network in _SPECIAL)
    return address.is_global and not is_special


def port(url: "URL") -> int:
    return url.port if url.port is not None else 443 if url.scheme == "https" else 80


def is_exempt(url: "URL", allow_hosts: Collection[str]) -> bool:
    """Say whether `allow_hosts` lists the URL's host, alone or with its port."""
    host = url.host.removesuffix(".")
    written = f"[{host}]" if ":" in host else host
    return any(entry in allow_hosts for entry in (host, written, f"{written}:{port(url)}"))


def check(url: "URL", allow_hosts: Collection[str]) -> None:
    """Apply the rules that need no look-up."""
    exempt = is_exempt(url, allow_hosts)
    if not url.scheme or (url.scheme in ("http", "https") and not url.host):
        raise ToolError("that is not a whole URL; write one like https://example.com/page")
    if url.scheme != "https" and not (exempt and url.scheme == "http"):
        advice = f"; {EXEMPTING}" if url.scheme == "http" else ""
        raise Unfetched(f"the scheme must be https, not {url.scheme}{advice}")
    if url.userinfo:
        raise ToolError("a URL may not hold a user name or password")
    if not 0 < port(url) < 2**16:
        raise ToolError(f"there is no port {url.port}")
    if exempt:
        return
    if port(url) not in (80, 443):
        raise ToolError(f"the port must be 80 or 443, not {url.port}; {EXEMPTING}")
    if ":" in url.host or _ENDS_IN_NUMBER.search(url.host):
        raise ToolError(f"{url.host} is an IP address, and fetch needs a name; {EXEMPTING}")


def permitted(url: "URL", found: list[str], allow_hosts: Collection[str]) -> list[str]:
    """Return those of the host's addresses that may be connected to."""
    kept = found if is_exempt(url, allow_hosts) else list(filter(is_public, found))
    if not kept:
        raise ToolError(f"{url.host} has no public address; {EXEMPTING}")
    return kept
