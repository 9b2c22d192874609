"""Runs an agent against a recording, with no model, key or side effect.

A resume demands the very same requests. Here the agent may have been edited, so requests are
matched by what they ask, and it is free to look at the host's state or to sleep more or less.
"""

import json
from collections import defaultdict, deque
from collections.abc import Hashable

from workshop import lua
from workshop.agentfile import Agent, build_args
from workshop.errors import FAILED, Failure, WorkshopError
from workshop.journal import to_json
from workshop.journal.recording import Recording
from workshop.lua.vm import Output, Step
from workshop.messages import Json
from workshop.runtime import prepare, schemas
from workshop.runtime.comparison import Requests, first_difference, summary, without_places
from workshop.runtime.requests import Answer, Asked, without_none
from workshop.runtime.verdict import describe

_MUST_MATCH = ("round", "tool", "store", "worktree")
_WAITS = ("input", "sleep", "timer")


class Difference(WorkshopError):
    exit_code = FAILED


async def replay(recording: Recording, agent: Agent | None, heap_bytes: int) -> int:
    """Returns how many requests matched. Without `agent`, runs what the recording pins."""
    vm = lua.Vm(lua.library() if agent else recording.library, heap_bytes)
    try:
        return await _Replay(recording, vm).run(_start(recording, agent))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, StopIteration):
        raise WorkshopError("the recording is damaged; export the run again") from None
    finally:
        vm.close()


def _start(recording: Recording, agent: Agent | None) -> Step:
    start = next(entry for entry in recording.entries if entry.kind == "start").data()
    if agent:
        start["program"] = _program(agent, start["program"])
    return 0, to_json(start)


def _program(agent: Agent, recorded: Json) -> Json:
    """Today's agent, launched as the recorded one was."""
    if where := first_difference(recorded.get("named_model"), agent.model, "its model"):
        raise Difference(f"{agent.file}: there is a difference in {where}")
    try:
        args = build_args(agent, *prepare.given_args(recorded))
    except WorkshopError as error:
        raise Difference(f"{agent.file} does not take the recorded run's args: {error}") from None
    bound = [label for label, role in recorded["roles"].items() if role.get("bound")]
    unknown = recorded.get("unknown_tools", ())
    offered = [name for name in prepare.offered(agent) if name not in unknown]
    program = prepare.program(agent, args, bound)
    return program | without_none(input=recorded.get("input"), offered=offered)


