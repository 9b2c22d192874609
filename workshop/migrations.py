"""Upgrades what earlier releases stored, as it is read, so that other code knows only today's form.

A database's tables are upgraded by the files in its journal's `schema` folder. A batch can be
upgraded only beside its table, which `batches/migration.py` does.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.types.spending import Spending
from workshop.util.text import decode


def run_record(stored: Json) -> RunRecord:
    """Read a run's record of any format."""
    record = msgspec.convert(stored, RunRecord)
    if (tokens := int(stored.get("tokens", 0))) != record.tokens:  # Format 1 kept only the total.
        record.spent = Spending(tokens)
    if "sandbox" not in stored["settings"]:  # Up to format 3, it was in the outcome.
        record.settings.sandbox = bool(stored.get("outcome", {}).get("sandbox"))
    return record


def event(stored: Json) -> Json:
    """Add the fields that the last event of an early recording lacks."""
    is_end = stored.get("kind") == "run_finished"
    return {"output": None, "resume": None} | stored if is_end else stored


def has_made_store_change(intent: Json, args: Json, locate: Callable[[str], Path]) -> bool:
    """Judge an intent of format 1. If half of an append was made, take that back.

    It holds the file's `size` before an append, or the digest of its text `after` another change.
    """
    if intent.keys().isdisjoint(("size", "after")) or not (file := locate(args["path"])).is_file():
        return False
    content = file.read_bytes()
    if "size" not in intent:
        return bool(intent["after"] == hashlib.sha256(decode(content)[0].encode()).hexdigest())
    added, wanted = content[intent["size"] :], args["text"].encode()
    if 0 < len(added) < len(wanted) and wanted.startswith(added):
        os.truncate(file, intent["size"])
    return added.startswith(wanted)


def trusted_digests(stored: bytes) -> tuple[str, str | None]:
    """Read a record of trust from before it had parts: a project's digest, and its .mcp.json's."""
    lines = stored.decode("ascii", "replace").split("\n")
    return lines[0], lines[-2] if len(lines) > 3 else None
