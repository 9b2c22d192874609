"""The history of a run's changes to files, by which a resume, a reload or an undo takes them back.

Each change is one `change` entry of the log. It holds only the part of the file that differs, so
the history grows with the changes and not with the files.
"""

import contextlib
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from workshop.journal import Entry, Journal
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Request
from workshop.types.errors import WorkshopError
from workshop.types.records import RunRecord
from workshop.util.files import file_digest, sha256, shortened, write_atomically
from workshop.util.text import shared_ends, to_json, well_formed

WORKSPACE, MAIN_STORE = "", "."
MOST_KEPT_BYTES = 8 * 2**20  # Of a larger file that a command changes, only the digest is kept.
_MOST_WRITES_KEPT = 1000
_MOST_HASHED_BYTES = 64 * 2**20

Content = bytes | None  # None stands for no file.


def workspace_key(workspace: str) -> str:
    return sha256(os.fsencode(workspace))[:16]


def snapshots_folder(data: Path, run: RunRecord) -> Path:
    first = [*run.settings.former_workspaces, run.workspace][0]  # A project may have moved.
    return data.absolute() / "snapshots" / workspace_key(first)


class Copies:
    """They are not in the run's own folder, since its tools may read that without approval."""

    def __init__(self, data: Path, run: RunRecord) -> None:
        self._private = snapshots_folder(data, run)
        self._folder = self._private / "copies" / run.id

    def keep(self, digest: str, content: bytes) -> None:
        if not (self._folder / digest).exists():
            self._private.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._folder / digest, zlib.compress(content, 1), 0o600)

    def read(self, digest: str) -> bytes | None:
        try:
            return zlib.decompress((self._folder / digest).read_bytes())
        except (OSError, zlib.error):
            return None

    def inherit(self, parent: "Copies") -> None:
        """Share a parent's copies, so that they outlast it."""
        if parent._folder.exists():
            shutil.copytree(parent._folder, self._folder, copy_function=_link, dirs_exist_ok=True)

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    except OSError:  # Some file systems have no hard links.
        shutil.copy(source, target)


class File(NamedTuple):
    store: str  # WORKSPACE, MAIN_STORE, or the key of a sub-agent's store
    path: str  # One outside the workspace is absolute.

    @classmethod
    def in_workspace(cls, path: Path, run: RunRecord) -> "File":
        return cls(WORKSPACE, well_formed(str(shortened(path, run.workspace))))

    @classmethod
    def in_store(cls, key: str | None, path: str, run: RunRecord) -> "File":
        return cls(MAIN_STORE if key in (None, run.settings.store) else key or "", path)

    @property
    def store_key(self) -> str | None:
        return None if self.store == MAIN_STORE else self.store


class FileChange(Struct, omit_defaults=True):
    """At the offset `at`, the bytes `removed` gave way to `length` others."""

    before: str | None  # the file's digest, or None if there was no file
    after: str | None
    at: int = 0
    length: int = 0
    removed: bytes | None = None  # compressed; None if the change can't be taken back
    added: bytes | None = None  # likewise; only kept for a command's change, or within a turn
    # An append does not read its file, so `after` is the digest of only the added part.
    is_append: bool = False
    is_update: bool = False
    by_command: bool = False
    folders: int = 0  # how many of the folders above the file were made for it
    mode: int = 0  # of the file that a write replaced
    file: File = File(WORKSPACE, "")
    turn: int = 0  # how many messages the run had taken
    clock: int = msgspec.field(default_factory=time.time_ns)  # It orders the changes of a batch.
    seq: int = 0  # of its entry

    @classmethod
    def between(
        cls, old: Content, new: Content, hide: Callable[[str], str], *, both_ways: bool = False
    ) -> "FileChange":
        """Describe a change. If it touched a key, which no log may hold, it has no way back."""
        before, after = old or b"", new or b""
        start, tail = shared_ends(before, after)
        removed = _packed(before, start, len(before) - tail, hide)
        added = _packed(after, start, len(after) - tail, hide) if both_ways else None
        length = len(after) - tail - start
        return cls(digest(old), digest(new), start, length, removed, added)

    @classmethod
    def appending(cls, length: int | None, data: bytes) -> "FileChange":
        before = None if length is None else ""
        return cls(before, digest(data), length or 0, len(data), b"", is_append=True)

    @classmethod
    def of(cls, entry: Entry) -> "FileChange":
        try:
            change = msgspec.json.decode(entry.body, type=cls)
        except msgspec.MsgspecError:
            raise WorkshopError(f"entry {entry.seq} of this run is damaged") from None
        change.seq = entry.seq
        return change

    def as_body(self) -> str:
        return to_json(msgspec.to_builtins(self))

    def has_left(self, content: bytearray | Content) -> bool:
        if not self.is_append or content is None:
            return digest(content) == self.after
        return len(content) == self.at + self.length and digest(content[self.at :]) == self.after

    def has_found(self, content: bytearray | Content) -> bool:
        if not self.is_append or content is None or self.before is None:
            return digest(content) == self.before
        return len(content) == self.at

    @property
    def can_be_applied(self) -> bool:
        return self.added is not None and self.removed is not None

    def applied_to(self, content: Content) -> Content:
        assert self.added is not None and self.removed is not None
        old, end = content or b"", self.at + len(_unpacked(self.removed))
        return None if self.after is None else old[: self.at] + _unpacked(self.added) + old[end:]


