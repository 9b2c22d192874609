"""Empty folders that stand where a protected path is missing, since a mount needs a place.

Removing one would undo the mount in every sandbox that uses it. So each command holds a shared lock
on it, and the last one to end removes it. Git does not see an empty folder.
"""

import fcntl
import os
import stat
from contextlib import suppress

_MODE = stat.S_ISVTX | 0o700  # No one else has a use for the sticky bit on a private folder.


def is_placeholder(path: str | os.PathLike[str]) -> bool:
    try:
        return _is_marked(path) and not os.listdir(path)
    except OSError:
        return False


def is_real(path: str | os.PathLike[str]) -> bool:
    """Say whether something other than a placeholder is at `path`."""
    return os.path.lexists(path) and not is_placeholder(path)


def _is_marked(path: str | os.PathLike[str]) -> bool:
    return os.lstat(path).st_mode & ~stat.S_ISGID == stat.S_IFDIR | _MODE


def hold(path: str) -> int | None:
    """Make sure that `path` exists, and return a lock on it if it is a placeholder."""
    while True:
        with suppress(FileExistsError):
            os.mkdir(path, _MODE)
        with suppress(FileNotFoundError):
            if not _is_marked(path):
                return None
            lock = os.open(path, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock).st_nlink and os.path.samestat(os.fstat(lock), os.lstat(path)):
                return lock
            os.close(lock)  # Another command removed it while we waited.


def release(path: str, lock: int) -> None:
    with suppress(OSError):  # Another command still holds it, or the user has put a file in it.
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock), os.lstat(path)):
            os.rmdir(path)
    os.close(lock)
