"""Makes one request of an API, and gives back its reply without the keys."""

import asyncio
import html
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from urllib.parse import unquote

import httpx2
from httpx2 import URL, InvalidURL
from msgspec.structs import replace

from workshop.config.validators import is_header
from workshop.config.values import ApiConfig
from workshop.tools.base import Approval, Context, Effect, Result, ToolError, View, parsed_for_lua
from workshop.types.messages import Json, without_none
from workshop.util import network
from workshop.util.network import MAX_REDIRECTS, decoded, network_fault, user_agent
from workshop.util.secrets import REFERENCE_OR_DEFAULT, is_secret_variable, secret_variables_in
from workshop.util.text import KEY_MARK, one_line, size, to_json, well_formed
from workshop.util.threads import on_thread

_LONGEST_ENCODING = 4  # Each proxy on the way may decode a path once more.
_READING = ("GET", "HEAD")
_TOLD_TO_MODEL = ("content-type", "location", "link", "retry-after")


async def request(
    tool: str,
    config: ApiConfig,
    keep_secret: Callable[[str], None],
    arguments: Json,
    context: Context,
) -> Effect[Result]:
    method = arguments.get("method", "GET")
    url = address(URL(config.base_url), arguments["path"].strip(), arguments.get("query", {}))
    content, media_type = _content(method, arguments, context.text_bytes)
    headers = httpx2.Headers({"User-Agent": user_agent(None), "Accept-Encoding": "gzip"})
    headers.update({"Content-Type": media_type} if media_type else {})
    headers.update(_own_headers(tool, config, keep_secret))
    made = httpx2.Request(method, url, headers=headers, content=content)
    summary, preview = one_line(f"send {method} {url}"), f"{method} {url}\n\n{content.decode()}"
    approval = Approval(
        tool, summary, preview.strip(), has_effects=method not in _READING, is_users_own=True
    )
    return Effect(approval, lambda: _exchange(made, config, context), reaches_workspace=False)


