"""Each request of a run with what came of it, in all attempts, and the keys that match them."""

import enum
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct

from workshop.journal import Entry, Mark
from workshop.runtime.messages import Images, MessageLog, Spans
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import UNKNOWN_OUTCOME, Category, Reach, Request
from workshop.types.messages import Json
from workshop.util.text import printable, to_json

# The model is not among these, since a name may stand for another model in another attempt.
_ROUND_OPTIONS = ("schema", "temperature", "top_p", "seed", "max_tokens", "thinking")
_LOCAL = (Reach.STORE, Reach.FILE, Reach.SEARCH)
_CONTEXT = 40  # characters around a difference
_sorted_json = json.JSONEncoder(sort_keys=True).encode

_WATCHED_EVENTS = ("print", "say", "task_started")
_MAY_BE_WATCHED = re.compile(f'"kind":"({"|".join(_WATCHED_EVENTS)})"').search


def asked(args: Json) -> Json:
    """Return the arguments without the call's id and the flags that say how it was made."""
    unasked = "call", "repeatable", "wrapped", "can_read"
    return {name: value for name, value in args.items() if name not in unasked}


def key_of_args(args: Json) -> str:
    return _sorted_json(asked(args)) if args else "{}"  # Most of a chat's requests have none.


class RequestKeys:
    """Makes keys that are equal for requests that ask the same thing.

    It must be given all rounds in order, since each names the messages of those before it.
    `normalise` is applied to all text before it is compared.
    """

    def __init__(self, requests: Iterable[Request] = (), normalise: Callable[[str], str] = str):
        self._unread = [
            request for request in requests if request.kind.category is Category.MODEL_CALL
        ]
        self._message_log = MessageLog(Images())
        self._normalise = normalise
        self._hashes: dict[tuple[int, ...], int] = {}  # of lists, by their start and last span

    def add_round(self, request: Request) -> None:
        self._unread.append(request)

    @property
    def _messages(self) -> MessageLog:
        for request in self._unread:
            self._message_log.take(request.args)
        self._unread.clear()
        return self._message_log

    def of(self, request: Request) -> Hashable:
        args = request.args
        if request.category is Category.SLEEP and request.is_stoppable:
            return request.op
        if request.category is not Category.MODEL_CALL:
            return request.op, self._normalise(key_of_args(args))
        options = _sorted_json([args.get(name) for name in _ROUND_OPTIONS])
        return options, self.of_tools(request), self._hash(args.get("messages", ()))

    def of_tools(self, round_: Request) -> int:
        return self._hash(round_.args.get("tools", ()))

    def content(self, request: Request) -> Json:
        args = request.args
        if request.category is not Category.MODEL_CALL:
            return asked(args)
        lists = {name: self._messages.records(args.get(name, ())) for name in ("messages", "tools")}
        return lists | {name: args.get(name) for name in ("model", *_ROUND_OPTIONS)}

    def _hash(self, spans: Spans) -> int:
        """Hash a message list. Starting from an earlier round's hash keeps a chat linear."""
        whole, messages = 0, self._messages
        for span in spans:
            (number, count), start, added = span, whole, list[int]()
            for left in range(min(count, len(messages)), 0, -1):  # It may be damaged.
                if (start, number, left) in self._hashes:
                    whole = self._hashes[start, number, left]
                    break
                number, record = messages.link(number)
                added.append(hash(self._normalise(_sorted_json(record))))
            for own in reversed(added):
                whole = hash((whole, own))
            self._hashes[start, *span] = whole
        return whole


def first_difference(
    recorded: Any, now: Any, path: str = "", normalise: Callable[[str], str] = str
) -> str | None:
    pairs: list[tuple[Any, Any, str]] = []
    if isinstance(recorded, dict) and isinstance(now, dict):
        for key in recorded | now:
            pairs.append((recorded.get(key), now.get(key), f"{path}.{key}".lstrip(".")))
    elif isinstance(recorded, list) and isinstance(now, list):
        for at in range(max(len(recorded), len(now))):
            old, new = (side[at] if at < len(side) else None for side in (recorded, now))
            pairs.append((old, new, f"{path}[{at + 1}]"))
    else:
        old, new = (json.dumps(side, ensure_ascii=False) for side in (recorded, now))
        if normalise(old) == normalise(new):
            return None
        shared = min(len(old), len(new))
        start = max(0, next((at for at in range(shared) if old[at] != new[at]), shared) - _CONTEXT)
        return f"{path}\n  recorded: {_excerpt(old, start)}\n  now:      {_excerpt(new, start)}"
    return next(filter(None, (first_difference(*pair, normalise) for pair in pairs)), None)


def _excerpt(text: str, start: int) -> str:
    end = start + 3 * _CONTEXT
    shown = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
    return "nothing" if text == "null" else printable(shown)


class ExchangeRole(enum.Enum):
    """What an exchange is worth to a later attempt."""

    WORK = enum.auto()  # a round, a side effect or the operator's words
    BEGUN = enum.auto()  # a side effect whose outcome is unknown
    READ = enum.auto()  # what its task saw
    TRY = enum.auto()  # a failure that did nothing
    NOTHING = enum.auto()


