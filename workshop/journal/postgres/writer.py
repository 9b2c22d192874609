"""Commits the appends of all of a process's runs together, on a thread of its own.

A commit is one statement. So a process that is suspended holds no lock, and one whose connection
broke can simply send it again.
"""

import re
import threading
import time
import unicodedata
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from msgspec import Struct, field

from workshop.journal.base import CHANGING, SEQS, JournalError, columns
from workshop.journal.entries import Entry
from workshop.journal.postgres.database import Database, Unreachable
from workshop.types.errors import Code, WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.text import to_json

PATIENCE_SECONDS = 45  # for a server that is restarting
_MOST_INDEXED = 50_000  # characters of one text, well within what a tsvector holds
_RETRY_SECONDS = 0.5

INSERT_ENTRIES = """
INSERT INTO entries
SELECT {key}, kind, request, task, time, body, superseded, strip(to_tsvector('simple', said))
FROM json_to_recordset(%(entries)s::json) AS given (
    key bigint, kind text, request bigint, task text, time float8, body text, superseded smallint,
    said text
){rest}
"""
_IF_SAVED = " WHERE key >> 32 IN (TABLE saved) ON CONFLICT DO NOTHING"
_COMMIT = f"""
WITH saved AS (
    UPDATE runs SET {", ".join(f"{name} = given.{name}" for name in (*CHANGING, "owner"))}
    FROM json_populate_recordset(NULL::runs, %(runs)s::json) AS given
    WHERE runs.key = given.key AND runs.epoch = given.epoch
    RETURNING runs.key
), added AS (
    {INSERT_ENTRIES.format(key="key", rest=_IF_SAVED)}
), marked AS (
    UPDATE entries SET superseded = mark
    FROM unnest(%(keys)s::bigint[], %(marks)s::smallint[]) AS given (key, mark)
    WHERE entries.key = given.key AND given.key >> 32 IN (TABLE saved)
)
TABLE saved
"""


class Fenced(JournalError):
    """This process was given up for dead, and another has taken its run."""

    code = Code.RUN_IS_LIVE

    def __init__(self, run: str) -> None:
        super().__init__(f"run {run} has been taken over by another process, so this one stops")


class Hold(Struct, eq=False):
    """A run that this process owns, with what it has yet to commit."""

    run: str
    epoch: int
    key: int | None = None  # It has none until it is created.
    row: dict[str, Any] = {}
    entries: list[Entry] = []
    marks: dict[int, int] = {}
    committed: Future[None] = field(default_factory=Future)  # for the latest append
    fault: JournalError | None = None


class _Append(NamedTuple):
    hold: Hold
    row: dict[str, Any]
    entries: list[Entry]
    marks: dict[int, int]

    @property
    def base(self) -> int:
        return (self.hold.key or 0) * SEQS


class Writer:
    def __init__(self, database: Database, process: str) -> None:
        self._database, self._process = database, process
        self._due: dict[Hold, None] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_closing = False

    def add(
        self, hold: Hold, run: RunRecord, entries: Sequence[Entry], marks: Mapping[int, int]
    ) -> None:
        if hold.fault:
            raise hold.fault
        row = dict(zip(CHANGING, columns(run, CHANGING), strict=True))
        owner = self._process if run.status == "running" else None
        with self._changed:
            if hold not in self._due:
                hold.committed = Future()
                hold.committed.set_running_or_notify_cancel()
            hold.row = row | {"key": hold.key, "epoch": hold.epoch, "owner": owner}
            hold.entries += entries
            hold.marks.update(marks)
            self._due[hold] = None
            self._changed.notify()
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="journal", daemon=True)
            self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        if self._thread:
            self._thread.join()
        self._thread, self._is_closing = None, False

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due or self._is_closing)
                if not self._due:
                    return
                taken = [_Append(hold, hold.row, hold.entries, hold.marks) for hold in self._due]
                waited_for = [hold.committed for hold in self._due]
                for hold in self._due:
                    hold.entries, hold.marks = [], {}
                self._due = {}
            # After one append is lost, a later one would leave a gap in the log.
            self._commit_or_fail([append for append in taken if not append.hold.fault])
            for committed in waited_for:
                committed.set_result(None)

    def _commit_or_fail(self, appends: Sequence[_Append]) -> None:
        try:
            saved = self._commit_patiently(_values(appends))
            for hold, *_ in appends:
                hold.fault = None if hold.key in saved else Fenced(hold.run)
        except JournalError as fault:
            if len(appends) > 1 and not isinstance(fault, Unreachable):
                for append in appends:  # One run's fault must not fail the others.
                    self._commit_or_fail([append])
                return
            for hold, *_ in appends:
                hold.fault = fault

    def _commit_patiently(self, values: dict[str, Any]) -> set[int]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return {key for (key,) in self._database.query(_COMMIT, values)}
            except Unreachable:
                if time.monotonic() > deadline or self._is_closing:
                    raise
            time.sleep(_RETRY_SECONDS)


def _values(appends: Sequence[_Append]) -> dict[str, Any]:
    entries = [as_row(append.base, entry) for append in appends for entry in append.entries]
    marks = {append.base + seq: mark for append in appends for seq, mark in append.marks.items()}
    return {
        "runs": to_json([append.row for append in appends]),
        "entries": to_json(entries),
        "keys": list(marks),
        "marks": [int(mark) for mark in marks.values()],
    }


def as_row(base: int, entry: Entry) -> dict[str, Any]:
    return entry._asdict() | {"key": base + entry.seq, "said": _said(entry)}


def _said(entry: Entry) -> str | None:
    """Split an entry's text into words for search. The server's parser would keep a path whole."""
    has_text = entry.is_event and ('"text":' in entry.body or '"result":"' in entry.body)
    if not (has_text or entry.kind == "start"):
        return None
    try:
        data = entry.data()
    except WorkshopError:
        return None
    text = (data.get("text") or data.get("result")) if has_text else _given(data.get("program", {}))
    return " ".join(words_of(text[:_MOST_INDEXED])) if text and isinstance(text, str) else None


def _given(program: Json) -> str:
    """Return a run's args and its input file as one text."""
    args = program.get("args", "")
    if program.get("declares_args"):  # An escape in JSON would join the word that follows it.
        args = re.sub(r"\\[\\nt]", " ", args)
    return f"{args} {program.get('input', {}).get('text', '')}".strip()


def words_of(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", text.casefold())
    return re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", plain))
