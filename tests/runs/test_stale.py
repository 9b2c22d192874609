"""A reload or a retry gives what a fresh run would give, or else it asks."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.server import Fail, Say

from workshop import RunFailed, Workshop, batch
from workshop.types.errors import Code

TOOLS = ("bash", "write", "edit", "api.request", "mail", "tax", "fetch")
HELPERS = """
local function sh(command) return tools.call('bash', { command = command }) end
local function write(path, text) tools.call('write', { path = path, content = text }) end
local function read(path) return tools.call('read', { path = path }) end
local function mail(text) return tools.call('mail', { text = text }) end
local function api(method, path, body)
  return tools.call('api.request', { method = method, path = path, body = body })
end
"""
MAIL = '''
import os

def mail(text: str) -> str:
    """Send a mail."""
    if os.path.exists("../down"):
        raise ConnectionError("the server is down")
    with open("../mails", "a") as log:
        log.write(text + "\\n")
    return "sent"
'''


class Job:
    """One named run of one agent, and the edits to it."""

    def __init__(self, workshop):
        self.workshop = workshop
        (workshop.home / "tools").mkdir()
        (workshop.home / "tools/mail.py").write_text(MAIL)

    def start(self, lua, front="", **flags):
        self.file = self.workshop.agent(HELPERS + lua, front=front)
        return self.go("start", "test", name="job", **flags)

    def edit(self, old, new, **flags):
        assert old in self.file.read_text()
        self.file.write_text(self.file.read_text().replace(old, new))
        return self.resume(reload=True, **flags)

    def resume(self, **flags):
        return self.go("resume", "job", **flags)

    def answer(self, text):
        return self.go("answer", "job", text)

    def go(self, method, *args, **flags):
        async def hosted():
            async with Workshop() as shop:
                try:
                    run = await getattr(shop, method)(*args, **({"allow": TOOLS} | flags))
                    return await run.result()
                except RunFailed as failure:
                    return failure.result

        return asyncio.run(hosted())

    def stored(self, name):
        [path] = self.workshop.home.glob(f"data/**/stores/*/{name}")
        return path


@pytest.fixture
def job(workshop):
    return Job(workshop)


@pytest.fixture
def api(workshop):
    """Keeps what is PUT, lists what is POSTed, and gives each status in `faults` once."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            server.calls.append(f"{self.command} {self.path} {body.decode()}".strip())
            if self.command == "PUT":
                server.documents[self.path] = body
            reply = server.documents.get(self.path, b"")
            self.send_response(server.faults.pop() if server.faults else 200)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

        do_PUT = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.documents, server.faults = [], {}, []
        workshop.configure(f'[apis.api]\nbase_url = "http://127.0.0.1:{server.server_port}"')
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def question(result):
    assert result.status == "waiting", result
    return result.waits[0].text


def fail_once(server, prompt):
    faults = [Fail(400)]
    server.respond = lambda asked: (
        faults.pop() if faults and asked.last == prompt else f"echo: {asked.last}"
    )


# Files

REPORT = """
store.write('report', '')
for _, item in ipairs{ 'a', 'b' } do store.append('report', models.infer('old ' .. item) .. ';') end
return store.read('report')
"""


@pytest.mark.parametrize("store", ["agent", "run"])
def test_a_report_is_rebuilt(job, store):
    job.start(REPORT, front=f"store: {store}")
    assert job.edit("old", "new").text == "echo: new a;echo: new b;"
    assert job.edit("new", "old").text == "echo: old a;echo: old b;"


def test_a_report_is_rebuilt_in_a_shared_journal(job, shared):
    job.start(REPORT.replace("store.write('report', '')", ""))
    assert job.edit("old", "new").text == "echo: new a;echo: new b;"


def test_a_total_is_counted_anew(job):
    job.start("""
        for _, n in ipairs{ 3, 5 } do store.update('sum', function(s) return (s or 0) + n end) end
        return store.read('sum')""")
    assert job.edit("3, 5", "3, 17, 5").text == "25"


@pytest.mark.parametrize("store", ["agent", "run"])
def test_a_hand_edit_is_kept_or_asked_about(job, store):
    job.start(REPORT, front=f"store: {store}")
    job.stored("report").write_text("mine")
    assert job.edit("return", "-- a comment\nreturn").text == "mine"
    assert "store.write" in question(job.edit("'report', '')", "'report', 'title')"))
    assert job.answer("keep").text == "mine"


def test_a_new_write_does_not_replace_a_hand_edit_unasked(job):
    job.start("store.append('notes', 'a')")
    job.stored("notes").write_text("mine")
    assert "someone else" in question(job.edit("append", "write"))
    assert job.stored("notes").read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "text"), [("one two", "one 2", "1 2"), ("text = '1'", "text = 'I'", "I two")]
)
def test_a_write_and_its_edit_are_rebuilt(job, old, new, text):
    job.start("""
        write('out/file', 'one two')
        tools.call('edit', { path = 'out/file', old_text = 'one', new_text = '1' })""")
    job.edit(old, new)
    assert Path("out/file").read_text() == text


