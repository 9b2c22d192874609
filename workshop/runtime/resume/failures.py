"""Which failures a resume tries again."""

from collections.abc import Sequence

from workshop.runtime.requests import MODEL_FAILURES, Nature
from workshop.runtime.resume.exchanges import Exchange, Role, owners


def to_retry(course: Sequence[Exchange], cause: int | None, *, redo: bool) -> list[Exchange]:
    """The failure that ended a run, and the others on which no work was built.

    `course` holds the run's answered exchanges in order. `cause` is the request whose error the
    script raised. If it raised an error of its own, any failure of that turn may be behind it.
    """
    culprit = next((it for it in course if it.request.id == cause), None)
    if culprit and (redo or _can_be_asked_again(culprit)):
        return _with_its_company(culprit, course)
    turn = max((at for at, it in enumerate(course) if it.is_message), default=0)
    return [] if culprit else [it for it in course[turn:] if _lies_with_the_world(it)]


def _can_be_asked_again(culprit: Exchange) -> bool:
    if culprit.request.nature is Nature.PAYS:  # With no error, it stayed off its schema.
        return not culprit.error or _lies_with_the_world(culprit) or _was_stopped(culprit)
    return culprit.role is not Role.WORK


def _lies_with_the_world(exchange: Exchange) -> bool:
    if exchange.request.nature is Nature.PAYS:
        return exchange.error.get("kind") in MODEL_FAILURES
    is_mendable = exchange.error.get("denied") or exchange.is_unknown
    return bool(is_mendable) and not exchange.request.is_a_models_call


def _was_stopped(exchange: Exchange) -> bool:
    return exchange.error.get("kind") == "stopped"


def _with_its_company(culprit: Exchange, course: Sequence[Exchange]) -> list[Exchange]:
    """An outage or a stop fails several tasks, and any of them may be the one that is raised."""
    retried, is_before = [], False
    went_on: set[str] = set()  # tasks that did work later, or under which some was done
    built: set[str] = set()  # tasks that did work later, but before the culprit failed
    for exchange in reversed(course):
        task = exchange.request.task
        if exchange is culprit:
            retried.append(exchange)
            is_before = True
        elif _lies_with_the_world(exchange) or _was_stopped(exchange):
            is_its_last = task not in went_on and not (is_before and task == culprit.request.task)
            if is_its_last and not built.intersection(owners(task)):
                retried.append(exchange)
        elif exchange.is_work:
            went_on.update(owners(task))
            built.update([task] if is_before else [])
    return retried[::-1]
