"""Requests about time."""

import asyncio
import time

from workshop.events import Wait
from workshop.runtime import recorder
from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Request
from workshop.runtime.waits import SHORT_SLEEP_SECONDS


def now(run: RunContext, request: Request) -> Answer:
    return Answer(recorder.now())


async def sleep(run: RunContext, request: Request) -> Answer:
    """Sleep until a deadline that counts from the recorded request, so a resume keeps it."""
    until = request.time + request.args["seconds"]
    if until - time.time() > SHORT_SLEEP_SECONDS:
        with run.waits.idle(request, Wait("sleep", str(request.id), until=until)):
            await asyncio.sleep(until - time.time() - SHORT_SLEEP_SECONDS)
    await asyncio.sleep(until - time.time())
    return Answer()
