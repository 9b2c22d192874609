"""Leaves out pictures that a model refuses, which would otherwise fail every later round."""

from msgspec.structs import replace

from workshop.messages import Image, Message
from workshop.providers import faults
from workshop.providers.base import ProviderError, Refusal, Request

_NOTE = "[A picture is left out here, since this model refused it.]"


def are_refused(request: Request, error: ProviderError) -> bool:
    refusal = error.refusal or faults.classify(str(error))  # A coding CLI gives only words.
    is_final = refusal is Refusal.PICTURE and not error.retryable
    return is_final and any(message.has_picture for message in request.messages)


def left_out(message: Message) -> Message:
    """Return `message` with a note in place of each picture."""
    parts = tuple(_NOTE if isinstance(part, Image) else part for part in message.parts)
    return replace(message, parts=parts, encoded={})


def withdraw(request: Request) -> bool:
    """Mark the pictures as left out for this model, and return whether there were any.

    Those in the user's latest message stay, because they are the question.
    """
    messages = request.messages[:-1] if request.messages[-1].role == "user" else request.messages
    shown = [message for message in messages if message.has_picture]
    for message in shown:
        message.encoded[_NOTE, request.model.id] = left_out(message)
    return bool(shown)


def without_withdrawn(request: Request) -> Request:
    key = _NOTE, request.model.id
    messages: list[Message] = [message.encoded.get(key, message) for message in request.messages]
    return replace(request, messages=messages)
