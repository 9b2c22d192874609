"""The commands that end every conversation."""

from workshop.errors import WorkshopError
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.tabs import Tabs
from workshop.posts import Post


async def finish_unattended(tabs: Tabs, _: str) -> None:
    if all(conversation.finished.done() for conversation in tabs.conversations):
        raise WorkshopError("This run has already ended")
    notice = "Away: the work in hand goes on, approvals are refused, and then Workshop ends."
    tabs.current.view.tell(cards.note, notice)
    for conversation in list(tabs.conversations):
        conversation.stays_open = False
        if conversation.finished.done():
            tabs.close(conversation)
        else:
            conversation.post(Post("end_input"))


async def close_all(tabs: Tabs, _: str) -> None:
    for conversation in list(tabs.conversations):
        tabs.close(conversation)
