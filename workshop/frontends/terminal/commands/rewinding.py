"""The commands that go back: to an earlier run, or to an earlier point of this one."""

from functools import partial

from msgspec.structs import replace

from workshop.changes import FileRestore
from workshop.errors import WorkshopError
from workshop.events import RunFinished
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.commands import files
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.picker import choose_run, run_items
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import GREY, Row, hang, is_dumb, paint
from workshop.launch import Fork, Opening, Options, Resume
from workshop.text import one_line

_MOST_LISTED = 15


async def resume(tabs: Tabs, reference: str | None) -> None:
    engine, current = tabs.engine, tabs.current
    reference = reference or await choose_run(engine, tabs.choose, but=current.record.id)
    if not reference:
        return
    record = engine.find(reference)
    for conversation in tabs.conversations:
        if conversation.record.id == record.id and not conversation.finished.done():
            if conversation is current:
                raise WorkshopError("That run is the one on screen")
            return tabs.show(conversation)
    options = Options(attended=True, allow=current.options.allow, sandbox=current.options.sandbox)
    run = await engine.open(Resume(record.id), options)
    if not run.is_local:
        current.view.tell(partial(_ending, record.label), await run.finish())
    else:
        await tabs.replace(run, options, f"Resumed {record.agent} {record.label}")


async def run_choices(tabs: Tabs) -> list[Item]:
    return run_items(tabs.engine)


def _ending(label: str, end: RunFinished, width: int) -> list[Row]:
    rows = cards.note(f"Run {label} has {end.status} and takes no more input.", width)
    if end.error:
        return [*rows, "", *cards.error(end.error, width)]
    result = end.result or end.last_reply
    return [*rows, "", *cards.result(result, width)] if result else rows


async def runs(tabs: Tabs, words: str) -> None:
    tell = tabs.current.view.tell
    if items := run_items(tabs.engine, words):
        tell(_listing, items)
    else:
        tell(cards.note, f"No run mentions '{words}'." if words else "There are no runs yet.")


def _listing(items: list[Item], width: int) -> list[Row]:
    rows = []
    for item in items[:_MOST_LISTED]:
        about = item.detail.removesuffix(f" · {item.value}")
        rows += hang(paint(f"{item.value}  ", GREY), f"{item.name} · {about}", width)
    more = "`workshop runs` lists them all, and " if len(items) > _MOST_LISTED else ""
    return [*rows, "", *cards.note(f"{more}/resume ID goes on with one.", width)]


async def undo(tabs: Tabs, _: str) -> None:
    at = _last_message(tabs, "undo")
    await _fork(tabs, at, f"Undid message {at}")


async def retry(tabs: Tabs, _: str) -> None:
    at = _last_message(tabs, "retry")
    await _fork(tabs, at, f"Trying message {at} again", send=True)


async def fork(tabs: Tabs, number: str | None) -> None:
    said = tabs.current.state.messages
    end = len(said) + 1
    if not number:
        labels = enumerate([*map(one_line, said), "The end: keep every message"], 1)
        if is_dumb():  # whose menus number their items
            items = [Item(str(n), label=label) for n, label in labels]
        else:
            items = [Item(str(n), label=f"{n}. {text}" if n < end else text) for n, text in labels]
            items.reverse()
        if not (number := await tabs.choose("Fork before", items, "")):
            return
    if not (number.isdecimal() and len(number) < 10 and 1 <= (at := int(number)) <= end):
        raise WorkshopError(f"/fork takes a number from 1 to {end}; without one it lists them")
    await _fork(tabs, at, "Forked" if at == end else f"Forked before message {at}")


def _last_message(tabs: Tabs, verb: str) -> int:
    if not tabs.current.state.messages:
        raise WorkshopError(f"There is no message to {verb}")
    return len(tabs.current.state.messages)


async def _fork(tabs: Tabs, at: int, title: str, *, send: bool = False) -> None:
    """Branch off before message `at`, which is sent again or else handed to the editor."""
    parent = tabs.current
    text = "".join(parent.state.messages[at - 1 : at])
    # What a turn under way has changed is only known once it has been cut off.
    is_under_way = parent.is_busy
    chosen = [] if is_under_way else await _choose_files(tabs, at)
    if chosen is None:
        return parent.view.tell(cards.note, "Nothing was changed.")
    options = replace(parent.options, model=None)  # the record has the one now selected
    run = await tabs.engine.open(
        Fork(parent.record.id, at, carries_spending=True), options, Opening(text if send else "")
    )

    async def restore_files() -> None:
        wanted = await _choose_files(tabs, at) if is_under_way else chosen
        try:
            await files.restore(tabs, run.record, wanted or [])
        except WorkshopError as error:
            parent.view.tell(cards.error, f"The files were not all restored: {error}")

    await tabs.replace(run, parent.options, title, abandon=True, between=restore_files)
    if text and not send:
        tabs.current.handed_back.insert(0, text)


async def _choose_files(tabs: Tabs, at: int) -> list[FileRestore] | None:
    """Ask which files to restore. If none can be, say why, and let the conversation go back."""
    try:
        plan = await tabs.engine.plan_restore(tabs.current.record, at)
    except WorkshopError as error:
        tabs.current.view.tell(cards.warning, f"The files stay as they are: {error}")
        return []
    return await files.choose(tabs, plan)
