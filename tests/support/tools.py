"""Calls a host tool directly, as an operator who notes each approval."""

import asyncio
import os
from pathlib import Path

import pytest

from workshop.tools import cutting
from workshop.tools.base import Effect, ToolError
from workshop.tools.files import change, documents, read, search
from workshop.tools.shell import bash
from workshop.util.secrets import Secrets

TOOLS = {tool.name: tool for module in (read, change, search, bash, bash) for tool in module.TOOLS}
# Lua that calls a tool, and prints its result or that it was denied.
TRY = """
local function try(tool, arguments)
  local ok, result = pcall(tools.call, tool, arguments)
  print(ok and result or result.denied and 'denied' or tostring(result))
end
local function sh(command) try('bash', { command = command }) end
local function put(path) try('write', { path = path, content = 'x' }) end
"""


class Bench:
    def __init__(self):
        self.folder = Path.cwd()
        self.outside = self.folder.parent
        self.scratch = self.outside / "scratch"
        self.environment = {name: os.environ[name] for name in ("PATH", "HOME")}
        self.approvals, self.shown = [], []
        self.refuses, self.is_for_model = False, False
        self.secrets, self.rules = Secrets(), self
        self.seen, self.is_raw = {}, False
        self.wants_whole, self.text_bytes = False, 8 * 2**20
        self.sandbox, self.jobs = None, bash.Jobs(self.outside / "jobs.txt")
        self.while_deciding = lambda: None

    def held_at(self, path):
        return path

    def last_seen(self, path):
        return self.seen.get(path) if self.is_for_model else None

    def remember(self, path, version):
        self.seen[path] = version

    def is_inside(self, path):
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) for root in (self.folder, self.scratch))

    def as_commands_see(self, path):
        return path

    def warn(self, message):
        self.shown.append(message)

    def check_open(self, name, paths):
        pass

    def unsearchable(self, folder):
        return []

    def open_secrets(self):
        return []

    def check_host(self, host):
        pass

    async def require(self, approval):
        if approval.is_free:
            return
        self.approvals.append(approval)
        self.while_deciding()
        if self.refuses:
            raise ToolError(f"refused to {approval.summary}")

    def set_output_if_stopped(self, text):
        pass

    def output(self, text):
        self.shown.append(text)

    def image(self, name, media_type, data):
        media_type, data = documents.fitted_picture(name, media_type, data)
        return f"[{name} {media_type} {len(data)}]"

    def put(self, name, content=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def start(self, tool, **arguments):
        return self.use(TOOLS[tool], arguments)

    async def use(self, tool, arguments):
        with cutting.errors_cut(self):
            given = await tool.run(arguments, self)
            if isinstance(given, Effect):
                await self.require(given.approval)
                given = await given.act()
        return cutting.delivered(given, self)

    def result(self, tool, **arguments):
        return asyncio.run(self.start(tool, **arguments))

    def __call__(self, tool, **arguments):
        return self.result(tool, **arguments).text

    def error(self, tool, **arguments):
        with pytest.raises(ToolError) as caught:
            self.result(tool, **arguments)
        return str(caught.value)

    def stop(self, when, tool, **arguments):
        """Cancels the call once `when()` holds."""

        async def stopping():
            task = asyncio.ensure_future(self.start(tool, **arguments))
            while not task.done() and not when():
                await asyncio.sleep(0.01)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

        asyncio.run(stopping())
