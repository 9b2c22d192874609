"""Cuts a reply's JSON Schema down to what hosted providers can enforce.

Bounds and patterns are left out: the host checks every reply against the whole schema.
"""

from typing import Any

from workshop.messages import Json

_KEPT = ("type", "description", "enum", "const")
_UNSUPPORTED = ("allOf", "prefixItems", "patternProperties", "$dynamicRef")
_MAX_NODES = 2000


class _Inexpressible(Exception):
    pass


def closed(schema: Json, *, all_required: bool = False) -> Json | None:
    """Close every object of `schema` and fill in its references. Return None if that fails."""
    nodes = 0

    def convert(node: Any, inside: tuple[str, ...]) -> Json:
        nonlocal nodes
        nodes += 1
        if not isinstance(node, dict) or nodes > _MAX_NODES or any(w in node for w in _UNSUPPORTED):
            raise _Inexpressible
        if reference := node.get("$ref"):
            if reference in inside:
                raise _Inexpressible
            return convert(_target(schema, reference), (*inside, reference))
        result = {word: node[word] for word in _KEPT if word in node}
        kinds = node.get("type", [])
        if options := node.get("anyOf") or node.get("oneOf"):
            if "properties" in node:
                raise _Inexpressible
            return {"anyOf": [convert(option, inside) for option in options]}
        if "object" in kinds or "properties" in node:
            fields, required = node.get("properties") or {}, node.get("required") or []
            if node.get("additionalProperties", not fields) is not False:
                raise _Inexpressible
            if set(required) - set(fields) or (all_required and set(fields) - set(required)):
                raise _Inexpressible
            result.setdefault("type", "object")
            result["properties"] = {name: convert(each, inside) for name, each in fields.items()}
            result |= {"required": required, "additionalProperties": False}
        if "array" in kinds:
            result["items"] = convert(node.get("items"), inside)
        if not result.keys() - {"description"}:
            raise _Inexpressible
        return result

    try:
        return convert(schema, ())
    except _Inexpressible:
        return None


def for_openai(schema: Json) -> Json | None:
    """Make the format that both of OpenAI's protocols take. It is strict if no answer is lost."""
    if schema.get("type") != "object":
        return None
    strict = closed(schema, all_required=True)
    return {"name": "reply", "schema": strict or schema, "strict": bool(strict)}


def _target(schema: Json, reference: str) -> Any:
    if not reference.startswith("#/"):
        raise _Inexpressible
    node: Any = schema
    for name in reference.split("/")[1:]:
        node = node.get(name) if isinstance(node, dict) else None
    return node
