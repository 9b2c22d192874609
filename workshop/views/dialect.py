r"""The Markdown in which a model's text is read, and which of its lines are final as it arrives.

CommonMark takes `6*7*2` for italics and `\.` for a dot. Here a character is markup only where it
can hardly be anything else, and the rest is shown as written: HTML, entities, backslashes, maths
and link definitions. Each rule looks a bounded way ahead, so time grows in step with the text.
"""

import re
from collections.abc import Callable
from itertools import zip_longest

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Delimiter
from markdown_it.tree import SyntaxTreeNode as Node
from msgspec import Struct

_BlockRule = Callable[[StateBlock, int, int, bool], bool]

_DEEPEST = 40  # markdown-it drops what is nested past its limit, so deeper markers stay text
_ANY_BLOCK = ["paragraph", "blockquote", "list"]

# Lines that start like a block, and are something else.
_NOT_QUOTE = re.compile(r">\S|> +[-$€£]?\d(?!\d*[.)] )")  # >= 3, >>> f(), > 90%
_NOT_ITEM = re.compile(r"\S+\s*$|\d{4}|\* [\W\d]+$")  # a lone 42., a year, * 3
_NOT_HEADING = re.compile(r"#+\s*$|# [a-z]+ |(#+) .* (?!\1$)#+$")  # a comment, "# of rows"
_TITLE = re.compile(r"[^\W\d_]{2}[^=+*/^]*")
_UNDERLINE = re.compile(r"={3,}|-{3,}")

_DISPLAY_MATHS = re.compile(r"\$\$|\\\[|\\begin(\{[\w*]+\})")
_MATHS = (
    r"\$\$[^$`]{1,500}\$\$|\\\([^`\n]{1,300}?\\\)|\\\[[^`]{1,500}?\\\]"
    r"|\$(?![\s*]|\d[\d,.]*[*_~]{2})[^$`\n]{1,300}(?<![\s*(])\$(?!\w)"  # not two prices
)
_CODE = r"(?<!`)(?P<ticks>`{1,8})(?!`).{1,1000}?(?<!`)(?P=ticks)(?!`)"

_DIVIDER = re.compile(r":?-+:?")
_ALIGNS = {(True, True): "center", (False, True): "right"}
_BAR = re.compile(r"\\\||(?P<bar>\|)")
_BAR_OUTSIDE_CODE = re.compile(rf"{_CODE}|{_MATHS}|{_BAR.pattern}")
_BREAK = re.compile(rf"{_CODE}|(?P<br>(?<!^)<(?i:br) ?/?>) *")

_LITERAL = re.compile(
    rf"{_MATHS}|\\[`\[]"
    r"|__(?:[a-z][a-z\d_]{0,40}|[A-Z][A-Z\d_]{0,40})__|_[^\W_]{1,40}_\w{1,40}"  # names in code
    r"|\*\*/(?:[\w.-]{1,40}/){0,8}\*+|\*\.\*(?!\*)|(?<=\.)\*\w{1,40}\.\*"  # globs, patterns
    r"|\*_\w{1,40}\.\w|\*\*?(?:kw)?args\b(?!\*)|(?<=[\w)])\*\*-\d"
    r"|://(?:[\w/.~%?=&#+-]|\*(?!\*)){0,500}[/A-Za-z\d]"  # addresses
)
_ESCAPED_EMPHASIS = re.compile(r"(?<!\S)((?:\\[*_]){1,2})([^\W\d_][\w ]{0,80})\1(?![\w\\])")
_NEWLINE = re.compile(r"\n([ \t]*)")
_LINK = re.compile(
    r"<(?P<bare>https?://[^\s<>]{1,2000})>"
    r"|(?<![A-Za-z\d\])])(?P<image>!?)\[(?P<label>(?:[^\[\]]|\[[^\[\]]{0,80}\]){0,500})\]"
    r'\((?P<target>(?:[^\s()]|\([^\s()]{0,80}\)){1,2000})(?: "(?P<title>[^"\n]{0,200})")?\)'
)
_ADDRESS = re.compile(r"^#|^\.{0,2}/|\w:\S|\w\w/|\.[A-Za-z]")  # unlike the x of [f, g](x)
_MARKS = re.compile(r"\*+|_+|~+")
_TAGS = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "s"}
_MOST_OPEN = 8  # marks that wait for their partner
_BEFORE_EMPHASIS = "([\"'“‘„«¿¡—–-/*_~"
_AFTER_EMPHASIS = ")]\"'”’“».,:;!?…—–-/*_~"
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\U0010ffff]")  # Thai, Chinese, Japanese, Korean
_EXPONENT = re.compile(r"\d(?: ?[+=/)]| [-*a-z]|\s*$)")
_BOLD_PREFIX = re.compile(r"(?<!\S)\*\*[^\W\d_]+$|:$")  # **A**pplication, **Note:**text

