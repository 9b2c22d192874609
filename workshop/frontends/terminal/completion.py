"""What Tab offers: commands, their models, agents and files, and paths in a message."""

import os
import re
from collections.abc import AsyncGenerator, Iterable

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from workshop.frontends.terminal.commands import agent_items, model_items
from workshop.frontends.terminal.menu import Item, matching
from workshop.frontends.terminal.session import Session

_MOST_PATHS = 500


class Suggestions(Completer):
    def __init__(self, session: Session) -> None:
        self._session = session

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        raise NotImplementedError("model lists need the asynchronous form")

    async def get_completions_async(
        self, document: Document, event: CompleteEvent
    ) -> AsyncGenerator[Completion, None]:
        typed, items = await self._offer(document.text_before_cursor, event.completion_requested)
        for item in items:
            yield Completion(item.value, -len(typed), item.name, item.detail)

    async def _offer(self, text: str, asked: bool) -> tuple[str, list[Item]]:
        """The end of `text` that is to be replaced, and what could replace it."""
        if re.fullmatch(r"/[\w-]*", text):
            commands = [Item(f"/{name}", about) for name, about in self._session.commands().items()]
            if found := [item for item in commands if item.value.startswith(text.lower())]:
                return text, found
        command, space, rest = text.partition(" ")
        if space and command == "/model":
            models, _ = await self._session.models()
            return rest, matching(model_items(models), rest)
        if space and command in ("/agent", "/open"):
            return rest, matching(agent_items(self._session), rest)
        if space and command == "/resume":
            from workshop.frontends.terminal.picker import run_items

            return rest, matching(run_items(self._session.host), rest)
        if space and command == "/attach" and (found := _paths(rest)):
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
