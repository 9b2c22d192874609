"""Requests for one operation on an agent's store."""

from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

from workshop.messages import Json
from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Nature, Request, Subject
from workshop.runtime.store import CHANGING_ACTIONS, Store, call_label
from workshop.text import to_json

if TYPE_CHECKING:
    from workshop.runtime.database_store import DatabaseStore


def perform(run: RunContext, request: Request) -> Answer | Awaitable[Answer]:
    store = run.project.store(run.record, request.args.get("store"))
    if not isinstance(store, Store):
        return _in_the_database(run, request, store)
    intend = partial(run.recorder.intend, request)
    return Answer(store.perform(request.args, request.intent, intend))


async def _in_the_database(run: RunContext, request: Request, store: "DatabaseStore") -> Answer:
    from workshop.runtime.database_store import PROOF_OF_CHANGE

    proof = None
    if request.nature is Nature.CHANGES:
        await run.recorder.settled()  # The proof must not be in the log without its request.
        proof = run.recorder.reserve("intent", to_json(PROOF_OF_CHANGE), request)
    performing = partial(store.perform, request.args, request.intent, proof)
    return Answer(await run.project.journal.off_loop(performing))


def nature(args: Json) -> Nature:
    return Nature.CHANGES if args["action"] in CHANGING_ACTIONS else Nature.READS


def label(args: Json) -> str:
    return call_label(args["action"], args["path"])


def subject(args: Json) -> Subject:
    return Subject(f"store {args.get('store')}", args["path"].partition("*")[0])
