"""Changes to a store's files that land exactly once, wherever the process is killed.

A change is prepared as a draft file, and the run records an intent that names the draft. One rename
then both makes the change and uses up the draft. So a resume learns from the draft whether the
change landed, whatever other runs have done to the file since.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from workshop.errors import WorkshopError
from workshop.files import DRAFT, new_draft, open_privately
from workshop.messages import Json

# An append is too frequent to copy its file. Its draft is renamed to this, and from then on it
# counts as made: whoever next holds the store's lock finishes it.
_PENDING_APPEND = ".workshop-0.tmp"
_OUT_OF_REACH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


class Changes:
    """The steps of one request. Its caller holds the store's lock."""

    def __init__(self, folder: Path, intend: Callable[[Json], None]) -> None:
        self._folder, self._intend = folder, intend

    def was_made(self, intent: Json) -> bool:
        """Say whether a killed process made its change. If it did not, remove its draft."""
        if not intent.get("draft"):
            return False
        draft = self._folder / intent["draft"]
        if not DRAFT.fullmatch(draft.name) or not os.path.lexists(draft):
            return True
        if intent.get("deletes") and not _is_placeholder(draft):
            draft.unlink()  # This is the deleted file.
            return True
        self._withdraw(draft)
        return False

    def replace(self, path: Path, data: bytes) -> None:
        """Replace `path`, or what it links to. An existing file keeps its mode."""
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = path.stat().st_mode & 0o7777 if path.exists() else None
        with self._intending(new_draft(path.parent), data, mode) as draft:
            draft.replace(path)

    def delete(self, path: Path) -> None:
        """Delete a file by renaming it over a draft, so that this too leaves proof."""
        draft = new_draft(path.parent.resolve())
        with self._intending(draft, draft.name.encode(), deletes=True):
            path.replace(draft)
        draft.unlink()

    def append(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        start, pending = length_of(path), self._folder / _PENDING_APPEND
        header = f"{start} {path.relative_to(self._folder)}\n".encode()
        with self._intending(new_draft(self._folder), header + data) as draft:
            draft.replace(pending)
            try:
                _extend(path, data)
            except OSError:
                pending.replace(draft)
                raise
        pending.unlink()

    def finish_pending_append(self, locate: Callable[[str], Path]) -> None:
        pending = self._folder / _PENDING_APPEND
        if not pending.exists():
            return
        if found := re.fullmatch(rb"(\d+) ([^\n]+)\n(.*)", pending.read_bytes(), re.S):
            # A file that has since been put out of reach must not hold up the whole store.
            with contextlib.suppress(WorkshopError, *_OUT_OF_REACH):
                path = locate(os.fsdecode(found[2]))
                _extend(path, missing_part(path, int(found[1]), found[3]))
        pending.unlink()

    @contextlib.contextmanager
    def _intending(
        self, draft: Path, data: bytes, mode: int | None = None, **details: bool
    ) -> Iterator[Path]:
        try:
            with open(draft, "xb", opener=open_privately) as file:
                file.write(data)
                file.flush()
                if mode is not None:
                    os.fchmod(file.fileno(), mode)
                os.fsync(file.fileno())  # A draft lost in a power cut would pass for a change made.
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        self._intend({"draft": str(draft.relative_to(self._folder)), **details})
        try:
            yield draft
        except OSError:
            if draft.exists():
                self._withdraw(draft)
            raise

    def _withdraw(self, draft: Path) -> None:
        self._intend({"draft": None})  # This comes first, or the draft's absence would mislead.
        draft.unlink()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def length_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def missing_part(path: Path, start: int, data: bytes) -> bytes:
    """Return what is still to be written of an append that began at `start`."""
    if length_of(path) <= start:
        return data
    with path.open("rb") as file:
        file.seek(start)
        written = file.read(len(data))
    return data.removeprefix(written)


def _extend(path: Path, data: bytes) -> None:
    length = length_of(path)
    with open(path, "ab", 0, opener=open_privately) as file:
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(length)
            raise


def _is_placeholder(draft: Path) -> bool:
    name = draft.name.encode()
    return not draft.is_symlink() and length_of(draft) == len(name) and draft.read_bytes() == name
