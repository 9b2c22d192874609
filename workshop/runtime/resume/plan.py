"""Where a resume cuts a run's log, what it keeps for reuse, and the replay up to that cut.

The plan is a pure function of the log.
"""

import heapq
import json
import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Generic, TypeVar

from msgspec.json import encode as _encode

from workshop import events
from workshop.events import Reused
from workshop.journal import FROM_LUA, Entry, Mark
from workshop.lua.vm import Step
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import MODEL_FAILURES, Category, Reach, Request
from workshop.runtime.resume.exchanges import (
    Exchange,
    ExchangeRole,
    branch_of,
    busy_branches,
    owners,
)
from workshop.runtime.resume.log import RunLog
from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.text import to_json

# These entries belong to the run, not to one attempt of its script, so a cut leaves them.
_LASTING = ("attempt", "change", "image", "opening", "snapshot", "source", "untaken")
_GIVEN = ("image", "opening", "untaken")  # These hold what an operator has brought to the run.

T = TypeVar("T")
# These tell of one process or attempt, and not of the request during which they came.
_NOT_COPIED = ("run_started", "run_finished", "reused")
_OF_ONE_ATTEMPT = ("was", "retried")


class Plan:
    """Lua is replayed up to `cut`. `marks` says what becomes of the entries from there on."""

    def __init__(self, log: RunLog, cut: int | None = None, marks: dict[int, Mark] | None = None):
        self.log, self.cut, self.marks = log, cut, marks or {}
        kept = [entry for entry in log.entries if entry.seq not in self.marks]
        self.kept = log.part(kept) if self.marks else log

    @property
    def cut_time(self) -> float | None:
        """The time of the first entry that is given up. Timers don't count the time since."""
        return next((entry.time for entry in self.log.entries if entry.seq == self.cut), None)

    @cached_property
    def reloaded_at(self) -> int:
        """The seq at which the program that the run now follows was recorded."""
        return max((entry.seq for entry in self.kept.of("start")), default=0)

    @cached_property
    def has_history(self) -> bool:
        """Whether the latest reload was a conversation's, whose changes to files all stand."""
        reloads = [entry for entry in self.log.of("attempt") if entry.seq < self.reloaded_at]
        return bool(reloads and reloads[-1].data().get("has_history"))

    @cached_property
    def changes(self) -> list[Entry]:
        return [entry for entry in self.log.all_entries if entry.kind == "change"]

    @cached_property
    def set_aside(self) -> list[tuple[Exchange, Mark]]:
        """The exchanges of earlier attempts that this one may still reuse, in their order."""
        if not (self.marks or self.log.has_set_aside):
            return []
        marked = ((old, self.mark_of(old.marker)) for old in self.log.exchanges.done)
        return sorted((pair for pair in marked if pair[1].is_reusable), key=lambda p: p[0].order)

    @cached_property
    def replaced(self) -> dict[Exchange, Exchange]:
        """The old calls that this turn has replaced, each with the call that took its place."""
        replaced: dict[Exchange, Exchange] = {}
        for new in self.log.exchanges.done if self.log.has_set_aside else ():
            if not new.answer or self.mark_of(new.marker) is not Mark.KEPT:
                continue
            old = self.log.exchanges.by_seq.get(new.data.get("was", 0))
            if old and old.marker.superseded == Mark.REPLACED:
                replaced.setdefault(old, new)
            elif new.is_message:
                replaced.clear()
        return replaced

    def mark_of(self, entry: Entry) -> Mark:
        return self.marks.get(entry.seq) or Mark(entry.superseded)


