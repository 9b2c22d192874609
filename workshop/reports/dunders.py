"""A rule for markdown-it: in a model's reply, `__init__.py` is a name and not bold text."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

_DUNDER = re.compile(r"__[a-z][a-z0-9_]{0,40}__")


def keep_dunders(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("emphasis", "dunder", _dunder)


def _dunder(state: StateInline, silent: bool) -> bool:
    if found := _DUNDER.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else found[0]
        state.pos = found.end()
    return bool(found)
