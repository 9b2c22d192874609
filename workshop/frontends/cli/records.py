"""The commands for recorded runs: list, read, replay, attach, cancel and forget."""

import contextlib
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

import click

from workshop.engine import Engine, RunLog
from workshop.events import Status
from workshop.frontends.cli import console
from workshop.frontends.cli.console import (
    json_option,
    json_text,
    print_lines,
    tell,
    with_engine,
    with_workshop,
)
from workshop.frontends.cli.flags import CliFlags, output_options
from workshop.frontends.cli.running import follow
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.files import write_atomically
from workshop.util.text import counted, printable

_MOST_ON_SCREEN = 100  # The latest come first, and would scroll out of sight.
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def _seconds(age: str) -> int:
    if found := re.fullmatch(r"\s*(\d{1,9})\s*([smhdwy])\s*", age.lower(), re.ASCII):
        return int(found[1]) * _UNITS[found[2]]
    raise click.BadParameter("give a number and a unit, as in 90m, 12h, 30d, 8w or 1y")


@click.command("runs")
@click.argument("words", nargs=-1)
@click.option("--agent", metavar="NAME", shell_complete=console.agents, help="Only this agent's.")
@click.option("--status", type=click.Choice(get_args(Status), case_sensitive=False))
@click.option("--here", is_flag=True, help="Only those that started in this folder.")
@click.option("--batch", metavar="BATCH", shell_complete=console.runs, help="List its rows.")
@click.option("--limit", type=click.IntRange(1, 2**31), metavar="N", help="Only the latest N.")
@json_option
def runs_command(
    words: tuple[str, ...],
    agent: str | None,
    status: str | None,
    here: bool,
    batch: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """List the runs and batches, or those in which all of WORDS were said."""
    from workshop.views import listing

    is_for_screen = sys.stdout.isatty() and not (as_json or limit)

    async def work(engine: Engine) -> list[RunRecord]:
        if batch and not (found := engine.find(batch)).is_batch:
            raise WorkshopError(f"{found.label} is a run, and not a batch; try: workshop show")
        return engine.runs(
            printable(" ".join(words)),
            workspace=str(engine.config.workspace) if here else None,
            agent=agent and printable(agent),
            status=status,
            batch=found.id if batch else None,
            with_batches=True,
            limit=_MOST_ON_SCREEN + 1 if is_for_screen else limit or -1,
        )

    runs = with_engine(work)
    if as_json:
        print_lines(_indented_array(listing.summary(run) for run in runs))
    elif runs:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        shown = runs[:_MOST_ON_SCREEN] if is_for_screen else runs
        print_lines(listing.table(shown, time.time(), width))
        if len(runs) > len(shown):
            tell(f"these are the latest {len(shown)}; for more, give --limit N or pipe the list")
    elif agent or status or here or batch:
        tell("there is no such run")
    else:
        tell("no run has all of those words" if words else "there are no runs yet")


@click.command("forget")
@click.argument("run", required=False, shell_complete=console.runs)
@click.option(
    "--older-than", type=_seconds, metavar="AGE", help="All that ended that long ago, as in 30d."
)
def forget_command(run: str | None, older_than: int | None) -> None:
    """Erase a run, or a batch with its rows, for good."""
    from workshop.engine import maintenance

    if (run is None) == (older_than is None):
        raise click.UsageError("give either RUN or --older-than AGE")

    async def work(engine: Engine) -> None:
        if run is not None:
            await maintenance.forget(engine.home, [record := engine.find(run)])
            what = "batch {} and its rows" if record.is_batch else "run {}"
            return tell(f"forgot {what.format(record.label)}")
        erased, kept = await maintenance.forget_older(engine.home, time.time() - (older_than or 0))
        for reason in kept:
            tell(f"kept {reason}")
        batches = sum(record.is_batch for record in erased)
        noun = "batch" if batches == 1 else "batches"
        also = f" and {batches:,} {noun}" if batches else ""
        tell(f"forgot {counted(len(erased) - batches, 'run')}{also}")

    with_engine(work)


@click.command("show")
@click.argument("run", shell_complete=console.runs)
@click.option("--prompts", "as_prompts", is_flag=True, help="Show what each round sent.")
@json_option
def show_command(run: str, as_prompts: bool, as_json: bool) -> None:
    """Show a run's transcript, or how a batch stands."""
    from workshop.views import listing, prompts
    from workshop.views.report import Report, header_lines, text_lines

    async def work(engine: Engine) -> tuple[Report, RunLog, Iterable[Json]] | None:
        record = engine.find(run)
        if record.is_batch and not as_prompts:
            _show_batch(engine, record, as_json)
            return None
        log = engine.log(record)
        sent = prompts.prompts(log.all_entries, engine.parent_logs(record)) if as_prompts else ()
        return Report.of(record, log, engine.store_folder(record)), log, sent

    if not (found := with_engine(work)):
        return
    report, log, sent = found
    if as_prompts and as_json:
        print_lines(_json_array(sent))
    elif as_prompts:
        print_lines(header_lines(report))
        print_lines(f"\n{prompts.as_text(prompt)}" for prompt in sent)
    elif as_json:
        details = {
            "store": str(report.store),
            "result": report.run.outcome.result,
            "error": report.run.outcome.error,
            "superseded": len(log.all_entries) - len(log.entries),
            "events": [event.as_json() for event in log.events()],
        }
        print(json_text(listing.summary(report.run) | details, indent=2))
    else:
        print_lines(text_lines(report))


def _show_batch(engine: Engine, batch: RunRecord, as_json: bool) -> None:
    from workshop.batches.compare import saved_comparison
    from workshop.views import batches, comparison, listing

    if as_json:
        print(json_text(listing.summary(batch) | {"error": batch.outcome.error}, indent=2))
    elif compared := saved_comparison(engine, batch):
        print_lines(comparison.lines(compared))
    else:
        found = (
            engine.runs(batch=batch.id, status=status, limit=10) for status in ("waiting", "failed")
        )
        print_lines(batches.overview(batch, [row for rows in found for row in rows]))


@click.command("export")
@click.argument("run", shell_complete=console.runs)
@click.option(
    "--format",
    "form",
    type=click.Choice(["md", "html", "jsonl", "trace"], case_sensitive=False),
    help="By default, what the name of FILE suggests, or md.",
)
@click.option(
    "-o", "--output", metavar="FILE", type=click.Path(path_type=Path), help="Instead of stdout."
)
def export_command(run: str, form: str | None, output: Path | None) -> None:
    """Write a run as Markdown, a web page, a recording or a trace."""

    from workshop.views import exports

    async def work(engine: Engine) -> Iterable[str]:
        return exports.lines(engine, engine.find(run), form or exports.format_for(output))

    lines = with_engine(work)
    if output and str(output) != "-":
        _save(output, exports.joined(lines).encode())
    else:
        print_lines(map(printable, lines) if sys.stdout.isatty() else lines)


def _json_array(values: Iterable[object]) -> Iterator[str]:
    yield "["
    for at, value in enumerate(values):
        yield f"{',' if at else ' '}{json_text(value)}"
    yield "]"


def _indented_array(values: Iterable[object]) -> Iterator[str]:
    """Yield the lines of indented JSON, without holding all of it in memory."""
    last = ""
    for value in values:
        yield f"{last}," if last else "["
        last = json_text([value], indent=2)[2:-2]  # It is indented as a member of an array.
    yield f"{last}\n]" if last else "[]"


def _save(path: Path, data: bytes) -> None:
    try:
        if path.exists() and not path.is_file():  # a device or a pipe is not ours to replace
            path.write_bytes(data)
            return
        with contextlib.suppress(FileNotFoundError):
            path.chmod(0o600)
        write_atomically(path, data, 0o600)
    except OSError as error:
        raise WorkshopError(f"can't write {path}: {error.strerror}; try another path") from None


@click.command("replay")
@click.argument("source", metavar="RUN|FILE", shell_complete=console.runs_or_files)
@click.option(
    "--agent",
    metavar="AGENT",
    shell_complete=console.agents,
    help="Run this agent as it is today.",
)
@click.option("--loose", is_flag=True, help="Let the wording of prompts differ.")
def replay_command(source: str, agent: str | None, loose: bool) -> None:
    """Check an agent against a recorded run, with no model and no side effect."""

    count = with_workshop(lambda shop: shop.replay(source, agent=agent, loose=loose))
    print(f"Same as recorded: {counted(count, 'request')} and the result.")


@click.command("attach")
@click.argument("run", shell_complete=console.runs)
@output_options
def attach_command(run: str, as_json: bool, quiet: bool, verbose: bool) -> int:
    """Follow a run from its start. Leaving does not stop it."""

    async def work(engine: Engine) -> int:
        flags = CliFlags(as_json=as_json, quiet=quiet, verbose=verbose)
        return await follow(engine, run, flags)

    return with_engine(work)


@click.command("cancel")
@click.argument("run", shell_complete=console.runs)
def cancel_command(run: str) -> None:
    """Cancel a run or a batch. What it has accepted stays, and it can be resumed."""

    async def work(engine: Engine) -> None:
        record = await engine.cancel(run)
        ended = "is cancelled" if record.status == "cancelled" else f"had already {record.status}"
        tell(f"{'batch' if record.is_batch else 'run'} {record.label} {ended}")

    with_engine(work)
