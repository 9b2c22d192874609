"""Words the times, counts and notices that several reports and front ends have in common."""

import re
from datetime import UTC, datetime

from workshop.types.messages import Json
from workshop.types.spending import Spending, dollars

# The first of these arguments that a tool call has says what the call is about.
SUBJECT_ARGUMENTS = ("command", "pattern", "query", "url", "path")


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
    return rough_duration(seconds)


def rough_duration(seconds: float) -> str:
    """Write a duration in its two largest units, as in "3m 05s"."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def short_count(count: int) -> str:
    """Shorten a number of tokens, as in 12.5k."""
    for unit, scale in (("M", 10**6), ("k", 10**3)):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{unit}"
    return str(count)


def token_counts(spent: Spending) -> str:
    """Split a run's tokens into input and output, if any server has told them apart."""
    if not (spent.input_tokens or spent.output_tokens):
        return ""
    cached = f" ({spent.cached_tokens:,} cached)" if spent.cached_tokens else ""
    return f"{spent.input_tokens:,} in{cached}, {spent.output_tokens:,} out"


def run_cost(spent: Spending) -> str:
    is_partial = spent.cost_is_partial and spent.cost is not None
    return spent.cost_text + (" (some rounds have no known cost)" if is_partial else "")


def round_figures(metrics: Json) -> list[str]:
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
        said.append(duration(ms / 1000))
    return said


def sign_in_notice(server: str, address: str) -> str:
    return f"To sign in to {server}, continue in your browser, or open:\n{address}"


def diff_lines(diff: str) -> list[str]:
    """Return the lines of one file's diff, without the two that name the file."""
    lines = diff.rstrip("\n").split("\n")
    has_header = len(lines) > 2 and lines[0].startswith("--- ") and lines[1].startswith("+++ ")
    return lines[2:] if has_header else lines


def fenced(text: str, language: str = "") -> str:
    """Put `text` in a Markdown fence that nothing in it can close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text}\n{fence}"
