"""One command's time in the sandbox: what is opened for it, and what is checked behind it."""

import asyncio
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from workshop.config import quarantine
from workshop.tools.sandbox import bubblewrap, seatbelt
from workshop.tools.sandbox.walls import GitFolders, Walls, Wrapper, guarded_places, prepare_caches
from workshop.util.files import is_within, real_path
from workshop.util.git import GitError, git

_WATCH_SECONDS = 0.1
# Without these, a package manager retries for a minute before it says that it has no network.
_NO_RETRIES = ("npm_config_fetch_retries", "PIP_RETRIES", "UV_HTTP_RETRIES", "CARGO_NET_RETRY")
_NO_NETWORK = re.compile(
    r"EAI_AGAIN|ENOTFOUND|ENETUNREACH|network is unreachable|could not resolve (host|proxy)"
    r"|failure in name resolution|failed to lookup address|name or service not known"
    r"|nodename nor servname|UnknownHostException|dial (tcp|udp)|\(from versions: none\)",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"(?i)read-only file system|\bEROFS\b|resource busy|operation not permitted")
_NO_SOCKET = re.compile(r"(?i)connect.*(\.sock\b|docker|agent)|agent.*connect")
_HIDDEN_FROM_GIT = re.compile(r": (can only add regular files|unsupported file type)")
WAY_OUT = "call bash again with outside=true, which asks the operator"


class Confinement:
    def __init__(
        self,
        walls: Walls,
        opens: tuple[str, ...] = (),
        port: int | None = None,
        check_host: Callable[[str], None] = lambda host: None,
    ) -> None:
        self.walls = replace(walls, served_port=port)
        self._opens, self._check_host = opens, check_host
        self.address = ""  # where the user's browser finds the forwarded port
        self._notes: list[str] = []
        self._refusals: list[str] = []
        self._cleanup = ExitStack()

    async def open(self, folder: Path) -> Wrapper:
        environment = await prepare_caches(self.walls)
        roots = map(real_path, self.walls.writable)
        repositories = list(dict.fromkeys(filter(None, map(GitFolders.around, roots))))
        for repository in repositories:
            self._protect(*await asyncio.to_thread(repository.submodules))
            self._protect(*await asyncio.to_thread(repository.obeyed))
        if "git" in self._opens:
            self._open_git(repositories)
        self._watch(repositories if "git" in self._opens else [])
        if "network" in self._opens:
            environment |= await self._open_network()
        else:
            environment |= dict.fromkeys(_NO_RETRIES, "0")
        if self.walls.served_port:
            await self._forward(self.walls.served_port)
        self.walls.temporary.mkdir(mode=0o700, parents=True, exist_ok=True)
        system = seatbelt if sys.platform == "darwin" else bubblewrap
        wrapper: Wrapper = await system.wrapper(self.walls, folder)
        environment |= wrapper.environment
        return replace(wrapper, environment=environment, withheld=self.walls.hidden_variables)

    def close(self) -> None:
        self._cleanup.close()

    def take_notes(self) -> list[str]:
        """Return what has been moved aside or held since the last call."""
        notes, self._notes[:] = list(dict.fromkeys(self._notes)), []
        return notes

    def walls_hit(self, output: str) -> list[str]:
        """Name each wall that the output shows signs of, with the way through it."""
        notes = list(dict.fromkeys(self._refusals))[:5]
        if _NO_NETWORK.search(output):
            notes.append(
                f"The sandbox has only an HTTP proxy; if this program can't use one, {WAY_OUT}"
                if "network" in self._opens
                else "The sandbox has no network; if this needs it, call bash with network=true"
            )
        if _HIDDEN_FROM_GIT.search(output):
            notes.append("Git can't add a file that the sandbox hides; name the other files")
        refused = [line for line in output.splitlines() if _REFUSED.search(line)]
        if "git" not in self._opens and any(".git/" in line for line in refused):
            notes.append("The sandbox keeps .git read-only; to change it, call bash with git=true")
        elif refused:
            notes.append(f"The sandbox keeps that read-only or closed; if it is needed, {WAY_OUT}")
        elif any(_NO_SOCKET.search(line[:300]) for line in _failures(output)):
            notes.append(f"The sandbox closes the host's sockets; if one is needed, {WAY_OUT}")
        return notes

    def _protect(self, *paths: Path) -> None:
        self.walls = replace(self.walls, protected=(*self.walls.protected, *paths))

    def _open_git(self, repositories: list[GitFolders]) -> None:
        opened = {path for found in repositories for path in (found.own, found.common)}
        # The path is compared unresolved, so that a .git which is a link stays protected.
        protected = tuple(path for path in self.walls.protected if path not in opened)
        writable = (*self.walls.writable, *opened)
        self.walls = replace(self.walls, writable=writable, protected=protected, opens_git=True)
        for repository in repositories:
            self._protect(*repository.closed)
            before = repository.submodules(), repository.planned_commands()
            self._cleanup.callback(self._check_git, repository, *before)

    def _check_git(self, repository: GitFolders, known: list[Path], planned: list[bytes]) -> None:
        made = [path for path in repository.submodules() if path not in known]
        if not set(repository.planned_commands()) <= set(planned):
            made.append(repository.own / "rebase-merge")
        for path in made:
            if os.path.lexists(path) and is_within(path.parent, *self.walls.writable):
                self._notes.append(quarantine.move_aside(str(path)))

    def _watch(self, repositories: list[GitFolders]) -> None:
        walls, data = self.walls, self.walls.data
        folders = [folder for folder in walls.watched if is_within(folder.parent, *walls.writable)]
        watch = quarantine.Watch.of(guarded_places(walls), folders, data)
        for repository in repositories:
            with suppress(GitError):  # Git would take a hidden file for a changed one.
                for mark, names in repository.missing_marks(self.walls.hidden).items():
                    watch.marked.append((bytes(repository.top), mark, names))
        lock, record = watch.save(data)
        self._cleanup.callback(os.close, lock)

        def finish() -> None:
            self._notes += watch.finish(data)
            record.unlink(missing_ok=True)

        async def keep_watch() -> None:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                self._notes += watch.move_aside()

        self._cleanup.callback(finish)
        self._cleanup.callback(asyncio.create_task(keep_watch()).cancel)
        for top, mark, names in watch.marked:
            git(Path(os.fsdecode(top)), "update-index", f"--{mark}", "-z", "--stdin", stdin=names)

    async def _open_network(self) -> dict[str, str]:
        from workshop.tools.sandbox.proxy import Proxy

        proxy = Proxy(await self.walls.network.new_socket(), self._check_host)
        await proxy.start()
        self._cleanup.callback(proxy.close)
        self._refusals = proxy.refusals
        self.walls = replace(self.walls, proxy_port=proxy.port)
        return proxy.environment

    async def _forward(self, port: int) -> None:
        from workshop.tools.sandbox.proxy import Forward

        if sys.platform != "darwin":
            forward = Forward(self.walls.network, port)
            await forward.start()
            self._cleanup.callback(forward.close)
            port = forward.port
        self.address = f"http://127.0.0.1:{port}"


def _failures(output: str) -> list[str]:
    signs = ("permission denied", "cannot connect", "error connecting", "could not connect")
    return [line for line in output.lower().splitlines() if any(sign in line for sign in signs)]
