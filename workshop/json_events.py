"""All that passes between a run and a front end: events come out, posts go in."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

# A JSON object: `kind`, `execution` (the run), `section`, `provenance` ({task, seq}), `time`
# (Unix seconds) and the fields of its kind. A field that has no value may be absent.
Event = dict[str, Any]

# `round` numbers a request to a model. `shown` is false for `infer` and for quiet loops.
_ROUND = "round turn model speaker shown"
_CALL = "turn tool_call_id alias speaker shown"

# Kept in the journal.
RECORDED = {
    "run_started": "run agent name model workspace resumed",
    "run_finished": "run status result last_reply output error exit_code resume",
    "section_started": "",
    "section_finished": "",
    "user_input": "text steering",
    "thinking": f"{_ROUND} text",
    "assistant_reply": f"{_ROUND} text finish_reason origin metrics",
    "assistant_tool_calls": f"{_ROUND} text calls metrics",
    "round_failed": f"{_ROUND} message",
    "round_stopped": f"{_ROUND} text",  # by the operator; the text stays in the conversation
    "round_dropped": f"{_ROUND} text reason",  # the text was not accepted
    "tool_call_started": f"{_CALL} arguments",
    "tool_call_succeeded": _CALL,
    "tool_call_failed": _CALL,
    "tool_result": f"{_CALL} content trusted ok diff",
    "task_started": "task target input item index var",
    "task_succeeded": "task",
    "task_failed": "task error",
    "task_cancelled": "task",
    "task_abandoned": "task reason",
    "lua": "message",
    "print": "text",
    "say": "speaker text",
    "warning": "message",
    "model_selected": "model",
}

# Each round_started is followed by one of these.
ROUND_ENDS = (
    "assistant_reply",
    "assistant_tool_calls",
    "round_failed",
    "round_stopped",
    "round_dropped",
)

# Seen only while the run is live.
LIVE = {
    "round_started": f"{_ROUND} tentative",  # the reply has yet to be checked against a schema
    "text_delta": "round text",
    "thinking_delta": "round text",
    "round_retry": "round attempt seconds message",  # the round's text so far is void
    "tool_output": "tool_call_id text",
    "progress": "label done total",  # a download or a fanout; over when done reaches total
    "status": "text",
    "usage": "total_tokens context_tokens window",
    "commands": "commands",  # the agent's own: [{name, description}]
    "input_requested": "within_turn",  # the agent, or one of its tools, waits for the operator
    "input_taken": "",  # and now it no longer does
    "typed_ahead": "steering queued",  # messages that were sent and are not yet taken
    "typed_back": "text",  # what was untaken when the turn was stopped
    "approval_requested": "approval tool summary preview language",
    "approval_answered": "approval answer",
}

_ANSWERS = {"y": "once", "yes": "once", "a": "run", "always": "run", "n": "no", "no": "no"}


def approval_answer(typed: str) -> str | None:
    """The answer to an approval that a typed line stands for, if any."""
    return _ANSWERS.get(typed.strip().lower())


class Post(Struct, frozen=True):
    """Something that the operator does.

    message    `text`, with the files in `files`; during a turn it steers that turn
    queue      the same, but held until the agent next asks for input
    command    the agent's own command `name`, with `text`
    model      select the model `text`
    approval   answer the approval `name` with `text`: once, run or no
    stop       stop the turn
    cancel     cancel the run
    end_input  no more input will come, and so every approval is refused
    """

    kind: Literal["message", "queue", "command", "model", "approval", "stop", "cancel", "end_input"]
    text: str = ""
    name: str = ""
    files: tuple[str, ...] = ()


class Link(Protocol):
    """A front end's hold on a run."""

    @property
    def id(self) -> str: ...

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Call `listener` with each new event. It must not block."""

    def post(self, post: Post) -> None:
        """Raises WorkshopError for a post that can't be taken, such as a missing file."""

    async def finish(self) -> Event:
        """Let the run go on to its end, and return its run_finished event."""
