"""Draws Markdown as rows of the screen."""

import io
from collections.abc import Iterable
from typing import Any

from markdown_it.tree import SyntaxTreeNode as Node
from msgspec import Struct
from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from workshop.frontends.terminal.highlight import highlight
from workshop.frontends.terminal.theme import ACCENT, GREY, TEAL, Row, paint
from workshop.reports.blocks import parse, parser, span
from workshop.reports.dunders import keep_dunders

_INLINE = parser(8).use(keep_dunders)  # a run of brackets costs its length times the depth
_CONSOLE = Console(file=io.StringIO(), markup=False, emoji=False, highlight=False, width=80)
_EMPHASIS = {"strong": "bold", "em": "italic", "s": "strike", "link": f"underline color({ACCENT})"}
_NARROWEST = 8


def render(source: str, width: int, start: int = 0, *, faint: bool = False) -> list[Row]:
    """Draw `source` from its line `start` on. Earlier lines only give the context."""
    return _Page(source.split("\n"), start, faint).blocks(parse(source), width)


class _Page(Struct):
    lines: list[str]
    start: int
    faint: bool

    def blocks(self, parent: Node, width: int) -> list[Row]:
        rows: list[Row] = []
        for number, node in enumerate(parent.children):
            first, end = span(node)
            if end <= self.start:
                continue
            spaced = parent.is_root or not self.lines[first - 1].strip(" >")
            if number and first >= self.start and spaced:
                rows.append("")
            rows += self.block(node, max(width, _NARROWEST))
        return rows

    def block(self, node: Node, width: int) -> list[Row]:
        first = span(node)[0]
        match node.type:
            case "paragraph":
                lines = node.children[0].content.split("\n")[max(self.start - first, 0) :]
                return self.wrap(_inline("\n".join(lines).lstrip()), width)
            case "heading":
                style = f"bold color({ACCENT})" if node.tag in ("h1", "h2") else "bold"
                return self.wrap(_inline(node.children[0].content, style), width)
            case "fence" | "code_block":
                return self.code(node, width)
            case "blockquote":
                return [paint("│ ", GREY) + row for row in self.blocks(node, width - 2)]
            case "list_item":
                return self.item(node, width)
            case "table":
                return self.table(node, width)
            case "hr":
                return [paint("─" * min(width, 40), GREY)]
        return self.blocks(node, width)

    def item(self, node: Node, width: int) -> list[Row]:
        mark = f"{node.info}. " if node.info else "• "
        rows = self.blocks(node, width - len(mark))
        indented = [row and " " * len(mark) + row for row in rows]
        if span(node)[0] < self.start:
            return indented
        return [paint(mark, GREY if self.faint else ACCENT) + "".join(rows[:1]), *indented[1:]]

    def code(self, node: Node, width: int) -> list[Row]:
        code = "".join(f"{line}\n" for line in code_lines(node, self.start)).expandtabs(4)
        rows = []
        for line in highlight(code, node.info).split("\n") if code else ():
            folds, offset = [], 0
            for piece in chop_cells(line.plain, width - 2)[:-1]:
                folds.append(offset := offset + len(piece))
            for number, part in enumerate(line.divide(folds)):
                margin = paint("↪ ", GREY) if number else "  "
                rows.append(margin + self.row(part.render(_CONSOLE)))
        return rows

    def table(self, node: Node, width: int) -> list[Row]:
        head, *body = [row for part in node.children for row in part.children]
        body = [row for row in body if span(row)[0] >= self.start]
        continued = span(node)[0] < self.start
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.border_style = f"color({GREY})"
        for cell in head.children:
            align: Any = str(cell.attrs.get("style", "left")).removeprefix("text-align:")
            table.add_column(_inline(cell.children[0].content), justify=align, overflow="fold")
        for row in body:
            table.add_row(*(_inline(cell.children[0].content) for cell in row.children))
        if width < len(head.children) * _NARROWEST:
            natural = max(cell_len(self.lines[span(row)[0]]) for row in (head, *body))
            if natural > width:
                return self.records(head, body or [head], width)
        lines = _CONSOLE.render_lines(table, _CONSOLE.options.update_width(width), pad=False)
        rows = [self.row(line).rstrip() for line in lines]
        return ["", *rows] if continued else rows

    def records(self, head: Node, body: list[Node], width: int) -> list[Row]:
        """Draw a table that has too many columns for the window, with a line for each cell."""
        rows = []
        for row in body:
            rows.append("")
            for name, cell in zip(head.children, row.children, strict=True):
                label = _inline(name.children[0].content, "bold")
                value = _inline(cell.children[0].content)
                rows += self.wrap(Text.assemble(label, ": ", value), width)
        return rows[1:]

    def wrap(self, text: Text, width: int) -> list[Row]:
        lines = text.wrap(_CONSOLE, width, overflow="fold", tab_size=4)
        for line in lines:
            line.rstrip()
        return [self.row(line.render(_CONSOLE)) for line in lines]

    def row(self, segments: Iterable[Segment]) -> Row:
        return "".join(self.painted(text, style or Style.null()) for text, style, _ in segments)

    def painted(self, text: str, style: Style) -> Row:
        if self.faint:
            return paint(text, GREY, italic=True)
        return paint(
            text,
            style.color.number if style.color else None,
            bold=bool(style.bold),
            italic=bool(style.italic),
            underline=bool(style.underline),
            strike=bool(style.strike),
        )


def code_lines(node: Node, start: int) -> list[str]:
    """Return the lines of a code block that stand on line `start` of the source or later."""
    lines = node.content.removesuffix("\n").split("\n") if node.content else []
    return lines[max(start - span(node)[0] - (node.type == "fence"), 0) :]


def _inline(source: str, style: str = "") -> Text:
    text = Text()
    opened: list[tuple[int, str]] = []  # where each open span began, and its address
    for token in _INLINE.parseInline(source)[0].children or ():
        if token.nesting > 0:
            opened.append((len(text), str(token.attrs.get("href", ""))))
        elif token.nesting < 0:
            began, address = opened.pop()
            text.stylize(_EMPHASIS[token.type.removesuffix("_close")], began)
            if address and address.removeprefix("mailto:") != text.plain[began:]:
                text.append(f" ({address})", f"color({GREY})")
        elif token.type == "code_inline":
            text.append(token.content, f"color({TEAL})")
        elif token.type == "image":
            text.append(f"[image: {token.content}] ({token.attrs['src']})", f"color({GREY})")
        else:
            text.append("\n" if token.type.endswith("break") else token.content)
    text.stylize_before(style)
    return text
