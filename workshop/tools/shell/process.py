"""Runs one command, with or without walls, and proves that the walls hold on this machine."""

import contextlib
import os
import selectors
import shutil
import socket
import sys
import tempfile
from asyncio.subprocess import DEVNULL, STDOUT
from pathlib import Path

from workshop.tools.base import ToolError
from workshop.tools.sandbox.confinement import Confinement
from workshop.tools.sandbox.network import Network
from workshop.tools.sandbox.walls import Walls, Wrapper
from workshop.util.processes import Child
from workshop.util.text import one_line

_PROBE_SECONDS = 20
# It says "tried" only if the last attempt could be made.
_ATTEMPTS = """
: "${BASH:?bash is not installed}"
for file in made ../outside kept/file absent; do (echo changed >$file) 2>/dev/null; done
cat ../secret/file 2>/dev/null
mktemp >/dev/null 2>&1 || echo "mktemp failed"
if xcode-select -p >/dev/null 2>&1; then git --version >/dev/null 2>&1 || echo "git failed"; fi
(: </dev/tcp/127.0.0.1/$PORT) 2>/dev/null
"$PYTHON" -I -S -c '
from _socket import AF_UNIX, socket
try: socket(AF_UNIX).connect("../socket")
except OSError: pass
print("tried")'
"""
_verdicts: list[str | None] = []


async def start(
    child: Child,
    line: str,
    folder: Path,
    environment: dict[str, str],
    confinement: Confinement | None = None,
) -> None:
    """Start a shell with no input, and with its stderr in its stdout."""
    wrapper = await confinement.open(folder) if confinement else Wrapper()
    kept = {name: text for name, text in environment.items() if name not in wrapper.withheld}
    try:
        await child.start(
            [*wrapper.prefix, shutil.which("bash") or "/bin/sh", "-c", line],
            kept | {"PWD": str(folder)} | wrapper.environment,
            stdin=DEVNULL,
            stderr=STDOUT,
            pass_fds=wrapper.descriptors,
            cwd=folder,
        )
    finally:
        for descriptor in wrapper.descriptors:
            os.close(descriptor)


async def probe() -> str | None:
    """Return why the sandbox does not work here, or None. Each process tests it only once."""
    if not _verdicts:
        _verdicts.append(await find_fault())
    return _verdicts[0]


async def find_fault() -> str | None:
    # The sandbox replaces /tmp, so files there would be safe even from walls that did nothing else.
    parent = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
    try:
        with tempfile.TemporaryDirectory(prefix="workshop-", dir=parent) as folder:
            return await _try_walls(Path(folder))
    except (ToolError, OSError) as error:
        return str(error)


async def _try_walls(root: Path) -> str | None:
    work, output = root / "work", bytearray()
    for folder in (work / "kept", root / "secret"):
        folder.mkdir(parents=True)
    (root / "secret/file").write_text("the secret")
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        socket.create_server(str(root / "socket"), family=socket.AF_UNIX) as file_socket,
        contextlib.closing(Network()) as network,
    ):
        protected = (work / "kept", work / "absent")
        walls = Walls((work,), protected, (root / "secret",), root / "tmp", network, root / "data")
        python, number = os.path.realpath(sys.executable), str(port.getsockname()[1])
        environment = {"PATH": os.defpath, "PYTHON": python, "PORT": number}
        with contextlib.closing(Confinement(walls)) as confinement:
            child = Child(take=output.extend, leaves_nothing=True)
            await start(child, _ATTEMPTS, work, environment, confinement)
            try:
                await child.wait(_PROBE_SECONDS)
            finally:
                await child.stop()
        with selectors.DefaultSelector() as selector:  # `select` fails with many files open.
            for listener in (port, file_socket):
                selector.register(listener, selectors.EVENT_READ)
            reached = [key.fileobj for key, _ in selector.select(0)]
    if b"tried" not in output:
        return f"a command can't start in it ({one_line(output.decode(errors='replace').strip())})"
    faults = {
        "could not write to its workspace": not (work / "made").exists(),
        "could not use mktemp": b"mktemp failed" in output,
        "could not use Apple's git": b"git failed" in output,
        "wrote outside its workspace": (root / "outside").exists(),
        "wrote to a protected path": (work / "kept/file").exists() or (work / "absent").is_file(),
        "read a hidden file": b"the secret" in output,
        "reached a port of the host": port in reached,
        "reached a socket of the host": file_socket in reached,
    }
    found = [fault for fault, has_happened in faults.items() if has_happened]
    return f"a trial command {', '.join(found)}" if found else None
