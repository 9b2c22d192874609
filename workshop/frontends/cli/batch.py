"""The commands `batch` and `compare`, and the line that shows how far they have got."""

import os
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import to_builtins

from workshop.api import CompareFlags, RowFlags, Workshop
from workshop.config import permission_rules
from workshop.engine import Engine
from workshop.engine.service import StopSignals
from workshop.events import Wait
from workshop.frontends.cli import console, stdin
from workshop.frontends.cli.console import complain, json_text, tell, with_workshop
from workshop.frontends.cli.flags import ARGS, RUN_PARAMETERS, CliFlags
from workshop.types.errors import Code, Remedy
from workshop.types.options import Options, Resume
from workshop.types.records import Progress, RowNotice, RunRecord
from workshop.types.results import BatchResult
from workshop.util.files import known_encoding, shortened
from workshop.util.text import one_line
from workshop.views import batches

if TYPE_CHECKING:
    from workshop.batches import Batch

_MOST_NOTICES = 20  # The output has every error.
_LOG_SECONDS = 30  # between lines of progress, where stderr is not a terminal
_BAR_WIDTH = 20
# These flags mean for each row what they mean for one run.
_SHARED_FLAGS = RowFlags.__annotations__.keys()
_JOBS = click.option("-j", "--jobs", type=int, metavar="N", help="How many rows run at once (8).")
_QUIET = click.option("--quiet", is_flag=True, help="Show no progress.")
_EXPECTED = click.option(
    "--expected", metavar="COLUMN", help="Score each result against this column, or COLUMN=FIELD."
)
_JUDGE = click.option(
    "--judge",
    metavar="AGENT",
    shell_complete=console.agents,
    help="Score each result with this agent, which returns {pass, reason}.",
)


@click.command("batch")
@click.argument("agent", shell_complete=console.agents)
@click.argument("rows", type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, dir_okay=False),
    help="The .csv, .tsv, .xlsx or .jsonl file for the results.",
)
@click.option("--text", metavar="COLUMN", help="The column that is the message.")
@click.option("--sheet", metavar="NAME", help="The workbook's sheet that has the rows.")
@ARGS
@_EXPECTED
@_JUDGE
@_JOBS
@click.option("--retry-failed", is_flag=True, help="Try the rows that have failed again.")
@click.option("--max-failures", type=int, metavar="N", help="Stop when this many rows have failed.")
@click.option("-n", "--name", metavar="NAME", help="Name the batch.")
@_QUIET
@click.option("--json", "as_json", is_flag=True, help="Write progress as lines of JSON.")
def batch_command(agent: str, rows: Path, quiet: bool, as_json: bool, **given: Any) -> int:
    """Run an agent on each row of a table. Repeat the command to resume.

    ROWS is .xlsx, CSV, TSV, JSON Lines, plain lines, a folder of files, or - for stdin. Columns
    fill the agent's args of the same name.
    """

    async def work(shop: Workshop) -> int:
        source = Path("/dev/stdin") if str(rows) == "-" else rows
        batch = await shop.open_batch(agent, source, **given)
        flags = CliFlags(quiet=quiet, as_json=as_json, reload=given["reload"])
        return await _show(shop.engine, batch, flags)

    return with_workshop(work)


batch_command.params += [flag for flag in RUN_PARAMETERS if flag.name in _SHARED_FLAGS]


@click.command("compare")
@click.argument(
    "baselines", metavar="BATCH|RUN...", nargs=-1, required=True, shell_complete=console.runs
)
@click.option(
    "--agent", metavar="AGENT", shell_complete=console.agents, help="Try this agent instead."
)
@_EXPECTED
@_JUDGE
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Write the report as an .html page, or as a .csv, .tsv, .xlsx or .jsonl table.",
)
@_JOBS
@_QUIET
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def compare_command(baselines: tuple[str, ...], quiet: bool, as_json: bool, **given: Any) -> int:
    """See whether an edit or another model does better on recorded work.

    It has no side effects, and rounds that are unchanged cost nothing. The exit status is 1 if the
    score fell. Repeat the command to resume it.
    """
    from workshop.views import comparison

    async def work(shop: Workshop) -> int:
        line = _ProgressLine(quiet)
        StopSignals(shop.engine, line.tell)
        try:
            found = await shop.compare(*baselines, on_progress=line, **given)
        finally:
            line.clear()
        print(json_text(to_builtins(found)) if as_json else "\n".join(comparison.lines(found)))
        return found.exit_code

    return with_workshop(work)


compare_command.params += [
    flag for flag in RUN_PARAMETERS if flag.name in CompareFlags.__annotations__.keys() - {"output"}
]


async def resume_batch(engine: Engine, launch: Resume, flags: CliFlags) -> int:
    from workshop.batches import open_batch

    given = {name: getattr(flags, name) for name in _SHARED_FLAGS}
    allowed = CliFlags(quiet=flags.quiet, as_json=flags.as_json, no_stdin=flags.no_stdin, **given)
    if flags != allowed:
        raise click.UsageError(
            f"{launch.run} is a batch, which takes no TEXT, and only the flags that `workshop "
            "batch` shares with `workshop run`"
        )
    permission_rules.parse(flags.allow)
    given["encoding"] = known_encoding(flags.encoding)
    opened = await open_batch(engine, launch, Options(**given))
    return await _show(engine, opened, flags)


