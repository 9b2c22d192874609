"""The seam between Lua and the host: what a script asks, and what it is answered."""

import enum
import inspect
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from msgspec import Struct

from workshop.agentfile import Catalog
from workshop.events import Event
from workshop.tools.base import Effect
from workshop.types.errors import Failure
from workshop.types.messages import Json, without_none
from workshop.types.records import RunRecord
from workshop.types.spending import Spending
from workshop.util.text import one_line, to_json

# These kinds of error lie with the model rather than the script.
MODEL_FAILURES = ("internal", "empty_model_reply", "context_exhausted", "invalid_reply")
NO_WAY_AROUND = "; don't try to reach the same end another way"  # A refusal tells a model so.
DO_AS_TOLD = "; follow what they added, and otherwise don't work around the refusal"
UNKNOWN_OUTCOME = (
    "Workshop was interrupted during this call, so its outcome is unknown: it may have done all, "
    "part or none of its work. It was not run again. Check before you repeat it"
)

StandIn = Callable[[RunRecord, Json], object]


class Answer(Struct):
    value: Any = None
    error: Failure | None = None
    events: list[Event] = []  # These are recorded with the answer, so only if Lua is given it.
    when_given: Callable[[], None] = lambda: None  # It may add to that same commit.

    def as_json(self) -> Json:
        return {"error": self.error.as_json()} if self.error else without_none(value=self.value)


def stopped(**fields: Any) -> Failure:
    return Failure("stopped", "Stopped by the operator.", **fields)


class Category(enum.Enum):
    """What a request does to the world, which decides how a later attempt may treat it."""

    LOOKUP = enum.auto()  # It reads the host's own state.
    STORE_READ = enum.auto()
    MODEL_CALL = enum.auto()
    CHANGE = enum.auto()  # A tool call counts, and its intent tells whether it really did.
    SLEEP = enum.auto()
    USER_INPUT = enum.auto()
    QUESTION = enum.auto()


class Reach(enum.Enum):
    """What part of the world a request touches, which decides when its answer is stale."""

    NOTHING = enum.auto()
    HOST = enum.auto()  # the agent's sources or the choice of models, which a reload looks up anew
    STORE = enum.auto()
    FILE = enum.auto()  # one file of the workspace
    SEARCH = enum.auto()  # the files under a folder
    COMMAND = enum.auto()
    CODE = enum.auto()  # It may depend on what a command does, but no later call depends on it.
    SERVER = enum.auto()  # an API or an MCP server
    WEB = enum.auto()


class RequestKind(Struct, frozen=True):
    """One row of the table in `request_table.py`."""

    # A plain function runs at the moment when Lua is given its answer, so it acts in the
    # journal's order. A coroutine function runs beside the other requests. It may give an
    # `Effect`, which the stepper then performs.
    handler: Callable[[Any, "Request"], Answer | Awaitable["Answer | Effect[Answer]"]]
    category: Category | Callable[[Json], Category]
    label: str | Callable[[Json], str]  # what messages call it; {name} stands for that argument
    is_stoppable: bool = False
    # A replay uses this value for a look-up that the recorded run never made.
    stand_in: StandIn | None = None
    # A replay of today's agents passes the recorded value, if any, through this.
    refresh: Callable[[Catalog, Json, Json | None], Json | None] | None = None
    reach: Reach | Callable[[Json], Reach] = Reach.NOTHING
    # Requests with equal positions can stand at the same step of a script, whatever they ask.
    position: Callable[[Json], Hashable] | None = None
    intends_every_effect: bool = False  # If it recorded no intent, it has only read.
    is_repeatable: bool = False
    overwrites: Callable[[Json], bool] = lambda args: False  # It replaces a file whole.
    is_clock: bool = False  # Equal requests get other answers, so only its step tells them apart.
    is_history: bool = False  # It looks up the host, and in a finished turn keeps its old answer.
    is_never_reused: bool = False  # Its answer tells of one process.

    @property
    def is_immediate(self) -> bool:
        return self.reach is Reach.STORE or not inspect.iscoroutinefunction(self.handler)


