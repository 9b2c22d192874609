"""The page as the front end of slash commands, which its buttons for going back run too."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from workshop.engine import Engine
from workshop.frontends import commands
from workshop.frontends.commands.front_end import (
    COMMANDS,
    TERMINAL_ONLY,
    Between,
    FrontEnd,
    Item,
    Items,
    until_started,
)
from workshop.frontends.panel.remedies import require_folder
from workshop.frontends.panel.routes import Count, Key, Panel, Routes
from workshop.types.changes import Change, FileRestore, RestorePlan
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Fork, Options, Post, Resume
from workshop.types.records import RunRecord
from workshop.types.state import RunState
from workshop.util.text import one_line, visible, visible_line
from workshop.views.markup import code_block
from workshop.views.phrases import diff_lines

_ANSWER_SECONDS = 600  # After this, a question counts as declined.
_MOST_DIFF = 100_000  # characters of one file's diff

routes = Routes()


class Page(FrontEnd):
    """Gathers what one command shows, for the page to draw when the command ends or asks."""

    def __init__(self, engine: Engine, record: RunRecord, state: RunState, key: str) -> None:
        self.engine, self.options = engine, Options(attended=True)
        self.shown: list[Json] = []
        self.handed_back = ""
        self.questions, self.answers = asyncio.Queue[Json](), asyncio.Queue[str | None]()
        self._record, self._state, self._key = record, state, key

    @property
    def record(self) -> RunRecord:
        return self._record

    @property
    def state(self) -> RunState:
        return self._state

    def say(self, text: str) -> None:
        self.shown.append({"text": text})

    warn = say

    def show_list(self, title: str, items: Sequence[Item]) -> None:
        self.shown.append({"text": title, "items": list(map(_row, items))})

    def show_changes(self, title: str, changes: Sequence[Change]) -> None:
        self.shown.append({"text": title, "changes": list(map(_drawn, changes))})

    def hand_back(self, text: str) -> None:
        self.handed_back = text

    async def choose(self, title: str, items: Items, current: str = "") -> str | None:
        items = items if isinstance(items, Sequence) else await items
        shown, self.shown = self.shown, []
        self.questions.put_nowait({"title": title, "shown": shown, "items": list(map(_row, items))})
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self.answers.get(), _ANSWER_SECONDS)
        return None

    async def choose_files(self, plan: RestorePlan) -> list[FileRestore] | None:
        chosen = await super().choose_files(plan)
        if plan.irreversible and not plan.files:  # The list would vanish with this run's view.
            is_sure = await self.choose("Take back the conversation?", [Item("Go back")])
            return chosen if is_sure else None
        return chosen

    async def post(self, post: Post) -> None:
        await self.engine.post(self.record.id, post)

    async def restart(self) -> None:
        old, options = require_folder(self.record), replace(self.options, model=self.model)
        self._record = (await self.engine.restart(old, options, detached=True)).record
        with contextlib.suppress(WorkshopError):  # It may have ended already.
            if self.state.is_busy:
                await self.engine.post(old.id, Post("stop"))
            await self.engine.post(old.id, Post("end_input"))

    async def switch(
        self,
        launch: Fork | Resume,
        options: Options,
        title: str,
        message: str = "",
        between: Between | None = None,
    ) -> None:
        old = require_folder(self.record)
        if isinstance(launch, Fork):
            launch = replace(launch, key=self._key)
        self._record = (await self.engine.detach(launch, options)).record
        if self.record.id != old.id:
            await self.engine.cancel(old.id)  # Its jobs end before any file is restored.
        if between:
            await between(self.record)
        if message:
            await self.post(Post("queue", message))


_running: dict[str, tuple[Page, asyncio.Task[Post | None]]] = {}  # by key


@routes.post("/runs/{run}/command")
async def command(
    panel: Panel,
    run: RunRecord,
    key: Key,
    line: str = "",
    answer: str | None = None,  # in place of a line, to what the command with this key has asked
    is_button: bool = False,  # Then it is a built-in command, even if the agent has replaced that.
    has_resumed: bool = False,
) -> Json:
    """Run a command until it ends or asks something. The page sends any other line itself."""
    if line:
        if run.status == "waiting" and not is_button:
            await panel.engine.wake(run, attended=True)  # Only a process knows its commands.
        page = await _page(panel.engine, run, key, is_button=is_button)
        if not (parsed := commands.parse(line, page)):
            return {"send": {}}
        if not has_resumed and _needs_resume(panel.engine, run, parsed[0]):
            return {"needs_resume": True}
        running = asyncio.create_task(commands.run(*parsed, page))
        _running[key] = page, running
        running.add_done_callback(lambda _: _running.pop(key, None))
    elif key in _running:
        page, running = _running[key]
        page.answers.put_nowait(answer)
    else:
        raise WorkshopError("that command no longer waits for an answer; type it again")

    asking = asyncio.ensure_future(page.questions.get())
    either: list[asyncio.Future[Any]] = [running, asking]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if not asking.cancel():
        return {"question": asking.result()}
    if post := running.result():
        return {"send": {"kind": post.kind, "name": post.name, "text": post.text}}
    return {"id": page.record.id, "shown": page.shown, "text": page.handed_back}


def _needs_resume(engine: Engine, run: RunRecord, typed: str) -> bool:
    """Whether the run has stopped, and the command can only be one of its agent's."""
    built_in = (*COMMANDS, *TERMINAL_ONLY)
    if run.status in ("queued", "running", "waiting") or not run.settings.takes_input:
        return False
    return not any(name.startswith(typed.lower()) for name in built_in) and engine.can_resume(run)


async def _page(engine: Engine, run: RunRecord, key: str, *, is_button: bool) -> Page:
    """Make a front end that has the run's state as it is now."""
    follower = engine.attach(run.id)
    following, state = follower.begin(), follower.state
    try:
        await until_started(state, time.monotonic())
        state = replace(state, commands={} if is_button else state.commands)
        return Page(engine, follower.record, state, key)
    finally:
        follower.leave()
        await following


@routes.get("/runs/{run}/changes")
async def changes(panel: Panel, run: RunRecord, turn: Count = 0) -> Json:
    """List the changes of a turn: by default, of the last one that had side effects."""
    engine = panel.engine
    said = RunState.of(engine.log(run).events()).messages
    turns = [at for at in engine.changing_turns(run) if at <= len(said)]
    turn = turn or max(turns, default=0)
    return {
        "turns": [{"turn": at, "text": one_line(said[at - 1])} for at in turns],
        "turn": turn,
        "later_turns": max(len(said) - turn, 0),
        "changes": list(map(_drawn, await engine.changes(run, turn) if turn else [])),
        "can_unrestore": bool((await engine.plan_unrestore(run)).files),
    }


def _drawn(change: Change) -> Json:
    body = diff_lines(change.diff)
    diff = visible("\n".join(body)[:_MOST_DIFF])
    ellipsis = "\n…" if len(change.diff) > _MOST_DIFF else ""
    return {
        "name": visible_line(change.name),
        "kind": change.kind,
        "added": sum(line.startswith("+") for line in body),
        "removed": sum(line.startswith("-") for line in body),
        "html": diff and code_block(diff + ellipsis, "diff"),
    }


def _row(item: Item) -> Json:
    return asdict(item) | {"name": item.name}
