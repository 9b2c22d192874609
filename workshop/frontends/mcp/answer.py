"""What the caller hears of a run: its progress, and then its answer."""

import asyncio

from mcp.types import CallToolResult, TextContent

from workshop.json_events import Event
from workshop.text import one_line, well_formed


def result(*texts: str, is_error: bool = False) -> CallToolResult:
    return CallToolResult(
        content=[TextContent(type="text", text=well_formed(text)) for text in texts],
        is_error=is_error,
    )


class Answer:
    """Listens to a run."""

    def __init__(self) -> None:
        self.steps: asyncio.Queue[str | None] = asyncio.Queue()  # None comes after the last
        self._said: list[str] = []
        self._warnings: list[str] = []

    def __call__(self, event: Event) -> None:
        match event["kind"]:
            case "assistant_reply" | "assistant_tool_calls" if event["shown"] and event["text"]:
                self._hear(event)
            case "print" | "say":
                self._hear(event)
            case "warning":
                self._warnings.append(f"warning: {event['message']}")
            case "run_started":
                self.steps.put_nowait(f"run {event['run']}")
            case "round_started":
                self.steps.put_nowait(f"asking {event['model']}")
            case "tool_call_started":
                self.steps.put_nowait(f"calling {event['alias']}")
            case "progress":
                self.steps.put_nowait(f"{event['label']}: {event['done']} of {event['total']}")
            case "status" if event.get("text"):
                self.steps.put_nowait(one_line(event["text"]))

    def of(self, finished: Event, output: str | None) -> CallToolResult:
        if finished["status"] != "completed":
            message = finished.get("error") or f"run {finished['run']} was {finished['status']}"
            return result(message, *self._warnings, is_error=True)
        text = finished.get("result")
        if text is None:
            text = "\n".join(self._said) or finished.get("last_reply")
        texts = [it for it in dict.fromkeys((text, output)) if it] or [""]
        return result(*texts, *self._warnings)

    def _hear(self, event: Event) -> None:
        speaker = event.get("speaker")
        self._said.append(f"{speaker}: {event['text']}" if speaker else event["text"])
