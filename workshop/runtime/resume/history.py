"""A conversation's finished turns, matched by position so that an edited file can follow them."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

from workshop.runtime.requests import Nature, Request
from workshop.runtime.resume.comparison import position_of, without_caller
from workshop.runtime.resume.exchanges import Exchange, Role


class History:
    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        """`exchanges` are in the order of their answers."""
        self.turn = 0  # how many of the messages have been given
        self.untaken = dict.fromkeys(exchanges)
        self._messages = deque(it for it in exchanges if it.is_message)
        self._alike: dict[Hashable, deque[Exchange]] = defaultdict(deque)
        self._shown: dict[int, list[Exchange]] = defaultdict(list)  # the rounds of each turn
        begins, turn = [it.marker.seq for it in self._messages], 0
        for exchange in sorted(exchanges, key=lambda it: it.asked_at):
            request = exchange.request
            while turn < len(begins) and begins[turn] < exchange.asked_at:
                turn += 1
            if request.is_between_turns:
                continue
            # A read with other arguments is simply made afresh.
            for key in _keys(request)[: 1 if exchange.role is Role.READ else 2]:
                self._alike[turn, request.task, key].append(exchange)
                self._alike[turn, None, key].append(exchange)
            if request.nature is Nature.PAYS and request.args.get("shown") and exchange.is_work:
                self._shown[turn].append(exchange)

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    def claim(self, request: Request) -> Exchange | None:
        found = self._messages.popleft() if request.is_between_turns else self._find(request)
        if found:
            del self.untaken[found]
        return found

    def give_back(self, exchange: Exchange) -> None:
        """Offer an exchange again, since the request that claimed it was withdrawn."""
        self.untaken[exchange] = None
        if exchange.is_message:
            self._messages.appendleft(exchange)

    def missed_round(self) -> Exchange | None:
        """Find a reply of this turn that the operator saw and the new file has not asked for."""
        return next((it for it in self._shown[self.turn] if it in self.untaken), None)

    def _find(self, request: Request) -> Exchange | None:
        for key in _keys(request):
            for task in (request.task, None):
                alike = self._alike.get((self.turn, task, key))
                while alike:
                    if (exchange := alike.popleft()) in self.untaken:
                        return exchange
        return None


def _keys(request: Request) -> list[Hashable]:
    """Return the keys by which to match a request: all that it asks, and then its position."""
    if request.nature is Nature.PAYS:
        return [position_of(request)]
    exact = request.op, without_caller(request.args), request.args.get("call")
    return [exact, position_of(request)] if request.kind.position else [exact]
