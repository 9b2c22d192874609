"""The interface of a journal, with the queries that SQLite and PostgreSQL share."""

import abc
import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from workshop import migrations
from workshop.journal.entries import FORMAT, PROGRESS, Entry, Mark, Recording
from workshop.types.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.types.messages import Json
from workshop.types.records import Bookmark, Outcome, RunRecord, RunSummary
from workshop.types.spending import Spending
from workshop.util import fast_json, locks
from workshop.util.files import sha256
from workshop.util.throttle import Throttle

T = TypeVar("T")
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

MOST_LINE_BYTES = 2**28  # on a run's channel
SEQS = 2**32  # An entry's key is its run's key times this, plus its seq.
UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"  # Thai to Chinese
_FIGURES = ("spent", "carried")  # These are kept in the column `outcome`.
# These are the columns.
FIELDS = tuple(name for name in (*RunRecord.__struct_fields__, "tokens") if name not in _FIGURES)
CHANGING = tuple(
    name for name in FIELDS if name not in ("id", "name", "agent", "started", "parent", "batch")
)
_NESTED = ("settings", "outcome")
_EVENTS = "kind IN ('event', 'note') AND superseded = 0"
_IS_AT_END = f"""NOT EXISTS (
    SELECT 1 FROM entries AS later
    WHERE later.key > entries.key AND later.key < (runs.key + 1) * {SEQS}
        AND later.kind IN {PROGRESS}
)"""
# Only the server leaves bookmarks, and a fork inherits none.
# A judge's run belongs to the batch too, and has it as its parent.
_IS_ROW = "batch = ? AND id != batch AND (parent IS NULL OR parent != batch)"
_IS_SERVED = f"""EXISTS (
    SELECT 1 FROM entries
    WHERE entries.key > runs.key * {SEQS} AND entries.key < (runs.key + 1) * {SEQS}
        AND entries.kind = 'bookmark'
)"""
# Every chat that was left open waits for input, and those pile up. An index has this same test.
_WAITS_FOR_MORE_THAN_INPUT = """status = 'waiting'
    AND (outcome LIKE '%"question"%' OR outcome LIKE '%"approval"%' OR outcome LIKE '%"sleep"%')"""
_PAGE = 500  # A batch's rows are read this many at a time.


class _Figures(msgspec.Struct):
    spent: Spending = Spending()


class JournalError(WorkshopError):
    """What a run keeps can't be read or written. The run is left as a crash would leave it."""

    code = Code.JOURNAL

    @classmethod
    def from_wait(cls, wait: locks.StillLocked) -> "JournalError":
        error = cls(f"{wait}, then try again or resume the run. All that was recorded is kept")
        error.exit_code = wait.exit_code
        return error

    @classmethod
    def too_new(cls, journal: str | Path, found: int) -> "JournalError":
        return cls(
            f"{journal} has format {found}, and this Workshop reads up to {FORMAT}; "
            "upgrade Workshop. Nothing was changed"
        )


class Lease(Protocol):
    """The right to write to one run. It ends with its process, however that ends."""

    def release(self) -> None: ...


