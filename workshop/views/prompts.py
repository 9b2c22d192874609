"""Rebuilds what each round sent, with the code that built it for the provider."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from workshop import events
from workshop.engine import RunLog
from workshop.journal import Entry
from workshop.runtime import schemas
from workshop.runtime.messages import Images, MessageLog
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Category, Request
from workshop.types.errors import Failure, Remedy, WorkshopError
from workshop.types.messages import Json, Message, ToolSpec
from workshop.util.text import one_line, printable
from workshop.views.phrases import iso, round_figures
from workshop.views.report import indented

_OPTIONS = ("temperature", "top_p", "seed", "max_tokens", "thinking")
_NOTHING: Json = {"schema": None, "tools": [], "messages": []}
_REUSED = "This was sent before a resume or a reload, which reused its reply."
_ERASED = "This reply was reused from a run that has been erased, along with what it sent."
_UNSENT = "This was never sent, since it is too long for the model."


class _Asked(NamedTuple):
    """A round, with the records of the attempt that asked for it."""

    time: float
    request: Request
    message_log: MessageLog
    answer: Entry | None = None


def prompt_of(entries: Sequence[Entry], round_id: int, parents: Iterable[RunLog] = ()) -> Json:
    """Return the prompt of the round that events name in their `round`."""
    for prompt in prompts(entries, parents, only=round_id):
        return prompt
    raise WorkshopError(
        f"this run has no round {round_id}",
        remedy=Remedy(hint="; `show --prompts` lists its rounds"),
    )


def prompts(
    entries: Sequence[Entry], parents: Iterable[RunLog] = (), only: int | None = None
) -> Iterator[Json]:
    """Give prompts singly, since together they grow with the square of a conversation's length.

    A reused reply has the prompt that it really answered. That is among the superseded entries,
    or in one of `parents`: the runs that this one was forked from, the nearest first.
    """
    log = RunLog("", entries)
    rounds = [request for request in log.rounds() if only in (None, request.id)]
    answers = {entry.request: entry for entry in log.of("answer")}
    asked_at = {entry.request: entry.seq for entry in log.of("request")}
    endings = {event.round: event for event in log.events() if isinstance(event, events.RoundEnded)}
    origins = {
        request.id: origin
        for request in rounds
        if request.id in answers and (origin := answers[request.id].data().get("origin"))
    }
    asked, older = _rounds_by_seq(entries if origins else log.entries), iter(parents)
    while not asked.keys() >= set(origins.values()) and (parent := next(older, None)):
        asked = _rounds_by_seq(parent.all_entries) | asked

    def prompt(request: Request) -> Json:
        answer = answers.get(request.id)
        own = asked[asked_at[request.id]]._replace(answer=answer)
        sent = asked.get(origins[request.id]) if request.id in origins else own
        args = sent.request.args if sent else {}
        recorded = sent.answer.data() if sent and sent.answer else {}
        left_out = recorded.get("left_out", [])
        note = None if sent is own else _REUSED if sent else _ERASED
        return {
            "round": request.id,
            "task": request.task,
            "place": request.place,
            "started": sent and iso(sent.time),
            "note": _UNSENT if _was_held_back(recorded) else note,
            **_outcome(args, answer, endings.get(request.id)),
            "options": {name: args[name] for name in _OPTIONS if name in args.keys() - left_out},
            "left_out": left_out,
            **(_content(sent.message_log, args, recorded) if sent else _NOTHING),
        }

    return map(prompt, rounds)


def _rounds_by_seq(entries: Sequence[Entry]) -> dict[int, _Asked]:
    """Find the rounds of every attempt, under the seqs of both their requests and their answers."""
    images = Images()
    message_log, found = MessageLog(images), dict[int, _Asked]()
    attempt: dict[int, _Asked] = {}  # by request, in order
    for entry in entries:
        if entry.kind == "image":
            images.urls |= entry.data()
        elif entry.kind == "answer" and entry.request in attempt:
            found[entry.seq] = attempt[entry.request]._replace(answer=entry)
        elif entry.kind == "request":
            if entry.request <= next(reversed(attempt), -1):  # A resume or a reload went back.
                attempt = {number: old for number, old in attempt.items() if number < entry.request}
                message_log = MessageLog(images)
                for old in attempt.values():
                    message_log.take(old.request.args)
            request = read_request(entry.body, entry.time)
            if request.category is Category.MODEL_CALL:
                message_log.take(request.args)
                found[entry.seq] = attempt[entry.request] = _Asked(entry.time, request, message_log)
        elif entry.kind == "start":
            message_log, attempt = MessageLog(images), {}
    return found


def _was_held_back(answer: Json) -> bool:
    """Ollama tells its window only after a reply, so there the same check follows a paid try."""
    return answer.get("error", {}).get("reason") == "precheck" and "spent" not in answer


def _outcome(args: Json, answer: Entry | None, ending: events.RoundEnded | None) -> Json:
    value = answer.data().get("value", {}) if answer else {}
    status, error = _status_and_error(ending)
    return {
        "model": (ending and ending.model) or args.get("model"),
        "status": status if answer else "unanswered",
        "error": error,
        "metrics": value.get("metrics", {}),
    }


def _status_and_error(ending: events.RoundEnded | None) -> tuple[str, str | None]:
    match ending:
        case events.AssistantReply() | events.AssistantToolCalls():
            return "answered", None
        case events.RoundStopped():
            return "stopped", None
        case events.RoundDropped():
            return "dropped", ending.reason
        case events.RoundFailed():
            return "failed", ending.message
    return "failed", None


def _content(message_log: MessageLog, args: Json, answer: Json) -> Json:
    try:
        prompt = message_log.prompt(args)
        schema = schemas.normalised(args["schema"]) if "schema" in args else None
    except Failure as failure:
        records = message_log.records(args["messages"])
        return _NOTHING | {"status": "invalid", "error": str(failure), "records": records}
    messages = list(prompt.messages)
    for stand_in in answer.get("stand_ins", ()):
        old = messages[stand_in["at"]]
        parts = (old.parts[part] if isinstance(part, int) else part for part in stand_in["parts"])
        messages[stand_in["at"]] = replace(old, parts=tuple(parts))
    left_out = answer.get("left_out", ())
    return {
        "schema": schema,
        "tools": [_tool(tool) for tool in prompt.tools if f"tools.{tool.name}" not in left_out],
        "messages": [_message(message) for message in messages],
    }


def _tool(tool: ToolSpec) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _message(message: Message) -> Json:
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for part in message.parts
    ]
    is_text = all(isinstance(part, str) for part in message.parts)
    data: Json = {"role": message.role, "content": message.text if is_text else parts}
    if message.tool_calls:
        data["tool_calls"] = [
            {"id": call.id, "name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ]
    if message.tool_call_id:
        data["tool_call_id"] = message.tool_call_id
    if message.native:
        data["native"] = asdict(message.native)
    return data


def as_text(prompt: Json) -> str:
    return printable("\n".join(_lines(prompt)))


def _lines(prompt: Json) -> Iterator[str]:
    facts = [
        prompt["model"] or "the selected model",
        prompt["status"],
        *round_figures(prompt["metrics"]),
    ]
    yield one_line(f"== round {prompt['round']}: {', '.join(facts)} ==", 400)
    for name in ("place", "task", "started", "note", "error"):
        if prompt[name]:
            yield f"{name}: {one_line(prompt[name], 2000)}"
    for name in ("options", "left_out", "schema"):
        if prompt[name]:
            yield f"{name}: {_json(prompt[name])}"
    yield from (f"tool: {_json(tool)}" for tool in prompt["tools"])
    yield from (f"not sent: {_json(record)}" for record in prompt.get("records", ()))
    for message in prompt["messages"]:
        yield one_line(f"{message['role']} {message.get('tool_call_id', '')}", 400) + ":"
        content = message["content"]
        text = content if isinstance(content, str) else "\n".join(map(_part, content))
        if text:
            yield indented(text)
        yield from (f"  call: {_json(call)}" for call in message.get("tool_calls", ()))
        if native := message.get("native"):
            yield f"  native: {_json(native)}"


def _part(part: Json) -> str:
    return part["text"] if "text" in part else f"<picture {one_line(part['image_url']['url'])}>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
