"""Draws an unattended run on a terminal."""

import asyncio
import shutil
import sys

from workshop.engine import Run
from workshop.events import Event, RunFinished
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.activity import TICK
from workshop.frontends.terminal.run_view import RunView
from workshop.frontends.terminal.theme import ERASE_DOWN, FRAME, HOLD, SHOW, Row, is_dumb
from workshop.types.state import RunState
from workshop.util.text import printable


async def watch(run: Run, *, verbose: bool) -> RunFinished:
    view = RunView(run.state, verbose=verbose, echo=False)
    printer = Printer(view, run.state, animated=not is_dumb())

    def on_event(event: Event) -> None:
        view.draw(event)
        printer.draw_soon()

    for call in run.calls_to_resume():
        on_event(call)
    run.listen(on_event)
    try:
        finished = await run.finish()
        if finished.resume:
            view.tell(cards.note, f"To continue: {finished.resume}", alert=True)
        return finished
    finally:
        printer.draw(last=True)


class Printer:
    """Writes a run's view to a terminal that has no input line."""

    def __init__(self, view: RunView, state: RunState, *, animated: bool) -> None:
        self._view = view
        self._state = state
        self._animated = animated
        self._live: list[Row] = []
        self._timer: asyncio.TimerHandle | None = None

    def draw_soon(self, delay: float = FRAME) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(delay, self.draw)

    def draw(self, *, last: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        columns, lines = shutil.get_terminal_size()
        width = columns - 1
        final = self._view.scroll.take(width)
        live = self._view.live_rows(width) if self._animated and not last else []
        live = live[-max(lines - 1, 1) :]
        if final or live != self._live:
            self._write(final, live)
        if self._animated and not last and self._state.is_busy:
            self.draw_soon(TICK)

    def _write(self, final: list[tuple[Row, bool]], live: list[Row]) -> None:
        if self._live:
            sys.stdout.write(f"{HOLD}\r\x1b[{len(self._live)}A{ERASE_DOWN}")
        for row, alert in final:
            if alert:
                sys.stdout.flush()
                print(row if sys.stderr.isatty() else printable(row), file=sys.stderr, flush=True)
            else:
                sys.stdout.write(row + "\n")
        if live:
            # With wrapping off, each row takes one line, so they can be counted and erased.
            sys.stdout.write("\x1b[?7l" + "\n".join(live) + "\n\x1b[?7h")
        sys.stdout.write(SHOW if self._live else "")
        sys.stdout.flush()
        self._live = live
