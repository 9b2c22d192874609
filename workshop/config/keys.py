"""The keys that `workshop login` has stored, in a file that only the user can read."""

import os
from pathlib import Path

import msgspec

from workshop import locks
from workshop.errors import WorkshopError
from workshop.files import read_limited, write_atomically

LONGEST_KEY = 8192
_LARGEST_FILE = 2**20


class KeyFile:
    """Maps slots to keys. It is read at each use, so a running process sees a new login."""

    def __init__(self, data: Path) -> None:
        self.path = data / "keys.json"

    def read(self) -> dict[str, str]:
        if not os.path.exists(self.path):
            return {}
        try:
            return msgspec.json.decode(read_limited(self.path, _LARGEST_FILE), type=dict[str, str])
        except (msgspec.DecodeError, UnicodeError):  # The decoder's message could quote a key.
            raise WorkshopError(
                f"{self.path} is damaged; delete it, and run `workshop login` again"
            ) from None

    def store(self, slot: str, typed: str) -> None:
        self._change(slot, _checked(typed))

    def remove(self, slot: str) -> bool:
        """Return False if there was no such key."""
        if is_there := slot in self.read():
            self._change(slot, None)
        return is_there

    def _change(self, slot: str, key: str | None) -> None:
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with locks.holding_folder(self.path.parent):
                keys = {name: it for name, it in (self.read() | {slot: key}).items() if it}
                if self.path.exists():
                    self.path.chmod(0o600)
                write_atomically(self.path, msgspec.json.encode(keys), 0o600)
        except OSError as error:
            raise WorkshopError(f"can't write {self.path}: {error.strerror}") from None


def _checked(typed: str) -> str:
    """Drop what is copied along with a key. No message quotes it."""
    key = typed.strip().strip("\"'")
    if not key:
        raise WorkshopError("no key was given, so nothing was stored")
    if len(key) > LONGEST_KEY or not (key.isascii() and key.isprintable()) or " " in key:
        raise WorkshopError(
            f"that is not a key, which is one word of up to {LONGEST_KEY:,} ASCII characters; "
            "copy it again"
        )
    return key
