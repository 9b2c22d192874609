"""A run in this process, as a front end holds it."""

import asyncio
import contextlib
from collections.abc import Callable

from workshop.errors import FAILED, Pause, WorkshopError
from workshop.journal import JournalError, RunLock, RunRecord, to_json
from workshop.json_events import Event, Post
from workshop.lua import Vm
from workshop.messages import Json
from workshop.runtime.attachments import Mail, title_of
from workshop.runtime.bindings import Bindings
from workshop.runtime.broadcast import Broadcast
from workshop.runtime.inbox import Inbox, Letter
from workshop.runtime.launch import Options
from workshop.runtime.output import collect_output, uncollected_output
from workshop.runtime.past import Past
from workshop.runtime.recorder import Recorder
from workshop.runtime.resources import Resources
from workshop.runtime.services import Services
from workshop.runtime.stepper import Stepper
from workshop.runtime.verdict import cancelled, failed
from workshop.tools import worktrees

STUCK_SECONDS = 0.4  # of computing after a stop, which Lua can only hear at a request


class Run:
    def __init__(
        self,
        host: Resources,
        record: RunRecord,
        lock: RunLock,
        past: Past,
        options: Options,
    ) -> None:
        self.record = record
        self._host, self._lock, self._past, self._options = host, lock, past, options
        self._recorder = recorder = Recorder(host.journal, record, past.last_seq, host.without_keys)
        self._inbox = Inbox(recorder, options.attended or options.more_input)
        bindings = Bindings(host.providers, record.settings)
        self._services = Services(host, recorder, options, self._inbox, bindings)
        self._services.images.urls |= past.images
        self._services.sub_agents |= past.sub_agents
        self._stepper: Stepper | None = None
        self._stepping: asyncio.Future[Json] | None = None
        self._cut_short: Json | None = None
        self._first_files: tuple[str, ...] = ()
        self._given_late: list[str] = []
        self._commands: list[str] = []
        self._is_over = self._has_shown_loop = False
        self._broadcast = Broadcast(self.post, options.attended, past.last_seq)
        self.listen(self._watch)
        self.listen(self._broadcast.tell)

    @property
    def id(self) -> str:
        return self.record.id

    def history(self) -> list[Event]:
        """The events from before this process took the run."""
        return [entry.event(self.id) for entry in self._past.kept if entry.is_event]

    def listen(self, listener: Callable[[Event], None]) -> None:
        self._recorder.listeners.append(listener)

    def open_with(self, mail: Mail, *, is_recorded: bool = False) -> None:
        self._first_files = mail.waiting_files
        if not is_recorded:
            self._given_late = [mail.first] if mail.first else []  # too late to be its `args`
            for digest, url in mail.images.items():
                self._services.images.add(digest, url)
            self._services.record_images()
            self._recorder.add("opening", to_json({"messages": mail.messages}))
        self._inbox.given.extend(mail.messages)

    def warn(self, message: str) -> None:
        self._recorder.emit("warning", message=message)

    def post(self, post: Post) -> None:
        if self._is_over:
            return
        match post.kind:
            case "queue" if not self.record.settings.takes_input:
                raise WorkshopError(f"{self.record.agent} never asks for a next message")
            case "message" | "queue":
                self._inbox.put(Letter(self._compose(post), steers=post.kind == "message"))
                if not (self.record.settings.takes_input or self._has_shown_loop):
                    self.warn(f"{self.record.agent} has shown no loop that can be steered")
            case "command" if post.name in self._commands:
                self._inbox.put(Letter(post.text, command=post.name))
            case "command":
                raise WorkshopError(f"this agent has no command /{post.name}")
            case "model":
                model = self._services.bindings.select(post.text)
                self._recorder.emit("model_selected", model=model)
            case "stop":
                self._stop_turn()
            case "cancel":
                self._end_early(cancelled())
            case "approval":
                self._services.permissions.answer(post.name, post.text)
            case "end_input":
                self._inbox.close()
                self._services.permissions.refuse_from_now_on()

    def _interrupt(self, exit_code: int) -> None:
        self._inbox.is_leaving = True
        self._end_early({"status": "interrupted", "exit_code": exit_code})

    async def finish(self) -> Event:
        self._host.interrupts[self.id] = self._interrupt
        try:
            async with self._broadcast.serving(self._host.journal, self.id, self.warn):
                outcome = await self._run()
            outcome["last_reply"] = self._services.verdict.last_reply
            lacked = self._services.permissions.last_lacked if outcome.pop("refused", False) else ()
            outcome["allow"] = [*self._options.allow, *lacked]
            if self._recorder.is_live:
                try:
                    return self._recorder.conclude(outcome, self._lock)
                except JournalError as error:
                    outcome = failed(str(error))
            self._recorder.discard()
            return self._recorder.conclude(outcome, self._lock)
        finally:
            del self._host.interrupts[self.id]
            self._is_over = True
            self._lock.release()

    async def _run(self) -> Json:
        record = self.record
        try:
            for entry in self._past.kept:
                if entry.kind == "note":
                    self._services.verdict.watch(entry.data(), replayed=True)
            library = self._host.journal.library(record.library)
            vm = Vm(library, record.settings.heap_bytes, self._past.unedited_rounds())
            self._stepper = Stepper(vm, self._past, self._recorder, self._services, self._go_live)
            self._stepping = asyncio.ensure_future(self._stepper.run())
            if self._cut_short:
                self._stepping.cancel()
            try:
                await asyncio.wait([self._stepping])
            finally:
                self._stepping.cancel()
                self._is_over = True
                with contextlib.suppress(JournalError):
                    await self._stepper.shut_down("the run ended")
                    self._inbox.hand_back()
                await self._services.rounds.children.end()
            if self._cut_short and self._stepping.cancelled():
                return self._cut_short
            outcome = self._stepping.result()
            if outcome["status"] == "completed":
                if not record.settings.takes_input:  # else it may yet go on, and commit more
                    await worktrees.release_all(self._host.worktrees_folder(record))
                collect_output(self._host, record)
                outcome["output"] = uncollected_output(self._host, record)
                self._warn_about_input(outcome)
            return outcome
        except WorkshopError as error:
            if isinstance(error, JournalError):
                self._recorder.discard()
            return failed(str(error), exit_code=FAILED, paused=isinstance(error, Pause))

    def _warn_about_input(self, outcome: Json) -> None:
        agent, inbox = self.record.agent, self._inbox
        is_silent = outcome["result"] is None and not self._services.verdict.has_output
        if is_silent and inbox.had_nothing and not self._options.attended:
            self.warn(f"{agent} asked for input and got none; give TEXT, or pipe it in")
        for text in self._given_late:
            if text in inbox.given:
                self.warn(f"{agent} ended without asking for your message: {title_of(text)}")

    def _go_live(self) -> None:
        if self._recorder.is_live:
            return
        run = self.record
        run.status, run.outcome = "running", {}
        started = {
            "kind": "run_started",
            "run": run.id,
            "agent": run.agent,
            "name": run.name,
            "model": run.settings.model,
            "workspace": run.workspace,
            "resumed": len(self._past.steps) > 1,
        }
        self._recorder.go_live(self._past.superseded, started)
        if run.tokens:
            self._recorder.emit("usage", total_tokens=run.tokens)

    def _watch(self, event: Event) -> None:
        self._services.verdict.watch(event)
        if event["kind"] == "commands":
            self._commands = [command["name"] for command in event["commands"]]
        elif event["kind"] == "round_started":
            self._has_shown_loop |= event["shown"]
        elif event["kind"] == "user_input" and not self.record.title:
            self.record.title = title_of(self._host.without_keys(event["text"]))

    def _compose(self, post: Post) -> str:
        limit = self._host.config.limits.text_bytes
        files = (*self._first_files, *post.files)
        text = self._services.images.attach(post.text, files, limit)
        self._first_files = ()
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

    def _end_early(self, outcome: Json) -> None:
        self._cut_short = self._cut_short or outcome
        if self._stepping:
            self._stepping.cancel()
