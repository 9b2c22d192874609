"""Decides how a run has ended: its status, its exit code and its message."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from workshop import events
from workshop.agentfile.hints import for_error
from workshop.providers import HOW_TO_GET_A_MODEL, NO_MODEL
from workshop.runtime.project import Project
from workshop.runtime.requests import DO_AS_TOLD, MODEL_FAILURES, NO_WAY_AROUND
from workshop.types.errors import (
    CANCELLED,
    COMPLETED,
    COULD_NOT_START,
    FAILED,
    WAITING,
    Code,
    Pause,
    WorkshopError,
)
from workshop.types.messages import Json
from workshop.types.records import Outcome, RunRecord
from workshop.util.files import write_atomically
from workshop.util.text import one_line

_IF_UNKNOWN = (
    ".\n  A resume with --unknown redo runs the call again; --unknown skip continues without it"
)


class Ending(NamedTuple):
    status: events.Status
    outcome: Outcome


def failed(
    message: str, code: Code, *, shell: str = "", cause: int | None = None, paused: bool = False
) -> Ending:
    exit_code = COULD_NOT_START if code is Code.NO_MODEL else FAILED
    outcome = Outcome(
        exit_code, error=message, shell=shell, code=code, cause=cause or 0, paused=paused
    )
    return Ending("failed", outcome)


def cancelled(error: str | None = None, cause: int | None = None) -> Ending:
    return Ending("cancelled", Outcome(CANCELLED, error=error, cause=cause))


def waiting(waits: list[events.Wait]) -> Ending:
    return Ending("waiting", Outcome(WAITING, waits=tuple(waits)))


def describe(error: Json) -> str:
    """Describe an uncaught Lua error, with the author's lines that led to it."""
    message: str = error["message"].replace(NO_WAY_AROUND, "").replace(DO_AS_TOLD, "")
    message += for_error(error["message"])
    places: list[str] = list(dict.fromkeys(error["places"]))
    for place in places:  # Lua cuts the front off a long path.
        if (cut := re.match(r"\.\.\.(.*?:\d+):", message)) and place.endswith(cut[1]):
            message = place + message[cut.end(1) :]
    if places and not any(f"{place}:" in message for place in places):
        message = f"{places[0]}: {message}"
    callers = [place for place in places if not message.startswith(f"{place}:")]
    arms = map(_describe_arm, error.get("arms", ()))
    return "\n  from ".join([message, *callers]) + "".join(arms)


def _describe_arm(arm: Json) -> str:
    target = "the fanout" if arm["section"] == "function" else f"'{arm['section']}'"
    return f"\n  in {target} for item {arm['index']}, {one_line(arm['item'])}"


class OutcomeJudge:
    """Watches the events, so that a conversation that never got going is not taken for success."""

    def __init__(self, attended: bool, history: list[events.Event]) -> None:
        self._attended = attended
        self._failure: events.RoundFailed | None = None
        self._has_succeeded = False
        self._has_spoken = False  # to the user, and not only in a quiet round
        self._has_answer = False  # A quiet round before a reply that fails is no answer.
        self.has_output = False  # in this process
        self.turns: list[bool] = []  # whether each message of this process has failed
        self.lacked_a_model = False
        self.codes: dict[int | None, Code] = {}  # of the requests that failed in this process
        self.last_reply: str | None = None
        self.cut_off: str | None = None  # as in `Outcome`
        for event in history:
            self._note_reply(event)
        self._is_reply_old = True

    def _note_reply(self, event: events.Event) -> None:
        if isinstance(event, events.AssistantReply | events.AssistantToolCalls):
            self._has_succeeded = True
            if event.shown and event.text:
                self.last_reply, self._is_reply_old = event.text, False
        if isinstance(event, events.AssistantReply) and event.met_default_limit:
            self.cut_off = event.model

    def _note_turn(self, event: events.Event) -> None:
        if isinstance(event, events.UserInput) and not event.steering:
            self.turns.append(False)
        elif self.turns and isinstance(event, events.RoundFailed | events.AssistantReply):
            self.turns[-1] = isinstance(event, events.RoundFailed)

    def watch(self, event: events.Event) -> None:
        self._note_reply(event)
        self._note_turn(event)
        match event:
            case events.RoundFailed():
                self._failure = event
                self._has_answer &= self._has_spoken or not event.shown
            case events.AssistantReply() | events.Printed() | events.Said():
                self.has_output = self._has_answer = True
                self._has_spoken |= not isinstance(event, events.AssistantReply) or event.shown
            case events.UserInput() if self._is_reply_old:
                self.last_reply = None  # It must not pass for the answer to this message.

    @property
    def is_stalled(self) -> bool:
        """Whether an unattended run has no working model, so more input would be wasted."""
        if self._attended or self._has_succeeded:
            return False
        return bool(self._failure) or (self.lacked_a_model and not self.has_output)

    def of(self, end: Json) -> Ending:
        """Decide the ending from `end`, the last thing that Lua sent."""
        if error := end.get("error"):
            return self._of_error(error, end.get("cause"))
        is_silent = self._failure and not self._attended and not self._has_answer
        if "result" in end or not (self.is_stalled or is_silent):
            outcome = Outcome(COMPLETED, end.get("result"), end.get("is_data", False))
            return Ending("completed", outcome)
        if failure := self._failure:
            code = self.codes.get(failure.round, Code.PROVIDER)
            return failed(failure.message, code, shell=failure.shell, cause=failure.round)
        return failed(NO_MODEL, Code.NO_MODEL, shell=HOW_TO_GET_A_MODEL)

    def _of_error(self, error: Json, cause: int | None) -> Ending:
        message, shell, code = describe(error), "", Code.SCRIPT
        if error["kind"] == "stopped":  # A stop that led to a deadlock has more to say.
            return cancelled(message if error.get("deadlock") else None, cause)
        if error.get("denied"):
            code = Code.REFUSED
        elif error.get("unknown"):
            shell, code = _IF_UNKNOWN, Code.UNKNOWN_OUTCOME
        elif error["kind"] in MODEL_FAILURES:
            code = Code.NO_MODEL if self.codes.get(cause) is Code.NO_MODEL else Code.PROVIDER
            if self._failure and self._failure.round == cause:
                shell = self._failure.shell
        return failed(message, code, shell=shell, cause=cause)


def collect_output(project: Project, run: RunRecord) -> None:
    """Copy the agent's output file to where --output said."""
    if (name := run.settings.output_name) and (target := run.settings.output):
        kept = project.store_folder(run) / name
        if Path(target).is_relative_to(run.workspace) and not os.path.isdir(run.workspace):
            raise Pause(
                f"{run.workspace} is gone, so name the output again; the file is in {kept}",
                code=Code.OUTPUT,
            )
        try:
            write_atomically(Path(target), (project.output(run) or "").encode())
        except OSError as error:
            raise Pause(
                f"can't write {target}: {error.strerror}; it is in {kept}", code=Code.OUTPUT
            ) from None


def deliver_output(project: Project, run: RunRecord) -> str | None:
    """Put a completed run's output file in its places. Return its path, unless --output has it."""
    if not (name := run.settings.output_name):
        return None
    path = project.store_folder(run) / name
    if not path.is_relative_to(project.run_folder(run)):  # Another run could overwrite it.
        with contextlib.suppress(WorkshopError, OSError):  # The store still has what there is.
            write_atomically(project.kept_output(run), (project.output(run) or "").encode())
    collect_output(project, run)
    return str(path) if os.path.isfile(path) and not run.settings.output else None
