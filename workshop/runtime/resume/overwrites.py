"""Tracks which store files a later attempt has replaced, and with them the earlier changes."""

from workshop.runtime.requests import Request, Subject
from workshop.runtime.resume.exchanges import Exchange

_READING = ("read", "read_numbered", "read_for_update")
_REPLACING = ("write", "delete")


class Overwrites:
    def __init__(self) -> None:
        # The latest attempt in which each file was really read, and in which it was replaced.
        self._read: dict[Subject, int] = {}
        self._replaced: dict[Subject, int] = {}

    def note(self, request: Request, attempt: int, *, is_remade: bool = False) -> None:
        """Note a request that succeeded in `attempt`, and was not merely reused there."""
        if not (request.kind.uses_store and attempt and (file := request.subject)):
            return
        action = request.args["action"]
        if action in _READING:
            self._read[file] = attempt
        # A new text that was made from a fresh read still holds the earlier changes.
        keeps_changes = action == "write" and not is_remade and self._read.get(file) == attempt
        if action in _REPLACING and not keeps_changes:
            self._replaced[file] = max(attempt, self._replaced.get(file, 0))

    def has_replaced(self, exchange: Exchange) -> bool:
        """Say whether the file that an exchange read or changed has been replaced since."""
        file = exchange.request.subject
        return bool(file and self._replaced.get(file, 0) > exchange.done_in)


def is_overwrite(request: Request) -> bool:
    return request.kind.uses_store and request.args["action"] in _REPLACING
