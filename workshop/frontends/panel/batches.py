"""These routes start batches and comparisons, show how they stand, and resume them."""

import asyncio
import contextlib
import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from msgspec import Meta, field
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from workshop.batches import recount, tables
from workshop.batches.compare import saved_comparison
from workshop.batches.ledger import saved_grades
from workshop.batches.scores import UNSCORED, Grade
from workshop.engine import Engine
from workshop.frontends.http import Body, JsonReply, Key, Upload, as_download, number_in
from workshop.frontends.intake import as_files
from workshop.frontends.panel import remedies
from workshop.frontends.panel.feed import asking
from workshop.frontends.panel.routes import Routes
from workshop.frontends.panel.sources import Sources
from workshop.types.errors import Code, WorkshopError
from workshop.types.messages import Json
from workshop.types.options import BatchStart, CompareStart, Options, Resume
from workshop.types.records import BatchState, Progress, RunRecord
from workshop.types.results import Comparison
from workshop.types.spending import typed_budget
from workshop.util.files import known_encoding, write_atomically
from workshop.util.text import counted, one_line, to_json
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
_FILTERS = ("completed", "wrong", "failed", "waiting")
_recounting = asyncio.Lock()

_MOST_BASELINES = 20  # batches, and as many single runs


class TableBody(Body):
    agent: str
    table: Upload
    sheet: str | None = None
    encoding: str | None = None


class BatchBody(TableBody, kw_only=True):
    key: Key
    text: str | None = None  # the column that is the message
    expected: str | None = None
    judge: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    jobs: Annotated[int, Meta(ge=1)] | None = None
    budget: str = ""


class TableRoutes(Routes):
    def routes(self) -> list[Route]:
        return [
            Route("/tables", self.preview, methods=["POST"]),
            Route("/batches", self.start, methods=["POST"]),
        ]

    async def preview(self, request: Request) -> Response:
        body = await TableBody.of(request, self._limit)
        agent = await asyncio.to_thread(self._offered.find(body.agent).load)
        with as_files([body.table]) as (path,):
            return JsonReply(
                await asyncio.to_thread(_preview, Path(path), list(agent.args or {}), body)
            )

    async def start(self, request: Request) -> Response:
        body = await BatchBody.of(request, self._limit)
        return JsonReply({"id": await self._once.do(body.key, lambda: self._start(body))})

    async def _start(self, body: BatchBody) -> str:
        """Start the batch, and return its id.

        The table is kept, since each retry reads it. The request's key names the output file, so a
        repeated request finds the same batch.
        """
        engine = self._engine
        agent = self._offered.find(body.agent)  # A batch would take a path too.
        limit = typed_budget(body.budget) if body.budget.strip() else None
        folder = engine.config.data / "batches" / hashlib.sha256(body.key.encode()).hexdigest()[:16]
        rows, is_new = folder / body.table.name, not folder.exists()
        output = folder / f"{rows.stem[:60]}-results{_OUTPUTS.get(rows.suffix.lower(), '.csv')}"
        start = BatchStart(
            agent.name,
            rows,
            output,
            body.text,
            body.args,
            jobs=body.jobs,
            sheet=body.sheet,
            expected=body.expected,
            judge=body.judge and self._offered.find(body.judge).name,
        )
        encoding = known_encoding(body.encoding)
        options = Options(body.model, body.roles, budget=limit, encoding=encoding, park=True)
        try:
            _keep(body.table, folder)
            return (await engine.detach_batch(start, options)).id
        except WorkshopError as error:
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
            message = error.message.replace(f"{folder}/", "")
            raise WorkshopError(message, code=error.code) from None


def _keep(table: Upload, folder: Path) -> None:
    try:
        if table.name in (".", ".."):
            raise WorkshopError(f"a table can't be named {table.name}")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(folder / table.name, table.data, 0o600)
    except OSError as error:
        raise WorkshopError(f"can't keep {table.name}: {error.strerror}") from None


def _preview(path: Path, args: list[str], body: TableBody) -> Json:
    """Describe a table. All of it is read, so that a fault in its last line shows at once."""
    wanted, encoding = ["text", *args], known_encoding(body.encoding)
    with tables.open_table(
        path, wanted, has_columns=False, encoding=encoding, sheet=body.sheet, may_ask=True
    ) as table:
        sample = [row.cells for row in islice(table.rows, _SAMPLE_ROWS)]
        count = len(sample) + sum(1 for _ in table.rows)
    if not count:
        raise WorkshopError(f"{path} has no rows; a table's first line is its header")
    columns = list(dict.fromkeys(name for cells in sample for name in cells))[:_MOST_COLUMNS]
    keys = set(map(tables.column_key, columns))
    return {
        "size": counted(count, "row"),
        "columns": columns,
        "sheets": table.sheets,
        "warnings": [
            warning.replace(f"{path.parent}/", "") for warning in (*table.guesses, *table.warnings)
        ],
        "filled": [name for name in args if tables.column_key(name) in keys],
        "sample": [[_cell(cells.get(name, "")) for name in columns] for cells in sample],
    }


