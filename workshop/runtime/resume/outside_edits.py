"""Finds the files that someone has edited since a command ran, and that it may have read.

Nobody can see what a command reads. So a file counts if the command names it or a folder above it,
or if it is source code and the command runs a program that reads such code, as `make test` does.
An edit is someone else's if its time falls outside the run's own side effects.
"""

import asyncio
import contextlib
import math
import os
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from workshop.runtime.context import RunContext
from workshop.runtime.file_history import File, paths_named, version_of, words_of
from workshop.runtime.handlers.tool_calls import ToolContext, argument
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
_NON_READERS = {"[", "cd", "echo", "mkdir", "mv", "printf", "rm", "tee", "test", "touch"}
_CODE = {
    *("c", "cc", "cjs", "cpp", "cs", "css", "go", "h", "hpp", "java", "js", "jsx", "kt", "lua"),
    *("makefile", "mjs", "php", "pl", "py", "r", "rb", "rs", "sh", "sql", "swift", "ts", "tsx"),
}

Change = tuple[Path, float]  # a file, with the time of its last change


class Spans:
    """Stretches of time, each with the origin of the effect that took it, or else 0."""

    def __init__(self, spans: Iterable[tuple[float, float, int]]) -> None:
        self._spans = sorted((start, end + _ROUNDING, origin) for start, end, origin in spans)
        self._latest_ends = list(accumulate((end for _, end, _ in self._spans), max))

    @classmethod
    def of(cls, effects: Iterable[Exchange]) -> "Spans":
        return cls(
            (_start_of(one) - _FILE_CLOCK_LAG, one.answer.time, one.origin)
            for one in effects
            if one.answer
        )

    def at(self, time: float) -> list[int]:
        first = bisect_left(self._latest_ends, time)
        begun = self._spans[first : bisect_left(self._spans, (time,))]
        return [origin for _, end, origin in begun if time <= end]


class Survey:
    """What has changed in a workspace since a run began. The rows of a batch share one."""

    def __init__(self, project: Project, record: RunRecord) -> None:
        self._project, self._record = project, record

    @cached_property
    def batch_time(self) -> Spans:
        """The rows count as one writer, so all that changed while their batch ran is their own."""
        batch, ends, start = self._record.batch, dict[float, float](), 0.0
        for note in self._project.journal.entries(batch, kind="note") if batch else ():
            kind = note.data()["kind"]
            start = note.time if kind == "run_started" or not start else start
            ends[start] = note.time
        if ends and kind != "run_finished":
            ends[start] = math.inf
        return Spans((start, end, 0) for start, end in ends.items())

    @cached_property
    def changes(self) -> asyncio.Future[list[Change]]:
        batch = self._record.batch and self._project.journal.with_id(self._record.batch)
        return asyncio.ensure_future(on_thread(self._list, (batch or self._record).started))

    def _list(self, began: float) -> list[Change]:
        """Leave out what git ignores, and the agent's own parts, which a reload takes anyway."""
        from workshop.tools.files.scanner import Walk

        workspace, config = self._record.workspace, self._project.config
        host = Path(getattr(sys.modules["__main__"], "__file__", "")).absolute()
        parts = {host, Path(self._record.settings.path), config.project_agents}

        def is_part(path: Path) -> bool:
            is_agents = path.suffix in (".md", ".lua") and config.project_agents in path.parents
            return is_agents or path in parts or path.parent in config.tool_folders

        entries = Walk(workspace, workspace, include_ignored=False).entries()
        times = ((entry.path, _time_of(entry.path)) for entry in entries)
        changes = ((Path(path), time) for path, time in times if time > began)
        return [change for change in changes if not is_part(change[0])]


class OutsideEdits:
    def __init__(self, run: RunContext, log: list[Exchange], own_files: Collection[File]) -> None:
        """`own_files` are in the run's file history, which has rules of its own for them."""
        self._run, self._log, self._own_files = run, log, own_files
        self._edited: list[Change] | None = None
        surveys = run.project.surveys if run.project.surveys is not None else {}
        job = run.record.batch or run.record.id
        self._survey: Survey = surveys.setdefault(job, Survey(run.project, run.record))

    async def since(self, made: Exchange) -> str | None:
        """Name a file that a call may have read, and that has been edited since."""
        request, record = made.request, self._run.record
        try:
            folder = ToolContext(self._run, request).folder
        except WorkshopError:
            return None
        commands = _commands_of(request)
        readers = [words for words in commands if words[0] not in _NON_READERS]
        read = paths_named((word for _, *words in readers for word in words), request, folder)
        others = (word for name, *words in commands if name in _NON_READERS for word in words)
        unread = paths_named(others, request, folder) - read
        inputs: dict[str, str | None] = made.data.get("inputs", {})
        versions = {Path(record.workspace, name): version for name, version in inputs.items()}
        edits = self._by_others((path, _time_of(path)) for path in versions if path not in unread)

        folders = {path for path in read if path.is_relative_to(folder) and os.path.isdir(path)}
        patterns = (word for word in words_of(request) if "*" in word and word != "*")
        globs = list(map(str, paths_named(patterns, request, folder) - unread))
        reads_code = any(map(shell_rules.reads_code, readers))
        if folders or globs or reads_code:
            edits += (
                (path, time)
                for path, time in await self._all_edits()
                if (reads_code and _is_code(path))
                or not folders.isdisjoint([path, *path.parents])
                or any(fnmatchcase(str(path), glob) for glob in globs)
            )
        for path, time in edits:
            is_as_it_was = versions.get(path) and versions[path] == version_of(path)
            if time > made.marker.time + _ROUNDING and not is_as_it_was:
                return File.in_workspace(path, record).path
        return None

    def _by_others(self, changed: Iterable[Change]) -> list[Change]:
        return [
            (path, time)
            for path, time in changed
            if not (self._effects.at(time) or self._survey.batch_time.at(time))
            and File.in_workspace(path, self._run.record) not in self._own_files
        ]

    @cached_property
    def _effects(self) -> Spans:
        return Spans.of(one for one in self._log if one.request.category is Category.CHANGE)

    async def _all_edits(self) -> list[Change]:
        if self._edited is None:
            self._edited = self._by_others(await asyncio.shield(self._survey.changes))
        return self._edited


def _start_of(effect: Exchange) -> float:
    return effect.intents[0].time if effect.intents else effect.request.time


def _commands_of(call: Request) -> list[tuple[str, ...]]:
    if call.reach is not Reach.COMMAND:
        return [("a Python tool", *words_of(call))]
    return [words for words in shell_rules.commands_in(argument(call.args, "command")) if words]


def _is_code(path: Path) -> bool:
    return path.name.rpartition(".")[2].lower() in _CODE


def _time_of(path: Path | str) -> float:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime
    return 0
