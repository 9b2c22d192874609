"""Pairs each call that an edit has changed with the old call that it replaces.

It works as a diff does. The steps that both attempts take are *landmarks*, and a call can only
replace one of the same tool in the same *gap* between them. Within a gap, the words that two calls
share tell which item of a loop each is for. A call is new, and so runs with no question, only if
every old call in its gap clearly belongs to another.
"""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from workshop.runtime.requests import Category
from workshop.runtime.resume.exchanges import Exchange, asked

_MOST_STEPS_OF_AN_ITEM = 50
_MOST_CALLS_WITH_A_WORD = 50  # A commoner word tells nothing, and would make pairing quadratic.
_MOVED = "moved"
_IN_ARGUMENTS = ("arguments", "numbers")

Path = tuple[Hashable, ...]  # from the main task down to a call's own


class Gaps:
    """Lines up one earlier attempt with the present one."""

    def __init__(self, old: Sequence[Exchange], new: Sequence[Exchange]) -> None:
        self._landmarks = _unique_steps(old) & _unique_steps(new)
        self._nearest: dict[Exchange, Hashable] = {}
        was, now = (
            {
                _name_of(step): self._landmark_before(step)
                for step in course
                if self._is_landmark(step)
            }
            for course in (old, new)
        )
        # A call may have moved with either of its neighbours, so these gaps count as one.
        self._disturbed = {side[key] for key in was if was[key] != now[key] for side in (was, now)}
        self._targets = _beginnings(map(_targets, old)) & _beginnings(map(_targets, new))
        self._old_arms = _beginnings(map(_arms, old))

    def of(self, call: Exchange) -> Hashable:
        """The tasks that run one piece of code have gaps of their own, apart from their owner's."""
        landmark, targets = self._landmark_before(call), _longest(_targets(call), self._targets)
        gap = _MOVED if landmark in self._disturbed else landmark
        return self, call.request.position, targets, gap

    def is_in_reach(self, old: Exchange, new: Exchange) -> bool:
        """An arm that the earlier attempt had too replaces only its own calls."""
        arm = _longest(_arms(new), self._old_arms)
        return _arms(old)[: len(arm)] == arm

    def _is_landmark(self, step: Exchange) -> bool:
        return step.is_step and _name_of(step) in self._landmarks

    def _landmark_before(self, call: Exchange) -> Hashable:
        passed, step = [call], call.step_before
        while step and not self._is_landmark(step) and step not in self._nearest:
            passed.append(step)
            step = step.step_before
        found = step and (_name_of(step) if self._is_landmark(step) else self._nearest[step])
        self._nearest |= dict.fromkeys(passed, found)
        return found


def _name_of(step: Exchange) -> Hashable:
    """Two rounds may lead to equal calls by chance, so such a call is known by its round too."""
    before = step.step_before
    if before and _is_round(before) and not _is_round(step):
        return before.key, step.key
    return step.key


def _is_round(step: Exchange) -> bool:
    return step.request.category is Category.MODEL_CALL


def _unique_steps(course: Sequence[Exchange]) -> set[Hashable]:
    counts = Counter(_name_of(step) for step in course if step.is_step)
    return {key for key, count in counts.items() if count == 1}


def _targets(call: Exchange) -> Path:
    return tuple(level.target for level in call.task_name)


def _arms(call: Exchange) -> Path:
    return tuple((level.target, level.item) for level in call.task_name)


def _beginnings(paths: Iterable[Path]) -> set[Path]:
    return {path[:length] for path in set(paths) for length in range(1, len(path) + 1)}


def _longest(path: Path, beginnings: set[Path]) -> Path:
    while path and path not in beginnings:
        path = path[:-1]
    return path


class Likeness(NamedTuple):
    """How many words a new call shares with an old one, by where the old one had them."""

    arguments: int = 0
    prompts: int = 0  # in the rounds that led to it
    numbers: int = 0  # in its arguments, where they may only count the items
    item: int = 0  # in what its task was given
    replies: int = 0  # in arguments that came from a model, and so can be alike by chance
    task: int = 0  # 1 if the tasks have the same number, which only breaks a tie

    def beats(self, other: "Likeness") -> bool:
        """Say whether it is the better in some respect, and the worse in no reliable one."""
        return all(map(operator.ge, self[:-2], other[:-2])) and self[:-1] > other[:-1]


