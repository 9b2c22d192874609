"""Reads the instructions that a repository gives to the agents that work in it."""

import os
from pathlib import Path

from workshop.errors import WorkshopError
from workshop.files import read_limited
from workshop.placeholders import is_real
from workshop.text import decode
from workshop.tools.base import ToolError

_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
_MOST_INSTRUCTION_BYTES = 2**20


def instructions(workspace: Path) -> str:
    """Read each folder's file from the repository's root down, or else the workspace's own."""
    workspace = workspace.resolve()
    upward = [workspace, *workspace.parents]
    root = next((folder for folder in upward if is_real(folder / ".git")), workspace)
    texts = []
    for folder in reversed(upward[: upward.index(root) + 1]):
        for path in (folder / name for name in _INSTRUCTION_FILES):
            # A cloned repository could link this name to any file of the user's.
            real = Path(os.path.realpath(path))
            if real.is_file() and real.is_relative_to(root) and real.suffix.lower() == ".md":
                try:
                    text = decode(read_limited(path, _MOST_INSTRUCTION_BYTES))[0].strip()
                except WorkshopError as error:
                    raise ToolError(str(error)) from None
                texts.append(f"From {path.relative_to(root)}:\n\n" + text.replace("\r\n", "\n"))
                break
    return "\n\n".join(texts)
