"""The slash commands that every agent has."""

import os
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from workshop.errors import WorkshopError
from workshop.frontends.terminal import cards, rewinding
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.theme import ACCENT, GREY, Row, hang, is_dumb, paint, tokens
from workshop.json_events import Post
from workshop.providers.base import ModelInfo
from workshop.runtime import Opening, Options, Run, Start

if TYPE_CHECKING:
    from workshop.frontends.terminal.session import Session

_ARGUMENT = re.compile(r"""--(arg|role)\s+([^\s=]+)=(?:"([^"]*)"|'([^']*)'|(\S*))\s*""")

KEYS = {
    "Enter": "Send; during a turn, steer it",
    "Alt-Enter": "Queue a message for the next turn",
    "Ctrl-J": "New line; also Shift-Enter, or \\ then Enter",
    "Tab": "Complete a command, a model or a path",
    "Up, Ctrl-R": "Recall or search earlier messages",
    "Ctrl-G": "Write the message in $EDITOR",
    "Esc, Ctrl-C": "Stop the turn; Ctrl-C twice cancels the run",
    "Shift-Tab": "Show the next conversation",
    "Ctrl-D": "Close this conversation; leave, if it is the last",
}


class Command(Struct, frozen=True):
    run: Callable[["Session", str], Awaitable[None]]
    description: str


def model_items(models: Iterable[ModelInfo]) -> list[Item]:
    items = []
    for model in models:
        details = (f"{tokens(model.context)} context" if model.context else "", model.note)
        items.append(Item(model.id, " · ".join(filter(None, details))))
    return items


def agent_items(session: "Session") -> list[Item]:
    items = []
    for entry in session.host.catalog.entries():
        try:
            items.append(Item(entry.name, entry.load().description))
        except WorkshopError as error:
            items.append(Item(entry.name, f"broken: {error}"))
    return items


def _note(session: "Session", text: str) -> None:
    session.conversation.transcript.tell(cards.note, text)


async def _model(session: "Session", name: str | None) -> None:
    if not name:

        async def items() -> list[Item]:
            models, problems = await session.models(fresh=True)
            for problem in problems:
                session.conversation.transcript.tell(cards.warning, problem)
            return model_items(models)

        name = await session.choose("Model", items(), session.conversation.model or "")
    if name:
        session.conversation.post(Post("model", name))


async def _agent(session: "Session", text: str) -> None:
    if started := await _start(session, text):
        run, options = started
        await session.replace(run, options, f"New conversation with {run.record.agent}")


async def _open(session: "Session", text: str) -> None:
    if started := await _start(session, text):
        session.add(*started)


async def _switch(session: "Session", which: str) -> None:
    if len(session.conversations) == 1:
        raise WorkshopError("This is the only conversation; /open AGENT starts another")
    if not which:
        return session.show(session.after(session.conversation))
    for number, conversation in enumerate(session.conversations, 1):
        if which in (str(number), conversation.agent):
            return session.show(conversation)
    raise WorkshopError(f"/switch takes a number from 1 to {len(session.conversations)}")


async def _start(session: "Session", text: str) -> tuple[Run, Options] | None:
    """A run of the agent that `text` names, or of one from a menu."""
    current = session.conversation
    line = text or await session.choose("Agent", agent_items(session), current.agent)
    if not line:
        return None
    start, roles, opening = _launch(line, {entry.name for entry in session.host.catalog.entries()})
    # The other flags were meant for the first agent.
    options = replace(current.options, roles=roles, store=None, output=None)
    return await session.host.start(start, options, opening), options


def _launch(line: str, names: set[str]) -> tuple[Start, dict[str, str], Opening]:
    """Reads AGENT [--arg|--role NAME=VALUE]... [TEXT]. The name or path may hold spaces."""
    ends = [word.end() for word in re.finditer(r"\S+", line[:1000])] or [len(line)]
    known = (n for n in ends[::-1] if line[:n] in names or _is_agent_file(line[:n]))
    end = next(known, ends[0])
    agent, rest = line[:end], line[end:].strip()
    args, roles = dict[str, object](), dict[str, str]()
    while pair := _ARGUMENT.search(rest):
        (args if pair[1] == "arg" else roles)[pair[2]] = pair[3] or pair[4] or pair[5] or ""
        rest = (rest[: pair.start()] + rest[pair.end() :]).strip()
    if flag := re.match(r"--?[a-z][\w-]*", rest):
        raise WorkshopError(f"{flag[0]} can't be read here; try --arg or --role, with NAME=VALUE")
    return Start(os.path.expanduser(agent), is_path_allowed=True, args=args), roles, Opening(rest)


