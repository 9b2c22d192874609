"""An attempt that follows earlier ones. It answers requests from their work, as the rules allow."""

import asyncio
from collections import Counter
from typing import NamedTuple

from workshop import events
from workshop.journal import Mark
from workshop.lua.vm import Step, Vm
from workshop.runtime.context import RunContext
from workshop.runtime.file_history import WORKSPACE
from workshop.runtime.handlers import effects, look_ups
from workshop.runtime.requests import Answer, Category, Reach, Request
from workshop.runtime.resume.cache import Cache
from workshop.runtime.resume.exchanges import Exchange, ExchangeRole, branch_of, busy_branches
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import AnswerQueue, Plan, copy_exchange, reused_fields
from workshop.runtime.resume.preview import DryRun, Preview
from workshop.runtime.resume.rules import FILES, Rules, Stale
from workshop.types.errors import Failure
from workshop.types.messages import Json
from workshop.util.text import to_json

_ALL = 0  # in place of a request's id, for a choice that holds for all stale calls
_MAY_USE_THE_WORKSPACE = (Reach.COMMAND, Reach.CODE, Reach.SEARCH, Reach.SERVER)


class Turn(NamedTuple):
    request: Request
    reused: Step | None = None
    is_due_now: bool = False  # It is made again, at its old place among the other answers.


