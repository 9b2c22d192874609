"""The routes on their own, with no server and no browser."""

import asyncio
import base64
import contextlib
import os
from itertools import pairwise

import httpx2
import pytest
from msgspec.structs import replace
from support.copies import multiply
from support.play import play
from support.server import Fail, Say

from workshop.batches import open_batch
from workshop.engine import Engine
from workshop.events import Wait
from workshop.frontends.intake import Offered
from workshop.frontends.panel.routes import Panel
from workshop.frontends.panel.server import panel_app
from workshop.types.errors import Code, WorkshopError
from workshop.types.options import BatchStart, Options, Resume, Start
from workshop.types.records import Outcome


def with_engine(work):
    async def working():
        engine = Engine()
        try:
            return await work(engine)
        finally:
            await engine.close()

    return asyncio.run(working())


def ask(path, *answers, **body):
    """Post the body, or else get, and then answer a command's questions. A refusal is raised."""

    async def asking(engine):
        app = panel_app(Panel(engine, Offered(engine)))
        app.exception_handlers.clear()
        transport = httpx2.ASGITransport(app)
        async with httpx2.AsyncClient(transport=transport, base_url="http://panel/api") as http:
            reply = (await (http.post(path, json=body) if body else http.get(path))).json()
            for answer in answers:
                given = {"key": body["key"], "answer": answer(reply["question"])}
                reply = (await http.post(path, json=given)).json()
            return reply

    return with_engine(asking)


def test_an_old_conversation_has_all_of_its_branches_however_deep(workshop):
    first = play("chat", "one").run
    with contextlib.closing(workshop.journal()) as journal:
        record, entries = journal.find(first), journal.entries(first)
        ids = [first, *(f"fork{number}" for number in range(1100))]
        for parent, fork in pairwise(ids):
            journal.create(replace(record, id=fork, parent=parent), entries)
        multiply(journal, first, 2100)
        journal._change("UPDATE runs SET updated = 1 WHERE parent IS NOT NULL")
    branches = ask(f"/runs/{first}/branches")["branches"]
    assert [(branch["depth"], branch["id"]) for branch in branches] == [*enumerate(ids)]


def test_the_list_has_the_latest_idle_chats_and_every_run_that_asks(workshop):
    asks, idle = play("chat", "one").run, play("chat", "two").run
    with contextlib.closing(workshop.journal()) as journal:
        for run, kind, updated in ((asks, "question", 1.0), (idle, "input", 1e6)):
            left = {"status": "waiting", "outcome": Outcome(waits=(Wait(kind, "1"),))}
            journal.append(replace(journal.find(run), updated=updated, **left), [])
        multiply(journal, idle, 600)
    listed = ask("/runs")
    assert [run["waits_for"] for run in listed["runs"]] == ["input"] * 500 + ["question"]
    assert listed["has_more"] and listed["asking"] == 1
    assert [run["id"] for run in ask("/inbox")["runs"]] == [asks]


def test_bars_nest_add_up_and_lead_to_their_round_and_line(workshop, server):
    workshop.write("a.txt", "a")
    reads = [("read", {"path": "a.txt"}), ("read", {"path": "none.txt"})]
    server.script(Say(calls=reads), "Read.")
    workshop.agent("""
        tools.add('read')
        local text = user_input()
        tasks.join{ tasks.spawn(function() models.loop(messages.new():user(text)) end) }
    """)
    page = ask(f"/runs/{play('test', 'Look').run}/timeline")
    assert [(it["depth"], it["kind"], it["state"], it["tokens"]) for it in page["bars"]][1:] == [
        (1, "turn", "done", "30"),
        (2, "task", "done", "30"),
        (3, "round", "done", "15"),
        (3, "tool", "done", ""),
        (3, "tool", "failed", ""),
        (3, "round", "done", "15"),
    ]
    asking, _, failed, last = page["bars"][3:]
    assert (failed["detail"], failed["round"]) == ("none.txt", asking["round"])
    assert asking["left"] + asking["width"] <= last["left"] + 0.001
    source = page["places"][failed["place"]]
    assert source["lines"][source["line"] - source["first"]].startswith("tasks.join")
    assert source["name"] == "test"


def test_a_long_timeline_is_paged_and_leaves_out_the_wait_for_a_person(workshop):
    workshop.agent("for _ = 1, 250 do user_input() end")
    run = play("test", *map(str, range(250))).run
    with contextlib.closing(workshop.journal()) as journal:
        record, entries = journal.find(run), journal.entries(run)
        slow = [entry._replace(time=60.0 * entry.seq) for entry in entries]
        journal.create(replace(record, id="slow"), slow)
    last = ask("/runs/slow/timeline")
    assert (last["page"], last["pages"], last["bars"][-1]["detail"]) == (2, 2, "249")
    assert last["total"]["time"] == "0 ms"
    assert len(ask("/runs/slow/timeline?page=1")["bars"]) == 200


