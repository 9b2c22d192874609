"""The database that all of a user's runs share."""

import contextlib
import hashlib
import json
import logging
import os
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import to_builtins

from workshop import locks
from workshop.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.journal.entries import FORMAT, FROM_LUA, Entry
from workshop.journal.lock import RunLock, is_held
from workshop.journal.mounts import network_file_system
from workshop.records import RunRecord
from workshop.text import to_json

_BUSY_SECONDS = 0.25  # SQLite waits in silence, so `locks` takes over after this
_SCHEMA = Path(__file__).with_name("schema")  # Each file leads to the format of its number.
_SEQS = 2**32
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"  # Thai to Chinese
_COLUMNS = "id name agent workspace library settings started updated status tokens title parent"
_FIELDS = (*_COLUMNS.split(), "outcome")
_FIGURES = ("spent", "carried")
_SELECT = f"SELECT {', '.join(_FIELDS)} FROM runs"


class JournalError(WorkshopError):
    """What a run keeps can't be read or written. The run is left as a crash would leave it."""

    code = Code.JOURNAL

    @classmethod
    def from_wait(cls, wait: locks.StillLocked) -> "JournalError":
        error = cls(f"{wait}, then try again or `workshop resume`. All that was recorded is kept")
        error.exit_code = wait.exit_code
        return error


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "runs.db"
        self.live = folder / "live"  # a lock for each run that has a process
        self._connection: sqlite3.Connection | None = None
        self._is_syncing = False

    def close(self) -> None:
        if self._connection:
            with locks.suspension_deferred():  # The last to close locks the file to tidy it.
                self._connection.close()
            self._connection = None

    # Runs

    def create(self, run: RunRecord, entries: Sequence[Entry]) -> bool:
        """False if another run has its name or its id."""
        with self._writing() as db:
            if db.execute(
                "SELECT 1 FROM runs WHERE name = ? OR id = ?", [run.name, run.id]
            ).fetchone():
                return False
            marks = ", ".join("?" * len(_FIELDS))
            db.execute(f"INSERT INTO runs ({', '.join(_FIELDS)}) VALUES ({marks})", _row(run))
            self._insert(db, run.id, entries)
        return True

    def append(
        self, run: RunRecord, entries: Sequence[Entry], marks: Mapping[int, int] | None = None
    ) -> None:
        """In one transaction: add entries, mark earlier ones by their seqs, and save `run`."""
        save = any(entry.kind not in FROM_LUA for entry in entries)  # Lua alone changes no run
        with self._writing(synced=any(entry.kind == "intent" for entry in entries)) as db:
            base = self._insert(db, run.id, entries)
            if marked := [(mark, base + seq) for seq, mark in (marks or {}).items()]:
                db.executemany("UPDATE entries SET superseded = ? WHERE key = ?", marked)
            if save:
                db.execute(
                    "UPDATE runs SET settings = ?, updated = ?, status = ?, tokens = ?, title = ?,"
                    " outcome = ?, library = ?, workspace = ? WHERE id = ?",
                    [
                        *(_stored(run.settings), run.updated, run.status, run.tokens),
                        *(run.title, _stored_outcome(run), run.library, run.workspace, run.id),
                    ],
                )

    def rename(self, run: RunRecord, name: str) -> bool:
        """False if another run goes by that name, or has it as its id."""
        with self._writing() as db:
            taken = "SELECT 1 FROM runs WHERE ? IN (name, id) AND id != ?"
            if db.execute(taken, [name, run.id]).fetchone():
                return False
            db.execute("UPDATE runs SET name = ? WHERE id = ?", [name, run.id])
        run.name = name
        return True

    def named(self, name: str) -> RunRecord | None:
        return next(iter(self._select("WHERE name = ?", name)), None)

    def with_id(self, run: str) -> RunRecord | None:
        return next(iter(self._select("WHERE id = ?", run)), None)

    def find(self, reference: str) -> RunRecord:
        """The run with this name, or whose id starts so."""
        if run := self.named(reference) or self.with_id(reference):
            return run
        start = reference.strip().lower()
        runs = self._select("WHERE substr(id, 1, ?) = ? LIMIT 6", len(start), start)
        if len(runs) == 1 and start:
            return runs[0]
        if runs and start:
            ids = ", ".join(run.id for run in runs)
            raise WorkshopError(f"'{reference}' is the start of several runs ({ids}); give more")
        names = [run.name for run in self.runs(limit=500) if run.name]
        hint = did_you_mean(reference, names) or "; `workshop runs` lists them"
        raise WorkshopError(f"there is no run '{reference}'{hint}", code=Code.NO_SUCH_RUN)

    def runs(
        self, words: str = "", *, workspace: str | None = None, limit: int = -1
    ) -> list[RunRecord]:
        """The latest first. Each of `words` starts a word that was said, or is in a label."""
        tests, values = ["1"], list[Any]()
        for word in words.split():
            said = " ".join(f'"{part}"*' for part in re.findall(r"[^\W_]+", word)) or '""'
            among = f"SELECT rowid / {_SEQS} FROM words WHERE words MATCH ?"
            if re.search(_UNSPACED, word):  # the index can't tell where its words begin
                among, said = f"SELECT key / {_SEQS} FROM said WHERE instr(text, ?)", word
            tests.append(
                f"(key IN ({among})"
                " OR instr(lower(id || ' ' || agent || ' ' || coalesce(name, '')), lower(?))"
                " OR instr(lower(' ' || title), lower(' ' || ?)))"
            )
            values += [said, word, word]
        if workspace is not None:
            tests.append("workspace = ?")
            values.append(workspace)
        order = "ORDER BY updated DESC, key DESC LIMIT ?"
        return self._select(f"WHERE {' AND '.join(tests)} {order}", *values, limit)

    def entries(
        self, run: str, *, after: int = 0, superseded: bool = False, kind: str = "%"
    ) -> list[Entry]:
        """The run's log in order, with or without what a resume has superseded."""
        with self._open() as db:
            base = self._base(db, run)
            rows = db.execute(
                "SELECT key - ?, kind, request, task, time, body, superseded FROM entries"
                " WHERE key > ? AND key < ? AND (? OR NOT superseded) AND kind LIKE ? ORDER BY key",
                [base, base + after, base + _SEQS, superseded, kind],
            )
            return list(map(Entry._make, rows))

    def has_set_aside(self, run: str) -> bool:
        """Whether an earlier attempt has left anything that may still be reused."""
        with self._open() as db:
            base = self._base(db, run)
            query = "SELECT 1 FROM entries WHERE key > ? AND key < ? AND superseded > 1 LIMIT 1"
            return bool(db.execute(query, [base, base + _SEQS]).fetchone())

    def waiting(self) -> list[RunRecord]:
        return self._select("WHERE status = 'waiting' ORDER BY updated")

    def latest_events(self, run: str, *, before: int, limit: int) -> list[Entry]:
        """The events before a seq, the latest first."""
        with self._open() as db:
            base = self._base(db, run)
            rows = db.execute(
                "SELECT key - ?, kind, request, task, time, body, superseded FROM entries"
                " WHERE key > ? AND key < ? AND kind IN ('event', 'note') AND NOT superseded"
                " ORDER BY key DESC LIMIT ?",
                [base, base, base + min(before, _SEQS), limit],
            )
            return list(map(Entry._make, rows))

    def task_events(self, run: str, task: str, *, after: int) -> list[Entry]:
        """One task's events in order, found without reading those of the others."""
        with self._open() as db:
            base = self._base(db, run)
            rows = db.execute(
                "SELECT key - ?, kind, request, task, time, body, superseded FROM entries"
                " WHERE task = ? AND key > ? AND key < ? AND kind IN ('event', 'note')"
                " AND NOT superseded ORDER BY key",
                [base, task, base + after, base + _SEQS],
            )
            return list(map(Entry._make, rows))

    def last_seq(self, run: str) -> int:
        with self._open() as db:
            base = self._base(db, run)
            last = db.execute("SELECT max(key) FROM entries WHERE key < ?", [base + _SEQS])
            return int(last.fetchone()[0]) - base

    def forget(self, run: RunRecord) -> None:
        """Erase the run, leaving none of its text in the file."""
        with self._writing() as db:
            base = self._base(db, run.id)
            db.execute("DELETE FROM entries WHERE key > ? AND key < ?", [base, base + _SEQS])
            db.execute("DELETE FROM runs WHERE id = ?", [run.id])
            db.execute("INSERT INTO words (words) VALUES ('optimize')")
        with self._open() as db, contextlib.suppress(locks.StillLocked):
            locks.wait_until(lambda: _try_to_empty_wal(db), self.path)

    def own(self, run: str, label: str) -> RunLock:
        with self._open():
            lock = RunLock.take(self.live / f"{run}.lock")
        if not lock:
            raise WorkshopError(
                f"run {label} is live in another process",
                code=Code.RUN_IS_LIVE,
                remedy=Remedy("attach", label),
            )
        return lock

    # The language library

    def pin(self, modules: Mapping[str, str]) -> str:
        text = to_json(modules)
        digest = hashlib.sha256(text.encode()).hexdigest()
        with self._open() as db:
            is_new = not db.execute("SELECT 1 FROM libraries WHERE hash = ?", [digest]).fetchone()
        if is_new:
            with self._writing() as db:
                db.execute("INSERT OR IGNORE INTO libraries VALUES (?, ?)", [digest, text])
        return digest

    def library(self, digest: str) -> dict[str, str]:
        with self._open() as db:
            row = db.execute("SELECT modules FROM libraries WHERE hash = ?", [digest]).fetchone()
            if not row or hashlib.sha256(row[0].encode()).hexdigest() != digest:
                raise sqlite3.DatabaseError("a run's Lua library is missing or changed")
            return dict(json.loads(row[0]))

    # SQLite

    def _select(self, clause: str, *values: Any) -> list[RunRecord]:
        with self._open() as db:
            runs = [_record(row) for row in db.execute(f"{_SELECT} {clause}", values).fetchall()]
            for at, run in enumerate(runs):
                if run.status == "running" and not is_held(self.live / f"{run.id}.lock"):
                    # It may have finished since it was read.
                    row = db.execute(f"{_SELECT} WHERE id = ?", [run.id]).fetchone()
                    runs[at] = run = _record(row) if row else run
                    if run.status == "running":
                        run.status = "interrupted"
            return runs

    def _base(self, db: sqlite3.Connection, run: str) -> int:
        row = db.execute("SELECT key FROM runs WHERE id = ?", [run]).fetchone()
        if not row:
            raise WorkshopError(f"run {run} has been forgotten")
        return int(row[0]) * _SEQS

    def _insert(self, db: sqlite3.Connection, run: str, entries: Sequence[Entry]) -> int:
        base = self._base(db, run)
        rows = [(base + entry.seq, *entry[1:]) for entry in entries]
        db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        return base

    @contextlib.contextmanager
    def _writing(self, *, synced: bool = False) -> Iterator[sqlite3.Connection]:
        """A transaction. Every commit survives kill -9, and a synced one a power cut too."""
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
        except (sqlite3.Error, OSError, json.JSONDecodeError, msgspec.MsgspecError) as error:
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
            raise JournalError(
                f"{self.path} has format {found}, and this Workshop reads up to {FORMAT}; "
                "upgrade Workshop. Nothing was changed"
            )
        db.execute("PRAGMA secure_delete = ON")  # so that `forget` leaves no old copy
        db.execute("PRAGMA synchronous = NORMAL")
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
                schema = "".join((_SCHEMA / f"{it}.sql").read_text("utf-8") for it in missing)
                locks.wait_until(lambda: _try(db, "PRAGMA journal_mode = WAL"), self.path)
                script = f"BEGIN IMMEDIATE; {schema} PRAGMA user_version = {FORMAT}; COMMIT;"
                locks.wait_until(lambda: _try(db, script), self.path)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, OSError | sqlite3.OperationalError):
            return (
                f"can't use {self.path}: {error}. All that was recorded is kept; check the free "
                "disk space and the folder's permissions, then try again or `workshop resume`"
            )
        return (
            f"{self.path} is damaged ({error}) and was left as it is; move it aside to start "
            "afresh, and try `sqlite3 runs.db .recover` on a copy"
        )


def _try(db: sqlite3.Connection, statements: str) -> bool:
    """Returns False if another connection's lock is in the way."""
    try:
        db.executescript(statements)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        db.rollback()
        return False
    return True


def _try_to_empty_wal(db: sqlite3.Connection) -> bool:
    with locks.suspension_deferred():
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def _format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _stored(value: msgspec.Struct) -> str:
    return to_json(to_builtins(value))


def _stored_outcome(run: RunRecord) -> str:
    """The `outcome` column also holds the figures behind `tokens`."""
    figures = {name: to_builtins(getattr(run, name)) for name in _FIGURES}
    return to_json(to_builtins(run.outcome) | figures)


def _row(run: RunRecord) -> list[Any]:
    nested = {"settings": _stored(run.settings), "outcome": _stored_outcome(run)}
    return [nested.get(name) or getattr(run, name) for name in _FIELDS]


def _record(row: Sequence[Any]) -> RunRecord:
    values = dict(zip(_FIELDS, row, strict=True))
    nested = {name: json.loads(values[name]) for name in ("settings", "outcome")}
    figures = {name: nested["outcome"].pop(name, {}) for name in _FIGURES}
    return msgspec.convert(values | nested | figures, RunRecord)
