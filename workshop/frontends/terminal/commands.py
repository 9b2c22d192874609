"""The terminal as the front end of slash commands, and the commands that only it has."""

import asyncio
import os
import re
import shlex
from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from prompt_toolkit.application import get_app

from workshop.engine import ModelInfo, Run
from workshop.events import RunFinished
from workshop.frontends.commands import built_in, front_end, warning_for_text
from workshop.frontends.commands.front_end import Between, FrontEnd, Item, Items, Registry
from workshop.frontends.terminal import cards, clipboard
from workshop.frontends.terminal.mentions import is_readable_file
from workshop.frontends.terminal.pickers import choose_run, run_items
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import ACCENT, AMBER, GREY, Row, hang, is_dumb, paint
from workshop.types.changes import Change
from workshop.types.errors import WorkshopError
from workshop.types.options import Fork, Opening, Options, Post, Resume, Start
from workshop.types.records import RunRecord
from workshop.types.state import RunState
from workshop.util.files import write_atomically
from workshop.util.text import visible_line
from workshop.util.threads import on_thread
from workshop.views.phrases import sign_in_notice

_MOST_DIFF_ROWS = 200  # of one file
_MOST_RUNS = 15
_ARGUMENT = re.compile(r"""--(arg|role)\s+([^\s=]+)=(?:"([^"]*)"|'([^']*)'|(\S*))\s*""")
KEYS = {
    "Enter": "Send; during a turn, steer it",
    "Alt-Enter": "Queue a message for the next turn",
    "Ctrl-J": "New line; also Shift-Enter, or \\ then Enter",
    "Tab": "Complete a command, a model or a path",
    "@": "Find a file by a few of its letters, and send it",
    "!command": "Run it yourself; the next message takes its output, unless you type !!",
    "Ctrl-V": "Paste a picture; or drag its file here",
    "Ctrl-O": "Show the whole of the last output that was cut",
    "Up, Ctrl-R": "Recall or search earlier messages",
    "Ctrl-G": "Write the message in $EDITOR",
    "Esc, Ctrl-C": "Stop the turn; Ctrl-C twice cancels the run",
    "Shift-Tab": "Switch the mode: ask, accept edits, sandbox, or the agent's own, such as plan",
    "Ctrl-T": "Show the next conversation",
    "Ctrl-D": "Close this conversation; leave, if it is the last",
}

OWN = Registry()  # Each name but help is also in `TERMINAL_ONLY`.
COMMANDS = ChainMap(OWN, front_end.COMMANDS)


class Terminal(FrontEnd):
    """The conversation on screen."""

    commands = COMMANDS

    def __init__(self, tabs: Tabs) -> None:
        self.tabs, self.engine = tabs, tabs.engine

    @property
    def record(self) -> RunRecord:
        return self.tabs.current.record

    @property
    def state(self) -> RunState:
        return self.tabs.current.state

    @property
    def options(self) -> Options:
        return self.tabs.current.options

    @options.setter
    def options(self, options: Options) -> None:
        self.tabs.current.options = options

    def say(self, text: str) -> None:
        self.tabs.current.view.tell(cards.note, text)

    def warn(self, text: str) -> None:
        self.tabs.current.view.tell(cards.warning, text)

    def show_list(self, title: str, items: Sequence[Item]) -> None:
        self.tabs.current.view.tell(partial(_list, title), items)

    def show_changes(self, title: str, changes: Sequence[Change]) -> None:
        self.tabs.current.view.tell(partial(_diffs, title), changes)

    def hand_back(self, text: str) -> None:
        self.tabs.current.handed_back.insert(0, text)

    async def choose(self, title: str, items: Items, current: str = "") -> str | None:
        self.tabs.changed()  # What led up to the question is drawn first.
        return await self.tabs.choose(title, items, current)

    async def models(self, *, fresh: bool = False) -> tuple[list[ModelInfo], list[str]]:
        return await self.tabs.models(fresh=fresh)

    async def post(self, post: Post) -> None:
        self.tabs.current.post(post)

    async def restart(self) -> None:
        run = await self.engine.restart(self.record, replace(self.options, model=self.model))
        await self.tabs.replace(run, self.options, f"New conversation with {run.record.agent}")

    async def switch(
        self,
        launch: Fork | Resume,
        options: Options,
        title: str,
        message: str = "",
        between: Between | None = None,
    ) -> None:
        if options.reload:
            self.tabs.current.saved_files.start_over()
        run = await self.engine.open(launch, options, Opening(message))
        await self.tabs.replace(run, self.options, title, abandon=True, between=between)


def _list(title: str, items: Sequence[Item], width: int) -> list[Row]:
    rows = cards.note(title, width) if title else []
    column = max((len(item.name) for item in items), default=0) + 2
    for item in items:
        name_colour, colour = (AMBER, AMBER) if item.is_warning else (ACCENT, None)
        rows += hang(paint(item.name.ljust(column), name_colour), item.detail, width, colour)
    return rows


