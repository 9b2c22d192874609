"""Works out what some turns of a run did to files, and what a restore can't take back.

The log has the changes of `write`, `edit` and the store. Those of commands lie between the two
snapshots of a pair.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from workshop.journal import Journal
from workshop.runtime import file_history
from workshop.runtime.file_history import CantTakeBack, Content, Copies, FileChange, digest
from workshop.runtime.project import Project
from workshop.runtime.snapshot_repository import MOST_SECONDS, TICK_SECONDS, GitState, Repository
from workshop.runtime.snapshots import Snapshot
from workshop.types.changes import Change, Version, is_same
from workshop.types.errors import WorkshopError
from workshop.types.records import RunRecord
from workshop.util.files import shortened

# Nearly every run of the tests changes these, and nobody wants them back.
_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
_MOVE = re.compile(r"\b(mv|move|rename)\b")


class Pair(NamedTuple):
    start: Snapshot
    end: Snapshot | None  # If a kill left it open, the next start stands in, or else the present.

    @property
    def is_certain(self) -> bool:
        return bool(self.end and self.end.edge == "end" and not self.start.is_job)

    @property
    def end_time(self) -> float:
        return self.end.time if self.end else time.time()

    def holds(self, seq: int) -> bool:
        return self.start.seq < seq and (not self.end or seq < self.end.seq)

    def names(self, path: str) -> bool:
        word = rf"(?<![\w.-]){re.escape(os.path.basename(path))}(?![\w.-])"
        return bool(self.end and re.search(word, self.end.calls))


def changing_turns(journal: Journal, run: RunRecord) -> list[int]:
    turns = {pair.start.turn for pair in _pairs(journal, run)}
    return sorted(turns.union(change.turn for change in _undoable(journal, run)))


def _pairs(journal: Journal, run: RunRecord) -> list[Pair]:
    snapshots = [*map(Snapshot.of, journal.entries(run.id, kind="snapshot")), None]
    return [Pair(one, after) for one, after in pairwise(snapshots) if one and one.edge == "start"]


def _undoable(journal: Journal, run: RunRecord) -> list[FileChange]:
    """Leave out a `store: run`, since a fork has its own, as it was at that point."""

    def is_the_runs_own(file: file_history.File) -> bool:
        return bool(file.store) and (file.store_key or run.settings.store).startswith("run/")

    standing = file_history.live_changes(journal, run.id)
    return [change for change in standing if change.turn and not is_the_runs_own(change.file)]


class TurnChanges:
    def __init__(self, project: Project, run: RunRecord, first: int, last: int | None = None):
        """Make this on the loop's thread, which the journal belongs to. Its methods block."""
        self.repository = Repository(project.config.data, run)
        self.spans: list[tuple[Pair, str]] = []  # each pair, with the snapshot that ends it
        self.written: set[str] = set()  # the paths that any run's `write` or `edit` changed
        self.lost: dict[str, Change] = {}  # by name; each `diff` says why it has no way back
        self.unseen: str | None = None  # why what some commands changed is not known
        self._project, self._run = project, run
        self._turns = range(first, last + 1 if last else 2**63)
        self._logged, pairs = _undoable(project.journal, run), _pairs(project.journal, run)
        self._pairs = [pair for pair in pairs if pair.start.turn in self._turns]
        self._kept = file_history.KeptContents(self._logged, Copies(project.config.data, run))
        self._digests: dict[str, str | None] = {}  # of the blobs that the log leads to
        self._stored: dict[str, Content] = {}  # by blob
        self._others_writes: dict[str, list[FileChange]] = {}
        self._others_pairs: list[Pair] = []
        if self._pairs:
            self._read_other_runs({(pair.start.time, pair.start.id) for pair in pairs})

    def _read_other_runs(self, own_starts: set[tuple[float, str]]) -> None:
        """Find what they did in this folder meanwhile. A fork has copies of this run's entries."""
        journal, since = self._project.journal, self._pairs[0].start.time
        own_clocks = {change.clock for change in self._logged}
        here = self._run.workspace
        live = [run for run in journal.runs(status="running") if run.workspace == here]
        others = {run.id: run for run in (*live, *journal.runs(workspace=here, since=since))}
        others.pop(self._run.id, None)
        for other in others.values():
            for change in file_history.live_changes(journal, other.id):
                if not (change.file.store or change.by_command or change.clock in own_clocks):
                    self._others_writes.setdefault(self._path_of(change), []).append(change)
            for pair in _pairs(journal, other):
                is_running = not (pair.end or pair.start.is_job) and other.status == "running"
                is_inherited = (pair.start.time, pair.start.id) in own_starts
                if (pair.is_certain or is_running) and not is_inherited:
                    self._others_pairs.append(pair)

    def find(self) -> list[Change]:
        """List the changes by file, and those of each file in their order. Call it once."""
        found: dict[str, dict[int, Change]] = {}  # by name, and then by seq
        for file, logged in file_history.by_file(self._logged).items():
            own = [change for change in logged if change.turn in self._turns]
            path = file.path if file.store else self._path_of(logged[0])
            if not own or Path(path).is_relative_to(self._project.worktrees_folder(self._run)):
                continue
            lost = Change(Version("", 0), Version("", 0), path=path, store=file.store)
            try:
                found[lost.name] = self._in_store(own, logged) if file.store else self._written(own)
            except WorkshopError as error:
                self.lost[lost.name] = replace(lost, diff=str(error))
        self.written = {*found, *self._others_writes} - {name for name in found if not found[name]}
        for pair in self._pairs:
            try:
                self._add_commands(pair, found)
            except WorkshopError as error:
                self.unseen = str(error)
        return [found[name][seq] for name in sorted(found) for seq in sorted(found[name])]

    def content(self, version: Version) -> bytes | None:
        """Return a version's bytes, unless it takes a snapshot to have them."""
        if version.blob in self._digests:
            return self._kept.read(self._digests[version.blob])
        return self._stored.get(version.blob)

    def _path_of(self, change: FileChange) -> str:
        return str(shortened(Path(change.file.path), self.repository.workspace))

    def _written(self, own: Sequence[FileChange]) -> dict[int, Change]:
        def version(kept: str | None, mode: int) -> Version | None:
            if found := Version.of(self._kept.read(kept), mode):
                self._digests[found.blob] = kept
            return found

        path, changes = self._path_of(own[0]), {}
        for change in own:
            # A command's change is logged too, which serves for a file that no snapshot has.
            others = (other.after for other in self._others_writes.get(path, ()))
            if change.by_command and change.after in others:
                continue
            try:
                was, now = version(change.before, change.mode), version(change.after, change.mode)
            except CantTakeBack:
                if change.by_command:
                    continue
                raise
            changes[change.seq] = Change(
                was, now, folders=change.folders, by_command=change.by_command, path=path
            )
        return changes

    def _in_store(self, own: Sequence[FileChange], logged: list[FileChange]) -> dict[int, Change]:
        file = own[0].file
        with self._project.store(self._run, file.store_key).opened(to_change=False) as files:
            now = files.get(file.path)
        later = [change for change in logged if change.seq > own[-1].seq]
        contents = _without([*own, *later], now), _without(later, now)
        was, left_as = versions = [Version.of(content) for content in contents]
        self._stored |= {
            one.blob: data for one, data in zip(versions, contents, strict=True) if one
        }
        change = Change(was, left_as, folders=own[0].folders, path=file.path, store=file.store)
        return {own[0].seq: change}

    def _add_commands(self, pair: Pair, found: dict[str, dict[int, Change]]) -> None:
        """Add what differs across a pair, in place of the logged changes that it includes."""
        until = pair.end.id if pair.end else pair.start.id and self.repository.take()
        if not (pair.start.id and until):
            raise WorkshopError("no snapshot could be taken")
        self.repository.notes(until)  # It raises if the snapshots are not on this machine.
        changes = self.repository.changes(pair.start.id, until)
        self.spans.append((pair, until))
        rivals = self._rivals(pair, until) if changes else []
        by_commands = {change.seq for change in self._logged if change.by_command}
        for change in changes:
            known = found.setdefault(change.path, {})
            inner = {seq: known.pop(seq) for seq in list(known) if pair.holds(seq)}
            writes = [(seq, one) for seq, one in inner.items() if seq not in by_commands]
            is_explained = any(is_same(one.after, change.after) for _, one in writes)
            if is_explained and is_same(writes[0][1].before, change.before):
                known.update(writes)
                continue
            # A write of another task may have landed just after the closing snapshot.
            late = [seq for seq, one in writes if is_same(one.before, change.after)]
            known.update((seq, one) for seq, one in writes if late and seq >= late[-1])
            beside = [other for other, paths in rivals if change.path in paths]
            if (is_own := self._is_own(change, pair, beside)) is not False:
                is_certain = pair.is_certain and bool(is_own)
                known[pair.start.seq] = replace(change, is_certain=is_certain, by_command=True)

    def _rivals(self, pair: Pair, until: str) -> list[tuple[Pair, set[str]]]:
        """List other runs' commands that ran at the same time, each with the paths it changed."""
        rivals = []
        for other in self._others_pairs:
            if other.start.time < pair.end_time and pair.start.time < other.end_time:
                with contextlib.suppress(WorkshopError):  # It has no snapshots on this machine.
                    ends = other.start.id, other.end.id if other.end else until
                    rivals.append((other, {one.path for one in self.repository.changes(*ends)}))
        return rivals

    def _is_own(self, change: Change, pair: Pair, beside: list[Pair]) -> bool | None:
        """Say whether this run made a change and not another run, or None if that is in doubt."""
        others = sorted(self._others_writes.get(change.path, ()), key=lambda one: one.clock)
        if writes := [one for one in others if pair.start.time < one.clock / 1e9 < pair.end_time]:
            versions = change.before, change.after
            ends = [digest(self.repository.read(one)) if one else None for one in versions]
            return False if ends == [writes[0].before, writes[-1].after] else None
        if not beside:
            return True
        is_named = pair.names(change.path)
        return is_named if is_named != any(other.names(change.path) for other in beside) else None


