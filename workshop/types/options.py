"""What a front end says when it starts or resumes a run, and what an operator can post to one."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from workshop.types.spending import Budget

_SPELLINGS = {
    "once": ("y", "yes", "once"),
    "run": ("a", "always", "run"),
    "rule": ("r", "rule"),
    "sandbox": ("s", "sandbox"),
    "no": ("n", "no"),
}
_ANSWERS = {typed: answer for answer, spellings in _SPELLINGS.items() for typed in spellings}


class Start(Struct, frozen=True):
    """Starts a new run. A resume can't change any of these fields."""

    agent: str
    is_path_allowed: bool = False
    args: dict[str, object] = {}
    name: str | None = None
    input: Path | str | None = None  # the declared input file, or its text
    key: str | None = None  # chosen by a caller that may have to ask twice
    user: str | None = None  # the served caller whom it is for


class Resume(Struct, frozen=True):
    run: str
    moved_to: Path | None = None  # where the run's folder is now
    answer: str | None = None  # to what it waits for
    answer_to: str | None = None  # the id of that wait, if it is not simply the first
    bookmark: int | None = None  # a seq; the resume is refused if the run has gone past it
    args: dict[str, object] | None = None  # A reload takes these in place of the recorded ones.


class Fork(Struct, frozen=True):
    run: str
    at: int
    name: str | None = None
    key: str | None = None
    carries_spending: bool = False  # It takes its parent's place, and so its totals too.
    bookmark: int | None = None  # a seq; no answer or message that was given after it is kept


Launch = Start | Resume | Fork


class BatchStart(Struct, frozen=True):
    """Runs an agent on each row of a table. The same output file means the same batch."""

    agent: str
    rows: Path | Iterable[object]
    output: Path
    text: str | None = None  # the column that is the message
    args: dict[str, object] = {}  # for every row that has no such cell
    name: str | None = None
    jobs: int | None = None
    retry_failed: bool = False
    max_failures: int | None = None
    sheet: str | None = None
    expected: str | None = None  # the column that scores the results, or COLUMN=FIELD
    judge: str | None = None  # the agent that does


class CompareStart(Struct, frozen=True):
    """Runs today's agent over the inputs of recorded work, with no side effects."""

    baselines: tuple[str, ...]  # batches or runs
    agent: str | None = None  # in place of their own
    expected: str | None = None
    judge: str | None = None
    jobs: int | None = None


class Options(Struct, frozen=True):
    """How a run works in this process, whether it is new, resumed or forked."""

    model: str | None = None
    roles: dict[str, str] = {}
    attended: bool = False  # a person answers
    more_input: bool = False  # unattended, but messages will be posted until end_input
    allow: tuple[str, ...] = ()
    budget: Budget | None = None
    store: Path | None = None
    output: Path | None = None
    tools: tuple[Callable[..., Any], ...] = ()  # the caller's functions, for this run alone
    answers_approvals: bool = False  # even if it is unattended
    park: bool = False  # Approvals and long sleeps wait without a process.
    leaves_when_idle: bool = False  # An attended run gives up its process if nobody attaches.
    reload: bool = False  # A recorded run continues with today's files.
    redo: bool = False  # Nothing that was done after the failure is reused.
    unknown: Literal["redo", "skip"] | None = None  # what becomes of a call of unknown outcome
    stale: Literal["redo", "keep"] | None = None  # the answer to every question about a stale call
    require_model: bool = False  # refuse at once an agent that would need the selected model
    sandbox: bool = False  # Edits and commands need no approval, and commands are confined.
    accepts_edits: bool = False  # In a new run, edits in the workspace need no approval.
    queue: bool = False  # The run is only recorded, and some worker resumes it.
    on_worker: bool = False  # This process is such a worker.
    encoding: str | None = None  # of the files that are handed in, in place of a guess

    @property
    def has_input(self) -> bool:
        return self.attended or self.more_input


class Opening(Struct, frozen=True):
    """Input that is at hand at the launch."""

    text: str = ""  # a new run's `args`, and the first message
    files: tuple[str, ...] = ()  # attached to the first message
    lines: tuple[str, ...] = ()  # further messages


class Offer(Struct, frozen=True, omit_defaults=True):
    """One of the answers that an approval can take."""

    answer: Literal["once", "run", "rule", "sandbox", "no"]
    meaning: str  # all that it allows, in words for the operator
    rules: tuple[str, ...] = ()  # exactly as they would be saved

    @property
    def key(self) -> str:
        return _SPELLINGS[self.answer][0]


def answer_text(answer: str | bool) -> str:
    """Write an answer from Python as an operator would type it."""
    if isinstance(answer, str):
        return answer
    return "yes" if answer else "no"


def approval_answer(typed: str) -> str | None:
    """Return the answer that a typed line stands for, if any. A no may have a reason."""
    if refusal := re.fullmatch(r"no?[\s,:]+([^\s,:].*)", typed.strip(), re.I | re.S):
        return f"no: {refusal[1]}"
    return _ANSWERS.get(typed.strip().lower().replace("no:", "no"))


def split_answer(answer: str) -> tuple[str, str]:
    """Split a result of `approval_answer` into the answer itself and the reason."""
    answer, _, reason = answer.partition(": ")
    return answer, reason


class Post(Struct, frozen=True):
    """Something that the operator does.

    message    `text`, with the files in `files`; during a turn it steers that turn
    queue      the same, but held until the agent next asks for input
    command    the agent's own command `name`, with `text`; `files` go with the next message
    model      select the model `text`
    approval   answer the approval `name` with `text`: one that it offers, or `no: REASON`
    mode       choose the permissions' mode `text`: one of those in `PermissionsChanged.modes`
    revoke     take back the saved rule or the run's permission `text`
    answer     answer the question or approval `name`, or else the first, with `text`
    reload     continue with today's files, as soon as no turn is under way
    stop       stop the turn
    cancel     cancel the run
    end_input  no more input will come, and so every approval is refused
    """

    kind: Literal[
        "message",
        "queue",
        "command",
        "model",
        "approval",
        "mode",
        "revoke",
        "answer",
        "reload",
        "stop",
        "cancel",
        "end_input",
    ]
    text: str = ""
    name: str = ""
    files: tuple[str, ...] = ()
