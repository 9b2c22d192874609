"""Does the work of ls, find and grep, in a process of its own, since only a kill stops a regex."""

import io
import os
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from workshop.tools.files.globs import BadGlob, matcher, readings
from workshop.tools.files.textfile import as_text, open_regular, with_lf
from workshop.tools.files.walk import Walk
from workshop.tools.output_limits import MAX_BYTES, MAX_LINES

_BLOCK = 2**22
_LINE_WIDTH = 500
_ROOM_FOR_NOTES = 400
_POSIX_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


class Scan:
    def __init__(self, start: str, workspace: str, arguments: dict[str, Any]) -> None:
        self.start, self.workspace, self.arguments = start, workspace, arguments
        self.walk = Walk(start, workspace, arguments.get("include_ignored", False))

    def ls(self) -> Iterator[str]:
        if not os.path.isdir(self.start):
            yield self._name(self.start)
            return
        for entry in self.walk.entries(is_deep=False):
            yield entry.name + _suffix(entry)

    def find(self) -> Iterator[str]:
        is_wanted = self._glob(self.arguments["pattern"])
        for entry in self.walk.entries():
            if is_wanted(entry):
                yield self._name(entry.path) + ("/" if entry.is_dir(follow_symlinks=False) else "")

    def grep(self) -> Iterator[str]:
        source = self.arguments["pattern"]
        source = re.escape(source) if self.arguments.get("literal") else source
        flags = re.I if self.arguments.get("ignore_case") else 0
        pattern = re.compile(_without_posix_classes(source), flags)
        if not os.path.isdir(self.start):
            with open_regular(self.start) as file:
                if not (stream := as_text(file)):
                    raise OSError(0, "it is binary; inspect it with bash")
                yield from self._matches(self.start, stream, pattern)
            return
        is_wanted = self._glob(self.arguments.get("glob", ""))
        for entry in self.walk.entries():
            if entry.is_file(follow_symlinks=False) and is_wanted(entry):
                try:
                    with open_regular(entry.path) as file:
                        if stream := as_text(file):
                            yield from self._matches(entry.path, stream, pattern)
                except (OSError, UnicodeError):
                    self.walk.unreadable += 1

    def _matches(self, path: str, text: io.TextIOWrapper, regex: re.Pattern[str]) -> Iterator[str]:
        name, around = self._name(path), int(self.arguments.get("context", 0))
        earlier: deque[tuple[int, str]] = deque(maxlen=around)
        first, shown_until = 1, 0
        while block := text.read(_BLOCK) + text.readline(_BLOCK):
            lines = with_lf(block).removesuffix("\n").split("\n")
            if around or any(map(regex.search, lines)):
                for number, line in enumerate(lines, first):
                    if match := regex.search(line):
                        if self.arguments.get("names_only"):
                            yield name
                            return
                        yield from (f"{name}-{at}-{_clip(before)}" for at, before in earlier)
                        yield f"{name}:{number}:{_clip(line, match.start())}"
                        earlier.clear()
                        shown_until = number + around
                    elif number <= shown_until:
                        yield f"{name}-{number}-{_clip(line)}"
                    else:
                        earlier.append((number, line))
            first += block.count("\n")

    def _glob(self, glob: str) -> Callable[[os.DirEntry[str]], bool]:
        """Models write a glob from the folder searched, from the workspace or from the root."""
        if not glob:
            return lambda entry: True
        is_negated, is_for_folders = glob.startswith("!"), glob.endswith("/")
        glob = re.sub(r"^\./", "/", glob.removeprefix("!").removesuffix("/")) or "*"
        matches = matcher(readings(glob, is_negated))
        roots = {os.path.join(self.start, ""), os.path.join(self.workspace, "")}
        roots |= {"/"} if glob.startswith("/") else set()

        def is_wanted(entry: os.DirEntry[str]) -> bool:
            if is_for_folders and not entry.is_dir(follow_symlinks=False):
                return is_negated
            path = entry.path
            return is_negated != any(
                path.startswith(at) and matches(path[len(at) :]) for at in roots
            )

        return is_wanted

    def _name(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.workspace, ""))


def _without_posix_classes(pattern: str) -> str:
    """Spell out classes such as `[[:digit:]]`, which Python would silently misread."""
    return re.sub(r"\[:(\w+):\]", lambda name: _POSIX_CLASSES.get(name[1], name[0]), pattern)


def _suffix(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return f" -> {os.readlink(entry.path)}"
    return "/" if entry.is_dir() else ""


def _clip(line: str, focus: int = 0) -> str:
    start = max(0, min(focus - _LINE_WIDTH // 4, len(line) - _LINE_WIDTH))
    end = start + _LINE_WIDTH
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def _report(tool: str, scan: Scan) -> Iterator[str]:
    count, room = 0, MAX_BYTES - _ROOM_FOR_NOTES
    limit = min(int(scan.arguments.get("limit", MAX_LINES)), MAX_LINES)
    for line in getattr(scan, tool)():
        room -= len(line.encode(errors="replace")) + 1
        if count == limit or room < 0:
            advice = "Use find with a pattern" if tool == "ls" else "Narrow the pattern or the path"
            yield f"\n[Only the first {count} lines. {advice} to see the rest.]"
            return
        count += 1
        yield line.replace("\n", "\\n")
    if not count:
        yield "(empty folder)" if tool == "ls" and not scan.walk.ignored else "(no matches)"
    if scan.walk.ignored and (tool == "ls" or not count):
        yield f"\n[{scan.walk.ignored} left out by .gitignore; include_ignored=true takes them in.]"
    if scan.walk.unreadable:
        yield f"\n[{scan.walk.unreadable} could not be read.]"


def main(tool: str, start: str, workspace: str, arguments: dict[str, Any], seconds: int) -> None:
    signal.alarm(seconds)  # this holds even if Workshop has been killed
    try:
        for line in _report(tool, Scan(start, workspace, arguments)):
            os.write(1, f"{line}\n".encode(errors="replace"))
    except (re.error, OverflowError, RecursionError) as error:
        advice = "; escape it, or pass literal=true" if tool == "grep" else ""
        sys.exit(f"the pattern is not valid ({error}){advice}")
    except BadGlob as error:
        sys.exit(f"the glob is not valid ({error}); use * in their place")
    except OSError as error:
        sys.exit(error.strerror)
