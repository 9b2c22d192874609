"""Builds the walls on Linux, out of mounts and namespaces.

A Unix socket is reached through its file, even on a read-only mount, and a VM's socket ignores
network namespaces. So neither kind can be made. A connected pair, which many runtimes need, can.
Where Landlock can tell the host's Unix sockets from a command's own, that decides on them instead.
"""

import asyncio
import errno
import functools
import os
import shutil
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workshop.tools.base import ToolError
from workshop.tools.sandbox.network import python, system_program
from workshop.tools.sandbox.walls import TMP, GitFolders, Walls, Wrapper, guarded_places, is_open
from workshop.util.files import real_path
from workshop.util.git import GitError, git

# Each processor has its audit number, and its numbers for the calls socket and socketpair.
_PROCESSORS = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}
_IO_URING_SETUP = 425  # A ring can make sockets without a system call.
_X32_CALLS = 0x40000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _PROCESSOR, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM


_CREATE_RULESET, _ASK_VERSION, _KNOWS_SOCKETS = 444, 1, 9
# This runs inside, since Landlock forbids mounts. It closes each Unix socket that was made outside
# the command, unless it is in the folder of the first argument. Moves between folders stay allowed.
_CLOSE_HOSTS_SOCKETS = """
import _signal, ctypes, posix, sys
call, number = ctypes.CDLL(None).syscall, ctypes.c_long
MOVE, CONNECT = 1 << 13, 1 << 16
def packed(value, size): return value.to_bytes(size, sys.byteorder)
rules = call(444, packed(MOVE | CONNECT, 8), number(8), 0)
for folder, access in (("/", MOVE), (sys.argv[1], CONNECT)):
    if folder:
        call(445, rules, 1, packed(access, 8) + packed(posix.open(folder, posix.O_PATH), 4), 0)
if call(446, rules, 0):
    sys.exit("the sandbox can't close the host's sockets")
for ignored in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(ignored, _signal.SIG_DFL)
posix.execv(sys.argv[2], sys.argv[2:])
"""

_ROOT = Path("/")
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"),
    *("--new-session", "--die-with-parent"),
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
    # Root may change the kernel's settings through these files without any capability.
    *("--remount-ro", "/proc"),
)


@functools.cache
def allows_own_sockets() -> bool:
    try:
        import ctypes
    except ImportError:
        return False
    version: int = ctypes.CDLL(None).syscall(_CREATE_RULESET, None, None, _ASK_VERSION)
    return version >= _KNOWS_SOCKETS


def prefix(shared_folder: str) -> list[str]:
    """Return the words that must precede a command which runs under `program`."""
    return [*python(_CLOSE_HOSTS_SOCKETS), shared_folder] if allows_own_sockets() else []


