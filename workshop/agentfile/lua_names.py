"""The names that a block of Lua defines and uses, read from its tokens without parsing."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from workshop.agentfile.agent import Block

_TOKEN = re.compile(
    r"(?P<comment>--(?:\[(?P<dashes>=*)\[.*?(?:\](?P=dashes)\]|\Z)|[^\n]*))"
    r"""|(?P<string>\[(?P<bars>=*)\[.*?(?:\](?P=bars)\]|\Z)|"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?)"""
    r"|(?P<keyword>(?:and|break|do|else|elseif|end|false|for|function|goto|if|in|local|nil|not|or"
    r"|repeat|return|then|true|until|while)\b)"
    r"|(?P<name>[A-Za-z_]\w*)|(?P<other>\d[\w.]*|\.\.\.?|::|[=~<>]=|\S)",
    re.S,
)
_OPENERS = ("(", "[", "{", "function", "do", "if", "repeat")
_CLOSERS = (")", "]", "}", "end", "until")


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


class Use(Struct, frozen=True):
    """A name, perhaps with a member, as in `store.read`."""

    line: int
    name: str
    joint: str  # ".", ":" or nothing
    member: str
    is_called: bool
    is_indexed: bool
    literal: str | None  # the first argument, if it is one plain string
    is_in_function: bool

    @property
    def path(self) -> str:
        return self.name + self.joint + self.member


class BlockNames(Struct):
    """What one block names. A local counts as the author's throughout its block."""

    line: int
    source: str
    masked: str
    locals: set[str] = set()
    globals: set[str] = set()
    members: set[str] = set()  # that it assigns, to any table
    holds_messages: dict[str, bool] = {}
    uses: list[Use] = []


def _tokens(block: Block) -> Iterator[_Token]:
    line, read = block.line, 0
    for found in _TOKEN.finditer(block.code):
        line, read = line + block.code.count("\n", read, found.start()), found.start()
        if found.lastgroup != "comment":
            yield _Token(found.lastgroup or "", found[0], line)


def without_comments(code: str) -> str:
    """Make one space of all that lies between two tokens. Strings stay whole."""
    kept, gap, read = list[str](), "", 0
    for found in _TOKEN.finditer(code):
        gap, read = gap + code[read : found.start()], found.end()
        if found.lastgroup == "comment":
            gap += " "
        else:
            kept += [" " if gap and kept else "", found[0]]
            gap = ""
    return "".join(kept)


def masked(code: str) -> str:
    """Blank out comments and strings, keeping line breaks. A string keeps its digits too."""

    def mask(token: re.Match[str]) -> str:
        if token.lastgroup == "comment":
            return "--" + "\n" * token[0].count("\n")
        if token.lastgroup == "string":
            return '"' + re.sub(r"\D+", "_", token[0][1:-1]) + '"' + "\n" * token[0].count("\n")
        return token[0]

    return _TOKEN.sub(mask, code)


@functools.lru_cache(maxsize=128)  # A server starts the same few agents again and again.
def identifiers(block: Block) -> frozenset[str]:
    """Return every name in the code, whatever it names. Comments and strings have none."""
    return frozenset(found[0] for found in _TOKEN.finditer(block.code) if found.lastgroup == "name")


def names_in(block: Block) -> BlockNames:
    padding = [_Token("", "", 0)] * 8
    tokens, code = (
        [*padding, *_tokens(block), *padding],
        BlockNames(block.line, block.code, masked(block.code)),
    )
    texts = [token.text for token in tokens]
    inside, functions = [""], 0
    declaring = in_header = False  # among the names after `local` or `for`; after `function`
    for at, (kind, text, _) in enumerate(tokens):
        before = texts[at - 1]
        if text in _OPENERS:
            inside.append(text)
            functions += text == "function"
        elif text in _CLOSERS and len(inside) > 1:
            functions -= inside.pop() == "function"
        if kind != "name":
            declaring = text in ("local", "for") or (declaring and text in (",", "<", ">"))
            in_header = text == "function" or (in_header and text != ")")
            continue
        if before in ("goto", "::"):
            continue
        is_key = inside[-1] == "{" and texts[at + 1] == "="
        is_defined = in_header and texts[at + 1] == "("
        is_assigned = inside[-1] != "{" and _is_assigned(tokens, at)
        if is_key or before in (".", ":"):
            if is_key or is_defined or is_assigned:
                code.members.add(text)
        elif (declaring and before in ("local", "for", ",", "<")) or (
            in_header and inside[-1] == "("
        ):
            code.locals.add(text)
            _note_value(code, texts, at)
        elif is_defined or is_assigned:
            (code.locals if texts[at - 2] == "local" else code.globals).add(text)
            _note_value(code, texts, at)
        else:
            declaring = False
            code.uses.append(_use(tokens, at, is_in_function=functions > 0))
    return code


def _is_assigned(tokens: list[_Token], at: int) -> bool:
    """Whether the name is a target in `a = 1` or `a, b.c = f()`."""
    if tokens[at + 1].text != ",":
        return tokens[at + 1].text == "="
    for token in tokens[at + 1 : at + 100]:
        if token.kind == "keyword" or token.text in ("=", "(", ")", "{", "}"):
            return token.text == "="
    return False


def _note_value(code: BlockNames, texts: list[str], at: int) -> None:
    is_list = texts[at - 1] != "," and texts[at + 1 : at + 5] == ["=", "messages", ".", "new"]
    code.holds_messages[texts[at]] = is_list and code.holds_messages.get(texts[at], True)


