"""These routes start, read and steer runs. No run lives in this process."""

import asyncio
import base64
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from starlette.responses import Response

from workshop.agentfile.arguments import build_args
from workshop.frontends.commands.front_end import COMMANDS
from workshop.frontends.intake import Upload, as_files
from workshop.frontends.panel import remedies
from workshop.frontends.panel.batches import recounted
from workshop.frontends.panel.feed import asking, drawn, outline, with_file
from workshop.frontends.panel.routes import Count, Key, Panel, Routes, as_download
from workshop.frontends.panel.sources import Sources
from workshop.types.errors import Code, WorkshopError
from workshop.types.messages import Json, as_one_message, parse_attachments, split_off_files
from workshop.types.options import Fork, Opening, Options, Post, Resume, Start
from workshop.types.records import RunRecord
from workshop.util.text import well_formed
from workshop.views import exports, listing
from workshop.views.phrases import round_figures
from workshop.views.prompts import prompt_of
from workshop.views.report import given_inputs, given_message

Uploads = Annotated[Sequence[Upload], Meta(max_length=50)]
PostKind = Literal[
    "message", "queue", "command", "model", "approval", "revoke", "answer", "reload", "stop"
]

_MOST_GIVEN = 20_000  # characters of an arg or an input file that the page is sent
_PICTURE = re.compile(r"data:(image/(?:png|jpeg|gif|webp));base64,")

routes = Routes()


@routes.get("/runs/{run}")
async def describe(panel: Panel, run: RunRecord) -> Json:
    engine = panel.engine
    ending = None if run.status in ("queued", "running") else drawn(run.finished_event())
    if ending and run.status == "completed" and (name := run.settings.output_name):
        with contextlib.suppress(WorkshopError):  # The agent wrote none.
            text = await asyncio.to_thread(engine.output, run)
            ending = with_file(ending, name, text or "")
    if ending and run.batch and not run.is_batch:
        await recounted(engine, run.batch)
    program, sources = engine.program(run), Sources(engine, run)
    has_roles = any(role.get("declared") for role in program["roles"].values())
    typed, attached = parse_attachments(given_message(run, program))
    return listing.summary(run) | {
        "roles": run.settings.roles,
        "takes_input": run.settings.takes_input,
        "commands": {name: command.description for name, command in COMMANDS.items()},
        # A role keeps the model that it had at the launch.
        "can_switch_model": run.settings.reads_selection or not has_roles,
        "asking": asking(run.outcome.waits),
        "given": [(name, _start_of(text)) for name, text in given_inputs(program)],
        "message": {"typed": typed, "attached": attached} if typed or attached else None,
        "cost_text": run.spent.cost_text,
        "upload_bytes": panel.upload_bytes,
        "editable": sources.cited_in(run.outcome.error or ""),
        "sources": sources.files,
        "is_elsewhere": run.workspace != str(engine.config.workspace),
        "ending": ending,
        "ways": remedies.of_run(engine, run) if ending else [],
        "lost_folder": run.workspace if remedies.has_lost_folder(run) else None,
    }


def _start_of(text: str) -> str:
    if len(text) <= _MOST_GIVEN:
        return text
    note = f"[The start of {len(text):,} characters. An export has them all.]"
    return f"{note}\n{text[:_MOST_GIVEN]}…"


@routes.get("/runs/{run}/resume")
async def can_resume(panel: Panel, run: RunRecord) -> Json:
    """Say what a resume would do. This reads the whole run, so it is no part of `describe`."""
    engine = panel.engine
    log, is_resumable, reuse = engine.log(run), engine.can_resume(run), ""
    untaken = [] if run.status == "waiting" else log.untaken()
    unsent = as_one_message([message.as_typed for message in untaken] or log.returned())
    needs_edit = run.outcome.code is Code.SCRIPT and not run.outcome.retry
    if run.status in ("failed", "interrupted") and (is_resumable or needs_edit):
        caveat = ", except what your edit changes" if needs_edit else ""
        spared = engine.reusable(run).spared
        reuse = spared and f"A resume reuses {spared}{caveat}."
    return {"can_resume": is_resumable, "reuse": reuse, "unsent": unsent}


@routes.get("/runs/{run}/queued")
async def queued(panel: Panel, run: RunRecord) -> Json:
    """List the messages that the run will still get, and that no live feed tells of."""
    untaken = panel.engine.log(run).untaken() if run.status == "waiting" else []
    texts = [*panel.engine.unread_messages(run), *(message.as_typed for message in untaken)]
    return {"queued": list(map(outline, texts))}


@routes.post("/attachments")
async def attachments(panel: Panel, text: str) -> Json:
    """Split a message that goes back to the box. A text file keeps the `block` that it had."""
    (typed, blocks), (_, files) = split_off_files(text), parse_attachments(text)
    attached = [
        file if "hash" in file else {"name": file["name"], "block": block}
        for file, block in zip(files, blocks, strict=True)
    ]
    return {"typed": typed, "attached": attached}


