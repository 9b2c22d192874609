"""A row keeps its run, whatever changes around it. Results are held against a fresh batch's."""

import csv
import os
import random
import shutil
import sqlite3
from pathlib import Path

import pytest
from support.cluster import Cluster
from support.server import Say
from support.workshop import wait_for

from workshop import Code, WorkshopError, batch

pytestmark = pytest.mark.slow

BATCH = ("batch", "test", "rows.csv", "-o", "out.csv", "--allow", "bash")
LOG = "tools.call('bash', { command = 'echo ' .. %s .. ' >> log' })\n"
TOPIC = "args:\n  topic: {type: string}\n"
TONE = TOPIC + "  tone: {type: string, default: plain}\n"
IN_A_TONE = LOG % "argv.topic" + "return models.infer(argv.tone .. ' ' .. argv.topic)"
FILE = "args:\n  file: {type: string}"
SIGN = "tools.call('bash', { command = 'echo signed >> ' .. argv.file })\n"
REWRITE = "tools.call('write', { path = argv.file, content = 'a\\nsigned\\n' })"


def run(rows="rows.csv", **flags):
    return batch("test", rows, output="out.csv", allow="all", **flags)


def logged():
    return sorted(Path("log").read_text().split())


def asked(server):
    texts = sorted(request.last for request in server.requests)
    server.requests.clear()
    return texts


def count_replies(server):
    server.respond = lambda request: f"{len(server.requests)}: {request.last}"


def reloads(workshop):
    journal = workshop.journal()
    rows = journal.rows_of(journal.batches()[0].id)
    return [len(journal.entries(row.id, kind="start", superseded=True)) - 1 for row in rows]


def rename_project(workshop, monkeypatch):
    workshop.project = workshop.project.rename(workshop.project.with_name("renamed"))
    monkeypatch.chdir(workshop.project)


# Args and columns


@pytest.mark.parametrize(
    ("before", "after", "args", "tone"),
    [
        ("topic,tone\ncats,dry\n", "topic,tone\ncats,dry\n", {}, "dry"),
        ("topic\ncats\n", "tone,topic\ndry,cats\n", {}, "dry"),
        ("topic\ncats\n", "topic\ncats\n", {"tone": "dry"}, "dry"),
        ("topic\ncats\n", "topic\ncats\n", {}, "plain"),
        ("text\ncats\n", "text\ncats\n", {"tone": "dry"}, "dry"),
    ],
    ids=["an old column", "a new column", "--arg", "a default", "beside a message"],
)
def test_one_more_arg_repeats_no_command(workshop, output, before, after, args, tone):
    workshop.agent(LOG % "argv.topic" + "return models.infer(argv.topic)", front=TOPIC)
    workshop.write("rows.csv", before)
    run()
    workshop.agent(IN_A_TONE, front=TONE)
    workshop.write("rows.csv", after)
    run(reload=True, args=args)
    assert output("result") == [f"echo: {tone} cats"] and logged() == ["cats"]


@pytest.mark.parametrize("column", ["text", "topic"])
def test_an_agents_first_args_repeat_no_command(workshop, output, column):
    workshop.agent(LOG % "args" + "return models.infer(args)")
    workshop.write("rows.csv", f"{column}\ncats\n")
    run()
    workshop.agent(IN_A_TONE, front=TONE)
    run(reload=True)
    assert output("result") == ["echo: plain cats"] and logged() == ["cats"]


def test_a_changed_arg_reaches_the_rows_that_take_it(workshop, server, output):
    workshop.agent(IN_A_TONE, front=TONE)
    workshop.write("rows.csv", "topic,tone\ncats,\nowls,own\n")
    run(args={"tone": "dry"})
    asked(server)
    workshop.agent("return 'edited'", front=TONE)  # Only --reload takes this.
    run(args={"tone": "warm"})
    assert output("result") == ["echo: warm cats", "echo: own owls"]
    assert asked(server) == ["warm cats"] and reloads(workshop) == [1, 0]
    run(args={"tone": "dry"})
    assert output("result")[0] == "echo: dry cats" and not asked(server)
    assert logged() == ["cats", "owls"]


