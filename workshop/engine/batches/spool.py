"""A batch's own copy of its rows, on disk, so that the table is read once and may then change."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from workshop.engine.batches.jobs import Job

_PAGE_ROWS = 400
_PAGE_BYTES = 2**20


class Spool:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` closes it.)
        self._ends = [0]  # of each page
        self.count = 0

    def add(self, job: Job) -> None:
        self._file.write(msgspec.json.encode(job) + b"\n")
        self.count += 1
        if self.count % _PAGE_ROWS == 0 or self._file.tell() - self._ends[-1] > _PAGE_BYTES:
            self._ends.append(self._file.tell())

    def pages(self) -> Iterator[list[Job]]:
        """Yield the jobs a page at a time. Several readers may be under way at once."""
        self._file.flush()
        for start, end in zip(self._ends, [*self._ends[1:], self._file.tell()], strict=True):
            yield _decoder.decode_lines(os.pread(self._file.fileno(), end - start, start))

    def close(self) -> None:
        self._file.close()


_decoder = msgspec.json.Decoder(Job)
