"""Every request that Lua can make. No other code tests a request's name.

The names and their fields are part of the stored format: a run keeps the Lua library that it
began with, so a request may gain fields but never lose one.
"""

from operator import itemgetter
from typing import Any

import msgspec

from workshop.runtime.handlers import look_ups, rounds, setup, stores, tool_calls
from workshop.runtime.requests import Answer, Category, Reach, Request, RequestKind, StandIn
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json


def _look_up(handler: Any, label: str, **traits: Any) -> RequestKind:
    return RequestKind(handler, Category.LOOKUP, label, **traits)


def _of_host(handler: Any, label: str, **traits: Any) -> RequestKind:
    """Make the row of a look-up that a reload makes anew."""
    return _look_up(handler, label, reach=Reach.HOST, **traits)


def _computed(value: StandIn, label: str) -> RequestKind:
    """Make the row of a look-up that needs only the run's record, so a replay can answer it."""
    return _look_up(
        lambda run, request: Answer(value(run.record, request.args)), label, stand_in=value
    )


def _always(value: object) -> StandIn:
    return lambda record, args: value


KINDS = {
    "round": RequestKind(
        rounds.perform,
        Category.MODEL_CALL,
        "a model round",
        is_stoppable=True,
        position=rounds.position,
    ),
    "tool": RequestKind(
        tool_calls.call,
        Category.CHANGE,
        "the tool {name}",
        is_stoppable=True,
        reach=tool_calls.reach,
        position=tool_calls.position,
        intends_every_effect=True,
        overwrites=lambda args: args["name"] == "write",
    ),
    "worktree": RequestKind(
        tool_calls.worktree,
        Category.CHANGE,
        "worktree",
        reach=Reach.CODE,
        position=itemgetter("action", "name"),
        is_repeatable=True,
    ),
    "store": RequestKind(
        stores.perform,
        stores.category,
        stores.label,
        reach=Reach.STORE,
        position=itemgetter("action", "path"),
        overwrites=lambda args: args["action"] in ("write", "delete"),
    ),
    "question": RequestKind(
        look_ups.question,
        Category.QUESTION,
        look_ups.question_label,
        is_stoppable=True,
        position=lambda args: tuple(args.get("choices", ())),
    ),
    "input": RequestKind(look_ups.take_message, Category.USER_INPUT, "input", is_stoppable=True),
    "steering": RequestKind(
        look_ups.take_steering, Category.USER_INPUT, "steering", stand_in=_always([])
    ),
    # A stop ends a sleep, but not the timer behind a timeout.
    "sleep": RequestKind(look_ups.sleep, Category.SLEEP, "sleep", is_stoppable=True),
    "timer": RequestKind(look_ups.sleep, Category.SLEEP, "wait for tasks"),
    "join": _computed(_always(None), "join"),
    "usage": _computed(look_ups.usage, "usage"),
    "validate": _computed(look_ups.argument_problem, "validate"),
    "explain": _computed(look_ups.explanation, "a script's error"),
    "send": _look_up(look_ups.send, "send", stand_in=_always(None)),
    "now": _look_up(look_ups.now, "now", stand_in=lambda run, args: run.started, is_clock=True),
    "events": _look_up(look_ups.task_events, "events", stand_in=_always([])),
    "under_way": _look_up(
        look_ups.under_way, "the effects under way", stand_in=_always([]), is_never_reused=True
    ),
    "cut": _look_up(
        tool_calls.cut, "a long result", stand_in=lambda run, args: {"kept": args["text"]}
    ),
    "earlier_result": _look_up(look_ups.earlier_result, "a result", stand_in=_always(None)),
    "ui": _of_host(look_ups.ui, "ui", stand_in=look_ups.recorded_ui, is_history=True),
    "model": _of_host(
        look_ups.model,
        "model",
        is_stoppable=True,
        stand_in=look_ups.recorded_model,
        is_history=True,
    ),
    "environment": _of_host(
        setup.environment,
        "the environment",
        stand_in=_always({"date": "unknown", "system": "unknown"}),
        is_history=True,
    ),
    "instructions": _of_host(setup.instructions, "instructions"),
    "nested_instructions": _of_host(
        setup.nested_instructions, "a folder's instructions", stand_in=_always([])
    ),
    "setup": _of_host(setup.everything, "the set-up", stand_in=_always(setup.NOTHING)),
    "skill": _of_host(setup.skill, "a skill"),
    "prompt": _of_host(setup.prompt, "a prompt file"),
    "tools": _of_host(tool_calls.find, "the tool {name}", is_stoppable=True),
    "servers": _of_host(tool_calls.servers, "tools.servers", stand_in=_always([])),
    "agent": _of_host(setup.load_agent, "the agent {name}", refresh=setup.refresh_agent),
    "module": _of_host(setup.load_module, "the module {name}", refresh=setup.refresh_module),
}


class _Sent(msgspec.Struct):
    id: int
    op: str
    args: Json
    task: str
    section: str = ""
    place: str | None = None
    hold: bool = False
    after: list[int] = []


_decode = msgspec.json.Decoder(_Sent).decode


def read_request(text: str, time: float) -> Request:
    """Parse the JSON of a request that Lua sent."""
    try:
        sent = _decode(text)
        kind = KINDS[sent.op]
    except (msgspec.DecodeError, KeyError) as error:
        raise WorkshopError(
            f"a request of this run is damaged ({error}); nothing was changed, "
            "and other runs are not affected"
        ) from None
    where = sent.task, sent.section, sent.place
    return Request(sent.id, sent.op, kind, sent.args, *where, sent.hold, time, sent.after)
