"""What the operator has sent and the agent has not yet taken."""

import asyncio
from collections import deque

from msgspec import Struct

from workshop import events
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Answer, Request
from workshop.text import one_line, to_json

_MOST_KEPT = 1000  # characters of a message that is still waiting, for after a crash


class QueuedMessage(Struct, frozen=True):
    text: str
    steers: bool = False  # a turn that is under way may take it
    command: str | None = None


class Inbox:
    def __init__(self, recorder: Recorder, is_open: bool) -> None:
        self._recorder = recorder
        self._messages = deque[QueuedMessage]()
        self.given = deque[str]()  # at the launch: these come first, and a stop leaves them
        self._is_open = is_open
        self._changed = asyncio.Event()
        self._turn = asyncio.Lock()  # tasks that ask at once are answered in order
        self._is_asking = self._has_given = False
        self.had_nothing = False  # when it was first asked
        self.is_leaving = False  # an interrupted run's record keeps what was not taken
        self._shown: tuple[list[str], list[str]] = ([], [])

    @property
    def has_steering(self) -> bool:
        return any(message.steers for message in self._messages)

    def put(self, message: QueuedMessage) -> None:
        self._messages.append(message)
        self._changed.set()
        if not self._is_asking or len(self._messages) > 1:
            self._show()

    def close(self) -> None:
        self._is_open = False
        self._changed.set()

    def hand_back(self) -> None:
        typed = [message for message in self._messages if not message.command]
        self._messages.clear()
        self._show()
        if typed:
            self._recorder.emit(events.TypedBack("\n".join(message.text for message in typed)))

    def take_steering(self) -> Answer:
        lines = [message.text for message in self._messages if message.steers]
        self._messages = deque(message for message in self._messages if not message.steers)
        self._show()
        return Answer(lines, events=[events.UserInput(line, steering=True) for line in lines])

    async def take(self, request: Request) -> Answer:
        async with self._turn:
            if was_given := bool(self.given):
                self._messages.appendleft(QueuedMessage(self.given.popleft()))
            elif self._is_open and not self._messages:
                await self._wait(request)
            if not self._messages:
                self.had_nothing = not self._has_given
                return Answer({})
            self._has_given = True
            message = self._messages.popleft()
        request.when_unanswered = lambda reason: self._put_back(message, was_given)
        self._show()
        if message.command:
            return Answer({"command": message.command, "argument": message.text})
        return Answer({"text": message.text}, events=[events.UserInput(message.text)])

    async def _wait(self, request: Request) -> None:
        self._is_asking = True
        try:
            self._recorder.emit(events.InputRequested(not request.is_between_turns), request)
            while self._is_open and not self._messages:
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._is_asking = False
            self._recorder.emit(events.InputTaken(), request)

    def _put_back(self, message: QueuedMessage, was_given: bool) -> None:
        if was_given:
            self.given.appendleft(message.text)
        else:
            self._messages.appendleft(message)
        self._changed.set()

    def _show(self) -> None:
        steering = [message.text for message in self._messages if message.steers]
        queued = [
            f"/{message.command} {message.text}".rstrip() if message.command else message.text
            for message in self._messages
            if not message.steers
        ]
        if (steering, queued) != self._shown:
            self._shown = (steering, queued)
            if not self.is_leaving:
                starts = [one_line(text, _MOST_KEPT) for text in steering + queued]
                self._recorder.add("untaken", to_json({"messages": starts}))
            self._recorder.emit(events.TypedAhead(steering, queued))
