"""Approvals and questions: how they look, and which key or line may answer one."""

import time
from collections.abc import Sequence

from workshop.events import (
    ApprovalAnswered,
    ApprovalRequested,
    QuestionAnswered,
    QuestionAsked,
    Wait,
)
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.theme import ACCENT, AMBER, GREY, Row, hang, paint
from workshop.util.text import one_line, visible, visible_line
from workshop.views.waiting import beside_preview, explained, listed_choices, meanings

Asked = ApprovalRequested | QuestionAsked

_REACTION_SECONDS = 0.4  # A key that comes sooner can't be a reaction to what has appeared.

_VERDICTS = {
    "once": "Allowed once",
    "run": "Allowed for this run",
    "rule": "Allowed, and saved for this project; /permissions takes it back",
    "sandbox": "The sandbox is on for this run",
    "no": "Not allowed",
}


def pause_after(key: str, asked: Asked | None) -> float | None:
    """Say how long a key must stand alone to answer, since it may begin a word. None is never."""
    offers = asked.offers if isinstance(asked, ApprovalRequested) else ()
    for offer in offers:
        if offer.key == key.lower():  # What lasts longer than one call waits for a slow typist.
            return 0.4 if offer.answer in ("once", "no") else 1.0
    return None


class AnswerGate:
    """Lets an approval or a question be answered only once there has been time to notice it."""

    def __init__(self) -> None:
        self._asked: Asked | None = None
        self._since = 0.0
        self.answerable: Asked | None = None

    def show(self, asked: Asked | None) -> None:
        """Note what is on screen. Call this for each frame."""
        if asked is not self._asked:
            self._asked, self._since = asked, time.monotonic()
        self.answerable = asked if time.monotonic() - self._since >= _REACTION_SECONDS else None


def approval_card(request: ApprovalRequested, width: int) -> list[Row]:
    """Draw the whole request. It is never shortened, because the operator answers for it."""
    preview = visible(request.preview)
    body = (cards.diff if request.language == "diff" else cards.plain)(preview, width - 2)
    title = _title(request.tool, beside_preview(request))
    rows = hang(paint("? ", AMBER, bold=True), title, width, bold=True)
    return rows + [f"  {row}" for row in body if preview]


def approval_hint(request: ApprovalRequested, *, has_keys: bool = True) -> str:
    """Say what can be typed, with a line for each answer that needs explaining."""
    with_reason = "Tab: say why not" if has_keys else "n REASON: no, and tell the agent why"
    lines = [f"Allow it? y: once · n: no · {with_reason}"]
    lines += [f"{offer.key}: {visible(offer.meaning)}" for offer in explained(request.offers)]
    return "\n".join(lines)


def approval_verdict(answered: ApprovalAnswered, width: int) -> list[Row]:
    reason = answered.reason and f": {answered.reason}"
    return hang("  ", _VERDICTS[answered.answer] + reason, width, GREY)


def approval_reminder(request: ApprovalRequested, width: int, lines_above: int) -> list[Row]:
    """Draw the request in brief, for when the top of its card is out of sight."""
    size = f" ({lines_above} lines above)" if lines_above else ""
    title = one_line(_title(request.tool, request.summary), max(width - 2 - len(size), 8)) + size
    return [paint(f"? {title}", AMBER, bold=True)]


def _title(tool: str, summary: str) -> str:
    title = summary if summary.partition(" ")[0] == tool else f"{tool}: {summary}"
    return visible_line(title)


def question_card(asked: QuestionAsked, width: int) -> list[Row]:
    rows = _text(asked.text, width)
    if asked.choices and "\n" in asked.text.strip():
        rows.append("")  # The choices would otherwise read as more of the text.
    choices = meanings(asked.wait) or asked.choices
    for mark, choice in zip(_marks(asked.choices), choices, strict=True):
        rows += hang(paint(f"  {mark} ", AMBER), choice, width)
    return rows


def answer_card(answered: QuestionAnswered, width: int) -> list[Row]:
    return hang(paint(f"  {cards.PROMPT}", ACCENT, bold=True), answered.answer, width, bold=True)


def answered_question_card(answered: QuestionAnswered, width: int) -> list[Row]:
    return _text(answered.text, width) + answer_card(answered, width)


def question_hint(asked: QuestionAsked) -> str:
    if not asked.choices:
        return "Type your answer."
    number = " or its number" if _are_numbered(asked.choices) else ""
    return f"Type a choice{number}{', or your own answer' if asked.other else ''}."


def question_reminder(asked: QuestionAsked, width: int) -> list[Row]:
    """Draw the question in brief, for when its card is no longer the last thing on screen."""
    choices = map(" ".join, zip(_marks(asked.choices), asked.choices, strict=True))
    rows = [paint(f"? {one_line(asked.text, max(width - 2, 8))}", AMBER, bold=True)]
    if asked.choices:
        rows.append(paint(f"  {one_line(' · '.join(choices), max(width - 2, 8))}"))
    return rows


def read_answer(asked: QuestionAsked, line: str) -> str:
    """Return the answer that `line` stands for. It raises for a choice that is not on offer."""
    if _are_numbered(asked.choices):
        numbered = {str(number): choice for number, choice in enumerate(asked.choices, 1)}
        line = numbered.get(line.strip().removesuffix("."), line)
    return asked.wait.accept(line)


def wait_card(wait: Wait, width: int) -> list[Row]:
    """Draw something that a run still waits for, now that its process ends."""
    match wait.kind:
        case "question":  # A shell's `workshop answer` takes the choice itself, and no number.
            choices = "\n".join(meanings(wait)) or f"Choices: {listed_choices(wait)}"
            listed = hang("  ", choices, width, GREY)
            return _text(wait.text, width) + (listed if wait.choices else [])
        case "approval":
            request = ApprovalRequested.of(wait)
            others = "".join(
                f"\nor {offer.answer} ({offer.meaning})" for offer in explained(request.offers)
            )
            listed = hang("  ", f"Choices: yes, no{others}", width, GREY)
            return approval_card(request, width) + listed
        case "sleep":
            until = time.strftime("%Y-%m-%d %H:%M", time.localtime(wait.until))
            return cards.note(f"The run sleeps until {until}.", width)
        case "input":
            return cards.note("The run waits for its next message.", width)


def _text(text: str, width: int) -> list[Row]:
    return hang(paint("? ", AMBER, bold=True), text, width, bold=True)


def _are_numbered(choices: Sequence[str]) -> bool:
    """Where a choice is itself a number, "2" could mean two things."""
    return not any(choice.strip().removesuffix(".").isdecimal() for choice in choices)


def _marks(choices: Sequence[str]) -> list[str]:
    if not _are_numbered(choices):
        return ["-"] * len(choices)
    return [f"{number}." for number in range(1, len(choices) + 1)]
