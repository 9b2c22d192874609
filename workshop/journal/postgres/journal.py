"""Runs in PostgreSQL. A lease says who owns a run, and its epoch fences off earlier owners."""

import asyncio
import concurrent.futures
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from workshop.journal.base import (
    FIELDS,
    SEQS,
    UNSPACED,
    Journal,
    JournalError,
    Serve,
    Streams,
    columns,
)
from workshop.journal.entries import Entry
from workshop.journal.postgres.database import Connection, Database
from workshop.journal.postgres.presence import HEARTBEAT_SECONDS, LEASE_SECONDS, Presence
from workshop.journal.postgres.throttle import SharedThrottle
from workshop.journal.postgres.writer import (
    INSERT_ENTRIES,
    PATIENCE_SECONDS,
    Fenced,
    Hold,
    Writer,
    as_row,
    words_of,
)
from workshop.types.records import RunRecord
from workshop.util.text import to_json
from workshop.util.threads import on_thread

T = TypeVar("T")

_IS_OWNED = "EXISTS (SELECT 1 FROM processes WHERE processes.id = owner AND expires > now())"
_TAKE = f"""
WITH taken AS (
    UPDATE runs SET owner = %(me)s, epoch = epoch + 1
    WHERE id = %(run)s AND (owner = %(me)s OR NOT {_IS_OWNED}) RETURNING epoch
)
SELECT key, (TABLE taken) FROM runs WHERE id = %(run)s
"""
_CREATE = f"""
WITH made AS (
    INSERT INTO runs ({", ".join(FIELDS)}, owner, epoch)
    SELECT {", ".join(FIELDS)}, owner, 1 FROM json_populate_record(NULL::runs, %(run)s::json)
    ON CONFLICT DO NOTHING RETURNING key
), added AS ({INSERT_ENTRIES.format(key="(made.key << 32) + given.key", rest=", made")})
TABLE made
"""
# A key's files include those of its served users. Of two stores with files, neither is given up.
_HAS_FILES = """EXISTS (
    SELECT 1 FROM files WHERE store = {0} OR (store > {0} || '@' AND store < {0} || 'A')
)"""
_STORE_OF = f"""
INSERT INTO store_names VALUES (%(project)s, %(agent)s, %(own)s)
ON CONFLICT (project, agent) DO UPDATE SET store = CASE
    WHEN {_HAS_FILES.format("%(own)s")} AND NOT {_HAS_FILES.format("store_names.store")}
    THEN excluded.store ELSE store_names.store
END
RETURNING CASE WHEN {_HAS_FILES.format("%(own)s")} THEN %(own)s ELSE store END
"""
_FORGET = f"""
WITH run AS (
    DELETE FROM runs WHERE id = ANY(?) OR batch = ANY(?) RETURNING id, key << 32 AS base
), stored AS (
    DELETE FROM files USING run WHERE store >= 'runs/' || id || '/' AND store < 'runs/' || id || '0'
)
DELETE FROM entries USING run WHERE key > base AND key < base + {SEQS}
"""


class StoreRows:
    """A folder is not stored: it exists while a file is in it."""

    def __init__(self, connection: Connection, store: str) -> None:
        self._execute, self._store = connection.execute, store
        self.locked_at = 0  # in nanoseconds by the server's clock, since workers' clocks differ

    def lock(self) -> None:
        """Keep other runs from changing this store until the transaction ends."""
        query = (
            "SELECT (extract(epoch FROM clock_timestamp()) * 1e9)::bigint"
            " FROM pg_advisory_xact_lock(hashtextextended(%s, 0))"
        )
        [(self.locked_at,)] = self._execute(query, [self._store])

    def get(self, path: str) -> bytes | None:
        query = "SELECT data FROM files WHERE store = %s AND path = %s"
        row = self._execute(query, [self._store, path], binary=True).fetchone()
        return bytes(row[0]) if row else None

    def paths(self, prefix: str, limit: int | None = None) -> list[str]:
        query = (
            "SELECT path FROM files WHERE store = %s AND path >= %s AND path < %s"
            " ORDER BY path LIMIT %s"
        )
        rows = self._execute(query, [self._store, prefix, f"{prefix}\U0010ffff", limit])
        return [path for (path,) in rows]

    def put(self, path: str, data: bytes) -> None:
        self._execute(
            "INSERT INTO files VALUES (%s, %s, %s)"
            " ON CONFLICT (store, path) DO UPDATE SET data = excluded.data",
            [self._store, path, data],
        )

    def delete(self, path: str) -> None:
        self._execute("DELETE FROM files WHERE store = %s AND path = %s", [self._store, path])


