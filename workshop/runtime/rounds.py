"""One model round: check it, send it, show it as it comes, and judge the reply."""

import time
from collections.abc import Callable

from msgspec.structs import asdict

from workshop.errors import Failure
from workshop.journal import to_json
from workshop.messages import Json, Reply, ToolCall
from workshop.providers.base import ModelName, Overflow, Request
from workshop.runtime import schemas
from workshop.runtime.bindings import Bindings
from workshop.runtime.effects import Call, Effects
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Answer, Asked, stopped, without_none
from workshop.runtime.transcript import Prompt, Transcript
from workshop.runtime.workplace import Children, RoundWorkplace

UNKNOWN_OUTCOME = (
    "[Workshop was interrupted during this turn, so its outcome is unknown, and it was not run "
    "again. Its last steps were: {}. Check what was done before you repeat any of it.]"
)


class _Stream:
    """A round under way, as the provider reports it."""

    def __init__(self, recorder: Recorder, asked: Asked, scrub: Callable[[str], str]) -> None:
        self._recorder, self._asked, self._scrub = recorder, asked, scrub
        self._parts: list[str] = []
        self._began = time.monotonic()
        self._first = self._last = 0.0
        self._chunks = 0
        self._own_calls: dict[str, Json] = {}  # under way, each with the fields of its events
        self._is_open = False  # a round_started has yet to be ended
        self.about = without_none(
            round=asked.id,
            turn=asked.args["turn"],
            model=asked.args.get("model"),
            speaker=asked.args.get("speaker"),
            shown=asked.args.get("shown", False),
        )

    def event(self, kind: str, **fields: object) -> Json:
        return {"kind": kind, **self.about, **fields}

    def emit(self, kind: str, **fields: object) -> None:
        self._recorder.emit(kind, self._asked, **fields)

    def open(self) -> None:
        if not self._is_open:
            self._is_open = True
            self.emit("round_started", **self.about, tentative="schema" in self._asked.args)

    def text(self, delta: str) -> None:
        self._parts.append(delta)
        self._delta("text_delta", delta)

    def thinking(self, delta: str) -> None:
        self._delta("thinking_delta", delta)

    def _delta(self, kind: str, text: str) -> None:
        self.open()
        self._last = time.monotonic()
        self._first = self._first or self._last
        self._chunks += 1
        self.emit(kind, round=self._asked.id, text=text)

    def retrying(self, attempt: int, seconds: float, message: str) -> None:
        self._parts, self._first, self._chunks = [], 0, 0
        self.emit(
            "round_retry", round=self._asked.id, attempt=attempt, seconds=seconds, message=message
        )

    def progress(self, label: str, done: int, total: int) -> None:
        self.emit("progress", label=label, done=done, total=total)

    def warning(self, message: str) -> None:
        self.emit("warning", message=message)

    def tool_started(self, call: ToolCall, so_far: Reply) -> None:
        """Front ends see what they would of a loop: a round that ends in a call, then another."""
        self.open()
        if so_far.thinking.strip():
            self.emit("thinking", **self.about, text=so_far.thinking)
        metrics = self.metrics(so_far)
        self._recorder.run.tokens += metrics.get("usage", {}).get("total_tokens", 0)
        calls = [{"id": call.id, "name": call.name, "arguments": call.arguments}]
        self.emit(
            "assistant_tool_calls", **self.about, text=so_far.text, calls=calls, metrics=metrics
        )
        self._is_open, self._parts, self._first, self._chunks = False, [], 0, 0
        about = {
            name: self.about[name] for name in ("turn", "speaker", "shown") & self.about.keys()
        }
        self._own_calls[call.id] = about = about | {"tool_call_id": call.id, "alias": call.name}
        self.emit("tool_call_started", **about, arguments=call.arguments)

    def tool_ended(self, call_id: str, text: str, ok: bool, diff: str = "") -> None:
        about = self._own_calls.pop(call_id)
        self.emit("tool_call_succeeded" if ok else "tool_call_failed", **about)
        result = without_none(content=self._scrub(text), diff=self._scrub(diff) or None)
        trusted = about["alias"] not in ("fetch", "search")
        self.emit("tool_result", **about, **result, trusted=trusted, ok=ok)
        if not self._own_calls:
            self._began = time.monotonic()
            self.open()

    def stop(self) -> Answer:
        text = "".join(self._parts)
        error = stopped(text=text) if text.strip() else stopped()
        return Answer(error=error, events=[self.event("round_stopped", text=text)])

    def drop(self, reason: str) -> None:
        self._is_open = True  # so that a tool which ends later opens no new round
        self.emit("round_dropped", **self.about, text="".join(self._parts), reason=reason)

    def metrics(self, reply: Reply) -> Json:
        usage = without_none(**asdict(reply.usage))
        if "prompt_tokens" in usage:
            usage["total_tokens"] = usage["prompt_tokens"] + usage.get("completion_tokens", 0)
        client: Json = {"e2e_ms": round((time.monotonic() - self._began) * 1000)}
        if self._chunks:
            client["ttft_ms"] = round((self._first - self._began) * 1000)
        if self._chunks > 1:
            client["mean_itl_ms"] = round((self._last - self._first) * 1000 / (self._chunks - 1), 1)
        return without_none(usage=usage or None, client=client)