class Attempt:
    def __init__(self, plan: Plan, run: RunContext) -> None:
        self._run, self._recorder, self._log = run, run.recorder, plan.log.exchanges
        self._recorder.on_entry = self._log.read
        if plan.cut is not None:
            self._recorder.add("attempt", to_json({"cut": plan.cut}))
        self._cache = Cache(plan, self._look_ahead)
        self._rules = Rules(plan, run)
        self._rewind = self._rules.rewind
        self._unmatched: dict[int, Request] = {}
        self._matches: dict[int, Exchange | None] = {}
        self._queue = AnswerQueue[None]()
        self._asked_before = {exchange.key for exchange in self._log.every}
        self._has_new_work = bool(run.options.model or run.options.roles)

        self._stale: dict[int, Stale] = {}
        self._kept: set[int] = set()
        self._choices = {entry.request: entry.data()["choice"] for entry in plan.kept.of("stale")}
        self._asking = asyncio.Lock()  # Questions queue up, so one answer may cover the rest.
        if run.options.stale:
            self._choose(_ALL, run.options.stale)
        # Another call may come to its question first in this process, so the answer can't wait.
        if run.waits.early_answer and run.waits.early_answer[0].is_about_stale_call:
            (wait, reply), run.waits.early_answer = run.waits.early_answer, None
            self._take_reply(wait.id, wait.text, reply)

        self._reused, self._kept_names = Counter[Category](), list[str]()
        self._left_over: list[str] = []

    # Reusing

    @property
    def has_answers(self) -> bool:
        return bool(self._unmatched or self._queue)

    def offer(self, request: Request) -> bool:
        """Take a request to judge it later, unless there is nothing left to reuse."""
        if self._cache.unclaimed or self._cache.replaced or request.overwrites:
            self._unmatched[request.id] = self._log.by_id[request.id].request = request
        return request.id in self._unmatched

    def withdraw(self, request: Request) -> None:
        self._unmatched.pop(request.id, None)
        self._queue.withdraw(request.id)
        if old := self._matches.pop(request.id, None):
            self._cache.give_back(old, self._log.by_id[request.id])

    async def next_turn(self, held: int | None) -> Turn | None:
        """Judge the next request. They come in their old order, so tasks meet as they did."""
        while self._unmatched:
            request = next(iter(self._unmatched.values()))
            old = self._matches[request.id] = await self._match(new := self._log.by_id[request.id])
            self._has_new_work |= not old and new.key not in self._asked_before
            del self._unmatched[request.id]
            self._queue.add(request, old.order if old else None, None)
        if not (first := self._queue.pop(held)):
            return None
        request = first[0]
        new, old = self._log.by_id[request.id], self._matches[request.id]
        if request.intent is not None:  # This attempt had begun it before a crash.
            return Turn(request)
        verdict = await self._rules.judge(new, old, has_new_work=self._has_new_work)
        if old and verdict == "reuse":
            return Turn(request, self._reuse(request, old))
        if old and verdict == "unknown":
            request.take_intent(old.intents[-1].data())
            self._recorder.add("intent", old.intents[-1].body, request.id, request.task)
            self._recorder.mark({old.marker.seq: Mark.DISCARDED})
        if isinstance(verdict, Stale):
            self._stale[request.id] = verdict
        self._has_new_work |= new.key not in self._asked_before
        is_local = request.reach in (*FILES, Reach.SEARCH) or request.kind.is_repeatable
        request.is_approved = bool(is_local and old and old.key == new.key and not old.error)
        return Turn(request, is_due_now=verdict == "perform" and request.is_approved)

    async def _match(self, new: Exchange) -> Exchange | None:
        if self._rules.goes_by_step(new.request):
            return await self._cache.at_step(new)
        return self._cache.same(new, lambda old: self._rules.has_same_model(new.request, old))

    async def _look_ahead(self) -> Preview:
        record, journal = self._run.record, self._run.project.journal
        self._recorder.write()
        given = RunLog(record.id, journal.entries(record.id)).steps
        old = sorted(self._cache.unclaimed, key=lambda exchange: exchange.order)
        dry_run = DryRun(self._log, old, self._rules, self._matches)
        return await dry_run.run(
            Vm(journal.library(record.library), record.settings.heap_bytes), given
        )

    def _reuse(self, request: Request, old: Exchange) -> Step:
        del self._matches[request.id]
        fields = self._take_over(request, old)
        step = copy_exchange(old, request, self._recorder, fields, is_live=True)
        if (call := request.args.get("call")) is not None:
            self._recorder.add_event(events.CallReused(call), request.task, request.section)
        if request.reach is Reach.STORE and not old.error:
            self._run.drafts.note(request.args)
        self._reused[request.category] += old.role is ExchangeRole.WORK
        return step

    def _take_over(self, request: Request, old: Exchange) -> Json:
        """Make an old exchange part of this attempt, and return the fields of its new answer."""
        self._use_up(old)
        fields = reused_fields(old) | _step_of(old)
        if request.reach in FILES or not old.changes:
            return fields
        for change in self._rules.changes_of(old):
            self._rewind.repeat(request, change)
        return fields | {"changes": request.changes, "files": request.files}

    def _use_up(self, old: Exchange) -> None:
        mark = Mark.REPLACED if old in self._cache.replaced else Mark.DISCARDED
        self._recorder.mark({old.marker.seq: mark})
        self._rules.later_commands.passed.add(old.origin)

    # Stale calls

    def is_stale(self, request: Request) -> bool:
        return request.id in self._stale

    async def kept_answer(self, request: Request) -> Answer | None:
        """If a request is stale, ask what to do. Return its old answer, or None to perform it."""
        if not (stale := self._stale.get(request.id)):
            return None
        with self._run.waits.idle(request):
            await self._asking.acquire()
        try:
            for_all = self._choices.get(_ALL)
            if stale.is_shared and for_all == "redo":
                for_all = None  # The row waits, and its batch redoes the change by a reload.
            choice = self._choices.get(request.id) or for_all or await self._ask(request, stale)
        finally:
            self._asking.release()
        if choice == "redo":
            return None
        self._kept.add(request.id)
        self._kept_names.append(request.summary)
        if not ((old := self._matches[request.id]) and old.answer):
            return Answer() if request.reach is Reach.STORE else effects.skipped()
        return Answer(old.data.get("value"), Failure(**old.error) if old.error else None)

    async def _ask(self, request: Request, stale: Stale) -> str:
        done = "it was done before, and " if self._matches[request.id] else ""
        text = f"{request.place}: {request.summary} is stale: {done}{stale.reason}"
        # A redo in one row would add to its old change, so only its batch offers that.
        topic, choices = (
            (".shared.stale", ("keep",)) if stale.is_shared else (".stale", events.STALE_CHOICES)
        )
        reply = await look_ups.ask_operator(self._run, request, text, choices, topic)
        return self._take_reply(f"{request.id}{topic}", text, reply)

    def _take_reply(self, wait: str, question: str, reply: str) -> str:
        choice, _, is_for_all = reply.partition(" ")
        self._choose(_ALL if is_for_all else int(wait.partition(".")[0]), choice)
        self._recorder.emit(events.QuestionAnswered(wait, question, reply))
        return choice

    def _choose(self, request: int, choice: str) -> None:
        self._choices[request] = choice
        self._recorder.add("stale", to_json({"choice": choice}), request)

    # Requests that are really made

    def prepare(self, request: Request) -> None:
        """Bring the disk to this point of the attempt, as far as the request may see it."""
        if request.reach is Reach.STORE and request.args["action"] in ("glob", "exists"):
            self._rewind.take_back_all(self._rules.file_of(request).store)
        elif request.reach in FILES:
            self._rewind.take_back(self._rules.file_of(request))
        elif request.reach in _MAY_USE_THE_WORKSPACE:
            self._rewind.take_back_all(WORKSPACE)
            if old := self._matches.get(request.id):
                self._rewind.leave(self._rules.changes_of(old))

    def note_answer(self, request: Request, answer: Answer) -> Json:
        """Hear of an answer that was not simply reused, and return fields to record with it."""
        new, old = self._log.by_id[request.id], self._matches.pop(request.id, None)
        was_stale = self._stale.pop(request.id, None)
        if request.is_between_turns and answer.value:
            self._begin_turn(request.task)
        if request.changes and not answer.error:
            self._rules.note_change(request, self._recorder.seq)
        self._rules.later_commands.hide_their_work(request, old, answer)
        fields = self._rules.model_of_failure(request, answer)
        if not old:
            return fields
        did_nothing = answer.error and not (request.has_acted or request.intent is not None)
        is_owed = (
            old.is_work and old.request.category is Category.CHANGE and request.id not in self._kept
        )
        if did_nothing and is_owed and (was_stale or request.reach not in FILES):
            return {"gave_way": True}  # It was refused or stopped, so the old call still stands.
        if request.id in self._kept and old.answer:
            if old.intents:
                self._recorder.add("intent", old.intents[-1].body, request.id, request.task)
            kept: Json = {name: old.data[name] for name in ("changes", "files") if name in old.data}
            kept["inputs"] = self._rules.outside_edits.todays_inputs(old)
            return kept | {"kept": True} | self._take_over(request, old)
        self._use_up(old)
        if request.is_approved and old.changes:
            self._reused[Category.CHANGE] += 1  # It was rebuilt, and so is there once as before.
        fields |= _step_of(old)
        if old.has_failed and old.key == new.key:
            fields["retried"] = old.data.get("retried", old.origin)
        if old.is_work and (old.data.get("replaces") if old.has_failed else old.key != new.key):
            fields["replaces"] = True
        return fields

    # Ending

    def _begin_turn(self, listener: str) -> None:
        """A new message asks for new work, except of tasks that are still busy."""
        busy = busy_branches((one.task for one in self._run.open_requests.values()), listener)
        self._cache.begin_turn()
        for old in list(self._cache.unclaimed):
            if branch_of(old.request.task) not in busy:
                self._cache.remove(old)
                self._recorder.mark({old.marker.seq: Mark.DISCARDED})

    def come_to_rest(self, *, is_final: bool) -> None:
        """Leave the files as a fresh run would, and say what was reused and what is left over."""
        self._rewind.take_back_all(spare_commands=not is_final)
        unclaimed = self._cache.unclaimed if is_final else ()
        left_over = [old.request.summary for old in unclaimed if self._is_left_over(old)]
        news = left_over if left_over != self._left_over else []
        self._left_over = left_over or self._left_over
        counts = self._reused[Category.MODEL_CALL], self._reused[Category.CHANGE]
        report = events.Reused(*counts, news, self._kept_names)
        self._reused, self._kept_names = Counter(), []
        if report.message:
            self._recorder.emit(report)

    def _is_left_over(self, old: Exchange) -> bool:
        is_gone = old.request.reach in FILES and self._rewind.has_taken_back(old.changes)
        is_effect = old.is_work and old.request.category is Category.CHANGE and bool(old.intents)
        return is_effect and not is_gone and old not in self._rules.to_retry


def _step_of(old: Exchange) -> Json:
    """Name the old step that a request has taken. One that takes none may be a retry's addition."""
    is_round = old.request.category is Category.MODEL_CALL
    is_step = is_round or old.request.kind.is_clock or (old.is_work and old.is_step)
    return {"was": old.marker.seq} if is_step else {}
