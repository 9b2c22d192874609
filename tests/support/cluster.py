"""Workers that share nothing but the database: each has a home and a folder of its own."""

import json
import os
import shutil
import subprocess

from support.workshop import COMMAND, wait_for


class Cluster:
    def __init__(self, workshop):
        self.workshop, self.workers = workshop, []

    def add_worker(self, *flags):
        machine = self.workshop.home.with_name(f"machine-{len(self.workers)}")
        shutil.copytree(self.workshop.project, machine / "project")
        (machine / "home").mkdir()
        shutil.copy(self.workshop.home / "workshop.toml", machine / "home")
        with open(machine / "log", "wb") as log:
            worker = subprocess.Popen(
                [*COMMAND, "worker", *flags],
                cwd=machine / "project",
                env=os.environ | {"WORKSHOP_HOME": str(machine / "home")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        worker.folder, worker.log = machine / "project", machine / "log"
        self.workshop.processes.append(worker)
        self.workers.append(worker)
        wait_for(lambda: "taking queued runs" in worker.log.read_text())
        return worker

    def logs(self):
        return "".join(worker.log.read_text() for worker in self.workers)

    def status(self, run):
        return json.loads(self.workshop("show", run, "--json").out)["status"]
