"""What a run tells its front ends. `as_json` gives the form that `--json` and the journal use."""

import json
import re
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Offer, approval_answer
from workshop.types.spending import Spending
from workshop.util.text import counted, one_line, well_formed

MAIN_TASK = "0"

Status = Literal["queued", "running", "waiting", "interrupted", "completed", "failed", "cancelled"]


class Provenance(Struct, frozen=True):
    task: str
    seq: int  # the event's place in its run


STALE_CHOICES = ("redo", "keep", "redo all", "keep all")


class Wait(Struct, frozen=True, omit_defaults=True):
    """Something that a run waits for, and for which it needs no process."""

    kind: Literal["question", "approval", "input", "sleep"]
    id: str
    text: str = ""  # the question, or what is to be approved
    choices: tuple[str, ...] = ()  # Without any, the answer is free.
    tool: str = ""
    preview: str = ""
    language: str = ""  # of the preview
    until: float | None = None  # when a sleep ends
    offers: tuple[Offer, ...] = ()  # all the answers that an approval can take
    other: bool = False  # Any other text is an answer too, besides the choices.

    @property
    def takes_answer(self) -> bool:
        return self.kind in ("question", "approval")

    @property
    def is_about_shared_file(self) -> bool:
        """Whether it is about a change that only a reload of all of a batch's rows can redo."""
        return self.id.endswith(".shared.stale")

    @property
    def is_about_stale_call(self) -> bool:
        return self.id.endswith(".stale")

    def accept(self, typed: str) -> str:
        """Return the answer that `typed` stands for, or raise if it is not one of the choices."""
        if self.kind == "approval" and (answer := approval_answer(typed)):
            offered = [offer.answer for offer in self.offers] or ["once", "run", "no"]
            if answer in ("rule", "sandbox") and answer not in offered:
                raise WorkshopError(f"this approval offers only: {', '.join(offered)}")
            # Where a rule says to ask each time, "for this run" can't be had.
            return "once" if answer == "run" and answer not in offered else well_formed(answer)
        for fold in (str.strip, lambda text: text.strip().casefold()):
            for choice in self.choices:
                if fold(choice) == fold(typed):
                    return choice
        if self.choices and not self.other:
            choices = ", ".join(self.choices)
            raise WorkshopError(f"'{one_line(typed)}' is not one of the choices: {choices}")
        return well_formed(typed)


class Event(Struct, tag_field="kind", kw_only=True, omit_defaults=True):
    """The fields that every event has. A field at its default is left out of the JSON."""

    is_recorded: ClassVar[bool] = True  # the others are seen only while the run is live

    execution: str = ""  # the run's id
    section: str = ""
    provenance: Provenance = Provenance(MAIN_TASK, 0)
    time: float = 0  # in Unix seconds

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def as_json(self) -> Json:
        provenance = {"task": self.provenance.task, "seq": self.provenance.seq}
        where = {"execution": self.execution, "provenance": provenance, "time": self.time}
        return self.as_body() | where

    def as_body(self) -> Json:
        """Return the JSON without the fields that a journal entry has as columns."""
        body: Json = msgspec.to_builtins(self)
        for name in ("execution", "provenance", "time"):
            body.pop(name, None)
        return body | {"section": self.section}


class LiveEvent(Event):
    is_recorded = False


# The run


class RunStarted(Event, tag="run_started"):
    """A process has taken the run, whether it is new or resumed."""

    run: str
    agent: str
    name: str | None
    model: str | None
    workspace: str
    resumed: bool


class RunFinished(Event, tag="run_finished"):
    """The last event of a run. Its status is `running` if a follower merely stopped following."""

    run: str
    status: Status
    result: str | None
    last_reply: str | None
    output: str | None  # where the declared output file is, if it was not copied
    error: str | None
    exit_code: int | None
    resume: str | None  # the remedy as a command
    value: Any = None  # the table, number or boolean that the agent returned; `result` is its JSON
    code: Code | None = None
    remedy: Remedy | None = None
    waits: tuple[Wait, ...] = ()  # of a run that is waiting
    shell: str = ""  # what a terminal adds to the error

    @property
    def text(self) -> str:
        """The agent's result, or else the last reply of a run that has completed."""
        if self.result is None and self.status == "completed":
            return self.last_reply or ""
        return self.result or ""

    def repeats(self, reply: str | None) -> bool:
        """Whether the result is only `reply` again, as text or as the table that it spelled."""
        if (self.result or "").strip() == (reply or "").strip():
            return True
        try:
            result, said = (_without_nulls(json.loads(text or "")) for text in (self.result, reply))
            return bool(result == said)
        except (ValueError, RecursionError):
            return False


