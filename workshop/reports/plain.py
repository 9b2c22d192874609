"""A story as plain text. What was said is indented, so it can't pass for a heading."""

from collections.abc import Iterator

from workshop.reports.story import Item, Story

_ONE_LINERS = ("call", "tool_result", "print", "log", "warning")


def lines(story: Story) -> Iterator[str]:
    yield from header(story)
    for item in story.items:
        if item.kind not in ("tool_result", "diff"):
            yield ""
        yield from _item(item)


def header(story: Story) -> Iterator[str]:
    width = max(map(len, story.facts))
    for name, value in story.facts.items():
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
