"""Requests for tools, and what a tool gets of the run. A side effect is only prepared here."""

import asyncio
import contextlib
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from workshop.agentfile.programs import for_lua
from workshop.events import ToolOutput, Warned
from workshop.runtime import schemas
from workshop.runtime.context import RunContext
from workshop.runtime.file_history import File, version_of
from workshop.runtime.permissions.policy import READERS
from workshop.runtime.requests import Answer, Reach, Request, stopped
from workshop.tools import cutting
from workshop.tools.base import NEVER_SEEN, Approval, Effect, Result, Rules, ToolError
from workshop.tools.files.paths import ToolPath
from workshop.tools.worktrees import Worktree, has_changes
from workshop.types.errors import Code, Failure, NeedsTrust, Pause, WorkshopError
from workshop.types.messages import Json, without_none
from workshop.util.files import is_ordinary_file_in, shortened
from workshop.util.git import HOOK_VARIABLES
from workshop.util.text import well_formed

if TYPE_CHECKING:
    from workshop.tools.sandbox.walls import Walls
    from workshop.tools.shell.bash import Jobs

_REACHES = {
    **dict.fromkeys(("read", "write", "edit"), Reach.FILE),
    **dict.fromkeys(("ls", "find", "grep"), Reach.SEARCH),
    **dict.fromkeys(("fetch", "search"), Reach.WEB),
    **dict.fromkeys(("job_list", "job_output", "job_stop"), Reach.CODE),
    "bash": Reach.COMMAND,
}


class ToolContext:
    """This fits `tools.base.Context`, which documents it."""

    def __init__(self, run: RunContext, request: Request) -> None:
        self.run, self.request = run, request
        self.secrets, self.text_bytes = run.project.secrets, run.project.config.limits.text_bytes
        self.rules: Rules = run.permissions
        self.is_for_model, self.is_raw = request.is_a_models_call, bool(request.args.get("raw"))
        self.wants_whole = not self.is_for_model or bool(request.args.get("wrapped"))
        self.seen_files: dict[str, str] = {}  # These versions are recorded with the answer.

    @property
    def folder(self) -> Path:
        if not os.path.isdir(own := self.run.record.workspace):
            raise Pause(
                f"the run's folder {own} is gone; put it back, or name its new place",
                code=Code.FOLDER_GONE,
            )
        folder = Path(own, self.request.args.get("workspace", ""))
        for former in self.run.record.settings.former_workspaces:  # The script may still hold it.
            if folder.is_relative_to(former) and not folder.is_relative_to(own):
                folder = own / folder.relative_to(former)
        if not os.path.isdir(folder):
            raise Failure("tool", f"the workspace {folder} is not a folder")
        return folder

    @property
    def scratch(self) -> Path:
        return self.run.project.run_folder(self.run.record) / "output"

    @property
    def environment(self) -> dict[str, str]:
        hidden = set(self.secrets.variables)
        # A git hook's variables describe only the run's own folder.
        if "workspace" in self.request.args:
            hidden |= HOOK_VARIABLES
        return {name: value for name, value in os.environ.items() if name not in hidden}

    @property
    def jobs(self) -> "Jobs":
        return self.run.children.jobs(self.run.project.run_folder(self.run.record))

    @property
    def sandbox(self) -> "Walls | None":
        return self.run.permissions.walls()

    def as_commands_see(self, path: Path) -> Path:
        if not (private := self.run.permissions.sandboxing.in_private_tmp(path)):
            return path
        # A file that the user has left in the host's /tmp can still be read, with approval.
        is_hosts = self.request.args.get("name") in READERS and not os.path.lexists(private)
        return path if is_hosts and os.path.lexists(path) else private

    def warn(self, message: str) -> None:
        self.run.recorder.emit(Warned(well_formed(message)), self.request)

    def held_at(self, path: Path) -> Path:
        return self.run.private.path_for(self.request, path) if self.run.private else path

    def last_seen(self, path: Path) -> str | None:
        if not self.is_for_model:
            return None
        version = self.run.past.version_seen(self._lasting_name(path), self.request.task)
        return version or (NEVER_SEEN if self.request.args.get("can_read") else None)

    def remember(self, path: Path, version: str) -> None:
        # A model that has no way to read a file again could never write it again.
        can_read = self.request.args["name"] == "read" or self.run.message_log.has_offered("read")
        if self.is_for_model and (can_read or self.last_seen(path)):
            self.seen_files[self._lasting_name(path)] = version

    def _lasting_name(self, path: Path) -> str:
        """Name a file in a way that stays valid if the run's folder is moved."""
        return well_formed(str(shortened(path, self.run.record.workspace)))

    def is_inside(self, path: Path) -> bool:
        # This ignores `folder`: a script may name any folder as its workspace, and gains nothing.
        record = self.run.record
        return is_ordinary_file_in(
            path, Path(record.workspace), self.run.project.run_folder(record)
        )

    async def require(self, approval: Approval) -> None:
        if approval.command:
            approval = replace(approval, folder=self.folder)
        if "workspace" in self.request.args:  # The operator assumes the run's own otherwise.
            approval = replace(approval, summary=f"{approval.summary} (in {self.folder})")
        await self.run.permissions.require(self.request, approval)

    def output(self, text: str) -> None:
        event = ToolOutput(self.request.args.get("call", ""), self.secrets.hide(text))
        self.run.recorder.emit(event, self.request)

    def set_output_if_stopped(self, text: str) -> None:
        if text.strip():
            self.request.when_stopped = lambda: Answer(error=stopped(output=text.rstrip()))

    def image(self, name: str, media_type: str, data: bytes) -> str:
        return self.run.images.marker(name, media_type, data)


