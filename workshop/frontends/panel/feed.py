"""Sends a run's events to the page, the past a page at a time and the rest as it happens."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from html import escape
from typing import Any

from msgspec.structs import replace
from starlette.responses import Response, StreamingResponse

from workshop import events
from workshop.agentfile.arguments import json_object
from workshop.events import Event
from workshop.frontends.commands.built_in import mode_name
from workshop.frontends.commands.front_end import agents_commands
from workshop.frontends.panel.remedies import with_advice
from workshop.frontends.panel.routes import Count, Panel, Routes
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json, parse_attachments
from workshop.types.records import RunRecord
from workshop.types.state import RunState, call_key
from workshop.util.text import one_line, to_json, visible
from workshop.views.dialect import BlockSplitter
from workshop.views.markup import code_block, to_html
from workshop.views.phrases import SUBJECT_ARGUMENTS
from workshop.views.transcript import (
    CallEnd,
    CallStart,
    Notice,
    RoundEntry,
    Text,
    Transcript,
    Update,
    UserMessage,
    script_code,
)
from workshop.views.waiting import beside_preview, meanings

_MOST_MARKDOWN = 200_000  # characters: more would hold up every other request
_MOST_TAIL = 2_000
_MOST_DEPTH = 4  # of a result's fields; what lies deeper is shown as JSON

_PAGE_TURNS = 60
_PAGE_EVENTS = 1500
_FLUSH_SECONDS = 0.04

routes = Routes()


@routes.get("/runs/{run}/events")
async def history(panel: Panel, run: RunRecord, before: Count = 0) -> Json:
    """Return the latest events before a seq. `earlier` is the next page's `before`, if any."""
    latest = panel.engine.latest_events(run, before=before, limit=_PAGE_EVENTS + 1)
    page, turns = list[Event](), 0
    for event in latest[:_PAGE_EVENTS]:
        turns += _is_turn(event)
        if turns > _PAGE_TURNS:  # so the first turn keeps what led to it, such as a quiet round
            break
        page.append(event)
    earlier = latest[len(page) - 1].provenance.seq if len(latest) > len(page) else None
    transcript = Transcript(lists_all=True)
    return {"events": [drawn(event, transcript) for event in reversed(page)], "earlier": earlier}


def _is_turn(event: Event) -> bool:
    if isinstance(event, events.AssistantReply | events.AssistantToolCalls):
        return event.shown
    return isinstance(event, events.UserInput | events.Said | events.Printed)


@routes.get("/runs/{run}/live")
async def live(panel: Panel, run: RunRecord, after: Count = 0) -> Response:
    return StreamingResponse(_lines(panel, run, after), media_type="application/x-ndjson")


async def _lines(panel: Panel, run: RunRecord, after: int) -> AsyncIterator[str]:
    """Yield JSON lines, each a list of the events since the line before."""
    follower = panel.engine.attach(run.id, after=after)
    unsent, has_news = list[Event](), asyncio.Event()
    follower.listen(unsent.append)
    follower.listen(lambda _: has_news.set())
    following = follower.begin()
    following.add_done_callback(lambda _: has_news.set())
    panel.followers.add(follower)
    has_news.set()  # so that the page hears at once that it is connected
    try:
        shown = panel.engine.latest_events(run, before=after + 1, limit=_PAGE_EVENTS)
        writer = _FeedWriter(follower.state, reversed(shown))
        while unsent or not following.done():
            await has_news.wait()
            has_news.clear()
            items = list(writer.items(unsent))
            unsent.clear()
            yield to_json(items) + "\n"
            await asyncio.sleep(_FLUSH_SECONDS)
        following.result()
    except WorkshopError as error:
        yield to_json([{"kind": "lost", "message": str(error)}]) + "\n"
    finally:
        panel.followers.discard(follower)
        follower.leave()


class _FeedWriter:
    """Turns each burst of events into the items that one page is sent."""

    def __init__(self, state: RunState, shown: Iterable[Event]) -> None:
        """`shown` are the events that the page has already, which may have begun a call."""
        self._state, self._transcript = state, Transcript(lists_all=True)
        for event in shown:
            self._transcript.add(event)
        self._sent_state: Json = {}
        self._replies: dict[int | None, ReplyRenderer] = {}

    def items(self, unsent: list[Event]) -> Iterator[Json]:
        """Yield the state if it changed, the events, and a `draft` for each reply that grew."""
        if unsent and (state := _page_state(self._state)) != self._sent_state:
            self._sent_state, approval = state, self._state.approval
            yield {"kind": "state", **state, "approval": approval and drawn(approval)}
        grown = set()
        for event in unsent:
            if isinstance(event, events.TextDelta):
                if event.round not in self._replies:
                    self._replies[event.round] = ReplyRenderer()
                self._replies[event.round].add(event.text)
                grown.add(event.round)
                continue
            if isinstance(event, events.RoundStarted | events.RoundRetry | events.RoundEnded):
                self._replies.pop(event.round, None)
            yield drawn(event, self._transcript) | {"is_recorded": event.is_recorded}
        for number in grown & self._replies.keys():
            yield {"kind": "draft", "round": number, **self._replies[number].update()}


