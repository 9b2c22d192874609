"""What is known of a run or a batch without reading its log. See docs/guides/runs.md."""

import json
from typing import Literal

from msgspec import Struct, field, to_builtins

from workshop.events import RunFinished, Status, Wait
from workshop.types.errors import Code, Remedy
from workshop.types.messages import Json
from workshop.types.spending import Budget, Spending


class Counts(Struct):
    rows: int = 0
    completed: int = 0
    failed: int = 0
    waiting: int = 0
    scored: int = 0  # of the rows that have ended, the failed ones too
    passed: int = 0

    @property
    def left(self) -> int:
        return self.rows - self.completed - self.failed - self.waiting


class Stamp(Struct, frozen=True):
    """The size and digest of a batch's output, by which the batch recognises that file."""

    size: int
    digest: str


class RowNotice(Struct, frozen=True):
    """A row has failed, or it waits."""

    place: str  # such as "rows.csv:12"
    run: str | None  # It has none if it could not start.
    message: str
    is_waiting: bool = False
    asks: bool = False  # It waits for an answer, and not for a sleep to end.


class Progress(Struct, frozen=True):
    counts: Counts
    running: int
    spent: Spending
    rate: float | None = None  # recent rows a second
    seconds_left: float | None = None
    notices: tuple[RowNotice, ...] = ()  # since the last report
    warnings: tuple[str, ...] = ()
    shell: dict[str, str] = {}  # what a terminal adds to some of those


class BatchState(Struct):
    """This is kept with the batch's own record, so that a resume needs nothing but its name."""

    output: str
    rows: str | None = None  # the table's path, unless the rows came from a pipe or from Python
    rows_ctime: int | None = None  # The table is known by this after its folder has moved.
    text: str | None = None  # the column that is the message
    args: dict[str, object] = {}  # for every row
    jobs: int = 8
    max_failures: int | None = None
    allow: tuple[str, ...] = ()
    park: bool = False
    queue: bool = False
    sheet: str | None = None
    encoding: str | None = None
    sandbox: bool = False
    expected: str | None = None  # COLUMN, or COLUMN=FIELD
    decimal_mark: str = "."  # of the table, and so of its expected numbers
    judge: str | None = None  # the path of its file
    counts: Counts = field(default_factory=Counts)
    reloads: int = 0  # how many it has been given
    stamps: list[Stamp] = []  # There are two while the output is being changed.
    progress: Progress | None = None  # as the latest command saved it, for other processes to show
    # Only a batch that format 3 left unfinished has these set, until `migration.py` has read them.
    is_reloading: bool = False  # A reload has not reached every row yet.
    is_growing: bool = False  # The output may have more than its stamp covers.


class Baseline(Struct, frozen=True, omit_defaults=True):
    """The recorded work that a run is compared with."""

    run: str
    turn: int = 0  # in a conversation, counted from 1 with the agent's commands
    after: int = 0  # the seq of that turn's message, unless it is the first


class RunSettings(Struct):
    """What a run keeps from its launch. A resume may change the models and the budget."""

    store: str  # the agent's folder, under the data folder unless --store named it
    model: str | None = None
    roles: dict[str, str] = {}
    replaced: list[str] = []  # models that -m has replaced, which the script may still name
    budget: Budget | None = None
    input: str | None = None  # the file that --input named, which a reload reads again
    encoding: str | None = None  # of that file, if it was given
    output_name: str | None = None  # the store file that the agent declares as its output
    output: str | None = None  # where --output wants that file
    path: str = ""  # of the agent's file
    trusted: bool = False
    sandbox: bool = False  # The operator chose it, for this run and its forks.
    accepts_edits: bool = False  # They chose that edits in the workspace need no approval.
    reads_selection: bool = False  # It asks ui() for the model, so a missing one is a fault.
    heap_bytes: int = 0
    takes_input: bool = True  # false if its code never asks
    former_workspaces: list[str] = []  # where its folder was before it moved
    fingerprint: str = ""  # of the agent and its input, to recognise a repeated start
    user: str | None = None  # the served caller whom it is for
    batch: BatchState | None = None  # Only a batch's own record has it.
    baseline: Baseline | None = None  # It belongs to a comparison, and so has no side effects.
    queued: bool = False  # Workers resume it, after a crash or a wait too.
    project: str | None = None  # whose workers those are; any, for a run of format 3
    code: str | None = None  # the hash of the agents and modules that it was queued with
    place: str | None = None  # names the machine and the folder where it last ran


class QueuedResume(Struct, frozen=True, omit_defaults=True):
    """What the worker that takes a queued run is to do."""

    was: Status
    answer: tuple[Wait, str] | None = None
    reload: bool = False
    redo: bool = False
    unknown: Literal["redo", "skip"] | None = None
    args: dict[str, object] | None = None  # for a reload
    stale: Literal["redo", "keep"] | None = None


