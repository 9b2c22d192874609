"""A batch's output file: which batch it belongs to, also after a move, and how it is written."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from workshop.agentfile import AgentEntry
from workshop.batches.tables import Format, Line
from workshop.engine import new_run
from workshop.journal import Lease
from workshop.runtime.project import Project
from workshop.types.errors import Code, Pause, Remedy, WorkshopError
from workshop.types.options import BatchStart
from workshop.types.records import BatchState, RunRecord, Stamp

_FORESEEN_ROWS = 100  # Their results nearly always show every column, which saves a second pass.
# A workbook can only be written whole. It waits this long, and 20 times what it took last time.
_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR = 2, 20


def check_is_ours(state: BatchState) -> None:
    """Raise unless the file is missing, is empty, or has just what the batch wrote."""
    path = Path(state.output)
    if not path.exists():
        return
    if not path.is_file():
        raise WorkshopError(
            f"{path} is not a regular file; choose another output",
            remedy=Remedy(hint=" with --output"),
        )
    size = path.stat().st_size
    if not size or any(stamp.size == size and _starts_with(path, stamp) for stamp in state.stamps):
        return
    if state.stamps:
        raise WorkshopError(
            f"{path} has been changed since the batch wrote it; rename or remove it, and the "
            "batch writes it again without redoing a row",
            code=Code.OUTPUT,
        )
    raise WorkshopError(
        f"{path} exists, and no batch that is on record wrote it; remove it, or choose another "
        "output",
        remedy=Remedy(hint=" with --output"),
        code=Code.OUTPUT,
    )


def starts_as_written(path: Path, state: BatchState) -> bool:
    return path.is_file() and any(
        stamp.size and _starts_with(path, stamp) for stamp in state.stamps
    )


class OutputFile:
    """Saves a stamp ahead of each write, so that after a crash any other change can be told.

    `lines` yields all the rows that have ended, and `save` puts `state` in the journal.
    """

    def __init__(
        self,
        state: BatchState,
        form: Format,
        lines: Callable[[], Iterator[Line]],
        save: Callable[[], None],
    ) -> None:
        self._state, self._format, self._lines, self._save = state, form, lines, save
        self._path = Path(state.output)
        self._file: BinaryIO | None = None
        self._hash, self._size = hashlib.sha256(), 0
        self._is_in_order = True
        self._unwritten: list[bytes] = []
        self._is_behind, self._next_rewrite = False, 0.0

    def add(self, line: Line) -> None:
        """Take a row's line, for the next `flush`."""
        if self._format.make_room(line) or not self._file:
            return self.rewrite()
        self._is_in_order = False
        if (data := self._format.appended(line)) is None:
            self._is_behind = True
        else:
            self._unwritten.append(data)

    def flush(self) -> None:
        if self._file and self._is_behind and time.monotonic() > self._next_rewrite:
            return self.rewrite()
        if not (self._file and self._unwritten):
            return
        if os.fstat(self._file.fileno()).st_size != self._size:  # Someone has written to it.
            return self.rewrite()
        before, data, self._unwritten = self._stamp, b"".join(self._unwritten), []
        self._hash.update(data)
        self._size += len(data)
        self._state.stamps = [before, self._stamp]
        self._save()
        with self._reporting_faults():
            try:
                self._file.write(data)
                self._file.flush()
            except OSError:  # A part of the lines would fit neither stamp.
                self._close()
                os.truncate(self._path, before.size)
                raise
        self._state.stamps = [self._stamp]

    def rewrite(self) -> None:
        """Replace the file. Wherever a crash falls, the file that is left has a saved stamp."""
        state, draft = self._state, self._path.with_name(f".{self._path.name}.workshop-tmp")
        began = time.monotonic()
        with self._reporting_faults():
            self._close()
            check_is_ours(state)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            try:
                self._file = file = draft.open("x+b")
                if self._path.exists():
                    draft.chmod(self._path.stat().st_mode & 0o7777)
                for line in islice(self._lines(), _FORESEEN_ROWS):
                    self._format.make_room(line)
                while not self._write_all(file):
                    file.seek(0)
                    file.truncate()
                file.seek(0)
                self._hash, self._size = hashlib.file_digest(file, "sha256"), file.tell()
                state.stamps = [*state.stamps, self._stamp]
                self._save()
                draft.replace(self._path)
            except BaseException:
                self._close()
                draft.unlink(missing_ok=True)
                raise
        state.stamps = [self._stamp]
        self._is_in_order, self._is_behind, self._unwritten = True, False, []
        now = time.monotonic()
        self._next_rewrite = now + _LEAST_PAUSE_SECONDS + (now - began) * _PAUSE_FACTOR

    def finish(self) -> None:
        if not self._file:
            return
        try:
            if not self._is_in_order:
                self.rewrite()
        finally:
            self._close()

    def _write_all(self, file: BinaryIO) -> bool:
        """Write every line, and return False if a late row has added a column."""
        is_whole = True

        def lines() -> Iterator[Line]:
            nonlocal is_whole
            for line in self._lines():
                is_whole &= not self._format.make_room(line)
                yield line

        self._format.write(file, lines())
        return is_whole

    @property
    def _stamp(self) -> Stamp:
        return Stamp(self._size, self._hash.hexdigest())

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):  # The write that failed has been reported.
                file.close()

    @contextlib.contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Pause(
                f"can't write {self._path}: {error.strerror}; the finished rows are on record",
                code=Code.OUTPUT,
            ) from None


