"""An agent whose every message is a step to take, and the engine's calls that undo them."""

import asyncio
import json
import subprocess

from support.play import drive
from workshop.engine import Engine, maintenance
from workshop.types.options import Opening, Options

# A message is a command, or a list of a tool and its arguments, or a list of such steps.
SHELL = """
local function take(step)
  if step == "talk" then return end
  if type(step) == "string" then return pcall(tools.call, "bash", {command = step}) end
  local tool, a, b, c = table.unpack(step)
  if tool == "all" then for at = 2, #step do take(step[at]) end
  elseif tool == "write" then tools.call("write", {path = a, content = b})
  elseif tool == "edit" then tools.call("edit", {path = a, old_text = b, new_text = c})
  elseif tool == "call" then tools.call(a, b)
  elseif tool == "think" then models.infer("Well?")
  elseif tool == "put" then store.write(a, b)
  else store[tool](a, b) end
end
while true do
  local text, ok = user_input()
  if not ok then break end
  take(text:sub(1, 2) == '["' and json.decode(text) or text)
end
"""
ALLOWED = {"allow": ("all",)}
COMMIT = "git init -q; git add -A; git -c user.name=t -c user.email=t@t commit -qm first"


def sh(command):
    subprocess.run(["bash", "-ec", command], check=True)


def message(step):
    return step if isinstance(step, str) else json.dumps(step)


def ask(method, run, *arguments):
    async def asked():
        engine = Engine()
        try:
            if method == "forget":
                return await maintenance.forget(engine.home, [engine.find(run)])
            return await getattr(engine, method)(engine.find(run), *arguments)
        finally:
            await engine.close()

    return asyncio.run(asked())


def changed(run, turn=None):
    return [(change.kind, change.name) for change in ask("changes", run, turn)]


def plan(run, before=1):
    return ask("plan_restore", run, before)


def listed(run, before=1):
    """Each file that an undo lists, and whether it is marked as edited."""
    return {file.name: file.is_edited for file in plan(run, before).files}


def undo(run, before=1):
    return ask("restore", run, plan(run, before).files)


def go_on(launch, *steps, **options):
    opening, options = Opening(lines=tuple(map(message, steps))), Options(**ALLOWED, **options)
    return drive(lambda engine: engine.open(launch, options, opening)).run


def space(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
