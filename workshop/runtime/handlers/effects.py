"""The one way in which a request acts on the world.

A handler only prepares an `Effect`. The stepper hands that to `perform`, which gets approval, takes
the snapshots, records the intent and watches the files. So no handler can forget one of them.
"""

import asyncio
import contextlib

from workshop.events import Noted, QuestionAnswered
from workshop.runtime import file_history, named_files
from workshop.runtime.context import RunContext
from workshop.runtime.file_history import File
from workshop.runtime.handlers import look_ups
from workshop.runtime.handlers.tool_calls import ToolContext
from workshop.runtime.requests import UNKNOWN_OUTCOME, Answer, Category, Request
from workshop.tools.base import Effect, ToolError
from workshop.types.errors import Diverged, Failure
from workshop.types.messages import Json
from workshop.util.secrets import is_secret_file
from workshop.util.text import one_line, to_json

# A script gets nil for a skipped call, and a model gets this text.
_SKIPPED = (
    "This call was cut off by an interruption and then skipped, so its outcome is unknown: it may "
    "have done all, part or none of its work."
)


def skipped() -> Answer:
    return Answer({"text": _SKIPPED, "skipped": True})


async def settle_unknown(run: RunContext, request: Request) -> Answer | None:
    """Deal with a call that may have happened already. Return None if it is to be made."""
    if request.intent is None or request.category is not Category.CHANGE:
        return None
    _stop_if_compared(run, request)
    if await _redo_or_skip(run, request) == "skip":
        run.recorder.emit(Noted(f"skipped, with its outcome unknown: {request.summary}"), request)
        return skipped()
    _take_back_write(run, request)
    return None


async def perform(run: RunContext, request: Request, effect: Effect[Answer]) -> Answer:
    if not effect.approval.has_effects:
        await ToolContext(run, request).require(effect.approval)
        return await effect.act()
    if run.private and effect.writes and not run.is_checking_reload:
        return await _write_in_private(run, request, effect)
    _stop_if_compared(run, request)
    if run.is_checking_reload and not request.args.get("repeatable"):
        raise Failure("tool", "a finished turn can have no new side effect", denied=True)
    await (context := ToolContext(run, request)).require(effect.approval)
    intent = {"tool": effect.approval.tool}
    if write := effect.writes:
        # The file may have been saved while the write waited for approval.
        if is_as_planned := file_history.version_of(write.path) == file_history.digest(write.old):
            run.files.record_write(request, *write)
        await begin(run, request, intent)
        with run.files.writing(request, write.path, write.new if is_as_planned else None):
            return await effect.act()
    if not effect.reaches_workspace or run.snapshots.can_skip(effect.approval.command):
        await begin(run, request, intent)
        return await effect.act()
    async with run.snapshots.around(request, effect.approval.preview):
        await begin(run, request, intent)
        with run.files.watching(request), contextlib.ExitStack() as stack:
            if not run.files.current_turn():  # A conversation's calls stand at any reload.
                stack.enter_context(named_files.recording(request, context.folder, run.record))
            return await effect.act()


def _stop_if_compared(run: RunContext, request: Request) -> None:
    if run.private:
        arguments = one_line(to_json(request.args.get("arguments", "")), 500).removesuffix('""')
        raise Diverged(f"{request.place}: it wants {request.label} {arguments}".rstrip())


async def _write_in_private(run: RunContext, request: Request, effect: Effect[Answer]) -> Answer:
    """Such a write harms nothing, so it needs approval only where a read would."""
    assert effect.writes
    if effect.approval.is_outside or any(map(is_secret_file, effect.approval.paths)):
        await ToolContext(run, request).require(effect.approval)
    await run.recorder.declare(request, {"tool": effect.approval.tool})
    answer, path = await effect.act(), effect.writes.path
    held_at = ToolContext(run, request).held_at(path)
    request.files[File.in_workspace(path, run.record).path] = file_history.version_of(held_at)
    return answer


async def begin(run: RunContext, request: Request, intent: Json) -> None:
    """Record what must be known before an approved effect happens."""
    _stop_if_compared(run, request)
    if request.is_dropped:
        await asyncio.Event().wait()  # Its withdrawal is on the way.
    request.has_acted = True
    if not request.is_repeatable:
        await run.recorder.declare(request, intent)


async def _redo_or_skip(run: RunContext, request: Request) -> str:
    """Settle a call of unknown outcome. Only the operator may redo it; a model gets an error."""
    if run.options.unknown:
        return run.options.unknown
    if request.is_a_models_call or not run.waits.can_ask:
        raise ToolError(UNKNOWN_OUTCOME, unknown=True)
    question = f"The run was interrupted during {request.summary}, which may or may not be done."
    question += " Run it again?"
    choice = await look_ups.ask_operator(run, request, question, ("redo", "skip"))
    run.recorder.emit(QuestionAnswered(str(request.id), question, choice), request)
    return choice


def _take_back_write(run: RunContext, request: Request) -> None:
    """A write that was cut off may have landed, and an edit can't be made twice."""
    standing = file_history.live_changes(run.project.journal, run.record.id)
    made = (change for change in standing if change.seq in request.changes)
    if changes := list(made):
        with contextlib.suppress(file_history.CantTakeBack):
            run.project.take_back(run.record, changes)
