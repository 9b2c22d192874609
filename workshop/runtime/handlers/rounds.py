"""One model round: check it, send it, and judge the reply and its tool calls."""

import json
import re
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import asdict, replace

from workshop import events
from workshop.providers import base as providers
from workshop.providers.base import ModelName, ProviderError
from workshop.providers.model_json import read_calls
from workshop.runtime import schemas
from workshop.runtime.context import RunContext
from workshop.runtime.handlers.round_sender import RoundSender
from workshop.runtime.handlers.round_stream import RoundStream
from workshop.runtime.messages import Prompt
from workshop.runtime.requests import Answer, Request
from workshop.types.errors import Failure, Pause, WorkshopError
from workshop.types.messages import Json, Reply, ToolCall, without_none
from workshop.util.text import to_json

# These are the ways in which chat templates write a call, for a server to turn into a real one.
_CALL_MARK = (
    r"<(?:\w+:)?tool_calls?>|<function(?:[= ]|_calls>)|<invoke name=|\[TOOL_CALLS\]"
    r"|<\|(?:python_tag|tool_call\w*)\|>|<\uff5c(?:tool\u2581call|DSML)"
)
_BARE_CALL = r'\[?\s*(?=\{\s*"name"\s*:\s*"[^"\n]*"\s*,\s*"(?:arguments|parameters)")'
# A mark counts at the start of a line or a sentence. Within a sentence it is being talked about.
_WRITTEN_CALL = rf"(?:^|[.!])[ \t]*(?:{_CALL_MARK})|\A{_BARE_CALL}"
_ONLY_JSON = r"```(?:json)?[ \t]*\n([\[{][^`]*)```"
# A copy may differ from its source in spacing, punctuation and escapes.
_SPELLING = r"\\(?:[nrt]|u[0-9a-fA-F]{4})|&#?\w+;|[^0-9A-Za-z]"

_UNKNOWN_TURN = (
    "[Workshop was interrupted during this turn, so its outcome is unknown, and it was not run "
    "again. Its last steps were: {}. Check what was done before you repeat any of it.]"
)
_TEMPLATE_HINT = "if that continues, its server may not be set up for tool calls"


def checked_calls(round_id: int, prompt: Prompt, reply: Reply) -> list[Json]:
    """Give each call a unique id, and a `problem` if it must not run."""
    tools = {tool.name: tool for tool in prompt.tools}
    taken, calls = set[str](), []
    for at, call in enumerate(reply.tool_calls, 1):
        is_new = call.id.strip() and call.id not in taken and call.id not in prompt.call_ids
        call_id = call.id if is_new else f"call_{round_id}_{at}"
        taken.add(call_id)
        name, arguments = _meant_name(call.name, list(tools)), call.arguments
        if name not in tools:
            problem = f"there is no tool '{call.name}'; the tools are: {', '.join(tools) or 'none'}"
        elif reply.finish_reason == "length" and at == len(reply.tool_calls):
            problem = "the call was cut off at the output limit and did not run; make it shorter"
        else:
            arguments, misfit = _fitted(arguments, tools[name].parameters)
            problem = call.problem or misfit or ""
        fields = {"name": name or "unnamed", "arguments": arguments, "problem": problem or None}
        calls.append(without_none(id=call_id, **fields))
    return calls


def _fitted(arguments: Json, parameters: Json) -> tuple[Json, str | None]:
    """Return the arguments as they were meant, and what is still wrong with them."""
    if not schemas.argument_problem(arguments, parameters):
        return arguments, None
    fixed = schemas.retyped(schemas.as_meant(arguments, parameters), parameters)
    return fixed, schemas.argument_problem(fixed, parameters)


def _meant_name(name: str, offered: list[str]) -> str:
    def bare(text: str) -> str:
        return re.sub(r"[-_. ]", "", text.removeprefix("functions.")).casefold()

    if name in offered:
        return name
    alike = [candidate for candidate in offered if bare(candidate) == bare(name)]
    return alike[0] if len(alike) == 1 else name


def calls_in_text(reply: Reply, prompt: Prompt, schema: Json | None) -> tuple[ToolCall, ...]:
    """Return the calls of a reply that is nothing but calls of offered tools, in its own words.

    A call that the model was shown is not its own: it may only be quoting a page or a file.
    """
    if reply.tool_calls or reply.finish_reason != "stop" or not prompt.tools:
        return ()
    if schema is not None and not re.search(_CALL_MARK, reply.text):
        return ()  # Bare JSON is the answer that was asked for.
    written, offered = read_calls(reply.text), [tool.name for tool in prompt.tools]
    if not written or any(_meant_name(call.name, offered) not in offered for call, _ in written):
        return ()
    shown = [*(each.text for each in prompt.messages), *(tool.description for tool in prompt.tools)]
    earlier = re.sub(_SPELLING, "", " ".join(shown))
    if any(re.sub(_SPELLING, "", source) in earlier for _, source in written):
        return ()
    return tuple(call for call, _ in written)


