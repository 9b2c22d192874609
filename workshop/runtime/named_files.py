"""Finds the workspace files that a command or a Python tool names, since it may read them.

Their versions are recorded with its answer, so that a reload can tell whether they still hold.
"""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from workshop.runtime.file_history import File, version_of
from workshop.runtime.requests import Reach, Request
from workshop.types.records import RunRecord

# These bound what each call costs. Past the last two, a file's size and time stand for its digest.
_MOST_WORDS, _MOST_MOVES, _MOST_MATCHES, _LONGEST_PATH = 200, 3, 1000, 1024
_MOST_HASHED_FILES, _MOST_HASHED_BYTES = 20, 2**20

_CD = r"""\bcd +['"]?([^\s'";&|]+)"""
_WILDCARD = r"[\w/]\*|\*[\w./]|\?.|\[.+\]"
_QUOTED = r"""(?<=['"])[^'"\n]+(?=['"])"""
_BARE = r"""[^\s'"`<>|&;()=]+"""


def words_of(call: Request) -> list[str]:
    """List what may be a path: a command's words, or a Python tool's whole arguments."""
    arguments = call.args.get("arguments")
    values = arguments.values() if isinstance(arguments, dict) else ()
    members = (one for value in values for one in (value if isinstance(value, list) else [value]))
    words: Iterable[str] = (member for member in members if isinstance(member, str))
    if call.reach is Reach.COMMAND:
        text = "\n".join(words)
        found = (islice(re.finditer(form, text), _MOST_WORDS) for form in (_QUOTED, _BARE))
        words = (word[0] for word in chain.from_iterable(found))
    return [word for word in words if 0 < len(word) <= _LONGEST_PATH][: 2 * _MOST_WORDS]


def paths_named(words: Iterable[str], call: Request, folder: Path) -> set[Path]:
    """Take words as paths and patterns, from the call's folder and any to which it changes."""
    command = str(call.args["arguments"]) if call.reach is Reach.COMMAND else ""
    starts = [folder, *(folder / move for move in re.findall(_CD, command)[:_MOST_MOVES])]
    names = (
        (start, name) for word in set(words) for start in starts for name in _meant(word, start)
    )
    paths = {Path(os.path.normpath(start / name)) for start, name in names}
    return {path for path in paths if path.is_relative_to(folder)}


def is_pattern(word: str) -> bool:
    """A lone star is more often arithmetic or SQL, and a question mark the end of a question."""
    return bool(re.fullmatch(r"[\w./*?[\]-]+", word) and re.search(_WILDCARD, word))


def _meant(word: str, start: Path) -> Iterator[str]:
    yield word
    if is_pattern(word):
        yield from islice(glob.iglob(word, root_dir=start), _MOST_MATCHES)


@contextlib.contextmanager
def recording(call: Request, folder: Path, run: RunRecord) -> Iterator[None]:
    """Note the version of each named file that the call leaves alone, and None for the others."""
    words = [*words_of(call), *call.literals]
    before = _stamps(paths_named(words, call, folder))
    try:
        yield
    finally:
        after = _stamps(paths_named(words, call, folder))
        for path in sorted(before | after):
            name = File.in_workspace(path, run).path
            if before.get(path) != after.get(path):
                call.inputs[name] = None
            elif os.path.isfile(path):
                is_hashed = len(after) <= _MOST_HASHED_FILES and _size(path) <= _MOST_HASHED_BYTES
                call.inputs[name] = version_of(path) if is_hashed else after[path]


def version_like(recorded: str, path: Path) -> str | None:
    """Return a file's version in the same form as one that was recorded."""
    return _stamps([path]).get(path) if "@" in recorded else version_of(path)


def _stamps(paths: Iterable[Path]) -> dict[Path, str]:
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()
            is_file = stat.S_ISREG(status.st_mode)
            stamps[path] = f"{status.st_size}@{status.st_mtime_ns}" if is_file else "not a file"
    return stamps


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0