def _own_headers(tool: str, config: ApiConfig, keep_secret: Callable[[str], None]) -> Json:
    def variable(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if (value := os.environ.get(name, "").strip() or default) is None:
            raise ToolError(f"{tool} needs the variable {name}, which is not set")
        return value

    headers = {}
    for name, template in config.headers.items():
        headers[name] = value = REFERENCE_OR_DEFAULT.sub(variable, template).strip()
        if not is_header(name, value):
            raise ToolError(f"the header '{name}' of {tool} must be one line of ASCII")
        if is_secret_variable(name, ""):  # It is a key even if the file spells it out.
            keep_secret(value.rpartition(" ")[2])
    for name in secret_variables_in(config.headers):
        keep_secret(os.environ.get(name, "").strip())
    return headers


async def _exchange(request: httpx2.Request, config: ApiConfig, context: Context) -> Result:
    try:
        async with asyncio.timeout(config.timeout_seconds):
            response, body, is_cut = await _send(request, URL(config.base_url), context.text_bytes)
    except TimeoutError:
        why = f"no whole reply in {config.timeout_seconds:g} s; raise `timeout_seconds`"
        raise _failure(request, why, context) from None
    except httpx2.HTTPError as error:
        was_sent = not isinstance(error, httpx2.ConnectError)
        raise _failure(request, network_fault(error), context, was_sent) from None
    status = response.status_code
    if is_cut:
        why = f"its reply (HTTP {status}) is over the limit of {size(context.text_bytes)}"
        raise _failure(request, why, context)
    has_failed = status >= 400 if request.method in _READING else status == 429 or status >= 500
    return replace(await on_thread(_result, response, body, context), failed=has_failed or None)


async def _send(
    request: httpx2.Request, base: URL, limit: int
) -> tuple[httpx2.Response, bytes, bool]:
    """Return the last response, its body, and whether that was cut."""
    redirects = 0
    while True:
        async with network.response_to(request) as response:
            if redirects == MAX_REDIRECTS or not (onward := _redirected(request, response, base)):
                return response, *await network.read_up_to(response, limit)
        request, redirects = onward, redirects + 1


def _redirected(
    request: httpx2.Request, response: httpx2.Response, base: URL
) -> httpx2.Request | None:
    """Return the request that follows a redirect. A change was approved for one URL only."""
    if request.method == "GET" and response.has_redirect_location:
        with suppress(InvalidURL, ValueError):
            if contains(base, url := request.url.join(response.headers["location"])):
                return httpx2.Request("GET", url, headers=request.headers)
    return None


def _content(method: str, arguments: Json, limit: int) -> tuple[bytes, str | None]:
    """Return what is to be sent, and its media type."""
    if "json" in arguments and "body" in arguments:
        raise ToolError("give json or body, not both")
    if "json" in arguments:
        text, media_type = to_json(arguments["json"]), "application/json"
    elif "body" in arguments:
        text, media_type = well_formed(arguments["body"]), "text/plain; charset=utf-8"
    else:
        return b"", None
    if method in _READING:
        raise ToolError(f"a {method} sends no json or body; use query, or a method such as POST")
    if len(content := text.encode()) > limit:
        raise ToolError(f"what is to be sent is over the limit of {size(limit)}")
    return content, media_type


def _failure(
    request: httpx2.Request, why: str, context: Context, was_sent: bool = True
) -> ToolError:
    why = one_line(without_echoes(context.secrets.keys, why), 400)
    message = f"{request.method} {one_line(str(request.url), 200)} failed: {why}"
    if was_sent and request.method not in _READING:
        advice = "The server may have acted on it; check before you repeat it"
        return ToolError(f"{message.rstrip('.')}. {advice}", unknown=True)
    return ToolError(message)


def _result(response: httpx2.Response, content: bytes, context: Context) -> Result:
    def hidden(text: str) -> str:
        return without_echoes(context.secrets.keys, well_formed(text))

    body = hidden(decoded(content, response.charset_encoding))
    # A cookie is a credential that the server has made in exchange for the key.
    headers = {hidden(k): hidden(v) for k, v in response.headers.items() if k != "set-cookie"}
    lines = [f"{name}: {headers[name]}" for name in _TOLD_TO_MODEL if name in headers]
    text = "\n".join([f"HTTP {response.status_code}", *lines, "", body]).rstrip()
    if context.is_for_model:
        return Result(text)
    status, value = response.status_code, parsed_for_lua(body)
    reply = without_none(status=status, headers=headers, body=body, json=value)
    return Result(body, reply, view=View(text))


def address(base: URL, path: str, query: Json) -> URL:
    """Build the URL from a path, or from a whole address such as an API gives for its next page."""
    is_whole = re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", path)
    try:
        url = URL(path if is_whole else _joined(base, path))
        url = url.copy_merge_params(query) if query else url
    except (InvalidURL, ValueError) as error:
        raise ToolError(f"that is not a path: {one_line(str(error))}") from None
    if "#" in path:
        raise ToolError("a path can't hold '#', which would cut it short; write it as %23")
    if not contains(base, url):
        raise ToolError(f"'{one_line(path, 200)}' leads outside {base}; give a path under it")
    return url


def contains(base: URL, url: URL) -> bool:
    if (url.scheme, url.host, url.port) != (base.scheme, base.host, base.port) or url.userinfo:
        return False
    return _folder(url).startswith(_folder(base)) and not _may_climb(_folder(url))


def _joined(base: URL, path: str) -> str:
    if path[:1] in ("", "?"):
        return f"{base}{path}"
    return f"{str(base).rstrip('/')}/{path.lstrip('/')}"


def _folder(url: URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/") + "/"


def _may_climb(path: str) -> bool:
    """Say whether the path holds `..` in any spelling that some server accepts."""
    for _ in range(_LONGEST_ENCODING):
        path = unquote(path)
    return any(part.partition(";")[0].strip() == ".." for part in re.split(r"[/\\]", path))


def without_echoes(keys: Iterable[str], text: str) -> str:
    for key in keys:
        text = re.sub("".join(map(_spellings, key)), KEY_MARK, text, flags=re.IGNORECASE)
    return text


def _spellings(character: str) -> str:
    code, plain = ord(character), re.escape(character)
    forms = [rf"\\{{1,4}}u{code:04x}", f"%(?:25)?{code:02x}", f"&#0*{code};", f"&#x0*{code:x};"]
    if not character.isalnum():
        forms += [re.escape(html.escape(character)), rf"\\{{1,7}}{plain}"]
    if character == " ":
        forms.append(r"\+")
    return f"(?:{'|'.join([*forms, plain])})"
