"""What a caller is told of work that has ended: a result, or a comparison."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from workshop.events import RunFinished, Status, Wait
from workshop.types.errors import COMPLETED, FAILED, Code, Remedy, WorkshopError
from workshop.types.records import Counts, RunRecord
from workshop.types.spending import Spending

RowChange = Literal["broken", "fixed", "diverged", "changed", "same"]
NOISE = 0.05  # A difference that chance gives more often than this is taken for noise.


class Usage(Spending, frozen=True):
    """The tokens and dollars of a whole run."""


class Result(Struct, frozen=True):
    id: str
    status: Status
    text: str  # what --quiet prints: the agent's result, or else its last reply
    value: Any  # the table, number or boolean that the agent returned, or else `text`
    usage: Usage
    output: Path | None = None  # the file that the agent declares as its output
    error: str | None = None
    code: Code | None = None
    remedy: Remedy | None = None  # how to resume, if the run can
    waits: tuple[Wait, ...] = ()  # of a run that is waiting

    @classmethod
    def of(cls, record: RunRecord, finished: RunFinished) -> "Result":
        output = record.settings.output if finished.status == "completed" else None
        output = finished.output or output
        return cls(
            record.id,
            finished.status,
            finished.text,
            finished.text if finished.value is None else finished.value,
            Usage(*astuple(record.spent)),
            Path(output) if output else None,
            finished.error,
            finished.code,
            finished.remedy,
            finished.waits,
        )


class BatchResult(Struct, frozen=True):
    id: str
    status: Status
    counts: Counts
    usage: Usage
    output: Path
    exit_code: int
    error: str | None = None
    code: Code | None = None
    remedy: Remedy | None = None
    waits: tuple[Wait, ...] = ()  # its one question, if rows have stale calls
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, batch: RunRecord) -> "BatchResult":
        state, outcome = batch.batch_state, batch.outcome
        return cls(
            batch.id,
            batch.status,
            state.counts,
            Usage(*astuple(batch.spent)),
            Path(state.output),
            outcome.exit_code or 0,
            outcome.error,
            outcome.code,
            batch.remedy,
            outcome.waits,
            state.progress.warnings if state.progress else (),
        )


class RunFailed(WorkshopError):
    """A run was recorded and then failed. `result` says why, and how to resume."""

    exit_code = FAILED

    def __init__(self, result: Result) -> None:
        super().__init__(result.error or "the run failed", code=result.code, remedy=result.remedy)
        self.result = result

    def __reduce__(self) -> tuple[type["RunFailed"], tuple[Result]]:
        return RunFailed, (self.result,)  # so that it can cross from a worker process


class Side(Struct):
    """One row, before or after."""

    run: str | None
    result: Any = None
    error: str | None = None
    passed: bool | None = None  # None if nothing scores it
    reason: str | None = None  # the judge's


class ComparedRow(Struct):
    place: str
    input: str  # cut, if it is long
    expected: Any
    change: RowChange
    before: Side
    after: Side


class Totals(Struct):
    """All rows on one side. The cost and time are those of its rounds, reused or not."""

    agent: str = ""
    models: list[str] = []
    passed: int | None = None
    total: int = 0
    failed: int = 0  # These gave no result, and so are counted apart from the wrong ones.
    spent: Spending = Spending()
    seconds: float = 0


class Comparison(Struct):
    id: str
    before: Totals = field(default_factory=Totals)
    after: Totals = field(default_factory=Totals)
    fixed: int = 0
    broken: int = 0
    changed: int = 0  # rows whose result differs, the fixed and the broken among them
    diverged: int = 0
    p_value: float | None = None  # of the sign test, if there is a score
    paid: Spending = Spending()  # by this command, for its judge too
    reused_rounds: int = 0
    new_rounds: int = 0
    live_reads: int = 0
    has_later_turns: bool = False  # Their messages answered the old replies.
    warnings: list[str] = []
    rows: list[ComparedRow] = []

    @property
    def has_fallen(self) -> bool:
        return self.broken > self.fixed

    @property
    def exit_code(self) -> int:
        return FAILED if self.has_fallen else COMPLETED


def sign_test(fixed: int, broken: int) -> float:
    """Return how often a fair coin would split that many rows at least as unevenly."""
    count, ways, tail = fixed + broken, 1, 1
    for fewer in range(min(fixed, broken)):
        ways = ways * (count - fewer) // (fewer + 1)
        tail += ways
    return min(1.0, 2 * tail / (1 << count))
