"""Runs an edited agent through a conversation's history, without changing anything.

The result is the start of a new log, and a VM whose Lua state has been rebuilt.
"""

import contextlib
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

import msgspec

from workshop import events
from workshop.lua.vm import Output, Step, Vm
from workshop.runtime.context import RunContext
from workshop.runtime.file_history import File
from workshop.runtime.handlers import effects
from workshop.runtime.handlers.tool_calls import ToolContext, path_of
from workshop.runtime.outcome import describe
from workshop.runtime.recorder import now
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Answer, Category, Reach, Request
from workshop.runtime.resume.exchanges import Exchange, ExchangeRole, key_of_args
from workshop.runtime.resume.plan import AnswerQueue, copy_exchange, reused_fields
from workshop.runtime.store import PrivateStore
from workshop.types.errors import Code, Failure, WorkshopError
from workshop.types.messages import Json
from workshop.util.secrets import is_secret_file
from workshop.util.text import counted, to_json


class IncompatibleReload(WorkshopError):
    """The edited file can't follow what has already happened."""

    code = Code.UNFIT


class ConversationHistory:
    """What a conversation has done, matched by position so that an edited file can follow it."""

    def __init__(self, exchanges: Sequence[Exchange], *, is_unfinished: bool) -> None:
        """`exchanges` are in the order of their answers. The last turn may be unfinished."""
        self._is_unfinished = is_unfinished
        self.turn = 0  # how many of the messages have been given
        self.untaken = dict.fromkeys(exchanges)
        self.changed = {
            path for old in exchanges if old.changes for path in old.data.get("files", ())
        }
        self._messages = deque(exchange for exchange in exchanges if exchange.is_message)
        self._turns: dict[int, list[Exchange]] = defaultdict(list)
        begins = [exchange.marker.seq for exchange in self._messages]
        for exchange in sorted(exchanges, key=lambda exchange: exchange.asked_at):
            if not exchange.request.is_between_turns:
                self._turns[bisect_left(begins, exchange.asked_at)].append(exchange)
        self._alike: dict[Hashable, list[Exchange]] = {}  # of this turn, the last first
        self._index_turn()

    def begin_turn(self) -> None:
        self.turn += 1
        self._index_turn()

    def _index_turn(self) -> None:
        self._alike = defaultdict(list)
        for exchange in reversed(self._turns[self.turn]):
            # A read with other arguments is simply made afresh.
            for key in _keys(exchange.request)[: 1 if exchange.role is ExchangeRole.READ else 2]:
                self._alike[exchange.request.task, key].append(exchange)
                self._alike[None, key].append(exchange)

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    @property
    def may_go_live(self) -> bool:
        """Whether the unfinished turn has had all of its rounds, so that new work may begin."""
        return self._is_unfinished and not self._messages and not self.missed_round()

    def claim(self, request: Request) -> Exchange | None:
        found = self._messages.popleft() if request.is_between_turns else self._find(request)
        if found:
            del self.untaken[found]
        return found

    def give_back(self, exchange: Exchange) -> None:
        """Offer an exchange again, since the request that claimed it was withdrawn."""
        self.untaken[exchange] = None
        if exchange.is_message:
            self._messages.appendleft(exchange)

    def missed_round(self) -> Exchange | None:
        """Find a reply of this turn that the operator saw and the new file has not asked for."""
        missed = (exchange for exchange in self._turns[self.turn] if exchange in self.untaken)
        return next(filter(_was_shown, missed), None)

    def _find(self, request: Request) -> Exchange | None:
        for key in _keys(request):
            for task in (request.task, None):
                alike = self._alike.get((task, key))
                while alike:
                    if (exchange := alike.pop()) in self.untaken:
                        return exchange
        return None


def _was_shown(exchange: Exchange) -> bool:
    is_round = exchange.request.category is Category.MODEL_CALL
    return is_round and bool(exchange.request.args.get("shown")) and exchange.is_work


def _keys(request: Request) -> list[Hashable]:
    """Return the keys by which to match a request: all that it asks, and then its position."""
    if request.category is Category.MODEL_CALL:
        return [request.position]
    exact = request.op, key_of_args(request.args), request.args.get("call")
    return [exact, request.position] if request.kind.position else [exact]


