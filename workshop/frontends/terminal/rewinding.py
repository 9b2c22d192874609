"""The commands that go back: to an earlier run, or to an earlier point of this one."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from workshop.errors import WorkshopError
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.theme import GREY, Row, hang, is_dumb, paint
from workshop.json_events import Event
from workshop.runtime import Opening, Options
from workshop.runtime.finished import FinishedRun
from workshop.text import one_line

if TYPE_CHECKING:
    from workshop.frontends.terminal.session import Session

_MOST_LISTED = 15


async def resume(session: "Session", reference: str | None) -> None:
    from workshop.frontends.terminal.picker import choose_run

    host, current = session.host, session.conversation
    reference = reference or await choose_run(host, session.choose, but=current.record.id)
    if not reference:
        return
    record = host.journal.find(reference)
    for conversation in session.conversations:
        if conversation.record.id == record.id and not conversation.finished.done():
            if conversation is current:
                raise WorkshopError("That run is the one on screen")
            return session.show(conversation)
    options = Options(attended=True, allow=current.options.allow)
    run = host.resume(record.id, options)
    if isinstance(run, FinishedRun):
        current.transcript.tell(_ending, {**await run.finish(), "label": record.label})
    else:
        await session.replace(run, options, f"Resumed {record.agent} {record.label}")


def _ending(end: Event, width: int) -> list[Row]:
    rows = cards.note(f"Run {end['label']} has {end['status']} and takes no more input.", width)
    if error := end.get("error"):
        return [*rows, "", *cards.error(error, width)]
    result = end.get("result") or end.get("last_reply")
    return [*rows, "", *cards.result(result, width)] if result else rows


async def runs(session: "Session", words: str) -> None:
    from workshop.frontends.terminal.picker import run_items

    tell = session.conversation.transcript.tell
    if items := run_items(session.host, words):
        tell(_listing, items)
    else:
        tell(cards.note, f"No run mentions '{words}'." if words else "There are no runs yet.")


def _listing(items: list[Item], width: int) -> list[Row]:
    rows = []
    for item in items[:_MOST_LISTED]:
        about = item.detail.removesuffix(f" · {item.value}")
        rows += hang(paint(f"{item.value}  ", GREY), f"{item.name} · {about}", width)
    more = "`workshop runs` lists them all, and " * (len(items) > _MOST_LISTED)
    return [*rows, "", *cards.note(f"{more}/resume ID goes on with one.", width)]


async def undo(session: "Session", _: str) -> None:
    at = _last(session, "undo")
    await _fork(session, at, f"Undid message {at}")


async def retry(session: "Session", _: str) -> None:
    at = _last(session, "retry")
    await _fork(session, at, f"Trying message {at} again", send=True)


async def fork(session: "Session", number: str | None) -> None:
    said = session.conversation.said
    end = len(said) + 1
    if not number:
        labels = enumerate([*map(one_line, said), "The end: keep every message"], 1)
        if is_dumb():  # whose menus number their items
            items = [Item(str(n), label=label) for n, label in labels]
        else:
            items = [Item(str(n), label=f"{n}. " * (n < end) + label) for n, label in labels][::-1]
        if not (number := await session.choose("Fork before", items, "")):
            return
    if not (number.isdecimal() and len(number) < 10 and 1 <= (at := int(number)) <= end):
        raise WorkshopError(f"/fork takes a number from 1 to {end}; without one it lists them")
    await _fork(session, at, "Forked" if at == end else f"Forked before message {at}")


def _last(session: "Session", verb: str) -> int:
    if not session.conversation.said:
        raise WorkshopError(f"There is no message to {verb}")
    return len(session.conversation.said)


async def _fork(session: "Session", at: int, title: str, *, send: bool = False) -> None:
    """Message `at` is sent again, or else handed to the editor."""
    parent = session.conversation
    text = "".join(parent.said[at - 1 : at])
    options = replace(parent.options, model=None)  # the record has the one now selected
    run = session.host.fork(parent.record.id, at, options, Opening(text if send else ""))
    await session.replace(run, parent.options, title, abandon=True)
    if text and not send:
        session.conversation.handed_back.insert(0, text)
