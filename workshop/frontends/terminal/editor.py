"""The input line: its text, history, keys and completions."""

import asyncio
import contextlib
import os
import re
import string
from collections.abc import AsyncGenerator, Iterable

from prompt_toolkit.application import get_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, has_focus
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent, merge_key_bindings
from prompt_toolkit.layout import BufferControl, Dimension, Window
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.widgets import SearchToolbar

from workshop.events import ApprovalRequested
from workshop.frontends.commands.front_end import Item
from workshop.frontends.terminal import cards, clipboard, conversation
from workshop.frontends.terminal.asking import AnswerGate, Asked, pause_after
from workshop.frontends.terminal.cards import PROMPT
from workshop.frontends.terminal.clipboard import Folds, dropped_pictures
from workshop.frontends.terminal.commands import COMMANDS, Terminal
from workshop.frontends.terminal.dispatch import next_mode, submit
from workshop.frontends.terminal.mentions import FileList, mentioned_files
from workshop.frontends.terminal.menu import matching
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import ACCENT, AMBER, paint
from workshop.frontends.terminal.widgets import escape_alone, fragments, screen_width
from workshop.types.errors import WorkshopError
from workshop.types.options import approval_answer
from workshop.util.files import open_privately
from workshop.util.locks import suspension_accepted
from workshop.util.text import well_formed, without_cr
from workshop.util.threads import on_thread

_MOST_PATHS = 500

_TALLEST = 10