def written_call(reply: Reply, prompt: Prompt) -> str | None:
    """Name the tool whose call the model wrote as text, if it did and that was not taken.

    A blank reply may have its call at the end of its reasoning, where no server looks for one.
    """
    if reply.tool_calls or not prompt.tools:
        return None
    text = reply.text.strip() or reply.thinking.strip()
    if fenced := re.fullmatch(_ONLY_JSON, text):
        text = fenced[1]
    found = re.search(_WRITTEN_CALL, text, re.M)
    is_quoted = found and text.count("```", 0, found.start()) % 2
    if not found or is_quoted or not text.rstrip().endswith((">", "}", "]")):
        return None
    words = re.findall(r"[\w.-]+", text[found.end() : found.end() + 160])
    offered = [tool.name for tool in prompt.tools]
    meant = (_meant_name(word, offered) for word in words)
    return next((name for name in meant if name in offered), None)


async def first_answer(
    run: RunContext,
    request: Request,
    stream: RoundStream,
    model: ModelName,
    ask: Callable[[ModelName], Awaitable[Answer]],
) -> Answer:
    """Ask `model`, and then each of its fallbacks. If all fail, raise the error of `model`."""
    try:
        return await ask(model)
    except ProviderError as error:
        if not error.retryable:
            raise
        first = latest = error
    stand_ins = request.stand_ins
    for name in run.project.providers.fallbacks(model):
        if request.has_acted:  # A coding CLI has done what another model would do again.
            break
        if fallback := await _usable(run, stream, name):
            stream.start_over(f"trying {fallback}")
            stream.warning(f"{latest}; falling back to {fallback}")
            try:
                answer = await ask(fallback)
            except ProviderError as error:
                latest = error
            else:
                answer.value["in_place_of"] = str(model)
                return answer
    if latest is not first:
        stream.warning(str(latest))
    stream.use(model)
    request.stand_ins = stand_ins
    raise first


async def _usable(run: RunContext, stream: RoundStream, name: str) -> ModelName | None:
    providers = run.project.providers
    try:
        model = providers.resolve(name)
        if isinstance(run.record.settings.budget, str):
            await providers.pricing.require(model)
    except WorkshopError as error:
        stream.warning(f"can't fall back to {name}: {error}")
        return None
    return model


def position(args: Json) -> tuple[bool, bool, bool]:
    """A recorded reply can be reused only for a round that is shown and checked in the same way."""
    return args.get("shown", False), "schema" in args, "summary" in args


async def perform(run: RunContext, request: Request) -> Answer:
    stream = RoundStream(run, request)
    try:
        return await _perform(run, request, stream)
    except Failure as failure:
        notes: list[events.Event] = [_end_of(request.args, failure, stream.about)]
        if request.spent.total_tokens:  # A reply that is blank or refused is paid for too.
            notes.append(events.UsageChanged.of(run.record.spent))
        return Answer(error=failure, events=notes)


def _end_of(args: Json, failure: Failure, about: Json) -> events.RoundEnded:
    """What a compactor may yet fix is not shown as a failure."""
    is_overflow = isinstance(failure, providers.Overflow)
    if "summary" in args:
        return events.RoundDropped("", str(failure), **about)
    if is_overflow and args.get("can_compact"):
        is_announced = "size" in args or "compacting" in args  # A stock compactor has its own line.
        about = about | {"shown": about["shown"] and not is_announced}
        return events.RoundDropped("", "it is too long; compacting", **about)
    return events.RoundFailed(str(failure), failure.shell, **about)


async def _perform(run: RunContext, request: Request, stream: RoundStream) -> Answer:
    args = request.args
    prompt = run.message_log.prompt(args)
    schema = schemas.normalised(args["schema"]) if "schema" in args else None
    model = run.bindings.resolve(args)
    if isinstance(run.record.settings.budget, str):
        await run.project.providers.pricing.require(model, Pause)
    stream.use(model)
    stream.open()
    request.when_stopped, request.when_unanswered = stream.stop, stream.drop
    if request.intent is not None and run.options.unknown != "redo":
        notice = Reply(_UNKNOWN_TURN.format("; ".join(request.intent["effects"])))
        return _judge(request, stream, prompt, notice, schema, stream.metrics(notice))
    ask = partial(_ask, run, request, stream, prompt, schema)
    return await first_answer(run, request, stream, model, ask)


