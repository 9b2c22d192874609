"""The one fold from a run's events to how it stands now. Every front end draws from it."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from workshop import events
from workshop.events import Event
from workshop.types.spending import Spending

_MOST_TOOL_OUTPUT = 4000  # characters at the end of a running call's output

CallKey = tuple[str, str]  # a task and a call's id, since two conversations may use one id


class OpenRound(Struct):
    """A reply that is still arriving."""

    started: events.RoundStarted
    text: list[events.TextDelta] = []
    thinking: list[events.ThinkingDelta] = []
    retry: events.RoundRetry | None = None
    call: events.CallArriving | None = None


class OpenCall(Struct):
    """A tool that is still running."""

    started: events.ToolCallStarted
    output: str = ""


def call_key(event: events.ToolEvent | events.ToolOutput | events.CallReused) -> CallKey:
    return event.provenance.task, event.tool_call_id


class RunState(Struct):
    seq: int = 0  # of the latest event
    started: events.RunStarted | None = None
    finished: events.RunFinished | None = None
    model: str | None = None

    messages: list[str] = []  # what the operator said in each turn, with any steering
    last_reply: str | None = None  # the latest text that a model showed the operator

    spent: Spending = Spending()
    context_tokens: int | None = None  # what the latest shown round took of the window
    window: int | None = None

    rounds: dict[int | None, OpenRound] = {}
    calls: dict[CallKey, OpenCall] = {}
    progress: dict[str, events.Progress] = {}
    status_text: str = ""
    agent_mode: str = ""  # as in `ModeChanged`
    agent_modes: list[str] = []  # all that it has
    commands: dict[str, str] = {}  # the agent's own, with their descriptions
    fallbacks: dict[str, str] = {}  # the name that each takes if a built-in command has its own
    jobs: list[str] = []  # that are running

    input_request: events.InputRequested | None = None
    approvals: dict[str, events.ApprovalRequested] = {}
    questions: dict[str, events.QuestionAsked] = {}
    permissions: events.PermissionsChanged = field(
        default_factory=lambda: events.PermissionsChanged("ask")
    )
    steering: list[str] = []  # sent, and not yet taken
    queued: list[str] = []

    _latest: dict[type[Event], Event] = {}
    _is_model_new: bool = False  # it was selected after the turn under way began

    @classmethod
    def of(cls, history: Iterable[Event]) -> "RunState":
        state = cls()
        for event in history:
            state.apply(event)
        return state

    @property
    def total_tokens(self) -> int:
        return self.spent.total_tokens

    @property
    def is_busy(self) -> bool:
        """Whether there is a turn that the operator could stop."""
        is_between_turns = self.input_request and not self.input_request.within_turn
        return not self.finished and bool(not is_between_turns or self.rounds or self.calls)

    @property
    def approval(self) -> events.ApprovalRequested | None:
        """The approval that is to be answered next."""
        return next(iter(self.approvals.values()), None)

    @property
    def question(self) -> events.QuestionAsked | None:
        """The question that is to be answered next."""
        return next(iter(self.questions.values()), None)

    @property
    def waits(self) -> list[events.Wait]:
        """All that the run wants of the operator, the most pressing first."""
        asked = [approval.wait for approval in self.approvals.values()]
        asked += [question.wait for question in self.questions.values()]
        return [*asked, events.Wait("input", "")] if self.input_request else asked

    def apply(self, event: Event) -> None:
        self.seq = max(self.seq, event.provenance.seq)
        match event:
            case events.TextDelta():
                if arriving := self.rounds.get(event.round):
                    arriving.text.append(event)
            case events.ThinkingDelta():
                if arriving := self.rounds.get(event.round):
                    arriving.thinking.append(event)
            case events.CallArriving() if arriving := self.rounds.get(event.round):
                arriving.call = event
            case events.RoundStarted():
                self.rounds[event.round] = OpenRound(event)
            case events.RoundRetry() if arriving := self.rounds.get(event.round):
                self.rounds[event.round] = OpenRound(arriving.started, retry=event)
            case events.RoundEnded():
                self._end_round(event)
            case events.ToolCallStarted():
                self.calls[call_key(event)] = OpenCall(event)
            case events.ToolOutput() if call := self.calls.get(call_key(event)):
                call.output = (call.output + event.text)[-_MOST_TOOL_OUTPUT:]
            case events.ToolResult():
                self.calls.pop(call_key(event), None)
            case events.TaskEnded():
                self.calls = {key: call for key, call in self.calls.items() if key[0] != event.task}
            case events.Progress():
                self.progress[event.label] = event
                if event.done >= event.total:
                    del self.progress[event.label]
            case events.RunStarted():
                self.started, self.finished, self.model = event, None, event.model
                self._is_model_new = False
            case events.RunFinished():
                self.finished, self.input_request = event, None
                self.rounds, self.approvals, self.questions = {}, {}, {}
                self.commands, self.fallbacks = {}, {}
            case events.ModelSelected():
                self.model, self.window, self._is_model_new = event.model, None, True
            case events.UsageChanged():
                self.spent, self._latest[events.UsageChanged] = event.spent, event
                if event.context_tokens is not None:  # a quiet round leaves the window as it was
                    self.context_tokens = event.context_tokens
                    self.window = None if self._is_model_new else event.window
            case events.ContextChanged():
                self.context_tokens = event.tokens
            case events.StatusChanged():
                self.status_text, self._latest[events.StatusChanged] = event.text, event
            case events.ModeChanged():
                self.agent_mode = event.name
            case events.CommandsChanged():
                listed = {command["name"]: command for command in event.commands}
                self.commands = {name: listed[name].get("description", "") for name in listed}
                self.fallbacks = {name: listed[name].get("fallback", name) for name in listed}
                self.agent_modes, self._latest[events.CommandsChanged] = event.modes, event
            case events.JobsChanged():
                self.jobs, self._latest[events.JobsChanged] = event.running, event
            case _:
                self._apply_operator(event)

    def _end_round(self, event: events.RoundEnded) -> None:
        self.rounds.pop(event.round, None)
        if isinstance(event, events.AssistantReply | events.AssistantToolCalls) and event.shown:
            usage = event.metrics.get("usage", {})
            self.last_reply = event.text or self.last_reply
            self.context_tokens = usage.get("total_tokens") or self.context_tokens

    def _apply_operator(self, event: Event) -> None:
        match event:
            case events.UserInput() if not event.steering:
                self.messages.append(event.text)
                self._is_model_new = False
            case events.UserInput() if self.messages:
                self.messages[-1] += f"\n\n{event.text}"
            case events.InputRequested():
                self.input_request, self.progress = event, {}
            case events.InputTaken():
                self.input_request = None
            case events.TypedAhead():
                self.steering, self.queued = event.steering, event.queued
                self._latest[events.TypedAhead] = event
            case events.TypedBack():
                self.steering, self.queued = [], []
                self._latest.pop(events.TypedAhead, None)
            case events.QuestionAsked():
                self.questions[event.question] = event
            case events.QuestionClosed():
                self.questions.pop(event.question, None)
            case events.ApprovalRequested():
                self.approvals[event.approval] = event
            case events.ApprovalAnswered():
                self.approvals.pop(event.approval, None)
            case events.PermissionsChanged():
                self.permissions = self._latest[events.PermissionsChanged] = event

    def live_events(self) -> list[Event]:
        """Return the unrecorded events that a late listener needs to reach this state."""
        held = [*self._latest.values(), *self.progress.values(), *self.approvals.values()]
        held += self.questions.values()
        for at, event in enumerate(held):
            if isinstance(event, events.UsageChanged):
                held[at] = replace(event, context_tokens=self.context_tokens, window=self.window)
        for arriving in self.rounds.values():
            held.append(arriving.started)
            held += _joined(arriving.thinking) + _joined(arriving.text)
        return [*held, self.input_request] if self.input_request else held


def _joined(deltas: Sequence[events.TextDelta | events.ThinkingDelta]) -> list[Event]:
    return [replace(deltas[0], text="".join(delta.text for delta in deltas))] if deltas else []
