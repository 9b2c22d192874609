"""Holds the connection to one MCP server, from its start to its end."""

import asyncio
import json
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

import anyio
import httpx2
import mcp_types as types
from anyio.abc import ObjectStream
from mcp import Client
from mcp.client import oauth
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared import exceptions
from mcp.shared.message import SessionMessage

from workshop.config.values import MIB, McpConfig
from workshop.tools.base import ServerInfo, ServerStatus, ToolError
from workshop.tools.mcp.credentials import SignIn, Variables
from workshop.tools.mcp.replies import list_tools, repair_listing, repair_result
from workshop.tools.quiet import quiet_logs
from workshop.types.messages import Json
from workshop.util import network, open_files
from workshop.util.files import sha256
from workshop.util.network import version
from workshop.util.processes import Child
from workshop.util.text import counted, one_line, printable, size, well_formed_data

MAX_MESSAGE_BYTES = 64 * 2**20
GRACE_SECONDS = 0.5  # for a server to end once its stdin is closed, and again after SIGTERM
START_SECONDS, CLOSE_SECONDS = 60.0, 2.0
RELIST_SECONDS, SUBSCRIBE_SECONDS = 10.0, 2.0
TAIL_BYTES, TAIL_LINES, MAX_INSTRUCTIONS = 4096, 10, 8000
_FAILURES = (exceptions.MCPError, oauth.OAuthError, ValueError)


class StdioLink(ObjectStream[SessionMessage]):
    """A server's pipes. The SDK's take a line of any length, and let a hung server outlive us."""

    def __init__(self) -> None:
        self.child = Child(
            longest_line=MAX_MESSAGE_BYTES, patience=GRACE_SECONDS, grace=GRACE_SECONDS
        )
        self.ending = "its process ended"

    async def receive(self) -> SessionMessage:
        try:
            while line := await self.child.output.readline():
                with suppress(ValueError, RecursionError):  # It may print a banner, for example.
                    fields = well_formed_data(json.loads(line.decode(errors="replace")))
                    return SessionMessage(types.jsonrpc_message_adapter.validate_python(fields))
        except ValueError:
            self.ending = f"a message is over {size(MAX_MESSAGE_BYTES)}"
        raise anyio.EndOfStream

    async def send(self, item: SessionMessage) -> None:
        text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        self.child.send(f"{text}\n".encode())

    async def aclose(self) -> None:
        """The SDK still sends its cancellations after this, so the pipes stay open."""

    async def send_eof(self) -> None:
        self.child.input.close()
        await self.child.stop()