def _is_agent_file(path: str) -> bool:
    return path.lower().endswith(".md") and os.path.isfile(os.path.expanduser(path))


async def _restart(title: str, session: "Session", _: str) -> None:
    old = session.conversation
    run = await session.host.restart(old.record, replace(old.options, model=old.model))
    await session.replace(run, old.options, f"{title} {run.record.agent}")


async def _attach(session: "Session", text: str) -> None:
    attachments = session.conversation.attachments
    if not text:
        _note(session, "Attachments removed." if attachments else "Name a file: /attach PATH")
        attachments.clear()
        return
    paths = [os.path.expanduser(path) for path in _paths(text)]
    for path in paths:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            reason = "is not a file that can be read" if os.path.exists(path) else "does not exist"
            raise WorkshopError(f"{path} {reason}")
    attachments += [path for path in dict.fromkeys(paths) if path not in attachments]
    if is_dumb():
        _note(session, f"Attached: {', '.join(Path(path).name for path in attachments)}")


def _paths(text: str) -> list[str]:
    """One path as it is typed, or several as a shell or a drop onto the window quotes them."""
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    try:
        return shlex.split(text)
    except ValueError:
        return [text]


async def _copy(session: "Session", _: str) -> None:
    from workshop.frontends.terminal.clipboard import copy

    if not (reply := session.conversation.transcript.last_reply):
        raise WorkshopError("There is no reply to copy yet")
    _note(session, await copy(reply))


async def _help(session: "Session", _: str) -> None:
    commands = {f"/{name}": meaning for name, meaning in session.commands().items()}
    tables = [commands] if is_dumb() else [commands, KEYS]
    session.conversation.transcript.tell(_tables, tables)


def _tables(tables: list[dict[str, str]], width: int) -> list[Row]:
    column = max(len(name) for table in tables for name in table) + 2
    rows = []
    for table in tables:
        rows.append("")
        for name, meaning in table.items():
            rows += hang(paint(name.ljust(column), ACCENT), meaning, width, GREY)
    return rows[1:]


async def _afk(session: "Session", _: str) -> None:
    if all(conversation.finished.done() for conversation in session.conversations):
        raise WorkshopError("This run has already ended")
    _note(session, "Away: the work in hand goes on, approvals are refused, and then Workshop ends.")
    for conversation in list(session.conversations):
        conversation.stays = False
        if conversation.finished.done():
            session.close(conversation)
        else:
            conversation.post(Post("end_input"))


async def _quit(session: "Session", _: str) -> None:
    for conversation in list(session.conversations):
        session.close(conversation)


COMMANDS = {
    "model": Command(_model, "Choose the model for the next turn"),
    "agent": Command(_agent, "Start a conversation with another agent"),
    "open": Command(_open, "Start another conversation beside this one"),
    "switch": Command(_switch, "Show the next conversation, or the one with this number"),
    "new": Command(partial(_restart, "New conversation with"), "Start a new conversation"),
    "reload": Command(partial(_restart, "Reloaded"), "Start again from the agent's edited file"),
    "undo": Command(rewinding.undo, "Take back the last message, to edit it"),
    "retry": Command(rewinding.retry, "Send the last message again"),
    "fork": Command(rewinding.fork, "Branch off before an earlier message"),
    "resume": Command(rewinding.resume, "Go on with an earlier run"),
    "runs": Command(rewinding.runs, "List the runs, or those that mention some words"),
    "attach": Command(_attach, "Send a file with the next message"),
    "copy": Command(_copy, "Copy the last reply"),
    "afk": Command(_afk, "Let the work in hand finish without you, then end"),
    "help": Command(_help, "List the commands and keys"),
    "quit": Command(_quit, "End every conversation and leave"),
}
