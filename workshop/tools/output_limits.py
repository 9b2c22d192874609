"""Limits how much of a tool's output the model gets."""

MAX_LINES, MAX_BYTES = 2000, 50 * 1024


def head(text: str, lines: int = MAX_LINES) -> str:
    """Keep the first whole lines that fit, or the start of the first line if even that doesn't."""
    kept = text[:MAX_BYTES].encode()[:MAX_BYTES].decode(errors="ignore")
    *whole, rest = kept.split("\n", lines)
    if len(whole) == lines or (whole and kept != text):
        return kept[: len(kept) - len(rest)]
    return kept


def tail(text: str) -> str:
    """Keep the last whole lines that fit, or the end of the last line if even that doesn't."""
    kept = text[-MAX_BYTES:].encode()[-MAX_BYTES:].decode(errors="ignore")
    rest, *whole = kept.removesuffix("\n").rsplit("\n", MAX_LINES)
    if len(whole) == MAX_LINES or (whole and kept != text):
        return kept[len(rest) + 1 :]
    return kept


def count_lines(text: str) -> int:
    return text.count("\n") + (text[-1:] not in ("", "\n"))
