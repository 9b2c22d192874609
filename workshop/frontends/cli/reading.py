"""The commands that read recorded runs, and the one that erases them."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from workshop.engine import Engine, RunLog
from workshop.errors import WorkshopError
from workshop.files import write_atomically
from workshop.frontends.cli import completing
from workshop.frontends.cli.console import json_option, json_text, tell, with_engine
from workshop.records import RunRecord
from workshop.text import printable


@click.command("runs")
@click.argument("words", nargs=-1)
@json_option
def runs_command(words: tuple[str, ...], as_json: bool) -> None:
    """List the runs, or those in which all of WORDS were said."""
    from workshop.reports import listing

    async def work(engine: Engine) -> list[RunRecord]:
        return engine.runs(printable(" ".join(words)))

    runs = with_engine(work)
    if as_json:
        print(json_text([listing.summary(run) for run in runs], indent=2))
    elif runs:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        _print(listing.table(runs, time.time(), width))
    else:
        tell("no run has all of those words" if words else "there are no runs yet")


@click.command("show")
@click.argument("run", shell_complete=completing.runs)
@click.option("--prompts", "as_prompts", is_flag=True, help="Show what each round sent.")
@json_option
def show_command(run: str, as_prompts: bool, as_json: bool) -> None:
    """Show a run's transcript."""
    from workshop.reports import listing, plain, prompts
    from workshop.reports.timeline import Timeline

    async def work(engine: Engine) -> tuple[Timeline, RunLog]:
        record = engine.find(run)
        log = engine.log(record)
        return Timeline.of(record, log, engine.store_folder(record)), log

    timeline, log = with_engine(work)
    if as_prompts and as_json:
        _print(_json_array(prompts.prompts(log.entries)))
    elif as_prompts:
        _print(plain.header(timeline))
        _print(f"\n{prompts.as_text(prompt)}" for prompt in prompts.prompts(log.entries))
    elif as_json:
        details = {
            "store": str(timeline.store),
            "result": timeline.run.outcome.result,
            "error": timeline.run.outcome.error,
            "superseded": len(log.all_entries) - len(log.entries),
            "events": [event.as_json() for event in log.events()],
        }
        print(json_text(listing.summary(timeline.run) | details, indent=2))
    else:
        _print(plain.lines(timeline))


@click.command("export")
@click.argument("run", shell_complete=completing.runs)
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

    async def work(engine: Engine) -> Iterable[str]:
        from workshop.reports import exports

        return exports.lines(engine, engine.find(run), form or exports.form_for(output))

    lines = with_engine(work)
    if output and str(output) != "-":
        _save(output, "".join(f"{line}\n" for line in lines).encode())
    else:
        _print(map(printable, lines) if sys.stdout.isatty() else lines)


@click.command("forget")
@click.argument("run", shell_complete=completing.runs)
def forget_command(run: str) -> None:
    """Erase a run for good."""

    async def work(engine: Engine) -> None:
        tell(f"forgot run {(await engine.forget(run)).label}")

    with_engine(work)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
    sys.stdout.flush()  # here, where a reader that has left is not an error


def _json_array(values: Iterable[object]) -> Iterator[str]:
    yield "["
    for at, value in enumerate(values):
        yield f"{',' if at else ' '}{json_text(value)}"
    yield "]"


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