def plan_resume(
    record: RunRecord,
    log: RunLog,
    *,
    has_text: bool = False,
    has_input: bool = False,
    redo: bool = False,
) -> Plan | None:
    """Plan a resume, or return None if it has nothing more to do.

    The resume may bring a message, or have input from which more may come.
    """
    ran_out = next((seq for seq, text in log.inputs if text is None), None)
    if ran_out and (has_text or (has_input and record.status == "completed")):
        return _before_the_closing_code(record, log, ran_out)
    if retried := failures_to_retry(record, log):
        cut = retried[0].marker.seq
        return Plan(log, cut, set_aside_from(log, cut, retried, redo=redo))
    if record.status in ("completed", "failed") and not record.outcome.paused:
        return None
    return Plan(log, None, set_aside_from(log, log.last_seq + 1, redo=True) if redo else {})


def reusable(record: RunRecord, log: RunLog) -> Reused:
    """Count the work that a resume would reuse, or a reload if the run can't be resumed."""
    plan = plan_resume(record, log) or Plan(log)
    work = (old for old in log.exchanges.done if old.role is ExchangeRole.WORK)
    lost = (Mark.DISCARDED, Mark.TO_RETRY)
    spared = Counter(old.request.category for old in work if plan.mark_of(old.marker) not in lost)
    return Reused(spared[Category.MODEL_CALL], spared[Category.CHANGE], [])


def set_aside_from(
    log: RunLog, cut: int, retried: Iterable[Exchange] = (), *, redo: bool = False
) -> dict[int, Mark]:
    """Return the marks that end the live log before `cut`, and keep the rest for reuse."""
    marks = _discarded(entry for entry in log.entries if entry.seq >= cut)
    for old in log.exchanges.done:
        if old.marker.seq in marks:
            marks.update(dict.fromkeys((intent.seq for intent in old.intents), Mark.DISCARDED))
            marks[old.marker.seq] = (
                Mark.DISCARDED if old.role is ExchangeRole.NOTHING else Mark.SET_ASIDE
            )
        if redo and (marks.get(old.marker.seq) or Mark(old.marker.superseded)).is_reusable:
            marks[old.marker.seq] = Mark.TO_RETRY if old.changes else Mark.DISCARDED
    again = (old for old in retried if old.role is not ExchangeRole.NOTHING and not redo)
    return marks | {old.marker.seq: Mark.TO_RETRY for old in again}


def _discarded(entries: Iterable[Entry]) -> dict[int, Mark]:
    return {entry.seq: Mark.DISCARDED for entry in entries if entry.kind not in _LASTING}


# Failures


def failures_to_retry(record: RunRecord, log: RunLog, *, is_reload: bool = False) -> list[Exchange]:
    """Return the failures that a resume tries again, in their order."""
    outcome = record.outcome
    if not (outcome.retry or outcome.cause) and (record.status != "failed" or outcome.paused):
        return []
    answered = (old for old in log.exchanges.done if old.answer and old.is_live)
    course = sorted(answered, key=lambda old: old.marker.seq)
    turn = course[max((at for at, old in enumerate(course) if old.is_message), default=0) :]
    cause = outcome.retry if outcome.cause is None else outcome.cause
    raised = next((old for old in course if old.request.id == cause), None)
    if (
        raised
        and raised.request.category is Category.MODEL_CALL
        and not _can_be_asked_again(raised)
    ):
        return []
    retried = {old for old in turn if _has_outside_cause(old, any_call=not raised)}
    if raised and _was_stopped(raised):
        retried.clear()
    finished = log.succeeded_tasks
    if raised := raised or _last_failed_call(turn, finished, must_be_last=is_reload):
        retried.update(_with_failures_beside(raised, course, finished))
    elif not retried:
        retried.update(_fatal_timeout(turn, log))
    return [old for old in course if old in retried]


def _last_failed_call(
    turn: Sequence[Exchange], finished: set[str], *, must_be_last: bool
) -> Exchange | None:
    """Guess what made a script raise its own error. At a reload it is likelier to be the file."""
    failed = [old for old in turn if _is_failed_call(old)]
    last = next((old for old in reversed(failed) if old.request.task not in finished), None)
    last = last or next(reversed(failed), None)
    own = [old for old in turn if last and old.request.task in owners(last.request.task)]
    later = own[own.index(last) + 1 :] if last and must_be_last else []
    return None if any(old.is_work for old in later) else last


