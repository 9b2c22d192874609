"""Does the work of ls, find and grep, in a process of its own, since only a kill stops a regex."""

import functools
import io
import json
import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from workshop.tools.files import documents
from workshop.tools.files.paths import BadGlob, Matcher, matcher, readings, within
from workshop.tools.files.textfile import as_text, open_regular
from workshop.util.git import GitError, git
from workshop.util.secrets import is_secret_file, without
from workshop.util.text import with_lf

_BLOCK, _LONGEST_LINE = 2**22, 2**26
_Found = tuple[Any, ...]  # the first fields of a `search.Found`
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


class IgnoreRule(NamedTuple):
    """One line of an ignore file."""

    prefix: int  # the length of its folder's path, with the slash
    matches: Matcher
    is_for_folders: bool
    ignores: bool


def _is_malformed(line: str) -> bool:
    """Git matches nothing by an empty segment or a dangling backslash, which wcmatch forgives."""
    return "//" in line or line.replace("\\\\", "").endswith("\\")


def _read_rules(folder: str, name: str) -> Iterator[IgnoreRule]:
    path = os.path.join(folder, name)
    if name == ".gitignore" and os.path.islink(path):  # as git does
        return
    try:
        with open_regular(path) as file:
            text = os.fsdecode(file.read(2**20)).removeprefix("\ufeff")
    except OSError:
        return
    for line in text.splitlines():
        line = line.rstrip(" ") + " " * bool(re.search(r"\\ +$", line))
        if line and not line.startswith("#") and not _is_malformed(line):
            with suppress(re.error):
                matches = matcher([line.removeprefix("!").removesuffix("/")])
                yield IgnoreRule(
                    len(os.path.join(folder, "")), matches, line[-1] == "/", line[0] != "!"
                )


def _is_repository(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, ".git"))


@functools.cache
def _users_excludes() -> str:
    """Find the file of rules that git applies to every repository."""
    with suppress(GitError, subprocess.TimeoutExpired):
        named = git(Path("/"), "config", "--path", "core.excludesFile", seconds=2)
        return os.fsdecode(named).removesuffix("\n")
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(settings, "git", "ignore")


def _rules_in(folder: str, inherited: list[IgnoreRule]) -> list[IgnoreRule]:
    if _is_repository(folder):
        names = _users_excludes(), ".git/info/exclude"
        inherited = [rule for name in names for rule in _read_rules(folder, name)]
    return [*inherited, *_read_rules(folder, ".gitignore")]


def _is_ignored(path: str, is_folder: bool, rules: list[IgnoreRule]) -> bool:
    for prefix, matches, is_for_folders, ignores in reversed(rules):
        if (is_folder or not is_for_folders) and matches(path[prefix:]):
            return ignores
    return False


def _rules_above(start: str, workspace: str) -> list[IgnoreRule]:
    """Collect the rules from the repository's root down, or else from the workspace's."""
    upward = [start]
    while (parent := os.path.dirname(upward[-1])) != upward[-1]:
        upward.append(parent)
    top = next(filter(_is_repository, upward), workspace if workspace in upward else start)
    rules: list[IgnoreRule] = []
    for level in range(upward.index(top), 0, -1):
        rules = _rules_in(upward[level], rules)
        if _is_ignored(upward[level - 1], True, rules):
            rules = []  # whoever names an ignored folder wants to see into it
    return rules


class Walk:
    """Yields entries in the order of their names. It follows no link and never enters `.git`."""

    def __init__(
        self, start: str, workspace: str, include_ignored: bool, closed: Iterable[str] = ()
    ) -> None:
        self._start, self._workspace, self._include_ignored = start, workspace, include_ignored
        self._is_closed = within(tuple(closed))
        self.closed = 0
        self.ignored = 0
        self.unread: list[tuple[str, str | None]] = []  # each path, with the reason

    def entries(self, is_deep: bool = True) -> Iterator[os.DirEntry[str]]:
        pending = self._children(self._start, _rules_above(self._start, self._workspace))
        while pending:
            entry, rules = pending.pop()
            yield entry
            if is_deep and entry.is_dir(follow_symlinks=False):
                try:
                    pending += self._children(entry.path, rules)
                except OSError as error:
                    self.unread.append((entry.path, error.strerror))

    def _children(
        self, folder: str, inherited: list[IgnoreRule]
    ) -> list[tuple[os.DirEntry[str], list[IgnoreRule]]]:
        rules = [] if self._include_ignored else _rules_in(folder, inherited)
        found = [entry for entry in os.scandir(folder) if entry.name.lower() != ".git"]
        entries = [entry for entry in found if not self._is_closed(entry.path)]
        self.closed += len(found) - len(entries)
        entries.sort(key=lambda entry: (entry.name.lower(), entry.name), reverse=True)
        kept = [
            (entry, rules)
            for entry in entries
            if not _is_ignored(entry.path, entry.is_dir(follow_symlinks=False), rules)
        ]
        self.ignored += len(entries) - len(kept)
        return kept


