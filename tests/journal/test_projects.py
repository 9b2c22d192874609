"""Workers take their own project's runs, with the code and the files that those expect."""

import shutil
import time
from contextlib import closing

import pytest
from support.cluster import Cluster
from support.postgres import PGBOUNCER
from support.programs import unavailable
from support.workshop import wait_for

from workshop.runtime.file_history import live_changes

TOUCH = "return tools.call('bash', { command = 'echo ran' })"
COUNT = "store.append('n', 'x') return store.read('n')"
# This leaves the tables as the last release had them.
AS_IN_FORMAT_3 = """
SET search_path = workshop; DROP TABLE store_names; UPDATE format SET number = 3;
DROP INDEX batches, unfinished_runs, forks;
UPDATE procrastinate_jobs SET queue_name = 'default';
UPDATE runs SET settings = (settings::jsonb - 'project' - 'code' - 'place')::text
"""


@pytest.fixture
def cluster(shared):
    yield (cluster := Cluster(shared))
    assert "Traceback" not in cluster.logs()


def stop(worker):
    worker.terminate()
    assert worker.wait(30) == 0


def test_a_worker_takes_only_its_own_projects_runs(shared, cluster):
    shared.agent("return 'done'")
    shared("run", "test", "-n", "ours", "--queue")
    shared.write("workshop.toml", "project = \"Läden '1'\"")
    shared("run", "test", "-n", "theirs", "--queue")
    cluster.add_worker("--jobs", "1", folder="elsewhere")
    assert shared("attach", "theirs", "--quiet").out == "done\n"
    assert cluster.status("ours") == "queued"
    assert "belongs to the project 'project'" in shared("resume", "ours").err


def test_a_job_of_the_last_release_is_taken(shared, cluster, postgres):
    shared.agent(COUNT)
    shared("run", "test")
    shared("run", "test", "-n", "x", "--queue")
    postgres.execute(shared.database, AS_IN_FORMAT_3)
    cluster.add_worker(folder="elsewhere")
    assert shared("attach", "x", "--quiet").out == "xx\n"


def test_a_database_of_the_last_release_gets_every_index(shared, postgres):
    def indexes():
        with closing(shared.journal()) as journal:
            return journal._query("SELECT indexdef FROM pg_indexes ORDER BY 1")

    of_a_new_one = indexes()
    postgres.execute(shared.database, AS_IN_FORMAT_3)
    assert indexes() == of_a_new_one


def test_a_worker_runs_the_code_that_was_queued(shared, cluster):
    def version(number):
        shared.agent(f"return 'agent{number}'", name="helper")
        shared.write("agents/lib/a/b.lua", f"return 'module{number}'")

    shared.agent("return agents.run('hel' .. 'per') .. require('a/' .. 'b')")
    version(0)
    cluster.add_worker()
    version(1)
    shared("run", "test", "-n", "x", "--queue")
    assert shared("attach", "x", "--quiet").out == "agent1module1\n"
    version(2)
    shared("resume", "x", "--queue", "--reload")
    assert shared("attach", "x", "--quiet").out == "agent2module2\n"
    shared.write("rows.csv", "text\none\n")
    for number, flags in ((3, ()), (4, ("--reload",))):
        version(number)
        assert shared("batch", "test", "rows.csv", "-o", "out.csv", "--queue", *flags).code == 0
        assert f"agent{number}module{number}" in (shared.project / "out.csv").read_text()


def test_a_sub_agent_has_one_store_on_all_workers(shared, cluster):
    shared.agent(COUNT, name="helper")
    shared.agent("return agents.run('helper')")
    for expected in ("x", "xx"):
        worker = cluster.add_worker()
        shared("run", "test", "-n", expected, "--queue")
        assert shared("attach", expected, "--quiet").out == f"{expected}\n"
        stop(worker)


def test_trusted_checkouts_share_the_store_that_one_of_them_has(shared, tmp_path):
    shared.agent(COUNT)
    shared("run", "test")  # It is kept under its path, as all were in the last release.
    shared("trust")
    assert shared("run", "test").out == "xx\n"
    shared.project = shutil.copytree(shared.project, tmp_path / "other/project")
    shared("trust")
    assert shared("run", "test").out == "xxx\n"
    shared.project = shutil.copytree(shared.project, tmp_path / "stranger/project")
    assert shared("run", "test").out == "x\n"


