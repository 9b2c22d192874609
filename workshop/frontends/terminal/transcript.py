"""A run's events as rows: those that are final, and the few that are still changing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct

from workshop.frontends.terminal import approval, cards
from workshop.frontends.terminal.activity import Activity, call_key
from workshop.frontends.terminal.scroll import Card, Passage, Scroll
from workshop.frontends.terminal.theme import Row
from workshop.json_events import ROUND_ENDS, Event

Look = Callable[[Any, int], list[Row]]


class _Round(Struct):
    speaker: str | None
    tentative: bool = False  # the answer is data, shown only once it is accepted
    passage: Passage | None = None
    streamed: set[bool] = set()  # True for reasoning, False for the answer

    def close(self) -> None:
        if self.passage:
            self.passage.closed = True
        self.passage = None


class Transcript:
    def __init__(self, *, verbose: bool, echo: bool) -> None:
        self.scroll = Scroll()
        self.activity = Activity()
        self.last_reply = ""
        self._verbose = verbose
        self._echo = echo  # whether the user's messages are shown
        self._rounds: dict[int, _Round] = {}  # those that are shown
        self._last_failure = ""
        self._preview = ""  # of the last approval: a diff need not be shown twice

    def apply(self, event: Event, *, is_past: bool = False) -> None:
        if is_past and event["kind"] == "user_input":  # not typed on this screen
            self._add(cards.message, event["text"])
        else:
            self._draw(event)
        self.activity.apply(event)

    def tell(self, look: Look, content: Any, **traits: Any) -> None:
        """Show something of the front end's own, at once."""
        self.scroll.interject(Card(partial(look, content), **traits))

    def live(self, width: int, hint: str = "") -> list[Row]:
        doing = self.activity.rows(width, self.scroll.name, hint)
        return self.scroll.tail(width) + (["", *doing] if doing else [])

    def _draw(self, event: Event) -> None:
        text, speaker = event.get("text") or "", event.get("speaker")
        shown = event.get("shown", True)
        match kind := event["kind"]:
            case "user_input" if self._echo and text:
                self._add(cards.message, text)
            case "round_started" if shown:
                self._rounds[event["round"]] = _Round(speaker, event.get("tentative", False))
            case "text_delta" | "thinking_delta" if round_ := self._rounds.get(event["round"]):
                if kind == "thinking_delta" or not round_.tentative:
                    self._extend(round_, text, faint=kind == "thinking_delta")
            case "thinking" if shown:
                round_ = self._rounds.setdefault(event["round"], _Round(speaker))
                if not round_.streamed:
                    self._extend(round_, text, faint=True)
            case "round_retry":
                self._retry(event)
            case _ if kind in ROUND_ENDS:
                self._end_round(event)
            case "tool_result" if shown:
                call = self.activity.calls.get(call_key(event), event)
                outcome = {**event, "previewed": event.get("diff") == self._preview}
                self._add(partial(cards.tool, call), outcome, speaker=speaker)
            case "approval_requested":
                self._preview = event.get("preview") or ""
                self.tell(approval.card, event, once=True)
            case "approval_answered":
                self.tell(approval.verdict, event["answer"], joins=True, once=True)
            case "print":
                self._add(cards.plain, text, run_on=True)
            case "say":
                self._add(cards.markdown, text, speaker=speaker)
            case "lua" if self._verbose:
                self._add(cards.note, event["message"], alert=True, run_on=True)
            case "warning":
                self._add(cards.warning, event["message"], alert=True)
            case "model_selected":
                self.tell(cards.note, f"Model: {event['model']}")
            case "run_finished":
                self._finish(event)

    def _add(self, look: Look, content: Any, **traits: Any) -> None:
        self.scroll.add(Card(partial(look, content), **traits))

    def _extend(self, round_: _Round, text: str, *, faint: bool) -> None:
        if not round_.passage or round_.passage.faint != faint:
            if not text.strip():
                return
            round_.close()
            round_.passage = Passage(round_.speaker, faint)
            round_.streamed.add(faint)
            self.scroll.add(round_.passage)
        round_.passage.unread += text

    def _retry(self, event: Event) -> None:
        news = f"{event['message'].rstrip('.')}. Trying again in {event['seconds']:.3g}s."
        if round_ := self._rounds.get(event["round"]):
            if round_.streamed:
                news += " The reply will start over."
            round_.close()
            round_.streamed.clear()
        self._add(cards.warning, news, alert=True)

    def _end_round(self, event: Event) -> None:
        kind, text, speaker = event["kind"], event.get("text") or "", event.get("speaker")
        round_ = self._rounds.pop(event.get("round", -1), None) or _Round(speaker)
        if event.get("shown", True):
            if round_.tentative and kind == "assistant_reply":
                self._add(cards.result, text, speaker=speaker)
            elif False not in round_.streamed:
                self._extend(round_, text, faint=False)
            if kind == "round_stopped":
                self._add(cards.note, "Stopped.", alert=True)
            if kind == "round_dropped":
                self._add(cards.note, f"Not accepted: {event.get('reason')}", alert=True)
            elif text.strip():
                self.last_reply = text
        round_.close()
        if kind == "round_failed":
            self._last_failure = event["message"]
            self._add(cards.error, event["message"], speaker=speaker, alert=True)

    def _finish(self, event: Event) -> None:
        for round_ in self._rounds.values():
            round_.close()
        result, error = event.get("result"), event.get("error")
        if result not in (None, "") and str(result).strip() != self.last_reply.strip():
            self._add(cards.result, result)
        if output := event.get("output"):
            self._add(cards.note, f"The output is in {output}")
        if event["status"] == "cancelled":
            self._add(cards.note, error or "Cancelled.", alert=True)
        elif error and error != self._last_failure:
            self._add(cards.error, error, alert=True)
