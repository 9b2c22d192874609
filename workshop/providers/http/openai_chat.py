"""Speaks Chat Completions. Every compatible server bends it, as its `Quirks` describe."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import httpx2
from msgspec.structs import replace

from workshop.config.values import Config
from workshop.providers import faults
from workshop.providers.base import Listener, ModelRequest, Overflow
from workshop.providers.caching import GPT_WITH_MARKS, MarkField, cache_key
from workshop.providers.encoding import Encoder, call_id, for_openai, short_call_id, with_list
from workshop.providers.endpoints import Endpoint, ThinkingSwitch
from workshop.providers.http.adapter import HttpAdapter
from workshop.providers.prices import openai_usage
from workshop.providers.reply_builder import PartialCall, ReplyBuilder, extend, joined
from workshop.types.errors import Failure
from workshop.types.messages import Image, Json, Message, Reply
from workshop.util import threads
from workshop.util.fast_json import dump
from workshop.util.text import to_json

_IMAGES_NOTE = dump({"type": "text", "text": "The images from the tool results above:"})
_AFTER_RESULTS = dump({"role": "assistant", "content": "I have the results."})
# Google documents this signature for a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatReplyBuilder(ReplyBuilder):
    """Reads the chunks of Chat Completions, or a whole reply that was not streamed."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._by_index: dict[Any, PartialCall] = {}
        self._reasoning: dict[str, list[str]] = {}  # by the field that it came in
        self._details: list[Json] = []
        self._refused = False

    def feed(self, event: Json) -> bool:
        if usage := event.get("usage"):
            self.usage = openai_usage(usage, "prompt", "completion")
        for choice in (event.get("choices") or [])[:1]:
            if choice.get("error"):
                raise faults.from_event(choice)
            self._delta(choice.get("delta") or choice.get("message") or {})
            if reason := choice.get("finish_reason"):
                self.finish = "refusal" if self._refused else reason
        return False  # The usage may still follow.

    def _delta(self, delta: Json) -> None:
        if delta.get("reasoning_content") is not None:
            self._reasoning.setdefault("reasoning_content", []).append(delta["reasoning_content"])
        elif delta.get("reasoning"):
            self._reasoning.setdefault("reasoning", []).append(delta["reasoning"])
        self.thinking(shown := delta.get("reasoning_content") or delta.get("reasoning") or "")
        for detail in delta.get("reasoning_details") or ():
            for name in ("text", "summary", "data"):
                if detail.get(name) != shown:  # What was shown is counted already.
                    self.count_bytes(detail.get(name) or "")
            self._detail(detail)
        content = delta.get("content") or ""
        pieces: list[Json] = [{"text": content}] if isinstance(content, str) else content
        for part in pieces:
            self.thinking("".join(each.get("text", "") for each in part.get("thinking", ())))
            self.text(part.get("text", ""))
        if delta.get("refusal"):
            self._refused = True
            self.text(delta["refusal"])
        for piece in delta.get("tool_calls") or ():
            self._call(piece)

    def _detail(self, detail: Json) -> None:
        """Join the pieces of a block of reasoning, since OpenRouter wants it back whole."""
        last = self._details[-1] if self._details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not (last and same) or "data" in detail:
            self._details.append(detail)
            return
        for name, value in detail.items():
            if value and name in ("text", "summary"):
                extend(last, name, value)
            elif value:
                last[name] = value

    def _call(self, piece: Json) -> None:
        index, given = piece.get("index"), str(piece.get("id") or "")
        function = piece.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments")
        call = self._by_index.get(index)
        if call is None and self.calls and not name and (index is None or not given):
            call = self.calls[-1]
        if call is None or _starts_another(call, given, name):
            call = PartialCall()
            self.calls.append(call)
        self._by_index[index] = call
        call.id, call.name = call.id or self.count_bytes(given), call.name or self.count_bytes(name)
        if arguments is not None:
            text = arguments if isinstance(arguments, str) else to_json(arguments)
            self.add_arguments(call, text)
        if piece.get("extra_content"):  # Gemini's thought signature
            call.fields["extra_content"] = piece["extra_content"]

    def native(self) -> Json | None:
        fields: Json = {}
        if self.calls or self._encoder.quirks.wants_reasoning_back:
            fields = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            fields.pop("reasoning", None)  # The details hold the same text.
            fields["reasoning_details"] = list(map(joined, self._details))
        extras = [call.fields for call in self.calls]
        return {"fields": fields, "calls": extras} if fields or any(extras) else None


def _starts_another(call: PartialCall, given: str, name: str) -> bool:
    """Say whether a piece begins a new call, which some servers' `index` does not tell.

    A new id decides. Without ids, a second name after complete arguments does.
    """
    if given and call.id:
        return given != call.id
    return bool(name and call.name) and "".join(call.arguments).rstrip().endswith("}")


