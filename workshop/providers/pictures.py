"""Leaves out pictures that a model refuses, which would otherwise fail every later round."""

import re

from msgspec.structs import replace

from workshop.messages import Image, Message
from workshop.providers.base import ProviderError, Request

_FAULT = r"support|valid|exceed|decode|process"
_REFUSAL = rf"(?i)({_FAULT}).{{0,60}}image|image.{{0,60}}({_FAULT})|multimodal"
_NOTE = "[A picture is left out here, since this model refused it.]"


def are_refused(request: Request, error: Exception) -> bool:
    if not (isinstance(error, ProviderError) and re.search(_REFUSAL, str(error))):
        return False
    is_final = not error.retryable or "not support" in str(error)  # Some send status 500.
    return is_final and any(message.has_picture for message in request.messages)


def withdraw(request: Request) -> bool:
    """Mark the pictures as left out for this model, and return whether there were any.

    Those in the user's latest message stay, because they are the question.
    """
    messages = request.messages[:-1] if request.messages[-1].role == "user" else request.messages
    shown = [message for message in messages if message.has_picture]
    for message in shown:
        parts = tuple(_NOTE if isinstance(part, Image) else part for part in message.parts)
        message.encoded[_NOTE, request.model.id] = replace(message, parts=parts, encoded={})
    return bool(shown)


def without_withdrawn(request: Request) -> Request:
    key = _NOTE, request.model.id
    messages: list[Message] = [message.encoded.get(key, message) for message in request.messages]
    return replace(request, messages=messages)
