"""What approvals and questions share: only a line that was meant for one can answer it."""

import time

from workshop.events import ApprovalRequested, QuestionAsked

Asked = ApprovalRequested | QuestionAsked

_REACTION_SECONDS = 0.4  # A key that comes sooner can't be a reaction to what has appeared.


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
