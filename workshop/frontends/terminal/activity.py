"""What a run is doing now: the spinners and progress bars below its output."""

import math
import time
from collections.abc import Callable

from workshop.frontends.terminal import cards
from workshop.frontends.terminal.theme import ACCENT, GREY, Row, paint
from workshop.json_events import ROUND_ENDS, Event
from workshop.text import one_line, printable, size

TICK = 0.1  # seconds between the frames of a spinner
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MOST = 6  # spinners at once
_OUTPUT_LINES = 4
_BAR = 20


def call_key(event: Event) -> str:
    """Two conversations may use the same id for their calls."""
    return f"{event.get('provenance', {}).get('task')} {event['tool_call_id']}"


def spinner_frame() -> str:
    return _SPINNER[int(time.monotonic() / TICK) % len(_SPINNER)]


class Activity:
    def __init__(self) -> None:
        self.calls: dict[str, Event] = {}
        self.waiting = False  # for the operator
        self._within_turn = False  # it is a tool that waits, so the turn can be stopped
        self._finished = False
        self._asking = False  # for an approval
        self._since = time.monotonic()
        self._status = ""
        self._rounds: dict[int, Event] = {}
        self._retry_at: dict[int, float] = {}
        self._output: dict[str, str] = {}
        self._progress: dict[str, Event] = {}

    @property
    def busy(self) -> bool:
        return not self._finished and bool(
            not self.waiting or self._within_turn or self._rounds or self.calls
        )

    def apply(self, event: Event) -> None:
        match event["kind"]:
            case "input_requested":
                self.waiting, self._within_turn = True, event.get("within_turn", False)
                self._progress.clear()
            case "input_taken":
                self.waiting, self._since = False, time.monotonic()
            case "run_finished":
                self._finished = True
            case "approval_requested" | "approval_answered":
                self._asking = event["kind"] == "approval_requested"
            case "status":
                self._status = event.get("text") or ""
            case "round_started":
                self._rounds[event["round"]] = event
            case "round_retry":
                self._retry_at[event["round"]] = time.monotonic() + event.get("seconds", 0)
            case kind if kind in ROUND_ENDS:
                self._rounds.pop(event.get("round", -1), None)
                self._retry_at.pop(event.get("round", -1), None)
            case "tool_call_started":
                self.calls[call_key(event)] = event
            case "tool_output" if (call := call_key(event)) in self.calls:
                self._output[call] = (self._output.get(call, "") + event["text"])[-4000:]
            case "tool_result":
                self.calls.pop(call_key(event), None)
                self._output.pop(call_key(event), None)
            case "progress":
                self._progress[event["label"]] = event
                if event["done"] >= event["total"]:
                    del self._progress[event["label"]]

    def rows(self, width: int, name: Callable[[str], Row], hint: str = "") -> list[Row]:
        """`name` colours a speaker's name."""
        now = time.monotonic()
        if self._asking and not (self._rounds or self._output):
            return []
        # Work that is over in a blink gets no spinner, which would only flicker.
        if not self.busy or (now - self._since < 3 * TICK and not (self._rounds or self.calls)):
            return []
        spinner = paint(spinner_frame() + " ", ACCENT)
        rows = []
        for event in self._progress.values():
            rows.append(spinner + _progress(event, width - 2))
        for key, call in list(self.calls.items())[:_MOST]:
            if call.get("shown", True):
                rows.append(spinner + cards.call_title(call, width - 2))
                lines = self._output.get(key, "").splitlines()[-_OUTPUT_LINES:]
                rows += ["  " + paint(cards.clip(line, width - 2), GREY) for line in lines]
        speakers = {event["speaker"] for event in self._rounds.values() if event.get("speaker")}
        names = ", ".join(map(name, sorted(speakers)[:_MOST]))
        doing = self._status or ("Thinking" if self._rounds else "Working")
        if self.waiting and self._within_turn:
            doing = "Waiting for your answer"
        elif (wait := max(self._retry_at.values(), default=0) - now) > 0:
            doing = f"Trying again in {math.ceil(wait)}s"
        elif (elapsed := int(now - self._since)) > 0:
            doing += f" · {elapsed // 60}m {elapsed % 60}s" if elapsed >= 60 else f" · {elapsed}s"
        lead = ("  " if rows and not names else spinner) + (names and names + " ")
        text = one_line(
            f"{doing} · {hint}" if hint else doing, max(width - len(printable(lead)), 8)
        )
        return [*rows, lead + paint(text, GREY)]


def _progress(event: Event, width: int) -> Row:
    done, total = event["done"], event["total"]
    # Nothing has a hundred thousand parts but a download.
    amount = f"{size(done)} of {size(total)}" if total > 10**5 else f"{done} of {total}"
    bar = min(_BAR, width // 5)
    full = bar * done // max(total, 1)
    label = one_line(event["label"], max(width - bar - len(amount) - 2, 8))
    return f"{paint(label)} {paint('━' * full, ACCENT)}{paint('─' * (bar - full), GREY)} " + paint(
        amount, GREY
    )
