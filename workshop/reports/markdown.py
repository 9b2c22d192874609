"""Writes a timeline as Markdown in which nothing that was said can run, load or leave its block."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt

from workshop.messages import Json
from workshop.reports.markup import is_safe_link
from workshop.reports.phrases import fenced
from workshop.reports.timeline import Item, Timeline


class _PermissiveParser(MarkdownIt):
    """Reads as the least careful viewer would."""

    def validateLink(self, url: str) -> bool:
        return True


# A table's bars can split a code span, so viewers with and without tables see different markup.
_VIEWERS = (_PermissiveParser(), _PermissiveParser().enable("table"))


def lines(timeline: Timeline) -> Iterator[str]:
    yield f"# {_literal(timeline.title)}\n"
    for name, value in timeline.facts.items():
        yield f"- **{name}:** {_literal(value)}"
    for item in timeline.items:
        yield f"\n{_heading(item)}"
        if item.text:
            yield f"\n{_prose(item.text) if item.is_prose else fenced(item.text, item.language)}"


def _heading(item: Item) -> str:
    if item.kind == "section":
        return f"## {_literal(item.label)}"
    label, notes = _literal(item.title), _literal(item.aside)
    return f"*{label}*{notes}" if item.kind == "notice" else f"**{label}**{notes}"


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~#|$]", r"\\\g<0>", text)


def _prose(text: str) -> str:
    """Quote the text, since a quotation ends whatever is left open in it."""
    quoted = "\n".join(f"> {line}" if line else ">" for line in text.split("\n"))
    return quoted if all(_is_inert(quoted, viewer) for viewer in _VIEWERS) else fenced(text)


def _is_inert(text: str, viewer: MarkdownIt) -> bool:
    found: Json = {}
    for block in viewer.parse(text, found):
        if block.level >= viewer.options["maxNesting"] - 2:  # what lies deeper was not read
            return False
        for token in (block, *(block.children or ())):
            if token.type in ("html_block", "html_inline", "image"):
                return False
            if token.type == "link_open" and not is_safe_link(str(token.attrs["href"])):
                return False
    return not found.get("references")  # a definition would reach into other messages