def _without_nulls(value: Any) -> Any:
    """A script gets a reply's table without its null fields."""
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class Reused(Event, tag="reused"):
    """A resume has reused this much work from earlier attempts."""

    rounds: int
    effects: int
    unasked: list[str]  # side effects of an earlier attempt that nothing has asked for again
    stale: list[str] = []  # stale side effects that the operator chose to keep

    @property
    def spared(self) -> str:
        counts = {"round": self.rounds, "side effect": self.effects}
        return " and ".join(counted(count, noun) for noun, count in counts.items() if count)

    @property
    def message(self) -> str:
        said = [f"reused {self.spared}"] if self.spared else []
        for what, names in {
            "done before and not asked for again": self.unasked,
            "kept, though stale": self.stale,
        }.items():
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            said += [f"{what}: {', '.join(names[:5])}{more}"] if names else []
        return "; ".join(said)


class Reloaded(Event, tag="reloaded"):
    """The run continues with today's files. Its earlier events have been recorded anew."""

    path: str


class ReloadRefused(LiveEvent, tag="reload_refused"):
    """The run continues as it was."""

    message: str


class SectionStarted(Event, tag="section_started"):
    pass


class SectionFinished(Event, tag="section_finished"):
    pass


class ModelSelected(Event, tag="model_selected"):
    model: str


class Warned(Event, tag="warning"):
    message: str
    shell: str = ""  # what a terminal adds to the message, such as a flag to try


class UsageChanged(LiveEvent, tag="usage"):
    """These are the run's totals so far."""

    total_tokens: int
    context_tokens: int | None = None  # of a shown round
    window: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float | UnsetType = UNSET  # In JSON an unknown cost is absent.
    cost_is_partial: bool | UnsetType = UNSET

    @classmethod
    def of(cls, spent: Spending) -> "UsageChanged":
        return cls(**spent.as_json())

    @property
    def spent(self) -> Spending:
        counts = self.total_tokens, self.input_tokens, self.output_tokens, self.cached_tokens
        cost = None if self.cost is UNSET else self.cost
        return Spending(*counts, cost, self.cost_is_partial is True)


class ContextChanged(LiveEvent, tag="context"):
    """A command has run, and the conversation now takes about this much of the window."""

    tokens: int


# What a script shows


class Printed(Event, tag="print"):
    text: str


class Noted(Event, tag="note"):
    """An aside for the operator, which is no part of the run's output."""

    text: str


class Said(Event, tag="say"):
    speaker: str
    text: str


class Logged(Event, tag="lua"):
    message: str


class StatusChanged(LiveEvent, tag="status"):
    text: str


class ModeChanged(Event, tag="mode"):
    """The agent is in a mode of its own, such as "plan". Its command of that name switches it."""

    name: str  # empty for none


class Progress(LiveEvent, tag="progress"):
    """A download or a fanout has advanced. It is over when `done` reaches `total`."""

    label: str
    done: int
    total: int


class CommandsChanged(LiveEvent, tag="commands"):
    commands: list[dict[str, str]]  # the agent's own: a name, a description and any fallback
    modes: list[str] = []  # the commands that switch a mode of their name


class JobsChanged(LiveEvent, tag="jobs"):
    running: list[str]  # each with its number and its command


# Model rounds


class RoundEvent(Event, kw_only=True):
    turn: int
    shown: bool  # false for `infer` and for quiet loops
    round: int | None = None  # numbers the request; a loop can also fail between its rounds
    model: str | None = None
    speaker: str | None = None


class RoundStarted(RoundEvent, tag="round_started"):
    is_recorded = False

    tentative: bool  # the reply has yet to be checked against a schema


class TextDelta(LiveEvent, tag="text_delta"):
    round: int
    text: str


class ThinkingDelta(LiveEvent, tag="thinking_delta"):
    round: int
    text: str


class CallArriving(LiveEvent, tag="call_arriving"):
    """The model is still writing the long arguments of a call."""

    round: int
    alias: str
    path: str  # empty if they name none, or have yet to
    characters: int  # so far


class RoundRetry(LiveEvent, tag="round_retry"):
    """The round will be sent again, so its text so far is void."""

    round: int
    attempt: int
    seconds: float
    message: str


class Thinking(RoundEvent, tag="thinking"):
    text: str


class RoundEnded(RoundEvent):
    """Each `RoundStarted` is followed by one of the five kinds below."""


class AssistantReply(RoundEnded, tag="assistant_reply"):
    text: str
    finish_reason: str
    origin: str
    metrics: Json
    met_default_limit: bool = False  # It was cut off, and not by the script's own `max_tokens`.


class AssistantToolCalls(RoundEnded, tag="assistant_tool_calls"):
    text: str
    calls: list[Json]
    metrics: Json


class RoundFailed(RoundEnded, tag="round_failed"):
    message: str
    shell: str = ""  # as in `Warned`


class RoundStopped(RoundEnded, tag="round_stopped"):
    """The operator stopped the round. Its text stays in the conversation."""

    text: str


class RoundDropped(RoundEnded, tag="round_dropped"):
    """The round's text was not accepted."""

    text: str
    reason: str


# Tool calls


class ToolEvent(Event, kw_only=True):
    turn: int
    tool_call_id: str
    alias: str
    shown: bool
    speaker: str | None = None


class ToolCallStarted(ToolEvent, tag="tool_call_started"):
    arguments: Any


