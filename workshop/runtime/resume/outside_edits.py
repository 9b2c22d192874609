"""Finds the files that someone has edited since a command ran, and that it may have read.

Nobody can see what a command reads. So a file counts if the command names it or a folder above it,
or if it is source code and the command runs a program that reads such code, as `make test` does.
An edit is someone else's if none of the run's own side effects can have made it.
"""

import asyncio
import contextlib
import math
import os
import re
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from workshop.runtime.context import RunContext
from workshop.runtime.file_history import File
from workshop.runtime.handlers.tool_calls import ToolContext, argument
from workshop.runtime.named_files import is_pattern, paths_named, version_like, words_of
from workshop.runtime.permissions import shell_rules
from workshop.runtime.project import Project
from workshop.runtime.requests import Category, Reach, Request
from workshop.runtime.resume.exchanges import Exchange
from workshop.types.errors import WorkshopError
from workshop.types.records import RunRecord
from workshop.util.threads import on_thread

_FILE_CLOCK_LAG = 0.01  # seconds; the kernel stamps files by a coarse clock
_ROUNDING = 0.001  # of an entry's time
# These take a path, or what looks like one, without reading the file.
_NON_READERS = {"cd", "echo", "mkdir", "mv", "printf", "rm", "tee", "test", "touch"}
_COPIERS = {"cp", "install", "rsync"}
_LISTER = r"(ls|find|tree|du|grep( \S+)*? -\w*[rR]\w*)( |$)"  # Without a path, it takes the folder.
_CODE = {
    *("c", "cc", "cjs", "cpp", "cs", "css", "go", "h", "hpp", "java", "js", "jsx", "kt", "lua"),
    *("makefile", "mjs", "php", "pl", "py", "r", "rb", "rs", "sh", "sql", "swift", "ts", "tsx"),
}

Change = tuple[float, Path]  # a file, with the time of its last change


class Spans:
    """Stretches of time, each with the origin of the effect that took it, or else 0."""

    def __init__(self, spans: Iterable[tuple[float, float, int]]) -> None:
        self._spans = sorted((start, end + _ROUNDING, origin) for start, end, origin in spans)
        self._latest_ends = list(accumulate((end for _, end, _ in self._spans), max))

    def around_change_of(self, path: Path) -> list[int]:
        """A move or a chmod sets only one of a file's two times, and a copy may keep the other."""
        return [origin for time in times_of(path) for origin in self._at(time)]

    def _at(self, time: float) -> list[int]:
        first = bisect_left(self._latest_ends, time)
        begun = self._spans[first : bisect_left(self._spans, (time,))]
        return [origin for _, end, origin in begun if time <= end]


class Traces:
    """Tells which side effects may have made the last change to a file."""

    def __init__(self, effects: Iterable[Exchange], workspace: str) -> None:
        spans, self._changed = list[tuple[float, float, int]](), dict[Path, int]()
        for effect in effects:
            start = effect.intents[0].time if effect.intents else effect.request.time
            spans.append((start - _FILE_CLOCK_LAG, effect.marker.time, effect.origin))
            named = effect.data.get("inputs", {})
            self._changed |= {
                Path(workspace, name): effect.origin for name in named if not named[name]
            }
        self._spans = Spans(spans)

    def of(self, path: Path) -> list[int]:
        """A file that is gone has only its folder's times, which any neighbour may have changed."""
        gone = (one for one in (path, *path.parents) if not os.path.lexists(one))
        removers = [self._changed[one] for one in gone if one in self._changed]
        return removers + self._spans.around_change_of(path)


class Survey:
    """What has changed in a workspace since a run began. The rows of a batch share one."""

    def __init__(self, project: Project, record: RunRecord) -> None:
        self._project, self._record = project, record
        self._listings: dict[Path, asyncio.Future[list[Change]]] = {}

    @classmethod
    def of(cls, run: RunContext) -> "Survey":
        surveys = run.project.surveys if run.project.surveys is not None else {}
        job = run.record.batch or run.record.id
        survey: Survey = surveys.setdefault(job, cls(run.project, run.record))
        return survey

    def is_by_rows(self, path: Path) -> bool:
        """The rows count as one writer, so all that changed while their batch ran is their own."""
        return bool(self._batch_time.around_change_of(path))

    async def changes_in(self, folder: Path) -> list[Change]:
        if folder not in self._listings:
            batch = self._record.batch and self._project.journal.with_id(self._record.batch)
            began = (batch or self._record).started
            self._listings[folder] = asyncio.ensure_future(on_thread(self._list, folder, began))
        return await asyncio.shield(self._listings[folder])

    @cached_property
    def _batch_time(self) -> Spans:
        batch, ends, start = self._record.batch, dict[float, float](), 0.0
        for note in self._project.journal.entries(batch, kind="note") if batch else ():
            kind = note.data()["kind"]
            start = note.time if kind == "run_started" or not start else start
            ends[start] = note.time
        if ends and kind != "run_finished":
            ends[start] = math.inf
        return Spans((start, end, 0) for start, end in ends.items())

    def _list(self, folder: Path, began: float) -> list[Change]:
        """Leave out what git ignores, and the agent's own parts, which a reload takes anyway."""
        from workshop.tools.files.scanner import Walk

        workspace, config = self._record.workspace, self._project.config
        host = Path(getattr(sys.modules["__main__"], "__file__", "")).absolute()
        parts = {host, Path(self._record.settings.path), Path(workspace), config.project_agents}

        def is_part(path: Path) -> bool:
            is_agents = path.suffix in (".md", ".lua") and config.project_agents in path.parents
            return is_agents or path in parts or path.parent in config.tool_folders

        paths = [folder]
        with contextlib.suppress(OSError):
            entries = Walk(str(folder), workspace, include_ignored=False).entries()
            paths += (Path(entry.path) for entry in entries)
        changes = ((times_of(path)[0], path) for path in paths)
        return [(time, path) for time, path in changes if time > began and not is_part(path)]


