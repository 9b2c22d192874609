"""Reads the bodies of requests, for the panel and the OpenAI endpoint."""

import codecs
import json
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from workshop.types.errors import WorkshopError
from workshop.util.text import to_json

_T = TypeVar("_T")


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


def decode_json(data: bytes, shape: type[_T]) -> _T:
    """Decode a body, and forgive two faults of honest clients.

    Some on Windows begin with a byte order mark, and JavaScript that cuts a text short may leave
    half of a surrogate pair.
    """
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError as error:
        try:
            repaired = to_json(json.loads(data.decode()))
        except ValueError:
            raise error from None
    return msgspec.json.decode(repaired, type=shape)
