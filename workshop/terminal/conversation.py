"""All that the terminal knows of one attended run."""

import asyncio
from collections.abc import Callable

from workshop.events import Event, Link, Post
from workshop.terminal.transcript import Transcript


class Conversation:
    def __init__(
        self, run: Link, changed: Callable[[], None], *, verbose: bool, echo: bool
    ) -> None:
        self.transcript = Transcript(verbose=verbose, echo=echo)
        self.agent = ""
        self.model: str | None = None
        self.picked: str | None = None  # the model, if the user chose it during this run
        self.usage: Event = {}
        self.commands: dict[str, str] = {}  # the agent's own, with their descriptions
        self.steering: list[str] = []
        self.queued: list[str] = []
        self.handed_back: list[str] = []  # text for the editor
        self.approvals: dict[str, Event] = {}
        self.attachments: list[str] = []  # for the next message
        self.ready = False  # the agent waits, and nothing has been sent to it yet
        self._run = run
        self._changed = changed
        run.listen(self._apply)
        self.finished = asyncio.ensure_future(run.finish())

    @property
    def busy(self) -> bool:
        return self.transcript.activity.busy

    def post(self, post: Post) -> None:
        if not self.finished.done():
            self._run.post(post)
            self.ready &= post.kind not in ("message", "queue", "end_input")

    def end(self) -> None:
        if self.busy:
            self.post(Post("stop"))
        self.post(Post("end_input"))

    def _apply(self, event: Event) -> None:
        self.transcript.apply(event)
        match event["kind"]:
            case "run_started":
                self.agent, self.model = event["agent"], event.get("model")
            case "model_selected":
                self.model = self.picked = event["model"]
                self.usage = {**self.usage, "window": None}  # it was the last model's
            case "input_requested" | "input_taken":
                self.ready = event["kind"] == "input_requested"
            case "usage":
                self.usage = {**self.usage, **event}  # a hidden round leaves the window as it was
            case "commands":
                self.commands = {c["name"]: c.get("description", "") for c in event["commands"]}
            case "typed_ahead":
                self.steering = list(event.get("steering", ()))
                self.queued = list(event.get("queued", ()))
            case "typed_back":
                self.steering, self.queued = [], []
                self.handed_back.append(event["text"])
            case "approval_requested":
                self.approvals[event["approval"]] = event
            case "approval_answered":
                self.approvals.pop(event["approval"], None)
        self._changed()
