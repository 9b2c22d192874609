"""The tool bash, a run's background jobs, and the tools that list, read and stop those."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from workshop.tools.base import (
    OPENINGS,
    Approval,
    Context,
    Effect,
    Result,
    Tool,
    ToolError,
    View,
    parameters,
)
from workshop.tools.cutting import MAX_BYTES, MAX_LINES, for_model
from workshop.tools.sandbox.confinement import WAY_OUT, Confinement
from workshop.tools.sandbox.walls import Walls
from workshop.tools.shell import process
from workshop.tools.shell.capture import Capture, Output
from workshop.types.messages import Json
from workshop.util.processes import Child
from workshop.util.text import one_line, size, well_formed

MAX_RUNNING = 16
DEFAULT_WAIT_SECONDS = 30
_GONE = "gone, since jobs end when the run stops; start it again if you need it"

DEFAULT_SECONDS = 120
MAX_COMMAND_BYTES = 2**17 - 1  # Linux's limit for one argument
_NO_PROMPTS = {"GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0", "PAGER": "cat"}


class Job:
    """A command under way. One in the foreground is a job that is waited for and then stopped."""

    def __init__(
        self, context: Context, confinement: Confinement | None, is_background: bool
    ) -> None:
        self.confinement = confinement
        self.state = "running"
        self.code: int | None = None  # if it has ended by itself
        self._context = context
        self._capture = Capture(context, None if is_background else context.output)
        self._changed = asyncio.Event()
        self._child = Child(take=self._take, leaves_nothing=is_background or bool(confinement))

    @property
    def is_running(self) -> bool:
        return self.state == "running"

    async def start(self, command: str, folder: Path) -> None:
        environment = self._context.environment | _NO_PROMPTS
        with ExitStack() as cleanup:
            if self.confinement:
                cleanup.callback(self.confinement.close)
            try:
                await process.start(self._child, command, folder, environment, self.confinement)
            except ToolError as error:
                raise ToolError(f"{error}. Nothing was run; {WAY_OUT}") from None
            self._running = asyncio.ensure_future(self._child.wait())
            self.ended = asyncio.ensure_future(self._until_the_end(cleanup.pop_all()))

    def _take(self, data: bytes) -> None:
        self._capture.add(data)
        self._changed.set()

    async def _until_the_end(self, cleanup: ExitStack) -> None:
        try:
            with cleanup:
                await asyncio.wait([self._running])
                self.code = self._child.code
                await self._child.stop()
        finally:
            self.state = "stopped" if self.code is None else f"ended with code {self.code}"
            self._changed.set()

    async def stop(self) -> None:
        self._running.cancel()
        await asyncio.shield(self.ended)

    async def wait(self, seconds: float, text: str | None = None) -> None:
        """Wait until the job ends, or until its unread output holds `text`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.is_running and not (text is not None and self._capture.holds(text)):
                    self._changed.clear()
                    await self._changed.wait()

    def unread(self, context: Context) -> tuple[Output, list[str]]:
        """Return the output since the last time, and the model's notes on the walls."""
        take = self._capture.take_output if self.is_running else self._capture.finish
        output = take(context.text_bytes if context.wants_whole else 0)
        if not self.confinement:
            return output, []
        for note in (set_aside := self.confinement.take_notes()):
            context.warn(note)
        hit = self.confinement.walls_hit(output.view.text or "")
        return output, [f"[{note}.]" for note in (*set_aside, *hit)]


