"""Makes a route of a function, whose parameters are all that a page may send to it.

The first is the `Panel`. The others come from the path, and from the query of a GET or the JSON
body of a POST. Any other field, such as `files`, is refused. A `RunRecord` is sent as its id.
"""

import asyncio
import inspect
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from workshop.engine import Engine, Run
from workshop.frontends.http import decode_json, read_body
from workshop.frontends.intake import Offered
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.files import too_long
from workshop.util.text import one_line, to_json

Key = Annotated[str, Meta(min_length=8, max_length=200)]  # All tries of a request have one key.
Count = Annotated[int, Meta(ge=0, lt=10**9)]
Reply = Json | Response | None
Handler = Callable[..., Coroutine[None, None, Reply]]
_Handler = TypeVar("_Handler", bound=Handler)

_MOST_KEYS = 1000


class Panel:
    def __init__(self, engine: Engine, offered: Offered) -> None:
        self.engine, self.offered = engine, offered
        self.body_bytes = engine.config.limits.text_bytes
        self.upload_bytes = self.body_bytes * 3 // 4  # A body carries files as base64.
        self.followers: set[Run] = set()  # one for each page that has a run open
        self.keyed: dict[str, asyncio.Task[Reply]] = {}  # These go when the server ends.

    async def once(self, key: str, work: Callable[[], Coroutine[None, None, Reply]]) -> Reply:
        """Do the work, unless work with this key is under way or has succeeded."""
        if key not in self.keyed:
            self.keyed[key] = asyncio.create_task(work())
            if len(self.keyed) > _MOST_KEYS:
                del self.keyed[next(iter(self.keyed))]
        try:
            return await asyncio.shield(self.keyed[key])
        except Exception:
            self.keyed.pop(key, None)
            raise


class Routes(list[Route]):
    def get(self, path: str) -> Callable[[_Handler], _Handler]:
        return partial(self._add, "GET", path, False)

    def post(self, path: str, *, once: bool = False) -> Callable[[_Handler], _Handler]:
        """With `once`, a page may send a request again if it can't tell whether it arrived."""
        return partial(self._add, "POST", path, once)

    def _add(self, method: str, path: str, once: bool, handler: _Handler) -> _Handler:
        _, *parameters = inspect.signature(handler).parameters.values()
        fields = map(_as_field, parameters)
        shape = msgspec.defstruct("Fields", list(fields), kw_only=True, forbid_unknown_fields=True)

        async def endpoint(request: Request) -> Response:
            panel: Panel = request.app.state.panel
            given = await _fields_of(request, shape, panel.body_bytes)
            for parameter in parameters:
                if parameter.annotation is RunRecord:
                    given[parameter.name] = panel.engine.find(given[parameter.name])
            work = partial(handler, panel, **given)
            reply = await (panel.once(given["key"], work) if once and given["key"] else work())
            return reply if isinstance(reply, Response) else as_json(reply or {})

        self.append(Route(path, endpoint, methods=[method]))
        return handler


def _as_field(parameter: inspect.Parameter) -> tuple[str, Any, Any]:
    kind = str if parameter.annotation is RunRecord else parameter.annotation
    is_required = parameter.default is parameter.empty
    return parameter.name, kind, msgspec.NODEFAULT if is_required else parameter.default


async def _fields_of(request: Request, shape: type[msgspec.Struct], limit: int) -> Json:
    has_body, given = request.method == "POST", dict[str, Any](request.query_params)
    try:
        if request.path_params.keys() == set(shape.__struct_fields__):
            given = {}  # It takes nothing, and some senders can't post without a body.
        elif has_body:
            data = await read_body(request, limit, too_long("the request", limit))
            given = decode_json(data or b"{}", dict[str, Any])
        fields = msgspec.convert(given | dict(request.path_params), shape, strict=has_body)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        place = ".".join(re.findall(r"\w+", path)) or "fields"
        raise WorkshopError(one_line(f"the request's {place}: {problem}", 200)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WorkshopError(f"the request's body is not valid JSON: {error}") from None
    return msgspec.structs.asdict(fields)


def as_json(content: Json, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def as_download(name: str) -> dict[str, str]:
    """Return the headers that make a browser save a reply under that name."""
    return {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}",
        "Content-Type": "application/octet-stream",
    }
