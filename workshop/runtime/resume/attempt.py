"""The attempt under way: it gives requests their earlier answers, and records that it has."""

import contextlib
import heapq
from collections.abc import Iterable

from workshop import events
from workshop.errors import Failure
from workshop.lua.vm import Step
from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Nature, Request
from workshop.runtime.resume import reuse
from workshop.runtime.resume.comparison import RequestKeys
from workshop.runtime.resume.earlier_work import Claim, EarlierWork
from workshop.runtime.resume.exchanges import Role
from workshop.runtime.resume.plan import Plan
from workshop.runtime.resume.remade_files import RemadeFiles
from workshop.text import to_json


class Attempt:
    def __init__(self, plan: Plan, run: RunContext) -> None:
        self._recorder = run.recorder
        remade = RemadeFiles(plan, run.record.settings.store)
        for deletion in remade.deletions:
            with contextlib.suppress(Failure):  # It is a folder with files in it.
                run.project.store(run.record, deletion["store"]).perform(deletion)
        self._earlier = EarlierWork(plan, RequestKeys(run.message_log), remade)
        self._claims: dict[int, Claim] = {}
        self._answered: dict[int, Request] = {}  # by an earlier attempt
        self._in_order: list[tuple[tuple[float, int], int]] = []  # a heap, by the earlier course
        self._began_at = max((entry.seq for entry in plan.log.of("attempt")), default=0)
        if plan.is_new_attempt and plan.set_aside:
            self._began_at = self._recorder.add("attempt", to_json({"cut": plan.cut})).seq

    @property
    def has_answers(self) -> bool:
        return bool(self._answered)

    def claim(self, request: Request) -> bool:
        """Look for an earlier attempt's answer to a new request, and say whether there is one."""
        if not self._earlier or request.intent is not None:
            return False
        claim = self._earlier.claim(request)
        if (exchange := claim.exchange) and exchange.role is Role.BEGUN and not claim.is_remade:
            request.intent = exchange.intents[-1].data()
            self._recorder.add("intent", exchange.intents[-1].body, request.id, request.task)
            self._recorder.mark(claim.marks)
            return False
        self._claims[request.id] = claim
        if exchange:
            self._answered[request.id] = request
            heapq.heappush(self._in_order, (exchange.order, request.id))
        return exchange is not None

    def withdraw(self, request: Request) -> None:
        self._answered.pop(request.id, None)
        if exchange := self._claims.pop(request.id, Claim()).exchange:
            self._earlier.give_back(exchange)

    def next_answered(self, held: int | None) -> Request | None:
        """Return the next request with a reused answer.

        They come in their earlier order, so each task sees what it saw before.
        """
        if held:
            return self._answered.pop(held, None)
        while self._in_order:
            if request := self._answered.pop(heapq.heappop(self._in_order)[1], None):
                return request
        return None

    def is_remade(self, request: Request) -> bool:
        """Say whether a request is performed again, because its store file is being made anew."""
        return request.id in self._claims and self._claims[request.id].is_remade

    def reuse(self, request: Request) -> Step:
        recorder, claim = self._recorder, self._claims.pop(request.id)
        assert claim.exchange

        def add_note(note: reuse.Note) -> None:
            recorder.add_event(events.from_json(note.data), request.task, request.section)

        step = reuse.copy(claim.exchange, request, recorder, add_note)
        if (call := request.args.get("call")) is not None:
            recorder.add_event(events.CallReused(call), request.task, request.section)
        self._earlier.note_reuse(claim.exchange)
        recorder.mark(claim.marks)
        recorder.commit()
        return step

    def note_answer(self, request: Request, answer: Answer, others: Iterable[Request]) -> None:
        """Note that a request was really performed, which may outdate earlier reads."""
        claim = self._claims.pop(request.id, Claim())
        self._recorder.mark(claim.marks)
        if not self._earlier:
            return
        if not answer.error:
            self._earlier.overwrites.note(request, self._began_at, is_remade=claim.is_remade)
        if request.is_between_turns and answer.value:
            self._recorder.mark(self._earlier.begin_turn(request.task, (it.task for it in others)))
        elif _was_work(request, answer) and not claim.is_remade:
            self._earlier.note_work(request, self._began_at)

    def report(self, *, is_final: bool) -> None:
        if reused := self._earlier.report(is_final=is_final):
            self._recorder.emit(reused)


def _was_work(request: Request, answer: Answer) -> bool:
    if request.kind.intends_every_effect:
        return request.has_acted
    return not answer.error and request.nature in (Nature.PAYS, Nature.CHANGES, Nature.ASKS)
