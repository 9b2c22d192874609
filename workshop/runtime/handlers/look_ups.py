"""Requests that change nothing: for the clock, the host's state and the operator's words."""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import asdict

from workshop import events
from workshop.events import Event, Wait, Warned
from workshop.providers import HOW_TO_GET_A_MODEL, NO_MODEL
from workshop.runtime import kept_changes, recorder, schemas
from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Request
from workshop.runtime.waits import SHORT_SLEEP_SECONDS
from workshop.types.errors import Diverged
from workshop.types.messages import Json, without_none
from workshop.types.records import RunRecord
from workshop.util.text import one_line


async def ui(run: RunContext, request: Request) -> Answer:
    warnings: list[Event] = []
    if run.bindings.selected is None and run.record.settings.reads_selection:
        run.judge.lacked_a_model = True
        if run.options.attended:
            warnings.append(Warned(NO_MODEL, HOW_TO_GET_A_MODEL))
    await run.permissions.sandboxing.prove()
    walls = without_none(sandbox=run.permissions.sandboxing.description())
    return Answer(recorded_ui(run.record, request.args) | walls, events=warnings)


def recorded_ui(record: RunRecord, args: Json) -> Json:
    return without_none(selected_model=record.settings.model, workspace_root=record.workspace)


async def model(run: RunContext, request: Request) -> Answer:
    name = run.bindings.resolve(request.args)
    info = await run.project.providers.info(name)
    return Answer(without_none(id=str(name), context=info.context))


def recorded_model(record: RunRecord, args: Json) -> Json:
    return {"id": record.settings.roles.get(args.get("model", ""), record.settings.model)}


def usage(record: RunRecord, args: Json) -> Json:
    return without_none(**asdict(record.spent))


def argument_problem(record: RunRecord, args: Json) -> str | None:
    return schemas.argument_problem(args["value"], args["schema"])


def explanation(record: RunRecord, args: Json) -> Json:
    """Word a script's error, or the fault in its code, with Lua's way to write it."""
    from workshop.agentfile import hints

    if "code" not in args:
        return {"message": args["message"] + hints.for_script_error(args["message"])}
    fault = hints.code_fault(args["code"], 1)
    return {"line": fault[0], "message": fault[1]} if fault else {}


def under_way(run: RunContext, request: Request) -> Answer:
    """Say which of these failing tasks are in a side effect, and keep the others from one."""
    tasks = set(request.args["tasks"])
    theirs = [other for other in run.open_requests.values() if other.task in tasks]
    for other in theirs:
        other.is_dropped = not other.has_acted
    return Answer(sorted({other.task for other in theirs if other.has_acted}))


def earlier_result(run: RunContext, request: Request) -> Answer:
    return Answer(run.earlier_results.take(request.args["name"], request.args["call"]))


def task_events(run: RunContext, request: Request) -> Answer:
    after, task = min(request.args.get("last", 0), 2**32), request.args["task"]
    entries = run.project.journal.task_events(run.record.id, task, after=after)
    own = (entry.event(run.record.id) for entry in entries)
    return Answer(
        [without_none(**event.as_json()) for event in own if not event.kind.startswith("run_")]
    )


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


async def take_message(run: RunContext, request: Request) -> Answer:
    run.record.settings.takes_input = True  # The launch may have judged otherwise from its code.
    if request.is_between_turns:
        await run.snapshots.end_turn()
    answer = Answer({}) if run.judge.is_stalled else await run.inbox.take(request)
    if run.record.parent and "text" in answer.value:
        folder, number = run.project.run_folder(run.record), run.snapshots.current_turn() + 1
        answer.value |= without_none(note=kept_changes.note(folder, number))
    return answer


def send(run: RunContext, request: Request) -> Answer:
    """Put the text in the inbox, so that it begins a turn which can be undone like any other."""
    if not run.is_checking_reload:
        run.inbox.given.append(request.args["text"])
    return Answer()


def take_steering(run: RunContext, request: Request) -> Answer:
    return run.inbox.take_steering()


async def question(run: RunContext, request: Request) -> Answer:
    text = request.args["text"]
    answer = await ask_operator(run, request, text, request.args.get("choices", ()))
    return Answer(answer, events=[events.QuestionAnswered(str(request.id), text, answer)])


async def ask_operator(
    run: RunContext, request: Request, text: str, choices: Sequence[str], topic: str = ""
) -> str:
    """Put a question to the operator. Text that was typed ahead never counts as the answer."""
    if run.private:
        raise Diverged(text if topic else f"{request.place}: it wants an answer to: {text}")
    other = not topic and request.args.get("other", False)
    wait = events.Wait("question", f"{request.id}{topic}", text, tuple(choices), other=other)
    if (early_answer := run.waits.take_early_answer(wait)) is not None:
        return early_answer

    def announce() -> None:
        if run.waits.can_ask:
            run.recorder.emit(events.QuestionAsked.of(wait), request)

    try:
        return await run.waits.answer_to(request, wait, announce)
    finally:
        run.recorder.emit(events.QuestionClosed(wait.id), request)


def question_label(args: Json) -> str:
    return f"the question '{one_line(args['text'], 60)}'"
