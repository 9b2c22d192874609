"""Shows what a run's turns did to files, and puts those files back. Every call here blocks."""

import contextlib
import errno
import json
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import msgspec
from msgspec.structs import replace

from workshop.engine import turn_changes
from workshop.engine.turn_changes import TurnChanges
from workshop.runtime.file_history import Content, Copies, File
from workshop.runtime.project import Project
from workshop.runtime.snapshot_repository import MOST_FILE_BYTES, Repository
from workshop.tools.files import diffs
from workshop.types.changes import (
    AboutFile,
    Change,
    FileRestore,
    Restored,
    RestorePlan,
    Version,
    is_same,
)
from workshop.types.errors import WorkshopError
from workshop.types.records import RunRecord
from workshop.util.files import new_draft, open_privately, read_limited, write_atomically, writing
from workshop.util.git import git

MOST_DIFFS = 200
_CHANGED_MEANWHILE = "it has changed since it was listed"


class Undo:
    def __init__(self, project: Project, record: RunRecord) -> None:
        self._project, self._record = project, record
        self._repository = Repository(project.config.data, record)
        self._copies = Copies(project.config.data, record)
        self._workspace = self._repository.workspace
        self._last_restore = project.run_folder(record) / "restore.json"

    # Showing

    def changes(self, turns: TurnChanges) -> list[Change]:
        joined = (change for own in _by_file(turns.find()) for change in _joined(own))
        found = [change for change in joined if not is_same(change.before, change.after)]
        self._repository.preload(
            version for change in found[:MOST_DIFFS] for version in (change.before, change.after)
        )
        shown = [self._with_diff(change, turns) for change in found[:MOST_DIFFS]]
        lost = [replace(one, diff=f"\\ Not shown: {one.diff}\n") for one in turns.lost.values()]
        return [*shown, *found[MOST_DIFFS:], *lost]

    def _with_diff(self, change: Change, turns: TurnChanges) -> Change:
        def shown(version: Version | None) -> bytes:
            data = self._content(version, turns.content(version)) if version else b""
            return b"(a link to %s)\n" % data if version and version.is_link else data

        before, after = change.before, change.after
        diff = diffs.of_versions(change.path, shown(before), shown(after))
        if before and after and before.mode and after.mode and before.mode != after.mode:
            modes = f"{stat.filemode(before.mode)} to {stat.filemode(after.mode)}"
            diff += f"\\ The mode went from {modes}\n"
        elif not diff and before and after:
            diff = "\\ Only its line ends or its encoding changed\n"
        return replace(change, diff=self._project.secrets.hide(diff))

    # Planning

    def plan(self, turns: TurnChanges) -> RestorePlan:
        changes = turns.find()
        # Without its files a new repository would be a folder with only `.git`, so it stays whole.
        existed = [own[0].path for own in _by_file(changes) if own[0].before]
        new = filter(None, turn_changes.new_repositories(turns))
        whole = tuple(one for one in new if not any(path.startswith(one) for path in existed))
        plan = self._plan([one for one in changes if one.store or not one.path.startswith(whole)])
        files = [
            replace(
                file,
                content=file.wanted and turns.content(file.wanted),
                # No snapshot tells whether a command made the folder into which a file was written.
                folders=None if turns.spans and not os.path.isabs(file.path) else file.folders,
            )
            for file in plan.files
        ]
        own = {one[0].name: one for one in _by_file(changes)}
        files = [self._merged(file, own[file.name], turns) or file for file in files]
        moved = set(_moved_for_good(files, own, turns))
        files = [
            replace(file, is_edited=True, is_moved=True) if file.name in moved else file
            for file in files
        ]
        return RestorePlan(files, [*turn_changes.describe(turns, whole), *plan.irreversible])

    def _merged(
        self, file: FileRestore, changes: list[Change], turns: TurnChanges
    ) -> FileRestore | None:
        """Take only the turns' own lines out of an edited file, if no other edit touches them."""
        now = file.now
        if not (file.is_edited and now and all(change.is_certain for change in changes)):
            return None
        try:
            seen, content = self._look(file)
            mode = now.mode
            for change in reversed(_joined(changes)):
                before, after = change.before, change.after
                if not (before and after) or any(one.is_link for one in (now, before, after)):
                    return None
                old, new = (self._content(one, turns.content(one)) for one in (before, after))
                content = _merge(content or b"", base=new, other=old)
                mode = (before.mode or mode) if mode == after.mode else mode
        except (OSError, WorkshopError):  # The edits overlap, it is binary, or there is no git.
            return None
        if seen != now or (wanted := Version.of(content, mode)) == now:
            return None
        return replace(file, wanted=wanted, content=content, is_edited=False, is_merged=True)

    def plan_unrestore(self) -> RestorePlan:
        try:
            done = msgspec.convert(json.loads(self._last_restore.read_bytes()), list[FileRestore])
        except FileNotFoundError:
            return RestorePlan()
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise WorkshopError(f"can't read {self._last_restore}: {error}") from None
        return self._plan(
            [Change(one.now, one.wanted, path=one.path, store=one.store) for one in done]
        )

    def _plan(self, changes: list[Change]) -> RestorePlan:
        plan = RestorePlan()
        for own in _by_file(changes):
            first, wanted = own[0], own[0].before
            try:
                now, _ = self._look(first)
            except (OSError, WorkshopError) as error:
                plan.irreversible.append(f"{first.name}: {_reason(error)}")
                continue
            if not is_same(now, wanted):
                is_edited = len(_joined(own)) > 1 or not all(change.is_certain for change in own)
                is_edited |= not any(is_same(now, change.after) for change in own)
                file = FileRestore(
                    now, wanted, is_edited, first.folders, path=first.path, store=first.store
                )
                plan.files.append(replace(file, by_command=any(one.by_command for one in own)))
        return plan

    def _look(self, file: AboutFile) -> tuple[Version | None, Content]:
        if file.store:
            key = File(file.store, file.path).store_key
            with self._project.store(self._record, key).opened(to_change=False) as files:
                return Version.of(content := files.get(file.path)), content
        path = self._workspace / file.path
        if not (_is_direct(path) and os.path.lexists(path)):
            return None, None
        if stat.S_ISLNK(mode := path.lstat().st_mode):
            return Version.of(target := os.fsencode(os.readlink(path)), stat.S_IFLNK), target
        content = read_limited(path, MOST_FILE_BYTES) if stat.S_ISREG(mode) else None
        return Version.of(content, mode), content

    # Restoring

    def restore(self, files: Sequence[FileRestore]) -> Restored:
        """Restore the files that are still as they were listed, each after copying it."""
        # What undoes the restore is written first, so that it is there even after a crash.
        way_back = msgspec.to_builtins([replace(file, content=None) for file in files])
        with writing(self._last_restore):
            write_atomically(self._last_restore, json.dumps(way_back).encode(), 0o600)
        self._repository.preload(file.wanted for file in files if file.content is None)
        restored = Restored([], {})
        # Deleting comes first, since it may clear the way: a folder can have replaced a file.
        deleted = [file for file in files if not file.wanted and self._restore(file, restored)]
        for file in sorted(deleted, key=lambda one: -one.path.count("/")):
            self._remove_emptied_folders(file)
        for file in (file for file in files if file.wanted):
            self._restore(file, restored)
        return restored

    def _restore(self, file: FileRestore, restored: Restored) -> bool:
        try:
            now, content = self._look(file)
            if now != file.now:
                raise WorkshopError(_CHANGED_MEANWHILE)
            if now and content is not None:
                self._copies.keep(now.blob, content)
            wanted = self._content(file.wanted, file.content) if file.wanted else None
            if file.store:
                self._put_in_store(file, content, wanted)
            else:
                _put(self._workspace / file.path, wanted, file)
        except (OSError, WorkshopError) as error:
            restored.left[file.name] = _reason(error)
            return False
        restored.paths.append(file.name)
        return True

    def _content(self, version: Version, given: Content) -> bytes:
        content = self._copies.read(version.blob) if given is None else given
        return self._repository.read(version) if content is None else content

    def _put_in_store(self, file: FileRestore, seen: Content, wanted: Content) -> None:
        key = File(file.store, file.path).store_key
        with self._project.store(self._record, key).opened(to_change=True) as files:
            if files.get(file.path) != seen:
                raise WorkshopError(_CHANGED_MEANWHILE)
            files.put(
                file.path, wanted, file.path.count("/") if file.folders is None else file.folders
            )

    def _remove_emptied_folders(self, file: FileRestore) -> None:
        inside = 0 if os.path.isabs(file.path) else file.path.count("/")
        folders = (self._workspace / file.path).parents[
            : inside if file.folders is None else file.folders
        ]
        with contextlib.suppress(OSError):  # The first folder that is not empty ends this.
            for folder in () if file.store else folders:
                if os.path.lexists(folder):
                    folder.rmdir()


