"""An attended session: its conversation, and what a line of input does to it."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from workshop.errors import WorkshopError, did_you_mean
from workshop.events import Event, Post
from workshop.providers.base import ModelInfo
from workshop.runtime import Host, Options, Run, Start
from workshop.terminal import cards
from workshop.terminal.commands import COMMANDS
from workshop.terminal.conversation import Conversation
from workshop.terminal.menu import Chooser
from workshop.terminal.theme import Row

APPROVAL_HINT = "Allow it? y: once · a: for this run · n: no"
_ANSWERS = {"y": "once", "yes": "once", "a": "run", "always": "run", "n": "no", "no": "no"}
# A line such as "/etc/hosts is wrong" is a message.
_COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)


class Session:
    def __init__(
        self,
        host: Host,
        run: Run,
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
        self._open = partial(Conversation, changed=changed, verbose=verbose, echo=echo)
        self.conversation = self._open(run)
        self.conversation.transcript.tell(cards.welcome, "/help for commands and keys")
        self._ended: list[Conversation] = []  # their last rows are not drawn yet
        self._options = options
        self._path = run.record.settings.path  # of the agent's file
        self._models: asyncio.Future[tuple[list[ModelInfo], list[str]]] | None = None
        self._switching = asyncio.Lock()

    async def finish(self) -> Event:
        """Wait until a run has ended with no other to take its place."""
        while True:
            conversation = self.conversation
            last = await conversation.finished
            async with self._switching:
                if conversation is self.conversation:
                    return last

    async def submit(self, line: str, *, queue: bool = False) -> None:
        """Act on a line. If that fails, say why and hand the line back."""
        async with self._switching:
            pass  # a line typed just after /new is meant for the new conversation
        try:
            if command := _COMMAND.fullmatch(line.rstrip()):
                await self._command(command[1], command[2] or "")
            else:
                self._send(line, queue)
        except WorkshopError as error:
            self.conversation.transcript.tell(cards.error, str(error))
            if not command or command[2]:
                self.conversation.handed_back.append(line)
        self.changed()

    async def leave(self) -> None:
        async with self._switching:
            self.conversation.end()

    def final_rows(self, width: int, most: int | None = None) -> list[Row]:
        """What has become ready for the scrollback. `most` is as for `Scroll.take`."""
        taken = [pair for old in self._ended for pair in old.transcript.scroll.take(width)]
        self._ended.clear()
        return [row for row, _ in taken + self.conversation.transcript.scroll.take(width, most)]

    def commands(self) -> dict[str, str]:
        """Every command's name and what it does."""
        built_in = {name: command.description for name, command in COMMANDS.items()}
        return {**built_in, **self.conversation.commands}

    async def models(self, *, fresh: bool = False) -> tuple[list[ModelInfo], list[str]]:
        """The models on offer, and why some providers gave no list."""
        if self._models is None or (fresh and self._models.done()):
            self._models = asyncio.ensure_future(self.host.providers.catalog())
        return await asyncio.shield(self._models)

    async def switch(self, agent: str | None) -> None:
        """Start `agent`, or the same one again. If it can't start, the current run goes on."""
        async with self._switching:
            old = self.conversation
            options = replace(self._options, model=old.picked or self._options.model)
            if agent:  # these flags were meant for the first agent
                options = replace(options, roles={}, store=None, output=None)
            start = Start(agent or self._name_or_path(), is_path_allowed=True)
            run = await self.host.start(start, options)
            self._options, self._path = options, run.record.settings.path
            old.end()
            await asyncio.wait([old.finished])
            self._ended.append(old)
            self.conversation = self._open(run)
            title = f"New conversation with {run.record.agent}"
            self.conversation.transcript.tell(cards.divider, title)
            self.conversation.handed_back = old.handed_back

    def _name_or_path(self) -> str:
        names = {str(entry.path): entry.name for entry in self.host.catalog.entries()}
        return names.get(self._path, self._path)

    def _send(self, text: str, queue: bool) -> None:
        conversation = self.conversation
        if conversation.approvals and (answer := _ANSWERS.get(text.strip().lower())):
            conversation.post(Post("approval", answer, name=next(iter(conversation.approvals))))
        elif text.strip() or conversation.attachments:
            files = tuple(conversation.attachments)
            conversation.post(Post("queue" if queue else "message", text, files=files))
            conversation.attachments.clear()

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
