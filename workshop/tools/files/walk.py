"""Globs, and a walk of a folder that leaves out what git would."""

import functools
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from workshop.tools.files.textfile import open_regular

_GLOB_PART = re.compile(
    r"(?P<folders>(?<![^/])(?:\*\*+/)+)|(?P<all>(?<![^/])\*\*+$)|(?P<star>\*+)|(?P<one>\?)"
    r"|\[(?P<negated>[!^]?+)(?P<set>\]?+(?:\[:\w+:\]|\\.|[^\]])*)\]|\\?(?P<plain>.)",
    re.S,
)
_WILDCARDS = {"folders": "(?:[^/]+/)*", "all": ".+", "star": "[^/]*", "one": "[^/]"}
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


def without_posix_classes(pattern: str) -> str:
    """Python would take `[[:digit:]]` for something else, and say nothing."""
    return re.sub(r"\[:(\w+):\]", lambda name: _POSIX_CLASSES.get(name[1], name[0]), pattern)


def glob_to_regex(glob: str) -> str:
    """By git's rules: a glob with no slash matches a name at any depth."""

    def translate(part: re.Match[str]) -> str:
        if part.lastgroup == "set":
            members = without_posix_classes(re.sub(r"\\([a-zA-Z0-9])", r"\1", part["set"]))
            return f"(?!/)[{'^' * bool(part['negated'])}{members}]"
        return _WILDCARDS.get(part.lastgroup or "") or re.escape(part["plain"])

    anywhere = "" if "/" in glob else "(?:.*/)?"
    return anywhere + _GLOB_PART.sub(translate, glob.removeprefix("/"))


def expand_braces(glob: str) -> list[str]:
    if not (group := re.search(r"(?<!\\)\{([^{}]*,[^{}]*)\}", glob)):
        return [glob]
    choices = (glob[: group.start()] + word + glob[group.end() :] for word in group[1].split(","))
    return [expanded for choice in choices for expanded in expand_braces(choice)]


class Rule(NamedTuple):
    prefix: int  # the length of its folder's path, with the slash
    pattern: re.Pattern[str]
    is_for_folders: bool
    ignores: bool


def _read_rules(folder: str, name: str) -> Iterator[Rule]:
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
        if line and not line.startswith("#"):
            with suppress(re.error):
                pattern = re.compile(glob_to_regex(line.removeprefix("!").removesuffix("/")), re.S)
                yield Rule(len(os.path.join(folder, "")), pattern, line[-1] == "/", line[0] != "!")


def _is_repository(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, ".git"))


@functools.cache
def _users_excludes() -> str:
    """The file of rules that git applies to every repository."""
    ask = ["git", "config", "--path", "core.excludesFile"]
    with suppress(OSError, subprocess.SubprocessError):
        named = subprocess.check_output(ask, cwd="/", stderr=subprocess.DEVNULL, timeout=2)
        return os.fsdecode(named).removesuffix("\n")
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(settings, "git", "ignore")


def _rules_in(folder: str, inherited: list[Rule]) -> list[Rule]:
    if _is_repository(folder):
        names = _users_excludes(), ".git/info/exclude"
        inherited = [rule for name in names for rule in _read_rules(folder, name)]
    return [*inherited, *_read_rules(folder, ".gitignore")]


def _is_ignored(path: str, is_folder: bool, rules: list[Rule]) -> bool:
    for prefix, pattern, is_for_folders, ignores in reversed(rules):
        if (is_folder or not is_for_folders) and pattern.fullmatch(path, prefix):
            return ignores
    return False


def _rules_above(start: str, workspace: str) -> list[Rule]:
    """From the repository's root down, or the workspace's if there is no repository."""
    upward = [start]
    while (parent := os.path.dirname(upward[-1])) != upward[-1]:
        upward.append(parent)
    top = next(filter(_is_repository, upward), workspace if workspace in upward else start)
    rules: list[Rule] = []
    for level in range(upward.index(top), 0, -1):
        rules = _rules_in(upward[level], rules)
        if _is_ignored(upward[level - 1], True, rules):
            rules = []  # whoever names an ignored folder wants to see into it
    return rules


class Walk:
    """Entries in the order of their names. No link is followed, and `.git` is never entered."""

    def __init__(self, start: str, workspace: str, include_ignored: bool) -> None:
        self._start, self._workspace, self._include_ignored = start, workspace, include_ignored
        self.ignored = 0
        self.unreadable = 0

    def entries(self, is_deep: bool = True) -> Iterator[os.DirEntry[str]]:
        pending = self._children(self._start, _rules_above(self._start, self._workspace))
        while pending:
            entry, rules = pending.pop()
            yield entry
            if is_deep and entry.is_dir(follow_symlinks=False):
                try:
                    pending += self._children(entry.path, rules)
                except OSError:
                    self.unreadable += 1

    def _children(
        self, folder: str, inherited: list[Rule]
    ) -> list[tuple[os.DirEntry[str], list[Rule]]]:
        rules = [] if self._include_ignored else _rules_in(folder, inherited)
        entries = [entry for entry in os.scandir(folder) if entry.name.lower() != ".git"]
        entries.sort(key=lambda entry: (entry.name.lower(), entry.name), reverse=True)
        kept = [
            (entry, rules)
            for entry in entries
            if not _is_ignored(entry.path, entry.is_dir(follow_symlinks=False), rules)
        ]
        self.ignored += len(entries) - len(kept)
        return kept