class ToolOutput(LiveEvent, tag="tool_output"):
    tool_call_id: str
    text: str


class CallReused(LiveEvent, tag="call_reused"):
    """The call is not made, since an earlier attempt has its answer."""

    tool_call_id: str


class ToolCallSucceeded(ToolEvent, tag="tool_call_succeeded"):
    pass


class ToolCallFailed(ToolEvent, tag="tool_call_failed"):
    pass


class ToolResult(ToolEvent, tag="tool_result"):
    content: str
    trusted: bool
    ok: bool
    diff: str | None = None
    denied: bool = False  # It was not permitted, so nothing was done.

    @property
    def unfenced(self) -> str:
        """The content for a person to read, without the fence that a model gets around it."""
        fence = r"([^\n]*)\n<(untrusted_input_\w+)>\n(.*)\n</\2>"
        fenced = None if self.trusted else re.fullmatch(fence, self.content, re.S)
        return inside_fence(fenced) if fenced else self.content


def inside_fence(fenced: re.Match[str]) -> str:
    """Return the text of a fence, from a match of its preface, its tag and that text."""
    preface, _, text = fenced.groups()  # The preface names the escapes that were used.
    text = text.replace("&lt;", "<") if "&lt;" in preface else text
    return text.replace("&amp;", "&") if "&amp;" in preface else text


# Tasks


class TaskStarted(Event, tag="task_started"):
    task: str
    target: str
    input: str | None = None
    item: Any = msgspec.UNSET  # a fanout's member, which may be null
    index: int | None = None
    var: Any = None
    is_agent: bool = False  # `target` names a sub-agent


class TaskEnded(Event):
    task: str


class TaskSucceeded(TaskEnded, tag="task_succeeded"):
    pass


class TaskFailed(TaskEnded, tag="task_failed"):
    error: str


class TaskCancelled(TaskEnded, tag="task_cancelled"):
    pass


class TaskAbandoned(TaskEnded, tag="task_abandoned"):
    reason: str


# The operator


class UserInput(Event, tag="user_input"):
    text: str
    steering: bool = False  # typed during a turn, where it otherwise begins one


class InputRequested(LiveEvent, tag="input_requested"):
    within_turn: bool  # it is a tool or a command that waits for the operator


class InputTaken(LiveEvent, tag="input_taken"):
    pass


class TypedAhead(LiveEvent, tag="typed_ahead"):
    """These messages were sent and are not yet taken."""

    steering: list[str]
    queued: list[str]


class TypedBack(LiveEvent, tag="typed_back"):
    """This text was still untaken when the turn was stopped, so it goes back to the operator."""

    text: str


class QuestionAsked(LiveEvent, tag="question_asked"):
    question: str  # the name that the answer must give
    text: str
    choices: tuple[str, ...]
    other: bool = False

    @classmethod
    def of(cls, wait: Wait) -> "QuestionAsked":
        return cls(wait.id, wait.text, wait.choices, wait.other)

    @property
    def wait(self) -> Wait:
        return Wait("question", self.question, self.text, self.choices, other=self.other)


class QuestionClosed(LiveEvent, tag="question_closed"):
    """The question is no longer open, whether it was answered or withdrawn."""

    question: str


class QuestionAnswered(Event, tag="question_answered"):
    question: str
    text: str
    answer: str


class ApprovalRequested(LiveEvent, tag="approval_requested"):
    approval: str  # the name that the answer must give
    tool: str
    summary: str
    preview: str
    language: str
    offers: tuple[Offer, ...] = ()
    tool_call_id: str = ""  # of the model's call that needs it

    @classmethod
    def of(cls, wait: Wait, call: str = "") -> "ApprovalRequested":
        return cls(wait.id, wait.tool, wait.text, wait.preview, wait.language, wait.offers, call)

    @property
    def wait(self) -> Wait:
        shown = self.tool, self.preview, self.language
        return Wait("approval", self.approval, self.summary, (), *shown, offers=self.offers)


class ApprovalAnswered(LiveEvent, tag="approval_answered"):
    approval: str
    answer: str
    reason: str = ""  # for a no


class RuleInForce(Struct, frozen=True):
    effect: Literal["allow", "ask", "deny"]
    rule: str
    source: Literal["settings", "saved", "run"]  # The last two can be revoked.


Mode = Literal["ask", "edits", "sandbox", "all"]


class PermissionsChanged(LiveEvent, tag="permissions_changed"):
    mode: Mode
    rules: tuple[RuleInForce, ...] = ()
    modes: tuple[Mode, ...] = ("ask", "edits", "sandbox")  # those that the operator can choose


def _concrete(base: type[Event]) -> list[type[Event]]:
    kinds = base.__subclasses__()
    return [leaf for kind in kinds for leaf in _concrete(kind)] if kinds else [base]


KINDS = {str(kind.__struct_config__.tag): kind for kind in _concrete(Event)}


def from_json(data: Json) -> Event:
    try:
        return msgspec.convert(data, KINDS[data["kind"]])
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise WorkshopError(f"an event of this run is damaged ({error})") from None
