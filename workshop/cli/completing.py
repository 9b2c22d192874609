"""Arguments that name an agent or a run, which a shell can complete."""

import click
from click.shell_completion import CompletionItem

from workshop import config
from workshop.agentfile import Catalog
from workshop.errors import WorkshopError
from workshop.journal import Journal
from workshop.text import one_line

_LATEST_RUNS = 50


def agents(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    if "/" in typed or typed.startswith("."):
        return [CompletionItem(typed, type="file")]
    try:
        names = [entry.name for entry in Catalog(config.load()).entries()]
    except WorkshopError:
        return []
    return [CompletionItem(name) for name in names if name.startswith(typed) and name.isprintable()]


def runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    try:
        latest = Journal(config.load().data).runs(limit=_LATEST_RUNS)
    except WorkshopError:
        return []
    return [
        CompletionItem(run.label, help=one_line(f"{run.agent}: {run.title}", 60))
        for run in latest
        if run.label.startswith(typed)
    ]
