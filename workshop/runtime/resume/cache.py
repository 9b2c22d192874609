"""Finds earlier attempts' work, by what a request asks and by the step at which it asks."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable

from workshop.runtime.requests import Category
from workshop.runtime.resume.dependencies import address_of
from workshop.runtime.resume.exchanges import Exchange
from workshop.runtime.resume.pairing import Pairing
from workshop.runtime.resume.plan import Plan
from workshop.runtime.resume.preview import Preview

# After previews of this many requests in all, a call that may replace another is taken to do so.
_MOST_PREVIEWED = 100_000


class Cache:
    def __init__(self, plan: Plan, look_ahead: Callable[[], Awaitable[Preview]]) -> None:
        self.unclaimed: dict[Exchange, None] = {}
        self.replaced = plan.replaced
        self._log, self._look_ahead = plan.log.exchanges, look_ahead
        self._index: dict[Hashable, OrderedDict[Exchange, None]] = defaultdict(OrderedDict)
        self._calls = Counter(old.request.position for old in self.replaced)  # and the unclaimed
        self._preview, self._pairing = Preview(), Pairing((), ())
        self._previewed, self._is_blind = 0, False
        for old, _ in plan.set_aside:
            self._add(old)

    def same(self, new: Exchange, fits: Callable[[Exchange], bool]) -> Exchange | None:
        """Claim an old exchange that asked the same, wherever it stood."""
        self._pairing.stop_expecting(self._preview.advance(new))
        alike = (old for name in _names(new) for old in self._index.get(name, ()))
        if found := next(filter(fits, alike), None):
            self.remove(found)
        return found

    async def at_step(self, new: Exchange) -> Exchange | None:
        """Claim the old exchange that a request repeats or replaces, or none if it is new."""
        found = next(iter(self._index.get(_names(new)[0], ())), None)
        is_open = not found and (self._index.get(new.key) or self._calls[new.request.position])
        if is_open and not (self._preview.has_foreseen(new) or self._is_blind):
            await self._look_again()
        self._pairing.stop_expecting(self._preview.advance(new))
        if is_open:
            found = self._equal(new) or self._at_same_address(new)
            found = found or self._pairing.replaced_by(new, self._is_spare, self.replaced)
        if found and found in self.unclaimed:
            self.remove(found)
            if found.key != new.key and not found.has_failed:
                self.replaced[found] = new
                self._calls[found.request.position] += 1
                self._pairing.settle(found, new)
        return found

    def give_back(self, old: Exchange, new: Exchange) -> None:
        """Offer an exchange again, since the request that claimed it was withdrawn."""
        if self.replaced.get(old, new) is new:
            self._calls[old.request.position] -= bool(self.replaced.pop(old, None))
            self._add(old)

    def begin_turn(self) -> None:
        """The calls that a new message leads to replace none of those before it."""
        self._calls.subtract(old.request.position for old in self.replaced)
        self.replaced.clear()

    def remove(self, old: Exchange) -> None:
        del self.unclaimed[old]
        for name in _names(old):
            del self._index[name][old]
        self._calls[old.request.position] -= old.is_work

    def _add(self, old: Exchange) -> None:
        self.unclaimed[old] = None
        for name in _names(old):
            self._index[name][old] = None
        self._calls[old.request.position] += old.is_work
        if address := address_of(old):
            self._index[address][old] = None

    async def _look_again(self) -> None:
        self._is_blind = self._previewed > _MOST_PREVIEWED
        if self._is_blind:
            self._preview = preview = Preview(self._log.by_id.values())
        else:
            self._preview = preview = await self._look_ahead()
        self._previewed += len(preview.course)
        calls = (old for old in self.unclaimed if old.request.category is Category.CHANGE)
        given_up = [old for old in calls if old.is_work and self._is_spare(old)]
        self._pairing = Pairing(preview.course, [*self.replaced, *given_up])
        for old, new in self.replaced.items():
            self._pairing.settle(old, new)
        for rival in filter(preview.new.__contains__, preview.course):
            self._pairing.expect(rival)

    def _is_spare(self, old: Exchange) -> bool:
        """Say whether the rest of the script can do without an unclaimed exchange."""
        return old in self.unclaimed and len(self._index[old.key]) > self._preview.wanted[old.key]

    def _equal(self, new: Exchange) -> Exchange | None:
        """An equal call may have moved. A time holds only for the step at which it was read."""
        alike = self._index.get(new.key, ())
        near = (old for old in alike if self._pairing.is_in_same_gap(old, new))
        moved = filter(self._is_spare, alike if new.request.category is Category.CHANGE else ())
        return next(near, None) or next(moved, None)

    def _at_same_address(self, new: Exchange) -> Exchange | None:
        """A PUT replaces the one that the script no longer sends there, wherever that stood."""
        sent = (old for old in self._index.get(address_of(new), ()) if old.is_work)
        return next(filter(self._is_spare, sent), None)


def _names(exchange: Exchange) -> list[Hashable]:
    """Name a request by what it asks: after this step, in this task, and anywhere."""
    key, task, before = exchange.key, exchange.task_name, exchange.step_before
    return [("step", key, task, before and before.key), ("task", key, task), key]
