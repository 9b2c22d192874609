"""Lays a run out as a tree of bars: its sections, turns and tasks, with their rounds and tools."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Literal

from msgspec import Struct

from workshop import events
from workshop.engine import RunLog
from workshop.events import Event
from workshop.journal import Entry
from workshop.messages import Json
from workshop.reports.phrases import SUBJECT_ARGUMENTS
from workshop.runtime.requests import Nature, Request
from workshop.spending import Spending
from workshop.text import one_line

_LONGEST_PAUSE = 1  # in seconds; a longer one with no work under way is left out of the time
_WORK = ("round", "tool", "sleep")

Kind = Literal["section", "turn", "task", "round", "tool", "sleep"]
State = Literal["done", "reused", "failed", "stopped", "open"]


class Bar(Struct, eq=False):
    kind: Kind
    label: str
    seq: int  # of the entry that began it
    start: float
    end: float = 0
    state: State = "open"
    detail: str = ""
    error: str = ""
    place: str | None = None  # A bar that holds others has the place of its first request.
    round: int | None = None  # Of a tool, it is the round that asked for the call.
    spent: Spending = Spending()  # with that of the bars inside it
    depth: int = 0
    children: list["Bar"] = []


def bars(log: RunLog, now: float | None) -> list[Bar]:
    """List a run's bars, each before those inside it. `now` is given while the run is live."""
    builder = _Builder(log)
    for entry in log.entries:
        builder.read(entry)
    last = now or (log.entries[-1].time if log.entries else 0)
    found = [bar for root in builder.roots for bar in _flattened(root, 0, last)]
    _leave_out_pauses(found)
    return found


class _Builder:
    def __init__(self, log: RunLog) -> None:
        self.roots: list[Bar] = []
        self._log = log
        self._open: dict[tuple[str, Hashable], Bar] = {}  # by its task, and what ends it
        self._holders: dict[str, list[Bar]] = defaultdict(list)  # each task's, outermost first
        self._asked_in: dict[tuple[str, str], int | None] = {}  # the round of each call

    def read(self, entry: Entry) -> None:
        if entry.is_event:
            self._event(entry.event(self._log.run), entry)
        elif entry.kind == "request":
            self._request(self._log.requests[entry.request], entry)
        elif entry.kind in ("answer", "cancel") and (entry.task, entry.request) in self._open:
            self._answer(entry)

    def _request(self, request: Request, entry: Entry) -> None:
        holders = self._holders[request.task]
        if request.is_between_turns:
            self._end(entry, "turn")
        elif request.nature is Nature.PAYS:
            label = request.args.get("speaker") or "round"
            self._begin(entry, request.id, "round", label, is_holder=False).round = request.id
        elif request.op == "sleep":
            self._begin(entry, request.id, "sleep", "sleep", is_holder=False)
        for bar in (*holders, self._open.get((entry.task, request.id))):
            if bar and not bar.place:
                bar.place = request.place
        if request.op == "tool" and holders and holders[-1].kind == "tool":
            holders.pop()  # The host runs it, so what begins meanwhile runs beside it.

    def _answer(self, entry: Entry) -> None:
        bar, data = self._open.pop((entry.task, entry.request)), entry.data()
        error = data.get("error", {})
        bar.end, bar.error = entry.time, error.get("message", "")
        if entry.kind == "cancel" or error.get("kind") == "stopped":
            bar.state = "stopped"
        else:
            bar.state = "failed" if error else "reused" if "reused" in data else "done"
        if bar.kind == "round":  # The event that names its model comes after the answer.
            self._open[entry.task, ("answered", entry.request)] = bar
            bar.spent = _spending(data.get("value", {}).get("metrics", {}).get("usage", {}))

    def _event(self, event: Event, entry: Entry) -> None:
        match event:
            case events.RunStarted():  # What the last process left under way begins again.
                for bar in self._open.values():
                    if bar.kind in _WORK and bar.state == "open":
                        bar.start = entry.time
            case events.RoundEnded():
                self._name_model(event, entry.task)
            case events.UserInput(steering=False):
                self._end(entry, "turn")
                self._begin(entry, "turn", "turn", "you").detail = one_line(event.text, 200)
            case events.SectionStarted():
                self._begin(entry, ("section", event.section), "section", event.section)
            case events.SectionFinished():
                self._end(entry, ("section", event.section))
            case events.ToolCallStarted(tool_call_id=call):
                bar = self._begin(entry, ("tool", call), "tool", event.alias)
                bar.detail = _gist(event.arguments)
                bar.round = self._asked_in.get((entry.task, call))
            case events.ToolResult(tool_call_id=call):
                error = "" if event.ok else event.unfenced
                self._end(entry, ("tool", call), "done" if event.ok else "failed", error)
            case events.TaskStarted():
                self._begin_task(event, entry)
            case events.TaskFailed():
                self._end(entry._replace(task=event.task), "task", "failed", event.error)
            case events.TaskEnded():
                state: State = "done" if isinstance(event, events.TaskSucceeded) else "stopped"
                self._end(entry._replace(task=event.task), "task", state)

    def _name_model(self, event: events.RoundEnded, task: str) -> None:
        bar = self._open.pop((task, ("answered", event.round)), None)
        if bar := bar or self._open.get((task, event.round)):
            bar.detail = event.model or ""
        if isinstance(event, events.AssistantToolCalls):
            for call in event.calls:
                self._asked_in[task, call["id"]] = event.round

    def _begin_task(self, event: events.TaskStarted, entry: Entry) -> None:
        label = f"task {event.task}" if event.target == "function" else event.target
        bar = self._begin(entry, "task", "task", label, is_holder=False, task=event.task)
        bar.detail = _gist(event.input or event.item)
        self._holders[event.task] = [bar]

    def _begin(
        self,
        entry: Entry,
        key: Hashable,
        kind: Kind,
        label: str,
        *,
        is_holder: bool = True,
        task: str | None = None,
    ) -> Bar:
        bar, holders = Bar(kind, one_line(label), entry.seq, entry.time), self._holders[entry.task]
        (holders[-1].children if holders else self.roots).append(bar)
        self._open[task or entry.task, key] = bar
        if is_holder:
            holders.append(bar)
        return bar

    def _end(self, entry: Entry, key: Hashable, state: State = "done", error: str = "") -> None:
        if bar := self._open.pop((entry.task, key), None):
            bar.end, bar.state, bar.error = entry.time, state, error
            if bar in (holders := self._holders[entry.task]):
                holders.remove(bar)