class Jobs:
    def __init__(self, record: Path, changed: Callable[[list[str]], None] = lambda _: None) -> None:
        """`record` has a line for each job, by which a resumed run knows what it has lost.

        `changed` gets the running jobs whenever one starts or ends.
        """
        self._record, self._changed = record, changed
        self._titles = record.read_text("utf-8").splitlines() if record.exists() else []
        self._jobs: dict[int, Job] = {}

    @property
    def running(self) -> dict[int, Job]:
        return {number: job for number, job in self._jobs.items() if job.is_running}

    def check_room(self) -> None:
        if len(self.running) >= MAX_RUNNING:
            raise ToolError(f"{MAX_RUNNING} jobs are running already; end one with job_stop")

    def add(self, job: Job, command: str) -> int:
        self._titles.append(one_line(command))
        self._jobs[len(self._titles)] = job
        with contextlib.suppress(OSError):  # A full disk is no reason to fail the job.
            self._record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._record.write_text("".join(f"{title}\n" for title in self._titles), "utf-8")
        job.ended.add_done_callback(lambda _: self._announce())
        self._announce()
        return len(self._titles)

    def _announce(self) -> None:
        self._changed([f"{number}: {self._titles[number - 1]}" for number in self.running])

    def find(self, number: int) -> Job:
        if number in self._jobs:
            return self._jobs[number]
        if 0 < number <= len(self._titles):
            raise ToolError(self.describe(number))
        raise ToolError(f"this run has no job {number}; job_list shows those that it has")

    def describe(self, number: int) -> str:
        state = self._jobs[number].state if number in self._jobs else _GONE
        return f"job {number} ({self._titles[number - 1]}): {state}"

    def listing(self) -> list[str]:
        return [self.describe(index + 1) for index in range(len(self._titles))]

    async def end(self) -> list[str]:
        """Stop the jobs that still run, and describe each of them."""
        running = self.running
        await asyncio.gather(*(job.stop() for job in running.values()))
        return [f"{self.describe(number)} as the run ended" for number in running]


class ShellContext(Context, Protocol):
    """What a run's context has for the shell's tools alone."""

    @property
    def sandbox(self) -> Walls | None:
        """The limits on the run's commands, if it has the sandbox."""

    @property
    def jobs(self) -> Jobs:
        """The run's background jobs."""


async def bash(arguments: Json, context: ShellContext) -> Effect[Result]:
    command = well_formed(arguments["command"])
    if "\0" in command:
        raise ToolError("a command can't hold a NUL character; use printf '\\0'")
    if len(command.encode()) > MAX_COMMAND_BYTES:
        raise ToolError(f"the command is over {size(MAX_COMMAND_BYTES)}; put its text in a file")
    folder = context.folder  # This raises if the folder is gone, before any intent is recorded.
    if is_background := bool(arguments.get("background")):
        context.jobs.check_room()
    elif "port" in arguments:
        raise ToolError("port is for a server, so it needs background=true")
    opens = tuple(name for name in OPENINGS if arguments.get(name))
    approval = Approval("bash", f"run {one_line(command)}", command, "bash", command=command)
    walls = context.sandbox  # Making these takes a search of the workspace.
    if walls and arguments.get("outside"):
        summary = f"run outside the sandbox: {one_line(command)}"
        approval = replace(approval, summary=summary, is_outside=True)
    elif walls and opens:
        summary = f"run with {' and '.join(OPENINGS[name] for name in opens)}: {one_line(command)}"
        approval = replace(approval, summary=summary, is_sandboxed=True, opens=opens)
    else:
        approval = replace(approval, is_sandboxed=bool(walls), can_be_sandboxed=not opens)

    async def act() -> Result:
        # The operator may have answered by choosing the sandbox.
        chosen = None if approval.is_outside else walls or context.sandbox
        port = int(arguments.get("port", 0)) or None
        confinement = Confinement(chosen, opens, port, context.rules.check_host) if chosen else None
        job = Job(context, confinement, is_background)
        await job.start(command, folder)
        if is_background:
            return _started(job, context.jobs.add(job, context.secrets.hide(command)))
        return await _finished(job, arguments.get("timeout", DEFAULT_SECONDS), context)

    return Effect(approval, act)