class Outcome(Struct, omit_defaults=True):
    """How a run's last process left it."""

    exit_code: int | None = None
    result: str | None = None
    is_data: bool = False  # the result is the JSON of a table, a number or a boolean
    last_reply: str | None = None
    cut_off: str | None = None  # the model whose reply met a limit that the script did not set
    output: str | None = None  # where the declared output file is, if it was not copied
    error: str | None = None
    shell: str = ""  # what a terminal adds to the error
    code: Code | None = None
    cause: int | None = None  # the request whose error the script raised, or 0 for its own
    retry: int | None = None  # a request that a resume would ask again; in format 1, the cause
    refusal: str | None = None  # what the provider refused, such as "account" or "model"
    retryable: bool = False  # The provider's fault may pass by itself.
    is_unknown: bool = False  # A resume would meet a call of unknown outcome.
    paused: bool = False  # the script never heard of the fault, so it can simply resume
    allow: tuple[str, ...] = ()  # the permissions that it had, and any that it lacked
    # A run that is waiting continues as it was, with its permissions too.
    waits: tuple[Wait, ...] = ()
    park: bool = False
    attended: bool = False
    suspended: bool = False  # It is a served conversation, which only a server wakes.
    order: QueuedResume | None = None

    @property
    def stale_question(self) -> Wait | None:
        return next((wait for wait in self.waits if wait.is_about_stale_call), None)


class RunSummary(Struct, frozen=True):
    """The part of a run's record that a batch needs of each row, and that is quick to read."""

    id: str
    status: Status  # `running` is as recorded, so its process may be gone.
    outcome: Outcome
    spent: Spending = Spending()


class Bookmark(Struct, frozen=True):
    """A place in a run that a front end has named, so that it can find the place again."""

    run: str
    seq: int
    data: str  # the front end's own JSON
    is_at_end: bool  # The run has been given nothing since, and has done nothing.


class RunRecord(Struct):
    id: str
    name: str | None
    agent: str
    workspace: str
    library: str  # the hash of the Lua library that it runs on
    settings: RunSettings
    started: float
    updated: float
    status: Status = "running"
    title: str = ""
    parent: str | None = None  # the run that it was forked from
    outcome: Outcome = field(default_factory=Outcome)
    spent: Spending = Spending()
    carried: Spending = Spending()  # the part of `spent` that came from the run that it replaced
    batch: str | None = None  # the id of the batch that it is a row of, or that it is itself

    def as_json(self) -> Json:
        return {**to_builtins(self), "tokens": self.tokens}

    @property
    def tokens(self) -> int:
        return self.spent.total_tokens

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def is_batch(self) -> bool:
        return self.batch == self.id

    @property
    def batch_state(self) -> BatchState:
        assert self.settings.batch, "only a batch's own record has one"
        return self.settings.batch

    @property
    def has_spent_budget(self) -> bool:
        return self.settings.budget is not None and self.spent.reaches(self.settings.budget)

    @property
    def wakes_at(self) -> float | None:
        """When the first sleep of a waiting run ends."""
        return min((wait.until for wait in self.outcome.waits if wait.until), default=None)

    @property
    def remedy(self) -> Remedy | None:
        """How the user can resume, with the same permissions and any spent budget renewed."""
        outcome, budget = self.outcome, self.settings.budget
        if self.settings.baseline:
            return None
        if self.status == "queued":
            return Remedy("attach", self.label)
        if self.status == "waiting":
            is_asking = any(wait.takes_answer for wait in outcome.waits)
            return Remedy("answer" if is_asking else "resume", self.label)
        can_resume = self.status in ("interrupted", "cancelled") or outcome.retry or outcome.paused
        if not (can_resume or (outcome.code is Code.SCRIPT and self.tokens)):
            return None
        is_queued = self.settings.queued  # Then the permissions were a worker's.
        return Remedy(
            "resume",
            self.label,
            () if is_queued else outcome.allow,
            budget=self.spent.renewed(budget) if budget and self.has_spent_budget else None,
            unknown="skip" if outcome.is_unknown else None,
            reload=not can_resume,
            needs_folder=outcome.code is Code.FOLDER_GONE,
            sandbox=self.settings.sandbox and not is_queued,
            queue=is_queued,
        )

    def finished_event(self) -> RunFinished:
        outcome, remedy = self.outcome, self.remedy
        return RunFinished(
            run=self.id,
            status=self.status,
            result=outcome.result,
            last_reply=outcome.last_reply,
            output=outcome.output,
            error=outcome.error,
            exit_code=outcome.exit_code,
            resume=remedy.command if remedy else None,
            value=json.loads(outcome.result) if outcome.is_data and outcome.result else None,
            code=outcome.code,
            remedy=remedy,
            waits=outcome.waits,
            shell=outcome.shell,
            time=self.updated,
            execution=self.id,
        )
