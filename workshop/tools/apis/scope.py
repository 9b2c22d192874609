"""Decides which addresses lie under an API's `base_url`, the only place that gets its headers."""

import re
from urllib.parse import unquote

from httpx2 import URL, InvalidURL

from workshop.messages import Json
from workshop.text import one_line
from workshop.tools.base import ToolError

_LONGEST_ENCODING = 4  # Each proxy on the way may decode a path once more.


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
