"""The process of a detached run or batch. It reads its launch from stdin, and reports on stdout."""

import asyncio
import os
import pickle
import sys
from typing import BinaryIO

import msgspec

from workshop import tracing
from workshop.engine.engine import Engine
from workshop.engine.follower import StartReport
from workshop.engine.run import Run
from workshop.engine.service import StopSignals
from workshop.events import Event, RunFinished
from workshop.types.errors import Remedy, WorkshopError
from workshop.types.options import BatchStart, CompareStart, Launch, Opening, Options, Resume
from workshop.util import open_files
from workshop.util.text import to_json


def main() -> None:
    open_files.raise_limit()
    work = pickle.load(sys.stdin.buffer)
    with open(os.dup(1), "wb") as starter:
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        try:
            asyncio.run(_own(starter, *work))
        except WorkshopError as error:
            _report(starter, StartReport(None, error.message, error.code, error.remedy))
    tracing.flush()
    os._exit(0)  # A stuck script's thread would never end.


async def _own(
    starter: BinaryIO,
    launch: Launch | BatchStart | CompareStart,
    options: Options,
    opening: Opening | None,
) -> None:
    StopSignals(engine := Engine())
    try:
        if isinstance(launch, CompareStart):
            from workshop.batches.baselines import open_comparison

            compared = await open_comparison(engine, launch, options)
            await compared.finish(lambda _: _report(starter, StartReport(compared.record.id)))
        elif opening is None:
            from workshop.batches import open_batch

            assert isinstance(launch, BatchStart | Resume)
            batch = await open_batch(engine, launch, options)
            await batch.finish(lambda _: _report(starter, StartReport(batch.record.id)))
        else:
            assert not isinstance(launch, BatchStart)
            await _finish(starter, await engine.open(launch, options, opening))
    finally:
        await engine.close()


async def _finish(starter: BinaryIO, run: Run) -> None:
    def report_first(event: Event) -> None:
        if isinstance(event, RunFinished) and event.error:
            _report(starter, StartReport(None, event.error, event.code, Remedy(hint=event.shell)))
        else:
            _report(starter, StartReport(event.execution))

    run.listen(report_first)
    if not run.is_local:  # Another process was first, and there is no need to follow it.
        run.listen(lambda _: run.leave())
    await run.finish()


def _report(starter: BinaryIO, report: StartReport) -> None:
    if not starter.closed:
        with starter:
            starter.write(to_json(msgspec.to_builtins(report)).encode())
