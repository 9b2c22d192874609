"""What a round costs: the tokens that a server reports, and a model's prices and limits.

Those come from the settings, the server or `genai-prices`. That package is slow to import, so each
of its answers is kept in the data folder until it is upgraded.
"""

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Iterator, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from workshop.config.validators import is_dollars
from workshop.providers.base import ModelName
from workshop.providers.endpoints import Endpoint, Price
from workshop.types.errors import WorkshopError
from workshop.types.messages import Reply, Usage
from workshop.types.spending import rounded
from workshop.util import threads
from workshop.util.files import write_atomically

MAX_TOKENS = 2**40

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


def cost_of(usage: Usage, prices: Sequence[Price], when: datetime | None = None) -> float | None:
    """Use the last of `prices` that applies. Counts that the server withheld have no cost."""
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    if not prompt or completion is None:
        return None
    when = when or datetime.now(UTC)
    price = next((price for price in reversed(prices) if price.applies(prompt, when)), None)
    if price is None:
        return None
    cached = min(usage.cached_tokens or 0, prompt)
    written = min(usage.cache_write_tokens or 0, prompt - cached)
    parts = (
        (prompt - cached - written, price.input),
        (cached, price.cached),
        (written, price.cache_write),
        (completion, price.output),
    )
    return rounded(sum(n * (price.input if rate is None else rate) for n, rate in parts) / 10**6)


def token_count(counts: Any, *path: str) -> int | None:
    """Return the count at `path`, if the server gave one."""
    for name in path:
        counts = counts.get(name) if isinstance(counts, dict) else None
    return counts if type(counts) is int and 0 <= counts < MAX_TOKENS else None


def reported_cost(usage: Any) -> float | None:
    """Return the dollars that a gateway such as OpenRouter says a reply has cost.

    With the user's own key for the vendor, `cost` is only the gateway's fee. Otherwise it
    includes what the vendor charged.
    """
    if (cost := _dollars(usage, "cost")) is None:
        return None
    upstream = _dollars(usage.get("cost_details"), "upstream_inference_cost")
    if usage.get("is_byok"):
        return None if upstream is None else rounded(cost + upstream)
    return cost if "is_byok" in usage else cost or upstream or 0.0


def _dollars(fields: Any, name: str) -> float | None:
    amount = fields.get(name) if isinstance(fields, dict) else None
    return float(amount) if amount is not None and is_dollars(amount) else None


def openai_usage(usage: Any, sent: str, received: str) -> Usage:
    """Read the counts of either of OpenAI's protocols, which name the two directions apart."""
    prompt, completion, total = (
        token_count(usage, f"{name}_tokens") for name in (sent, received, "total")
    )
    # A server may tell some tokens only in its total, as Gemini does its thinking.
    if total and total > (prompt or 0) + (completion or 0):
        prompt = prompt or total - (completion or 0)
        completion = total - prompt or completion
    return Usage(
        prompt,
        completion,
        token_count(usage, "prompt_cache_hit_tokens")  # This is DeepSeek's name for it.
        or token_count(usage, f"{sent}_tokens_details", "cached_tokens"),
        token_count(usage, f"{received}_tokens_details", "reasoning_tokens"),
        token_count(usage, f"{sent}_tokens_details", "cache_write_tokens")
        or token_count(usage, "cache_creation_input_tokens")  # This is LiteLLM's name.
        or None,
        reported_cost(usage),
    )


class KnownModel(Struct, frozen=True):
    """A row of the table. A model that is not there has an empty one."""

    context: int | None = None
    prices: tuple[Price, ...] = ()


class _Cache(Struct):
    edition: str
    models: dict[str, KnownModel] = {}


def _edition() -> str:
    """Identify the installed table by its file's time, since package metadata is slow to read."""
    spec = find_spec("genai_prices")
    installed = os.stat(spec.origin).st_mtime_ns if spec and spec.origin else 0
    return f"{installed} {' '.join(KnownModel.__struct_fields__)}"


def _look_up(endpoint: Endpoint, name: str) -> KnownModel:
    with threads.importing:
        from genai_prices.data_snapshot import get_snapshot

        table = get_snapshot()
    try:
        provider_id, url = endpoint.listed_as or None, f"https://{endpoint.host}/"
        _, model = table.find_provider_model(name, None, provider_id, url)
    except LookupError:
        return KnownModel()
    return KnownModel(model.context_window, tuple(_prices(model.prices)))


