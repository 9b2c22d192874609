"""Requests for what the operator has typed."""

from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Request


async def take_message(run: RunContext, request: Request) -> Answer:
    return Answer({}) if run.judge.is_stalled else await run.inbox.take(request)


def take_steering(run: RunContext, request: Request) -> Answer:
    return run.inbox.take_steering()
