"""A run as plain text or JSON lines: what was said on stdout, all else on stderr."""

import asyncio
import io
import os
import sys
from collections.abc import Callable

from msgspec import Struct, field

from workshop.frontends.cli.console import complain, json_text, tell
from workshop.json_events import Event
from workshop.text import one_line, printable

# A reply is held this long before it starts to flow, since what is written can't be taken back
# and most streams that break do so at once.
HOLD_SECONDS = 0.25
LONG_WORK_SECONDS = 2


class Stdout:
    def __init__(self, on_closed: Callable[[], None]) -> None:
        self._on_closed = on_closed
        self.fault: OSError | None = None

    def write(self, text: str) -> None:
        if self.fault:
            return
        try:
            sys.stdout.write(text)
            sys.stdout.flush()
        except OSError as error:
            self.fault = error
            self._on_closed()


class JsonLines:
    def __init__(self, out: Stdout) -> None:
        self._out = out
        self._notes = Notes(quiet=True, verbose=False)

    def __call__(self, event: Event) -> None:
        self._out.write(json_text(event) + "\n")
        self._notes(event)


class Notes:
    """Progress, tool activity, warnings and errors."""

    def __init__(self, quiet: bool, verbose: bool) -> None:
        self._quiet, self._verbose = quiet, verbose
        self._last_failure = ""
        self._progress: dict[str, tuple[float, bool]] = {}

    def __call__(self, event: Event) -> None:
        match event["kind"]:
            case "warning":
                tell(f"warning: {event['message']}")
            case "round_failed":
                self._last_failure = event["message"]
                complain(event["message"])
            case "round_retry":
                tell(f"{event['message']}; trying again in {event['seconds']:.3g} s")
            case "run_finished":
                self._finish(event)
            case "lua" if self._verbose:
                tell(f"log: {event['message']}")
            case "progress":
                self._show_progress(event)
            case "tool_call_started" if event["shown"] and not self._quiet:
                tell(f"· {event['alias']} {one_line(json_text(event['arguments']), 100)}")
            case "tool_result" if not event["ok"] and not self._quiet:
                # The last line says why, but for the tag that closes untrusted text.
                reason = event["content"].rstrip().split("\n")[-1 if event["trusted"] else -2]
                tell(f"· {event['alias']} failed: {one_line(reason.removeprefix('Error: '), 200)}")
            case "round_dropped" if event["text"] and not self._quiet:
                tell(f"a reply was not accepted: {event['reason']}")

    def _finish(self, event: Event) -> None:
        error, resume = event["error"] or "", event.get("resume")
        if error and error != self._last_failure:
            complain(error.replace(self._last_failure or "\0", "the round failed"))
        if resume and "workshop resume" not in error:
            tell(f"{event['status']}; to go on: {resume}")
        if event.get("output") and not self._quiet:
            tell(f"the output is in {event['output']}; --output FILE chooses a place")

    def _show_progress(self, event: Event) -> None:
        label, done, total = event["label"], event["done"], event["total"]
        since, was_shown = self._progress.setdefault(label, (event["time"], False))
        is_over = done >= total
        if was_shown if is_over else event["time"] - since >= LONG_WORK_SECONDS:
            tell(f"{label}: {done} of {total}" if total < 10**6 else f"{label}: {done / total:.0%}")
            self._progress[label] = (event["time"], True)
        if is_over:
            del self._progress[label]


class _Flow(Struct):
    """The one reply that is written as it arrives."""

    round: int
    label: str
    held: list[str]
    written: io.StringIO = field(default_factory=io.StringIO)
    timer: asyncio.TimerHandle | None = None
    is_open: bool = False


class PlainText:
    def __init__(self, out: Stdout, quiet: bool, verbose: bool) -> None:
        self._out, self._quiet = out, quiet
        self._notes = Notes(quiet, verbose)
        self._flow: _Flow | None = None
        self._behind: list[str] = []  # whole texts that wait for the flowing reply to end
        self._last_reply: str | None = None
        self._has_written = False
        # Nobody watches a file fill, so it gets only what was accepted.
        self._may_flow = not quiet and not os.path.isfile("/dev/stdout")

    def __call__(self, event: Event) -> None:
        flow = self._flow if self._flow and self._flow.round == event.get("round") else None
        match event["kind"]:
            case "round_started" if event["shown"] and not event["tentative"]:
                if self._may_flow and not self._flow:
                    self._flow = _Flow(event["round"], _label(event), [])
            case "text_delta" if flow:
                self._add(flow, event["text"])
            case "round_retry" if flow:
                self._end_flow(flow, None)
            case "round_failed" | "round_dropped" | "round_stopped" if flow:
                self._end_flow(flow, None)
            case "assistant_reply" | "assistant_tool_calls" if event["shown"] and not self._quiet:
                self._last_reply = event["text"] or self._last_reply
                if flow:
                    self._end_flow(flow, event["text"])
                elif event["text"]:
                    self._line(_label(event) + event["text"])
            case "print" | "say" if not self._quiet:
                self._line(_label(event) + event["text"])
            case "run_finished":
                self._finish(event)
        self._notes(event)

    def _add(self, flow: _Flow, text: str) -> None:
        flow.held.append(text)
        if flow.is_open:
            self._release(flow)
        elif not flow.timer:
            flow.timer = asyncio.get_running_loop().call_later(HOLD_SECONDS, self._release, flow)

    def _release(self, flow: _Flow) -> None:
        text = "".join(flow.held)
        self._write(text if flow.is_open else flow.label + text)
        flow.written.write(text)
        flow.held, flow.is_open = [], True

    def _end_flow(self, flow: _Flow, accepted: str | None) -> None:
        self._flow = None
        if flow.timer:
            flow.timer.cancel()
        if flow.is_open:
            rest = accepted[flow.written.tell() :] if accepted else ""
            self._write(rest if (flow.written.getvalue() + rest).endswith("\n") else rest + "\n")
            if accepted is None:
                tell("warning: the reply above broke off; --quiet writes only whole ones")
        elif accepted:
            self._line(flow.label + accepted)
        behind, self._behind = self._behind, []
        for text in behind:
            self._line(text)

    def _finish(self, event: Event) -> None:
        if self._flow:
            self._end_flow(self._flow, None)
        result = event["result"]
        if result is None and event["status"] == "completed" and not self._has_written:
            result = event["last_reply"]
        if result and result.strip() != (self._last_reply or "").strip():
            self._line(result)

    def _line(self, text: str) -> None:
        if self._flow and self._flow.is_open:
            self._behind.append(text)
        else:
            self._write(text if text.endswith("\n") else text + "\n")

    def _write(self, text: str) -> None:
        self._has_written = True
        self._out.write(printable(text))


def _label(event: Event) -> str:
    return f"{event['speaker']}: " if event.get("speaker") else ""
