"""A store in a real folder, whose changes land exactly once wherever the process is killed.

A change is prepared as a draft file, and the run records an intent that names the draft. One rename
then both makes the change and uses up the draft. So a resume learns from the draft whether the
change landed, whatever other runs have done to the file since. Each step is on the disk before the
next begins, so the same holds after a power cut.
"""

import contextlib
import errno
import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from workshop import migrations
from workshop.journal import JournalError
from workshop.runtime import file_history
from workshop.runtime.file_history import Content, FileChange
from workshop.runtime.store import Store, check_path, pattern_parts, stars_only
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.util import locks
from workshop.util.files import (
    DRAFT,
    make_lasting_folder,
    new_draft,
    open_privately,
    read_limited,
    real_path,
    sync_folder,
    sync_to_disk,
)
from workshop.util.secrets import Secrets
from workshop.util.text import encoding_of

# An append is too frequent to copy its file. Its draft is renamed to this, and from then on it
# counts as made: whoever next holds the store's lock finishes it.
_PENDING_APPEND = ".workshop-0.tmp"
_OUT_OF_REACH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Intend = Callable[[Json, FileChange | None], None]


class FolderStore(Store):
    def __init__(self, folder: Path, limit: int, secrets: Secrets | None = None) -> None:
        super().__init__(limit, secrets)
        self._folder = folder.resolve()
        self._intent: Json = {}
        self._intend: Intend = lambda intent, change: None
        self._change_ahead: FileChange | None = None

    def recording(self, intend: Intend, intent: Json | None) -> "FolderStore":
        """Describe the next change to `intend` first. `intent` is what a killed process left."""
        self._intend, self._intent = intend, intent or {}
        return self

    @contextlib.contextmanager
    def opened(self, *, to_change: bool) -> Iterator[Self]:
        try:
            if not to_change:
                yield self
                return
            make_lasting_folder(self._folder, 0o700)
            with locks.holding_folder(self._folder):  # Runs in other processes may share it.
                self._finish_pending_append()
                yield self
        except locks.StillLocked as error:
            raise JournalError.from_wait(error) from None
        except OSError as error:
            if error.errno in _DISK_FULL:  # No answer is recorded, so a resume tries again.
                raise JournalError(
                    f"can't write in {self._folder}: {error.strerror}. "
                    "Free some disk space, then resume the run"
                ) from None
            raise WorkshopError(error.strerror or str(error)) from None

    # Reading

    def get(self, path: str) -> Content:
        return read_limited(file, self.limit) if (file := self._locate(path)).is_file() else None

    def length(self, path: str) -> int | None:
        return file.stat().st_size if (file := self._locate(path)).is_file() else None

    def encoding(self, path: str) -> str:
        if not (file := self._locate(path)).is_file():
            return "utf-8"
        with file.open("rb") as opened:  # Its start decides, so an append's time does not grow.
            return encoding_of([opened.read(2**16) + opened.readline(2**16)])

    def is_folder(self, path: str) -> bool:
        return self._locate(path).is_dir()

    def folders_to_make(self, path: str) -> int:
        return file_history.missing_folders(self._locate(path))

    def paths(self, prefix: str) -> Iterable[str]:
        folder = prefix.rpartition("/")[0]
        below = self.glob(f"{folder}/**" if folder else "**")
        return [path for path in below if path.startswith(prefix)]

    def glob(self, pattern: str) -> list[str]:
        reached = {""}  # the paths that the pattern so far matches, each with a leading slash
        for part in pattern_parts(pattern):
            if part == "**":
                reached = self._with_all_below(reached)
            else:
                reached = {f"{at}/{name}" for at in reached for name in self._names(at, part)}
        found = []
        for name in sorted(path[1:] for path in reached):
            with contextlib.suppress(WorkshopError):
                if os.path.isdir(self._locate(name)) == pattern.endswith("/"):
                    found.append(name)
        return found

    def _with_all_below(self, paths: set[str]) -> set[str]:
        found, level = set(paths), paths
        while level := {f"{at}/{name}" for at in level for name in self._names(at, "*")} - found:
            found |= level
        return found

    def _names(self, within: str, part: str) -> list[str]:
        """List the names in a folder that fit `part`. Only a star needs the folder to be read."""
        folder = f"{self._folder}{within}"
        if os.path.islink(folder) or part in ("", ".", ".."):
            return []
        if "*" not in part:
            return [part] if os.path.lexists(f"{folder}/{part}") else []
        try:
            return fnmatch.filter(os.listdir(folder), stars_only(part))
        except OSError:
            return []

    def _locate(self, name: str) -> Path:
        check_path(name)
        path = self._folder / name
        if not real_path(path).is_relative_to(self._folder):
            raise WorkshopError("a link on this path leads out of the store")
        return path

    # Changing

    def has_made(self, args: Json) -> bool:
        """Say whether a killed process made its change. If it did not, remove its draft."""
        if not self._intent.get("draft"):
            return migrations.has_made_store_change(self._intent, args, self._locate)
        draft = self._folder / self._intent["draft"]
        if not DRAFT.fullmatch(draft.name) or not os.path.lexists(draft):
            return True
        if self._intent.get("deletes") and not _is_placeholder(draft):
            draft.unlink()  # This is the deleted file.
            return True
        self._withdraw(draft)
        return False

    def announce(self, change: FileChange) -> None:
        self._change_ahead = change

    def put(self, path: str, content: Content, folders: int = 0) -> None:
        file = self._locate(path)
        if content is not None:
            return self._replace(file.resolve(), content)
        if os.path.lexists(file):
            self._delete(file)
        file_history.put(file, None, folders)

    def delete_folder(self, path: str) -> None:
        folder = self._locate(path)
        if folder.is_symlink():
            self._delete(folder)
        else:
            folder.rmdir()
            sync_folder(folder.parent)

    def append(self, path: str, data: bytes) -> None:
        file = self._locate(path)
        make_lasting_folder(file.parent)
        header, pending = f"{_length_of(file)} {path}\n".encode(), self._folder / _PENDING_APPEND
        with self._intending(new_draft(self._folder), header + data) as draft:
            _rename(draft, pending)
            try:
                _extend(file, data)
            except OSError:
                _rename(pending, draft)
                raise
        _remove(pending)

    def _replace(self, path: Path, data: bytes) -> None:
        """An existing file keeps its mode."""
        make_lasting_folder(path.parent)
        mode = path.stat().st_mode & 0o7777 if path.exists() else None
        with self._intending(new_draft(path.parent), data, mode) as draft:
            _rename(draft, path)

    def _delete(self, path: Path) -> None:
        """Delete a file by renaming it over a draft, so that this too leaves proof."""
        draft = new_draft(path.parent.resolve())
        with self._intending(draft, draft.name.encode(), deletes=True):
            _rename(path, draft)
        _remove(draft)

    def _finish_pending_append(self) -> None:
        pending = self._folder / _PENDING_APPEND
        if not pending.exists():
            return
        if found := re.fullmatch(rb"(\d+) ([^\n]+)\n(.*)", pending.read_bytes(), re.S):
            # A file that has since been put out of reach must not hold up the whole store.
            with contextlib.suppress(WorkshopError, *_OUT_OF_REACH):
                path = self._locate(os.fsdecode(found[2]))
                _extend(path, _missing_part(path, int(found[1]), found[3]))
        _remove(pending)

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
                # A draft lost in a power cut would pass for a change made.
                sync_to_disk(file.fileno())
            sync_folder(draft.parent)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        self._intend({"draft": str(draft.relative_to(self._folder)), **details}, self._change_ahead)
        try:
            yield draft
        except OSError:
            if draft.exists():
                self._withdraw(draft)
            raise

    def _withdraw(self, draft: Path) -> None:
        # This comes first, or the draft's absence would mislead.
        self._intend({"draft": None}, None)
        draft.unlink()


def _rename(old: Path, new: Path) -> None:
    old.replace(new)
    sync_folder(new.parent)


def _remove(path: Path) -> None:
    path.unlink()
    sync_folder(path.parent)


def _length_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _missing_part(path: Path, start: int, data: bytes) -> bytes:
    """Return what is still to be written of an append that began at `start`."""
    if _length_of(path) <= start:
        return data
    with path.open("rb") as file:
        file.seek(start)
        written = file.read(len(data))
    return data.removeprefix(written)


def _extend(path: Path, data: bytes) -> None:
    length = _length_of(path)
    with open(path, "ab", 0, opener=open_privately) as file:
        try:
            while data:
                data = data[file.write(data) :]
            sync_to_disk(file.fileno())
        except OSError:
            file.truncate(length)
            raise
    if not length:
        sync_folder(path.parent)


def _is_placeholder(draft: Path) -> bool:
    name = draft.name.encode()
    return not draft.is_symlink() and _length_of(draft) == len(name) and draft.read_bytes() == name
