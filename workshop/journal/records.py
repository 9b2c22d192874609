"""What the journal holds, as plain values. docs/runs.md describes the format."""

import json
import shlex
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from workshop.errors import WorkshopError
from workshop.json_events import Event
from workshop.messages import Json
from workshop.text import well_formed

FORMAT = 1
FROM_LUA = ("request", "cancel", "event")  # the entries that a resumed script must send again

Status = Literal["running", "interrupted", "completed", "failed", "cancelled"]

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_json(value: Any) -> str:
    return well_formed(_encode(value))


class Entry(NamedTuple):
    """One line of a run's log.

    start    what Lua is started with: the agent, its arguments, the seed
    source   the text of an agent file
    opening  messages that the launcher gave, for the agent to ask for
    untaken  messages that the operator has sent and the agent has not taken, as of now
    image    an attached picture, which messages name by its hash
    request, cancel, event    what Lua sent
    intent   written before a side effect of `request`
    answer   what Lua was given for `request`
    note     an event of the host's own
    """

    seq: int
    kind: str
    request: int
    task: str
    time: float
    body: str  # JSON
    superseded: bool = False

    def data(self) -> Json:
        try:
            if isinstance(data := json.loads(self.body), dict):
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

    def event(self, run: str) -> Event:
        return as_event(self.data(), run, self.task, self.seq, self.time)


def as_event(body: Json, run: str, task: str, seq: int, time: float) -> Event:
    return {**body, "execution": run, "provenance": {"task": task, "seq": seq}, "time": time}


class Settings(Struct):
    """What a run keeps from its launch. A resume may change the models and the budget."""

    store: str  # the agent's folder, under the data folder unless --store named it
    model: str | None = None
    roles: dict[str, str] = {}
    replaced: list[str] = []  # by -m; the script may still name them
    budget: int | None = None
    output_name: str | None = None  # the store file that the agent declares as its output
    output: str | None = None  # where --output wants it
    path: str = ""  # of the agent's file
    trusted: bool = False
    reads_selection: bool = False  # it asks ui() for the model, so it has to be told of none
    heap_bytes: int = 0
    takes_input: bool = True  # false if its source never asks
    fingerprint: str = ""  # of the agent and its input, which tells a repeated start

    @classmethod
    def from_json(cls, data: Json) -> "Settings":
        """A later release may have added fields."""
        return cls(**{name: data[name] for name in data.keys() & cls.__struct_fields__})


class RunRecord(Struct):
    id: str
    name: str | None
    agent: str
    workspace: str
    library: str  # the hash of the Lua library that it runs on
    settings: Settings
    started: float
    updated: float
    status: Status = "running"
    tokens: int = 0
    title: str = ""
    parent: str | None = None  # the run that it was forked from
    # Of a finished run: the fields of its last event, and the request that is to be
    # asked again (`retry`) if it ended on a failure that may pass.
    outcome: Json = {}

    @property
    def label(self) -> str:
        return self.name or self.id

    def finished_event(self) -> Json:
        told = ("result", "last_reply", "output", "error", "exit_code")
        fields = {name: self.outcome.get(name) for name in told}
        is_cut_short = self.status in ("interrupted", "cancelled")
        can_go_on = is_cut_short or self.outcome.get("retry") or self.outcome.get("paused")
        fields["resume"] = self.resume_command(self.outcome.get("allow", ())) if can_go_on else None
        return {"kind": "run_finished", "run": self.id, "status": self.status, **fields}

    def resume_command(self, allow: Iterable[str]) -> str:
        """It gives the permissions again, and as many tokens again if those are spent."""
        flags = [word for tool in allow for word in ("--allow", tool)]
        if (budget := self.settings.budget) and self.tokens >= budget:
            flags += ["--budget", str(self.tokens + budget)]
        return shlex.join(["workshop", "resume", self.label, *flags])
