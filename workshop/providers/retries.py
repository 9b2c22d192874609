"""Decides how long a failed round waits before its next try."""

import asyncio
import random

from workshop.providers.base import ProviderError, Refusal

LONGEST_WAIT = 600
_LONGEST_BACKOFF = 60
_TRUSTED_WAITS = 4
_jitter = random.SystemRandom()  # The shared generator is the embedding program's to seed.


def delay(error: ProviderError, attempt: int) -> float:
    """Return the seconds to wait before the next try, or raise if there is to be none."""
    if not error.retryable or attempt > error.retries:
        raise error
    return _unless_too_long(_backoff(error, attempt) if error.wait is None else error.wait, error)


def asks_for_pause(error: ProviderError) -> bool:
    """Say whether all rounds should pause. A rate limit with a wait of 0 is simply retried."""
    return error.refusal is Refusal.RATE_LIMIT and error.retryable and error.wait != 0


def rate_limit_delay(error: ProviderError, refusals: int) -> float:
    """Return the seconds of a pause. A named wait that keeps proving too short is stretched."""
    if error.wait is None:
        return min(_backoff(error, refusals), _LONGEST_BACKOFF)
    least = 0.25 * 2.0 ** (refusals - _TRUSTED_WAITS) if refusals > _TRUSTED_WAITS else 0
    return _unless_too_long(max(error.wait, min(least, _LONGEST_BACKOFF)), error)


def _unless_too_long(wait: float, error: ProviderError) -> float:
    if wait > LONGEST_WAIT:
        raise error.reworded(f"{error} (try again in {wait / 60:.0f} min)")
    return wait


async def pause(seconds: float) -> None:
    await asyncio.sleep(seconds)


def _backoff(error: ProviderError, attempt: int) -> float:
    """Return a wait that doubles, with jitter to spread out the tasks that failed together.

    Rate limits are mostly counted by the minute, so their waits begin longer.
    """
    first = 5 if error.refusal is Refusal.RATE_LIMIT else 0.5
    return round(first * 2.0 ** (attempt - 1) * _jitter.uniform(0.85, 1.15), 1)
