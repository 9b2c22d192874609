"""These routes start batches and comparisons, show how they stand, and resume them."""

import asyncio
import contextlib
import math
import os
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from msgspec import Meta
from msgspec.structs import replace
from starlette.responses import Response, StreamingResponse

from workshop.batches import recount, tables
from workshop.batches.compare import saved_comparison
from workshop.batches.ledger import saved_grades
from workshop.batches.scores import UNSCORED, Grade
from workshop.engine import Engine
from workshop.frontends.intake import Upload, as_files
from workshop.frontends.panel import remedies
from workshop.frontends.panel.feed import asking
from workshop.frontends.panel.routes import Key, Panel, Routes, as_download
from workshop.frontends.panel.sources import Sources
from workshop.types.errors import Code, WorkshopError, ignoring
from workshop.types.messages import Json
from workshop.types.options import BatchStart, CompareStart, Options, Resume
from workshop.types.records import BatchState, Progress, RunRecord
from workshop.types.spending import Budget, typed_budget
from workshop.util.files import known_encoding, sha256, write_atomically
from workshop.util.text import counted, one_line
from workshop.views import batches, comparison, listing, waiting

_SAMPLE_ROWS = 3
_MOST_COLUMNS = 100
_OUTPUTS = {
    ".xlsx": ".xlsx",
    ".xlsm": ".xlsx",
    ".tsv": ".tsv",
    ".tab": ".tsv",
    ".jsonl": ".jsonl",
    ".ndjson": ".jsonl",
}
_PAGE_ROWS = 50
_MOST_BASELINES = 20  # batches, and as many single runs

_recounting = asyncio.Lock()
routes = Routes()


@routes.post("/tables")
async def preview(
    panel: Panel, agent: str, table: Upload, sheet: str | None = None, encoding: str | None = None
) -> Json:
    args = (await asyncio.to_thread(panel.offered.find(agent).load)).args or {}
    with as_files([table]) as (path,):
        return await asyncio.to_thread(_preview, Path(path), list(args), sheet, encoding)


def _preview(path: Path, args: list[str], sheet: str | None, encoding: str | None) -> Json:
    """Describe a table. All of it is read, so that a fault in its last line shows at once."""
    wanted, encoding = ["text", *args], known_encoding(encoding)
    with tables.open_table(
        path, wanted, has_columns=False, encoding=encoding, sheet=sheet, may_ask=True
    ) as table:
        sample = [row.cells for row in islice(table.rows, _SAMPLE_ROWS)]
        count = len(sample) + sum(1 for _ in table.rows)
    if not count:
        raise WorkshopError(f"{path} has no rows; a table's first line is its header")
    columns = list(dict.fromkeys(name for cells in sample for name in cells))[:_MOST_COLUMNS]
    keys, warnings = set(map(tables.column_key, columns)), (*table.guesses, *table.warnings)
    return {
        "size": counted(count, "row"),
        "columns": columns,
        "sheets": table.sheets,
        "warnings": [warning.replace(f"{path.parent}/", "") for warning in warnings],
        "filled": [name for name in args if tables.column_key(name) in keys],
        "sample": [
            [one_line(tables.cell_text(cells.get(name))) for name in columns] for cells in sample
        ],
    }


@routes.post("/batches", once=True)
async def start(
    panel: Panel,
    key: Key,
    agent: str,
    table: Upload,
    sheet: str | None = None,
    encoding: str | None = None,
    text: str | None = None,  # the column that is the message
    expected: str | None = None,
    judge: str | None = None,
    args: Json = {},
    model: str | None = None,
    roles: dict[str, str] = {},
    jobs: Annotated[int, Meta(ge=1)] | None = None,
    budget: str = "",
) -> Json:
    """The table is kept, since each retry reads it. The key names the batch, by its output file."""
    # A batch would take a path too.
    agent, judge = panel.offered.find(agent).name, judge and panel.offered.find(judge).name
    encoding = known_encoding(encoding)
    options = Options(model, roles, budget=_budget(budget), encoding=encoding, park=True)
    folder = panel.engine.config.data / "batches" / sha256(key)[:16]
    rows, is_new = folder / table.name, not folder.exists()
    output = folder / f"{rows.stem[:60]}-results{_OUTPUTS.get(rows.suffix.lower(), '.csv')}"
    launch = BatchStart(
        agent, rows, output, text, args, jobs=jobs, sheet=sheet, expected=expected, judge=judge
    )
    try:
        _keep(table, folder)
        return {"id": (await panel.engine.detach_batch(launch, options)).id}
    except WorkshopError as error:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise WorkshopError(error.message.replace(f"{folder}/", ""), code=error.code) from None


