"""Cleaning up after a terminal that rewraps its lines when it is narrowed.

The live rows then take more lines than they were drawn on, and erasing them leaves some behind.
"""

import os
import time

from prompt_toolkit.application import Application

# Set by terminals that rewrap. On any other, the lines above would be the user's scrollback.
_SIGNS = ("TERM_PROGRAM", "VTE_VERSION", "KITTY_WINDOW_ID", "ALACRITTY_WINDOW_ID", "WT_SESSION")
_SETTLED = 0.3  # seconds; while a window is dragged, the width of the last frame is uncertain


class Reflow:
    def __init__(self) -> None:
        self._rewraps = "XTERM_VERSION" not in os.environ and any(map(os.environ.get, _SIGNS))
        self._rewraps |= "TMUX" in os.environ
        self._lengths: list[int] = []  # of the rows down to the cursor
        self._columns = 0
        self._resized = 0.0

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
            app.output.cursor_up(sum(length // columns for length in self._lengths))
            app.output.erase_down()
        self._columns, self._resized = columns, now