class CantTakeBack(WorkshopError):
    """Someone else has changed the file, or its history has no way back."""


def without(changes: Sequence[FileChange], content: Content) -> Content:
    """Return what a file held before these changes of it, which are in the order they were made.

    A change may have been recorded and never made, or been taken back already, so one that does
    not fit is passed over. The first must fit, or the file has a change that is not among them.
    """
    held = None if content is None else bytearray(content)
    for change in reversed(changes):
        if change.has_left(held):
            if change.removed is None:
                raise CantTakeBack("its earlier content was not kept")
            held = held or bytearray()
            held[change.at : change.at + change.length] = _unpacked(change.removed)
            held = None if change.before is None else held
    if changes and not changes[0].has_found(held):
        raise CantTakeBack("it has been changed since")
    return None if held is None else bytes(held)


class KeptContents:
    """Rebuilds what workspace files held in a run's turns, whatever they hold now."""

    def __init__(self, changes: Sequence[FileChange], copies: Copies) -> None:
        self._copies = copies
        # Of the changes that lead to one content, a file's creation wins, or else the earliest.
        ranked = sorted(filter(_leads_on, reversed(changes)), key=lambda one: one.before is None)
        self._made_by = {change.after: change for change in ranked}
        self._latest: tuple[str | None, Content] = None, None  # The next is often made from it.

    def read(self, wanted: str | None) -> Content:
        source, later = wanted, list[FileChange]()
        while (content := self._whole(source)) is None and source:
            if source not in self._made_by or len(later) > len(self._made_by):
                raise CantTakeBack("its earlier content was not kept")
            later.append(self._made_by[source])
            source = later[-1].before
        for change in reversed(later):
            content = change.applied_to(content)
        self._latest = wanted, content
        return content

    def _whole(self, name: str | None) -> Content:
        if name == self._latest[0]:
            return self._latest[1]
        return self._copies.read(name) if name else None


def _leads_on(change: FileChange) -> bool:
    """Say whether the content after a change can be rebuilt, since that before it can."""
    return bool(change.turn) and change.can_be_applied


def live_changes(journal: Journal, run: str) -> list[FileChange]:
    """List the run's changes that have not been taken back, the oldest first."""
    return [FileChange.of(entry) for entry in journal.entries(run, kind="change")]


def by_file(changes: Iterable[FileChange]) -> dict[File, list[FileChange]]:
    grouped: dict[File, list[FileChange]] = {}
    for change in changes:
        grouped.setdefault(change.file, []).append(change)
    return grouped


def digest(content: bytearray | Content) -> str | None:
    return None if content is None else sha256(content)[:16]


def content_of(path: Path) -> Content:
    return path.read_bytes() if os.path.isfile(path) else None


def version_of(path: Path) -> str | None:
    """Return a file's digest. For a very large file, its size and time stand in."""
    if not os.path.isfile(path):
        return None
    if (status := path.stat()).st_size > _MOST_HASHED_BYTES:
        return f"{status.st_size}@{status.st_mtime_ns}"
    return (file_digest(path) or "unreadable")[:16]


def put(path: Path, content: Content, folders: int = 0) -> None:
    """Give a file this content. If that is none, `folders` above it go too, if they are empty."""
    if content is not None:
        return write_atomically(path, content)
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for folder in path.parents[:folders]:
            folder.rmdir()


def missing_folders(path: Path) -> int:
    return next(count for count, folder in enumerate(path.parents) if os.path.lexists(folder))


class _Known(NamedTuple):
    stamp: tuple[int, ...] | None
    version: str | None
    content: Content
    is_whole: bool  # `content` is the file's.


