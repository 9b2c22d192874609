"""The rows of the list of runs, with what tells each from the others."""

import asyncio
import re

from workshop.engine import Engine
from workshop.events import UserInput
from workshop.messages import Json
from workshop.records import RunRecord
from workshop.reports import listing
from workshop.text import one_line

_MOST_LISTED = 100
_EVENTS_READ = 40  # of each run, for its excerpt
_LEAD = 24  # characters before a match


async def run_list(engine: Engine, words: str) -> Json:
    """The latest runs that match. Without words, those that wait are listed however old."""
    latest = engine.runs(words, limit=_MOST_LISTED + 1)
    shown = {run.id: run for run in latest[:_MOST_LISTED]}
    if not words.split():
        waiting = (run for run in reversed(engine.waiting()) if not run.batch)
        shown |= {run.id: run for run in waiting if run.id not in shown}
    rows = await asyncio.gather(*(_row(engine, run, words.split()) for run in shown.values()))
    return {"runs": rows, "has_more": len(latest) > _MOST_LISTED}


async def _row(engine: Engine, run: RunRecord, words: list[str]) -> Json:
    excerpt = (words and _match(engine, run, max(words, key=len))) or _fork_excerpt(engine, run)
    waits_for = next((wait.kind for wait in await engine.waits_of(run)), None)
    return listing.summary(run) | {"waits_for": waits_for, "excerpt": excerpt}


def _match(engine: Engine, run: RunRecord, word: str) -> Json | None:
    for event in engine.events_with(run, word, limit=_EVENTS_READ):
        text = getattr(event, "text", "")
        if found := re.search(re.escape(word), text, re.I):
            start = max(found.start() - _LEAD, 0)
            excerpt = "…" * bool(start) + one_line(text[start : start + 200], 120)
            return {"text": excerpt, "seq": event.provenance.seq}
    return None


def _fork_excerpt(engine: Engine, run: RunRecord) -> Json | None:
    """A fork has its parent's title, so its latest message is what sets it apart."""
    if not run.parent:
        return None
    events = engine.latest_events(run, before=None, limit=_EVENTS_READ)
    said = next((event.text for event in events if isinstance(event, UserInput)), "")
    return {"text": one_line(said[:200], 120)}
