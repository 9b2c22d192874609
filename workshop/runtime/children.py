"""The processes that a run's rounds start, such as a coding CLI. None outlives the run."""

import asyncio
import contextlib
import os
from pathlib import Path

from workshop.providers.base import Child

_LONGEST_LINE = 2**28


class Children:
    def __init__(self) -> None:
        self._reapers: list[asyncio.subprocess.Process] = []

    async def start(self, command: list[str], folder: Path, environment: dict[str, str]) -> Child:
        from workshop.tools import children

        reading, writing = os.pipe()
        pipe = open(writing, "wb", buffering=0)  # noqa: SIM115 (its transport closes it)
        try:
            # The reaper's own stdin is its lifeline, so the command is fed through another pipe.
            fed = ["/bin/sh", "-c", f'exec "$@" </dev/fd/{reading}', "sh", *command]
            reaper = await children.start(
                *("shell.reaper", fed, environment | {"PWD": str(folder)}),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[reading],
                limit=_LONGEST_LINE,
                cwd=folder,
                env=environment,
            )
        finally:
            os.close(reading)
        self._reapers = [each for each in self._reapers if each.returncode is None] + [reaper]
        feed, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, pipe)
        assert reaper.stdin and reaper.stdout and reaper.stderr
        return Child(feed, reaper.stdout, reaper.stderr, reaper.stdin.close)

    async def end(self) -> None:
        for reaper in self._reapers:
            assert reaper.stdin
            reaper.stdin.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):
                for reaper in self._reapers:
                    await reaper.wait()
