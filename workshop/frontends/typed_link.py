"""Gives typed events and a state for a run that still emits dictionaries."""

from collections.abc import Callable

from workshop import events, json_events
from workshop.state import RunState


class TypedLink:
    """Each event is applied to `state` before any listener hears it."""

    def __init__(self, run: json_events.Link) -> None:
        self.state = RunState()
        self.post = run.post
        self._run = run
        self._listeners: list[Callable[[events.Event], None]] = []
        run.listen(self._hear)

    def listen(self, listener: Callable[[events.Event], None]) -> None:
        self._listeners.append(listener)

    async def finish(self) -> events.RunFinished:
        finished = events.from_json(await self._run.finish())
        assert isinstance(finished, events.RunFinished)
        return finished

    def _hear(self, data: json_events.Event) -> None:
        self.state.apply(event := events.from_json(data))
        for listener in self._listeners:
            listener(event)
