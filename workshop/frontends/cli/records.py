"""The commands that list runs and erase them."""

import re
import shutil
import sys
import time
from typing import get_args

import click

from workshop.engine import Engine
from workshop.errors import WorkshopError
from workshop.events import Status
from workshop.frontends.cli import completing
from workshop.frontends.cli.console import json_option, json_text, print_lines, tell, with_engine
from workshop.records import RunRecord
from workshop.text import counted, printable

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def _seconds(age: str) -> int:
    if found := re.fullmatch(r"\s*(\d{1,9})\s*([smhdwy])\s*", age.lower(), re.ASCII):
        return int(found[1]) * _UNITS[found[2]]
    raise click.BadParameter("give a number and a unit, as in 90m, 12h, 30d, 8w or 1y")


@click.command("runs")
@click.argument("words", nargs=-1)
@click.option(
    "--agent", metavar="NAME", shell_complete=completing.agents, help="Only this agent's."
)
@click.option("--status", type=click.Choice(get_args(Status), case_sensitive=False))
@click.option("--here", is_flag=True, help="Only those that started in this folder.")
@click.option("--batch", metavar="BATCH", shell_complete=completing.runs, help="List its rows.")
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
    from workshop.reports import listing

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
            limit=limit or -1,
        )

    runs = with_engine(work)
    if as_json:
        print(json_text([listing.summary(run) for run in runs], indent=2))
    elif runs:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print_lines(listing.table(runs, time.time(), width))
    elif agent or status or here or batch:
        tell("there is no such run")
    else:
        tell("no run has all of those words" if words else "there are no runs yet")


@click.command("forget")
@click.argument("run", required=False, shell_complete=completing.runs)
@click.option(
    "--older-than", type=_seconds, metavar="AGE", help="All that ended that long ago, as in 30d."
)
def forget_command(run: str | None, older_than: int | None) -> None:
    """Erase a run, or a batch with its rows, for good."""
    if (run is None) == (older_than is None):
        raise click.UsageError("give either RUN or --older-than AGE")

    async def work(engine: Engine) -> None:
        if run is not None:
            record = await engine.forget(run)
            what = "batch {} and its rows" if record.is_batch else "run {}"
            return tell(f"forgot {what.format(record.label)}")
        erased, kept = await engine.forget_older(time.time() - (older_than or 0))
        for reason in kept:
            tell(f"kept {reason}")
        batches = sum(record.is_batch for record in erased)
        noun = "batch" if batches == 1 else "batches"
        also = f" and {batches:,} {noun}" if batches else ""
        tell(f"forgot {counted(len(erased) - batches, 'run')}{also}")

    with_engine(work)