class Editor:
    def __init__(self, tabs: Tabs) -> None:
        self._tabs = tabs
        self.gate = AnswerGate()
        self.asked: Asked | None = None  # what was open when this text was begun
        self._was_empty = True
        self._lone_key: asyncio.Task[None] | None = None  # It answers, unless another key follows.
        self._agents_commands: dict[str, str] = {}
        self.buffer: Buffer = _Buffer(
            history=_PrivateHistory(tabs),
            completer=Suggestions(tabs),
            complete_while_typing=Condition(lambda: self.buffer.text.startswith("/")),
            tempfile_suffix=".md",
            on_text_changed=self._note_beginning,
        )
        self._folds = Folds()
        self.file_list = FileList(tabs, self.buffer)
        self.search = SearchToolbar(backward_search_prompt="Search: ", ignore_case=True)
        control = BufferControl(
            self.buffer,
            [TabsProcessor(char1=" ", char2=" "), self._folds],
            search_buffer_control=self.search.control,
            preview_search=True,
            key_bindings=merge_key_bindings([self._keys(), self.file_list.keys()]),
        )
        self.window = Window(
            control,
            height=Dimension(min=1, max=_TALLEST),
            wrap_lines=True,
            dont_extend_height=True,
            get_line_prefix=self._margin,
        )

    def mentioned_files(self) -> list[str]:
        if conversation.SHELL_LINE.match(self.buffer.text):
            return []
        return mentioned_files(self.buffer.text, self._tabs.current.workspace.folder)

    def take_back(self, text: str, asked: Asked | None) -> None:
        """Put `text` before whatever has been typed since. It may answer only `asked`."""
        self.buffer.text = "\n".join(filter(None, (self._folds.refolded(text), self.buffer.text)))
        self.buffer.cursor_position = len(self.buffer.text)
        self.asked = asked

    def follow_commands(self, commands: dict[str, str]) -> None:
        """Refresh the completions when the agent's commands change while one is being typed."""
        if commands != self._agents_commands:
            self._agents_commands = dict(commands)
            if self.buffer.text.startswith("/") and not _is_choosing(self.buffer):
                self.buffer.cancel_completion()
                self.buffer.start_completion()

    def note_key(self, _: object) -> None:
        if self._lone_key:
            self._lone_key.cancel()

    async def _answer_after(self, seconds: float) -> None:
        key = self.buffer.text
        await asyncio.sleep(seconds)
        if self.buffer.text == key and self.asked is self.gate.answerable:
            self._submit(queue=False)

    def _note_beginning(self, buffer: Buffer) -> None:
        if self._was_empty:
            self.asked = self.gate.answerable
        self._was_empty = not buffer.text

    def _margin(self, line: int, wraps: int) -> StyleAndTextTuples:
        if line or wraps:
            return fragments("  ")
        is_shell = conversation.SHELL_LINE.match(self.buffer.text)  # Enter would run it.
        return fragments(paint(PROMPT, AMBER if is_shell else ACCENT, bold=True))

    def _paste(self, text: str) -> None:
        text = without_cr(text)
        # A command such as /attach wants the path itself.
        pictures = [] if self.buffer.text.startswith(("/", "!")) else dropped_pictures(text)
        marks = "".join(f"{self._folds.picture(path)} " for path in pictures)
        self.buffer.insert_text(marks or self._folds.fold(text), fire_event=False)

    async def _paste_picture(self) -> None:
        conversation = self._tabs.current
        try:
            path = await on_thread(clipboard.save_picture, conversation.workspace.scratch)
            self.buffer.insert_text(f"{self._folds.picture(str(path))} ")
        except WorkshopError as error:
            conversation.view.tell(cards.error, error.in_shell)
        self._tabs.changed()

    def _unfold(self) -> None:
        """Expand the folded pastes. If that uncovers a leading "!", a space keeps it a message."""
        text = self._folds.unfolded(self.buffer.text)
        is_exposed = text.startswith("!") and not self.buffer.text.startswith("!")
        self.buffer.text = f" {text}" if is_exposed else text

    def _clear(self) -> None:
        self.file_list.close()
        self._unfold()  # The history outlives the folds.
        self.buffer.reset(append_to_history=bool(self.buffer.text.strip()))  # Up brings it back
        self.asked, self._was_empty = None, True

    def _submit(self, *, queue: bool) -> None:
        typed, asked = self.buffer.text, self.asked
        line = well_formed(self._folds.unfolded(typed))
        files = self._folds.pictures(typed) + self.mentioned_files()
        is_text = not typed.startswith(("/", "!"))  # What a fold hides is never a command.
        if asked and approval_answer(line):
            self.buffer.text = ""  # an answer is not worth recalling
        self._clear()
        get_app().create_background_task(
            submit(self._tabs, line, queue=queue, asked=asked, files=files, is_text=is_text)
        )

    def _keys(self) -> KeyBindings:
        keys, buffer, tabs = KeyBindings(), self.buffer, self._tabs

        @keys.add("enter")
        def send(_: KeyPressEvent) -> None:
            if buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
            elif _is_choosing(buffer) and not buffer.text.startswith("/"):
                buffer.complete_state = None
            else:
                self._submit(queue=False)

        @keys.add("escape", "enter")
        def queue(_: KeyPressEvent) -> None:
            self._submit(queue=True)

        can_approve = Condition(
            lambda: not buffer.text and isinstance(self.gate.answerable, ApprovalRequested)
        )

        def answer(event: KeyPressEvent) -> None:
            buffer.insert_text(event.data)
            if seconds := pause_after(event.data, self.asked):
                self._lone_key = event.app.create_background_task(self._answer_after(seconds))

        for letter in string.ascii_letters:
            keys.add(letter, filter=can_approve)(answer)

        @keys.add("c-j")
        def new_line(_: KeyPressEvent) -> None:
            buffer.insert_text("\n")

        @keys.add("<bracketed-paste>")
        def paste(event: KeyPressEvent) -> None:
            if event.data:
                self._paste(event.data)
            else:  # Some terminals paste nothing when the clipboard holds a picture.
                event.app.create_background_task(self._paste_picture())

        @keys.add("c-v")
        def paste_picture(event: KeyPressEvent) -> None:
            event.app.create_background_task(self._paste_picture())

        @keys.add("c-o")
        def expand(_: KeyPressEvent) -> None:
            tabs.current.view.expand(screen_width())

        @keys.add("tab")
        def complete(_: KeyPressEvent) -> None:
            state = buffer.complete_state
            if can_approve():
                buffer.insert_text("no: ")
            elif not state:
                buffer.start_completion(insert_common_part=True)
            elif len(state.completions) > 1:
                buffer.complete_next()
            elif state.completions:
                buffer.apply_completion(state.completions[0])
                if buffer.text[1:] in Terminal(tabs).descriptions():
                    buffer.insert_text(" ")

        @keys.add("s-tab", filter=~has_completions)
        def switch_mode(event: KeyPressEvent) -> None:
            event.app.create_background_task(next_mode(tabs))

        @keys.add("c-t")
        def cycle(event: KeyPressEvent) -> None:
            draft, buffer.text = buffer.text, ""
            self._clear()
            event.app.create_background_task(tabs.cycle(draft))

        @keys.add("c-g")
        @keys.add("c-x", "c-e")
        def open_editor(_: KeyPressEvent) -> None:
            tabs.current.attachments += self._folds.pictures(buffer.text)
            self._unfold()
            buffer.open_in_editor()

        @keys.add("c-z")
        def suspend(event: KeyPressEvent) -> None:
            event.app.suspend_to_background()

        @keys.add("escape", eager=escape_alone)
        def stop(_: KeyPressEvent) -> None:
            if has_completions():
                buffer.cancel_completion()
            elif tabs.current.stop():
                self.asked = None  # A stop withdraws the question, so what is typed is a message.

        @keys.add("c-c")
        @keys.add("<sigint>")
        def interrupt(_: KeyPressEvent) -> None:
            if tabs.press_ctrl_c():
                self.asked = None
            else:
                self._clear()

        @keys.add("c-d", filter=has_focus(buffer) & Condition(lambda: not buffer.text))
        def leave(event: KeyPressEvent) -> None:
            event.app.create_background_task(tabs.leave())

        return keys


