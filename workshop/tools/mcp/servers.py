"""The tools of MCP servers. A server starts on first use, and again after it has died."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from workshop.config.values import McpConfig
from workshop.messages import Json
from workshop.threads import preload
from workshop.tools.base import Approval, Context, Result, Tool, ToolError

if TYPE_CHECKING:
    import mcp_types

    from workshop.tools.mcp.connection import Connection


class Servers:
    def __init__(
        self, configs: dict[str, McpConfig], logs: Path, folder: Path | None = None
    ) -> None:
        self._configs = configs
        self._logs = logs
        self._folder = folder  # where a server's command runs
        self._connections: dict[str, Connection] = {}
        self._is_closed = False

    async def tools(self, server: str) -> list[Tool]:
        return [self._tool(server, listed) for listed in (await self._connected(server)).listing]

    async def close(self) -> None:
        self._is_closed = True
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

    def _tool(self, server: str, listed: "mcp_types.Tool") -> Tool:
        name = f"{server}.{listed.name}"

        async def run(arguments: Json, context: Context) -> Result:
            from workshop.tools.mcp import content

            await context.approve(Approval.of_call(name, arguments))
            reply = await (await self._connected(server)).call(listed.name, arguments)
            text = content.as_text(reply, name, context)
            if reply.is_error:
                raise ToolError(text)
            return Result(text)

        description = listed.description or listed.title or listed.name
        parameters = {"type": "object", "properties": {}} | listed.input_schema
        return Tool(name, description, parameters, run, untrusted=True, origin=f"mcp.{server}")
