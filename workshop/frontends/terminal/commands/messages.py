"""The commands that add files to a message, and copy a reply."""

import os
import shlex
from pathlib import Path

from workshop.errors import WorkshopError
from workshop.frontends.terminal import cards, clipboard
from workshop.frontends.terminal.file_index import is_readable_file
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import is_dumb


async def attach(tabs: Tabs, text: str) -> None:
    attachments = tabs.current.attachments
    if not text:
        outputs = tabs.current.own_commands.unsent
        notice = "Attachments removed." if attachments or outputs else "Name a file: /attach PATH"
        tabs.current.view.tell(cards.note, notice)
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
        tabs.current.view.tell(
            cards.note, f"Attached: {', '.join(Path(path).name for path in attachments)}"
        )


def _paths(text: str) -> list[str]:
    """Read one path as it is typed, or several as a shell or a drag and drop quotes them."""
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    try:
        return shlex.split(text)
    except ValueError:
        return [text]


async def copy(tabs: Tabs, _: str) -> None:
    if not (reply := tabs.current.view.drawn_reply):
        raise WorkshopError("There is no reply to copy yet")
    tabs.current.view.tell(cards.note, await clipboard.copy(reply))