def _fatal_timeout(turn: Sequence[Exchange], log: RunLog) -> list[Exchange]:
    """Find a timeout that cut work short, and after which the script did nothing but fail."""
    last = next((old for old in reversed(turn) if old.request.is_timeout), None)
    if not last or any(old.is_work and old.asked_at > last.marker.seq for old in turn):
        return []
    # An effect that was under way may have finished before the error was raised.
    seq, every = last.marker.seq, log.exchanges.by_id.values()
    was_under_way = (
        old for old in every if old.asked_at < seq and not (old.answer and old.answer.seq <= seq)
    )
    return [last] if any(not old.request.is_timeout for old in was_under_way) else []


def _with_failures_beside(
    raised: Exchange, course: Sequence[Exchange], finished: set[str]
) -> list[Exchange]:
    """Add the last failure of each other task, since one outage or stop often fails several."""
    retried, is_before = [raised], False
    began = _first_requests(course)
    went_on: set[str] = set()  # tasks that did work later
    spawned: dict[str, int] = {}  # by task, when the newest of its children that worked later began
    built: set[str] = set()  # tasks that did work later, but before the raised failure
    for old in reversed(course):
        task = old.request.task
        is_fatal = _is_failed_call(old) and task not in (*finished, *owners(raised.request.task))
        if old is raised:
            is_before = True
        elif is_fatal or _has_outside_cause(old, any_call=True) or _was_stopped(old):
            # A child that was already under way does not show that its owner got past the failure.
            has_gone_on = task in went_on or spawned.get(task, 0) > old.marker.seq
            is_its_last = not has_gone_on and not (is_before and task == raised.request.task)
            if is_its_last and not built.intersection(owners(task)):
                retried.append(old)
            went_on.update([task] if old.is_work else [])
        elif old.is_work and old.request.reach is not Reach.STORE:
            went_on.add(task)
            for owner, child in pairwise(owners(task)):
                spawned[owner] = max(spawned.get(owner, 0), began[child])
            built.update([task] if is_before else [])
    return retried


def _first_requests(course: Sequence[Exchange]) -> dict[str, int]:
    """Return, by task, the seq of the first request that it or a task under it made."""
    newest_first = sorted(course, key=lambda old: -old.asked_at)
    return {task: old.asked_at for old in newest_first for task in owners(old.request.task)}


def _is_failed_call(old: Exchange) -> bool:
    is_call = old.request.kind.intends_every_effect and not old.request.is_a_models_call
    return is_call and old.has_failed


def _can_be_asked_again(round_: Exchange) -> bool:
    """With no error, a round ended the run by staying off its schema."""
    return not round_.error or round_.error["kind"] in (*MODEL_FAILURES, "stopped")


def _has_outside_cause(old: Exchange, *, any_call: bool) -> bool:
    """Say whether it failed for a reason outside the script, so a retry may succeed."""
    if old.request.category is Category.MODEL_CALL:
        was_compacted = old.request.args.get("can_compact") and old.error.get("reason")
        return old.error.get("kind") in MODEL_FAILURES and not was_compacted
    return any_call and _is_failed_call(old) and bool(old.error.get("denied") or old.is_unknown)


def _was_stopped(old: Exchange) -> bool:
    return old.error.get("kind") == "stopped"


# Conversations


