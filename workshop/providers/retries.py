"""Decides how long a failed round waits before its next try."""

import asyncio
import random

from workshop.providers.base import ProviderError, Refusal

LONGEST_WAIT = 600
_jitter = random.SystemRandom()  # The shared generator is the embedding program's to seed.


def delay(error: ProviderError, attempt: int) -> float:
    """Return the seconds to wait before the next try, or raise if there is to be none."""
    if not error.retryable or attempt > error.retries:
        raise error
    wait = _backoff(error, attempt) if error.wait is None else error.wait
    if wait > LONGEST_WAIT:
        raise error.reworded(f"{error} (try again in {wait / 60:.0f} min)")
    return wait


async def pause(seconds: float) -> None:
    await asyncio.sleep(seconds)


def _backoff(error: ProviderError, attempt: int) -> float:
    """The wait doubles, and jitter parts the tasks that failed together.

    Rate limits are mostly counted by the minute, so their four waits add up to more than one.
    """
    first = 5 if error.refusal is Refusal.RATE_LIMIT else 0.5
    return round(first * 2.0 ** (attempt - 1) * _jitter.uniform(0.85, 1.15), 1)
