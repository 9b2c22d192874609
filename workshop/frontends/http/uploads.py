"""Receives the files that a page sends with a message."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from workshop.errors import WorkshopError
from workshop.frontends.http.bodies import Body


class Upload(Body):
    name: Annotated[str, Meta(pattern=r"^[^/\x00]{1,255}\Z")]
    data: bytes  # JSON carries it as base64


class WithUploads(Body):
    uploads: Annotated[list[Upload], Meta(max_length=50)] = field(default_factory=list)


def upload_bytes(limit: int) -> int:
    """Return how many bytes of files fit in a request of `limit` bytes, as base64."""
    return limit * 3 // 4


@contextlib.contextmanager
def as_files(uploads: Sequence[Upload]) -> Iterator[tuple[str, ...]]:
    """Yield the uploads as private temporary files, since a run takes attachments by path."""
    if not uploads:
        yield ()
        return
    with tempfile.TemporaryDirectory(prefix="workshop-") as folder:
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