def reach(args: Json) -> Reach:
    name = args["name"]
    return _REACHES.get(name) or (Reach.SERVER if "." in name else Reach.CODE)


def argument(args: Json, name: str, default: str = "") -> str:
    """Read an argument that has not been checked yet."""
    return str(args["arguments"].get(name, default) if isinstance(args["arguments"], dict) else "")


def position(args: Json) -> Hashable:
    """A change to one file never replaces that to another, nor does a POST replace a GET."""
    if reach(args) is Reach.FILE:
        return args["name"], os.path.normpath(argument(args, "path"))
    is_get = args["name"].endswith(".request") and argument(args, "method", "GET") == "GET"
    return args["name"], is_get


def path_of(run: RunContext, request: Request) -> Path | None:
    """Find the file or folder that a call of a file tool names."""
    with contextlib.suppress(WorkshopError, OSError, ValueError):
        return ToolPath.of(argument(request.args, "path"), ToolContext(run, request)).real
    return None


async def find(run: RunContext, request: Request) -> Answer:
    from workshop.tools.toolbox import NoSuchTool

    try:
        async with asyncio.timeout(request.args.get("seconds")):
            found = await run.find_tools(request.args["name"])
    except TimeoutError:
        return Answer({"problem": "it is still starting"})
    except (NoSuchTool, NeedsTrust) as error:
        if isinstance(error, NeedsTrust) and "seconds" not in request.args:
            raise  # Only with `tools.ready` has the script said that it can do without.
        return Answer({"problem": str(error)})
    server = found[0].server and without_none(**asdict(found[0].server))
    return Answer(without_none(tools=[for_lua(tool) for tool in found], server=server))


def servers(run: RunContext, request: Request) -> Answer:
    names = sorted(run.project.config.mcp)
    if names:
        run.project.toolbox.servers.start_all()
    return Answer(names)


async def call(run: RunContext, request: Request) -> Answer | Effect[Answer]:
    name, arguments = request.args["name"], request.args["arguments"]
    tool = (await run.find_tools(name))[0]
    is_checked = request.is_a_models_call  # A model's call was checked with its round.
    if not is_checked and (problem := schemas.argument_problem(arguments, tool.parameters)):
        raise ToolError(problem)
    await run.permissions.prepare()  # A reload may have turned the sandbox on.
    await run.project.providers.learn_keys()
    context = ToolContext(run, request)
    request.source, request.literals = tool.source, tool.literals

    def answer(result: Result) -> Answer:
        fields = asdict(cutting.delivered(result, context, has_acted=request.has_acted))
        return Answer(without_none(**fields, seen_files=context.seen_files or None))

    async def act(effect: Effect[Result]) -> Answer:
        with _containing_faults(name), cutting.errors_cut(context):
            return answer(await effect.act())

    if request.reach is Reach.FILE and (path := path_of(run, request)):
        request.files[File.in_workspace(path, run.record).path] = version_of(context.held_at(path))
    # What a job does while the agent waits for it counts as a command's work.
    is_waiting = name == "job_output" and run.children.has_jobs()
    async with run.snapshots.around(request) if is_waiting else contextlib.nullcontext():
        with _containing_faults(name), cutting.errors_cut(context):
            given = await tool.run(arguments, context)
    if isinstance(given, Result):
        return answer(given)
    return Effect(given.approval, lambda: act(given), given.writes, given.reaches_workspace)


def cut(run: RunContext, request: Request) -> Answer:
    """Cut what a Lua tool has for a model."""
    kept, notes = cutting.cut(Result(request.args["text"]), ToolContext(run, request))
    return Answer(without_none(kept=kept, note=next(iter(notes), None)))


@contextlib.contextmanager
def _containing_faults(tool: str) -> Iterator[None]:
    """One tool's fault must not take the run down."""
    try:
        yield
    except WorkshopError:
        raise
    except Exception as error:
        raise ToolError(f"{tool} failed: {type(error).__name__}: {error}") from None


async def worktree(run: RunContext, request: Request) -> Effect[Answer]:
    """Add, commit or diff a worktree."""
    record, args = run.record, request.args
    place = run.project.worktrees_folder(record) / args["name"]
    tree = Worktree(ToolContext(run, request).folder, place, f"workshop/{record.id}/{args['name']}")

    async def add() -> Answer:
        answer = Answer({"path": str(await tree.add()), "branch": tree.branch})
        if await has_changes(tree.workspace):
            message = f"the worktree '{args['name']}' lacks your uncommitted changes"
            answer.events.append(Warned(message))
        return answer

    async def use() -> Answer:
        return Answer(await (tree.commit(args["message"]) if "message" in args else tree.diff()))

    if args["action"] == "add":
        summary = f"make a git worktree on the new branch {tree.branch}"
        return Effect(Approval("worktree", summary), add, reaches_workspace=False)
    if not place.is_dir():
        raise ToolError(f"this run has no worktree '{args['name']}'; a fork must make its own")
    approval = Approval("worktree", f"use the worktree {args['name']}", is_free=True)
    return Effect(approval, use, reaches_workspace=False)
