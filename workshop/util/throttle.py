"""Decides when a provider may be sent its next request.

The rules are in `Traffic`. A `Throttle` keeps one for each provider, either in this process or in
the database that several workers share.
"""

import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal

from msgspec import Struct

_LOOK_AGAIN_SECONDS = 0.05  # for a place that another process may free
_CATCH_UP_SECONDS = 0.05  # A start that is less late than this does not put off the later ones.
# After a pause the requests start apart, and ever closer, in case the limit still holds.
_FIRST_GAP, _GAP_FACTOR, _LEAST_GAP, _GAP_KEPT_SECONDS = 0.5, 0.7, 0.01, 5


class RateLimits(Struct, frozen=True):
    """What the settings let one provider be sent."""

    requests_per_minute: int | None = None
    concurrency: int | None = None

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.concurrency)


class Delay(Struct, frozen=True):
    """Why a request can't start yet, and when to ask again."""

    cause: Literal["pause", "requests_per_minute", "concurrency"]
    seconds: float
    refusal: str = ""  # the server's words that led to a pause


class Traffic(Struct):
    """One provider's state. A ticket names a round, and a process asks for one round at a time."""

    next_start: float = 0
    paused_until: float = 0
    paused_by: str = ""  # This round sleeps by itself, so the pause does not hold it as well.
    refusal: str = ""
    gap: float = 0
    running: dict[str, str] = {}  # the process of each ticket
    waiting: dict[str, str] = {}  # the ticket of each process, in the order that they came

    def admit(self, allowance: RateLimits, process: str, ticket: str, now: float) -> Delay | None:
        """Count a request as started, or else say why it must wait."""
        if ticket in self.running:
            return None
        if now < self.paused_until and ticket != self.paused_by:
            return Delay("pause", self.paused_until - now, self.refusal)
        if allowance.is_limited and (delay := self._take_turn(allowance, process, ticket, now)):
            return delay
        if self.gap >= _LEAST_GAP and now < self.paused_until + _GAP_KEPT_SECONDS:
            self.paused_until, self.paused_by = now + self.gap, ticket
            self.gap *= _GAP_FACTOR
        return None

    def _take_turn(
        self, allowance: RateLimits, process: str, ticket: str, now: float
    ) -> Delay | None:
        """Leave room for the processes that came earlier, so a busy one can't starve them."""
        self.waiting[process] = ticket
        ahead = list(self.waiting).index(process)
        if allowance.concurrency and len(self.running) + ahead >= allowance.concurrency:
            return Delay("concurrency", _LOOK_AGAIN_SECONDS)
        if allowance.requests_per_minute:
            interval = 60 / allowance.requests_per_minute
            if (early := self.next_start + ahead * interval - now) > 0:
                return Delay("requests_per_minute", early)
            is_on_time = now - self.next_start < _CATCH_UP_SECONDS
            self.next_start = (self.next_start if is_on_time else now) + interval
        del self.waiting[process]
        if allowance.concurrency:
            self.running[ticket] = process
        return None

    def pause(self, ticket: str, seconds: float, refusal: str, now: float) -> None:
        self.gap = min(seconds, _FIRST_GAP)
        if now + seconds > self.paused_until:
            self.paused_until, self.paused_by, self.refusal = now + seconds, ticket, refusal

    def leave(self, ticket: str) -> None:
        self.running.pop(ticket, None)
        self.waiting = {process: held for process, held in self.waiting.items() if held != ticket}


class Throttle:
    """Keeps each provider's `Traffic` in this process.

    Any thread may call it. Calls take effect in their order, and only `admit` can wait.
    """

    def __init__(self) -> None:
        self._traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
        self._lock = threading.Lock()

    async def admit(self, provider: str, allowance: RateLimits, ticket: str) -> Delay | None:
        """Return None if the request may start. Whatever comes of it, `leave` must follow."""
        with self._lock:
            return self._traffic[provider].admit(allowance, "", ticket, time.monotonic())

    def pause(self, provider: str, ticket: str, seconds: float, refusal: str) -> None:
        """Hold back every other round. A pause is never shortened."""
        with self._lock:
            self._traffic[provider].pause(ticket, seconds, refusal, time.monotonic())

    def leave(self, provider: str, ticket: str) -> None:
        """Give up the round's place, among those that run or those that wait."""
        with self._lock:
            self._traffic[provider].leave(ticket)


_throttles: dict[Path, Throttle] = {}


def of_this_process(data: Path) -> Throttle:
    """Return the throttle that every engine on this data folder shares, whatever its thread."""
    return _throttles.setdefault(data, Throttle())