async def _finished(job: Job, seconds: float, context: Context) -> Result:
    try:
        try:
            await job.wait(seconds)
        finally:
            await job.stop()
    except asyncio.CancelledError:
        output, _ = job.unread(context)
        context.set_output_if_stopped(for_model(Result("", view=output.view), context))
        raise
    (output, notes), code = job.unread(context), job.code
    if code == 0:
        view = output.shown("(no output)", *notes)
        return Result(output.data(context, has_acted=True), view=view)
    ending = f"[Exit code {code}]"
    fields: Json = {"exit_code": code}
    if code is None:
        ending = f"[Timed out after {seconds:g} s and killed; raise timeout if need be]"
        fields = {"exit_code": 124, "unknown": True}
    if context.wants_whole and output.whole is not None:
        fields["output"] = output.whole
    view = output.shown("(no output)", ending, *notes)
    raise ToolError(ending, view=view, is_output=True, **fields)


def _started(job: Job, number: int) -> Result:
    where = " in the sandbox" if job.confinement else ""
    text = f"Started job {number}{where}."
    if job.confinement and job.confinement.address:
        text += f" The user's browser reaches it at {job.confinement.address}"
    return Result(text, view=View(notes=("[Use job_output and job_stop.]",)))


async def job_list(arguments: Json, context: ShellContext) -> Result:
    return Result("\n".join(context.jobs.listing()), view=View(if_empty="(no jobs)"))


async def job_output(arguments: Json, context: ShellContext) -> Result:
    number = int(arguments["id"])
    seconds = arguments.get("timeout", DEFAULT_WAIT_SECONDS)
    await context.jobs.find(number).wait(seconds, arguments.get("until"))
    return _report(number, context)


async def job_stop(arguments: Json, context: ShellContext) -> Result:
    number = int(arguments["id"])
    await context.jobs.find(number).stop()
    return _report(number, context)


def _report(number: int, context: ShellContext) -> Result:
    jobs = context.jobs
    job, state = jobs.find(number), f"[{jobs.describe(number)}]"
    output, notes = job.unread(context)
    printed = output.data(context)
    data = {"output": printed, "state": job.state} if context.is_raw else None
    text = printed.removesuffix("\n") + "\n\n" * bool(printed) + state
    return Result(text, data, view=output.shown("(no new output)", state, *notes))


TOOLS = [
    Tool(
        "bash",
        "Run a command in a new bash in the workspace, with no terminal and no input. Gives stdout "
        f"and stderr together: the last {MAX_LINES} lines or {size(MAX_BYTES)}, with the whole "
        "saved to a file. Start a server or a long task with background, not with `&`.",
        parameters(
            "command",
            command={"type": "string"},
            timeout={
                "type": "number",
                "minimum": 0.001,  # Gemini refuses exclusiveMinimum.
                "description": f"In seconds; default {DEFAULT_SECONDS}",
            },
            background={
                "type": "boolean",
                "description": "Start it as a job, which has no timeout and ends with the run",
            },
            port={
                "type": "integer",
                "minimum": 1,
                "maximum": 65535,
                "description": "In the sandbox: a job's port, to forward to the user's browser",
            },
            network={"type": "boolean", "description": "In the sandbox: ask for the internet"},
            git={"type": "boolean", "description": "In the sandbox: ask to write to .git"},
            outside={
                "type": "boolean",
                "description": "Ask to run outside the sandbox, if that has blocked the command",
            },
        ),
        bash,
    ),
    Tool("job_list", "List this run's background jobs and their states.", parameters(), job_list),
    Tool(
        "job_output",
        "Wait until a background job ends, prints `until` or the timeout passes, then give what it "
        "has printed since the last call. Wait with this; don't sleep or poll.",
        parameters(
            "id",
            id={"type": "integer"},
            until={"type": "string", "description": "Plain text; empty for any new output"},
            timeout={
                "type": "number",
                "minimum": 0,
                "description": f"In seconds; default {DEFAULT_WAIT_SECONDS}; 0 doesn't wait",
            },
        ),
        job_output,
    ),
    Tool(
        "job_stop",
        "Stop a background job and all that it started, and give its last output.",
        parameters("id", id={"type": "integer"}),
        job_stop,
    ),
]