def _budget(typed: str) -> Budget | None:
    return typed_budget(typed) if typed.strip() else None


def _keep(table: Upload, folder: Path) -> None:
    if table.name in (".", ".."):
        raise WorkshopError(f"a table can't be named {table.name}")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(folder / table.name, table.data, 0o600)
    except OSError as error:
        raise WorkshopError(f"can't keep {table.name}: {error.strerror}") from None


@routes.get("/batches/{batch}")
async def describe(panel: Panel, batch: RunRecord) -> Json:
    """Describe a batch, or a comparison, which is a batch with a `baseline`."""
    engine = panel.engine
    problems = await recounted(engine, _require_batch(batch).id)
    batch = engine.find(batch.id)
    state, outcome, sources = batch.batch_state, batch.outcome, Sources(engine, batch)
    is_stopped = outcome.code is not Code.ROWS_FAILED or state.counts.left
    if batch.status == "running":
        saved = state.progress or Progress(state.counts, 0, batch.spent)
        progress = batches.progress_parts(replace(saved, counts=state.counts, spent=batch.spent))
    else:
        progress = [batches.counts_text(state.counts), batches.spent_text(batch.spent)]
    compared = batch.settings.baseline
    return listing.summary(batch) | {
        "progress": progress,
        "wrong": sum(not grade.passed for grade in saved_grades(engine.home, batch).values()),
        "is_comparison": bool(compared),
        "baseline": compared and next(map(listing.summary, _found(engine, [compared.run])), None),
        "error": (outcome.error or "") if is_stopped else "",
        "warnings": [*problems, *(state.progress.warnings if state.progress else ())],
        "ways": remedies.of_batch(engine, batch),
        "asking": asking(outcome.waits),
        "editable": sources.cited_in(""),
        "sources": sources.files,
        "has_output": os.path.isfile(state.output),
    }


@routes.get("/batches/{batch}/rows")
async def rows(
    panel: Panel,
    batch: RunRecord,
    status: Literal["", "completed", "wrong", "failed", "waiting"] = "",
    page: Annotated[int, Meta(ge=1, lt=10**9)] = 1,
) -> Json:
    """List a page of rows. The first also has those that failed before they ran."""
    engine, state, skip = panel.engine, _require_batch(batch).batch_state, (page - 1) * _PAGE_ROWS
    grades, counts = saved_grades(engine.home, batch), state.counts
    if status == "wrong":
        wrong = [run for run, grade in grades.items() if not grade.passed]
        runs, known = list(_found(engine, wrong[skip : skip + _PAGE_ROWS + 1])), len(wrong)
    else:
        runs = engine.rows(batch, status=status or None, skip=skip, limit=_PAGE_ROWS + 1)
        known = getattr(counts, status) if status else counts.rows - counts.left
    listed = list(_unstarted(state)) if page == 1 and status in ("", "failed") else []
    listed += (_row(run, grades.get(run.id, UNSCORED)) for run in runs[:_PAGE_ROWS])
    # The counts are saved once a second, so the page itself says whether another follows.
    pages = max(math.ceil(known / _PAGE_ROWS), page + 1) if len(runs) > _PAGE_ROWS else page
    return {"rows": listed, "page": page, "pages": pages}


def _row(run: RunRecord, grade: Grade) -> Json:
    outcome = run.outcome
    told = outcome.error or outcome.result or outcome.last_reply or ""
    return {
        "id": run.id,
        "title": run.title,
        "status": run.status,
        "told": waiting.gist(outcome.waits) if outcome.waits else _excerpt(told),
        "spent": batches.spent_text(run.spent) if run.tokens else "",
        "passed": grade.passed,
        "reason": _excerpt(grade.reason or ""),
    }


def _unstarted(state: BatchState) -> Iterator[Json]:
    for notice in state.progress.notices if state.progress else ():
        title, told = os.path.basename(notice.place), _excerpt(notice.message)
        yield {"id": None, "title": title, "status": "failed", "told": told, "spent": ""}


def _excerpt(text: str) -> str:
    return one_line(text[:2000], 300)


