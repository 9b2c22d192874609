"""Upgrades a batch of format 3, which kept no roster, and no copy of its rows' other files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from workshop.agentfile import parse, programs
from workshop.batches.jobs import JobMaker, RowJob, Spool
from workshop.batches.output import starts_as_written
from workshop.batches.roster import Roster, RowRecord, next_id, version_of, was_changed_by
from workshop.batches.tables import column_key
from workshop.journal import Journal
from workshop.types.messages import Json, parse_attachments
from workshop.types.records import BatchState, RunRecord, Stamp
from workshop.util.files import file_digest

_ROWS_FOR_PINS = 50


def upgrade_state(state: BatchState) -> None:
    """Count a reload that was cut short, and stamp the rows that a killed process had added."""
    output = Path(state.output)
    if state.is_growing and starts_as_written(output, state):
        state.stamps = [Stamp(output.stat().st_size, file_digest(output) or "")]
    state.reloads += state.is_reloading
    state.is_reloading = state.is_growing = False


def pins(journal: Journal, batch: RunRecord) -> list[Json]:
    """Return the batch's copy of its agent, and the sub-agents and modules of its latest rows."""
    others: dict[str, Json] = {}
    for row in journal.runs(batch=batch.id, limit=_ROWS_FOR_PINS):
        for entry in journal.entries(row.id, kind="source")[1:]:
            if "module" in (pin := entry.data()):
                pin["module"] = pin["module"].replace("/", ".")
            others.setdefault(pin["file"], pin)
    own = [entry.data() for entry in journal.entries(batch.id, kind="source")]
    return [{"trusted": batch.settings.trusted} | pin for pin in (*own, *others.values())]


async def fill_roster(
    journal: Journal, batch: RunRecord, roster: Roster, jobs: Spool[RowJob], today: JobMaker
) -> None:
    """Read today's rows with the agent and the args of the batch's last command."""
    state, pin = batch.batch_state, journal.first(batch.id, "source")
    folder = Path(state.rows) if today.folder and state.rows else None
    former = JobMaker(state, parse(pin["source"].encode(), pin["file"]), folder)
    layout = roster.add_layout(former.layout(today.columns))
    runs = {run.id for run in journal.rows_of(batch.id)}
    given, edited = Counter[str](), list[tuple[RowJob, str]]()

    def add(run: str, job: RowJob) -> None:
        roster.put(RowRecord(run, version=version_of(job, 0), content=job.content), job, layout)
        runs.discard(run)

    async for _, job in jobs.numbered():
        if (run := next_id(batch.id, old := former.job(job.row, job.content), given)) in runs:
            add(run, old)
        elif job.path:
            edited.append((old, job.path))
    by_file = defaultdict[str, list[str]](list)
    for run in runs if edited else ():
        for file in _files_of(journal, run):
            by_file[file].append(run)
    for job, path in edited:
        for run in by_file[os.path.basename(path) if job.is_attached else str(job.path)]:
            if run in runs and was_changed_by(journal, run, path):
                add(run, job)
                break


def _files_of(journal: Journal, run: str) -> Iterable[str]:
    """Return the path that the run's arg `file` has, or else the name of its attachment."""
    args, _ = programs.given_args(journal.first(run, "start")["program"])
    paths = [value for name, value in args.items() if column_key(name) == "file"]
    message = "".join(journal.first(run, "opening")["messages"])
    return paths or [attached["name"] for attached in parse_attachments(message)[1]]