_MOST_KEPT = 1500  # characters of one line of context
_CONTAINERS = ("root", "blockquote", "bullet_list", "ordered_list", "list_item")


def parser() -> MarkdownIt:
    dialect = MarkdownIt("zero", {"maxNesting": _DEEPEST + 10})
    dialect.enable(["table", "code", "fence", "blockquote", "hr", "list", "heading", "lheading"])
    blocks, inline = dialect.block.ruler, dialect.inline.ruler
    blocks.at("table", _table, {"alt": ["paragraph"]})
    blocks.at("blockquote", _unless(_NOT_QUOTE, rules_block.blockquote), {"alt": _ANY_BLOCK})
    blocks.at("list", _unless(_NOT_ITEM, rules_block.list_block), {"alt": _ANY_BLOCK[:2]})
    blocks.at("heading", _unless(_NOT_HEADING, rules_block.heading), {"alt": _ANY_BLOCK[:2]})
    blocks.at("lheading", _underlined_heading)
    blocks.after("fence", "maths", _display_maths, {"alt": _ANY_BLOCK})
    dialect.enable("backticks").disable("balance_pairs")
    for rule in (_newline, _literal, _link, _emphasis):
        inline.push(rule.__name__, rule)
    return dialect


def is_safe_link(url: str) -> bool:
    return url.lower().startswith(("https://", "http://", "mailto:"))


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _continues(state: StateBlock, number: int, end: int) -> bool:
    """Whether this line has text, and is still in the list item that is being read."""
    return number < end and not state.isEmpty(number) and state.sCount[number] >= state.blkIndent


