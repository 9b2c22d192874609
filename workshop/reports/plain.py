"""Writes a timeline as plain text. What was said is indented, so it can't pass for a heading."""

from collections.abc import Iterator

from workshop.reports.timeline import Item, Timeline

_ONE_LINERS = ("call", "tool_result", "print", "log", "warning")


def lines(timeline: Timeline) -> Iterator[str]:
    yield from header(timeline)
    for item in timeline.items:
        if item.kind not in ("tool_result", "diff"):
            yield ""
        yield from _item(item)


def header(timeline: Timeline) -> Iterator[str]:
    width = max(map(len, timeline.facts))
    for name, value in timeline.facts.items():
        yield f"{name:<{width}}  {value}"


def indented(text: str) -> str:
    return "\n".join(f"    {line}" if line else "" for line in text.split("\n"))


def _item(item: Item) -> Iterator[str]:
    head = item.title + item.aside
    if item.kind in ("section", "notice"):
        yield f"== {head} ==" if item.kind == "section" else f"-- {head}"
    elif not item.text:
        yield head
    elif item.kind in _ONE_LINERS and "\n" not in item.text:
        yield f"{head}: {item.text}"
    else:
        yield f"{head}:"
        yield indented(item.text)
