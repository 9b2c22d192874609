"""JSON on its way in and out."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from workshop.errors import WorkshopError
from workshop.journal import to_json
from workshop.runtime.attachments import too_long
from workshop.text import one_line


class Body(BaseModel):
    """What a page may send. Any other field, such as `files`, is refused."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    async def of(cls, request: Request, limit: int) -> Self:
        data = bytearray()
        try:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_long("the request", limit)
            return cls.model_validate_json(data)
        except ClientDisconnect:
            raise WorkshopError("the request was cut short; send it again") from None
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "body"
            raise WorkshopError(one_line(f"the request's {place}: {first['msg']}", 200)) from None


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def number_in(request: Request, name: str) -> int:
    """A parameter of the query, or 0 without it."""
    text = request.query_params.get(name, "0")
    if not (text.isdecimal() and len(text) < 10):
        raise WorkshopError(f"{name} must be a whole number of up to nine digits")
    return int(text)
