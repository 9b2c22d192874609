"""One model round: check it, send it, show it as it comes, and judge the reply."""

import time
from dataclasses import asdict

from workshop.errors import Failure
from workshop.journal import to_json
from workshop.messages import Json, Reply
from workshop.providers import Providers
from workshop.providers.base import ModelName, Overflow, Request
from workshop.runtime import schemas
from workshop.runtime.bindings import Bindings
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Answer, Asked, stopped, without_none
from workshop.runtime.transcript import Prompt, Transcript


class _Stream:
    """A round under way, as the provider reports it."""

    def __init__(self, recorder: Recorder, asked: Asked) -> None:
        self._recorder, self._asked = recorder, asked
        self._parts: list[str] = []
        self._began = time.monotonic()
        self._first = self._last = 0.0
        self._chunks = 0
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

    def text(self, delta: str) -> None:
        self._parts.append(delta)
        self._delta("text_delta", delta)

    def thinking(self, delta: str) -> None:
        self._delta("thinking_delta", delta)

    def _delta(self, kind: str, text: str) -> None:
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

    def stop(self) -> Answer:
        text = "".join(self._parts)
        error = stopped(text=text) if text.strip() else stopped()
        return Answer(error=error, events=[self.event("round_stopped", text=text)])

    def drop(self, reason: str) -> None:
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
    def __init__(
        self, providers: Providers, bindings: Bindings, transcript: Transcript, recorder: Recorder
    ) -> None:
        self._providers = providers
        self._bindings = bindings
        self._transcript = transcript
        self._recorder = recorder

    async def facts(self, asked: Asked) -> Answer:
        model = self._bindings.resolve(asked.args)
        info = await self._providers.info(model)
        return Answer(without_none(id=str(model), context=info.context))

    async def perform(self, asked: Asked) -> Answer:
        stream = _Stream(self._recorder, asked)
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
        stream.emit("round_started", **stream.about, tentative=schema is not None)
        asked.when_stopped, asked.when_unanswered = stream.stop, stream.drop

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
        )
        reply = await self._providers.round(request, stream)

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
        value["native"] = to_json(vars(reply.native))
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
        if call.name not in tools:
            problem = f"there is no tool '{call.name}'; the tools are: {', '.join(tools) or 'none'}"
        elif reply.finish_reason == "length" and at == len(reply.tool_calls):
            problem = "the call was cut off at the output limit and did not run; make it shorter"
        else:
            parameters = tools[call.name].parameters
            problem = call.problem or schemas.argument_problem(call.arguments, parameters) or ""
        name = call.name or "unnamed"
        calls.append(
            without_none(id=call_id, name=name, arguments=call.arguments, problem=problem or None)
        )
    return calls
