"""The loop at the centre: step Lua, start what it asks for, record an answer, step again."""

import asyncio
import functools
import json
from collections.abc import Callable, Sequence

from workshop.errors import Failure, WorkshopError
from workshop.journal import to_json
from workshop.json_events import LIVE
from workshop.lua.vm import Output, Step, Vm
from workshop.messages import Json
from workshop.runtime.past import Past
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Answer, Asked
from workshop.runtime.services import Services
from workshop.runtime.verdict import failed

_CLEAN_UP_SECONDS = 0.8


class Diverged(WorkshopError):
    """Lua did not do what the journal says that it did."""


class Stepper:
    def __init__(
        self,
        vm: Vm,
        past: Past,
        recorder: Recorder,
        services: Services,
        go_live: Callable[[], None],
    ) -> None:
        self._vm, self._past, self._recorder, self._services = vm, past, recorder, services
        self._go_live = go_live
        self._open: dict[int, Asked] = {}
        self._unstarted: list[Asked] = []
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

    async def run(self) -> Json:
        """Returns the run's outcome."""
        await self._step(self._past.steps)
        while self._end is None:
            self._start_requests()
            if (ready := self._next_ready()) is not None:
                await self._step([self._answer(ready)])
            elif self._is_out_of_budget():
                run = self._recorder.run
                return failed(
                    f"the budget of {run.settings.budget:,} tokens is spent ({run.tokens:,} used); "
                    f"go on with: {run.resume_command(self._services.options.allow)}",
                    paused=True,
                )
            else:
                self._changed.clear()
                await self._changed.wait()
        return self._services.verdict.of(self._end)

    def stop_turn(self) -> None:
        self._stop_wanted = True
        self._changed.set()

    async def shut_down(self, reason: str) -> None:
        self._vm.close()
        workers = list(self._workers.values())
        for request in list(self._open):
            self._withdraw(request, reason)
        if workers:
            await asyncio.wait(workers, timeout=_CLEAN_UP_SECONDS)

    # Lua's side

    async def _step(self, steps: Sequence[Step]) -> None:
        self.steps += 1
        self.is_computing = True
        try:
            await self._vm.run(steps, self._read)
        except Failure as fault:
            if not self._past.expected:
                raise
            raise self._diverged(f"failed ({fault})") from None
        finally:
            self.is_computing = False
        if self._past.expected:
            raise self._diverged("did nothing more")

    def _read(self, outputs: list[Output]) -> None:
        for kind, text in outputs:
            if self._past.expected:
                self._recognise(kind, text)
            else:
                self._go_live()
                self._take(kind, text)
        if not self._past.expected:
            self._go_live()
        self._recorder.commit()

    def _recognise(self, kind: str, text: str) -> None:
        """Lua is catching up, so this is in the journal already."""
        if kind == "event" and (event := json.loads(text)["event"])["kind"] in LIVE:
            if event["kind"] == "commands":
                self._recorder.add_event(event)
            return
        entry = self._past.expected[0]
        if kind != entry.kind or (kind != "event" and text != entry.body):
            data = json.loads(text)
            raise self._diverged(f"sent another {data.get('op', kind)}", data.get("place"))
        self._past.expected.popleft()
        if kind == "request":
            self._register(Asked.from_json(entry.data(), entry.time + self._past.waited))

    def _diverged(self, what: str, place: str | None = None) -> Diverged:
        entry = self._past.expected[0]
        recorded = entry.data()
        return Diverged(
            f"{place or recorded.get('place') or 'the agent'}: the replay diverged at entry "
            f"{entry.seq}: the script {what} where the run has its "
            f"{recorded.get('op', entry.kind)}. "
            "Does it walk a table whose keys are tables or functions? The run was not changed; "
            "fork it from an earlier message"
        )

    def _take(self, kind: str, text: str) -> None:
        data = json.loads(text)
        if kind == "request":
            entry = self._recorder.add(kind, text, data["id"], data["task"])
            self._register(Asked.from_json(data, entry.time))
        elif kind == "event":
            self._recorder.add_event(data["event"], data["task"], data.get("section", ""), kind)
        elif kind == "cancel":
            self._recorder.add(kind, text, data["id"])
            self._withdraw(data["id"], "its task was cancelled")
        else:
            self._end = self._end or data

    def _register(self, asked: Asked) -> None:
        if asked.op == "round":
            self._services.transcript.take(asked.args)
        if asked.id not in self._past.closed:
            asked.intent = self._past.intents.get(asked.id)
            self._open[asked.id] = asked
            self._unstarted.append(asked)
            if asked.hold:
                self._held = asked.id

    # The host's side

    def _start_requests(self) -> None:
        if self._stop_wanted:
            self._stop_wanted, self._stop = False, self._recorder.seq
            self._to_stop = {it.task for it in self._open.values() if not it.is_between_turns}
            for request, worker in self._workers.items():
                asked = self._open.get(request)
                if asked and asked.is_stoppable and worker.cancel():
                    self._to_stop.discard(asked.task)
        unstarted, self._unstarted = self._unstarted, []
        for asked in unstarted:
            if asked.id in self._open:
                self._start(asked)

    def _start(self, asked: Asked) -> None:
        run, services = self._recorder.run, self._services
        if asked.is_between_turns:
            self._to_stop.discard(asked.task)
        if landed := self._past.take_landed(asked):
            self._ready[asked.id] = lambda: landed
        elif asked.is_stoppable and asked.task in self._to_stop:
            self._to_stop.discard(asked.task)
            self._ready[asked.id] = asked.when_stopped
        elif asked.op in services.immediate:
            self._ready[asked.id] = functools.partial(services.immediate[asked.op], asked)
        elif asked.op == "round" and run.settings.budget and run.tokens >= run.settings.budget:
            self._over_budget.append(asked.id)
        else:
            worker = self._workers[asked.id] = asyncio.ensure_future(
                services.waiting[asked.op](asked)
            )
            worker.add_done_callback(functools.partial(self._on_done, asked))

    def _on_done(self, asked: Asked, worker: asyncio.Future[Answer]) -> None:
        del self._workers[asked.id]
        if asked.id in self._open:
            self._ready[asked.id] = asked.when_stopped if worker.cancelled() else worker.result
        elif not worker.cancelled():
            worker.exception()  # nobody waits for it any more
        self._changed.set()

    def _withdraw(self, request: int, reason: str) -> None:
        asked = self._open.pop(request)
        self._ready.pop(request, None)
        if worker := self._workers.get(request):
            worker.cancel()
        asked.when_unanswered(reason)

    def _next_ready(self) -> int | None:
        if self._held:
            return self._held if self._held in self._ready else None
        return next(iter(self._ready), None)

    def _is_out_of_budget(self) -> bool:
        """What has been started is let finish, since it is paid for."""
        busy = (self._open.get(request) for request in self._workers)
        return any(request in self._open for request in self._over_budget) and not any(
            asked and asked.op in ("round", "tool") for asked in busy
        )

    def _answer(self, request: int) -> Step:
        try:
            answer = self._ready.pop(request)()
        except Failure as failure:
            answer = Answer(error=failure)
        asked, self._held = self._open.pop(request), None
        if asked.is_between_turns:
            self._to_stop.clear()  # a new turn
        body = answer.as_json()
        if answer.error and answer.error.kind == "stopped":
            body["stop"] = self._stop
        if self._services.inbox.has_steering:
            body["typed"] = True
        self._services.record_images()
        entry = self._recorder.add("answer", to_json(body), request, asked.task)
        for event in answer.events:
            self._recorder.add_event(event, asked.task, asked.section)
        self._recorder.commit()
        return request, entry.body
