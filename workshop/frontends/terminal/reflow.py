"""Cleans up after a terminal that rewraps its lines when it is narrowed.

The live rows then take more lines than they were drawn on, and erasing them leaves some behind.
"""

import os
import time

from prompt_toolkit.application import Application

# Set by terminals that rewrap. On any other, the lines above would be the user's scrollback.
_VARIABLES = ("TERM_PROGRAM", "VTE_VERSION", "KITTY_WINDOW_ID", "ALACRITTY_WINDOW_ID", "WT_SESSION")
_SETTLED = 0.3  # seconds; while a window is dragged, the width of the last frame is uncertain


class Reflow:
    def __init__(self) -> None:
        self._rewraps = "XTERM_VERSION" not in os.environ and any(map(os.environ.get, _VARIABLES))
        self._is_tmux = "TMUX" in os.environ
        self._rewraps |= self._is_tmux
        self.padding = 0  # blank rows that keep the live ones down, until there is more output
        self._lengths: list[int] = []  # of the rows down to the cursor
        self._columns = 0
        self._resized = 0.0

    def make_headroom(self, app: Application[None]) -> None:
        """Start at the foot of a tmux pane.

        tmux finds room for rewrapped lines by pushing the top ones into the scrollback, even on an
        empty screen. Nothing can be erased there, so the live rows keep away from the top.
        """
        if self._is_tmux:
            app.output.cursor_down(app.output.get_size().rows)

    def note_frame(self, app: Application[None]) -> None:
        screen = app.renderer.last_rendered_screen
        if self._rewraps and screen:
            cursor = screen.get_cursor_position(app.layout.current_window)
            rows = [screen.data_buffer[y].items() for y in range(cursor.y)]
            self._lengths = [max((x for x, c in row if c.char != " "), default=0) for row in rows]
            self._lengths.append(max(cursor.x - 1, 0))

    def erase_leftovers(self, app: Application[None]) -> None:
        columns, now = app.output.get_size().columns, time.monotonic()
        if columns == self._columns:
            return
        is_erased = app.renderer.last_rendered_screen is None
        if is_erased and now - self._resized > _SETTLED:
            leftovers = sum(length // columns for length in self._lengths)
            app.output.cursor_up(leftovers)
            app.output.erase_down()
            self.padding += leftovers if self._is_tmux else 0
        self._columns, self._resized = columns, now
