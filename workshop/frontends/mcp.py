"""Agents as the tools of an MCP server, where every call is a run."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage
from mcp.types import CallToolResult, TextContent

from workshop import events, tracing
from workshop.agentfile import Agent, programs
from workshop.agentfile.agent import Arg
from workshop.engine import Engine, Run
from workshop.events import Event, RunFinished
from workshop.frontends.intake import MAX_LINE_BYTES, Offered, guard_stdin
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json, without_none
from workshop.types.options import Opening, Options, Post, Start
from workshop.util.text import one_line, plain_name, well_formed
from workshop.views import waiting
from workshop.views.transcript import Notice, Text, Transcript

TEXT = "text"

Context = ServerRequestContext[Any]


def result(*texts: str, is_error: bool = False, data: object = None) -> CallToolResult:
    """Make a tool result. Most clients take only an object as data, so the rest is wrapped."""
    return CallToolResult(
        content=[TextContent(type="text", text=well_formed(text)) for text in texts],
        structured_content=data if isinstance(data, dict | None) else {"result": data},
        is_error=is_error,
    )


class ResultCollector:
    """Listens to a run, and keeps what its tool result will need."""

    def __init__(self) -> None:
        self.steps: asyncio.Queue[str | None] = asyncio.Queue()  # None comes after the last
        self._transcript = Transcript(streams=False)
        self._said: list[str] = []
        self._warnings: list[str] = []

    def __call__(self, event: Event) -> None:
        for update in self._transcript.add(event):
            match update:
                case Text() if update.is_output:
                    self._said.append(update.prefix + update.text)
                case Notice(event=events.Warned()):
                    self._warnings.append(f"warning: {update.text}{update.shell}")
        match event:
            case events.RunStarted():
                self.steps.put_nowait(f"run {event.run}")
            case events.RoundStarted():
                self.steps.put_nowait(f"asking {event.model}")
            case events.ToolCallStarted():
                self.steps.put_nowait(f"calling {event.alias}")
            case events.Progress():
                self.steps.put_nowait(f"{event.label}: {event.done} of {event.total}")
            case events.StatusChanged() if event.text:
                self.steps.put_nowait(one_line(event.text))

    def tool_result(self, finished: events.RunFinished, output: str | None) -> CallToolResult:
        if finished.remedy and finished.waits:
            notice = waiting.notice(finished.remedy.run, finished.waits)
            unfinished = f"Run {finished.run} has no result yet: it is waiting. Tell the user this:"
            return result(f"{unfinished}\n{notice}", *self._warnings, is_error=True)
        if finished.status != "completed":
            message = finished.error or f"run {finished.run} was {finished.status}"
            return result(message, *self._warnings, is_error=True)
        text = finished.result
        if text is None:
            text = "\n".join(self._said) or finished.last_reply
        texts = [part for part in dict.fromkeys((text, output)) if part] or [""]
        return result(*texts, *self._warnings, data=finished.value)


def input_schema(agent: Agent) -> Json:
    args = _args(agent)
    properties = {
        name: without_none(type=arg.type, description=arg.description or None, default=arg.default)
        for name, arg in args.items()
    }
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name, arg in args.items() if _is_required(arg)],
        "additionalProperties": False,
    }


def launch(agent: Agent, arguments: Json) -> tuple[Start, Opening]:
    args = _args(agent)
    given = {name: value for name, value in arguments.items() if value is not None}
    problems = [f"has no argument '{one_line(name)}'" for name in given if name not in args][:10]
    for name, arg in args.items():
        if name not in given and _is_required(arg):
            problems.append(f"needs the argument '{name}'")
        elif arg.type == "string" and not isinstance(given.get(name, ""), str):
            problems.append(f"needs '{name}' to be a string")
    if problems:
        takes = ", ".join(args) or "none"
        raise WorkshopError(f"{agent.stem} {' and '.join(problems)}; it takes {takes}")
    supplied = well_formed(given.pop(_input_name(agent))) if agent.input else None
    text = well_formed(given.pop(TEXT, "")) if agent.args is None else ""
    return Start(agent.stem, args=given, input=supplied), Opening(text)


def _args(agent: Agent) -> dict[str, Arg]:
    text = Arg("string", optional=agent.system is None, description="What to tell the agent")
    args = {TEXT: text} if agent.args is None else dict(agent.args)
    if agent.input:
        about = f"The text of {agent.input.path}: {agent.input.description}"
        args[_input_name(agent)] = Arg("string", description=about)
    return args


def _input_name(agent: Agent) -> str:
    name = "input"
    while name in (agent.args or {}):
        name += "_file"
    return name


def _is_required(arg: Arg) -> bool:
    return not arg.optional and arg.default is None


class AgentServer:
    def __init__(
        self, engine: Engine, offered: Offered, options: Options, tell: Callable[[str], None]
    ) -> None:
        self._engine, self._offered, self._options, self._tell = engine, offered, options, tell
        self._stopping: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        """Serve until the client disconnects."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        server: Server[Any] = Server(
            "workshop",
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        relayed, incoming = anyio.create_memory_object_stream[Any]()
        loop = asyncio.get_running_loop()

        async def refuse(reply: Json) -> None:
            await writer.send(SessionMessage(types.JSONRPCError.model_validate(reply)))

        limit = max(MAX_LINE_BYTES, 4 * self._engine.config.limits.text_bytes)
        guard_stdin(limit, lambda reply: asyncio.run_coroutine_threadsafe(refuse(reply), loop))
        try:
            async with stdio_server() as (reader, writer), asyncio.TaskGroup() as tasks:
                options = server.create_initialization_options()
                tasks.create_task(server.run(incoming, writer, options))
                # The SDK cancels calls at the end of input just as it does on request. Seeing
                # the end first is what tells the two apart.
                async with relayed:
                    async for message in reader:
                        await relayed.send(message)
                    await self._engine.close()
        except* (BrokenPipeError, anyio.BrokenResourceError):
            await self._engine.close()

    async def _list(
        self, context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        tools = []
        for entry in self._offered.entries():
            try:
                agent = programs.load(entry)
            except WorkshopError as error:
                self._tell(f"leaving out {entry.name}: {str(error).splitlines()[0]}")
                continue
            about = agent.description or f"Run the agent {entry.name}"
            if agent.output:
                about += f"\nReturns {agent.output.path}: {agent.output.description}"
            name, schema = plain_name(entry.name), input_schema(agent)
            tools.append(types.Tool(name=name, description=about, input_schema=schema))
        return types.ListToolsResult(tools=tools)

    async def _call(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            run = await self._start(params.name, params.arguments or {})
            collector = ResultCollector()
            finished = await self._follow(run, collector, context)
            is_complete = finished.status == "completed"
            return collector.tool_result(
                finished, self._engine.output(run.record) if is_complete else None
            )
        except WorkshopError as error:
            return result(str(error), is_error=True)

    async def _start(self, name: str, arguments: dict[str, Any]) -> Run:
        stems = {plain_name(entry.name): entry.name for entry in self._offered.entries()}
        agent = programs.load(self._offered.find(stems.get(name, name)))
        start, opening = launch(agent, arguments)
        return await self._engine.open(start, self._options, opening)

    async def _follow(self, run: Run, collector: ResultCollector, context: Context) -> RunFinished:
        run.listen(collector)
        running = run.begin()  # It can record its end after the call has been cancelled.
        running.add_done_callback(lambda _: collector.steps.put_nowait(None))
        try:
            count = 0
            while (step := await collector.steps.get()) is not None:
                count += 1
                await context.session.report_progress(count, message=step)
            return running.result()
        finally:
            run.post(Post("cancel"))  # nothing to a run that is over

    def _on_signal(self, number: int) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop(128 + number))

    async def _stop(self, exit_code: int) -> None:
        try:
            await self._engine.close(exit_code)
        finally:
            tracing.flush()
            os._exit(exit_code)  # the SDK's thread that reads stdin can't be woken
