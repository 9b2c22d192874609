"""Runs `workshop serve`, and the browser that opens it."""

import contextlib
import os
import re
import shutil
import signal

import httpx2

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


class Panel:
    def __init__(self, workshop):
        self.workshop, self.port = workshop, 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        with contextlib.closing(self.workshop.journal()) as journal:
            for run in journal.runs(status="running"):
                self.workshop("cancel", run.id)
        self.stop()

    def start(self):
        self.process = self.workshop.start("serve", "--port", self.port)
        self.url = self.process.stdout.readline().decode().strip()
        assert self.url, self.process.stderr.read().decode()
        self.http = httpx2.Client(base_url=f"{self.url}api/", timeout=60)
        self.port = self.http.base_url.port

    def stop(self):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        said = self.workshop.finish(self.process).err
        assert re.search(r"(runs continue\.|WORKSHOP_API_KEY=\w+)\s*\Z", said), said

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def run(self, agent, **body):
        return self.post("runs", key=os.urandom(8).hex(), agent=agent, **body)["id"]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser,
    ):
        yield browser
