"""What a model that acts for itself gets of the run: a folder, approvals, and processes."""

import asyncio
import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from workshop.providers.base import Action, Child
from workshop.runtime.effects import Call
from workshop.text import one_line
from workshop.tools.base import Approval, ToolError

_LONGEST_LINE = 2**28
_NAMED_EFFECTS = 10


class Children:
    """The processes that a run's rounds have started. None outlives the run."""

    def __init__(self) -> None:
        self._keepers: list[asyncio.subprocess.Process] = []

    async def start(self, command: list[str], folder: Path, environment: dict[str, str]) -> Child:
        from workshop.tools import children

        reading, writing = os.pipe()
        pipe = open(writing, "wb", buffering=0)  # noqa: SIM115 (its transport closes it)
        try:
            # The keeper's own stdin is its lifeline, so the command is fed through another pipe.
            fed = ["/bin/sh", "-c", f'exec "$@" </dev/fd/{reading}', "sh", *command]
            keeper = await children.start(
                *("shell.reaper", fed, environment | {"PWD": str(folder)}),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[reading],
                limit=_LONGEST_LINE,
                cwd=folder,
                env=environment,
            )
        finally:
            os.close(reading)
        self._keepers = [each for each in self._keepers if each.returncode is None] + [keeper]
        feed, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, pipe)
        assert keeper.stdin and keeper.stdout and keeper.stderr
        return Child(feed, keeper.stdout, keeper.stderr, keeper.stdin.close)

    async def end(self) -> None:
        for keeper in self._keepers:
            assert keeper.stdin
            keeper.stdin.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):
                for keeper in self._keepers:
                    await keeper.wait()


class RoundWorkplace:
    def __init__(self, call: Call, children: Children) -> None:
        self._call, self._children = call, children
        self._effects: list[str] = []

    @property
    def folder(self) -> Path:
        return self._call.folder

    async def start(self, command: list[str], keys: Iterable[str], **variables: str) -> Child:
        if refusal := await self.refusal(Action("read", str(self.folder), is_path=True)):
            raise ToolError(refusal)
        kept = {name: os.environ[name] for name in keys if name in os.environ}
        environment = self._call.environment | kept | variables
        return await self._children.start(command, self.folder, environment)

    async def refusal(self, action: Action) -> str | None:
        effects, asked = self._call.effects, self._call.asked
        tool, preview = action.tool, action.preview
        is_outside = action.is_path and not self._call.is_inside(self.folder / action.subject)
        summary = one_line(f"{'run' if tool == 'bash' else tool} {action.subject}")
        changes_a_file = tool in ("write", "edit")
        if action.is_path and not changes_a_file:
            if not is_outside:
                return None
            summary += " (outside the workspace)"
        if is_outside:
            preview = f"{os.path.realpath(self.folder / action.subject)}\n{preview}".rstrip()
        language = "diff" if changes_a_file else "bash" if tool == "bash" else ""
        approval = Approval(tool, summary, preview, language, is_outside and changes_a_file)
        try:
            await self._call.require(approval)
        except ToolError as error:
            return str(error)
        if changes_a_file or tool == "bash":
            self._effects.append(summary)
            effects.recorder.intend(asked, {"effects": self._effects[-_NAMED_EFFECTS:]})
        return None

    def diff(self, name: str, new: str, old: str | None = None) -> str:
        from workshop.tools.files import diffs

        if old is None:
            return diffs.of_writing(name, self.folder / name, new)
        return diffs.unified(name, f"{old}\n", f"{new}\n")

    def spend(self, tokens: int) -> None:
        self._call.effects.recorder.run.tokens += tokens
