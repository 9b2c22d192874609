"""Writes times and counts as people say them."""

from datetime import UTC, datetime

from workshop.messages import Json
from workshop.spending import Spending, dollars


def iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def age(seconds: float) -> str:
    for unit, scale in (("y", 365 * 86400), ("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= scale:
            return f"{seconds // scale:.0f}{unit}"
    return f"{max(seconds, 0) // 1:.0f}s"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def token_counts(spent: Spending) -> str:
    """Split a run's tokens into input and output, if any server has told them apart."""
    if not (spent.input_tokens or spent.output_tokens):
        return ""
    cached = f" ({spent.cached_tokens:,} cached)" if spent.cached_tokens else ""
    return f"{spent.input_tokens:,} in{cached}, {spent.output_tokens:,} out"


def run_cost(spent: Spending) -> str:
    is_partial = spent.cost_is_partial and spent.cost is not None
    return spent.cost_text + (" (some rounds have no known cost)" if is_partial else "")


def cost(metrics: Json) -> list[str]:
    """Describe the tokens, dollars and time of a round, as far as they are known."""
    usage, said = metrics.get("usage", {}), []
    if "prompt_tokens" in usage:
        cached = f" ({usage['cached_tokens']:,} cached)" if usage.get("cached_tokens") else ""
        said.append(f"{usage['prompt_tokens']:,} in{cached}")
    if "completion_tokens" in usage:
        said.append(f"{usage['completion_tokens']:,} out")
    if "cost" in usage:
        said.append(dollars(usage["cost"]))
    if (ms := metrics.get("client", {}).get("e2e_ms")) is not None:
        said.append(f"{ms} ms" if ms < 1000 else f"{ms / 1000:.1f} s")
    return said
