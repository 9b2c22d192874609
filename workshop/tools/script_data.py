"""Results that a script reads as data, and that are therefore never cut or reworded."""

from typing import Any

import msgspec

from workshop.tools.base import Result
from workshop.tools.output_limits import head

DEEPEST = 100  # Lua reads 128 levels, some of which the answer itself takes.


def for_script(text: str, data: Any) -> Result:
    """Make a result in which the script gets all of `data`, and the operator part of `text`."""
    return Result(head(text), data)


def parsed(text: str) -> Any:
    """Return the value of JSON that Lua can take, or None for any other text."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
    level = [value]
    for _ in range(DEEPEST):
        tables = (it for it in level if isinstance(it, dict | list))
        level = [member for it in tables for member in (it.values() if type(it) is dict else it)]
    return None if level else value
