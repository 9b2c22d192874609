"""Turns untrusted Markdown into HTML that runs nothing and loads nothing.

The result has no `style` attributes, so it works under a strict content security policy. Code is
marked with Pygments' short class names, and table cells with `left`, `center` or `right`.
"""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from workshop.reports.dunders import keep_dunders
from workshop.text import printable

STYLE = Path(__file__).with_suffix(".css")

_MOST_HIGHLIGHTED = 50_000  # characters: lexers are slow
_REL = "noopener noreferrer nofollow"
_FORMATTER = HtmlFormatter(nowrap=True)


def to_html(markdown: str) -> str:
    return printable(_PARSER.render(printable(markdown)))  # an entity may name a control


def code_block(code: str, language: str) -> str:
    return f"<pre><code>{_highlighted(code, language)}</code></pre>"


def _highlighted(code: str, language: str) -> str:
    if not language or len(code) > _MOST_HIGHLIGHTED:
        return escape(code)
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return escape(code)
    return str(highlight(code, lexer, _FORMATTER))


def is_safe_link(url: str) -> bool:
    return url.lower().startswith(("https://", "http://", "mailto:"))


class _Renderer(RendererHTML):
    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        language = next(iter(tokens[idx].info.split()), "")
        return code_block(tokens[idx].content, language) + "\n"

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """Link to the picture, since loading it would tell its server what the address holds."""
        token = tokens[idx]
        address, label = escape(str(token.attrs["src"])), escape(token.content or "untitled")
        return f'<a href="{address}" rel="{_REL}">[image: {label}]</a>'

    def renderToken(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        token = tokens[idx]
        if token.type == "link_open":
            token.attrs["rel"] = _REL
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")
        return super().renderToken(tokens, idx, options, env)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return is_safe_link(url)


_PARSER = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
_PARSER.use(keep_dunders)
