"""Requests that touch the user's machine. Each passes approval, and is recorded before it acts."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from workshop.errors import Failure, Pause, WorkshopError
from workshop.messages import Json
from workshop.runtime import schemas
from workshop.runtime.attachments import Images
from workshop.runtime.permissions import Permissions
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Answer, Asked, stopped, without_none
from workshop.runtime.resources import Resources
from workshop.tools.base import Approval, Tool, ToolError
from workshop.tools.instructions import instructions
from workshop.tools.worktrees import Worktree, has_changes

UNKNOWN_OUTCOME = (
    "Workshop was interrupted during this call, so its outcome is unknown: it may have done all, "
    "part or none of its work. It was not run again. Check before you repeat it"
)


def for_lua(tool: Tool, alias: str | None = None) -> Json:
    spec = {"name": alias or tool.name, "description": tool.description}
    spec_with_schema = spec | {"parameters": tool.parameters}
    return {"spec": spec_with_schema, "host": tool.name, "untrusted": tool.untrusted}


class Effects(Struct):
    host: Resources
    recorder: Recorder
    permissions: Permissions
    images: Images

    async def look_up_tools(self, asked: Asked) -> Answer:
        from workshop.tools.toolbox import NoSuchTool

        try:
            found = await self.host.toolbox.find(asked.args["name"])
        except NoSuchTool as error:
            return Answer({"problem": str(error)})
        return Answer({"tools": [for_lua(tool) for tool in found]})

    async def call_tool(self, asked: Asked) -> Answer:
        if asked.intent is not None:
            raise ToolError(UNKNOWN_OUTCOME)
        name, arguments = asked.args["name"], asked.args["arguments"]
        tool = (await self.host.toolbox.find(name))[0]
        is_checked = bool(asked.args.get("call"))  # a model's call was, along with its round
        if not is_checked and (problem := schemas.argument_problem(arguments, tool.parameters)):
            raise ToolError(problem)
        try:
            result = await tool.run(arguments, Call(self, asked))
        except WorkshopError:
            raise
        except Exception as error:  # one tool's fault must not take the run down
            raise ToolError(f"{name} failed: {type(error).__name__}: {error}") from None
        return Answer(without_none(**asdict(result)))

    def instructions(self, asked: Asked) -> Answer:
        call = Call(self, asked)
        folder = call.folder if call.is_inside(call.folder) else Path(self.recorder.run.workspace)
        return Answer(instructions(folder))

    async def worktree(self, asked: Asked) -> Answer:
        """These may safely be done again after a crash, so they record no intent."""
        run, args = self.recorder.run, asked.args
        place = self.host.worktrees_folder(run) / args["name"]
        tree = Worktree(Call(self, asked).folder, place, f"workshop/{run.id}/{args['name']}")
        if args["action"] == "add":
            summary = f"make a git worktree on the new branch {tree.branch}"
            await self.permissions.require(asked, Approval("worktree", summary))
            answer = Answer({"path": str(await tree.add()), "branch": tree.branch})
            if await has_changes(tree.workspace):
                message = f"the worktree '{args['name']}' lacks your uncommitted changes"
                answer.events.append({"kind": "warning", "message": message})
            return answer
        if not place.is_dir():
            raise ToolError(f"this run has no worktree '{args['name']}'; a fork must make its own")
        return Answer(await (tree.commit(args["message"]) if "message" in args else tree.diff()))


class Call(Struct):
    """The `Context` that a tool is given."""

    effects: Effects
    asked: Asked

    @property
    def folder(self) -> Path:
        if not os.path.isdir(own := self.effects.recorder.run.workspace):
            raise Pause(f"the run's folder {own} is gone; put it back, or a link to where it is")
        folder = Path(own, self.asked.args.get("workspace", ""))
        if not os.path.isdir(folder):
            raise Failure("tool", f"the workspace {folder} is not a folder")
        return folder

    @property
    def scratch(self) -> Path:
        return self.effects.host.run_folder(self.effects.recorder.run) / "output"

    @property
    def environment(self) -> dict[str, str]:
        secret = self.effects.host.secret_variables()
        return {name: value for name, value in os.environ.items() if name not in secret}

    def without_keys(self, text: str) -> str:
        return self.effects.host.without_keys(text)

    def is_inside(self, path: Path) -> bool:
        # Not `folder`: a script may name any folder as its workspace, and gains nothing by it.
        run = self.effects.recorder.run
        return _is_within(path, (Path(run.workspace), self.effects.host.run_folder(run)))

    async def require(self, approval: Approval) -> None:
        if "workspace" in self.asked.args:  # the operator takes it for granted otherwise
            approval = replace(approval, summary=f"{approval.summary} (in {self.folder})")
        await self.effects.permissions.require(self.asked, approval)

    async def approve(self, approval: Approval) -> None:
        await self.require(approval)
        if approval.has_effects:
            self.effects.recorder.intend(self.asked, {"tool": approval.tool})

    def output(self, text: str) -> None:
        call, text = self.asked.args.get("call", ""), self.without_keys(text)
        self.effects.recorder.emit("tool_output", self.asked, tool_call_id=call, text=text)

    def leave(self, text: str) -> None:
        if text.strip():
            self.asked.when_stopped = lambda: Answer(error=stopped(output=text.rstrip()))

    def image(self, name: str, media_type: str, data: bytes) -> str:
        return self.effects.images.marker(name, media_type, data)


def _is_within(path: Path, folders: Iterable[Path]) -> bool:
    real = Path(os.path.realpath(path))
    for root in map(os.path.realpath, folders):
        if real.is_relative_to(root):
            # Git's own files hold credentials, and name programs that git will run.
            return ".git" not in (part.lower() for part in real.relative_to(root).parts)
    return False
