"""Keeps what an earlier attempt's later commands did out of the reads that come before them.

A command's work is never taken back, so a read or a search that is made again would see it.
"""

import os
import re
from collections.abc import Collection
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from workshop.runtime.context import RunContext
from workshop.runtime.file_history import File
from workshop.runtime.handlers.tool_calls import ToolContext, path_of
from workshop.runtime.requests import Answer, Reach, Request
from workshop.runtime.resume.exchanges import Exchange, ExchangeRole, owners
from workshop.runtime.resume.outside_edits import Survey, Traces
from workshop.runtime.resume.plan import Plan
from workshop.types.errors import Failure
from workshop.types.messages import Json

_AFTER_A_PATH = r"([:-])(page )?\d+\1.*| -> .*"  # in a line of a search's result
_NOTE = r"|\(no matches\)|\(empty folder\)|\[.*\.\]"  # Only a model gets such lines.

Row = tuple[str, Any]  # a line of a search's result, and the same as data


class LaterCommands:
    def __init__(
        self, plan: Plan, run: RunContext, own_files: Collection[File], survey: Survey
    ) -> None:
        self._plan, self._run, self._own_files = plan, run, own_files
        self._survey = survey
        self.passed: set[int] = set()  # the origins of those that this attempt has come past
        self._seen_early: dict[int, str] = {}  # by a command's origin, a file that was read anew

    def hide_their_work(self, request: Request, old: Exchange | None, answer: Answer) -> None:
        """Change the answer to what it would be if the commands had yet to run."""
        if request.reach not in (Reach.FILE, Reach.SEARCH) or request.has_acted:
            return
        if not (self._commands and (root := path_of(self._run, request))):
            return
        if not old or old.role not in (ExchangeRole.READ, ExchangeRole.TRY):
            return self._note_new_read(request, root)
        if old.error.get("denied") or old.error.get("kind") == "stopped":
            return
        if request.reach is Reach.SEARCH and not (old.error or answer.error):
            answer.value = self._merged(request, root, old, answer.value)
        elif self._is_theirs(root) and not old.data.get("files", {}).get(self._name(root)):
            # With a digest, the file's history has said more exactly what it held.
            answer.value = old.data.get("value")
            answer.error = Failure(**old.error) if old.error else None
            request.files = dict(old.data.get("files", {}))

    def file_read_too_early(self, command: Exchange) -> str | None:
        """Name a file that the command changed, and that a new read before it has seen so."""
        return self._seen_early.get(command.origin)

    @cached_property
    def _commands(self) -> dict[int, Exchange]:
        """They are taken from where they really ran, since a copy has other times."""
        made = self._plan.log.exchanges.by_seq
        calls = (old for old, _ in self._plan.set_aside if old.answer and old.is_work)
        reaching = (old for old in calls if old.request.reach in (Reach.COMMAND, Reach.CODE))
        return {old.origin: made.get(old.origin, old) for old in reaching}

    @cached_property
    def _traces(self) -> Traces:
        return Traces(self._commands.values(), self._run.record.workspace)

    def _note_new_read(self, request: Request, path: Path) -> None:
        if request.reach is Reach.FILE and os.path.isfile(path):
            for origin in set(self._traces.of(path)[-1:]) - self.passed:
                if request.task in owners(self._commands[origin].request.task):
                    self._seen_early[origin] = self._name(path)

    def _merged(self, request: Request, root: Path, old: Exchange, found: Json) -> Json:
        """Take the old lines for files that later commands changed, and today's for the rest."""
        is_listing = request.args["name"] == "ls" and os.path.isdir(root)
        folder = root if is_listing else ToolContext(self._run, request).folder
        then, now = (_by_file(value, folder) for value in (old.data["value"], found))
        differing = {path for path in then | now if then.get(path) != now.get(path)}
        theirs = {path for path in differing if self._is_theirs(path)}
        if not theirs or theirs == differing:
            return dict(old.data["value"]) if theirs else found
        files = now | {path: then.get(path, []) for path in theirs}
        in_order = sorted(files, key=lambda path: [(part.lower(), part) for part in path.parts])
        rows = [row for path in in_order for row in files[path]]
        data = {"structured": [data for _, data in rows]} if "structured" in found else {}
        return {"text": "\n".join(line for line, _ in rows)} | data

    def _is_theirs(self, path: Path) -> bool:
        if origins := self._traces.of(path):
            return not self.passed.issuperset(origins)
        is_rebuilt = File.in_workspace(path, self._run.record) in self._own_files
        return not is_rebuilt and self._survey.is_by_rows(path)

    def _name(self, path: Path) -> str:
        return File.in_workspace(path, self._run.record).path


def _by_file(found: Json, folder: Path) -> dict[Path, list[Row]]:
    files: dict[Path, list[Row]] = {}
    for line, data in zip_longest(found["text"].split("\n"), found.get("structured", ())):
        if line and not re.fullmatch(_NOTE, line):
            name = line if os.path.lexists(folder / line) else re.sub(_AFTER_A_PATH, "", line)
            files.setdefault(folder / name, []).append((line, data))
    return files
