"""Names each point of a conversation by a hash, and gathers the messages that a run lacks."""

from collections.abc import Sequence

from msgspec import Struct

from workshop.frontends.completions.request import ChatRequest, Message, digest
from workshop.frontends.http.uploads import Upload

_INSTRUCTIONS = "These instructions are from the program that the user is talking through."
_EARLIER = "These messages came before the one above. Answer that one, in their light."


class History:
    """Two requests get the same names only if their folder, agent, caller and words are equal."""

    def __init__(self, request: ChatRequest, folder: str) -> None:
        self._messages = request.messages
        self.owner = digest(folder, request.caller)
        self._names = [digest(self.owner, request.agent)]  # before each message, and after the last
        for message in request.messages:
            self._names.append(_following(self._names[-1], message))

    @property
    def name(self) -> str:
        return self._names[-1]

    def name_after(self, reply: str) -> str:
        """Return the name that the next request will have, if it goes on from this reply."""
        return _following(self.name, Message("assistant", reply))

    def points(self, most: int) -> list[tuple[str, Sequence[Message]]]:
        """List the name after each of the last replies, latest first, with the messages since."""
        ends = [at for at, it in enumerate(self._messages, 1) if it.role == "assistant"]
        return [(self._names[end], self._messages[end:]) for end in reversed(ends[-most:])]


def _following(name: str, message: Message) -> str:
    # Clients trim what they keep, and some sign each reply with a name of their own.
    speaker = message.name if message.role == "user" else ""
    return digest(name, message.role, speaker, message.text.strip(), message.files)


class NewInput(Struct, frozen=True):
    """The messages that a run has yet to get, as the last one and its context."""

    text: str
    files: tuple[Upload, ...]
    context: tuple[Upload, ...]  # It is attached, so that any agent passes it on to its model.
    has_replies: bool

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "NewInput":
        *earlier, last = (it for it in messages if it.role != "system")
        instructions = [it.text for it in messages if it.role == "system" and it.text.strip()]
        said = [f"{it.name or it.role}: {it.text}" for it in earlier]
        context = [
            *_as_file("instructions", _INSTRUCTIONS, instructions),
            *_as_file("earlier messages", _EARLIER, said),
            *(file for it in messages if it is not last for file in it.files),
        ]
        has_replies = any(it.role == "assistant" for it in earlier)
        return cls(last.text or "See what is attached.", last.files, tuple(context), has_replies)


def _as_file(name: str, heading: str, texts: list[str]) -> list[Upload]:
    return [Upload(name, "\n\n".join([heading, *texts]).encode())] if texts else []
