"""A server's list of models, which is fetched once and shared by every round."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable

from workshop.messages import Json
from workshop.providers.base import ProviderError
from workshop.text import well_formed

LIST_SECONDS = 4
FAILED_LIST_SECONDS = 60  # After a failure, the list is not asked for again for this long.

Entries = dict[str, Json]


class ModelList:
    """Caches what `fetch` returns. A round goes on without the list if it can't be had."""

    def __init__(self, fetch: Callable[[], Awaitable[list[Json]]], address: str) -> None:
        self._fetch, self._address = fetch, address
        self._task: asyncio.Task[Entries | Exception] | None = None
        self._asked_at = 0.0

    async def fresh(self) -> Entries:
        """Ask the server again, and raise if it gives no list."""
        self.forget()
        outcome = await self._load()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def entry(self, name: str) -> Json:
        """Return what the list says of a model, which may be nothing."""
        await self._load()
        return self.cached_entry(name)

    def cached_entry(self, name: str) -> Json:
        """Look a model up without making or awaiting a request."""
        entries = self._outcome
        if not isinstance(entries, dict):
            return {}
        if name in entries:
            return entries[name]
        for listed, entry in entries.items():
            alias = re.sub(r"(:latest|-\d{8})$", "", listed)
            # A llama.cpp server with one model answers to any name.
            if name == alias or (len(entries) == 1 and entry.get("owned_by") == "llamacpp"):
                return entry
        return {}

    def forget(self) -> None:
        if self._task and self._task.done():
            self._task = None

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    @property
    def _outcome(self) -> Entries | Exception | None:
        return self._task.result() if self._task and self._task.done() else None

    async def _load(self) -> Entries | Exception:
        is_old = time.monotonic() - self._asked_at > FAILED_LIST_SECONDS
        if not self._task or (is_old and isinstance(self._outcome, Exception)):
            self._task = asyncio.create_task(self._ask())
            self._asked_at = time.monotonic()
        return await asyncio.shield(self._task)  # Other rounds may be waiting for it too.

    async def _ask(self) -> Entries | Exception:
        try:
            async with asyncio.timeout(LIST_SECONDS):
                return {well_formed(entry["id"]): entry for entry in await self._fetch()}
        except TimeoutError:
            return ProviderError(f"no list of models came within {LIST_SECONDS} s")
        except (ValueError, LookupError, TypeError, AttributeError):
            return ProviderError(f"{self._address} sent no list of models; check base_url")
        except Exception as error:
            return error
