"""The one plan for going on: from where a run's log is replayed, and what is kept for reuse.

It is a pure function of the log. docs/going-on.md explains the rule that it follows.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec import Struct

from workshop.errors import WorkshopError
from workshop.journal import Entry, Mark
from workshop.records import RunRecord
from workshop.runtime.requests import Nature
from workshop.runtime.resume import failures
from workshop.runtime.resume.exchanges import Exchange, Role, branch_of, busy_branches
from workshop.runtime.resume.log import RunLog

# These entries belong to the run, not to one course of its script, so a cut leaves them.
_LASTING = ("attempt", "image", "opening", "snapshot", "source", "untaken")
_GIVEN = ("image", "opening", "untaken")  # These hold what an operator has brought to the run.


class Wish(Struct, frozen=True):
    """What the caller asks of a resume."""

    has_text: bool = False
    has_input: bool = False  # Messages may come later.
    redo: bool = False


class Plan:
    """Lua is replayed up to `cut`. `marks` says what becomes of the entries from there on."""

    def __init__(self, log: RunLog, cut: int | None = None, marks: dict[int, Mark] | None = None):
        self.log, self.cut, self.marks = log, cut, marks or {}
        kept = [entry for entry in log.entries if entry.seq not in self.marks]
        self.kept = log.part(kept) if self.marks else log

    @property
    def is_new_attempt(self) -> bool:
        return self.cut is not None

    @property
    def cut_time(self) -> float | None:
        """The time of the first entry that is given up. Timers don't count the time since."""
        return next((entry.time for entry in self.log.entries if entry.seq == self.cut), None)

    @cached_property
    def source_changed_at(self) -> int:
        """The seq at which the program that the run now follows was recorded."""
        return max((entry.seq for entry in self.kept.of("start")), default=0)

    @cached_property
    def reloaded_at(self) -> int:
        """The seq of the latest attempt that began from the top, or 0 for the first."""
        attempts = (entry.seq for entry in self.log.of("attempt"))
        return max((seq for seq in attempts if seq < self.source_changed_at), default=0)

    @cached_property
    def set_aside(self) -> list[tuple[Exchange, Mark]]:
        """The exchanges of earlier attempts that this one may still reuse, in their order."""
        if not (self.marks or self.log.has_set_aside):
            return []
        marked = ((it, self.mark_of(it.marker)) for it in self.log.exchanges)
        return sorted(
            ((it, mark) for it, mark in marked if mark.is_reusable), key=lambda it: it[0].order
        )

    def mark_of(self, entry: Entry) -> Mark:
        return self.marks.get(entry.seq) or Mark(entry.superseded)


def plan_resume(record: RunRecord, log: RunLog, wish: Wish) -> Plan | None:
    """Plan how a run goes on, or return None if it has nothing more to do."""
    ran_out = next((seq for seq, text in log.inputs if text is None), None)
    if ran_out and (wish.has_text or (wish.has_input and record.status == "completed")):
        return _before_the_closing_code(record, log, ran_out)
    if retried := failures_to_retry(record, log, redo=wish.redo):
        cut = retried[0].marker.seq
        return Plan(log, cut, set_aside_from(log, cut, retried, redo=wish.redo))
    if record.status in ("completed", "failed") and not record.outcome.paused:
        return None
    return Plan(log, None, _given_up(log) if wish.redo else {})


def failures_to_retry(record: RunRecord, log: RunLog, *, redo: bool = False) -> list[Exchange]:
    outcome = record.outcome
    if not (outcome.retry or outcome.cause) and (record.status != "failed" or outcome.paused):
        return []
    course = sorted((it for it in log.exchanges if it.answer and it.is_live), key=_answered_at)
    return failures.to_retry(
        course, outcome.retry if outcome.cause is None else outcome.cause, redo=redo
    )


def _answered_at(exchange: Exchange) -> int:
    return exchange.marker.seq


def set_aside_from(
    log: RunLog, cut: int, retried: Iterable[Exchange] = (), *, redo: bool = False
) -> dict[int, Mark]:
    """Return the marks that end the live log before `cut`, and keep the rest for reuse."""
    later = (entry for entry in log.entries if entry.seq >= cut and entry.kind not in _LASTING)
    marks = dict.fromkeys((entry.seq for entry in later), Mark.DISCARDED)
    for exchange in log.exchanges:
        if exchange.marker.seq in marks:
            marks.update(dict.fromkeys((it.seq for it in exchange.intents), Mark.DISCARDED))
            if not redo and exchange.role is not Role.NOTHING:
                marks[exchange.marker.seq] = Mark.SET_ASIDE
    if redo:
        return marks | _given_up(log)
    # An effect that had begun is never simply asked again, since its outcome is unknown.
    return marks | {it.marker.seq: Mark.TO_RETRY for it in retried if it.role is not Role.BEGUN}


def _given_up(log: RunLog) -> dict[int, Mark]:
    reusable = (entry for entry in log.all_entries if entry.superseded > Mark.DISCARDED)
    return {entry.seq: Mark.DISCARDED for entry in reusable}


def _before_the_closing_code(record: RunRecord, log: RunLog, cut: int) -> Plan:
    """Plan to give an ended chat more input, from the point where its input ran out.

    The code that ran after that point runs again when the chat next ends.
    """
    closing = [entry for entry in log.entries if entry.seq > cut]
    if not any(entry.kind in ("answer", "intent") for entry in closing):
        return Plan(log, cut, _discarded([entry for entry in log.entries if entry.seq >= cut]))
    done = [it for it in log.exchanges if it.is_live and it.marker.seq >= cut]
    is_unfinished = record.status != "completed"
    if is_unfinished and any(it.is_work and it.request.nature is Nature.CHANGES for it in done):
        raise WorkshopError(
            f"run {record.label} has done work since it last asked for input, which new input "
            "would repeat; resume it with no text"
        )
    listener = next(it.request.task for it in done if it.marker.seq == cut)
    busy = busy_branches((it.request.task for it in done if it.asked_at < cut), listener)
    again = [it.marker for it in done if branch_of(it.request.task) not in busy]
    return Plan(log, cut, set_aside_from(log, cut) | _discarded(again))


def _discarded(entries: Sequence[Entry]) -> dict[int, Mark]:
    return {entry.seq: Mark.DISCARDED for entry in entries if entry.kind not in _LASTING}


def plan_fork(record: RunRecord, log: RunLog, at: int, bookmark: int | None = None) -> Plan:
    """Plan to keep what came before the `at`th message. One past the last message keeps all."""
    said = log.message_seqs
    if not (log.inputs or bookmark) and record.status in ("completed", "failed"):
        raise WorkshopError(
            f"run {record.label} took no messages, so it has no point to fork at; start it afresh"
        )
    if not 1 <= at <= len(said) + 1:
        raise WorkshopError(
            f"run {record.label} has {len(said)} messages, so --at takes 1 to {len(said) + 1}; "
            f"`workshop show {record.label}` numbers them"
        )
    ends = [seq for seq, text in log.inputs if text is None and seq > max(said, default=0)]
    cut = [*said, *ends, log.last_seq + 1][at - 1]
    if bookmark:
        cut = min([cut, *(it.seq for it in log.entries if it.seq > bookmark and it.kind in _GIVEN)])
    begun = {entry.request for entry in log.of("request") if entry.seq < cut}
    # What was under way at the cut may have happened, so the fork knows of its intent.
    later = (
        entry
        for entry in log.entries
        if entry.seq >= cut and not (entry.kind == "intent" and entry.request in begun)
    )
    return Plan(log, cut, {entry.seq: Mark.DISCARDED for entry in later})
