"""What a run was given: its args, its input file, and the parts of a message."""

from workshop.agentfile.arguments import json_object
from workshop.messages import Json
from workshop.runtime.attachments import taken_apart
from workshop.text import to_json


def given(program: Json) -> list[tuple[str, str]]:
    """List each declared arg and then the input file, as a name and a text."""
    args = json_object(program["args"]) if program.get("declares_args") else None
    named = [
        (name, value if isinstance(value, str) else to_json(value))
        for name, value in (args or {}).items()
    ]
    file = program.get("input")
    return [*named, (file["path"], file["text"])] if file else named


def message_parts(message: str) -> Json:
    typed, attached = taken_apart(message)
    return {"typed": typed, "attached": attached} if attached else {}
