"""Faults that a person can act on. Each is shown as its message, never as a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any

COMPLETED, FAILED, COULD_NOT_START, CANCELLED = 0, 1, 2, 130


class WorkshopError(Exception):
    """Something in the command, a setting or a file that keeps work from starting."""

    exit_code = COULD_NOT_START


class Pause(WorkshopError):
    """Ends a run without its script hearing of it, so that a resume can go on once it is mended."""


class Failure(WorkshopError):
    """A request of a running script failed. Lua receives `kind`, `message` and the fields."""

    exit_code = FAILED

    def __init__(self, kind: str, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.kind = kind
        self.fields = fields

    def as_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "message": str(self), **self.fields}


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to end a message with, or nothing when no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""