class FileRecorder:
    """Records what a run's requests do to files, and which versions of them they saw."""

    def __init__(
        self,
        recorder: Recorder,
        journal: Journal,
        hide: Callable[[str], str],
        copies: Copies,
        written: dict[Path, tuple[int, ...] | None],
    ) -> None:
        """The runs of one process share `written`: the stamps of files that no command changed."""
        self._written = written
        self.current_turn: Callable[[], int] = lambda: 0
        self._recorder, self._journal, self.hide = recorder, journal, hide
        self._copies = copies
        self._is_written: dict[str, bool] = {}  # for each workspace file that the run has used
        self._read_until = 0
        self._known: dict[str, _Known] = {}
        self._commands: list[Request] = []  # that are under way

    def label(self, change: FileChange, file: File) -> FileChange:
        change.file, change.turn = file, self.current_turn()
        return change

    def record(self, request: Request, file: File, change: FileChange) -> None:
        body = self.label(change, file).as_body()
        request.changes.append(self._recorder.add("change", body, request.id, request.task).seq)
        if file.store == WORKSPACE:
            request.files[file.path] = change.after

    def record_write(self, request: Request, path: Path, old: Content, new: Content) -> None:
        change = FileChange.between(old, new, self.hide, both_ways=bool(self.current_turn()))
        change.folders = missing_folders(path)
        with contextlib.suppress(OSError):
            change.mode = path.stat().st_mode
        self._keep_for_undo(change, old, new)
        self.record(request, file := File.in_workspace(path, self._recorder.run), change)
        self._known.pop(file.path, None)

    def _keep_for_undo(self, change: FileChange, old: Content, new: Content) -> None:
        """Copy what the log can't lead to, as a file's first content. Turn 0 is never undone."""
        if not self.current_turn():
            return
        with contextlib.suppress(OSError):  # An undo will then name the file.
            if change.before and old is not None and change.before not in self._rebuildable:
                self._copies.keep(change.before, old)
            if change.after and new is not None and not change.can_be_applied:
                self._copies.keep(change.after, new)
            self._rebuildable.add(change.after)

    @cached_property
    def _rebuildable(self) -> set[str | None]:
        standing = live_changes(self._journal, self._recorder.run.id)
        return {change.after for change in standing if _leads_on(change)}

    @contextlib.contextmanager
    def writing(self, request: Request, path: Path, planned: Content) -> Iterator[None]:
        """Record the write again if it turns out otherwise, as an edit beside another does."""
        old = content_of(path)
        try:
            yield
        finally:
            name = File.in_workspace(path, self._recorder.run).path
            if (new := content_of(path)) not in (planned, old):
                self.record_write(request, path, old, new)
            request.files[name], self._written[path] = digest(new), self._stamp(name)
            if len(self._written) > _MOST_WRITES_KEPT:
                del self._written[next(iter(self._written))]
            self._is_written[name] = True
            self._known[name] = self._look(name)

    @contextlib.contextmanager
    def watching(self, request: Request) -> Iterator[None]:
        """Record what a command does to the files that the run has used.

        Any other difference that a later attempt finds in them is then someone else's edit.
        """
        self._find_used_files()
        for name in self._is_written:
            known = self._known.get(name)
            if not known or (not self._commands and known.stamp != self._stamp(name)):
                self._known[name] = self._look(name)
        self._commands.append(request)
        try:
            yield
        finally:
            self._commands.remove(request)
            for name, known in list(self._known.items()):
                if known.stamp != self._stamp(name) and not self._is_anothers(name, request):
                    self._record_difference(request, name, known)

    def _is_anothers(self, name: str, request: Request) -> bool:
        """Of commands that run at once, the one that names a file is taken to have changed it."""

        def names_it(command: Request) -> bool:
            return os.path.basename(name) in to_json(command.args)

        return any(map(names_it, self._commands)) and not names_it(request)

    def _record_difference(self, request: Request, name: str, old: _Known) -> None:
        new = self._known[name] = self._look(name)
        path = Path(self._recorder.run.workspace, name)
        if new.version == old.version or (new.stamp and self._written.get(path) == new.stamp):
            return
        change = FileChange(old.version, new.version)
        if old.is_whole and new.is_whole:
            change = FileChange.between(old.content, new.content, self.hide, both_ways=True)
            change.removed = None if change.added is None else change.removed
            self._keep_for_undo(change, old.content, new.content)
        change.by_command = True
        self.record(request, File(WORKSPACE, name), change)

    def _find_used_files(self) -> None:
        run = self._recorder.run.id
        for entry in self._journal.entries(run, after=self._read_until, kind="answer"):
            self._read_until = entry.seq
            data = entry.data() if '"files":' in entry.body else {}
            for name in data.get("files", ()):
                is_written = self._is_written.get(name) or data.get("wrote", False)
                if is_written != self._is_written.get(name):
                    self._is_written[name] = is_written
                    self._known.pop(name, None)

    def _stamp(self, name: str) -> tuple[int, ...] | None:
        try:
            status = os.stat(os.path.join(self._recorder.run.workspace, name))
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def _look(self, name: str) -> _Known:
        path, stamp = Path(self._recorder.run.workspace, name), self._stamp(name)
        with contextlib.suppress(OSError):
            if self._is_written[name] and (not stamp or stamp[1] <= MOST_KEPT_BYTES):
                return _Known(stamp, digest(content := content_of(path)), content, True)
        return _Known(stamp, version_of(path), None, False)


def _packed(content: bytes, start: int, end: int, hide: Callable[[str], str]) -> bytes | None:
    """Compress a part of a file, unless its lines hold a key, of which it might have a piece."""
    line_end = content.find(b"\n", end)
    lines = content[content.rfind(b"\n", 0, start) + 1 : line_end if line_end >= 0 else None]
    text, data = lines.decode(errors="replace"), content[start:end]
    return (data and zlib.compress(data, 1)) if hide(text) == text else None


def _unpacked(data: bytes) -> bytes:
    return data and zlib.decompress(data)
