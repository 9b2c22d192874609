"""Reads the counts of tokens and the cost that a server reports, which may be malformed."""

from typing import Any

from msgspec.structs import replace

from workshop.config.rules import is_dollars
from workshop.messages import Usage

MAX_TOKENS = 2**40


def token_count(counts: Any, *path: str) -> int | None:
    """Return the count at `path`, if the server gave one."""
    for name in path:
        counts = counts.get(name) if isinstance(counts, dict) else None
    return counts if type(counts) is int and 0 <= counts < MAX_TOKENS else None


def reported_cost(usage: Any) -> float | None:
    """Return the dollars that a gateway such as OpenRouter says it has charged."""
    cost = usage.get("cost") if isinstance(usage, dict) else None
    return float(cost) if cost is not None and is_dollars(cost) else None


def reconciled(usage: Usage, total: int | None) -> Usage:
    """Count the tokens that a server tells only in its total, as Gemini does its thinking."""
    prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
    if not total or total <= prompt + completion:
        return usage
    if not prompt:
        return replace(usage, prompt_tokens=total - completion)
    return replace(usage, completion_tokens=total - prompt)
