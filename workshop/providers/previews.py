"""What a coding CLI is about to do to a file, as the operator is shown it."""

import difflib
import os
from pathlib import Path

_LARGEST_DIFFED = 2**20


def diff(name: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def diff_of_writing(path: Path, name: str, content: str) -> str:
    old = ""
    if os.path.isfile(path) and os.access(path, os.R_OK):
        is_large = path.stat().st_size > _LARGEST_DIFFED
        old = "(a large file)" if is_large else path.read_bytes().decode(errors="replace")
    return diff(name, old, content)


def short_path(path: str, folder: Path) -> str:
    return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else path
