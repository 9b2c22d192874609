"""Reads a run's log: what to feed Lua again, and from where the run goes on."""

import time
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from workshop.errors import WorkshopError
from workshop.journal import Entry, RunRecord
from workshop.journal.records import FROM_LUA
from workshop.lua.vm import Step
from workshop.messages import Json
from workshop.runtime.requests import Answer, Asked
from workshop.runtime.store import CHANGES


class Past(Struct):
    """The log up to a cut. For a new run it has only the start."""

    kept: list[Entry] = []
    superseded: list[int] = []
    steps: list[Step] = []
    expected: deque[Entry] = field(default_factory=deque)  # what Lua sent, and must send again
    closed: set[int] = set()  # requests that were answered or withdrawn
    intents: dict[int, Json] = {}
    # Work whose answer came after the cut. It is not done again if the same is asked again.
    landed: dict[str, deque[Answer]] = {}
    waited: float = 0  # seconds since the cut, which no timer counts
    images: dict[str, str] = {}
    sub_agents: dict[str, Json] = {}
    last_seq: int = 0

    @classmethod
    def read(cls, entries: Sequence[Entry], cut: int | None = None) -> "Past":
        past = cls(last_seq=entries[-1].seq if entries else 0)
        live = [entry for entry in entries if not entry.superseded]
        before = {e.request for e in live if e.kind == "request" and (cut is None or e.seq < cut)}
        for entry in live:
            is_earlier = cut is None or entry.seq < cut
            if is_earlier or (entry.kind == "intent" and entry.request in before):
                past._keep(entry)
            else:
                past.superseded.append(entry.seq)
        if after := [entry for entry in live if cut is not None and entry.seq >= cut]:
            past.waited = max(0, time.time() - after[0].time)
            past._save_work(live, after, before)
        if not past.steps or past.steps[0][0] != 0:
            raise WorkshopError("this run's record is damaged: it has no start")
        return past

    def _keep(self, entry: Entry) -> None:
        self.kept.append(entry)
        if entry.kind in ("start", "answer"):
            self.steps.append((entry.request, entry.body))
        elif entry.kind in FROM_LUA:
            self.expected.append(entry)
        elif entry.kind == "intent":
            self.intents[entry.request] = entry.data()
        elif entry.kind == "image":
            self.images.update(entry.data())
        elif entry.kind == "source" and "name" in (source := entry.data()):
            self.sub_agents[source["name"]] = source
        if entry.kind in ("answer", "cancel"):
            self.closed.add(entry.request)

    def _save_work(self, entries: list[Entry], after: list[Entry], before: set[int]) -> None:
        """Of what was under way at the cut; and, past a failure, of the tasks beside it."""
        requests = {entry.request: entry for entry in entries if entry.kind == "request"}
        with_effects = {entry.request for entry in entries if entry.kind == "intent"}
        failed = f"{after[0].task}." if "error" in after[0].data() else None
        saved = None
        for entry in after[1:]:
            if entry.kind == "note" and saved and "round" in (event := entry.data()):
                saved.events.append(event)
                continue
            saved = None
            is_beside = failed and not failed.startswith(f"{entry.task}.")
            if entry.kind == "answer" and (entry.request in before or is_beside):
                asked, data = Asked.from_entry(requests[entry.request]), entry.data()
                is_change = asked.op == "store" and asked.args["action"] in CHANGES
                is_paid = asked.op == "round" and "error" not in data
                is_taken_back = "stop" in data and entry.request in before  # its intent is kept
                if (is_paid or is_change or entry.request in with_effects) and not is_taken_back:
                    saved = Answer.from_json(data)
                    self.landed.setdefault(asked.signature, deque()).append(saved)

    def take_landed(self, asked: Asked) -> Answer | None:
        answers = self.landed and self.landed.get(asked.signature)
        return answers.popleft() if answers else None

    def unedited_rounds(self) -> set[int]:
        """Those, counted from 1, before which Lua found only additions to its message lists."""
        rounds = enumerate(requests_for(self.kept, "round"), 1)
        return {count for count, request in rounds if not request["args"].get("edited")}

    def unread_opening(self) -> list[str]:
        """What the last launch gave and the agent never got to ask for."""
        opening = next(entry for entry in reversed(self.kept) if entry.kind == "opening")
        taken = sum(text is not None and seq > opening.seq for seq, text in inputs(self.kept))
        return list(opening.data()["messages"][taken:])

    def untaken(self) -> list[str]:
        """What the operator had sent, and the agent not taken, when the last process ended."""
        for entry in reversed(self.kept):
            if entry.kind in ("untaken", "opening"):
                return list(entry.data()["messages"]) if entry.kind == "untaken" else []
        return []