class Request(Struct):
    id: int
    op: str
    kind: RequestKind
    args: Json
    task: str
    section: str
    place: str | None  # file:line
    hold: bool  # Lua takes no other answer before this one.
    time: float  # when it was first asked, in whichever process
    after: list[int] = []  # the requests of other tasks that its task has just waited for
    intent: Json | None = None  # left by a process that died before it answered
    has_acted: bool = False  # It has begun a side effect in this process.
    is_dropped: bool = False  # Its task has failed, so it may not begin one.
    is_approved: bool = False  # An earlier attempt was allowed the same.
    literals: tuple[str, ...] = ()  # the texts in its Python tool's code
    # These are recorded with the answer, for a later attempt.
    changes: list[int] = []  # the seqs of its changes to files
    files: dict[str, str | None] = {}  # the digests of the workspace files that it used
    inputs: dict[str, str | None] = {}  # the same for those that it named, in `named_files`
    source: str | None = None  # the digest of its tool's code
    spent: Spending = Spending()  # by a round, with estimates and the replies that failed
    stand_ins: list[Json] = []  # what a round's prompt had in place of refused messages
    left_out: list[str] = []  # the options and tools that a round's model would not take
    # A handler sets these to keep partial output after a stop, or to tidy up after a withdrawal.
    when_stopped: Callable[[], Answer] = lambda: Answer(error=stopped())
    when_unanswered: Callable[[str], None] = lambda reason: None

    @property
    def category(self) -> Category:
        category = self.kind.category
        return category if isinstance(category, Category) else category(self.args)

    @property
    def label(self) -> str:
        label = self.kind.label
        return label.format_map(self.args) if isinstance(label, str) else label(self.args)

    @property
    def summary(self) -> str:
        """The request's label, followed by its path or else its first text argument."""
        arguments = self.args.get("arguments")
        if not isinstance(arguments, dict):
            return one_line(self.label)
        values = [arguments.get("path"), *arguments.values()]
        words = [f"'{value}'" for value in values if isinstance(value, str)]
        summary = one_line(" ".join([self.label, *words[:1]]))
        # A loop's requests to an API often share their path, and differ only in what they send.
        sent = arguments.get("json", arguments.get("body")) if "path" in arguments else None
        return summary if sent is None else f"{summary} with {one_line(to_json(sent))}"

    @property
    def reach(self) -> Reach:
        reach = self.kind.reach
        return reach if isinstance(reach, Reach) else reach(self.args)

    @property
    def position(self) -> Hashable:
        return self.op, self.kind.position and self.kind.position(self.args)

    @property
    def is_repeatable(self) -> bool:
        return self.kind.is_repeatable or bool(self.args.get("repeatable"))

    @property
    def is_timeout(self) -> bool:
        return self.category is Category.SLEEP and not self.is_stoppable

    @property
    def overwrites(self) -> bool:
        return self.kind.overwrites(self.args)

    @property
    def reads_for_update(self) -> bool:
        return self.args.get("action") == "read_for_update"

    def for_later_attempts(self) -> Json:
        """Return what is recorded with the answer, beside the value."""
        fields = {
            "changes": self.changes,
            "files": self.files,
            "inputs": self.inputs,
            "wrote": self.changes and self.reach is Reach.FILE and True,
            "source": self.source,
            "stand_ins": self.stand_ins,
            "left_out": self.left_out,
            "spent": self.spent.total_tokens and self.spent.as_json(),
            "acted": self.has_acted and self.is_repeatable,  # Such a call records no intent.
        }
        return {name: value for name, value in fields.items() if value}

    def take_intent(self, intent: Json) -> None:
        self.intent, self.changes = intent, list(intent.get("changes", ()))

    @property
    def is_a_models_call(self) -> bool:
        return bool(self.args.get("call"))

    @property
    def awaits_message(self) -> bool:
        return self.kind.category is Category.USER_INPUT and not self.hold

    @property
    def is_between_turns(self) -> bool:
        return self.awaits_message and not self.args.get("within_turn")

    @property
    def is_stoppable(self) -> bool:
        return self.kind.is_stoppable and not self.is_between_turns