class PostgresLease:
    def __init__(self, journal: "PostgresJournal", hold: Hold) -> None:
        self._journal, self._hold = journal, hold

    def release(self) -> None:
        self._journal.let_go(self._hold)


class PostgresJournal(Journal):
    is_local = False
    throttle: SharedThrottle
    lease_seconds = LEASE_SECONDS + HEARTBEAT_SECONDS
    outage_seconds = PATIENCE_SECONDS

    def __init__(self, url: str) -> None:
        super().__init__()
        self.database = Database(url)
        self._presence = Presence(self.database, self._wait_for_all)
        self._writer = Writer(self.database, self._presence.id)
        self.throttle = SharedThrottle(self.database, self._presence)
        self._holds: dict[str, Hold] = {}

    def close(self) -> None:
        self.throttle.close()
        self._writer.close()
        self._presence.close()
        self.database.close()

    # Leases

    def _take(self, run: str) -> PostgresLease | None:
        claim = Hold(run, epoch=1)
        claim.committed.set_result(None)
        if self._holds.setdefault(run, claim) is not claim:
            return None
        try:
            self._presence.start()
            # A run that has yet to be created has no row.
            if rows := self.database.query(_TAKE, {"me": self._presence.id, "run": run}):
                [(claim.key, epoch)] = rows
                if epoch is None:  # Another process owns it.
                    del self._holds[run]
                    return None
                claim.epoch = epoch
        except BaseException:
            del self._holds[run]
            raise
        return PostgresLease(self, claim)

    def let_go(self, hold: Hold) -> None:
        if self._holds.get(hold.run) is not hold:
            return
        hold.committed.result()
        del self._holds[hold.run]
        # An append that ends a run clears its owner too, which spares a statement here.
        if hold.key and (hold.fault or hold.row.get("owner", True)):
            self._presence.release(hold.key, hold.epoch)

    # Writing

    def create(self, run: RunRecord, entries: Sequence[Entry]) -> bool:
        hold = self._holds.get(run.id)
        owner = self._presence.id if hold and run.status == "running" else None
        row = dict(zip(FIELDS, columns(run, FIELDS), strict=True)) | {"owner": owner}
        values = {"run": to_json(row), "entries": to_json([as_row(0, entry) for entry in entries])}
        made = self.database.query(_CREATE, values)
        if made and hold:
            hold.key, hold.row = made[0][0], {"owner": owner}
        return bool(made)

    def append(
        self, run: RunRecord, entries: Sequence[Entry], marks: Mapping[int, int] | None = None
    ) -> None:
        self._writer.add(self._holds[run.id], run, entries, marks or {})

    async def settled(self, run: str) -> None:
        if (hold := self._holds.get(run)) and not hold.committed.done():
            await asyncio.wrap_future(hold.committed)
        if hold and hold.fault:
            raise hold.fault

    def settle(self, run: str) -> None:
        if hold := self._holds.get(run):
            hold.committed.result()
            if hold.fault:
                raise hold.fault

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await on_thread(work)

    def forget(self, *runs: RunRecord) -> None:
        ids = [run.id for run in runs]
        self._change(_FORGET, ids, ids)

    # Stores

    def store_of(self, project: str, agent: str, own: str) -> str:
        """Return the key that all checkouts use for an agent. `own` is that of this one's path."""
        values = {"project": project, "agent": agent, "own": own}
        return str(self.database.query(_STORE_OF, values)[0][0])

    @contextlib.contextmanager
    def reading_store(self, store: str) -> Iterator[StoreRows]:
        with self.database.connection() as connection:
            yield StoreRows(connection, store)

    @contextlib.contextmanager
    def changing_store(self, store: str, run: str, proof: list[Entry]) -> Iterator[StoreRows]:
        """Open one transaction, which also logs the entries that the caller puts into `proof`.

        So those entries exist if and only if the change was made.
        """
        hold = self._holds.get(run)
        with self.database.connection() as connection, connection.transaction():
            rows = StoreRows(connection, store)
            rows.lock()
            yield rows
            if hold and hold.key:
                fence = "SELECT 1 FROM runs WHERE key = %s AND epoch = %s FOR SHARE"
                if not connection.execute(fence, [hold.key, hold.epoch]).fetchone():
                    raise Fenced(run)
                entries = to_json([as_row(hold.key * SEQS, entry) for entry in proof])
                connection.execute(INSERT_ENTRIES.format(key="key", rest=""), {"entries": entries})

    # Channels

    @contextlib.asynccontextmanager
    async def serving(self, run: str, serve: Serve) -> AsyncIterator[None]:
        self._presence.served[run] = asyncio.get_running_loop(), serve
        try:
            yield
        finally:
            del self._presence.served[run]

    async def connect(self, run: str) -> Streams:
        self._presence.start()
        for (owner,) in self._query(f"SELECT owner FROM runs WHERE id = ? AND {_IS_OWNED}", run):
            return await self._presence.connect(run, owner)
        raise ConnectionRefusedError("no process owns it")

    # Reading

    def _query(self, query: str, *values: Any) -> list[Any]:
        is_sendable = all("\0" not in value for value in values if isinstance(value, str))
        query = query.replace("%", "%%").replace("?", "%s")
        return self.database.query(query, values) if is_sendable else []

    def _change(self, statement: str, *values: Any) -> None:
        self._query(statement, *values)

    def _base(self, run: str) -> int:
        if (hold := self._holds.get(run)) and hold.key:
            hold.committed.result()  # A run reads what it has appended.
            return hold.key * SEQS
        return super()._base(run)

    def _select(self, clause: str, *values: Any) -> list[RunRecord]:
        query = f"SELECT {', '.join(FIELDS)}, status != 'running' OR {_IS_OWNED} FROM runs {clause}"
        runs = []
        for *row, is_as_recorded in self._query(query, *values):
            run = self._record(row)
            if not is_as_recorded:
                run.status = "interrupted"
            if run.status == "interrupted" and run.settings.queued:  # Its job is still there.
                run.status = "queued"
            runs.append(run)
        return runs

    def _mentions(self, word: str) -> tuple[str, list[str]]:
        said, wanted = "words @@ ?::tsquery", " & ".join(f"'{part}':*" for part in words_of(word))
        if re.search(UNSPACED, word):  # The index can't tell where its words begin.
            said, wanted = "strpos(body, ?) > 0", word
        return (
            f"key IN (SELECT key >> 32 FROM entries WHERE words IS NOT NULL AND {said})"
            " OR strpos(lower(concat_ws(' ', id, agent, name)), lower(?)) > 0"
            " OR strpos(lower(' ' || title), lower(' ' || ?)) > 0"
        ), [wanted, word, word]

    def _damaged(self, why: str) -> JournalError:
        return JournalError(
            f"a run in {self.database.name} is damaged ({why}); nothing was changed"
        )

    def _wait_for_all(self) -> None:
        for hold in list(self._holds.values()):
            concurrent.futures.wait([hold.committed], timeout=1)
