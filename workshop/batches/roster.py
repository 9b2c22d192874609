"""Knows which run is which row's, from one command to the next.

The batch's log has a record of each row. A row of today's table takes the record that has the same
cells, or else one that has the same in the columns that reached the agent, or else the same values
there in another format. It is read in the layout of the record's own time, so a new arg or a new
column leaves it the same row.
"""

import asyncio
import math
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from workshop.batches.jobs import JobMaker, Layout, RowJob, Spool
from workshop.batches.tables import Row, cell_text, unformatted
from workshop.engine.new_run import run_id
from workshop.journal import Entry, Journal
from workshop.runtime import file_history
from workshop.runtime.file_history import WORKSPACE, FileChange
from workshop.runtime.project import Project
from workshop.runtime.recorder import Recorder
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Category, Reach
from workshop.types.records import RunSummary
from workshop.util.files import file_digest, real_path
from workshop.util.text import to_json

_RECORDS_IN_AN_ENTRY = 2000
_Likeness = Literal["cells", "used_cells", "values"]


class RowRecord(Struct, frozen=True, array_like=True, gc=False):
    """This is a stored format. Every text after `run` is a digest."""

    run: str
    layout: str = ""
    cells: str = ""
    used_cells: str = ""
    version: str = ""  # of its args, and of how many reloads the batch has been given
    content: str | None = None  # of its file, as its run left it
    seen: int = 0  # the run's last seq when `content` was taken
    reload_after: int | None = None  # Its run is to be reloaded after this seq.
    has_left: bool = False  # The latest table did not have it.
    is_settled: bool = False  # It has left, and there is nothing to ask about its shared files.
    values: str = ""  # of the used cells, however a spreadsheet has formatted them


class Assignment(Struct, frozen=True, array_like=True):
    job: RowJob
    record: RowRecord

    @property
    def id(self) -> str:
        return self.record.run

    @property
    def cells(self) -> dict[str, object]:
        return self.job.row.cells


RowAndRun = tuple[Assignment, RunSummary | None]


class _Stored(Struct):
    rows: list[RowRecord]
    layouts: dict[str, Layout]


