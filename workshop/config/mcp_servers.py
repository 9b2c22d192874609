"""MCP servers that come from a project's `.mcp.json`, or from a program such as an editor."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from msgspec import Struct
from msgspec.structs import replace

from workshop.config import validators
from workshop.config.reading import MOST_FAULTS, Table, json_of, read_text, tidied
from workshop.config.values import Config, McpConfig
from workshop.types.errors import WorkshopError
from workshop.util.secrets import REFERENCE_OR_DEFAULT, is_secret_variable, secret_in, variables_in
from workshop.util.text import one_line

FILE_NAME = ".mcp.json"

_TYPES = ("stdio", "http", "streamable-http", "sse")
_KEYS = {"type", "disabled", "timeout"}
_COMMAND_KEYS, _URL_KEYS = {"command", "args", "env"}, {"url", "headers"}
_LONGEST_SECONDS = 86_400
_NULL = re.compile(r"(?<!\\)(\\\\)*\\u0000")  # as JSON writes it
_NAMED_ARGUMENT = re.compile(r"([\w-]+)(?:=|: ?)(?!//)(.+)")  # as in --key=..., or a header
_EXAMPLE = '{"mcpServers": {"time": {"command": "mcp-server-time"}}}'


class McpFile(Struct, frozen=True):
    """The file's servers. Other programs own it too, so a fault only drops one, with a notice."""

    servers: dict[str, Table] = {}
    problems: tuple[str, ...] = ()


class _BadEntry(Exception):
    def __init__(self, key: str, problem: str) -> None:
        self.key, self.problem = key, problem


def read(project: Path) -> McpFile:
    path = project / FILE_NAME
    try:
        text = tidied(read_text(path))
        entries = _entries(path, text) if text.strip() else {}
    except WorkshopError as error:
        return McpFile(problems=(f"{error}. Its servers are left out",))
    servers: dict[str, Table] = {}
    problems: list[str] = []
    for given, entry in entries.items():
        name = re.sub(r"[^\w-]", "_", given.strip(), flags=re.ASCII)[:64]  # It is in tools' names.
        faults: dict[str, str] = {}
        try:
            if not name or name in servers:
                raise _BadEntry(given, "needs a name of its own, of letters, digits, '_' and '-'")
            if not (isinstance(entry, dict) and entry.get("disabled") is True):
                servers[name] = _table(entry) | _timeout(entry)
                faults = _ignored(entry, servers[name])
        except _BadEntry as bad:
            faults = {bad.key: f"is left out: it {bad.problem}"}
        for key, fault in list(faults.items())[: MOST_FAULTS - len(problems)]:
            place = f"{path}:{_line_of(text, 'mcpServers', given, key)}"
            problems.append(f"{place}: '{one_line(given)}' {fault}")
    return McpFile(servers, tuple(problems))


def _entries(path: Path, text: str) -> dict[str, Any]:
    whole = json_of(path, text)
    entries = whole.get("mcpServers") if isinstance(whole, dict) else None
    if whole != {} and not isinstance(entries, dict):
        raise WorkshopError(f"{path}:{_line_of(text, 'mcpServers')}: write it as {_EXAMPLE}")
    return entries or {}


def _table(entry: Any) -> Table:
    """Convert one server's entry. No fault quotes a value, since any may be a secret."""
    if not isinstance(entry, dict):
        raise _BadEntry("", 'must be an object with a "command" or a "url"')
    if _NULL.search(json.dumps(entry)):
        raise _BadEntry("", "holds \\u0000, which no command or header can take")
    kind = str(entry.get("type") or ("http" if "url" in entry else "stdio")).strip().lower()
    if kind not in _TYPES:
        raise _BadEntry("type", 'must have the "type" stdio, http or sse')
    if kind == "stdio":
        command = [_text(entry, "command"), *_arguments(entry)]
        return {"command": command, "env": _for_scripts(command) | _texts(entry, "env")}
    url = _text(entry, "url")
    if not (REFERENCE_OR_DEFAULT.search(url) or validators.is_web_address(url)):
        raise _BadEntry("url", 'needs a "url" such as "https://example.com/mcp"')
    transport = "sse" if kind == "sse" else "http"
    return {"url": url, "transport": transport, "headers": _texts(entry, "headers")}


