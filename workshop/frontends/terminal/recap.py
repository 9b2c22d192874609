"""The end of a run's past, for someone who comes back to it."""

from collections.abc import Sequence

from workshop.json_events import ROUND_ENDS, Event

_TURNS = 3
_MOST_EVENTS = 40  # one turn may hold a thousand rounds
_MOST_CHARACTERS = 12_000
_DRAWN = (*ROUND_ENDS, "user_input", "tool_call_started", "tool_result", "print", "say")


def is_message(event: Event) -> bool:
    """Whether it begins a turn. These are what `fork` counts."""
    return event["kind"] == "user_input" and not event.get("steering")


def recent(history: Sequence[Event]) -> tuple[list[Event], bool]:
    """The events to draw again, and whether any came before them."""
    events: list[Event] = []
    turns = characters = 0
    for event in reversed(history):
        if event["kind"] not in _DRAWN or not event.get("shown", True):
            continue
        is_full = turns == _TURNS or len(events) >= _MOST_EVENTS or characters > _MOST_CHARACTERS
        if is_full and events[-1]["kind"] != "tool_result":  # which needs its call
            return events[::-1], True
        text = event.get("text") or ""
        if len(text) > _MOST_CHARACTERS:
            event = {**event, "text": text[:_MOST_CHARACTERS] + "…"}
        events.append(event)
        turns += is_message(event)
        characters += len(text)
    return events[::-1], False


def context_tokens(history: Sequence[Event]) -> int | None:
    """How much of the window the last shown round took."""
    for event in reversed(history):
        if event.get("shown") and (usage := (event.get("metrics") or {}).get("usage")):
            return usage.get("total_tokens") or None
    return None
