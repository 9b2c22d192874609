"""A batch's reload or retry gives what a fresh batch would give, or else it asks once."""

import itertools
import json
from pathlib import Path
from unittest import mock

import pytest
from support.cluster import Cluster
from support.server import Fail, Say
from support.terminal import CTRL_C, CTRL_D, Terminal

from workshop import Code, WorkshopError, answer, batch, config
from workshop.journal import JournalError, SqliteJournal
from workshop.runtime.project import Project

pytestmark = pytest.mark.slow

BATCH = ("batch", "test", "rows.csv", "-o", "out.csv", "-n", "job", "--allow", "bash")
SEND = """
local text = args == 'same' and args or args .. '-old'
return tools.call('bash', { command = 'echo ' .. text .. ' | tee -a log' })
"""
REPORT = """
store.append('report', models.infer('old ' .. args) .. ';')
store.update('total', function(total) return (total or 0) + #'old' end)
"""
POST = """
local body = { model = 'm', messages = { { role = 'user', content = 'post ' .. args } } }
local request = { method = 'POST', path = '/chat/completions', body = json.encode(body) }
assert(tools.call('api.request', request).status == 200)
"""
TOOLS = '''
import os

def tax(amount: int) -> str:
    """Work out the tax."""
    return str(round(amount * 0.16))

def mail(text: str) -> str:
    """Send a mail."""
    if text == "b" and os.path.exists("down"):
        raise ConnectionError("the server is down")
    return "sent"
'''


def run(rows="rows.csv", **flags):
    return batch("test", rows, output="out.csv", **({"allow": "all"} | flags))