class Suggestions(Completer):
    def __init__(self, tabs: Tabs) -> None:
        self._front = Terminal(tabs)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        raise NotImplementedError("model lists need the asynchronous form")

    async def get_completions_async(
        self, document: Document, event: CompleteEvent
    ) -> AsyncGenerator[Completion, None]:
        typed, items = await self._offer(document.text_before_cursor, event.completion_requested)
        for item in items:
            yield Completion(item.value, -len(typed), item.name, item.detail)

    async def _offer(self, text: str, asked: bool) -> tuple[str, list[Item]]:
        """Return the end of `text` that is to be replaced, and what could replace it."""
        if re.fullmatch(r"/[\w-]*", text):
            commands = [
                Item(f"/{name}", about) for name, about in self._front.descriptions().items()
            ]
            if found := [item for item in commands if item.value.startswith(text.lower())]:
                return text, found
        name, space, rest = text.partition(" ")
        if space and name.startswith("/") and (command := COMMANDS.get(name[1:])):
            if command.choices:
                return rest, matching(await command.choices(self._front, rest), rest)
            if command.takes_path and (found := _paths(rest)):
                return rest, found
        word = re.split(r"[\s\"'`(@]", text[-1000:])[-1]
        return word, _paths(word) if asked else []


def _paths(typed: str) -> list[Item]:
    folder, start = os.path.split(typed)
    try:
        with os.scandir(os.path.expanduser(folder) or ".") as entries:
            names = sorted(
                entry.name + "/" * entry.is_dir()
                for entry in entries
                if entry.name.startswith(start) and (start or not entry.name.startswith("."))
            )
    except (OSError, ValueError):
        return []
    return [Item(os.path.join(folder, name), label=name) for name in names[:_MOST_PATHS]]


class _PrivateHistory(FileHistory):
    """A history file that only the user can read, and whose disk errors don't stop the chat."""

    def __init__(self, tabs: Tabs) -> None:
        super().__init__(tabs.engine.config.typing_history)
        self._tabs = tabs

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:
            return []

    def store_string(self, string: str) -> None:
        """Write an entry as the library does, but under its run's id, so that `forget` finds it."""
        lines = self._tabs.engine.providers.secrets.hide(well_formed(string)).replace("\n", "\n+")
        with contextlib.suppress(OSError):
            self._tabs.engine.config.data.mkdir(0o700, parents=True, exist_ok=True)
            with open(self.filename, "ab", opener=open_privately) as file:
                file.write(f"\n# {self._tabs.current.record.id}\n+{lines}\n".encode())


class _Buffer(Buffer):
    def _open_file_in_editor(self, filename: str) -> bool:
        """$EDITOR is started from a thread that refuses Ctrl-Z, and must not inherit that."""
        with suspension_accepted():
            return super()._open_file_in_editor(filename)


def _is_choosing(buffer: Buffer) -> bool:
    return bool(buffer.complete_state and buffer.complete_state.current_completion)
