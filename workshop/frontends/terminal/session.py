"""An attended session: its conversation, and what a line of input does to it."""

import asyncio
import contextlib
import os
import re
import shlex
from collections.abc import Callable
from functools import partial

from workshop.errors import WorkshopError, did_you_mean
from workshop.frontends.terminal import approval, cards
from workshop.frontends.terminal.commands import COMMANDS
from workshop.frontends.terminal.conversation import Attended, Conversation
from workshop.frontends.terminal.menu import Chooser
from workshop.frontends.terminal.theme import Row
from workshop.frontends.terminal.transcript import Look, Transcript
from workshop.json_events import Event, Post, approval_answer
from workshop.providers.base import ModelInfo
from workshop.runtime import Host, Options

TWICE = 1.0  # seconds within which a second Ctrl-C cancels the run
_WAYS_ON = "/reload starts it again, /agent starts another, and Ctrl-D closes it."
# A line such as "/etc/hosts is wrong" is a message.
_COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)


class Session:
    def __init__(
        self,
        host: Host,
        run: Attended,
        options: Options,
        *,
        verbose: bool,
        choose: Chooser,
        changed: Callable[[], None],
        echo: bool = True,
    ) -> None:
        self.host = host
        self.choose = choose
        self.changed = changed
        self._transcript = partial(Transcript, verbose=verbose, echo=echo)
        self._undrawn: list[Callable[[int], list[Row]]] = []  # before the conversation's own
        self._models: asyncio.Future[tuple[list[ModelInfo], list[str]]] | None = None
        self._look_ups: set[asyncio.Task[None]] = set()
        self._in_order = asyncio.Lock()  # a line typed just after /new is for the new run
        self._exit_code = 0  # of a signal
        self._replaced: Conversation | None = None
        self._last: asyncio.Future[Event] = asyncio.Future()
        self.conversation = self._open(run, options, cards.welcome, "/help for commands and keys")
        self.conversations = [self.conversation]  # the one on screen, and the hidden ones

    async def finish(self) -> Event:
        """Wait until the last conversation is closed."""
        self.host.interrupts["terminal"] = self._interrupt  # there may be no run to hear of it
        try:
            return await self._last
        finally:
            del self.host.interrupts["terminal"]
            for task in self._look_ups:
                task.cancel()

    async def submit(self, line: str, *, queue: bool = False, asked: Event | None = None) -> None:
        """Act on a line. If that fails, say why and hand the line back.

        `asked` is the approval that was in view when the line was begun. It can answer no other.
        """
        async with self._in_order:
            command = _COMMAND.fullmatch(line.rstrip())
            if command and command[2] and self._is_a_path(command[1]):
                command = None
            try:
                if command:
                    await self._command(command[1], command[2] or "")
                elif asked and not queue and (answer := approval_answer(line)):
                    if asked is self.conversation.request:
                        self.conversation.post(Post("approval", answer, name=asked["approval"]))
                else:
                    self._send(line, queue)
            except WorkshopError as error:
                self.conversation.transcript.tell(cards.error, str(error))
                if not command or command[2]:
                    self.conversation.handed_back.append(line)
        self.changed()

    async def leave(self) -> None:
        async with self._in_order:
            self.close(self.conversation)

    async def cycle(self, draft: str) -> None:
        """Show the next conversation. What was being typed stays with this one."""
        async with self._in_order:
            self.conversation.handed_back.append(draft)
            self.show(self.after(self.conversation))

    def after(self, conversation: Conversation) -> Conversation:
        following = self.conversations.index(conversation) + 1
        return self.conversations[following % len(self.conversations)]

    def show(self, conversation: Conversation) -> None:
        if conversation is not self.conversation:
            self.conversation, seen = conversation, list(conversation.transcript.scroll.recent)
            title = f"{self.conversations.index(conversation) + 1} {conversation.agent}"
            self._undrawn.append(lambda width: cards.divider(title, width) + seen)
            if (request := conversation.request) and request is conversation.request_drawn:
                conversation.transcript.tell(approval.card, request, once=True)
        self.changed()

    def add(self, run: Attended, options: Options) -> None:
        """Put `run` on screen, and let the others go on out of sight."""
        self.conversation.stays = not self.conversation.is_ending
        title = f"{len(self.conversations) + 1} {run.record.agent}"
        self.conversation = self._open(run, options, cards.divider, title)
        self.conversation.stays = True
        self.conversations.append(self.conversation)

    def cancel(self) -> None:
        self.close(self.conversation, cancel=True)

    def close(self, conversation: Conversation, *, cancel: bool = False) -> None:
        """End its run, and then be done with it."""
        conversation.stays = False
        if conversation.finished.done():
            self._on_finished(conversation)
        elif cancel:
            conversation.post(Post("cancel"))
        else:
            conversation.end()

    def final_rows(self, width: int, most: int | None = None) -> list[Row]:
        """What has become ready for the scrollback. `most` is as for `Scroll.take`."""
        rows = [row for draw in self._undrawn for row in draw(width)]
        self._undrawn.clear()
        return rows + self.conversation.take_rows(width, most)

    def commands(self) -> dict[str, str]:
        """Every command's name and what it does."""
        built_in = {name: command.description for name, command in COMMANDS.items()}
        return {**built_in, **self.conversation.commands}

    async def models(self, *, fresh: bool = False) -> tuple[list[ModelInfo], list[str]]:
        """The models on offer, and why some providers gave no list."""
        if self._models is None or (fresh and self._models.done()):
            self._models = asyncio.ensure_future(self.host.providers.catalog())
        return await asyncio.shield(self._models)

    async def replace(
        self, run: Attended, options: Options, title: str, *, abandon: bool = False
    ) -> None:
        """End the run on screen, and only then let `run` go, so that it is the folder's latest."""
        self._replaced = old = self.conversation
        if abandon:
            old.abandon()
        else:
            old.end()
        await asyncio.wait([old.finished])
        self._undrawn.append(old.take_rows)
        self.conversation = self._open(run, options, cards.divider, title)
        self.conversations = [self.conversation if c is old else c for c in self.conversations]
        self.conversation.stays = True
        self.conversation.handed_back = old.handed_back

    def _open(self, run: Attended, options: Options, look: Look, title: str) -> Conversation:
        transcript = self._transcript()
        transcript.tell(look, title, once=True)
        conversation = Conversation(run, options, transcript, self.changed)
        conversation.finished.add_done_callback(lambda _: self._on_finished(conversation))
        if conversation.usage:
            self._look_ups.add(task := asyncio.create_task(self._find_window(conversation)))
            task.add_done_callback(self._look_ups.discard)
        return conversation

    async def _find_window(self, conversation: Conversation) -> None:
        """The journal doesn't keep it, and no round has told it yet."""
        providers = self.host.providers
        with contextlib.suppress(WorkshopError):
            if model := conversation.model:
                info = await providers.info(providers.resolve(model))
                conversation.usage = {"window": info.context, **conversation.usage}
                self.changed()

    def _on_finished(self, conversation: Conversation) -> None:
        is_open = conversation in self.conversations and conversation is not self._replaced
        if self._last.done() or not is_open:
            return
        if fault := conversation.finished.exception():
            return self._last.set_exception(fault)
        end, tell = conversation.finished.result(), conversation.transcript.tell
        if conversation.stays:
            tell(cards.note, f"{conversation.agent} has ended. {_WAYS_ON}")
        else:
            if conversation.unsent:
                tell(cards.note, f"Not sent: {conversation.unsent}")
            label = shlex.quote(conversation.record.label)
            if end["status"] == "running":
                tell(cards.note, f"It is still running. To return: workshop attach {label}")
            elif conversation.can_resume:
                tell(cards.note, f"To continue: workshop resume {label}")
            if len(self.conversations) == 1:
                self._last.set_result({**end, "exit_code": self._exit_code or end["exit_code"]})
            else:
                self._remove(conversation)
        self.changed()

    def _remove(self, conversation: Conversation) -> None:
        """Close one of several. Nothing that it said goes unseen."""
        shown = self.conversation
        if shown is conversation:
            shown = self.after(conversation)
        else:
            goes_on = conversation.finished.result()["status"] == "running"
            title = f"{conversation.agent} {'goes on' if goes_on else 'has ended'}"
            self._undrawn.append(partial(cards.divider, title))
        self._undrawn.append(conversation.take_rows)
        self.conversations.remove(conversation)
        if not shown.stays and not shown.busy:  # it is about to close too
            self.conversation = shown
        else:
            self.conversation = conversation  # whose rows now stand last
            self.show(shown)

    def _interrupt(self, exit_code: int) -> None:
        """A signal is ending every run."""
        self._exit_code, self._replaced = exit_code, None
        for conversation in list(self.conversations):
            conversation.stays = False
            if conversation.finished.done():
                self._on_finished(conversation)

    def _send(self, text: str, queue: bool) -> None:
        conversation = self.conversation
        if text.strip() or conversation.attachments:
            if conversation.finished.done():
                raise WorkshopError(f"This run has ended. {_WAYS_ON}")
            files = tuple(conversation.attachments)
            conversation.post(Post("queue" if queue else "message", text, files=files))
            conversation.attachments.clear()

    def _is_a_path(self, typed: str) -> bool:
        """As in "/tmp is full"."""
        is_command = any(name.startswith(typed) for name in self.commands())
        return not is_command and os.path.exists(f"/{typed}")

    async def _command(self, typed: str, text: str) -> None:
        known = self.commands()
        matches = [name for name in known if name.lower() == typed.lower()] or [
            name for name in known if name.lower().startswith(typed.lower())
        ]
        if typed.lower() == "exit" and not matches:
            matches = ["quit"]
        if len(matches) != 1:
            advice = did_you_mean(typed, matches or known) or "; /help lists them"
            raise WorkshopError(f"There is no command /{typed}{advice}")
        if matches[0] in self.conversation.commands:
            self.conversation.post(Post("command", text, name=matches[0]))
        else:
            await COMMANDS[matches[0]].run(self, text)
