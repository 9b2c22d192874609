"""Workshop's values under the names, and in the shapes, of the GenAI semantic conventions."""

from typing import Any

from workshop import events
from workshop.messages import Json, without_none
from workshop.providers.base import split_effort
from workshop.spending import Spending

# Any other provider goes by its name in the settings.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
}


def provider_and_model(full_name: str) -> tuple[str, str]:
    provider, _, model = split_effort(full_name)[0].partition("/")
    return _PROVIDERS.get(provider, provider), model


def spent_on(metrics: Json) -> Spending:
    usage = metrics.get("usage", {})
    names = ("total_tokens", "prompt_tokens", "completion_tokens", "cached_tokens")
    total, sent, received, cached = (usage.get(name, 0) for name in names)
    return Spending(total, sent, received, cached, usage.get("cost"))


def of_spending(spent: Spending) -> Json:
    """Return the known usage as attributes. The conventions lack cost, so it has the usual name."""
    is_counted = bool(spent.input_tokens or spent.output_tokens)
    return without_none(
        **{
            "gen_ai.usage.input_tokens": spent.input_tokens if is_counted else None,
            "gen_ai.usage.output_tokens": spent.output_tokens if is_counted else None,
            "gen_ai.usage.cache_read.input_tokens": spent.cached_tokens or None,
            "gen_ai.usage.cost": spent.cost,
            "workshop.cost_is_partial": spent.cost_is_partial or None,
        }
    )


def of_reply(reply: events.AssistantReply | events.AssistantToolCalls) -> Json:
    usage, first = reply.metrics.get("usage", {}), reply.metrics.get("client", {}).get("ttft_ms")
    return of_spending(spent_on(reply.metrics)) | without_none(
        **{
            "gen_ai.usage.cache_creation.input_tokens": usage.get("cache_write_tokens"),
            "gen_ai.usage.reasoning.output_tokens": usage.get("reasoning_tokens"),
            "gen_ai.response.time_to_first_chunk": None if first is None else first / 1000,
            "gen_ai.response.finish_reasons": [_finish_reason(reply)],
        }
    )


def text_message(role: str, text: str, **more: str) -> Json:
    return {"role": role, "parts": [_text(text)], **more}


def input_message(record: Json) -> Json:
    """Convert a member of one of Lua's message lists."""
    role, content = record.get("role"), record.get("content") or ""
    if role == "tool":
        call = record.get("tool_call_id")
        parts = [{"type": "tool_call_response", "id": call, "response": content}]
    elif isinstance(content, str):
        parts = [_text(content)] if content else []
    else:  # A picture's data would swamp the span.
        parts = [_text(part.get("text", "[image]")) for part in content]
    return {"role": role, "parts": [*parts, *map(_tool_call, record.get("tool_calls") or ())]}


def output_message(reply: events.AssistantReply | events.AssistantToolCalls, thought: str) -> Json:
    parts = [{"type": "reasoning", "content": thought}] if thought else []
    if reply.text:
        parts.append(_text(reply.text))
    if isinstance(reply, events.AssistantToolCalls):
        parts += map(_tool_call, reply.calls)
    return {"role": "assistant", "parts": parts, "finish_reason": _finish_reason(reply)}


def _finish_reason(reply: events.AssistantReply | events.AssistantToolCalls) -> str:
    return reply.finish_reason if isinstance(reply, events.AssistantReply) else "tool_call"


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _tool_call(call: Json) -> Json:
    arguments = call.get("arguments", {})
    return {"type": "tool_call", "id": call["id"], "name": call["name"], "arguments": arguments}
