"""A run in the Chrome trace format: a track for each task, with slices that nest."""

from collections.abc import Hashable, Sequence

from msgspec import Struct

from workshop.journal import Entry, RunRecord
from workshop.json_events import Event
from workshop.messages import Json
from workshop.reports.story import MAIN_TASK
from workshop.text import one_line

_WAITS = {"input": "wait for input", "sleep": "sleep", "timer": "wait for tasks"}
_TASK_ENDS = ("task_succeeded", "task_failed", "task_cancelled", "task_abandoned")


class _Slice(Struct):
    key: Hashable  # by which its end finds it
    category: str
    name: str
    args: Json
    start: int


def trace(run: RunRecord, entries: Sequence[Entry]) -> Json:
    tracer = _Tracer(run, entries[0].time if entries else 0)
    for entry in entries:
        if not entry.superseded:
            tracer.read(entry)
    tracer.pause()
    events = sorted(tracer.events, key=lambda event: event.get("ts", -1))
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"run": run.id}}


class _Tracer:
    def __init__(self, run: RunRecord, origin: float) -> None:
        self.events: list[Json] = []
        self._run, self._origin = run, origin
        self._now = 0
        self._tracks: dict[str, int] = {}
        self._stacks: dict[str, list[_Slice]] = {}
        self._askers: dict[int, str] = {}
        self._rounds: dict[int, Json] = {}  # the args of each round's slice
        self._emit("M", "process_name", MAIN_TASK, args={"name": f"{run.agent} {run.label}"})

    def read(self, entry: Entry) -> None:
        if entry.is_event:
            event = entry.event(self._run.id)
            if event["kind"] == "run_started":
                self._start_process(entry.time)
            self._advance(entry.time)
            self._event(event, entry.task)
        elif entry.kind == "request":
            self._advance(entry.time)
            self._request(entry.data(), entry.task)
        elif entry.kind in ("answer", "cancel") and entry.request in self._askers:
            self._advance(entry.time)
            data = entry.data()
            error = "cancelled" if entry.kind == "cancel" else data.get("error", {}).get("message")
            told = {"error": error} if error else {}
            if entry.request in self._rounds:
                told |= data.get("value", {}).get("metrics", {})
            self._end(self._askers.pop(entry.request), entry.request, told)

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

    def _request(self, request: Json, task: str) -> None:
        number, op, args = request["id"], request["op"], {"place": request.get("place", "")}
        if op == "round":
            self._rounds[number] = args = args | {"round": number}
            speaker = request["args"].get("speaker")
            self._begin(task, number, "round", f"round: {speaker}" if speaker else "round", args)
        elif op in _WAITS:
            self._begin(task, number, "wait", _WAITS[op], args)
        else:
            return
        self._askers[number] = task

    def _event(self, event: Event, task: str) -> None:
        if event.get("round") in self._rounds and event.get("model"):
            self._rounds[event["round"]]["model"] = event["model"]
        section, call = ("section", event["section"]), ("tool", event.get("tool_call_id"))
        match event["kind"]:
            case "section_started":
                self._begin(task, section, "section", event["section"], {})
            case "section_finished":
                self._end(task, section, {})
            case "tool_call_started":
                self._begin(task, call, "tool", event["alias"], {"call": event["tool_call_id"]})
            case "tool_result":
                self._end(task, call, {"ok": event["ok"]})
            case "task_started":
                self._track(event["task"], event["target"])
                self._begin(event["task"], "task", "task", event["target"], {"parent": task})
            case kind if kind in _TASK_ENDS:
                self._end(event["task"], "task", {"outcome": kind.removeprefix("task_")})
            case "lua" | "warning" | "user_input" as kind:
                args = {"text": one_line(event.get("message") or event.get("text", ""), 200)}
                name = "log" if kind == "lua" else kind
                self._emit("i", name, task, cat="event", ts=self._tick(), s="t", args=args)

    def _begin(self, task: str, key: Hashable, category: str, name: str, args: Json) -> None:
        self._stacks.setdefault(task, []).append(_Slice(key, category, name, args, self._tick()))

    def _end(self, task: str, key: Hashable, args: Json) -> None:
        """Also ends the slices inside it that an error left open."""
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
        self.events.append({"ph": phase, "name": name, "pid": 1, "tid": track, **fields})

    def _advance(self, time: float) -> None:
        self._now = max(self._now, round((time - self._origin) * 1000) * 1000)

    def _tick(self) -> int:
        """The journal counts milliseconds; a microsecond between edges keeps their order."""
        self._now += 1
        return self._now