def test_an_unchanged_write_needs_no_approval_and_leaves_its_file_alone(job):
    job.start("write('file', 'text') return 'old'")
    before = Path("file").stat().st_ctime_ns
    assert job.edit("'old'", "'new'", allow=()).text == "new"
    assert Path("file").stat().st_ctime_ns == before


def test_a_dropped_write_is_taken_back_with_its_folder(job):
    Path("kept").write_text("first")
    job.start("write('new/file', 'a') write('kept', 'b') return 'done'")
    job.edit("write('new/file', 'a') write('kept', 'b')", "")
    assert not Path("new").exists() and Path("kept").read_text() == "first"


def test_what_a_command_moved_stays_moved(job, server):
    Path("inbox").mkdir()
    Path("inbox/a").write_text("letter")
    job.start("""
        local name = tools.call('ls', { path = 'inbox' })
        write('reply', models.infer(read('inbox/' .. name)))
        sh('mv inbox/a done; mv reply sent')
        return read('sent') .. ' old'""")
    assert job.edit("' old'", "' new'").text == "echo: letter new"
    assert not any(map(Path.exists, (Path("inbox/a"), Path("reply")))) and len(server.requests) == 1


SEARCHES = {
    "find": "{ pattern = 'in/*' }",
    "grep": "{ pattern = 'text', path = 'in' }",
    "ls": "{ path = 'in' }",
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", SEARCHES)
@pytest.mark.parametrize("command", ["cat in/e in/*", "echo text > in/made", "mv in/b in/d ."])
@pytest.mark.parametrize(
    ("added", "removed", "raw"), [("", "", "false"), ("ac", "", "true"), ("c", "e", "false")]
)
def test_a_search_sees_others_edits_and_not_the_runs_later_commands(
    job, tool, command, added, removed, raw
):
    def lay_out(added, removed):
        for name in added:
            save(f"in/{name}", "text")
        for name in removed:
            time.sleep(0.02)
            Path("in", name).unlink()

    lay_out("bde", "")
    job.start(f"""
        local found = tools.call('{tool}', {SEARCHES[tool]}, {{ raw = {raw} }})
        sh('{command}; true')
        return found""")
    lay_out(added, removed)
    reloaded = [job.resume(reload=True, stale="keep").text for _ in range(2)]
    shutil.rmtree("in")
    lay_out("bde" + added, removed)
    assert reloaded == [job.go("start", "test").text] * 2


def test_a_rows_search_does_not_see_what_later_rows_made(workshop):
    workshop.agent(
        HELPERS
        + """
        local found = tools.call('find', { pattern = '*.o' })
        sh('touch ' .. args .. '.o')
        return found"""
    )
    for reload in (False, True):
        batch("test", ["a", "b"], output="out.jsonl", jobs=1, allow="bash", reload=reload)
        assert [json.loads(line)["result"] for line in lines("out.jsonl")] == ["", "a.o"]


def test_a_search_that_an_edit_moves_past_a_command_sees_its_work(job):
    search, command = "local found = tools.call('ls', { path = 'in' })\n", "sh('echo > in/b')\n"
    save("in/a", "")
    job.start(f"{search}{command}return found")
    assert job.edit(search + command, command + search).text == "a\nb"


def test_a_file_that_a_later_command_made_is_still_missing_before_it(job):
    job.start("""
        local is_there = pcall(read, 'made')
        if not is_there then sh('echo > made') end
        return tostring(is_there) .. ' old'""")
    assert job.edit("old", "new").text == "false new"
    assert job.edit("new", "newer").text == "false newer"


def test_a_new_read_of_what_a_later_command_overwrote_is_asked_about(job):
    save("count", "1")
    job.start("local count = ''\nsh('echo 9 > count')\nreturn count")
    assert "has got count as this call left it" in question(job.edit("''", "read('count')"))


def test_a_fixed_input_is_read_again(job, server):
    Path("in.json").write_text("{broken")
    failed = job.start("local text = read('in.json') models.infer('x') return json.decode(text).n")
    assert failed.status == "failed"
    Path("in.json").write_text('{"n": 7}')
    assert job.resume(reload=True).text == "7" and len(server.requests) == 1


def test_a_key_that_was_overwritten_is_not_in_the_journal(job, workshop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a-long-enough-key")
    Path("file").write_text("sk-a-long-enough-key\n")
    job.start("write('file', 'gone')")
    journal = workshop.journal()
    [change] = journal.entries(journal.find("job").id, kind="change")
    assert "removed" not in change.data()


# Stale effects

TESTED = "write('code', models.infer('good')) return sh('grep -q good code && echo passed')"


def test_a_test_of_changed_code_is_stale(job):
    assert job.start(TESTED).text == "passed\n"
    assert "code has changed" in question(job.edit("'good'", "'bad'"))
    assert "Exit code 1" in job.answer("redo").error


def test_a_kept_call_is_not_asked_about_again(job):
    job.start(TESTED)
    assert job.edit("'good'", "'bad'", stale="keep").text == "passed\n"
    assert job.resume(reload=True).text == "passed\n"


def test_a_kept_call_survives_an_undone_edit_and_is_asked_about_at_the_next(job):
    job.start("return sh('echo ' .. models.infer('one') .. ' | tee --append log')")
    question(job.edit("'one'", "'two'"))
    assert job.answer("keep").text == job.resume(reload=True).text == "echo: one\n"
    assert job.edit("'two'", "'one'").text == "echo: one\n"
    assert "echo: one" in question(job.edit("'one'", "'three'"))
    assert lines("log") == ["echo: one"]


def test_redo_reuses_nothing_after_the_failure(job, server):
    fail_once(server, "2")
    body = "store.append('report', item) mail(item)"
    job.start(CAUGHT.replace("BODY", body).replace("AFTER", ""))
    assert job.resume(redo=True).status == "completed"
    assert job.stored("report").read_text() == "123" and lines("../mails") == list("1323")


@pytest.mark.parametrize(("choice", "text"), [("keep", "mine"), ("redo", "new")])
def test_a_file_that_is_edited_while_the_question_waits_is_not_lost_unasked(job, choice, text):
    job.start("mail('old') write('file', 'old') return read('file')")
    question(job.edit("'old'", "'new'"))
    Path("file").write_text("mine")
    assert "write" in question(job.answer("redo")) and Path("file").read_text() == "mine"
    assert job.answer(choice).text == Path("file").read_text() == text


def test_a_hand_edit_outlasts_two_reloads(job):
    job.start("write('file', 'one') return sh('cat file') .. ' old'")
    Path("file").write_text("mine")
    assert job.edit("' old'", "' new'").text == "one new"
    assert "write" in question(job.edit("'one'", "'two'"))
    assert job.answer("keep").text == "one new" and Path("file").read_text() == "mine"


def test_a_read_after_a_write_agrees_with_it(job):
    job.start("write('file', 'OLD') local text = read('file') sh('true') return text")
    question(job.edit("OLD", "NEW"))
    assert job.answer("keep").text == "NEW"


def test_a_stale_repeatable_call_is_simply_made_again(job):
    job.start("""
        write('file', 'OLD')
        return tools.call('bash', { command = 'cat file' }, { repeatable = true })""")
    assert job.edit("OLD", "NEW").text == "NEW"


def test_a_python_tools_own_code_counts(job, workshop):
    source = (
        'RATE = 0.16\ndef tax(net: int) -> int:\n    """Tax."""\n    return round(net * RATE)\n'
        'def other() -> str:\n    """Other."""\n    return "a"\n'
    )
    (tool := workshop.home / "tools/tax.py").write_text(source)
    assert job.start("return tools.call('tax', { net = 100 })").text == "16"
    tool.write_text("# A comment.\n" + source.replace('"a"', '"b"').replace("Tax.", "The tax."))
    assert job.resume(reload=True).text == "16"
    tool.write_text(source.replace("0.16", "0.19"))
    assert "its code has changed" in question(job.resume(reload=True))
    assert job.answer("redo").text == "19"


def save(name, text):
    """Edit a file as a person would, some time after the run."""
    time.sleep(0.02)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("cat in.txt", "in.txt"),
        ("tr a b < in.txt", "in.txt"),
        ('cat "my notes.txt"', "my notes.txt"),
        ("cd data && cat in.txt", "data/in.txt"),
        ("for f in data/*.txt; do cat $f; done", "data/in.txt"),
        ("grep -rh print data", "data/in.txt"),
        ("grep -rh 'print(1[69]'", "data/in.txt"),
        ("cat data/i?.txt", "data/in.txt"),
        ("sh run.sh", "src/main.py"),
        (f"{sys.executable} -Bc 'import main'", "main.py"),
    ],
)
def test_a_command_is_stale_once_someone_edits_what_it_reads(job, command, file):
    save("run.sh", "cat src/main.py")
    save(file, "print(16)")
    assert "16" in job.start(f"return sh([[{command}]])").text
    assert "16" in job.resume(reload=True).text
    save(file, "print(19)")
    assert f"{file} has been edited since" in question(job.resume(reload=True))
    assert "19" in job.answer("redo").text
    assert "19" in job.resume(reload=True).text