def _by_file(changes: list[Change]) -> Iterator[list[Change]]:
    return (list(own) for _, own in groupby(changes, lambda change: (change.store, change.path)))


def _joined(changes: list[Change]) -> list[Change]:
    """Join the changes of one file, except across an edit that someone else made between them.

    A logged change may never have been made, so one can follow from any version before it.
    """
    joined: list[Change] = []
    known: list[Version | None] = []
    for change in changes:
        if any(is_same(change.before, version) for version in reversed(known)):
            joined[-1] = replace(joined[-1], after=change.after)
        else:
            joined.append(change)
            known = [change.before]
        known.append(change.after)
    return joined


def _moved_for_good(
    files: list[FileRestore], changes: dict[str, list[Change]], turns: TurnChanges
) -> Iterator[str]:
    """Name the files that a command moved from a place to which the restore won't return them."""
    every = [change for own in changes.values() for change in own]
    safe = {change.after.blob for change in every if change.after and not change.by_command}
    safe |= {file.wanted.blob for file in files if file.wanted and not file.is_edited}
    edited = (change for file in files if file.is_edited for change in changes[file.name])
    removed = {change.before.blob for change in edited if change.before and not change.after}
    for file in files:
        if file.by_command and not file.is_edited and file.now and file.now.blob not in safe:
            arrived = {change.after.blob for change in changes[file.name] if change.after}
            if arrived & removed or turn_changes.predates_a_move(turns, file.path):
                yield file.name


def _merge(current: bytes, *, base: bytes, other: bytes) -> bytes:
    """Make in `current` the change from `base` to `other`. A conflict raises `GitError`."""
    versions = {"current": current, "base": base, "other": other}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in versions.items():
            Path(folder, name).write_bytes(content)
        return git(Path(folder), "merge-file", "--stdout", *versions)


def _is_direct(path: Path) -> bool:
    return os.path.realpath(path.parent) == str(path.parent)


def _put(path: Path, content: Content, file: FileRestore) -> None:
    """Replace a file or a link, and set its mode. `write_atomically` would follow the link."""
    if not _is_direct(path):
        raise OSError(errno.ELOOP, "its folder is now a link")
    if content is None or not file.wanted:
        return path.unlink()
    if not file.now and os.path.lexists(path):
        path.rmdir()  # Anything but an empty folder is in the way, and stays.
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = file.wanted.mode or (file.now.mode if file.now and not file.now.is_link else 0o600)
    draft = new_draft(path.parent)
    try:
        if file.wanted.is_link:
            os.symlink(content, draft)
        else:
            with open(draft, "xb", opener=open_privately) as opened:
                opened.write(content)
            draft.chmod(stat.S_IMODE(mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