def _diffs(title: str, changes: Sequence[Change], width: int) -> list[Row]:
    rows = cards.note(title, width)
    for change in changes:
        body = cards.diff(change.diff, width - 2) if change.diff else []
        if (more := len(body) - _MOST_DIFF_ROWS) > 1:
            body[_MOST_DIFF_ROWS:] = [paint(f"… {more} more lines", GREY)]
        name = hang(paint(f"{change.kind} ", GREY), visible_line(change.name), width, bold=True)
        rows += ["", *name, *(f"  {row}" for row in body)]
    return rows


@OWN.add("List the commands and keys")
async def help_(front: Terminal, text: str) -> None:
    await built_in.help_(front, text)
    if not is_dumb():
        front.show_list("", [Item(key, meaning) for key, meaning in KEYS.items()])


# Starting conversations, and moving between them


async def _agent_choices(front: Terminal, _: str = "") -> list[Item]:
    items = []
    for entry in front.engine.catalog.entries():
        try:
            items.append(Item(entry.name, entry.load().description))
        except WorkshopError as error:
            items.append(Item(entry.name, f"broken: {error}"))
    return items


@OWN.add("Start a conversation with another agent", _agent_choices)
async def agent(front: Terminal, text: str) -> None:
    if started := await _start(front, text):
        run, options = started
        await front.tabs.replace(run, options, f"New conversation with {run.record.agent}")


@OWN.add("Start another conversation beside this one", _agent_choices)
async def open_(front: Terminal, text: str) -> None:
    if started := await _start(front, text):
        front.tabs.add(*started)


async def _start(front: Terminal, text: str) -> tuple[Run, Options] | None:
    """Start a run of the agent that `text` names, or of one from a menu."""
    line = text or await front.choose("Agent", await _agent_choices(front), front.record.agent)
    if not line:
        return None
    names = {entry.name for entry in front.engine.catalog.entries()}
    start, roles, opening = _parse_launch(line, names)
    # The other flags were meant for the first agent.
    options = replace(front.options, roles=roles, store=None, output=None, accepts_edits=False)
    run = await front.engine.open(start, options, opening)
    if warning := warning_for_text(opening.text):
        front.warn(warning)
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


@OWN.add("Show the next conversation, or the one with this number")
async def switch(front: Terminal, which: str) -> None:
    tabs = front.tabs
    if len(tabs.conversations) == 1:
        raise WorkshopError("This is the only conversation; /open AGENT starts another")
    if not which:
        return tabs.show(tabs.after(tabs.current))
    for number, conversation in enumerate(tabs.conversations, 1):
        if which in (str(number), conversation.agent):
            return tabs.show(conversation)
    raise WorkshopError(f"/switch takes a number from 1 to {len(tabs.conversations)}")


@OWN.add("Start a new conversation on a clear screen")
async def clear(front: Terminal, _: str) -> None:
    await front.restart()
    if not is_dumb():
        get_app().renderer.clear()


async def _run_choices(front: Terminal, _: str) -> list[Item]:
    return run_items(front.engine)


@OWN.add("Resume an earlier run", _run_choices)
async def resume(front: Terminal, reference: str | None) -> None:
    tabs, engine, current = front.tabs, front.engine, front.tabs.current
    reference = reference or await choose_run(engine, tabs.choose, but=current.record.id)
    if not reference:
        return
    record = engine.find(reference)
    for conversation in tabs.conversations:
        if conversation.record.id == record.id and not conversation.finished.done():
            if conversation is current:
                raise WorkshopError("That run is the one on screen")
            return tabs.show(conversation)
    options = Options(attended=True, allow=current.options.allow, sandbox=current.options.sandbox)
    run = await engine.open(Resume(record.id), options)
    if not run.is_local:
        current.view.tell(partial(_ending, record.label), await run.finish())
    else:
        await tabs.replace(run, options, f"Resumed {record.agent} {record.label}")


def _ending(label: str, end: RunFinished, width: int) -> list[Row]:
    rows = cards.note(f"Run {label} has {end.status} and takes no more input.", width)
    if end.error:
        return [*rows, "", *cards.error(end.error, width)]
    result = end.result or end.last_reply
    return [*rows, "", *cards.result(result, width)] if result else rows


@OWN.add("List the runs, or those that mention some words")
async def runs(front: Terminal, words: str) -> None:
    if not (found := run_items(front.engine, words)):
        return front.say(f"No run mentions '{words}'." if words else "There are no runs yet.")
    rows = [
        Item(run.value, f"{run.name} · {run.detail.removesuffix(f' · {run.value}')}")
        for run in found[:_MOST_RUNS]
    ]
    front.show_list("", rows)
    more = "`workshop runs` lists them all, and " if len(found) > _MOST_RUNS else ""
    front.say(f"{more}/resume ID resumes one.")


# This machine's files and clipboard