@routes.get("/batches/{batch}/output")
async def output(panel: Panel, batch: RunRecord) -> Response:
    await recounted(panel.engine, _require_batch(batch).id)
    path = Path(batch.batch_state.output)
    try:
        return StreamingResponse(_pieces(path.open("rb")), headers=as_download(path.name))
    except OSError as error:
        raise WorkshopError(f"can't read {path}: {error.strerror}") from None


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    """Stream a file without a Content-Length, since it may still be growing."""
    with file:
        while piece := file.read(2**16):
            yield piece


@routes.post("/batches/{batch}/resume")
async def resume(
    panel: Panel,
    batch: RunRecord,
    model: str | None = None,
    reload: bool = False,
    renews_budget: bool = False,
) -> Json:
    budget = batch.remedy.budget if renews_budget and batch.remedy else None
    # A row's approval waits in the inbox, since a page can't allow anything ahead.
    options = Options(model, budget=budget, reload=reload, park=True)
    with ignoring(Code.RUN_IS_LIVE):
        await panel.engine.detach_batch(Resume(_require_batch(batch).id), options)
    return {"id": batch.id}


async def recounted(engine: Engine, batch: str) -> list[str]:
    """Have a batch take in the rows that have ended without it, or else list why it can't."""
    try:
        async with _recounting:  # A second request must not find the batch running.
            await recount(engine, engine.find(batch))
    except WorkshopError as error:
        if error.code is not Code.RUN_IS_LIVE:
            return [f"A row has changed since the counts and the output were written: {error}"]
    return []


def _require_batch(record: RunRecord) -> RunRecord:
    if not record.is_batch:
        raise WorkshopError(f"{record.label} is a run, and not a batch")
    return record


def _found(engine: Engine, runs: list[str]) -> Iterator[RunRecord]:
    for run in runs:
        with contextlib.suppress(WorkshopError):  # Someone may have forgotten it.
            yield engine.find(run)


# Comparisons


@routes.get("/baselines")
async def baselines(panel: Panel, agent: str = "", run: str = "") -> Json:
    """List an agent's recorded work, batches first. A `run` leads the list of its own agent."""
    engine = panel.engine
    chosen = [engine.find(run)] if run else []
    agent = chosen[0].agent if chosen else panel.offered.find(agent).name
    folder = chosen[0].workspace if chosen else str(engine.config.workspace)
    finished = [
        batch
        for batch in engine.batches()
        if (batch.agent, batch.workspace) == (agent, folder)
        and not batch.settings.baseline
        and batch.status != "running"
    ]
    runs = engine.runs(agent=agent, workspace=folder, status="completed", limit=_MOST_BASELINES)
    listed = {record.id: record for record in (*chosen, *finished[:_MOST_BASELINES], *runs)}
    return {"agent": agent, "baselines": list(map(_baseline, listed.values()))}


def _baseline(run: RunRecord) -> Json:
    state = run.settings.batch
    standing = batches.counts_text(state.counts) if state else "one run"
    return listing.summary(run) | {"standing": standing, "expected": state and state.expected}


@routes.post("/comparisons")
async def compare(
    panel: Panel,
    baseline: str,
    model: str | None = None,
    expected: str | None = None,
    judge: str | None = None,
    budget: str = "",
) -> Json:
    """Start it in a process of its own. A repeated request pays for nothing twice."""
    judge = judge and panel.offered.find(judge).name  # It would take a path too.
    launch = CompareStart((baseline,), expected=expected, judge=judge)
    started = await panel.engine.detach_batch(launch, Options(model, budget=_budget(budget)))
    return {"id": started.id}


@routes.get("/comparisons/{batch}")
async def report(panel: Panel, batch: RunRecord) -> Json:
    found = await asyncio.to_thread(saved_comparison, panel.engine, _require_batch(batch))
    return {"html": found and await asyncio.to_thread("".join, comparison.html(found))}


@routes.get("/comparisons/{batch}/page")
async def report_page(panel: Panel, batch: RunRecord) -> Response:
    found = await asyncio.to_thread(saved_comparison, panel.engine, _require_batch(batch))
    if not found:
        raise WorkshopError(f"{batch.label} is no finished comparison, so it has no report")
    page = await asyncio.to_thread(comparison.whole_page, found)
    return Response(page, headers=as_download(f"{batch.agent}-comparison.html"))
