"""All that the terminal knows of one attended run."""

import asyncio
import shlex
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from workshop.frontends.terminal import cards, recap
from workshop.frontends.terminal.theme import Row
from workshop.frontends.terminal.transcript import Transcript
from workshop.journal import RunRecord
from workshop.json_events import Event, Link, Post
from workshop.runtime import Options
from workshop.runtime.follower import Follower
from workshop.text import counted


class Attended(Link, Protocol):
    """All that a conversation needs of its run, in this process or another."""

    @property
    def record(self) -> RunRecord: ...

    def history(self) -> list[Event]: ...


class Conversation:
    def __init__(
        self, run: Attended, options: Options, transcript: Transcript, changed: Callable[[], None]
    ) -> None:
        self.record = run.record
        self.options = options  # for the runs that follow from this one
        self.transcript = transcript
        self.agent = run.record.agent
        self.model = run.record.settings.model
        self.said: list[str] = []  # in each turn: its message, and any steering
        self.usage: Event = {}
        self.commands: dict[str, str] = {}  # the agent's own, with their descriptions
        self.steering: list[str] = []
        self.queued: list[str] = []
        self.handed_back: list[str] = []  # text for the editor
        self.unsent = ""  # handed back just now, and lost if the terminal closes
        self.approvals: dict[str, Event] = {}
        self.attachments: list[str] = []  # for the next message
        self.ready = False  # the agent waits, and nothing has been sent to it yet
        self.request_drawn: Event | None = None
        self.has_started = False
        self.stays = False  # open, when its run has ended
        self.is_ending = False  # at the operator's wish
        self._is_abandoned = False
        self._has_new_model = False  # which the turn under way does not use
        self._run = run
        self._changed = changed
        self._recall(run.history())
        run.listen(self._apply)
        self.finished = asyncio.ensure_future(run.finish())

    @property
    def busy(self) -> bool:
        return self.transcript.activity.busy

    @property
    def request(self) -> Event | None:
        """The approval that is to be answered next."""
        return next(iter(self.approvals.values()), None)

    @property
    def is_parked(self) -> bool:
        """Its run has ended, and it waits for a command."""
        return self.stays and self.finished.done()

    @property
    def can_resume(self) -> bool:
        """Whether this run, now finished, has anything to go on with."""
        end = self.finished.result()
        if end["status"] in ("cancelled", "interrupted"):
            return bool(self.said or self.usage)
        if end["status"] == "completed" and self.is_ending:
            return bool(self.said)
        return bool(self.record.outcome.get("paused") or self.record.outcome.get("retry"))

    def take_rows(self, width: int, most: int | None = None) -> list[Row]:
        rows = [row for row, _ in self.transcript.scroll.take(width, most)]
        self.request_drawn = self.request
        return rows

    def post(self, post: Post) -> None:
        if not self.finished.done():
            self._run.post(post)
            self.ready &= post.kind not in ("message", "queue", "end_input")
            self.is_ending |= post.kind in ("end_input", "cancel")

    def end(self) -> None:
        if isinstance(self._run, Follower):
            return self._run.detach()  # its own process goes on
        if self.busy:
            self.post(Post("stop"))
        self.post(Post("end_input"))

    def abandon(self) -> None:
        """Cancel quietly. The agent's closing code must not act on what is being taken back."""
        self._is_abandoned = True
        self.post(Post("stop"))  # for the untaken messages
        self.post(Post("cancel"))

    def _recall(self, history: list[Event]) -> None:
        for event in history:
            if event["kind"] == "user_input":
                self._note_said(event)
        events, is_cut = recap.recent(history)
        if is_cut:
            count = len(self.said) - sum(map(recap.is_message, events))
            what = counted(count, "earlier turn") if count else "The start"
            show = f"workshop show {shlex.quote(self.record.label)}"
            self.transcript.tell(cards.note, f"{what} left out; to read it all: {show}")
        for event in events:
            self.transcript.apply(event, is_past=True)
        if used := recap.context_tokens(history):
            self.usage = {"context_tokens": used}

    def _note_said(self, event: Event) -> None:
        if recap.is_message(event):
            self.said.append(event["text"])
            self._has_new_model = False
        elif self.said:
            self.said[-1] += f"\n\n{event['text']}"

    def _hand_back(self, text: str) -> None:
        self.handed_back.append(text)
        self.unsent = text

    def _apply(self, event: Event) -> None:
        if not self._is_abandoned:
            self.transcript.apply(event)
        match event["kind"]:
            case "run_started":
                self.agent, self.model = event["agent"], event.get("model")
                self.has_started = True
            case "model_selected":
                self.model = event["model"]
                self.options = replace(self.options, model=self.model)
                self.usage = {**self.usage, "window": None}  # it was the last model's
                self._has_new_model = True
            case "input_requested" | "input_taken":
                self.ready, self.unsent = event["kind"] == "input_requested", ""
            case "user_input":
                self._note_said(event)
            case "run_finished":
                untaken = "\n".join(self.steering + self.queued)
                if untaken and event["status"] == "running":  # we only stopped following it
                    self.transcript.tell(cards.note, f"The agent will still get: {untaken}")
                elif untaken:
                    self._hand_back(untaken)
                self.steering, self.queued, self.commands = [], [], {}
                self.approvals.clear()
            case "usage":
                self.usage = {**self.usage, **event}  # a hidden round leaves the window as it was
                if self._has_new_model:
                    self.usage["window"] = None
            case "commands":
                self.commands = {c["name"]: c.get("description", "") for c in event["commands"]}
            case "typed_ahead":
                self.steering = list(event.get("steering", ()))
                self.queued = list(event.get("queued", ()))
            case "typed_back":
                self.steering, self.queued = [], []
                self._hand_back(event["text"])
            case "approval_requested":
                self.approvals[event["approval"]] = event
            case "approval_answered":
                self.approvals.pop(event["approval"], None)
        self._changed()
