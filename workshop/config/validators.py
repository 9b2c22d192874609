"""The validators that a setting can be declared with: what each accepts, and how it is tidied."""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from workshop.config import permission_rules


class Validator(Struct, frozen=True):
    wanted: str  # completes the message "KEY must be ..."
    accepts: Callable[[Any], object]
    clean: Callable[[Any], Any] = lambda value: value  # gives the form that the program uses
    adds_up: bool = False  # a project's list extends the user's, and does not replace it
    item_problem: Callable[[Any], str | None] | None = None  # what is wrong with one of a list


def is_web_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def is_header(name: str, value: str) -> bool:
    """Say whether these make an HTTP header that is one line of ASCII."""
    return bool(re.fullmatch(r"[\w.-]+", name, re.ASCII) and re.fullmatch("[ -~]*", value))


def is_dollars(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 10**6


def _is_price(value: Any) -> bool:
    needed, optional = {"input", "output"}, {"cached", "cache_write"}
    has_names = isinstance(value, dict) and needed <= value.keys() <= needed | optional
    return has_names and all(map(is_dollars, value.values()))


def _is_url(value: Any) -> bool:
    is_one_word = isinstance(value, str) and len(value.split()) == 1
    return is_one_word and value.strip().isprintable() and is_web_address(value.strip())


def _are_request_fields(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    own = {"model", "messages", "input", "stream", "tools"}
    return isinstance(value, dict) and own.isdisjoint(value)


def _folded(word: str) -> str:
    return word.strip().lower()


def text(
    wanted: str, pattern: str = "(?s).+", clean: Callable[[str], str] = str.strip
) -> Validator:
    """Accept the text that matches `pattern` once it is clean."""

    def accepts(value: Any) -> object:
        return isinstance(value, str) and "\0" not in value and re.fullmatch(pattern, clean(value))

    return Validator(wanted, accepts, clean)


def url(example: str) -> Validator:
    return Validator(f'an address such as "{example}"', _is_url, str.strip)


def one_of(*words: str) -> Validator:
    return text("one of " + ", ".join(f'"{word}"' for word in words), "|".join(words), _folded)


def _list_of(example: str, item: Validator, **more: Any) -> Validator:
    return Validator(
        f"a list such as {example}",
        lambda values: isinstance(values, list) and all(map(item.accepts, values)),
        lambda values: tuple(dict.fromkeys(map(item.clean, values))),
        **more,
    )


def command_line(example: str) -> Validator:
    return replace(_list_of(example, text("")), clean=tuple)


def permissions(example: str, *, narrows: bool = False) -> Validator:
    def problem(rule: str) -> str | None:
        return permission_rules.problem([rule], narrows=narrows)

    return _list_of(example, text(""), adds_up=True, item_problem=problem)


BASE_URL = Validator(
    'an address such as "https://api.example.com/v1", with no user, query or variable',
    lambda value: _is_url(value) and not re.search(r"[?#{]|//[^/]*@", value),
    str.strip,
)
CONTACT = text("your email address or web page, in ASCII with no ( or )", r"[ -'*-~]+")
HOSTS = _list_of(
    '["wiki.internal", "localhost:3000"], of bare hosts',
    text("", r"[^/@*\s]+", _folded),
    adds_up=True,
)
COUNT = Validator(
    "a whole number above 0, without quotes", lambda value: type(value) is int and 0 < value < 2**62
)
SECONDS = Validator(
    "a number of seconds above 0", lambda value: type(value) in (int, float) and 0 < value < 2**31
)
MODEL = text('a model such as "ollama/qwen3:8b"')
FULL_MODEL_NAME = text('a model in quotes, such as "lab/big"', r"[\w.-]+/\S.*")
FULL_MODEL_NAMES = _list_of('["ollama/qwen3:8b"], of models with their providers', FULL_MODEL_NAME)
NAME = text("letters, digits, '.', '_' and '-'", r"(?a)[A-Za-z0-9][\w.-]{0,63}", str)
VARIABLE = text(
    'the name of an environment variable such as "LAB_KEY", not the key itself', r"[A-Za-z_]\w*"
)
REGION = text('a region such as "us-east-1"', "[a-z0-9-]+", _folded)
REQUEST_FIELDS = Validator(
    "a table such as { top_k = 20 }, without model, messages, input, stream or tools",
    _are_request_fields,
)
SWITCH = Validator("true or false, without quotes", lambda value: isinstance(value, bool))
PRICE = Validator(
    "a table such as { input = 3, output = 15 }, in dollars a million tokens; "
    "it may also have cached and cache_write",
    _is_price,
)
DATABASE = text('an address such as "postgresql://user@host/database"', "postgres(ql)?://.*")
ANY_TEXT = Validator("text in quotes", lambda value: isinstance(value, str))
PROJECT = text('a name, such as "shop"')
