"""Writes a run in the Chrome trace format. Each task has a track, with slices that nest."""

from collections.abc import Hashable

from msgspec import Struct

from workshop import events
from workshop.engine import RunLog
from workshop.events import MAIN_TASK, Event
from workshop.journal import Entry
from workshop.messages import Json
from workshop.records import RunRecord
from workshop.runtime.requests import Nature, Request
from workshop.text import one_line


class _Slice(Struct):
    key: Hashable  # by which its end finds it
    category: str
    name: str
    args: Json
    start: int


def trace(run: RunRecord, log: RunLog) -> Json:
    tracer = _Tracer(run, log.all_entries[0].time if log.all_entries else 0)
    for entry in log.entries:
        tracer.read(entry, log)
    tracer.pause()
    records = sorted(tracer.records, key=lambda record: record.get("ts", -1))
    return {"traceEvents": records, "displayTimeUnit": "ms", "otherData": {"run": run.id}}


class _Tracer:
    def __init__(self, run: RunRecord, origin: float) -> None:
        self.records: list[Json] = []
        self._run, self._origin = run, origin
        self._now = 0
        self._tracks: dict[str, int] = {}
        self._stacks: dict[str, list[_Slice]] = {}
        self._askers: dict[int, str] = {}  # the task of each open request
        self._rounds: dict[int, Json] = {}  # the args of each round's slice
        self._emit("M", "process_name", MAIN_TASK, args={"name": f"{run.agent} {run.label}"})

    def read(self, entry: Entry, log: RunLog) -> None:
        if entry.is_event:
            event = entry.event(self._run.id)
            if isinstance(event, events.RunStarted):
                self._start_process(entry.time)
            self._advance(entry.time)
            self._event(event, entry.task)
        elif entry.kind == "request":
            self._advance(entry.time)
            self._request(log.requests[entry.request])
        elif entry.kind in ("answer", "cancel") and entry.request in self._askers:
            self._advance(entry.time)
            data = entry.data()
            error = "cancelled" if entry.kind == "cancel" else data.get("error", {}).get("message")
            details = {"error": error} if error else {}
            if entry.request in self._rounds:
                details |= data.get("value", {}).get("metrics", {})
            self._end(self._askers.pop(entry.request), entry.request, details)

    def pause(self) -> None:
        """Draw what is open up to now, since the run's process was last heard of here."""
        for task, stack in self._stacks.items():
            for piece in reversed(stack):
                self._draw(task, piece, {"unfinished": True})

    def _start_process(self, time: float) -> None:
        self.pause()
        self._advance(time)
        for stack in self._stacks.values():
            for piece in stack:
                piece.start = self._tick()

    def _request(self, request: Request) -> None:
        number, task = request.id, request.task
        args: Json = {"place": request.place or ""}
        if request.nature is Nature.PAYS:
            self._rounds[number] = args = args | {"round": number}
            speaker = request.args.get("speaker")
            self._begin(task, number, "round", f"round: {speaker}" if speaker else "round", args)
        elif request.awaits_message:
            self._begin(task, number, "wait", "wait for input", args)
        elif request.nature is Nature.SLEEPS:
            self._begin(task, number, "wait", request.label, args)
        else:
            return
        self._askers[number] = task

    def _event(self, event: Event, task: str) -> None:
        match event:
            case events.RoundEvent(round=int(number), model=str(model)) if number in self._rounds:
                self._rounds[number]["model"] = model
            case events.SectionStarted():
                self._begin(task, ("section", event.section), "section", event.section, {})
            case events.SectionFinished():
                self._end(task, ("section", event.section), {})
            case events.ToolCallStarted(tool_call_id=call):
                self._begin(task, ("tool", call), "tool", event.alias, {"call": call})
            case events.ToolResult(tool_call_id=call):
                self._end(task, ("tool", call), {"ok": event.ok})
            case events.TaskStarted():
                self._track(event.task, event.target)
                self._begin(event.task, "task", "task", event.target, {"parent": task})
            case events.TaskEnded():
                self._end(event.task, "task", {"outcome": event.kind.removeprefix("task_")})
            case events.Logged():
                self._instant(task, "log", event.message)
            case events.Warned(message=text) | events.UserInput(text=text):
                self._instant(task, event.kind, text)

    def _instant(self, task: str, name: str, text: str) -> None:
        args = {"text": one_line(text, 200)}
        self._emit("i", name, task, cat="event", ts=self._tick(), s="t", args=args)

    def _begin(self, task: str, key: Hashable, category: str, name: str, args: Json) -> None:
        self._stacks.setdefault(task, []).append(_Slice(key, category, name, args, self._tick()))

    def _end(self, task: str, key: Hashable, args: Json) -> None:
        """End a slice, and the slices inside it that an error left open."""
        stack = self._stacks.get(task, [])
        if any(piece.key == key for piece in stack):
            while (piece := stack.pop()).key != key:
                self._draw(task, piece, {"unfinished": True})
            piece.args |= args
            self._draw(task, piece, {})

    def _draw(self, task: str, piece: _Slice, extra: Json) -> None:
        # Unless it is copied here, a round's `args` gets its model from an event that follows.
        args = piece.args | extra if extra else piece.args
        times = {"ts": piece.start, "dur": self._tick() - piece.start}
        self._emit("X", piece.name, task, cat=piece.category, **times, args=args)

    def _track(self, task: str, target: str = "") -> int:
        if task not in self._tracks:
            self._tracks[task] = len(self._tracks) + 1
            name = "main" if task == MAIN_TASK else f"task {task} {target}".rstrip()
            self._emit("M", "thread_name", task, args={"name": name})
        return self._tracks[task]

    def _emit(self, phase: str, name: str, task: str, **fields: object) -> None:
        track = self._track(task)
        self.records.append({"ph": phase, "name": name, "pid": 1, "tid": track, **fields})

    def _advance(self, time: float) -> None:
        self._now = max(self._now, round((time - self._origin) * 1000) * 1000)

    def _tick(self) -> int:
        """Advance a microsecond, which keeps the order within one of the journal's milliseconds."""
        self._now += 1
        return self._now
