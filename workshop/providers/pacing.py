"""Makes a round wait: for its turn, for a rate limit to pass, or before its next try."""

import asyncio
import bisect
import contextlib
import math
import os
import random
import threading
import time
import weakref
from collections.abc import AsyncIterator

from workshop.providers.base import Listener, ProviderError, Refusal
from workshop.providers.endpoints import Endpoint
from workshop.util.throttle import Delay, Throttle

LONGEST_WAIT = 600
_LONGEST_BACKOFF = 60
_TRUSTED_WAITS = 4
_jitter = random.SystemRandom()  # The shared generator is the embedding program's to seed.

LONGEST_WAIT_FOR_TURN = 3600
PATIENCE, PATIENCE_WITH_FALLBACK = 300, 60  # seconds of nothing but refusals
_NOTICE_SECONDS = 1  # The operator is not told of a shorter wait.
_REMINDER_SECONDS = 300  # between two warnings that a setting holds rounds back


def _pause_for(error: ProviderError, refusals: int) -> float:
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


class WaitingLine:
    """This process's rounds that wait for one provider, oldest first, on whatever loops.

    Only the first asks the throttle, so the database's work does not grow with the line.
    """

    def __init__(self) -> None:
        self.delay: Delay | None = None  # the latest that the first round was given
        self.delay_ends = 0.0
        self.refused_since = math.inf  # A reply ends a spell of refusals.
        self.next_reminder = 0.0
        self._rounds: list[Pacer] = []
        self._lock = threading.RLock()

    def join(self, pacer: "Pacer") -> None:
        with self._lock:
            if pacer not in self._rounds:
                bisect.insort(self._rounds, pacer, key=lambda waiting: waiting.began)

    def leave(self, pacer: "Pacer") -> None:
        with self._lock:
            if pacer in self._rounds:
                self._rounds.remove(pacer)
                self.wake_first()

    def note(self, delay: Delay) -> None:
        self.delay, self.delay_ends = delay, time.monotonic() + delay.seconds

    def is_first(self, pacer: "Pacer") -> bool:
        with self._lock:
            return self._rounds[0] is pacer

    def wake_first(self) -> None:
        with self._lock:
            if self._rounds:
                self._rounds[0].wake()


_lines: weakref.WeakKeyDictionary[Throttle, dict[str, WaitingLine]] = weakref.WeakKeyDictionary()


class Pacer:
    """Paces the tries of one round, which keeps its place in the line from one to the next."""

    def __init__(self, throttle: Throttle, endpoint: Endpoint, listener: Listener) -> None:
        self._throttle, self._endpoint, self._listener = throttle, endpoint, listener
        self._account = endpoint.account
        self._line = _lines.setdefault(throttle, {}).setdefault(self._account, WaitingLine())
        self._ticket = os.urandom(8).hex()
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._failures, self._refusals, self._paused_seconds = 0, 0, 0.0
        self.began = time.monotonic()

    def close(self) -> None:
        self._line.leave(self)

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._woken.set)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait until a request may be sent, and count it as running until the block ends."""
        try:
            await self._wait_in_line()
            yield
        finally:
            self._throttle.leave(self._account, self._ticket)
            self._line.wake_first()

    def note_reply(self) -> None:
        self._line.refused_since = math.inf

    def wait_after(self, error: ProviderError, has_fallback: bool) -> float:
        """Return the seconds until the next try, or raise if there is to be none.

        Call it within the turn, or the next round would slip in before a pause.
        """
        if error.refusal is Refusal.RATE_LIMIT and error.retryable and error.wait != 0:
            return self._pause_all(error, has_fallback)
        self._failures += 1
        if not error.retryable or self._failures > error.retries:
            raise error
        wait = _backoff(error, self._failures) if error.wait is None else error.wait
        return _unless_too_long(wait, error)

    def _pause_all(self, error: ProviderError, has_fallback: bool) -> float:
        now, line = time.monotonic(), self._line
        line.refused_since = min(line.refused_since, now)
        refused_for = now - max(line.refused_since, self.began)
        waited = max(refused_for, self._paused_seconds)
        if waited >= (PATIENCE_WITH_FALLBACK if has_fallback else PATIENCE):
            raise error.reworded(
                f"{error}; still refused after {waited / 60:.0f} min, so check the account's quota"
            )
        self._refusals += 1
        seconds = _pause_for(error, self._refusals)
        self._paused_seconds += seconds
        self._throttle.pause(self._account, self._ticket, seconds, str(error))
        line.note(Delay("pause", seconds, str(error)))
        line.join(self)  # No later round gets ahead while this one sleeps.
        return seconds

    async def _wait_in_line(self) -> None:
        line, joined, has_told = self._line, time.monotonic(), False
        line.join(self)
        try:
            while (left := joined + LONGEST_WAIT_FOR_TURN - time.monotonic()) > 0:
                self._woken.clear()
                if line.is_first(self):
                    allowance = self._endpoint.allowance
                    delay = await self._throttle.admit(self._account, allowance, self._ticket)
                    if not delay:
                        return
                    line.note(delay)
                    left = min(left, delay.seconds)
                if not has_told and time.monotonic() - joined >= _NOTICE_SECONDS:
                    has_told = self._tell_why()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left if has_told else min(left, _NOTICE_SECONDS)):
                        await self._woken.wait()
        finally:
            line.leave(self)
        name = self._endpoint.name
        raise ProviderError(
            f"{name} had no room for this request in {LONGEST_WAIT_FOR_TURN / 60:.0f} min; run "
            f"less at once, or raise requests_per_minute or concurrency under [providers.{name}]",
            Refusal.RATE_LIMIT,
            retryable=True,
        )

    def _tell_why(self) -> bool:
        """Tell the operator why the round waits, and return whether that is now done."""
        line, name, now = self._line, self._endpoint.name, time.monotonic()
        if not (delay := line.delay):
            return False
        if delay.cause == "pause":
            if (seconds := round(line.delay_ends - now, 1)) < _NOTICE_SECONDS:
                return False
            self._listener.retrying(self._refusals, seconds, delay.refusal)
        elif now >= line.next_reminder:
            line.next_reminder = now + _REMINDER_SECONDS
            setting = f"{delay.cause} = {getattr(self._endpoint.allowance, delay.cause)}"
            self._listener.warning(f"waiting for a turn, since [providers.{name}] has {setting}")
        return True
