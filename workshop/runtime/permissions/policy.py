"""The rules that are in force for one run, wherever each came from, and what they decide."""

from pathlib import Path

from workshop.config import Config
from workshop.config.permission_rules import PermissionRule, parse
from workshop.config.saved_rules import SavedRules
from workshop.errors import WorkshopError
from workshop.events import RuleInForce
from workshop.runtime.permissions.path_rules import Roots
from workshop.runtime.permissions.rule_set import Allowing, Narrowing
from workshop.tools.base import Approval


class Policy:
    def __init__(self, config: Config, workspace: Path, worktrees: Path) -> None:
        self.config, self.saved = config, SavedRules(config)
        self.is_here = workspace.is_relative_to(config.project)  # or else its folder is gone
        self._roots = Roots(config.project if self.is_here else workspace, worktrees)
        self.deny = Narrowing(parse(config.permissions.deny), self._roots)
        self.ask = Narrowing(parse(config.permissions.ask), self._roots)
        self._configured = parse(config.allow) if self.is_here else []
        self.problem = ""  # why the saved rules can't be read

    def allowing(self, rules: list[PermissionRule], *, is_trusted: bool) -> Allowing:
        """Combine `rules` with the configured and saved ones, which only a trusted agent gets."""
        standing = [*self._configured, *self.saved_rules()] if is_trusted else []
        return Allowing([*rules, *standing], self._roots)

    def saved_rules(self) -> list[PermissionRule]:
        try:
            return self.saved.read() if self.is_here else []
        except WorkshopError as error:
            self.problem = f"{error}; until it is mended, no saved rule applies"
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