def _starts_with(path: Path, stamp: Stamp) -> bool:
    digest, size = hashlib.sha256(), stamp.size
    with path.open("rb") as file:
        while size and (piece := file.read(min(size, 2**20))):
            digest.update(piece)
            size -= len(piece)
    return digest.hexdigest() == stamp.digest


def find_batch_id(project: Project, start: BatchStart, agent: str, output: str) -> str:
    """Return the id of the batch that has this output, or else the id for a new one."""
    journal, moved = project.journal, None
    for batch in journal.batches():
        if batch.batch_state.output == output:
            return batch.id
        if not moved and batch.agent == agent and _has_moved_here(batch, start, Path(output)):
            moved = batch.id
    if moved:
        return moved
    # Two commands that begin at once must agree. A batch that has moved away keeps its id.
    for suffix in itertools.chain([""], (f" {number}" for number in itertools.count(2))):
        other = journal.with_id(new_id := new_run.run_id(f"batch {output}{suffix}"))
        if not (other and other.settings.batch) or other.settings.batch.output == output:
            break
    return new_id


@contextlib.contextmanager
def owning(project: Project, batch: str) -> Iterator[Lease]:
    """Take the batch's lease, and keep it unless the body raises."""
    try:
        lease = project.journal.own(batch, batch)
    except WorkshopError as error:
        if error.code is Code.RUN_IS_LIVE:
            message = (
                f"batch {batch} is writing that output in another process; wait for it, or end it"
            )
            raise WorkshopError(message, remedy=Remedy("cancel", batch), code=error.code) from None
        raise
    try:
        yield lease
    except BaseException:
        lease.release()
        raise


def follow_move(project: Project, batch: RunRecord, agent: AgentEntry, output: str) -> None:
    """Bring the record to where the output, the project and the agent's folder are now."""
    state, workspace = batch.batch_state, project.config.workspace
    if agent.name != batch.agent:
        return
    came_along = os.path.relpath(output, workspace) == os.path.relpath(
        state.output, batch.workspace
    )
    if str(workspace) != batch.workspace and (came_along or not os.path.isdir(batch.workspace)):
        project.relocate(batch, workspace)
    folder = Path(batch.settings.path).parent
    if agent.origin == "path" and not folder.exists():
        # The copy shares the record's settings, so only the agent's path and its store move.
        project.relocate(replace(batch, workspace=str(folder)), agent.path.parent)
    if state.output != output:
        state.output = output
        project.journal.append(batch, [])  # The user may yet be told to remove the file.


def place_today(batch: RunRecord, recorded: str) -> Path:
    """Return where a file of the batch is, now that its project may have moved."""
    path = Path(recorded)
    for former in reversed(batch.settings.former_workspaces):
        if path.is_relative_to(former) and not path.is_relative_to(batch.workspace):
            return Path(batch.workspace, path.relative_to(former))
    return path


def ctime_of(rows: object) -> int | None:
    """Return the table's ctime, which survives a move of its folder, and which no copy has."""
    with contextlib.suppress(OSError):
        return rows.stat().st_ctime_ns if isinstance(rows, Path) else None
    return None


def _has_moved_here(batch: RunRecord, start: BatchStart, output: Path) -> bool:
    """A file's name proves nothing, since an unrelated folder may have the same in it."""
    state = batch.batch_state
    if Path(state.output).name != output.name or os.path.exists(state.output):
        return False
    if starts_as_written(output, state):
        return True
    # Its output may have been empty, edited or removed, so its table can vouch for it too.
    has_table_moved = state.rows and state.rows_ctime and not os.path.exists(state.rows)
    is_its_table = state.rows_ctime == ctime_of(start.rows)
    return bool(has_table_moved and is_its_table) and not Path(state.output).parent.exists()
