"""Runs the rest of a script on old answers and stand-ins, to learn which old steps it keeps.

Only what comes later tells an inserted call from one that replaces the next.
"""

import asyncio
import contextlib
import itertools
import json
from collections import Counter, defaultdict, deque
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any

from workshop.journal import Entry
from workshop.lua.vm import Output, Step, Vm
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Category, Reach, Request
from workshop.runtime.resume.exchanges import Exchange, Exchanges
from workshop.runtime.resume.plan import AnswerQueue
from workshop.runtime.resume.rules import Rules
from workshop.types.errors import Failure
from workshop.types.messages import Json
from workshop.util.text import to_json

_MOST_SECONDS = 20
_MOST_NEW_STEPS = 10_000
_STAND_IN, _ODD_NUMBER = "(unforeseeable)", 7919


class Preview:
    """What an attempt is expected to ask for. Seeing too little only leads to more questions."""

    def __init__(self, course: Iterable[Exchange] = ()) -> None:
        self.course = list(course)  # from the top
        self.wanted = Counter[Hashable]()  # the keys that are yet to be asked for
        self.new: set[Exchange] = set()  # those to come that have no old answer
        self._to_come: dict[str, deque[Exchange]] = defaultdict(deque)  # by task
        self._has_held = True

    def expect(self, exchange: Exchange, *, is_new: bool) -> None:
        if _is_foreseen(exchange.request):
            self._to_come[exchange.request.task].append(exchange)
            self.wanted[exchange.key] += 1
            self.new.update([exchange] if is_new else [])

    def has_foreseen(self, real: Exchange) -> bool:
        """Say whether the attempt has gone as expected, up to and with this request."""
        if not (self._has_held and (to_come := self._to_come[real.request.task])):
            return False
        expected = to_come[0]
        is_alike = expected.request.position == real.request.position
        return expected.key == real.key or (is_alike and expected in self.new)

    def advance(self, real: Exchange) -> Exchange | None:
        """Move past a request, and return what was expected in its place."""
        if not _is_foreseen(real.request):
            return None
        self._has_held = self.has_foreseen(real)
        if not (to_come := self._to_come[real.request.task]):
            return None
        self.wanted[to_come[0].key] -= 1
        return to_come.popleft()


def _is_foreseen(request: Request) -> bool:
    is_work = request.category in (Category.MODEL_CALL, Category.CHANGE, Category.QUESTION)
    return is_work or request.kind.is_clock or request.reads_for_update


