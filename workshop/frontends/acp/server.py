"""The protocol's methods, over stdio. Each session has an engine in the editor's folder."""

import asyncio
import contextlib
import os
import signal
import stat
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import Any, cast

import acp
from acp import RequestError, schema
from acp.connection import StreamDirection, StreamEvent
from acp.core import DEFAULT_STDIO_BUFFER_LIMIT_BYTES

from workshop.config.mcp_servers import LentServers, named_values
from workshop.config.values import McpConfig
from workshop.engine import Engine
from workshop.frontends.acp.prompts import Block
from workshop.frontends.acp.session import Session
from workshop.frontends.intake import MAX_LINE_BYTES, guard_stdin
from workshop.types.errors import COMPLETED, Code, WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Options
from workshop.util.secrets import secret_in
from workshop.util.text import one_line, plain_name, to_json, well_formed

ClientServer = (
    schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio
)


_MOST_LISTED = 200
_INTERNAL_ERROR, _INVALID_PARAMS, _NOT_FOUND = -32603, -32602, -32002
_ERROR_NUMBERS = {
    Code.INVALID: _INVALID_PARAMS,
    Code.NO_KEY: _INVALID_PARAMS,
    Code.BAD_ARGUMENTS: _INVALID_PARAMS,
    Code.NO_SUCH_RUN: _NOT_FOUND,
}
_WHERE_FLAGS_GO = (
    "Flags and variables go in the editor's settings for this agent; `workshop docs editors` "
    "shows how. Then open a new conversation."
)
_CAPABILITIES = schema.AgentCapabilities(
    load_session=True,
    prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
    mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
    session_capabilities=schema.SessionCapabilities(
        list=schema.SessionListCapabilities(),
        resume=schema.SessionResumeCapabilities(),
        close=schema.SessionCloseCapabilities(),
    ),
)

_STDIN, _STDOUT, _STDERR = 0, 1, 2


def lent(servers: Iterable[ClientServer]) -> LentServers:
    configs = {plain_name(server.name, distinct=False): _config(server) for server in servers}
    # The editor doesn't say which values are keys, so those that look like one count too.
    values = (pair for config in configs.values() for pair in named_values(config))
    return LentServers(configs, tuple(starmap(secret_in, values)))


def _config(server: ClientServer) -> McpConfig:
    if isinstance(server, schema.McpServerStdio):
        env = {variable.name: variable.value for variable in server.env}
        return McpConfig(command=(server.command, *server.args), env=env)
    if isinstance(server, schema.AcpMcpServer):
        raise WorkshopError(f"the MCP server '{one_line(server.name)}' needs stdio, http or sse")
    headers = {header.name: header.value for header in server.headers}
    return McpConfig(url=server.url, headers=headers, transport=server.type)