async def _show(engine: Engine, batch: "Batch", flags: CliFlags) -> int:
    """Run the batch to its end, and return the exit status."""
    line = _ProgressLine(flags.quiet or flags.as_json)
    StopSignals(engine, line.tell, batch.cancel)
    if flags.as_json:
        result = await batch.finish(_JsonProgress())
        print(json_text({"kind": "batch_finished", **to_builtins(result, enc_hook=str)}))
        return result.exit_code
    try:
        result = await batch.finish(line, line.ask if stdin.can_be_asked() else None)
    finally:
        line.clear()
    if result.waits:
        # Whoever was asked has the question in front of them, and has left its line unended.
        tell("" if line.has_asked else batches.stale_question(result.waits[0]))
    _sum_up(engine, result, batch.record, flags)
    return result.exit_code


class _JsonProgress:
    def __init__(self) -> None:
        self._last: object = None

    def __call__(self, progress: Progress) -> None:
        if progress.counts != self._last or progress.notices or progress.warnings:
            print(json_text({"kind": "batch_progress", **to_builtins(progress)}), flush=True)
        self._last = progress.counts


class _ProgressLine:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._is_drawn = not quiet and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._logged, self._told = time.monotonic(), set[RowNotice]()
        self.has_asked = False

    def __call__(self, progress: Progress) -> None:
        for warning in progress.warnings:
            self.tell(f"warning: {warning}{progress.shell.get(warning, '')}")
        for notice in progress.notices:
            self._report(notice)
        if self._is_drawn:
            self._draw(_fitted(progress, shutil.get_terminal_size().columns - 1))
        elif not self._quiet and time.monotonic() - self._logged > _LOG_SECONDS:
            tell(" · ".join(batches.progress_parts(progress)))
            self._logged = time.monotonic()

    def tell(self, message: str) -> None:
        self.clear()
        tell(message)

    async def ask(self, question: Wait) -> str | None:
        self.tell(batches.stale_question(question))
        self.has_asked = True
        return await stdin.choose(question)

    def clear(self) -> None:
        if self._is_drawn:
            self._draw("")

    def _draw(self, text: str) -> None:
        try:
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        except OSError:  # The terminal has gone.
            self._is_drawn = False

    def _report(self, notice: RowNotice) -> None:
        # A row that waits is met again when a `redo` reloads the batch.
        if notice in self._told or len(self._told) > _MOST_NOTICES:
            return
        self._told.add(notice)
        if len(self._told) <= _MOST_NOTICES:
            run = f" (run {notice.run})" if notice.run else ""
            if notice.run and notice.is_waiting:
                run = f" ({Remedy('answer', notice.run).command})" if notice.asks else ""
            self.tell(f"{notice.place}: {one_line(notice.message, 300)}{run}")
        else:
            self.tell("the rest are only in the output, under `error`")


def _fitted(progress: Progress, width: int) -> str:
    counts, parts = progress.counts, batches.progress_parts(progress)
    while len(parts) > 1 and len(" · ".join(parts)) > width:
        parts.pop()
    text = " · ".join(parts)
    bar = _BAR_WIDTH if width >= 100 else _BAR_WIDTH // 2
    if len(text) + bar >= width:
        return text[:width]
    filled = bar * (counts.rows - counts.left) // counts.rows
    return f"{'█' * filled}{'░' * (bar - filled)} {text}"


def _sum_up(engine: Engine, result: BatchResult, batch: RunRecord, flags: CliFlags) -> None:
    if flags.quiet and result.status == "completed":
        return
    label, counts, output = batch.label, result.counts, shortened(result.output, Path.cwd())
    is_stopped = bool(counts.left) or result.code not in (None, Code.ROWS_FAILED)
    if result.error and is_stopped:
        complain(result.error + batch.outcome.shell)
    figures = f"{batches.counts_text(counts)}, {batches.spent_text(result.usage)}"
    tell(f"batch {label} {'stopped' if is_stopped else result.status}: {figures}, in {output}")
    if result.waits:
        return tell(batches.how_to_answer(batch))
    if result.remedy and result.remedy.budget:
        tell(f"to resume: {result.remedy.command}")
    elif is_stopped:
        remedy = result.remedy or Remedy("resume", label)
        without = " without --reload" if flags.reload else ""  # Another would begin anew.
        tell(f"to resume, repeat the command{without}, or: {remedy.command}")
    elif counts.failed and engine.rows(batch, status="failed", skip=0, limit=1):
        tell("to try the failed rows again, repeat the command with --retry-failed")
    elif counts.failed:  # These could not start, or met a limit, and would do so again.
        tell("the output's `error` says what to change for each failed row")
    if counts.waiting:
        listing = f"workshop runs --batch {result.id} --status waiting"
        tell(f"once the waiting rows can continue, repeat the command; to list them: {listing}")