@pytest.mark.parametrize("command", ["cat data/b data/c", "cat data/*", "ls data"])
@pytest.mark.parametrize("change", ["rm data/b", "mv older data/c", "cp -p older data/c"])
def test_a_command_is_stale_once_a_file_that_it_reads_comes_or_goes(job, command, change):
    for name in ("older", "data/a", "data/b"):
        save(name, name)
    save(".gitignore", "data")
    job.start(f"return sh('{command}; true')")
    time.sleep(0.02)
    subprocess.run(change.split(), check=True)
    assert "has been edited since" in question(job.resume(reload=True))


def test_a_comparison_diverges_at_a_command_whose_script_was_edited(job, workshop):
    save("rate.sh", "echo 16")
    job.start("return sh('sh rate.sh')")
    assert "diverged" not in workshop("compare", "job").out
    save("rate.sh", "echo 19")
    assert "rate.sh has been edited" in workshop("compare", "job").out


def test_a_kept_command_is_asked_about_at_the_next_edit_of_its_input(job):
    save("in.txt", "1")
    job.start("return sh('cat in.txt')")
    for text in "23":
        save("in.txt", text)
        assert question(job.resume(reload=True))
        assert job.answer("keep").text == job.resume(reload=True).text == "1"


@pytest.mark.parametrize(("opened", "given"), [("path", "rates.csv"), ("'rates.csv'", "")])
def test_a_python_tool_is_stale_once_a_file_that_it_names_is_edited(job, workshop, opened, given):
    source = f'def tax(path: str) -> str:\n    """Tax."""\n    return open({opened}).read()\n'
    (workshop.home / "tools/tax.py").write_text(source)
    save("rates.csv", "16")
    job.start(f"return tools.call('tax', {{ path = '{given}' }})")
    save("rates.csv", "19")
    assert "rates.csv has been edited" in question(job.resume(reload=True))
    assert job.answer("redo").text == "19"