def _before_the_closing_code(record: RunRecord, log: RunLog, cut: int) -> Plan:
    """Plan to give an ended chat more input, from the point where its input ran out.

    The code that ran after that point runs again when the chat next ends.
    """
    closing = [entry for entry in log.entries if entry.seq > cut]
    if not any(entry.kind in ("answer", "intent") for entry in closing):
        return Plan(log, cut, _discarded([entry for entry in log.entries if entry.seq >= cut]))
    done = [old for old in log.exchanges.done if old.is_live and old.marker.seq >= cut]
    is_unfinished = record.status != "completed"
    if is_unfinished and any(
        old.is_work and old.request.category is Category.CHANGE for old in done
    ):
        raise WorkshopError(
            f"run {record.label} has done work since it last asked for input, which new input "
            "would repeat; resume it with no text"
        )
    listener = next(old.request.task for old in done if old.marker.seq == cut)
    busy = busy_branches((old.request.task for old in done if old.asked_at < cut), listener)
    again = [old.marker for old in done if branch_of(old.request.task) not in busy]
    return Plan(log, cut, set_aside_from(log, cut) | _discarded(again))


def plan_fork(record: RunRecord, log: RunLog, at: int, bookmark: int | None = None) -> Plan:
    """Plan to keep what came before the `at`th message. One past the last message keeps all."""
    said = log.message_seqs
    if not (log.inputs or bookmark) and record.status in ("completed", "failed"):
        raise WorkshopError(
            f"run {record.label} took no messages, so it has no point to fork at; start it afresh"
        )
    if not 1 <= at <= len(said) + 1:
        raise WorkshopError(
            f"run {record.label} has {len(said)} messages, so a fork is at 1 to {len(said) + 1}",
            remedy=Remedy(hint=f"; `workshop show {record.label}` numbers them for --at"),
        )
    ends = [seq for seq, text in log.inputs if text is None and seq > max(said, default=0)]
    cut = [*said, *ends, log.last_seq + 1][at - 1]
    if bookmark:
        cut = min(
            [cut, *(one.seq for one in log.entries if one.seq > bookmark and one.kind in _GIVEN)]
        )
    begun = {entry.request for entry in log.of("request") if entry.seq < cut}
    # What was under way at the cut may have happened, so the fork knows of its intent.
    later = (
        entry
        for entry in log.entries
        if entry.seq >= cut and not (entry.kind == "intent" and entry.request in begun)
    )
    return Plan(log, cut, {entry.seq: Mark.DISCARDED for entry in later})


class ReplayDiverged(WorkshopError):
    """Lua did not do what the journal says that it did."""

    code = Code.DIVERGED


class CatchUp:
    """Replays the live log, and checks that Lua asks for its answers again in the same way."""

    def __init__(self, plan: Plan) -> None:
        self._log = log = plan.kept
        self.steps = log.steps
        if not self.steps or self.steps[0][0] != 0:
            raise WorkshopError("this run's record is damaged: it has no start")
        self.closed = {end.request: end for end in log.entries if end.kind in ("answer", "cancel")}
        self._expected = deque(entry for entry in log.entries if entry.kind in FROM_LUA)
        self._intents = {entry.request: entry for entry in log.of("intent")}
        self._retried = next(
            (one.request for one in plan.log.of("answer") if one.seq == plan.cut), 0
        )
        self._idle_seconds = max(0, time.time() - (plan.cut_time or time.time()))

    @property
    def is_complete(self) -> bool:
        return not self._expected

    def recognise(self, kind: str, text: str) -> Request | events.Event | None:
        """Check Lua's output against the log. Return it if it is a request or a needed event."""
        if kind == "event":
            sent = json.loads(text)["event"]
            if not events.KINDS[sent["kind"]].is_recorded:
                event = events.from_json(sent)
                return event if isinstance(event, events.CommandsChanged) else None
        entry = self._expected[0]
        if kind != entry.kind or (kind != "event" and text != entry.body):
            data = json.loads(text)
            raise self._diverged(f"sent another {data.get('op', kind)}", data.get("place"))
        self._expected.popleft()
        return self._request(entry) if kind == "request" else None

    def skip(self) -> list[Request]:
        """Return all of the log's requests, for a VM that sent them while a reload was checked."""
        self._expected.clear()
        return list(map(self._request, self._log.of("request")))

    def has_succeeded(self, request: Request) -> bool:
        """Say whether a request that the log has closed did what it asked."""
        answer = self.closed[request.id]
        data = answer.data()
        return answer.kind == "answer" and "error" not in data and data.get("value") is not False

    def check_complete(self, what_lua_did: str) -> None:
        if self._expected:
            raise self._diverged(what_lua_did)

    def _request(self, entry: Entry) -> Request:
        request = self._log.requests[entry.request]
        is_waited_anew = request.is_timeout and request.id == self._retried
        request.time = time.time() if is_waited_anew else entry.time + self._idle_seconds
        if request.id in self._intents and request.id not in self.closed:
            request.take_intent(self._intents[request.id].data())
        return request

    def _diverged(self, what: str, place: str | None = None) -> ReplayDiverged:
        entry = self._expected[0]
        recorded = entry.data()
        return ReplayDiverged(
            f"{place or recorded.get('place') or 'the agent'}: the replay diverged at entry "
            f"{entry.seq}: the script {what} where the run has its "
            f"{recorded.get('op', entry.kind)}. "
            "Does it walk a table whose keys are tables or functions? The run was not changed; "
            "fork it from an earlier message"
        )