def _spending(usage: Json) -> Spending:
    sent, received = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    total = usage.get("total_tokens", sent + received)
    return Spending(total, sent, received, usage.get("cached_tokens", 0), usage.get("cost"))


def _gist(given: object) -> str:
    values = (
        [*map(given.get, SUBJECT_ARGUMENTS), *given.values()]
        if isinstance(given, dict)
        else [given]
    )
    return next((one_line(it, 200) for it in values if isinstance(it, str)), "")


def _flattened(bar: Bar, depth: int, last: float) -> Iterator[Bar]:
    """Yield a bar and all inside it, and fill in their depths, ends and totals.

    A bar that was never closed ends at `last`, which is its parent's end.
    """
    bar.depth, bar.end = depth, max(bar.end or last, bar.start)
    if bar.kind == "task" and [it.label for it in bar.children] == [bar.label]:
        bar.children = bar.children[0].children  # Its one section would only repeat it.
    yield bar
    for child in bar.children:
        yield from _flattened(child, depth + 1, bar.end if child.kind != "task" else last)
        bar.spent += child.spent
        bar.place = bar.place or child.place


def _leave_out_pauses(found: list[Bar]) -> None:
    """Move the bars to a clock that starts at 0, and stands still while nothing is at work."""
    if not found:
        return
    work = sorted((bar.start, bar.end) for bar in found if bar.kind in _WORK)
    reached, last = min(bar.start for bar in found), max(bar.end for bar in found)
    begins, ends, skipped = [0.0], [reached], [0.0]  # of each pause, and of all before it
    for start, end in (*work, (last, last)):
        if start - reached > _LONGEST_PAUSE:
            skipped.append(skipped[-1] + ends[-1] - begins[-1])
            begins.append(reached)
            ends.append(start)
        reached = max(reached, end)

    def on_the_clock(time: float) -> float:
        at = bisect_right(begins, time) - 1
        return time - skipped[at] - (min(time, ends[at]) - begins[at])

    for bar in found:
        bar.start, bar.end = on_the_clock(bar.start), on_the_clock(bar.end)
