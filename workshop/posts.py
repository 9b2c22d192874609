"""What an operator can do to a run. Events come out of a run, and posts go in."""

from typing import Literal

from msgspec import Struct

_ANSWERS = {"y": "once", "yes": "once", "a": "run", "always": "run", "n": "no", "no": "no"}


def approval_answer(typed: str) -> str | None:
    """The answer to an approval that a typed line stands for, if any."""
    return _ANSWERS.get(typed.strip().lower())


class Post(Struct, frozen=True):
    """Something that the operator does.

    message    `text`, with the files in `files`; during a turn it steers that turn
    queue      the same, but held until the agent next asks for input
    command    the agent's own command `name`, with `text`
    model      select the model `text`
    approval   answer the approval `name` with `text`: once, run or no
    stop       stop the turn
    cancel     cancel the run
    end_input  no more input will come, and so every approval is refused
    """

    kind: Literal["message", "queue", "command", "model", "approval", "stop", "cancel", "end_input"]
    text: str = ""
    name: str = ""
    files: tuple[str, ...] = ()
