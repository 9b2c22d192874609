"""Holds the connection to one MCP server, from its start to its end."""

import asyncio
import math
import os
import re
from contextlib import AsyncExitStack, ExitStack, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import TextIO

import anyio
import httpx2
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client import stdio
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions

from workshop.config.values import MIB, McpConfig
from workshop.messages import Json
from workshop.text import decode, one_line, printable
from workshop.threads import on_thread
from workshop.tools.base import ToolError
from workshop.tools.library_logs import quiet_logs
from workshop.tools.mcp.shutdown import short_grace

START_SECONDS, CALL_SECONDS, CLOSE_SECONDS = 60.0, 300.0, 2.0
TAIL_BYTES, TAIL_LINES, SHORTEST_SECRET = 4096, 10, 8
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class Connection:
    """The SDK must be entered and left by one task, so a task of our own holds it for callers."""

    def __init__(self, name: str, config: McpConfig, log: Path, folder: Path | None) -> None:
        self.listing: list[types.Tool] = []
        self._title = f"the MCP server '{name}'"
        self._failed_to = "could not be used at its url" if config.url else "could not start"
        self._config = config
        self._log = log
        self._folder = folder
        self._log_start: int | None = None
        self._secrets: list[str] = []
        self._refusal = ""
        self._client: Client | None = None
        self._fault = f"it gave no answer in {START_SECONDS:g} s"
        self._settled = asyncio.Event()
        self._life = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        self._owner = asyncio.create_task(self._own())

    @property
    def has_ended(self) -> bool:
        return self._owner.done()

    async def started(self) -> None:
        await self._settled.wait()
        if not self._client:
            raise ToolError(self._report(f"{self._failed_to}: {self._fault}"))

    async def call(self, tool: str, arguments: Json) -> types.CallToolResult:
        assert self._client
        try:
            with quiet_logs():
                return await self._client.call_tool(
                    tool, arguments, read_timeout_seconds=CALL_SECONDS
                )
        except exceptions.RequestTimeoutError:
            what = f"gave no answer in {CALL_SECONDS:g} s; the call may still take effect"
        except (exceptions.ConnectionClosedError, exceptions.SessionNotFoundError) as error:
            await self.close()
            what = (
                f"is gone: {self._reason(error)}. The call was not repeated, and may or may not "
                "have taken effect; the next one starts afresh"
            )
        except (exceptions.MCPError, ValueError) as error:
            raise ToolError(f"{self._title} failed the call: {self._reason(error)}") from None
        raise ToolError(self._report(what))

    async def close(self) -> None:
        self._fault = "it was closed"
        self._life.cancel()
        if not (await asyncio.wait([self._owner], timeout=CLOSE_SECONDS))[0] and self._config.url:
            self._owner.cancel()  # it is waiting to take leave of a server that has hung
        await asyncio.wait([self._owner])

    async def _own(self) -> None:
        try:
            with quiet_logs(), self._life, ExitStack() as closing:
                async with AsyncExitStack() as stack:
                    try:
                        client = await self._connect(stack)
                        self.listing = await _list_tools(client)
                        self._client, self._life.deadline = client, math.inf
                        self._settled.set()
                        await anyio.sleep_forever()
                    finally:
                        closing.enter_context(short_grace())
        except Exception as error:
            self._fault = self._reason(error)
        finally:
            self._settled.set()

    async def _connect(self, stack: AsyncExitStack) -> Client:
        if url := self._config.url:
            http = await stack.enter_async_context(await on_thread(self._http_client))
            transport = streamable_http_client(
                url, http_client=http, max_sse_event_size=16 * MIB, keep_open_on_network_error=True
            )
        else:
            program, *arguments = self._config.command
            parameters = StdioServerParameters(
                command=os.path.expanduser(program),
                args=arguments,
                cwd=self._folder,
                env=self._expanded(self._config.env),
            )
            transport = stdio.stdio_client(parameters, stack.enter_context(self._open_log()))
        version = next((found.version for found in distributions(name="workshop")), "unknown")
        us = types.Implementation(name="workshop", version=version)
        client = Client(transport, client_info=us, validate_tool_results=False)
        return await stack.enter_async_context(client)

    def _http_client(self) -> httpx2.AsyncClient:
        async def note(response: httpx2.Response) -> None:  # the SDK's errors omit the status
            if response.request.method == "POST":
                status = response.status_code
                advice = "; check its headers" if status in (401, 403) else ""
                self._refusal = f" (HTTP {status}{advice})" if response.is_error else ""

        headers = {name: v.strip() for name, v in self._expanded(self._config.headers).items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ToolError(f"its header {name} must be one line of ASCII")
        timeout = httpx2.Timeout(None, connect=10)
        return httpx2.AsyncClient(
            headers=headers, timeout=timeout, event_hooks={"response": [note]}
        )

    def _open_log(self) -> TextIO:
        self._log.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._log.touch(0o600)
        if self._log.stat().st_size > MIB:
            os.truncate(self._log, 0)
        self._log_start = self._log.stat().st_size
        return self._log.open("a")

    def _expanded(self, settings: dict[str, str]) -> dict[str, str]:
        """Take each `${NAME}` from the environment, so that no key need be in a file."""

        def variable(match: re.Match[str]) -> str:
            if match[1] not in os.environ:
                raise ToolError(f"its settings use the variable {match[1]}, which is not set")
            self._secrets.append(os.environ[match[1]].strip())
            return os.environ[match[1]]

        expanded = {name: _VARIABLE.sub(variable, value) for name, value in settings.items()}
        self._secrets += [value.strip().rpartition(" ")[2] for value in expanded.values()]
        return expanded

    def _reason(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename}: {error.strerror}"
        if isinstance(error, exceptions.ConnectionClosedError):
            if not self._config.url:
                return "its process ended"
            error = error.__cause__ or error
        words = one_line(self._hidden(str(error) or type(error).__name__), 1000)
        return words.removesuffix(".") + self._refusal

    def _report(self, what: str) -> str:
        tail = ""
        if self._log_start is not None:
            with suppress(OSError), self._log.open("rb") as log:
                log.seek(max(self._log_start, self._log.stat().st_size - TAIL_BYTES))
                lines = self._hidden(decode(log.read(TAIL_BYTES))[0]).strip().splitlines()
                tail = printable("\n".join(lines[-TAIL_LINES:]))
        return f"{self._title} {what}" + (tail and f"\nThe end of {self._log}:\n{tail}")

    def _hidden(self, text: str) -> str:
        for secret in self._secrets:
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    while True:
        page = await client.list_tools(cursor=cursors[-1])
        tools |= {tool.name: tool for tool in page.tools}
        if not page.next_cursor or page.next_cursor in cursors:
            return list(tools.values())
        cursors.append(page.next_cursor)