def _timeout(entry: Table) -> Table:
    """Claude Code counts milliseconds and ignores under 1000, which other programs call seconds."""
    with suppress(TypeError, ValueError, OverflowError):
        if 1000 <= (milliseconds := float(entry.get("timeout", 0))) < math.inf:
            return {"timeout_seconds": min(milliseconds / 1000, _LONGEST_SECONDS)}
    return {}


def _ignored(entry: Table, server: Table) -> dict[str, str]:
    """Say which of an entry's keys have no effect. One that is empty asks for none."""
    known = _KEYS | (_URL_KEYS if "url" in server else _COMMAND_KEYS)
    unknown = [key for key in entry if key not in known and entry[key] not in (None, "", [], {})]
    faults = {}
    if unknown:
        names = one_line(", ".join(f'"{key}"' for key in unknown), 200)
        faults[unknown[0]] = f"is used without its {names}, which Workshop does not support"
    if entry.get("timeout") is not None and "timeout_seconds" not in server:
        faults["timeout"] = 'is used without its "timeout", which takes 1000 or more milliseconds'
    return faults


def _text(entry: Table, key: str) -> str:
    value = entry.get(key)
    if not (isinstance(value, str) and value.strip()):
        raise _BadEntry(key, f'needs a "{key}", as text in quotes')
    return value.strip()


def _arguments(entry: Table) -> list[str]:
    words = entry.get("args") or []
    if not isinstance(words, list):
        raise _BadEntry("args", 'needs "args" to be a list such as ["--verbose"]')
    return [_word(word, "args") for word in words]


def _texts(entry: Table, key: str) -> dict[str, str]:
    table = entry.get(key) or {}
    if not isinstance(table, dict):
        raise _BadEntry(key, f'needs "{key}" to be an object such as {{"NAME": "value"}}')
    return {name: _word(value, key) for name, value in table.items()}


def _word(value: Any, key: str) -> str:
    if not isinstance(value, str | int | float):
        raise _BadEntry(key, f'needs each value in "{key}" to be text in quotes')
    return value if isinstance(value, str) else json.dumps(value)


def _for_scripts(command: list[str]) -> dict[str, str]:
    """Pass `sh -c` the variables that its script names, since a script is never filled in."""
    scripts = (word for flag, word in pairwise(command) if re.fullmatch(r"-[a-z]*c", flag))
    names = variables_in(scripts)
    return {name: f"${{{name}:-}}" for name in names}


def _line_of(text: str, *keys: str) -> int:
    """Follow the keys through the text, as far as they are found. `json` does not tell."""
    at = 0
    for key in keys:
        pattern = re.compile(re.escape(json.dumps(key, ensure_ascii=False)) + r"\s*:")
        if found := pattern.search(text, at):
            at = found.start()
    return text.count("\n", 0, at) + 1


def named_values(server: McpConfig) -> list[tuple[str, str]]:
    """List the values in a server's settings, each after its variable, header or flag, or ''."""
    named = [*server.env.items(), *server.headers.items()]
    for flag, argument in pairwise(server.command):
        if own := _NAMED_ARGUMENT.fullmatch(argument):
            named.append((own[1], own[2]))
        elif not argument.startswith("-"):
            named.append((flag if re.fullmatch(r"-[\w-]+", flag) else "", argument))
    for address in re.findall(r"\w+://\S+", " ".join([server.url or "", *server.command])):
        before, _, query = address.partition("?")
        named += [("", before), *parse_qsl(query), *(("", part) for part in before.split("/")[3:])]
    return [(name.lstrip("-"), value) for name, value in named]


def secrets_of(server: McpConfig) -> Iterator[str]:
    """Yield the values that are named like secrets. An id, which a model needs, is random too."""

    def variable(match: re.Match[str]) -> str:
        return os.environ.get(match[1]) or match[2] or ""

    for name, template in named_values(server):
        filled = [(name, REFERENCE_OR_DEFAULT.sub(variable, template))]
        filled += [(each, os.environ.get(each, "")) for each in variables_in([template])]
        yield from (secret_in(*pair) for pair in filled if is_secret_variable(*pair))


class LentServers(Struct, frozen=True):
    """These servers are stored nowhere, and need no trust: their lender has started Workshop."""

    configs: dict[str, McpConfig] = {}
    secrets: tuple[str, ...] = ()  # These are hidden as the providers' keys are.

    def added_to(self, config: Config) -> Config:
        """Add the servers. A configured one keeps its name, since the user's rules use it."""
        return replace(config, mcp=self.configs | config.mcp) if self.configs else config


NO_LENT_SERVERS = LentServers()
