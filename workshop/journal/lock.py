"""File locks show which runs have a process. The system drops one however its process ends."""

import fcntl
import os
import time
from pathlib import Path

from workshop.locks import try_lock


def is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


class RunLock:
    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor: int | None = descriptor

    @classmethod
    def take(cls, path: Path) -> "RunLock | None":
        """Lock the file, or return None if the run has an owner."""
        while True:
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
            # A file with no link was released, and so removed, after we opened it.
            if try_lock(descriptor, fcntl.LOCK_EX) and os.fstat(descriptor).st_nlink:
                return cls(path, descriptor)
            os.close(descriptor)
            if is_held(path):
                return None
            time.sleep(0.001)  # Another process was only testing the lock.

    def release(self) -> None:
        if self._descriptor is not None:
            self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = None
