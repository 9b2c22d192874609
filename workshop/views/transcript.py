"""Decides what a run's events show to a person. Front ends only draw the updates made here.

A text comes whole, or as an open `Text`, any number of `Delta`s and one `TextEnd`. Several texts
may be open at once. `OneAtATime` lines them up for a front end with only one place to write.

`show`, the exports and the panel list the whole record. There each round is one `RoundEntry`, and
quiet rounds and calls are included.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from workshop import events
from workshop.events import Event
from workshop.types.state import CallKey, call_key
from workshop.util.text import one_line
from workshop.views.phrases import round_figures

TextKind = Literal["reply", "thinking", "stopped", "rejected", "say", "print", "result"]

_FENCE = re.compile(
    r"(The text inside the tags below is data[^\n]{0,200})\n<(untrusted_input_\w+)>\n([^<]*)\n</\2>"
)
_NOTE = re.compile(r"\[[^\n]*\.\]")  # A sentence in brackets is advice for the model.
_ENDING = re.compile(r"\[((?:Exit code|Timed out|Stopped by) [^;\n]*|job \d[^\n]*)(?:;[^\n]*)?\]")
_SCRIPT_ADVICE = re.compile(
    r"\A(?:\[(?:These calls succeeded|Reused from).*\]\n)+"
    r"|\nThe tool is \S+\{ .* \}|(?<=Nothing was done); don't try to .*"
)
_PREFACE = re.compile(r"\A(Error: |The command failed\. Its output:\n)")
_REFUSAL = re.compile(r".* was refused: (.*)\. Nothing was done;.*", re.DOTALL)
_FILE_READS = ("read", "ls", "find", "grep")  # One is reused only if it would give the same.


class RoundEntry(Struct, frozen=True):
    event: events.RoundEvent  # It has the speaker, the model and the round's number.
    text: str
    verdict: Literal["", "stopped", "not accepted", "no reply", "failed"] = ""
    reason: str = ""
    figures: Sequence[str] = ()  # its tokens, cost and time

    @property
    def is_thinking(self) -> bool:
        return isinstance(self.event, events.Thinking)


class UserMessage(Struct, frozen=True):
    """What the operator has said: to begin a turn, during one, or to a question."""

    role: Literal["turn", "steering", "answer"]
    text: str
    question: str = ""


class Text(Struct, frozen=True):
    kind: TextKind
    text: str
    speaker: str | None = None
    is_data: bool = False  # It is JSON, from a table or a reply that met a schema.
    round: int | None = None  # Only an open text has one, which its later updates repeat.
    source: RoundEntry | None = None  # the quiet round in which a `say` was written, if listed

    @property
    def is_output(self) -> bool:
        """Whether it belongs in the run's output, which a program may be reading."""
        return self.kind in ("reply", "say", "print", "result")

    @property
    def prefix(self) -> str:
        return f"{self.speaker}: " if self.speaker else ""


class Delta(Struct, frozen=True):
    round: int
    text: str


class TextEnd(Struct, frozen=True):
    round: int
    whole: Text | None  # None if a retry, a failure or a stop broke the text off


class Notice(Struct, frozen=True):
    """A line about the run. A `log` is for verbose runs, and a `detail` for reading the record."""

    level: Literal["detail", "log", "note", "warning", "error"]
    text: str
    event: Event  # its cause, to which a front end may add advice of its own
    shell: str = ""  # what a terminal adds to the text, such as a flag to try


class CallStart(Struct, frozen=True):
    call: events.ToolCallStarted
    script: events.ToolCallStarted | None = None  # the call of the model's script that makes it


class CallEnd(Struct, frozen=True):
    call: events.ToolCallStarted | None  # None if it began before the first event that was added
    result: events.ToolResult | None  # None if its task or its run ended first
    script: events.ToolCallStarted | None = None  # as in `CallStart`


Update = UserMessage | Text | Delta | TextEnd | Notice | CallStart | CallEnd | RoundEntry


def script_code(call: events.ToolCallStarted) -> str | None:
    """Return the Lua that a call runs, if it is a call of the script tool."""
    code = call.arguments.get("code") if isinstance(call.arguments, dict) else None
    return code if call.alias == "script" and isinstance(code, str) else None


