"""What an operator can do to a run. Events come out of a run, and posts go in."""

from typing import Literal

from msgspec import Struct

_SPELLINGS = {"once": ("y", "yes", "once"), "run": ("a", "always", "run"), "no": ("n", "no")}
_ANSWERS = {typed: answer for answer, spellings in _SPELLINGS.items() for typed in spellings}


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
    answer     answer the question or approval `name`, or else the first, with `text`
    reload     go on with today's files, as soon as no turn is under way
    stop       stop the turn
    cancel     cancel the run
    end_input  no more input will come, and so every approval is refused
    """

    kind: Literal[
        "message",
        "queue",
        "command",
        "model",
        "approval",
        "answer",
        "reload",
        "stop",
        "cancel",
        "end_input",
    ]
    text: str = ""
    name: str = ""
    files: tuple[str, ...] = ()
