"""Says whether a row's result passes, by a column of its table or by another agent."""

import asyncio
import contextlib
import json
import re
import unicodedata
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from workshop.agentfile import modules, programs
from workshop.agentfile.lua_names import identifiers
from workshop.batches.jobs import expected_column
from workshop.batches.tables import cell_text, column_key
from workshop.batches.tables.table import readings
from workshop.engine import maintenance, new_run
from workshop.engine.queueing import PinnedCatalog
from workshop.journal import Journal
from workshop.runtime.local_run import LocalRun
from workshop.runtime.messages import InitialInput
from workshop.runtime.project import Project
from workshop.runtime.resume.reload import changed_files
from workshop.types.errors import Code, WorkshopError
from workshop.types.options import Opening, Options, Start
from workshop.types.records import Baseline, BatchState, RunRecord
from workshop.util.text import Decoder, one_line, to_json

_GIVEN = ("input", "result", "expected")
_VERDICT = "{ pass = true or false, reason = '…' }"
# A script that uses one of these may get its verdict, or its prompt, from outside its own text.
_OTHER_SOURCES = {"agents", "tools", "store", "_G"}
_OWN_SHAPE = r"\bexpect *=|\breturn *(\{|true\b|false\b)"
_NUMBER = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{3})+|\d+|(?=\.\d))(\.\d*)?(e[-+]?\d{1,4})?", re.A)
_PADDED = re.compile(r"\s*[-+]?0\d")  # A postcode or an id, whose zeros count.

Finish = Callable[[LocalRun], Awaitable[RunRecord]]


class Grade(NamedTuple):
    passed: bool | None  # None if the row has nothing to be scored by
    reason: str | None = None


UNSCORED = Grade(None)


class Case(NamedTuple):
    cells: Mapping[str, object]
    input: Callable[[], object]  # Only a judge needs it.
    result: Any
    error: str | None


def matches(result: Any, expected: Any, decimal_mark: str = ".") -> bool:
    """The table's decimal mark decides what an expected 1,234 means."""
    plain = _plain(result)
    numbers = readings(expected) if isinstance(expected, str) and expected != result else {}
    if numbers and isinstance(plain, Decimal) and not _PADDED.match(expected):
        return plain == Decimal(numbers.get(decimal_mark) or next(iter(numbers.values())))
    return bool(plain == _plain(expected))


def _plain(value: Any) -> Any:
    """Fold away case, spaces and a number's spelling, in JSON too."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):
        return {name: _plain(member) for name, member in value.items()} or []  # as in Lua
    if isinstance(value, list):
        return list(map(_plain, value))
    text = " ".join(unicodedata.normalize("NFC", cell_text(value)).casefold().split())
    is_number = _NUMBER.fullmatch(text) and not _PADDED.match(text)
    return Decimal(text.replace(",", "")) if is_number else text


def input_of(journal: Journal, run: str) -> object:
    """Return what a run was given: its input file's text, its args or its message."""
    program = journal.first(run, "start")["program"]
    args, text = programs.given_args(program)
    if "input" in program:
        return program["input"]["text"]
    return args or text or "\n".join(journal.first(run, "opening")["messages"])