def test_a_worker_trusts_the_code_that_its_folder_has_had(shared, cluster):
    shared.write("workshop.toml", '[permissions]\nallow = ["bash"]')
    shared.agent(TOUCH)
    shared("run", "test", "-n", "commented", "--queue")
    shared.agent(f"-- A comment.\n{TOUCH} -- Another.")
    worker = cluster.add_worker(trusts=True)
    assert shared("attach", "commented").code == 0
    (worker.folder / "agents/test.md").write_text("You are another agent now.")
    shared("run", "test", "-n", "edited", "--queue")
    assert shared("attach", "edited").code == 0
    shared.agent(TOUCH.replace("ran", "other"))
    shared("run", "test", "-n", "unknown", "--queue")
    refused = shared("attach", "unknown")
    assert refused.code == 1 and "never had the code" in refused.err


def test_a_run_stays_with_its_files_or_is_refused(shared, cluster):
    shared.agent("""
        tools.call('write', { path = 'note', content = 'new' })
        ui.ask('Go?') ui.ask('Again?')
        return tools.call('read', { path = 'note' })
    """)
    first = cluster.add_worker("--allow", "write")
    shared("run", "test", "-n", "x", "--queue")
    assert shared("attach", "x").code == 3
    shared.write("note", "old")
    second = cluster.add_worker("--allow", "write")
    shared("answer", "x", "go")
    assert shared("attach", "x").code == 3
    assert "x (test)" not in second.log.read_text()
    stop(first)
    shared("answer", "x", "go")
    refused = shared("attach", "x")
    assert refused.code == 1 and f"changed note in {first.folder}" in refused.err
    shutil.copy(first.folder / "note", second.folder)
    shared("resume", "x", "--queue")
    assert shared("attach", "x").code == 3
    shared("answer", "x", "go")
    assert "new" in shared("attach", "x", "--quiet").out


def test_a_run_that_leaves_its_commands_files_says_so(shared, cluster):
    shared.agent("""
        tools.call('bash', { command = 'touch made' })
        tools.call('bash', { command = 'ls' })
        ui.ask('Go?')
    """)
    first = cluster.add_worker("--allow", "bash")
    shared("run", "test", "-n", "x", "--queue")
    assert "has moved" not in shared("attach", "x").err
    stop(first)
    cluster.add_worker("--allow", "bash")
    shared("answer", "x", "go")
    said = shared("attach", "x").err
    assert f"moved here from {first.folder}" in said and "the last was: touch made" in said


def test_a_queued_batch_says_that_no_worker_has_come(shared, cluster):
    shared.agent("return args")
    shared.write("rows.csv", "text\none\n")
    batch = shared.start("batch", "test", "rows.csv", "-o", "out.csv", "--queue")
    assert any("no worker has taken a row" in str(line) for line in batch.stderr)
    cluster.add_worker()
    assert shared.finish(batch).code == 0


def test_a_stores_changes_are_ordered_by_the_servers_clock(shared):
    shared.agent(COUNT)
    shared("run", "test", "-n", "x")
    with closing(shared.journal()) as journal:
        [change] = live_changes(journal, journal.find("x").id)
    assert change.clock % 1000 == 0  # The server counts in microseconds.
    assert abs(change.clock / 1e9 - time.time()) < 600


@pytest.fixture
def pooled(shared, postgres, request):
    if not PGBOUNCER:
        unavailable("PgBouncer is not installed")
    direct = shared.database
    with postgres.pooled(direct, request.param) as shared.database:
        shared.configure()
        yield
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    assert not postgres.execute(direct, tables)


@pytest.mark.parametrize("pooled", ["session"], indirect=True)
def test_a_pooler_in_session_mode_works(shared, pooled, cluster):
    shared.agent(COUNT)
    assert shared("run", "test").out == "x\n"
    worker = cluster.add_worker()
    shared("run", "test", "-n", "x", "--queue")
    assert shared("attach", "x", "--quiet").out == "xx\n"
    wait_for(lambda: "completed" in cluster.logs())
    stop(worker)


@pytest.mark.parametrize("pooled", ["transaction", "statement"], indirect=True)
def test_a_pooler_in_another_mode_is_refused(shared, pooled):
    refused = shared("runs")
    assert refused.code == 2 and "pool_mode = session" in refused.err
