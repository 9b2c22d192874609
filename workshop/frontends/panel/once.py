"""Lets a page send a request again when it can't tell whether the first one arrived."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_MOST_KEYS = 1000

T = TypeVar("T")


class Once:
    """Does the work of each idempotency key once. The keys are forgotten when the server ends."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[Any]] = {}

    async def do(self, key: str | None, work: Callable[[], Coroutine[None, None, T]]) -> T:
        """Do the work, unless work with this key is under way or has succeeded."""
        if key is None:
            return await work()
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
            if len(self._tasks) > _MOST_KEYS:
                del self._tasks[next(iter(self._tasks))]
        try:
            result: T = await asyncio.shield(self._tasks[key])
        except Exception:
            self._tasks.pop(key, None)
            raise
        return result

    async def is_done(self, key: str) -> bool:
        """Whether work with this key has succeeded. If it is under way, this waits to see."""
        if task := self._tasks.get(key):
            await asyncio.wait([task])
        return bool(task and not task.cancelled() and not task.exception())