@pytest.mark.parametrize(
    ("command", "file", "text"),
    [
        ("cat in.txt", "in.txt", "1"),  # It is saved again as it was.
        ("cat in.txt", "main.py", "2"),
        ("echo in.txt | tee -a log", "in.txt", "2"),
        ("echo sent | tee -a log", "log", ""),
        ("test -e go || true", "go", "2"),
        ('[ -s "in.txt" ]; true', "in.txt", "2"),
        ("mkdir -p out; cp in.txt out/", "out/mine.txt", "2"),
        ("sh run.sh", "notes.md", "2"),
        ("sh run.sh", "agents/lib/rates.lua", "return 2"),
        ("sh run.sh", "build/main.py", "2"),
    ],
)
def test_an_edit_that_a_command_does_not_read_asks_nothing(job, command, file, text):
    for name, content in {"in.txt": "1", "log": "", "run.sh": "", ".gitignore": "build"}.items():
        save(name, content)
    first = job.start(f"return sh([[{command}]])")
    save(file, text)
    assert job.resume(reload=True).text == first.text


def test_what_the_runs_own_later_steps_did_to_a_commands_input_asks_nothing(job):
    save("in.txt", "1")
    save("run.sh", "cat in.txt")
    job.start("""
        local text = sh('sh run.sh; cat in.txt')
        sh('echo 2 > in.txt; echo 2 > made.py')
        write('written.py', 'old')
        return text""")
    assert job.edit("'old'", "'new'").text == job.edit("'new'", "'newer'").text == "11"


def test_a_batch_asks_about_an_edited_script_and_not_about_its_own_rows_files(workshop):
    save("rate.py", "16")
    save("run.sh", "cat rate.py")
    workshop.agent(HELPERS + "return sh('sh run.sh; echo > ' .. args .. '.py')")

    def results(**flags):
        done = batch("test", ["a", "b", "c"], output="out.jsonl", jobs=1, allow="bash", **flags)
        return done.waits or [json.loads(line)["result"] for line in lines("out.jsonl")]

    assert results() == results(reload=True) == ["16"] * 3
    save("rate.py", "19")
    assert "rate.py has been edited" in results(reload=True)[0].text
    assert results(stale="redo") == results(reload=True) == ["19"] * 3


def test_another_model_counts_at_a_reload(job, server):
    server.models["n"] = server.models["m"]
    server.respond = lambda asked: asked.model
    job.start("return models.infer('who')")
    assert job.resume(reload=True, model="lab/n").text == "n"
    assert job.resume(reload=True, model="lab/m").text == "m" and len(server.requests) == 2


def test_another_models_failure_does_not_hide_a_cached_reply(job, server):
    server.models["n"] = server.models["m"]
    server.respond = lambda asked: "fine" if asked.model == "m" else Fail(400)
    job.start("return models.infer('who')")
    assert job.resume(reload=True, model="lab/n").status == "failed"
    assert job.resume(reload=True, model="lab/m").text == "fine" and len(server.requests) == 2


def test_a_get_after_a_redone_put_is_made_again(job, api):
    job.start("api('PUT', '/doc', 'old') return api('GET', '/doc').body")
    question(job.edit("'old'", "'new'"))
    assert job.answer("redo").text == "new"
    question(job.edit("'new'", "'old'"))  # The server no longer has what the first PUT sent.
    assert job.answer("redo").text == "old"


def test_a_stale_post_is_named_by_what_it_sends(job, api):
    job.start("api('POST', '/mail', 'Hello Ann')")
    [wait] = job.edit("Hello", "Dear").waits
    assert """'/mail' with "Dear Ann" is stale""" in wait.text


def test_a_put_that_has_moved_and_changed_still_replaces_the_old_one(job, api):
    put = "api('PUT', '/doc', 'A') local got = api('GET', '/doc').body "
    job.start(put + "models.infer('x') return got")
    moved = "models.infer('x') " + put.replace("'A'", "'B'")
    job.edit(put + "models.infer('x') ", moved, stale="redo")
    assert job.edit(moved, put + "models.infer('x') ", stale="redo").text == "A"


