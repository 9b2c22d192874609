"""JSON for what every round sends and records. msgspec is several times as fast as `json`."""

import json
from typing import Any

import msgspec

from workshop.util.text import to_json


def dump(value: Any) -> bytes:
    """Encode as `to_json` does, except that NaN becomes null and 1e+16 is written 1e16."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return to_json(value).encode()


def load(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return json.loads(text)  # This also reads NaN, and half of a surrogate pair.
