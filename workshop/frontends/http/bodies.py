"""Reads the JSON of a request, and writes that of a reply."""

import re
from typing import Annotated, Any, Self
from urllib.parse import quote

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from workshop.errors import WorkshopError
from workshop.files import too_long
from workshop.text import one_line, to_json

Key = Annotated[str, msgspec.Meta(min_length=8, max_length=200)]


async def read_body(request: Request, limit: int, too_large: Exception) -> bytes:
    """Read a request's body, and raise `too_large` as soon as it passes `limit` bytes."""
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise WorkshopError("the request was cut short; send it again") from None
    return bytes(data)


class Body(msgspec.Struct, forbid_unknown_fields=True):
    """A subclass lists what a page may send. Any other field, such as `files`, is refused."""

    @classmethod
    async def of(cls, request: Request, limit: int) -> Self:
        data = await read_body(request, limit, too_long("the request", limit))
        try:
            return msgspec.json.decode(data, type=cls)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$")
            place = ".".join(re.findall(r"\w+", path)) or "body"
            raise WorkshopError(one_line(f"the request's {place}: {problem}", 200)) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WorkshopError(f"the request's body is not valid JSON: {error}") from None


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def as_download(name: str) -> dict[str, str]:
    """Return the headers that make a browser save a reply under that name."""
    return {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}",
        "Content-Type": "application/octet-stream",
    }


def number_in(request: Request, name: str) -> int:
    """Return a parameter of the query, or 0 without it."""
    text = request.query_params.get(name, "0")
    if not (text.isdecimal() and len(text) < 10):
        raise WorkshopError(f"{name} must be a whole number of up to nine digits")
    return int(text)