def test_a_bad_arg_leaves_no_old_result_standing(workshop, output):
    workshop.agent("return argv.topic:rep(argv.times)", front=TOPIC + "  times: {type: integer}")
    workshop.write("rows.csv", "topic\nab\n")
    run(args={"times": 2})
    for _ in range(2):
        assert run(args={"times": "x"}).counts.failed == 1 and output("result") == [""]
    assert run(args={"times": 3}).status == "completed" and output("result") == ["ababab"]


def test_an_arg_that_only_the_edited_file_has_names_the_reload(workshop, table):
    table("a")
    run()
    workshop.agent(IN_A_TONE, front=TONE)
    with pytest.raises(WorkshopError, match="reload to use the edit"):
        run(args={"tone": "dry"})


def test_another_message_is_another_run(workshop, table, output):
    workshop.write("rows.csv", "title,body\nshort,long\n")
    run(text="title")
    run(text="body")
    assert output("result") == ["echo: long"]


def test_rows_that_differ_only_in_an_ignored_column_keep_their_own(workshop, server, table, output):
    count_replies(server)
    workshop.write("rows.csv", "who,text\nAda,hi\nBo,hi\n")
    run(jobs=1)
    for rows in ("who,text\nBo,hi\n", "who,text,note\nBo,hi,x\n", "who,text\nBob,hi\n"):
        workshop.write("rows.csv", rows)
        run()
        assert output("result") == ["2: hi"]
    workshop.write("rows.csv", "who,text\nCy,hi\nBob,hi\nAda,hi\n")
    run()
    assert output("result") == ["3: hi", "2: hi", "1: hi"]


@pytest.mark.parametrize(
    ("kind", "before", "after", "result"),
    [
        ("number", "1.50", "1.5", "1.5"),
        ("number", "1.5", '"1,5"', "1.5"),
        ("boolean", "true", "TRUE", "true"),
        ("string", "007", "7", "7"),
        ("string", "2024-03-01", "3/1/2024", "3/1/2024"),
        ("string", "2024-03-01 09:30:00", "01.03.24 9:30", "01.03.24 9:30"),
    ],
)
def test_a_cell_that_a_spreadsheet_has_reformatted_repeats_no_command(
    workshop, output, kind, before, after, result
):
    front = TOPIC + f"  cell: {{type: {kind}}}\n"
    workshop.agent(LOG % "argv.topic" + "return tostring(argv.cell)", front=front)
    for cell in (before, after):
        workshop.write("rows.csv", f"topic,cell\ncats,{cell}\n")
        assert run().status == "completed"
    assert output("result") == [result] and logged() == ["cats"]


def test_a_reformatted_cell_makes_its_command_stale_and_another_value_runs_afresh(workshop):
    workshop.agent(LOG % "argv.topic", front=TOPIC)
    workshop.write("rows.csv", "topic\n007\n10\n")
    run()
    workshop.write("rows.csv", "topic\n7\n100\n")
    assert run().status == "waiting" and logged() == ["007", "10", "100"]


