"""The files of a run's own store, which a reloaded pipeline makes again from their start.

An edit may change, drop or reorder the changes to a file. Reusing the others would leave the old
text in it, with the new at its end. A shared store is left alone, since it holds others' work too.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from workshop.messages import Json
from workshop.runtime.requests import Nature, Request, Subject
from workshop.runtime.resume.exchanges import Exchange
from workshop.runtime.resume.plan import Plan


class RemadeFiles:
    def __init__(self, plan: Plan, main_store: str) -> None:
        self._reloaded_at = plan.reloaded_at
        self._emptied: set[Subject] = set()
        self.deletions: list[Json] = []  # to be made before the attempt touches a store
        for file, uses in self._uses_of_files(plan).items():
            old = [it for it in uses if it.marker.seq < self._reloaded_at]
            new = uses[len(old) :]
            deletions = own_file_deletions(old, main_store)
            has_reused_nothing = all(it.done_in >= self._reloaded_at for it in new)
            if deletions and has_reused_nothing and not _is_shared_by_tasks(old):
                self._emptied.add(file)
                if not _changes(new):
                    self.deletions += deletions

    def includes(self, exchange: Exchange) -> bool:
        """Say whether a store request from before the reload has to be performed again."""
        request, file = exchange.request, exchange.request.subject
        if not (file and request.kind.uses_store) or exchange.done_in >= self._reloaded_at:
            return False
        if file in self._emptied:
            return True
        return _may_look_at_a_folder(request) and any(map(file.overlaps, self._emptied))

    def has_emptied(self, exchange: Exchange) -> bool:
        return exchange.request.subject in self._emptied and exchange.done_in < self._reloaded_at

    def _uses_of_files(self, plan: Plan) -> dict[Subject, list[Exchange]]:
        exchanges = plan.log.exchanges if self._reloaded_at and plan.set_aside else []
        if any(it.is_message and it.marker.seq < self._reloaded_at for it in exchanges):
            return {}  # A conversation's finished turns stand.
        uses = defaultdict(list)
        for exchange in sorted(exchanges, key=lambda it: it.marker.seq):
            if exchange.request.kind.uses_store and (file := exchange.request.subject):
                uses[file].append(exchange)
        return uses


def own_file_deletions(exchanges: Sequence[Exchange], main_store: str) -> list[Json]:
    """Return the requests that delete what the exchanges made in stores of the run's own."""
    changed = (it.request.args for it in _changes(exchanges) if it.request.kind.uses_store)
    files = dict.fromkeys((args.get("store", main_store), args["path"]) for args in changed)
    return [
        {"action": "delete", "path": path, "store": store}
        for store, path in files
        if store.startswith("run/")
    ]


def _changes(uses: Sequence[Exchange]) -> list[Exchange]:
    return [it for it in uses if it.request.nature is Nature.CHANGES and not it.error]


def _is_shared_by_tasks(uses: Sequence[Exchange]) -> bool:
    """Say whether several tasks both read and changed a file, as they do a counter.

    In another order they would get other numbers, and run their commands again with those.
    """
    readers = {(it.attempt, it.request.task) for it in uses if it.request.nature is Nature.READS}
    writers = {(it.attempt, it.request.task) for it in _changes(uses)}
    return any(tasks > 1 for tasks in Counter(attempt for attempt, _ in readers & writers).values())


def _may_look_at_a_folder(request: Request) -> bool:
    return request.args["action"] in ("glob", "exists")
