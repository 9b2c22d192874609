"""How a run ended: its status, exit code and message."""

import re

from workshop.errors import CANCELLED, COMPLETED, COULD_NOT_START, FAILED
from workshop.json_events import Event
from workshop.messages import Json
from workshop.providers import NO_MODEL
from workshop.runtime.hints import for_error
from workshop.runtime.requests import stopped

# Failures that lie with the world rather than the script, so that a resume asks again.
_MAY_PASS = ("internal", "stopped", "empty_model_reply", "context_exhausted", "invalid_reply")


def failed(message: str, **more: object) -> Json:
    code = COULD_NOT_START if NO_MODEL in message else FAILED
    return {"status": "failed", "error": message, "exit_code": code, **more}


def cancelled(**more: object) -> Json:
    return {"status": "cancelled", "exit_code": CANCELLED, **more}


def describe(error: Json) -> str:
    """An uncaught Lua error, with the author's lines that led to it."""
    message: str = error["message"] + for_error(error["message"])
    places: list[str] = list(dict.fromkeys(error["places"]))
    for place in places:  # Lua cuts the front off a long path
        if (cut := re.match(r"\.\.\.(.*?:\d+):", message)) and place.endswith(cut[1]):
            message = place + message[cut.end(1) :]
    if places and not any(f"{place}:" in message for place in places):
        message = f"{places[0]}: {message}"
    callers = [place for place in places if not message.startswith(f"{place}:")]
    return "\n  from ".join([message, *callers])


class Verdict:
    """Watches the events, so that a conversation that never got going is not taken for success."""

    def __init__(self, attended: bool) -> None:
        self._attended = attended
        self._failure: Event | None = None
        self._has_succeeded = False
        self._is_reply_old = self._last_tool_failed = False
        self.has_output = False  # in this process
        self._has_spoken = False  # to the user, and not only in a quiet round
        self._has_answer = False  # a quiet round before a reply that fails is none
        self.lacked_a_model = False
        self.last_reply: str | None = None

    def watch(self, event: Event, *, replayed: bool = False) -> None:
        kind = event["kind"]
        if kind in ("assistant_reply", "assistant_tool_calls"):
            self._has_succeeded = True
            if event["shown"] and event["text"]:
                self.last_reply, self._is_reply_old = event["text"], replayed
        if replayed:
            return
        if kind == "round_failed":
            self._failure = event
            self._has_answer &= self._has_spoken or not event["shown"]
        elif kind in ("assistant_reply", "print", "say"):
            self.has_output = self._has_answer = True
            self._has_spoken |= event.get("shown", True)
        elif kind == "tool_result":
            self._last_tool_failed = not event["ok"]
        elif kind == "user_input" and self._is_reply_old:
            self.last_reply = None  # it must not pass for the answer to this

    @property
    def is_stalled(self) -> bool:
        if self._attended or self._has_succeeded:
            return False
        return bool(self._failure) or (self.lacked_a_model and not self.has_output)

    def of(self, end: Json) -> Json:
        """`end` is what Lua sent last."""
        if error := end.get("error"):
            # Asking again after a refusal would also repeat any tool that has run since.
            is_refusal = error.get("denied") and self._last_tool_failed
            retry = end.get("cause") if error["kind"] in _MAY_PASS or is_refusal else None
            if error["kind"] == "stopped":
                is_plain = error["message"] == str(stopped())  # else it led to a deadlock
                return cancelled(retry=retry, error=None if is_plain else describe(error))
            return failed(describe(error), retry=retry, refused=bool(is_refusal))
        is_silent = self._failure and not self._attended and not self._has_answer
        if "result" not in end and (self.is_stalled or is_silent):
            failure = self._failure or {"message": NO_MODEL}
            return failed(failure["message"], retry=failure.get("round"))
        return {"status": "completed", "result": end.get("result"), "exit_code": COMPLETED}