class _Replay:
    def __init__(self, recording: Recording, vm: lua.Vm) -> None:
        self._run, self._vm = recording.run, vm
        self._then, self._now = Requests(), Requests()
        self._recorded: dict[int, tuple[Asked, Hashable]] = {}
        self._unclaimed: dict[Hashable, list[Asked]] = defaultdict(list)
        self._answers = deque(entry for entry in recording.entries if entry.kind == "answer")
        for entry in recording.entries:
            if entry.kind == "request":
                asked = Asked.from_entry(entry)
                self._recorded[asked.id] = asked, (key := self._then.take(asked))
                if asked.op in _MUST_MATCH + _WAITS:
                    self._unclaimed[key].append(asked)
        # The latest answer to each look-up; until there has been one, the first.
        self._looked_up = {self._recorded[e.request][1]: e.body for e in reversed(self._answers)}
        self._claims: dict[int, int] = {}  # a recorded request -> today's
        self._open: dict[int, Asked] = {}
        self._unmatched: list[Asked] = []  # waits that the recording lacks
        self._look_up: tuple[Asked, Hashable] | None = None
        self._end: Json | None = None
        self._matched = 0

    async def run(self, start: Step) -> int:
        step: Step | None = start
        while step and self._end is None:
            self._open.pop(step[0], None)
            await self._vm.run([step], self._read)
            step = None if self._end is not None else self._next_step()
        self._compare_ends()
        return self._matched

    def _read(self, outputs: list[Output]) -> None:
        for kind, text in outputs:
            if kind == "request":
                self._claim(Asked.from_json(json.loads(text), 0))
            elif kind == "cancel":
                self._open.pop(json.loads(text)["id"], None)
            elif kind == "end":
                self._end = json.loads(text)

    def _claim(self, asked: Asked) -> None:
        key = self._now.take(asked)
        self._open[asked.id] = asked
        if asked.op not in _MUST_MATCH + _WAITS:
            self._look_up = asked, key
        elif alike := self._unclaimed[key]:
            match = next((other for other in alike if other.task == asked.task), alike[0])
            alike.remove(match)
            self._claims[match.id] = asked.id
            self._matched += asked.op in _MUST_MATCH
        elif asked.op in _WAITS:
            self._unmatched.append(asked)
        elif self._answers or self._run.status != "interrupted":
            raise self._differs(asked)

    def _next_step(self) -> Step | None:
        if self._look_up:
            (asked, key), self._look_up = self._look_up, None
            return asked.id, self._look(asked, key)
        while self._answers:
            entry = self._answers[0]
            recorded, key = self._recorded[entry.request]
            if (claimant := self._claims.get(recorded.id)) in self._open:
                return claimant, self._answers.popleft().body
            if step := self._pass_time(("sleep",)):
                return step
            if recorded.op in _MUST_MATCH:
                if step := self._pass_time(_WAITS):
                    return step
                raise self._no_longer_asks(recorded)
            self._looked_up[key] = self._answers.popleft().body
            if recorded in self._unclaimed[key]:
                self._unclaimed[key].remove(recorded)
        return self._pass_time(_WAITS)

    def _pass_time(self, ops: tuple[str, ...]) -> Step | None:
        for asked in self._unmatched:
            if asked.op in ops and asked.id in self._open:
                self._unmatched.remove(asked)
                return asked.id, to_json(Answer({}).as_json())
        return None

    def _look(self, asked: Asked, key: Hashable) -> str:
        for entry in self._answers:
            recorded, recorded_key = self._recorded[entry.request]
            if recorded.op in _MUST_MATCH + _WAITS:
                break
            if recorded_key == key:
                self._answers.remove(entry)
                self._looked_up[key] = entry.body
                return entry.body
        if key in self._looked_up and asked.op != "steering":
            return self._looked_up[key]
        try:
            return to_json(Answer(self._stand_in(asked)).as_json())
        except Failure as failure:
            return to_json(Answer(error=failure).as_json())

    def _stand_in(self, asked: Asked) -> object:
        """For a look-up that the recorded run never made."""
        settings = self._run.settings
        match asked.op:
            case "ui":
                return without_none(
                    selected_model=settings.model, workspace_root=self._run.workspace
                )
            case "model":
                return {"id": settings.roles.get(asked.args.get("model", ""), settings.model)}
            case "now":
                return self._run.started
            case "validate":
                return schemas.argument_problem(asked.args["value"], asked.args["schema"])
            case "events" | "steering":
                return []
        raise Difference(f"{asked.place}: asks for {summary(asked)}, which the recording does not")

    def _left(self) -> list[Asked]:
        left = (asked for alike in self._unclaimed.values() for asked in alike)
        return sorted((asked for asked in left if asked.op in _MUST_MATCH), key=lambda it: it.id)

    def _differs(self, asked: Asked) -> Difference:
        left = self._left()
        recorded = next((other for other in left if other.task == asked.task), None)
        what = f"{asked.place}: {summary(asked)}"
        if recorded is None:
            return Difference(f"{what} is asked for, where the recording has nothing more")
        if recorded.op != asked.op:
            return Difference(f"{what} is asked for, where the recording has {summary(recorded)}")
        where = first_difference(self._then.content(recorded), self._now.content(asked))
        return Difference(f"{what} differs at {where}")

    def _no_longer_asks(self, recorded: Asked) -> Difference:
        then = f"the recording has {summary(recorded)} (then at {recorded.place})"
        for asked in self._open.values():
            return Difference(f"{asked.place}: {summary(asked)} is asked for, where {then}")
        return Difference(f"the agent has ended, where {then}")

    def _compare_ends(self) -> None:
        outcome, end = self._run.outcome, self._end
        if end is None:
            if self._run.status == "completed":
                waits = next(iter(self._open.values()))
                raise Difference(f"{waits.place}: the agent waits, where the recording has ended")
            return
        error = end.get("error")
        if error and not _ends_alike(error, outcome, self._run.status):
            raise Difference(f"{describe(error)}\n  The recorded run did not fail so.")
        if left := self._left():
            raise self._no_longer_asks(left[0])
        if not error and self._run.status == "failed" and not outcome.get("retry"):
            raise Difference(f"the agent ends well, where the recording failed: {outcome['error']}")
        if where := first_difference(outcome.get("result"), end.get("result"), "the result"):
            raise Difference(
                f"{end.get('place') or 'at the end'}: there is a difference in {where}"
            )


def _ends_alike(error: Json, outcome: Json, status: str) -> bool:
    if error["kind"] == "stopped":
        return status == "cancelled"
    return without_places(error["message"]) in without_places(outcome.get("error") or "")
