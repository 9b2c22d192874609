"""Asks the user's search service: SearXNG or Brave."""

import asyncio
import html
import json
import os
import re
from typing import Any
from urllib.parse import urlsplit

import httpx2

from workshop.config.values import WebConfig
from workshop.tools.base import Approval, Context, Result, ToolError
from workshop.tools.web.fetch import HEADERS
from workshop.types.messages import Json
from workshop.util import network
from workshop.util.network import network_fault, user_agent
from workshop.util.text import KEY_MARK, one_line, size, well_formed

BRAVE_URL = "https://api.search.brave.com/res/v1/web/search"
TOTAL_SECONDS, MAX_BYTES, USUAL_COUNT = 30, 256 * 1024, 10
_HOSTNAME = re.compile(r"(?=.{1,253}$)[\w-]+(\.[\w-]+)*")
_HIGHLIGHT = re.compile(r"</?(strong|b|em)>")
_PERIODS = {"pd": "day", "pw": "week", "pm": "month", "py": "year"}
_STRICTNESS = {"off": 0, "moderate": 1, "strict": 2}


async def search(config: WebConfig, arguments: Json, context: Context) -> Result:
    words = arguments["query"].strip()
    if not words:
        raise ToolError("the query is blank")
    wanted, unwanted = (_hosts(arguments, name) for name in ("include_domains", "exclude_domains"))
    sites = [" OR ".join(f"site:{host}" for host in wanted), *(f"-site:{h}" for h in unwanted)]
    query = " ".join(filter(None, [words, *sites]))
    count = int(arguments.get("count", USUAL_COUNT))
    is_brave = (config.search or "").lower() == "brave"
    key = _key(config)
    request = (_brave if is_brave else _searxng)(config, key, query, arguments | {"count": count})
    request.headers["User-Agent"] = user_agent(config.contact)
    await context.require(Approval("search", one_line(f"search {query}"), query, has_effects=False))

    def hidden(text: str) -> str:
        return text.replace(key, KEY_MARK) if key else text

    service = f"the search service at {request.url.netloc.decode()}"
    try:
        reply = json.loads(await _send(request, service, is_brave))
        entries = reply.get("web", {}).get("results", []) if is_brave else reply["results"]
        results = [_result(entry) for entry in entries if entry.get("url")]
        silent = [": ".join(map(str, engine)) for engine in reply.get("unresponsive_engines") or ()]
    except TimeoutError:
        raise ToolError(f"{service} gave no answer in {TOTAL_SECONDS} s") from None
    except httpx2.HTTPError as error:
        raise ToolError(f"{service} failed: {hidden(network_fault(error))}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError(f"{service} did not answer with results; check [web] search_url") from None
    if silent and not results:
        raise ToolError(
            f"{service} found nothing, but some of its engines did not answer "
            f"({hidden(one_line('; '.join(silent), 300))}); try later, or enable others in SearXNG"
        )
    # Not every engine obeys `site:`.
    kept = [
        result
        for result in results
        if (not wanted or _is_on(result["url"], wanted)) and not _is_on(result["url"], unwanted)
    ]
    return Result(hidden(well_formed(json.dumps({"results": kept[:count]}, ensure_ascii=False))))


def _hosts(arguments: Json, name: str) -> list[str]:
    hosts = [host.strip().lower() for host in arguments.get(name) or ()]
    for host in hosts:
        if not _HOSTNAME.fullmatch(host):
            raise ToolError(f"{name} takes bare hostnames like example.com, not '{one_line(host)}'")
    return hosts


def _key(config: WebConfig) -> str:
    if not config.api_key_env:
        return ""
    key = os.environ.get(config.api_key_env, "").strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise ToolError(f"set {config.api_key_env} to the search service's key, with no spaces")
    return key


def _brave(config: WebConfig, key: str, query: str, arguments: Json) -> httpx2.Request:
    if not key:
        raise ToolError("Brave needs a key; name its variable with api_key_env in [web]")
    passed = ("count", "freshness", "country", "search_lang", "safesearch")
    fields = {"q": query} | {name: arguments.get(name) for name in passed}
    url = httpx2.URL(config.search_url or BRAVE_URL)
    return _request(url, "/res/v1/web/search", fields, {"X-Subscription-Token": key})


def _searxng(config: WebConfig, key: str, query: str, arguments: Json) -> httpx2.Request:
    if not config.search_url:
        raise ToolError(
            'no search service is set up; in [web] of workshop.toml, set search = "searxng" '
            'with search_url, or search = "brave" with api_key_env'
        )
    language, country = arguments.get("search_lang"), arguments.get("country")
    fields = {
        "q": query,
        "format": "json",
        "time_range": _PERIODS.get(arguments.get("freshness", "")),
        "safesearch": _STRICTNESS.get(arguments.get("safesearch", "")),
        "language": f"{language}-{country.upper()}" if language and country else language,
    }
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return _request(httpx2.URL(config.search_url), "/search", fields, headers)


def _request(url: httpx2.URL, endpoint: str, fields: Json, headers: Json) -> httpx2.Request:
    """Build a request. `url` is the service's root, or its endpoint in full."""
    path = url.path.rstrip("/")
    url = url.copy_with(path=path if path.endswith("/search") else path + endpoint)
    url = url.copy_merge_params({name: v for name, v in fields.items() if v is not None})
    return httpx2.Request("GET", url, headers=HEADERS | {"Accept": "application/json"} | headers)


async def _send(request: httpx2.Request, service: str, is_brave: bool) -> bytes:
    """Return the reply's body. Redirects are not followed, since the key would go along."""
    async with asyncio.timeout(TOTAL_SECONDS), network.client(timeout=None) as client:
        response = await client.send(request, stream=True)
        if not response.is_success:
            raise ToolError(f"{service} answered {_status(response.status_code, is_brave)}")
        body, is_cut = await network.read_up_to(response, MAX_BYTES)
    if is_cut:
        raise ToolError(f"{service} sent more than {size(MAX_BYTES)}; ask for fewer results")
    return body


def _status(code: int, is_brave: bool) -> str:
    if code == 403 and not is_brave:
        return "HTTP 403; add json to search.formats in SearXNG's settings.yml"
    if code in (401, 403, 422):
        return f"HTTP {code}; check the key, and any country or language code"
    return f"HTTP {code}" + ("; wait before searching again" if code == 429 else "")


def _result(entry: dict[str, Any]) -> dict[str, str]:
    def plain(text: str | None) -> str:
        return html.unescape(_HIGHLIGHT.sub("", text or ""))

    return {
        "title": plain(entry.get("title")),
        "url": str(entry["url"]),
        "description": plain(entry.get("description") or entry.get("content")),
    }


def _is_on(url: str, hosts: list[str]) -> bool:
    try:
        name = (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return False
    return any(name == host or name.endswith(f".{host}") for host in hosts)
