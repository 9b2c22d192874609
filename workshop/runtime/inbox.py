"""What the operator has sent and the agent has not yet taken."""

import asyncio
from collections import deque

from msgspec import Struct

from workshop.journal import to_json
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Answer, Asked
from workshop.text import one_line

_MOST_KEPT = 1000  # characters of a message that is still waiting, for after a crash


class Letter(Struct, frozen=True):
    text: str
    steers: bool = False  # a turn that is under way may take it
    command: str | None = None


class Inbox:
    def __init__(self, recorder: Recorder, is_open: bool) -> None:
        self._recorder = recorder
        self._letters = deque[Letter]()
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
        return any(letter.steers for letter in self._letters)

    def put(self, letter: Letter) -> None:
        self._letters.append(letter)
        self._changed.set()
        if not self._is_asking or len(self._letters) > 1:
            self._show()

    def close(self) -> None:
        self._is_open = False
        self._changed.set()

    def hand_back(self) -> None:
        typed = [letter for letter in self._letters if not letter.command]
        self._letters.clear()
        self._show()
        if typed:
            self._recorder.emit("typed_back", text="\n".join(letter.text for letter in typed))

    def take_steering(self, _: Asked) -> Answer:
        lines = [letter.text for letter in self._letters if letter.steers]
        self._letters = deque(letter for letter in self._letters if not letter.steers)
        self._show()
        events = [{"kind": "user_input", "text": line, "steering": True} for line in lines]
        return Answer(lines, events=events)

    async def take(self, asked: Asked) -> Answer:
        async with self._turn:
            if was_given := bool(self.given):
                self._letters.appendleft(Letter(self.given.popleft()))
            elif self._is_open and not self._letters:
                await self._wait(asked)
            if not self._letters:
                self.had_nothing = not self._has_given
                return Answer({})
            self._has_given = True
            letter = self._letters.popleft()
        asked.when_unanswered = lambda reason: self._put_back(letter, was_given)
        self._show()
        if letter.command:
            return Answer({"command": letter.command, "argument": letter.text})
        return Answer({"text": letter.text}, events=[{"kind": "user_input", "text": letter.text}])

    async def _wait(self, asked: Asked) -> None:
        self._is_asking = True
        try:
            self._recorder.emit("input_requested", asked, within_turn=not asked.is_between_turns)
            while self._is_open and not self._letters:
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._is_asking = False
            self._recorder.emit("input_taken", asked)

    def _put_back(self, letter: Letter, was_given: bool) -> None:
        if was_given:
            self.given.appendleft(letter.text)
        else:
            self._letters.appendleft(letter)
        self._changed.set()

    def _show(self) -> None:
        steering = [letter.text for letter in self._letters if letter.steers]
        queued = [
            f"/{letter.command} {letter.text}".rstrip() if letter.command else letter.text
            for letter in self._letters
            if not letter.steers
        ]
        if (steering, queued) != self._shown:
            self._shown = (steering, queued)
            if not self.is_leaving:
                starts = [one_line(text, _MOST_KEPT) for text in steering + queued]
                self._recorder.add("untaken", to_json({"messages": starts}))
            self._recorder.emit("typed_ahead", steering=steering, queued=queued)
