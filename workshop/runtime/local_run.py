"""A run that this process owns: it takes the operator's posts, drives the stepper and reloads."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from workshop import events
from workshop.agentfile import Catalog
from workshop.journal import JournalError, Lease
from workshop.lua import Vm
from workshop.runtime.context import RunContext
from workshop.runtime.messages import InitialInput, MessageLog, title_of
from workshop.runtime.outcome import (
    Ending,
    OutcomeJudge,
    cancelled,
    deliver_output,
    failed,
    waiting,
)
from workshop.runtime.project import Project
from workshop.runtime.recorder import Broadcast, Recorder, now
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan, failures_to_retry
from workshop.runtime.stepper import Stepper
from workshop.runtime.waits import QueuedMessage
from workshop.tools import worktrees
from workshop.tools.mcp.servers import Servers
from workshop.types.errors import COMPLETED, Code, Pause, WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Options, Post
from workshop.types.records import Outcome, RunRecord
from workshop.types.state import RunState
from workshop.util.text import ENCODING_FLAG, Decoder, to_json

if TYPE_CHECKING:
    from workshop.runtime.resume.reload import PreparedReload

# Lua only hears of a stop at its next request. If it computes for this long, the run is cancelled.
STUCK_SECONDS = 0.4


class LocalRun:
    def __init__(
        self,
        project: Project,
        record: RunRecord,
        lock: Lease,
        plan: Plan,
        options: Options,
        reloaded: "PreparedReload | None" = None,
    ) -> None:
        self.record, self.options = record, options
        self.history = plan.kept.events()
        self.state = RunState.of(self.history)
        self.state.seq, self.state.finished = plan.log.last_seq, None
        self._lock, self._plan, self._reloaded = lock, plan, reloaded
        self._recorder = Recorder(project.journal, record, self.state.seq, project.secrets.hide)
        self._recorder.mark(plan.marks)
        judge = OutcomeJudge(options.attended, self.history)
        self._context = RunContext(project, self._recorder, options, judge)
        for turn_keeper in (self._context.snapshots, self._context.files):
            turn_keeper.current_turn = lambda: len(self.state.messages)
        self._context.images.urls |= plan.log.images
        self._inbox, self.waits = self._context.inbox, self._context.waits
        self._inbox.can_compact = lambda: bool(
            self.state.messages and "compact" in self.state.commands
        )
        self._stepper: Stepper | None = None
        self._stepping: asyncio.Future[Ending] | None = None
        self._cut_short: Ending | None = None
        self._first_files: tuple[str, ...] = ()
        self._text_of_resume = ""  # Unlike a new run's text, it is not also the `args`.
        self._is_over = self._has_shown_loop = False
        self._broadcast = Broadcast(self._post_from_outside, options.attended, self.state)
        self._recorder.listeners += [self.state.apply, self._watch, self._broadcast.tell]

    @property
    def _project(self) -> Project:
        return self._context.project

    @property
    def servers(self) -> Servers:
        return self._project.toolbox.servers

    def listen(self, listener: Callable[[events.Event], None]) -> None:
        self._recorder.listeners.append(listener)

    def prompt_of(self, round_number: int) -> list[Json]:
        """The messages of a round that is under way, which are too many to put in its events."""
        request = self._context.open_requests.get(round_number)
        return self._context.message_log.records(request.args["messages"]) if request else []

    def without_keys(self, text: str) -> str:
        return self._project.secrets.hide(text)

    def open_with(self, initial: InitialInput, *, is_recorded: bool = False) -> None:
        self._first_files = initial.waiting_files
        if not is_recorded:
            self._text_of_resume = initial.first
            for digest, url in initial.images.items():
                self._context.images.add(digest, url)
            self._context.record_images()
            self._recorder.add("opening", to_json({"messages": initial.messages}))
        self._inbox.given.extend(initial.messages)
        for guess in initial.guesses:
            self.warn(guess, ENCODING_FLAG)

    def put_back(self, message: QueuedMessage) -> None:
        self._inbox.put(message)

    def warn(self, message: str, shell: str = "") -> None:
        self._recorder.emit(events.Warned(message, shell))

    def bookmark(self, named: Mapping[str, str]) -> None:
        for name, data in named.items():
            self._recorder.add("bookmark", data, task=name)
        self._recorder.commit()

    def post(self, post: Post) -> None:
        if self._is_over:
            return
        match post.kind:
            case "queue" if not self.record.settings.takes_input:
                raise WorkshopError(f"{self.record.agent} never asks for a next message")
            case "message" | "queue":
                self._inbox.put(QueuedMessage(self._compose(post), steers=post.kind == "message"))
                if not (self.record.settings.takes_input or self._has_shown_loop):
                    self.warn(f"{self.record.agent} has shown no loop that can be steered")
            case "command" if post.name in (*self.state.commands, *self.state.fallbacks.values()):
                self._inbox.put(QueuedMessage(self._compose(post), command=post.name))
            case "command":
                raise WorkshopError(f"this agent has no command /{post.name}")
            case "model":
                self._recorder.emit(events.ModelSelected(self._context.bindings.select(post.text)))
            case "stop":
                self._stop_turn()
            case "cancel":
                self._end_early(cancelled())
            case "approval":  # Two people may press the same button.
                if post.name in self.state.approvals:
                    self.waits.give(post.name, post.text, unless_answered=True)
            case "mode":
                self._context.permissions.choose_mode(post.text)
            case "revoke":
                self._context.permissions.revoke(post.text)
            case "answer":
                self.waits.give(post.name, post.text)
            case "reload" if self._stepper:
                self._stepper.pause(between_turns=bool(self.state.messages))
            case "end_input":
                self._inbox.close()
                self.waits.end_input()

    def _post_from_outside(self, post: Post) -> None:
        if self._is_over:  # The sender must not believe that it has arrived.
            raise ConnectionAbortedError
        self.post(post)

    def leave(self, exit_code: int, grace: float = 0) -> None:
        """Leave the run as a crash would, but with its child processes ended.

        Side effects that are under way get `grace` seconds to finish.
        """
        self._end_after_effects(Ending("interrupted", Outcome(exit_code)), grace)

    @property
    def is_working(self) -> bool:
        return not (self._is_over or (self._stepper and self._stepper.is_idle))

    def suspend(self, grace: float) -> None:
        """Leave a conversation, and record when its background tasks need it back."""
        times = [now()] if self.is_working else [wait.until for wait in self.waits.open]
        if due := min(filter(None, times), default=None):
            ending = waiting([events.Wait("sleep", "", until=due)])
            ending.outcome.suspended = True
            self._end_after_effects(ending, grace)
        else:
            self.leave(COMPLETED)

    def _end_after_effects(self, ending: Ending, grace: float) -> None:
        if grace and self._stepper and self._stepper.has_effect_under_way:
            self._stepper.wind_down(ending)
            asyncio.get_running_loop().call_later(grace, self._end_early, ending)
        else:
            self._end_early(ending)

    async def finish(self) -> events.RunFinished:
        try:
            async with self._broadcast.serving(self._project.journal, self.record.id, self.warn):
                status, outcome = await self._run()
            self._complete(status, outcome)
            if self._recorder.is_live:
                try:
                    return await self._recorder.conclude(status, outcome, self._lock)
                except JournalError as error:
                    status, outcome = failed(str(error), error.code)
            self._recorder.discard()
            return await self._recorder.conclude(status, outcome, self._lock)
        finally:
            self._is_over = True
            self._lock.release()

    def _complete(self, status: events.Status, outcome: Outcome) -> None:
        """Add to the outcome what a later resume needs to know."""
        permissions, options = self._context.permissions, self.options
        outcome.last_reply, outcome.allow = self._context.judge.last_reply, permissions.flags
        outcome.cut_off = self._context.judge.cut_off
        if status == "waiting":
            outcome.allow += tuple(sorted(permissions.granted))
            outcome.park, outcome.attended = options.park, options.attended
        elif self._recorder.is_live and outcome.cause is not None and not outcome.paused:
            ended = replace(self.record, status=status, outcome=outcome)
            log = RunLog.for_resume(self._project.journal, ended.id)
            retried = failures_to_retry(ended, log)
            outcome.retry = retried[0].request.id if retried else None
            outcome.is_unknown = any(exchange.is_unknown for exchange in retried)
            raised = next((one for one in retried if one.request.id == outcome.cause), None)
            if raised and outcome.code is Code.PROVIDER:
                outcome.refusal = raised.error.get("refusal")
                outcome.retryable = raised.error.get("retryable", False)
            if any(failure.error.get("denied") for failure in retried):
                outcome.allow += tuple(permissions.last_lacked)

    async def _run(self) -> Ending:
        try:
            self._project.config.require_trust_for_a_run()
            await self._context.permissions.prepare()
            ending = await self._step_to_the_end()
            if ending.status == "completed":
                await self._wrap_up(ending.outcome)
            return ending
        except WorkshopError as error:
            if isinstance(error, JournalError):
                self._recorder.discard()
            return failed(
                str(error), error.code, shell=error.shell, paused=isinstance(error, Pause)
            )

    async def _step_to_the_end(self) -> Ending:
        self._stepper = self._new_stepper(self._plan)
        self._stepping = asyncio.ensure_future(self._drive(self._stepper))
        watching = asyncio.ensure_future(self._leave_when_idle())
        if self._cut_short:
            self._stepping.cancel()
        ending = None
        try:
            await asyncio.wait([self._stepping])
            if self._cut_short and self._stepping.cancelled():
                ending = self._cut_short
            else:
                ending = self._stepping.result()
            return ending
        finally:
            self._stepping.cancel()
            watching.cancel()
            self._is_over = True
            with contextlib.suppress(JournalError):
                await self._stepper.shut_down("the run ended")
                if ending and ending.status == "waiting":
                    self._inbox.save()
                else:
                    self._inbox.hand_back(
                        keep_recorded=bool(ending and ending.status == "interrupted")
                    )
            if self._context.private:
                self._context.private.close()
            for stopped_job in await self._context.children.end():
                with contextlib.suppress(JournalError):
                    self.warn(stopped_job)
            await self._context.permissions.sandboxing.close()
            with contextlib.suppress(JournalError):
                await self._context.snapshots.close()

    async def _drive(self, stepper: Stepper) -> Ending:
        """Step the script, and put another in its place at each reload."""
        await self._catch_up(stepper)
        while not (ending := await stepper.run()):
            stepper = await self._reload(stepper)
        return ending

    def _new_stepper(self, plan: Plan) -> Stepper:
        run, log = self._context, plan.kept
        run.sub_agents, run.modules = log.pinned("name"), log.pinned("module")
        run.message_log = MessageLog(run.images)
        sources = (entry.data() for entry in log.of("source"))
        run.permissions.is_trusted = _is_trusted(run.project.catalog, run.record, sources)
        if not (vm := self._reloaded and self._reloaded.vm):
            library = run.project.journal.library(run.record.library)
            vm = Vm(library, run.record.settings.heap_bytes, log.unedited_rounds())
        return Stepper(vm, plan, run, self._go_live)

    async def _catch_up(self, stepper: Stepper) -> None:
        if reloaded := self._reloaded:
            emit = self._recorder.emit
            if reloaded.is_edited:
                emit(events.Reloaded(self.record.settings.path))
            emit(reloaded.commands)
            for warning in reloaded.warnings:
                emit(events.Warned(warning))
        await stepper.catch_up(is_warm=bool(reloaded and reloaded.vm))

    async def _reload(self, old: Stepper) -> Stepper:
        """Switch to the edited files. The old VM stays if they can't replay the conversation."""
        from workshop.runtime.resume.reload import prepare_reload

        run, journal = self._context, self._project.journal
        options = replace(run.options, reload=True, redo=False)
        try:
            project, log = run.project.afresh(), RunLog.for_resume(journal, run.record.id)
            self._reloaded = await prepare_reload(project, run.record, log, options)
        except WorkshopError as error:
            run.recorder.emit(events.ReloadRefused(str(error)))
            return old
        await old.shut_down("the agent was reloaded")
        self._reloaded.commit(project, run.recorder)
        run.use(project)
        self._stepper = new = self._new_stepper(Plan(RunLog.for_resume(journal, run.record.id)))
        await self._catch_up(new)
        return new

    async def _leave_when_idle(self) -> None:
        """End the process of a detached run that only waits for a person who is not there."""
        last_seen = None
        while self.options.leaves_when_idle:
            await asyncio.sleep(self._project.config.limits.detached_idle_seconds / 2)
            is_alone = self._stepper and self._stepper.is_idle and not self._broadcast.has_followers
            # Only `serve` and `worker` wake a sleeper, so it leaves only if it was told to park.
            would_oversleep = any(wait.until for wait in self.waits.open) and not self.options.park
            now_seen = self.state.seq if is_alone and not would_oversleep else None
            if now_seen is not None and now_seen == last_seen:
                self._end_early(waiting(self.waits.open))
            last_seen = now_seen

    async def _wrap_up(self, outcome: Outcome) -> None:
        project, record, inbox = self._project, self.record, self._inbox
        if private := self._context.private:
            if (name := record.settings.output_name) and outcome.result is None:
                outcome.result = private.perform({"action": "read", "path": name})
            return
        if not record.settings.takes_input:  # Otherwise it may be resumed, and commit more.
            await worktrees.release_all(project.worktrees_folder(record))
        outcome.output = deliver_output(project, record)
        is_silent = outcome.result is None and not self._context.judge.has_output
        if is_silent and inbox.had_nothing and not self.options.attended:
            self.warn(f"{record.agent} asked for input and got none", "; give TEXT, or pipe it in")
        turns = self._context.judge.turns
        if any(turns) and len(turns) > 1 and not self.options.attended:
            self.warn(f"{sum(turns):,} of {len(turns):,} messages failed")
        if (text := self._text_of_resume) and text in inbox.given:
            self.warn(f"{record.agent} ended without asking for your message: {title_of(text)}")

    def _go_live(self) -> None:
        if self._recorder.is_live:
            return
        run = self.record
        run.status, run.outcome = "running", Outcome()
        resumed = any(self._plan.kept.of("answer")) or bool(self._reloaded)
        started = events.RunStarted(
            run.id, run.agent, run.name, run.settings.model, run.workspace, resumed
        )
        self._recorder.go_live(started)
        self._context.permissions.announce()
        if run.tokens:
            self._recorder.emit(events.UsageChanged.of(run.spent))

    def _watch(self, event: events.Event) -> None:
        self._context.judge.watch(event)
        if isinstance(event, events.RoundStarted):
            self._has_shown_loop |= event.shown
        elif isinstance(event, events.UserInput) and not self.record.title:
            self.record.title = title_of(self._project.secrets.hide(event.text))

    def _compose(self, post: Post) -> str:
        limit = self._project.config.limits.text_bytes
        files = (*self._first_files, *post.files)
        decoder = Decoder(self.options.encoding)
        text = self._context.images.attach(
            post.text, files, limit, decoder, self._project.config.workspace
        )
        for guess in decoder.guesses:
            self.warn(guess, ENCODING_FLAG)
        self._first_files = ()
        self._context.record_images()  # The message may still be waiting when this process ends.
        return text

    def _stop_turn(self) -> None:
        self._inbox.hand_back()
        if stepper := self._stepper:
            stepper.stop_turn()
            asyncio.get_running_loop().call_later(
                STUCK_SECONDS, self._cancel_if_stuck, stepper.steps
            )

    def _cancel_if_stuck(self, step: int) -> None:
        if self._stepper and self._stepper.is_computing and self._stepper.steps == step:
            self._end_early(cancelled())

    def _end_early(self, ending: Ending) -> None:
        self._cut_short = self._cut_short or ending
        if self._stepping:
            self._stepping.cancel()


def _is_trusted(catalog: Catalog, record: RunRecord, sources: Iterable[Json]) -> bool:
    """Say whether all of `sources` are trusted: the run's agent, sub-agents and modules."""
    for pinned in sources:
        is_main = "name" not in pinned and "module" not in pinned
        path = Path(record.workspace, record.settings.path if is_main else pinned["file"])
        entry = catalog.recorded(path, pinned["file"])
        if not entry.trusted:
            return False
        # Trust that came later was given to the file as it is now, and not to an older copy.
        if not record.settings.trusted and not entry.has_source(pinned["source"]):
            return False
    return True
