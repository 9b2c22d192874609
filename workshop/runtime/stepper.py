"""The loop at the centre: step Lua, start what it asks for, record an answer, step again."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from workshop import events
from workshop.lua.vm import Output, Step, Vm
from workshop.runtime.context import RunContext
from workshop.runtime.handlers import effects
from workshop.runtime.outcome import Ending, failed, waiting
from workshop.runtime.recorder import now
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Answer, Category, Reach, Request
from workshop.runtime.resume.plan import CatchUp, Plan
from workshop.types.errors import Code, Failure
from workshop.types.messages import Json
from workshop.util import fast_json
from workshop.util.text import to_json

if TYPE_CHECKING:
    from workshop.runtime.resume.attempt import Attempt

_CLEAN_UP_SECONDS = 0.8
_SLOW_SECONDS = 1


class Stepper:
    def __init__(self, vm: Vm, plan: Plan, run: RunContext, go_live: Callable[[], None]) -> None:
        self._vm, self._run, self._recorder, self._go_live = vm, run, run.recorder, go_live
        self._catch_up = CatchUp(plan)
        self._attempt = _attempt_of(plan, run)
        self._open: dict[int, Request] = {}
        run.open_requests = self._open
        self._unstarted: list[Request] = []
        self._workers: dict[int, asyncio.Task[Answer]] = {}
        self._ready: dict[int, Callable[[], Answer | Awaitable[Answer]]] = {}  # the oldest first
        self._held: int | None = None
        self._over_budget: list[int] = []
        self._to_stop: set[str] = set()  # tasks that a stop found between two requests
        self._stop_wanted = False
        self._pause_wanted = self._pause_between_turns = False
        self._leaving: Ending | None = None
        self._changed = asyncio.Event()
        self._end: Json | None = None
        self.steps = 0
        self.is_computing = False
        run.waits.on_change = self._changed.set
        self._key_labels = run.project.secrets.key_labels
        for entry in plan.log.all_entries:  # Lua may still hold what an earlier process read.
            if entry.kind == "answer" and '"key_labels"' in entry.body:
                self._key_labels.update(entry.data().get("key_labels", ()))

    async def catch_up(self, *, is_warm: bool) -> None:
        """Bring Lua to the end of the log. A warm VM got there while a reload was checked."""
        if not is_warm:
            return await self._step(self._catch_up.steps)
        for request in self._catch_up.skip():
            self._register(request)
        self._go_live()

    async def run(self) -> Ending | None:
        """Step until the run ends, or return None when it has come to a `pause`."""
        while self._end is None:
            self._start_requests()
            if not self._held:
                self._run.updates.end_turn()
            if self._leaving and not self.has_effect_under_way:
                return self._leaving
            if self._has_come_to_pause():
                self._pause_wanted = False
                return None
            if step := await self._next_step():
                await self._step([step])
            elif self._unstarted and self._due(self._unstarted):
                continue
            elif ending := self._standstill():
                self._come_to_rest(is_final=False)
                return ending
            else:
                self._changed.clear()
                await self._changed.wait()
        ending = self._run.judge.of(self._end)
        self._come_to_rest(is_final=ending.status == "completed")
        return ending

    def stop_turn(self) -> None:
        self._stop_wanted = True
        self._changed.set()

    def pause(self, *, between_turns: bool) -> None:
        """Start nothing more, from now on or once the turn has ended, and let work finish."""
        self._pause_wanted, self._pause_between_turns = True, between_turns
        self._changed.set()

    def wind_down(self, ending: Ending) -> None:
        """Start nothing more, and end in this way once the effects under way are recorded."""
        self._leaving = ending
        self._changed.set()

    @property
    def has_effect_under_way(self) -> bool:
        return any(request.has_acted for request in self._open.values())

    @property
    def is_idle(self) -> bool:
        """Whether every open request waits for a person or for a long time."""
        if any(worker.cancelling() for worker in self._workers.values()):
            return False  # Lua has yet to hear that a wait was stopped.
        if self._held and self._run.waits.is_idle(self._held):  # No other answer can be given.
            return not self._is_working()
        is_busy = self.is_computing or self._ready
        return not is_busy and all(map(self._run.waits.is_idle, self._open))

    async def shut_down(self, reason: str) -> None:
        self._vm.close()
        self._run.updates.end_turn()
        self._recorder.on_entry = None
        workers = list(self._workers.values())
        for worker in workers:  # This comes first, since a journal that has failed ends the rest.
            worker.cancel()
        for number in list(self._open):
            self._withdraw(number, reason)
        if workers:
            await asyncio.wait(workers, timeout=_CLEAN_UP_SECONDS)

    # Lua's side

    async def _step(self, steps: Sequence[Step]) -> None:
        self.steps += 1
        self.is_computing = True
        try:
            await self._vm.run(steps, self._read)
        except Failure as fault:
            self._catch_up.check_complete(f"failed ({fault})")
            raise
        finally:
            self.is_computing = False
        self._catch_up.check_complete("did nothing more")

    def _read(self, outputs: list[Output]) -> None:
        with self._recorder.one_commit():
            for kind, text in outputs:
                if self._catch_up.is_complete:
                    self._go_live()
                    self._take(kind, text)
                elif isinstance(known := self._catch_up.recognise(kind, text), Request):
                    self._register(known)
                elif known:
                    self._recorder.add_event(known)
            if self._catch_up.is_complete:
                self._go_live()

    def _take(self, kind: str, text: str) -> None:
        if kind == "request":
            request = read_request(text, now())
            self._recorder.add(kind, text, request.id, request.task)
            return self._register(request)
        data = fast_json.load(text)
        if kind == "event":
            event = events.from_json(data["event"])
            self._recorder.add_event(event, data["task"], data.get("section", ""), kind)
        elif kind == "cancel":
            self._recorder.add(kind, text, data["id"])
            self._withdraw(data["id"], "its task was cancelled")
        else:
            self._end = self._end or data

    def _register(self, request: Request) -> None:
        if request.category is Category.MODEL_CALL:
            self._run.message_log.take(request.args)
        if request.id in self._catch_up.closed:
            if request.reach is Reach.STORE and self._catch_up.has_succeeded(request):
                self._run.drafts.note(request.args)
            return
        self._open[request.id] = request
        if request.hold:
            self._held = request.id
        if not (self._attempt and self._attempt.offer(request)):
            self._unstarted.append(request)

    # The host's side

    def _start_requests(self) -> None:
        if self._stop_wanted:
            self._stop_workers()
        unstarted = [request for request in self._unstarted if request.id in self._open]
        due = self._due(unstarted)
        self._unstarted = (
            [request for request in unstarted if request not in due] if due is not unstarted else []
        )
        for request in due:
            self._start(request)

    def _due(self, unstarted: list[Request]) -> list[Request]:
        """Choose the requests to start. New work waits for reused answers, which may cancel it."""
        if self._has_old_answers or self._is_pausing or self._leaving:
            return [request for request in unstarted if request.hold]
        # An unknown outcome is likely to end the script, and so to cut off whatever starts now.
        if not self._run.options.unknown and any(
            request.intent is not None for request in unstarted
        ):
            return [request for request in unstarted if request.intent is not None or request.hold]
        return unstarted

    def _stop_workers(self) -> None:
        self._stop_wanted = False
        self._to_stop = {
            request.task for request in self._open.values() if not request.is_between_turns
        }
        for number, worker in self._workers.items():
            request = self._open.get(number)
            if request and request.is_stoppable and worker.cancel():
                self._to_stop.discard(request.task)

    def _start(self, request: Request) -> None:
        record = self._run.record
        if request.is_between_turns:
            self._to_stop.discard(request.task)
            self._come_to_rest(is_final=True)
            if record.settings.baseline and record.settings.baseline.turn:  # That turn is over.
                return self.wind_down(self._run.judge.of({}))
        if request.is_stoppable and request.task in self._to_stop:
            self._to_stop.discard(request.task)
            self._ready[request.id] = request.when_stopped
        elif request.kind.is_immediate and not (self._attempt and self._attempt.is_stale(request)):
            self._ready[request.id] = functools.partial(self._handle, request)
        elif request.category is Category.MODEL_CALL and record.has_spent_budget:
            self._over_budget.append(request.id)
        else:
            worker = self._workers[request.id] = asyncio.ensure_future(self._work(request))
            worker.add_done_callback(functools.partial(self._on_done, request))

    def _handle(self, request: Request) -> Any:
        if self._attempt:
            self._attempt.prepare(request)
        return request.kind.handler(self._run, request)

    async def _work(self, request: Request) -> Answer:
        if request.category in (Category.MODEL_CALL, Category.CHANGE):
            await self._recorder.settled()  # A process that has lost the run finds out here.
        answer = await self._attempt.kept_answer(request) if self._attempt else None
        answer = answer or await effects.settle_unknown(self._run, request)
        given = answer or await self._handle(request)
        return (
            given if isinstance(given, Answer) else await effects.perform(self._run, request, given)
        )

    def _on_done(self, request: Request, worker: asyncio.Future[Answer]) -> None:
        del self._workers[request.id]
        if not worker.cancelled():
            worker.exception()  # Or asyncio logs it, if the request is withdrawn before its turn.
        if request.id in self._open:
            self._ready[request.id] = request.when_stopped if worker.cancelled() else worker.result
        self._changed.set()

    def _withdraw(self, number: int, reason: str) -> None:
        request = self._open.pop(number)
        self._ready.pop(number, None)
        if self._attempt:
            self._attempt.withdraw(request)
        if (worker := self._workers.get(number)) and not worker.cancelling():
            worker.cancel()
        request.when_unanswered(reason)

    async def _next_step(self) -> Step | None:
        while self._attempt and (turn := await self._attempt.next_turn(self._held)):
            request = turn.request
            if turn.reused:
                del self._open[request.id]
                self._held = None
                return turn.reused
            if turn.is_due_now or request.hold:
                self._held = request.id
                self._start(request)
            else:
                self._unstarted.append(request)
        due = (
            number
            for number in self._ready
            if not (self._pause_wanted and self._open[number].is_between_turns)
        )
        number = self._held or next(due, None)
        return await self._answer(number) if number in self._ready and number else None

    async def _answer(self, number: int) -> Step:
        try:
            given = self._ready.pop(number)()
            answer = given if isinstance(given, Answer) else await given
        except Failure as failure:
            answer = Answer(error=failure)
        request, self._held = self._open.pop(number), None
        if request.is_between_turns:
            self._to_stop.clear()  # A new turn begins.
        if answer.error:
            self._run.judge.codes[number] = answer.error.code
        of_attempt = self._attempt.note_answer(request, answer) if self._attempt else {}
        body = answer.as_json() | request.for_later_attempts() | of_attempt
        if self._key_labels and request.reach in (Reach.STORE, Reach.FILE, Reach.SEARCH):
            body["key_labels"] = sorted(filter(str(answer.value).__contains__, self._key_labels))
        if self._run.inbox.has_steering:
            body["typed"] = True
        is_slow = request.category is Category.CHANGE and now() - request.time >= _SLOW_SECONDS
        if is_slow or request.category is Category.SLEEP:
            body["slow"] = True  # Lua then does not mistake a model that polls for a stuck one.
        if request.reach is Reach.STORE and not answer.error and answer.value is not False:
            self._run.drafts.note(request.args)
        self._run.record_images()
        entry = self._recorder.add("answer", to_json(body), number, request.task)
        answer.when_given()
        for event in answer.events:
            self._recorder.add_event(event, request.task, request.section)
        has_only_read = request.kind.intends_every_effect and not request.has_acted
        if request.category is Category.CHANGE and not has_only_read:
            # Any other answer shares the commit of its step.
            self._recorder.commit()
        return number, entry.body

    # Coming to rest

    @property
    def _has_old_answers(self) -> bool:
        return bool(self._attempt and self._attempt.has_answers)

    def _come_to_rest(self, *, is_final: bool) -> None:
        if self._attempt:
            self._attempt.come_to_rest(is_final=is_final)

    @property
    def _is_pausing(self) -> bool:
        if not (self._pause_wanted and self._pause_between_turns):
            return self._pause_wanted
        return any(request.is_between_turns for request in self._open.values())

    def _has_come_to_pause(self) -> bool:
        """Say whether all work is recorded. A ready message stays in the inbox meanwhile."""
        if not self._is_pausing or self._held or self._has_old_answers:
            return False
        is_all_recorded = all(self._open[number].is_between_turns for number in self._ready)
        return is_all_recorded and not self._is_working()

    def _is_working(self) -> bool:
        """Say whether a round or a side effect is under way, which must be allowed to finish."""
        return any(
            request.category in (Category.MODEL_CALL, Category.CHANGE)
            and not self._run.waits.is_idle(number)
            for number in self._workers
            if (request := self._open.get(number))
        )

    def _standstill(self) -> Ending | None:
        """Return how the run ends, if this process can take it no further."""
        record, waits = self._run.record, self._run.waits
        if any(number in self._open for number in self._over_budget) and not self._is_working():
            overrun = record.spent.describe_overrun(record.settings.budget or 0)
            return failed(overrun, Code.BUDGET_SPENT, paused=True)
        return waiting(waits.open) if waits.should_suspend and self.is_idle else None


def _attempt_of(plan: Plan, run: RunContext) -> "Attempt | None":
    """Only a run with work of earlier attempts to reuse needs one."""
    if not (plan.set_aside or plan.replaced):
        return None
    from workshop.runtime.resume.attempt import Attempt

    return Attempt(plan, run)
