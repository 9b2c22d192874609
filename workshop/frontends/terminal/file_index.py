"""A folder's paths, found by a few of their letters."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from workshop.threads import on_thread

MOST_PATHS = 100_000
_MOST_MATCHES = 50

Entry = tuple[str, str, str]  # a path, that path in lower case, and the last part of that


class FileIndex:
    def __init__(self, walk: Callable[[], Iterable[str]], changed: Callable[[], None]) -> None:
        self._walk, self._changed = walk, changed
        self._entries: list[Entry] = []
        self._reading: asyncio.Future[None] | None = None
        self._latest: tuple[str, list[str]] | None = None  # Every frame asks the same again.

    @property
    def is_being_read(self) -> bool:
        return bool(self._reading and not self._reading.done())

    def refresh(self) -> None:
        """Read the folder again on a thread. Until that is done, the old paths answer."""
        if not self.is_being_read:
            self._reading = asyncio.ensure_future(self._read())

    def find(self, query: str) -> list[str]:
        if not self._latest or self._latest[0] != query:
            self._latest = query, best_matches(self._entries, query)
        return self._latest[1]

    async def _read(self) -> None:
        found: list[Entry] = []
        if not self._entries:  # The first time, what has been found so far is better than nothing.
            self._entries = found

        def gather() -> list[Entry]:
            with contextlib.suppress(OSError):
                for path in filter(str.isprintable, islice(self._walk(), MOST_PATHS)):
                    found.append(entry_for(path))
            return sorted(found, key=lambda entry: (entry[0].count("/", 0, -1), len(entry[2])))

        self._entries = await on_thread(gather)
        self._latest = None
        self._changed()


def entry_for(path: str) -> Entry:
    lower = path.lower()
    return path, lower, lower.rstrip("/").rpartition("/")[2]


def best_matches(entries: list[Entry], query: str) -> list[str]:
    """Return the paths that hold the letters of `query` in order, the closest first."""
    query = query.lower().removeprefix("./")
    # Each letter is taken at its first chance and never given back, so a miss costs one pass.
    spells = re.compile("".join(f"[^{c}]*+{c}" for c in map(re.escape, query))).match
    found = [entry for entry in entries if spells(entry[1])]

    def closest_first() -> Iterator[str]:
        yield from (path for path, lower, name in found if query in (lower, name))
        yield from (path for path, _, name in found if name.startswith(query))
        yield from (path for path, _, name in found if query in name)
        yield from (path for path, lower, _ in found if query in lower)
        yield from (path for path, _, name in found if spells(name))
        yield from (path for path, _, _ in found)

    best: dict[str, None] = {}
    for path in closest_first():
        best[path] = None
        if len(best) == _MOST_MATCHES:
            break
    return list(best)
