"""Reports a run's tool calls, each under an id that is unique in its session."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from acp import schema

from workshop import events
from workshop.frontends.acp import contents
from workshop.frontends.acp.outbox import Outbox
from workshop.reports.phrases import SUBJECT_ARGUMENTS
from workshop.state import CallKey, RunState, call_key
from workshop.text import one_line, visible

_KINDS: dict[str, schema.ToolKind] = {
    "read": "read",
    "ls": "read",
    "write": "edit",
    "edit": "edit",
    "find": "search",
    "grep": "search",
    "search": "search",
    "fetch": "fetch",
    "bash": "execute",
}


class ToolCalls:
    def __init__(self, outbox: Outbox, folder: Path) -> None:
        self._outbox, self._folder = outbox, folder
        # A script's calls have no id, and may lie within each other. The innermost is last.
        self._open: dict[CallKey, list[str]] = defaultdict(list)
        self._approving: dict[str, tuple[str, bool]] = {}  # a call's id; whether it is made up

    def start(self, event: events.ToolCallStarted) -> None:
        self._open[call_key(event)].append(call_id := _id_of(event))
        arguments = event.arguments if isinstance(event.arguments, dict) else {}
        subject = next((arguments[key] for key in SUBJECT_ARGUMENTS if key in arguments), "")
        self._outbox.put(
            schema.ToolCallStart(
                tool_call_id=call_id,
                title=one_line(f"{event.alias} {subject}", 200),
                name=event.alias,
                kind=_KINDS.get(event.alias, "other"),
                status="in_progress",
                raw_input=event.arguments,
                locations=self._locations(event.alias, arguments),
            )
        )

    def show_output(self, event: events.ToolOutput, state: RunState) -> None:
        key = call_key(event)
        if key in self._open and key in state.calls:
            self._update(self._open[key][-1], content=contents.literal(state.calls[key].output))

    def end(self, event: events.ToolResult) -> None:
        if (key := call_key(event)) not in self._open:
            return
        call_id, status = self._open[key].pop(), "completed" if event.ok else "failed"
        if not self._open[key]:
            del self._open[key]
        if event.diff:
            changes, locations = contents.changes(event.diff, self._folder)
            self._update(call_id, status=status, content=changes, locations=locations or None)
        else:
            self._update(call_id, status=status, content=contents.literal(event.unfenced))

    def abandon(self, task: str | None = None) -> None:
        """Mark as failed the open calls of a task that has ended, or else of the whole run."""
        for key in [key for key in self._open if task in (None, key[0])]:
            for call_id in self._open.pop(key):
                self._update(call_id, status="failed")

    def await_approval(self, event: events.ApprovalRequested) -> schema.ToolCallUpdate:
        """Describe all that is to be approved. A call that is not shown gets an entry for it."""
        known = self._open.get((event.provenance.task, event.tool_call_id))
        call_id, title = known[-1] if known else _id_of(event), visible(event.summary)
        self._approving[event.approval] = call_id, not known
        shown, locations = contents.literal(visible(event.preview), event.language), None
        if event.language == "diff":
            shown, locations = contents.changes(event.preview, self._folder)
        fields: dict[str, Any] = {"title": title, "kind": _KINDS.get(event.tool, "other")}
        fields |= {"status": "pending", "content": shown, "locations": locations or None}
        kind = schema.ToolCallProgress if known else schema.ToolCallStart
        self._outbox.put(kind(tool_call_id=call_id, **fields))
        return schema.ToolCallUpdate(tool_call_id=call_id, **fields)

    def end_approval(self, event: events.ApprovalAnswered) -> None:
        call_id, is_made_up = self._approving.pop(event.approval)
        if is_made_up:
            self._update(call_id, status="failed" if event.answer == "no" else "completed")
        elif event.answer != "no":
            self._update(call_id, status="in_progress")

    def _update(self, call_id: str, **fields: Any) -> None:
        self._outbox.put(schema.ToolCallProgress(tool_call_id=call_id, **fields))

    def _locations(self, tool: str, arguments: dict[str, Any]) -> list[schema.ToolCallLocation]:
        """Return the file that a call works on, which an editor that follows the agent opens."""
        if tool not in ("read", "write", "edit") or not isinstance(arguments.get("path"), str):
            return []
        path = os.path.normpath(self._folder / os.path.expanduser(arguments["path"]))
        return [schema.ToolCallLocation(path=path)]


def _id_of(event: events.Event) -> str:
    return f"{event.execution}-{event.provenance.seq}"
