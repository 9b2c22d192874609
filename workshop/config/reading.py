"""Reads one workshop.toml, checks it against `values.py`, and changes it without reformatting.

The check is our own: `msgspec.convert` stops at the first fault, and can quote a secret.
"""

import contextlib
import functools
import json
import re
import tomllib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from msgspec import structs

from workshop.config.validators import FULL_MODEL_NAME, NAME, Validator
from workshop.config.values import MIB, ApiConfig, Config, McpConfig, ProviderConfig, Settings
from workshop.types.errors import WorkshopError, did_you_mean
from workshop.util.files import read_regular, write_atomically, writing
from workshop.util.text import decode, one_line, well_formed_data, without_cr

KeyPath = tuple[str, ...]
Table = dict[str, Any]  # as TOML gives it

FILE_NAME = "workshop.toml"
MAX_BYTES = MIB // 4
MOST_FAULTS = 20

_KEY = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_KEYED_LINE = rf"\s*+(\[*)[ \t]*({_KEY}(?:[ \t]*\.[ \t]*{_KEY})*)[ \t]*[=\]]"
_QUOTED_OR_COMMENT = r""""(?:[^"\\]|\\.)*+"|'[^']*+'|#.*"""
_BEFORE_TEXT = re.compile(r"""^[^"'#\n]+""", re.M)
_LONG_PATH = re.compile(rf"^[ \t\[]*(?:{_KEY}[ \t]*\.[ \t]*){{32}}", re.M)


def read_text(path: Path) -> str:
    """Return the file's text with its own line ends, or nothing if there is no file."""
    try:
        path.lstat()
        return decode(read_regular(path, MAX_BYTES, "is it the right one?"))[0]
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (OSError, WorkshopError) as error:
        raise WorkshopError(f"{path}: {getattr(error, 'strerror', error)}") from None


def tidied(text: str) -> str:
    """Make line ends LF, and replace the no-break spaces that come with pasting from a page."""
    return _BEFORE_TEXT.sub(lambda start: start[0].replace("\xa0", " "), without_cr(text))


def json_of(path: Path, text: str) -> Any:
    """Parse another program's settings. Any that are too deep or too large give None."""
    try:
        return well_formed_data(json.loads(text))
    except json.JSONDecodeError as error:
        raise WorkshopError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}); "
            "look for a comment, a curly quote, or a comma too many or too few"
        ) from None
    except (RecursionError, ValueError):
        return None


def read(path: Path) -> Table:
    """Parse and check the file, or raise an error that lists its faults."""
    text = tidied(read_text(path))
    try:
        if _LONG_PATH.search(text):  # tomllib takes quadratic time over these.
            raise RecursionError
        settings = tomllib.loads(text)
    except RecursionError:
        raise WorkshopError(f"{path}: the settings nest too deeply; flatten them") from None
    except ValueError as error:
        raise WorkshopError(f"{path}:{_explain(error, text)}") from None
    if found := list(islice(faults(settings), MOST_FAULTS)):
        lines = _key_lines(text)
        placed = sorted((_line_of(key, lines), message) for key, message in found)
        raise WorkshopError("\n".join(f"{path}:{line}: {message}" for line, message in placed))
    return settings


def _explain(error: ValueError, text: str) -> str:
    problem, _, place = str(error).partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    number = re.match(r"line (\d+)", place)
    line = min(int(number[1]), len(lines)) if number else len(lines)
    typed = lines[line - 1]
    if re.search("[“”‘’]", typed):
        hint = 'use straight quotes: "'
    elif "\\" in typed:
        hint = "put text that has backslashes in 'single quotes'"
    elif "overwrite" in problem or "twice" in problem:
        hint = "it is already set above, so remove one"
    else:
        hint = 'a line is either [table] or key = "value"'
    return f"{line}: not valid TOML ({problem}); {hint}"


def _key_lines(text: str) -> dict[KeyPath, int]:
    """Find the line where each key, table and quoted text first appears; tomllib can't."""
    lines: dict[KeyPath, int] = {}
    table: KeyPath = ()
    path: KeyPath = ()
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.match(_KEYED_LINE, line):
            path = tuple(part.strip("\"'") for part in re.findall(_KEY, match[2]))
            if match[1]:
                table = path
            elif match[0].endswith("="):
                path = table + path
            for length in range(len(path)):
                lines.setdefault(path[: length + 1], number)
        for quoted in re.findall(_QUOTED_OR_COMMENT, line):
            with contextlib.suppress(ValueError):
                lines.setdefault((*path, tomllib.loads(f"text = {quoted}")["text"]), number)
    return lines