class _LimitedBody(httpx2.AsyncByteStream):
    """Limits a reply that is no stream of events, which the SDK would read to any length."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        length = 0
        async for piece in self._stream:
            if (length := length + len(piece)) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(f"a message is over {size(MAX_MESSAGE_BYTES)}")
            yield piece

    async def aclose(self) -> None:
        await self._stream.aclose()


class HttpLink:
    def __init__(self, config: McpConfig, variables: Variables) -> None:
        self.refusal: int | None = None  # the last status, if an error: the SDK's errors omit it
        self._config = config
        self._variables = variables

    async def transport(self, stack: AsyncExitStack, sign_in: SignIn | None) -> Any:
        url = self._variables.in_url(self._config.url or "")
        auth = sign_in.auth if sign_in and await sign_in.auth.get_tokens() else None
        client = self._client(auth)
        if self._config.transport == "sse":
            return sse_client(
                url,
                httpx_client_factory=lambda headers=None, timeout=None, auth=None: client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
            )
        return streamable_http_client(
            url,
            http_client=await stack.enter_async_context(client),
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )

    def _client(self, auth: httpx2.Auth | None) -> httpx2.AsyncClient:
        expanded = self._variables.in_table(self._config.headers)
        headers = {name: value.strip() for name, value in expanded.items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ToolError(f"its header {name} must be one line of ASCII")
        timeout = httpx2.Timeout(None, connect=10)
        return network.client(
            headers=headers, auth=auth, timeout=timeout, event_hooks={"response": [self._note]}
        )

    async def _note(self, response: httpx2.Response) -> None:
        if "event-stream" not in response.headers.get("content-type", ""):
            response.stream = _LimitedBody(response.stream)
        if response.request.method == "POST" or self._config.transport == "sse":
            self.refusal = response.status_code if response.is_error else None


class ServerConnection:
    """The connection to one server.

    The SDK's client must be entered and left by the same task, so a task of our own holds it open
    for all callers.
    """

    def __init__(
        self,
        name: str,
        config: McpConfig,
        log: Path,
        folder: Path | None,
        sign_in: Callable[[], SignIn],
    ) -> None:
        self.listing: list[types.Tool] = []
        self.info = ServerInfo(name)
        self._is_stale = False
        self._relisting = asyncio.Lock()
        self._title = f"the MCP server '{name}'"
        self._failed_to = "could not be used at its url" if config.url else "could not start"
        self._config = config
        self._log = log
        self._folder = folder
        self._log_start: int | None = None
        self._variables = Variables()
        self._http, self._stdio = HttpLink(config, self._variables), StdioLink()
        self._sign_in = sign_in
        self._needs_sign_in = False
        self._loss = ""  # why it ended, if it did so after it had started
        self._client: Client | None = None
        self._fault = f"it gave no answer in {START_SECONDS:g} s"
        self._settled = asyncio.Event()
        self._life = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        self._owner = asyncio.create_task(self._hold_open())

    @property
    def has_ended(self) -> bool:
        return self._owner.done()

    @property
    def status(self) -> ServerStatus:
        name = self.info.name
        if self._needs_sign_in:
            return ServerStatus(name, "needs sign-in")
        if not self._settled.is_set():
            return ServerStatus(name, "starting")
        if not self._client:
            return ServerStatus(name, "failed", self._start_failure())
        if self.has_ended:
            return ServerStatus(
                name, "failed", self._report(f"is gone: {self._loss or self._fault}")
            )
        return ServerStatus(name, "ready", counted(len(self.listing), "tool"))

    async def started(self) -> None:
        await self._settled.wait()
        if not self._client:
            raise ToolError(self._start_failure())

    async def refresh(self) -> None:
        """List the tools again if the server said they changed. On failure the old list stands."""
        async with self._relisting:
            if not (self._client and self._is_stale):
                return
            self._is_stale, is_listed = False, False
            try:
                with quiet_logs(), suppress(*_FAILURES, TimeoutError):
                    async with asyncio.timeout(RELIST_SECONDS):
                        await self._list(self._client)
                    is_listed = True
            finally:
                self._is_stale |= not is_listed

    async def call(self, tool: str, arguments: Json) -> types.CallToolResult:
        assert self._client
        seconds = self._config.timeout_seconds
        try:
            with quiet_logs():
                return await self._client.call_tool(tool, arguments, read_timeout_seconds=seconds)
        except exceptions.RequestTimeoutError:
            what = f"gave no answer in {seconds:g} s; the call may still take effect"
        except (exceptions.ConnectionClosedError, exceptions.SessionNotFoundError) as error:
            self._loss = self._reason(error)
            await self.close()
            what = (
                f"is gone: {self._loss}. The call was not repeated, and may or may not "
                "have taken effect; the next one starts afresh"
            )
        except _FAILURES as error:
            if self._asks_for_sign_in(error):
                self._needs_sign_in = True
                await self.close()  # The next use takes up any tokens that there are by then.
                raise ToolError(self._how_to_sign_in()) from None
            raise ToolError(f"{self._title} failed the call: {self._reason(error)}") from None
        raise ToolError(self._report(what), unknown=True)

    async def close(self) -> None:
        self._fault = "it was closed"
        self._life.cancel()
        await asyncio.wait([self._owner], timeout=CLOSE_SECONDS)
        if self._config.url and not self._owner.done():
            self._owner.cancel()  # It is trying to end its session with a server that has hung.
        await asyncio.wait([self._owner])

    async def _hold_open(self) -> None:
        try:
            async with AsyncExitStack() as closing:  # This one is not cancelled with the rest.
                with quiet_logs(), self._life:
                    async with AsyncExitStack() as stack:
                        client = await self._connect(stack, closing)
                        await self._subscribe(client, stack)
                        await self._list(client)
                        self._client, self._life.deadline = client, math.inf
                        self._settled.set()
                        await anyio.sleep_forever()
        except Exception as error:
            self._fault, self._needs_sign_in = self._reason(error), self._asks_for_sign_in(error)
        finally:
            self._settled.set()

    async def _list(self, client: Client) -> None:
        self.listing = await list_tools(client)
        listed = "".join(tool.model_dump_json() for tool in self.listing)
        instructions = (client.instructions or "").strip()
        if len(instructions) > MAX_INSTRUCTIONS:
            instructions = f"{instructions[:MAX_INSTRUCTIONS]}\n[the rest is left out]"
        edition = sha256(listed)[:12]
        self.info = ServerInfo(self.info.name, edition, instructions or None)

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._is_stale = True

    async def _subscribe(self, client: Client, stack: AsyncExitStack) -> None:
        """Ask to hear of changes to the tools, as the protocol of 2026 requires."""
        answered = asyncio.Event()

        async def listen() -> None:
            with suppress(ListenNotSupportedError, SubscriptionLost, exceptions.MCPError):
                async with client.listen(tools_list_changed=True) as changes:
                    answered.set()
                    async for _ in changes:
                        self._is_stale = True
            answered.set()

        if (tools := client.server_capabilities.tools) and tools.list_changed:
            group = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(group.cancel_scope.cancel)
            group.start_soon(listen)
            with anyio.move_on_after(SUBSCRIBE_SECONDS):
                await answered.wait()

    async def _connect(self, stack: AsyncExitStack, closing: AsyncExitStack) -> Client:
        if self._config.url:
            sign_in = self._sign_in() if self._config.can_sign_in else None
            transport = await self._http.transport(stack, sign_in)
        else:
            env = self._variables.environment(self._config.env)
            program, *arguments = self._variables.in_command(self._config.command, env)
            with self._open_log() as log:
                await self._stdio.child.start(
                    [os.path.expanduser(program), *arguments],
                    get_default_environment() | env,
                    cwd=self._folder,
                    stderr=log,
                )
            closing.push_async_callback(self._stdio.send_eof)
            transport = nullcontext((self._stdio, self._stdio))
        client_info = types.Implementation(name="workshop", version=version())
        client = Client(
            transport,
            client_info=client_info,
            validate_tool_results=False,
            message_handler=self._hear,
            middleware=[repair_listing, repair_result],
        )
        return await stack.enter_async_context(client)

    def _open_log(self) -> TextIO:
        self._log.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._log.touch(0o600)
        if self._log.stat().st_size > MIB:
            os.truncate(self._log, 0)
        self._log_start = self._log.stat().st_size
        return self._log.open("a")

    def _asks_for_sign_in(self, error: BaseException) -> bool:
        is_required = isinstance(_first_leaf(error), oauth.AuthorizationRequiredError)
        return self._config.can_sign_in and (is_required or self._http.refusal == 401)

    def _how_to_sign_in(self) -> str:
        name = self.info.name
        ways = f"run `workshop login {name}`, or type /mcp login {name}"
        other = ", or else check its headers" if self._config.headers else ""
        return f"{self._title} needs you to sign in; {ways}" + other

    def _start_failure(self) -> str:
        if self._needs_sign_in:
            return self._how_to_sign_in()
        unset = "".join(f"; ${{{name}}} is not set" for name in self._variables.unset)
        return self._report(f"{self._failed_to}: {self._fault}{unset}")

    def _reason(self, error: BaseException) -> str:
        if shortage := open_files.shortage(error):
            return shortage
        error = _first_leaf(error)
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename}: {error.strerror}"
        if isinstance(error, exceptions.ConnectionClosedError):
            if not self._config.url:
                return self._stdio.ending
            error = error.__cause__ or error
        words = one_line(self._variables.hidden(str(error) or type(error).__name__), 1000)
        status = self._http.refusal
        advice = "; check its headers" if status in (401, 403) else ""
        return words.removesuffix(".") + (f" (HTTP {status}{advice})" if status else "")

    def _report(self, what: str) -> str:
        tail = ""
        if self._log_start is not None:
            with suppress(OSError), self._log.open("rb") as log:
                log.seek(max(self._log_start, self._log.stat().st_size - TAIL_BYTES))
                lines = (
                    self._variables.hidden(log.read(TAIL_BYTES).decode(errors="replace"))
                    .strip()
                    .splitlines()
                )
                tail = printable("\n".join(lines[-TAIL_LINES:]))
        return f"{self._title} {what}" + (tail and f"\nThe end of {self._log}:\n{tail}")


def _first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