def test_the_forecast_is_what_the_resume_then_spares(workshop, server):
    server.script("one", "two", Fail(400, "no"))
    workshop.agent("models.infer('1') store.write('a', 'b') models.infer('2') models.infer('3')")
    run = play().run
    assert ask(f"/runs/{run}/resume")["reuse"] == "A resume reuses 2 rounds and 1 side effect."

    async def resume(engine):
        return await (await engine.open(Resume(run), Options())).finish()

    assert with_engine(resume).status == "completed"
    assert [request.last for request in server.requests] == ["1", "2", "3", "3"]


@pytest.mark.needs("git")
def test_a_restore_takes_only_the_plan_that_was_shown_whatever_its_names(workshop):
    workshop.agent(r"user_input() tools.call('bash', { command = [[echo a > $'caf\xe9']] })")
    run, file = play("test", "go", allow=("bash",)).run, os.fsdecode(b"caf\xe9")
    assert ask(f"/runs/{run}/changes")["changes"][0]["name"] == r"caf\udce9"

    def edit_and_agree(question):
        listed = question["shown"][0]["items"][0]["detail"]
        assert listed == r"caf\udce9 (changed while a command ran)"
        workshop.write(file, "mine")
        return "yes"

    reply = ask(
        f"/runs/{run}/command", edit_and_agree, key="12345678", line="/undo", is_button=True
    )
    assert reply["text"] == "go" and "was left as it is" in reply["shown"][0]["text"]
    with_engine(lambda engine: engine.cancel(reply["id"]))
    assert (workshop.project / file).read_text() == "mine"


def test_a_run_whose_folder_has_moved_resumes_in_the_panels(workshop, server, monkeypatch):
    server.script(Fail(400, "no"))
    workshop.agent("if not pcall(store.read, 'a') then models.infer('Hi') end")
    run = play().run
    monkeypatch.chdir(moved := workshop.project.rename(workshop.project.with_name("moved")))
    (way,) = ask(f"/runs/{run}")["ways"]
    assert way["label"] == f"Resume in {moved}"
    with pytest.raises(WorkshopError) as refusal:
        ask(f"/runs/{run}/resume", text="")
    assert refusal.value.code is Code.FOLDER_GONE
    ask(f"/runs/{run}/resume", **way["resume"])
    assert with_engine(lambda engine: engine.attach(run).finish()).status == "completed"
    assert ask(f"/runs/{run}")["workspace"] == str(moved)


def test_rows_are_paged_and_filtered_and_a_batch_names_no_file(workshop):
    path = workshop.agent("assert(tonumber(args) % 20 > 0, 'round') return args")
    rows = workshop.write("rows.txt", "".join(f"{number}\n" for number in range(1, 61)))

    async def run_batch(engine):
        start = BatchStart("test", rows, workshop.project / "out.csv", jobs=1)
        return (await (await open_batch(engine, start, Options())).finish()).id

    batch = with_engine(run_batch)
    second = ask(f"/batches/{batch}/rows?page=2")
    assert (second["pages"], second["rows"][0]["told"], len(second["rows"])) == (2, "51", 10)
    failed = ask(f"/batches/{batch}/rows?status=failed")["rows"]
    assert [row["title"] for row in failed] == ["20", "40", "60"]
    assert [run["id"] for run in ask("/runs")["runs"]] == [batch]
    table = {"name": "a.csv", "data": base64.b64encode(b'text\n"open').decode()}
    with pytest.raises(WorkshopError, match="there is no agent"):
        ask("/batches", key="12345678", agent=str(path), table=table)
    with pytest.raises(WorkshopError, match=r"^a\.csv:2"):
        ask("/tables", agent="test", table=table)


def test_only_a_terminal_is_told_of_flags_and_commands(workshop, server):
    def refusal(launch, **options):
        with pytest.raises(WorkshopError) as raised:
            with_engine(lambda engine: engine.open(launch, Options(**options)))
        return str(raised.value), raised.value.shell

    workshop.agent("return 1", name="reader", front="input: {path: in, description: A text}")
    workshop.agent("return 1", name="wide", front="models: {big: {min_context: 999999}}")
    workshop.agent("tools.call('bash', { command = 'ls' })")
    messages = [refusal(Start("zzz")), refusal(Resume("zzz")), refusal(Start("reader"))]
    refused = play().of_kind("warning")[0]
    messages += [refusal(Start("wide")), (refused["message"], refused["shell"])]
    workshop.configure('api_key_env = "LAB_KEY"')
    messages.append(refusal(Start("chat")))
    for message, shell in messages:
        assert " --" in shell or "`workshop " in shell
        assert " --" not in message and "workshop " not in message, message


def test_forgetting_a_batch_erases_its_upload(workshop):
    workshop.agent("return args")
    table = {"name": "rows.csv", "data": base64.b64encode(b"text\nprivate\n").decode()}
    batch = ask("/batches", key="12345678", agent="test", table=table)["id"]
    assert workshop("attach", batch).code == 0
    [folder] = (workshop.home / "data/batches").iterdir()
    assert (folder / "rows-results.csv").exists()
    assert workshop("forget", batch).code == 0 and not folder.exists()
