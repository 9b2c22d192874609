"""Requests about time."""

import asyncio
import time

from workshop.runtime import recorder
from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Request


def now(run: RunContext, request: Request) -> Answer:
    return Answer(recorder.now())


async def sleep(run: RunContext, request: Request) -> Answer:
    """The deadline counts from when the request was recorded, so a resume keeps it."""
    await asyncio.sleep(request.time + request.args["seconds"] - time.time())
    return Answer()
