"""Answers the requests of a new attempt from what earlier attempts did.

A task's "course" is its requests in the order in which an earlier attempt made them. Any task can
reuse a round or a side effect by asking for the same thing. A read or a failure is reused only by
its own task, and only at the same point of that task's course.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from itertools import islice

from msgspec import Struct

from workshop.events import Reused
from workshop.journal import Mark
from workshop.runtime.requests import Nature, Request, Subject
from workshop.runtime.resume.comparison import RequestKeys
from workshop.runtime.resume.exchanges import Exchange, Role, branch_of, busy_branches, owners
from workshop.runtime.resume.overwrites import Overwrites, is_overwrite
from workshop.runtime.resume.plan import Plan
from workshop.runtime.resume.remade_files import RemadeFiles
from workshop.runtime.resume.stale_effects import StaleEffects

_MOST_SKIPPED = 50  # reads that a task may leave out and still be found on its old course


class Claim(Struct, frozen=True):
    """What a new request gets from earlier attempts.

    The marks are written with the request's answer, so a kill before that loses nothing.
    """

    exchange: Exchange | None = None  # whose answer the request gets
    marks: dict[int, Mark] = {}
    is_remade: bool = False  # The request gets only the exchange's turn, and is performed again.


class EarlierWork:
    def __init__(self, plan: Plan, keys: RequestKeys, remade: RemadeFiles) -> None:
        self._keys, self._remade = keys, remade
        self._source_changed_at = plan.source_changed_at
        self._unclaimed = {exchange: None for exchange, _ in plan.set_aside}
        self._to_retry = {exchange for exchange, mark in plan.set_aside if mark is Mark.TO_RETRY}
        self._ahead: dict[str, deque[Exchange]] = defaultdict(deque)  # each task's old course
        self._work: dict[Hashable, deque[Exchange]] = defaultdict(deque)
        for exchange, mark in plan.set_aside:
            if mark is not Mark.PASSED:
                self._ahead[exchange.request.task].append(exchange)
            if self._is_claimable(exchange):
                self._offer(exchange)
        # The latest attempt in which work was done under each task, and to each thing.
        self._worked: dict[str, int] = {}
        self._changed: dict[Subject, int] = {}
        self._reused = Counter[Nature]()
        self._abandoned: list[str] = []
        self._stale = StaleEffects(plan.reloaded_at)
        self.overwrites = Overwrites()  # on the course that is now being followed
        self._all_overwrites = Overwrites()  # on abandoned ones too
        for exchange in plan.log.exchanges if self._unclaimed else ():
            is_kept = plan.mark_of(exchange.marker) is Mark.KEPT
            if is_kept and exchange.role is Role.WORK and not exchange.is_remade:
                self.note_work(exchange.request, exchange.done_in)
            if exchange.answer and not exchange.error and "reused" not in exchange.data:
                request, attempt = exchange.request, exchange.done_in
                self._all_overwrites.note(request, attempt, is_remade=exchange.is_remade)
                if is_kept:
                    self.overwrites.note(request, attempt, is_remade=exchange.is_remade)

    def __bool__(self) -> bool:
        return bool(self._unclaimed)

    def claim(self, request: Request) -> Claim:
        key, ahead = self._keys.of(request), self._ahead[request.task]
        found = self._next_on_course(ahead, key) or self._same_work(request.task, key)
        if not found:
            replaced = self._replaced_by(request, ahead)
            return Claim(None, self._advance(ahead, replaced) if replaced else {})
        self._take(found)
        marks = self._advance(ahead, found) if found in ahead else {}
        marks[found.marker.seq] = Mark.DISCARDED  # The live log now holds a copy.
        if self._is_undone(found):
            return Claim(found, marks, is_remade=True)
        return Claim(None if self._is_outdated(found, ahead) else found, marks)

    def give_back(self, exchange: Exchange) -> None:
        """Offer an exchange again, since the request that claimed it was withdrawn."""
        if self._is_claimable(exchange):
            self._unclaimed[exchange] = None
            self._offer(exchange)

    def note_reuse(self, exchange: Exchange) -> None:
        if exchange.role is Role.WORK:
            self._reused[exchange.request.nature] += 1
            self._stale.note_reuse(exchange)
            if not exchange.is_remade:
                self.note_work(exchange.request, exchange.done_in)

    def note_work(self, request: Request, attempt: int) -> None:
        if not attempt:  # Nothing is older than the first attempt, so it outdates nothing.
            return
        for task in owners(request.task):
            self._worked[task] = max(attempt, self._worked.get(task, 0))
        if subject := request.subject:
            self._changed[subject] = max(attempt, self._changed.get(subject, 0))
            self._stale.note_change(subject, attempt)

    def begin_turn(self, listener: str, open_tasks: Iterable[str]) -> dict[int, Mark]:
        """Give up earlier work at a new message, except that of tasks which are still busy."""
        busy = busy_branches(open_tasks, listener)
        over = [it for it in self._unclaimed if branch_of(it.request.task) not in busy]
        for exchange in over:
            self._take(exchange)
        return {exchange.marker.seq: Mark.DISCARDED for exchange in over}

    def report(self, *, is_final: bool) -> Reused | None:
        """Count what was reused since the last report. A final one also lists unused effects."""
        left = [it for it in self._unclaimed if self._is_claimable(it)] if is_final else []
        standing = [it for it in left if not self._is_gone(it)]
        effects = [it.request.summary for it in standing if it.request.nature is Nature.CHANGES]
        unasked = effects if effects != self._abandoned else []
        self._abandoned = effects or self._abandoned
        rounds, changes = self._reused[Nature.PAYS], self._reused[Nature.CHANGES]
        self._reused.clear()
        report = Reused(rounds, changes, unasked, self._stale.take(standing))
        return report if report.message else None

    def _is_claimable(self, exchange: Exchange) -> bool:
        return exchange.is_work and exchange not in self._to_retry

    def _offer(self, exchange: Exchange) -> None:
        key = exchange.key
        self._work[key].append(exchange)
        self._work[exchange.request.task, key].append(exchange)

    def _take(self, exchange: Exchange) -> None:
        self._unclaimed.pop(exchange, None)

    def _next_on_course(self, ahead: deque[Exchange], key: Hashable) -> Exchange | None:
        while ahead and ahead[0] not in self._unclaimed:
            ahead.popleft()
        for exchange in islice(ahead, _MOST_SKIPPED):
            if exchange in self._unclaimed:
                if exchange.key == key:
                    return exchange
                if exchange.is_work:
                    break
        return None

    def _same_work(self, task: str, key: Hashable) -> Exchange | None:
        for alike in filter(None, (self._work.get((task, key)), self._work.get(key))):
            while alike:
                if (exchange := alike.popleft()) in self._unclaimed:
                    return exchange
        return None

    def _replaced_by(self, request: Request, ahead: deque[Exchange]) -> Exchange | None:
        """Find the old work that this request replaces, such as a round with a new prompt."""
        old = next((it for it in ahead if it in self._unclaimed and it.is_work), None)
        if not old or (old.request.op, old.request.nature) != (request.op, request.nature):
            return None
        may_have_moved = old.asked_at < self._source_changed_at
        return old if may_have_moved or old.request.place == request.place else None

    def _advance(self, ahead: deque[Exchange], reached: Exchange) -> dict[int, Mark]:
        """Move a task's course past an exchange. Work that it passes can still be claimed."""
        marks, passed, overtakers = {}, None, []
        while passed is not reached:
            passed = ahead.popleft()
            if passed.left_at == reached.left_at and passed.asked_at > reached.asked_at:
                overtakers.append(passed)  # It ran beside this one, and has yet to be asked for.
            elif passed in self._unclaimed and self._is_claimable(passed):
                marks[passed.marker.seq] = Mark.PASSED
            elif passed in self._unclaimed:
                self._take(passed)
                marks[passed.marker.seq] = Mark.DISCARDED
        ahead.extendleft(reversed(overtakers))
        return marks

    def _is_outdated(self, exchange: Exchange, ahead: deque[Exchange]) -> bool:
        if exchange in self._to_retry:
            return True
        has_new_course = self._worked.get(exchange.request.task, 0) > exchange.done_in
        if exchange.role is Role.TRY:
            return has_new_course
        subject = exchange.request.subject
        if exchange.role is not Role.READ or not subject:
            return False
        newer = (it for it, attempt in self._changed.items() if attempt > exchange.done_in)
        if not any(map(subject.overlaps, newer)):
            return False
        # The thing has changed since. But if the task went on to change it too, it already holds
        # that change, and a fresh read would lead the task to make it a second time.
        later = (it.request.subject for it in ahead if it in self._unclaimed and it.is_work)
        own = islice(later, 1) if has_new_course else later
        return not any(it and subject.overlaps(it) for it in own)

    def _is_gone(self, exchange: Exchange) -> bool:
        return self._remade.has_emptied(exchange) or self.overwrites.has_replaced(exchange)

    def _is_undone(self, exchange: Exchange) -> bool:
        """A change to the store that is no longer there must be made again.

        If only an abandoned course replaced the file, it is built up again from a whole write.
        """
        if is_overwrite(exchange.request) and self._all_overwrites.has_replaced(exchange):
            return True
        return self._remade.includes(exchange) or self.overwrites.has_replaced(exchange)
