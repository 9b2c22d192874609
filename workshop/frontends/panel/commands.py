"""The page as the front end of slash commands, which its buttons for going back run too."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from workshop.engine import Engine
from workshop.frontends import commands
from workshop.frontends.commands.front_end import Between, FrontEnd, Item, Items, until_started
from workshop.frontends.http import Body, JsonReply, Key, number_in
from workshop.frontends.intake import Offered
from workshop.frontends.panel.remedies import require_folder
from workshop.frontends.panel.routes import Routes
from workshop.types.changes import Change, FileRestore, RestorePlan
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Fork, Options, Post, Resume
from workshop.types.records import RunRecord
from workshop.types.state import RunState
from workshop.util.text import one_line, visible, visible_line
from workshop.views.markup import code_block

_ANSWER_SECONDS = 600  # After this, a question counts as declined.
_MOST_DIFF = 100_000  # characters of one file's diff


class CommandBody(Body, kw_only=True):
    """A line to act on, or else the answer to what the command with this key has asked."""

    key: Key
    line: str = ""
    answer: str | None = None
    is_button: bool = (
        False  # Then the line is a built-in command, even if the agent has replaced it.
    )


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


class CommandRoutes(Routes):
    def __init__(self, engine: Engine, offered: Offered) -> None:
        super().__init__(engine, offered)
        self._running: dict[str, tuple[Page, asyncio.Task[Post | None]]] = {}  # by key

    def routes(self) -> list[Route]:
        return [
            Route("/runs/{run}/command", self.command, methods=["POST"]),
            Route("/runs/{run}/changes", self.changes),
        ]

    async def command(self, request: Request) -> Response:
        """Run a command until it ends or asks something. The page sends any other line itself."""
        body, run = await CommandBody.of(request, self._limit), self._run(request)
        if body.line:
            if run.status == "waiting" and not body.is_button:
                await self._engine.wake(run, attended=True)  # Only a process knows its commands.
            page = await self._page(run, body)
            if not (parsed := commands.parse(body.line, page)):
                return JsonReply({"send": {}})
            running = asyncio.create_task(commands.run(*parsed, page))
            self._running[body.key] = page, running
            running.add_done_callback(lambda _: self._running.pop(body.key, None))
        elif body.key in self._running:
            page, running = self._running[body.key]
            page.answers.put_nowait(body.answer)
        else:
            raise WorkshopError("that command no longer waits for an answer; type it again")

        asking = asyncio.ensure_future(page.questions.get())
        either: list[asyncio.Future[Any]] = [running, asking]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not asking.cancel():
            return JsonReply({"question": asking.result()})
        if post := running.result():
            return JsonReply({"send": {"kind": post.kind, "name": post.name, "text": post.text}})
        return JsonReply({"id": page.record.id, "shown": page.shown, "text": page.handed_back})

    async def _page(self, run: RunRecord, body: CommandBody) -> Page:
        """Make a front end that has the run's state as it is now."""
        follower = self._engine.attach(run.id)
        following = follower.begin()
        try:
            await until_started(follower.state, time.monotonic())
            state = replace(
                follower.state, commands={} if body.is_button else follower.state.commands
            )
            return Page(self._engine, follower.record, state, body.key)
        finally:
            follower.leave()
            await following

    async def changes(self, request: Request) -> Response:
        """List the changes of a turn: by default, of the last one that had side effects."""
        engine, run = self._engine, self._run(request)
        said = RunState.of(engine.log(run).events()).messages
        turns = [turn for turn in engine.changing_turns(run) if turn <= len(said)]
        turn = number_in(request, "turn") or max(turns, default=0)
        changes = await engine.changes(run, turn) if turn else []
        return JsonReply(
            {
                "turns": [{"turn": at, "text": one_line(said[at - 1])} for at in turns],
                "turn": turn,
                "later_turns": max(len(said) - turn, 0),
                "changes": list(map(_drawn, changes)),
                "can_unrestore": bool((await engine.plan_unrestore(run)).files),
            }
        )


def _drawn(change: Change) -> Json:
    lines = change.diff.split("\n")
    body = [line for line in lines[:2] if not line.startswith(("--- ", "+++ "))] + lines[2:]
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
