"""Runs the real `workshop` command in a process of its own."""

import json
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

COMMAND = [sys.executable, "-m", "workshop"]


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def events(self):
        return [json.loads(line) for line in self.out.split("\n") if line]

    def of_kind(self, kind):
        return [event for event in self.events if event["kind"] == kind]


class Workshop:
    def __init__(self, home, project, server):
        self.home, self.project, self.server = home, project, server
        self.command, self.processes = COMMAND, []
        self.database = None  # the address of a shared journal
        self.configure()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.communicate()

    def configure(self, extra="", api="openai-chat"):
        """Write the user's settings. `extra` goes on from the [providers.lab] table."""
        url = self.server.url if api == "anthropic" else f"{self.server.url}/v1"
        journal = f'journal.url = "{self.database}"\n' if self.database else ""
        (self.home / "workshop.toml").write_text(
            f'model = "lab/m"\n{journal}[providers.lab]\napi = "{api}"\nbase_url = "{url}"\n'
            + textwrap.dedent(extra)
        )

    def journal(self):
        from workshop import config
        from workshop.journal import open_journal

        return open_journal(config.load())

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def agent(self, lua, name="test", front=""):
        """Write agents/NAME.md with one block. Without `front`, the Lua starts on line 7."""
        front = textwrap.dedent(front).strip("\n") + "\n" if front else ""
        lua = textwrap.dedent(lua).strip("\n")
        text = f"---\npromptforge: 0\n{front}---\n# Test\n## Main\n```lua\n{lua}\n```\n"
        return self.write(f"agents/{name}.md", text)

    def __call__(self, *args, stdin=b""):
        process = self.start(*args, stdin=subprocess.PIPE)
        return self.finish(process, stdin.encode() if isinstance(stdin, str) else stdin)

    def start(self, *args, stdin=subprocess.DEVNULL):
        pipe = subprocess.PIPE
        command = [*self.command, *map(str, args)]
        process = subprocess.Popen(
            command, stdin=stdin, stdout=pipe, stderr=pipe, cwd=self.project, start_new_session=True
        )
        self.processes.append(process)
        return process

    def finish(self, process, stdin=None):
        out, err = process.communicate(stdin, timeout=100)
        self.processes.remove(process)
        assert b"Traceback" not in err, err.decode()
        return Done(process.returncode, out.decode(), err.decode())


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def everything(folder=Path()):
    """Each path under a folder, .git included, with its mode and its bytes."""

    def content(path):
        return path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()

    return {str(path): (path.lstat().st_mode, content(path)) for path in folder.rglob("*")}
