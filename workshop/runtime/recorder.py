"""Writes a run's entries to the journal, and only then tells listeners of its events."""

import time
from collections.abc import Callable, Iterable

from workshop.journal import Entry, Journal, RunLock, RunRecord, to_json
from workshop.journal.records import FROM_LUA, as_event
from workshop.json_events import LIVE, Event
from workshop.messages import Json
from workshop.runtime.requests import Asked


def now() -> float:
    return round(time.time(), 3)


class Recorder:
    def __init__(
        self, journal: Journal, run: RunRecord, last_seq: int, scrub: Callable[[str], str] = str
    ) -> None:
        self._scrub = scrub
        self.run = run
        self.listeners: list[Callable[[Event], None]] = []
        self.is_live = False  # until then nothing is written: a replay may yet diverge
        self._journal = journal
        self.seq = last_seq
        self._entries: list[Entry] = []
        self._events: list[Event] = []

    def add(self, kind: str, body: str, request: int = 0, task: str = "0") -> Entry:
        """Keys are taken out here, and Lua is given what was recorded, so neither holds one."""
        body = body if kind in FROM_LUA else self._scrub(body)
        self.seq += 1
        self._entries.append(entry := Entry(self.seq, kind, request, task, now(), body))
        return entry

    def add_event(self, body: Json, task: str = "0", section: str = "", by: str = "note") -> Event:
        """`by` is the kind of its entry: `event` if Lua sent it, so that a replay expects it."""
        body = {"kind": body["kind"], **body, "section": section}
        if body["kind"] in LIVE:
            self.seq += 1
        else:
            self.add(by, to_json(body), task=task)
        self._events.append(event := as_event(body, self.run.id, task, self.seq, now()))
        return event

    def emit(self, kind: str, asked: Asked | None = None, /, **fields: object) -> None:
        where = (asked.task, asked.section) if asked else ()
        self.add_event({"kind": kind, **fields}, *where)
        self.commit()

    def intend(self, asked: Asked, intent: Json) -> None:
        self.add("intent", to_json(intent), asked.id, asked.task)
        self.commit()

    def go_live(self, supersede: Iterable[int], first: Json) -> None:
        """Make the run's first change in this process. Listeners hear of `first` first."""
        early_entries, early_events = self._entries, self._events
        self._entries = [entry for entry in early_entries if not entry.is_event]
        self._events = []
        self.add_event(first)
        for event in early_events:
            body = {k: v for k, v in event.items() if k not in ("execution", "provenance", "time")}
            self.add_event(body)
        self.is_live = True
        self.write(supersede)
        self.publish()

    def commit(self) -> None:
        if self.is_live:
            self.write()
            self.publish()

    def write(self, supersede: Iterable[int] = ()) -> None:
        if self.is_live and self._entries:
            self.run.updated = now()
            self._journal.append(self.run, self._entries, supersede)
            self._entries = []

    def conclude(self, outcome: Json, lock: RunLock) -> Event:
        self.run.outcome = dict(outcome)
        self.run.status = self.run.outcome.pop("status")
        event = self.add_event(self.run.finished_event())
        self.write()
        lock.release()  # whoever hears of the end may take the run at once
        self.publish()
        return event

    def discard(self) -> None:
        """Give up what could not be written. From here on events only reach the listeners."""
        self.is_live, self._entries, self._events = False, [], []

    def publish(self) -> None:
        # A listener may post, and so emit, while we are here; taking from the front keeps order.
        while self._events:
            event = self._events.pop(0)
            for listener in self.listeners:
                listener(event)
