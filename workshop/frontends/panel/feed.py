"""A run's events for the page: the past a page at a time, and the rest as it happens."""

import asyncio
from collections.abc import AsyncIterator, Iterator

from workshop.errors import WorkshopError
from workshop.frontends.panel.drawing import Draft, drawn
from workshop.journal import Journal, RunRecord, to_json
from workshop.json_events import RECORDED, Event
from workshop.messages import Json
from workshop.runtime.follower import Follower

_PAGE_TURNS = 60
_PAGE_EVENTS = 1500
_BEAT_SECONDS = 0.04
_TURNS = ("user_input", "assistant_reply", "assistant_tool_calls", "say", "print")
_VOID_A_DRAFT = ("assistant_", "round_")


def history(journal: Journal, run: str, before: int) -> Json:
    """The latest events before a seq. `earlier` is the next page's `before`, if there is one."""
    entries = journal.latest_events(run, before=before, limit=_PAGE_EVENTS + 1)
    events, turns = list[Event](), 0
    for entry in entries[:_PAGE_EVENTS]:
        event = entry.event(run)
        turns += event["kind"] in _TURNS and event.get("shown", True)
        if turns > _PAGE_TURNS:  # so the first turn keeps what led to it, such as a quiet round
            break
        events.append(drawn(event))
    has_more = len(entries) > len(events)
    return {"events": events[::-1], "earlier": entries[len(events) - 1].seq if has_more else None}


class Feeds:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._followers: set[Follower] = set()

    async def lines(self, run: RunRecord, after: int) -> AsyncIterator[str]:
        """JSON lines, each a list of the events of one beat."""
        follower = Follower(self._journal, run, after)
        heard, has_news = list[Event](), asyncio.Event()
        follower.listen(heard.append)
        follower.listen(lambda _: has_news.set())
        following = asyncio.ensure_future(follower.finish())
        following.add_done_callback(lambda _: has_news.set())
        self._followers.add(follower)
        has_news.set()  # so that the page hears at once that it is connected
        drafts: dict[int, Draft] = {}
        try:
            while heard or not following.done():
                await has_news.wait()
                has_news.clear()
                events = list(_merged(heard, drafts))
                heard.clear()
                yield to_json(events) + "\n"
                await asyncio.sleep(_BEAT_SECONDS)
            following.result()
        except WorkshopError as error:
            yield to_json([{"kind": "lost", "message": str(error)}]) + "\n"
        finally:
            self._followers.discard(follower)
            follower.detach()

    def close(self) -> None:
        for follower in self._followers:
            follower.detach()


def _merged(events: list[Event], drafts: dict[int, Draft]) -> Iterator[Event]:
    """The events drawn, with one `draft` for all the text that a round has added."""
    grown = set()
    for event in events:
        if event["kind"] == "text_delta":
            drafts.setdefault(event["round"], Draft()).add(event["text"])
            grown.add(event["round"])
            continue
        if event["kind"].startswith(_VOID_A_DRAFT):
            drafts.pop(event.get("round", 0), None)
        yield drawn(event) | {"is_recorded": event["kind"] in RECORDED}
    for round_id in grown & drafts.keys():
        yield {"kind": "draft", "round": round_id, **drafts[round_id].update()}
