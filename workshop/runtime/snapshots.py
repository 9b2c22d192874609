"""Takes a snapshot before a turn's first side effect, and another when that turn ends.

Whatever changes outside such a pair is the user's own work.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from workshop.errors import WorkshopError
from workshop.events import Warned
from workshop.journal import Entry
from workshop.runtime.recorder import Recorder
from workshop.text import to_json
from workshop.threads import on_thread


class Snapshot(msgspec.Struct, frozen=True):
    """The body of a `snapshot` entry.

    It names its turn because a reload records the turns anew, and leaves these entries in place.
    """

    turn: int  # how many messages the run had taken
    edge: Literal["start", "end"]
    id: str

    @classmethod
    def of(cls, entry: Entry) -> "Snapshot":
        try:
            return msgspec.convert(entry.data(), cls)
        except msgspec.ValidationError:
            raise WorkshopError(f"entry {entry.seq} of this run is damaged") from None


class Snapshots:
    def __init__(self, recorder: Recorder, data: Path) -> None:
        self.current_turn: Callable[[], int] = lambda: 0  # Turn 0 can't be undone, so it has none.
        self._recorder, self._data = recorder, data
        self._open_turn: int | None = None
        self._is_refused = False
        self._taking = asyncio.Lock()  # Effects that start together all wait for the snapshot.

    async def before_effect(self) -> None:
        async with self._taking:
            turn = self.current_turn()
            if turn != self._open_turn:
                await self._end()  # A script may take a message within a turn.
                if turn and not self._is_refused and await self._take(turn, "start"):
                    self._open_turn = turn

    async def end_turn(self) -> None:
        async with self._taking:
            await self._end()

    async def _end(self) -> None:
        if self._open_turn:
            await self._take(self._open_turn, "end")
            self._open_turn = None

    async def _take(self, turn: int, edge: Literal["start", "end"]) -> bool:
        try:
            snapshot = Snapshot(turn, edge, await on_thread(self._take_and_keep))
        except WorkshopError as error:
            self._is_refused = True
            self._recorder.emit(Warned(f"changes to files can't be undone from here on: {error}"))
            return False
        self._recorder.add("snapshot", to_json(msgspec.to_builtins(snapshot)))
        self._recorder.commit()
        return True

    def _take_and_keep(self) -> str:
        from workshop.snapshots.repository import Repository

        repository = Repository(self._data, self._recorder.run)
        with repository.locked():
            repository.keep([snapshot := repository.take()])
        return snapshot