def _line_of(key: KeyPath, lines: dict[KeyPath, int]) -> int:
    while key and key not in lines:  # A key of an inline table is on its parent's line.
        key = key[:-1]
    return lines.get(key, 1)


def save_model(config: Config, model: str) -> None:
    _save(config, ("model",), model)


def save_address(config: Config, provider: str, address: str) -> None:
    """Give a provider its `base_url`. A name that is new becomes a provider."""
    for _, fault in faults({"providers": {provider: {"base_url": address}}}):
        raise WorkshopError(fault)
    _save(config, ("providers", provider, "base_url"), address.strip())


def _save(config: Config, keys: tuple[str, ...], value: str) -> None:
    import tomlkit
    from tomlkit.items import InlineTable

    path = config.user_file
    read(path)  # A file that has broken since it was loaded is reported, not rewritten.
    text = read_text(path)
    document = tomlkit.parse(tidied(text))
    table: Any = document
    for wanted in keys[:-1]:
        key = next((written for written in table if written.lower() == wanted), wanted)
        if key not in table:
            table[key] = tomlkit.inline_table() if isinstance(table, InlineTable) else {}
        table = table[key]
    table[keys[-1]] = value
    edited = tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n")
    with writing(path):
        write_atomically(path, edited.encode(), 0o600)


def _validator(kind: Any) -> Validator | None:
    """Return the validator of a single value. A table has none."""
    return get_args(kind)[1] if get_origin(kind) is Annotated else None


def _has_free_names(kind: Any) -> bool:
    return get_origin(kind) is dict


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    return {field.encode_name: field.type for field in structs.fields(kind)}


def _member(kind: Any, key: str) -> Any:
    """Return the declared type of a table's key, or None if it can't have that key."""
    return get_args(kind)[1] if _has_free_names(kind) else _fields(kind).get(key)


def faults(value: Any, kind: Any = Settings, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield each fault with the key that it is at. No value is quoted but a permission rule."""
    name = one_line(".".join(path))
    if validator := _validator(kind):
        if not validator.accepts(value):
            yield path, f"{name} must be {validator.wanted}"
        elif validator.item_problem:
            problems = ((item, validator.item_problem(item)) for item in value)
            yield from (
                ((*path, item), f"{name}: {problem}") for item, problem in problems if problem
            )
        return
    if not isinstance(value, dict):
        yield path, f"{name} must be a table; write [{name}] with its keys on the lines below"
        return
    names = FULL_MODEL_NAME if name == "fallbacks" else NAME
    for key, item in value.items():
        if (member := _member(kind, key)) is None:
            place = f" in [{name}]" if path else ""
            yield (*path, key), f"unknown key '{one_line(key)}'{place}{_hint(key, kind)}"
        elif _has_free_names(kind) and len(path) == 1 and not names.accepts(key):
            yield (*path, key), f"a name in [{name}] must be {names.wanted}"
        else:
            yield from faults(item, member, (*path, key))
    if kind is McpConfig and bool(value.get("command")) == ("url" in value):
        yield path, f"[{name}] needs a command or a url, and not both"
    if kind is ProviderConfig and value.get("api_key_command") and "api_key_env" in value:
        yield (*path, "api_key_command"), f"[{name}] takes api_key_env or api_key_command, not both"
    if kind is ApiConfig and "base_url" not in value:
        yield path, f"[{name}] needs a base_url"


def _hint(key: str, kind: Any) -> str:
    known = _fields(kind)
    if key in ("model", "project"):
        return "; move it above the first [table]"
    if key == "api_key" and "api_key_env" in known:
        return "; store it with `workshop login`, or name a variable that holds it in api_key_env"
    return did_you_mean(key[:80], known) or "; the keys are " + ", ".join(known)


def merged(user: Any, project: Any, kind: Any = Settings) -> Any:
    """Lay a project's checked settings over the user's."""
    if validator := _validator(kind):
        return user + project if validator.adds_up else project
    if _has_free_names(kind):  # An entry is replaced whole, so one's key never goes to the other.
        return user | project
    shared = user.keys() & project.keys()
    return user | project | {k: merged(user[k], project[k], _member(kind, k)) for k in shared}


def built(value: Any, kind: Any = Settings) -> Any:
    """Turn checked TOML into the declared type."""
    if validator := _validator(kind):
        return validator.clean(value)
    members = {key: built(item, _member(kind, key)) for key, item in value.items()}
    if _has_free_names(kind):
        return members
    names = dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
    return kind(**{names[key]: member for key, member in members.items()})
