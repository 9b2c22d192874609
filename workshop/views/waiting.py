"""Says what a waiting run waits for, and what lets it continue."""

import re
import shlex
from collections.abc import Iterator, Sequence

from workshop.events import STALE_CHOICES, ApprovalRequested, Wait
from workshop.types.errors import Remedy
from workshop.types.options import Offer
from workshop.util.text import one_line, visible, visible_line
from workshop.views.phrases import iso

_FOR_A_RUN = (
    "make the call now",
    "don't make it, and use its old result",
    "make it, and any later stale call too",
    "keep its old result, and those of any later stale calls",
)
_FOR_A_BATCH = (
    "make the stale calls of these rows now, and any later ones too",
    "make none of them, and use their old results",
)
_FOR_SHARED_FILES = (
    "reload all the rows, which rebuilds their shared files from today's table alone",
    "leave the files as they are",
)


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
        lines += meanings(wait) or [f"choices: {listed_choices(wait)}"]
    for offer in explained(wait.offers):
        lines.append(f"  or {offer.answer} ({offer.meaning.removeprefix(f'{offer.answer}: ')})")
    return visible("\n".join(lines))


def listed_choices(wait: Wait) -> str:
    return ", ".join(wait.choices) + (", or your own answer" if wait.other else "")


def beside_preview(request: ApprovalRequested) -> str:
    """Return the summary. That of a command quotes its start, which need not be shown twice."""
    summary, quoted = visible_line(request.summary), visible_line(one_line(request.preview))
    repeat = rf"^((?:[^:]*: )?run)([^:]*?):? {re.escape(quoted)}(?=$| \(in )"
    return re.sub(repeat, r"\1 this\2", summary) if quoted else summary


def meanings(wait: Wait) -> list[str]:
    """Give each choice about a stale call with what it does. Other questions have no such lines."""
    if not wait.is_about_stale_call:
        return []
    if "redo" not in wait.choices:
        return ["keep: let its old change stand. To redo it, answer the row's batch instead"]
    for_a_batch = _FOR_SHARED_FILES if wait.is_about_shared_file else _FOR_A_BATCH
    said = _FOR_A_RUN if wait.choices == STALE_CHOICES else for_a_batch
    return [f"{choice}: {meaning}" for choice, meaning in zip(wait.choices, said, strict=True)]


def explained(offers: Sequence[Offer]) -> list[Offer]:
    """Return the offers whose meaning says more than their answer does."""
    return [offer for offer in offers if offer.meaning != offer.answer]


def notice(label: str, waits: Sequence[Wait]) -> str:
    """Describe each wait of the run with that name or id, with the command that ends it."""
    return "\n".join(_notice_lines(label, waits))


def how_to_answer(label: str, wait: Wait, which: str = "") -> str:
    command = Remedy("answer", label).command
    if _can_be_redone(wait):
        return f"to answer: {command.removesuffix('TEXT')}redo{which} (or keep)"
    return f"to answer: {command}{which}"


def how_to_answer_all(label: str) -> str:
    return f"for every stale call: {Remedy('resume', label).command} --stale redo (or keep)"


def _can_be_redone(wait: Wait) -> bool:
    return wait.is_about_stale_call and "redo" in wait.choices


def _notice_lines(label: str, waits: Sequence[Wait]) -> Iterator[str]:
    asking = [wait for wait in waits if wait.takes_answer]
    resume = Remedy("resume", label).command
    for wait in asking:
        which = f" --to {shlex.quote(wait.id)}" if len(asking) > 1 else ""
        yield f"the run {in_full(wait)}"
        yield how_to_answer(label, wait, which)
    if any(map(_can_be_redone, asking)):
        yield how_to_answer_all(label)
    if any(wait.kind == "input" for wait in waits):
        yield f"the run waits for a message; to send one: {resume} TEXT"
    if sleeps := [wait for wait in waits if wait.until]:
        first = min(sleeps, key=lambda wait: wait.until or 0)
        yield f"the run {heading(first)}; `workshop serve` wakes it then, or else: {resume}"
