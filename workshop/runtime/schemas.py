"""Checks values against the JSON Schemas of tools and replies."""

import contextlib
import functools
import itertools
import json
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FunctionType, SimpleNamespace
from typing import Any

from workshop.providers.model_json import read_value
from workshop.tools.base import ORDER, SCHEMA_MAPS
from workshop.types.errors import Failure
from workshop.types.messages import Json
from workshop.util.text import one_line

MAX_CPU_SECONDS = 2.0
MAX_PATTERN_SIZE = 200_000  # items, once its counted repeats are written out

_deadline: ContextVar[float] = ContextVar("deadline")

_LISTS = {"required", "enum", "anyOf", "allOf", "oneOf", "prefixItems"}
_FENCED = re.compile(r"```[a-zA-Z]*[ \t]*\r?\n(.*)```", re.S)
_MOST_PROBLEMS = 5


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Within this block, a `limited` validator raises `TimeoutError` once its time is spent."""
    token = _deadline.set(time.thread_time() + MAX_CPU_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


@functools.cache
def limited(dialect: Any) -> Any:
    """Derive a validator class that minds the time limit in every keyword and pattern."""
    from jsonschema import _utils, validators

    # jsonschema has no setting for its regex engine, and four keywords reach `re`, some through
    # helpers. So we run copies of its functions that see our names, and leave its own untouched.
    ours: dict[str, Any] = {"re": SimpleNamespace(search=_search)}
    helpers = _copies(vars(_utils), ours)
    helpers["equal"] = _timed(helpers["equal"])  # uniqueItems compares every pair
    ours |= {name: helper for name, helper in helpers.items() if isinstance(helper, FunctionType)}
    modules = {check.__module__: check.__globals__ for check in dialect.VALIDATORS.values()}
    copies = {name: _copies(module, ours) for name, module in modules.items()}
    keywords = {
        keyword: _timed(copies[check.__module__].get(check.__name__, check))
        for keyword, check in dialect.VALIDATORS.items()
    }
    extend: Any = validators.extend
    return extend(dialect, keywords)


def _copies(module: dict[str, Any], replacements: dict[str, Any]) -> dict[str, Any]:
    """Copy a module's names, so that the functions which it defines see the replacements."""
    names = module | replacements
    for name, value in module.items():
        if isinstance(value, FunctionType) and value.__globals__ is module:
            names[name] = FunctionType(value.__code__, names, name, value.__defaults__)
    return names


