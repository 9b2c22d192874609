"""Waits for the rows that workers have. One query serves them all, where a follower has its own."""

import asyncio

from workshop.engine.follower import Follower
from workshop.errors import WorkshopError
from workshop.journal import Journal
from workshop.records import RunRecord

_LOOK_SECONDS = 0.2
_PATIENCE = 225  # looks, which is as long as a run waits for a database that is away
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
        failures = 0
        while self._awaited:
            await asyncio.sleep(_LOOK_SECONDS)
            awaited = dict(self._awaited)
            try:
                on_their_way, failures = await self._on_their_way(list(awaited)), 0
            except WorkshopError:
                failures += 1
                if failures < _PATIENCE:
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
