"""Keeps a conversation's results of a tool that a reloaded file no longer offers."""

from collections import defaultdict, deque
from functools import cached_property

from workshop.journal import Entry, Journal
from workshop.messages import Json


class EarlierResults:
    def __init__(self, journal: Journal, run: str) -> None:
        self._journal, self._run = journal, run

    def take(self, name: str, call: str) -> Json | None:
        """Return a call's recorded result. Some servers repeat an id, so each is given once."""
        results = self._by_call[name, call]
        return results.popleft() if results else None

    @cached_property
    def _by_call(self) -> dict[tuple[str, str], deque[Json]]:
        found: dict[tuple[str, str], deque[Json]] = defaultdict(deque)
        for event in map(Entry.data, self._journal.entries(self._run, kind="event")):
            if event["kind"] == "tool_result":
                kept = ("content", "trusted", "ok", "diff", "denied")
                result = {name: event[name] for name in kept if event.get(name) is not None}
                found[event["alias"], event["tool_call_id"]].append(result)
        return found
