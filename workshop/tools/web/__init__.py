"""The tools `fetch`, `search` and `NAME.request`, as the model sees them."""

from collections.abc import Awaitable, Callable
from typing import Any

from workshop.config.values import ApiConfig, WebConfig
from workshop.tools.base import Context, Tool, parameters
from workshop.types.messages import Json
from workshop.util.threads import preload

_FETCH = parameters(
    "url",
    url={"type": "string", "description": "An https URL"},
    max_chars={"type": "integer", "minimum": 1, "description": "At most, and by default, 40000"},
    raw={"type": "boolean", "description": "The whole page, not only its main article"},
)

_SCALARS = ["string", "number", "boolean"]
_REQUEST = parameters(
    "path",
    method={
        "type": "string",
        "enum": ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"],
        "description": "GET by default",
    },
    path={"type": "string", "description": "What follows the API's address, such as /items/7"},
    query={
        "type": "object",
        "additionalProperties": {"type": [*_SCALARS, "array"], "items": {"type": _SCALARS}},
        "description": "The parameters of the query string",
    },
    json={"description": "A value to send as JSON"},
    body={"type": "string", "description": "Text to send as it is, in place of json"},
)


def _text(description: str, longest: int) -> Json:
    return {"type": "string", "minLength": 1, "maxLength": longest, "description": description}


def _hosts(description: str) -> Json:
    about = f"{description}, such as example.com"
    return {"type": "array", "items": {"type": "string"}, "maxItems": 20, "description": about}


_SEARCH = parameters(
    "query",
    query=_text("What to look for", 400),
    count={"type": "integer", "minimum": 1, "maximum": 20, "description": "10 by default"},
    freshness={
        "type": "string",
        "enum": ["pd", "pw", "pm", "py"],
        "description": "Only the past day, week, month or year",
    },
    country=_text("A code such as US", 128),
    search_lang=_text("A code such as en", 128),
    safesearch={"type": "string", "enum": ["off", "moderate", "strict"]},
    include_domains=_hosts("Only these hosts"),
    exclude_domains=_hosts("Never these hosts"),
)


def _lazily(module: str, function: str, *first: Any) -> Callable[[Json, Context], Awaitable[Any]]:
    """Import a tool's code at its first call, since its libraries are slow to load."""

    async def run(arguments: Json, context: Context) -> Any:
        code = await preload(f"{__name__}.{module}")
        return await getattr(code, function)(*first, arguments, context)

    return run


def tools(config: WebConfig) -> list[Tool]:
    fetch, search = _lazily("fetch", "fetch", config), _lazily("search", "search", config)
    reading = "Read a web page as Markdown, or a text, JSON or XML document as it is."
    searching = "Search the web. Gives the title, URL and description of each result."
    return [
        Tool("fetch", reading, _FETCH, fetch, untrusted=True, only_reads=True),
        Tool("search", searching, _SEARCH, search, untrusted=True, only_reads=True),
    ]


def api_tool(api: str, config: ApiConfig, keep_secret: Callable[[str], None]) -> Tool:
    name = f"{api}.request"
    run = _lazily("api", "request", name, config, keep_secret)
    about = f"Send an HTTP request to the API at {config.base_url}, with the user's credentials."
    description = f"{about} {config.description}".strip()
    return Tool(name, description, _REQUEST, run, untrusted=True, origin=f"apis.{api}")