class TaskLevel(NamedTuple):
    """A task is named by its own level and its owners', since an edit can shift its number."""

    target: str
    item: str
    twins: int  # how many tasks with the same owner, target and item began before it


class Exchange(Struct, eq=False, dict=True):
    request: Request
    asked_at: int  # the seq of its request
    keys: RequestKeys
    task_name: tuple[TaskLevel, ...]
    parents: list["Exchange"]  # what its task had done or waited for just before
    printed: str  # what its task had shown since its last request
    previous: "Exchange | None"  # what its task asked before
    step_before: "Exchange | None"  # the latest step of its task, or else of that task's owners
    next: "Exchange | None" = None  # what its task asked next
    course: Sequence["Exchange"] = ()  # all that its attempt had asked, once that is given up
    answer: Entry | None = None
    intents: list[Entry] = []
    notes: list[Entry] = []  # the host's events about it
    data: Json = {}  # of the answer
    left_at: float = math.inf  # the seq of the attempt whose cut took it out of the live log
    retry_of: int = 0  # the seq of the failure that it retried, or whose retry has added it

    @property
    def marker(self) -> Entry:
        """The entry whose mark says what has become of the exchange."""
        return self.answer or self.intents[-1]

    @property
    def order(self) -> tuple[float, int]:
        """A sort key that puts the newest attempt first, and then goes by position in the log."""
        return -self.left_at, self.marker.seq

    @property
    def origin(self) -> int:
        """The seq at which it really happened. Later attempts may only have reused it."""
        return int(self.data.get("origin", self.marker.seq))

    @cached_property
    def key(self) -> Hashable:
        return self.keys.of(self.request)

    def earlier(self) -> Iterator["Exchange"]:
        earlier = self.previous
        while earlier:
            yield earlier
            earlier = earlier.previous

    @property
    def changes(self) -> list[int]:
        """The seqs of the changes to files that it made."""
        holder = self.data if self.answer else self.marker.data()
        return list(holder.get("changes", ()))

    @property
    def error(self) -> Json:
        error: Json = self.data.get("error", {})
        return error

    @property
    def has_failed(self) -> bool:
        value = self.data.get("value")
        is_tool = self.request.kind.intends_every_effect
        return bool(self.error or (is_tool and isinstance(value, dict) and value.get("failed")))

    @property
    def is_unknown(self) -> bool:
        if self.intents and self.error.get("denied"):  # `--unknown redo` was denied permission.
            return True
        # Format 1 told an unknown outcome only by its message.
        return bool(self.error.get("unknown")) or self.error.get("message") == UNKNOWN_OUTCOME

    @cached_property
    def role(self) -> ExchangeRole:
        request, category = self.request, self.request.category
        is_cut_short = not self.answer or self.is_unknown or self.error.get("kind") == "stopped"
        is_void = self.error and request.reach is Reach.STORE  # A store change is all or nothing.
        if self.intents and not (request.is_repeatable or is_void):
            return ExchangeRole.BEGUN if is_cut_short else ExchangeRole.WORK
        if not self.answer or self.data.get("gave_way"):
            return ExchangeRole.NOTHING
        if is_cut_short or (self.error and not (request.is_repeatable and self.data.get("acted"))):
            return ExchangeRole.TRY
        if category in (Category.LOOKUP, Category.STORE_READ, Category.SLEEP):
            return ExchangeRole.READ
        if category is Category.USER_INPUT and not self.data.get("value"):
            return ExchangeRole.NOTHING
        is_read = request.kind.intends_every_effect and not self.data.get("acted")
        return ExchangeRole.READ if is_read else ExchangeRole.WORK

    @property
    def is_work(self) -> bool:
        return self.role in (ExchangeRole.WORK, ExchangeRole.BEGUN)

    @property
    def is_step(self) -> bool:
        """Rounds, questions and calls to the outside are what attempts are lined up by."""
        category = self.request.category
        is_call = category is Category.CHANGE and self.request.reach not in _LOCAL
        return is_call or category in (Category.MODEL_CALL, Category.QUESTION)

    @property
    def is_message(self) -> bool:
        """Whether the operator began a turn with it."""
        return self.request.is_between_turns and self.role is ExchangeRole.WORK

    @property
    def is_live(self) -> bool:
        return self.marker.superseded == Mark.KEPT


