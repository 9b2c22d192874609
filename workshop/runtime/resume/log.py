"""A run's log, read as the requests, answers and events that it holds."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from workshop.errors import WorkshopError
from workshop.events import Event
from workshop.journal import Entry
from workshop.messages import Json
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Nature, Request


class Input(NamedTuple):
    """An answer to user_input()."""

    seq: int
    text: str | None  # None if the input had run out


class RunLog:
    def __init__(self, run: str, entries: Sequence[Entry]) -> None:
        """`entries` may include those that a resume has superseded."""
        self.run = run
        self.all_entries = entries
        self.entries = [entry for entry in entries if not entry.superseded]

    @cached_property
    def requests(self) -> dict[int, Request]:
        return {entry.request: read_request(entry.body, entry.time) for entry in self.of("request")}

    @cached_property
    def start(self) -> Json:
        """What Lua was started with."""
        for entry in self.of("start"):
            return entry.data()
        raise WorkshopError("this run's record is damaged: it has no start")

    def of(self, kind: str) -> Iterator[Entry]:
        return (entry for entry in self.entries if entry.kind == kind)

    def events(self) -> list[Event]:
        return [entry.event(self.run) for entry in self.entries if entry.is_event]

    def rounds(self) -> list[Request]:
        return [it for it in self.requests.values() if it.kind.nature is Nature.PAYS]

    @cached_property
    def _typed(self) -> list[tuple[int, Json]]:
        asking = {it.id for it in self.requests.values() if it.awaits_message}
        answers = ((e.seq, e.data().get("value")) for e in self.of("answer") if e.request in asking)
        return [(seq, value) for seq, value in answers if value is not None]  # else it was stopped

    @cached_property
    def inputs(self) -> list[Input]:
        return [Input(seq, it.get("text")) for seq, it in self._typed if "command" not in it]

    @property
    def message_seqs(self) -> list[int]:
        """The places of the operator's messages, in the order that `fork --at` counts."""
        return [it.seq for it in self.inputs if it.text is not None]

    @property
    def commands(self) -> dict[int, str]:
        """The agent's own commands as the operator typed them, by seq."""
        typed = ((seq, it) for seq, it in self._typed if "command" in it)
        return {seq: f"/{it['command']} {it.get('argument', '')}" for seq, it in typed}
