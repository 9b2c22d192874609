"""The lines of a run's log, and a whole run as a file. docs/guides/runs.md describes the format."""

import enum
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from workshop import events, migrations
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util import fast_json
from workshop.util.files import read_limited
from workshop.util.text import decode, to_json, well_formed_data

FORMAT = 4
FROM_LUA = ("request", "cancel", "event")  # the entries that a resumed script must send again
# A run has gone past a bookmark once one of these entries follows it.
PROGRESS = ("answer", "bookmark", "intent", "opening", "untaken")

MOST_RECORDING_BYTES = 256 * 2**20


class Mark(enum.IntEnum):
    """What a later attempt has made of an entry. Nothing is ever deleted."""

    KEPT = 0  # It is part of the live log.
    DISCARDED = 1  # It has been copied there, or given up.
    SET_ASIDE = 2  # This answer or intent waits to be asked for again.
    PASSED = 3  # Formats 2 and 3 have this too, and it is read as SET_ASIDE.
    TO_RETRY = 4  # It only marks its place, and its request is performed again.
    REPLACED = 5  # Another call has taken its place, though a later one may fit it too.

    @property
    def is_reusable(self) -> bool:
        return Mark.DISCARDED < self < Mark.REPLACED


class Entry(NamedTuple):
    """One line of a run's log.

    start    what Lua is started with: the agent, its arguments, the seed
    attempt  a resume or a reload departs here from what was recorded before
    source   the text of an agent file
    opening  messages that the launcher gave, for the agent to ask for
    untaken  messages that the operator has sent and the agent has not taken
    image    an attached picture, which messages name by its hash
    snapshot the workspace just before or just after a turn's commands ran
    rows     in a batch's log, which run is which row's
    bookmark a place that a front end has named; `task` holds the name
    request, cancel, event    what Lua sent
    intent   written before a side effect of `request`
    change   what `request` did to a file, and the way back; discarded once it is taken back
    stale    what the operator chose for a stale `request`, or for all if that is 0
    answer   what Lua was given for `request`
    note     an event of the host's own
    """

    seq: int
    kind: str
    request: int
    task: str
    time: float
    body: str  # JSON
    superseded: int = 0  # a Mark

    def data(self) -> Json:
        try:
            if isinstance(data := fast_json.load(self.body), dict):
                return data
        except (ValueError, RecursionError):
            pass
        raise WorkshopError(
            f"entry {self.seq} of this run is damaged; nothing was changed, "
            "and other runs are not affected"
        )

    @property
    def is_event(self) -> bool:
        return self.kind in ("event", "note")

    def event(self, run: str) -> events.Event:
        event = events.from_json(migrations.event(self.data()))
        event.execution, event.time = run, self.time
        event.provenance = events.Provenance(self.task, self.seq)
        return event


class Recording(msgspec.Struct, frozen=True):
    """A run as a file of JSON lines, with all that a replay needs."""

    run: RunRecord
    library: dict[str, str]
    entries: list[Entry]

    def lines(self) -> Iterator[str]:
        """Yield a header and then the entries. Each body is copied byte for byte."""
        yield to_json({"format": FORMAT, "run": self.run.as_json(), "library": self.library})
        for entry in self.entries:
            fields = dict(zip(entry._fields[:5], entry, strict=False))
            yield f'{to_json(fields)[:-1]},"body":{entry.body}}}'

    @classmethod
    def read(cls, path: Path) -> "Recording":
        """Read a recording and check all of it, since the file may be a stranger's."""
        lines = decode(read_limited(path, MOST_RECORDING_BYTES))[0].split("\n")
        numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        number, line = next(numbered, (1, ""))
        try:
            header = well_formed_data(json.loads(line))
            if header["format"] > FORMAT:
                raise WorkshopError(
                    f"{path} has format {header['format']}, and this Workshop reads up to "
                    f"{FORMAT}; upgrade Workshop"
                )
            run = migrations.run_record(header["run"])
            library = msgspec.convert(header["library"], dict[str, str])
            entries = []
            for number, line in numbered:  # noqa: B007 (the error names the line)
                data = json.loads(line)
                values = [*(data[name] for name in Entry._fields[:5]), to_json(data["body"])]
                entries.append(msgspec.convert(values, Entry))
        except (ValueError, TypeError, KeyError, msgspec.ValidationError, RecursionError):
            raise WorkshopError(
                f"{path}:{number}: this is not a line of a recording; "
                "make one with: workshop export RUN --format jsonl"
            ) from None
        return cls(run, library, entries)