class Exchanges:
    """Reads a log entry by entry, and links each exchange to its neighbours."""

    def __init__(self, entries: Iterable[Entry], live_requests: Mapping[int, Request]) -> None:
        self.done: list[Exchange] = []  # with an answer or an intent, superseded or not
        self.by_id: dict[int, Exchange] = {}  # of the latest attempt
        self.by_seq: dict[int, Exchange] = {}  # by the seq of each answer and intent
        self.every: list[Exchange] = []
        self._task_names: dict[str, tuple[TaskLevel, ...]] = {}
        self._alike_tasks: dict[Hashable, dict[str, int]] = defaultdict(dict)
        self._started_after: dict[str, Exchange | None] = {}  # by task, its owner's latest step
        self._keys = RequestKeys()
        self._last: dict[str, Exchange] = {}  # by task
        self._heard: dict[str, list[Exchange]] = {}  # by task, the parents of its next request
        self._printed: dict[str, str] = defaultdict(str)
        for entry in entries:
            self.read(entry, None if entry.superseded else live_requests.get(entry.request))

    def read(self, entry: Entry, parsed: Request | None = None) -> None:
        if entry.kind == "request":
            if again := self.by_id.get(entry.request):  # Not every cut has an `attempt` entry.
                self.cut(again.asked_at, entry.seq)
            request = parsed or read_request(entry.body, entry.time)
            if request.category is Category.MODEL_CALL:
                self._keys.add_round(request)
            self._add(request, entry.seq, self._printed.pop(entry.task, ""))
        elif entry.kind in ("intent", "answer") and (exchange := self.by_id.get(entry.request)):
            if exchange.answer:
                self.cut(exchange.answer.seq, entry.seq)
            self._complete(self.by_id[entry.request], entry)
        elif entry.kind == "note" and entry.task in self._last:
            self._last[entry.task].notes.append(entry)
        elif entry.kind == "event" and _MAY_BE_WATCHED(entry.body):
            if (event := entry.data())["kind"] == "task_started":
                self.start_task(entry.task, event)
            elif event["kind"] in _WATCHED_EVENTS:
                self._printed[entry.task] = str(hash((self._printed[entry.task], event["text"])))
        elif entry.kind == "start":
            self.cut(0, entry.seq)
        elif entry.kind == "attempt" and (cut := entry.data().get("cut")):
            self.cut(cut, entry.seq)

    def start_task(self, owner: str, started: Json) -> None:
        above, task = self._task_names.get(owner, ()), started["task"]
        work = started["target"], to_json(started.get("item"))
        alike = self._alike_tasks[above, work]
        self._task_names[task] = *above, TaskLevel(*work, alike.setdefault(task, len(alike)))
        self._started_after[task] = self._latest_step(owner)

    def _latest_step(self, task: str) -> Exchange | None:
        if last := self._last.get(task):
            return last if last.is_step else last.step_before
        return self._started_after.get(task)

    def _add(self, request: Request, asked_at: int, printed: str) -> None:
        task, previous = request.task, self._last.get(request.task)
        waited_for = [self.by_id[number] for number in request.after if number in self.by_id]
        parents = self._heard[task] = self._heard.get(task, []) + waited_for
        name, step = self._task_names.get(task, ()), self._latest_step(task)
        exchange = Exchange(request, asked_at, self._keys, name, parents, printed, previous, step)
        if previous:
            previous.next = exchange
        self.by_id[request.id] = self._last[task] = exchange
        self.every.append(exchange)

    def _complete(self, exchange: Exchange, entry: Entry) -> None:
        if not exchange.intents:
            self.done.append(exchange)
        self.by_seq[entry.seq] = exchange
        vars(exchange).pop("role", None)
        if entry.kind == "intent":
            return exchange.intents.append(entry)
        exchange.answer, exchange.data = entry, entry.data()
        inherited = (parent.retry_of for parent in exchange.parents if "was" not in exchange.data)
        exchange.retry_of = exchange.data.get("retried") or max(inherited, default=0)
        heard = self._heard.get(task := exchange.request.task, [])
        others = [] if heard is exchange.parents else set(heard) - set(exchange.parents)
        self._heard[task] = [*others, exchange]

    def cut(self, seq: int, attempt: int) -> None:
        """Go back to where each task stood before `seq`."""
        asked = sorted(self.by_id.values(), key=lambda old: old.asked_at)
        later = [old for old in asked if (old.answer or old.intents) and old.marker.seq >= seq]
        for old in later:
            old.left_at, old.course = attempt, asked
        reopened = [old for old in later if old.asked_at < seq]
        gone = {*reopened, *(old for old in asked if old.asked_at >= seq)}
        self.by_id = {old.request.id: old for old in asked if old not in gone}
        self._last = {old.request.task: old for old in self.by_id.values()}
        self._heard = {
            task: [old] if old.answer else old.parents for task, old in self._last.items()
        }
        self._keys = RequestKeys(old.request for old in asked if old.asked_at < seq)
        self._printed.clear()
        if not seq:
            self._alike_tasks.clear()
        for old in reopened:  # It is asked again without a new entry.
            self._add(old.request, old.asked_at, old.printed)


def owners(task: str) -> list[str]:
    """Return a task's id, and the ids of all the tasks above it."""
    parts = task.split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def busy_branches(open_tasks: Iterable[str], listener: str) -> set[str]:
    """Return the branches that work beside `listener`, the task that takes the messages."""
    return {branch_of(task) for task in open_tasks if task not in owners(listener)}


def branch_of(task: str) -> str:
    """Return the child of the main task under which `task` runs."""
    return ".".join(task.split(".")[:2])