class EditorServer:
    """The SDK finds the methods by their names, and passes them fields that they may not need."""

    def __init__(self, agent: str, options: Options) -> None:
        self._agent, self._options = agent, options
        self._sessions: dict[str, Session] = {}
        self._reopening = asyncio.Lock()  # An editor may load one session twice at once.
        self._client: acp.Client

    async def serve(self, writer: asyncio.StreamWriter, reader: asyncio.StreamReader) -> None:
        """Serve until the editor disconnects."""
        try:
            await acp.run_agent(cast(acp.Agent, self), writer, reader, observers=[self._observe])
        except ConnectionError:
            pass  # The editor left while an update was on its way.
        finally:
            await asyncio.gather(*(session.close() for session in self._sessions.values()))

    def interrupt(self, exit_code: int) -> None:
        for session in self._sessions.values():
            session.engine.interrupt(exit_code)

    def on_connect(self, client: acp.Client) -> None:
        self._client = client

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        about = schema.Implementation(
            name="workshop", title="Workshop", version=version("workshop")
        )
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_capabilities=_CAPABILITIES,
            agent_info=about,
        )

    async def new_session(
        self, cwd: str, mcp_servers: list[ClientServer] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        session = await self._open(cwd, mcp_servers, Session.start)
        return schema.NewSessionResponse(
            session_id=session.id, config_options=[*session.menu.options()]
        )

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: list[ClientServer] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        session = await self._reopen(cwd, session_id, mcp_servers, with_history=True)
        return schema.LoadSessionResponse(config_options=[*session.menu.options()])

    async def resume_session(
        self, cwd: str, session_id: str, mcp_servers: list[ClientServer] | None = None, **_: Any
    ) -> schema.ResumeSessionResponse:
        session = await self._reopen(cwd, session_id, mcp_servers, with_history=False)
        return schema.ResumeSessionResponse(config_options=[*session.menu.options()])

    async def list_sessions(self, cwd: str | None = None, **_: Any) -> schema.ListSessionsResponse:
        """List the agent's runs. Any of them can be loaded, so those from the terminal are too."""
        with _as_request_errors():
            engine = Engine(None if cwd is None else _folder(cwd))
            try:
                records = engine.runs(
                    workspace=cwd and str(engine.config.workspace),
                    agent=engine.catalog.find(self._agent, paths=True).name,
                    with_served=False,
                    limit=_MOST_LISTED,
                )
            finally:
                await engine.close()
        listed = [
            schema.SessionInfo(
                session_id=record.id,
                cwd=cwd or record.workspace,
                title=record.name or record.title,
                updated_at=datetime.fromtimestamp(record.updated, UTC).isoformat(),
            )
            for record in records
            if record.title  # Nothing was said in the others.
        ]
        return schema.ListSessionsResponse(sessions=listed)

    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        session = self._session(session_id)
        del self._sessions[session_id]
        await session.close()
        return schema.CloseSessionResponse()

    async def prompt(self, session_id: str, prompt: list[Block], **_: Any) -> schema.PromptResponse:
        with _as_request_errors():
            return schema.PromptResponse(stop_reason=await self._session(session_id).prompt(prompt))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            session.cancel()

    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        session = self._session(session_id)
        with _as_request_errors():
            session.select(session.menu.named_by(config_id, str(value)))
        return schema.SetSessionConfigOptionResponse(config_options=[*session.menu.options()])

    async def _open(
        self,
        cwd: str,
        servers: list[ClientServer] | None,
        begin: Callable[[Session], Awaitable[None]],
    ) -> Session:
        with _as_request_errors():
            engine = Engine(_folder(cwd), lent(servers or []))
            session = Session(engine, self._client, self._agent, self._options)
            try:
                await begin(session)
            except BaseException:
                await session.close()
                raise
        self._sessions[session.id] = session
        return session

    async def _reopen(
        self, cwd: str, session_id: str, servers: list[ClientServer] | None, *, with_history: bool
    ) -> Session:
        session_id = well_formed(session_id)
        async with self._reopening:
            if earlier := self._sessions.get(session_id):  # It may come with other servers now.
                with _as_request_errors():  # A load that is refused must leave it open.
                    if _folder(cwd).resolve() != (folder := earlier.engine.config.workspace):
                        raise WorkshopError(f"session {session_id} belongs to the folder {folder}")
                await self.close_session(session_id)
            return await self._open(
                cwd, servers, lambda session: session.load(session_id, with_history=with_history)
            )

    def _session(self, session_id: str) -> Session:
        if session_id not in self._sessions:
            raise RequestError(_NOT_FOUND, f"no session '{one_line(session_id)}' is open")
        return self._sessions[session_id]

    def _observe(self, event: StreamEvent) -> None:
        """Open a session's outbox once its id is sent, since an editor drops earlier updates."""
        if event.direction is StreamDirection.OUTGOING:
            session_id = (event.message.get("result") or {}).get("sessionId")
            if session_id in self._sessions:
                self._sessions[session_id].outbox.open(session_id)


def _folder(cwd: str) -> Path:
    if not (os.path.isabs(cwd) and os.path.isdir(cwd)):
        raise WorkshopError(
            f"cwd must be the absolute path of a folder, not '{one_line(cwd, 200)}'"
        )
    return Path(cwd)


@contextlib.contextmanager
def _as_request_errors() -> Iterator[None]:
    """Raise our errors as the protocol's, with all advice in the message that editors show."""
    try:
        yield
    except WorkshopError as error:
        is_setup = error.code in (Code.NO_MODEL, Code.NO_KEY)
        advice = f"{error.shell}\n{_WHERE_FLAGS_GO}" if is_setup else ""
        number = _ERROR_NUMBERS.get(error.code, _INTERNAL_ERROR)
        raise RequestError(number, well_formed(f"{error}{advice}"), {"code": error.code}) from None


async def serve(agent: str, options: Options) -> int:
    """Serve until the editor disconnects or a signal comes, and return the exit status."""
    reader, writer = await _private_streams()
    server, loop = EditorServer(agent, options), asyncio.get_running_loop()
    serving = asyncio.ensure_future(server.serve(writer, reader))
    exit_code = COMPLETED

    def on_signal(number: int) -> None:
        nonlocal exit_code
        exit_code = 128 + number
        server.interrupt(exit_code)
        reader.feed_eof()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, on_signal, number)
    await serving
    return exit_code


async def _private_streams() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Move the protocol off the standard streams, where any library or child could disturb it."""
    for mode in (os.fstat(descriptor).st_mode for descriptor in (_STDIN, _STDOUT)):
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            raise WorkshopError(
                "`workshop acp` is for an editor to start, with pipes as its stdin and stdout; "
                "`workshop docs editors` has the settings"
            )
    loop, replies = asyncio.get_running_loop(), asyncio.Future[asyncio.StreamWriter]()

    async def refuse(reply: Json) -> None:
        (await replies).write(f"{to_json(reply)}\n".encode())

    guard_stdin(MAX_LINE_BYTES, lambda reply: asyncio.run_coroutine_threadsafe(refuse(reply), loop))
    incoming, outgoing = os.fdopen(os.dup(_STDIN)), os.fdopen(os.dup(_STDOUT), "w")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), _STDIN)
    os.dup2(_STDERR, _STDOUT)
    usual, sys.stdin = sys.stdin, incoming  # The SDK takes no other streams than those of `sys`.
    try:
        with contextlib.redirect_stdout(outgoing):
            reader, writer = await acp.stdio_streams(DEFAULT_STDIO_BUFFER_LIMIT_BYTES)
    finally:
        sys.stdin = usual
    replies.set_result(writer)
    return reader, writer