class Roster:
    def __init__(self, project: Project, batch: str) -> None:
        self._journal, self._scratch, self._batch = project.journal, project.config.data, batch
        self.rows = Spool(self._scratch, Assignment)  # of today's table, in its order
        self._layouts: dict[str, Layout] = {}
        self._unsaved_layouts: dict[str, Layout] = {}
        self._records: dict[str, RowRecord] = {}
        self._unsaved: dict[str, RowRecord] = {}
        self._left: dict[str, RowRecord] = {}  # the rows that are not in today's table
        self._given = Counter[str]()  # how many ids each input has been given

    def load(self) -> bool:
        """Read the batch's records, and return whether it has any."""
        for entry in self._journal.entries(self._batch, kind="rows"):
            stored = msgspec.convert(entry.data(), _Stored)
            self._layouts |= stored.layouts
            self._records |= {record.run: record for record in stored.rows}
        return bool(self._records)

    def save(self, recorder: Recorder) -> None:
        """Add what has changed to the recorder's next commit."""
        records, self._unsaved = list(self._unsaved.values()), {}
        for first in range(0, len(records), _RECORDS_IN_AN_ENTRY):
            stored = _Stored(records[first : first + _RECORDS_IN_AN_ENTRY], self._unsaved_layouts)
            recorder.add("rows", msgspec.json.encode(stored).decode())
            self._unsaved_layouts = {}

    def with_runs(self, is_wanted: Callable[[Assignment], bool]) -> Iterator[RowAndRun]:
        """Yield some of today's rows, each with its run if that has started."""
        for page in self.rows.pages():
            rows = list(filter(is_wanted, page))
            runs = self._journal.summaries([row.id for row in rows])
            yield from ((row, runs.get(row.id)) for row in rows)

    async def assign(self, jobs: Spool[RowJob], maker: JobMaker, *, takes_input: bool) -> None:
        """Give each job its run."""
        layout = self.add_layout(maker.layout(maker.columns))
        found: dict[int, RowRecord] = {}
        self._left = dict(self._records)
        await self._match(jobs, layout, "cells", found, takes_input)
        if not maker.folder:
            await self._match(jobs, layout, "used_cells", found, takes_input)
            await self._match(jobs, layout, "values", found, takes_input)
        self._change_left(has_left=True)
        matches = (found.pop(at, None) for at in range(jobs.count))

        def assigned(job: RowJob) -> Assignment:
            return Assignment(job, self.put(next(matches) or self._new_record(job), job, layout))

        pages = (list(map(assigned, page)) for page in jobs.pages())
        await self.set_rows(pages, maker.state.reloads)
        self._records, self._given = {}, Counter()  # The assignments have all that is needed now.

    async def set_rows(self, pages: Iterable[list[Assignment]], reloads: int) -> None:
        """Make these today's rows, and mark for a reload the runs whose version is an old one."""
        rows, is_reloading = Spool(self._scratch, Assignment), False
        for page in pages:
            seqs = self._journal.last_seqs([row.id for row in page])
            for row in page:
                record = replace(row.record, version=version_of(row.job, reloads))
                if row.id not in seqs:  # It has yet to start, or it has been forgotten.
                    record = replace(record, seen=0, reload_after=None)
                elif record.version != row.record.version:
                    record = replace(record, reload_after=seqs[row.id])
                if record != row.record:
                    self._unsaved[row.id] = record
                is_reloading |= record.reload_after is not None
                rows.add(Assignment(row.job, record))
            await asyncio.sleep(0)
        self.rows = rows
        if is_reloading:  # That takes their lines out of shared files, so one that returns is due.
            self._change_left(version="")

    @property
    def unsettled(self) -> list[str]:
        """The runs of the rows that have left, and whose part of a shared file may still stand."""
        return [run for run, record in self._left.items() if not record.is_settled]

    def settle(self) -> None:
        self._change_left(is_settled=True)

    def _change_left(self, **fields: object) -> None:
        for run, record in self._left.items():
            if (changed := replace(record, **fields)) != record:
                self._left[run] = self._unsaved[run] = changed

    @cached_property
    def _latest(self) -> list[RowRecord]:
        """The records of the rows of the batch's last command, which all have one layout."""
        return [record for record in self._records.values() if not record.has_left]

    @property
    def used_columns(self) -> set[str]:
        """The keys of the columns that reached the agent in the last command."""
        layout = self._layouts[self._latest[0].layout]
        used = {layout.message_column(dict.fromkeys(layout.columns)), *layout.args}
        return {key for key in layout.columns if key in used}

    def runs_of(self, rows: Iterable[Row]) -> Iterator[tuple[Row, str | None]]:
        """Find each row's run, if it has one, and change nothing."""
        alike, layout = _grouped(self._latest, "used_cells"), self._latest[0].layout
        for row in rows:
            same = alike.get(self._likeness(RowJob(row, {}, ""), layout, "used_cells"))
            yield row, same.pop().run if same else None

    def note_stop(self, row: Assignment, *, is_reloaded: bool) -> None:
        """Note where a row's run has stopped. After a crash, its own log tells the same."""
        record = replace(row.record, reload_after=None) if is_reloaded else row.record
        if row.job.path:
            record = self._with_own_edit(record, row.job.path)
            record = replace(record, seen=self._journal.last_seq(row.id))
        if record != row.record:
            self._unsaved[row.id] = record

    def add_layout(self, layout: Layout) -> str:
        name = _digest(msgspec.to_builtins(layout, order="deterministic"))
        if name not in self._layouts:
            self._layouts[name] = self._unsaved_layouts[name] = layout
        return name

    def put(self, record: RowRecord, job: RowJob, layout: str) -> RowRecord:
        """Make the record that of this job, as `layout` reads it."""
        digests = {of: self._likeness(job, layout, of) for of in get_args(_Likeness)}
        record = replace(record, layout=layout, has_left=False, is_settled=False, **digests)
        if self._records.get(record.run) != record:
            self._records[record.run] = self._unsaved[record.run] = record
        return record

    async def _match(
        self,
        jobs: Spool[RowJob],
        layout: str,
        likeness: _Likeness,
        found: dict[int, RowRecord],
        takes_input: bool,
    ) -> None:
        """Move to `found` each record that a job matches. The latest table's rows come first."""
        if not self._left or len(found) == jobs.count:
            return
        records = sorted(self._left.values(), key=lambda record: record.has_left)
        layouts = dict.fromkeys(record.layout for record in records)
        alike = _grouped(records, likeness)

        def candidates(job: RowJob) -> Iterator[RowRecord]:
            for former in layouts:
                same = alike.get(self._likeness(job, former, likeness))
                if same and self._can_reuse_run(job, former, layout, takes_input):
                    while same:
                        yield same.pop()

        async for at, job in jobs.numbered():
            for record in () if at in found else candidates(job):
                if job.path and record.content != job.content:
                    record = self._with_own_edit(record, job.path)
                if record.content == job.content:
                    found[at] = record
                    del self._left[record.run]
                    break

    def _likeness(self, job: RowJob, name: str, likeness: str) -> str:
        layout = self._layouts[name]
        cells = layout.cells(job.row)
        used = cells if likeness == "cells" else (key for key in layout.args if key in cells)
        filled = {key: text for key in sorted(used) if (text := cell_text(cells[key]))}
        if likeness == "values":  # The match is loose, but a reload gives the run today's args.
            filled = {key: unformatted(text) for key, text in filled.items()}
        return _digest([name, layout.message(cells), filled])

    def _can_reuse_run(self, job: RowJob, former: str, today: str, takes_input: bool) -> bool:
        """A reload can change a run's args, but not the message or the file that it began with."""
        if former == today:
            return True
        old, new = self._layouts[former], self._layouts[today]
        if (old.is_folder, old.has_input) != (new.is_folder, new.has_input):
            return False
        before, now = (layout.message(layout.cells(job.row)) for layout in (old, new))
        if before != now:  # It may have become an arg, if nothing else would read it.
            return not (now or takes_input or new.has_input) and bool(new.args)
        return bool(new.args or not (old.args and now))  # A reload can't turn args into text.

    def _new_record(self, job: RowJob) -> RowRecord:
        run = next_id(self._batch, job, self._given, self._records)
        return RowRecord(run, version=version_of(job, 0), content=job.content)

    def _with_own_edit(self, record: RowRecord, path: str) -> RowRecord:
        """Take in the file's present content, if it is the row's own run that has changed it."""
        if not was_changed_by(self._journal, record.run, path, after=record.seen):
            return record
        return replace(record, content=file_digest(path), seen=self._journal.last_seq(record.run))


