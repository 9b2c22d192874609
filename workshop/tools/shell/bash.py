"""The tool bash."""

import asyncio
import os
import shutil
from asyncio.subprocess import DEVNULL
from pathlib import Path

from workshop.messages import Json
from workshop.text import one_line, size, well_formed
from workshop.tools import children
from workshop.tools.base import Approval, Context, Result, Tool, ToolError, parameters
from workshop.tools.output_limits import MAX_BYTES, MAX_LINES
from workshop.tools.shell.capture import Capture

DEFAULT_SECONDS = 120
MAX_COMMAND_BYTES = 2**17 - 1  # Linux's limit for one argument
_CLEANUP_SECONDS, _LINGER_SECONDS = 0.4, 0.2
_NO_PROMPTS = {"GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0", "PAGER": "cat"}


async def bash(arguments: Json, context: Context) -> Result:
    command, seconds = well_formed(arguments["command"]), arguments.get("timeout", DEFAULT_SECONDS)
    if "\0" in command:
        raise ToolError("a command can't hold a NUL character; use printf '\\0'")
    if len(command.encode()) > MAX_COMMAND_BYTES:
        raise ToolError(f"the command is over {size(MAX_COMMAND_BYTES)}; put its text in a file")
    folder = context.folder  # if it is gone, that is found before anything is intended
    await context.approve(Approval("bash", f"run {one_line(command)}", command, "bash"))
    capture = Capture(context)
    try:
        code = await _run(command, seconds, folder, capture, context)
    except asyncio.CancelledError:
        context.leave(capture.finish())
        raise
    finally:
        capture.close()
    output = capture.finish()
    output = output if output.strip() else "(no output)"
    if code == 0:
        return Result(output)
    ending = f"Exit code {code}"
    if code is None:
        code, ending = 124, f"Timed out after {seconds:g} s and killed; raise timeout if need be"
    raise ToolError(f"{output.rstrip()}\n\n[{ending}]", exit_code=code)


async def _run(
    command: str, seconds: float, folder: Path, capture: Capture, context: Context
) -> int | None:
    """Run the command, and return its exit code, or None if time ran out."""
    loop, closed = asyncio.get_running_loop(), asyncio.Event()
    environment = context.environment | _NO_PROMPTS | {"PWD": str(folder)}
    reading, writing = os.pipe()

    def take_output() -> None:
        if data := os.read(reading, 2**16):
            capture.add(data)
        else:
            loop.remove_reader(reading)
            closed.set()

    try:
        try:
            reaper = await children.start(
                *("shell.reaper", [shutil.which("bash") or "/bin/sh", "-c", command], environment),
                stdout=writing,
                stderr=writing,
                cwd=folder,
                env=environment,
            )
        finally:
            os.close(writing)
        loop.add_reader(reading, take_output)
        ended = asyncio.ensure_future(reaper.wait())
        try:
            in_time, _ = await asyncio.wait([ended], timeout=seconds)
        finally:
            assert reaper.stdin
            reaper.stdin.close()
            await asyncio.wait([ended], timeout=_CLEANUP_SECONDS)
        try:
            await asyncio.wait_for(closed.wait(), _LINGER_SECONDS)
        except TimeoutError:
            loop.remove_reader(reading)
            await _discard_later_output(reading, context)
        return reaper.returncode if in_time else None
    finally:
        loop.remove_reader(reading)
        os.close(reading)


async def _discard_later_output(pipe: int, context: Context) -> None:
    """A job left in the background would die of its next write to a pipe that nobody reads."""
    drain = await asyncio.create_subprocess_shell(
        "exec 3<&0; command -p cat <&3 &",
        stdin=pipe,
        stdout=DEVNULL,
        stderr=DEVNULL,
        cwd="/",
        env=context.environment,
        start_new_session=True,
    )
    await drain.wait()


TOOLS = [
    Tool(
        "bash",
        "Run a command in a new bash in the workspace, with no terminal and no input. Gives stdout "
        f"and stderr together: the last {MAX_LINES} lines or {size(MAX_BYTES)}, with the whole "
        "saved to a file. Start a server as `command >log 2>&1 &`.",
        parameters(
            "command",
            command={"type": "string"},
            timeout={
                "type": "number",
                "minimum": 0.001,  # Gemini refuses exclusiveMinimum.
                "description": f"In seconds; default {DEFAULT_SECONDS}",
            },
        ),
        bash,
    )
]
