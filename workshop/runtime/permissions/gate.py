"""Decides each approval of one run: `deny` first, then `ask`, then the sandbox and `allow`."""

import asyncio
import os
import shlex
import zlib
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from workshop import events
from workshop.config.permission_rules import PermissionRule, parse, problem
from workshop.runtime.permissions import policy, secret_files
from workshop.runtime.permissions.policy import OUTSIDE, READERS, WRITERS, Allowing, Policy
from workshop.runtime.permissions.sandboxing import Sandboxing
from workshop.runtime.project import Project
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import DO_AS_TOLD, NO_WAY_AROUND, Request
from workshop.runtime.waits import Waits
from workshop.tools.base import OPENINGS, Approval, ToolError
from workshop.tools.files.paths import within
from workshop.types.errors import WorkshopError
from workshop.types.options import Offer, Options, split_answer
from workshop.util.secrets import is_secret_variable

if TYPE_CHECKING:
    from workshop.tools.sandbox.walls import Walls

SANDBOX = "sandbox"  # the name by which the run's own choice of it is listed and revoked
_NOBODY = "nobody is there to approve it"


def answers_offered(
    missing: Sequence[str], rules: Sequence[PermissionRule], *, has_sandbox: bool, why: str = ""
) -> tuple[Offer, ...]:
    """List the answers that an approval can take, each with all that it would allow."""
    offered = [Offer("once", f"once: {why}" if why else "once")]
    if missing:
        uses = " and every ".join(map(_use_of, missing))
        offered.append(Offer("run", f"for this run: every {uses}"))
    if saved := tuple(map(str, rules)):
        offered.append(Offer("rule", f"always in this project: {', '.join(saved)}", saved))
    if has_sandbox:
        meaning = "sandbox this run: edits and commands go unasked, within the workspace"
        offered.append(Offer("sandbox", meaning))
    return (*offered, Offer("no", "no"))


def _use_of(need: str) -> str:
    if need.startswith("read("):
        return f"read of {need.removeprefix('read(').removesuffix(')')}"
    if need in OPENINGS:
        return f"command with {OPENINGS[need]}"
    return "use outside the workspace or the sandbox" if need == OUTSIDE else f"{need} call"


async def ask(
    recorder: Recorder,
    waits: Waits,
    request: Request,
    approval: Approval,
    offered: tuple[Offer, ...],
) -> tuple[str, str]:
    """Return the answer, and the reason that came with a no."""
    outside = " (outside the workspace)" if approval.is_outside and approval.paths else ""
    summary = approval.summary + (outside if outside not in approval.summary else "")
    # The name is the same in any process that asks the same.
    name = f"{request.id}.{zlib.crc32(ascii((summary, approval.preview)).encode()):x}"
    shown = approval.tool, approval.preview, approval.language
    wait = events.Wait("approval", name, summary, ("yes", "no"), *shown, offers=offered)
    if early_answer := waits.take_early_answer(wait):
        return split_answer(early_answer)
    if waits.early_answer and waits.early_answer[0].id.startswith(f"{request.id}."):
        waits.early_answer = None
        changed = "what was to be approved has changed since, so that answer does not count"
        recorder.emit(events.Warned(changed), request)
    is_shown, answer, reason = waits.can_approve, "no", ""

    def announce() -> None:
        if is_shown:
            recorder.emit(events.ApprovalRequested.of(wait, request.args.get("call", "")), request)

    try:
        answer, reason = split_answer(await waits.answer_to(request, wait, announce))
        return answer, reason
    finally:
        if is_shown:
            recorder.emit(events.ApprovalAnswered(name, answer, reason), request)