def _grouped(records: list[RowRecord], likeness: _Likeness) -> dict[str, list[RowRecord]]:
    """Group the records that are alike. The one to take first is last in its list."""
    alike: dict[str, list[RowRecord]] = {}
    for record in reversed(records):
        alike.setdefault(getattr(record, likeness), []).append(record)
    return alike


def next_id(batch: str, job: RowJob, given: Counter[str], taken: Container[str] = ()) -> str:
    """Make an id from the job's input. A batch of format 3 knows its rows by nothing else."""
    file = [job.row.cells["file"], job.content] if job.path else None
    digest = _digest([sorted(job.args.items()), job.text, file])
    while True:
        given[digest] += 1
        if (run := run_id(f"{batch}/{digest}/{given[digest]}")) not in taken:
            return run


def version_of(job: RowJob, reloads: int) -> str:
    """The path of a row's file is left out, so that its folder may move."""
    args = sorted((name, cell_text(value)) for name, value in job.args.items())
    return _digest([reloads, [(name, text != job.path and text) for name, text in args]])


def awaits_reload(journal: Journal, run: str, reload_after: int | None) -> bool:
    """The run's own log decides, so a reload that was cut short repeats none and skips none."""
    return reload_after is not None and journal.last_seq(run, kind="start") <= reload_after


def was_changed_by(journal: Journal, run: str, path: str, after: int = 0) -> bool:
    """Say whether the run, in its work after that seq, has left the file as it is."""
    if journal.last_seqs([run]).get(run, 0) <= after or not os.path.exists(path):
        return False
    entries, workspace = journal.entries(run, superseded=True), journal.find(run).workspace
    own = [
        (entry, change)
        for entry in entries
        if entry.kind == "change"
        and (change := FileChange.of(entry)).file.store == WORKSPACE
        and real_path(Path(workspace, change.file.path)) == real_path(path)
    ]
    standing = [change.after for entry, change in own if not entry.superseded]
    versions = standing[-1:] or [change.before for _, change in own[:1]]
    if not _ends_a_process(entries[-1]):  # It may have been making a change, or taking some back.
        versions += [change.before for _, change in own]
    if file_history.version_of(Path(path)) in versions:
        return True
    last = next((entry for entry, _ in reversed(own) if not entry.superseded), None)
    later = (one for one in entries if one.seq > last.seq) if last else entries
    return _changed_during(later, path, after, but=last.request if last else 0)


def _changed_during(entries: Iterable[Entry], path: str, after: int, *, but: int) -> bool:
    """Go by the file's time, since a command's changes to a file that is not read have no record.

    Only the time from the first side effect counts, since a round alone edits nothing. What the
    request `but` did is known.
    """
    harmless, under_way, times = {but}, set[int](), list[float]()
    has_acted = False
    for entry in entries:
        is_effect = entry.kind == "intent"
        if entry.kind == "start":  # Each attempt numbers its requests anew.
            harmless, under_way = set(), set()
        elif entry.kind == "request":
            request = read_request(entry.body, 0)
            harmless.update([entry.request] if request.reach is Reach.STORE else [])
            # A repeatable call records no intent.
            is_effect = request.category is Category.CHANGE and bool(request.args.get("repeatable"))
        elif entry.kind == "answer":
            under_way.discard(entry.request)
        elif _ends_a_process(entry):
            under_way.clear()
        if is_effect and entry.request not in harmless:
            has_acted = True
            under_way.add(entry.request)
        if has_acted and entry.seq > after:
            times.append(entry.time)
    if not times:
        return False
    # A command may keep a file's mtime, and some file systems count only every other second.
    status, end = os.stat(path), math.inf if under_way else times[-1]
    return any(
        times[0] - (0.05 if changed % 1 else 2) <= changed <= end + 0.05
        for changed in (status.st_mtime, status.st_ctime)
    )


def _ends_a_process(entry: Entry) -> bool:
    return entry.kind == "note" and entry.data()["kind"] == "run_finished"


def _digest(data: object) -> str:
    return run_id(to_json(data))