def test_a_rows_command_is_not_credited_with_another_rows_edit(workshop):
    workshop.write("notes.md", "END\n")
    workshop.agent("""
        while args == 'b' and not pcall(tools.call, 'read', { path = 'began' }) do end
        tools.call('edit', { path = 'notes.md', old_text = 'END', new_text = args .. '\\nEND' })
        local wait = 'touch began; until grep -q b notes.md; do sleep .02; done'
        if args == 'a' then tools.call('bash', { command = wait }) end""")
    result = batch("test", ["a", "b"], output="out.csv", allow="all")
    journal = workshop.journal()
    rows = journal.rows_of(result.id)
    changes = [entry.data() for row in rows for entry in journal.entries(row.id, kind="change")]
    assert [change.get("by_command") for change in changes] == [None, None]


LOOPS = {
    "loop": "for _, item in ipairs(ITEMS) do BODY end",
    "fanout": "return #fanout('## Arm', ITEMS)\n```\n## Arm\n```lua\n" + HELPERS + "BODY",
}


@pytest.mark.parametrize("send", ["mail(reply)", "api('POST', '/mail', reply)"])
@pytest.mark.parametrize("loop", LOOPS)
def test_only_the_changed_items_of_a_loop_are_stale(job, api, loop, send):
    def sent():
        return sorted(text.split()[-1] for text in lines("../mails") + api.calls)

    body = f"local reply = models.infer(item) {send}"
    job.start(LOOPS[loop].replace("ITEMS", "{ 'a', 'b', 'c' }").replace("BODY", body))
    assert (
        job.edit("{ 'a', 'b', 'c' }", "{ 'w', 'x', 'a', 'y', 'c', 'b', 'z' }").status == "completed"
    )
    assert sent() == list("abcwxyz")
    asked = question(job.edit("infer(item)", "infer(item == 'c' and 'C' or item)"))
    assert "echo: c" in asked and "echo: C" in asked
    assert job.answer("redo").status == "completed" and sent() == list("Cabcwxyz")
    question(job.edit("infer(item ==", "infer('new ' .. 1 or item =="))
    assert job.answer("keep all").status == "completed" and sent() == list("Cabcwxyz")


def test_an_effect_is_matched_by_its_neighbours_and_not_by_its_count(job):
    job.start("""
        for _, item in ipairs{ 'a', 'b' } do
          local reply = models.infer('old ' .. item)
          if item == 'b' or reply:find('new') then mail(reply) end
        end""")
    assert "new b" in question(job.edit("'old '", "'new '"))
    assert lines("../mails") == ["echo: old b", "echo: new a"]


def test_an_effect_that_is_left_out_and_put_back_keeps_its_step(job):
    job.start("local reply = models.infer('old')\nmail(reply)\nmodels.infer('last')")
    job.edit("mail(reply)", "-- mail(reply)")
    job.edit("'old'", "'new'")
    assert "echo: old" in question(job.edit("-- mail(reply)", "mail(reply)"))
    job.answer("redo")
    assert "echo: new" in question(job.edit("'new'", "'old'"))
    assert lines("../mails") == ["echo: old", "echo: new"]


def test_an_undone_edit_replaces_an_effect_that_the_first_attempt_never_reached(job):
    job.start("local reply = models.infer('old') read('flag') mail(reply)")
    Path("flag").write_text("set")
    job.edit("'old'", "'new'")
    assert "echo: new" in question(job.edit("'new'", "'old'"))
    assert lines("../mails") == ["echo: new"]


def test_a_retry_keeps_count_of_the_rounds_that_a_reload_has_replaced(job):
    job.start("local reply = models.infer('old') mail(reply)")
    failed = job.edit("'old') mail(reply)", "'new') read('flag') mail(reply) models.infer('more')")
    assert failed.status == "failed"
    Path("flag").write_text("set")
    assert "echo: old" in question(job.resume())


@pytest.mark.parametrize("items", ["axybc", "bc", "cabx", "bax"])
@pytest.mark.parametrize("text", ["models.infer(WORD .. item)", "WORD .. item"])
def test_a_new_prompt_and_a_new_list_leave_each_item_its_own_call(job, items, text):
    job.start(f"""
        local WORD, ITEMS, results = 'old ', 'abc', {{}}
        for item in ITEMS:gmatch('.') do
          results[#results + 1] = sh('echo ' .. {text} .. ' | tee --append log')
        end
        return table.concat(results)""")
    result = job.edit("'old ', 'abc'", f"'new ', '{items}'", stale="keep")
    kept = [line.split()[-2:] for line in result.text.splitlines()]
    added = [item for item in items if item not in "abc"]
    if items == "bax":  # A new item may stand in the place of a dropped one.
        kept = [pair for pair, item in zip(kept, items, strict=True) if item not in added]
        assert kept == [["old", item] for item in items if item not in added]
    else:
        assert kept == [["new" if item in added else "old", item] for item in items]
        assert [line[-1] for line in lines("log")] == [*"abc", *added]


def test_an_item_that_no_word_tells_apart_is_not_sent_twice_unasked(job):
    job.start("for item in ('ab'):gmatch('.') do mail('old' .. item) end")
    job.file.write_text(job.file.read_text().replace("'ab'", "'xab'"))
    question(job.edit("'old'", "'new'"))
    question(job.answer("redo"))
    assert "newb" in question(job.answer("redo"))
    assert job.answer("keep").status == "completed" and "newb" not in lines("../mails")