def outline(message: str) -> Json:
    """Give a waiting message as what was typed, and the names of its attachments."""
    typed, attached = parse_attachments(message)
    return {"typed": typed, "names": [file["name"] for file in attached]}


def _page_state(state: RunState) -> Json:
    """Pick out what the page's header and composer show."""
    progress = [f"{bar.label} {100 * bar.done // bar.total}%" for bar in state.progress.values()]
    speakers = {arriving.started.speaker for arriving in state.rounds.values()}
    return {
        "is_busy": state.is_busy,
        "is_waiting": state.input_request is not None,
        "waits_for": state.waits[0].kind if state.waits else None,
        "approval": state.approval and state.approval.approval,
        "question": state.question and drawn(state.question),
        "steering": list(map(outline, state.steering)),
        "queued": list(map(outline, state.queued)),
        "commands": agents_commands(state),
        "speakers": sorted(filter(None, speakers)),
        "status": progress[-1] if progress else state.status_text,
        "model": state.model,
        "mode": mode_name(state),
        "permissions": state.permissions.as_body(),
        "total_tokens": state.total_tokens,
        "cost_text": state.spent.cost_text,
        "context_tokens": state.context_tokens,
        "window": state.window,
    }


def drawn(event: Event, transcript: Transcript | None = None) -> Json:
    """Return an event with what the page needs to draw it. `card` names the kind, if it has one."""
    transcript = transcript or Transcript(lists_all=True)
    item = event.as_json() | _additions(event)
    for update in transcript.add(event):
        item |= _card(update)
    if isinstance(event, events.ToolOutput) and (call := transcript.open_call(call_key(event))):
        item["call"] = _call_name(call)
    return item


def _card(update: Update) -> Json:
    match update:
        case UserMessage(role, text, question):
            typed, attached = (text, []) if question else parse_attachments(text)
            parts = {"asked": question, "typed": typed, "attached": attached}
            return {"card": "message", "role": role, **parts}
        case RoundEntry(is_thinking=True):
            return {"card": "thinking", "html": _prose(update.text)}
        case RoundEntry(event, text, verdict, reason, figures):
            html = _prose(text) if verdict else _reply_html(text)
            about = {"model": event.model, "round": event.round, "cost": figures}
            return {"card": "turn", "html": html, "verdict": verdict, "reason": reason, **about}
        case Text("print"):
            return {"card": "print"}
        case Text(text=text, source=source):
            about = _card(replace(source, text="")) if source else {}
            return about | {"card": "turn", "html": _prose(text), "shown": True}
        case CallStart(call, script):
            # A call that has an id is some model's own, even while a script runs.
            within = _call_name(script) if script and not call.tool_call_id else None
            about = {"gist": subject(call.arguments), "code": script_code(call), "script": within}
            return {"card": "call", "call": _call_name(call), **about}
        case CallEnd(_, result) if result:
            diff = result.diff and code_block(result.diff, "diff")
            content = result.content if diff else result.unfenced
            return {"card": "call", "call": _call_name(result), "html": diff, "content": content}
        case Notice(level, text):
            return {"card": "notice", "level": level, "message": text}
    return {}


def _call_name(event: events.ToolEvent) -> str:
    """Name a call in a way that its start and its result share, even on different pages."""
    return f"{event.provenance.task} {event.turn} {event.tool_call_id}"


def subject(given: object) -> str:
    """Pick the text that best sums up a call's arguments, a message or a task's input."""
    values = [given]
    if isinstance(given, dict):
        values = [*map(given.get, SUBJECT_ARGUMENTS), *given.values()]
    for value in values:
        parts: list[Any] = value if isinstance(value, list) else [value]
        if parts and all(isinstance(part, str) for part in parts):
            return one_line(" · ".join(parts), 200)
    return ""


def _additions(event: Event) -> Json:
    match event:
        case events.ApprovalRequested():
            preview = visible(event.preview)
            html = preview and code_block(preview, event.language)
            return {"html": html, "summary": beside_preview(event)}
        case events.QuestionAsked() if event.wait.is_about_stale_call:
            return {"text": visible(event.text), "meanings": meanings(event.wait)}
        case events.RunFinished() if event.error:
            return {"error": with_advice(event.error, event.code)}
        case events.RunFinished() if event.result:
            is_repeat = event.repeats(event.last_reply)
            return {"html": "" if is_repeat else _result_html(event.result)}
    return {}