def _use(tokens: list[_Token], at: int, is_in_function: bool) -> Use:
    name, joint, member = tokens[at], "", ""
    # In `tasks.spawn(agents.run, 'name')`, the arguments follow a comma.
    opener = "," if [token.text for token in tokens[at - 2 : at]] == ["spawn", "("] else "("
    if tokens[at + 1].text in (".", ":"):
        joint, member, at = tokens[at + 1].text, tokens[at + 2].text, at + 2
    first, second, third = tokens[at + 1 : at + 4]
    argument = second if first.text in ("(", opener) and third.text in (",", ")") else first
    is_plain = argument.kind == "string" and argument.text[0] != "[" and "\\" not in argument.text
    return Use(
        *(name.line, name.text, joint, member),
        is_called=first.text in ("(", "{") or first.kind == "string",
        is_indexed=bool(joint) or first.text == "[",
        literal=argument.text[1:-1] if is_plain else None,
        is_in_function=is_in_function,
    )


_ONLY_READ = ("ipairs", "pairs", "concat", "print")  # Another function may change a list in place.
_PLAIN_DATA = ("true", "false", "args", "argv", "prose", "var")


@functools.lru_cache(maxsize=128)
def misused_result(block: Block) -> int | None:
    """Return the line at which a result of `fanout` is mistaken for what its arm returned.

    Lua has no hook by which to refuse a comparison, a condition or a key when the code runs. A name
    is followed only for as long as nothing can have given it another value.
    """
    if "fanout" not in block.code or "fanout" in (code := names_in(block)).locals | code.globals:
        return None
    padding = [_Token("", "", 0)] * 5
    tokens = [*padding, *_tokens(block), *padding]
    texts = [token.text for token in tokens]
    closers = _closers(texts)
    reassigned = code.globals  # These are all the names that are assigned to without `local`.
    # A name holds a "list" or a "result", up to the position at which its scope ends.
    known, coming = dict[str, tuple[str, int]](), dict[int, tuple[str, str]]()
    scope_ends, is_declaring = [len(texts)], False
    for at, text in enumerate(texts):
        if bound := coming.pop(at, None):
            known[bound[0]] = bound[1], scope_ends[-1]
        while scope_ends[-1] <= at:
            scope_ends.pop()
        if text == "function":  # It may be called once the names hold something else.
            known = {name: held for name, held in known.items() if name not in reassigned}
        if text in ("do", "if", "function", "repeat"):
            scope_ends.append(closers.get(at, len(texts)))
        elif text in ("else", "elseif"):
            known = {name: held for name, held in known.items() if held[1] != scope_ends[-1]}
        if tokens[at].kind != "name":
            is_among_names = is_declaring and text in (",", "(", ".", ":")
            is_declaring = text in ("local", "for", "function") or is_among_names
            continue
        if texts[at - 1] in (".", ":", ".."):
            continue
        kind, until = known.get(text, ("", 0))
        kind, end = kind if at < until else "", at + 1
        if text == "fanout" and texts[end] == "(":
            kind, end = "list", closers.get(end, at) + 1
        if kind == "list" and texts[end] == "[":
            kind, end = "result", closers.get(end, at) + 1
        is_lent = kind == "list" and texts[at - 1] != "#" and texts[at - 2] not in _ONLY_READ
        if is_declaring or _is_assigned(tokens, end - 1) or is_lent:
            known.pop(text, None)
        if is_declaring or not kind or texts[end] in (".", ":", "[", "..", "("):
            continue
        others = (
            tokens[other]
            for operator, other in ((end, end + 1), (at - 1, at - 2))
            if texts[operator] in ("==", "~=")
        )
        if kind == "result" and (
            any(map(_is_plain_data, others)) or _needs_the_value(texts, at, end, closers)
        ):
            return tokens[at].line
        is_whole_value = tokens[end].kind != "other" and texts[end] not in ("and", "or")
        if texts[at - 1] == "=" and texts[at - 3] not in (".", ",", "{") and is_whole_value:
            coming[end] = texts[at - 2], kind
        elif kind == "list" and texts[at - 5] == "," and texts[at - 2] in ("ipairs", "pairs"):
            coming[end + 2] = texts[at - 4], "result"
    return None


def _needs_the_value(texts: list[str], start: int, end: int, closers: dict[int, int]) -> bool:
    """Whether the result from `start` to `end` is a key, or the condition of a filter."""
    around = texts[start - 1], texts[end]
    if around == ("[", "]"):
        return True
    opener = start - 2 if around[0] == "not" else start - 1
    if texts[opener] != "if" or around[1] != "then" or texts[end - 2].isdigit():
        return False
    # Code that goes on to use the result, or leaves without it, asks only whether there is one.
    return {texts[start], "break"}.isdisjoint(texts[end : closers.get(opener)])


def _is_plain_data(token: _Token) -> bool:
    return token.kind == "string" or token.text[:1].isdigit() or token.text in _PLAIN_DATA


def _closers(texts: list[str]) -> dict[int, int]:
    """Map the position of each bracket or keyword that opens something to that of its closer."""
    closers, opened = {}, []
    for at, text in enumerate(texts):
        if text in _OPENERS:
            opened.append(at)
        elif text in _CLOSERS and opened:
            closers[opened.pop()] = at
    return closers
