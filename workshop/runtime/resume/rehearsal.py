"""Runs an edited agent through a conversation's history, without changing anything.

The result is the start of a new log, and a VM whose Lua state has been rebuilt.
"""

import heapq
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from workshop import events
from workshop.errors import Code, Failure, WorkshopError
from workshop.lua.vm import Output, Step, Vm
from workshop.messages import Json
from workshop.runtime.context import RunContext
from workshop.runtime.outcome import describe
from workshop.runtime.recorder import now
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Answer, Nature, Request
from workshop.runtime.resume import reuse
from workshop.runtime.resume.exchanges import Exchange
from workshop.runtime.resume.history import History
from workshop.runtime.store import Store
from workshop.text import counted, to_json


class Unfit(WorkshopError):
    """The edited file can't follow what has already happened."""

    code = Code.UNFIT


class Rehearsal:
    def __init__(self, vm: Vm, run: RunContext, history: History, *, is_edited: bool) -> None:
        """`run` is a context of its own, whose recorder never goes live."""
        self.commands = events.CommandsChanged([])
        self.store_changes: list[tuple[int, Json]] = []  # new ones, each with its turn
        self._vm, self._run, self._history, self._is_edited = vm, run, history, is_edited
        self._claimed: dict[int, tuple[Request, Exchange]] = {}
        self._in_order: list[tuple[int, int]] = []  # a heap of recorded seqs and request ids
        self._new: dict[int, Request] = {}  # requests that the history has no answer for
        self._held: int | None = None
        self._is_over = False
        self._loop_fault = ""  # what ended a loop in this turn, though the script caught it
        self._copies: dict[str | None, Store] = {}

    async def run(self, start: str) -> None:
        with tempfile.TemporaryDirectory(prefix="workshop-") as scratch:
            step: Step | None = 0, start
            while step:
                await self._vm.drive(self._recorded_steps(step), self._read)
                step = None if self._is_over else await self._new_step(Path(scratch))
        self._check_turn()

    def _recorded_steps(self, first: Step) -> Iterator[Step]:
        """Yield the recorded answers. This runs on the VM's thread, to save thread switches."""
        yield first
        while not self._is_over and (number := self._next_recorded()):
            request, exchange = self._claimed.pop(number)
            if exchange.is_message:
                self._check_turn()
                self._history.turn += 1
                self._loop_fault = ""
            yield self._give(request, exchange)

    def _next_recorded(self) -> int | None:
        if self._held:
            return self._held if self._held in self._claimed else None
        while self._in_order:
            if (number := heapq.heappop(self._in_order)[1]) in self._claimed:
                return number
        return None

    def _read(self, outputs: list[Output]) -> None:
        recorder = self._run.recorder
        for kind, text in outputs:
            if kind == "request":
                self._register(request := read_request(text, now()))
                recorder.add(kind, text, request.id, request.task)
                continue
            data = msgspec.json.decode(text)
            if kind == "end":
                why = describe(data["error"]) if "error" in data else "the agent ends there"
                raise self._unfit(why)
            if kind == "cancel":
                recorder.add(kind, text, data["id"])
                self._new.pop(data["id"], None)
                if claimed := self._claimed.pop(data["id"], None):
                    self._history.give_back(claimed[1])
            elif events.KINDS[data["event"]["kind"]].is_recorded:
                body = to_json(data["event"] | {"section": data.get("section", "")})
                recorder.add(kind, body, task=data["task"])
                if data["event"]["kind"] == "round_failed":
                    self._loop_fault = data["event"]["message"]
            elif isinstance(event := events.from_json(data["event"]), events.CommandsChanged):
                self.commands = event

    def _register(self, request: Request) -> None:
        self._held = request.id if request.hold else None
        if request.is_between_turns and not self._history.has_messages:
            self._is_over = True
            return
        is_todays = self._is_edited and request.kind.reads_sources
        if not is_todays and (exchange := self._history.claim(request)) and exchange.answer:
            self._claimed[request.id] = request, exchange
            heapq.heappush(self._in_order, (exchange.marker.seq, request.id))
        else:
            self._new[request.id] = request

    def _give(self, request: Request, exchange: Exchange) -> Step:
        recorder, self._held = self._run.recorder, None

        def add_note(note: reuse.Note) -> None:
            recorder.add("note", note.body, task=request.task)

        return reuse.copy(exchange, request, recorder, add_note)

    async def _new_step(self, scratch: Path) -> Step:
        """Answer a request that is new in the edited file, if that takes no work."""
        # A sleep is passed last, or a task that polls would hide one that can't go on.
        waiting = sorted(self._new.values(), key=lambda it: it.nature is Nature.SLEEPS)
        free = (it for it in waiting if it.kind.is_immediate or it.nature is Nature.LOOKS_UP)
        request = self._new.pop(self._held or next(free, waiting[0]).id)
        try:
            answer = await self._perform(request, scratch)
        except Failure as failure:
            if failure.fields.get("denied"):
                raise self._asks_for_more(request) from None
            answer = Answer(error=failure)
        self._run.record_images()
        self._held, body = None, to_json(answer.as_json())
        return request.id, self._run.recorder.add("answer", body, request.id, request.task).body

    async def _perform(self, request: Request, scratch: Path) -> Answer:
        if request.nature is Nature.SLEEPS:
            return Answer()
        if request.nature in (Nature.PAYS, Nature.ASKS) or request.awaits_message:
            raise self._asks_for_more(request)
        if request.kind.uses_store:
            return Answer(self._use_store(request, scratch))
        if request.nature is Nature.CHANGES and not request.kind.intends_every_effect:
            raise self._asks_for_more(request)
        answer = request.kind.handler(self._run, request)  # Its context refuses any side effect.
        return await answer if inspect.isawaitable(answer) else answer

    def _use_store(self, request: Request, scratch: Path) -> object:
        """Perform a new store request. Changes go to a copy until the file is known to fit."""
        project, record, key = self._run.project, self._run.record, request.args.get("store")
        if request.nature is Nature.CHANGES and key not in self._copies:
            project.store(record, key).copy_to(copy := scratch / str(len(self._copies)))
            self._copies[key] = Store(copy, project.config.limits.text_bytes)
        value = (self._copies.get(key) or project.store(record, key)).perform(request.args)
        if request.nature is Nature.CHANGES:
            self.store_changes.append((self._history.turn, request.args))
        return value

    def _check_turn(self) -> None:
        if missed := self._history.missed_round():
            why = f"it no longer asks for the reply that {missed.request.place} got"
            if self._loop_fault:
                why += f", since its loop failed: {self._loop_fault}"
            raise self._unfit(why)

    def _asks_for_more(self, request: Request) -> Unfit:
        return self._unfit(f"{request.place}: it asks for {request.label}, which did not happen")

    def _unfit(self, why: str) -> Unfit:
        turn = self._history.turn
        where = f"after {counted(turn, 'message')}" if turn else "before the first message"
        return Unfit(f"the file can't follow this conversation {where}: {why}")
