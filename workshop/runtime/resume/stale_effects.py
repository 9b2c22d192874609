"""Finds reused side effects that an edit may have left out of date, so that the user is told."""

from collections.abc import Iterable

from workshop.runtime.requests import Nature, Subject
from workshop.runtime.resume.exchanges import Exchange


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

    def take(self, unasked: Iterable[Exchange]) -> list[str]:
        """Name each stale effect once. That includes any that an `unasked` one overwrote."""
        for later in unasked:
            file = later.request.subject
            reused = self._reused.get(file) if file and file.path else None
            if reused and reused.done_in < later.done_in < self._reloaded_at:
                self._stale[reused.request.summary] = None
        stale, self._stale, self._reused = list(self._stale), {}, {}
        return stale