def socket_filter() -> bytes:
    if (machine := os.uname().machine) not in _PROCESSORS:
        raise ToolError(f"the sandbox has no socket filter for {machine} processors")
    processor, make_socket, make_pair = _PROCESSORS[machine]
    unix = [socket.AF_UNIX] if allows_own_sockets() else []
    families = _allow_only(socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, *unix)
    # A datagram socket could send to any address, even as one of a pair.
    kinds = _step(_AND, 0xF) + _allow_only(socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
    refuse = _step(_RETURN, _REFUSE)
    calls = [
        _step(_LOAD, _CALL),
        _when(_IF_AT_LEAST, _X32_CALLS, refuse),
        _when(_IF_EQUAL, _IO_URING_SETUP, refuse),
        _when(_IF_EQUAL, make_socket, _step(_LOAD, _FIRST_ARGUMENT) + families),
        _when(_IF_EQUAL, make_pair, _step(_LOAD, _SECOND_ARGUMENT) + kinds),
        _step(_RETURN, _ALLOW),
    ]
    return _step(_LOAD, _PROCESSOR) + _when(_IF_EQUAL, processor, b"".join(calls)) + refuse


def _allow_only(*values: int) -> bytes:
    allowed = (_when(_IF_EQUAL, value, _step(_RETURN, _ALLOW)) for value in values)
    return b"".join(allowed) + _step(_RETURN, _REFUSE)


def _when(test: int, value: int, steps: bytes) -> bytes:
    return _step(test, value, otherwise_skip=len(steps) // 8) + steps


def _step(operation: int, value: int, otherwise_skip: int = 0) -> bytes:
    return struct.pack("HBBI", operation, 0, otherwise_skip, value)


async def wrapper(walls: Walls, folder: Path) -> Wrapper:
    writable = {real_path(path) for path in walls.writable}
    if _ROOT in writable:
        raise ToolError("the workspace is /, which leaves the sandbox nothing to keep out")
    protected = set(guarded_places(walls))
    mounts = ["--bind", str(walls.temporary), str(TMP), *_mounts(walls, writable, protected)]
    bubblewrap, program = system_program("bwrap", "bubblewrap"), socket_filter()
    # A commit replaces the index, which a mount over it would prevent.
    copies = _indexes(() if walls.opens_git else walls.hidden, writable)
    indexes = await asyncio.to_thread(dict, copies)
    for index, descriptor in indexes.items():
        mounts += ["--ro-bind-data", str(descriptor), index]
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(program)
    options = [*_ISOLATION, *mounts, "--seccomp", str(reading), "--chdir", str(real_path(folder))]
    # The host may have sockets in a workspace, so /tmp is shared only if it holds none.
    shared = "" if any(TMP in path.parents for path in writable) else str(TMP)
    return Wrapper(
        [*walls.network.entrance(), bubblewrap, *options, "--", *prefix(shared)],
        {"TMPDIR": str(TMP)},
        [reading, *indexes.values()],
    )


def _indexes(hidden: tuple[Path, ...], writable: set[Path]) -> Iterator[tuple[str, int]]:
    """Yield the path of each git index that lists a hidden file, and an open copy to stand in.

    The copy marks those files as unchanged, or `git diff` would fail on them.
    """
    for repository in set(filter(None, map(GitFolders.around, writable))):
        with suppress(GitError, OSError):
            if not (marks := repository.missing_marks(hidden)):
                continue
            folder, index = repository.top, repository.own / "index"
            with tempfile.TemporaryDirectory() as temporary:
                copy = shutil.copy2(index, temporary)
                for mark, names in marks.items():
                    marking = ("update-index", "--no-split-index", f"--{mark}", "-z", "--stdin")
                    git(folder, *marking, variables={"GIT_INDEX_FILE": copy}, stdin=names)
                yield str(index), os.open(copy, os.O_RDONLY)


def _mounts(walls: Walls, writable: set[Path], protected: set[Path]) -> list[str]:
    hidden = {real_path(path) for path in walls.hidden if os.path.exists(path)}
    # The host's /tmp is out of sight already, and so is what lies inside something hidden.
    covered = {TMP, *hidden}
    hidden = {path for path in hidden if is_open(path, writable, covered)}
    read_only = {_ROOT, *protected, *hidden}
    plan: dict[Path, tuple[str, ...]] = {}
    for path in writable:
        if TMP in path.parents:  # This keeps the way to it out of the run's temporary folder.
            plan[Path(*path.parts[:3])] = ("--tmpfs",)
    # A mount point can't be renamed, so nothing can be moved aside together with its parent.
    parents = {parent for path in read_only for parent in path.parents} - read_only
    pinned = [parent for parent in parents if is_open(parent, writable, read_only)]
    plan |= {path: ("--bind", str(path)) for path in (*pinned, *writable)}
    plan |= {path: ("--ro-bind", str(path)) for path in protected if os.path.lexists(path)}
    plan |= {cache: ("--bind", str(view)) for cache, view in walls.network.layers.items()}
    emptied = [path for path in hidden if os.path.isdir(path)]
    plan |= {
        path: ("--tmpfs",) if path in emptied else ("--ro-bind", os.devnull) for path in hidden
    }
    words = [word for path in sorted(plan) for word in (*plan[path], str(path))]
    return words + [word for path in emptied for word in ("--remount-ro", str(path))]