def asking(waits: Sequence[events.Wait]) -> Json:
    """Return the first approval and question that a run waits for, as the live feed sends them."""
    first: Json = {}
    for wait in reversed(waits):
        if wait.kind == "question":
            first["question"] = drawn(events.QuestionAsked.of(wait))
        elif wait.kind == "approval":
            first["approval"] = drawn(events.ApprovalRequested.of(wait))
    return first


def with_file(ending: Json, name: str, text: str) -> Json:
    """Add the start of the run's output file, in place of a result that says the same."""
    suffix = name.rpartition(".")[2].lower()
    start = text if len(text) <= _MOST_MARKDOWN else f"{text[:_MOST_MARKDOWN]}\n\n[…]"
    file = {"name": name, "html": to_html(start) if suffix == "md" else code_block(start, suffix)}
    is_repeat = text.strip() == (ending.get("result") or "").strip()
    return ending | {"file": file} | ({"html": ""} if is_repeat else {})


def _result_html(text: str) -> str:
    """Draw a run's result. An object is laid out as its fields, with the JSON folded below."""
    value = json_object(text) if len(text) <= _MOST_MARKDOWN else None
    if not value:
        return _reply_html(text)
    return f"{_fields_html(value)}<details><summary>As JSON</summary>{_reply_html(text)}</details>"


def _fields_html(value: object, depth: int = 0) -> str:
    if value and depth < _MOST_DEPTH:
        if isinstance(value, dict):
            rows = (
                f"<dt>{escape(name)}</dt><dd>{_fields_html(member, depth + 1)}</dd>"
                for name, member in value.items()
            )
            return f"<dl>{''.join(rows)}</dl>"
        if isinstance(value, list):
            rows = (f"<li>{_fields_html(member, depth + 1)}</li>" for member in value)
            return f"<ol>{''.join(rows)}</ol>"
    return escape(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _reply_html(text: str) -> str:
    if text.startswith(("{", "[")):
        try:
            laid_out = json.dumps(json.loads(text), indent=2, ensure_ascii=False)
            # Decoding would turn 1.10 into 1.1, and drop a repeated key.
            is_same = "".join(laid_out.split()) == "".join(text.split())
            return code_block(laid_out if is_same else text, "json")
        except (ValueError, RecursionError):
            pass
    return _prose(text)


def _prose(text: str) -> str:
    return to_html(text) if len(text) <= _MOST_MARKDOWN else f"<pre>{escape(text)}</pre>"


class ReplyRenderer:
    """Draws a reply that is still arriving, at a cost that doesn't grow with its length.

    Blocks that have ended are rendered once. Only the open one is rendered again, and once that
    is long, the rest of it is sent as plain text.
    """

    def __init__(self) -> None:
        self._splitter = BlockSplitter()
        self._unsent: list[str] = []  # pieces that no update has had yet
        self._open: list[str] = []  # whole lines of the open block
        self._line: list[str] = []  # pieces of its last line
        self._is_plain = False
        self._is_code = False

    def add(self, text: str) -> None:
        self._unsent.append(text.replace("\r", ""))  # the parser would count it as a line's end

    def update(self) -> Json:
        """Return what has changed since the last update.

        The page appends `ended` to the finished blocks, replaces the open block with `open`, and
        appends `plain` to that.
        """
        unsent, self._unsent = "".join(self._unsent), []
        if ended := self._take_ended(unsent):
            self._is_plain = False
        if self._is_plain:
            return {"plain": unsent}
        text = "\n".join([*self._open, "".join(self._line)])
        self._is_plain = len(text) > _MOST_TAIL
        cut = (text.rfind("\n", 0, _MOST_TAIL) + 1 or _MOST_TAIL) if self._is_plain else len(text)
        return {
            "ended": ended and _prose(ended),
            "open": text and _prose(text[:cut]),
            "plain": text[cut:],
            "is_code": self._is_code,
        }

    def _take_ended(self, text: str) -> str:
        """Add text to the open block, and take out the blocks that it has ended."""
        self._line.append(text)
        if "\n" not in text:
            return ""
        *lines, rest = "".join(self._line).split("\n")
        split = self._splitter.advance([line[:_MOST_TAIL] for line in lines])
        self._line, self._is_code = [rest], split.block.type == "fence"
        if (count := split.standalone) is None:
            self._open += lines
            return ""
        ended, self._open = [*self._open, *lines[:count]], lines[count:]
        return "".join(f"{line}\n" for line in ended)
