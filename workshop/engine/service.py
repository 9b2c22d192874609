"""What a long-lived process does beside its runs: it stops them at a signal, and wakes sleepers."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from workshop.engine.engine import Engine
from workshop.engine.run import GRACE_SECONDS
from workshop.tools import hit_by_signal
from workshop.types.errors import WorkshopError
from workshop.types.records import RunRecord
from workshop.util.text import counted, one_line

_ECHO_SECONDS = 0.1  # `timeout`, and a shell that loses its terminal, send one signal twice.

_POLL_SECONDS = 1
_RETRY_SECONDS = 60


class StopSignals:
    """Handles SIGINT, SIGTERM and SIGHUP from now on, which only a command may do.

    `cancel` is given the grace after Ctrl-C. Without it, Ctrl-C interrupts the engine as the other
    two do. `tell` is given one line, if there is anything to wait for.
    """

    def __init__(
        self,
        engine: Engine,
        tell: Callable[[str], None] = lambda line: None,
        cancel: Callable[[float], None] | None = None,
    ) -> None:
        self._engine, self._tell, self._cancel = engine, tell, cancel
        self._loop = asyncio.get_running_loop()
        self.has_come = self._heeds_another = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._loop.add_signal_handler(number, self._take, number)

    def _take(self, number: signal.Signals) -> None:
        if number != signal.SIGTERM:  # A terminal sends the others to the whole process group.
            hit_by_signal.note_signal()
        if not self.has_come:
            self.has_come = True
            self._loop.call_later(_ECHO_SECONDS, self._announce, number)
            self._stop(number, GRACE_SECONDS)
        elif self._heeds_another:
            self._stop(number, 0)

    def _stop(self, number: signal.Signals, grace: float) -> None:
        if number == signal.SIGINT and self._cancel:
            self._cancel(grace)
        else:
            self._engine.interrupt(128 + number, grace)

    def _announce(self, number: signal.Signals) -> None:
        self._heeds_another = True
        if calls := Counter(self._engine.calls_under_way):
            what = f"{counted(calls.total(), 'tool call')} ({one_line(', '.join(calls), 60)})"
            again = "Ctrl-C" if number == signal.SIGINT else number.name
            self._tell(f"waiting up to {GRACE_SECONDS} s for {what}; another {again} stops now")


async def keep_waking(
    engine: Engine,
    warn: Callable[[str], None],
    wake_served: Callable[[RunRecord], Awaitable[None]] | None = None,
) -> None:
    """Wake due runs until cancelled. One that can't be woken is tried again after a while.

    A served conversation is left to `wake_served`. In a process of its own its input would end.
    """
    tried: dict[tuple[str, float], float] = {}  # when each sleep of a run was last tried
    while True:
        now = time.time()
        tried = {sleep: when for sleep, when in tried.items() if now - when < _RETRY_SECONDS}
        try:
            waiting = engine.waiting()
        except WorkshopError as error:
            warn(f"can't look for sleeping runs: {error}")
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        for run in waiting:
            if (due := run.wakes_at) and due <= now and (run.id, due) not in tried:
                tried[run.id, due] = time.time()
                try:
                    if not run.outcome.suspended:
                        await engine.wake(run, attended=run.outcome.attended)
                    elif wake_served:
                        await wake_served(run)
                except (WorkshopError, OSError) as error:
                    warn(f"can't wake run {run.label}: {error}")
        await asyncio.sleep(_POLL_SECONDS)