def _without(changes: Sequence[FileChange], content: Content) -> Content:
    """Take a run's changes out of a store's file. What others have appended since then stays."""
    with contextlib.suppress(CantTakeBack):
        return file_history.without(changes, content)
    for change in reversed(changes):
        end = change.at + change.length
        if not (change.is_append and content and digest(content[change.at : end]) == change.after):
            if change.removed is None:
                raise CantTakeBack("its earlier content was not kept")
            raise CantTakeBack("someone else has changed it since")
        content = content[: change.at] + content[end:]
    return content


def _git_states(turns: TurnChanges) -> Iterator[tuple[str, GitState | None, GitState | None]]:
    """Yield a repository's prefix and two states, for each time that commands changed one."""
    for pair, until in turns.spans:
        before, after = (turns.repository.notes(one).repositories for one in (pair.start.id, until))
        if before is not None and after is not None:
            for prefix in sorted(before.keys() | after.keys()):
                if before.get(prefix) != after.get(prefix):
                    yield prefix, before.get(prefix), after.get(prefix)


def new_repositories(turns: TurnChanges) -> list[str]:
    """List the prefixes of the repositories that the turns' commands made, if they still exist."""
    made = (prefix for prefix, before, _ in _git_states(turns) if not before)
    return [prefix for prefix in made if (turns.repository.workspace / prefix / ".git").exists()]


