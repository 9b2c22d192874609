"""Takes the queue's jobs through Procrastinate. A trigger in projects.sql is what adds them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import procrastinate
import psycopg
from procrastinate.exceptions import ConnectorException

from workshop.journal.base import JournalError
from workshop.journal.postgres.database import SET_UP_SESSION, Database
from workshop.journal.postgres.presence import HEARTBEAT_SECONDS, LEASE_SECONDS
from workshop.util.files import sha256
from workshop.util.threads import on_thread

T = TypeVar("T")
RunJob = Callable[[str], Awaitable[float | None]]  # It may return a time at which to come back.

_OF_NO_PROJECT = "default"  # the queue of the runs that an earlier release queued
_OPEN_PLACE = f"""
INSERT INTO processes VALUES (%(place)s, now() + interval '{LEASE_SECONDS} seconds')
ON CONFLICT (id) DO UPDATE SET expires = excluded.expires
"""
_CLOSE_PLACE = "DELETE FROM processes WHERE id = %s"
_RETRY_SECONDS = 1
_FORGOTTEN_SECONDS = 86_400  # A worker that has been silent for so long must register again.


class NotNow(Exception):
    """The job stays in the queue, and some worker will try it again."""


class BelongsTo(Exception):
    """The job is for the workers of one place, for as long as it has any."""

    def __init__(self, place: str) -> None:
        self.place = place


def has_workers(database: Database, place: str) -> bool:
    return bool(
        database.query("SELECT 1 FROM processes WHERE id = %s AND expires > now()", [place])
    )


async def take_jobs(
    database: Database,
    project: str,
    place: str,
    run_job: RunJob,
    at_once: int,
    tell: Callable[[str], None],
) -> None:
    """Call `run_job` with the run of each job. When cancelled, it waits for the calls under way."""
    queue = sha256(project)[:32]  # A channel's name must be short.
    for name in ("procrastinate", "psycopg"):  # They would print tracebacks, and our address.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    asyncio.get_running_loop().set_exception_handler(_unless_job_is_gone)
    app = procrastinate.App(connector=(connector := _PatientConnector(database, tell)))

    # The name is stored with each job, so it must not change.
    @app.task(name="go_on", queue=queue, retry=procrastinate.RetryStrategy(wait=_RETRY_SECONDS))
    async def job(run: str) -> None:
        try:
            due = await run_job(run)
        except BelongsTo as home:
            await job.configure(queue=home.place).defer_async(run=run)
            due = time.time() + LEASE_SECONDS  # Those workers may die before they take it.
        if due:
            await job.configure(schedule_at=datetime.fromtimestamp(due, UTC)).defer_async(run=run)

    async with app.open_async():
        rescuing = asyncio.ensure_future(_rescue_stalled_jobs(app, connector))
        present = asyncio.ensure_future(_stay_present(connector, place))
        try:
            while True:
                with contextlib.suppress(ConnectorException):  # It may have been forgotten.
                    await app.run_worker_async(
                        queues=[queue, place, _OF_NO_PROJECT],
                        concurrency=at_once,
                        delete_jobs="successful",
                        install_signal_handlers=False,
                        fetch_job_polling_interval=_RETRY_SECONDS,
                        update_heartbeat_interval=HEARTBEAT_SECONDS,
                        stalled_worker_timeout=_FORGOTTEN_SECONDS,
                    )
                tell("this worker lost its place at the queue, and takes a new one")
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            rescuing.cancel()
            present.cancel()
            with contextlib.suppress(JournalError):  # Otherwise it runs out by itself.
                await on_thread(lambda: database.query(_CLOSE_PLACE, [place]))


async def _stay_present(connector: "_PatientConnector", place: str) -> None:
    while True:
        await connector.execute_query_async(_OPEN_PLACE, place=place)
        await asyncio.sleep(HEARTBEAT_SECONDS)


async def _set_up(connection: psycopg.AsyncConnection[Any]) -> None:
    await connection.set_autocommit(True)
    await connection.execute(SET_UP_SESSION)


async def _rescue_stalled_jobs(app: procrastinate.App, connector: "_PatientConnector") -> None:
    jobs = app.job_manager
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        # A job may have been given out in a reply that was lost, so after that all are suspect.
        silence = 0 if connector.was_away else LEASE_SECONDS
        connector.was_away = False
        for job in await jobs.get_stalled_jobs(seconds_since_heartbeat=silence):
            with contextlib.suppress(ConnectorException):  # Another worker was first.
                await jobs.retry_job(job)


def _unless_job_is_gone(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Ignore the error of a worker that was given up for dead, whose jobs another has ended."""
    if not isinstance(context.get("exception"), ConnectorException):
        loop.default_exception_handler(context)


class _PatientConnector(procrastinate.PsycopgConnector):
    """Waits for a server that is away. Procrastinate's own connector would stop the worker."""

    def __init__(self, database: Database, tell: Callable[[str], None]) -> None:
        super().__init__(
            conninfo=database.conninfo,
            configure=_set_up,
            min_size=1,
            max_size=4,
            timeout=HEARTBEAT_SECONDS,
            reconnect_timeout=HEARTBEAT_SECONDS,  # A longer one would back off for minutes.
        )
        self._database, self._tell, self._is_away = database, tell, False
        self.was_away = False

    async def execute_query_async(self, query: Any, **arguments: Any) -> None:
        await self._patiently(super().execute_query_async, query, **arguments)

    async def execute_query_one_async(self, query: Any, **arguments: Any) -> Any:
        return await self._patiently(super().execute_query_one_async, query, **arguments)

    async def execute_query_all_async(self, query: Any, **arguments: Any) -> Any:
        return await self._patiently(super().execute_query_all_async, query, **arguments)

    async def listen_notify(self, *args: Any, **kwargs: Any) -> None:
        await self._patiently(super().listen_notify, *args, **kwargs)

    async def _patiently(
        self, call: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T:
        while True:
            try:
                result = await call(*args, **kwargs)
            except (ConnectorException, psycopg.OperationalError) as error:
                cause = error.__cause__ if isinstance(error, ConnectorException) else error
                if not isinstance(cause, psycopg.OperationalError):
                    raise
                self._note(True, f"can't reach {self._database.name}; waiting for it")
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._note(False, f"{self._database.name} is back")
                return result

    def _note(self, is_away: bool, message: str) -> None:
        if is_away != self._is_away:
            self._is_away, self.was_away = is_away, True
            self._tell(message)