@OWN.add("Send a file with the next message", takes_path=True)
async def attach(front: Terminal, text: str) -> None:
    attachments = front.tabs.current.attachments
    if not text:
        outputs = front.tabs.current.shell_commands.unsent
        front.say("Attachments removed." if attachments or outputs else "Name a file: /attach PATH")
        attachments.clear()
        outputs.clear()
        return
    paths = [os.path.expanduser(path) for path in _paths(text)]
    for path in paths:
        if not is_readable_file(path):
            reason = "is not a file that can be read" if os.path.exists(path) else "does not exist"
            raise WorkshopError(f"{path} {reason}")
    attachments += [path for path in dict.fromkeys(paths) if path not in attachments]
    if is_dumb():
        front.say(f"Attached: {', '.join(Path(path).name for path in attachments)}")


def _paths(text: str) -> list[str]:
    """Read one path as it is typed, or several as a shell or a drag and drop quotes them."""
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    try:
        return shlex.split(text)
    except ValueError:
        return [text]


@OWN.add("Copy the last reply")
async def copy(front: Terminal, _: str) -> None:
    if not (reply := front.tabs.current.view.drawn_reply):
        raise WorkshopError("There is no reply to copy yet")
    front.say(await clipboard.copy(reply))


@OWN.add("Save this conversation as .md or .html", takes_path=True)
async def export(front: Terminal, text: str) -> None:
    from workshop.views import exports

    record = front.engine.find(front.record.id)
    path = Path(os.path.expanduser(text) or f"workshop-{record.id}.md")
    if text and os.path.lexists(path):
        raise WorkshopError(f"{path} exists already; name a new file")
    lines = exports.lines(front.engine, record, exports.format_for(path))
    data = await on_thread(lambda: exports.joined(lines).encode())
    try:
        write_atomically(path, data, 0o600)
    except OSError as error:
        raise WorkshopError(f"Can't write {path}: {error.strerror}; try another path") from None
    front.say(f"Exported to {path}")


# MCP servers

_MCP_ACTIONS = {"restart": "Start it afresh", "login": "Sign in", "logout": "Remove its tokens"}
_NO_SERVERS = "No MCP server is set up. Add an [mcp.NAME] table to workshop.toml, or a .mcp.json."
_NEXT_STEPS = {
    "failed": "/mcp restart {name} tries again",
    "needs sign-in": "/mcp login {name}",
    "waits for trust": "run `workshop trust`, then /new",
}
_starting: dict[str, asyncio.Task[None]] = {}  # by server


async def _mcp_choices(front: Terminal, _: str) -> list[Item]:
    try:
        servers = front.tabs.current.servers
    except WorkshopError:
        return []
    return [
        Item(f"{action} {name}", meaning)
        for action, meaning in _MCP_ACTIONS.items()
        for name, config in servers.configs.items()
        if action == "restart" or config.can_sign_in
    ]


@OWN.add("Show the MCP servers; restart or sign in to one", _mcp_choices)
async def mcp(front: Terminal, text: str) -> None:
    action, _, name = text.partition(" ")
    action, name = action.lower(), name.strip()
    if action and not (action in _MCP_ACTIONS and name):
        raise WorkshopError("Type /mcp, or /mcp restart NAME, /mcp login NAME or /mcp logout NAME")
    servers = front.tabs.current.servers
    if not action:
        rows = [_server(status.name, status.state, status.detail) for status in servers.statuses()]
        return front.show_list("", rows) if rows else front.say(_NO_SERVERS)
    name = servers.named(name)
    if action == "logout":
        had_tokens = await servers.sign_out(name)
        return front.say(f"Signed out of {name}." if had_tokens else f"{name} was not signed in.")

    def show_address(address: str) -> None:
        front.say(sign_in_notice(name, address))
        front.tabs.changed()

    async def start() -> None:
        try:
            if action == "login":
                await servers.sign_in(name, show_address)
            status = await servers.restart(name)
            front.show_list("", [_server(status.name, status.state, status.detail)])
        except WorkshopError as error:
            front.tabs.current.view.tell(cards.error, error.in_shell)
        front.tabs.changed()

    front.say(f"{'Contacting' if action == 'login' else 'Restarting'} {name}…")
    # Typing continues meanwhile, and a second try for a server replaces the first.
    if earlier := _starting.get(name):
        earlier.cancel()
    _starting[name] = asyncio.create_task(start())


def _server(name: str, state: str, detail: str) -> Item:
    summary = detail if state == "ready" else _NEXT_STEPS.get(state, "").format(name=name)
    line = " · ".join(filter(None, [state, summary]))
    return Item(
        name, f"{line}\n{detail}" if state == "failed" else line, is_warning=state in _NEXT_STEPS
    )


# Leaving


@OWN.add("Let the work in hand finish without you, then end")
async def afk(front: Terminal, _: str) -> None:
    tabs = front.tabs
    if all(conversation.finished.done() for conversation in tabs.conversations):
        raise WorkshopError("This run has already ended")
    front.say("Away: the work under way finishes, approvals are refused, and then Workshop ends.")
    for conversation in list(tabs.conversations):
        conversation.stays_open = False
        if conversation.finished.done():
            tabs.close(conversation)
        else:
            conversation.post(Post("end_input"))


@OWN.add("End every conversation and leave")
async def quit_(front: Terminal, _: str) -> None:
    for conversation in list(front.tabs.conversations):
        front.tabs.close(conversation)
