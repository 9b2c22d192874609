"""Faults that a person can act on. Each is shown as its message, never as a traceback."""

import contextlib
import enum
import shlex
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

COMPLETED, FAILED, COULD_NOT_START, WAITING, CANCELLED = 0, 1, 2, 3, 130


class Code(enum.StrEnum):
    """What went wrong, for a program to decide by. The wording of a message may change."""

    INVALID = "invalid"  # a flag, a setting, a file or a message can't be used as it is
    NO_SUCH_AGENT = "no_such_agent"
    BROKEN_AGENT = "broken_agent"
    BAD_ARGUMENTS = "bad_arguments"
    NO_MODEL = "no_model"
    NO_KEY = "no_key"
    NO_SUCH_RUN = "no_such_run"
    NAME_TAKEN = "name_taken"
    RUN_IS_LIVE = "run_is_live"
    RUN_HAS_ENDED = "run_has_ended"
    PROCESS_GONE = "process_gone"
    NOT_WAITING = "not_waiting"
    UNFIT = "unfit"  # an edited file can't follow the conversation so far
    UNKNOWN_OUTCOME = "unknown_outcome"
    JOURNAL = "journal"
    DIVERGED = "diverged"
    BUDGET_SPENT = "budget_spent"
    FOLDER_GONE = "folder_gone"
    OUTPUT = "output"
    PROVIDER = "provider"
    REFUSED = "refused"  # a tool call was not permitted
    SCRIPT = "script"
    ROWS_FAILED = "rows_failed"  # of a batch


class Remedy(Struct, frozen=True, omit_defaults=True):
    """What the user can do to get past a fault. Each front end offers it in its own way.

    It is an action on a run, or else a `hint` that only a terminal has any use for.
    """

    action: Literal["resume", "answer", "attach", "cancel", "forget"] | None = None
    run: str = ""  # its name, or else its id
    allow: tuple[str, ...] = ()
    budget: int | str | None = None  # tokens, or dollars such as "$2"
    unknown: Literal["redo", "skip"] | None = None
    reload: bool = False  # The agent's file must be fixed first.
    needs_folder: bool = False  # The user must say where the project has moved.
    sandbox: bool = False
    queue: bool = False
    hint: str = ""  # It ends the message with a flag or a command, as in " with --sheet NAME".

    @property
    def command(self) -> str:
        """The action as a line for a shell."""
        if not self.action:
            return ""
        words = ["workshop", self.action, self.run, *(["TEXT"] if self.action == "answer" else [])]
        words += [word for tool in self.allow for word in ("--allow", tool)]
        words += ["--sandbox"] if self.sandbox else []
        words += ["--queue"] if self.queue else []
        words += ["--budget", str(self.budget)] if self.budget else []
        words += ["--unknown", self.unknown] if self.unknown else []
        words += ["--reload"] if self.reload else []
        words += ["--folder", "DIR"] if self.needs_folder else []
        return shlex.join(words)


class WorkshopError(Exception):
    """Something in the command, a setting or a file keeps work from starting or resuming.

    The message makes sense in every front end, so it names no flag. That is left to its `remedy`.
    """

    exit_code = COULD_NOT_START
    code = Code.INVALID

    def __init__(
        self, message: str, *, code: Code | None = None, remedy: Remedy | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.code, self.remedy = message, code or self.code, remedy

    @property
    def shell(self) -> str:
        """The remedy in the words that a terminal adds to the message. Events carry these."""
        remedy = self.remedy or Remedy()
        return f"; try: {remedy.command}" if remedy.action else remedy.hint

    @property
    def in_shell(self) -> str:
        return f"{self}{self.shell}"


class Pause(WorkshopError):
    """Ends a run without its script hearing of it, so that it can be resumed once it is fixed."""

    exit_code = FAILED


class NeedsTrust(Pause):
    """A part of the project waits for trust. No script may catch this, and continue without it."""

    exit_code = COULD_NOT_START


class Diverged(Pause):
    """A run that is being compared could continue only by acting on the world, or by asking."""

    code = Code.DIVERGED


class Failure(WorkshopError):
    """A request of a running script failed. Lua receives `kind`, `message` and the fields."""

    exit_code = FAILED
    code = Code.SCRIPT

    def __init__(
        self, kind: str, message: str, *, remedy: Remedy | None = None, **fields: Any
    ) -> None:
        super().__init__(message, remedy=remedy)
        self.kind = kind
        self.fields = fields

    def as_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "message": str(self), **self.fields}


@contextlib.contextmanager
def ignoring(code: Code) -> Iterator[None]:
    try:
        yield
    except WorkshopError as error:
        if error.code is not code:
            raise


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word.lower(), list(known), 1, cutoff)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a clause that suggests the closest known word, or nothing if none is close."""
    close = closest(word, known)
    return f"; did you mean '{close}'?" if close else ""


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and all that led to it, since libraries wrap the fault that tells why."""
    waiting, seen = [error], set()
    while waiting:
        if id(cause := waiting.pop()) not in seen:
            seen.add(id(cause))
            yield cause
            waiting += filter(None, [cause.__context__, cause.__cause__])
            waiting += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
