"""These routes start, read and steer runs. No run lives in this process."""

import asyncio
import base64
import contextlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from msgspec import Meta, field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from workshop.agentfile.arguments import build_args
from workshop.engine import Engine
from workshop.errors import Code, WorkshopError
from workshop.frontends.offered import Offered
from workshop.frontends.panel.bodies import Body, Reply, number_in
from workshop.frontends.panel.drawing import asking, drawn, with_file
from workshop.frontends.panel.feed import Feeds, history
from workshop.frontends.panel.once import Once
from workshop.frontends.panel.run_list import run_list
from workshop.frontends.panel.uploads import WithUploads, as_files
from workshop.launch import Fork, Opening, Options, Resume, Start
from workshop.messages import Json
from workshop.posts import Post
from workshop.records import RunRecord
from workshop.reports import exports, listing
from workshop.reports.figures import cost
from workshop.reports.given import given
from workshop.reports.prompts import prompt_of
from workshop.state import RunState
from workshop.text import printable, well_formed

_MOST_GIVEN = 20_000  # characters of an arg or an input file that the page is sent
_PICTURE = re.compile(r"data:(image/(?:png|jpeg|gif|webp));base64,")

Key = Annotated[str, Meta(min_length=8, max_length=200)]


class KeyedBody(Body):
    """A request that is sent twice with one key makes one run."""

    key: Key


class StartBody(KeyedBody):
    agent: str
    text: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    input: str | None = None
    model: str | None = None
    roles: dict[str, str] = field(default_factory=dict)


class ForkBody(KeyedBody):
    before: int | None = None  # the seq of a message's event; without one, the fork has them all


class UndoBody(KeyedBody):
    retry: bool = False  # The message is sent again, where it is otherwise handed back.


class ResumeBody(WithUploads):
    key: Key | None = None
    reload: bool = False
    renews_budget: bool = False  # by as much as the run's remedy says
    text: str = ""
    model: str | None = None
    roles: dict[str, str] = field(default_factory=dict)


class PostBody(WithUploads, kw_only=True):
    kind: Literal["message", "queue", "command", "model", "approval", "answer", "stop"]
    text: str = ""
    name: str = ""
    key: Key | None = None


