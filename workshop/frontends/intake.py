"""What the servers take in: requests for the offered agents, files, and lines of JSON-RPC."""

import contextlib
import json
import os
import re
import select
import tempfile
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from workshop.agentfile import AgentEntry
from workshop.engine import Engine
from workshop.types.errors import Code, WorkshopError
from workshop.types.messages import UPLOADS, Json
from workshop.util.text import one_line, size

MAX_LINE_BYTES = 64 * 2**20
_STDIN, _CHUNK, _EDGE = 0, 2**16, 512
_INVALID_REQUEST = -32600
# Clients write a request's id either before its params or after them.
_ID = rb'"id"\s*:\s*(-?(?:0|[1-9]\d{0,17})|"[\w:.-]*")\s*'
_OTHER = rb'\s*"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*'
_FIRST_ID = re.compile(rb"\s*\{(?:%b,)*\s*%b," % (_OTHER, _ID))
_LAST_ID = re.compile(rb",\s*%b(?:,%b)*\}\s*\Z" % (_ID, _OTHER))


class Offered:
    """A view of the catalog that leaves out the agents that are not offered.

    Like the catalog, it reads the folders afresh on every call.
    """

    def __init__(self, engine: Engine, names: Iterable[str] = ()) -> None:
        """An unknown name raises here, so that a misspelt flag stops the server at its start."""
        self._engine = engine
        self._names = sorted({engine.catalog.find(name).name for name in names})

    def includes(self, name: str) -> bool:
        return not self._names or unicodedata.normalize("NFC", name) in self._names

    def entries(self) -> list[AgentEntry]:
        return [entry for entry in self._engine.catalog.entries() if self.includes(entry.name)]

    def find(self, name: str) -> AgentEntry:
        """A withheld agent and an unknown one get the same error, so that it reveals neither."""
        if not self.includes(name):
            raise WorkshopError(
                f"no agent named '{one_line(name)}' is offered here; "
                f"there is only {', '.join(self._names)}",
                code=Code.NO_SUCH_AGENT,
            )
        return self._engine.catalog.find(name)


class Upload(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[^/\x00]{1,255}\Z")]
    data: bytes  # JSON carries it as base64.


@contextlib.contextmanager
def as_files(uploads: Sequence[Upload]) -> Iterator[tuple[str, ...]]:
    """Yield the uploads as private temporary files, since a run takes attachments by path."""
    if not uploads:
        yield ()
        return
    with tempfile.TemporaryDirectory(prefix=UPLOADS) as folder:
        paths = [Path(folder, str(at), upload.name) for at, upload in enumerate(uploads)]
        for path, upload in zip(paths, uploads, strict=True):
            try:
                path.parent.mkdir()
                path.write_bytes(upload.data)
            except OSError as error:
                raise WorkshopError(f"can't attach {upload.name}: {error.strerror}") from None
        try:
            yield tuple(map(str, paths))
        except WorkshopError as error:
            message = re.sub(rf"{re.escape(folder)}/\d+/", "", error.message)
            raise WorkshopError(message, code=error.code, remedy=error.remedy) from None


def guard_stdin(limit: int, refuse: Callable[[Json], object]) -> None:
    """Put a filter in front of stdin. On its own thread, it calls `refuse` with the error reply."""
    source, (reading, writing) = os.dup(_STDIN), os.pipe()
    os.dup2(reading, _STDIN)
    os.close(reading)

    def pass_on() -> None:
        with contextlib.suppress(OSError, RuntimeError), open(writing, "wb") as sink:
            for line in _lines(source, limit):
                if isinstance(line, dict):
                    refuse(line)
                else:
                    sink.write(line)
                    sink.flush()

    threading.Thread(target=pass_on, daemon=True).start()


def _lines(source: int, limit: int) -> Iterator[bytearray | Json]:
    line, length = bytearray(), 0
    # The descriptor is non-blocking if it shares a socket with stdout.
    while select.select([source], [], []) and (chunk := os.read(source, _CHUNK)):
        for piece in re.findall(rb"[^\n]*\n|[^\n]+", chunk):
            line += piece
            if (length := length + len(piece)) > limit:
                del line[_EDGE:-_EDGE]
            if piece.endswith(b"\n"):
                yield line if length <= limit else _refusal(line, limit)
                line, length = bytearray(), 0
    yield line if length <= limit else _refusal(line, limit)


def _refusal(edges: bytearray, limit: int) -> Json:
    found = _FIRST_ID.match(edges) or _LAST_ID.search(edges)
    message = f"the message is over the limit of {size(limit)}; send a part of it"
    error = {"code": _INVALID_REQUEST, "message": message}
    return {"jsonrpc": "2.0", "id": json.loads(found[1]) if found else None, "error": error}
