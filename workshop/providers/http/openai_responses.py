"""Speaks OpenAI's Responses. Nothing is stored on the server, so every round replays its items."""

import re
from typing import Any

from workshop.providers import faults
from workshop.providers.base import Listener
from workshop.providers.caching import GPT_WITHOUT_MARKS, MarkField, cache_key
from workshop.providers.encoding import Encoder, call_id, for_openai
from workshop.providers.http.adapter import VendorAdapter
from workshop.providers.prices import openai_usage
from workshop.providers.reply_builder import PartialCall, ReplyBuilder
from workshop.types.messages import Image, Json, Message, ToolCall
from workshop.util.text import to_json


class ResponsesReplyBuilder(ReplyBuilder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._layout: list[Json] = []
        self._streamed = False  # The text of the current item has come in deltas.
        self._refused = False
        self._arriving = PartialCall()

    def feed(self, event: Json) -> bool:
        match event.get("type", "").removeprefix("response."):
            case "output_text.delta" | "refusal.delta" as kind:
                self._streamed = True
                self._refused |= kind == "refusal.delta"
                self.text(event["delta"])
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                self.thinking(event["delta"])
            case "reasoning_summary_part.added" if event.get("summary_index"):
                self.thinking("\n\n")
            case "output_item.added":
                self._arriving = PartialCall(name=(event.get("item") or {}).get("name") or "")
            case "function_call_arguments.delta":  # The call is taken from its finished item.
                self.add_arguments(self._arriving, event["delta"])
            case "output_item.done":
                self._item(event["item"])
            case "failed":
                raise faults.from_event(event["response"].get("error") or "the response failed")
            case "completed" | "incomplete" as kind:
                self._end(event["response"], kind == "completed")
                return True
        return False

    def _item(self, item: Json) -> None:
        fields = {name: item[name] for name in ("id", "phase") if item.get(name)}
        if item["type"] == "message":
            text = "".join(
                part.get("text") or part.get("refusal") or "" for part in item["content"]
            )
            if not self._streamed:
                self.text(text)
            self._streamed = False
            self._layout.append({"text": len(text), "fields": fields})
        elif item["type"] == "function_call":
            self.calls.append(
                PartialCall(item.get("call_id") or "", item["name"], [item["arguments"]])
            )
            self._layout.append({"call": True, "fields": fields})
        elif item.get("encrypted_content"):
            self.count_bytes(to_json(item))
            self._layout.append({"fields": item})

    def _end(self, response: Json, complete: bool) -> None:
        self.usage = openai_usage(response.get("usage"), "input", "output")
        reason = (response.get("incomplete_details") or {}).get("reason")
        limit = self._encoder.request.max_tokens  # llama.cpp calls a reply at the limit complete.
        if self._refused:
            self.finish = "refusal"
        elif not complete:
            self.finish = reason or "length"
        elif limit and (self.usage.completion_tokens or 0) >= limit:
            self.finish = "length"
        else:
            self.finish = "stop"

    def native(self) -> list[Json] | None:
        needed = any(slot["fields"].keys() - {"id"} for slot in self._layout)
        return self._layout if needed else None


class Adapter(VendorAdapter):
    vendor = "openai"
    path, history_field = "/responses", "input"
    reply_builder = ResponsesReplyBuilder
    optional_fields = (
        *("reasoning.summary", "reasoning.effort", "text.format"),
        *("temperature", "top_p", "prompt_cache_key", "include"),
    )

    def make_client(self) -> Any:
        import openai

        key, options = self.endpoint.key or "none", self.connection.sdk_options
        return openai.AsyncOpenAI(api_key=key, base_url=self.base_url, **options)

    def mark_field(self, model: str) -> MarkField | None:
        """A deployment may have any name, so only the models known to refuse marks get none."""
        return None if re.search(GPT_WITHOUT_MARKS, model) else "prompt_cache_breakpoint"

    async def fields(self, encoder: Encoder, listener: Listener) -> Json:
        request = encoder.request
        fields: Json = {"model": request.model.name, "stream": True, "store": False}
        fields["include"] = ["reasoning.encrypted_content"]
        if request.tools:
            flat = {"type": "function", "strict": False}
            fields["tools"] = [flat | encoder.tool(tool) for tool in request.tools]
        if request.schema is not None and (named := for_openai(request.schema)):
            fields["text"] = {"format": {"type": "json_schema", **named}}
        if request.thinking is False or request.model.effort == "none":
            fields["reasoning"] = {"effort": "none"}
        elif request.thinking or request.model.effort:
            fields["reasoning"] = {"effort": request.model.effort or "medium", "summary": "auto"}
        fields |= self.warnings.sampling(listener, request, "temperature", "top_p")
        if request.max_tokens:
            fields["max_output_tokens"] = request.max_tokens
        fields["prompt_cache_key"] = cache_key(request)
        return fields

    def history(self, encoder: Encoder) -> list[bytes]:
        return encoder.each(encoder.request.messages, _items)

    async def fetch_models(self) -> list[Json]:
        return list((await self.get("/models"))["data"])


def _items(encoder: Encoder, message: Message) -> list[Json]:
    if message.role == "assistant":
        return [_output(encoder, piece, fields) for piece, fields in encoder.in_order(message)]
    content: str | list[Json] = message.text
    # Only a part can be marked. A message keeps that form when the mark has moved on.
    if message.has_picture or (encoder.marks.mark and message.role != "tool"):
        content = [
            {"type": "input_image", "image_url": part.url, "detail": "auto"}
            if isinstance(part, Image)
            else {"type": "input_text", "text": part}
            for part in message.parts
        ]
        content = encoder.marked(message, content)
    if message.role == "tool":
        answered = call_id(message.tool_call_id)
        return [{"type": "function_call_output", "call_id": answered, "output": content}]
    return [{"type": "message", "role": message.role, "content": content}]


def _output(encoder: Encoder, piece: str | ToolCall | None, fields: Json) -> Json:
    if isinstance(piece, str):
        message = {"type": "message", "role": "assistant"}
        if "id" not in fields:  # Only an item that the server made may have the form of output.
            return message | {"content": piece} | fields
        content = [{"type": "output_text", "text": piece, "annotations": []}]
        return message | {"content": content, "status": "completed"} | fields
    if isinstance(piece, ToolCall):
        call = {"type": "function_call", "call_id": call_id(piece.id), "status": "completed"}
        return call | encoder.function(piece) | fields
    return fields
