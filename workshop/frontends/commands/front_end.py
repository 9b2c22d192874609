"""What a slash command is, and what a front end supplies so that commands can run in it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from workshop.engine import Engine, ModelInfo
from workshop.types.changes import Change, FileRestore, RestorePlan
from workshop.types.options import Fork, Options, Post, Resume
from workshop.types.records import RunRecord
from workshop.types.state import RunState
from workshop.util.text import counted, visible_line

_MOST_LISTED = 30
_STARTING_SECONDS = 3
Between = Callable[[RunRecord], Awaitable[None]]
_Function = TypeVar("_Function", bound=Callable[[Any, str], Awaitable[None]])


class Item(Struct, frozen=True):
    """A row of a list or a menu."""

    value: str
    detail: str = ""
    label: str = ""  # shown in place of the value
    is_warning: bool = False

    @property
    def name(self) -> str:
        return self.label or self.value


Items = Sequence[Item] | Awaitable[Sequence[Item]]
Choices = Callable[[Any, str], Awaitable[list[Item]]]


class Command(Struct, frozen=True):
    run: Callable[[Any, str], Awaitable[None]]  # takes the front end and the text after the name
    description: str
    choices: Choices | None  # completes that text
    takes_path: bool  # files complete it


class Registry(dict[str, Command]):
    def add(
        self, description: str, choices: Choices | None = None, *, takes_path: bool = False
    ) -> Callable[[_Function], _Function]:
        """Make a function the command of its name, less a trailing underscore."""

        def register(function: _Function) -> _Function:
            name = function.__name__.removesuffix("_")
            self[name] = Command(function, description, choices, takes_path)
            return function

        return register


COMMANDS = Registry()  # those of `built_in`
# These are in terminal/commands.py. Other front ends know the names only to refuse them.
TERMINAL_ONLY = frozenset(
    "afk agent attach clear copy export mcp open quit resume runs switch".split()  # noqa: SIM905
)


def is_built_in(name: str) -> bool:
    return name.lower() in COMMANDS or name.lower() in TERMINAL_ONLY


def agents_commands(state: RunState) -> dict[str, str]:
    """Describe the agent's own commands, each by the name under which it is typed."""
    return {
        state.fallbacks[name] if is_built_in(name) else name: description
        for name, description in state.commands.items()
    }


class FrontEnd(ABC):
    """One conversation, as a command sees it. After `switch` or `restart` it is the new run's."""

    engine: Engine
    options: Options  # for the runs that a command opens
    commands: Mapping[str, Command] = COMMANDS  # the built-in ones that work here

    @property
    @abstractmethod
    def record(self) -> RunRecord: ...

    @property
    @abstractmethod
    def state(self) -> RunState: ...

    @abstractmethod
    def say(self, text: str) -> None: ...

    @abstractmethod
    def warn(self, text: str) -> None: ...

    @abstractmethod
    def show_list(self, title: str, items: Sequence[Item]) -> None: ...

    @abstractmethod
    def show_changes(self, title: str, changes: Sequence[Change]) -> None: ...

    @abstractmethod
    def hand_back(self, text: str) -> None:
        """Put text in the user's input."""

    @abstractmethod
    async def choose(self, title: str, items: Items, current: str = "") -> str | None:
        """Return the value that the user picks or types, or None if they decline."""

    @abstractmethod
    async def post(self, post: Post) -> None:
        """Post to the run."""

    @abstractmethod
    async def restart(self) -> None:
        """End the run, and start its agent afresh."""

    @abstractmethod
    async def switch(
        self,
        launch: Fork | Resume,
        options: Options,
        title: str,
        message: str = "",
        between: Between | None = None,
    ) -> None:
        """Cancel the run, and switch to another. If that can't be opened, nothing changes.

        `between` gets the new run's record while neither run works, before `message` is sent.
        """

    @property
    def model(self) -> str | None:
        return self.state.model if self.state.started else self.record.settings.model

    async def models(self, *, fresh: bool = False) -> tuple[list[ModelInfo], list[str]]:
        """Return the models on offer, and why some providers gave no list."""
        return await self.engine.providers.catalog()

    def descriptions(self) -> dict[str, str]:
        """Return what each command does, by name. The agent's own replace built-in ones."""
        built_in = {name: command.description for name, command in self.commands.items()}
        return built_in | agents_commands(self.state)

    async def choose_files(self, plan: RestorePlan) -> list[FileRestore] | None:
        """List a plan, and return the part that the user wants. None means that they back out."""
        if plan.irreversible:
            lines = [Item("!", visible_line(line), is_warning=True) for line in plan.irreversible]
            self.show_list("This can't be taken back:", _first_few(lines))
        if not plan.files:
            return []
        untouched = [file for file in plan.files if not file.is_edited]
        edited = [file for file in plan.files if file.is_edited]
        rows = []
        for file in untouched:
            mark = " (changed while a command ran)" if file.by_command else ""
            mark += " (later edits stay)" if file.is_merged else ""
            rows.append(Item(f"  {file.action}", visible_line(file.name) + mark))
        rows = _first_few(rows)
        for file in edited:  # Each is named, however many there are.
            why = "moved here, and may be the only copy" if file.is_moved else "edited since"
            name = f"{visible_line(file.name)} ({why})"
            rows.append(Item(f"! {file.action}", name, is_warning=True))
        self.show_list("Going back would change these files:", rows)

        items = []
        if untouched:
            detail = f"and keep the {len(edited):,} edited since" if edited else ""
            items.append(Item("yes", detail, f"Yes, restore {counted(len(untouched), 'file')}"))
        items.append(Item("no", label="No, keep the files as they are"))
        if edited:
            items.append(Item("all", f"even the {len(edited):,} edited since", "Overwrite all"))
        while answer := await self.choose("Restore the files?", items):
            for item in items:
                if item.value.startswith(answer.lower()):
                    return {"yes": untouched, "no": [], "all": plan.files}[item.value]
        return None


async def until_started(state: RunState, opened: float) -> None:
    """Let a run that was opened at this monotonic time rebuild its state, but not for long.

    Until it has, it looks busy and its agent's commands are unknown.
    """
    await until(
        lambda: state.finished or state.waits or state.rounds or state.calls,
        opened + _STARTING_SECONDS - time.monotonic(),
    )


async def until(condition: Callable[[], object], seconds: float = _STARTING_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if condition():
            return
        await asyncio.sleep(0.01)


def _first_few(items: list[Item]) -> list[Item]:
    more = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], Item("", f"… and {more:,} more")] if more > 0 else items