class AnswerQueue(Generic[T]):
    """Open requests in the order in which their old answers were given, and then any others."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Request, T]] = {}
        self._heap: list[tuple[tuple[float, int], int]] = []
        self._held: int | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request, order: tuple[float, int] | None, item: T) -> None:
        self._waiting[request.id] = request, item
        self._held = request.id if request.hold else self._held
        heapq.heappush(self._heap, (order or (math.inf, 0), request.id))

    def withdraw(self, number: int) -> T | None:
        return self._waiting.pop(number)[1] if number in self._waiting else None

    def pop(self, held: int | None = None) -> tuple[Request, T] | None:
        """While Lua holds for a look-up, only that one can be next."""
        if held := held or (self._held if self._held in self._waiting else None):
            return self._waiting.pop(held, None)
        while self._heap:
            if turn := self._waiting.pop(heapq.heappop(self._heap)[1], None):
                return turn
        return None


def reused_fields(old: Exchange) -> Json:
    return {"reused": True, "origin": old.origin}


def copy_exchange(
    old: Exchange, request: Request, recorder: Recorder, fields: Json, *, is_live: bool
) -> Step:
    """Record an exchange's intent and answer as those of `request`, with its notes around them."""

    def add_notes(notes: Iterable[Entry]) -> None:
        for note in notes:
            if is_live:
                recorder.add_event(events.from_json(note.data()), request.task, request.section)
            else:
                recorder.add("note", note.body, task=request.task)

    assert old.answer
    notes, seq = list(_notes(old, request.id)), old.answer.seq
    add_notes(note for note in notes if note.seq < seq)
    if old.intents:
        recorder.add("intent", old.intents[-1].body, request.id, request.task)
    data = {name: value for name, value in old.data.items() if name not in _OF_ONE_ATTEMPT} | fields
    # The quick encoder would turn a tool's NaN into null.
    body = to_json(data) if old.request.kind.intends_every_effect else _encode(data).decode()
    answer = recorder.add("answer", body, request.id, request.task)
    add_notes(note for note in notes if note.seq > seq)
    return request.id, answer.body


def _notes(old: Exchange, request: int) -> Iterator[Entry]:
    """Yield the exchange's notes, with `request` as the number of their round.

    A round that a crash or a cancel cut off was asked again, so only its last try is included.
    """
    notes = [(entry, entry.data()) for entry in old.notes]
    restarts = [entry.seq for entry, data in notes if data["kind"] == "run_started"]
    last_try = max((seq for seq in restarts if seq < old.marker.seq), default=0)
    for entry, data in notes:
        is_void = entry.seq < last_try and "round" in data
        if is_void or data["kind"] in _NOT_COPIED or data.get("question", "").endswith(".stale"):
            continue
        is_renumbered = data.get("round", request) != request
        yield entry._replace(body=to_json(data | {"round": request})) if is_renumbered else entry
