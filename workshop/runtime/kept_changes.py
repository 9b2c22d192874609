"""The changes that outlive the turns which a fork has left out, and of which its model must hear.

They are in a file, since a front end restores files while another process may own the run.
"""

import json
from pathlib import Path

import msgspec

from workshop.util.files import write_atomically, writing

KeptChanges = dict[int, list[str]]  # by the number of the message that they go with
_FILE = "kept_changes.json"
_MOST_NAMED = 30
_NOTE = (
    "[The user took back some turns of this conversation, and you no longer see them. "
    "Their changes to these may remain, so look again before you rely on them:"
)


def load(run_folder: Path) -> KeptChanges:
    try:
        return msgspec.convert(
            json.loads((run_folder / _FILE).read_bytes()), KeptChanges, str_keys=True
        )
    except (OSError, ValueError, msgspec.ValidationError):
        return {}


def save(run_folder: Path, kept: KeptChanges) -> None:
    path = run_folder / _FILE
    if any(kept.values()) or path.exists():
        with writing(path):
            run_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, json.dumps(kept).encode(), 0o600)


def for_fork(parents: KeptChanges, at: int, names: list[str]) -> KeptChanges:
    """What the parent's model was told from message `at` on is lost too, so it is told again."""
    lost = [name for number, told in parents.items() if number >= at for name in told]
    return {number: told for number, told in parents.items() if number < at} | {at: lost + names}


def note(run_folder: Path, message: int) -> str | None:
    names = list(dict.fromkeys(load(run_folder).get(message, ())))
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED:,} more"]
    return "\n- ".join([_NOTE, *names]) + "]" if names else None