class _NeedsResponses(Exception):
    """The server says that it takes this request only in Responses."""


class Adapter(HttpAdapter):
    vendor, path = "openai", "/chat/completions"
    reply_builder = ChatReplyBuilder
    optional_fields = (
        *("stream_options", "response_format", "reasoning_effort", "chat_template_kwargs"),
        *("temperature", "top_p", "seed", "prompt_cache_key"),
    )

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        super().__init__(endpoint, config)
        self._config = config
        self._responses: HttpAdapter | None = None
        self._models_on_responses: set[str] = set()

    async def round(self, request: ModelRequest, listener: Listener) -> Reply:
        if request.model.name in self._models_on_responses:
            return await self._round_on_responses(request, listener)
        try:
            reply = await super().round(request, listener)
        except _NeedsResponses:
            self.warnings.give(listener, f"{request.model.id} needs the Responses API; using that")
            return await self._round_on_responses(request, listener)
        entry = self.model_list.cached_entry(request.model.name)
        if self.quirks.loaded_models_page and not entry.get("context_length"):
            self.model_list.forget()  # Now that the model is loaded, its window can be had.
        return reply

    async def _round_on_responses(self, request: ModelRequest, listener: Listener) -> Reply:
        module = await threads.preload("workshop.providers.http.openai_responses")
        endpoint = replace(self.endpoint, api="openai-responses")
        if endpoint.needed_sdk:
            await threads.preload(endpoint.needed_sdk)
        self._responses = self._responses or module.Adapter(endpoint, self._config)
        reply = await self._responses.round(request, listener)
        self._models_on_responses.add(request.model.name)
        return reply

    async def close(self) -> None:
        await super().close()
        if self._responses:
            await self._responses.close()

    def mark_field(self, model: str) -> MarkField | None:
        if re.search(self.quirks.cache_control_for, model):
            return "cache_control"
        return "prompt_cache_breakpoint" if re.search(GPT_WITH_MARKS, model) else None

    async def fields(self, encoder: Encoder, listener: Listener) -> Json:
        request, quirks = encoder.request, self.quirks
        fields: Json = {"model": request.model.name, "stream": True}
        fields["stream_options"] = {"include_usage": True}
        if request.tools:
            fields["tools"] = [
                {"type": "function", "function": encoder.tool(t)} for t in request.tools
            ]
            if "cache_control" in encoder.marks.mark and not request.system:
                fields["tools"][-1] |= encoder.marks.mark  # No later mark is shared by all runs.
            if self.model_list.cached_entry(request.model.name).get("supports_tools") is False:
                self.warnings.give(
                    listener, f"{request.model.id} cannot use tools: its template has none"
                )
        # Most servers enforce a schema with a grammar, which leaves no way to call a tool.
        if request.schema is not None and (quirks.strict_schemas or not request.tools):
            whole = {"name": "reply", "schema": request.schema}
            if named := for_openai(request.schema) if quirks.strict_schemas else whole:
                fields["response_format"] = {"type": "json_schema", "json_schema": named}
        fields |= request.sampling
        if request.max_tokens:
            fields[quirks.max_tokens_field] = request.max_tokens
        if quirks.takes_cache_key or "prompt_cache_breakpoint" in encoder.marks.mark:
            fields["prompt_cache_key"] = cache_key(request)
        return fields | _thinking_fields(request, quirks.thinking_switch)

    def adapt(self, complaint: str, fields: Json, encoder: Encoder) -> bool:
        if "/v1/responses" in complaint:
            raise _NeedsResponses
        if "max_completion_tokens" in complaint and "max_tokens" in fields:
            fields["max_completion_tokens"] = fields.pop("max_tokens")
            return True
        return super().adapt(complaint, fields, encoder)

    def history(self, encoder: Encoder) -> Iterable[bytes]:
        messages = encoder.request.messages
        parts = chain.from_iterable(map(attrgetter("parts"), messages))
        if encoder.quirks.assistant_follows_results or Image in map(type, parts):
            return _rearranged(encoder)
        return encoder.each(messages, _records)

    async def read(self, response: httpx2.Response, builder: ReplyBuilder) -> None:
        await super().read(response, builder)
        if self.quirks.silent_on_overflow and not response.num_bytes_downloaded:
            raise Overflow("the server sent nothing, as it does when the conversation is too long")

    async def fetch_models(self) -> list[Json]:
        page = await self.get("/models")
        models: list[Json] = (page if isinstance(page, list) else page["data"]) or []
        if prefix := self.quirks.listed_prefix:
            models = [model | {"id": model["id"].removeprefix(prefix)} for model in models]
        with contextlib.suppress(Failure, httpx2.HTTPError, ValueError, LookupError, TypeError):
            await self._add_details({model["id"]: model for model in models})
        return models

    async def _add_details(self, models: dict[str, Json]) -> None:
        """Add what local servers tell only on pages of their own.

        Ollama and llama.cpp are also known by the owner that they list, under any provider's name.
        """
        root = self.endpoint.url.removesuffix("/v1")
        owners = {model.get("owned_by") for model in models.values()}
        page = self.quirks.loaded_models_page
        if page == "/api/ps" or "library" in owners:
            for loaded in (await self.connection.get_json(f"{root}/api/ps"))["models"]:
                models.get(loaded["name"], {})["context_length"] = loaded["context_length"]
        elif page == "/api/v1/models":
            for model in (await self.connection.get_json(f"{root}/api/v1/models"))["models"]:
                for loaded in model["loaded_instances"]:
                    window = loaded["config"]["context_length"]
                    models.get(loaded["id"], {})["context_length"] = window
        elif owners == {"llamacpp"} and len(models) == 1:
            abilities = (await self.connection.get_json(f"{root}/props"))["chat_template_caps"]
            next(iter(models.values()))["supports_tools"] = abilities["supports_tools"]


