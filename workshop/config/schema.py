"""What a workshop.toml may hold."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from workshop.errors import did_you_mean
from workshop.text import one_line

KeyPath = tuple[str, ...]


class Rule(Struct, frozen=True):
    wanted: str
    accepts: Callable[[Any], object]


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def is_web_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _is_url(value: Any) -> bool:
    is_one_word = _is_text(value) and len(value.split()) == 1 and value.strip().isprintable()
    return is_one_word and is_web_address(value.strip())


def _is_host(value: Any) -> bool:
    return _is_text(value) and not re.search(r"[/@*]|\S\s+\S", value)


def _url(example: str) -> Rule:
    return Rule(f'an address such as "{example}"', _is_url)


def _texts(example: str, accepts: Callable[[Any], bool] = _is_text) -> Rule:
    return Rule(
        f"a list such as {example}",
        lambda value: isinstance(value, list) and all(map(accepts, value)),
    )


def _one_of(*words: str) -> Rule:
    return Rule(
        "one of " + ", ".join(f'"{word}"' for word in words),
        lambda value: _is_text(value) and value.strip().lower() in words,
    )


_STRING = Rule("text in quotes", lambda value: isinstance(value, str))
_MODEL = Rule('a model such as "ollama/qwen3:8b"', _is_text)
_COUNT = Rule(
    "a whole number above 0, without quotes", lambda value: type(value) is int and 0 < value < 2**62
)
_SECONDS = Rule(
    "a number of seconds above 0", lambda value: type(value) in (int, float) and 0 < value < 2**31
)
_VARIABLE = Rule(
    'the name of an environment variable such as "LAB_KEY", not the key itself',
    lambda value: _is_text(value) and re.fullmatch(r"[A-Za-z_]\w*", value.strip()),
)
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)

ANY = "*"  # stands for a name of the user's choosing
SCHEMA: dict[str, Any] = {
    "model": _MODEL,
    "agents": {"path": Rule('a folder such as "agents"', _is_text)},
    "providers": {
        ANY: {
            "api": _one_of("openai-chat", "openai-responses", "anthropic"),
            "base_url": _url("http://127.0.0.1:8080/v1"),
            "api_key_env": _VARIABLE,
            "context": _COUNT,
        }
    },
    "roles": {ANY: _MODEL},
    "limits": {
        "fanout_arms": _COUNT,
        "lua_heap_bytes": _COUNT,
        "agent_file_bytes": _COUNT,
        "text_bytes": _COUNT,
        "idle_seconds": _SECONDS,
    },
    "mcp": {
        ANY: {
            "command": _texts('["mcp-server-time", "--verbose"]'),
            "url": _url("https://example.com/mcp"),
            "env": {ANY: _STRING},
            "headers": {ANY: _STRING},
        }
    },
    "permissions": {"allow": _texts('["edit", "time.*"]')},
    "web": {
        "allow_hosts": _texts('["wiki.internal", "localhost:3000"], of bare hosts', _is_host),
        "search": _one_of("searxng", "brave"),
        "search_url": _url("https://search.example.com"),
        "api_key_env": _VARIABLE,
    },
}


def faults(value: Any, shape: Any = SCHEMA, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Each fault with the key that it is at. No value is quoted, since any may be a secret."""
    name = one_line(".".join(path))
    if isinstance(shape, Rule):
        if not shape.accepts(value):
            yield path, f"{name} must be {shape.wanted}"
        return
    if not isinstance(value, dict):
        yield path, f"{name} must be a table; write [{name}] with its keys on the lines below"
        return
    for key, member in value.items():
        if key not in shape and ANY not in shape:
            place = f" in [{name}]" if path else ""
            yield (*path, key), f"unknown key '{one_line(key)}'{place}{_hint(key, shape)}"
        elif ANY in shape and len(path) == 1 and not _NAME.fullmatch(key):
            yield (*path, key), f"a name in [{name}] must be letters, digits, '.', '_' and '-'"
        else:
            yield from faults(member, shape.get(key) or shape[ANY], (*path, key))
    if len(path) == 2 and path[0] == "mcp" and bool(value.get("command")) == ("url" in value):
        yield path, f"[{name}] needs a command or a url, and not both"


def _hint(key: str, shape: dict[str, Any]) -> str:
    if key == "model":
        return "; move it above the first [table]"
    if key == "api_key" and "api_key_env" in shape:
        return "; keep the key in an environment variable, and name that in api_key_env"
    return did_you_mean(key[:80], shape) or "; the keys are " + ", ".join(shape)