class Rounds:
    def __init__(self, effects: Effects, bindings: Bindings, transcript: Transcript) -> None:
        self.children = Children()
        self._effects = effects
        self._providers = effects.host.providers
        self._bindings = bindings
        self._transcript = transcript
        self._recorder = effects.recorder

    async def facts(self, asked: Asked) -> Answer:
        model = self._bindings.resolve(asked.args)
        info = await self._providers.info(model)
        return Answer(without_none(id=str(model), context=info.context))

    async def perform(self, asked: Asked) -> Answer:
        stream = _Stream(self._recorder, asked, self._effects.host.without_keys)
        try:
            return await self._perform(asked, stream)
        except Failure as failure:
            if isinstance(failure, Overflow) and asked.args.get("can_compact"):
                event = stream.event("round_dropped", text="", reason="it is too long; compacting")
            else:
                event = stream.event("round_failed", message=str(failure))
            return Answer(error=failure, events=[event])

    async def _perform(self, asked: Asked, stream: _Stream) -> Answer:
        args = asked.args
        prompt = self._transcript.prompt(args)
        schema = schemas.normalised(args["schema"]) if "schema" in args else None
        model = self._bindings.resolve(args)
        stream.about["model"] = str(model)
        stream.open()
        asked.when_stopped, asked.when_unanswered = stream.stop, stream.drop
        if asked.intent is not None:
            notice = Reply(UNKNOWN_OUTCOME.format("; ".join(asked.intent["effects"])))
            return _judge(asked, stream, model, prompt, notice, schema, stream.metrics(notice))

        window = (await self._providers.info(model)).context
        if window and prompt.tokens > window:
            raise Overflow(
                f"the conversation (about {prompt.tokens:,} tokens) does not fit the {window:,} "
                f"of {model}; shorten it, start a new one, or use a model with a larger window",
                "precheck",
            )
        request = Request(
            model,
            prompt.messages,
            prompt.tools,
            schema,
            args.get("temperature"),
            args.get("max_tokens"),
            args.get("thinking"),
            conversation=f"{self._recorder.run.id}-{args['conversation']}",
            context=RoundWorkplace(Call(self._effects, asked), self.children),
        )
        reply = await self._providers.round(request, stream)
        stream.open()

        metrics = stream.metrics(reply)
        used = metrics.get("usage", {}).get("total_tokens") or prompt.tokens + len(reply.text) // 4
        self._recorder.run.tokens += used
        answer = _judge(asked, stream, model, prompt, reply, schema, metrics)
        usage = {"kind": "usage", "total_tokens": self._recorder.run.tokens}
        if args.get("shown"):
            usage |= without_none(context_tokens=used, window=window)
        answer.events.append(usage)
        return answer


def _judge(
    asked: Asked,
    stream: _Stream,
    model: ModelName,
    prompt: Prompt,
    reply: Reply,
    schema: Json | None,
    metrics: Json,
) -> Answer:
    finish = reply.finish_reason
    is_blank = not reply.tool_calls and not reply.text.strip()
    if is_blank and not (finish == "stop" and asked.args.get("blank_ok")):
        why = {"length": ": it reached its output limit first", "refusal": ": it refused"}
        message = f"{model} gave a blank reply{why.get(finish, '; try again, or another model')}"
        raise Failure("empty_model_reply", message, finish_reason=finish)

    text = "" if is_blank else reply.text
    value: Json = {"text": text, "finish_reason": finish, "model": str(model), "metrics": metrics}
    if reply.native:
        value["native"] = to_json(asdict(reply.native))
    events = [stream.event("thinking", text=reply.thinking)] if reply.thinking.strip() else []
    problems: list[str] = []
    if schema is not None and not reply.tool_calls:
        checked, problems = schemas.read_reply(text, schema)
        value |= {"problems": problems} if problems else {"value": checked}

    if reply.tool_calls:
        value["calls"] = calls = _checked_calls(asked, prompt, reply)
        events.append(stream.event("assistant_tool_calls", text=text, calls=calls, metrics=metrics))
    elif problems:
        events.append(stream.event("round_dropped", text=text, reason="; ".join(problems)))
    else:
        fields = {"finish_reason": finish, "origin": asked.args["origin"], "metrics": metrics}
        events.append(stream.event("assistant_reply", text=text, **fields))
    if finish == "length":
        events.append({"kind": "warning", "message": f"{model} was cut off at its output limit"})
    return Answer(value, events=events)


def _checked_calls(asked: Asked, prompt: Prompt, reply: Reply) -> list[Json]:
    """Each call with an id of its own, and with its `problem` if it must not run."""
    tools = {tool.name: tool for tool in prompt.tools}
    taken, calls = set(prompt.call_ids), []
    for at, call in enumerate(reply.tool_calls, 1):
        call_id = call.id if call.id.strip() and call.id not in taken else f"call_{asked.id}_{at}"
        taken.add(call_id)
        arguments = call.arguments
        if call.name not in tools:
            problem = f"there is no tool '{call.name}'; the tools are: {', '.join(tools) or 'none'}"
        elif reply.finish_reason == "length" and at == len(reply.tool_calls):
            problem = "the call was cut off at the output limit and did not run; make it shorter"
        else:
            parameters = tools[call.name].parameters
            arguments = schemas.as_meant(arguments, parameters)
            problem = call.problem or schemas.argument_problem(arguments, parameters) or ""
        name = call.name or "unnamed"
        calls.append(
            without_none(id=call_id, name=name, arguments=arguments, problem=problem or None)
        )
    return calls
