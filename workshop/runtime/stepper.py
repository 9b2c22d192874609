"""The loop at the centre: step Lua, start what it asks for, record an answer, step again."""

import asyncio
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from workshop import events
from workshop.errors import Code, Failure, WorkshopError
from workshop.lua.vm import Output, Step, Vm
from workshop.messages import Json
from workshop.runtime.context import RunContext
from workshop.runtime.outcome import Ending, failed
from workshop.runtime.recorder import now
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Answer, Nature, Request
from workshop.runtime.resume.plan import Plan
from workshop.text import to_json

_CLEAN_UP_SECONDS = 0.8


class Diverged(WorkshopError):
    """Lua did not do what the journal says that it did."""

    code = Code.DIVERGED


class Stepper:
    def __init__(self, vm: Vm, plan: Plan, run: RunContext, go_live: Callable[[], None]) -> None:
        self._vm, self._plan, self._run, self._recorder = vm, plan, run, run.recorder
        self._go_live = go_live
        self._open: dict[int, Request] = {}
        self._unstarted: list[Request] = []
        self._workers: dict[int, asyncio.Future[Answer]] = {}
        self._ready: dict[int, Callable[[], Answer]] = {}  # in the order that they became so
        self._held: int | None = None
        self._over_budget: list[int] = []
        self._to_stop: set[str] = set()  # tasks that a stop found between two requests
        self._stop_wanted = False
        self._stop = 0  # names the latest stop, which may reach several tasks
        self._changed = asyncio.Event()
        self._end: Json | None = None
        self.steps = 0
        self.is_computing = False

    async def run(self) -> Ending:
        await self._step(self._plan.steps)
        while self._end is None:
            self._start_requests()
            if (ready := self._next_ready()) is not None:
                await self._step([self._answer(ready)])
            elif self._is_out_of_budget():
                record = self._run.record
                spent = f"{record.settings.budget:,} tokens is spent ({record.tokens:,} used)"
                return failed(f"the budget of {spent}", Code.BUDGET_SPENT, paused=True)
            else:
                self._changed.clear()
                await self._changed.wait()
        return self._run.judge.of(self._end)

    def stop_turn(self) -> None:
        self._stop_wanted = True
        self._changed.set()

    async def shut_down(self, reason: str) -> None:
        self._vm.close()
        workers = list(self._workers.values())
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
            if not self._plan.expected:
                raise
            raise self._diverged(f"failed ({fault})") from None
        finally:
            self.is_computing = False
        if self._plan.expected:
            raise self._diverged("did nothing more")

    def _read(self, outputs: list[Output]) -> None:
        for kind, text in outputs:
            if self._plan.expected:
                self._recognise(kind, text)
            else:
                self._go_live()
                self._take(kind, text)
        if not self._plan.expected:
            self._go_live()
        self._recorder.commit()

    def _recognise(self, kind: str, text: str) -> None:
        """Lua is catching up, so this is in the journal already."""
        if (
            kind == "event"
            and not events.KINDS[(sent := json.loads(text)["event"])["kind"]].is_recorded
        ):
            if isinstance(event := events.from_json(sent), events.CommandsChanged):
                self._recorder.add_event(event)
            return
        entry = self._plan.expected[0]
        if kind != entry.kind or (kind != "event" and text != entry.body):
            data = json.loads(text)
            raise self._diverged(f"sent another {data.get('op', kind)}", data.get("place"))
        self._plan.expected.popleft()
        if kind == "request":
            self._register(self._plan.request_of(entry))

    def _diverged(self, what: str, place: str | None = None) -> Diverged:
        entry = self._plan.expected[0]
        recorded = entry.data()
        return Diverged(
            f"{place or recorded.get('place') or 'the agent'}: the replay diverged at entry "
            f"{entry.seq}: the script {what} where the run has its "
            f"{recorded.get('op', entry.kind)}. "
            "Does it walk a table whose keys are tables or functions? The run was not changed; "
            "fork it from an earlier message"
        )

    def _take(self, kind: str, text: str) -> None:
        if kind == "request":
            request = read_request(text, now())
            self._recorder.add(kind, text, request.id, request.task)
            return self._register(request)
        data = json.loads(text)
        if kind == "event":
            event = events.from_json(data["event"])
            self._recorder.add_event(event, data["task"], data.get("section", ""), kind)
        elif kind == "cancel":
            self._recorder.add(kind, text, data["id"])
            self._withdraw(data["id"], "its task was cancelled")
        else:
            self._end = self._end or data

    def _register(self, request: Request) -> None:
        if request.nature is Nature.PAYS:
            self._run.message_log.take(request.args)
        if request.id not in self._plan.closed:
            request.intent = self._plan.intents.get(request.id)
            self._open[request.id] = request
            self._unstarted.append(request)
            if request.hold:
                self._held = request.id

    # The host's side

    def _start_requests(self) -> None:
        if self._stop_wanted:
            self._stop_wanted, self._stop = False, self._recorder.seq
            self._to_stop = {it.task for it in self._open.values() if not it.is_between_turns}
            for number, worker in self._workers.items():
                request = self._open.get(number)
                if request and request.is_stoppable and worker.cancel():
                    self._to_stop.discard(request.task)
        unstarted, self._unstarted = self._unstarted, []
        for request in unstarted:
            if request.id in self._open:
                self._start(request)

    def _start(self, request: Request) -> None:
        record = self._run.record
        handle: Callable[[], Any] = functools.partial(request.kind.handler, self._run, request)
        if request.is_between_turns:
            self._to_stop.discard(request.task)
        if reused := self._plan.take_reusable(request):
            self._ready[request.id] = lambda: reused
        elif request.is_stoppable and request.task in self._to_stop:
            self._to_stop.discard(request.task)
            self._ready[request.id] = request.when_stopped
        elif request.kind.is_immediate:
            self._ready[request.id] = handle
        elif request.nature is Nature.PAYS and record.tokens >= (
            record.settings.budget or math.inf
        ):
            self._over_budget.append(request.id)
        else:
            worker = self._workers[request.id] = asyncio.ensure_future(handle())
            worker.add_done_callback(functools.partial(self._on_done, request))

    def _on_done(self, request: Request, worker: asyncio.Future[Answer]) -> None:
        del self._workers[request.id]
        if request.id in self._open:
            self._ready[request.id] = request.when_stopped if worker.cancelled() else worker.result
        elif not worker.cancelled():
            worker.exception()  # nobody waits for it any more
        self._changed.set()

    def _withdraw(self, number: int, reason: str) -> None:
        request = self._open.pop(number)
        self._ready.pop(number, None)
        if worker := self._workers.get(number):
            worker.cancel()
        request.when_unanswered(reason)

    def _next_ready(self) -> int | None:
        if self._held:
            return self._held if self._held in self._ready else None
        return next(iter(self._ready), None)

    def _is_out_of_budget(self) -> bool:
        """What has been started is let finish, since it is paid for."""
        busy = (self._open.get(number) for number in self._workers)
        return any(number in self._open for number in self._over_budget) and not any(
            request and request.nature in (Nature.PAYS, Nature.CHANGES) for request in busy
        )

    def _answer(self, number: int) -> Step:
        try:
            answer = self._ready.pop(number)()
        except Failure as failure:
            answer = Answer(error=failure)
        request, self._held = self._open.pop(number), None
        if request.is_between_turns:
            self._to_stop.clear()  # a new turn
        body = answer.as_json()
        if answer.error:
            self._run.judge.codes[number] = answer.error.code
        if answer.error and answer.error.kind == "stopped":
            body["stop"] = self._stop
        if self._run.inbox.has_steering:
            body["typed"] = True
        self._run.record_images()
        entry = self._recorder.add("answer", to_json(body), number, request.task)
        for event in answer.events:
            self._recorder.add_event(event, request.task, request.section)
        self._recorder.commit()
        return number, entry.body
