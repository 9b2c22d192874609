"""Highlights source code."""

# mypy: disable-error-code="import-untyped"

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, Token
from pygments.util import ClassNotFound
from rich.text import Text

from workshop.frontends.terminal.theme import AMBER, BLUE, GREEN, GREY, PURPLE, RED, TEAL

_COLOURS = (
    (Comment.Preproc, PURPLE),
    (Comment, GREY),
    (Keyword.Type, TEAL),
    (Keyword.Constant, AMBER),
    (Keyword, PURPLE),
    (Operator.Word, PURPLE),
    (String, GREEN),
    (Number, AMBER),
    (Name.Function, BLUE),
    (Name.Class, BLUE),
    (Name.Tag, BLUE),
    (Name.Decorator, AMBER),
    (Name.Builtin, TEAL),
    (Name.Attribute, TEAL),
    (Generic.Inserted, GREEN),
    (Generic.Deleted, RED),
    (Generic.Heading, BLUE),
    (Generic.Subheading, BLUE),
    (Generic.Prompt, GREY),
)
_LONGEST_LINE = 2000  # some lexers take quadratic time on a line


def highlight(code: str, language: str) -> Text:
    text = Text()
    for kind, piece in _tokens(code, language):
        text.append(piece, _style(kind))
    return text


def settled_lines(code: str, language: str) -> int:
    """Count the lines that can be split off `code` without parting a string or a comment."""
    lines = settled = 0
    for kind, piece in _tokens(code, language):
        lines += piece.count("\n")
        if piece.endswith("\n") and kind not in String and kind not in Comment.Multiline:
            settled = lines
    return settled


def _tokens(code: str, language: str) -> Iterator[tuple[Any, str]]:
    lexer = _lexer(language.lower().split()[0]) if language.strip() else None
    if lexer and max(map(len, code.split("\n"))) <= _LONGEST_LINE:
        found = list(lexer.get_tokens(code))
        if "".join(piece for _, piece in found) == code:  # a few lexers drop text
            return iter(found)
    return iter([(Token.Text, code)])


@lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


@lru_cache(256)
def _style(kind: Any) -> str:
    return next((f"color({colour})" for family, colour in _COLOURS if kind in family), "")
