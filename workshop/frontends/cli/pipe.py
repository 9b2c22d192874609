"""Writes a run as plain text or JSON lines. What was said goes to stdout, the rest to stderr."""

import sys
from collections.abc import Callable

from workshop import events
from workshop.events import Event
from workshop.frontends.cli.console import complain, json_text, tell
from workshop.util.text import one_line, printable
from workshop.views import waiting
from workshop.views.transcript import CallStart, Notice, Text, Transcript, Update, readable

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
        self._transcript = Transcript(streams=False)
        self._stderr = _Stderr(quiet=True, verbose=False)

    def __call__(self, event: Event) -> None:
        self._out.write(json_text(event.as_json()) + "\n")
        self._stderr.write(event, self._transcript.add(event))


class _Stderr:
    """Writes progress, tool activity, warnings and errors."""

    def __init__(self, quiet: bool, verbose: bool) -> None:
        self._quiet, self._verbose = quiet, verbose
        # Each label has the time of its last line, or else of its start, and whether it had a line.
        self._progress: dict[str, tuple[float, bool]] = {}

    def write(self, event: Event, updates: list[Update]) -> None:
        for update in updates:
            self._write_update(update)
        match event:
            case events.Progress():
                self._show_progress(event)
            case events.ToolResult(ok=False) if not self._quiet:  # A quiet loop's counts too.
                reason = readable(event).rstrip().split("\n")[-1]  # The last line says why.
                tell(f"· {event.alias} failed: {one_line(reason, 200)}")
            case events.RunFinished() if event.remedy and event.waits:
                tell(waiting.notice(event.remedy.run, event.waits))
            case events.RunFinished() if event.resume:
                needs_fix = event.remedy and event.remedy.reload
                when = "once the file is fixed" if needs_fix else "to resume"
                tell(f"{event.status}; {when}: {event.resume}")

    def _write_update(self, update: Update) -> None:
        match update:
            case Notice("error", text):
                complain(text + update.shell)
            case Notice("warning", text):
                tell(f"warning: {text}{update.shell}")
            case Notice("log", text) if self._verbose:
                tell(f"log: {text}")
            case Notice("note", text, events.RunFinished()) if not self._quiet:
                tell(f"{text}; --output FILE chooses a place")
            # Even a quiet run says what it has reused, since that may include stale work.
            case Notice("note", text, cause) if not self._quiet or isinstance(cause, events.Reused):
                tell(text)
            case CallStart(call) if not self._quiet:
                tell(f"· {call.alias} {one_line(json_text(call.arguments), 100)}")

    def _show_progress(self, event: events.Progress) -> None:
        label, done, total = event.label, event.done, event.total
        since, was_shown = self._progress.setdefault(label, (event.time, False))
        is_over = done >= total
        # Quick work is never mentioned, and work that has been mentioned always gets its last line.
        is_due = was_shown if is_over else event.time - since >= LONG_WORK_SECONDS
        if is_due:
            tell(f"{label}: {done} of {total}" if total < 10**6 else f"{label}: {done / total:.0%}")
            self._progress[label] = (event.time, True)
        if is_over:
            del self._progress[label]


class PlainText:
    def __init__(self, out: Stdout, quiet: bool, verbose: bool) -> None:
        self._out, self._quiet = out, quiet
        # What is written can't be taken back, so a reply waits until it is whole and accepted.
        self._transcript = Transcript(streams=False, shows_thinking=False)
        self._stderr = _Stderr(quiet, verbose)
        self._has_written = False

    def __call__(self, event: Event) -> None:
        updates = self._transcript.add(event)
        for update in updates:
            if isinstance(update, Text) and update.is_output and not self._quiet:
                self._write_line(update.prefix + update.text)
        if isinstance(event, events.RunFinished) and event.text and not self._has_written:
            self._write_line(event.text)
        self._stderr.write(event, updates)

    def _write_line(self, text: str) -> None:
        self._has_written = True
        self._out.write(printable(text if text.endswith("\n") else text + "\n"))