class Permissions:
    def __init__(
        self, recorder: Recorder, waits: Waits, options: Options, own_tools: Container[str]
    ) -> None:
        self._recorder, self._waits = recorder, waits
        self._own_tools = own_tools  # The caller handed these to the run, and so has approved them.
        self.flags = options.allow
        self.granted: set[str] = set()  # for this run, until it ends or is interrupted
        self._settings = recorder.run.settings
        self._settings.sandbox |= options.sandbox  # The record keeps it for resumes and forks.
        self.sandboxing = Sandboxing(recorder.run)
        self.is_trusted = recorder.run.settings.trusted
        self.last_lacked: list[str] = []  # the permissions of the latest unattended refusal
        self._turn = asyncio.Lock()  # Approvals queue up, so one answer may cover the next.
        self._told: set[str] = set()
        self._announced = events.PermissionsChanged("ask")

    def use(self, project: Project) -> None:
        """Take a folder's settings as they are now."""
        run = self._recorder.run
        self._workspace, worktrees = Path(run.workspace), project.worktrees_folder(run)
        self._policy = Policy(project.config, self._workspace, worktrees)
        self.sandboxing.use(project)

    async def prepare(self) -> None:
        """Prove the sandbox before it is used, if it has been chosen."""
        if why := await self.sandboxing.prove():
            self._warn_once(f"the sandbox can't be used, so approvals are needed as usual: {why}")
        self.announce()

    def limit_trust(self, is_file_trusted: bool) -> None:
        """Distrust the run if this file is not trusted, since all its code shares one VM."""
        self._settings.trusted &= is_file_trusted
        self.is_trusted &= is_file_trusted

    # What is closed

    def walls(self) -> "Walls | None":
        """Return the limits on commands, if the sandbox is on. This searches the workspace."""
        if not self.sandboxing.is_on:
            return None
        workspace, guarded = self._workspace, self._policy.guarded
        below = (one for folder in self.sandboxing.writable for one in secret_files.below(folder))
        secrets = self._closed([*below, *secret_files.above(workspace)])
        return self.sandboxing.walls(
            list(policy.existing(guarded(*WRITERS), workspace)),
            [*policy.existing(guarded("read"), workspace), *secrets],
            self._hidden_variables(),
        )

    def _hidden_variables(self) -> tuple[str, ...]:
        allowing, policy = self._allowing(), self._policy
        return tuple(
            name
            for name, value in os.environ.items()
            if (is_secret_variable(name, value) and not allowing.opens_variable(name))
            or any(rules.has_pattern_for("env", name) for rules in (policy.deny, policy.ask))
        )

    def open_secrets(self) -> list[str]:
        return list(self._allowing().open_secrets())

    def _closed(self, secrets: list[Path]) -> list[Path]:
        allowing = self._allowing() if secrets else None
        return [secret for secret in secrets if allowing and not allowing.opens(secret)]

    def is_closed(self, path: Path) -> bool:
        """Whether a rule, or its being secret, keeps a file from being read unasked."""
        is_named, path = within(self._policy.guarded("read")), Path(os.path.abspath(path))
        is_secret = secret_files.is_secret(path) and bool(self._closed([path]))
        return is_secret or is_named(str(path)) or is_named(os.path.realpath(path))

    def check_host(self, host: str) -> None:
        self._check_not_denied(Approval("fetch", f"fetch from {host}", host=host))

    def check_open(self, name: str, paths: tuple[Path, ...]) -> None:
        self._check_not_denied(Approval("read", f"use {name}", paths=paths), by_pattern=True)

    def unsearchable(self, folder: Path) -> list[str]:
        """List the globs that a search of `folder` must skip.

        A rule that names the folder itself is left out, since it was applied before the search.
        """
        return [glob for glob in self._policy.guarded("read") if not within((glob,))(str(folder))]

    def hides_something_in(self, folder: Path) -> bool:
        found = policy.existing(tuple(self.unsearchable(folder)), folder)
        return any(path.is_relative_to(folder) for path in found)

    # One approval

    async def require(self, request: Request, approval: Approval) -> None:
        self._check_not_denied(approval)
        if request.is_approved:
            return
        if not (self._policy.reason_to_ask(approval) or self._missing(approval)):
            return
        with self._waits.idle(request):
            await self._turn.acquire()
        try:
            why = await self._refusal(request, approval)
        finally:
            self._turn.release()
        if why:
            raise _refused(approval, why)

    def _check_not_denied(self, approval: Approval, *, by_pattern: bool = False) -> None:
        if rule := self._policy.deny.catching(approval, by_pattern=by_pattern):
            raise _refused(approval, f"the operator's rules deny {rule}")

    def _allowing(self) -> Allowing:
        files = {name for name in self.granted if name.startswith("read(")}
        own = [*parse([*self.flags, *files]), *map(PermissionRule, self.granted - files)]
        allowing = self._policy.allowing(own, is_trusted=self.is_trusted)
        allowing.is_sandboxed = self.sandboxing.is_on
        self._warn_once(self._policy.problem)
        return allowing

    def _missing(self, approval: Approval) -> list[str]:
        """List what would have to be allowed: the tool, and the reading of each secret file."""
        for_tool = self._missing_for_tool(approval)
        if approval.command and for_tool:  # The operator will see the line, and can judge it.
            return for_tool
        for_secrets = self._missing_for_secrets(approval)
        if for_secrets and approval.tool in READERS and not approval.secrets:
            return for_secrets  # Such a rule reaches outside the workspace too.
        return for_tool + for_secrets

    def _missing_for_secrets(self, approval: Approval) -> list[str]:
        secrets = list(approval.secrets)
        if approval.paths and approval.tool not in ("ls", "find"):  # A name is no secret.
            secrets += list(filter(secret_files.is_secret, dict.fromkeys(approval.paths)))[:1]
        if approval.command and approval.folder:
            if self._allowing().lets_read_anything(approval.command):
                return []
            secrets += secret_files.read_by(approval.command, approval.folder)
        if approval.is_sandboxed:
            secrets = [secret for secret in secrets if not self.sandboxing.hides(secret)]
        rules = (self._allowing().rule_to_read(secret) for secret in self._closed(secrets))
        return list(dict.fromkeys(rules))

    def _missing_for_tool(self, approval: Approval) -> list[str]:
        is_own = approval.is_users_own and (self.is_trusted or approval.tool in self._own_tools)
        if approval.is_free or is_own:
            return []
        allowing = self._allowing()
        if self.sandboxing.frees(approval, self.is_trusted):
            return allowing.unopened(approval)
        missing = allowing.missing(approval, is_protected=True)
        if missing and not self.sandboxing.protects(approval):  # This may have to ask git.
            missing = allowing.missing(approval)
        return missing + allowing.unopened(approval)

    async def _refusal(self, request: Request, approval: Approval) -> str | None:
        must_ask, missing = self._policy.reason_to_ask(approval), self._missing(approval)
        if not (must_ask or missing):  # An answer to one before it has covered it.
            return None
        waits = self._waits
        if not (waits.can_approve or waits.parks):
            self._require_trust_in_rules(approval)
            why = f"; {must_ask}, and nobody is there" if must_ask else ""
            shell = "" if must_ask else self._flag_advice(approval)
            self._warn_once(f"refused to {approval.summary}{why}", request, why + shell, shell)
            self.last_lacked = [] if must_ask else missing
            return _NOBODY
        if must_ask:  # No answer could spare the operator the next time.
            offers = answers_offered([], [], has_sandbox=False, why=must_ask)
        else:
            secrets = [need for need in missing if need.startswith("read(")]
            has_sandbox = not secrets and await self.sandboxing.would_free(approval)
            allowing = self._allowing()
            is_for_tool = bool({*missing} - {*secrets, *approval.opens})
            rules = allowing.proposal(approval) if is_for_tool else []
            rules += allowing.proposal_to_open(approval)
            rules = self._savable([*rules, *parse(secrets)], approval)
            why = "it reads a secret file" if secrets else ""
            offers = answers_offered(missing, rules, has_sandbox=has_sandbox, why=why)
        answer, reason = await ask(self._recorder, waits, request, approval, offers)
        if answer == "no":
            if reason:
                raise _refused(approval, f'the operator said no, and added: "{reason}"', DO_AS_TOLD)
            return "the operator said no" if waits.can_approve or waits.parks else _NOBODY
        self.granted.update(missing if answer == "run" else ())
        self._settings.sandbox |= answer == SANDBOX
        if answer == "rule":
            self._save(rule for offer in offers for rule in offer.rules)
        await self.prepare()
        return None

    def _require_trust_in_rules(self, approval: Approval) -> None:
        """Stop the run, and not only the call, if a rule that waits for trust would allow it."""
        config = self._policy.config
        held = [part for part in config.lapsed_parts if part.kind == "allow" and self.is_trusted]
        for part in held:
            if not self._policy.allowing(parse([part.key]), is_trusted=False).missing(approval):
                raise config.needs_trust(part, f"the permission to {approval.summary}")

    def _savable(self, rules: list[PermissionRule], approval: Approval) -> list[PermissionRule]:
        """Offer to save rules only if they would apply and would read back unchanged."""
        if self._settings.queued:  # Whoever answers must not widen the worker.
            return []
        if not (self.is_trusted and self._policy.is_here) or self.sandboxing.protects(approval):
            return []
        texts = [str(rule) for rule in rules]
        is_sound = "".join(texts).isprintable() and not problem(texts, narrows=False)
        return rules if is_sound and parse(texts) == rules else []

    def _save(self, rules: Iterable[str]) -> None:
        try:
            self._policy.saved.add(parse(rules))
        except WorkshopError as error:
            self._warn_once(f"the rule was not saved: {error}")

    def _flag_advice(self, approval: Approval) -> str:
        flags = " ".join(f"--allow {shlex.quote(need)}" for need in self._missing(approval))
        if_trusted = self._policy.allowing([], is_trusted=True)
        is_standing = self._missing_for_tool(approval) and not if_trusted.missing(approval)
        if approval.is_users_own or is_standing:
            flags += ", or read the agent and run `workshop trust` in its project"
        return f"; to permit it, run with {flags}"

    # What the operator sees and takes back

    def choose_mode(self, mode: str) -> None:
        """Judge later calls by another mode. An approval that is open still needs its answer."""
        settings = self._settings
        if settings.queued:  # Whoever attends must not widen the worker.
            raise WorkshopError("a queued run has the permissions of its worker")
        if mode not in (modes := self._announced.modes):
            raise WorkshopError(f"'{mode}' is not one of this run's modes: {', '.join(modes)}")
        settings.sandbox, settings.accepts_edits = mode == SANDBOX, mode == "edits"
        self._recorder.save_record()
        self._preparing = asyncio.ensure_future(self.prepare())

    def revoke(self, name: str) -> None:
        flags = [str(rule) for rule in parse(self.flags)]
        saved = [rule for rule in self._policy.saved_rules() if str(rule) == name]
        if name == SANDBOX and self._settings.sandbox:
            self._settings.sandbox = False
            if self._policy.saved.sandbox_choice():
                self._policy.saved.choose_sandbox(False)
        elif not (saved or name in flags or name in self.granted):
            raise WorkshopError(
                f"'{name}' is neither a saved rule nor one of this run's; "
                "a rule in the settings is taken back by editing its file"
            )
        for rule in saved:
            self._policy.saved.remove(rule)
        self.flags = tuple(flag for flag in flags if flag != name)
        self.granted.discard(name)
        self.announce()

    def announce(self) -> None:
        """Tell whoever is there to watch how the permissions stand, if that has changed."""
        if not (self._recorder.is_live and self._waits.can_approve):
            return
        own = [*map(str, parse(self.flags)), *sorted(self.granted)]
        own += [SANDBOX] if self._settings.sandbox and self.sandboxing.is_on else []
        rules = self._policy.listing(is_trusted=self.is_trusted)
        rules += [events.RuleInForce("allow", name, "run") for name in dict.fromkeys(own)]
        allows_all = self._allowing().names("*")
        mode: events.Mode = "edits" if self._settings.accepts_edits else "ask"
        mode = "sandbox" if self.sandboxing.is_on else "all" if allows_all else mode
        modes, before = self.sandboxing.modes(allows_all=allows_all), self._announced
        now = events.PermissionsChanged(mode, tuple(rules), modes)
        if (now.mode, now.rules, now.modes) != (before.mode, before.rules, before.modes):
            self._announced = now
            self._recorder.emit(now)

    def _warn_once(
        self, message: str, request: Request | None = None, topic: str = "", shell: str = ""
    ) -> None:
        if message and (topic or message) not in self._told:
            self._told.add(topic or message)
            self._recorder.emit(events.Warned(message, shell), request)


def _refused(approval: Approval, why: str, advice: str = NO_WAY_AROUND) -> ToolError:
    return ToolError(
        f"permission to {approval.summary} was refused: {why}. Nothing was done{advice}",
        denied=True,
    )
