"""Reads a run's log: what to feed Lua again, and from where the run goes on."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from workshop.errors import WorkshopError
from workshop.journal import Entry, RunRecord
from workshop.journal.records import FROM_LUA
from workshop.lua.vm import Step
from workshop.messages import Json

_KEPT_WHATEVER_THE_CUT = ("image", "source")


@dataclass
class Past:
    """The log up to a cut. For a new run it has only the start."""

    kept: list[Entry] = field(default_factory=list)
    superseded: list[int] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    expected: deque[Entry] = field(default_factory=deque)  # what Lua sent, and must send again
    closed: set[int] = field(default_factory=set)  # requests that were answered or withdrawn
    intents: dict[int, Json] = field(default_factory=dict)
    # Side effects that were asked for before the cut and had their answer after it.
    landed: dict[int, Json] = field(default_factory=dict)
    images: dict[str, str] = field(default_factory=dict)
    last_seq: int = 0

    @classmethod
    def read(cls, entries: Sequence[Entry], cut: int | None = None) -> "Past":
        past = cls(last_seq=entries[-1].seq if entries else 0)
        asked: dict[int, Entry] = {}
        for entry in entries:
            if entry.superseded:
                continue
            if cut is None or entry.seq < cut or entry.kind in _KEPT_WHATEVER_THE_CUT:
                past._keep(entry)
                if entry.kind == "request":
                    asked[entry.request] = entry
            elif entry.kind == "intent" and entry.request in asked:
                past._keep(entry)
            else:
                past.superseded.append(entry.seq)
                if entry.kind == "answer" and entry.seq != cut and entry.request in asked:
                    past._note_effect(asked[entry.request], entry)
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
        if entry.kind in ("answer", "cancel"):
            self.closed.add(entry.request)

    def _note_effect(self, request: Entry, answer: Entry) -> None:
        if request.data()["op"] in ("tool", "store", "worktree") and "error" not in (
            data := answer.data()
        ):
            self.landed[request.request] = data

    def unread_opening(self) -> list[str]:
        """What the last launch gave and the agent never got to ask for."""
        opening = next(entry for entry in reversed(self.kept) if entry.kind == "opening")
        taken = sum(text is not None and seq > opening.seq for seq, text in inputs(self.kept))
        return list(opening.data()["messages"][taken:])


def inputs(entries: Sequence[Entry]) -> list[tuple[int, str | None]]:
    """The seq and text of each answer to user_input(); no text where input had run out."""
    asking = {
        entry.request
        for entry in entries
        if entry.kind == "request" and '"op":"input"' in entry.body and not entry.superseded
        if entry.data()["op"] == "input"
    }
    answers = (
        (entry.seq, entry.data().get("value", {}))
        for entry in entries
        if entry.kind == "answer" and entry.request in asking and not entry.superseded
    )
    return [(seq, value.get("text")) for seq, value in answers if "command" not in value]


def resume_point(
    run: RunRecord, entries: Sequence[Entry], has_text: bool, has_input: bool
) -> int | None:
    """The seq before which a replay stops, or None if the run has nothing more to do."""
    end = entries[-1].seq + 1
    ran_out = next((seq for seq, text in inputs(entries) if text is None), None)
    retry = next(
        (
            entry.seq
            for entry in entries
            if entry.kind == "answer" and not entry.superseded
            if entry.request == run.outcome.get("retry")
        ),
        None,
    )
    if ran_out and (has_text or (has_input and run.status == "completed")):
        return ran_out
    if retry:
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