class Pairing:
    def __init__(self, course: Sequence[Exchange], given_up: Iterable[Exchange]) -> None:
        """`course` is the present attempt, and `given_up` the old calls that it does not make."""
        self._course = course
        self._gaps: dict[float, Gaps] = {}  # by attempt
        self._in_gap: dict[Hashable, list[Exchange]] = defaultdict(list)
        self._with_word: dict[Hashable, list[tuple[Exchange, str]]] = defaultdict(list)
        self._claims: dict[Exchange, list[Likeness]] = defaultdict(list)
        self._expected: dict[Exchange | None, tuple[Exchange, Likeness]] = {}
        self._gap_of = {old: self._gaps_for(old).of(old) for old in given_up}
        self._attempts = list(self._gaps.values())
        for old, gap in self._gap_of.items():
            self._in_gap[gap].append(old)
            replies = {word for one in _rounds_before(old) for word in _words(_reply_of(one))}
            for part, word in _wording(old):
                origin = "replies" if part in _IN_ARGUMENTS and word in replies else part
                self._with_word[old.request.position, part, word].append((old, origin))

    def is_in_same_gap(self, old: Exchange, new: Exchange) -> bool:
        return self._gaps_for(old).of(old) == self._gaps_for(old).of(new)

    def expect(self, rival: Exchange) -> None:
        """Let a call that is yet to come claim the old one that it is most like."""
        likeness = self._likeness(rival)
        free = (old for old in likeness if likeness[old] > max(self._claims[old], default=()))
        if best := min(free, key=lambda old: _rank(old, likeness[old]), default=None):
            self._claims[best].append(likeness[best])
            self._expected[rival] = best, likeness[best]

    def stop_expecting(self, rival: Exchange | None) -> None:
        """The real call has come, and may well take another than the one that it claimed."""
        if claim := self._expected.pop(rival, None):
            self._claims[claim[0]].remove(claim[1])

    def settle(self, old: Exchange, new: Exchange) -> None:
        self._claims[old].append(self._likeness(new).get(old, Likeness()))

    def replaced_by(
        self, new: Exchange, is_free: Callable[[Exchange], bool], taken: dict[Exchange, Exchange]
    ) -> Exchange | None:
        """Find the old call that a new one replaces.

        That may be one which an earlier call has `taken`, if it fits this one as well.
        """
        likeness = self._likeness(new)

        def may_replace(old: Exchange) -> bool:
            if not (is_free(old) or old in taken) or not self._gaps_for(old).is_in_reach(old, new):
                return False
            own, claims = likeness.get(old, Likeness()), self._claims[old]
            # On a tie the earlier line keeps it. The turns of a loop have no such order.
            is_later_line = old in taken and taken[old].request.place != new.request.place
            if is_later_line and any(claim[:-1] == own[:-1] for claim in claims):
                return False
            return not any(claim.beats(own) for claim in claims)

        alike = sorted(likeness, key=lambda old: _rank(old, likeness[old], is_taken=old in taken))
        if found := next(filter(may_replace, alike), None):
            return found
        others = [old for gaps in self._attempts for old in self._in_gap.get(gaps.of(new), ())]
        return next(filter(may_replace, sorted(others, key=taken.__contains__)), None)

    def _gaps_for(self, old: Exchange) -> Gaps:
        if old.left_at not in self._gaps:
            self._gaps[old.left_at] = Gaps(old.course, self._course)
        return self._gaps[old.left_at]

    def _likeness(self, new: Exchange) -> dict[Exchange, Likeness]:
        near = self._in_gap.keys() & {gaps.of(new) for gaps in self._attempts}
        shared: dict[Exchange, Counter[str]] = defaultdict(Counter)
        for part, word in _wording(new) if near else ():
            calls = self._with_word.get((new.request.position, part, word), [])
            for old, origin in calls if len(calls) <= _MOST_CALLS_WITH_A_WORD else ():
                if self._gap_of[old] in near:
                    shared[old][origin] += 1
        in_reach = (old for old in shared if self._gaps_for(old).is_in_reach(old, new))
        return {old: Likeness(**shared[old]) for old in in_reach}


def _rank(old: Exchange, likeness: Likeness, *, is_taken: bool = False) -> Any:
    return [-count for count in likeness], is_taken, old.order


def _wording(call: Exchange) -> set[tuple[str, Hashable]]:
    lists = (one.keys.content(one.request)["messages"] for one in _rounds_before(call))
    prompts = [one for records in lists for one in records if one.get("role") in ("system", "user")]
    arguments = _words(asked(call.request.args))
    return {
        *(("prompts", word) for word in _words(prompts)),
        *(("item", word) for word in _words([level.item for level in call.task_name])),
        ("item", call.task_name),
        *(("numbers" if word.isdigit() else "arguments", word) for word in arguments),
        ("task", call.request.task),
    }


def _rounds_before(call: Exchange) -> list[Exchange]:
    """Go back through the call's task, for one turn of its loop."""
    rounds: dict[str | None, Exchange] = {}  # by line
    for earlier in islice(call.earlier(), _MOST_STEPS_OF_AN_ITEM):
        if _is_round(earlier) and earlier.request.place not in rounds:
            rounds[earlier.request.place] = earlier
        elif _is_round(earlier) or (rounds and earlier.request.position == call.request.position):
            break
    return list(rounds.values())


def _reply_of(round_: Exchange) -> list[Any]:
    reply = round_.data.get("value") or {}
    return [reply.get(part, "") for part in ("text", "value", "calls")]


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _words(member)
    else:
        yield from re.findall(r"[^\W_]+", str(value))
