"""The one registry of slash commands, and how a line is told from a message.

`built_in` has the commands, and `front_end` has what each front end supplies for them.
"""

import os
import re

from workshop.frontends.commands import built_in as built_in  # It fills the registry.
from workshop.frontends.commands.front_end import (
    TERMINAL_ONLY,
    FrontEnd,
    agents_commands,
    is_built_in,
)
from workshop.types.errors import WorkshopError, did_you_mean
from workshop.types.options import Post

# A line such as "/etc/hosts is wrong" is a message.
_COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)
AS_TEXT = "To send it as text, put a space first."


def parse(line: str, front: FrontEnd) -> tuple[str, str] | None:
    """Split a command into its name as typed and the text after it. A message gives None."""
    if not (command := _COMMAND.fullmatch(line.rstrip())):
        return None
    typed, text = command.groups("")
    is_known = any(name.startswith(typed) for name in front.descriptions())
    if text and not is_known and os.path.exists(f"/{typed}"):  # as in "/tmp is full"
        return None
    return typed, text


async def run(typed: str, text: str, front: FrontEnd) -> Post | None:
    """Run a built-in command, or else return the post that has the agent run its own."""
    name = _resolve(typed, front)
    if name in agents_commands(front.state):
        return Post("command", text, name)
    await front.commands[name].run(front, text)
    return None


def _resolve(typed: str, front: FrontEnd) -> str:
    """Return the name of the one command that is, or begins with, what was typed."""
    known, wanted = front.descriptions(), typed.lower()
    offered = dict.fromkeys([*known, *sorted(TERMINAL_ONLY)])
    exact = [name for name in offered if name.lower() == wanted]
    matches = exact or [name for name in known if name.lower().startswith(wanted)]
    if wanted == "exit" and not matches:
        matches = ["quit"]
    if len(matches) != 1:
        advice = did_you_mean(typed, matches or known) or "; /help lists them."
        raise WorkshopError(f"There is no command /{typed}{advice} {AS_TEXT}")
    if matches[0] not in known:
        raise WorkshopError(
            f"/{matches[0]} works only in the terminal; /help lists what works here"
        )
    return matches[0]


def built_in_name(line: str) -> str | None:
    """Return the built-in command that a line names in full, if any."""
    command = _COMMAND.fullmatch(line.rstrip())
    return command[1].lower() if command and is_built_in(command[1]) else None


def warning_for_text(text: str) -> str | None:
    """Warn of a TEXT or a piped line that looks like a command, as only /compact is one there."""
    command = _COMMAND.fullmatch(text.rstrip())
    if not command or command[1] == "compact" or os.path.exists(f"/{command[1]}"):
        return None
    return f"/{command[1]} is sent as text; a command works only when typed at the chat's prompt"