class Runs:
    def __init__(self, engine: Engine, offered: Offered, feeds: Feeds) -> None:
        self._engine, self._offered, self._feeds = engine, offered, feeds
        self._once = Once()
        self._limit = engine.config.limits.text_bytes

    def routes(self) -> list[Route]:
        return [
            Route("/runs", self.search),
            Route("/runs", self.start, methods=["POST"]),
            Route("/runs/{run}", self.describe),
            Route("/runs/{run}/events", self.events),
            Route("/runs/{run}/live", self.live),
            Route("/runs/{run}/rounds/{round:int}", self.prompt),
            Route("/runs/{run}/export/{format}", self.export),
            Route("/runs/{run}/output", self.output),
            Route("/runs/{run}/pictures/{hash}", self.picture),
            Route("/runs/{run}/undo", self.undo, methods=["POST"]),
            Route("/runs/{run}/post", self.post, methods=["POST"]),
            Route("/runs/{run}/cancel", self.cancel, methods=["POST"]),
            Route("/runs/{run}/resume", self.can_resume),
            Route("/runs/{run}/resume", self.resume, methods=["POST"]),
            Route("/runs/{run}/fork", self.fork, methods=["POST"]),
        ]

    async def search(self, request: Request) -> Response:
        words = printable(request.query_params.get("words", ""))[:200]
        return Reply(await run_list(self._engine, words))

    async def describe(self, request: Request) -> Response:
        run = self._run(request)
        ending = None if run.status in ("queued", "running") else drawn(run.finished_event())
        if ending and run.status == "completed" and (name := run.settings.output_name):
            with contextlib.suppress(WorkshopError):  # the agent wrote none
                text = await asyncio.to_thread(self._engine.output, run)
                ending = with_file(ending, name, text or "")
        program = self._engine.program(run)
        has_roles = any(role.get("declared") for role in program["roles"].values())
        more: Json = {
            "roles": run.settings.roles,
            "takes_input": run.settings.takes_input,
            # A role keeps the model that it had at the launch.
            "can_switch_model": run.settings.reads_selection or not has_roles,
            "asking": asking(run.outcome.waits),
            "given": [(name, text[:_MOST_GIVEN]) for name, text in given(program)],
            "cost_text": run.spent.cost_text,
            "upload_bytes": self._limit * 3 // 4,  # They travel as base64.
            "editable": self._editable(run),
        }
        return Reply(listing.summary(run) | more | {"ending": ending})

    async def can_resume(self, request: Request) -> Response:
        """This is kept apart from `describe`, since it reads the whole run."""
        run = self._run(request)
        log = self._engine.log(run)
        untaken = [message.as_typed for message in log.untaken()]
        queued, unsent = (untaken, []) if run.status == "waiting" else ([], untaken)
        typed = {"queued": queued, "unsent": "\n".join(unsent or log.returned())}
        return Reply({"can_resume": self._engine.can_resume(run), **typed})

    async def events(self, request: Request) -> Response:
        return Reply(history(self._engine, self._run(request), number_in(request, "before")))

    async def live(self, request: Request) -> Response:
        lines = self._feeds.lines(self._run(request), number_in(request, "after"))
        return StreamingResponse(lines, media_type="application/x-ndjson")

    async def prompt(self, request: Request) -> Response:
        entries = self._engine.log(self._run(request)).entries
        prompt = await asyncio.to_thread(prompt_of, entries, request.path_params["round"])
        return Reply(prompt | {"cost": cost(prompt["metrics"])})

    async def export(self, request: Request) -> Response:
        run, form = self._run(request), request.path_params["format"]
        lines = await asyncio.to_thread(list, exports.lines(self._engine, run, form))
        name = f"{run.id}.{exports.SUFFIXES[form]}"
        return _download(name, "".join(f"{line}\n" for line in lines))

    async def output(self, request: Request) -> Response:
        run = self._run(request)
        if not (name := run.settings.output_name):
            raise WorkshopError(f"{run.agent} declares no output file")
        text = await asyncio.to_thread(self._engine.output, run)
        return _download(Path(name).name, text or "")

    async def picture(self, request: Request) -> Response:
        url = self._engine.pictures(self._run(request)).get(request.path_params["hash"], "")
        if not (head := _PICTURE.match(url)):
            raise WorkshopError("this run has no such picture")
        return Response(base64.b64decode(url[head.end() :]), media_type=head[1])

    async def post(self, request: Request) -> Response:
        body = await PostBody.of(request, self._limit)

        async def deliver() -> None:
            with as_files(body.uploads) as files:
                post = Post(body.kind, body.text, body.name, files)
                await self._engine.post(self._run(request).id, post)

        await self._once.do(body.key, deliver)
        return Reply({})

    async def cancel(self, request: Request) -> Response:
        return Reply(listing.summary(await self._engine.cancel(self._run(request).id)))

    async def start(self, request: Request) -> Response:
        body = await StartBody.of(request, self._limit)
        agent = await asyncio.to_thread(self._offered.find(body.agent).load)
        build_args(agent, body.args, body.text, names_flags=False)  # A form has no flags.
        start = Start(body.agent, args=body.args, input=body.input, key=body.key)
        options = Options(body.model, body.roles, attended=True)
        return Reply({"id": (await self._engine.detach(start, options, Opening(body.text))).id})

    async def fork(self, request: Request) -> Response:
        body, run = await ForkBody.of(request, self._limit), self._run_with_folder(request)
        said = self._engine.log(run).message_seqs
        at = len(said) + 1 if body.before is None else sum(seq < body.before for seq in said)
        fork = await self._engine.detach(Fork(run.id, at, key=body.key), Options(attended=True))
        return Reply({"id": fork.id})

    async def undo(self, request: Request) -> Response:
        """A fork from before the last message takes the run's place, as in the terminal."""
        body, run = await UndoBody.of(request, self._limit), self._run_with_folder(request)
        if not (said := RunState.of(self._engine.log(run).events()).messages):
            raise WorkshopError("there is no message to take back")
        launch = Fork(run.id, len(said), key=body.key, carries_spending=True)
        opening = Opening(said[-1] if body.retry else "")
        fork = await self._engine.detach(launch, Options(attended=True), opening)
        await self._engine.cancel(run.id)
        return Reply({"id": fork.id, "text": "" if body.retry else said[-1]})

    async def resume(self, request: Request) -> Response:
        body, run = await ResumeBody.of(request, self._limit), self._run_with_folder(request)
        await self._once.do(body.key, lambda: self._resume(run, body))
        return Reply({"id": run.id})

    async def _resume(self, run: RunRecord, body: ResumeBody) -> None:
        if body.uploads and not body.text.strip():
            raise WorkshopError("type a message to go with the files, or resume first")
        budget = run.remedy.budget if body.renews_budget and run.remedy else None
        options = Options(body.model, body.roles, attended=True, budget=budget, reload=body.reload)
        try:
            with as_files(body.uploads) as files:
                await self._engine.detach(Resume(run.id), options, Opening(body.text, files))
        except WorkshopError as error:
            # Without text, a live run is all that we want.
            if error.code is not Code.RUN_IS_LIVE or body.text:
                raise

    def _run_with_folder(self, request: Request) -> RunRecord:
        if not Path((run := self._run(request)).workspace).is_dir():
            raise WorkshopError(f"the run's folder {run.workspace} is gone; put it back to go on")
        return run

    def _editable(self, run: RunRecord) -> Json | None:
        """The listed agent that the run came from, and the line of it that its error cites."""
        for entry in self._engine.catalog.entries():
            if str(entry.path) == run.settings.path:
                cited = re.search(rf"{re.escape(entry.file)}:(\d+)", run.outcome.error or "")
                return {"name": entry.name, "line": cited and int(cited[1])}
        return None

    def _run(self, request: Request) -> RunRecord:
        return self._engine.find(request.path_params["run"])


def _download(name: str, text: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
    return Response(well_formed(text), headers=headers, media_type="application/octet-stream")
