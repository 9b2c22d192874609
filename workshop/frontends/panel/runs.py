"""These routes start, read and steer runs. No run lives in this process."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote
from weakref import WeakValueDictionary

from msgspec import Meta, field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from workshop.errors import WorkshopError
from workshop.events import from_json
from workshop.frontends.panel.bodies import Body, Reply, number_in
from workshop.frontends.panel.drawing import drawn, with_file
from workshop.frontends.panel.feed import Feeds, history
from workshop.frontends.panel.uploads import WithUploads, as_files
from workshop.journal import RunRecord
from workshop.json_events import Post
from workshop.messages import Json
from workshop.reports import exports, listing
from workshop.reports.figures import cost
from workshop.reports.prompts import prompt_of
from workshop.runtime import Fork, Host, Launch, Opening, Options, Resume, Start, follower
from workshop.runtime.detached import detach
from workshop.runtime.past import inputs, resume_point
from workshop.text import printable, well_formed

_MOST_LISTED = 100


class KeyedBody(Body):
    key: Annotated[str, Meta(min_length=8, max_length=200)]

    @property
    def run_id(self) -> str:
        """The same key names the same run, for this server and the next."""
        return hashlib.sha256(self.key.encode()).hexdigest()[:12]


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
    kind: Literal["message", "queue", "command", "model", "approval", "stop"]
    text: str = ""
    name: str = ""


class Runs:
    def __init__(self, host: Host, feeds: Feeds) -> None:
        self._host, self._journal, self._feeds = host, host.journal, feeds
        self._limit = host.config.limits.text_bytes
        self._launching = WeakValueDictionary[str, asyncio.Lock]()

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
        runs = self._journal.runs(words, limit=_MOST_LISTED + 1)
        shown = await asyncio.gather(*map(self._listed, runs[:_MOST_LISTED]))
        return Reply({"runs": shown, "has_more": len(runs) > len(shown)})

    async def describe(self, request: Request) -> Response:
        run = self._run(request)
        ending = None if run.status == "running" else drawn(from_json(run.finished_event()))
        if ending and run.status == "completed" and (name := run.settings.output_name):
            with contextlib.suppress(WorkshopError):  # the agent wrote none
                text = await asyncio.to_thread(self._host.output, run)
                ending = with_file(ending, name, text or "")
        more = {"roles": run.settings.roles, "takes_input": run.settings.takes_input}
        return Reply(listing.summary(run) | more | {"ending": ending})

    async def can_resume(self, request: Request) -> Response:
        """This is kept apart from `describe`, since it reads the whole run."""
        run = self._run(request)
        point = resume_point(run, self._journal.entries(run.id), has_text=False, has_input=True)
        return Reply({"can_resume": run.status != "running" and point is not None})

    async def events(self, request: Request) -> Response:
        run = self._run(request)
        before = number_in(request, "before") or self._journal.last_seq(run.id) + 1
        return Reply(history(self._journal, run.id, before))

    async def live(self, request: Request) -> Response:
        lines = self._feeds.lines(self._run(request), number_in(request, "after"))
        return StreamingResponse(lines, media_type="application/x-ndjson")

    async def prompt(self, request: Request) -> Response:
        entries = self._journal.entries(self._run(request).id)
        prompt = await asyncio.to_thread(prompt_of, entries, request.path_params["round"])
        return Reply(prompt | {"cost": cost(prompt["metrics"])})

    async def export(self, request: Request) -> Response:
        run, form = self._run(request), request.path_params["format"]
        lines = await asyncio.to_thread(list, exports.lines(self._host, run, form))
        name = f"{run.id}.{exports.SUFFIXES[form]}"
        return _download(name, "".join(f"{line}\n" for line in lines))

    async def output(self, request: Request) -> Response:
        run = self._run(request)
        if not (name := run.settings.output_name):
            raise WorkshopError(f"{run.agent} declares no output file")
        text = await asyncio.to_thread(self._host.output, run)
        return _download(Path(name).name, text or "")

    async def post(self, request: Request) -> Response:
        body = await PostBody.of(request, self._limit)
        with as_files(body.uploads) as files:
            post = Post(body.kind, body.text, body.name, files)
            await follower.send(self._journal, self._run(request), post)
        return Reply({})

    async def cancel(self, request: Request) -> Response:
        return Reply(listing.summary(await follower.cancel(self._journal, self._run(request))))

    async def start(self, request: Request) -> Response:
        body = await StartBody.of(request, self._limit)
        start = Start(body.agent, args=body.args, input=body.input, id=body.run_id)
        options = Options(body.model, body.roles, attended=True)
        opening, workspace = Opening(body.text), self._host.config.workspace
        return await self._launch(body.run_id, start, options, opening, workspace, self._exists)

    async def fork(self, request: Request) -> Response:
        body, run = await ForkBody.of(request, self._limit), self._run(request)
        said = [seq for seq, text in inputs(self._journal.entries(run.id)) if text is not None]
        at = len(said) + 1 if body.before is None else sum(seq < body.before for seq in said)
        fork, options = Fork(run.id, at, id=body.run_id), Options(attended=True)
        workspace = Path(run.workspace)
        return await self._launch(body.run_id, fork, options, Opening(), workspace, self._exists)

    async def resume(self, request: Request) -> Response:
        body, run = await ResumeBody.of(request, self._limit), self._run(request)

        if body.uploads and not body.text.strip():
            raise WorkshopError("type a message to go with the files, or resume first")

        def is_done(run_id: str) -> bool:  # with text, being live is not all that was asked
            return not body.text and self._journal.find(run_id).status == "running"

        options, workspace = Options(body.model, body.roles, attended=True), Path(run.workspace)
        with as_files(body.uploads) as files:
            opening = Opening(body.text, files)
            return await self._launch(run.id, Resume(run.id), options, opening, workspace, is_done)

    async def _launch(
        self,
        run_id: str,
        launch: Launch,
        options: Options,
        opening: Opening,
        workspace: Path,
        is_done: Callable[[str], bool],
    ) -> Response:
        """Launch the run once, however often it is asked for."""
        if not workspace.is_dir():
            raise WorkshopError(f"the run's folder {workspace} is gone; put it back to go on")
        async with self._launching.setdefault(run_id, asyncio.Lock()):
            try:
                if not is_done(run_id):
                    await detach(launch, options, opening, workspace)
            except WorkshopError:
                if not is_done(run_id):  # else another server was first
                    raise
        return Reply({"id": run_id})

    async def _listed(self, run: RunRecord) -> Json:
        return listing.summary(run) | {"waits_for": await follower.waits_for(self._journal, run)}

    def _exists(self, run_id: str) -> bool:
        return any(run.id == run_id for run in self._journal.runs(run_id))

    def _run(self, request: Request) -> RunRecord:
        return self._journal.find(request.path_params["run"])


def _download(name: str, text: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
    return Response(well_formed(text), headers=headers, media_type="application/octet-stream")
