"""The end of a run's history, for someone who comes back to it."""

from collections.abc import Sequence

from msgspec.structs import replace

from workshop import events
from workshop.events import Event

_MOST_TURNS = 3
_MOST_EVENTS = 40  # one turn may hold a thousand rounds
_MOST_CHARACTERS = 12_000


def begins_turn(event: Event) -> bool:
    return isinstance(event, events.UserInput) and not event.steering


def recent(history: Sequence[Event]) -> tuple[list[Event], bool]:
    """Return the events to draw again, and whether any came before them."""
    kept: list[Event] = []
    turns = characters = 0
    for event in filter(_is_drawn, reversed(history)):
        is_full = turns == _MOST_TURNS or len(kept) >= _MOST_EVENTS or characters > _MOST_CHARACTERS
        if is_full and not isinstance(kept[-1], events.ToolResult):  # a result needs its call
            return kept[::-1], True
        text = getattr(event, "text", "")
        if len(text) > _MOST_CHARACTERS:
            event = replace(event, text=text[:_MOST_CHARACTERS] + "…")
        kept.append(event)
        turns += begins_turn(event)
        characters += len(text)
    return kept[::-1], False


def _is_drawn(event: Event) -> bool:
    if isinstance(event, events.RoundEnded | events.ToolCallStarted | events.ToolResult):
        return event.shown
    return isinstance(
        event, events.UserInput | events.Printed | events.Said | events.QuestionAnswered
    )
