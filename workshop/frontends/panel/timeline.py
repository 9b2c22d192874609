"""This route gives the bars of a run, a page at a time, scaled and with their figures."""

import asyncio
import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from workshop import events
from workshop.engine import RunLog
from workshop.frontends.panel.feed import subject
from workshop.frontends.panel.routes import Count, Panel, Routes
from workshop.frontends.panel.sources import Sources
from workshop.tracing.spans import SECOND, RecordedTree, Span
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.types.spending import Spending
from workshop.util.text import one_line
from workshop.views.phrases import duration, token_counts

_PAGE_BARS = 200
_TICKS = 4
_WORK = ("round", "tool", "sleep")

routes = Routes()


class _Bar(NamedTuple):
    span: Span
    depth: int
    start: float  # in seconds
    end: float
    has_children: bool


@routes.get("/runs/{run}/timeline")
async def timeline(panel: Panel, run: RunRecord, page: Count = 0) -> Json:
    """List a page of bars. Pages count from 1, and the default is the last."""
    now = time.time() if run.status == "running" else 0
    every = await asyncio.to_thread(_bars, panel.engine.log(run), now)
    pages = max(math.ceil(len(every) / _PAGE_BARS), 1)
    page = min(page or pages, pages)
    shown = every[(page - 1) * _PAGE_BARS : page * _PAGE_BARS]
    start, end = _window(shown, is_first=page == 1)
    sources, places = Sources(panel.engine, run), {bar.span.place for bar in shown}
    spent = sum((bar.span.spent for bar in every if not bar.depth), Spending())
    return {
        "bars": [_drawn(bar, start, end, is_live=bool(now)) for bar in shown],
        "ticks": [duration(start + (end - start) * at / _TICKS) for at in range(_TICKS + 1)],
        "places": {place: sources.around(place) for place in places if place},
        "total": _figures(max((bar.end for bar in every), default=0), spent),
        "page": page,
        "pages": pages,
    }


def _bars(log: RunLog, now: float) -> list[_Bar]:
    """List a run's bars, each before those inside it."""
    tree = RecordedTree(log.entries, log.requests, now)
    spans = [span for span in tree.spans if span.kind not in ("wait", "note")]
    if not spans:
        return []
    clock = _working_clock(spans)
    children: dict[Span | None, list[Span]] = defaultdict(list)
    for span in spans:
        children[span.parent].append(span)

    def flattened(span: Span, depth: int) -> Iterator[_Bar]:
        inner = children[span]
        names = [(child.kind, child.name) for child in inner]
        if span.kind == "task" and names == [("section", span.name)]:
            inner = children[inner[0]]  # Its one section would only repeat it.
        yield _Bar(span, depth, clock(span.times[0]), clock(span.times[-1]), bool(inner))
        for child in inner:
            yield from flattened(child, depth + 1)

    return [bar for span in children[tree.root] for bar in flattened(span, 0)]


def _working_clock(spans: list[Span]) -> Callable[[int], float]:
    """Make a clock that starts at 0, and skips any pause in the work that is over a second."""
    work = sorted(period for span in spans if span.kind in _WORK for period in span.periods)
    reached, last = spans[0].times[0], max(span.times[-1] for span in spans)
    begins, ends, skipped = [0], [reached], [0]  # of each pause, and of all before it
    for start, end in (*work, (last, last)):
        if start - reached > SECOND:
            skipped.append(skipped[-1] + ends[-1] - begins[-1])
            begins.append(reached)
            ends.append(start)
        reached = max(reached, end)

    def seconds(moment: int) -> float:
        pause = bisect_right(begins, moment) - 1
        return (moment - skipped[pause] - (min(moment, ends[pause]) - begins[pause])) / SECOND

    return seconds


def _window(shown: list[_Bar], *, is_first: bool) -> tuple[float, float]:
    """Return the times that a page spans, by its innermost bars: a section may outlast it."""
    inner = [bar for bar in shown if not bar.has_children] or shown
    start = 0 if is_first else min(bar.start for bar in inner)
    return start, max([start + 0.001, *(bar.end for bar in inner)])


def _drawn(bar: _Bar, start: float, end: float, *, is_live: bool) -> Json:
    left, right = (min(max((at - start) / (end - start), 0), 1) for at in (bar.start, bar.end))
    span = bar.span
    state: str = span.state
    if state == "unfinished" and bar.has_children:  # The bars inside it say how it stands.
        state = ""
    elif state == "unfinished" and is_live:
        state = "under way"
    is_unnamed = (span.kind, span.name) == ("task", "function")
    return {
        "seq": span.seq,
        "kind": span.kind,
        "label": f"task {span.task}" if is_unnamed else one_line(span.name),
        "detail": _detail(span),
        "depth": bar.depth,
        "state": state,
        "error": one_line(span.error, 500),
        "place": span.place,
        "round": span.round,
        "left": round(left, 4),
        "width": round(right - left, 4),
        **_figures(bar.end - bar.start, span.spent),
    }


def _detail(span: Span) -> str:
    match span.first_event:
        case events.UserInput(text=given) | events.ToolCallStarted(arguments=given):
            return subject(given)
        case events.TaskStarted() as event:
            return subject(event.input or event.item)
    return span.model


def _figures(seconds: float, spent: Spending) -> Json:
    return {
        "time": duration(seconds),
        "tokens": f"{spent.total_tokens:,}" if spent.total_tokens else "",
        "usage": token_counts(spent),
        "cost": spent.cost_text,
    }
