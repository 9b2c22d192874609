"""Keeps what a sandboxed command made under a trusted name from counting until it is accepted.

A `Watch` is on disk for as long as its command runs, so any process can finish it after a crash.
"""

import fcntl
import glob
import itertools
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from workshop.util.files import file_digest, real_path, sha256, write_atomically
from workshop.util.git import GitError, GitFailed, git, split

LOADED = (".md", ".lua")

HELD = "was changed by a sandboxed command, and is not loaded until `workshop trust` accepts it"


class Watch(Struct):
    """How things stood when a command began. Paths are bytes, since any name must be stored."""

    missing: list[bytes] = []  # Whatever appears at one of these is moved aside.
    folders: list[bytes] = []  # An agent or a module that changes in these is held.
    digests: dict[bytes, str] = {}
    marked: list[tuple[bytes, str, bytes]] = []  # a repository, a mark, and the files given it

    @classmethod
    def of(cls, protected: Iterable[Path], folders: Iterable[Path], data: Path) -> "Watch":
        # What a running command has made this instant must not pass for the user's own.
        others = {path for _, _, other in _watches(data) for path in other.missing}
        paths = map(bytes, protected)
        missing = [path for path in paths if path in others or not os.path.lexists(path)]
        watch = cls(missing, list(map(bytes, folders)))
        watch.digests = dict(watch._loadable())
        return watch

    def save(self, data: Path) -> tuple[int, Path]:
        """Return a descriptor that locks the record, and the record's path."""
        folder = data / "watches"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock, draft = tempfile.mkstemp(dir=folder)
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(lock, "wb", closefd=False) as file:
            file.write(msgspec.msgpack.encode(self))
        return lock, Path(draft).rename(f"{draft}.watch")

    def move_aside(self) -> list[str]:
        return [move_aside(os.fsdecode(path)) for path in self.missing if os.path.lexists(path)]

    def hold_changes(self, data: Path) -> list[str]:
        notes = []
        for path, digest in self._loadable():
            if (before := self.digests.get(path, "")) == digest:
                continue
            if not (marker := _marker(data, path)).exists():
                write_atomically(marker, before.encode() + b"\n" + path, 0o600)
            if _is_changed(data, path):
                notes.append(f"{os.fsdecode(path)} {HELD}")
        return notes

    def contradicts(self, file: Path, content: bytes) -> bool:
        """Judge what was read, since a running command may have put the old file back since."""
        paths = bytes(file), bytes(real_path(file))
        folders = tuple(folder + b"/" for folder in self.folders if folder not in self.digests)
        if not any(path.startswith(folders) for path in paths):
            return False
        digest = sha256(content)
        return not any(self.digests.get(path, "").endswith(digest) for path in paths)

    def finish(self, data: Path) -> list[str]:
        notes = self.move_aside() + self.hold_changes(data)
        for repository, mark, names in self.marked:
            top = Path(os.fsdecode(repository))
            try:
                # One name that the command has taken out of the index would fail them all.
                tracked = set(git(top, "ls-files", "-z").split(b"\0"))
                left = (name + b"\0" for name in names.split(b"\0")[:-1] if name in tracked)
                unmark = ("update-index", f"--no-{mark}", "-z", "--stdin")
                git(top, *unmark, stdin=b"".join(left))
            except GitError as error:
                listed = ", ".join(split(names))
                notes.append(
                    f"git in {top} still overlooks changes to {listed}; `git update-index "
                    f"--no-{mark} FILE` ends that ({error.message})"
                )
                if isinstance(error, GitFailed) and "index.lock" in error.said:
                    lock, _ = Watch(marked=[(repository, mark, names)]).save(data)
                    os.close(lock)  # The next sweep tries again.
        return notes

    def _loadable(self) -> Iterator[tuple[bytes, str]]:
        for folder in self.folders:
            paths = [folder]
            for parent, folders, files in () if os.path.islink(folder) else os.walk(folder):
                paths += [os.path.join(parent, name) for name in (*folders, *files)]
            for path in paths:
                if os.path.islink(path) or os.fsdecode(path).lower().endswith(LOADED):
                    yield path, _digest(path)


def move_aside(path: str) -> str:
    """Rename what a command has made at a protected path, and say so."""
    names = (f"{path}.unaccepted{number or ''}" for number in itertools.count())
    aside = next(name for name in names if not os.path.lexists(name))
    with suppress(FileNotFoundError):  # Another process has seen it first.
        try:
            os.rename(path, aside)
        except PermissionError:  # The command has closed the folder.
            parent = os.path.dirname(path)
            os.chmod(parent, os.stat(parent).st_mode | stat.S_IRWXU)
            os.rename(path, aside)
    return (
        f"{path} appeared while a sandboxed command ran, and was moved to "
        f"{os.path.basename(aside)}; the user can accept it by renaming it back"
    )


def waiting(workspace: Path) -> list[str]:
    """Remind the user of what has been moved aside, until it is accepted or removed."""
    return [
        f"{workspace / name} appeared while a sandboxed command ran; look it over, "
        "then remove it, or accept it by taking .unaccepted off its name"
        for name in sorted(glob.glob("*.unaccepted", root_dir=workspace, include_hidden=True))
    ]


def sweep(data: Path) -> None:
    """Apply every watch now, and finish those whose process has died."""
    for record, descriptor, watch in _watches(data):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            watch.move_aside()
            watch.hold_changes(data)
        else:
            if record.exists():  # Its own process may have finished it meanwhile.
                watch.finish(data)
                record.unlink()


def _watches(data: Path) -> Iterator[tuple[Path, int, Watch]]:
    for name in glob.glob("watches/*.watch", root_dir=data):
        with suppress(FileNotFoundError, msgspec.DecodeError), open(data / name, "rb") as file:
            yield data / name, file.fileno(), msgspec.msgpack.decode(file.read(), type=Watch)


def is_held(data: Path, file: Path, content: bytes) -> bool:
    """Say whether a command has changed this file, or a link on the way to it."""
    sweep(data)
    named = Path(os.path.abspath(file))
    if any(watch.contradicts(named, content) for _, _, watch in _watches(data)):
        return True
    if not (data / "held").is_dir():
        return False
    places = {real_path(part.parent) / part.name for part in (named, *named.parents)}
    return any(_is_changed(data, bytes(place)) for place in {real_path(file), *places})


def held_in(data: Path, project: Path) -> list[Path]:
    paths = (marker.read_bytes().partition(b"\n")[2] for marker in (data / "held").glob("*.held"))
    files = (Path(os.fsdecode(path)) for path in paths if _is_changed(data, path))
    return sorted(file for file in files if file.is_relative_to(project) and os.path.lexists(file))


def accept(data: Path, file: Path) -> None:
    _marker(data, bytes(file)).unlink(missing_ok=True)


def _marker(data: Path, path: bytes) -> Path:
    """Name the record of a held file. It has the last accepted digest, so an undo frees it."""
    return data / "held" / f"{sha256(path)}.held"


def _is_changed(data: Path, path: bytes) -> bool:
    try:
        accepted = _marker(data, path).read_bytes().partition(b"\n")[0]
    except FileNotFoundError:
        return False
    return accepted.decode() != _digest(path)


def _digest(path: bytes) -> str:
    target = os.fsencode(os.path.realpath(path)).hex() if os.path.islink(path) else ""
    content = file_digest(os.fsdecode(path)) if os.path.isfile(path) else ""
    return target + (content if content is not None else "unreadable")
