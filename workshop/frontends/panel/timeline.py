"""This route gives the bars of a run, a page at a time, scaled and with their figures."""

import asyncio
import math
import time
from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from workshop.engine import Engine
from workshop.frontends.http.bodies import Reply, number_in
from workshop.frontends.panel.sources import Sources
from workshop.frontends.panel.wording import in_panel_terms
from workshop.messages import Json
from workshop.reports.bars import Bar, bars
from workshop.reports.phrases import duration, token_counts
from workshop.spending import Spending
from workshop.text import one_line

_PAGE_BARS = 200
_TICKS = 4


class Timelines:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        return [Route("/runs/{run}/timeline", self.page)]

    async def page(self, request: Request) -> Response:
        """List a page of bars. Pages count from 1, and the default is the last."""
        run = self._engine.find(request.path_params["run"])
        now = time.time() if run.status == "running" else None
        every = await asyncio.to_thread(bars, self._engine.log(run), now)
        pages = max(math.ceil(len(every) / _PAGE_BARS), 1)
        page = min(number_in(request, "page") or pages, pages)
        shown = every[(page - 1) * _PAGE_BARS : page * _PAGE_BARS]
        start, end = _window(shown, is_first=page == 1)
        sources, places = Sources(self._engine, run), {bar.place for bar in shown if bar.place}
        spent = sum((bar.spent for bar in every if not bar.depth), Spending())
        return Reply(
            {
                "bars": [_drawn(bar, start, end, is_live=bool(now)) for bar in shown],
                "ticks": list(_ticks(start, end)),
                "places": {place: sources.around(place) for place in places},
                "total": _figures(max((bar.end for bar in every), default=0), spent),
                "page": page,
                "pages": pages,
            }
        )


def _window(shown: list[Bar], *, is_first: bool) -> tuple[float, float]:
    """Return the times that a page spans, by its innermost bars: a section may outlast it."""
    inner = [bar for bar in shown if not bar.children] or shown
    start = 0 if is_first else min(bar.start for bar in inner)
    return start, max([start + 0.001, *(bar.end for bar in inner)])


def _ticks(start: float, end: float) -> Iterator[str]:
    return (duration(start + (end - start) * at / _TICKS) for at in range(_TICKS + 1))


def _drawn(bar: Bar, start: float, end: float, *, is_live: bool) -> Json:
    left, right = (min(max((at - start) / (end - start), 0), 1) for at in (bar.start, bar.end))
    state: str = bar.state
    if state == "open" and bar.children:  # The bars inside it say how it stands.
        state = ""
    elif state == "open":
        state = "under way" if is_live else "unfinished"
    return {
        "seq": bar.seq,
        "kind": bar.kind,
        "label": bar.label,
        "detail": bar.detail,
        "depth": bar.depth,
        "state": state,
        "error": one_line(in_panel_terms(bar.error), 500),
        "place": bar.place,
        "round": bar.round,
        "left": round(left, 4),
        "width": round(right - left, 4),
        **_figures(bar.end - bar.start, bar.spent),
    }


def _figures(seconds: float, spent: Spending) -> Json:
    return {
        "time": duration(seconds),
        "tokens": f"{spent.total_tokens:,}" if spent.total_tokens else "",
        "usage": token_counts(spent),
        "cost": spent.cost_text,
    }
