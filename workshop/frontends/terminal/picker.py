"""Choosing one of the recorded runs."""

import contextlib
import os
import time

from workshop.engine import Engine
from workshop.errors import WorkshopError
from workshop.frontends.terminal import line_input, menu
from workshop.frontends.terminal.menu import Chooser, Item
from workshop.frontends.terminal.theme import is_dumb
from workshop.records import RunRecord
from workshop.reports.figures import age
from workshop.text import one_line

_MOST = 500


async def pick_run(engine: Engine) -> str | None:
    """Return the id of the run that the user picks from a menu, or None if they decline."""
    return await choose_run(engine, line_input.choose if is_dumb() else menu.choose_alone)


async def choose_run(engine: Engine, choose: Chooser, but: str = "") -> str | None:
    """The menu knows titles only, so words that it doesn't list are sought in all that was said."""
    words = ""
    while items := [item for item in run_items(engine, words) if item.value != but]:
        picked = await choose(f"Runs that mention {words}" if words else "Resume", items, "")
        if not picked:
            return None
        with contextlib.suppress(WorkshopError):
            return engine.find(picked).id
        words = picked
    raise WorkshopError(f"No run mentions '{words}'" if words else "There is no run to resume yet")


def run_items(engine: Engine, words: str = "") -> list[Item]:
    """List this folder's runs and then the others, each with the latest first."""
    here = str(engine.config.workspace)
    runs = [run for run in engine.runs(words, limit=_MOST) if not _is_blank(run)]
    runs.sort(key=lambda run: run.workspace != here)
    return [_item(run, here) for run in runs]


def _is_blank(run: RunRecord) -> bool:
    """Whether the run was opened and then left without a word."""
    did_something = run.title or run.name or run.tokens or run.outcome.result
    return run.status == "completed" and not did_something


def _item(run: RunRecord, here: str) -> Item:
    details = (
        f"{age(time.time() - run.updated)} ago",
        run.agent,
        run.parent and "fork",
        run.status != "completed" and run.status,
        run.workspace != here and f"in {os.path.basename(run.workspace)}",
        run.id,
    )
    label = ": ".join(filter(None, (run.name, run.title))) or run.agent
    return Item(run.id, " · ".join(detail for detail in details if detail), one_line(label, 36))
