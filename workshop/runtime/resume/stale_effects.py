"""Finds reused side effects that an edit may have left out of date, so that the user is told."""

from collections.abc import Iterable

from workshop.messages import Json
from workshop.runtime.requests import Nature, Subject
from workshop.runtime.resume.exchanges import Exchange

_MOST_NAMED = 5
_CLOSING = "so the result may differ from that of a new run"


def is_stale_warning(event: Json) -> bool:
    return event["kind"] == "warning" and str(event["message"]).endswith(_CLOSING)


class StaleEffects:
    def __init__(self, reloaded_at: int) -> None:
        self._reloaded_at = reloaded_at
        self._reused: dict[Subject, Exchange] = {}  # the last for each file
        self._stale: dict[str, None] = {}
        # The latest attempt in which each named file was changed, and any file of each space.
        self._changed: dict[Subject, int] = {}

    def note_change(self, subject: Subject, attempt: int) -> None:
        if subject.path:  # A command names no file, and would cast doubt on everything after it.
            for it in (subject, Subject(subject.space, "")):
                self._changed[it] = max(attempt, self._changed.get(it, 0))

    def note_reuse(self, exchange: Exchange) -> None:
        request, subject = exchange.request, exchange.request.subject
        if subject and request.nature is Nature.CHANGES and exchange.done_in < self._reloaded_at:
            self._reused[subject] = exchange
            if self._changed.get(subject, 0) > exchange.done_in:
                self._stale[request.summary] = None

    def warning(self, unasked: Iterable[Exchange]) -> str | None:
        """Name them, once, and the store files that `unasked` effects have left their text in."""
        left_in: dict[str, None] = {}
        for later in unasked:
            subject = later.request.subject
            if not (subject and subject.path and later.done_in < self._reloaded_at):
                continue
            if later.request.kind.uses_store:
                left_in[f"'{subject.path}'"] = None
            elif (reused := self._reused.get(subject)) and reused.done_in < later.done_in:
                self._stale[reused.request.summary] = None  # The later one has overwritten it.
        found = {
            "not done again, though files have changed since": list(self._stale),
            "the store keeps changes that the script no longer makes": list(left_in),
        }
        self._stale, self._reused = {}, {}
        said = [f"{what}: {_some_of(names)}" for what, names in found.items() if names]
        return "; ".join([*said, _CLOSING]) if said else None


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
