"""Counts, before a resume, the work that its plan would spare."""

from collections import Counter

from workshop.events import Reused
from workshop.journal import Mark
from workshop.records import RunRecord
from workshop.runtime.requests import Nature
from workshop.runtime.resume.exchanges import Role
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan, Wish, plan_resume

_SPARED = (Mark.KEPT, Mark.SET_ASIDE, Mark.PASSED)


def reusable(record: RunRecord, log: RunLog) -> Reused:
    """Count the work that a resume would reuse, or a reload if the run can't be resumed."""
    plan = plan_resume(record, log, Wish()) or Plan(log)
    spared = Counter(
        exchange.request.nature
        for exchange in log.exchanges
        if exchange.role is Role.WORK and plan.mark_of(exchange.marker) in _SPARED
    )
    return Reused(spared[Nature.PAYS], spared[Nature.CHANGES], [])