def requests_for(entries: Sequence[Entry], op: str) -> Iterator[Json]:
    mark = f'"op":"{op}"'  # spares most entries their parsing
    likely = (e for e in entries if e.kind == "request" and mark in e.body and not e.superseded)
    return (request for request in map(Entry.data, likely) if request["op"] == op)


def inputs(entries: Sequence[Entry]) -> list[tuple[int, str | None]]:
    """The seq and text of each answer to user_input(); no text where input had run out."""
    asking = {request["id"] for request in requests_for(entries, "input")}
    answers = (
        (entry.seq, entry.data().get("value"))
        for entry in entries
        if entry.kind == "answer" and entry.request in asking and not entry.superseded
    )
    said = ((seq, value) for seq, value in answers if value is not None)  # else it was stopped
    return [(seq, value.get("text")) for seq, value in said if "command" not in value]


def _retry_point(entries: Sequence[Entry], request: int | None) -> int | None:
    """The seq of the failure that ended a run. A stop is taken back for every task that it hit."""
    answers = [entry for entry in entries if entry.kind == "answer" and not entry.superseded]
    failure = next((entry for entry in answers if entry.request == request), None)
    if failure and (stop := failure.data().get("stop")):
        return next(entry.seq for entry in answers if entry.data().get("stop") == stop)
    return _first_of_outage(entries, failure).seq if failure else None


def _first_of_outage(entries: Sequence[Entry], failure: Entry) -> Entry:
    """A provider that is down fails several tasks, and any of them may be first to end the run."""
    ops = ("round", "input", "steering", "store")
    matters = {request["id"] for op in ops for request in requests_for(entries, op)}
    first = failure
    for entry in reversed(entries):
        is_done = entry.kind == "intent" or (entry.kind == "answer" and entry.request in matters)
        if is_done and entry.seq < failure.seq and not entry.superseded:
            kind = entry.data().get("error", {}).get("kind")
            if kind != "internal" or entry.task == failure.task:
                break
            first = entry
    return first


def resume_point(
    run: RunRecord, entries: Sequence[Entry], has_text: bool, has_input: bool
) -> int | None:
    """The seq before which a replay stops, or None if the run has nothing more to do."""
    end = entries[-1].seq + 1
    ran_out = next((seq for seq, text in inputs(entries) if text is None), None)
    if ran_out and has_text and run.status != "completed":
        later = (entry for entry in entries if entry.seq > ran_out and not entry.superseded)
        if any(entry.kind == "intent" for entry in later):
            raise WorkshopError(
                f"run {run.label} has done work since it last asked for input, which new input "
                "would repeat; resume it with no text"
            )
    if ran_out and (has_text or (has_input and run.status == "completed")):
        return ran_out
    if retry := _retry_point(entries, run.outcome.get("retry")):
        return retry
    return end if run.status in ("interrupted", "cancelled") or run.outcome.get("paused") else None


def fork_point(run: RunRecord, entries: Sequence[Entry], at: int) -> int:
    """The seq of the `at`th answer to user_input(). One more than there are means the end."""
    answers = inputs(entries)
    said = [seq for seq, text in answers if text is not None]
    if not answers and run.status in ("completed", "failed"):
        raise WorkshopError(
            f"run {run.label} took no messages, so it has no point to fork at; start it afresh"
        )
    if not 1 <= at <= len(said) + 1:
        raise WorkshopError(
            f"run {run.label} has {len(said)} messages, so --at takes 1 to {len(said) + 1}; "
            f"`workshop show {run.label}` numbers them"
        )
    after = [seq for seq, text in answers if text is None and seq > max(said, default=0)]
    return [*said, *after, entries[-1].seq + 1][at - 1]
