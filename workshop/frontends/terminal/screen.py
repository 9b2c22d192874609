"""The attended terminal: scrollback above, and the live rows, input and status line below."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence

from prompt_toolkit.application import Application
from prompt_toolkit.layout import ConditionalContainer, HSplit, VerticalAlign

from workshop.engine import Engine, Run
from workshop.events import ApprovalRequested, QuestionAsked, RunFinished
from workshop.frontends.commands.built_in import mode_name
from workshop.frontends.commands.front_end import Item
from workshop.frontends.terminal import asking
from workshop.frontends.terminal.activity import TICK, spinner_frame
from workshop.frontends.terminal.asking import Asked
from workshop.frontends.terminal.conversation import Conversation
from workshop.frontends.terminal.editor import Editor
from workshop.frontends.terminal.menu import Menu, listing
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import (
    ACCENT,
    AMBER,
    FRAME,
    GREEN,
    GREY,
    HOLD,
    RED,
    SHOW,
    Row,
    hang,
    paint,
)
from workshop.frontends.terminal.widgets import application, rows_window, screen_width
from workshop.types.options import Options
from workshop.types.spending import Spending
from workshop.util import threads
from workshop.util.text import one_line, printable
from workshop.views.phrases import short_count

_TABS_HINT = "Ctrl-T switches"

SAVE_TITLE, RESTORE_TITLE = "\x1b[22;2t", "\x1b[23;2t"
LONG_TURN = 3.0  # seconds, after which the user may have turned to something else

# Set by terminals that rewrap. On any other, the lines above would be the user's scrollback.
_REWRAPPING_TERMINALS = (
    "TERM_PROGRAM",
    "VTE_VERSION",
    "KITTY_WINDOW_ID",
    "ALACRITTY_WINDOW_ID",
    "WT_SESSION",
)
_SETTLED = 0.3  # seconds; while a window is dragged, the width of the last frame is uncertain

_SHORTEST_NAMES = 12  # The agent's and model's names are cut this far to make room for the cost.
_MODE_HINT = " (Shift-Tab)"
_ROWS_OF_THE_INPUT = 5  # with the gap above it, the status line and the tabs
_MOST_PINNED = 5
_MOST_PER_FRAME = 1500  # characters of a reply


class Screen:
    def __init__(self, engine: Engine, run: Run, options: Options, *, verbose: bool) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._above: list[Row] = []
        self._below: list[Row] = []
        self._reflow = Reflow()
        self._menu = menu = Menu()
        self._tabs = Tabs(
            engine, run, options, verbose=verbose, choose=menu.choose, changed=self._draw_soon
        )
        self._editor = editor = Editor(self._tabs)
        typing = HSplit([editor.window, rows_window(lambda: self._below), editor.search])
        root = HSplit(
            [
                rows_window(lambda: self._above),
                ConditionalContainer(typing, ~menu.is_open),
                menu.container,
            ],
            align=VerticalAlign.TOP,
        )
        self._app = application(root, before_render=self._prepare, after_render=self._drawn)
        self._app.layout.focus(editor.window)
        self._attention = Attention(self._tabs)
        self._app.key_processor.before_key_press += self._attention.note_key
        self._app.key_processor.before_key_press += editor.note_key

    async def run(self) -> RunFinished:
        finishing = asyncio.ensure_future(self._tabs.finish())

        def close(_: object) -> None:
            if self._app.is_running and not self._app.is_done:
                self._app.exit()

        self._reflow.make_headroom(self._app)
        self._app.output.write_raw(SAVE_TITLE)
        try:
            await self._app.run_async(pre_run=lambda: finishing.add_done_callback(close))
            rows = self._tabs.final_rows(self._app.output.get_size().columns - 1)
            print(*rows, "", sep="\n", flush=True)
        except (EOFError, OSError):  # the terminal is gone
            self._tabs.engine.interrupt(128 + signal.SIGHUP)
        finally:
            self._app.output.write_raw(RESTORE_TITLE)
            self._app.output.flush()
            if self._timer:
                self._timer.cancel()
        return await finishing

    def _draw_soon(self, delay: float = FRAME) -> None:
        loop = asyncio.get_running_loop()
        if self._timer and self._timer.when() <= loop.time() + delay:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(delay, self._draw)

    def _draw(self) -> None:
        self._timer = None
        self._app.invalidate()

    def _prepare(self, app: Application[None]) -> None:
        """Move what is final to the scrollback, and work out the rest of this frame."""
        conversation, width = self._tabs.current, screen_width()
        rows = self._tabs.final_rows(width, _MOST_PER_FRAME)
        while conversation.handed_back:
            self._editor.take_back(conversation.handed_back.pop(), conversation.misanswered)
            conversation.misanswered = None
        self._editor.follow_commands(conversation.state.commands)
        everyone = self._tabs.conversations
        others = _tab_bar(everyone, conversation, width)
        self._below = [
            paint("─" * width, GREY),
            *(self._completions(width) or [self._status(width), *others]),
        ]
        is_answer = isinstance(self._editor.asked, QuestionAsked)  # An answer is only its text.
        above = [
            *conversation.view.live_rows(width, "Esc stops"),
            *conversation.shell_commands.live_rows(width),
            "",
            *_pinned(conversation, [] if is_answer else self._editor.mentioned_files(), width),
            *(
                paint(f"? {other.agent} {_request_text(other)} · /switch {number}", AMBER)
                for number, other in enumerate(everyone, 1)
                if other.asked and other is not conversation
            ),
            *self._ask(conversation, width),
        ]
        height = app.output.get_size().rows
        typed = self._editor.window.preferred_height(width + 1, height).preferred
        room = height - (Menu.TALLEST if self._menu.is_open() else typed + len(self._below))

        app.output.write_raw(HOLD + self._attention.updates())
        self._reflow.erase_leftovers(app)
        if rows:
            self._reflow.padding = 0
        self._above = ([""] * self._reflow.padding + above)[-max(room - 1, 1) :]
        # Left to itself, prompt_toolkit never gives back a row that it once took.
        last = app.renderer.last_rendered_screen
        needed = app.layout.container.preferred_height(width + 1, height).preferred
        if rows or (last and last.height > needed):
            app.renderer.erase()
            app.output.enable_bracketed_paste()  # erasing turned it off
            app.output.write_raw("".join(f"{row}\r\n" for row in rows))
        if conversation.view.scroll.is_behind:
            self._draw_soon(0.001)
        elif any(map(_is_animated, everyone)) or self._tabs.just_interrupted:
            self._draw_soon(TICK)

    def _drawn(self, app: Application[None]) -> None:
        app.output.write_raw(SHOW)
        app.output.flush()
        self._reflow.note_frame(app)
        if app.render_counter == 1:
            app.create_background_task(_load_markdown())

    def _ask(self, conversation: Conversation, width: int) -> list[Row]:
        editor = self._editor
        is_covered = conversation.view.scroll.is_behind or self._menu.is_open()
        request = None if is_covered else conversation.asked
        editor.gate.show(request)
        if not request:
            return []
        if not editor.gate.answerable:
            hint = ""
        elif isinstance(request, ApprovalRequested):
            hint = asking.approval_hint(request)
        else:
            hint = asking.question_hint(request)
        if editor.buffer.text and editor.asked is not request:
            hint = "To answer, first send or clear what you were typing."
        if isinstance(request, ApprovalRequested):
            answers = hang("  ", asking.approval_hint(request), width)
            room = self._app.output.get_size().rows - len(answers) - _ROWS_OF_THE_INPUT
            reminder = conversation.view.approval_reminder(request, width, room)
        else:
            reminder = conversation.view.question_reminder(request, width)
        return reminder + hang("  ", hint, width, AMBER)

    def _completions(self, width: int) -> list[Row]:
        if not (state := self._editor.buffer.complete_state):
            return self._editor.file_list.rows(width)
        items = [Item(found.display_text, found.display_meta_text) for found in state.completions]
        return listing(items, state.complete_index, width)

    def _status(self, width: int) -> Row:
        conversation = self._tabs.current
        if self._tabs.just_interrupted:
            return paint("Press Ctrl-C again to cancel the run and leave", GREY)
        state = conversation.state
        if not state.started:
            return ""
        who = f"{conversation.agent} · {conversation.model or 'no model'}"
        mode = one_line(mode_name(state) + (" · ending" if conversation.is_ending else ""), width)
        fullness, colour = "", GREY
        if (window := conversation.window) and (used := state.context_tokens):
            fullness = f"{used / window:.0%} of {short_count(window)}"
            colour = RED if used > 0.9 * window else AMBER if used > 0.7 * window else GREY
        # The mode is the last thing to give way.
        room = width - len(mode) - 2
        fullness = fullness if len(fullness) <= room else ""
        gap = " · " if fullness else ""
        room -= len(gap + fullness) + len(" · ")
        spent = fitted_spending(state.spent, room - len(who))
        if not spent and room - len(state.spent.cost_text) >= _SHORTEST_NAMES:
            spent = state.spent.cost_text
        room -= len(spent) if spent else -len(gap)
        spent += gap if spent else ""
        who = f"{one_line(who, room)} · " if room >= min(len(who), _SHORTEST_NAMES // 2) else ""
        free = width - len(who + mode + spent + fullness)
        hint = _MODE_HINT if state.agent_modes and free >= len(_MODE_HINT) + 2 else ""
        left = paint(who, GREY) + paint(mode, GREY if mode == "ask" else AMBER)
        return left + paint(hint.ljust(free) + spent, GREY) + paint(fullness, colour)


def _tab_bar(conversations: Sequence[Conversation], shown: Conversation, width: int) -> list[Row]:
    if len(conversations) < 2:
        return []
    room = max(width // len(conversations) - 6, 2)
    tabs = []
    for number, conversation in enumerate(conversations, 1):
        name = f"{number} {one_line(conversation.agent, room)}"
        hidden = paint(name, GREY) + _tab_mark(conversation)
        tabs.append(paint(f"[{name}]", ACCENT, bold=True) if conversation is shown else hidden)
    row = "  ".join(tabs)
    left = width - len(printable(row))
    return [row + paint(_TABS_HINT.rjust(left), GREY) if left > len(_TABS_HINT) + 1 else row]


def _tab_mark(hidden: Conversation) -> Row:
    if hidden.asked:
        return paint(" ?", AMBER, bold=True)
    if hidden.is_busy:
        return paint(f" {spinner_frame()}", ACCENT)
    return paint(" •", GREEN) if hidden.view.scroll.has_unread else ""


def fitted_spending(spent: Spending, room: int) -> str:
    """Word the tokens and dollars in the fullest form that fits. The cost goes last."""
    if not spent.total_tokens:
        return ""
    counts = [f"{short_count(spent.total_tokens)} tokens", ""]
    if spent.input_tokens + spent.output_tokens == spent.total_tokens:  # None was estimated.
        sent, received = (
            f"↑{short_count(spent.input_tokens)}",
            f"↓{short_count(spent.output_tokens)}",
        )
        counts = [f"{sent} {received}", ""]
        if spent.cached_tokens:
            cached = short_count(spent.cached_tokens)
            counts[:0] = [f"{sent} ({cached} cached) {received}", f"{sent} ({cached}) {received}"]
    forms = (" · ".join(filter(None, (count, spent.cost_text))) for count in counts)
    return next((form for form in forms if len(form) <= room), "")


class Attention:
    """Sets the window's title and rings the bell, for a user who is looking elsewhere."""

    def __init__(self, tabs: Tabs) -> None:
        self._tabs = tabs
        self._title = ""
        self._asked: list[Asked] = []
        self._busy_since: dict[Conversation, float] = {}
        self._last_key = time.monotonic()

    def note_key(self, _: object) -> None:
        self._last_key = time.monotonic()

    def updates(self) -> str:
        """Return what to write to the terminal for all that has changed since the last call."""
        now, everyone = time.monotonic(), self._tabs.conversations
        asked = [tab.asked for tab in everyone if tab.asked]
        busy = {tab: self._busy_since.get(tab, now) for tab in everyone if tab.is_working}
        has_new_request = any(request not in self._asked for request in asked)
        has_long_turn_ended = any(
            tab not in busy and now - max(since, self._last_key) > LONG_TURN
            for tab, since in self._busy_since.items()
        )
        rings = has_new_request or has_long_turn_ended
        self._asked, self._busy_since = asked, busy
        bell = "\a" if rings and self._tabs.engine.config.terminal.bell else ""

        current = self._tabs.current
        state = "? waiting" if asked else "working" if busy else "ready"
        place = current.record.name or current.workspace.folder.name
        title = one_line(f"{state} · {current.agent} · {place}")
        if title == self._title:
            return bell
        self._title = title
        return f"\x1b]2;{title}\x1b\\{bell}"