class Scorer:
    """With neither an expected column nor a judge, it leaves every row unscored."""

    def __init__(
        self, project: Project, batch: str, state: BatchState, options: Options, is_private: bool
    ) -> None:
        """The judge has the default model, and that of `options` only if there is none."""
        self._batch, self._state, self._is_private = batch, state, is_private
        self.is_on = bool(state.expected or state.judge)
        self._column, self._field = expected_column(state.expected)
        self._project, self._judge = project, None
        self._options = Options(allow=options.allow, tools=options.tools, require_model=True)
        self._is_proven, self._trial = not state.judge, asyncio.Lock()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._has_seen_field, self._other_fields = False, list[str]()
        if state.judge:
            catalog = PinnedCatalog(project, project.catalog.find(state.judge, paths=True))
            self._project = project.with_catalog(catalog)
            self._judge = judge = new_run.LoadedAgent.of(self._project, catalog.agent)
            project.follow_move(judge.entry, judge.agent)
            model = new_run.launch_model(project, judge, Options(), [])
            self._options = replace(self._options, model=model or options.model)
            self._check_judge(judge)

    def _check_judge(self, judge: new_run.LoadedAgent) -> None:
        for name, arg in (judge.agent.args or {}).items():
            if name not in _GIVEN and arg.is_required:
                raise WorkshopError(
                    f"the judge {judge.agent.stem} needs the arg '{name}', and a judge is given "
                    "only input, result and expected"
                )
        blocks = programs.blocks(judge.agent)
        blocks += [each.block for each in modules.reachable(self._project.catalog, blocks).values()]
        texts = [block.code for block in blocks]
        # Prose can ask a model for the verdict's fields, unless the Lua gives them itself.
        if not any(re.search(_OWN_SHAPE, block.code) for block in programs.blocks(judge.agent)):
            texts.append(judge.agent.source)
        is_self_contained = all(identifiers(block).isdisjoint(_OTHER_SOURCES) for block in blocks)
        if is_self_contained and not any(re.search(r"\bpass\b", text) for text in texts):
            raise WorkshopError(
                f"the judge {judge.agent.stem} must return {_VERDICT}, and {judge.entry.file} "
                "never mentions `pass` as a field"
            )

    def expected(self, cells: Mapping[str, object]) -> object:
        key = column_key(self._column) or None
        value = next((value for name, value in cells.items() if column_key(name) == key), None)
        return value if cell_text(value).strip() else None

    def known(self, case: Case) -> Grade | None:
        """Grade a result, unless the judge has yet to see it."""
        if case.error:
            return Grade(False if self._judge or self.expected(case.cells) is not None else None)
        if self._judge:
            run = self._project.journal.with_id(self._id_of(self._question(case)))
            return self._verdict(run) if run and self._is_current(run) else None
        if (expected := self.expected(case.cells)) is None:
            return UNSCORED
        part = self._part(case.result)
        passed = any(
            matches(each, expected, self._state.decimal_mark) for each in (case.result, part)
        )
        if isinstance(case.result, dict):
            self._has_seen_field |= passed or part is not None
            self._other_fields = self._other_fields or list(case.result)
        return Grade(passed)

    def _part(self, result: Any) -> Any:
        if isinstance(result, dict):
            key = column_key(self._field)
            return next((value for name, value in result.items() if column_key(name) == key), None)
        return result

    def doubt(self) -> tuple[str, str] | None:
        """Return a warning and its flag, if no result had the field that was to be scored."""
        if self._has_seen_field or not self._other_fields:
            return None
        fields = one_line(", ".join(self._other_fields), 100)
        return (
            f"no result has a field '{self._field}' to score (the first has: {fields}); name one",
            f" with --expected {self._column}=FIELD",
        )

    @contextlib.asynccontextmanager
    async def on_trial(self) -> AsyncIterator[None]:
        """Let one row run at a time until the judge has given a verdict that can be read."""
        if not self._is_proven:
            async with self._trial:
                if not self._is_proven:
                    yield
                    return
        yield

    async def grade(self, case: Case, finish: Finish) -> Grade | None:
        """Grade a result. Return None if the judge's run was cut short."""
        if case.error or not self._judge:
            return self.known(case)
        run_id = self._id_of(question := self._question(case))
        async with self._locks.setdefault(run_id, asyncio.Lock()):  # Two rows may be the same.
            if grade := self.known(case):
                return grade
            run = await finish(await self._start(self._judge, run_id, question))
        if run.status == "completed":
            return self._verdict(run)
        if run.status in ("interrupted", "cancelled") or run.outcome.code is Code.BUDGET_SPENT:
            return None
        why = run.outcome.error or "it waits for an answer"
        raise WorkshopError(f"the judge {run.agent} gave no verdict: {why}", code=run.outcome.code)

    def _question(self, case: Case) -> dict[str, object]:
        given = case.input(), case.result, self.expected(case.cells)
        return {name: value for name, value in zip(_GIVEN, given, strict=True) if value is not None}

    def _id_of(self, question: Mapping[str, object]) -> str:
        """One question has one run, so a result that stays the same keeps its verdict."""
        assert self._judge
        asked = json.dumps(question, sort_keys=True)
        shared = new_run.run_id(to_json([self._judge.agent.source, self._options.model, asked]))
        run = self._project.journal.with_id(shared)
        if run and run.batch != self._batch and not self._is_current(run):
            return new_run.run_id(f"{self._batch}/{shared}")  # Another batch's run must stay.
        return shared

    def _is_current(self, run: RunRecord) -> bool:
        return run.status == "completed" and not changed_files(self._project, run)

    async def _start(
        self, judge: new_run.LoadedAgent, run_id: str, question: Mapping[str, object]
    ) -> LocalRun:
        project, options, declared = self._project, self._options, judge.agent.args
        if (earlier := project.journal.with_id(run_id)) and earlier.status != "running":
            await maintenance.delete(project, [earlier])
        args: dict[str, object] = {
            name: cell_text(value) for name, value in question.items() if name in (declared or ())
        }
        opening = Opening("" if args else to_json(question))
        initial = InitialInput.of(opening, project.config.limits.text_bytes, False, Decoder(None))
        start = Start(judge.agent.stem, args=args)
        new = await new_run.started(project, start, options, initial, judge, run_id)
        new.record.batch = new.record.parent = self._batch
        new.record.settings.baseline = Baseline(run_id) if self._is_private else None
        run = await new_run.create(project, new, options, initial)
        if not isinstance(run, LocalRun):
            raise WorkshopError("another process is judging the same rows; wait for it to end")
        return run

    def _verdict(self, run: RunRecord) -> Grade:
        text, verdict = run.outcome.result or run.outcome.last_reply or "nothing", None
        with contextlib.suppress(ValueError, RecursionError):
            verdict = json.loads(text)
        if not (isinstance(verdict, dict) and isinstance(verdict.get("pass"), bool)):
            self._project.journal.forget(run)  # Another try may do better.
            raise WorkshopError(
                f"the judge {run.agent} must return {_VERDICT}, and it gave {one_line(text, 100)}"
            )
        self._is_proven = True
        return Grade(verdict["pass"], cell_text(verdict.get("reason")) or None)
