"""Draws Markdown that is still arriving.

Lines whose look can no longer change are drawn once and forgotten, so the work for each frame
is bounded.
"""

import re

from workshop.frontends.terminal.highlight import settled_lines
from workshop.frontends.terminal.markdown import code_lines, render
from workshop.frontends.terminal.theme import Row
from workshop.reports.blocks import BlockSplitter, span
from workshop.text import printable

_MOST_HELD = 1500  # characters of one unfinished block; past this, a part of it is final
_MOST_HELD_TABLE = 8000  # more, since each part of a table gets its own column widths
_MOST_HELD_CODE_LINES = 10
_CODE = ("fence", "code_block")


class MarkdownStream:
    def __init__(self, *, faint: bool = False) -> None:
        self._faint = faint
        self._splitter = BlockSplitter()
        self._pending = ""

    @property
    def _context(self) -> list[str]:
        """The lines that are drawn already, and give the pending ones their meaning."""
        return self._splitter.context

    def feed(self, text: str, width: int) -> list[Row]:
        """Take more text, and return the rows that are final now."""
        self._pending += printable(text)
        if len(self._pending) - self._pending.rfind("\n") > _MOST_HELD:
            return self._release(self._break_last_line(width), width)
        if "\n" in text or len(self._pending) > _MOST_HELD:
            return self._release(self._settled(), width)
        return []

    def tail(self, width: int) -> list[Row]:
        """Return the rows that follow the final ones, as they look for now."""
        return self._render(self._pending, width) if self._pending.strip() else []

    def _render(self, text: str, width: int) -> list[Row]:
        source = "\n".join([*self._context, text])
        return render(source, width, len(self._context), faint=self._faint)

    def _settled(self) -> int:
        """Count the pending lines that can be drawn for the last time."""
        whole = self._pending.split("\n")[:-1]
        if not whole:
            return 0
        split = self._splitter.peek(whole)
        block, start = split.block, split.start
        held = sum(len(line) + 1 for line in whole[split.before_block :])
        if block.type in _CODE and len(code := code_lines(block, start)) > _MOST_HELD_CODE_LINES:
            code_start = max(span(block)[0] + (block.type == "fence") - start, 0)
            if settled := settled_lines("\n".join(code) + "\n", block.info):
                return code_start + settled
        if held > (_MOST_HELD_TABLE if block.type == "table" else _MOST_HELD):
            return len(whole)
        return split.final

    def _release(self, count: int, width: int) -> list[Row]:
        if not count:
            return []
        *lines, rest = self._pending.split("\n", count)
        rows = self._render("\n".join(lines) + "\n", width)
        self._splitter.advance(lines)
        self._pending = rest
        return rows

    def _break_last_line(self, width: int) -> int:
        """Break an endless line, if possible where it wraps, and count the lines before that."""
        *whole, line = self._pending.split("\n")
        in_code = self._splitter.peek([*whole, line]).block.type in _CODE
        rows = self._render(self._pending, width)
        last_row = printable("".join(rows[-1:])).lstrip(" │").rstrip()
        at = line.rfind(last_row)
        if not last_row or at < len(line) - 2 * width:
            at = max(line.rfind(" ", -width) + 1, 0) or len(line) - 1
        # The margin keeps the rest in its block, and stops it from opening a new one.
        margin = re.split(r"[^ >]", line[:40], maxsplit=1)[0] + ("" if in_code else " " * 8)
        self._pending = "\n".join([*whole, line[:at], margin + line[at:]])
        return len(whole) + 1