class HistoryReplay:
    def __init__(
        self, vm: Vm, run: RunContext, history: ConversationHistory, *, is_edited: bool
    ) -> None:
        """`run` is a context of its own, whose recorder never goes live."""
        self.commands = events.CommandsChanged([])
        self.store_changes: list[tuple[int, Json]] = []  # new ones, each with its turn
        self._vm, self._run, self._history, self._is_edited = vm, run, history, is_edited
        self.has_ended = False  # The script has, in the unfinished turn.
        self._claimed = AnswerQueue[Exchange]()
        self._new: dict[int, Request] = {}  # requests that the history has no answer for
        self._held: int | None = None
        self._is_over = False
        self._loop_fault = ""  # what ended a loop in this turn, though the script caught it
        self._copies: dict[str | None, PrivateStore] = {}
        self._rewritten: dict[Hashable, int] = {}  # by store and path, the turn of a new write

    async def run(self, start: str) -> None:
        step: Step | None = 0, start
        while step:
            await self._vm.drive(self._recorded_steps(step), self._read)
            step = None if self._is_over else await self._new_step()
        while turn := self._claimed.pop():
            self._history.give_back(turn[1])
        self._check_turn()

    def _recorded_steps(self, first: Step) -> Iterator[Step]:
        """Yield the recorded answers. This runs on the VM's thread, to save thread switches."""
        yield first
        while not self._is_over and (turn := self._claimed.pop(self._held)):
            request, exchange = turn
            if exchange.is_message:
                self._check_turn()
                self._history.begin_turn()
                self._loop_fault = ""
            self._repeat_over_a_new_write(exchange)
            self._held, fields = None, reused_fields(exchange)
            yield copy_exchange(exchange, request, self._run.recorder, fields, is_live=False)

    def _read(self, outputs: list[Output]) -> None:
        recorder = self._run.recorder
        for kind, text in outputs:
            if kind == "request":
                self._register(request := read_request(text, now()))
                recorder.add(kind, text, request.id, request.task)
                continue
            data = msgspec.json.decode(text)
            if kind == "end" and self._history.may_go_live:
                self._is_over = self.has_ended = True
                return
            if kind == "end":
                why = describe(data["error"]) if "error" in data else "the agent ends there"
                raise self._unfit(why)
            if kind == "cancel":
                recorder.add(kind, text, data["id"])
                self._new.pop(data["id"], None)
                if claimed := self._claimed.withdraw(data["id"]):
                    self._history.give_back(claimed)
            elif events.KINDS[data["event"]["kind"]].is_recorded:
                body = msgspec.json.encode(data["event"] | {"section": data.get("section", "")})
                recorder.add(kind, body.decode(), task=data["task"])
                if data["event"]["kind"] == "round_failed":
                    self._loop_fault = data["event"]["message"]
            elif isinstance(event := events.from_json(data["event"]), events.CommandsChanged):
                self.commands = event

    def _register(self, request: Request) -> None:
        self._held = request.id if request.hold else None
        if request.is_between_turns and not self._history.has_messages:
            self._is_over = True
            return
        is_todays = self._is_edited and request.reach is Reach.HOST and not request.kind.is_history
        exchange = None if is_todays else self._history.claim(request)
        if exchange and exchange.answer and not self._reads_todays_file(exchange):
            self._claimed.add(request, (0, exchange.marker.seq), exchange)
        else:
            self._new[request.id] = request

    def _reads_todays_file(self, old: Exchange) -> bool:
        """A file read before the first message is part of the prompt, unless the run changed it."""
        is_read = old.request.reach is Reach.FILE and old.role is ExchangeRole.READ
        if not (is_read and self._is_edited) or self._history.turn:
            return False
        # Nobody can approve the read of an outside or secret file here, so the old text stands.
        path = path_of(self._run, old.request)
        if (
            not path
            or is_secret_file(path)
            or not ToolContext(self._run, old.request).is_inside(path)
        ):
            return False
        name = File.in_workspace(path, self._run.record).path
        return path.is_file() and name not in self._history.changed

    def _repeat_over_a_new_write(self, old: Exchange) -> None:
        """Make an old change again, if a new write before it would otherwise erase it."""
        args = old.request.args
        turn = self._rewritten.get((args.get("store"), args.get("path")))
        if turn is not None and old.request.reach is Reach.STORE and old.changes and not old.error:
            args = args | {"action": "write"} if args["action"] == "update" else args
            with contextlib.suppress(Failure):
                self._copies[args.get("store")].perform(args)
                self.store_changes.append((turn, args))

    async def _new_step(self) -> Step | None:
        """Answer a request that is new in the edited file, if that takes no work."""
        # A sleep is passed last, or a task that polls would hide one that can't go on.
        waiting = sorted(self._new.values(), key=lambda request: request.category is Category.SLEEP)
        free = (
            request
            for request in waiting
            if request.kind.is_immediate or request.category is Category.LOOKUP
        )
        request = self._new.pop(self._held or next(free, waiting[0]).id)
        if self._history.may_go_live and request.category is not Category.LOOKUP:
            return None
        try:
            answer = await self._perform(request)
        except Failure as failure:
            if failure.fields.get("denied"):
                raise self._asks_for_more(request) from None
            answer = Answer(error=failure)
        self._run.record_images()
        self._held, body = None, to_json(answer.as_json())
        return request.id, self._run.recorder.add("answer", body, request.id, request.task).body

    async def _perform(self, request: Request) -> Answer:
        if request.category is Category.SLEEP:
            return Answer()
        if request.args.get("compacting"):  # The list stays whole, until a live round compacts it.
            raise Failure("internal", "this round was not made at the time", unrecorded=True)
        if request.category in (Category.MODEL_CALL, Category.QUESTION) or request.awaits_message:
            raise self._asks_for_more(request)
        if request.reach is Reach.STORE:
            return Answer(self._use_store(request))
        answer = request.kind.handler(self._run, request)
        given = answer if isinstance(answer, Answer) else await answer
        if isinstance(given, Answer):
            return given
        return await effects.perform(self._run, request, given)  # It refuses any side effect.

    def _use_store(self, request: Request) -> object:
        """Perform a new store request. Changes stay in memory until the file is known to fit."""
        store = self._run.project.store(self._run.record, key := request.args.get("store"))
        value = self._copies.setdefault(key, PrivateStore(store.limit, store)).perform(request.args)
        if request.category is Category.CHANGE:
            self.store_changes.append((self._history.turn, request.args))
            if request.args["action"] in ("write", "delete"):
                self._rewritten.setdefault((key, request.args["path"]), self._history.turn)
        return value

    def _check_turn(self) -> None:
        if missed := self._history.missed_round():
            why = f"it no longer asks for the reply that {missed.request.place} got"
            if self._loop_fault:
                why += f", since its loop failed: {self._loop_fault}"
            raise self._unfit(why)

    def _asks_for_more(self, request: Request) -> IncompatibleReload:
        return self._unfit(f"{request.place}: it asks for {request.label}, which did not happen")

    def _unfit(self, why: str) -> IncompatibleReload:
        turn = self._history.turn
        where = f"after {counted(turn, 'message')}" if turn else "before the first message"
        return IncompatibleReload(f"the file can't follow this conversation {where}: {why}")