class DryRun:
    def __init__(
        self, log: Exchanges, old: Iterable[Exchange], rules: Rules, matched: Container[int]
    ) -> None:
        """Of the run's open requests, some are `matched` with old ones already."""
        self._rules, self._matched = rules, matched
        self._preview, self._asked = Preview(), Exchanges((), {})
        self._unanswered: dict[int, Exchange] = {}
        self._queue = AnswerQueue[str]()
        self._old: dict[Hashable, deque[Exchange]] = defaultdict(deque)
        for exchange in old:
            self._old[exchange.key].append(exchange)
        good = [exchange for exchange in log.done if exchange.answer and not exchange.has_failed]
        self._latest = {exchange.key: exchange for exchange in good}
        self._samples = {_kind_of(one.request): one for one in good if not _calls_tools(one)}
        self._calling = {one.keys.of_tools(one.request): one for one in good if _calls_tools(one)}
        self._new_steps, self._seqs = 0, itertools.count(1)

    async def run(self, vm: Vm, given: list[Step]) -> Preview:
        """`given` brings the VM to where the run is."""
        with contextlib.suppress(Failure, TimeoutError), contextlib.closing(vm):
            async with asyncio.timeout(_MOST_SECONDS):
                await vm.drive(self._steps(given), self._read)
        self._preview.course = list(self._asked.every)
        return self._preview

    def _steps(self, given: list[Step]) -> Iterator[Step]:
        for step in given:
            self._unanswered.pop(step[0], None)
            yield step
        while self._new_steps < _MOST_NEW_STEPS:
            for exchange in self._unanswered.values():
                self._answer(exchange)
            self._unanswered.clear()
            if not (turn := self._queue.pop()):
                return
            yield turn[0].id, turn[1]

    def _read(self, outputs: list[Output]) -> None:
        for kind, text in outputs:
            if kind == "request":
                request = read_request(text, 0)
                entry = Entry(next(self._seqs), kind, request.id, request.task, 0, text)
                self._asked.read(entry, request)
                self._unanswered[request.id] = self._asked.by_id[request.id]
            elif kind == "cancel":
                self._unanswered.pop(number := json.loads(text)["id"], None)
                self._queue.withdraw(number)
            elif kind == "event" and (sent := json.loads(text))["event"]["kind"] == "task_started":
                self._asked.start_task(sent["task"], sent["event"])

    def _answer(self, exchange: Exchange) -> None:
        request, key, old = exchange.request, exchange.key, None
        if request.id not in self._matched:
            fitting = (one for one in self._old[key] if self._rules.has_same_model(request, one))
            if old := next(fitting, None):
                self._old[key].remove(old)
            self._preview.expect(exchange, is_new=not old)
        self._new_steps += not old
        # A failure that did nothing, or is to be retried, will probably go well this time.
        is_tried_again = old and old.has_failed and (old in self._rules.to_retry or not old.is_work)
        is_file = request.reach in (Reach.STORE, Reach.FILE)  # It may simply not be there.
        known = old if old and (is_file or not is_tried_again) else self._latest.get(key)
        if known and known.answer and self._rules.has_same_model(request, known):
            self._queue.add(request, old.order if old else None, known.answer.body)
        elif not request.awaits_message:
            value = self._made_up_calls(exchange) or self._stand_in(request)
            self._queue.add(request, None, to_json({"value": value}))

    def _made_up_calls(self, round_: Exchange) -> Json | None:
        """Expect a model to call tools as it did before, and to answer when it has the results."""
        request, keys = round_.request, round_.keys
        if request.category is not Category.MODEL_CALL:
            return None
        sample = self._calling.get(keys.of_tools(request))
        last = keys.content(request)["messages"][-1:] if sample else []
        if not (sample and last) or last[0].get("role") == "tool":
            return None
        calls = [
            call | {"id": f"{request.id}.{at}", "arguments": _unlike(call.get("arguments"))}
            for at, call in enumerate(sample.data["value"]["calls"])
        ]
        return {"text": "", "calls": calls, "finish_reason": "tool_calls", "metrics": {}}

    def _stand_in(self, request: Request) -> Any:
        sample = self._samples.get(_kind_of(request))
        value = sample.data.get("value") if sample else None
        if request.category is Category.MODEL_CALL:
            # No call that is built from a made-up reply may pass for an old one.
            schema = request.args.get("schema")
            checked = {"value": _example(schema)} if schema else {}
            text = _unlike_text(value.get("text", "") if value else "")
            return {"text": text, "finish_reason": "stop", "metrics": {}} | checked
        is_call = request.kind.intends_every_effect
        return {"text": _STAND_IN} if is_call and not sample else value


def _kind_of(request: Request) -> Hashable:
    args = request.args
    return request.op, args.get("name"), args.get("action"), to_json(args.get("schema"))


def _calls_tools(exchange: Exchange) -> bool:
    return exchange.request.category is Category.MODEL_CALL and "calls" in exchange.data["value"]


def _example(schema: Any) -> Any:
    """Make a value of the schema's shape, so that the script gets past it."""
    parts = schema if isinstance(schema, dict) else {}
    if "properties" in parts:
        return {name: _example(part) for name, part in parts["properties"].items()}
    if "items" in parts:
        return [_example(parts["items"])]
    examples = {"number": _ODD_NUMBER, "integer": _ODD_NUMBER, "boolean": True, "object": {}}
    return examples.get(str(parts.get("type")), _STAND_IN)


def _unlike_text(reply: str) -> str:
    """A script that decodes its replies must get one of the same shape, or it would fail here."""
    try:
        return to_json(_unlike(json.loads(reply)))
    except ValueError:
        return _STAND_IN


def _unlike(value: Any) -> Any:
    match value:
        case dict():
            return {name: _unlike(member) for name, member in value.items()}
        case list():
            return list(map(_unlike, value))
        case bool() | None:
            return value
    return _STAND_IN if isinstance(value, str) else value + _ODD_NUMBER
