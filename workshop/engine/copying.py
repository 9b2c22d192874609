"""Copies this machine's runs and stores into the shared journal. The local ones stay."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from workshop.errors import WorkshopError
from workshop.journal import Journal, SqliteJournal
from workshop.journal.postgres.journal import PostgresJournal
from workshop.paths import is_within
from workshop.records import RunRecord
from workshop.runtime.store import check_path


class Copied(Struct):
    runs: int = 0
    files: int = 0
    left_out: list[str] = []  # each with its reason


def copy_journal(data: Path, shared: Journal) -> Copied:
    """Copy what the shared journal lacks. The rest is left alone, so this is safe to repeat."""
    assert isinstance(shared, PostgresJournal)
    copied = Copied()
    for folder in (*sorted(data.glob("stores/*")), *sorted(data.glob("runs/*/stores/*"))):
        _copy_store(folder, str(folder.relative_to(data)), shared, copied)
    with contextlib.closing(SqliteJournal(data)) as local:
        for run in _runs_in(local):
            if run.status == "running":
                copied.left_out.append(f"run {run.label} is running; copy again when it has ended")
            elif not shared.with_id(run.id):
                shared.pin(local.library(run.library))
                if shared.create(run, local.entries(run.id, superseded=True)):
                    copied.runs += 1
                else:
                    copied.left_out.append(f"another run there has the name {run.name}")
    return copied


def _runs_in(journal: Journal) -> Iterator[RunRecord]:
    for run in reversed(journal.runs(with_batches=True)):
        yield run
        if run.is_batch:
            yield from (journal.find(row.id) for row in journal.rows_of(run.id))


def _copy_store(folder: Path, key: str, shared: PostgresJournal, copied: Copied) -> None:
    for path in _files_in(folder):
        name, data = str(path.relative_to(folder)), path.read_bytes()
        with shared.changing_store(key, "", []) as rows:
            if (there := rows.get(name)) is None:
                rows.put(name, data)
                copied.files += 1
            elif there != data:
                copied.left_out.append(f"{path} differs from the file that is there")


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        with contextlib.suppress(WorkshopError):  # No script could have read it.
            check_path(str(path.relative_to(folder)))
            if path.is_file() and is_within(path, folder):
                yield path
