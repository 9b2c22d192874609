"""These routes start, read and steer runs. No run lives in this process."""

import asyncio
import base64
import contextlib
import re
from pathlib import Path
from typing import Any, Literal

from msgspec import field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from workshop.agentfile.arguments import build_args
from workshop.engine import Engine
from workshop.frontends.commands.front_end import COMMANDS
from workshop.frontends.http import (
    Body,
    JsonReply,
    Key,
    WithUploads,
    as_download,
    number_in,
    upload_bytes,
)
from workshop.frontends.intake import Offered, as_files
from workshop.frontends.panel import remedies
from workshop.frontends.panel.batches import recounted
from workshop.frontends.panel.feed import Feeds, asking, drawn, history, outline, with_file
from workshop.frontends.panel.routes import Routes
from workshop.frontends.panel.sources import Sources
from workshop.types.errors import Code, WorkshopError
from workshop.types.messages import Json, as_one_message, parse_attachments, split_off_files
from workshop.types.options import Fork, Opening, Options, Post, Resume, Start
from workshop.types.records import RunRecord
from workshop.util.text import well_formed
from workshop.views import exports, listing
from workshop.views.phrases import round_figures
from workshop.views.prompts import prompt_of
from workshop.views.report import given_inputs

_MOST_GIVEN = 20_000  # characters of an arg or an input file that the page is sent
_PICTURE = re.compile(r"data:(image/(?:png|jpeg|gif|webp));base64,")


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


class ResumeBody(WithUploads):
    key: Key | None = None
    reload: bool = False
    renews_budget: bool = False  # by as much as the run's remedy says
    moves_here: bool = False  # The run's lost folder is now the panel's; a page names no other.
    unknown: Literal["redo", "skip"] | None = None
    text: str = ""
    model: str | None = None
    roles: dict[str, str] = field(default_factory=dict)


class PostBody(WithUploads, kw_only=True):
    kind: Literal[
        "message", "queue", "command", "model", "approval", "revoke", "answer", "reload", "stop"
    ]
    text: str = ""
    name: str = ""
    key: Key | None = None


class MessageBody(Body):
    text: str


class SourceBody(Body):
    file: str
    line: int = 0
    draft: str | None = None  # the editor's unsaved text


