"""Lists what happened in a run, as items for any writer to draw, and writes them as plain text."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from workshop import events
from workshop.agentfile.arguments import json_object
from workshop.engine import RunLog
from workshop.events import MAIN_TASK, Event
from workshop.journal import Entry
from workshop.runtime.messages import Images
from workshop.types.messages import Image, Json
from workshop.types.records import RunRecord
from workshop.types.spending import Spending
from workshop.util.text import counted, one_line, printable, to_json
from workshop.views import waiting
from workshop.views.phrases import iso, run_cost, token_counts
from workshop.views.transcript import (
    CallEnd,
    CallStart,
    Notice,
    RoundEntry,
    Text,
    Transcript,
    Update,
    UserMessage,
)

Kind = Literal[
    "section",
    "user",
    "reply",
    "thinking",
    "dropped",
    "call",
    "tool_result",
    "diff",
    "print",
    "log",
    "notice",
    "warning",
    "failure",
    "result",
]

_ONE_LINERS = ("call", "tool_result", "print", "log", "warning")


def given_inputs(program: Json) -> list[tuple[str, str]]:
    """List each declared arg and then the input file, as a name and a text."""
    args = json_object(program["args"]) if program.get("declares_args") else None
    named = [
        (name, value if isinstance(value, str) else to_json(value))
        for name, value in (args or {}).items()
    ]
    file = program.get("input")
    return [*named, (file["path"], file["text"])] if file else named


def given_message(run: RunRecord, program: Json) -> str:
    """Return the text that a script began with. A conversation has it as its first message."""
    is_declared = program.get("declares_args") and json_object(program["args"]) is not None
    return "" if is_declared or run.settings.takes_input else program["args"]


class ReportItem(Struct, frozen=True):
    kind: Kind
    label: str
    text: str = ""
    notes: tuple[str, ...] = ()
    number: int | None = None  # of a message, as `fork --at` counts
    pictures: tuple[str, ...] = ()  # `data:` URLs
    failed: bool = False

    @property
    def title(self) -> str:
        return f"[{self.number}] {self.label}" if self.number else self.label

    @property
    def aside(self) -> str:
        """The notes in parentheses, to follow the title."""
        return f" ({', '.join(self.notes)})" if self.notes else ""

    @property
    def is_prose(self) -> bool:
        return self.kind in ("user", "reply", "thinking", "result")

    @property
    def language(self) -> str:
        return {"call": "json", "diff": "diff"}.get(self.kind, "")


class Report(Struct, frozen=True):
    """A run, ready to write. No text has control sequences, and only an item's has newlines."""

    run: RunRecord
    store: Path
    title: str
    facts: dict[str, str]
    items: list[ReportItem]

    @classmethod
    def of(cls, run: RunRecord, log: RunLog, store: Path) -> "Report":
        items = _ItemBuilder(run).build(log)
        facts = {
            "run": run.id,
            "name": run.name,
            "agent": run.agent,
            "status": run.status,
            "model": run.settings.model,
            "roles": ", ".join(f"{role}={model}" for role, model in run.settings.roles.items()),
            "tokens": f"{run.tokens:,}",
            "usage": token_counts(run.spent),
            "cost": run_cost(run.spent),
            "carried": _carried(run.carried),
            "started": iso(run.started),
            "workspace": run.workspace,
            "store": str(store),
            "parent": run.parent,
            "superseded": _superseded(log.all_entries),
        }
        known = {name: _line(value) for name, value in facts.items() if value}
        return cls(run, store, _line(run.title or run.name or run.agent), known, items)


def _carried(spent: Spending) -> str:
    figures = " and ".join(filter(None, (f"{spent.total_tokens:,} tokens", spent.cost_text)))
    return f"{figures} of that, from its parent" if spent.total_tokens else ""


class _ItemBuilder:
    def __init__(self, run: RunRecord) -> None:
        self._run = run
        self._images, self._transcript = Images(), Transcript(lists_all=True)
        self._items: dict[int, ReportItem] = {}
        self._count = 0
        self._unstarted: dict[tuple[str, str], int] = {}  # a task's call, and the key of its item

    def build(self, log: RunLog) -> list[ReportItem]:
        numbers = {seq: number for number, seq in enumerate(log.message_seqs, 1)}
        commands, number = log.commands, None
        self._images.urls = log.images
        for entry in log.entries:
            if entry.kind == "start":
                program = entry.data()["program"]
                if message := given_message(self._run, program):
                    self._add(ReportItem("user", "you", message))
                for name, text in given_inputs(program):
                    self._add(ReportItem("print", f"given {name}", text))
            elif entry.kind == "answer":
                number = numbers.get(entry.seq)
                if typed := commands.get(entry.seq):
                    self._add(ReportItem("user", "you", typed, ("command",)), entry.task)
            elif entry.is_event:
                self._event(entry.event(self._run.id), entry.task, number)
        for item in _ending(self._run):
            self._add(item)
        return list(self._items.values())

    def _event(self, event: Event, task: str, number: int | None) -> None:
        if isinstance(event, events.ToolCallStarted):  # Its item replaces the "asked for" one.
            self._items.pop(self._unstarted.pop((task, event.tool_call_id), 0), None)
        if isinstance(event, events.SectionStarted) and task == MAIN_TASK:
            self._add(ReportItem("section", event.section))
        for update in self._transcript.add(event):
            for item in _items(update, number):
                self._add(item, task)
        if isinstance(event, events.AssistantToolCalls):
            for call in event.calls:
                item = ReportItem(
                    "call", f"call {call['name']}", _json(call["arguments"]), ("asked for",)
                )
                self._unstarted[task, call["id"]] = self._add(item, task)

    def _add(self, item: ReportItem, task: str = MAIN_TASK) -> int:
        notes = (*item.notes, f"task {task}" if task != MAIN_TASK else "")
        parts = self._images.expand(item.text) if item.kind in ("user", "tool_result") else ()
        self._count += 1
        self._items[self._count] = replace(
            item,
            label=_line(item.label),
            text=printable(item.text).rstrip().lstrip("\n"),
            notes=tuple(_line(note) for note in notes if note),
            pictures=tuple(part.url for part in parts if isinstance(part, Image)),
        )
        return self._count