def test_a_line_added_after_a_changed_one_simply_runs(job):
    call = "tools.call('mail', { text = '%s' })"
    job.start(call % "one")
    job.edit(call % "one", f"{call % 'uno'}\n{call % 'two'}", stale="keep")
    assert lines("../mails") == ["one", "two"]


@pytest.mark.parametrize("body", ["SEND models.infer(item)", "models.infer(item) SEND"])
@pytest.mark.parametrize("items", ["bac", "cab", "cba"])
def test_items_that_move_while_their_calls_change_keep_their_own(job, body, items):
    send = "results[#results + 1] = sh('echo old ' .. item .. ' | tee --append log')"
    job.start(f"""
        local results = {{}}
        for item in ('abc'):gmatch('.') do {body.replace("SEND", send)} end
        return table.concat(results)""")
    job.file.write_text(job.file.read_text().replace("'abc'", f"'{items}'"))
    assert job.edit("echo old", "echo new", stale="keep").text.split()[1::2] == list(items)
    assert len(lines("log")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_a_long_list_of_numbered_items_keeps_its_calls_when_it_shifts(job, loop):
    names = "local names = {} for n = FIRST, 60 do names[#names + 1] = 'name' .. n end "
    numbers = "(function() NAMES for n in ipairs(names) do names[n] = n end return names end)()"
    body = "NAMES mail(models.infer('old ' .. names[item]))"
    lua = LOOPS[loop].replace("ITEMS", numbers).replace("BODY", body).replace("NAMES", names)
    job.start(lua.replace("FIRST", "1"))
    job.file.write_text(job.file.read_text().replace("n = 1,", "n = 0,"))
    assert job.edit("'old '", "'new '", stale="keep").status == "completed"
    assert set(lines("../mails")[60:]) <= {"echo: new name0"}
    assert loop == "fanout" or len(lines("../mails")) == 61


def test_a_call_that_takes_another_items_place_leaves_its_own_to_be_replaced(job, server):
    labels = {"old a": "ham", "old b": "spam", "new a": "spam", "new b": "eggs"}
    server.respond = lambda asked: labels[asked.last]
    job.start("for _, item in ipairs{ 'a', 'b' } do mail(models.infer('old ' .. item)) end")
    assert "eggs" in question(job.edit("'old '", "'new '"))
    assert lines("../mails") == ["ham", "spam"]


@pytest.mark.parametrize(
    "ask",
    ["models.infer(item, { expect = { n = 'string' } }).n", "json.decode(models.infer(item)).n"],
)
def test_added_items_ask_nothing_when_the_script_looks_into_its_replies(job, server, ask):
    server.respond = lambda asked: json.dumps({"n": asked.last[0]})
    job.start(f"for item in ('ab'):gmatch('.') do mail({ask}) end")
    assert job.edit("'ab'", "'xyab'").status == "completed"
    assert lines("../mails") == list("abxy")


def test_an_added_item_asks_nothing_when_a_model_makes_the_calls(job, server):
    def respond(asked):
        is_over = asked.messages[-1]["role"] == "tool"
        return "done" if is_over else Say(calls=[("mail", {"text": asked.last})])

    server.respond = respond
    job.start("""
        tools.add('mail')
        for _, name in ipairs{ 'ann' } do models.loop(messages.new():user('greet ' .. name)) end""")
    job.file.write_text(job.file.read_text().replace("greet", "thank"))
    assert "thank ann" in question(job.edit("{ 'ann'", "{ 'bob', 'ann'"))
    assert lines("../mails") == ["greet ann", "thank bob"]


def test_a_file_that_was_put_back_is_not_taken_for_someone_elses(job):
    job.start("mail('old') write('file', 'a') sh('echo b >> file') return read('file')")
    Path("../down").touch()
    job.file.write_text(job.file.read_text().replace("sh('echo", "mail('more') sh('echo"))
    assert job.edit("mail('old')", "sh('true')", stale="redo").status == "failed"
    Path("../down").unlink()
    assert job.edit("sh('true')", "sh('true') read('flag')").status == "failed"
    Path("flag").write_text("set")
    question(job.resume())
    assert job.answer("redo all").text == "ab\n"


def test_arms_keep_their_steps_when_an_edit_renumbers_them(job):
    arms = LOOPS["fanout"].replace("ITEMS", "{ 'a', 'b' }")
    job.start(arms.replace("BODY", "mail(models.infer('old ' .. item))"))
    job.file.write_text(job.file.read_text().replace("'old '", "'new '"))
    new_task = "tasks.when_all{ tasks.spawn(time.now) } return #fanout('## Arm', { 'x', 'a'"
    assert job.edit("return #fanout('## Arm', { 'a'", new_task, stale="keep").status == "completed"
    assert sorted(lines("../mails")) == ["echo: new x", "echo: old a", "echo: old b"]


@pytest.mark.parametrize("lists", [["'a', 'b'"], ["'a'", "'a', 'b'"]])
def test_an_arm_that_moves_up_does_not_replace_the_dropped_arms_calls(job, lists):
    body = "mail(item .. 1) if pcall(read, 'flag') then mail(item .. 2) end"
    job.start(LOOPS["fanout"].replace("ITEMS", f"{{ {lists[0]} }}").replace("BODY", body))
    job.edit(f"{{ {lists[0]} }}", f"{{ {lists[-1]} }}")
    Path("flag").write_text("set")
    assert job.edit("{ 'a', 'b' }", "{ 'b' }").status == "completed"
    assert sorted(lines("../mails")) == ["a1", "b1", "b2"]


def test_an_arm_with_a_changed_item_is_stale_at_each_reload(job):
    job.start(LOOPS["fanout"].replace("ITEMS", "{ 'a' }").replace("BODY", "mail(item)"))
    assert '"a"' in question(job.edit("{ 'a' }", "{ 'b' }"))
    assert '"a"' in question(job.resume(reload=True))
    assert lines("../mails") == ["a"]


@pytest.mark.parametrize("then", ["store.exists(item)", "models.infer(item)"])
def test_an_arm_whose_changed_item_is_changed_back_is_stale(job, server, then):
    job.start(LOOPS["fanout"].replace("ITEMS", "{ 'a' }").replace("BODY", f"mail(item) {then}"))
    assert job.edit("{ 'a' }", "{ 'b' }", stale="redo").status == "completed"
    assert '"b"' in question(job.edit("{ 'b' }", "{ 'a' }"))
    assert lines("../mails") == ["a", "b"]


def test_a_command_after_a_channel_depends_on_the_sender(job):
    job.start("""
        local names = tasks.channel()
        local tester = tasks.spawn(function() return sh('cat ' .. names:receive()) end)
        local writer = tasks.spawn(function() write('file', 'OLD') names:send('file') end)
        return tasks.when_all{ tester, writer }[1].result""")
    assert job.edit("OLD", "NEW", stale="redo").text == "NEW"


@pytest.mark.parametrize("draft", ["models.infer('old')", "'old' print(draft)"])
def test_a_new_draft_is_not_sent_on_the_old_yes(job, draft):
    lua = f"local draft = {draft} if ui.ask('Send it?') == 'yes' then mail(draft) end return 'x'"
    question(job.start(lua))
    job.answer("yes")
    assert job.edit("'x'", "'y'").text == "y"
    assert question(job.edit("'old'", "'new'")) == "Send it?" and len(lines("../mails")) == 1


# Retries

CAUGHT = """
local fault, count = nil, 0
for _, item in ipairs{ '1', '2', '3' } do
  local ok, reply = pcall(models.infer, item)
  if ok then BODY else fault = reply end
end
AFTER
return fault and error(fault)
"""


def test_a_retried_item_lands_in_its_place(job, server):
    fail_once(server, "2")
    copy = "write('report.md', store.read('report'))"
    job.start(CAUGHT.replace("BODY", "store.append('report', item)").replace("AFTER", copy))
    assert job.resume().status == "completed" and Path("report.md").read_text() == "123"


def test_a_count_that_a_retry_shifts_makes_its_commands_stale(job, server):
    fail_once(server, "2")
    body = "count = count + 1 sh(('echo %s %d >> log'):format(item, count))"
    job.start(CAUGHT.replace("BODY", body).replace("AFTER", ""))
    assert "echo 3 3" in question(job.resume())
    assert lines("log") == ["1 1", "3 2", "2 2"]


def test_finished_items_keep_the_numbers_that_an_update_gave_them(job, server):
    fail_once(server, "2")
    body = "mail(item .. ' ' .. store.update('n', function(n) return (n or 0) + 1 end))"
    job.start(CAUGHT.replace("BODY", body).replace("AFTER", ""))
    assert job.resume().status == "completed"
    assert lines("../mails") == ["1 1", "3 2", "2 3"] and job.stored("n").read_text() == "3"


@pytest.mark.parametrize(
    "call",
    [
        "mail('x')",
        "sh('test ! -e ../down')",
        "assert(api('POST', '/x').status == 200)",
        "if not pcall(sh, 'test ! -e ../down') then error('the check failed') end",
    ],
)
def test_a_resume_makes_the_failed_call_again_and_nothing_else(job, api, server, call):
    Path("../down").touch()
    api.faults.append(503)
    failed = job.start(f"models.infer('a') pcall(sh, 'echo a >> log; false') {call} return 'on'")
    assert failed.remedy.command.startswith("workshop resume") and not failed.remedy.reload
    Path("../down").unlink()
    assert job.resume().text == "on"
    assert lines("log") == ["a"] and len(server.requests) == 1


TIMED = """
local task = tasks.spawn(models.infer, 'slow')
local ended, _, reply = tasks.when_any({ task }, { timeout = 0.5 })
tasks.cancel(task)
return ended and reply or OTHERWISE
"""


def test_a_wait_that_timed_out_is_made_again_only_for_new_work(job, server):
    server.script(Say(hang=True))
    assert job.start(TIMED.replace("OTHERWISE", "'late'")).text == "late"
    assert job.edit("'late'", "'too late'").text == "too late"
    assert job.edit("'slow'", "'quick'").text == "echo: quick"


@pytest.mark.parametrize("flags", [{}, {"redo": True}, {"reload": True}])
def test_a_resume_waits_again_if_a_timeout_ended_the_run(job, server, flags):
    server.script(Say(hang=True))
    assert job.start(TIMED.replace("OTHERWISE", "error('late')")).status == "failed"
    assert job.resume(**flags).text == "echo: slow"


def test_a_timeout_has_an_unknown_outcome(job):
    slow = "{ command = 'echo a >> log; sleep 9', timeout = 0.3 }"
    assert job.start(f"return tostring(tools.call('bash', {slow}))").code is Code.UNKNOWN_OUTCOME
    assert job.resume().code is Code.UNKNOWN_OUTCOME
    assert job.resume(unknown="skip").text == "nil" and lines("log") == ["a"]


def test_a_command_that_ended_after_a_fatal_timeout_lets_a_resume_complete(job):
    lua = """
        local slow = { command = 'sleep 1; echo a | tee -a log' }
        local task = tasks.spawn(function() return tools.call('bash', slow) end)
        local done, _, output = tasks.when_any({ task }, { timeout = 0.5 })
        return done and output or error('late')
    """
    assert job.start(lua).status == "failed"
    assert job.resume().text.strip() == "a" and lines("log") == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["round", "command"])
