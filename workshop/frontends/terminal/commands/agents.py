"""The commands that start conversations, and move between them."""

import os
import re

from msgspec.structs import replace
from prompt_toolkit.application import get_app

from workshop.engine import Run
from workshop.errors import WorkshopError
from workshop.frontends import slash
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import is_dumb
from workshop.launch import Opening, Options, Resume, Start
from workshop.posts import Post

_ARGUMENT = re.compile(r"""--(arg|role)\s+([^\s=]+)=(?:"([^"]*)"|'([^']*)'|(\S*))\s*""")


async def start_instead(tabs: Tabs, text: str) -> None:
    if started := await _start(tabs, text):
        run, options = started
        await tabs.replace(run, options, f"New conversation with {run.record.agent}")


async def start_beside(tabs: Tabs, text: str) -> None:
    if started := await _start(tabs, text):
        tabs.add(*started)


async def switch(tabs: Tabs, which: str) -> None:
    if len(tabs.conversations) == 1:
        raise WorkshopError("This is the only conversation; /open AGENT starts another")
    if not which:
        return tabs.show(tabs.after(tabs.current))
    for number, conversation in enumerate(tabs.conversations, 1):
        if which in (str(number), conversation.agent):
            return tabs.show(conversation)
    raise WorkshopError(f"/switch takes a number from 1 to {len(tabs.conversations)}")


async def restart(tabs: Tabs, _: str) -> None:
    old = tabs.current
    run = await tabs.engine.restart(old.record, replace(old.options, model=old.model))
    await tabs.replace(run, old.options, f"New conversation with {run.record.agent}")


async def clear(tabs: Tabs, text: str) -> None:
    await restart(tabs, text)
    if not is_dumb():
        get_app().renderer.clear()


async def reload(tabs: Tabs, _: str) -> None:
    current = tabs.current
    if current.finished.done():
        current.saved_files.start_over()
        options = replace(current.options, model=None, reload=True)  # the record has the model
        run = await tabs.engine.open(Resume(current.record.id), options)
        return await tabs.replace(run, current.options, f"Resumed {current.agent}")
    current.post(Post("reload"))
    state = current.state
    if state.messages and current.is_busy:
        current.view.tell(cards.note, "The file will be reloaded when this turn ends.")
    elif state.rounds or state.calls:
        current.view.tell(cards.note, "The file will be reloaded when the work in hand is done.")


async def choices(tabs: Tabs) -> list[Item]:
    items = []
    for entry in tabs.engine.catalog.entries():
        try:
            items.append(Item(entry.name, entry.load().description))
        except WorkshopError as error:
            items.append(Item(entry.name, f"broken: {error}"))
    return items


async def _start(tabs: Tabs, text: str) -> tuple[Run, Options] | None:
    """Start a run of the agent that `text` names, or of one from a menu."""
    current = tabs.current
    line = text or await tabs.choose("Agent", await choices(tabs), current.agent)
    if not line:
        return None
    names = {entry.name for entry in tabs.engine.catalog.entries()}
    start, roles, opening = _parse_launch(line, names)
    # The other flags were meant for the first agent.
    options = replace(current.options, roles=roles, store=None, output=None)
    run = await tabs.engine.open(start, options, opening)
    if warning := slash.warning_for_text(opening.text):
        current.view.tell(cards.warning, warning)
    return run, options


def _parse_launch(line: str, names: set[str]) -> tuple[Start, dict[str, str], Opening]:
    """Read AGENT [--arg|--role NAME=VALUE]... [TEXT]. The name or path may hold spaces."""
    ends = [word.end() for word in re.finditer(r"\S+", line[:1000])] or [len(line)]
    known = (n for n in ends[::-1] if line[:n] in names or _is_agent_file(line[:n]))
    end = next(known, ends[0])
    agent, rest = line[:end], line[end:].strip()
    args, roles = dict[str, object](), dict[str, str]()
    while pair := _ARGUMENT.search(rest):
        kind, name, double_quoted, single_quoted, bare = pair.groups("")
        given = args if kind == "arg" else roles
        given[name] = double_quoted or single_quoted or bare
        rest = (rest[: pair.start()] + rest[pair.end() :]).strip()
    if flag := re.match(r"--?[a-z][\w-]*", rest):
        raise WorkshopError(f"{flag[0]} can't be read here; try --arg or --role, with NAME=VALUE")
    return Start(os.path.expanduser(agent), is_path_allowed=True, args=args), roles, Opening(rest)


def _is_agent_file(path: str) -> bool:
    return path.lower().endswith(".md") and os.path.isfile(os.path.expanduser(path))