def _seconds_left() -> float:
    if (seconds := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return seconds


def _timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        _seconds_left()
        return function(*arguments)

    return timed


def _search(pattern: str, text: str) -> object:
    return _compiled(pattern).search(text, timeout=_seconds_left())


@functools.lru_cache(maxsize=64)
def _compiled(pattern: str) -> Any:
    import regex

    # Unlike `re`, `regex` writes out counted repeats, so (a{9999}){9999} would fill the memory.
    if _size(re._parser.parse(pattern)) > MAX_PATTERN_SIZE:  # type: ignore[attr-defined]
        raise ValueError("a pattern's repeat counts are too large; use minLength")
    return regex.compile(pattern, regex.VERSION0, cache_pattern=False)


def _size(node: Any) -> int:
    """Count the items of a parsed pattern, each as many times as it must repeat."""
    match getattr(node, "data", node):
        case (operation, (int(least), _, body)) if str(operation).endswith("_REPEAT"):
            return max(least, 1) * _size(body)
        case (operation, _) if str(operation) in ("LITERAL", "IN"):
            return 1
        case [*children]:
            return max(1, sum(map(_size, children)))
    return 0


def normalised(schema: Any) -> Json:
    """Fix a schema from Lua, where an empty array and an empty object look the same."""
    if not isinstance(schema, dict):
        raise Failure("lua", "a schema must be a table with names, such as { type = 'object' }")
    members = {key: _member(key, value) for key, value in schema.items()}
    properties, order = members.get("properties"), members.pop(ORDER, members.get("required"))
    if isinstance(properties, dict) and isinstance(order, list):
        members["properties"] = in_order(properties, order)
    return members


def in_order(fields: Json, names: Iterable[Any]) -> Json:
    """Put `names` first. Lua sorts keys, but a model writes fields in the order it is shown."""
    first = (name for name in names if isinstance(name, str) and name in fields)
    return dict.fromkeys(first) | fields


def as_declared(value: Any, schema: Any) -> Any:
    """Return `value` with the keys of each object in the order of its schema."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list) and "items" in schema:
        return [as_declared(item, schema["items"]) for item in value]
    if isinstance(value, dict) and isinstance(names := schema.get("properties"), dict):
        return {
            key: as_declared(child, names.get(key)) for key, child in in_order(value, names).items()
        }
    return value


def _member(key: str, value: Any) -> Any:
    def nested(item: Any) -> Any:
        return normalised(item) if isinstance(item, dict) else item

    if key in _LISTS and value == {}:
        return []
    if key in SCHEMA_MAPS and isinstance(value, dict):
        return {name: nested(item) for name, item in value.items()}
    if key in ("enum", "const", "default"):
        return value
    return list(map(nested, value)) if isinstance(value, list) else nested(value)


@functools.lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    import jsonschema
    import referencing

    schema = normalised(json.loads(text))
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise Failure("lua", f"the schema is not valid: {one_line(error.message, 200)}") from None
    # With a registry of its own it fetches nothing that a `$ref` names.
    return limited(kind)(_without_dialects(schema), registry=referencing.Registry())


def _without_dialects(schema: Any, is_map: bool = False) -> Any:
    """Remove each `$schema`, at which jsonschema would switch to a class with no time limit."""
    if isinstance(schema, list):
        return list(map(_without_dialects, schema))
    if not isinstance(schema, dict):
        return schema
    if is_map:  # Its keys are the author's names, not keywords.
        return {name: _without_dialects(value) for name, value in schema.items()}
    return {
        key: value if key in ("enum", "const") else _without_dialects(value, key in SCHEMA_MAPS)
        for key, value in schema.items()
        if key != "$schema"
    }


def problems_of(value: Any, schema: Json) -> list[str]:
    return [
        one_line(f"{'.'.join(map(str, error.path))}: " * bool(error.path) + _short(error), 300)
        for error in _errors(value, schema, _MOST_PROBLEMS)
    ]


def _errors(value: Any, schema: Json, most: int = 1000) -> list[Any]:
    try:
        validator = _validator(json.dumps(schema))
        with time_limit():
            return list(itertools.islice(validator.iter_errors(value), most))
    except TimeoutError:
        message = "checking against the schema takes too long; simplify its patterns"
        raise Failure("lua", message) from None
    except Failure:
        raise
    except Exception as error:  # a $ref that leads nowhere, a pattern too large to compile
        raise Failure("lua", f"the schema can't be used: {one_line(str(error), 200)}") from None


def _short(error: Any) -> str:
    """Shorten the value that an error quotes, which would crowd out what is wrong with it."""
    shown = repr(error.instance)
    message = str(error.message).replace(shown, one_line(shown, 60))
    if error.validator == "maxLength":
        message += f" ({len(error.instance)} characters; the most is {error.validator_value})"
    return message


def as_meant(value: Any, schema: Json) -> Any:
    """Drop each null that the schema forbids, since models write null for a field they omit."""
    if "null" not in (text := json.dumps(value)):
        return value
    value = json.loads(text)
    for error in _errors(value, schema):
        if error.instance is None and error.path and isinstance(error.path[-1], str):
            *within, name = error.path
            functools.reduce(operator.getitem, within, value).pop(name, None)
    return value


def retyped(arguments: Any, schema: Json) -> Any:
    """Convert each value of a type that the schema can't take there, if it has one reading."""
    misfits = [error for error in _errors(arguments, schema) if _is_of_wrong_type(error)]
    arguments = json.loads(json.dumps(arguments)) if misfits else arguments
    for error in misfits:
        if (value := _other_reading(error)) is not None:
            *within, name = error.path
            functools.reduce(operator.getitem, within, arguments)[name] = value
    return arguments


def _is_of_wrong_type(error: Any) -> bool:
    branches = error.context or [error]
    is_here = all(
        branch.validator == "type" and branch.instance is error.instance for branch in branches
    )
    return bool(error.path) and is_here


def _other_reading(error: Any) -> Any:
    """Models write "3" for 3, a list as JSON text, and one object for a list of one."""
    given, wanted = error.instance, set[str]()
    for branch in error.context or [error]:
        kinds = branch.validator_value
        wanted.update(kinds if isinstance(kinds, list) else [kinds])
    if isinstance(given, str):
        text = given.strip()
        with contextlib.suppress(ValueError, RecursionError):
            value = read_value(text.lower() if text in ("True", "False") else text)
            return None if isinstance(value, str) else value
    if isinstance(given, dict) and given and "array" in wanted:
        return [given]
    return None


def argument_problem(arguments: Any, schema: Json) -> str | None:
    problems = problems_of(arguments, schema)
    return f"the arguments do not fit the tool: {'; '.join(problems)}" if problems else None


def read_reply(text: str, schema: Json) -> tuple[Any, list[str]]:
    """Return the value in a reply, which may be in a code fence, and what is wrong with it."""
    fenced = None if text.lstrip().startswith(("{", "[")) else _FENCED.search(text)
    try:
        value = read_value(fenced[1] if fenced else text)
    except (ValueError, RecursionError) as error:
        return None, [f"it is not JSON ({error})"]
    value = as_meant(value, schema)
    return value, problems_of(value, schema)
