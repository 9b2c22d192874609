"""A run's own copies of its files, and the way from a line of one to that line in today's file."""

import contextlib
import difflib
import re
from pathlib import Path

from workshop.agentfile import AgentEntry
from workshop.engine import Engine
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.files import read_limited
from workshop.util.text import decode, without_cr
from workshop.views.markup import code_block

_LINES_AROUND = 2
_WIDEST_LINE = 300


class Sources:
    """A file is described by its `file`, and by its `kind` and `name` if this panel can edit it."""

    def __init__(self, engine: Engine, run: RunRecord) -> None:
        self._engine, self._run = engine, run
        self._copies = {copy["file"]: copy for copy in engine.sources(run)}
        self._entries = {file: self._entry_of(copy) for file, copy in self._copies.items()}

    @property
    def files(self) -> list[Json]:
        """The run's files, its agent first."""
        return list(map(self._described, self._copies))

    def cited_in(self, error: str) -> Json | None:
        """Describe the first file that an error cites and that can be edited, or else the agent."""
        editable = [file for file, entry in self._entries.items() if entry]
        names = "|".join(map(re.escape, editable))
        if names and (cited := re.search(rf"({names}):(\d+)", error)):
            return self._at(cited[1], int(cited[2]))
        agents = (file for file in self.files if file["is_main"] and file["file"] in editable)
        return next(agents, None)

    def around(self, place: str) -> Json | None:
        """Return the lines around a place, from the run's copy."""
        file, _, number = place.rpartition(":")
        if file not in self._copies or not number.isdecimal():
            return None
        line, lines = int(number), self._own(file)
        first = max(line - _LINES_AROUND, 1)
        shown = [text[:_WIDEST_LINE] for text in lines[first - 1 : line + _LINES_AROUND]]
        return self._described(file) | {"line": line, "first": first, "lines": shown}

    def compared(self, file: str, line: int, draft: str | None) -> Json:
        """Return the run's copy and its difference from today's file.

        `line_today` is where the copy's `line` is in the editor, which may hold an unsaved `draft`.
        """
        if file not in self._copies:
            raise WorkshopError(f"this run has no copy of {file}")
        own, today = self._own(file), self._today(file)
        hunks = list(difflib.unified_diff(own, today or own, lineterm=""))[2:]
        edited = today if draft is None else _lines(draft)
        return self._described(file) | {
            "source": "\n".join(own),
            "difference": code_block("\n".join(hunks), "diff") if hunks else "",
            "line_today": line and _moved_line(own, edited or own, line),
        }

    def _at(self, file: str, line: int) -> Json:
        own = self._own(file)
        line_today = _moved_line(own, self._today(file) or own, line)
        return self._described(file) | {"line": line, "line_today": line_today}

    def _described(self, file: str) -> Json:
        copy, entry = self._copies[file], self._entries[file]
        name = copy.get("module") or copy.get("name")
        described = {"file": file, "is_main": not name}
        if not entry:
            return described
        kind = "modules" if "module" in copy else "agents"
        return described | {"kind": kind, "name": name or entry.name}

    def _own(self, file: str) -> list[str]:
        return _lines(self._copies[file]["source"])

    def _today(self, file: str) -> list[str] | None:
        with contextlib.suppress(WorkshopError):  # The editor says why it can't be read.
            if entry := self._entries[file]:
                return _lines(decode(read_limited(entry.path, entry.max_bytes))[0])
        return None

    def _entry_of(self, copy: Json) -> AgentEntry | None:
        catalog, run = self._engine.catalog, self._run
        name = copy.get("module") or copy.get("name")
        is_here = run.workspace == str(self._engine.config.workspace)
        with contextlib.suppress(WorkshopError):  # The file has gone since.
            entry = (
                catalog.module(name or "") if "module" in copy else catalog.find(name or run.agent)
            )
            # A copy that has been saved over a built-in is what a reload takes.
            is_listed = is_here and (name or catalog.lists(Path(run.settings.path).parent))
            if is_listed or str(entry.path) == run.settings.path:
                return entry
        return None


def _lines(text: str) -> list[str]:
    """A run's copy has plain line breaks and ends with one, whatever the file had."""
    return without_cr(text).removesuffix("\n").split("\n")


def _moved_line(old: list[str], new: list[str], line: int) -> int:
    """Find a line of `old` in `new`. If it was rewritten, take the most alike in its place."""
    at, edits = line - 1, difflib.SequenceMatcher(None, old, new).get_opcodes()
    for tag, start, end, new_start, new_end in edits:
        if start <= at < end:
            if tag == "equal":
                return new_start + line - start
            alike = difflib.get_close_matches(old[at], new[new_start:new_end], 1, 0)
            return new.index(alike[0], new_start) + 1 if alike else min(new_start + 1, len(new))
    return min(line, len(new))
