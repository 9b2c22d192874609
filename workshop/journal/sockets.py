"""A run's channel on one machine: a socket that only its user can open."""

import asyncio
import contextlib
import os
import stat
from collections.abc import AsyncIterator
from pathlib import Path

from workshop.journal.base import MOST_LINE_BYTES, Serve, Streams

_MOST_PATH_BYTES = 100  # of a socket's address


def address(live: Path, run: str) -> Path:
    path = live / f"{run}.sock"
    if len(bytes(path)) <= _MOST_PATH_BYTES:
        return path
    folder = Path(f"/tmp/workshop-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise PermissionError(f"{folder} is not private")
    return folder / path.name


@contextlib.asynccontextmanager
async def serving(live: Path, run: str, serve: Serve) -> AsyncIterator[None]:
    path = address(live, run)
    server = await asyncio.start_unix_server(serve, path, limit=MOST_LINE_BYTES)
    try:
        path.chmod(0o600)
        yield
    finally:
        server.close()
        path.unlink(missing_ok=True)


async def connect(live: Path, run: str) -> Streams:
    return await asyncio.open_unix_connection(address(live, run), limit=MOST_LINE_BYTES)
