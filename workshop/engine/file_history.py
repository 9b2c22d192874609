"""Shows what a run's turns did to its workspace, and undoes it. Every call here blocks."""

import json
import stat
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from workshop.changes import Change, FileRestore, Restored, Version
from workshop.errors import WorkshopError
from workshop.files import write_atomically
from workshop.records import RunRecord
from workshop.runtime.project import Project
from workshop.runtime.snapshots import Snapshot
from workshop.snapshots import restoring
from workshop.snapshots.repository import Repository
from workshop.tools.files import diffs

MOST_DIFFS = 200


class FileHistory:
    def __init__(self, project: Project, record: RunRecord) -> None:
        """Make this on the loop's thread, which the journal belongs to."""
        entries = project.journal.entries(record.id, kind="snapshot")
        self._snapshots = [Snapshot.of(entry) for entry in entries]
        self._repository = Repository(project.config.data, record)
        self._last_restore = project.run_folder(record) / "restore.json"
        self._hide_keys = project.secrets.hide

    @property
    def turns(self) -> list[int]:
        return sorted({it.turn for it in self._snapshots})

    def changes(self, turn: int | None) -> list[Change]:
        starts = [it for it in self._snapshots if turn in (None, it.turn)]
        if not starts:
            return []
        with self._repository.locked():
            turns = self._changes(starts[0].turn, starts[-1].turn)
            found = _joined([change for change, _ in turns])
            return [*map(self._with_diff, found[:MOST_DIFFS]), *found[MOST_DIFFS:]]

    def plan_restore(self, before: int) -> list[FileRestore]:
        if not (turns := [it.turn for it in self._snapshots if it.turn >= before]):
            return []
        with self._repository.locked():
            found = list(self._changes(before, max(turns)))
            doubtful = {change.path for change, is_certain in found if not is_certain}
            return restoring.plan(self._repository, (change for change, _ in found), doubtful)

    def plan_unrestore(self) -> list[FileRestore]:
        try:
            done = msgspec.convert(json.loads(self._last_restore.read_bytes()), list[FileRestore])
        except FileNotFoundError:
            return []
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise WorkshopError(f"can't read {self._last_restore}: {error}") from None
        with self._repository.locked():
            changes = (Change(file.path, file.now, file.wanted) for file in done)
            return restoring.plan(self._repository, changes, set())

    def restore(self, files: Sequence[FileRestore]) -> Restored:
        with self._repository.locked():
            # What undoes the restore is written first, so that it is there even after a crash.
            self._repository.keep([snapshot := self._repository.take()])
            way_back = json.dumps(msgspec.to_builtins(files)).encode()
            write_atomically(self._last_restore, way_back, 0o600)
            return restoring.apply(self._repository, files, snapshot)

    def _changes(self, first: int, last: int) -> Iterator[tuple[Change, bool]]:
        """Yield each change of those turns, and whether it was certainly made during its turn.

        A turn that is under way or was killed has no end, so the next snapshot stands in for it.
        """
        for start, end in zip(self._snapshots, [*self._snapshots[1:], None], strict=True):
            if start.edge == "start" and first <= start.turn <= last:
                until = end.id if end else self._repository.take()
                for change in self._repository.changes(start.id, until):
                    yield change, end is not None and end.edge == "end"

    def _with_diff(self, change: Change) -> Change:
        before, after = change.before, change.after
        diff = diffs.of_versions(change.path, self._content(before), self._content(after))
        if before and after and before.mode != after.mode:
            modes = f"{stat.filemode(before.mode)} to {stat.filemode(after.mode)}"
            diff += f"\\ The mode went from {modes}\n"
        elif not diff and before and after:
            diff = "\\ Only its line ends or its encoding changed\n"
        return replace(change, diff=self._hide_keys(diff))

    def _content(self, version: Version | None) -> bytes:
        data = self._repository.read(version) if version else b""
        return b"(a link to %s)\n" % data if version and version.is_link else data


def _joined(changes: list[Change]) -> list[Change]:
    """Join the changes of each file, except across an edit that the user made between them."""
    joined: list[Change] = []
    for change in sorted(changes, key=lambda it: it.path):
        if joined and (joined[-1].path, joined[-1].after) == (change.path, change.before):
            joined[-1] = replace(joined[-1], after=change.after)
        else:
            joined.append(change)
    return [change for change in joined if change.before != change.after]
