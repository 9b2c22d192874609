"""A run whose events are dictionaries, presented as typed events and their state."""

from collections.abc import Callable, Iterable

from workshop.events import Event, RunFinished, from_json
from workshop.json_events import Link
from workshop.messages import Json
from workshop.state import RunState


class RunHandle:
    """The state already includes an event by the time that a listener hears of it."""

    def __init__(self, run: Link, history: Iterable[Json] = ()) -> None:
        self._run = run
        self._history = [from_json(data) for data in history]
        self._listeners: list[Callable[[Event], None]] = []
        self.state = RunState.of(self._history)
        run.listen(self._convert)

    def history(self) -> list[Event]:
        return self._history

    def listen(self, listener: Callable[[Event], None]) -> None:
        self._listeners.append(listener)

    async def finish(self) -> RunFinished:
        await self._run.finish()
        assert self.state.finished, "every run ends with this event"
        return self.state.finished

    def _convert(self, data: Json) -> None:
        event = from_json(data)
        self.state.apply(event)
        for listener in self._listeners:
            listener(event)