class RunRoutes(Routes):
    def __init__(self, engine: Engine, offered: Offered, feeds: Feeds) -> None:
        super().__init__(engine, offered)
        self._feeds = feeds

    def routes(self) -> list[Route]:
        return [
            Route("/runs", self.start, methods=["POST"]),
            Route("/runs/{run}", self.describe),
            Route("/runs/{run}/events", self.events),
            Route("/runs/{run}/live", self.live),
            Route("/runs/{run}/rounds/{round:int}", self.prompt),
            Route("/runs/{run}/export/{format}", self.export),
            Route("/runs/{run}/output", self.output),
            Route("/runs/{run}/pictures/{hash}", self.picture),
            Route("/runs/{run}/post", self.post, methods=["POST"]),
            Route("/runs/{run}/cancel", self.cancel, methods=["POST"]),
            Route("/runs/{run}/resume", self.can_resume),
            Route("/runs/{run}/resume", self.resume, methods=["POST"]),
            Route("/runs/{run}/fork", self.fork, methods=["POST"]),
            Route("/runs/{run}/source", self.source, methods=["POST"]),
            Route("/runs/{run}/queued", self.queued),
            Route("/posts/{key}", self.was_taken),
            Route("/attachments", self.attachments, methods=["POST"]),
        ]

    async def describe(self, request: Request) -> Response:
        run = self._run(request)
        ending = None if run.status in ("queued", "running") else drawn(run.finished_event())
        if ending and run.status == "completed" and (name := run.settings.output_name):
            with contextlib.suppress(WorkshopError):  # the agent wrote none
                text = await asyncio.to_thread(self._engine.output, run)
                ending = with_file(ending, name, text or "")
        if ending and run.batch and not run.is_batch:
            await recounted(self._engine, self._engine.find(run.batch))
        program, sources = self._engine.program(run), Sources(self._engine, run)
        has_roles = any(role.get("declared") for role in program["roles"].values())
        more: Json = {
            "roles": run.settings.roles,
            "takes_input": run.settings.takes_input,
            "commands": {name: command.description for name, command in COMMANDS.items()},
            # A role keeps the model that it had at the launch.
            "can_switch_model": run.settings.reads_selection or not has_roles,
            "asking": asking(run.outcome.waits),
            "given": [(name, text[:_MOST_GIVEN]) for name, text in given_inputs(program)],
            "cost_text": run.spent.cost_text,
            "upload_bytes": upload_bytes(self._limit),
            "editable": sources.cited_in(run.outcome.error or ""),
            "sources": sources.files,
            "is_elsewhere": run.workspace != str(self._engine.config.workspace),
            "ways": remedies.of_run(self._engine, run) if ending else [],
            "lost_folder": run.workspace if remedies.has_lost_folder(run) else None,
        }
        return JsonReply(listing.summary(run) | more | {"ending": ending})

    async def can_resume(self, request: Request) -> Response:
        """Say what a resume would do. This reads the whole run, so it is no part of `describe`."""
        run = self._run(request)
        log = self._engine.log(run)
        untaken = [] if run.status == "waiting" else log.untaken()
        unsent = as_one_message([message.as_typed for message in untaken] or log.returned())
        can_resume, reuse = self._engine.can_resume(run), ""
        needs_edit = run.outcome.code is Code.SCRIPT and not run.outcome.retry
        if run.status in ("failed", "interrupted") and (can_resume or needs_edit):
            reuse = remedies.reuse_text(self._engine.reusable(run), needs_edit=needs_edit)
        return JsonReply({"can_resume": can_resume, "reuse": reuse, "unsent": unsent})

    async def queued(self, request: Request) -> Response:
        """List the messages that the run will still get, and that no live feed tells of."""
        run = self._run(request)
        untaken = self._engine.log(run).untaken() if run.status == "waiting" else []
        texts = [*self._engine.unread_messages(run), *(message.as_typed for message in untaken)]
        return JsonReply({"queued": list(map(outline, texts))})

    async def attachments(self, request: Request) -> Response:
        """Split a message that goes back to the box. A text file keeps the `block` that it had."""
        message = (await MessageBody.of(request, self._limit)).text
        (typed, blocks), (_, files) = split_off_files(message), parse_attachments(message)
        attached = [
            file if "hash" in file else {"name": file["name"], "block": block}
            for file, block in zip(files, blocks, strict=True)
        ]
        return JsonReply({"typed": typed, "attached": attached})

    async def source(self, request: Request) -> Response:
        body = await SourceBody.of(request, self._limit)
        sources = Sources(self._engine, self._run(request))
        return JsonReply(
            await asyncio.to_thread(sources.compared, body.file, body.line, body.draft)
        )

    async def events(self, request: Request) -> Response:
        return JsonReply(history(self._engine, self._run(request), number_in(request, "before")))

    async def live(self, request: Request) -> Response:
        lines = self._feeds.lines(self._run(request), number_in(request, "after"))
        return StreamingResponse(lines, media_type="application/x-ndjson")

    async def prompt(self, request: Request) -> Response:
        run, number = self._run(request), request.path_params["round"]
        entries, parents = self._engine.log(run).all_entries, self._engine.parent_logs(run)
        prompt = await asyncio.to_thread(prompt_of, entries, number, parents)
        return JsonReply(prompt | {"cost": round_figures(prompt["metrics"])})

    async def export(self, request: Request) -> Response:
        run, form = self._run(request), request.path_params["format"]
        text = await asyncio.to_thread(exports.joined, exports.lines(self._engine, run, form))
        return _download(f"{run.id}.{exports.SUFFIXES[form]}", text)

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
        if body.kind == "answer" and not body.text.strip():
            raise WorkshopError("the answer is blank; type one")

        async def deliver() -> None:
            with as_files(body.uploads) as files:
                post = Post(body.kind, body.text, body.name, files)
                await self._engine.post(self._run(request).id, post)

        await self._once.do(body.key, deliver)
        return JsonReply({})

    async def was_taken(self, request: Request) -> Response:
        """Tell a page that was reloaded during a send whether its message arrived."""
        return JsonReply({"was_taken": await self._once.is_done(request.path_params["key"])})

    async def cancel(self, request: Request) -> Response:
        return JsonReply(listing.summary(await self._engine.cancel(self._run(request).id)))

    async def start(self, request: Request) -> Response:
        body = await StartBody.of(request, self._limit)
        agent = await asyncio.to_thread(self._offered.find(body.agent).load)
        build_args(agent, body.args, body.text)
        start = Start(body.agent, args=body.args, input=body.input, key=body.key)
        options = Options(body.model, body.roles, attended=True)
        return JsonReply({"id": (await self._engine.detach(start, options, Opening(body.text))).id})

    async def fork(self, request: Request) -> Response:
        body, run = (
            await ForkBody.of(request, self._limit),
            remedies.require_folder(self._run(request)),
        )
        said = self._engine.log(run).message_seqs
        at = len(said) + 1 if body.before is None else sum(seq < body.before for seq in said)
        fork = await self._engine.detach(Fork(run.id, at, key=body.key), Options(attended=True))
        return JsonReply({"id": fork.id})

    async def resume(self, request: Request) -> Response:
        body, run = await ResumeBody.of(request, self._limit), self._run(request)
        await self._once.do(body.key, lambda: self._resume(run, body))
        return JsonReply({"id": run.id})

    async def _resume(self, run: RunRecord, body: ResumeBody) -> None:
        if body.uploads and not body.text.strip():
            raise WorkshopError("type a message to go with the files, or resume first")
        budget = run.remedy.budget if body.renews_budget and run.remedy else None
        choices: Json = {"budget": budget, "reload": body.reload, "unknown": body.unknown}
        options = Options(body.model, body.roles, attended=True, **choices)
        if body.moves_here and remedies.has_lost_folder(run):
            launch = Resume(run.id, moved_to=self._engine.config.workspace)
        else:
            launch = Resume(remedies.require_folder(run).id)
        try:
            with as_files(body.uploads) as files:
                await self._engine.detach(launch, options, Opening(body.text, files))
        except WorkshopError as error:
            # Without text, a live run is all that we want.
            if error.code is not Code.RUN_IS_LIVE or body.text:
                raise


def _download(name: str, text: str) -> Response:
    return Response(well_formed(text), headers=as_download(name))
