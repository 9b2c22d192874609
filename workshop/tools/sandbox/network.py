"""The namespaces that one run's commands share on Linux: a loopback, and layers over the caches."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from workshop.tools.base import ToolError
from workshop.util.processes import Child
from workshop.util.text import one_line

# PATH is not searched, since it may name a folder that a command can write to.
_SYSTEM_FOLDERS = "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin"
# A socket stays in the network where it was made, whoever holds it.
_SEND_SOCKET = """
import socket, sys
made = socket.socket(int(sys.argv[1]))
socket.send_fds(socket.socket(fileno=0), [b"."], [made.fileno()])
"""


def system_program(name: str, package: str) -> str:
    if path := shutil.which(name, path=_SYSTEM_FOLDERS):
        return path
    raise ToolError(f"{name} is not installed; install your system's package {package}")


def python(code: str) -> list[str]:
    """Return the words that run `code` in a Python that imports nothing of the workspace."""
    return [os.path.realpath(sys.executable), "-I", "-S", "-c", code]


class Network:
    def __init__(self) -> None:
        self._namespaces: dict[str, int] = {}  # An open descriptor keeps each of them alive.
        self._making = asyncio.Lock()
        self.layers: dict[Path, Path] = {}  # Each cache has its private, writable view.

    async def prepare(self, caches: list[Path], folder: Path) -> None:
        """Make the namespaces once. What is written to a cache goes into `folder`."""
        async with self._making:
            if self._namespaces:
                return
            self.layers, mounts = {}, list[str | Path]()
            for cache in caches:
                own = folder / str(cache).replace("/", "-")
                changes, work, view = (own / name for name in ("changes", "work", "view"))
                for part in (changes, work, view):
                    part.mkdir(mode=0o700, parents=True, exist_ok=True)
                mounts += ["--overlay-src", cache, "--overlay", changes, work, view]
                self.layers[cache] = view
            with suppress(ToolError):  # Overlays need bubblewrap 0.11, and a kernel that agrees.
                self._namespaces = await _new_namespaces(mounts)
                return
            self.layers, self._namespaces = {}, await _new_namespaces([])

    def entrance(self) -> list[str]:
        """Return the words that run a command in these namespaces."""
        held = f"/proc/{os.getpid()}/fd"
        options = [f"--{kind}={held}/{number}" for kind, number in self._namespaces.items()]
        return [system_program("nsenter", "util-linux"), "--preserve-credentials", *options, "--"]

    async def new_socket(self, family: socket.AddressFamily = socket.AF_INET) -> socket.socket:
        """Make a socket on the commands' loopback, which on a Mac is the host's."""
        if sys.platform == "darwin":
            return socket.socket(family)
        return await asyncio.to_thread(self._receive_socket, family)

    def _receive_socket(self, family: socket.AddressFamily) -> socket.socket:
        if not self._namespaces:
            raise OSError("the sandbox has ended")
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                words = [*self.entrance(), *python(_SEND_SOCKET), str(family.value)]
                done = subprocess.run(words, stdin=theirs.fileno(), capture_output=True, env={})
            if done.returncode:
                raise OSError(one_line(done.stderr.decode(errors="replace").strip()))
            made = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        made.set_inheritable(False)
        return made

    def close(self) -> None:
        while self._namespaces:
            os.close(self._namespaces.popitem()[1])


async def _new_namespaces(mounts: list[str | Path]) -> dict[str, int]:
    bubblewrap = system_program("bwrap", "bubblewrap"), "--unshare-user", "--unshare-net"
    command = [*bubblewrap, "--dev-bind", "/", "/", *map(str, mounts)]
    maker = Child(patience=1)
    await maker.start([*command, "/bin/sh", "-c", "echo $$; read -r _"], os.environ)
    try:
        if not (pid := (await maker.output.readline()).strip()):
            raise ToolError(f"bubblewrap can't start here ({one_line(await maker.last_words())})")
        files = {"user": "user", "net": "net"} | ({"mount": "mnt"} if mounts else {})
        return {
            kind: os.open(f"/proc/{int(pid)}/ns/{file}", os.O_RDONLY)
            for kind, file in files.items()
        }
    finally:
        maker.input.close()
        await maker.stop()
