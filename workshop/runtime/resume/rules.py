"""Whether a request gets its old answer, is made again, or is stale (docs/guides/resume.md)."""

import contextlib
import os
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from workshop.journal import Mark
from workshop.runtime.context import RunContext
from workshop.runtime.file_history import File, FileChange
from workshop.runtime.handlers import stores, tool_calls
from workshop.runtime.requests import Answer, Category, Reach, Request
from workshop.runtime.resume.dependencies import Dependencies, server_of
from workshop.runtime.resume.exchanges import Exchange, ExchangeRole, asked, first_difference
from workshop.runtime.resume.later_commands import LaterCommands
from workshop.runtime.resume.outside_edits import OutsideEdits, Survey
from workshop.runtime.resume.plan import Plan
from workshop.runtime.resume.rewind import Rewind
from workshop.types.errors import Diverged, WorkshopError
from workshop.types.messages import Json

FILES = (Reach.STORE, Reach.FILE)


class Stale(Struct, frozen=True):
    reason: str
    is_shared: bool = False  # A retried row can't take its old change from among the other rows'.


# An effect that had begun is "unknown": it is neither reused nor simply made again.
Verdict = Literal["reuse", "perform", "unknown"] | Stale


class Rules:
    def __init__(self, plan: Plan, run: RunContext) -> None:
        self._plan, self._run, self._dependencies = plan, run, Dependencies()
        self.to_retry = {old for old, mark in plan.set_aside if mark is Mark.TO_RETRY}
        self._changes = {entry.seq: FileChange.of(entry) for entry in plan.changes}
        own_files = {change.file for change in self._changes.values()}
        survey = Survey.of(run)
        self.outside_edits = OutsideEdits(run, plan.log.exchanges.done, own_files, survey)
        self.later_commands = LaterCommands(plan, run, own_files, survey)
        # These files' old changes stand like outside effects.
        self._pinned: set[File] = set()
        self._undated: set[File] = set()  # An older format kept no history of them.
        for old, _ in plan.set_aside:
            if old.request.reach in FILES and old.intents and not old.error:
                self._pin_if_need_be(old)
        linked = {seq for old, _ in plan.set_aside for seq in old.changes}
        gone = {entry.seq for entry in plan.changes if entry.superseded}
        ahead = (self._changes[seq] for seq in sorted(linked & self._changes.keys() - gone))
        self.rewind = Rewind(run, (one for one in ahead if one.file not in self._pinned), gone)
        if not (run.record.batch or run.private):  # Other rows rebuild what a batch has put back.
            in_use = {self._changes[seq].file for seq in self._changes.keys() - gone}
            put_back = {self._changes[seq].file for seq in linked & gone} - in_use
            self.rewind.note_edits_since(
                change for change in self._changes.values() if change.file in put_back
            )
        # When this attempt last really changed each file, and last replaced it whole.
        self._changed_at: dict[File, int] = {}
        self._replaced_at: dict[File, int] = {}
        for live in plan.log.exchanges.by_id.values():
            if live.answer and live.changes:
                self.note_change(live.request, live.origin)

    def _pin_if_need_be(self, old: Exchange) -> None:
        """A conversation's history stands, and after a failure finished items keep their counts."""
        changes, file = self.changes_of(old), self.file_of(old.request)
        is_counted = any(change.is_update for change in changes) and old not in self.to_retry
        if not changes:
            self._undated.add(file)
        if not changes or (self._plan.has_history if self._is_edit(old) else is_counted):
            self._pinned.add(file)

    def note_change(self, request: Request, seq: int) -> None:
        if request.reach in FILES:
            self._changed_at[file := self.file_of(request)] = seq
            if request.overwrites:
                self._replaced_at[file] = seq

    def changes_of(self, old: Exchange) -> list[FileChange]:
        return [self._changes[seq] for seq in old.changes if seq in self._changes]

    def file_of(self, request: Request) -> File:
        if request.reach is Reach.STORE:
            return stores.file_of(self._run, request)
        path = tool_calls.path_of(self._run, request)
        return File.in_workspace(path or Path(os.devnull), self._run.record)

    def _is_edit(self, old: Exchange) -> bool:
        return old.marker.seq < self._plan.reloaded_at

    def _stands(self, file: File) -> bool:
        return not self._run.private and (file in self._pinned or self.rewind.is_edited(file))

    # Matching

    def goes_by_step(self, request: Request) -> bool:
        """Say whether it matters at which step of the script an equal request stood."""
        is_change = request.category is Category.CHANGE
        if request.reach in FILES:
            return (is_change or request.reads_for_update) and self._stands(self.file_of(request))
        return request.kind.is_clock or (
            is_change and request.reach not in (Reach.SEARCH, Reach.WEB)
        )

    def has_same_model(self, request: Request, old: Exchange) -> bool:
        """Without a reload, another model counts only for the rounds that are yet to be had."""
        if request.category is not Category.MODEL_CALL:
            return True
        reply = old.data.get("value") or {}
        model = reply.get("in_place_of") or reply.get("model") or old.data.get("model")
        is_named_alike = request.args.get("model") == old.request.args.get("model")
        is_past = not self._is_edit(old) or model in self._run.record.settings.replaced
        with contextlib.suppress(WorkshopError):
            if model and not (is_named_alike and is_past):
                return bool(model == str(self._run.bindings.resolve(request.args)))
        return is_named_alike

    def model_of_failure(self, request: Request, answer: Answer) -> Json:
        """A failed round has no reply to name its model, and must not hide another's reply."""
        with contextlib.suppress(WorkshopError):
            if answer.error and request.category is Category.MODEL_CALL:
                return {"model": str(self._run.bindings.resolve(request.args))}
        return {}

    # Judging

    async def judge(self, new: Exchange, old: Exchange | None, *, has_new_work: bool) -> Verdict:
        request, reach = new.request, new.request.reach
        if self._run.private and (private_verdict := self._judge_in_private(new, old)):
            return private_verdict
        if reach in FILES:
            return self._judge_file(new, old, self.file_of(request))
        if (
            not old
            or old.role is ExchangeRole.TRY
            or reach is Reach.SEARCH
            or request.kind.is_never_reused
        ):
            return "perform"
        if request.category is Category.CHANGE and old.is_work and not request.kind.is_repeatable:
            verdict = await self._judge_effect(new, old)
            if isinstance(verdict, Stale) and old.data.get("kept"):
                # The edit for which it was kept may have been undone.
                made = self._plan.log.exchanges.by_seq.get(old.origin, old)
                verdict = await self._judge_effect(new, made)
            is_free = request.is_repeatable and isinstance(verdict, Stale)
            return "perform" if is_free else verdict or "reuse"
        if old.role is ExchangeRole.BEGUN:  # It is a coding CLI's round.
            return "unknown"
        if request.is_timeout and has_new_work:
            return "perform"  # The old timeout says nothing of how long new work takes.
        return "perform" if old in self.to_retry or self._is_outdated(new, old) else "reuse"

    def _judge_in_private(self, new: Exchange, old: Exchange | None) -> Verdict | None:
        """Judge what differs in a comparison, where nobody approves and files are copies."""
        request, private = new.request, self._run.private
        assert private
        is_same = old is not None and old.key == new.key and old not in self.to_retry
        if old and is_same and old.error.get("denied") and not self._run.options.allow:
            return "reuse"
        if request.reach in FILES:
            return "perform"
        folder = request.reach is Reach.SEARCH and tool_calls.path_of(self._run, request)
        if folder and private.differs_under(folder, by_content=request.args["name"] == "grep"):
            if (
                old
                and is_same
                and not self._dependencies.changed_file_or_command(new, old, is_edit=True)
            ):
                return "reuse"
            raise Diverged(f"{request.place}: {request.summary} would miss the row's own changes")
        return None

    async def _judge_effect(self, new: Exchange, old: Exchange) -> Verdict | None:
        if verdict := self._judge_call(new, old):
            return verdict
        return Stale(reason) if (reason := await self._changed_dependency(new, old)) else None

    def _judge_call(self, new: Exchange, old: Exchange) -> Verdict | None:
        """Judge a side effect by the old call alone, or leave it to what came before."""
        was_replacing = old.data.get("replaces") and old.key != new.key
        if old.role is not ExchangeRole.BEGUN and old in self.to_retry and not was_replacing:
            return "perform"
        if old.key != new.key:
            where = first_difference(asked(old.request.args), asked(new.request.args)) or ""
            return Stale(f"it differs in {where.removeprefix('arguments.')}")
        was_handled = old.is_unknown and old not in self.to_retry and not self._run.options.unknown
        return "unknown" if old.role is ExchangeRole.BEGUN and not was_handled else None

    async def _changed_dependency(self, new: Exchange, old: Exchange) -> str | None:
        if new.request.reach is Reach.SERVER:
            is_stale = self._dependencies.has_replaced_call(new, old)
            return f"an earlier call to {server_of(new)} has been replaced" if is_stale else None
        if (source := old.data.get("source")) and self._is_edit(old):
            with contextlib.suppress(WorkshopError):
                tools = await self._run.find_tools(new.request.args["name"])
                new.request.source = tools[0].source
                if new.request.source != source:
                    return "its code has changed since"
        if self._is_edit(old):
            if name := self.later_commands.file_read_too_early(old):
                return f"a new read before it has got {name} as this call left it"
            made = self._plan.log.exchanges.by_seq.get(old.origin, old)
            if name := await self.outside_edits.since(old if old.data.get("kept") else made):
                return f"{name} has been edited since"
        return self._dependencies.changed_file_or_command(new, old, is_edit=self._is_edit(old))

    def _is_outdated(self, new: Exchange, old: Exchange) -> bool:
        """Judge a request that can be made again without a question."""
        request, dependencies = new.request, self._dependencies
        # A read that reaches code tells the state of a job or of git.
        if request.category is Category.QUESTION or request.reach is Reach.CODE:
            return new.key != old.key or not dependencies.is_all_the_same(new, old)
        if request.reach in (Reach.SERVER, Reach.WEB):
            return old.has_failed or dependencies.has_new_effect(
                new, old, self._servers_behind(new)
            )
        return request.reach is Reach.HOST and self._is_edit(old)

    def _servers_behind(self, read: Exchange) -> list[str]:
        if read.request.reach is Reach.SERVER:
            return [server_of(read)]
        with contextlib.suppress(ValueError):
            host = urlsplit(tool_calls.argument(read.request.args, "url")).netloc
            apis = self._run.project.config.apis.items()
            return [name for name, api in apis if urlsplit(api.base_url).netloc == host]
        return []

    def _judge_file(self, new: Exchange, old: Exchange | None, file: File) -> Verdict:
        if not self._stands(file):
            if old and new.request.reach is Reach.FILE and self._is_on_course(old, file):
                return "reuse"
            self.rewind.take_back(file)
        return self._judge_standing_file(new, old, file) if self._stands(file) else "perform"

    def _is_on_course(self, old: Exchange, file: File) -> bool:
        if old in self.to_retry or old.error or "files" not in old.data:
            return False
        if old.changes:
            return self.rewind.pass_over(file, old.changes)
        return bool(old.data["files"] == {file.path: self.rewind.version(file)})

    def _judge_standing_file(self, new: Exchange, old: Exchange | None, file: File) -> Verdict:
        """The file can't be rebuilt, so a change to it counts as an outside effect."""
        request, run = new.request, self._run
        is_rows_draft = run.record.batch and request.reach is Reach.STORE and request.overwrites
        if old and old.is_work and not self.rewind.has_taken_back(old.changes):
            if is_rows_draft and old.key != new.key and not self._is_edit(old):
                return "perform"  # The others who changed it are rows of the same batch.
            verdict = self._judge_call(new, old)
            if not verdict and self._replaced_at.get(file, 0) > old.origin:
                verdict = Stale(f"{file.path} has been replaced since")
            if isinstance(verdict, Stale) and run.record.batch and not self._is_edit(old):
                return Stale(verdict.reason, is_shared=True)
            return verdict or "reuse"
        if request.overwrites and self.rewind.is_edited(file) and not run.drafts.holding(file):
            return Stale(f"someone else has changed {file.path}, and this would replace their text")
        if old and old.role is ExchangeRole.READ and old not in self.to_retry:
            was_applied = old.next and old.next.request.args.get("action") == "update"
            is_undated = file in self._undated and self._changed_at.get(file, 0) < old.origin
            if (request.reads_for_update and was_applied) or is_undated:
                return "reuse"
        return "perform"
