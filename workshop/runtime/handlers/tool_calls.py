"""Requests that touch the user's machine. Each passes approval, and is recorded before it acts."""

import asyncio
import os

from msgspec.structs import asdict

from workshop.agentfile.programs import for_lua
from workshop.errors import WorkshopError
from workshop.events import QuestionAnswered, Warned
from workshop.messages import Json, without_none
from workshop.runtime import schemas
from workshop.runtime.context import RunContext
from workshop.runtime.handlers import operator
from workshop.runtime.handlers.tool_context import ToolContext
from workshop.runtime.requests import UNKNOWN_OUTCOME, Answer, Request, Subject
from workshop.tools.base import Approval, ToolError
from workshop.tools.worktrees import Worktree, has_changes

SKIPPED = (
    "This call was cut off by an interruption and then skipped, so its outcome is unknown: it may "
    "have done all, part or none of its work."
)


def label(args: Json) -> str:
    return f"the tool {args['name']}"


def subject(args: Json) -> Subject | None:
    """Say which files a call concerns. One with no path may touch any, unless it is a web call."""
    arguments = args["arguments"] if isinstance(args["arguments"], dict) else {}
    if "url" in arguments or "query" in arguments:
        return None
    path = os.path.normpath(str(arguments.get("path", ".")))
    return Subject("workspace", "" if path == "." or os.path.isabs(path) else path)


async def find(run: RunContext, request: Request) -> Answer:
    from workshop.tools.toolbox import NoSuchTool

    try:
        async with asyncio.timeout(request.args.get("seconds")):
            found = await run.find_tools(request.args["name"])
    except TimeoutError:
        return Answer({"problem": "it is still starting"})
    except NoSuchTool as error:
        return Answer({"problem": str(error)})
    server = found[0].server and without_none(**asdict(found[0].server))
    return Answer(without_none(tools=[for_lua(tool) for tool in found], server=server))


def servers(run: RunContext, request: Request) -> Answer:
    names = sorted(run.project.config.mcp)
    if names:
        run.project.toolbox.servers.start_all()
    return Answer(names)


async def call(run: RunContext, request: Request) -> Answer:
    is_unknown = request.intent is not None and not request.is_repeatable
    if is_unknown and await _redo_or_skip(run, request) == "skip":
        return Answer({"text": SKIPPED})
    name, arguments = request.args["name"], request.args["arguments"]
    tool = (await run.find_tools(name))[0]
    is_checked = request.is_a_models_call  # A model's call was checked with its round.
    if not is_checked and (problem := schemas.argument_problem(arguments, tool.parameters)):
        raise ToolError(problem)
    await run.permissions.prepare()  # A reload may have turned the sandbox on.
    context = ToolContext(run, request)
    try:
        result = await tool.run(arguments, context)
    except WorkshopError:
        raise
    except Exception as error:  # One tool's fault must not take the run down.
        raise ToolError(f"{name} failed: {type(error).__name__}: {error}") from None
    return Answer(without_none(**asdict(result), seen_files=context.seen_files or None))


async def _redo_or_skip(run: RunContext, request: Request) -> str:
    """Settle a call of unknown outcome. Only the operator may redo it; a model gets an error."""
    if run.options.unknown:
        return run.options.unknown
    if request.is_a_models_call or not run.waits.can_ask:
        raise ToolError(UNKNOWN_OUTCOME, unknown=True)
    question = f"The run was interrupted during {request.summary}, which may or may not be done."
    question += " Run it again?"
    answer = await operator.ask(run, request, question, ("redo", "skip"))
    run.recorder.emit(QuestionAnswered(str(request.id), question, answer), request)
    return answer


async def worktree(run: RunContext, request: Request) -> Answer:
    """Add, commit or diff a worktree. Each is safe to repeat, so none records an intent."""
    record, args = run.record, request.args
    place = run.project.worktrees_folder(record) / args["name"]
    tree = Worktree(ToolContext(run, request).folder, place, f"workshop/{record.id}/{args['name']}")
    if args["action"] == "add":
        summary = f"make a git worktree on the new branch {tree.branch}"
        await run.permissions.require(request, Approval("worktree", summary))
        answer = Answer({"path": str(await tree.add()), "branch": tree.branch})
        if await has_changes(tree.workspace):
            message = f"the worktree '{args['name']}' lacks your uncommitted changes"
            answer.events.append(Warned(message))
        return answer
    if not place.is_dir():
        raise ToolError(f"this run has no worktree '{args['name']}'; a fork must make its own")
    return Answer(await (tree.commit(args["message"]) if "message" in args else tree.diff()))
