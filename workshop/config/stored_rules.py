"""Permission rules from outside workshop.toml: those saved from approvals, and Claude Code's."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from workshop.config.permission_rules import BadRule, PermissionRule, escaped, parse, problem
from workshop.config.reading import json_of, read_text, tidied
from workshop.config.values import Config
from workshop.types.errors import WorkshopError
from workshop.util.files import sha256, write_atomically, writing
from workshop.util.git import repository_root
from workshop.util.text import one_line

_CLAUDE_FILES = (".claude/settings.json", ".claude/settings.local.json")
_CLAUDE_TOOLS = {
    "bash": ["bash"],
    "read": ["read", "grep"],
    "grep": ["grep"],
    "glob": ["find"],
    "ls": ["ls"],
    "edit": ["edit", "write"],
    "multiedit": ["edit"],
    "write": ["write"],
    "webfetch": ["fetch"],
    "websearch": ["search"],
    "*": ["all"],
}


class SavedRules:
    """One file for each project, with a rule on each line. Every look reads it afresh."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @cached_property
    def _project(self) -> str:
        return os.path.realpath(self._config.project)

    @cached_property
    def _file(self) -> Path:
        digest = sha256(os.fsencode(self._project))
        return self._config.data / "permissions" / digest

    def read(self) -> list[PermissionRule]:
        rules = []
        for number, line in enumerate(read_text(self._file).splitlines(), 1):
            if line.lstrip().startswith("#"):
                continue
            try:
                rules += parse([line])
            except BadRule as error:
                raise WorkshopError(f"{self._file}:{number}: {error}") from None
        return rules

    def add(self, rules: Iterable[PermissionRule]) -> None:
        self._write(dict.fromkeys([*self.read(), *rules]))

    def remove(self, rule: PermissionRule) -> None:
        self._write(kept for kept in self.read() if kept != rule)

    def sandbox_choice(self) -> bool | None:
        """Return the answer to the coder's offer of the sandbox, or None if it was never made."""
        return {"yes": True, "no": False}.get(read_text(self._file.with_suffix(".sandbox")).strip())

    def choose_sandbox(self, is_wanted: bool) -> None:
        _save(self._file.with_suffix(".sandbox"), "yes\n" if is_wanted else "no\n")

    def _write(self, rules: Iterable[PermissionRule]) -> None:
        text = f"# Allowed in {self._project!a}\n" + "".join(f"{rule}\n" for rule in rules)
        _save(self._file, text)


def _save(file: Path, text: str) -> None:
    with writing(file):
        write_atomically(file, text.encode(), 0o600)


def denied_by_claude_code(workspace: Path, project: Path) -> tuple[list[str], list[str]]:
    """Return the rules in Workshop's own form, and a notice for each that has none."""
    rules: list[str] = []
    notices: list[str] = []
    for folder in dict.fromkeys([workspace, project, repository_root(workspace)]):
        start = "." if folder == project else escaped(folder)
        for file in (folder / name for name in _CLAUDE_FILES):
            for text in _deny_list(file):
                ours = _translated(text.strip(), start)
                if problem(ours, narrows=True):
                    notices.append(f"{file}: the rule '{one_line(text)}' can't be applied here")
                else:
                    rules += ours
    return rules, notices


def _deny_list(file: Path) -> list[str]:
    """A fault stops Workshop only if it may hide a rule, since the file is another program's."""
    if not file.is_file() or '"deny"' not in (text := tidied(read_text(file))):
        return []
    try:
        rules = json_of(file, text).get("permissions", {}).get("deny") or []
    except WorkshopError as error:
        raise WorkshopError(f"{error}. Its deny rules can't be read until then") from None
    except AttributeError:
        rules = None
    if not (isinstance(rules, list) and all(isinstance(rule, str) for rule in rules)):
        raise WorkshopError(f'{file}: write it as {{"permissions": {{"deny": ["Read(.env)"]}}}}')
    return rules


def _translated(rule: str, start: str) -> list[str]:
    name, _, pattern = rule.removesuffix(")").partition("(")
    name, pattern = name.strip(), pattern.strip()
    if name.startswith("mcp__"):
        server, _, tool = name.removeprefix("mcp__").partition("__")
        return [f"{server}.{tool or '*'}"]
    tools = _CLAUDE_TOOLS.get(name.lower(), [])  # Workshop has no counterpart of the others.
    if not tools or pattern in ("", "*"):
        return tools
    match tools[0]:
        case "bash":
            return [f"bash({pattern})".replace("\xa0", " ")]  # Pasting brings no-break spaces.
        case "fetch":
            return [f"fetch({pattern.removeprefix('domain:').strip()})"]
        case "edit" | "write" if not pattern.startswith("!"):
            return [f"edit({_glob(pattern, start)})"]
        case "read" | "grep" | "find" | "ls" if not pattern.startswith("!"):
            return [f"read({_glob(pattern, start)})"]
    return []  # Without an exception to a rule, that rule only closes more.


def _glob(pattern: str, start: str) -> str:
    """Convert a gitignore pattern, in which // is the file system's root and / the project's."""
    pattern = re.sub(r"[{}]", r"\\\g<0>", pattern)
    if pattern.startswith(("//", "~/")):
        return pattern.removeprefix("/")
    if pattern.startswith(("/", "./")):
        return f"{start}/{pattern.partition('/')[2]}"
    is_at_any_depth = "/" not in pattern.removesuffix("/**").removesuffix("/")
    return f"{start}/**/{pattern}" if is_at_any_depth else f"{start}/{pattern}"
