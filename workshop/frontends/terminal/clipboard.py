"""Putting text on the user's clipboard."""

import asyncio
import base64
import os
import shutil
import subprocess
import sys

from workshop.errors import WorkshopError
from workshop.frontends.terminal.theme import is_dumb
from workshop.text import printable

# Each program, and the variable that shows it has a desktop to talk to.
_PROGRAMS = (
    (("pbcopy",), "HOME"),
    (("wl-copy",), "WAYLAND_DISPLAY"),
    (("xclip", "-selection", "clipboard"), "DISPLAY"),
    (("xsel", "--clipboard", "--input"), "DISPLAY"),
)


async def copy(text: str) -> str:
    """Copy `text`, and return what to tell the user."""
    data = printable(text).encode()  # it may well be pasted into a terminal
    # Over SSH, the clipboard that the user means is the terminal's.
    if "SSH_TTY" not in os.environ and await asyncio.to_thread(_through_program, data):
        return "Copied the last reply."
    if is_dumb():
        raise WorkshopError("No clipboard was found; install wl-copy, xclip or xsel")
    sys.stdout.write(f"\x1b]52;c;{base64.b64encode(data).decode()}\x07")
    sys.stdout.flush()
    return "Sent the last reply to the terminal's clipboard."


def _through_program(data: bytes) -> bool:
    quiet = subprocess.DEVNULL
    for command, variable in _PROGRAMS:
        if os.environ.get(variable) and shutil.which(command[0]):
            try:
                subprocess.run(
                    command, input=data, stdout=quiet, stderr=quiet, timeout=3, check=True
                )
            except (OSError, subprocess.SubprocessError):
                continue
            return True
    return False
