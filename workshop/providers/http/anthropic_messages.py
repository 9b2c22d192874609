"""Speaks Anthropic's Messages."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from workshop.config.values import Config
from workshop.providers.base import EFFORTS, Listener, ModelInfo, ModelRequest
from workshop.providers.caching import MarkField
from workshop.providers.encoding import Encoder, anthropic_block, call_id, closed
from workshop.providers.endpoints import Endpoint
from workshop.providers.http.adapter import VendorAdapter
from workshop.providers.prices import reported_cost, token_count
from workshop.providers.reply_builder import PartialCall, ReplyBuilder, extend, joined
from workshop.types.messages import Image, Json, Message, ToolCall, Usage
from workshop.util.text import to_json

_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_LONGEST_REPLY, _LONGEST_OF_OTHER_MODELS = 64000, 8192  # in tokens, unless the agent says
_STATED_LIMIT = r"max_tokens: \d+ > (\d+)|you requested exceeds? the model limit of (\d+)"


class MessagesReplyBuilder(ReplyBuilder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._layout: dict[int, Json] = {}
        self._open: dict[int, PartialCall] = {}
        self._counts: dict[str, int] = {}
        self._stop = "end_turn"

    def feed(self, event: Json) -> bool:
        match event.get("type"):
            case "message_start":
                self._update_usage(event["message"].get("usage"))
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "content_block_delta":
                self._delta(event["index"], event["delta"])
            case "message_delta":
                self._stop = event["delta"].get("stop_reason") or self._stop
                self._update_usage(event.get("usage"))
            case "message_stop":
                self.finish = self._stop
                return True
        return False

    def _start(self, index: int, block: Json) -> None:
        if block["type"] == "tool_use":
            whole = [self.count_bytes(to_json(block["input"]))] if block.get("input") else []
            self._open[index] = PartialCall(block.get("id") or "", block["name"], whole)
            self.calls.append(self._open[index])
            self._layout[index] = {"call": True, "fields": {}}
        elif block["type"] in ("thinking", "redacted_thinking"):
            self._layout[index] = {"fields": block}
            self.count_bytes(block.get("data", ""))
            self.thinking(block.get("thinking", ""))
        elif block["type"] == "text":
            self._delta(index, {"type": "text_delta", "text": block.get("text", "")})

    def _delta(self, index: int, delta: Json) -> None:
        match delta["type"].removesuffix("_delta"):
            case "text":
                slot = self._layout.setdefault(index, {"text": 0, "fields": {}})
                slot["text"] += len(delta["text"])
                self.text(delta["text"])
            case "input_json" if index in self._open:
                self.add_arguments(self._open[index], delta["partial_json"])
            case "thinking" | "signature" as name:
                extend(self._layout[index]["fields"], name, delta[name])
                if name == "thinking":
                    self.thinking(delta[name])
                else:
                    self.count_bytes(delta[name])

    def _update_usage(self, usage: Json | None) -> None:
        """Later counts replace earlier ones; the input comes in three parts."""
        counts = self._counts
        counts |= {
            name: count for name in usage or {} if (count := token_count(usage, name)) is not None
        }
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        self.usage = Usage(
            sum(counts.get(name, 0) for name in names) if names[0] in counts else None,
            counts.get("output_tokens"),
            counts.get("cache_read_input_tokens"),
            token_count(usage, "output_tokens_details", "thinking_tokens"),
            counts.get("cache_creation_input_tokens") or None,
            reported_cost(usage),
        )

    def native(self) -> list[Json] | None:
        def signed(slot: Json) -> bool:
            return bool(slot["fields"].get("signature") or slot["fields"].get("data"))

        slots = (slot | {"fields": joined(slot["fields"])} for slot in self._layout.values())
        layout = [slot for slot in slots if signed(slot) or not slot["fields"]]
        return layout if any(map(signed, layout)) else None


class Adapter(VendorAdapter):
    vendor = "anthropic"
    path = "/v1/messages"
    headers = VendorAdapter.headers | {"anthropic-version": "2026-10-21"}
    reply_builder = MessagesReplyBuilder
    optional_fields = ("output_config.format", "output_config.effort")

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        super().__init__(endpoint, config)
        self._stated_limits: dict[str, int] = {}  # on a reply's tokens, by model

    @property
    def base_url(self) -> str:
        return self.endpoint.url.removesuffix("/v1")

    def make_client(self) -> Any:
        import anthropic

        key, options = self.endpoint.key or "none", self.connection.sdk_options
        return anthropic.AsyncAnthropic(api_key=key, base_url=self.base_url, **options)

    def mark_field(self, model: str) -> MarkField:
        return "cache_control"

    async def fields(self, encoder: Encoder, listener: Listener) -> Json:
        request = encoder.request
        entry = await self.model_list.entry(request.model.name)
        max_tokens = request.max_tokens or self._longest_reply(request.model.name, entry)
        fields: Json = {"model": request.model.name, "stream": True, "max_tokens": max_tokens}
        mark = encoder.marks.mark
        if system := request.system.strip():
            fields["system"] = [anthropic_block(system) | mark] if mark else system
        if request.tools:
            # Without this, a long call is silence until all of it has been written.
            eager = {"eager_input_streaming": True} if self.quirks.streams_arguments else {}
            fields["tools"] = [encoder.tool(tool, "input_schema") | eager for tool in request.tools]
            fields["tools"][-1] |= mark  # Runs whose system prompts differ still share the tools.
        if thinking := _thinking(request, entry, max_tokens):
            fields["thinking"] = thinking
        if effort := _effort(request.model.effort, entry):
            fields["output_config"] = {"effort": effort}
        schema = request.schema and closed(request.schema)
        if schema and _supports(entry, "structured_outputs") is not False:
            shape = {"type": "json_schema", "schema": schema}
            fields.setdefault("output_config", {})["format"] = shape
        self.warnings.sampling(listener, request)
        return fields

    def _longest_reply(self, model: str, entry: Json) -> int:
        """Ask Claude for the most where no list gives its limit. A refusal then states it."""
        is_claude = self.endpoint.cloud or "claude" in model.lower()
        known = self._stated_limits.get(model) or token_count(entry, "max_tokens")
        usual = _LONGEST_REPLY if is_claude else _LONGEST_OF_OTHER_MODELS
        return min(known or usual, _LONGEST_REPLY)

    def adapt(self, complaint: str, fields: Json, encoder: Encoder) -> bool:
        stated = re.search(_STATED_LIMIT, complaint)
        limit = int(stated[1] or stated[2]) if stated else 0
        if encoder.request.max_tokens or not 0 < limit < fields["max_tokens"]:
            return False
        fields["max_tokens"] = self._stated_limits[fields["model"]] = limit
        return True

    def history(self, encoder: Encoder) -> Iterator[bytes]:
        conversation = [message for message in encoder.request.messages if message.role != "system"]
        encoded = iter(encoder.each(conversation, _blocks))
        for is_reply, turn in groupby([message.role == "assistant" for message in conversation]):
            blocks = b",".join(filter(None, [next(encoded) for _ in turn]))
            yield b'{"role":"%s","content":[%s]}' % (b"assistant" if is_reply else b"user", blocks)

    async def fetch_models(self) -> list[Json]:
        page = await self.get("/v1/models?limit=1000")
        return [model for model in page["data"] if model.get("lifecycle") != "retired"]

    def describe(self, name: str, entry: Json) -> ModelInfo:
        thinks = None
        if _supports(entry, "thinking") is False:
            thinks = "never"
        elif _supports(entry, "thinking"):
            off = (
                _supports(entry, "thinking", "types", kind)
                for kind in ("disabled", "between_tools")
            )
            thinks = "optional" if any(off) else "always"
        return replace(super().describe(name, entry), thinks=thinks)


def _supports(entry: Json, *path: str) -> bool | None:
    """Tell whether the model list grants a capability, or return None where it is silent."""
    node: Any = entry
    for name in ("capabilities", *path, "supported"):
        node = node.get(name) if isinstance(node, dict) else None
    return node if isinstance(node, bool) else None


def _thinking(request: ModelRequest, entry: Json, max_tokens: int) -> Json | None:
    def takes(kind: str) -> bool:
        return _supports(entry, "thinking", "types", kind) is not False

    effort = request.model.effort
    if request.thinking is False or effort == "none":
        return next(({"type": kind} for kind in ("disabled", "between_tools") if takes(kind)), None)
    if not (request.thinking or effort) and takes("disabled"):
        return None
    if takes("adaptive"):
        return {"type": "adaptive", "display": "summarized"}
    budget = min(_BUDGETS.get(effort or "medium", 32000), max_tokens * 3 // 4)
    if takes("enabled") and budget >= 1024:
        return {"type": "enabled", "budget_tokens": budget}
    return None


def _effort(wanted: str | None, entry: Json) -> str | None:
    """Return the model's level that is nearest to `wanted`."""
    if wanted is None or wanted == "none" or _supports(entry, "effort") is False:
        return None
    levels = [level for level in EFFORTS[2:] if _supports(entry, "effort", level)] or EFFORTS[2:]
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted)))


def _blocks(encoder: Encoder, message: Message) -> list[Json]:
    if message.role == "assistant":
        return [_output(encoder, piece) or block for piece, block in encoder.in_order(message)]
    content = [
        anthropic_block(part) for part in message.parts if isinstance(part, Image) or part.strip()
    ]
    if message.role != "tool":
        return encoder.marked(message, content)
    result: Json = {"type": "tool_result", "tool_use_id": call_id(message.tool_call_id)}
    return encoder.marked(message, [result | {"content": content} if content else result])


def _output(encoder: Encoder, piece: str | ToolCall | None) -> Json | None:
    if not isinstance(piece, ToolCall):
        return anthropic_block(piece) if piece else None
    name = encoder.wire_name(piece.name)
    return {"type": "tool_use", "id": call_id(piece.id), "name": name, "input": piece.arguments}