@routes.post("/runs/{run}/source")
async def source(
    panel: Panel, run: RunRecord, file: str, line: int = 0, draft: str | None = None
) -> Json:
    return await asyncio.to_thread(Sources(panel.engine, run).compared, file, line, draft)


@routes.get("/runs/{run}/rounds/{number:int}")
async def prompt(panel: Panel, run: RunRecord, number: Count) -> Json:
    entries, parents = panel.engine.log(run).all_entries, panel.engine.parent_logs(run)
    sent = await asyncio.to_thread(prompt_of, entries, number, parents)
    return sent | {"cost": round_figures(sent["metrics"])}


@routes.get("/runs/{run}/export/{form}")
async def export(panel: Panel, run: RunRecord, form: str) -> Response:
    text = await asyncio.to_thread(exports.joined, exports.lines(panel.engine, run, form))
    return Response(well_formed(text), headers=as_download(f"{run.id}.{exports.SUFFIXES[form]}"))


@routes.get("/runs/{run}/output")
async def output(panel: Panel, run: RunRecord) -> Response:
    if not (name := run.settings.output_name):
        raise WorkshopError(f"{run.agent} declares no output file")
    text = await asyncio.to_thread(panel.engine.output, run)
    return Response(well_formed(text or ""), headers=as_download(Path(name).name))


@routes.get("/runs/{run}/pictures/{digest}")
async def picture(panel: Panel, run: RunRecord, digest: str) -> Response:
    url = panel.engine.pictures(run).get(digest, "")
    if not (head := _PICTURE.match(url)):
        raise WorkshopError("this run has no such picture")
    return Response(base64.b64decode(url[head.end() :]), media_type=head[1])


@routes.post("/runs/{run}/post", once=True)
async def post(
    panel: Panel,
    run: str,
    kind: PostKind,
    text: str = "",
    name: str = "",
    uploads: Uploads = (),
    key: Key | None = None,
) -> None:
    if kind == "answer" and not text.strip():
        raise WorkshopError("the answer is blank; type one")
    with as_files(uploads) as files:
        await panel.engine.post(run, Post(kind, text, name, files))


@routes.get("/posts/{key}")
async def was_taken(panel: Panel, key: str) -> Json:
    """Tell a page that was reloaded during a send whether its message arrived."""
    if sending := panel.keyed.get(key):
        await asyncio.wait([sending])
    return {"was_taken": bool(sending and not sending.cancelled() and not sending.exception())}


@routes.post("/runs/{run}/cancel")
async def cancel(panel: Panel, run: str) -> Json:
    return listing.summary(await panel.engine.cancel(run))


@routes.post("/runs")
async def start(
    panel: Panel,
    key: Key,
    agent: str,
    text: str = "",
    args: Json = {},
    input: str | None = None,
    model: str | None = None,
    roles: dict[str, str] = {},
) -> Json:
    build_args(await asyncio.to_thread(panel.offered.find(agent).load), args, text)
    launch = Start(agent, args=args, input=input, key=key)
    options = Options(model, roles, attended=True)
    return {"id": (await panel.engine.detach(launch, options, Opening(text))).id}


@routes.post("/runs/{run}/fork")
async def fork(panel: Panel, run: RunRecord, key: Key, before: int | None = None) -> Json:
    """`before` is the seq of a message's event. Without it, the fork has every message."""
    said = panel.engine.log(remedies.require_folder(run)).message_seqs
    at = len(said) + 1 if before is None else sum(seq < before for seq in said)
    return {"id": (await panel.engine.detach(Fork(run.id, at, key=key), Options(attended=True))).id}


@routes.post("/runs/{run}/resume", once=True)
async def resume(
    panel: Panel,
    run: RunRecord,
    text: str = "",
    uploads: Uploads = (),
    key: Key | None = None,
    model: str | None = None,
    roles: dict[str, str] = {},
    reload: bool = False,
    unknown: Literal["redo", "skip"] | None = None,
    renews_budget: bool = False,  # by as much as the run's remedy says
    moves_here: bool = False,  # The run's lost folder is now the panel's; a page names no other.
) -> Json:
    if uploads and not text.strip():
        raise WorkshopError("type a message to go with the files, or resume first")
    budget = run.remedy.budget if renews_budget and run.remedy else None
    options = Options(model, roles, attended=True, budget=budget, reload=reload, unknown=unknown)
    if moves_here and remedies.has_lost_folder(run):
        launch = Resume(run.id, moved_to=panel.engine.config.workspace)
    else:
        launch = Resume(remedies.require_folder(run).id)
    try:
        with as_files(uploads) as files:
            await panel.engine.detach(launch, options, Opening(text, files))
    except WorkshopError as error:
        if error.code is not Code.RUN_IS_LIVE or text:  # Without text, a live run is all we want.
            raise
    return {"id": run.id}