def _thinking_fields(request: ModelRequest, switch: ThinkingSwitch) -> Json:
    if (on := request.wants_thinking) is None:
        return {}
    effort = request.model.effort if on else None
    fields: Json = {"reasoning_effort": effort} if effort else {}
    match switch:
        case "reasoning":
            return {"reasoning": {"effort": effort} if effort else {"enabled": on}}
        case "thinking":
            return fields | {"thinking": {"type": "enabled" if on else "disabled"}}
        case "reasoning_effort":
            return fields or {"reasoning_effort": "medium" if on else "none"}
        case "chat_template_kwargs":
            return fields or {"chat_template_kwargs": {"enable_thinking": on}}


def _rearranged(encoder: Encoder) -> Iterator[bytes]:
    """Yield the messages. Only a user can send images, so a tool's go into a user message."""
    images: list[bytes] = []
    bridge = _AFTER_RESULTS if encoder.quirks.assistant_follows_results else b""
    messages, last_role = encoder.request.messages, ""
    for message, encoded in zip(messages, encoder.each(messages, _records), strict=True):
        if last_role == "tool" and message.role != "tool" and (images or message.role == "user"):
            yield bridge
        last_role = message.role
        if images and message.role != "tool":
            is_joined = message.role == "user"
            yield _from_user(images + encoder.each([message] if is_joined else [], _parts))
            images = []
            if is_joined:
                continue
        yield encoded
        if message.role == "tool" and message.has_picture:
            images += encoder.each([message], _images)
    if images:
        yield bridge
        yield _from_user(images)


def _parts(encoder: Encoder, message: Message) -> list[Json]:
    return [
        {"type": "image_url", "image_url": {"url": part.url}}
        if isinstance(part, Image)
        else {"type": "text", "text": part}
        for part in message.parts
        if isinstance(part, Image) or part.strip()
    ]


def _records(encoder: Encoder, message: Message) -> list[Json]:
    fitted_id = short_call_id if encoder.quirks.short_call_ids else call_id
    record: Json = {"role": message.role, "content": message.text}
    # Only a part can be marked. A message keeps that form when the mark has moved on.
    may_be_marked = encoder.marks.mark and message.role != "assistant"
    if may_be_marked or (message.role == "user" and message.has_picture):
        parts = _parts(encoder, message)
        parts = [part for part in parts if message.role == "user" or part["type"] == "text"]
        record["content"] = encoder.marked(message, parts) or message.text
    if message.role == "tool":
        record["tool_call_id"] = fitted_id(message.tool_call_id)
    elif message.role == "assistant":
        native = encoder.native(message)
        native = native if isinstance(native, dict) else {}
        if encoder.quirks.wants_reasoning_back:
            record["reasoning_content"] = ""  # Even another model's turns need the field.
        record |= native.get("fields", {})
        extras = iter(native.get("calls", ()))
        if message.tool_calls:
            record["tool_calls"] = [
                {"id": fitted_id(call.id), "type": "function", "function": encoder.function(call)}
                | next(extras, {})
                for call in message.tool_calls
            ]
            if encoder.quirks.wants_signed_calls and "reasoning_details" not in record:
                record["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
    return [record]


def _images(encoder: Encoder, message: Message) -> list[Json]:
    return [part for part in _parts(encoder, message) if part["type"] == "image_url"]


def _from_user(content: list[bytes]) -> bytes:
    return with_list({"role": "user"}, "content", [_IMAGES_NOTE, *content])
