"""Waits for the rows that workers have. One query serves them all, where a follower has its own."""

import asyncio
import time

from workshop.engine.follower import Follower
from workshop.errors import WorkshopError
from workshop.journal import Journal
from workshop.records import RunRecord

_LOOK_SECONDS = 0.2
_ON_ITS_WAY = ("queued", "running", "interrupted")


class Lookout:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._awaited: dict[str, asyncio.Future[None]] = {}
        self._looking: asyncio.Future[None] | None = None

    async def ended(self, run: str) -> RunRecord:
        """The run, once it has ended or waits."""
        self._awaited[run] = asyncio.get_running_loop().create_future()
        if not self._looking or self._looking.done():
            self._looking = asyncio.ensure_future(self._keep_looking())
        try:
            await self._awaited[run]
        finally:
            del self._awaited[run]
        return await self.journal.off_loop(lambda: self.journal.find(run))

    async def _keep_looking(self) -> None:
        last_answered = time.monotonic()
        while self._awaited:
            await asyncio.sleep(_LOOK_SECONDS)
            awaited = dict(self._awaited)
            try:
                on_their_way = await self._on_their_way(list(awaited))
                last_answered = time.monotonic()
            except WorkshopError:
                if time.monotonic() - last_answered < self.journal.outage_seconds:
                    continue
                on_their_way = set()  # Each row then meets the fault for itself.
            for run, end in awaited.items():
                if run not in on_their_way and not end.done():
                    end.set_result(None)

    async def _on_their_way(self, runs: list[str]) -> set[str]:
        found = await self.journal.off_loop(lambda: self.journal.standings(runs))
        return {run.id for run in found.values() if run.status in _ON_ITS_WAY}


class QueuedRow(Follower):
    """It tells of nothing but the end."""

    def __init__(self, lookout: Lookout, record: RunRecord) -> None:
        super().__init__(lookout.journal, record)
        self._lookout = lookout

    async def _follow(self) -> None:
        self.record = await self._lookout.ended(self.record.id)
