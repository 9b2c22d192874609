"""The one place where a tool's text is cut, on its way to a model.

A tool returns its data whole, with a `View` if a model should see it in a particular way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from workshop.tools.base import Context, Result, TextContext, ToolError, View
from workshop.util.files import sha256, too_long, write_atomically
from workshop.util.text import size, well_formed

MAX_LINES, MAX_BYTES = 2000, 50 * 1024
_MATCH_WIDTH = 500


@contextmanager
def errors_cut(context: TextContext) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        message = for_model(Result(str(error), view=error.view), context)
        if message == str(error):
            raise
        raise ToolError(message, **error.fields) from None


def delivered(result: Result, context: Context, *, has_acted: bool = False) -> Result:
    """Finish a call: a model gets its text cut, and a script gets all of it or an error."""
    if len(result.text.encode(errors="replace")) > context.text_bytes:
        raise too_large("the tool's result", context, "ask for less", has_acted=has_acted)
    shown = for_model(result, context)
    diff = result.diff and (result.diff if context.is_for_model else _part_of_diff(result.diff))
    if not context.wants_whole or result.structured is not None or shown == result.text:
        return replace(result, text=shown, diff=diff, view=None)
    return replace(result, shown=shown, diff=diff, view=None)


def too_large(what: str, context: Context, advice: str, *, has_acted: bool = False) -> ToolError:
    message = too_long(what, context.text_bytes, advice).message
    if has_acted:  # As after any lost reply, a resume must not repeat the effect by itself.
        return ToolError(f"the call was made, but {message}", unknown=True)
    return ToolError(message)


def for_model(result: Result, context: TextContext) -> str:
    """Return what fits of a result, and then its notes. A cut says how to get the rest."""
    kept, notes = cut(result, context)
    return "\n\n".join([kept.removesuffix("\n"), *notes]) if notes else kept


def cut(result: Result, context: TextContext) -> tuple[str, list[str]]:
    view = result.view or View()
    # Keys are hidden first, since a cut could leave half of one.
    text = context.secrets.hide(well_formed(result.text if view.text is None else view.text))
    if view.keeps_end:
        kept = tail(text)
    else:
        kept = head(text[: view.characters], view.lines or MAX_LINES)
        if not view.rest and len(kept) < MAX_BYTES // 8 and kept.count("\n") < MAX_LINES:
            kept = _start(text[: view.characters])  # A heading alone would be of no use.
    if kept == text and not view.is_partial:
        return text or view.if_empty, [*view.notes]
    how = view.rest(kept) if view.rest else _saved(text, kept, context)
    return kept, [f"[{how}.]", *view.notes]


def by_offset(first: int, total: int | str) -> Callable[[str], str]:
    """Make the `View.rest` of a text that starts at line `first` of a file."""

    def rest(kept: str) -> str:
        last = first + count_lines(kept) - 1
        if kept.endswith("\n"):
            return f"Lines {first}-{last} of {total}. Go on with offset={last + 1}"
        return (
            f"Line {first} is cut at {size(MAX_BYTES)}. For the rest of it use grep, or bash with "
            f"sed -n {first}p and cut -c. For any later lines, use offset={first + 1}"
        )

    return rest


def _saved(text: str, kept: str, context: TextContext) -> str:
    data = text.encode()
    # The name comes from the content, so that a reload shows a model the very same note.
    path = context.scratch / f"result-{sha256(data)[:12]}.txt"
    try:
        context.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, data, 0o600)
        offset = kept.count("\n") + 1
        where = f"All of it is in {path}; use read with offset={offset}, or grep"
    except OSError:
        where = "It is not saved"
    return f"Output is cut to the first {size(len(kept.encode()))} of {size(len(data))}. {where}"


def _part_of_diff(diff: str) -> str:
    """A script may rewrite megabytes, which nobody reads in a card."""
    kept = head(diff)
    return diff if kept == diff else kept.removesuffix("\n") + f"\n … ({size(len(diff))} in all)\n"


def head(text: str, lines: int = MAX_LINES) -> str:
    """Keep the first whole lines that fit, or the start of the first line if even that doesn't."""
    lines = min(lines, MAX_LINES)
    kept = _start(text)
    *whole, rest = kept.split("\n", lines)
    if len(whole) == lines or (whole and kept != text):
        return kept[: len(kept) - len(rest)]
    return kept


def _start(text: str) -> str:
    return text[:MAX_BYTES].encode()[:MAX_BYTES].decode(errors="ignore")


def tail(text: str) -> str:
    """Keep the last whole lines that fit, or the end of the last line if even that doesn't."""
    kept = text[-MAX_BYTES:].encode()[-MAX_BYTES:].decode(errors="ignore")
    rest, *whole = kept.removesuffix("\n").rsplit("\n", MAX_LINES)
    if len(whole) == MAX_LINES or (whole and kept != text):
        return kept[len(rest) + 1 :]
    return kept


def around(line: str, match: int) -> str:
    """Keep the part of a long line that holds a match."""
    start = max(0, min(match - _MATCH_WIDTH // 4, len(line) - _MATCH_WIDTH))
    end = start + _MATCH_WIDTH
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def count_lines(text: str) -> int:
    return text.count("\n") + (text[-1:] not in ("", "\n"))
