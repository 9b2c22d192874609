"""The slash commands that every agent has.

To add one, write a function that takes the tabs and the text after the command's name, and give
it a row in `COMMANDS`. Help and completion follow from the row. A `WorkshopError` that the
function raises is shown to the user.
"""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from workshop.frontends.terminal.commands import (
    agents,
    files,
    keeping,
    leaving,
    messages,
    models,
    permissions,
    rewinding,
    servers,
)
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import ACCENT, GREY, Row, hang, is_dumb, paint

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
    "Shift-Tab": "Show the next conversation",
    "Ctrl-D": "Close this conversation; leave, if it is the last",
}


class Command(Struct, frozen=True):
    run: Callable[[Tabs, str], Awaitable[None]]
    description: str
    choices: Callable[[Tabs], Awaitable[list[Item]]] | None = None  # offered as its argument
    takes_path: bool = False  # files are offered as its argument
    endings: Callable[[Tabs, str], list[Item]] | None = None  # offered for what has been typed


def descriptions(tabs: Tabs) -> dict[str, str]:
    """Return what each command does, by name. The agent's own replace built-in ones."""
    built_in = {name: command.description for name, command in COMMANDS.items()}
    return built_in | tabs.current.state.commands


async def _help(tabs: Tabs, _: str) -> None:
    commands = {f"/{name}": meaning for name, meaning in descriptions(tabs).items()}
    tables = [commands] if is_dumb() else [commands, KEYS]
    tabs.current.view.tell(_tables, tables)


def _tables(tables: list[dict[str, str]], width: int) -> list[Row]:
    column = max(len(name) for table in tables for name in table) + 2
    rows = []
    for table in tables:
        rows.append("")
        for name, meaning in table.items():
            rows += hang(paint(name.ljust(column), ACCENT), meaning, width, GREY)
    return rows[1:]


COMMANDS = {
    "model": Command(
        models.select,
        "Choose the model for the next turn, or its effort",
        models.choices,
        endings=models.efforts,
    ),
    "agent": Command(
        agents.start_instead, "Start a conversation with another agent", agents.choices
    ),
    "open": Command(
        agents.start_beside, "Start another conversation beside this one", agents.choices
    ),
    "switch": Command(agents.switch, "Show the next conversation, or the one with this number"),
    "new": Command(agents.restart, "Start a new conversation"),
    "clear": Command(agents.clear, "Start a new conversation on a clear screen"),
    "reload": Command(
        agents.reload, "Go on with the agent's edited file, keeping the conversation"
    ),
    "undo": Command(rewinding.undo, "Take back the last message, to edit it"),
    "retry": Command(rewinding.retry, "Send the last message again"),
    "fork": Command(rewinding.fork, "Branch off before an earlier message"),
    "diff": Command(files.diff, "Show what a turn changed in the files", files.diff_choices),
    "unrestore": Command(files.unrestore, "Take back the last restore of files"),
    "resume": Command(rewinding.resume, "Go on with an earlier run", rewinding.run_choices),
    "runs": Command(rewinding.runs, "List the runs, or those that mention some words"),
    "attach": Command(messages.attach, "Send a file with the next message", takes_path=True),
    "copy": Command(messages.copy, "Copy the last reply"),
    "mcp": Command(
        servers.command, "Show the MCP servers; restart or sign in to one", servers.choices
    ),
    "name": Command(keeping.name, "Name this run, to find and resume it by"),
    "export": Command(keeping.export, "Save this conversation as .md or .html", takes_path=True),
    "permissions": Command(
        permissions.manage, "List what is allowed, or revoke it", permissions.choices
    ),
    "afk": Command(leaving.finish_unattended, "Let the work in hand finish without you, then end"),
    "help": Command(_help, "List the commands and keys"),
    "quit": Command(leaving.close_all, "End every conversation and leave"),
}
