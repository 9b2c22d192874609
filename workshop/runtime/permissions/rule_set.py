"""A list of rules, and what it has to say about one thing that a tool is about to do."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from workshop.config.permission_rules import PermissionRule, parse
from workshop.errors import did_you_mean
from workshop.runtime.permissions import path_rules, shell_rules
from workshop.runtime.permissions.path_rules import Roots
from workshop.tools.base import Approval
from workshop.tools.files.path_globs import within

OUTSIDE = "outside"  # the permission to write outside the workspace
READERS, WRITERS = ("read", "ls", "find", "grep"), ("edit", "write")
_GROUPS = {"all": ["*"], "web": ["fetch", "search"]}
_INCLUDED = {name: ["worktree"] for name in ("bash", *WRITERS)}  # only where a rule allows


def needs_of(approval: Approval) -> list[str]:
    return [approval.tool, OUTSIDE] if approval.is_outside else [approval.tool]


def misspelt(words: Iterable[str], source: str) -> list[str]:
    """Warn of misspelt names in --allow. A name that the agent's `source` uses is left alone."""
    known = [*_GROUPS, *_GROUPS["web"], *_INCLUDED, OUTSIDE, "worktree", *READERS]
    return [
        f"--allow {word} names no built-in tool{hint}"
        for word in sorted({rule.tool for rule in parse(words)})
        if word not in known and word not in source and (hint := did_you_mean(word, known))
    ]


class _RuleSet:
    def __init__(self, rules: Iterable[PermissionRule], roots: Roots) -> None:
        self.rules, self._roots = list(rules), roots

    def patterns(self, *tools: str) -> list[str]:
        return [rule.pattern for rule in self.rules if rule.pattern and rule.tool in tools]


class Allowing(_RuleSet):
    """The `allow` rules, which apply only to what they cover beyond doubt."""

    def missing(self, approval: Approval, *, is_protected: bool = False) -> list[str]:
        """List the permissions that the rules don't give. No pattern reaches a protected file."""
        needs = [need for need in needs_of(approval) if not self.names(need)]
        if not needs or is_protected or not self._covers(approval):
            return needs
        # What a command runs may have been edited unasked, so no pattern lets it leave the sandbox.
        return [need for need in needs if need == OUTSIDE and approval.command is not None]

    def names(self, need: str) -> bool:
        return any(
            fnmatchcase(need, name)
            for rule in self.rules
            if not rule.pattern
            for name in (rule.tool, *_GROUPS.get(rule.tool, ()), *_INCLUDED.get(rule.tool, ()))
        )

    def _covers(self, approval: Approval) -> bool:
        if approval.command is not None:
            return shell_rules.covers(self.patterns("bash"), approval.command)
        if not approval.paths:
            return False
        patterns = self.patterns(*(WRITERS if approval.tool in WRITERS else ["read"]))
        globs = self._roots.globs(patterns, narrows=False)
        return within(globs, any_case=False)(str(approval.paths[-1]))

    def proposal(self, approval: Approval) -> list[PermissionRule]:
        """Return the narrowest useful rules that would cover the approval, if there are any."""
        if approval.is_outside:
            return []
        if approval.tool == "bash":
            patterns = shell_rules.proposal(self.patterns("bash"), approval.command or "")
            return [PermissionRule("bash", pattern) for pattern in patterns]
        if not approval.paths:
            return [PermissionRule(approval.tool)]
        if approval.tool in WRITERS:
            return [PermissionRule("edit", "./**")]
        return [PermissionRule("read", path_rules.escaped(approval.paths[-1]))]


class Narrowing(_RuleSet):
    """The `deny` or the `ask` rules, which apply to anything that they touch."""

    def globs(self, *tools: str) -> tuple[str, ...]:
        return self._roots.globs(self.patterns(*tools), narrows=True)

    def catching(self, approval: Approval, *, by_pattern: bool = False) -> PermissionRule | None:
        rules = (rule for rule in self.rules if rule.pattern or not by_pattern)
        return next((rule for rule in rules if self._catches(rule, approval)), None)

    def may_catch(self, approval: Approval) -> PermissionRule | None:
        """Find a rule that a command might turn out to break once it runs."""
        for pattern in self.patterns("bash"):
            if approval.command and shell_rules.may_catch(pattern, approval.command):
                return PermissionRule("bash", pattern)
        return None

    def _catches(self, rule: PermissionRule, approval: Approval) -> bool:
        if not rule.pattern:
            names = (name := rule.tool.lower(), *_GROUPS.get(name, ()))
            return any(fnmatchcase(it.lower(), name) for it in needs_of(approval) for name in names)
        if rule.tool == "bash":
            if approval.command is None:  # Nobody can say which commands these will be.
                return approval.tool == "bash"
            return shell_rules.catches(rule.pattern, approval.command)
        if rule.tool in WRITERS and approval.tool not in WRITERS:
            return False
        is_named = within(self._roots.globs([rule.pattern], narrows=True))
        return any(is_named(str(path)) for path in approval.paths)