class Scan:
    def __init__(
        self,
        start: str,
        workspace: str,
        arguments: dict[str, Any],
        keys: list[str],
        closed: list[str],
    ) -> None:
        self.start, self.workspace, self.arguments = start, workspace, arguments
        self.keys = keys
        self.secret: list[str] = []  # files that were not searched
        self.walk = Walk(start, workspace, arguments.get("include_ignored", False), closed)

    def ls(self) -> Iterator[_Found]:
        if not os.path.isdir(self.start):
            yield (self.name(self.start),)
            return
        for entry in self.walk.entries(is_deep=False):
            yield entry.name + _slash(entry), os.readlink(entry.path) if entry.is_symlink() else ""

    def find(self) -> Iterator[_Found]:
        is_wanted = self._glob(self.arguments["pattern"])
        for entry in self.walk.entries():
            if is_wanted(entry):
                yield (self.name(entry.path) + _slash(entry),)

    def grep(self) -> Iterator[_Found]:
        source = self.arguments["pattern"]
        source = re.escape(source) if self.arguments.get("literal") else source
        flags = re.I if self.arguments.get("ignore_case") else 0
        pattern = re.compile(_without_posix_classes(source), flags)
        if not os.path.isdir(self.start):
            with open_regular(self.start) as file:
                if documents.is_pdf(file.peek()):
                    yield from self._pdf_matches(self.start, file, pattern)
                elif stream := as_text(file):
                    yield from self._matches(self.start, _blocks(stream), pattern)
                else:
                    raise OSError(0, "it is binary; inspect it with bash")
            return
        is_wanted, pdfs = self._glob(self.arguments.get("glob", "")), []
        for entry in self.walk.entries():
            if entry.is_file(follow_symlinks=False) and is_wanted(entry) and self._is_open(entry):
                try:
                    with open_regular(entry.path) as file:
                        if documents.is_pdf(file.peek()):
                            pdfs.append(entry.path)
                        elif stream := as_text(file):
                            yield from self._matches(entry.path, _blocks(stream), pattern)
                except OSError as error:
                    self.walk.unread.append((entry.path, error.strerror))
                except UnicodeError:
                    self.walk.unread.append((entry.path, "its text is damaged"))
        for path in pdfs:  # They come last, since they could use up all the time.
            try:
                with open_regular(path) as file:
                    yield from self._pdf_matches(path, file, pattern)
            except OSError as error:
                self.walk.unread.append((path, error.strerror))

    def _is_open(self, entry: os.DirEntry[str]) -> bool:
        """A secret file is searched only if a rule opens it, or if it is named and approved."""
        globs = tuple(self.arguments["open_secrets"])
        if not is_secret_file(entry.path) or within(globs, any_case=False)(entry.path):
            return True
        self.secret.append(self.name(entry.path))
        return False

    def _pdf_matches(
        self, path: str, file: io.BufferedReader, regex: re.Pattern[str]
    ) -> Iterator[_Found]:
        has_text = False
        for number, text in documents.Pdf(file).pages():
            has_text |= bool(text)
            for line in self._matches(path, [text], regex, page=number):
                yield line
                if self.arguments.get("names_only"):
                    return
        if not has_text:
            raise OSError(0, documents.NO_TEXT)

    def _matches(
        self, path: str, blocks: Iterable[str], regex: re.Pattern[str], page: int | None = None
    ) -> Iterator[_Found]:
        name, around = self.name(path), int(self.arguments.get("context", 0))
        earlier: deque[tuple[int, str]] = deque(maxlen=around)
        first, shown_until = 1, 0
        for block in blocks:
            # Keys are hidden first, or a match would confirm a guess at one.
            lines = without(self.keys, with_lf(block)).removesuffix("\n").split("\n")
            if around or any(map(regex.search, lines)):
                for number, line in enumerate(lines, first):
                    if match := regex.search(line):
                        if self.arguments.get("names_only"):
                            yield (name,)
                            return
                        yield from ((name, before, at, page) for at, before in earlier)
                        yield name, line, number, page, match.start()
                        earlier.clear()
                        shown_until = number + around
                    elif number <= shown_until:
                        yield name, line, number, page
                    else:
                        earlier.append((number, line))
            first += block.count("\n")

    def _glob(self, glob: str) -> Callable[[os.DirEntry[str]], bool]:
        """Make a test for a glob, which may start at the searched folder, the workspace or `/`."""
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

    def name(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.workspace, ""))


def _blocks(text: io.TextIOWrapper) -> Iterator[str]:
    while block := text.read(_BLOCK) + text.readline(_LONGEST_LINE):
        yield block


def _without_posix_classes(pattern: str) -> str:
    """Spell out classes such as `[[:digit:]]`, which Python would silently misread."""
    return re.sub(r"\[:(\w+):\]", lambda name: _POSIX_CLASSES.get(name[1], name[0]), pattern)


def _slash(entry: os.DirEntry[str]) -> str:
    return "/" if entry.is_dir(follow_symlinks=False) else ""


def main(tool: str, seconds: int, most: int | None, room: int, *orders: Any) -> None:
    """Write a line of JSON for each thing found, up to `most` or `room` bytes, then a summary."""
    signal.alarm(seconds)  # this holds even if Workshop has been killed
    try:
        scan, has_more = Scan(*orders), False
        for count, found in enumerate(getattr(scan, tool)()):
            room -= sum(len(part) for part in found[:2])
            if has_more := count == most or room < 0:
                break
            _send(found)
        walk = scan.walk
        unread = [f"{scan.name(path)} was not searched: {why}" for path, why in walk.unread]
        left_out = {
            "ignored": walk.ignored,
            "closed": walk.closed,
            "secret": scan.secret,
            "unread": unread,
        }
        _send({"has_more": has_more, **left_out})
    except (re.error, OverflowError, RecursionError) as error:
        advice = "; escape it, or pass literal=true" if tool == "grep" else ""
        sys.exit(f"the pattern is not valid ({error}){advice}")
    except BadGlob as error:
        sys.exit(f"the glob is not valid ({error}); use * in their place")
    except OSError as error:
        sys.exit(error.strerror)


def _send(value: object) -> None:
    sys.stdout.buffer.write(json.dumps(value, ensure_ascii=False).encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()  # A search that runs out of time still gives what it has found.
