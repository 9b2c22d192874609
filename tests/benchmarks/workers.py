"""One worker beside two, the database's work for a row, and how soon a run is taken over."""

import time
from pathlib import Path

from common import scratch
from support.cluster import Cluster
from support.postgres import Postgres
from support.server import Say
from support.workshop import wait_for

ROWS, JOBS, MODEL_SECONDS = 160, 8, 2
CHANGED = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables"
WORK = {
    "transactions": "SELECT sum(xact_commit) FROM pg_stat_database",
    "rows written": CHANGED,
    "bytes of WAL": "SELECT pg_current_wal_lsn() - '0/0'",
    "bytes kept": "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables",
}


def server_seconds(postgres):
    """The CPU time of the server's processes that have ended, which all of a client's have."""
    pid = (postgres.folder / "data/postmaster.pid").read_text().split()[0]
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / 100


def work_done(postgres, url):
    time.sleep(1)  # A session reports its counts as it ends.
    counts = {name: float(postgres.execute(url, query)[0][0]) for name, query in WORK.items()}
    return counts | {"ms of its CPU": server_seconds(postgres) * 1000}


def measure(postgres, workers, rows, jobs, model_seconds):
    """Rows a second, between the first request and the last, and the database's work for each."""
    with scratch() as workshop:
        workshop.database, asked = postgres.new_database(), []
        workshop.configure()
        workshop.agent("return models.infer(args)")
        workshop.write("rows.txt", "".join(f"row {number}\n" for number in range(rows)))

        def respond(request):
            asked.append(time.monotonic())
            return Say("a short reply", delay=model_seconds)

        workshop.server.respond = respond
        workshop("runs")
        before, cluster = work_done(postgres, workshop.database), Cluster(workshop)
        for _ in range(workers):
            cluster.add_worker("--jobs", str(jobs))
        done = workshop("batch", "test", "rows.txt", "--output", "out.csv", "--queue")
        assert done.code == 0 and len(asked) == rows, done.err
        for worker in cluster.workers:
            worker.terminate()
            worker.wait()
        after = work_done(postgres, workshop.database)
    rate = rows / (asked[-1] - asked[0] + model_seconds)
    return rate, {name: (after[name] - before[name]) / rows for name in after}


def takeover(postgres):
    """Seconds from a worker's death until another asks for its run's round again."""
    with scratch() as workshop:
        workshop.database = postgres.new_database()
        workshop.configure()
        workshop.agent("return models.infer('a')")
        workshop.server.script(Say("half", hang=True))
        first = (cluster := Cluster(workshop)).add_worker()
        workshop("run", "test", "-n", "x", "--queue")
        wait_for(lambda: workshop.server.hanging)
        cluster.add_worker()
        first.kill()
        died, follower = time.monotonic(), workshop.start("attach", "x", "--quiet")
        wait_for(lambda: len(workshop.server.requests) == 2, 60)
        seconds = time.monotonic() - died
        assert workshop.finish(follower).out == "echo: a\n"
        return seconds


if __name__ == "__main__":
    with Postgres() as postgres:
        print(f"a dead worker's run goes on after {takeover(postgres):.1f} s")
        one, two = (measure(postgres, count, ROWS, JOBS, MODEL_SECONDS)[0] for count in (1, 2))
        print(f"one worker {one:.2f} rows/s, two {two:.2f}: {two / one:.2f}x")
        rate, work = measure(postgres, 1, 300, 32, 0)
        print(f"with no wait {rate:.0f} rows/s; for each row:")
        for name, amount in work.items():
            print(f"  {amount:,.1f} {name}")
