"""Tells a listener's exceptions apart from a provider's."""

from collections.abc import Callable
from typing import Any

from workshop.messages import Json, Reply, ToolCall
from workshop.providers.base import Listener, Request


class ListenerFailed(BaseException):
    """Carries a listener's exception out through an adapter.

    Like a cancellation it is no `Exception`, so the adapter cleans up but never takes it for a
    garbled reply, a refused option or a broken connection.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class GuardedListener:
    """Passes each call on to a listener, and raises `ListenerFailed` if that raises."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def text(self, delta: str) -> None:
        _call(self._listener.text, delta)

    def thinking(self, delta: str) -> None:
        _call(self._listener.thinking, delta)

    def retrying(self, attempt: int, seconds: float, message: str) -> None:
        _call(self._listener.retrying, attempt, seconds, message)

    def progress(self, label: str, done: int, total: int) -> None:
        _call(self._listener.progress, label, done, total)

    def warning(self, message: str) -> None:
        _call(self._listener.warning, message)

    def tool_started(self, call: ToolCall, so_far: Reply) -> None:
        _call(self._listener.tool_started, call, so_far)

    def tool_ended(self, call_id: str, text: str, ok: bool, diff: str = "") -> None:
        _call(self._listener.tool_ended, call_id, text, ok, diff)


def _call(callback: Callable[..., None], *arguments: Any) -> None:
    try:
        callback(*arguments)
    except Exception as error:
        raise ListenerFailed(error) from None


class Warnings:
    """Gives each warning once, however many rounds have cause for it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, listener: Listener, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            listener.warning(message)

    def sampling(self, listener: Listener, request: Request, *supported: str) -> Json:
        """Return the request's sampling options that a protocol has, and warn of the others."""
        for name in request.sampling:
            if name not in supported:
                self.give(listener, f"{request.model.id} takes no {name}; going on without it")
        return {name: value for name, value in request.sampling.items() if name in supported}
