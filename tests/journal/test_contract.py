"""What every journal promises. Each test runs on SQLite and on PostgreSQL."""

import asyncio
import contextlib
import gc
from typing import get_args, get_type_hints

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.copies import multiply
from support.postgres import JOURNALS

from workshop import config
from workshop.events import Wait
from workshop.journal import Entry, Mark
from workshop.runtime.folder_store import FolderStore
from workshop.runtime.project import Project
from workshop.types.errors import Code, Failure, WorkshopError
from workshop.types.records import Outcome, RunRecord, RunSettings
from workshop.types.spending import Spending
from workshop.util.text import to_json


@pytest.fixture(params=JOURNALS, ids=["sqlite", "postgres"])
def journals(request):
    """Opens the one journal, each time as another process would."""
    command = request.getfixturevalue(request.param)
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(command.journal()))


def said(seq, text, task="0"):
    return Entry(seq, "note", 0, task, 1.5, to_json({"kind": "print", "text": text}))


def make(journal, run="abc123", name=None, entries=(), status="running", updated=1.0, batch=None):
    library = journal.pin({"main": "return 1"})
    record = RunRecord(run, name, "chat", "/here", library, RunSettings("s"), 1.0, updated, status)
    record.batch = batch
    lease = journal.own(run, run)
    if not journal.create(record, entries):
        record = None
    return record, lease


def test_what_is_appended_is_read_back_whole_and_in_order(journals):
    journal, odd = journals(), 'nul \0 quote " back \\ 新 😀 %s ?'
    record, lease = make(journal, entries=[said(1, odd)])
    record.title = "A title"
    record.spent += Spending(7)
    journal.append(record, [said(3, "b", "0.1"), said(4, "c")])
    assert journal.last_seq(record.id) == 4
    journal.settle(record.id)
    other = journals()
    assert other.entries(record.id) == [said(1, odd), said(3, "b", "0.1"), said(4, "c")]
    assert other.find("abc") == record and other.library(record.library) == {"main": "return 1"}
    assert [it.seq for it in other.entries(record.id, after=1)] == [3, 4]
    assert [it.seq for it in other.latest_events(record.id, before=4, limit=1)] == [3]
    assert [it.seq for it in other.task_events(record.id, "0.1", after=0)] == [3]
    lease.release()


def test_marks_take_entries_out_of_the_live_log(journals):
    journal = journals()
    record, _ = make(journal, entries=[said(1, "a"), said(2, "b")])
    journal.append(record, [said(3, "c")], {1: Mark.DISCARDED})
    assert not journal.has_set_aside(record.id)
    journal.append(record, [said(4, "d")], {2: Mark.SET_ASIDE})
    assert journal.has_set_aside(record.id)
    assert [it.seq for it in journal.entries(record.id)] == [3, 4]
    assert [it.superseded for it in journal.entries(record.id, superseded=True)] == [1, 2, 0, 0]


def test_a_name_or_an_id_is_given_once(journals):
    journal = journals()
    make(journal, "one", "job")[1].release()
    assert make(journal, "two", "job")[0] is None and make(journal, "one")[0] is None
    assert [run.id for run in journal.runs()] == ["one"]


def test_a_run_has_one_owner_and_is_interrupted_without_one(journals):
    first, second = journals(), journals()
    record, lease = make(first)
    for journal in (first, second):
        with pytest.raises(WorkshopError) as refusal:
            journal.own(record.id, "it")
        assert refusal.value.code is Code.RUN_IS_LIVE
    assert second.find(record.id).status == "running"
    lease.release()
    assert second.find(record.id).status == "interrupted"
    second.own(record.id, "it")
    assert first.find(record.id).status == "running"


def test_runs_are_found_by_what_was_said(journals):
    journal = journals()
    make(journal, "one", "trip", [said(1, "Café in src/Lisbon.txt")], "completed", updated=1)
    make(journal, "two", None, [said(1, "新しい本 it's")], "waiting", updated=2)
    wanted = {"": "two one", "lisb cafe": "one", "TRI": "one", "しい": "two", "'&": "", "isbon": ""}
    assert {it: " ".join(run.id for run in journal.runs(it)) for it in wanted} == wanted
    assert [run.id for run in journal.runs(limit=1) + journal.runs(since=2)] == ["two", "two"]
    assert journal.runs(workspace="/there") == []


def test_a_run_that_only_waits_for_a_message_is_not_among_the_waiting(journals):
    journal, kinds = journals(), get_args(get_type_hints(Wait)["kind"])
    for kind in kinds:
        record, _ = make(journal, kind, updated=kinds.index(kind))
        waits = Wait("input", "1", 'a "question"'), Wait(kind, "2")
        journal.append(replace(record, status="waiting", outcome=Outcome(waits=waits)), [])
        journal.settle(record.id)
    assert [run.id for run in journal.waiting()] == [kind for kind in kinds if kind != "input"]


def test_branches_are_linked_through_forks_and_through_an_erased_run(journals):
    journal = journals()
    parents = {"a": "erased", "b": "erased", "c": "b", "d": "c", "other": None, "own": "own"}
    first, _ = make(journal, "first", status="completed")
    for started, (run, parent) in enumerate(parents.items()):
        journal.create(replace(first, id=run, parent=parent, started=float(started)), [])
    journal.create(replace(first, id="compared", parent="a", batch="comparison"), [])
    found = {run: [one.id for one in journal.branches(journal.find(run))] for run in parents}
    assert found == {run: [*"abcd"] for run in "abcd"} | {"other": ["other"], "own": ["own"]}


