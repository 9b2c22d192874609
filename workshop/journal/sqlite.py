"""Runs in one SQLite file. A file lock says who owns a run, and a socket is its channel."""

import asyncio
import contextlib
import fcntl
import logging
import os
import re
import sqlite3
import stat
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from workshop.journal.base import (
    CHANGING,
    FIELDS,
    MOST_LINE_BYTES,
    SEQS,
    UNSPACED,
    Journal,
    JournalError,
    Serve,
    Streams,
    columns,
)
from workshop.journal.entries import FORMAT, FROM_LUA, Entry
from workshop.types.records import RunRecord
from workshop.util import locks, open_files
from workshop.util.locks import try_lock
from workshop.util.text import to_json

MOUNTS = Path("/proc/self/mounts")

_NETWORK_KINDS = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "ceph", "lustre", "gpfs", "beegfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.rclone", "fuse.s3fs", "fuse.gcsfuse"),
}

_MOST_PATH_BYTES = 100  # of a socket's address

_BUSY_SECONDS = 0.25  # SQLite waits in silence, so `locks` takes over after this.
_SCHEMA = Path(__file__).with_name("schema")  # Each file leads to the format of its number.
_SELECT = f"SELECT {', '.join(FIELDS)} FROM runs"
_CREATE = (
    f"INSERT INTO runs ({', '.join(FIELDS)}) VALUES ({', '.join('?' * len(FIELDS))})"
    " ON CONFLICT DO NOTHING"
)
_SAVE = f"UPDATE runs SET {', '.join(f'{name} = ?' for name in CHANGING)} WHERE id = ?"
# The schema's trigger keeps only declared args for a search, and a script's text is in no event.
_KEEP_TEXT = f"""
    REPLACE INTO given SELECT key, lower(json_extract(body, '$.program.args')) || ' ' || text
    FROM entries JOIN starts USING (key) WHERE key >= ?1 AND key < ?1 + {SEQS}
        AND iif(json_valid(body), NOT json_extract(body, '$.program.declares_args'), 0)
"""

_MOST_ROWS_AT_ONCE = 100
_TERMS = "CREATE VIRTUAL TABLE IF NOT EXISTS temp.terms USING fts5vocab(main, words, row)"


def is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


class RunLock:
    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor: int | None = descriptor

    @classmethod
    def take(cls, path: Path) -> "RunLock | None":
        """Lock the file, or return None if the run has an owner."""
        while True:
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
            # A file with no link was released, and so removed, after we opened it.
            if try_lock(descriptor, fcntl.LOCK_EX) and os.fstat(descriptor).st_nlink:
                return cls(path, descriptor)
            os.close(descriptor)
            if is_held(path):
                return None
            time.sleep(0.001)  # Another process was only testing the lock.

    def release(self) -> None:
        if self._descriptor is not None:
            self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = None