class Journal(abc.ABC):
    is_local = True  # Only the processes of one machine use it.
    throttle: Throttle | None = None  # A shared journal keeps the providers' rate limits too.
    lease_seconds = 0.0  # A run whose owner has died may count as running for this long.
    outage_seconds = 0.0  # A run waits this long for a journal that is away.

    def __init__(self) -> None:
        self._libraries: dict[str, dict[str, str]] = {}

    # Writing. Only the holder of a run's lease appends to it.

    def own(self, run: str, label: str) -> Lease:
        """Take a run's lease, or raise if it has an owner. The run need not exist yet."""
        if lease := self._take(run):
            return lease
        raise WorkshopError(
            f"run {label} is live in another process",
            code=Code.RUN_IS_LIVE,
            remedy=Remedy("attach", label),
        )

    @abc.abstractmethod
    def create(self, run: RunRecord, entries: Sequence[Entry]) -> bool:
        """Record a new run, or return False if another has its name or its id."""

    @abc.abstractmethod
    def append(
        self, run: RunRecord, entries: Sequence[Entry], marks: Mapping[int, int] | None = None
    ) -> None:
        """In one transaction: add entries, mark earlier ones by their seqs, and save `run`.

        Appends are committed in order, and this process reads its own. To others one is certain
        only after `settled`.
        """

    async def settled(self, run: str) -> None:  # noqa: B027 (A local journal commits at once.)
        """Wait until all that was appended to the run is committed, or raise why it is not."""

    def settle(self, run: str) -> None:  # noqa: B027
        """Block until the run's appends are committed. This is for a caller that can't await."""

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Call methods that may wait for a server, without holding up the other runs."""
        return work()

    def rename(self, run: RunRecord, name: str) -> bool:
        """Rename a run without its lease, or return False if another has that name or id."""
        if self._query(
            "SELECT 1 FROM runs WHERE (name = ? OR id = ?) AND id != ?", name, name, run.id
        ):
            return False
        self._change("UPDATE runs SET name = ? WHERE id = ?", name, run.id)
        run.name = name
        return True

    def discard(self, seqs: Mapping[str, Sequence[int]]) -> None:
        """Discard entries of any number of runs in one commit, without their leases."""
        bases = {run: self._base(run) for run in seqs}
        if keys := ",".join(f"{bases[run] + seq:d}" for run in seqs for seq in seqs[run]):
            self._change(
                f"UPDATE entries SET superseded = {Mark.DISCARDED:d} WHERE key IN ({keys})"
            )

    @abc.abstractmethod
    def forget(self, *runs: RunRecord) -> None:
        """Delete the runs and their entries. A batch takes its rows with it."""

    def scrub(self) -> None:  # noqa: B027 (A server vacuums by itself.)
        """Leave no text of deleted runs in the files. It takes as long for one as for many."""

    @abc.abstractmethod
    def close(self) -> None: ...

    # A running run's channel, on which other processes hear its events and post to it

    @abc.abstractmethod
    def serving(self, run: str, serve: Serve) -> AbstractAsyncContextManager[None]:
        """Call `serve` for each process that connects. Entering raises OSError if none can."""

    @abc.abstractmethod
    async def connect(self, run: str) -> Streams:
        """Join the run's channel, or raise OSError if its owner is not serving."""

    # Runs

    def named(self, name: str) -> RunRecord | None:
        return next(iter(self._select("WHERE name = ?", name)), None)

    def with_id(self, run: str) -> RunRecord | None:
        return next(iter(self._select("WHERE id = ?", run)), None)

    def find(self, reference: str) -> RunRecord:
        """Return the run that has this name, or whose id starts with it."""
        exact = self._select("WHERE name = ? OR id = ?", reference, reference)
        if exact:
            return next((run for run in exact if run.name == reference), exact[0])
        start = reference.strip().lower()
        runs = self._select("WHERE id >= ? AND id < ? LIMIT 6", start, f"{start}~")
        if len(runs) == 1 and start:
            return runs[0]
        if runs and start:
            ids = ", ".join(run.id for run in runs)
            raise WorkshopError(f"'{reference}' is the start of several runs ({ids}); give more")
        names = [run.name for run in self.runs(with_batches=True, limit=500) if run.name]
        hint = did_you_mean(reference, names)
        raise WorkshopError(
            f"there is no run '{reference}'{hint}",
            code=Code.NO_SUCH_RUN,
            remedy=None if hint else Remedy(hint="; `workshop runs` lists them"),
        )

    def runs(
        self,
        words: str = "",
        *,
        workspace: str | None = None,
        agent: str | None = None,
        status: str | None = None,
        before: float | None = None,
        since: float | None = None,
        batch: str | None = None,
        all_rows: bool = False,
        with_batches: bool = False,
        with_served: bool = True,
        limit: int = -1,
    ) -> list[RunRecord]:
        """List runs, the latest first. Each of `words` must start a said word, or be in a label.

        Rows are listed apart from other runs: those of one `batch`, or else `all_rows`.
        """
        tests, values = ["(batch IS NULL OR batch = id)"], list[Any]()
        if batch:
            tests, values = [_IS_ROW], [batch]
        elif all_rows:
            tests = ["batch != id"]
        elif not with_batches:
            tests.append("batch IS NULL")
        if not with_served:
            tests.append(f"NOT {_IS_SERVED}")
        for word in words.split():
            test, given = self._mentions(word)
            tests.append(f"({test})")
            values += given
        is_derived = status in ("running", "interrupted")  # It depends on whether the owner lives.
        if is_derived:
            tests.append("status IN ('running', 'interrupted')")
        for test, value in (
            ("workspace = ?", workspace),
            ("lower(agent) = lower(?)", agent),
            ("status = ?", None if is_derived else status),
            ("updated < ?", before),
            ("updated >= ?", since),
        ):
            if value is not None:
                tests.append(test)
                values.append(value)
        most = f"LIMIT {limit:d}" if limit >= 0 and not is_derived else ""
        clause = f"WHERE {' AND '.join(tests)} ORDER BY updated DESC, key DESC {most}"
        found = [run for run in self._select(clause, *values) if status in (None, run.status)]
        return found[:limit] if limit >= 0 else found

    def waiting(self) -> list[RunRecord]:
        """List the runs that wait for an answer or a sleep's end, the longest wait first."""
        return self._select(
            f"WHERE {_WAITS_FOR_MORE_THAN_INPUT} AND (batch IS NULL OR batch != id)"
            " ORDER BY updated"
        )

    def branches(self, run: RunRecord) -> list[RunRecord]:
        """List the run and all that forks link it to, the oldest first. A link may be erased."""
        found, pending, asked = {run.id: run}, [run.id, run.parent], set[str]()
        while pending:
            if (link := pending.pop()) and link not in asked:
                asked.add(link)
                clause = "WHERE (id = ? OR parent = ?) AND batch IS NULL AND agent = ?"
                for other in self._select(clause, link, link, run.agent):
                    found[other.id] = other
                    pending += [other.id, other.parent]
        return sorted(found.values(), key=lambda branch: branch.started)

    # Batches

    def batches(self) -> list[RunRecord]:
        """List the batches, the latest first."""
        return self._select("WHERE batch = id ORDER BY updated DESC")

    def rows_of(self, batch: str) -> Iterator[RunSummary]:
        """Yield every run that the batch has started, the oldest first."""
        clause, after = f"batch = ? AND key > ? AND id != batch ORDER BY key LIMIT {_PAGE}", 0
        while page := self._summaries(clause, batch, after):
            yield from page.values()
            after = max(page)

    def page_of_rows(
        self, batch: str, status: str | None, skip: int, limit: int
    ) -> list[RunRecord]:
        """Return a page of the batch's runs in full, perhaps only those of one recorded status."""
        test, values = ("AND status = ?", [status]) if status else ("", [])
        clause = f"WHERE {_IS_ROW} {test} ORDER BY key LIMIT ? OFFSET ?"
        return self._select(clause, batch, *values, limit, skip)

    def summaries(self, runs: Sequence[str]) -> dict[str, RunSummary]:
        """Look up at most a few hundred runs by their ids. Any that doesn't exist is left out."""
        marks = ", ".join("?" * len(runs))
        found = self._summaries(f"id IN ({marks})", *runs) if runs else {}
        return {run.id: run for run in found.values()}

    def last_seqs(self, runs: Sequence[str]) -> dict[str, int]:
        """Return the last seq of each of at most a few hundred runs, if it exists."""
        query = (
            f"SELECT id, (SELECT max(key) FROM entries WHERE key > runs.key * {SEQS}"
            f" AND key < (runs.key + 1) * {SEQS}) - key * {SEQS}"
            f" FROM runs WHERE id IN ({', '.join('?' * len(runs))})"
        )
        return dict(self._query(query, *runs)) if runs else {}

    def _summaries(self, clause: str, *values: Any) -> dict[int, RunSummary]:
        rows = self._query(f"SELECT key, id, status, outcome FROM runs WHERE {clause}", *values)
        read = msgspec.json.decode
        try:
            return {
                key: RunSummary(
                    run, status, read(outcome, type=Outcome), read(outcome, type=_Figures).spent
                )
                for key, run, status, outcome in rows
            }
        except msgspec.MsgspecError as error:
            raise self._damaged(str(error)) from None

    # Entries

    def entries(
        self, run: str, *, after: int = 0, superseded: bool = False, kind: str | None = None
    ) -> list[Entry]:
        """Return the run's log in order, with or without what a resume has superseded."""
        tests = "TRUE" if superseded else "superseded = 0"
        if kind:
            return self._entries(run, after, SEQS, f"{tests} AND kind = ? ORDER BY key", kind)
        return self._entries(run, after, SEQS, f"{tests} ORDER BY key")

    def first(self, run: str, kind: str) -> Json:
        """Return the data of the first live entry of a kind that every run has, such as `start`."""
        return self.entries(run, kind=kind)[0].data()

    def recording(self, run: RunRecord) -> Recording:
        return Recording(run, self.library(run.library), self.entries(run.id))

    def has_set_aside(self, run: str) -> bool:
        """Whether an earlier attempt has left anything that may still be reused."""
        return bool(self._entries(run, 0, SEQS, "superseded > 1 LIMIT 1"))

    def latest_events(self, run: str, *, before: int, limit: int) -> list[Entry]:
        """Return the events before a seq, the latest first."""
        return self._entries(run, 0, before, f"{_EVENTS} ORDER BY key DESC LIMIT ?", limit)

    def events_with(self, run: str, text: str, *, limit: int) -> list[Entry]:
        """Return the first events whose JSON may hold `text`, in upper or lower case."""
        rest = f"{_EVENTS} AND lower(body) LIKE lower(?) ORDER BY key LIMIT ?"
        return self._entries(run, 0, SEQS, rest, f"%{text}%", limit)

    def task_events(self, run: str, task: str, *, after: int) -> list[Entry]:
        """Return one task's events in order, without reading those of the others."""
        return self._entries(run, after, SEQS, f"task = ? AND {_EVENTS} ORDER BY key", task)

    def bookmarks(self, name: str, *, limit: int, run: str | None = None) -> list[Bookmark]:
        """Return the bookmarks of that name in one run or in all, the newest run's first."""
        rows = self._query(
            f"SELECT id, entries.key - runs.key * {SEQS}, body, {_IS_AT_END}"
            f" FROM entries JOIN runs ON runs.key = entries.key / {SEQS}"
            " WHERE kind = 'bookmark' AND task = ? AND superseded = 0"
            f" AND {'id = ?' if run else 'TRUE'} ORDER BY entries.key DESC LIMIT ?",
            *((name, run, limit) if run else (name, limit)),
        )
        return [Bookmark(run, seq, data, bool(is_at_end)) for run, seq, data, is_at_end in rows]

    def last_seq(self, run: str, *, kind: str | None = None) -> int:
        test, values = ("kind = ?", [kind]) if kind else ("TRUE", [])
        last = self._entries(run, 0, SEQS, f"{test} ORDER BY key DESC LIMIT 1", *values)
        return last[0].seq if last else 0

    def _entries(self, run: str, after: int, before: int, rest: str, *values: Any) -> list[Entry]:
        base = self._base(run)
        rows = self._query(
            "SELECT key - ?, kind, request, task, time, body, superseded FROM entries"
            f" WHERE key > ? AND key < ? AND {rest}",
            *(base, base + after, base + min(before, SEQS), *values),
        )
        return list(map(Entry._make, rows))

    def _base(self, run: str) -> int:
        for (key,) in self._query("SELECT key FROM runs WHERE id = ?", run):
            return int(key) * SEQS
        raise WorkshopError(f"run {run} has been forgotten", code=Code.NO_SUCH_RUN)

    # The language library

    def pin(self, modules: Mapping[str, str]) -> str:
        """Keep a Lua library, and return the hash that runs name it by."""
        for digest, known in self._libraries.items():
            if known == modules:
                return digest
        digest = sha256(text := fast_json.dump(modules).decode())
        if not self._query("SELECT 1 FROM libraries WHERE hash = ?", digest):
            self._change("INSERT INTO libraries VALUES (?, ?) ON CONFLICT DO NOTHING", digest, text)
        self._libraries[digest] = dict(modules)
        return digest

    def library(self, digest: str) -> dict[str, str]:
        if digest not in self._libraries:
            rows = self._query("SELECT modules FROM libraries WHERE hash = ?", digest)
            if not rows or sha256(rows[0][0]) != digest:
                raise self._damaged("a run's Lua library is missing or changed")
            self._libraries[digest] = json.loads(rows[0][0])
        return self._libraries[digest]

    def _record(self, row: Sequence[Any]) -> RunRecord:
        values = dict(zip(FIELDS, row, strict=False))
        try:
            nested = {name: json.loads(values[name]) for name in _NESTED}
            figures = {name: nested["outcome"].pop(name, {}) for name in _FIGURES}
            return migrations.run_record(values | nested | figures)
        except (ValueError, TypeError, msgspec.MsgspecError) as error:
            raise self._damaged(str(error)) from None

    # What each database does in its own way. A query has `?` for each value.

    @abc.abstractmethod
    def _query(self, query: str, *values: Any) -> list[Any]: ...

    @abc.abstractmethod
    def _change(self, statement: str, *values: Any) -> None: ...

    @abc.abstractmethod
    def _select(self, clause: str, *values: Any) -> list[RunRecord]:
        """Read runs. One that is recorded as running and whose owner is gone is `interrupted`."""

    @abc.abstractmethod
    def _mentions(self, word: str) -> tuple[str, list[str]]:
        """Return an SQL condition that a row of `runs` mentions the word, and its values."""

    @abc.abstractmethod
    def _take(self, run: str) -> Lease | None:
        """Take the run's lease, or return None if it has an owner."""

    @abc.abstractmethod
    def _damaged(self, why: str) -> JournalError: ...


def columns(run: RunRecord, names: Sequence[str]) -> list[Any]:
    """Return the run's values for these columns of its row."""
    values = run.as_json()
    values["outcome"] |= {name: values[name] for name in _FIGURES}
    return [
        fast_json.dump(values[name]).decode() if name in _NESTED else values[name] for name in names
    ]