def predates_a_move(turns: TurnChanges, path: str) -> bool:
    """Say whether a file was last written before the turns' commands, one of which moved files.

    Its age alone would not do, since `tar` and `cp -p` also give old times to new files.
    """
    notes = turns.repository.notes
    try:
        written = (turns.repository.workspace / path).lstat().st_mtime
    except OSError:
        return False
    return any(
        written < turns.spans[0][0].start.time - TICK_SECONDS
        and (
            (pair.end and _MOVE.search(pair.end.calls))
            or notes(pair.start.id).left_out - notes(until).left_out
        )
        for pair, until in turns.spans
    )


def describe(turns: TurnChanges, left_whole: tuple[str, ...]) -> list[str]:
    """`left_whole` are the prefixes of new repositories whose files all stay."""
    lines = [f"{name}: {change.diff}" for name, change in turns.lost.items()]
    if turns.unseen:
        lines.append(f"whatever commands changed: {turns.unseen}")
    for prefix in new_repositories(turns):
        lines.append(f"the new repository {prefix}{'' if prefix in left_whole else '.git'}")
    first: dict[str, GitState | None] = {}
    last: dict[str, GitState | None] = {}
    for prefix, before, after in _git_states(turns):
        first[prefix], last[prefix] = first.get(prefix, before), after
    for prefix, before in first.items():
        if before and (line := _git_change(prefix, before, last[prefix])):
            lines.append(line)
    return list(dict.fromkeys([*lines, *_left_out_changes(turns, left_whole)]))


