"""Works out how a run or a batch can be resumed. Each remedy is a button, with what it sends."""

import os

from workshop.engine import Engine
from workshop.types.errors import Code, WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.text import counted

_ADVICE: dict[Code | None, str] = {
    Code.NO_MODEL: " Both are under Models.",
    Code.NO_KEY: " under Models",
    Code.REFUSED: "\nResume the run here, and you will be asked.",
}


def with_advice(error: str, code: Code | None) -> str:
    return error + _ADVICE.get(code, "")


def of_run(engine: Engine, run: RunRecord) -> list[Json]:
    """List the remedies for a run that take more than a plain resume."""
    remedy, ways = run.remedy, list[Json]()
    needs_reload = bool(remedy and remedy.reload) or run.outcome.code is Code.SCRIPT
    shared = {"renews_budget": bool(remedy and remedy.budget)}
    if has_lost_folder(run):
        label = f"Resume in {engine.config.workspace}"
        return [_way(label, moves_here=True, reload=needs_reload, **shared)]
    if needs_reload:
        ways.append(_way("Resume with today's file", reload=True, **shared))
    if remedy and remedy.unknown:
        ways.append(_way("Run the call again", unknown="redo", **shared))
        ways.append(_way("Skip the call", unknown="skip", **shared))
    return ways + _with_more_budget(run)


def of_batch(engine: Engine, batch: RunRecord) -> list[Json]:
    state = batch.settings.batch
    if not (state and state.rows) or batch.status in ("running", "queued"):
        return []
    counts, ways = state.counts, _with_more_budget(batch)
    if ways:
        return ways
    if batch.status == "failed" and counts.failed and not counts.left:
        ways.append(_way(f"Retry {counted(counts.failed, 'failed row')}"))
    elif batch.status != "completed" and not batch.outcome.waits:
        ways.append(_way("Resume"))
    if engine.changed_files(batch):
        ways.append(_way("Resume with today's file", reload=True))
    elif batch.status == "completed":  # A file that the rows read may have changed.
        ways.append(_way("Reload the rows", reload=True))
    return ways


def has_lost_folder(run: RunRecord) -> bool:
    """Whether the run's folder is gone. A queued run's is some worker's, and does not count."""
    return not (run.settings.queued or os.path.isdir(run.workspace))


def require_folder(run: RunRecord) -> RunRecord:
    if has_lost_folder(run):
        raise WorkshopError(
            f"the run's folder {run.workspace} is gone; put it back, or if this panel's folder is "
            "its new place, resume there with the button at the end of the run",
            code=Code.FOLDER_GONE,
        )
    return run


def _with_more_budget(run: RunRecord) -> list[Json]:
    if not (run.remedy and (budget := run.remedy.budget)):
        return []
    amount = f"{budget} tokens" if isinstance(budget, int) else budget
    return [_way(f"Raise the budget to {amount} and resume", renews_budget=True)]


def _way(label: str, **choices: object) -> Json:
    return {"label": label, "resume": choices}
