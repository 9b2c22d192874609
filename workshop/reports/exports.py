"""Exports a run in one of four formats."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from workshop.errors import WorkshopError
from workshop.journal import Entry, RunRecord, to_json
from workshop.journal.recording import Recording
from workshop.reports import markdown, page, trace
from workshop.reports.timeline import Timeline
from workshop.runtime import Host

SUFFIXES = {"md": "md", "html": "html", "jsonl": "jsonl", "trace": "json"}


def lines(host: Host, run: RunRecord, form: str) -> Iterable[str]:
    """The journal is read at once. The rest happens as lines are taken, on any thread."""
    if form not in SUFFIXES:
        raise WorkshopError(f"the formats are {', '.join(SUFFIXES)}")
    if form == "jsonl":
        return Recording.of(host.journal, run).lines()
    return _report(run, host.journal.entries(run.id, superseded=True), host.store_folder(run), form)


def _report(run: RunRecord, entries: list[Entry], store: Path, form: str) -> Iterator[str]:
    if form == "trace":
        yield to_json(trace.trace(run, entries))
    else:
        yield from (page.lines if form == "html" else markdown.lines)(
            Timeline.of(run, entries, store)
        )