def edit(old="old", new="newer", file="agents/test.md"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def logged(folder=Path()):
    return sorted((folder / "log").read_text().split())


def stored(workshop, name):
    """Read a file of the rows' store, wherever that is."""
    journal = workshop.journal()
    store = Project(config.load(), journal).store(journal.batches()[0])
    return store.perform({"action": "read", "path": name})


def report(workshop):
    return sorted(stored(workshop, "report").replace("echo: ", "").split(";")[:-1])


@pytest.fixture(params=["workshop", "shared"], ids=["SQLite", "PostgreSQL"])
def each_journal(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def tools(workshop):
    (path := workshop.home / "tools/shop.py").parent.mkdir()
    path.write_text(TOOLS)
    return path


@pytest.fixture
def sent(workshop, table):
    """Three rows have run a command, and an edit has since replaced that of two."""
    table("same", "a", "b")
    workshop.agent(SEND)
    run(name="job")
    edit()


BEFORE = ["a-old", "b-old", "same"]
REDONE = ["a-newer", "a-old", "b-newer", "b-old", "same"]


# What a reload takes in


def test_an_edited_rubric_reaches_the_new_prompt(workshop, server, table, output):
    table("a", "b")
    workshop.write("rubric.md", "lenient")
    workshop.agent("return models.infer('old ' .. tools.call('read', { path = 'rubric.md' }))")
    run()
    workshop.write("rubric.md", "strict")
    edit()
    run(reload=True)
    assert output("result") == ["echo: newer strict"] * 2 and len(server.requests) == 4


def test_another_model_is_asked(server, table, output):
    server.models["other"] = server.models["m"]
    server.respond = lambda request: request.model
    table("a", "b")
    run()
    run(reload=True, model="lab/other")
    assert output("result") == ["other"] * 2
    run(reload=True)
    assert output("result") == ["m"] * 2 and len(server.requests) == 4


@pytest.mark.parametrize(("choice", "taxes"), [("redo", ["19", "38"]), ("keep", ["16", "32"])])
def test_a_python_tools_new_rate_is_asked_about(workshop, table, output, tools, choice, taxes):
    table(100, 200)
    workshop.agent("return tools.call('tax', { amount = tonumber(args) })")
    run()
    edit("0.16", "0.19", tools)
    assert "its code has changed" in run(reload=True).waits[0].text
    assert run(stale=choice).status == "completed" and output("result") == taxes


# The question


def test_python_gets_one_question_and_answers_it_with_stale(sent, output):
    reports = []
    result = run(reload=True, on_progress=reports.append)
    assert (result.status, result.exit_code, result.counts.waiting) == ("waiting", 3, 2)
    assert result.remedy.command == "workshop answer job TEXT"
    (wait,) = result.waits
    assert wait.is_about_stale_call and wait.choices == ("redo", "keep")
    assert "2 rows" in wait.text and "rows.csv:3" in wait.text and "echo a-newer" in wait.text
    assert not any(progress.notices for progress in reports) and "stale" in output("error")[1]
    assert run().waits[0].text == wait.text and logged() == BEFORE
    with pytest.raises(WorkshopError, match="stale='redo'"):
        answer("job", "redo")
    assert run(stale="redo").status == "completed" and logged() == REDONE
    assert output("result") == ["same\n", "a-newer\n", "b-newer\n"]


def test_an_answer_in_advance_asks_nothing_and_holds_for_one_reload(sent):
    assert run(reload=True, stale="redo").status == "completed" and logged() == REDONE
    edit("newer", "newest")
    assert run(reload=True).status == "waiting" and logged() == REDONE


def test_failed_rows_do_not_hide_the_question(workshop, sent):
    edit("local text", "assert(args ~= 'same') local text")
    result = run(reload=True)
    assert result.status == "waiting" and result.counts.failed == 1
    assert run(stale="keep").code is Code.ROWS_FAILED and logged() == BEFORE


@pytest.mark.parametrize(
    ("command", "log"),
    [
        ((*BATCH, "--stale", "redo"), REDONE),
        (("resume", "job", "--stale", "keep"), BEFORE),
        (("answer", "job", "redo"), REDONE),
    ],
    ids=["batch", "resume", "answer"],
)
def test_with_nobody_there_it_says_once_what_to_type(workshop, sent, output, command, log):
    done = workshop(*BATCH, "--reload")
    assert done.code == 3 and done.err.count("is stale") == 1 and "2 rows have" in done.err
    assert "workshop answer job redo" in done.err and "--stale redo" in done.err
    assert workshop(*command).code == 0 and logged() == log and not any(output("error"))


def test_only_a_choice_for_the_open_question_is_taken(workshop, sent):
    assert "has no question" in workshop("answer", "job", "redo").err
    earlier = run(reload=True).waits[0]
    edit("newer", "newest")
    assert workshop(*BATCH, "--reload", "--json").events[-1]["waits"][0]["id"] != earlier.id
    assert "not one of the choices" in workshop("answer", "job", "yes").err
    assert workshop("answer", "job", "redo", "--to", earlier.id).code == 2
    assert "2 rows have stale calls" in workshop("show", "job").out and logged() == BEFORE


def test_a_terminal_asks_once_and_continues(sent, output):
    with Terminal(*BATCH, "--reload", columns=200) as terminal:
        terminal.send("keep")  # This is typed ahead.
        terminal.expect("2 rows have stale calls").expect("redo or keep?").send("maybe")
        terminal.until(lambda: terminal.text.count("redo or keep?") == 2).send("Redo")
        assert terminal.finish() == 0 and terminal.text.count("is stale") == 1
    assert logged() == REDONE and output("result") == ["same\n", "a-newer\n", "b-newer\n"]


@pytest.mark.parametrize("key", [CTRL_C, CTRL_D], ids=["Ctrl-C", "Ctrl-D"])
def test_a_question_that_is_left_at_the_terminal_waits(workshop, sent, key):
    with Terminal(*BATCH, "--reload", columns=200) as terminal:
        assert terminal.expect("redo or keep?").type(key).finish() == 3
        assert "workshop answer job redo" in terminal.text and logged() == BEFORE
    assert workshop("answer", "job", "redo").code == 0 and logged() == REDONE


def test_workers_take_the_answer_and_rebuild_a_report(shared, table):
    table("same", "a", "b")
    shared.agent(REPORT + SEND)
    worker = Cluster(shared).add_worker("--allow", "bash")
    run(allow=(), queue=True, name="job")
    edit()
    edit(file=worker.folder / "agents/test.md")
    assert run(allow=(), queue=True, reload=True).counts.waiting == 2
    assert shared("answer", "job", "redo").code == 0 and logged(worker.folder) == REDONE
    assert report(shared) == ["newer a", "newer b", "newer same"]


# Failures


@pytest.mark.parametrize(
    "call",
    [
        "tools.call('mail', { text = args })",
        "tools.call('bash', { command = args == 'b' and 'test ! -e down' or 'true' })",
        POST,
    ],
    ids=["ConnectionError", "exit 1", "503"],
)
def test_a_retry_makes_the_failed_call_again_and_nothing_else(
    workshop, server, table, output, tools, call
):
    def respond(request):
        return Fail(503) if request.last == "post b" and down.exists() else "fine"

    table("a", "b")
    workshop.configure(f'[apis.api]\nbase_url = "{server.url}/v1"')
    first = "tools.call('bash', { command = 'echo ' .. args .. ' >> log' }) models.infer(args)"
    workshop.agent(f"{first}\n{call}\nreturn 'done'")
    down, server.respond = workshop.write("down", ""), respond
    assert run().counts.failed == run(retry_failed=True).counts.failed == 1, output("error")
    down.unlink()
    server.requests.clear()
    assert run(retry_failed=True).status == "completed" and output("result") == ["done"] * 2
    assert logged() == ["a", "b"]
    assert [request.last for request in server.requests] == ["post b"] * ("POST" in call)


def test_a_skipped_call_is_nil(workshop, table, output):
    table("a")
    workshop.agent("return tostring(tools.call('bash', { command = 'kill -9 $(cat pid)' }))")
    pid = workshop.write("pid", "")
    pid.write_text(str((process := workshop.start(*BATCH)).pid))
    assert workshop.finish(process).code == -9
    pid.write_text("")
    assert run().counts.failed == 1
    assert run(retry_failed=True, unknown="skip").status == "completed"
    assert output("result") == ["nil"]


# Shared files


def test_each_row_reads_its_own_draft(each_journal, workshop, server, table, output):
    table(*"abcd")
    server.respond = lambda request: Say("fine", delay=0.05)
    workshop.agent(
        "store.write('draft', 'old ' .. args) models.infer('x') return store.read('draft')"
    )
    run()
    assert output("result") == [f"old {text}" for text in "abcd"]
    edit()
    run(reload=True)
    assert output("result") == [f"newer {text}" for text in "abcd"]


def test_rows_that_update_one_counter_try_about_once_each(each_journal, workshop, server):
    server.respond = lambda request: Say("fine", delay=0.2)
    code = """
    local tries = 0
    models.infer('wait')
    store.update('count', function(count) tries = tries + 1 return (count or 0) + 1 end)
    return tries
    """
    workshop.agent(code)
    result = batch("test", map(str, range(64)), output="out.jsonl", jobs=64)
    tries = [int(json.loads(line)["result"]) for line in result.output.read_text().splitlines()]
    assert stored(workshop, "count") == "64" and 64 <= sum(tries) <= 70


def test_a_shared_report_is_rebuilt_from_what_it_held_before(each_journal, workshop, table):
    table(*"abc")
    workshop.agent("store.write('report', 'heading;') store.write('total', 100)")
    assert workshop("run", "test").code == 0
    workshop.agent(REPORT)
    run()
    edit()
    table(*"bcd")
    for _ in range(2):
        assert run(reload=True).status == "completed" and stored(workshop, "total") == "115"
        assert report(workshop) == ["heading", "newer b", "newer c", "newer d"]
    table(*"abcd")
    run()
    assert report(workshop) == ["heading", *(f"newer {text}" for text in "abcd")]


@pytest.mark.parametrize("then", ["", "tools.call('bash', { command = 'true' }, REPEATABLE)"])
def test_a_shared_file_of_the_workspace_is_rebuilt(workshop, table, then):
    table(*"abcd")
    notes = workshop.write("notes.md", "heading\nEND\n")
    change = "{ path = 'notes.md', old_text = 'END', new_text = 'old-' .. args .. '\\nEND' }"
    then = then.replace("REPEATABLE", "{ repeatable = true }")
    workshop.agent(f"models.infer(args) tools.call('edit', {change}) {then}")
    run()
    edit("'old-", "'newer-")
    assert run(reload=True).status == "completed"
    assert sorted(notes.read_text().split()) == ["END", "heading", *(f"newer-{x}" for x in "abcd")]


def test_a_retried_rows_change_to_a_shared_file_replaces_its_old_one(workshop, server, table):
    faults = [Fail(400)]
    server.respond = lambda asked: faults.pop() if faults and asked.last == "b" else asked.last
    table(*"abc")
    workshop.agent("""
        local ok, reply = pcall(models.infer, args)
        store.append('report', (ok and reply or 'failed') .. ';')
        store.update('total', function(total) return (total or 0) + (ok and 1 or 100) end)
        return ok or error(reply)""")
    assert run(jobs=1, name="job").counts.failed == 1
    assert "reloads all" in run(retry_failed=True).waits[0].text
    journal = workshop.journal()
    (row,) = journal.runs(batch=journal.find("job").id, status="waiting")
    alone = workshop("answer", row.id, "redo")
    assert alone.code == 2 and "not one of the choices: keep" in alone.err
    assert "answer the row's batch" in workshop("resume", row.id, "--stale", "redo").err
    assert run(stale="redo").counts.completed == 3 and len(server.requests) == 4
    assert report(workshop) == ["a", "b", "c"] and stored(workshop, "total") == "3"


@pytest.mark.parametrize("texts", ["aBc", "ac", "ABC"])
def test_an_edited_or_removed_row_does_not_count_unasked(
    each_journal, workshop, server, table, texts
):
    table(*"abc")
    workshop.agent(REPORT)
    run()
    table(*texts)
    for _ in range(2):
        waiting = run()
        assert waiting.status == "waiting" and waiting.counts.completed == len(texts)
        assert waiting.waits[0].text.endswith("still count in report, total")
    assert run(stale="redo").status == run().status == "completed"
    assert report(workshop) == [f"old {text}" for text in sorted(texts)]
    assert stored(workshop, "total") == str(3 * len(texts))
    assert len(server.requests) == len({*"abc", *texts})
    table(*"abc")
    assert run(stale="redo").status == "completed"
    assert report(workshop) == ["old a", "old b", "old c"] and stored(workshop, "total") == "9"


def test_a_former_rows_line_is_kept_by_one_answer(workshop, table):
    table("a", "b")
    workshop.agent(REPORT)
    run(name="job")
    table("b", "c")
    asked = workshop(*BATCH)
    assert asked.code == 3 and "keep: leave the files as they are" in asked.err
    assert workshop("answer", "job", "keep").code == 0 and run().status == "completed"
    assert report(workshop) == ["old a", "old b", "old c"]


def test_a_former_row_is_taken_out_of_a_shared_file_of_the_workspace(workshop, table):
    table("a", "b")
    notes = workshop.write("notes.md", "END")
    workshop.agent(
        "tools.call('edit', { path = 'notes.md', old_text = 'END', new_text = args .. ' END' })"
    )
    run()
    table("a", "c")
    assert run().waits[0].text.endswith("notes.md") and run(stale="redo").status == "completed"
    assert sorted(notes.read_text().split()) == ["END", "a", "c"]


def test_a_former_rows_own_files_raise_no_question(workshop, table):
    workshop.agent("""
        store.write('draft', args)
        tools.call('write', { path = args:sub(1, 1), content = args })""")
    for text in ("a1", "a2", "a3"):
        table(text, "b")
        assert run().status == "completed" and Path("a").read_text() == text


def test_a_report_that_cannot_lose_a_former_row_is_named(workshop, table):
    table("a", "b")
    workshop.agent("store.append('report', args .. ';')")
    run(store="kept")
    path = workshop.project / "kept/report"
    path.write_text(mine := f"mine;{path.read_text()}")
    table("b")
    result = run(store="kept", stale="redo")
    assert result.status == "completed" and "can't be rebuilt" in result.warnings[0]
    assert path.read_text() == mine and not run(store="kept").warnings


def test_a_report_that_someone_has_edited_is_kept(workshop, table):
    table("a", "b")
    workshop.agent("store.append('report', 'old ' .. args .. ';')")
    run(store="kept")
    path = workshop.project / "kept/report"
    path.write_text(mine := f"mine;{path.read_text()}")
    assert run(store="kept", reload=True).status == "completed" and path.read_text() == mine
    edit()
    assert run(store="kept", reload=True).counts.waiting == 2 and path.read_text() == mine


def test_a_report_is_rebuilt_when_only_some_rows_get_new_args(workshop):
    front = "args: {id: {type: string}, tone: {type: string}}"
    mail = "tools.call('bash', { command = 'echo ' .. argv.id .. ' >> log' })"
    workshop.agent(f"store.append('report', argv.id .. argv.tone .. ';') {mail}", front=front)
    workshop.write("rows.csv", "id,tone\na,\nb,own\nc,\n")
    for tone in ("dry", "warm"):
        assert run(args={"tone": tone}, jobs=1).status == "completed"
        assert report(workshop) == [f"a{tone}", "bown", f"c{tone}"]
    assert logged() == ["a", "b", "c"]


def test_a_former_row_keeps_its_own_file_and_loses_its_line(workshop, table):
    workshop.agent("store.write(args, 'own') store.append('report', args .. ';')")
    for texts in (["a"], ["a", "b"]):
        table(*texts)
        run()
    table("b")
    run(reload=True)
    assert report(workshop) == ["b"] and stored(workshop, "a") == "own"


def test_a_report_is_rebuilt_after_its_project_has_moved(workshop, table, monkeypatch):
    table("a", "b")
    workshop.agent(REPORT)
    run()
    monkeypatch.chdir(workshop.project.rename(workshop.project.with_name("moved")))
    table = Path("rows.csv")
    table.write_text(f"{table.read_text()}3,c\n")
    run()
    edit()
    assert run(reload=True).status == "completed"
    assert report(workshop) == ["newer a", "newer b", "newer c"]


def test_a_kill_at_any_commit_of_a_reload_loses_and_doubles_nothing(workshop, table):
    """A kill is a journal and a store that take nothing more, from one change on."""
    table("a", "b")
    workshop.agent("store.write('draft', args)" + REPORT)
    run()

    def fatal(owner, name):
        def call(*args, **options):
            if next(changes) >= last:
                raise JournalError("killed")
            return real(*args, **options)

        real = getattr(owner, name)
        return mock.patch.object(owner, name, call)

    word = "old"
    for last in itertools.count(1):
        edit(f"'{word}", f"'{(word := 'w' * last)}")
        changes = itertools.count()
        with (
            fatal(SqliteJournal, "append"),
            fatal(SqliteJournal, "discard"),
            fatal(Project, "take_back"),
        ):
            try:
                was_killed = run(reload=True).status != "completed"
            except JournalError:
                was_killed = True
        assert run(reload=last % 2 == 0).status == "completed"
        assert report(workshop) == [f"{word} a", f"{word} b"]
        assert stored(workshop, "total") == str(2 * last)
        if not was_killed:
            break
    assert last > 20


def test_a_row_that_waits_is_named_once_though_a_redo_meets_it_again(workshop, table):
    table("a", "b", "asks")
    workshop.agent("if args == 'asks' then ui.ask('Well?') end store.append('report', args)")
    run(name="job")
    table("a", "asks")
    run()
    assert workshop("answer", "job", "redo").err.count("waiting for an answer to: Well?") == 1
    assert stored(workshop, "report") == "a"
