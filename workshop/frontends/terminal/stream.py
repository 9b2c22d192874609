"""Markdown that is still arriving.

Lines whose look can no longer change are drawn once and forgotten, so the work for each frame
is bounded. All that stays of them is the context that the next lines need, such as the line
that opened a code block or a list item.
"""

import re

from markdown_it.tree import SyntaxTreeNode as Node

from workshop.frontends.terminal.highlight import settled_lines
from workshop.frontends.terminal.markdown import code_lines, parse, render, span
from workshop.frontends.terminal.theme import Row
from workshop.text import printable

_HELD = 1500  # characters of one unfinished block; past this, a part of it is let go
_HELD_TABLE = 8000  # more, since each part of a table gets its own column widths
_HELD_CODE_LINES = 10
_CONTAINERS = ("root", "blockquote", "bullet_list", "ordered_list", "list_item")
_CODE = ("fence", "code_block")


class MarkdownStream:
    def __init__(self, *, faint: bool = False) -> None:
        self._faint = faint
        self._context: list[str] = []  # lines that are drawn already
        self._pending = ""

    def feed(self, text: str, width: int) -> list[Row]:
        """Take more text, and return the rows that are final now."""
        self._pending += printable(text)
        if len(self._pending) - self._pending.rfind("\n") > _HELD:
            return self._release(self._break_last_line(width), width)
        if "\n" in text or len(self._pending) > _HELD:
            return self._release(self._settled(), width)
        return []

    def tail(self, width: int) -> list[Row]:
        """The rows that follow the final ones, as they look for now."""
        return self._render(self._pending, width) if self._pending.strip() else []

    def _render(self, text: str, width: int) -> list[Row]:
        source = "\n".join([*self._context, text])
        return render(source, width, len(self._context), faint=self._faint)

    def _settled(self) -> int:
        """How many of the pending lines are final."""
        whole = self._pending.split("\n")[:-1]
        if not whole:
            return 0
        start = len(self._context)
        block = _last_blocks([*self._context, *whole])[-1]
        first, end = (max(line - start, 0) for line in span(block))
        held = sum(len(line) + 1 for line in whole[first:])
        if block.type in _CODE and len(code := code_lines(block, start)) > _HELD_CODE_LINES:
            code_start = max(span(block)[0] + (block.type == "fence") - start, 0)
            if settled := settled_lines("\n".join(code) + "\n", block.info):
                return code_start + settled
        if held > (_HELD_TABLE if block.type == "table" else _HELD):
            return len(whole)
        return end if end < len(whole) else first

    def _release(self, count: int, width: int) -> list[Row]:
        if not count:
            return []
        *lines, rest = self._pending.split("\n", count)
        rows = self._render("\n".join(lines) + "\n", width)
        self._context, self._pending = _context([*self._context, *lines]), rest
        return rows

    def _break_last_line(self, width: int) -> int:
        """Break an endless line, if possible where it wraps. Returns the lines before the break."""
        *whole, line = self._pending.split("\n")
        in_code = _last_blocks([*self._context, *whole, line])[-1].type in _CODE
        rows = self._render(self._pending, width)
        last_row = printable("".join(rows[-1:])).lstrip(" │").rstrip()
        at = line.rfind(last_row)
        if not last_row or at < len(line) - 2 * width:
            at = max(line.rfind(" ", -width) + 1, 0) or len(line) - 1
        # The margin keeps the rest in its block, and stops it from opening a new one.
        margin = re.split(r"[^ >]", line[:40], maxsplit=1)[0] + ("" if in_code else " " * 8)
        self._pending = "\n".join([*whole, line[:at], margin + line[at:]])
        return len(whole) + 1


def _last_blocks(lines: list[str]) -> list[Node]:
    """The last block of the text, after all the blocks that hold it."""
    path = [parse("\n".join(lines) + "\n")]
    while path[-1].type in _CONTAINERS and path[-1].children:
        path.append(path[-1].children[-1])
    return path


def _context(lines: list[str]) -> list[str]:
    """A few of `lines`, after which any further line means what it would after them all."""
    path = _last_blocks(lines)[1:]
    if not path:
        return []
    first, end = span(path[-1])
    kept = {span(block)[0] for block in path if not block.type.endswith("_list")}
    kept |= {end - 1, min(end, len(lines) - 1), len(lines) - 1}
    if path[-1].type == "table":
        kept.add(first + 1)
    # What shared an item's first line is over, and must not swallow the lines that are kept.
    for block in path:
        if block.type == "list_item" and len(block.children) > 1:
            kept |= {span(block.children[0])[1] - 1, span(block.children[-1])[0] - 1}
    return [lines[number][:_HELD] for number in sorted(kept)]