def _cell(value: object) -> str:
    return one_line(value if isinstance(value, str) else to_json(value))


class ResumeBatchBody(Body):
    reload: bool = False
    renews_budget: bool = False
    model: str | None = None


class BatchRoutes(Routes):
    def routes(self) -> list[Route]:
        return [
            Route("/batches/{batch}", self.describe),
            Route("/batches/{batch}/rows", self.rows),
            Route("/batches/{batch}/output", self.output),
            Route("/batches/{batch}/resume", self.resume, methods=["POST"]),
        ]

    async def describe(self, request: Request) -> Response:
        problems = await recounted(self._engine, self._batch(request)[0])
        batch, state = self._batch(request)
        outcome, grades = batch.outcome, saved_grades(self._engine.home, batch)
        is_stopped = outcome.code is not Code.ROWS_FAILED or state.counts.left
        sources = Sources(self._engine, batch)
        more = {
            "progress": _progress_of(batch),
            "wrong": sum(not grade.passed for grade in grades.values()),
            "is_comparison": bool(batch.settings.baseline),
            "error": (outcome.error or "") if is_stopped else "",
            "warnings": [*problems, *(state.progress.warnings if state.progress else ())],
            "ways": remedies.of_batch(self._engine, batch),
            "asking": asking(outcome.waits),
            "editable": sources.cited_in(""),
            "sources": sources.files,
            "has_output": os.path.isfile(state.output),
        }
        return JsonReply(listing.summary(batch) | more)

    async def rows(self, request: Request) -> Response:
        """List a page of rows, from page 1, which also has those that failed before they ran."""
        batch, state = self._batch(request)
        status, page = request.query_params.get("status") or None, number_in(request, "page") or 1
        if status not in (None, *_FILTERS):
            raise WorkshopError(f"status must be one of: {', '.join(_FILTERS)}")
        skip, counts = (page - 1) * _PAGE_ROWS, state.counts
        grades = saved_grades(self._engine.home, batch)
        if status == "wrong":
            wrong = [run for run, grade in grades.items() if not grade.passed]
            runs, known = list(self._runs(wrong[skip : skip + _PAGE_ROWS + 1])), len(wrong)
        else:
            runs = self._engine.rows(batch, status=status, skip=skip, limit=_PAGE_ROWS + 1)
            known = getattr(counts, status) if status else counts.rows - counts.left
        rows = list(_unstarted(state)) if page == 1 and status in (None, "failed") else []
        rows += (_row(run, grades.get(run.id, UNSCORED)) for run in runs[:_PAGE_ROWS])
        # The counts are saved once a second, so the page itself says whether another follows.
        pages = max(math.ceil(known / _PAGE_ROWS), page + 1) if len(runs) > _PAGE_ROWS else page
        return JsonReply({"rows": rows, "page": page, "pages": pages})

    async def output(self, request: Request) -> Response:
        await recounted(self._engine, self._batch(request)[0])
        path = Path(self._batch(request)[1].output)
        try:
            file = path.open("rb")
        except OSError as error:
            raise WorkshopError(f"can't read {path}: {error.strerror}") from None
        return StreamingResponse(_pieces(file), headers=as_download(path.name))

    async def resume(self, request: Request) -> Response:
        body, (batch, _) = await ResumeBatchBody.of(request, self._limit), self._batch(request)
        budget = batch.remedy.budget if body.renews_budget and batch.remedy else None
        # A row's approval waits in the inbox, since a page can't allow anything ahead.
        options = Options(body.model, budget=budget, reload=body.reload, park=True)
        try:
            await self._engine.detach_batch(Resume(batch.id), options)
        except WorkshopError as error:
            if error.code is not Code.RUN_IS_LIVE:
                raise
        return JsonReply({"id": batch.id})

    def _runs(self, ids: list[str]) -> Iterator[RunRecord]:
        for run in ids:
            with contextlib.suppress(WorkshopError):  # Someone may have forgotten it.
                yield self._engine.find(run)

    def _batch(self, request: Request) -> tuple[RunRecord, BatchState]:
        batch = self._engine.find(request.path_params["batch"])
        if not batch.settings.batch:
            raise WorkshopError(f"{batch.label} is a run, and not a batch")
        return batch, batch.settings.batch


