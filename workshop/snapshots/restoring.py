"""Puts files back as a snapshot has them."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from workshop.changes import Change, FileRestore, Restored, Version
from workshop.files import new_draft, open_privately
from workshop.snapshots.repository import Repository


def plan(
    repository: Repository, changes: Iterable[Change], doubtful: set[str]
) -> list[FileRestore]:
    """Plan to take back `changes`, which are in order. `doubtful` paths count as edited."""
    wanted: dict[str, Version | None] = {}
    left_as: dict[str, Version | None] = {}
    edited = set(doubtful)
    for change in changes:
        wanted.setdefault(change.path, change.before)
        if left_as.get(change.path, change.before) != change.before:  # It changed between turns.
            edited.add(change.path)
        left_as[change.path] = change.after
    if not wanted:
        return []
    return [
        FileRestore(path, now, wanted[path], path in edited or now != left_as[path])
        for path, now in sorted(repository.versions(repository.take(), wanted).items())
        if now != wanted[path]
    ]


def apply(repository: Repository, files: Sequence[FileRestore], snapshot: str) -> Restored:
    """Restore files that are still as in the fresh `snapshot`, so that nothing can be lost."""
    current = repository.versions(snapshot, (file.path for file in files))
    restored = Restored([], {})
    # Deleting comes first, since it may clear the way: a folder can have replaced a file.
    for file in sorted(files, key=lambda it: bool(it.wanted)):
        if file.path not in current or current[file.path] != file.now:
            restored.left[file.path] = "it has changed since it was listed"
            continue
        try:
            _restore(repository, file)
            restored.paths.append(file.path)
        except OSError as error:
            restored.left[file.path] = error.strerror or str(error)
    return restored


def _restore(repository: Repository, file: FileRestore) -> None:
    path = repository.workspace / file.path
    if os.path.realpath(path.parent) != str(path.parent):
        raise OSError(errno.ELOOP, "its folder is now a link")
    if not file.wanted:
        path.unlink()
        with contextlib.suppress(OSError):  # The first folder that is not empty ends this.
            for parent in Path(file.path).parents[:-1]:
                (repository.workspace / parent).rmdir()
        return
    if not file.now and os.path.lexists(path):
        path.rmdir()  # Anything but an empty folder is in the way, and stays.
    path.parent.mkdir(parents=True, exist_ok=True)
    _write(path, repository.read(file.wanted), file.wanted)


def _write(path: Path, data: bytes, version: Version) -> None:
    """Replace a file or a link, and set its mode. `write_atomically` would follow the link."""
    draft = new_draft(path.parent)
    try:
        if version.is_link:
            os.symlink(data, draft)
        else:
            with open(draft, "xb", opener=open_privately) as file:
                file.write(data)
            draft.chmod(stat.S_IMODE(version.mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
