"""Says what a waiting run waits for, and what lets it go on."""

import shlex
from collections.abc import Iterator, Sequence

from workshop.errors import Remedy
from workshop.events import Wait
from workshop.posts import Offer
from workshop.reports.phrases import iso
from workshop.text import one_line, visible


def gist(waits: Sequence[Wait]) -> str:
    """Sum up the waits in one line, for a list of runs. What a person can answer comes first."""
    first = min(waits, key=lambda wait: (not wait.takes_answer, wait.until or 0))
    more = f" (and {len(waits) - 1} more)" if len(waits) > 1 else ""
    return one_line(heading(first)) + more


def heading(wait: Wait) -> str:
    match wait.kind:
        case "question":
            return f"asks: {wait.text}"
        case "approval":
            return f"needs approval to {wait.text}"
        case "input":
            return "waits for a message"
        case "sleep":
            return f"sleeps until {iso(wait.until or 0)}"


def in_full(wait: Wait) -> str:
    """Describe a wait with nothing cut or hidden, since someone will decide by it."""
    lines = [heading(wait), *(f"    {line}" for line in wait.preview.splitlines())]
    if wait.choices:
        lines.append(f"choices: {', '.join(wait.choices)}")
    lines += [f"  or {it.answer} ({it.meaning})" for it in explained(wait.offers)]
    return visible("\n".join(lines))


def explained(offers: Sequence[Offer]) -> list[Offer]:
    """Return the offers whose meaning says more than their answer does."""
    return [offer for offer in offers if offer.meaning != offer.answer]


def notice(label: str, waits: Sequence[Wait]) -> str:
    """Describe each wait of the run with that name or id, with the command that ends it."""
    return "\n".join(_notice_lines(label, waits))


def _notice_lines(label: str, waits: Sequence[Wait]) -> Iterator[str]:
    asking = [wait for wait in waits if wait.takes_answer]
    resume = Remedy("resume", label).command
    for wait in asking:
        which = f" --to {shlex.quote(wait.id)}" if len(asking) > 1 else ""
        yield f"the run {in_full(wait)}"
        yield f"to answer: {Remedy('answer', label).command}{which}"
    if any(wait.kind == "input" for wait in waits):
        yield f"the run waits for a message; to send one: {resume} TEXT"
    if sleeps := [wait for wait in waits if wait.until]:
        first = min(sleeps, key=lambda wait: wait.until or 0)
        yield f"the run {heading(first)}; `workshop serve` wakes it then, or else: {resume}"