def _unless(other: re.Pattern[str], rule: _BlockRule) -> _BlockRule:
    def guarded(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        if state.level > _DEEPEST or other.match(_line(state, start)):
            return False
        return rule(state, start, end, silent)

    return guarded


def _underlined_heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Take one line of words for a title, and leave sums and fractions alone."""
    return bool(
        _continues(state, start + 1, end)
        and _UNDERLINE.fullmatch(_line(state, start + 1))
        and _TITLE.fullmatch(_line(state, start))
        and rules_block.lheading(state, start, start + 2, silent)
    )


def _display_maths(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keep maths as a block of code. As in TeX, it can't continue past a blank line."""
    line = _line(state, start)
    if state.is_code_block(start) or not (opener := _DISPLAY_MATHS.match(line)):
        return False
    closer = {"$$": "$$", r"\[": r"\]"}.get(opener[0], rf"\end{opener[1]}")
    if closer in line[2:]:
        return False
    if not silent:
        state.line = start + 1
        while _continues(state, state.line, end):
            state.line += 1
            if closer in _line(state, state.line - 1):
                break
        token = state.push("code_block", "code", 0)
        token.content = state.getLines(start, state.line, state.blkIndent, False) + "\n"
        token.map = [start, state.line]
    return True


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if not _continues(state, start + 1, end) or state.is_code_block(start):
        return False
    head, divider = _line(state, start), _line(state, start + 1)
    dashes = [cell.strip() for cell in divider.strip("|").split("|")]
    if "|" not in head or "|" not in divider or not all(map(_DIVIDER.fullmatch, dashes)):
        return False
    if divider.startswith("- ") or len(_cells(head, len(dashes))) != len(dashes):
        return False
    if silent:
        return True
    aligns = [_ALIGNS.get((cell[0] == ":", cell[-1] == ":")) for cell in dashes]
    enders = state.md.block.ruler.getRules("blockquote")
    after = start + 2
    while _continues(state, after, end):
        line = _line(state, after)
        if "|" not in line or len(line) < len(aligns):
            break
        if any(rule(state, after, end, True) for rule in enders):
            break
        after += 1
    state.push("table_open", "table", 1).map = [start, after]
    for part, tag, numbers in (("thead", "th", [start]), ("tbody", "td", range(start + 2, after))):
        state.push(f"{part}_open", part, 1)
        for number in numbers:
            _row(state, number, tag, aligns)
        state.push(f"{part}_close", part, -1)
    state.push("table_close", "table", -1)
    state.line = after
    return True


def _row(state: StateBlock, number: int, tag: str, aligns: list[str | None]) -> None:
    state.push("tr_open", "tr", 1).map = [number, number + 1]
    for align, cell in zip_longest(aligns, _cells(_line(state, number), len(aligns))):
        state.push(f"{tag}_open", tag, 1).attrs = {"class": align} if align else {}
        text = (cell or "").strip().replace(r"\|", "|")
        token = state.push("inline", "", 0)
        token.content = _BREAK.sub(lambda found: "\n" if found["br"] else found[0], text)
        state.push(f"{tag}_close", tag, -1)
    state.push("tr_close", "tr", -1)


def _cells(line: str, columns: int) -> list[str]:
    """Split a row. What is left over stays in the last cell, bars and all."""
    line = re.sub(r"^\||(?<!\\)\|$", "", line)
    bars = [found.start() for found in _BAR_OUTSIDE_CODE.finditer(line) if found["bar"]]
    every_bar = [found.start() for found in _BAR.finditer(line) if found["bar"]]
    if len(every_bar) == columns - 1:  # Two cells may each hold a lone backtick.
        bars = every_bar
    bars = bars[: columns - 1]
    return [line[left + 1 : right] for left, right in zip([-1, *bars], [*bars, None], strict=True)]


# markdown-it passes `silent` only from its own link rules, which are off.


def _newline(state: StateInline, silent: bool) -> bool:
    if found := _NEWLINE.match(state.src, state.pos, state.posMax):
        state.push("softbreak", "br", 0).content = found[1]  # the next line's indentation
        state.pos = found.end()
    return bool(found)


def _literal(state: StateInline, silent: bool) -> bool:
    if found := _ESCAPED_EMPHASIS.match(state.src, state.pos, state.posMax):
        state.push("text", "", 0).content = found[0].replace("\\", "")
    elif found := _LITERAL.match(state.src, state.pos, state.posMax):
        state.push("text", "", 0).content = found[0]
    else:
        return False
    state.pos = found.end()
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """Read a link, or an image as a link to it, since loading it would tell its server."""
    found = None if state.linkLevel else _LINK.match(state.src, state.pos, state.posMax)
    if not found or not _ADDRESS.search(target := found["bare"] or found["target"]):
        return False
    state.push("link_open", "a", 1).attrs = {"href": target}
    if found["image"]:
        state.push("text", "", 0).content = f"[image: {found['label'] or 'untitled'}]"
    elif found["label"]:
        outer_end = state.posMax
        state.pos, state.posMax = found.span("label")
        state.linkLevel += 1
        state.md.inline.tokenize(state)
        state.linkLevel -= 1
        state.posMax = outer_end
    else:
        state.push("text", "", 0).content = target
    state.push("link_close", "a", -1).meta = {"href": target}
    if found["title"]:
        state.push("text", "", 0).content = f' "{found["title"]}"'
    state.pos = found.end()
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Pair a run of marks with an equal one before it. A run that finds none stays text."""
    if not (found := _MARKS.match(state.src, state.pos, state.posMax)):
        return False
    run, waiting = found[0], state.delimiters
    can_open, can_close = _sides(state.src, *found.span())
    marks = ["*", "**"] if run == "***" else [run]
    if can_close and waiting and waiting[-1].length == 2:
        marks.reverse()
    for mark in marks:
        partners = [n for n, old in enumerate(waiting) if chr(old.marker) * old.length == mark]
        if can_close and partners:
            opener = state.tokens[waiting[partners[-1]].token]
            del waiting[partners[-1] :]
            tag = _TAGS[mark]
            closer = state.push("text", "", 0)
            for token, side, nesting in ((opener, "open", 1), (closer, "close", -1)):
                token.type, token.tag, token.content = f"{tag}_{side}", tag, ""
                token.nesting = nesting  # type: ignore[assignment]
            continue
        state.push("text", "", 0).content = mark
        if can_open and mark in _TAGS:
            waiting.append(
                Delimiter(ord(mark[0]), len(mark), len(state.tokens) - 1, -1, True, False)
            )
            del waiting[:-_MOST_OPEN]
    state.pos = found.end()
    return True


def _sides(text: str, start: int, end: int) -> tuple[bool, bool]:
    """Say whether a run of marks can open emphasis, and whether it can close it.

    It has to stand at the edge of a word, where an operator does not. Bold may also touch a script
    that has no spaces, or its punctuation.
    """
    before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
    if before + after in ("''", '""', "()", "[]", "//"):
        return False, False
    can_open = before.isspace() or before in _BEFORE_EMPHASIS
    can_close = after.isspace() or after in _AFTER_EMPHASIS
    if end - start == 1:
        can_open |= bool(_UNSPACED.match(before)) and not before.isalnum()
        can_close |= bool(_UNSPACED.match(after)) and not after.isalnum()
        can_open &= after not in "./,;:)]=+-^|\\'" and before not in "/-"  # *.py, (*), a/*b
        can_close &= before not in "/\\.^([_-" or (before == "." and after != ".")
    else:
        is_unspaced = bool(_UNSPACED.match(before) or _UNSPACED.match(after))
        is_power = after.isdigit() and before.isalnum()
        can_open |= is_unspaced and not (is_power and _EXPONENT.match(text, end))
        can_open |= before in "=:" or _is_symbol(before)
        can_open &= after not in ",)]"
        can_close |= after in "%<" or _is_symbol(after)
        can_close |= is_unspaced and not is_power
        can_close |= not is_power and bool(_BOLD_PREFIX.search(text, max(start - 40, 0), start))
        can_close |= after in "([" and not (before.isalnum() or before in ")]")
    return can_open and not after.isspace(), can_close and not before.isspace()


def _is_symbol(char: str) -> bool:
    return not (char.isascii() or char.isalnum())


_BLOCKS = parser().disable("inline")


def parse(source: str) -> Node:
    """Return the blocks of `source`, with their text left unparsed."""
    return Node(_BLOCKS.parse(source))


def line_range(node: Node) -> tuple[int, int]:
    """Return the first line of a block, and the line after its last."""
    return (0, 0) if node.is_root else node.map or (0, 0)


class Split(Struct):
    """Says how many of some new lines are final, whatever follows them."""

    lines: list[str]  # the context, and then the new lines
    start: int  # where the new lines begin
    path: list[Node]  # the last block, after all the blocks that hold it

    @property
    def block(self) -> Node:
        return self.path[-1]

    @property
    def before_block(self) -> int:
        """This many of the new lines come before the last block."""
        return max(line_range(self.block)[0] - self.start, 0)

    @property
    def final(self) -> int:
        """This many of the new lines will keep their look, even inside an open list or quote."""
        end = max(line_range(self.block)[1], self.start)
        return end - self.start if end < len(self.lines) else self.before_block

    @property
    def standalone(self) -> int | None:
        """After this many of the new lines, both sides of a cut can be rendered on their own.

        It is None if the new lines only continue an earlier block.
        """
        if len(self.path) == 1:
            return len(self.lines) - self.start
        outermost = self.path[1]
        cut, end = line_range(outermost)
        if outermost.type.endswith("_list"):
            item = line_range(self.path[2])[0]
            if item > cut and not self.lines[item - 1].strip():
                cut = item
        elif end < len(self.lines) and outermost.type != "code_block":
            cut = len(self.lines)  # blank lines have closed it
        return cut - self.start if cut >= self.start else None


class BlockSplitter:
    """Reads whole lines at a cost that doesn't grow with the text before them.

    All that stays of earlier lines is the context that the next ones need, such as the line that
    opened a code block or a list item.
    """

    def __init__(self) -> None:
        self.context: list[str] = []

    def peek(self, lines: list[str]) -> Split:
        """Split the lines that follow the context, without moving past them."""
        lines = [*self.context, *lines]
        path = [parse("\n".join(lines) + "\n")]
        while path[-1].type in _CONTAINERS and path[-1].children:
            path.append(path[-1].children[-1])
        return Split(lines, len(self.context), path)

    def advance(self, lines: list[str]) -> Split:
        """Split the lines that follow the context, and move past them."""
        split = self.peek(lines)
        self.context = _context(split.lines, split.path[1:])
        return split


def _context(lines: list[str], path: list[Node]) -> list[str]:
    """Choose a few of `lines`, after which any further line means what it would after them all."""
    if not path:
        return []
    first, end = line_range(path[-1])
    kept = {line_range(block)[0] for block in path if not block.type.endswith("_list")}
    kept |= {end - 1, min(end, len(lines) - 1), len(lines) - 1}
    if path[-1].type == "table":
        kept.add(first + 1)
    # What shared an item's first line is over, and must not swallow the lines that are kept.
    for block in path:
        if block.type == "list_item" and len(block.children) > 1:
            kept |= {line_range(block.children[0])[1] - 1, line_range(block.children[-1])[0] - 1}
    return [lines[number][:_MOST_KEPT] for number in sorted(kept)]
