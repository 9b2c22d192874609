"""Requests for one operation on an agent's store."""

from functools import partial

from workshop.messages import Json
from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Nature, Request, Subject
from workshop.runtime.store import CHANGES, call_label


def perform(run: RunContext, request: Request) -> Answer:
    store = run.project.store(run.record, request.args.get("store"))
    intend = partial(run.recorder.intend, request)
    return Answer(store.perform(request.args, request.intent, intend))


def nature(args: Json) -> Nature:
    return Nature.CHANGES if args["action"] in CHANGES else Nature.READS


def label(args: Json) -> str:
    return call_label(args["action"], args["path"])


def subject(args: Json) -> Subject:
    return Subject(f"store {args.get('store')}", args["path"].partition("*")[0])
