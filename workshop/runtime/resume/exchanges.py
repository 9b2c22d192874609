"""Each request of a run with what came of it, through all of the run's attempts."""

import enum
import math
from collections.abc import Hashable, Iterable
from functools import cached_property

from msgspec import Struct

from workshop.journal import Entry, Mark
from workshop.messages import Json
from workshop.runtime.attachments import Images
from workshop.runtime.message_log import MessageLog
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import UNKNOWN_OUTCOME, Nature, Request
from workshop.runtime.resume.comparison import RequestKeys


class Role(enum.Enum):
    """What an exchange is worth to a later attempt."""

    WORK = enum.auto()  # A round, a side effect or the operator's words, which is never repeated.
    BEGUN = enum.auto()  # a side effect whose outcome is unknown
    READ = enum.auto()  # what its task saw
    TRY = enum.auto()  # a failure that did nothing, or a call that is declared repeatable
    NOTHING = enum.auto()


class Exchange(Struct, eq=False, dict=True):
    request: Request
    asked_at: int  # the seq of its request
    attempt: int  # the seq at which its attempt began, or 0 for the first
    keys: RequestKeys
    answer: Entry | None = None
    intents: list[Entry] = []
    notes: list[Entry] = []  # the host's events about it
    data: Json = {}  # of the answer
    left_at: float = math.inf  # the seq of the attempt whose cut took it out of the live log

    @property
    def marker(self) -> Entry:
        """The entry whose mark says what has become of the exchange."""
        return self.answer or self.intents[-1]

    @property
    def order(self) -> tuple[float, int]:
        """A sort key that puts the latest course first, and then the rest of the one before.

        A course is the whole live log of its time, however many attempts had written it.
        """
        return -self.left_at, self.marker.seq

    @property
    def done_in(self) -> int:
        """The attempt in which it really happened. Later ones may only have reused it."""
        return int(self.data.get("reused", self.attempt))

    @property
    def is_remade(self) -> bool:
        """Whether it only repeated an earlier attempt's request, to make a store file anew."""
        return "remade" in self.data

    @property
    def key(self) -> Hashable:
        return self.keys.of(self.request)

    @property
    def error(self) -> Json:
        error: Json = self.data.get("error", {})
        return error

    @property
    def is_unknown(self) -> bool:
        if self.intents and self.error.get("denied"):  # The order to redo it could not be met.
            return True
        # Format 1 told an unknown outcome only by its message.
        return bool(self.error.get("unknown")) or self.error.get("message") == UNKNOWN_OUTCOME

    @cached_property
    def role(self) -> Role:
        request, nature = self.request, self.request.nature
        is_cut_short = not self.answer or self.is_unknown or self.error.get("kind") == "stopped"
        is_void = self.error and request.kind.uses_store  # A store change is all or nothing.
        if self.intents and not (request.is_repeatable or is_void):
            return Role.BEGUN if is_cut_short else Role.WORK
        if not self.answer:
            return Role.NOTHING
        if request.is_repeatable or is_cut_short:
            return Role.TRY
        if nature in (Nature.LOOKS_UP, Nature.READS, Nature.SLEEPS):
            return Role.READ
        if self.error:
            return Role.TRY
        if nature is Nature.LISTENS and not self.data.get("value"):
            return Role.NOTHING
        return Role.READ if request.kind.intends_every_effect else Role.WORK

    @property
    def is_work(self) -> bool:
        return self.role in (Role.WORK, Role.BEGUN)

    @cached_property
    def is_message(self) -> bool:
        """Whether the operator began a turn with it."""
        return self.request.is_between_turns and self.role is Role.WORK

    @property
    def is_live(self) -> bool:
        return self.marker.superseded == Mark.KEPT


def read_exchanges(entries: Iterable[Entry]) -> list[Exchange]:
    """Return each exchange that has an answer or an intent, superseded or not, in order."""
    found: list[Exchange] = []
    by_id: dict[int, Exchange] = {}
    latest: dict[str, Exchange] = {}  # of each task
    rounds: list[Request] = []  # of the attempt that is being read
    keys, attempt, last_id = RequestKeys(MessageLog(Images())), 0, 0
    for entry in entries:
        if entry.kind == "attempt":
            attempt, cut = entry.seq, entry.data().get("cut", 0)
            for left in (it for it in found if it.marker.seq >= cut):
                left.left_at = min(left.left_at, attempt)
        elif entry.kind == "request":
            request = read_request(entry.body, entry.time)
            if request.id <= last_id:  # A new attempt numbers its requests again from its cut.
                rounds = [it for it in rounds if it.id < request.id]
                keys = RequestKeys.after(rounds)
            if request.nature is Nature.PAYS:
                rounds.append(request)
                keys.message_log.take(request.args)
            last_id = request.id
            by_id[request.id] = latest[request.task] = Exchange(request, entry.seq, attempt, keys)
        elif entry.kind in ("intent", "answer") and (exchange := by_id.get(entry.request)):
            if exchange.answer or exchange.left_at <= attempt:
                # The request was open at a cut, and so it is asked again without a new entry.
                exchange = _asked_again(exchange, attempt)
                by_id[entry.request] = latest[entry.task] = exchange
            if not (exchange.answer or exchange.intents):
                exchange.attempt = attempt
                found.append(exchange)
            if entry.kind == "intent":
                exchange.intents.append(entry)
            else:
                exchange.answer, exchange.data = entry, entry.data()
        elif entry.kind == "note" and entry.task in latest:
            latest[entry.task].notes.append(entry)
    return found


def _asked_again(exchange: Exchange, attempt: int) -> Exchange:
    return Exchange(exchange.request, exchange.asked_at, attempt, exchange.keys)


def is_within(task: str, owner: str) -> bool:
    """Whether `task` is `owner`, or was spawned under it."""
    return task == owner or task.startswith(f"{owner}.")


def owners(task: str) -> list[str]:
    """Return a task's id, and the ids of all the tasks above it."""
    parts = task.split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def busy_branches(open_tasks: Iterable[str], listener: str) -> set[str]:
    """Return the branches that work beside `listener`, the task that takes the messages."""
    return {branch_of(task) for task in open_tasks if not is_within(listener, task)}


def branch_of(task: str) -> str:
    """Return the child of the main task under which `task` runs."""
    return ".".join(task.split(".")[:2])
