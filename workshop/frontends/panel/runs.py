"""These routes start, read and steer runs. No run lives in this process."""

import asyncio
import contextlib
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from msgspec import Meta, field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from workshop.engine import Engine
from workshop.errors import Code, WorkshopError
from workshop.frontends.panel.bodies import Body, Reply, number_in
from workshop.frontends.panel.drawing import asking, drawn, with_file
from workshop.frontends.panel.feed import Feeds, history
from workshop.frontends.panel.uploads import WithUploads, as_files
from workshop.launch import Fork, Opening, Options, Resume, Start
from workshop.messages import Json
from workshop.posts import Post
from workshop.records import RunRecord
from workshop.reports import exports, listing
from workshop.reports.figures import cost
from workshop.reports.prompts import prompt_of
from workshop.text import printable, well_formed

_MOST_LISTED = 100


class KeyedBody(Body):
    """A request that is sent twice with one key makes one run."""

    key: Annotated[str, Meta(min_length=8, max_length=200)]


class StartBody(KeyedBody):
    agent: str
    text: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    input: str | None = None
    model: str | None = None
    roles: dict[str, str] = field(default_factory=dict)


class ForkBody(KeyedBody):
    before: int | None = None  # the seq of a message's event; without one, the fork has them all


class ResumeBody(WithUploads):
    text: str = ""
    model: str | None = None
    roles: dict[str, str] = field(default_factory=dict)


class PostBody(WithUploads, kw_only=True):
    kind: Literal["message", "queue", "command", "model", "approval", "answer", "stop"]
    text: str = ""
    name: str = ""


class Runs:
    def __init__(self, engine: Engine, feeds: Feeds) -> None:
        self._engine, self._feeds = engine, feeds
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
            Route("/runs/{run}/post", self.post, methods=["POST"]),
            Route("/runs/{run}/cancel", self.cancel, methods=["POST"]),
            Route("/runs/{run}/resume", self.can_resume),
            Route("/runs/{run}/resume", self.resume, methods=["POST"]),
            Route("/runs/{run}/fork", self.fork, methods=["POST"]),
        ]

    async def search(self, request: Request) -> Response:
        words = printable(request.query_params.get("words", ""))[:200]
        runs = self._engine.runs(words, limit=_MOST_LISTED + 1)
        shown = await asyncio.gather(*map(self._listed, runs[:_MOST_LISTED]))
        return Reply({"runs": shown, "has_more": len(runs) > len(shown)})

    async def describe(self, request: Request) -> Response:
        run = self._run(request)
        ending = None if run.status in ("queued", "running") else drawn(run.finished_event())
        if ending and run.status == "completed" and (name := run.settings.output_name):
            with contextlib.suppress(WorkshopError):  # the agent wrote none
                text = await asyncio.to_thread(self._engine.output, run)
                ending = with_file(ending, name, text or "")
        more: Json = {"roles": run.settings.roles, "takes_input": run.settings.takes_input}
        more["asking"] = asking(run.outcome.waits)
        return Reply(listing.summary(run) | more | {"ending": ending})

    async def can_resume(self, request: Request) -> Response:
        """This is kept apart from `describe`, since it reads the whole run."""
        return Reply({"can_resume": self._engine.can_resume(self._run(request))})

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

    async def post(self, request: Request) -> Response:
        body = await PostBody.of(request, self._limit)
        with as_files(body.uploads) as files:
            post = Post(body.kind, body.text, body.name, files)
            await self._engine.post(self._run(request).id, post)
        return Reply({})

    async def cancel(self, request: Request) -> Response:
        return Reply(listing.summary(await self._engine.cancel(self._run(request).id)))

    async def start(self, request: Request) -> Response:
        body = await StartBody.of(request, self._limit)
        start = Start(body.agent, args=body.args, input=body.input, key=body.key)
        options = Options(body.model, body.roles, attended=True)
        return Reply({"id": (await self._engine.detach(start, options, Opening(body.text))).id})

    async def fork(self, request: Request) -> Response:
        body, run = await ForkBody.of(request, self._limit), self._run_with_folder(request)
        said = self._engine.log(run).message_seqs
        at = len(said) + 1 if body.before is None else sum(seq < body.before for seq in said)
        fork = await self._engine.detach(Fork(run.id, at, key=body.key), Options(attended=True))
        return Reply({"id": fork.id})

    async def resume(self, request: Request) -> Response:
        body, run = await ResumeBody.of(request, self._limit), self._run_with_folder(request)
        if body.uploads and not body.text.strip():
            raise WorkshopError("type a message to go with the files, or resume first")
        options = Options(body.model, body.roles, attended=True)
        try:
            with as_files(body.uploads) as files:
                await self._engine.detach(Resume(run.id), options, Opening(body.text, files))
        except WorkshopError as error:
            if (
                error.code is not Code.RUN_IS_LIVE or body.text
            ):  # Without text, that is all we want.
                raise
        return Reply({"id": run.id})

    def _run_with_folder(self, request: Request) -> RunRecord:
        if not Path((run := self._run(request)).workspace).is_dir():
            raise WorkshopError(f"the run's folder {run.workspace} is gone; put it back to go on")
        return run

    async def _listed(self, run: RunRecord) -> Json:
        return listing.summary(run) | {"waits_for": await self._engine.waits_for(run)}

    def _run(self, request: Request) -> RunRecord:
        return self._engine.find(request.path_params["run"])


def _download(name: str, text: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
    return Response(well_formed(text), headers=headers, media_type="application/octet-stream")