async def _ask(
    run: RunContext,
    request: Request,
    stream: RoundStream,
    prompt: Prompt,
    schema: Json | None,
    model: providers.ModelName,
) -> Answer:
    stream.use(model)
    window = (await run.project.providers.reported(model)).context
    sender = RoundSender(run, request, stream, prompt, window)
    reply = await sender.send(model, schema)
    calls = calls_in_text(reply, prompt, schema) if stream.is_holding_text else ()
    was_text = bool(calls) and not run.past.has_called_tools(model.id)
    if was_text:  # The provider's own data would bring the text back in place of the calls.
        reply = replace(reply, text="", tool_calls=calls, finish_reason="tool_calls", native=None)
    else:
        stream.release_text()
    metrics = stream.metrics(reply)
    answer = _judge(request, stream, prompt, reply, schema, metrics)
    if was_text:
        answer.value["was_text"] = True
    if isinstance(run.record.settings.budget, str) and "cost" not in metrics.get("usage", {}):
        message = f"{model} did not say what its reply used, so the budget counts an estimate"
        answer.events.append(events.Warned(message))
    usage = events.UsageChanged.of(run.record.spent)
    if request.args.get("shown"):
        usage.context_tokens, usage.window = sender.used, window
    answer.events.append(usage)
    return answer


def _spells(text: str, value: object) -> bool:
    try:
        return bool(json.loads(text) == value)
    except ValueError:
        return False


def _judge(
    request: Request,
    stream: RoundStream,
    prompt: Prompt,
    reply: Reply,
    schema: Json | None,
    metrics: Json,
) -> Answer:
    finish, about, model = reply.finish_reason, stream.about, stream.about["model"]
    is_blank = not reply.tool_calls and not reply.text.strip()
    can_ask_again = "shown" in request.args  # Only models.loop sends `shown`.
    written = written_call(reply, prompt) if can_ask_again and schema is None else None
    if is_blank and not written and not (finish == "stop" and request.args.get("blank_ok")):
        why = {"length": ": it reached its output limit first"}
        message = f"{model} gave a blank reply{why.get(finish, '; try again, or another model')}"
        raise Failure("empty_model_reply", message, finish_reason=finish)

    text = "" if is_blank else reply.text
    value: Json = {"text": text, "finish_reason": finish, "model": model, "metrics": metrics}
    if reply.native:
        value["native"] = to_json(asdict(reply.native))
    if "left" in request.args:  # prelude/compactors.lua says why the answer repeats this.
        value["left"] = request.args["left"]
    notes: list[events.Event] = []
    if reply.thinking.strip():
        notes.append(events.Thinking(reply.thinking, **about))
    problems: list[str] = []
    if schema is not None and not reply.tool_calls:
        checked, problems = schemas.read_reply(text, schema)
        value |= {"problems": problems} if problems else {"value": checked}
        if not problems and not _spells(text, checked):
            text = to_json(checked)  # What is shown is then data, with no fence or words around it.
    elif written:
        value["problems"] = problems = [f"the call of {written} was written as text, and not run"]
        notes.append(events.Warned(f"{model} wrote a call of {written} as text; {_TEMPLATE_HINT}"))
    elif is_blank and reply.thinking.strip() and about["shown"]:
        notes.append(events.Warned(f"{model} ended its turn with reasoning, but no answer"))

    if reply.tool_calls:
        value["calls"] = calls = checked_calls(request.id, prompt, reply)
        notes.append(events.AssistantToolCalls(text, calls, metrics, **about))
        if reply.native and request.args["origin"] == "chat":
            # The script builds the next record from the calls alone, so a signature rides on one.
            value["calls"] = [calls[0] | {"native": value["native"]}, *calls[1:]]
    elif problems:
        notes.append(events.RoundDropped(text, "; ".join(problems), **about))
    else:
        origin, is_cut = request.args["origin"], finish == "length"
        met_default_limit = is_cut and not request.args.get("max_tokens")
        notes.append(
            events.AssistantReply(text, finish, origin, metrics, met_default_limit, **about)
        )
    if finish == "length":
        notes.append(events.Warned(f"{model} was cut off at its output limit"))
    return Answer(value, events=notes)
