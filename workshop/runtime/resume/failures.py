"""Which failures a resume tries again."""

from collections.abc import Sequence

from workshop.runtime.requests import MODEL_FAILURES, Nature
from workshop.runtime.resume.exchanges import Exchange, Role, owners


def to_retry(course: Sequence[Exchange], cause: int | None, *, redo: bool) -> list[Exchange]:
    """Return the failure that ended a run, and any others on which no work was built.

    `course` holds the run's answered exchanges in order. `cause` is the request whose error the
    script raised. If it raised an error of its own, any failure of that turn may be behind it.
    """
    raised = next((it for it in course if it.request.id == cause), None)
    if raised and (redo or _can_be_asked_again(raised)):
        return _with_related_failures(raised, course)
    turn = max((at for at, it in enumerate(course) if it.is_message), default=0)
    return [] if raised else [it for it in course[turn:] if _has_outside_cause(it)]


def _can_be_asked_again(raised: Exchange) -> bool:
    if raised.request.nature is Nature.PAYS:  # With no error, it stayed off its schema.
        return not raised.error or _has_outside_cause(raised) or _was_stopped(raised)
    return raised.role is not Role.WORK


def _has_outside_cause(exchange: Exchange) -> bool:
    """Say whether it failed for a reason outside the script, so a retry may succeed."""
    if exchange.request.nature is Nature.PAYS:
        return exchange.error.get("kind") in MODEL_FAILURES
    is_fixable = exchange.error.get("denied") or exchange.is_unknown
    return bool(is_fixable) and not exchange.request.is_a_models_call


def _was_stopped(exchange: Exchange) -> bool:
    return exchange.error.get("kind") == "stopped"


def _with_related_failures(raised: Exchange, course: Sequence[Exchange]) -> list[Exchange]:
    """Add the failures of other tasks, since one outage or stop often fails several."""
    retried, is_before = [], False
    went_on: set[str] = set()  # tasks that did work later, or under which some was done
    built: set[str] = set()  # tasks that did work later, but before the raised failure
    for exchange in reversed(course):
        task = exchange.request.task
        if exchange is raised:
            retried.append(exchange)
            is_before = True
        elif _has_outside_cause(exchange) or _was_stopped(exchange):
            is_its_last = task not in went_on and not (is_before and task == raised.request.task)
            if is_its_last and not built.intersection(owners(task)):
                retried.append(exchange)
        elif exchange.is_work:
            went_on.update(owners(task))
            built.update([task] if is_before else [])
    return retried[::-1]
