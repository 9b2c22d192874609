"""Keys that are in no variable: those that `workshop login` stored, and those from a command."""

import os
import threading
import time
from pathlib import Path

import msgspec

from workshop.types.errors import WorkshopError
from workshop.util import locks
from workshop.util.files import read_limited, write_atomically, writing
from workshop.util.secrets import without
from workshop.util.text import one_line

LONGEST_KEY = 8192
_COMMAND_SECONDS = 60
_LARGEST_FILE = 2**20


class KeyFile:
    """Maps slots to keys, in a private file. Each use reads it, so a process sees a new login."""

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
        with writing(self.path):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with locks.holding_folder(self.path.parent):
                keys = {name: value for name, value in (self.read() | {slot: key}).items() if value}
                if self.path.exists():
                    self.path.chmod(0o600)
                write_atomically(self.path, msgspec.json.encode(keys), 0o600)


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


class KeyCommand:
    """A provider's `api_key_command`. It is run when the key is first needed, and not again."""

    def __init__(self, provider: str, words: tuple[str, ...], folder: Path) -> None:
        self.key = ""
        self.label = f"api_key_command of [providers.{provider}]"
        self._words, self._folder = words, folder
        self._lock = threading.Lock()
        self._fault, self._failed_at = "", 0.0

    @property
    def has_failed(self) -> bool:
        return bool(self._fault and not self.key)

    def run(self) -> str:
        """Return the key. It blocks, perhaps while a password manager asks to be unlocked."""
        with self._lock:
            # Rounds that wait together share one failure, and a later one tries again.
            if not (self.key or (self._fault and time.monotonic() < self._failed_at + 5)):
                try:
                    self.key = self._first_line()
                except WorkshopError as error:
                    self._fault, self._failed_at = str(error), time.monotonic()
            if not self.key:
                raise WorkshopError(f"the {self.label} {self._fault}")
            return self.key

    def _first_line(self) -> str:
        import subprocess

        program, *arguments = self._words
        try:
            done = subprocess.run(
                [os.path.expanduser(program), *arguments],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_SECONDS,
            )
        except OSError as error:
            advice = "give the program and each argument as an item of the list"
            raise WorkshopError(f"can't start '{program}': {error.strerror}; {advice}") from None
        except subprocess.TimeoutExpired:
            advice = "if it waits to be unlocked, run it by itself first"
            raise WorkshopError(f"gave no key in {_COMMAND_SECONDS} s; {advice}") from None
        printed, said = (data.decode("utf-8-sig", "replace") for data in (done.stdout, done.stderr))
        if done.returncode:
            reason = one_line(without(printed.split(), said.strip().rpartition("\n")[2]), 200)
            raise WorkshopError(
                f"ended with status {done.returncode}: {reason or 'it said nothing'}"
            )
        try:
            return _checked(printed.strip().partition("\n")[0])
        except WorkshopError:
            raise WorkshopError("must print the key, as one word on its first line") from None
