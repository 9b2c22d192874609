"""Knows which run is which row's, from one command to the next.

The batch's log has a record of each row. A row of today's table takes the record that has the same
cells, or else one that has the same in the columns that reached the agent. It is read in the layout
of the record's own time, so a new arg or a new column leaves it the same row.
"""

import asyncio
import math
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from workshop.batches.jobs import JobMaker, Layout, RowJob, Spool
from workshop.batches.tables import Row, cell_text
from workshop.engine.new_run import run_id
from workshop.journal import Entry, Journal
from workshop.runtime import file_history
from workshop.runtime.file_history import WORKSPACE, FileChange
from workshop.runtime.recorder import Recorder
from workshop.runtime.request_table import read_request
from workshop.runtime.requests import Category, Reach
from workshop.util.files import file_digest, real_path
from workshop.util.text import to_json

_RECORDS_IN_AN_ENTRY = 2000
_Likeness = Literal["cells", "used_cells"]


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


class Assignment(Struct, frozen=True, array_like=True):
    job: RowJob
    record: RowRecord

    @property
    def id(self) -> str:
        return self.record.run

    @property
    def cells(self) -> dict[str, object]:
        return self.job.row.cells


class _Stored(Struct):
    rows: list[RowRecord]
    layouts: dict[str, Layout]


class Roster:
    def __init__(self, journal: Journal, batch: str) -> None:
        self._journal, self._batch = journal, batch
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

    async def assign(
        self, jobs: Spool[RowJob], maker: JobMaker, into: Spool[Assignment], *, takes_input: bool
    ) -> None:
        """Give each job its run, and mark for a reload the runs whose version is an old one."""
        layout = self.add_layout(maker.layout(maker.columns))
        found: dict[int, RowRecord] = {}
        unclaimed, is_reloading = dict(self._records), False
        await self._match(jobs, layout, "cells", unclaimed, found, takes_input)
        if not maker.folder:
            await self._match(jobs, layout, "used_cells", unclaimed, found, takes_input)
        matches = (found.pop(at, None) for at in range(jobs.count))
        for page in jobs.pages():
            records = [next(matches) or self._new_record(job) for job in page]
            seqs = self._journal.last_seqs([record.run for record in records])
            for job, record in zip(page, records, strict=True):
                version = version_of(job, maker.state.reloads)
                if record.run not in seqs:  # It has yet to start, or it has been forgotten.
                    record = replace(record, seen=0, reload_after=None)
                elif record.version != version:
                    record = replace(record, reload_after=seqs[record.run])
                is_reloading |= record.reload_after is not None
                into.add(Assignment(job, self.put(replace(record, version=version), job, layout)))
            await asyncio.sleep(0)
        self._left = unclaimed
        self._change_left(has_left=True)
        if is_reloading:  # That takes their lines out of shared files, so one that returns is due.
            self._change_left(version="")
        self._records, self._given = {}, Counter()  # The assignments have all that is needed now.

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

    def mark_for_reload(
        self, rows: Spool[Assignment], reloads: int, into: Spool[Assignment]
    ) -> None:
        """Make every run due a reload, as the batch's count of `reloads` would at a new command."""
        self._change_left(version="")
        for page in rows.pages():
            seqs = self._journal.last_seqs([row.id for row in page])
            for row in page:
                version, after = version_of(row.job, reloads), seqs.get(row.id)
                self._unsaved[row.id] = replace(row.record, version=version, reload_after=after)
                into.add(Assignment(row.job, self._unsaved[row.id]))

    @property
    def used_columns(self) -> set[str]:
        """The keys of the columns that reach the agent."""
        names = {record.layout for record in self._records.values() if not record.has_left}
        used: set[str | None] = set()
        for layout in map(self._layouts.__getitem__, names):
            used |= {layout.message_column(dict.fromkeys(layout.columns)), *layout.args}
            used &= layout.columns
        return set(filter(None, used))

    def runs_of(self, rows: Iterable[Row]) -> Iterator[tuple[Row, str | None]]:
        """Find each row's run, if it has one, and change nothing."""
        records = [record for record in self._records.values() if not record.has_left]
        layouts, alike = {record.layout for record in records}, dict[str, list[str]]()
        for record in reversed(records):
            alike.setdefault(record.used_cells, []).append(record.run)
        for row in rows:
            keys = (self._likeness(RowJob(row, {}, ""), name, "used_cells") for name in layouts)
            runs = next(filter(None, map(alike.get, keys)), None)
            yield row, runs.pop() if runs else None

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
        cells, used = (self._likeness(job, layout, of) for of in ("cells", "used_cells"))
        record = replace(
            record, layout=layout, cells=cells, used_cells=used, has_left=False, is_settled=False
        )
        if self._records.get(record.run) != record:
            self._records[record.run] = self._unsaved[record.run] = record
        return record

    async def _match(
        self,
        jobs: Spool[RowJob],
        layout: str,
        likeness: _Likeness,
        unclaimed: dict[str, RowRecord],
        found: dict[int, RowRecord],
        takes_input: bool,
    ) -> None:
        """Move to `found` each record that a job matches. The latest table's rows come first."""
        if not unclaimed or len(found) == jobs.count:
            return
        records = sorted(unclaimed.values(), key=lambda record: record.has_left)
        layouts = dict.fromkeys(record.layout for record in records)
        alike: dict[str, list[RowRecord]] = {}  # The one to take first is last in its list.
        for record in reversed(records):
            alike.setdefault(getattr(record, likeness), []).append(record)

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
                    del unclaimed[record.run]
                    break

    def _likeness(self, job: RowJob, name: str, likeness: str) -> str:
        layout = self._layouts[name]
        cells = layout.cells(job.row)
        used = cells if likeness == "cells" else (key for key in layout.args if key in cells)
        filled = {key: text for key in sorted(used) if (text := cell_text(cells[key]))}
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