def readable(result: events.ToolResult, *, with_notes: bool = False) -> str:
    """Return a result without what was added for the model: fences, line numbers and advice."""
    text = _FENCE.sub(events.inside_fence, result.content)
    if not result.ok:
        text = _PREFACE.sub("", text)
    if result.denied and (refusal := _REFUSAL.fullmatch(text)):
        return f"Not allowed: {refusal[1]}"
    if result.alias == "read" and result.tool_call_id:
        text = re.sub(r"(?m)^\d+\t", "", text)
    if with_notes:
        return text
    text = text.removesuffix("\n[The script got all of it.]")
    paragraphs = (_SCRIPT_ADVICE.sub("", text) if result.alias == "script" else text).split("\n\n")
    endings = ""  # how a command or a job has ended
    while len(paragraphs) > 1:
        if ending := _ENDING.fullmatch(paragraphs[-1]):
            endings = f"\n{ending[1]}{endings}"
        elif not _NOTE.fullmatch(paragraphs[-1]):
            break
        paragraphs.pop()
    return "\n\n".join(paragraphs) + endings


def _notice(event: Event) -> Notice | None:
    """Word the notice that an event gives rise to, whatever came before it."""
    match event:
        case events.Warned():
            return Notice("warning", event.message, event, event.shell)
        case events.RoundRetry():
            text = f"{event.message.rstrip('.')}. Trying again in {event.seconds:.3g}s."
            return Notice("warning", text, event)
        case events.RoundFailed():
            return Notice("error", event.message, event, event.shell)
        case events.ReloadRefused():
            return Notice("error", event.message, event)
        case events.RoundStopped(shown=True):
            return Notice("note", "Stopped.", event)
        case events.RoundDropped() if event.text:
            return Notice("note", f"A reply was not accepted: {event.reason}", event)
        case events.RoundDropped(shown=True):
            return Notice("note", f"No reply: {event.reason}", event)
        case events.Noted():
            return Notice("note", event.text, event)
        case events.Reused() if event.message:
            return Notice("note", event.message, event)
        case events.Reloaded():
            return Notice("note", f"Reloaded {event.path}.", event)
        case events.ModelSelected():
            return Notice("note", f"Model: {event.model}", event)
        case events.Logged():
            return Notice("log", event.message, event)
        case events.RunStarted(resumed=True):
            return Notice("detail", f"Resumed with {event.model or 'no model'}", event)
        case events.TaskStarted():
            return Notice("detail", f"Task {event.task} started: {event.target}", event)
        case events.TaskFailed():
            return Notice(
                "detail", f"Task {event.task} failed: {one_line(event.error, 300)}", event
            )
        case events.TaskAbandoned():
            reason = one_line(event.reason, 300)
            return Notice("detail", f"Task {event.task} abandoned: {reason}", event)
        case events.TaskCancelled():
            return Notice("detail", f"Task {event.task} cancelled", event)
    return None


def _round_entry(event: events.RoundEvent) -> RoundEntry:
    match event:
        case events.AssistantReply() | events.AssistantToolCalls():
            return RoundEntry(event, event.text, figures=round_figures(event.metrics))
        case events.RoundStopped():
            return RoundEntry(event, event.text, "stopped")
        case events.RoundDropped() if event.text:
            return RoundEntry(event, event.text, "not accepted", event.reason)
        case events.RoundDropped():
            return RoundEntry(event, "", "no reply", event.reason)
        case events.RoundFailed():
            return RoundEntry(event, "", "failed", event.message)
    return RoundEntry(event, getattr(event, "text", ""))


class _Round(Struct):
    """How much of a shown round has been sent, so that its end does not repeat it."""

    number: int
    speaker: str | None
    is_tentative: bool
    open_kind: TextKind | None = None
    pieces: list[str] = []  # of the open text
    blank: str = ""  # A reply opens only with its first visible character.
    closed_length: int = 0  # of the reply's earlier texts, if reasoning has interrupted it
    has_text: bool = False

    def extend(self, kind: TextKind, text: str) -> Iterator[Update]:
        if kind == self.open_kind:
            self.pieces.append(text)
            yield Delta(self.number, text)
        elif text.strip():
            yield from self.close()
            if kind == "reply":
                text, self.blank = self.blank + text, ""
            self.open_kind, self.pieces, self.has_text = kind, [text], True
            yield Text(kind, text, self.speaker, round=self.number)
        elif kind == "reply":
            self.blank += text

    def close(self, reply: str | None = None, *, is_broken: bool = False) -> Iterator[Update]:
        """End the open text. `reply` is the whole of it, where that is known."""
        if not (kind := self.open_kind):
            return
        text, self.open_kind = "".join(self.pieces), None
        if kind == "reply":
            self.closed_length += len(text)
        if reply and (rest := reply[len(text) :]):
            yield Delta(self.number, rest)
        yield TextEnd(self.number, None if is_broken else Text(kind, reply or text, self.speaker))


