"""Erases runs, and copies this machine's runs and stores into the shared journal."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from workshop.journal import Journal, SqliteJournal
from workshop.runtime.file_history import Copies, snapshots_folder
from workshop.runtime.project import Project
from workshop.runtime.snapshot_repository import Repository
from workshop.runtime.store import check_path
from workshop.tools import worktrees
from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.records import RunRecord
from workshop.util.files import is_within, real_path, write_atomically
from workshop.util.threads import on_thread

if TYPE_CHECKING:  # It needs the `postgres` extra.
    from workshop.journal.postgres.journal import PostgresJournal

_AT_ONCE = 200  # Each run's lease is held meanwhile, and may take a file descriptor.


class Copied(Struct):
    runs: int = 0
    files: int = 0
    left_out: list[str] = []  # each with its reason


def copy_journal(project: Project) -> Copied:
    """Copy what the shared journal lacks. The rest is left alone, so this is safe to repeat."""
    if project.journal.is_local:
        raise WorkshopError("there is nowhere to copy to; set [journal] url in workshop.toml")
    data, shared, copied = project.config.data, cast("PostgresJournal", project.journal), Copied()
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


def _copy_store(folder: Path, key: str, shared: "PostgresJournal", copied: Copied) -> None:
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


async def forget(project: Project, records: Sequence[RunRecord]) -> None:
    """Erase runs, and a batch's rows, leaving none of their text behind."""
    repositories: dict[Path, Repository] = {}
    is_any_deleted = False
    try:
        for start in range(0, len(records), _AT_ONCE):
            repositories |= await delete(project, records[start : start + _AT_ONCE])
            is_any_deleted = True
    finally:
        # These steps rewrite all that is left, so they are taken once however many runs went.
        if is_any_deleted:
            project.journal.scrub()
        for repository in repositories.values():
            await on_thread(repository.prune)


async def delete(project: Project, records: Sequence[RunRecord]) -> dict[Path, Repository]:
    """Delete runs, or none if any is live or has unsaved work. Return the repositories to prune."""
    journal, data, repositories = project.journal, project.config.data, {}
    with contextlib.ExitStack() as held:
        for record in records:
            held.callback(journal.own(record.id, record.label).release)
        runs = [*records, *(row for record in records for row in _rows_with_files(project, record))]
        for run in runs:
            await worktrees.check_removable(project.worktrees_folder(run))
        journal.forget(*records)
        _remove_typed(project.config.typing_history, records)
        for run in runs:
            await worktrees.remove_all(Path(run.workspace), project.worktrees_folder(run))
            shutil.rmtree(project.run_folder(run), ignore_errors=True)
            _remove_upload(project, run)
            Copies(data, run).forget()
            repositories[snapshots_folder(data, run)] = repository = Repository(data, run)
            if repository.has_snapshots():
                await on_thread(repository.release)
    return repositories


async def forget_older(project: Project, before: float) -> tuple[list[RunRecord], list[str]]:
    """Erase the runs that ended before that time. Return them, and why any others were kept."""
    old, kept = list[RunRecord](), list[str]()
    for run in project.journal.runs(before=before, with_batches=True):
        try:
            if run.status not in ("completed", "failed", "cancelled", "interrupted"):
                raise WorkshopError(f"it is {run.status}")
            for record in (run, *_rows_with_files(project, run)):
                await worktrees.check_removable(project.worktrees_folder(record))
            old.append(run)
        except WorkshopError as error:
            kept.append(f"{run.label}: {error}")
    await forget(project, old)
    return old, kept


def _remove_typed(history: Path, runs: Sequence[RunRecord]) -> None:
    """The terminal writes each entry of its history under the id of the run on screen."""
    ids = "|".join(re.escape(run.id) for run in runs)
    with contextlib.suppress(FileNotFoundError):
        rest, count = re.subn(rf"\n# (?:{ids})\n(?:\+.*\n)*".encode(), b"", history.read_bytes())
        if count:
            write_atomically(history, rest, 0o600)


def _remove_upload(project: Project, run: RunRecord) -> None:
    """The panel keeps an uploaded table and its output in a folder of their own."""
    if state := run.settings.batch:
        folder = Path(state.output).parent
        if folder.parent == real_path(project.config.data / "batches"):
            shutil.rmtree(folder, ignore_errors=True)


def _rows_with_files(project: Project, batch: RunRecord) -> list[RunRecord]:
    if not batch.is_batch:
        return []
    journal, folders = project.journal, project.run_folder(batch).parent
    if live := journal.runs(batch=batch.id, status="running", limit=1):
        raise WorkshopError(
            f"a row of batch {batch.label} is live in another process; cancel it first",
            remedy=Remedy("cancel", live[0].id),
            code=Code.RUN_IS_LIVE,
        )
    rows = (row.id for row in journal.rows_of(batch.id))
    return [journal.find(row) for row in rows if os.path.isdir(os.path.join(folders, row))]