class Reflow:
    """Cleans up after a terminal that rewraps its lines when it is narrowed.

    The live rows then take more lines than they were drawn on, and erasing them leaves some behind.
    """

    def __init__(self) -> None:
        self._rewraps = "XTERM_VERSION" not in os.environ and any(
            map(os.environ.get, _REWRAPPING_TERMINALS)
        )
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


def _is_animated(conversation: Conversation) -> bool:
    return conversation.is_working or conversation.asked is not None


def _request_text(conversation: Conversation) -> str:
    return "asks for approval" if conversation.state.approval else "has a question"


def _pinned(conversation: Conversation, mentioned: list[str], width: int) -> list[Row]:
    """List the messages and files that the agent has yet to take."""
    state, lines = conversation.state, list[str]()
    if not state.finished:  # at its end they went back to the editor
        lines += [f"steering: {text}" for text in state.steering]
        lines += [f"queued: {text}" for text in state.queued]
    lines += [f"after the command: {line}" for line, _ in conversation.shell_commands.held]
    lines += [f"attached: {name}" for name, _ in conversation.shell_commands.unsent]
    files = dict.fromkeys([*conversation.attachments, *mentioned])
    lines += [f"attached: {os.path.basename(path)}" for path in files]
    if len(lines) > _MOST_PINNED:
        lines[_MOST_PINNED - 1 :] = [f"and {len(lines) - _MOST_PINNED + 1} more"]
    return [paint(f"  {one_line(line, width - 2)}", GREY) for line in lines]


async def _load_markdown() -> None:
    """Import what draws a reply while the user types the first message."""
    await threads.give_way()
    await threads.preload("workshop.frontends.terminal.markdown")
