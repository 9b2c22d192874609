"""Reads a request in either protocol, and refuses by name whatever an agent can't honour."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.responses import JSONResponse, Response

from workshop.frontends.http import decode_json
from workshop.frontends.intake import Upload
from workshop.types.errors import Code, WorkshopError
from workshop.types.messages import Json
from workshop.util.files import sha256
from workshop.util.text import one_line, well_formed

_STATUSES = {
    Code.INVALID: 400,
    Code.BAD_ARGUMENTS: 400,
    Code.RUN_IS_LIVE: 409,
}
_RUN_STATUSES = {Code.REFUSED: 403, Code.PROVIDER: 502}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RETRYABLE = (409, 429)  # Nothing was done, so the same request may simply come again.

MOST_MESSAGES = 10_000
MOST_ATTACHMENTS = 200
_T = TypeVar("_T")
_OWN_TOOLS = "an agent calls its own tools, on the server"
_ONLY_TEXT = "an agent answers in text"
_NO_TOKENS = "an agent's reply is not one sample of a model"
# Each of these fields has the values that ask for nothing, and why any other is refused. A field
# that only tunes a model, such as `temperature`, is ignored, since the agent settles that. So
# are `tools`, which a model is always free to leave uncalled.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "tool_choice": (("none", "auto"), _OWN_TOOLS),
    "function_call": (("none", "auto"), _OWN_TOOLS),
    "web_search_options": ((), _OWN_TOOLS),
    "n": ((1,), "a turn has one reply"),
    "response_format": (({}, {"type": "text"}), "the agent settles the shape of its reply"),
    "modalities": (([], ["text"]), _ONLY_TEXT),
    "audio": ((), _ONLY_TEXT),
    "stop": (([], ""), _NO_TOKENS),
    "logprobs": ((False,), _NO_TOKENS),
    "top_logprobs": ((0,), _NO_TOKENS),
    "logit_bias": (({},), _NO_TOKENS),
    "moderation": ((), "nothing here moderates"),
}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.I)

_REFUSED_IN_RESPONSES = {
    "background": "a turn is answered in its own request",
    "conversation": "send previous_response_id, or the whole conversation as input",
    "prompt": "an agent has its own prompts",
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(well_formed(message))
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: WorkshopError) -> "ApiError":
        if error.code is Code.NO_SUCH_AGENT:
            return cls(404, "model_not_found", error.message, "model")
        return cls(_STATUSES.get(error.code, 500), error.code, error.message)

    @classmethod
    def of_run(cls, code: Code | None, message: str) -> "ApiError":
        """Make the error for a run that did not complete. Without a code, it was stopped."""
        if code is None:
            return cls(503, "stopped", message)
        return cls(_RUN_STATUSES.get(code, 500), code, message)

    def not_to_retry(self) -> "ApiError":
        """Give the error a status that no client retries, since its turn had side effects.

        Only OpenAI's own SDKs heed X-Should-Retry, and LangChain.js retries even a 422.
        """
        if self.status < 408:
            return self
        return ApiError(400, self.code, f"{self}; sending it again would repeat its side effects")

    def as_json(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> Response:
        # The SDKs would send a failed turn again by themselves, after our own retries.
        headers = {"Retry-After": "1"} if self.status in _RETRYABLE else {"X-Should-Retry": "false"}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return JSONResponse(self.as_json(), self.status, headers)


def invalid(param: str, why: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {why}", param)


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported: {why}", param)


class ClientMessage(Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    text: str
    files: tuple[Upload, ...] = ()
    name: str = ""  # of the speaker
    reference: str = ""  # the id of an earlier reply, which stands for its text


class ChatRequest(Struct, frozen=True):
    agent: str
    messages: list[ClientMessage]
    caller: tuple[str, str]  # all that the request says of whom it is for
    is_streamed: bool
    wants_usage: bool  # at the end of a stream
    key: str | None  # its Idempotency-Key
    retries: int | None  # how many tries came before it, if its client counts them
    previous: str | None = None  # the id of the response that it follows
    keeps_reply: bool = False  # A later request may name the reply by its id.

    @property
    def user(self) -> str | None:
        return self.caller[0] or self.caller[1] or None


class _ImageUrl(Struct):
    url: str


class _File(Struct):
    file_data: str | None = None
    filename: str | None = None


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str | None = None
    file: _File | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _ChatBody(Struct):
    model: str
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MOST_MESSAGES)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None


def read_chat(data: bytes, headers: Mapping[str, str]) -> ChatRequest:
    return _from_fields(_json_fields(data), headers)


def _json_fields(data: bytes) -> dict[str, Any]:
    try:
        return _checked(decode_json(data, object), dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"the body is not valid JSON: {error}") from None


def _checked(fields: object, shape: type[_T]) -> _T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        place = path.strip(".`") or "the body"
        raise invalid(place, f"can't be used: {one_line(problem, 200)}") from None


def _from_fields(fields: dict[str, Any], headers: Mapping[str, str]) -> ChatRequest:
    body = _checked(fields, _ChatBody)
    for name, (harmless, why) in _REFUSED.items():
        if fields.get(name) not in (None, *harmless):
            raise unsupported(name, why)
    messages = [_message(given, f"messages[{at}]") for at, given in enumerate(body.messages)]
    _check_whole(messages)
    retries = headers.get("x-stainless-retry-count", "")[:9]
    return ChatRequest(
        body.model,
        messages,
        caller=(body.user or headers.get("x-openwebui-user-id", ""), body.safety_identifier or ""),
        is_streamed=bool(body.stream),
        wants_usage=bool(body.stream_options and body.stream_options.include_usage),
        key=headers.get("idempotency-key") or None,
        retries=int(retries) if retries.isdecimal() else None,
    )


def digest(*parts: object) -> str:
    return sha256(msgspec.msgpack.encode(parts))


def _check_whole(messages: list[ClientMessage]) -> None:
    last = next((message for message in reversed(messages) if message.role != "system"), None)
    if not last or last.role != "user":
        raise invalid("messages", "must end with a user message")
    if not (last.text.strip() or last.files):
        raise invalid("messages", "ends with an empty message")
    if sum(len(message.files) for message in messages) > MOST_ATTACHMENTS:
        raise invalid("messages", f"may have up to {MOST_ATTACHMENTS} pictures and files")


def _message(given: _Message, place: str) -> ClientMessage:
    if given.role == "tool" or given.role == "function":
        raise unsupported(f"{place}.role", _OWN_TOOLS)
    if given.tool_calls or given.function_call:
        name = "tool_calls" if given.tool_calls else "function_call"
        raise unsupported(f"{place}.{name}", _OWN_TOOLS)
    content = given.content or ""
    parts = [content] if isinstance(content, str) else list(_parts(content, place))
    return ClientMessage(
        "system" if given.role == "developer" else given.role,
        "\n\n".join(part for part in parts if isinstance(part, str) and part),
        tuple(part for part in parts if isinstance(part, Upload)),
        given.name or "",
    )


def _parts(parts: list[_Part], message: str) -> Iterator[str | Upload]:
    for at, part in enumerate(parts):
        place = f"{message}.content[{at}]"
        match part:
            case _Part(type="text", text=str(text)) | _Part(type="refusal", refusal=str(text)):
                yield text
            case _Part(type="image_url", image_url=_ImageUrl(url=url) | str(url)):
                if not _DATA_URL.match(url):
                    why = "the server fetches no address, so send the picture as a data: URL"
                    raise unsupported(f"{place}.image_url", why)
                yield Upload("picture", _from_base64(url, f"{place}.image_url"))
            case _Part(type="file", file=_File(file_data=str(data), filename=name)):
                plain = re.sub(r"[^\w .-]", "_", name or "")[-60:].lstrip(".")
                yield Upload(plain or "file", _from_base64(data, f"{place}.file"))
            case _:
                why = "a part needs its text, its image_url, or a file with file_data"
                raise unsupported(place, f"{why}, and this is a '{one_line(part.type)}' with none")


def _from_base64(given: str, place: str) -> bytes:
    head = _DATA_URL.match(given)
    try:
        return base64.b64decode("".join(given[head.end() if head else 0 :].split()), validate=True)
    except ValueError:
        raise invalid(place, "is not valid base64") from None


class _InputItem(Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None


class _Text(Struct):
    format: dict[str, Any] | None = None


class _ResponsesBody(Struct):
    input: str | list[_InputItem]
    instructions: str | None = None
    previous_response_id: str | None = None
    text: _Text | None = None


def read_responses(data: bytes, headers: Mapping[str, str]) -> ChatRequest:
    body = _checked(fields := _json_fields(data), _ResponsesBody)
    for name, why in _REFUSED_IN_RESPONSES.items():
        if fields.get(name):
            raise unsupported(name, why)
    if body.text and body.text.format not in (None, {"type": "text"}):
        raise unsupported("text.format", "the agent settles the shape of its reply")
    items = (
        [_InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    )
    try:
        twins = [_as_message(item, f"input[{at}]") for at, item in enumerate(items)]
        request = _from_fields(fields | {"messages": twins}, headers)
    except ApiError as error:
        if not (error.param or "").startswith("messages"):
            raise
        why, param = (str(text).replace("messages", "input", 1) for text in (error, error.param))
        raise ApiError(error.status, error.code, why, param) from None
    previous = body.previous_response_id or None
    messages = [ClientMessage("system", body.instructions)] if body.instructions else []
    messages += [ClientMessage("assistant", "", reference=previous)] if previous else []
    for item, given in zip(items, request.messages, strict=True):
        messages.append(given if item.role else replace(given, reference=item.id or ""))
    return replace(request, messages=messages, previous=previous, keeps_reply=True)


def _as_message(item: _InputItem, place: str) -> Json:
    if item.type in (None, "item_reference") and item.id and not item.role:
        return {"role": "assistant"}
    if item.type not in (None, "message"):
        raise unsupported(place, f"only messages are taken, and this is a '{one_line(item.type)}'")
    content = list(map(_as_part, item.content)) if isinstance(item.content, list) else item.content
    return {"role": item.role, "content": content}


def _as_part(part: Json) -> Json:
    match part.get("type"):
        case "input_text" | "output_text":
            return part | {"type": "text"}
        case "input_image":
            return part | {"type": "image_url"}
        case "input_file":
            return {"type": "file", "file": part}
    return part
