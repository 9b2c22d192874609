"""A run with nothing more to do, which tells again how it went."""

from collections.abc import Callable, Sequence

from workshop.journal import RunRecord
from workshop.json_events import Event, Post


class FinishedRun:
    def __init__(self, record: RunRecord, events: Sequence[Event]) -> None:
        self.record = record
        self._events = events
        self._listeners: list[Callable[[Event], None]] = []

    @property
    def id(self) -> str:
        return self.record.id

    def listen(self, listener: Callable[[Event], None]) -> None:
        self._listeners.append(listener)

    def post(self, post: Post) -> None:
        pass

    def warn(self, message: str) -> None:
        *earlier, end = self._events
        where = {name: end[name] for name in ("execution", "section", "provenance", "time")}
        self._events = [*earlier, {"kind": "warning", "message": message, **where}, end]

    async def finish(self) -> Event:
        for event in self._events:
            for listener in self._listeners:
                listener(event)
        return self._events[-1]