def test_commands_under_way_finish_when_another_arm_fails(job, server, failure):
    def respond(asked):
        if asked.last != "9" or Path("fixed").exists():
            return "fine"
        return Say("fine") if failure == "command" else Fail(402, "no credit")

    server.respond = respond
    items = json.dumps(list(range(40))).replace("[", "{").replace("]", "}")
    body = """
        models.infer(tostring(item))
        sh(item == 9 and 'test -e fixed' or ('echo %d >> began; sleep .1; echo %d >> ended')
          :format(item, item))"""
    assert (
        job.start(LOOPS["fanout"].replace("ITEMS", items).replace("BODY", body)).status == "failed"
    )
    assert sorted(lines("began")) == sorted(lines("ended")) and len(lines("began")) < 39
    Path("fixed").touch()
    assert job.resume().status == "completed"
    assert sorted(map(int, lines("began"))) == [n for n in range(40) if n != 9]


def test_a_command_finishes_when_an_inner_arm_fails_and_then_an_outer_one(job):
    failed = job.start("""
        local function wait_for(name) repeat time.sleep(0.01) until pcall(read, name) end
        local function inner(arm)
          if arm == 'slow' then return sh('touch began; sleep .5; echo a >> log') end
          wait_for('began')
          write('inner', '')
          error('inner')
        end
        fanout(function(arm)
          if arm == 'nested' then return fanout(inner, { 'slow', 'failing' }) end
          wait_for('inner')
          time.sleep(0.05)
          error('outer')
        end, { 'nested', 'failing' })""")
    assert failed.status == "failed" and lines("log") == ["a"]


