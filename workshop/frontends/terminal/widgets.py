"""Adapts rows and keys to prompt_toolkit."""

import contextlib
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from prompt_toolkit.application import Application, get_app
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples, to_formatted_text
from prompt_toolkit.layout import AnyContainer, Dimension, FormattedTextControl, Layout, Window
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output

from workshop.frontends.terminal.keyboard import keyboard
from workshop.frontends.terminal.theme import ERASE_DOWN, Row

# Alt and a key arrive together, as Esc and that key. Esc by itself need not wait for more.
escape_alone = Condition(lambda: not get_app().key_processor.input_queue)


class _Output(Vt100_Output):
    def erase_down(self) -> None:
        self.write_raw(ERASE_DOWN)

    def flush(self) -> None:
        # A closed window sends SIGHUP. An error here would leave prompt_toolkit waiting for Enter.
        with contextlib.suppress(OSError):
            super().flush()


def application(root: AnyContainer, **settings: Any) -> Application[None]:
    """Make an application that takes only the rows it needs, and leaves none behind."""
    output = _Output.from_pty(sys.stdout, os.environ.get("TERM"))
    output.enable_cpr = False
    depth = ColorDepth.DEPTH_1_BIT if os.environ.get("NO_COLOR") else ColorDepth.DEPTH_8_BIT
    app: Application[None] = Application(
        Layout(root),
        input=keyboard(),
        output=output,
        erase_when_done=True,
        color_depth=depth,
        max_render_postpone_time=None,
        terminal_size_polling_interval=None,
        **settings,
    )
    app.ttimeoutlen = 0.05
    return app


def screen_width() -> int:
    """Return the width without the last column, since terminals differ on writing there."""
    return max(get_app().output.get_size().columns - 1, 10)


@lru_cache(512)
def fragments(row: Row) -> StyleAndTextTuples:
    return to_formatted_text(ANSI(row))


def rows_window(rows: Callable[[], list[Row]]) -> Window:
    """Make a window that shows `rows()`, and takes no room when there are none."""

    def text() -> StyleAndTextTuples:
        return [piece for row in rows() for piece in (*fragments(row), ("", "\n"))][:-1]

    def height() -> Dimension:
        count = len(rows())
        return Dimension(min=0, preferred=count, max=count)

    return Window(FormattedTextControl(text), height=height)
