"""Runs as each format stored them. These files are never made again: every version opens them."""

import asyncio
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from workshop import Workshop
from workshop.journal import FORMAT, SqliteJournal
from workshop.migrations import run_record

pytestmark = pytest.mark.slow

FORMATS = Path(__file__).with_name("formats")


def since(first):
    return pytest.mark.parametrize("number", range(first, FORMAT + 1))


@pytest.fixture(autouse=True)
def stored(workshop, number):
    path = workshop.journal().path
    path.parent.mkdir()
    shutil.copy(FORMATS / f"{number}.db", path)


@since(1)
def test_a_chat_is_found_shown_and_resumed(workshop, server):
    assert "talk" in workshop("runs", "two").out
    assert "echo: two" in workshop("show", "talk", "--prompts").out + workshop("show", "talk").out
    assert workshop("resume", "talk", "three").out == "echo: three\n"
    assert len(server.requests[0].messages) == 5 and server.requests[0].messages[0]["images"]


# 2.db and 3.db were recorded before their formats had all of their indexes.
@pytest.mark.parametrize("number", [1, "3-batches", FORMAT])
def test_it_gets_every_table_index_and_trigger_of_a_new_journal(workshop, tmp_path):
    query = "SELECT name, sql FROM sqlite_schema ORDER BY name"
    with closing(workshop.journal()) as upgraded, closing(SqliteJournal(tmp_path / "new")) as new:
        assert upgraded._query(query) == new._query(query)


@since(1)
def test_a_killed_run_resumes(workshop, server):
    assert workshop("resume", "job").out == "42; echo: a, echo: b; shell; echo: last\n"
    assert [request.last for request in server.requests] == ["last"]


@since(1)
def test_an_export_replays(workshop, number):
    for agent in ([], ["--agent", "chat"]):
        assert workshop("replay", FORMATS / f"{number}.jsonl", *agent).code == 0


@since(2)
def test_a_reloaded_chat_resumes_with_its_new_file(workshop, server):
    assert workshop("resume", "edited", "third").out == "echo: third\n"
    [request] = server.requests
    said = [message["content"] for message in request.messages]
    assert said == ["Be kind.", "first", "echo: first", "second", "echo: second", "third"]


@since(2)
def test_work_that_was_set_aside_is_reused(workshop, server):
    resumed = workshop("resume", "aside")
    assert resumed.out == "echo: fragile; echo: after; echo: end\n"
    assert "reused 1 round and 1 side effect" in resumed.err
    assert [request.last for request in server.requests] == ["fragile", "end"]


@since(2)
def test_a_waiting_run_takes_its_answer(workshop, server):
    async def answer():
        async with Workshop() as shop:
            return await (await shop.answer("gate", "ship")).result()

    assert asyncio.run(answer()).text == "echo: draft; ship"
    assert not server.requests


@since(3)
def test_a_batch_is_shown_with_its_rows(workshop):
    assert "completed: 2/2 rows" in workshop("show", "animals").out
    assert "owls" in workshop("runs", "--batch", "animals").out


@pytest.mark.parametrize("number", [3])
def test_a_sandbox_that_was_noted_in_the_outcome_stays_chosen(number):
    stored = json.loads((FORMATS / f"{number}.jsonl").read_text().partition("\n")[0])["run"]
    assert not run_record(stored).settings.sandbox
    stored["outcome"]["sandbox"] = True
    record = run_record(stored)
    assert record.settings.sandbox and run_record(record.as_json()) == record
