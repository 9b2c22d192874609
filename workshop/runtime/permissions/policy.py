"""The rules and the sandbox that are in force for one run, and what they decide."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from workshop.config import Config
from workshop.config.permission_rules import GLOB_CHARACTER, PermissionRule, escaped, parse
from workshop.config.stored_rules import SavedRules
from workshop.events import RuleInForce
from workshop.runtime.permissions import secret_files, shell_rules
from workshop.tools.base import OPENINGS, Approval
from workshop.tools.files.paths import within
from workshop.types.errors import WorkshopError, did_you_mean
from workshop.util.files import real_path
from workshop.util.secrets import is_secret_file

OUTSIDE = "outside"  # the permission to write outside the workspace
READERS, WRITERS = ("read", "ls", "find", "grep"), ("edit", "write")
_ENDS_A_RULE = re.compile(r"""[(),'"\s]""")
_BYSTANDERS = ("cd *", "echo *", "grep *", "head *", "tail *", "wc *")
_PART_OF_A_COMMIT = ("git add *", "git status *", "git diff *", "git log *")
_GROUPS = {"all": ["*"], "web": ["fetch", "search"]}
_INCLUDED = {name: ["worktree"] for name in ("bash", *WRITERS)}  # only where a rule allows


class Roots(Struct, frozen=True):
    """The folders from which a relative pattern starts."""

    project: Path
    worktrees: Path  # Each folder in it is a copy of the project.

    def globs(self, patterns: Iterable[str], *, narrows: bool) -> tuple[str, ...]:
        """Turn patterns into globs. Those of `deny` and `ask` also cover the targets of links."""
        return tuple(glob for each in patterns for glob in self._globs(each, narrows))

    def _globs(self, pattern: str, narrows: bool) -> Iterator[str]:
        pattern = os.path.expanduser(pattern).rstrip("/") or "/"
        is_name = "/" not in pattern and pattern not in (".", "..")
        if is_name and narrows:
            yield f"/**/{pattern}"
        for root in (escaped(self.project), f"{escaped(os.path.realpath(self.worktrees))}/*"):
            yield os.path.normpath(os.path.join(root, "**" if is_name else "", pattern))
        if narrows or os.path.isabs(pattern):
            parts = Path(pattern).parts
            wild = (at for at, part in enumerate(parts) if GLOB_CHARACTER.search(part))
            fixed = next(wild, len(parts))
            start = os.path.realpath(self.project.joinpath(*parts[:fixed]))
            yield os.path.join(escaped(start), *parts[fixed:])


def existing(globs: tuple[str, ...], folder: Path) -> Iterator[Path]:
    """Find what the globs name today. A name that may be anywhere is sought in `folder` only."""
    if not globs:
        return
    from wcmatch import glob

    inside = ("/**/", f"{escaped(folder)}/")
    deep = tuple(pattern for pattern in globs if pattern.startswith(inside) and "**/" in pattern)
    if deep:
        yield from _search(deep, folder)
    if others := [pattern.removesuffix("/**") for pattern in globs if pattern not in deep]:
        flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE
        yield from map(Path, glob.iglob(others, flags=flags))


def _search(globs: tuple[str, ...], folder: Path) -> Iterator[Path]:
    """Walk `folder` for matches. Names are tested first, since this precedes each command."""
    from wcmatch import fnmatch

    # Braces may hold a slash, and then the last part of a glob says nothing about the name.
    ends = [
        "*" if "}" in pattern else pattern.removesuffix("/**").rpartition("/")[2]
        for pattern in globs
    ]
    patterns, _ = fnmatch.translate(ends, flags=fnmatch.DOTMATCH | fnmatch.IGNORECASE)
    may_fit, is_named = re.compile("|".join(patterns)).match, within(globs)
    is_all_named, pending = is_named(str(folder)), [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if is_all_named or (may_fit(entry.name) and is_named(entry.path)):
                    yield Path(entry.path)
                elif entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                    pending.append(entry.path)


def needs_of(approval: Approval) -> list[str]:
    return [approval.tool, OUTSIDE] if approval.is_outside else [approval.tool]


def misspelt(words: Iterable[str], source: str) -> list[str]:
    """Warn of misspelt names in --allow. A name that the agent's `source` uses is left alone."""
    known = [*_GROUPS, *_GROUPS["web"], *_INCLUDED, OUTSIDE, "worktree", *READERS, *OPENINGS]
    return [
        f"the permission {word} names no built-in tool{hint}"
        for word in sorted({rule.tool for rule in parse(words)})
        if word not in known and word not in source and (hint := did_you_mean(word, known))
    ]


class _RuleSet:
    def __init__(self, rules: Iterable[PermissionRule], roots: Roots) -> None:
        self.rules, self._roots = list(rules), roots

    def patterns(self, *tools: str) -> list[str]:
        return [rule.pattern for rule in self.rules if rule.pattern and rule.tool in tools]

    def has_pattern_for(self, tool: str, name: str) -> bool:
        """Whether a rule names this host or variable."""
        return any(_is_named(name, pattern) for pattern in self.patterns(tool))


def _is_named(name: str, pattern: str) -> bool:
    return bool(name) and fnmatchcase(name.lower().rstrip("."), pattern.lower().rstrip("."))


class Allowing(_RuleSet):
    """The `allow` rules, which apply only to what they cover beyond doubt."""

    is_sandboxed = False  # Then only a rule that names `outside` allows it.

    def unopened(self, approval: Approval) -> list[str]:
        """List what a command asks of the sandbox, and no rule gives it."""

        def is_covered(need: str) -> bool:
            line = approval.command or ""
            return bool(self.patterns(need)) and shell_rules.covers(self._opening(need), line)

        return [need for need in approval.opens if not (self.names(need) or is_covered(need))]

    def proposal_to_open(self, approval: Approval) -> list[PermissionRule]:
        return [
            PermissionRule(need, pattern)
            for need in self.unopened(approval)
            for pattern in shell_rules.proposal(self._opening(need), approval.command or "")
        ]

    def _opening(self, need: str) -> list[str]:
        """Add the commands that gain nothing from an opening to those that the rules name."""
        may_commit = need == "git" and shell_rules.covers(self.patterns(need), "git commit -m x")
        return [*self.patterns(need), *_BYSTANDERS, *(_PART_OF_A_COMMIT if may_commit else ())]

    def missing(self, approval: Approval, *, is_protected: bool = False) -> list[str]:
        """List the permissions that the rules don't give. No pattern reaches a protected file."""
        needs = [need for need in needs_of(approval) if not self.names(need)]
        if not needs or is_protected or not self._covers(approval):
            return needs
        # What a command runs may have been edited unasked, so no pattern lets it leave the sandbox.
        return [need for need in needs if need == OUTSIDE and approval.command is not None]

    def open_secrets(self) -> tuple[str, ...]:
        """Return the globs of the secret files that may be read. A bare `read` opens none."""
        if self.names("*"):
            return ("/**/*",)
        return self._roots.globs(self.patterns("read"), narrows=False)

    def opens(self, secret: Path) -> bool:
        return any(map(within(self.open_secrets(), any_case=False), _names_of(secret)))

    def opens_variable(self, name: str) -> bool:
        return self.names("*") or self.has_pattern_for("env", name)

    def lets_read_anything(self, command: str) -> bool:
        """Whether every command is allowed, or this very line is, secret files and all."""
        exact = [pattern for pattern in self.patterns("bash") if "*" not in pattern]
        return self.names("bash") or shell_rules.covers(exact, command)

    def rule_to_read(self, secret: Path) -> str:
        real, project = real_path(secret), self._roots.project
        name = f"./{real.relative_to(project)}" if real.is_relative_to(project) else str(real)
        return f"read({_ENDS_A_RULE.sub('?', escaped(name))})"

    def names(self, need: str) -> bool:
        if need == OUTSIDE and self.is_sandboxed:
            return PermissionRule(OUTSIDE) in self.rules
        return any(
            fnmatchcase(need, name)
            for rule in self.rules
            if not rule.pattern
            for name in (rule.tool, *_GROUPS.get(rule.tool, ()), *_INCLUDED.get(rule.tool, ()))
        )

    def _covers(self, approval: Approval) -> bool:
        if approval.command is not None:
            return shell_rules.covers(self.patterns("bash"), approval.command, approval.folder)
        if not approval.paths:
            return self.has_pattern_for("fetch", approval.host)
        patterns = self.patterns(*(WRITERS if approval.tool in WRITERS else ["read"]))
        globs = self._roots.globs(patterns, narrows=False)
        return within(globs, any_case=False)(str(approval.paths[-1]))

    def proposal(self, approval: Approval) -> list[PermissionRule]:
        """Return the narrowest useful rules that would cover the approval, if there are any."""
        if approval.is_outside:
            return []
        if approval.tool == "bash":
            patterns = shell_rules.proposal(
                self.patterns("bash"), approval.command or "", approval.folder
            )
            return [PermissionRule("bash", pattern) for pattern in patterns]
        if not approval.paths:
            return [PermissionRule(approval.tool)]
        if approval.tool in WRITERS:
            return [PermissionRule("edit", "./**")]
        return [PermissionRule("read", escaped(approval.paths[-1]))]


def _names_of(path: Path) -> tuple[str, ...]:
    """A link opens its target only if the target is not secret by its own name."""
    real = real_path(path)
    return (str(real),) if is_secret_file(real) else (str(real), str(path))


class Narrowing(_RuleSet):
    """The `deny` or the `ask` rules, which apply to anything that they touch."""

    def globs(self, *tools: str) -> tuple[str, ...]:
        return self._roots.globs(self.patterns(*tools), narrows=True)

    def catching(self, approval: Approval, *, by_pattern: bool = False) -> PermissionRule | None:
        rules = (rule for rule in self.rules if rule.pattern or not by_pattern)
        paths = _paths_of(approval) if self.patterns("read", *WRITERS) else []
        return next((rule for rule in rules if self._catches(rule, approval, paths)), None)

    def may_catch(self, approval: Approval) -> PermissionRule | None:
        """Find a rule that a command might turn out to break once it runs."""
        for tool in ("bash", *approval.opens):
            for pattern in self.patterns(tool):
                if approval.command and shell_rules.may_catch(pattern, approval.command):
                    return PermissionRule(tool, pattern)
        return None

    def _catches(self, rule: PermissionRule, approval: Approval, paths: list[Path]) -> bool:
        if not rule.pattern:
            names = (name := rule.tool.lower(), *_GROUPS.get(name, ()))
            needs = [*needs_of(approval), *approval.opens]
            return any(fnmatchcase(need.lower(), name) for need in needs for name in names)
        if rule.tool in OPENINGS:
            is_opened = rule.tool in approval.opens
            return is_opened and shell_rules.catches(rule.pattern, approval.command or "")
        if rule.tool == "bash":
            if approval.command is None:  # Nobody can say which commands these will be.
                return approval.tool == "bash"
            return shell_rules.catches(rule.pattern, approval.command)
        if rule.tool in ("fetch", "env"):
            return rule.tool == "fetch" and _is_named(approval.host, rule.pattern)
        if rule.tool in WRITERS and approval.tool not in WRITERS:
            return False
        is_named = within(self._roots.globs([rule.pattern], narrows=True))
        return any(is_named(str(path)) for path in paths)


def _paths_of(approval: Approval) -> list[Path]:
    """List the files that a call names. The sandbox itself keeps a command from closed ones."""
    if not (approval.command and approval.folder) or approval.is_sandboxed:
        return list(approval.paths)
    named = secret_files.named_by(approval.command, approval.folder)
    return [*named, *map(real_path, named)]


class Policy:
    def __init__(self, config: Config, workspace: Path, worktrees: Path) -> None:
        self.config, self.saved = config, SavedRules(config)
        self.is_here = workspace.is_relative_to(config.project)  # or else its folder is gone
        self._roots = Roots(config.project if self.is_here else workspace, worktrees)
        self.deny = Narrowing(parse(config.permissions.deny), self._roots)
        self.ask = Narrowing(parse(config.permissions.ask), self._roots)
        self._configured = parse(config.permissions.allow) if self.is_here else []
        self.problem = ""  # why the saved rules can't be read

    def allowing(self, rules: list[PermissionRule], *, is_trusted: bool) -> Allowing:
        """Combine `rules` with the configured and saved ones, which only a trusted agent gets."""
        standing = [*self._configured, *self.saved_rules()] if is_trusted else []
        return Allowing([*rules, *standing], self._roots)

    def saved_rules(self) -> list[PermissionRule]:
        try:
            return self.saved.read() if self.is_here else []
        except WorkshopError as error:
            self.problem = f"{error}; until it is fixed, no saved rule applies"
            return []

    def reason_to_ask(self, approval: Approval) -> str:
        """Say why the operator must be asked despite any `allow` rule, if they must."""
        if rule := self.ask.catching(approval):
            return f"the rule {rule} says to ask each time"
        if rule := self.deny.may_catch(approval) or self.ask.may_catch(approval):
            return f"the line can't be checked against {rule} before it runs"
        return ""

    def guarded(self, *tools: str) -> tuple[str, ...]:
        """Return the globs of the paths that `deny` or `ask` names for these tools."""
        return self.deny.globs(*tools) + self.ask.globs(*tools)

    def listing(self, *, is_trusted: bool) -> list[RuleInForce]:
        rules = [RuleInForce("deny", str(rule), "settings") for rule in self.deny.rules]
        rules += [RuleInForce("ask", str(rule), "settings") for rule in self.ask.rules]
        if is_trusted:
            rules += [RuleInForce("allow", str(rule), "settings") for rule in self._configured]
            rules += [RuleInForce("allow", str(rule), "saved") for rule in self.saved_rules()]
        return rules