async def recounted(engine: Engine, batch: RunRecord) -> list[str]:
    """Have a batch take in the rows that have ended without it, or else list why it can't."""
    try:
        async with _recounting:  # A second request must not find the batch running.
            await recount(engine, engine.find(batch.id))
    except WorkshopError as error:
        if error.code is not Code.RUN_IS_LIVE:
            return [f"A row has changed since the counts and the output were written: {error}"]
    return []


def _progress_of(batch: RunRecord) -> list[str]:
    state = batch.batch_state
    if batch.status != "running":
        return [batches.counts_text(state.counts), batches.spent_text(batch.spent)]
    saved = state.progress or Progress(state.counts, 0, batch.spent)
    return batches.progress_parts(replace(saved, counts=state.counts, spent=batch.spent))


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


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    """Stream a file without a Content-Length, since it may still be growing."""
    with file:
        while piece := file.read(2**16):
            yield piece


class CompareBody(Body):
    baseline: str
    model: str | None = None
    expected: str | None = None
    judge: str | None = None
    budget: str = ""


class ComparisonRoutes(Routes):
    def routes(self) -> list[Route]:
        return [
            Route("/baselines", self.baselines),
            Route("/comparisons", self.start, methods=["POST"]),
            Route("/comparisons/{comparison}", self.describe),
            Route("/comparisons/{comparison}/page", self.page),
        ]

    async def baselines(self, request: Request) -> Response:
        """List an agent's recorded work, batches first. A `run` leads the list of its own agent."""
        engine, query = self._engine, request.query_params
        chosen = [engine.find(query["run"])] if "run" in query else []
        agent = chosen[0].agent if chosen else self._offered.find(query.get("agent", "")).name
        folder = chosen[0].workspace if chosen else str(engine.config.workspace)
        tables = [
            batch
            for batch in engine.batches()
            if (batch.agent, batch.workspace) == (agent, folder)
            and not batch.settings.baseline
            and batch.status != "running"
        ]
        runs = engine.runs(agent=agent, workspace=folder, status="completed", limit=_MOST_BASELINES)
        listed = {run.id: run for run in (*chosen, *tables[:_MOST_BASELINES], *runs)}
        return JsonReply({"agent": agent, "baselines": list(map(_baseline, listed.values()))})

    async def start(self, request: Request) -> Response:
        """Start it in a process of its own. A repeated request pays for nothing twice."""
        body = await CompareBody.of(request, self._limit)
        judge = body.judge and self._offered.find(body.judge).name  # It would take a path too.
        start = CompareStart((body.baseline,), expected=body.expected, judge=judge)
        budget = typed_budget(body.budget) if body.budget.strip() else None
        started = await self._engine.detach_batch(start, Options(body.model, budget=budget))
        return JsonReply({"id": started.id})

    async def describe(self, request: Request) -> Response:
        record, found = await self._comparison(request)
        assert record.settings.baseline
        html = await asyncio.to_thread("".join, comparison.html(found)) if found else None
        more = {
            "progress": _progress_of(record),
            "error": record.outcome.error or "",
            "baseline": self._link(record.settings.baseline.run),
            "html": html,
        }
        return JsonReply(listing.summary(record) | more)

    async def page(self, request: Request) -> Response:
        record, found = await self._comparison(request)
        if not found:
            raise WorkshopError(f"comparison {record.label} has not finished, so it has no report")
        page = await asyncio.to_thread(comparison.whole_page, found)
        return Response(page, headers=as_download(f"{record.agent}-comparison.html"))

    async def _comparison(self, request: Request) -> tuple[RunRecord, Comparison | None]:
        record = self._engine.find(request.path_params["comparison"])
        if not (record.is_batch and record.settings.baseline):
            raise WorkshopError(f"{record.label} is not a comparison")
        return record, await asyncio.to_thread(saved_comparison, self._engine, record)

    def _link(self, baseline: str) -> Json | None:
        try:
            record = self._engine.find(baseline)
        except WorkshopError:  # It has been forgotten, and the report still stands.
            return None
        return {"id": record.id, "kind": "batch" if record.is_batch else "run"}


def _baseline(run: RunRecord) -> Json:
    state = run.settings.batch
    standing = batches.counts_text(state.counts) if state else "one run"
    return listing.summary(run) | {"standing": standing, "expected": state and state.expected}
