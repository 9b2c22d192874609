"""The tools of MCP servers. A server starts on first use, and again after it has died."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from workshop.config.values import McpConfig
from workshop.messages import Json
from workshop.threads import preload
from workshop.tools.base import Approval, Context, Result, ServerInfo, Tool, ToolError

if TYPE_CHECKING:
    import mcp_types

    from workshop.tools.mcp.connection import Connection

PROMPT_SECONDS = 0.2  # Importing the SDK competes for the interpreter, so the prompt goes first.


class Servers:
    def __init__(
        self, configs: dict[str, McpConfig], logs: Path, folder: Path | None = None
    ) -> None:
        self._configs = configs
        self._logs = logs
        self._folder = folder  # where a server's command runs
        self._connections: dict[str, Connection] = {}
        self._starting: asyncio.Task[None] | None = None
        self._is_closed = False

    def start_all(self) -> None:
        """Start the servers in the background. Whoever uses one later hears of any failure."""

        async def start() -> None:
            await asyncio.sleep(PROMPT_SECONDS)
            unstarted = [name for name in self._configs if name not in self._connections]
            await asyncio.gather(*map(self._connected, unstarted), return_exceptions=True)

        self._starting = self._starting or asyncio.create_task(start())

    async def tools(self, server: str) -> list[Tool]:
        connection = await self._connected(server)
        await connection.refresh()
        return [self._tool(connection.info, listed) for listed in connection.listing]

    async def close(self) -> None:
        self._is_closed = True
        if self._starting:
            self._starting.cancel()
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    async def _connected(self, server: str) -> "Connection":
        if server not in self._connections:
            await preload("workshop.tools.mcp.connection")
        from workshop.tools.mcp.connection import Connection

        if self._is_closed:
            raise ToolError(f"the MCP server '{server}' was not started: Workshop is closing")
        connection = self._connections.get(server)
        if not connection or connection.has_ended:
            log = self._logs / f"mcp-{server}.log"
            connection = Connection(server, self._configs[server], log, self._folder)
            self._connections[server] = connection
        await connection.started()
        return connection

    def _tool(self, server: ServerInfo, listed: "mcp_types.Tool") -> Tool:
        name = f"{server.name}.{listed.name}"

        async def run(arguments: Json, context: Context) -> Result:
            from workshop.tools.mcp import content

            await context.approve(Approval.of_call(name, arguments))
            connection = await self._connected(server.name)
            reply = await connection.call(listed.name, arguments)
            text = content.as_text(reply, name, context)
            if reply.is_error:
                raise ToolError(text)
            await connection.refresh()
            return Result(text, edition=connection.info.edition)

        description = listed.description or listed.title or listed.name
        origin = f"mcp.{server.name}"
        return Tool(
            name,
            description,
            listed.input_schema,
            run,
            untrusted=True,
            origin=origin,
            server=server,
        )
