"""Starts a module of this package as a process of its own."""

import asyncio
import marshal
import sys
from pathlib import Path
from typing import Any

_BOOT = (
    "import marshal, sys; sys.path.append(sys.argv[1]); "
    "__import__(sys.argv[2], fromlist=['main']).main(*marshal.load(sys.stdin.buffer))"
)


async def start(module: str, *arguments: Any, **options: Any) -> asyncio.subprocess.Process:
    """Calls the module's `main(*arguments)`. Its stdin stays open until we close it, or die."""
    process = await asyncio.create_subprocess_exec(
        # Isolated, so that no file of the workspace is ever imported; without site, for speed.
        *(sys.executable, "-I", "-S", "-X", "utf8", "-W", "ignore", "-c", _BOOT),
        *(str(Path(__file__).parents[2]), f"{__package__}.{module}"),
        stdin=asyncio.subprocess.PIPE,
        start_new_session=True,
        **options,
    )
    assert process.stdin
    process.stdin.write(marshal.dumps(arguments))
    return process