def network_file_system(folder: Path) -> str | None:
    """Name the kind of file system that holds `folder`, if Linux says that it is a remote one."""
    try:
        lines = os.fsdecode(MOUNTS.read_bytes()).split("\n")
    except OSError:
        return None
    kinds = {_unescaped(fields[1]): fields[2] for line in lines if (fields := line.split(" "))[2:]}
    real = folder.resolve()
    kind = next((kinds[at] for at in map(str, (real, *real.parents)) if at in kinds), None)
    return kind if kind in _NETWORK_KINDS else None


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def address(live: Path, run: str) -> Path:
    path = live / f"{run}.sock"
    if len(bytes(path)) <= _MOST_PATH_BYTES:
        return path
    folder = Path(f"/tmp/workshop-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise PermissionError(f"{folder} is not private")
    return folder / path.name


class SqliteJournal(Journal):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "runs.db"
        self.live = folder / "live"  # a lock for each run that has a process
        self._connection: sqlite3.Connection | None = None
        self._is_syncing = False

    def close(self) -> None:
        if self._connection:
            with locks.suspension_deferred():  # The last to close locks the file to tidy it.
                self._connection.close()
            self._connection = None

    def create(self, run: RunRecord, entries: Sequence[Entry]) -> bool:
        with self._writing() as db:
            made = db.execute(_CREATE, columns(run, FIELDS))
            if made.rowcount and made.lastrowid:
                _insert(db, made.lastrowid * SEQS, entries)
                if not run.settings.takes_input:
                    db.execute(_KEEP_TEXT, [made.lastrowid * SEQS])
        return bool(made.rowcount)

    def append(
        self, run: RunRecord, entries: Sequence[Entry], marks: Mapping[int, int] | None = None
    ) -> None:
        # Entries that Lua sent change nothing in the run's row.
        save = not entries or any(entry.kind not in FROM_LUA for entry in entries)
        with self._writing(synced=any(entry.kind == "intent" for entry in entries)) as db:
            _insert(db, base := self._base(run.id), entries)
            if marked := [(mark, base + seq) for seq, mark in (marks or {}).items()]:
                db.executemany("UPDATE entries SET superseded = ? WHERE key = ?", marked)
            if save:
                db.execute(_SAVE, [*columns(run, CHANGING), run.id])

    def forget(self, *runs: RunRecord) -> None:
        # The search index is written out after each statement, so one deletes the entries of all.
        keys = """
            SELECT runs.key FROM json_each(?1) CROSS JOIN runs
            WHERE runs.id = value OR runs.batch = value
        """
        ids = [to_json([run.id for run in runs])]
        with self._writing() as db:
            db.execute(
                f"DELETE FROM entries WHERE key IN (SELECT entries.key FROM ({keys}) AS run"
                f" CROSS JOIN entries ON entries.key > run.key * {SEQS}"
                f" AND entries.key < (run.key + 1) * {SEQS})",
                ids,
            )
            db.execute(f"DELETE FROM runs WHERE key IN ({keys})", ids)

    def scrub(self) -> None:
        self._change("INSERT INTO words (words) VALUES ('optimize')")
        with self._open() as db, contextlib.suppress(locks.StillLocked):
            if _is_worth_shrinking(db):
                locks.wait_until(lambda: _try_to_shrink(db), self.path)
            locks.wait_until(lambda: _try_to_empty_wal(db), self.path)

    @contextlib.asynccontextmanager
    async def serving(self, run: str, serve: Serve) -> AsyncIterator[None]:
        path = address(self.live, run)
        server = await asyncio.start_unix_server(serve, path, limit=MOST_LINE_BYTES)
        try:
            path.chmod(0o600)
            yield
        finally:
            server.close()
            path.unlink(missing_ok=True)

    async def connect(self, run: str) -> Streams:
        return await asyncio.open_unix_connection(address(self.live, run), limit=MOST_LINE_BYTES)

    def _take(self, run: str) -> RunLock | None:
        with self._open():
            return RunLock.take(self.live / f"{run}.lock")

    def _query(self, query: str, *values: Any) -> list[Any]:
        with self._open() as db:
            return db.execute(query, values).fetchall()

    def _change(self, statement: str, *values: Any) -> None:
        with self._writing() as db:
            db.execute(statement, values)

    def _mentions(self, word: str) -> tuple[str, list[str]]:
        said = " ".join(f'"{part}"*' for part in re.findall(r"[^\W_]+", word)) or '""'
        among = f"SELECT rowid / {SEQS} FROM words WHERE words MATCH ?"
        if re.search(UNSPACED, word):  # The index can't tell where its words begin.
            among, said = f"SELECT key / {SEQS} FROM said WHERE instr(text, ?)", word
        elif word.isalnum():
            said = " OR ".join([said, *(f'"{term}"' for term in self._unspaced_terms(word))])
        return (
            f"key IN ({among})"
            " OR instr(lower(id || ' ' || agent || ' ' || coalesce(name, '')), lower(?))"
            " OR instr(lower(' ' || title), lower(' ' || ?))"
            f" OR key IN (SELECT given.key / {SEQS} FROM given WHERE instr(text, lower(?)))"
        ), [said, word, word, word]

    def _unspaced_terms(self, word: str) -> list[str]:
        """Find the indexed terms that hold `word` after unspaced text, as 新しいMacBook does."""
        with self._open() as db:
            db.execute(_TERMS)
            query = "SELECT term FROM temp.terms WHERE term >= ? AND term GLOB ? LIMIT 500"
            rows = db.execute(query, [UNSPACED[1], f"*{UNSPACED}{word.lower()}*"])
            return [term for (term,) in rows]

    def _damaged(self, why: str) -> JournalError:
        return JournalError(self._explain(sqlite3.DatabaseError(why)))

    def _select(self, clause: str, *values: Any) -> list[RunRecord]:
        with self._open() as db:
            runs = [
                self._record(row) for row in db.execute(f"{_SELECT} {clause}", values).fetchall()
            ]
            for at, run in enumerate(runs):
                if run.status == "running" and not is_held(self.live / f"{run.id}.lock"):
                    # It may have finished since it was read.
                    row = db.execute(f"{_SELECT} WHERE id = ?", [run.id]).fetchone()
                    runs[at] = run = self._record(row) if row else run
                    if run.status == "running":
                        run.status = "interrupted"
            return runs

    @contextlib.contextmanager
    def _writing(self, *, synced: bool = False) -> Iterator[sqlite3.Connection]:
        """Open a transaction. Every commit survives kill -9, and a synced one a power cut too."""
        with self._open() as db:
            if synced != self._is_syncing:
                db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
                self._is_syncing = synced
            with locks.holding(lambda: _try(db, "BEGIN IMMEDIATE"), self.path), db:
                yield db

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self._connection = self._connection or self._connect()
            yield self._connection
        except locks.StillLocked as error:
            raise JournalError.from_wait(error) from None
        except (sqlite3.Error, OSError) as error:
            raise JournalError(self._explain(error)) from error

    def _connect(self) -> sqlite3.Connection:
        for folder in (self.path.parent, self.live):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite gives its other files the mode of this one.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        db = sqlite3.connect(
            self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        with locks.holding(lambda: _try(db, "PRAGMA user_version"), self.path):
            is_old = _format_of(db) < FORMAT  # The first read may lock the file to recover it.
        if is_old:
            self._migrate(db)
        if (found := _format_of(db)) > FORMAT:
            raise JournalError.too_new(self.path, found)
        db.execute("PRAGMA secure_delete = ON")  # so that `forget` leaves no old copy
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA fullfsync = ON")  # A Mac's plain fsync stops at the drive's cache.
        self._is_syncing = False
        if kind := network_file_system(self.path.parent):
            logging.getLogger("workshop").warning(
                f"warning: {self.path} is on a network file system ({kind}), where runs can be "
                "lost or damaged; set WORKSHOP_HOME to a folder on a local disk"
            )
        return db

    def _migrate(self, db: sqlite3.Connection) -> None:
        # Switching to WAL does not wait for other processes as statements do, so take turns.
        with locks.holding_folder(self.live):
            if missing := range(_format_of(db) + 1, FORMAT + 1):
                schema = "".join(
                    (_SCHEMA / f"{version}.sql").read_text("utf-8") for version in missing
                )
                locks.wait_until(lambda: _try(db, "PRAGMA journal_mode = WAL"), self.path)
                script = f"BEGIN IMMEDIATE; {schema} PRAGMA user_version = {FORMAT}; COMMIT;"
                locks.wait_until(lambda: _try(db, script), self.path)

    def _explain(self, error: Exception) -> str:
        if shortage := open_files.shortage(error):
            return f"can't use {self.path}: {shortage}"
        if isinstance(error, OSError | sqlite3.OperationalError):
            return (
                f"can't use {self.path}: {error}. All that was recorded is kept; check the free "
                "disk space and the folder's permissions, then try again or resume the run"
            )
        return (
            f"{self.path} is damaged ({error}) and was left as it is; move it aside to start "
            "afresh, and try `sqlite3 runs.db .recover` on a copy"
        )


def _insert(db: sqlite3.Connection, base: int, entries: Sequence[Entry]) -> None:
    """Insert many rows with each statement, since the search index is flushed after every one."""
    for first in range(0, len(entries), _MOST_ROWS_AT_ONCE):
        rows = entries[first : first + _MOST_ROWS_AT_ONCE]
        blanks = ", ".join(["(?1 + ?, ?, ?, ?, ?, ?, ?)"] * len(rows))
        db.execute(f"INSERT INTO entries VALUES {blanks}", [base, *chain.from_iterable(rows)])


def _try(db: sqlite3.Connection, statements: str) -> bool:
    """Run the statements, or return False if another connection's lock is in the way."""
    try:
        if ";" in statements:
            db.executescript(statements)
        else:  # This way it is compiled only once.
            db.execute(statements).fetchall()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        db.rollback()
        return False
    return True


def _is_worth_shrinking(db: sqlite3.Connection) -> bool:
    """Shrinking copies the whole file, so it waits until over a tenth of the file is free."""
    free, pages = db.execute("SELECT * FROM pragma_freelist_count, pragma_page_count").fetchone()
    return bool(free > pages / 10)


def _try_to_shrink(db: sqlite3.Connection) -> bool:
    with locks.suspension_deferred():
        return _try(db, "VACUUM")


def _try_to_empty_wal(db: sqlite3.Connection) -> bool:
    with locks.suspension_deferred():
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def _format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])
