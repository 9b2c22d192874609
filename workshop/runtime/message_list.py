"""One message list on its way to a model: checked and merged, a message at a time."""

import json
from collections.abc import Sequence
from functools import reduce
from typing import NoReturn

from workshop.errors import Failure
from workshop.messages import Json, Message

Spans = Sequence[Sequence[int]]
StandIns = dict[Message, Message]  # what is sent in place of each of these messages


def refuse(at: int, problem: str) -> NoReturn:
    raise Failure("lua", f"messages[{at}]: {problem}")


class MessageList:
    def __init__(self) -> None:
        self.spans: Spans = ()  # of the records that it holds
        self.count = self.bytes = 0
        self.call_ids: set[str] = set()
        # These were sent, and got no reply before the list went on with other messages.
        self.passed_over: list[Message] = []
        self.awaiting: list[Message] = []  # These have come since the last reply or round.
        self._were_sent = False
        self._merged: list[Message] = []
        self._pieces: list[list[Message]] = []  # what each merged message was joined from
        self._rejoined: dict[tuple[Message, ...], Message] = {}  # kept for their encodings
        self._systems = 0
        self._unanswered: dict[str, int] = {}  # calls, and where each was made

    def add(self, message: Message, size: int, ended_a_round: bool = False) -> None:
        self.count += 1
        self.bytes += size
        self._check(message)
        if message.role == "assistant":
            self.awaiting, self._were_sent = [], False
        if message.role == "tool" or message.tool_calls or not _is_blank(message):
            self._merge(message)
            if message.role in ("user", "tool"):
                self._await_reply(message)
        self._were_sent |= ended_a_round

    def _merge(self, message: Message) -> None:
        if self._merged and message.role == self._merged[-1].role != "tool":
            self._pieces[-1].append(message)
            self._merged[-1] = _joined(self._merged[-1], message)
        else:
            self._pieces.append([message])
            self._merged.append(message)

    def _await_reply(self, message: Message) -> None:
        if self._were_sent:
            self.passed_over += self.awaiting
            self.awaiting, self._were_sent = [], False
        self.awaiting.append(message)

    def replaced(self, messages: list[Message], stand_ins: StandIns) -> list[Message]:
        """Put `stand_ins` into the `messages` that `sendable` gave."""
        if not stand_ins:
            return messages
        changed = {}
        for merged, pieces in zip(self._merged, self._pieces, strict=True):
            if not stand_ins.keys().isdisjoint(pieces):
                sent = tuple(stand_ins.get(piece, piece) for piece in pieces)
                if sent not in self._rejoined:
                    self._rejoined[sent] = reduce(_joined, sent)
                changed[merged] = self._rejoined[sent]
        return [changed.get(message, message) for message in messages]

    def sendable(self, schema: Json | None) -> list[Message]:
        self._check_answered()
        messages = list(self._merged)
        if not messages or messages[-1].role == "system":
            raise Failure("lua", "there is nothing to send: every message is blank or a system one")
        if schema is not None:  # Not every provider can enforce a schema, so the model is told too.
            text = f"Give your final answer as JSON alone, of this schema: {json.dumps(schema)}"
            instruction = Message("system", (text,))
            if messages[0].role == "system":
                messages[0] = _joined(messages[0], instruction)
            else:
                messages.insert(0, instruction)
        return messages

    def _check(self, message: Message) -> None:
        at = self.count
        if message.role == "tool":
            if not self._unanswered.pop(message.tool_call_id, None):
                refuse(at, f"'{message.tool_call_id}' answers no open call of the record before")
            return
        self._check_answered()
        if message.role == "system":
            self._systems += 1
            if at != self._systems:
                refuse(at, "system records must come first")
            if at > 1:
                for place, system in enumerate([*self._merged, message], at - 1):
                    if system.has_picture:
                        refuse(place, "with several system records, each must be plain text")
        for call in message.tool_calls:
            if call.id in self.call_ids:
                refuse(at, f"the call id '{call.id}' is used twice")
            self.call_ids.add(call.id)
            self._unanswered[call.id] = at

    def _check_answered(self) -> None:
        for call, at in self._unanswered.items():
            refuse(at, f"the call '{call}' needs a tool record directly after it")


def _is_blank(message: Message) -> bool:
    return all(isinstance(part, str) and not part.strip() for part in message.parts)


def _joined(first: Message, second: Message) -> Message:
    parts, rest = ([part for part in message.parts if part] for message in (first, second))
    if parts and rest and isinstance(parts[-1], str) and isinstance(rest[0], str):
        glue = "" if second.role == "assistant" else "\n\n"
        parts[-1] += f"{glue}{rest.pop(0)}"
    return Message(second.role, (*parts, *rest), second.tool_calls, "", second.native)
