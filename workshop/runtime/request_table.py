"""Every request that Lua can make. No other code tests a request's name.

The names and their fields are part of the stored format: a run keeps the Lua library that it
began with, so a request may gain fields but never lose one.
"""

from operator import itemgetter

import msgspec

from workshop.errors import WorkshopError
from workshop.messages import Json
from workshop.runtime.handlers import (
    clock,
    look_ups,
    modules,
    operator,
    rounds,
    setup,
    stores,
    sub_agents,
    tool_calls,
)
from workshop.runtime.requests import Nature, Request, RequestKind

KINDS = {
    "round": RequestKind(
        rounds.perform, Nature.PAYS, "a model round", is_stoppable=True, position=rounds.position
    ),
    "tool": RequestKind(
        tool_calls.call,
        Nature.CHANGES,
        tool_calls.label,
        is_stoppable=True,
        subject=tool_calls.subject,
        position=itemgetter("name"),
        intends_every_effect=True,
    ),
    "worktree": RequestKind(
        tool_calls.worktree, Nature.CHANGES, "worktree", position=itemgetter("action", "name")
    ),
    "store": RequestKind(
        stores.perform,
        stores.nature,
        stores.label,
        subject=stores.subject,
        position=itemgetter("action", "path"),
        uses_store=True,
    ),
    "question": RequestKind(
        operator.question,
        Nature.ASKS,
        operator.question_label,
        is_stoppable=True,
        position=lambda args: tuple(args.get("choices", ())),
    ),
    "input": RequestKind(operator.take_message, Nature.LISTENS, "input", is_stoppable=True),
    "steering": RequestKind(
        operator.take_steering, Nature.LISTENS, "steering", stand_in=lambda run, args: []
    ),
    "send": RequestKind(operator.send, Nature.LOOKS_UP, "send", stand_in=lambda run, args: None),
    # A stop ends a sleep, but not the timer behind a timeout.
    "sleep": RequestKind(clock.sleep, Nature.SLEEPS, "sleep", is_stoppable=True),
    "timer": RequestKind(clock.sleep, Nature.SLEEPS, "wait for tasks"),
    "now": RequestKind(clock.now, Nature.LOOKS_UP, "now", stand_in=lambda run, args: run.started),
    "ui": RequestKind(look_ups.ui, Nature.LOOKS_UP, "ui", stand_in=look_ups.recorded_ui),
    "usage": RequestKind(
        look_ups.usage, Nature.LOOKS_UP, "usage", stand_in=look_ups.recorded_usage
    ),
    "model": RequestKind(
        look_ups.model,
        Nature.LOOKS_UP,
        "model",
        is_stoppable=True,
        stand_in=look_ups.recorded_model,
    ),
    "events": RequestKind(
        look_ups.task_events, Nature.LOOKS_UP, "events", stand_in=lambda run, args: []
    ),
    "validate": RequestKind(
        look_ups.validate, Nature.LOOKS_UP, "validate", stand_in=look_ups.argument_problem
    ),
    "earlier_result": RequestKind(
        look_ups.earlier_result, Nature.LOOKS_UP, "a result", stand_in=lambda run, args: None
    ),
    "instructions": RequestKind(
        setup.instructions, Nature.LOOKS_UP, "instructions", reads_sources=True
    ),
    "nested_instructions": RequestKind(
        setup.nested_instructions,
        Nature.LOOKS_UP,
        "a folder's instructions",
        stand_in=lambda run, args: [],
        reads_sources=True,
    ),
    "setup": RequestKind(
        setup.everything,
        Nature.LOOKS_UP,
        "the set-up",
        stand_in=lambda run, args: setup.NOTHING,
        reads_sources=True,
    ),
    "skill": RequestKind(setup.skill, Nature.LOOKS_UP, "a skill", reads_sources=True),
    "prompt": RequestKind(setup.prompt, Nature.LOOKS_UP, "a prompt file", reads_sources=True),
    "tools": RequestKind(
        tool_calls.find, Nature.LOOKS_UP, tool_calls.label, is_stoppable=True, reads_sources=True
    ),
    "servers": RequestKind(
        tool_calls.servers,
        Nature.LOOKS_UP,
        "tools.servers",
        stand_in=lambda run, args: [],
        reads_sources=True,
    ),
    "agent": RequestKind(
        sub_agents.load,
        Nature.LOOKS_UP,
        sub_agents.label,
        refresh=sub_agents.refresh,
        reads_sources=True,
    ),
    "module": RequestKind(
        modules.load, Nature.LOOKS_UP, modules.label, refresh=modules.refresh, reads_sources=True
    ),
}


class _Sent(msgspec.Struct):
    id: int
    op: str
    args: Json
    task: str
    section: str = ""
    place: str | None = None
    hold: bool = False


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
    return Request(sent.id, sent.op, kind, sent.args, *where, sent.hold, time)
