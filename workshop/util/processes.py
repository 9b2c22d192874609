"""The one way to start a process that must not outlive Workshop.

Each runs under a `reaper`, which ends it, and all that it started, once a socket to us closes. So a
timeout, a stop and Workshop's own death all look the same to it.
"""

import asyncio
import marshal
import os
import socket
import sys
from asyncio.subprocess import DEVNULL
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from workshop.util import open_files

_BOOT = (
    "import sys; sys.path += sys.argv[2:]; "
    "from workshop.util import reaper; reaper.main(int(sys.argv[1]))"
)
_STOP_SECONDS, _LINGER_SECONDS = 3, 0.2
_KEPT_ERROR_BYTES = 2000


class Child(asyncio.SubprocessProtocol):
    def __init__(
        self,
        *,
        take: Callable[[bytes], None] | None = None,
        longest_line: int = 2**28,
        patience: float = 0,
        grace: float = 0.2,
        leaves_nothing: bool = False,
    ) -> None:
        """Its stdout goes to `take`, or else to `output`.

        When it is stopped, it has `patience` seconds until SIGTERM, and `grace` more until SIGKILL.
        With `leaves_nothing`, what it has started is also ended when it ends by itself.
        """
        self.output = asyncio.StreamReader(longest_line)
        self.code: int | None = None  # After a signal, it is 128 plus that signal's number.
        self._take, self._errors = take or self.output.feed_data, b""
        self._rules = patience, grace, leaves_nothing
        loop = asyncio.get_running_loop()
        self.exited, self._closed = loop.create_future(), loop.create_future()

    async def start(
        self, command: Sequence[str], environment: Mapping[str, str], **options: Any
    ) -> None:
        """Run a command. The options are those of `Popen`, and each stream is a pipe by default."""
        arguments = list(command), dict(environment)
        await self.call("workshop.util.reaper", "become", *arguments, env=environment, **options)

    async def call(
        self,
        module: str,
        function: str,
        *arguments: Any,
        libraries: Sequence[str] = (),
        pass_fds: Sequence[int] = (),
        **options: Any,
    ) -> None:
        """Run a function of ours. It can import only `libraries` and the standard library."""
        loop = asyncio.get_running_loop()
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        orders = open_files.users_limit(), self._rules, module, function, arguments
        try:
            with theirs:
                await loop.subprocess_exec(
                    lambda: self,
                    # -I keeps it from importing a file of the workspace. -S makes it start faster.
                    *(sys.executable, "-I", "-S", "-X", "utf8", "-W", "ignore", "-c", _BOOT),
                    *(str(theirs.fileno()), *map(_folder_holding, ("workshop", *libraries))),
                    pass_fds=[theirs.fileno(), *pass_fds],
                    start_new_session=True,  # Ctrl-C is meant for the turn.
                    **options,
                )
            await loop.sock_sendall(self._lifeline, marshal.dumps(orders))
        except BaseException:
            self.kill()
            raise

    @property
    def is_alive(self) -> bool:
        return self.code is None and self._lifeline.fileno() >= 0

    def send(self, data: bytes) -> None:
        """Write to its stdin. If it has gone, that shows as the end of its output."""
        if not self.input.is_closing():
            self.input.write(data)

    async def wait(self, seconds: float | None = None) -> None:
        await asyncio.wait([self.exited], timeout=seconds)

    async def last_words(self) -> str:
        """Wait a moment for it to end, and return the end of its stderr."""
        await asyncio.wait([self._closed], timeout=1)
        return self._errors.decode(errors="replace").strip()

    def kill(self) -> None:
        """Begin to end it, without waiting."""
        self._lifeline.close()

    async def stop(self) -> None:
        """End it if it still runs, and take the last of its output."""
        self.kill()
        await self.wait(_STOP_SECONDS)
        await asyncio.wait([self._closed], timeout=_LINGER_SECONDS)
        if not self._stdout.is_closing():
            await self._discard_later_output()
        self._transport.close()

    async def _discard_later_output(self) -> None:
        """Keep reading the pipe, or a process left behind with `&` would die at its next write."""
        with open(os.dup(self._stdout.get_extra_info("pipe").fileno()), "rb") as pipe:
            self._stdout.close()
            os.set_blocking(pipe.fileno(), True)
            drain = await asyncio.create_subprocess_shell(
                "exec 3<&0; command -p cat <&3 &",
                stdin=pipe,
                stdout=DEVNULL,
                stderr=DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )
        await drain.wait()

    # What asyncio reports

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self.input = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        self._stdout = cast(asyncio.ReadTransport, self._transport.get_pipe_transport(1))
        self.output.set_transport(self._stdout)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self._take(data)
        else:
            self._errors = (self._errors + data)[-_KEPT_ERROR_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.output.feed_eof()

    def process_exited(self) -> None:
        self.code = self._transport.get_returncode()
        self.exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill()
        self._transport.close()
        self._closed.set_result(None)


def _folder_holding(package: str) -> str:
    spec = find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return str(Path(spec.origin).parents[1])
