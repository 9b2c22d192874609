"""Sends a round's prompt, detects an overflow, and fails unless the model finished its reply.

A message whose round failed stays in the list, so it would fail every later round as well. When
one of those is refused, it is tried without such messages. Nothing else is ever left out, and
the message that the round is to answer never is.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from workshop.providers import base as providers
from workshop.providers import encoding
from workshop.providers.base import ModelRequest, Overflow, ProviderError, Refusal, Rejected
from workshop.runtime.context import RunContext
from workshop.runtime.handlers.round_stream import RoundContext, RoundStream
from workshop.runtime.handlers.tool_calls import ToolContext
from workshop.runtime.messages import MessageList, Prompt, StandIns
from workshop.runtime.requests import Request
from workshop.types.messages import Json, Message, Reply, without_none
from workshop.util.text import one_line

_NOTE = "[A message is left out here, since this model refused it.]"
_WAS_REFUSED = "its own round was refused"
_MOST_TRIED_ALONE = 3
# The prelude writes these two as the user's messages, and they begin so.
_SUMMARY, _WITHDRAWAL = "Summary of the conversation so far:", "[The user withdrew the message"

# Our count of tokens is rough. From this share of its window, a conversation counts as full.
NEARLY_FULL = 0.8
LEAST_WINDOW = 1500  # A prompt of fewer tokens fills no real window.
TRIAL_TOKENS = 16  # the shortest reply that every vendor allows
_WINDOW_STEP = 1024  # Servers' windows are multiples of this.

_RELOAD_ADVICE = "; after a reload (/reload), a chat summarises its earlier turns"


def may_be_about_a_message(error: ProviderError) -> bool:
    """A rejection counts too, since the provider has already ruled out its options."""
    about_content = (Refusal.MESSAGE, Refusal.PICTURE, Refusal.TOO_LONG)
    return isinstance(error, Rejected) or error.refusal in about_content


class RefusedMessages:
    """What one model has refused of the messages in a list that got no reply."""

    def __init__(self, listed: MessageList, model: str, warn: Callable[[str], None]) -> None:
        self._passed_over, self._awaiting = list(listed.passed_over), list(listed.awaiting)
        self._model, self._warn = model, warn
        self._key = _NOTE, model

    @property
    def known(self) -> StandIns:
        """The stand-ins found so far. Each is kept on its message, so it survives list edits."""
        return {
            message: message.encoded[self._key]
            for message in self._passed_over
            if self._key in message.encoded
        }

    @property
    def tokens(self) -> int:
        """A rough count of what could still be left out."""
        known = self.known
        return sum(len(known.get(old, old).text.encode()) for old in self._passed_over) // 4

    async def send_without(
        self, refused: ProviderError, send: Callable[[StandIns], Awaitable[Reply]]
    ) -> Reply:
        """Send less and less until the model takes it. If it never does, raise `refused`."""
        for stand_ins in self._omissions(refused):
            try:
                reply = await send(self.known | stand_ins)
            except ProviderError as error:
                if not may_be_about_a_message(error):
                    raise
                continue
            for message, stand_in in stand_ins.items():
                message.encoded[self._key] = stand_in
            left_out = ", ".join(_name(*pair) for pair in stand_ins.items())
            why = "found too long" if refused.refusal is Refusal.TOO_LONG else "refused"
            self._warn(f"continuing without {left_out}, which {self._model} {why}")
            return reply
        for message in self._awaiting:
            message.encoded[_WAS_REFUSED] = True
        raise refused

    def _omissions(self, refused: ProviderError) -> Iterator[StandIns]:
        """Yield what could be left out, the least first: pictures, one message, then several."""
        known = self.known
        suspects = [
            message
            for message in reversed(self._passed_over)
            if not known.get(message, message).text.startswith((_NOTE, _WITHDRAWAL))
        ]
        summaries = [message for message in suspects if message.text.startswith(_SUMMARY)]
        suspects = [message for message in suspects if message not in summaries]
        if shown := [message for message in suspects if known.get(message, message).has_picture]:
            yield {message: encoding.without_pictures(message) for message in shown}
        elif refused.refusal is Refusal.PICTURE:
            return
        if refused.refusal is Refusal.TOO_LONG:
            suspects.sort(key=lambda message: len(message.text), reverse=True)
        # A message that was only stopped, or met some other fault, is the last to go.
        suspects.sort(key=lambda message: _WAS_REFUSED not in message.encoded)
        for message in suspects[:_MOST_TRIED_ALONE]:
            yield {message: _note_for(message)}
        likely = sum(_WAS_REFUSED in message.encoded for message in suspects)
        doubling = (2**power for power in range(1, len(suspects).bit_length()))
        for count in sorted({likely, *doubling, len(suspects)} - {0, 1}):
            yield {message: _note_for(message) for message in suspects[:count]}
        if summaries:  # A summary stands for all that came before, so it is the very last to go.
            yield {message: _note_for(message) for message in (*suspects, *summaries)}


def _note_for(message: Message) -> Message:
    return Message(message.role, (_NOTE,), tool_call_id=message.tool_call_id)


def _name(message: Message, stand_in: Message) -> str:
    kind = "the result" if message.role == "tool" else "the message"
    name = f"{kind} '{one_line(message.text, 40)}'"
    return name if stand_in.text == _NOTE else f"the pictures of {name}"


def may_be_overflow(error: ProviderError, prompt: Prompt) -> bool:
    """Whether a refusal that names no overflow could be one. Some servers crash with a 500."""
    if isinstance(error, Overflow) or error.status is None or prompt.tokens < LEAST_WINDOW // 2:
        return False
    return error.status == 500 or may_be_about_a_message(error)


def without_history(messages: Sequence[Message]) -> list[Message]:
    """Return the system message, the user's latest and any latest calls, if that leaves any out."""
    last = {message.role: at for at, message in enumerate(messages)}
    kept = [messages[last[role]] for role in ("system", "user") if role in last]
    if messages[-1].role == "tool":
        kept += messages[last["assistant"] :]
    return kept if len(kept) < len(messages) else []


