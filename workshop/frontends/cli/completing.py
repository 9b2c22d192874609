"""Arguments that name an agent or a run, which a shell can complete."""

import shlex

import click
from click.shell_completion import CompletionItem

from workshop import config
from workshop.agentfile import Catalog
from workshop.errors import WorkshopError
from workshop.text import one_line

_LATEST_RUNS = 50


def agent_names() -> list[str]:
    try:
        return [entry.name for entry in Catalog(config.load()).entries()]
    except WorkshopError:
        return []


def agents(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    if "/" in typed or typed.startswith("."):
        return [CompletionItem(typed, type="file")]
    names = (name for name in agent_names() if name.startswith(typed) and name.isprintable())
    return list(map(CompletionItem, names))


def runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from workshop.engine import Engine

    try:
        latest = Engine().runs(with_batches=True, limit=_LATEST_RUNS)
    except WorkshopError:
        return []
    return [
        CompletionItem(
            run.label if run.label == shlex.quote(run.label) else run.id,  # bash would not quote it
            help=one_line(f"{run.agent}: {run.title}", 60),
        )
        for run in latest
        if run.label.startswith(typed)
    ]


def runs_or_files(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    return runs(context, parameter, typed) or [CompletionItem(typed, type="file")]