def test_a_spawned_tasks_command_finishes_when_its_owner_fails(job, server):
    server.script(Fail(400))
    job.start("""
        local task = tasks.spawn(sh, 'touch began; sleep .3; echo a >> log')
        repeat time.sleep(0.01) until pcall(read, 'began')
        models.infer('x')
        tasks.when_all{ task }""")
    assert lines("log") == ["a"]
    assert job.resume().status == "completed" and lines("log") == ["a"]


# Conversations, repeats and replays


def test_the_unfinished_turn_of_a_conversation_is_history(job, workshop, server):
    workshop.agent("""
        tools.add('bash')
        local talk = messages.new():system('Old.')
        while true do
          local text, available = user_input()
          if not available then return end
          models.loop(talk:user(text))
        end""")
    job.file = Path("agents/test.md")
    server.script(Say(calls=[("bash", {"command": "echo a >> log"})]), Fail(400), "Done.")
    assert job.go("start", "test", "Go.", name="job").status == "failed"
    assert job.edit("Old.", "New.").text == "Done."
    assert lines("log") == ["a"] and server.requests[-1].messages[0]["content"] == "New."
    assert len(server.requests) == 3


def test_a_repeated_start_says_that_the_file_has_changed(workshop):
    workshop.agent("return 'old'")
    workshop("run", "test", "-n", "job")
    workshop.agent("return 'new'")
    again = workshop("run", "test", "-n", "job")
    assert again.out == "old\n" and "changed" in again.err and "--reload" in again.err


def test_a_replay_ignores_only_the_places_of_errors(workshop):
    lua = "return select(2, pcall(error, 'no', 2)) .. ' guide.md:10'"
    workshop.agent(lua)
    workshop("run", "test", "-n", "job")
    workshop.agent(f"-- moved\n{lua}")
    assert workshop("replay", "job", "--agent", "test").code == 0
    workshop.agent(lua.replace("guide.md:10", "other.lua:77"))
    assert workshop("replay", "job", "--agent", "test").code == 1