def _prices(listed: Any) -> Iterator[Price]:
    """Flatten the table's dates, hours and tiers, so that using them needs no import."""
    for entry in listed if isinstance(listed, list) else [listed]:
        rates = [getattr(getattr(entry, "prices", entry), name) for name in _RATES]
        condition, hours = getattr(entry, "constraint", None), None
        if condition and hasattr(condition, "start_time"):
            start, end = condition.start_time, condition.end_time
            hours = start.replace(tzinfo=start.tzinfo or UTC), end.replace(tzinfo=end.tzinfo or UTC)
        since = getattr(condition, "start_date", None)
        steps = {tier.start + 1 for rate in rates for tier in getattr(rate, "tiers", ())}
        for least in sorted({0, *steps}):
            sent, received, cached, written = (_rate_at(rate, least) for rate in rates)
            if sent is not None and received is not None:
                yield Price(sent, received, cached, written, least, since, hours)


def _rate_at(rate: Any, input_tokens: int) -> float | None:
    if hasattr(rate, "tiers"):
        rate = [rate.base, *(tier.price for tier in rate.tiers if input_tokens > tier.start)][-1]
    return None if rate is None else float(rate)


class Pricing:
    def __init__(self, endpoints: dict[str, Endpoint], data: Path) -> None:
        self._endpoints, self._file = endpoints, data / "known-models.json"

    async def find(self, model: ModelName) -> KnownModel:
        """Look a model up under its provider, or else under whoever owns the server's address."""
        if (known := self._cached(model)) is None:
            known = await threads.on_thread(_look_up, self._endpoints[model.provider], model.name)
            self._cache.models[self._key(model)] = known
            with contextlib.suppress(OSError):  # The next process will look it up again.
                write_atomically(self._file, msgspec.json.encode(self._cache), synced=False)
        return known

    def cost(self, model: ModelName, usage: Usage) -> float | None:
        if usage.cost is not None and not self._endpoints[model.provider].price:
            return usage.cost
        return cost_of(usage, self._prices(model))

    def covers(self, model: ModelName) -> bool:
        """Whether this model's replies are known to have a cost."""
        return self._endpoints[model.provider].quirks.reports_cost or bool(self._prices(model))

    async def require(self, model: ModelName, error: type[WorkshopError] = WorkshopError) -> None:
        """Raise `error` unless a budget in dollars could count this model's rounds."""
        if not self.covers(model):
            await self.find(model)
        if not self.covers(model):
            raise error(
                f"the price of {model.id} is unknown, so a budget in dollars can't count it; give "
                "the budget in tokens, or set price = { input = 3, output = 15 } (dollars a "
                f"million tokens) under [providers.{model.provider}] in workshop.toml"
            )

    async def look_up_during(self, model: ModelName, replying: Awaitable[Reply]) -> Reply:
        """Await the reply, and meanwhile look up the model's price if it is not yet known."""
        if self.covers(model) or self._cached(model):
            return await replying
        look_up = asyncio.ensure_future(self.find(model))
        try:
            reply = await replying
            with contextlib.suppress(Exception):  # A reply is worth more than its price.
                await look_up
            return reply
        finally:
            look_up.cancel()

    def _prices(self, model: ModelName) -> tuple[Price, ...]:
        if price := self._endpoints[model.provider].price:
            return (price,)
        return (self._cached(model) or KnownModel()).prices

    def _cached(self, model: ModelName) -> KnownModel | None:
        """Return what `find` would, or None if that takes the slow import."""
        endpoint = self._endpoints[model.provider]
        if not (endpoint.listed_as or endpoint.url.startswith("https:")):
            return KnownModel()  # A local server's window is a setting of that server.
        return self._cache.models.get(self._key(model))

    def _key(self, model: ModelName) -> str:
        endpoint = self._endpoints[model.provider]
        return f"{endpoint.listed_as or endpoint.host} {model.name}"

    @functools.cached_property
    def _cache(self) -> _Cache:
        edition = _edition()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            cache = msgspec.json.decode(self._file.read_bytes(), type=_Cache)
            if cache.edition == edition:
                return cache
        return _Cache(edition)
