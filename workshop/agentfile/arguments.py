"""Turns what the launcher was given into the `args` string that Lua receives."""

import json
import math
import re
from collections.abc import Mapping

from workshop.agentfile.agent import Agent
from workshop.types.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.util.files import too_long
from workshop.util.text import one_line, to_json

TYPES = {
    "string": "text",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
}
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "off", "0"), False)
_NUMBER = re.compile(r"[-+]?(\d[\d_]*(\.\d*)?|\.\d+)(e[-+]?\d+)?")

Scalar = str | bool | int | float


def from_text(text: str, type: str) -> Scalar | None:
    """Read `text` as a value of `type`, or return None if it is not one."""
    word = text.strip().lower()
    if type == "string":
        return text
    if type == "boolean":
        return _TRUTHS.get(word)
    if len(word) > 400 or not _NUMBER.fullmatch(word):
        return None
    try:
        return _as_number(float(word) if "." in word or "e" in word else int(word), type)
    except ValueError:
        return None


def _as_number(value: float, type: str) -> int | float | None:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if type == "integer" or isinstance(value, int):
        fits_lua = value == int(value) and -(2**63) <= value < 2**63
        return int(value) if fits_lua else None
    return value


def _fit(value: object, type: str) -> Scalar | None:
    if isinstance(value, str):
        return from_text(value, type)
    if isinstance(value, bool):
        return value if type == "boolean" else None
    if isinstance(value, int | float) and type in ("integer", "number"):
        return _as_number(value, type)
    return None


def check_args(pairs: Mapping[str, object], limit: int) -> None:
    """Refuse what a program may pass, but no run could record."""
    for name, value in pairs.items():
        what = f"the arg '{one_line(str(name))}'"
        try:
            text = value if isinstance(value, str) else json.dumps(value, default=repr)
        except (ValueError, TypeError, RecursionError):
            raise WorkshopError(
                f"{what} holds itself, is nested too deeply or is not JSON data; "
                "an arg is text, a number, true or false",
                code=Code.BAD_ARGUMENTS,
            ) from None
        if len(text.encode(errors="replace")) > limit:
            raise WorkshopError(too_long(what, limit).message, code=Code.BAD_ARGUMENTS)


def build_args(agent: Agent, pairs: Mapping[str, object], text: str) -> str:
    """Return the args as a checked JSON object with defaults, or `text` if none are declared."""
    if agent.args is None:
        if pairs:
            raise WorkshopError(
                f"{agent.stem} declares no args, so it cannot take '{one_line(next(iter(pairs)))}'"
                f"; pass plain text, or declare it under `args:` in {agent.file}",
                code=Code.BAD_ARGUMENTS,
            )
        return text

    given = _given(agent, pairs, text)
    known = "; it takes " + (", ".join(agent.args) or "none")
    problems = [
        f"{agent.stem} has no arg '{one_line(name)}'{did_you_mean(name[:80], agent.args) or known}"
        for name in [name for name in given if name not in agent.args][:10]
    ]
    values, usages = {}, []
    for name, arg in agent.args.items():
        value = given.get(name, arg.default)
        usage = f"--arg {name}={'true' if arg.type == 'boolean' else arg.type.upper()}"
        if (fitted := _fit(value, arg.type)) is not None:
            values[name] = fitted
        elif value is not None:
            found = one_line(json.dumps(value, ensure_ascii=False, default=repr), 40)
            usages.append(usage)
            problems.append(f"the arg '{name}' must be {TYPES[arg.type]}, not {found}")
        elif not arg.optional:
            about = f" ({one_line(arg.description)})" if arg.description else ""
            usages.append(usage)
            problems.append(f"{agent.stem} needs the arg '{name}'{about}")
    is_plain_text = text.strip() and not pairs and json_object(text) is None
    if problems and is_plain_text and _takes_text_apart(agent):
        return text
    if problems:
        shell = f"; try {' '.join(usages)}" if usages else ""
        raise WorkshopError("\n".join(problems), code=Code.BAD_ARGUMENTS, remedy=Remedy(hint=shell))
    return to_json(values)


def _takes_text_apart(agent: Agent) -> bool:
    """Say whether the H1 body reads `args` and builds `argv`, if the file uses that at all."""
    from workshop.agentfile.lua_names import names_in

    blocks = [names_in(block) for block in agent.root.blocks]
    reads_args = any(use.name == "args" for code in blocks for use in code.uses)
    sets_argv = any("argv" in code.globals for code in blocks)
    return reads_args and (sets_argv or not re.search(r"\bargv\b", agent.source))


def defaulted(agent: Agent, pairs: Mapping[str, object], text: str) -> list[str]:
    """List the args that the launcher left to the file's defaults."""
    return sorted(agent.args.keys() - _given(agent, pairs, text).keys()) if agent.args else []


def _given(agent: Agent, pairs: Mapping[str, object], text: str) -> dict[str, object]:
    written = json_object(text)
    if written and not written.keys() & (agent.args or {}).keys() and _unset_string(agent, pairs):
        written = None  # a JSON document that was piped in as the text to work on
    given = {
        name: value for name, value in {**(written or {}), **pairs}.items() if value is not None
    }
    if written is None and text.strip() and (name := _unset_string(agent, given)):
        given[name] = text
    return given


def _unset_string(agent: Agent, given: Mapping[str, object]) -> str | None:
    strings = (name for name, arg in (agent.args or {}).items() if arg.type == "string")
    return next((name for name in strings if given.get(name) is None), None)


def json_object(text: str) -> dict[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