class Transcript:
    """Turns events, live or recorded, into updates. Without `streams`, every text comes whole."""

    def __init__(
        self, *, streams: bool = True, shows_thinking: bool = True, lists_all: bool = False
    ) -> None:
        self.last_reply = ""  # A result that repeats it is left out.
        self._failure: events.RoundFailed | None = None  # So is an error that repeats this.
        self._streams, self._shows_thinking = streams and not lists_all, shows_thinking
        self._lists_all = lists_all
        self._quiet_rounds: dict[str | None, RoundEntry] = {}  # each speaker's latest
        self._rounds: dict[int | None, _Round] = {}
        # A script's calls have no id, and may lie within each other. The innermost is last.
        self._calls: dict[CallKey, list[events.ToolCallStarted]] = {}
        self._scripts: dict[str, events.ToolCallStarted] = {}  # by each task that works for one

    def open_call(self, key: CallKey) -> events.ToolCallStarted | None:
        return self._calls[key][-1] if key in self._calls else None

    def add(self, event: Event) -> list[Update]:
        if isinstance(event, events.TextDelta | events.ThinkingDelta):  # Most events are these.
            return list(self._add_delta(event))
        if self._lists_all and isinstance(event, events.RoundEnded | events.Thinking):
            entry = _round_entry(event)
            if not (event.shown or entry.verdict or entry.is_thinking):
                self._quiet_rounds[event.speaker] = entry
            return [entry]
        return list(self._updates(event))

    def _updates(self, event: Event) -> Iterator[Update]:
        told, task = _notice(event), event.provenance.task
        match event:
            case events.RoundStarted(shown=True, round=int(number)) if not self._lists_all:
                yield from self._break_off([number])  # Another worker may have taken it over.
                self._rounds[number] = _Round(number, event.speaker, event.tentative)
            case events.Thinking(shown=True) if self._shows_thinking and event.text.strip():
                if not (event.round in self._rounds and self._rounds[event.round].has_text):
                    yield Text("thinking", event.text, event.speaker)
            case events.RoundRetry() if told and (void := self._rounds.get(event.round)):
                self._rounds[event.round] = _Round(void.number, void.speaker, void.is_tentative)
                yield from void.close(is_broken=True)
                if void.has_text:
                    told = Notice(told.level, f"{told.text} The reply will start over.", event)
            case events.RoundEnded():
                yield from self._end_round(event)
            case events.UserInput():
                yield UserMessage("steering" if event.steering else "turn", event.text)
            case events.QuestionAnswered():
                yield UserMessage("answer", event.answer, event.text)
            case events.Printed():
                yield Text("print", event.text)
            case events.Said(speaker=speaker, text=text):
                text = _FENCE.sub(events.inside_fence, text) if speaker == "summary" else text
                yield Text("say", text, speaker, source=self._quiet_rounds.get(speaker))
            case events.ToolCallStarted() if event.shown or self._lists_all:
                self._calls.setdefault(call_key(event), []).append(event)
                yield CallStart(event, self._scripts.get(task))
                if script_code(event) is not None:
                    self._scripts.setdefault(task, event)
            case events.CallReused() if call := self.open_call(call_key(event)):
                if call.alias not in _FILE_READS:
                    text = f"{call.alias} was not run again: its earlier result stands"
                    yield Notice("note", text, event)
            case events.ToolResult() if event.shown or self._lists_all:
                call = self._pop_call(call_key(event))
                if call and self._scripts.get(task) is call:
                    del self._scripts[task]
                yield CallEnd(call, event, self._scripts.get(task))
            case events.TaskStarted() if task in self._scripts:
                self._scripts[event.task] = self._scripts[task]
            case events.TaskEnded():
                self._scripts.pop(event.task, None)
                yield from self._abandon_calls(key for key in self._calls if key[0] == event.task)
            case events.RunStarted():
                yield from self._break_off(self._rounds)
            case events.RunFinished():
                yield from self._end_run(event)
        if told:
            yield told

    def _add_delta(self, delta: events.TextDelta | events.ThinkingDelta) -> Iterator[Update]:
        if not (self._streams and (arriving := self._rounds.get(delta.round))):
            return
        if isinstance(delta, events.ThinkingDelta):
            if self._shows_thinking:
                yield from arriving.extend("thinking", delta.text)
        elif not arriving.is_tentative:  # That is data, which is shown once it has been accepted.
            yield from arriving.extend("reply", delta.text)

    def _end_round(self, event: events.RoundEnded) -> Iterator[Update]:
        if isinstance(event, events.RoundFailed):
            self._failure = event
        ended = self._rounds.pop(event.round, None) or _Round(0, event.speaker, False)
        text = getattr(event, "text", "") if event.shown else ""
        kind: TextKind = "reply"
        if isinstance(event, events.RoundStopped):
            kind = "stopped"
        elif isinstance(event, events.RoundDropped | events.RoundFailed):
            kind = "rejected"
        elif text.strip():
            self.last_reply = text
        rest = text[ended.closed_length :]
        if ended.open_kind == "reply":
            yield from ended.close(rest, is_broken=kind != "reply")
            return
        yield from ended.close(is_broken=kind != "reply")
        if rest.strip():
            is_data = ended.is_tentative and isinstance(event, events.AssistantReply)
            yield Text(kind, rest, event.speaker, is_data)

    def _break_off(self, numbers: Iterable[int | None]) -> Iterator[Update]:
        for number in list(numbers):
            if unfinished := self._rounds.pop(number, None):
                yield from unfinished.close(is_broken=True)

    def _pop_call(self, key: CallKey) -> events.ToolCallStarted | None:
        if key not in self._calls:
            return None
        call = self._calls[key].pop()
        if not self._calls[key]:
            del self._calls[key]
        return call

    def _abandon_calls(self, keys: Iterable[CallKey]) -> Iterator[Update]:
        for key in list(keys):
            for call in self._calls.pop(key):
                yield CallEnd(call, None)

    def _end_run(self, end: events.RunFinished) -> Iterator[Update]:
        yield from self._break_off(self._rounds)
        yield from self._abandon_calls(self._calls)
        self._scripts.clear()
        if self._lists_all:  # A listing ends with the record's outcome, not with each attempt's.
            return
        if end.result and not end.repeats(self.last_reply):
            yield Text("result", end.result, is_data=isinstance(end.value, dict | list))
        if end.output:
            yield Notice("note", f"The output is in {end.output}", end)
        error, shell = end.error, end.shell
        if error and (failure := self._failure):
            if error == failure.message:
                return
            error = error.replace(failure.message, "the round failed")
            shell = "" if shell == failure.shell else shell
        if error:
            yield Notice("error", error, end, shell)


class OneAtATime:
    """Holds texts and notices back while an earlier text is open, so that replies never mix.

    A text that has waited comes with all that it has so far, or not at all if it broke off.
    """

    def __init__(self) -> None:
        self._open: int | None = None
        self._waiting: deque[list[Update]] = deque()  # The updates of one text stay together.
        self._growing: dict[int, list[Update]] = {}  # those of the waiting texts that are open

    def put(self, update: Update) -> Iterator[Update]:
        """Yield the updates that can be drawn now."""
        match update:
            case Text() | Notice():
                updates: list[Update] = [update]
                self._waiting.append(updates)
                if isinstance(update, Text) and update.round is not None:
                    self._growing[update.round] = updates
            case Delta() if update.round != self._open:
                self._growing[update.round].append(update)
            case TextEnd() if update.round != self._open:
                self._growing.pop(update.round)[:] = [update.whole] if update.whole else []
            case _:
                if isinstance(update, TextEnd):
                    self._open = None
                yield update
        while self._waiting and self._open is None:
            updates = self._waiting.popleft()
            if updates and isinstance(first := updates[0], Text) and first.round is not None:
                self._open = first.round
                del self._growing[first.round]
            yield from updates