def _items(update: Update, number: int | None) -> Iterator[ReportItem]:
    match update:
        case UserMessage("turn", text):
            yield ReportItem("user", "you", text, number=number)
        case UserMessage(role, text, question):
            if question:
                yield ReportItem("reply", "question", question)
            yield ReportItem("user", "you", text, (role,))
        case RoundEntry():
            yield _round_item(update)
        case CallStart(call):
            yield ReportItem("call", f"call {call.alias}", _json(call.arguments))
        case CallEnd(_, result) if result:
            label = f"{result.alias} {'returned' if result.ok else 'failed'}"
            yield ReportItem("tool_result", label, result.content, failed=not result.ok)
            if result.diff:
                yield ReportItem("diff", f"{result.alias} changed", result.diff)
        case Text("print", text):
            yield ReportItem("print", "print", text)
        case Text(_, text, speaker):
            yield ReportItem("reply", speaker or "assistant", text)
        case Notice("log" | "warning" as level, text):
            yield ReportItem(level, level, text)
        case Notice(_, text):
            yield ReportItem("notice", text)


def _round_item(entry: RoundEntry) -> ReportItem:
    event, verdict = entry.event, entry.verdict
    speaker, model = event.speaker or "assistant", event.model or ""
    if entry.is_thinking:
        return ReportItem("thinking", "reasoning", entry.text, (event.speaker or "",))
    if verdict == "failed":
        return ReportItem("failure", "round failed", entry.reason, (model,), failed=True)
    if verdict in ("not accepted", "no reply"):
        return ReportItem("dropped", f"{speaker}, {verdict}", entry.text, (model, entry.reason))
    notes = model, verdict or ("" if event.shown else "quiet"), *entry.figures
    return ReportItem("reply", speaker, entry.text, notes)


def _ending(run: RunRecord) -> Iterator[ReportItem]:
    if result := run.outcome.result:
        yield ReportItem("result", "result", result)
    if error := run.outcome.error:
        yield ReportItem("failure", f"run {run.status}", error, failed=True)
    elif run.outcome.waits:
        yield ReportItem("warning", "waiting", waiting.notice(run.label, run.outcome.waits))
    elif run.status != "completed":
        yield ReportItem(
            "notice", "still running" if run.status == "running" else f"run {run.status}"
        )


def _superseded(entries: Sequence[Entry]) -> str:
    gone = [entry for entry in entries if entry.superseded]
    if not gone:
        return ""
    rounds = {entry.data().get("round") for entry in gone if entry.kind == "note"} - {None}
    with_rounds = f", with {counted(len(rounds), 'round')}" if rounds else ""
    return f"a resume set aside {len(gone):,} of {len(entries):,} entries{with_rounds}"


def _json(arguments: Json) -> str:
    short = json.dumps(arguments, ensure_ascii=False)
    return short if len(short) <= 80 else json.dumps(arguments, ensure_ascii=False, indent=2)


def _line(text: str) -> str:
    return one_line(text, 1000)


def text_lines(report: Report) -> Iterator[str]:
    yield from header_lines(report)
    for item in report.items:
        if item.kind not in ("tool_result", "diff"):
            yield ""
        yield from _item_lines(item)


def header_lines(report: Report) -> Iterator[str]:
    width = max(map(len, report.facts))
    for name, value in report.facts.items():
        yield f"{name:<{width}}  {value}"


def indented(text: str) -> str:
    return "\n".join(f"    {line}" if line else "" for line in text.split("\n"))


def _item_lines(item: ReportItem) -> Iterator[str]:
    head = item.title + item.aside
    if item.kind in ("section", "notice"):
        yield f"== {head} ==" if item.kind == "section" else f"-- {head}"
    elif not item.text:
        yield head
    elif item.kind in _ONE_LINERS and "\n" not in item.text:
        yield f"{head}: {item.text}"
    else:
        yield f"{head}:"
        yield indented(item.text)