@pytest.mark.parametrize("seed", range(4))
def test_any_course_of_edits_gives_what_a_fresh_batch_gives(workshop, output, seed):
    draw, rows, names = random.Random(seed), [], iter(range(1000))
    declared, args, columns, begun = ["topic"], {}, ["id", "topic"], []
    for _ in range(10):
        edit = draw.choice(["add", "drop", "sort", "declare", "arg", "column"]) if rows else "add"
        if edit == "add":
            for name in (next(names), next(names)):
                rows.append({"id": name, "topic": f"t{name}", "tone": draw.choice(["", "dry"])})
                begun.append(f"t{name}")
        elif edit == "drop" and len(rows) > 1:
            rows.pop(draw.randrange(len(rows)))
        elif edit == "sort":
            draw.shuffle(rows)
        elif edit == "arg" and "tone" in declared:
            args = {"tone": draw.choice(["warm", "cold"])}
        elif edit == "column":
            columns = ["topic", "tone", "id"]
        elif edit == "declare":
            declared = ["topic", "tone"]
        code = LOG % "argv.topic" + "return models.infer(json.encode(argv))"
        workshop.agent(code, front=TONE if "tone" in declared else TOPIC)
        with open("rows.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        assert run(args=args, reload=edit == "declare").status == "completed"
        assert logged() == sorted(begun)
        log = Path("log").read_text()
        fresh = batch("test", "rows.csv", output=f"{next(names)}.csv", allow="all", args=args)
        assert Path("out.csv").read_text() == fresh.output.read_text()
        Path("log").write_text(log)


# A folder's files


@pytest.mark.parametrize(
    "code",
    [
        SIGN,
        REWRITE,
        "tools.call('edit', { path = argv.file, old_text = 'a', new_text = 'a\\nsigned' })",
        SIGN.replace("})", "}, { repeatable = true })"),
        REWRITE.replace("})", "}, { repeatable = true })"),
    ],
    ids=["bash", "write", "edit", "repeatable bash", "repeatable write"],
)
def test_a_file_that_its_own_row_edits_is_edited_once(workshop, server, code):
    workshop.agent(f"{code} return models.infer('done')", front=FILE)
    note = workshop.write("notes/a.txt", "a\n")
    run("notes")
    run("notes")
    os.utime(note)  # Saving it unchanged, or copying it, is no edit.
    run("notes")
    run("notes", reload=True)
    assert run("notes").status == "completed"
    assert note.read_text() == "a\nsigned\n" and asked(server) == ["done"]


@pytest.mark.parametrize("text", ["mine\n", "a\n"], ids=["edited", "put back"])
def test_a_file_that_the_user_has_changed_since_is_done_afresh(workshop, output, text):
    workshop.agent(SIGN + "return tools.call('read', { path = argv.file })", front=FILE)
    note = workshop.write("notes/a.txt", "a\n")
    run("notes")
    note.write_text(text)
    for _ in range(2):
        run("notes")
        assert note.read_text() == f"{text}signed\n" and text.strip() in output("result")[0]


def test_an_edit_during_a_rows_round_is_not_taken_for_its_own(workshop, server, output):
    code = "store.append('seen', 'x') return models.infer(tools.call('read', { path = argv.file }))"
    workshop.agent(code, front=FILE)
    note = workshop.write("notes/a.txt", "first\n")
    server.respond = lambda request: note.write_text("second\n") and request.last
    run("notes")
    run("notes")
    assert "second" in output("result")[0]


def test_an_edit_after_the_rows_own_is_not_taken_for_it(workshop, server):
    write = "tools.call('write', { path = argv.file, content = 'signed' })"
    workshop.agent(f"{write} return models.infer('done')", front=FILE)
    note = workshop.write("notes/a.txt", "first")
    server.respond = lambda request: note.write_text("mine") and "fine"
    run("notes")
    server.respond = lambda request: "fine"
    run("notes")
    assert asked(server) == ["done", "done"] and note.read_text() == "signed"


def test_a_row_that_edits_its_file_out_of_the_batchs_sight_keeps_its_run(workshop, server):
    workshop.agent(SIGN + "return models.infer('done')", front=FILE)
    note = workshop.write("notes/a.txt", "a\n")
    server.script(Say("…", hang=True))
    process = workshop.start("batch", "test", "notes", "-o", "out.csv", "--allow", "bash")
    wait_for(lambda: server.hanging)
    process.kill()
    workshop.finish(process)
    assert run("notes").status == "completed" and note.read_text() == "a\nsigned\n"


# Pins and reloads


@pytest.mark.parametrize("is_deleted", [False, True], ids=["edited", "deleted"])
def test_sub_agents_and_modules_are_pinned_until_a_reload(workshop, table, output, is_deleted):
    def write(version):
        helper = workshop.agent(f"return '{version} agent'", name="helper")
        return helper, workshop.write("agents/lib/words.lua", f"return '{version} module'")

    table("a")
    workshop.agent("return agents.run('helper') .. ', ' .. require('wor' .. 'ds')")
    write("old")
    run()
    for file in write("new"):
        if is_deleted:
            file.unlink()
    for texts in ("ab", "abc"):
        table(*texts)
        run(on_progress=(reports := []).append)
        assert output("result") == ["old agent, old module"] * len(texts)
        warned = [warning.split()[0] for report in reports for warning in report.warnings]
        assert warned == ["agents/helper.md", "agents/lib/words.lua"]
    write("new")
    run(reload=True)
    assert output("result") == ["new agent, new module"] * 3


def test_a_reload_reaches_every_row_once_though_no_agent_has_changed(workshop, table):
    table(*"abcd")
    run()
    run(reload=True)
    assert reloads(workshop) == [1] * 4
    run()
    assert reloads(workshop) == [1] * 4


def test_a_reload_that_is_killed_resumes_with_the_rest(workshop, server, table, output):
    table(*"abcd")
    run(jobs=1)
    workshop.agent("return models.infer('new ' .. args)")
    server.script(Say("echo: new a"), Say("…", hang=True))
    process = workshop.start(*BATCH, "--reload", "-j", 1)
    wait_for(lambda: server.hanging)
    process.kill()
    workshop.finish(process)
    workshop.agent("return 'newer'")
    run()
    assert output("result") == [f"echo: new {text}" for text in "abcd"]
    assert reloads(workshop) == [1] * 4


def test_a_row_that_comes_back_gets_the_reload_that_it_missed(workshop, table, output):
    table("a", "b")
    run()
    table("a")
    workshop.agent("return 'new ' .. args")
    run(reload=True)
    table("a", "b")
    run()
    assert output("result") == ["new a", "new b"]


def test_workers_take_a_changed_arg(shared, output):
    shared.agent(IN_A_TONE, front=TONE)
    shared.write("rows.csv", "text\ncats\nowls\n")
    worker = Cluster(shared).add_worker("--allow", "bash")
    for tone in ("dry", "warm", "warm"):
        batch("test", "rows.csv", output="out.csv", args={"tone": tone}, queue=True)
        assert output("result") == [f"echo: {tone} cats", f"echo: {tone} owls"]
    assert sorted((worker.folder / "log").read_text().split()) == ["cats", "owls"]
    assert reloads(shared) == [1, 1]


# Moves, and the output


def kill_in_the_second_row(workshop, server, *command):
    server.script(Say("first"), Say("…", hang=True))
    process = workshop.start(*command, "-j", 1)
    output = workshop.project / command[command.index("-o") + 1]
    wait_for(lambda: server.hanging and "first" in output.read_text())
    process.kill()
    workshop.finish(process)
    server.requests.clear()
    return output


@pytest.mark.parametrize("way", ["repeat", "repeat with no output", "resume"])
def test_a_batch_resumes_in_its_renamed_project(workshop, server, table, output, monkeypatch, way):
    table(*"abc")
    code = "store.append('seen', args) local reply = models.infer(args)\n"
    workshop.agent(code + LOG % "args" + "return reply .. ' after ' .. store.read('seen')")
    kill_in_the_second_row(workshop, server, *BATCH)
    [stored], old = workshop.journal().batches(), workshop.project
    rename_project(workshop, monkeypatch)
    if way == "resume":
        assert f"resume {stored.id} --folder DIR" in workshop("resume", stored.id).err
        assert workshop("resume", stored.id, "--folder", ".", "--allow", "bash").code == 0
    else:
        if way == "repeat with no output":
            Path("out.csv").unlink()
        assert run(jobs=1).id == stored.id
    assert output("result") == ["first after a", "echo: b after ab", "echo: c after abc"]
    assert asked(server) == ["b", "c"] and logged() == ["a", "b", "c"]
    assert run(reload=True, jobs=1).id == stored.id and not asked(server)

    shutil.copytree(workshop.project, old, ignore=shutil.ignore_patterns("out.csv"))
    monkeypatch.chdir(old)
    assert run().id != stored.id  # Its old place is free for another.


def test_a_folder_with_the_agent_the_files_and_the_output_is_renamed(workshop, server):
    def command(folder):
        return "batch", f"{folder}/test.md", f"{folder}/notes", "-o", f"{folder}/out.csv"

    for name in "abc":
        workshop.write(f"job/notes/{name}.txt", f"{name}\n")
    agent = workshop.agent("local reply = models.infer('?')\n" + SIGN + "return reply", front=FILE)
    agent.rename("job/test.md")
    kill_in_the_second_row(workshop, server, *command("job"), "--allow", "bash")
    os.rename("job", "other")
    assert workshop(*command("other"), "--allow", "bash").code == 0 and asked(server) == ["?"] * 2
    assert [Path(f"other/notes/{name}.txt").read_text() for name in "abc"] == [
        f"{name}\nsigned\n" for name in "abc"
    ]


def test_a_waiting_row_can_be_answered_in_the_renamed_project(workshop, table, monkeypatch):
    table("a")
    workshop.agent("ui.ask('Well?')\n" + LOG % "args")
    first = run()
    rename_project(workshop, monkeypatch)
    run()
    [row] = workshop.journal().runs(batch=first.id)
    assert workshop("answer", row.id, "yes").code == 0 and logged() == ["a"]


def test_no_batch_inherits_the_runs_of_one_whose_folder_was_deleted(workshop, table):
    rows, ids = table("a"), set()
    for folder in ("one", "two", "three", "four"):
        os.mkdir(folder)
        given = shutil.copy2(rows, folder) if folder in ("one", "two") else rows
        ids.add(batch("test", given, output=f"{folder}/out.csv").id)
        shutil.rmtree(folder)
    assert len(ids) == 4


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_line_that_is_added_after_a_kill_is_refused(workshop, server, table, name):
    table("a", "b")
    out = kill_in_the_second_row(workshop, server, "batch", "test", "rows.csv", "-o", name)
    out.write_bytes(noted := out.read_bytes() + b"my note\n")
    with pytest.raises(WorkshopError, match="has been changed"):
        batch("test", "rows.csv", output=name)
    assert out.read_bytes() == noted
    out.unlink()
    assert batch("test", "rows.csv", output=name).status == "completed" and asked(server) == ["b"]


def test_a_line_that_is_added_meanwhile_stays(workshop, server, table):
    table("a", "b", "c")

    def add_a_note(request):
        if request.last == "b":
            with open("out.csv", "a") as file:
                file.write("my note\n")
        return Say("fine", delay=0.3)

    server.respond = add_a_note
    assert run(jobs=1).code is Code.OUTPUT and "my note\n" in Path("out.csv").read_text()


# Batches that format 3 stored, in a folder that is gone. Their outputs are as it wrote them.

STORED = Path(__file__).parent.parent / "runs/formats/3-batches.db"
FINISHED = ["1: dry cats; old cats", "2: dry cats; old cats"]


@pytest.fixture
def stored(workshop):
    """Gives a batch that was killed in its third row's round, and one that has edited files."""
    (path := workshop.journal().path).parent.mkdir()
    shutil.copy(STORED, path)
    journal = workshop.journal()
    for record in journal.batches():
        pin = journal.entries(record.id, kind="source")[0].data()
        workshop.write(pin["file"], pin["source"])
    workshop.agent("return 'new ' .. args", name="helper")
    workshop.write("rows.csv", "id,topic\n1,cats\n2,cats\n3,slow\n4,owls\n")
    lines = [f"{at},cats,{result},\r\n" for at, result in enumerate(FINISHED, 1)]
    Path("out.csv").write_bytes("".join(["id,topic,result,error\r\n", *lines]).encode())
    Path("signed.csv").write_bytes(b"file,result,error\r\na.txt,done,\r\nb.txt,done,\r\n")
    return path


def test_stored_rows_are_found_by_their_args_until_they_are_forgotten(workshop, stored):
    journal = workshop.journal()
    journal._change("UPDATE runs SET title = ''")
    assert len(journal.runs("ONE", all_rows=True)) == 3
    journal.forget(*journal.batches())
    journal.scrub()
    assert b'"tone"' not in journal.path.read_bytes()


def test_a_stored_batch_resumes(workshop, server, stored, output):
    assert run(args={"tone": "dry"}).status == "completed"
    assert output("result") == [*FINISHED, "echo: dry slow; old slow", "echo: dry owls; old owls"]
    assert asked(server) == ["dry owls", "dry slow"] and logged() == ["owls"]
    workshop.write("rows.csv", "id,topic\n2,cats\n")
    run(args={"tone": "dry"})
    assert output("result") == FINISHED[1:] and not server.requests


def test_a_stored_batch_takes_a_changed_arg_at_once(workshop, stored, output):
    run(args={"tone": "warm"})
    topics = ["cats", "cats", "slow", "owls"]
    assert output("result") == [f"echo: warm {topic}; old {topic}" for topic in topics]
    assert logged() == ["owls"]


def test_a_stored_batch_knows_the_files_that_it_edited(workshop, stored):
    with sqlite3.connect(stored) as db:
        query = "SELECT max(time) FROM entries WHERE kind = 'intent'"
        [(when,)] = db.execute(query).fetchall()
    os.utime(own := workshop.write("notes/a.txt", "a\nsigned\n"), (when, when))
    mine = workshop.write("notes/b.txt", "mine\n")
    assert batch("sign", "notes", output="signed.csv", allow="bash").status == "completed"
    assert (own.read_text(), mine.read_text()) == ("a\nsigned\n", "mine\nsigned\n")