def _git_change(prefix: str, before: GitState, after: GitState | None) -> str | None:
    where = f" in {prefix}" if prefix else ""
    if not after:
        return f"the removal of {prefix}.git"
    if after.commit and after.commit != before.commit:
        was = f"; HEAD was at {before.commit[:7]}" if before.commit else ""
        return f"a commit or checkout{where}, to {after.commit[:7]}{was}"
    if after.refs != before.refs:
        return f"a change to git's branches, tags or stash{where}"
    return f"a change to what is staged in git{where}" if after.index != before.index else None


def _left_out_changes(turns: TurnChanges, left_whole: tuple[str, ...]) -> Iterator[str]:
    """Find the files that no snapshot has, and whose last change came while a command ran.

    They are looked through only now, since `node_modules` would slow every command.
    """
    repository, deadline = turns.repository, time.monotonic() + MOST_SECONDS
    times = [(pair.start.time - TICK_SECONDS, pair.end_time) for pair, _ in turns.spans]
    names, gone = set[str](), set[str]()
    for pair, until in turns.spans:
        before, after = repository.notes(pair.start.id), repository.notes(until)
        names |= before.left_out | after.left_out
        gone |= before.left_out - after.left_out
    written = {repository.workspace / name for name in turns.written}
    explained = {str(place) for path in written for place in (path, *path.parents)}
    holders = {str(folder) for name in names for folder in Path(name).parents}
    for name in sorted(names - holders):
        if _CACHES.intersection(Path(name).parts):
            continue
        path = str(repository.workspace / name)
        if name.startswith(left_whole) or (path in explained and not os.path.isdir(path)):
            continue
        is_changed = name in gone and not os.path.lexists(path)
        for below, changed_at in _change_times(path):
            if time.monotonic() > deadline:
                yield f"any change to the ignored files from {name} on, which are too many to check"
                return
            if below not in explained and any(start <= changed_at <= end for start, end in times):
                is_changed = True
                break
        if is_changed:
            name += "/" if os.path.isdir(path) else ""
            yield f"a command's change to {name}, which is ignored by git or too large"


def _change_times(top: str) -> Iterator[tuple[str, float]]:
    pending = [top]
    while pending:
        with contextlib.suppress(OSError):
            status = os.lstat(path := pending.pop())
            yield path, status.st_ctime
            if stat.S_ISDIR(status.st_mode):
                pending += (f"{path}/{name}" for name in os.listdir(path))
