"""What promises.py has a release record: its settings, its trust, and a run in every status."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.server import Fail, Say
from support.workshop import wait_for

# This has every key that the release documents, and each address is the loopback server's.
SETTINGS = """
api_key_env = "LAB_KEY"
context = 32768
[agents]
path = "mine"
[roles]
chair = "lab/other"
[limits]
fanout_arms = 4
lua_heap_bytes = 67108864
agent_file_bytes = 1048576
text_bytes = 16777216
idle_seconds = 120
[permissions]
allow = ["time.*", "web"]
[web]
search = "searxng"
search_url = "{url}"
api_key_env = "LAB_KEY"
allow_hosts = ["{host}"]
[mcp.tracker]
url = "{url}/mcp"
headers = {{ Authorization = "Bearer ${{LAB_KEY}}" }}
"""
PROJECT_SETTINGS = """
[mcp.time]
command = [{time_server}]
env = {{ TZ = "Europe/Oslo" }}
[permissions]
allow = ["time.*", "edit"]
"""
PYTHON_TOOL = '''
def double(number: int) -> dict:
    """Double a number."""
    return {"twice": 2 * number}
'''
TALK = """
local talk = messages.new()
while true do
  local text, is_there = user_input()
  if not is_there then break end
  models.loop(talk:user(text))
  store.append('said', text)
end
return 'old ' .. store.read('said')
"""
AGENTS = {
    "plain": "store.append('log', args) return models.infer(args) .. store.read('log')",
    "two-rounds": """
        local talk = messages.new():user((user_input()))
        models.loop(talk) store.append('rounds', 'x') models.loop(talk:user('second'))
        return math.random(1, 1) .. #talk
    """,
    "unmended": "models.infer('a') error('boom') return 'old'",
    "shell": "tools.add('bash') models.loop(messages.new():user((user_input())))",
    "team": """
        local both = { tasks.spawn(agents.run, 'plain', 'a'), tasks.spawn(models.infer, 'b') }
        tasks.when_all(both)
        return agents.run('two-rounds', 'c')
    """,
    "trusting": """
        local now = tools.call('time.get_current_time', { timezone = 'UTC' })
        return tools.call('double', { number = 2 }).twice .. now:match('UTC')
    """,
}
CALLS = {
    "roll it": ("roll", {"sides": 1}),
    "remember it": ("remember", {"fact": "tea"}),
    "write a file": ("write", {"path": "made.txt", "content": "made"}),
    "run long": ("bash", {"command": "echo once >> effects; sleep 60"}),
    "Begin with listen": ("listen", {}),
    "You open": ("say", {"message": "one"}),
    "Now call listen": ("listen", {}),
}


def respond(request):
    """Play a model that is just good enough for the release's agents."""
    if "your turn, chair" in request.last:
        return json.dumps({"action": "conclude", "assessment": "settled", "focus": ""})
    if "Two engineers" in request.last:
        return json.dumps({"winner": "left", "why": "simpler"})
    if request.messages[-1]["role"] == "tool" and "listen" not in request.tools:
        return "done"
    for words, call in CALLS.items():
        if words in request.last and call[0] in request.tools:
            return Say(calls=[call])
    return f"echo: {request.last[:20]}"


def set_up(workshop):
    server = workshop.server
    server.models["other"] = 32768
    workshop.configure(SETTINGS.format(url=server.url, host=server.url.removeprefix("http://")))
    time_server = json.dumps(str(Path(sys.executable).with_name("mcp-server-time")))
    workshop.write("workshop.toml", PROJECT_SETTINGS.format(time_server=time_server))
    workshop.write("tools/sums.py", PYTHON_TOOL)
    workshop.write("AGENTS.md", "Be brief.")
    for name, lua in AGENTS.items():
        workshop.agent(lua, name)
    workshop.agent(TALK, "talker", front="store: run")
    os.environ["LAB_KEY"] = "a-key-for-the-lab"
    (workshop.home / ".gitconfig").write_text("[user]\nname = test\nemail = test@example.com\n")
    subprocess.run("git init -q && git add . && git commit -qm start", shell=True, check=True)
    assert workshop("trust").code == 0


def finished(*words, replies=(), stdin=""):
    def record(workshop, name):
        workshop.server.script(*replies)
        workshop("run", *words, "-n", name, stdin=stdin)

    return record


def cut_short(*words, rounds_before=1, is_killed=True):
    def record(workshop, name):
        server = workshop.server
        server.script(*["first"] * rounds_before, Say("half a reply", hang=True))
        process = workshop.start("run", *words, "-n", name)
        wait_for(lambda: server.hanging)
        process.kill() if is_killed else workshop("cancel", name)
        workshop.finish(process)
        wait_for(lambda: not server.hanging)

    return record


def killed_in_a_tool(workshop, name):
    process = workshop.start("run", "shell", "run long", "--allow", "bash", "-n", name)
    wait_for((workshop.project / "effects").exists)
    process.kill()
    workshop.finish(process)


def forked(workshop, name):
    workshop("fork", "talker", "--at", "2", "-n", name, "another way")


CHAT = finished("chat", "--each-line", "-a", "AGENTS.md", stdin="a heron\nan owl\n")
# Each run has a way to record it, and the words with which it goes on.
RECORDERS = {
    "completed": (finished("plain", "a heron"), []),
    "failed": (finished("two-rounds", "a", replies=["first", Fail(400)]), []),
    "unmended": (finished("unmended"), []),
    "over-budget": (finished("two-rounds", "a", "--budget", "5"), ["--budget", "1000"]),
    "cancelled": (cut_short("two-rounds", "a", is_killed=False), []),
    "killed-in-a-round": (cut_short("two-rounds", "a"), []),
    "killed-in-a-tool": (killed_in_a_tool, ["--allow", "bash"]),
    "sub-agents": (cut_short("team", rounds_before=3), []),
    "talker": (finished("talker", "--each-line", stdin="a\nb\n"), ["c"]),
    "fork": (forked, ["d"]),
    "chat": (CHAT, ["a wren", "-m", "lab/other"]),
    "coder": (finished("coder", "write a file", "--allow", "write"), ["thanks"]),
}