@pytest.mark.parametrize(
    "ask",
    [
        lambda journal: journal.runs(status="running"),
        lambda journal: journal.runs(status="failed", with_batches=True),
        lambda journal: journal.runs(workspace="/here", since=2),
        lambda journal: journal.runs(workspace="/here", status="failed"),
        lambda journal: journal.runs(workspace="/there", with_served=False, limit=1),
        lambda journal: journal.runs(agent="Other", workspace="/here", status="waiting"),
        lambda journal: journal.runs(with_batches=True, limit=20),
        lambda journal: journal.waiting(),
        lambda journal: journal.batches(),
        lambda journal: journal.branches(journal.with_id("one")),
        lambda journal: journal.forget(journal.with_id("one")),
    ],
)
def test_sqlite_does_no_more_work_for_a_list_beside_many_other_runs(workshop, ask):
    with contextlib.closing(workshop.journal()) as journal:
        make(journal, "one", entries=[said(1, "a")], status="completed")
        idle, _ = make(journal, "idle", entries=[said(1, "b")], status="waiting")
        multiply(journal, idle.id, 2000)
        steps = []
        journal._connection.set_progress_handler(lambda: steps.append(1), 1)
        ask(journal)
        assert 0 < len(steps) < 2000


def test_runs_are_found_by_their_args_and_their_input_file(journals):
    journal = journals()
    args = to_json({"city": "Porto\nBraga", "path": "C:\\notes"})
    program = {"declares_args": True, "args": args, "input": {"text": "A memo"}}
    start = Entry(1, "start", 0, "0", 1.5, to_json({"program": program}))
    record, _ = make(journal, entries=[start])
    assert journal.runs("porto braga notes memo") and not journal.runs("declares")
    if journal.is_local:
        assert journal.runs("ORTO emo")
    journal.forget(record)
    journal.scrub()
    if journal.is_local:
        assert b"braga" not in journal.path.read_bytes().lower()


def test_a_forgotten_run_is_gone(journals):
    journal = journals()
    (record, _), _ = make(journal, "one", "a", [said(1, "secret")]), make(journal, "two")
    journal.forget(record)
    assert [run.id for run in journal.runs()] == ["two"] and not journal.runs("secret")
    with pytest.raises(WorkshopError, match="there is no run"):
        journal.find("a")


def test_a_channel_carries_long_lines_both_ways(journals):
    owner, other, line = journals(), journals(), b"x" * 3_000_000 + b"\n"
    record, _ = make(owner)

    async def echo(reader, writer):
        asyncio.get_running_loop().call_soon(gc.collect)  # Something must hold the waiting task.
        writer.write(await reader.readline())
        await writer.drain()
        writer.close()

    async def talk():
        async with owner.serving(record.id, echo):
            reader, writer = await other.connect(record.id)
            writer.write(line)
            return await reader.read()

    assert asyncio.run(talk()) == line


PATHS = st.sampled_from(["a", "b.md", "d/a", "d/b.md", "d/e/a", "a/x", "../a"])
TEXTS = st.sampled_from(["", "one\ntwo\n", "é\0", "two", "x" * 30])
STEPS = st.one_of(
    st.fixed_dictionaries(
        {
            "action": st.sampled_from(
                ["write", "append", "str_replace", "read", "read_numbered", "read_for_update"]
            ),
            "path": PATHS,
            "text": TEXTS,
            "old": TEXTS,
            "new": TEXTS,
        }
    ),
    st.fixed_dictionaries({"action": st.just("exists"), "path": PATHS | st.just("d")}),
    st.fixed_dictionaries(
        {
            "action": st.just("glob"),
            "path": st.sampled_from(["*", "**", "**/*.md", "d/*", "*/", "**/", "d/**/a", "d/a"]),
        }
    ),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.lists(STEPS, max_size=15))
def test_a_store_in_the_database_acts_as_a_folder_does(shared, tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("store")
    shared.configure("[limits]\ntext_bytes = 50")
    record = RunRecord("r", None, "", "", "", RunSettings(f"stores/{folder.name}"), 0, 0)

    def outcome(store, step):
        try:
            return store.perform(step)
        except Failure:
            return Failure

    with contextlib.closing(shared.journal()) as journal:
        rows = Project(config.load(), journal).store(record)
        for step in steps:
            assert outcome(rows, step) == outcome(FolderStore(folder, 50), step), step


def test_a_batch_is_listed_once_and_forgotten_with_its_rows(journals):
    journal = journals()
    make(journal, "alone", status="completed")
    batch, _ = make(journal, "batch", batch="batch", status="waiting")
    row, lease = make(journal, "row1", entries=[said(1, "secret")], batch="batch")
    make(journal, "row2", batch="batch", status="failed")
    row.spent += Spending(7)
    journal.append(row, [])
    journal.settle(row.id)

    def ids(**filters):
        return [run.id for run in journal.runs(**filters)]

    assert ids() == ["alone"] and ids(with_batches=True) == ["batch", "alone"]
    assert ids(batch="batch") == ["row2", "row1"] and not journal.waiting()
    assert ids(batch="batch", status="running", limit=1) == ["row1"]
    lease.release()
    assert ids(batch="batch", status="interrupted") == ["row1"]
    assert ids(agent="CHAT", before=2.0) == ["alone"] and not ids(before=1.0)
    rows = [(it.id, it.spent.total_tokens) for it in journal.rows_of("batch")]
    assert rows == [("row1", 7), ("row2", 0)]
    assert {it.status for it in journal.summaries(["row2", "none"]).values()} == {"failed"}
    journal.forget(batch)
    assert ids(with_batches=True) == ["alone"] and not list(journal.rows_of("batch"))