class OutsideEdits:
    def __init__(
        self, run: RunContext, log: list[Exchange], own_files: Collection[File], survey: Survey
    ) -> None:
        """`own_files` are in the run's file history, which has rules of its own for them."""
        self._run, self._log, self._own_files = run, log, own_files
        self._survey = survey
        self._edits: dict[tuple[Path, bool], list[Change]] = {}

    async def since(self, made: Exchange) -> str | None:
        """Name a file that a call may have read, and that has been edited since."""
        call, record = made.request, self._run.record
        try:
            folder = ToolContext(self._run, call).folder
        except WorkshopError:
            return None
        readers, read, unread = _uses(call, folder)
        versions = {
            Path(record.workspace, name): version
            for name, version in made.data.get("inputs", {}).items()
        }
        for path, version in versions.items():
            # A Python tool's code may name a file only to see whether it is there.
            is_read = os.path.lexists(path) or call.reach is Reach.COMMAND or path in read
            differs = version and path not in unread and version != version_like(version, path)
            if differs and is_read and not self._is_own(path, by_rows=not _is_code(path)):
                return File.in_workspace(path, record).path
        if self._run.private:  # Its times are those of another run.
            return None

        new_files = (path for path in read if os.path.isfile(path) and not self._is_own(path))
        lists = [sorted(((max(times_of(path)), path) for path in new_files), reverse=True)]
        lists += [await self._edits_in(path) for path in sorted(filter(os.path.isdir, read))]
        if any(map(shell_rules.reads_code, readers)):
            lists.append(await self._edits_in(folder, only_code=True))
        for edits in lists:
            time, path = next((edit for edit in edits if edit[1] not in versions), (0, folder))
            if time > made.marker.time + _ROUNDING:
                return File.in_workspace(path, record).path
        return None

    def todays_inputs(self, kept: Exchange) -> dict[str, str | None]:
        """Once a call is kept, only a further edit makes it stale again."""
        return {
            name: version and version_like(version, Path(self._run.record.workspace, name))
            for name, version in kept.data.get("inputs", {}).items()
        }

    async def _edits_in(self, folder: Path, *, only_code: bool = False) -> list[Change]:
        """List someone else's changes, the newest first."""
        if (folder, only_code) not in self._edits:
            changes = await self._survey.changes_in(folder)
            wanted = (change for change in changes if _is_code(change[1]) or not only_code)
            edits = (change for change in wanted if not self._is_own(change[1]))
            self._edits[folder, only_code] = sorted(edits, reverse=True)
        return self._edits[folder, only_code]

    def _is_own(self, path: Path, *, by_rows: bool = True) -> bool:
        if by_rows and self._survey.is_by_rows(path):
            return True
        is_in_history = File.in_workspace(path, self._run.record) in self._own_files
        return is_in_history or bool(self._traces.of(path))

    @cached_property
    def _traces(self) -> Traces:
        effects = (one for one in self._log if one.request.category is Category.CHANGE)
        return Traces(effects, self._run.record.workspace)


def _uses(call: Request, folder: Path) -> tuple[list[tuple[str, ...]], set[Path], set[Path]]:
    """Return a call's commands that read, the paths that they read, and those only mentioned."""
    if call.reach is not Reach.COMMAND:
        return [], paths_named(words_of(call), call, folder), set()
    line = argument(call.args, "command")
    readers, read = [], set[Path]()
    mentioned = " ".join(re.findall(r"\[ [^\]]* \]", line)).replace('"', "").split()
    for name, *words in filter(None, shell_rules.commands_in(line)):
        count = 0 if name in _NON_READERS else len(words) - (name in _COPIERS)
        mentioned += words[count:]
        if name not in _NON_READERS:
            readers.append((name, *words))
            read |= (named := paths_named(words[:count], call, folder))
            if re.match(_LISTER, " ".join([name, *words])) and not any(map(os.path.lexists, named)):
                read.add(folder)
    patterns = paths_named(filter(is_pattern, words_of(call)), call, folder)
    unread = paths_named(mentioned, call, folder) - read
    return readers, read | (patterns - unread), unread


def _is_code(path: Path) -> bool:
    return path.name.rpartition(".")[2].lower() in _CODE


def times_of(path: Path) -> tuple[float, float]:
    """Return when a file's content and its status last changed. If it is gone, ask its folder."""
    for one in (path, *path.parents):
        with contextlib.suppress(OSError, ValueError):
            status = one.lstat()
            return status.st_mtime, status.st_ctime
    return 0, 0
