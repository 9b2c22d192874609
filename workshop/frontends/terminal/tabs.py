"""The conversations that are open in the terminal, of which one is on screen."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from workshop.engine import Engine, ModelInfo, Run
from workshop.events import RunFinished
from workshop.frontends.commands.front_end import Between
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.conversation import POLL_SECONDS, Conversation
from workshop.frontends.terminal.menu import Chooser
from workshop.frontends.terminal.run_view import Renderer
from workshop.frontends.terminal.theme import Row
from workshop.types.errors import WorkshopError
from workshop.types.options import Options, Post

_DOUBLE_PRESS = 1.0  # seconds within which a second Ctrl-C cancels the run
AFTER_THE_END = "/reload resumes with its edited file, /new starts afresh, and Ctrl-D closes it."


class Tabs:
    def __init__(
        self,
        engine: Engine,
        run: Run,
        options: Options,
        *,
        verbose: bool,
        choose: Chooser,
        changed: Callable[[], None],
        echo: bool = True,
    ) -> None:
        self.engine = engine
        self.choose = choose
        self.changed = changed
        self._verbose = verbose
        self._echo = echo
        self._undrawn: list[Callable[[int], list[Row]]] = []  # before the conversation's own
        self._models: asyncio.Future[tuple[list[ModelInfo], list[str]]] | None = None
        self._look_ups: set[asyncio.Task[None]] = set()
        self.input_lock = asyncio.Lock()  # a line typed just after /new is for the new run
        self._exit_code = 0  # of a signal
        self._last_ctrl_c = 0.0
        self._replaced: Conversation | None = None
        self._last_end: asyncio.Future[RunFinished] = asyncio.Future()
        self.current = self._open(run, options, cards.welcome, "/help for commands and keys")
        self.conversations = [self.current]  # the one on screen, and the hidden ones

    async def finish(self) -> RunFinished:
        """Wait until the last conversation is closed."""
        self.engine.on_interrupt.append(self._interrupt)  # There may be no run to hear of it.
        watching = asyncio.ensure_future(self._watch_files())
        try:
            return await self._last_end
        finally:
            watching.cancel()
            self.engine.on_interrupt.remove(self._interrupt)
            for task in self._look_ups:
                task.cancel()

    async def leave(self) -> None:
        async with self.input_lock:
            self.close(self.current)

    async def cycle(self, draft: str) -> None:
        """Show the next conversation. What was being typed stays with this one."""
        async with self.input_lock:
            self.current.handed_back.append(draft)
            self.show(self.after(self.current))

    def after(self, conversation: Conversation) -> Conversation:
        following = self.conversations.index(conversation) + 1
        return self.conversations[following % len(self.conversations)]

    def show(self, conversation: Conversation) -> None:
        if conversation is not self.current:
            self.current, seen = conversation, list(conversation.view.scroll.recent)
            title = f"{self.conversations.index(conversation) + 1} {conversation.agent}"
            self._undrawn.append(lambda width: cards.divider(title, width) + seen)
            if (asked := conversation.asked) and asked is conversation.drawn_asked:
                conversation.view.ask(asked)
        self.changed()

    def add(self, run: Run, options: Options) -> None:
        """Put `run` on screen, and let the others continue out of sight."""
        self.current.stays_open = not self.current.is_ending
        title = f"{len(self.conversations) + 1} {run.record.agent}"
        self.current = self._open(run, options, cards.divider, title)
        self.current.stays_open = True
        self.conversations.append(self.current)

    @property
    def just_interrupted(self) -> bool:
        """Whether Ctrl-C was pressed so recently that another would cancel the run."""
        return time.monotonic() - self._last_ctrl_c < _DOUBLE_PRESS

    def press_ctrl_c(self) -> bool:
        """Stop the turn, or cancel the run on a second press. Return whether either was done."""
        is_second_press = self.just_interrupted
        self._last_ctrl_c = time.monotonic()
        if is_second_press:
            self.close(self.current, cancel=True)
            return True
        return self.current.stop()

    def close(self, conversation: Conversation, *, cancel: bool = False) -> None:
        """End a conversation's run, and then close its tab."""
        conversation.stays_open = False
        conversation.shell_commands.stop()
        if conversation.finished.done():
            self._on_finished(conversation)
        elif cancel:
            conversation.post(Post("cancel"))
        else:
            conversation.end(keep_question=True)

    def final_rows(self, width: int, most: int | None = None) -> list[Row]:
        """Take what has become ready for the scrollback. `most` is as for `Scroll.take`."""
        rows = [row for draw in self._undrawn for row in draw(width)]
        self._undrawn.clear()
        return rows + self.current.take_rows(width, most)

    async def models(self, *, fresh: bool = False) -> tuple[list[ModelInfo], list[str]]:
        """Return the models on offer, and why some providers gave no list."""
        if self._models is None or (fresh and self._models.done()):
            self._models = asyncio.ensure_future(self.engine.providers.catalog())
        return await asyncio.shield(self._models)

    async def replace(
        self,
        run: Run,
        options: Options,
        title: str,
        *,
        abandon: bool = False,
        between: Between | None = None,
    ) -> None:
        """End the run on screen, and only then let `run` go, so that it is the folder's latest.

        `between` is awaited while neither of them runs.
        """
        self._replaced = old = self.current
        old.shell_commands.stop()
        if abandon:
            old.abandon()
        else:
            old.end()
        await asyncio.wait([old.finished])
        if between:
            await between(run.record)
        self._undrawn.append(old.take_rows)
        self.current = self._open(run, options, cards.divider, title)
        self.conversations = [self.current if c is old else c for c in self.conversations]
        self.current.stays_open = True
        self.current.handed_back = old.handed_back

    def _open(self, run: Run, options: Options, render: Renderer, title: str) -> Conversation:
        heading = partial(render, title)
        conversation = Conversation(
            self.engine, run, options, heading, self.changed, verbose=self._verbose, echo=self._echo
        )
        conversation.finished.add_done_callback(lambda _: self._on_finished(conversation))
        if conversation.state.context_tokens:
            self._look_ups.add(task := asyncio.create_task(self._find_window(conversation)))
            task.add_done_callback(self._look_ups.discard)
        return conversation

    async def _watch_files(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if not self.input_lock.locked():  # A command may be replacing the conversation.
                self.current.offer_reload()

    async def _find_window(self, conversation: Conversation) -> None:
        """Look up the context window, which the journal lacks and no round has told yet."""
        providers = self.engine.providers
        with contextlib.suppress(WorkshopError):
            if model := conversation.model:
                info = await providers.info(providers.resolve(model))
                conversation.known_windows[model] = info.context
                self.changed()

    def _on_finished(self, conversation: Conversation) -> None:
        is_open = conversation in self.conversations and conversation is not self._replaced
        if self._last_end.done() or not is_open:
            return
        if fault := conversation.finished.exception():
            return self._last_end.set_exception(fault)
        end, tell = conversation.finished.result(), conversation.view.tell
        if conversation.stays_open:
            tell(cards.note, f"{conversation.agent} has ended. {AFTER_THE_END}")
        else:
            if conversation.unsent:
                tell(cards.note, f"Not sent: {conversation.unsent}")
            label = shlex.quote(conversation.record.label)
            if end.status == "running":
                tell(cards.note, f"It is still running. To return: workshop attach {label}")
            elif conversation.can_resume:
                tell(cards.note, f"To continue: {end.resume or f'workshop resume {label}'}")
            if len(self.conversations) == 1:
                self._last_end.set_result(replace(end, exit_code=self._exit_code or end.exit_code))
            else:
                self._remove(conversation)
        self.changed()

    def _remove(self, conversation: Conversation) -> None:
        """Close one of several tabs. Nothing that it said goes unseen."""
        shown = self.current
        if shown is conversation:
            shown = self.after(conversation)
        else:
            is_running = conversation.finished.result().status == "running"
            title = f"{conversation.agent} {'is still running' if is_running else 'has ended'}"
            self._undrawn.append(partial(cards.divider, title))
        self._undrawn.append(conversation.take_rows)
        self.conversations.remove(conversation)
        if not shown.stays_open and not shown.is_busy:  # it is about to close too
            self.current = shown
        else:
            self.current = conversation  # whose rows now stand last
            self.show(shown)

    def _interrupt(self, exit_code: int) -> None:
        """Close every tab, because a signal is ending every run."""
        self._exit_code, self._replaced = exit_code, None
        for conversation in list(self.conversations):
            conversation.stays_open = False
            if conversation.finished.done():
                self._on_finished(conversation)