def truncation(
    request: ModelRequest, reply: Reply, estimate: int, last: Json | None
) -> Overflow | None:
    """Tell from the server's count whether it read only a part of the prompt.

    `last` has the count of the round before, if the conversation has only grown since.
    """
    counted = reply.usage.prompt_tokens or 0
    before = last["tokens"] if last and last["model"] == str(request.model) else 0
    has_stalled = LEAST_WINDOW <= before <= estimate * 2 and before // 2 <= counted <= before
    # No tokenizer makes fewer tokens than words, and a prompt that is cut fills the window exactly.
    is_cut = (
        LEAST_WINDOW <= counted < estimate
        and (counted + 8) % _WINDOW_STEP <= 16
        and sum(len(message.text.split()) for message in request.messages) > counted
    )
    if not (has_stalled or is_cut):
        return None
    overflow = Overflow(
        f"the server of {request.model} read only {counted:,} tokens of the conversation, and "
        "dropped the rest; shorten it, or give the server a larger window"
    )
    window = max(before, counted)
    overflow.fields |= {"model": str(request.model), "window": window, "is_truncated": True}
    return overflow


class RoundSender:
    def __init__(
        self,
        run: RunContext,
        request: Request,
        stream: RoundStream,
        prompt: Prompt,
        window: int | None,
    ) -> None:
        self._run, self._request, self._stream = run, request, stream
        self._prompt, self._window = prompt, window
        self.used = 0  # the tokens of the latest reply and its prompt

    async def send(self, model: providers.ModelName, schema: Json | None) -> Reply:
        args, prompt = self._request.args, self._prompt
        whole = providers.ModelRequest(
            model,
            prompt.messages,
            prompt.tools,
            schema,
            args.get("temperature"),
            args.get("max_tokens"),
            args.get("thinking"),
            top_p=args.get("top_p"),
            seed=args.get("seed"),
            is_one_shot=args["origin"] == "infer",
            conversation=f"{self._run.record.id}-{args['conversation']}",
            context=RoundContext(ToolContext(self._run, self._request), self._stream),
        )
        refused = RefusedMessages(prompt.source, model.id, self._stream.warning)
        try:
            if "size" in args:
                await self._check_for_room(model, refused.known)
            return await self._send(whole, refused)
        except ProviderError as error:
            if isinstance(error, Overflow):
                error.fields = self._size(refused.known) | error.fields
            # A run keeps the Lua library that it began with, and older ones have no compactor.
            is_older = args.get("shown") and "can_compact" not in args
            may_be_full = isinstance(error, Overflow) or may_be_overflow(error, prompt)
            if is_older and may_be_full and self._run.record.settings.takes_input:
                raise error.reworded(f"{error}{_RELOAD_ADVICE}") from None
            raise

    async def _send(self, whole: providers.ModelRequest, refused: RefusedMessages) -> Reply:
        can_compact = self._request.args.get("can_compact")
        try:
            return await self._try(whole, refused.known)
        except ProviderError as error:
            if self._request.has_acted:
                raise
            # A compactor loses less than leaving a message out, unless that one is far too long.
            room = (self._window or self._prompt.tokens) * NEARLY_FULL
            is_long = self._prompt.tokens > min(room, LEAST_WINDOW // 2)
            if isinstance(error, Overflow) and can_compact and is_long and refused.tokens < room:
                raise
            failure = error
        if may_be_about_a_message(failure):
            first_stand_ins = self._request.stand_ins
            try:
                return await refused.send_without(failure, partial(self._try, whole))
            except ProviderError as error:
                if error is failure:  # The record shows the try whose error it has.
                    self._request.stand_ins = first_stand_ins
                failure = error
        if not (can_compact and may_be_overflow(failure, self._prompt)):
            raise failure
        return await self._probe_for_overflow(whole, refused.known, failure)

    async def _probe_for_overflow(
        self, whole: providers.ModelRequest, stand_ins: StandIns, failure: ProviderError
    ) -> Reply:
        """It is an overflow if the latest message is taken alone, and the whole still is not."""
        messages = self._prompt.source.replaced(self._prompt.messages, stand_ins)
        if not (alone := without_history(messages)):
            raise failure
        try:
            trial = replace(whole, messages=alone, max_tokens=TRIAL_TOKENS, context=None)
            reply = await self._run.project.providers.round(trial, None)
        except ProviderError:
            raise failure from None
        self._stream.charge(reply.usage)
        try:
            return await self._try(whole, stand_ins)
        except ProviderError as error:
            if error.status != failure.status:
                raise
            message = f"{error}; the conversation seems too long for {whole.model}"
            raise Overflow(message, status=error.status) from None

    def _tokens(self, stand_ins: StandIns) -> int:
        saved = sum(len(old.text.encode()) - len(new.text) for old, new in stand_ins.items())
        return self._prompt.tokens - saved // 4

    def _size(self, stand_ins: StandIns) -> Json:
        """Return the best that is known of the window, and of the prompt's tokens."""
        size = self._request.args.get("size", {})
        found = size.get("window", {})  # by a truncation
        window = found["tokens"] if found.get("model") == str(self._stream.model) else self._window
        return without_none(
            window=window, tokens=max(self._tokens(stand_ins), size.get("tokens", 0))
        )

    async def _check_for_room(self, model: providers.ModelName, stand_ins: StandIns) -> None:
        """Have a stock compactor act while there is still room for a reply."""
        size = self._size(stand_ins)
        if self._window and self._tokens(stand_ins) > self._window:
            return  # `_try` refuses this, and a message that got no reply may be the cause.
        if "window" not in size and size["tokens"] > LEAST_WINDOW:
            size["window"] = (await self._run.project.providers.info(model)).context
        if size.get("window") and size["tokens"] > NEARLY_FULL * size["window"]:
            overflow = Overflow(f"the conversation nearly fills the window of {model}", "precheck")
            overflow.fields |= size | {"is_early": size["tokens"] <= size["window"]}
            raise overflow

    async def _try(self, whole: providers.ModelRequest, stand_ins: StandIns) -> Reply:
        tokens, window = self._tokens(stand_ins), self._window
        messages = self._prompt.source.replaced(self._prompt.messages, stand_ins)
        outgoing = replace(whole, messages=messages)
        _check_fit(whole.model, tokens, window)
        self._stream.start_over("the reply was refused; trying without an earlier message")
        try:
            reply = await self._run.project.providers.round(outgoing, self._stream)
        except ProviderError as error:
            is_nearly_full = window and tokens > NEARLY_FULL * window
            if error.refusal is Refusal.MESSAGE and is_nearly_full:
                message = f"{error}; the conversation nearly fills the model's window"
                raise Overflow(message, status=error.status) from None
            raise
        finally:
            self._record(outgoing, stand_ins)  # The provider may have taken pictures out.
        self._stream.open()
        self.used = self._stream.charge(reply.usage, estimate=(tokens, len(reply.text) // 4))
        if not window:  # Ollama tells its window only now, and has dropped what did not fit.
            window = (await self._run.project.providers.reported(whole.model)).context
            self._window = window
            _check_fit(whole.model, tokens, window)
        if reply.finish_reason in ("refusal", "error"):
            raise _unfinished(str(whole.model), reply)
        if not self._run.project.providers.compacts_for_itself(whole.model):
            # What is left out would make the count shrink too.
            last = None if stand_ins else self._request.args.get("size", {}).get("last")
            if truncated := truncation(outgoing, reply, tokens, last):
                self._stream.start_over("the server dropped the start of the conversation")
                raise truncated
        return reply

    def _record(self, outgoing: providers.ModelRequest, stand_ins: StandIns) -> None:
        """Note how the prompt differed from the script's list, however the round ends."""
        self._request.stand_ins = []
        if stand_ins or self._run.project.providers.refuses_pictures(outgoing.model):
            sent = encoding.without_withdrawn(outgoing).messages
            self._request.stand_ins = list(_differences(self._prompt.messages, sent))


def _differences(meant: Sequence[Message], sent: Sequence[Message]) -> Iterator[Json]:
    """Describe each replaced message. A part that it kept is given by its index in the original."""
    for at, (old, new) in enumerate(zip(meant, sent, strict=True)):
        if new is not old:
            parts = [old.parts.index(part) if part in old.parts else part for part in new.parts]
            yield {"at": at, "parts": parts}


def _check_fit(model: providers.ModelName, tokens: int, window: int | None) -> None:
    if window and tokens > window:
        raise Overflow(
            f"the conversation (about {tokens:,} tokens) does not fit the {window:,} of "
            f"{model}; shorten it, start a new one, or use a model with a larger window",
            "precheck",
        )


def _unfinished(model: str, reply: Reply) -> ProviderError:
    reason = reply.vendor_reason or reply.finish_reason
    if reply.finish_reason == "refusal":
        error = ProviderError(f"{model} refused to continue its reply ({reason})", Refusal.MESSAGE)
    else:
        error = ProviderError(f"{model} did not finish its reply ({reason})")
    error.fields["finish_reason"] = reply.finish_reason
    if reply.text.strip():
        error.fields["text"] = reply.text
    else:
        error.kind = "empty_model_reply"
    return error
