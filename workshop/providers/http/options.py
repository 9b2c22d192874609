"""The fields and tools that a request can go without, and which of them each model has refused."""

import re
from collections.abc import Iterator, Sequence

from workshop.messages import Json
from workshop.providers.base import ProviderError, Refusal
from workshop.providers.encoding import dump

# A complaint often names no field. These are then dropped in turn, the least useful first.
_SUSPECTS: dict[Refusal | None, tuple[str, ...]] = {
    Refusal.THINKING: (
        *("reasoning.summary", "reasoning.effort", "reasoning_effort", "reasoning"),
        *("thinking", "chat_template_kwargs", "output_config.effort"),
    ),
    Refusal.SCHEMA: ("response_format", "text.format", "output_config.format"),
}
_TOOL_NUMBER = r"(?:tools|function_declarations)[.\[](\d+)"


class OptionalParts:
    """Remembers each refusal for one model and one value, since another value may be taken."""

    def __init__(self, optional_fields: Sequence[str]) -> None:
        self._named = optional_fields
        self._all = dict.fromkeys([*optional_fields, *_SUSPECTS[Refusal.THINKING]])
        self._refused: set[bytes] = set()

    def remove_refused(self, fields: Json) -> list[str]:
        """Take out of `fields` what their model has refused, and return their names."""
        removed = []
        for path, key in self._in_use(fields) if self._refused else ():
            if key in self._refused:
                _remove(fields, path)
                removed.append(f"`{path}`")
        for tool in list(fields.get("tools", ())) if self._refused else ():
            if _tool_key(fields, tool) in self._refused:
                fields["tools"].remove(tool)
                removed.append(f"the tool `{_tool_name(tool)}` for its schema")
        if fields.get("tools") == []:
            del fields["tools"]
        return removed

    def mark_refused(self, error: ProviderError, fields: Json) -> bytes | None:
        """Mark what `error` is about as refused, and return a key for `unmark`."""
        if error.refusal is Refusal.SCHEMA and (tool := _tool_named_in(str(error), fields)):
            self._refused.add(key := _tool_key(fields, tool))
            return key
        in_use = dict(self._in_use(fields))
        named = [path for path in self._named if re.search(rf"\b{re.escape(path)}\b", str(error))]
        for path in (*named, *_SUSPECTS.get(error.refusal, ())):
            if path in in_use:
                self._refused.add(in_use[path])
                return in_use[path]
        return None

    def unmark(self, keys: Sequence[bytes]) -> None:
        """Send these again, since the request was refused without them too."""
        self._refused.difference_update(keys)

    def _in_use(self, fields: Json) -> Iterator[tuple[str, bytes]]:
        for path in self._all:
            outer, _, name = path.rpartition(".")
            holder = fields.get(outer) if outer else fields
            if isinstance(holder, dict) and name in holder:
                yield path, dump([fields.get("model"), path, holder[name]])


def _tool_named_in(complaint: str, fields: Json) -> Json | None:
    """Find the tool that a complaint names or numbers. Of several numbers, the last counts."""
    tools: list[Json] = fields.get("tools", [])
    for tool in tools:
        if re.search(rf"(function|tool) ['\"`]{re.escape(_tool_name(tool))}['\"`]", complaint):
            return tool
    places = re.findall(_TOOL_NUMBER, complaint.partition("\n")[0])
    return tools[int(places[-1])] if places and int(places[-1]) < len(tools) else None


def _tool_name(tool: Json) -> str:
    return str(tool.get("function", tool).get("name"))


def _tool_key(fields: Json, tool: Json) -> bytes:
    return dump([fields.get("model"), tool])


def _remove(fields: Json, path: str) -> None:
    outer, _, name = path.rpartition(".")
    (fields[outer] if outer else fields).pop(name)
    if outer and not fields[outer]:
        del fields[outer]
