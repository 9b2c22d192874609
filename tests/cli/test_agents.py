import json
import re
import subprocess

import pytest


def test_a_chat_file_takes_over_and_is_announced(workshop):
    path = workshop.agent("return 'mine: ' .. user_input()", name="chat")
    done = workshop(stdin="hi")
    assert done.out == "mine: hi\n"
    assert str(path) in done.err


def test_a_broken_chat_file_is_an_error_with_its_line(workshop, server):
    workshop.agent("local a = 1\nif a then", name="chat")
    done = workshop(stdin="hi")
    assert (done.code, server.requests) == (2, [])
    assert "agents/chat.md:" in done.err and "at line 8" in done.err


def test_one_broken_file_hides_no_other(workshop):
    for number in range(9):
        workshop.agent(f"return {number}", name=f"a{number}")
    workshop.agent("return 9", name="bad", front="modle: x")
    listing = workshop("agents")
    assert listing.code == 0 and all(f"a{number} " in listing.out for number in range(9))
    assert "bad.md:3" in listing.err and "'models'" in listing.err
    assert workshop("run", "a4").out == "4\n"
    agents = {agent["name"]: agent for agent in json.loads(workshop("agents", "--json").out)}
    assert agents["chat"]["origin"] == "builtin" and "modle" in agents["bad"]["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_runs_and_keeps_its_lines(workshop, encoding):
    path = workshop.agent("print('é')\nerror('here')", front="description: a: b")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    done = workshop("run", "test")
    assert (done.code, done.out, done.err) == (1, "é\n", "error: agents/test.md:9: here\n")


def test_a_quoted_fence_never_runs(workshop):
    path = workshop.write(
        "elsewhere/my agent.md",
        "## A\n````\n```lua\nerror('ran')\n```\n````\n```lua\nreturn #prose > 0\n```\n",
    )
    assert workshop("run", path).out == "true\n"


def test_models_lists_the_windows(workshop, server):
    server.models["other"] = 4096
    listing = workshop("models").out
    assert "* lab/m" in listing and "4,096" in listing
    models = {model["id"]: model for model in json.loads(workshop("models", "--json").out)}
    assert models["lab/other"]["context"] == 4096


@pytest.mark.slow
def test_a_projects_provider_waits_for_trust(workshop, server):
    (workshop.home / "workshop.toml").rename(workshop.project / "workshop.toml")
    done = workshop("run", "chat", "hi")
    assert (done.code, server.requests, server.gets) == (2, [], [])
    assert "workshop trust" in done.err
    assert server.url in workshop("trust").out
    assert workshop("run", "chat", "hi").out == "echo: hi\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("res", "resume"), ("run deb", "debate"), ("check ra", "ralph"), ("replay tr", "trip")],
)
def test_a_shell_completes_commands_agents_and_runs(workshop, typed, offered):
    workshop("run", "chat", "hi", "-n", "trip")
    script = f"""
        eval "$(_WORKSHOP_COMPLETE=bash_source workshop)"
        COMP_WORDS=(workshop {typed}) COMP_CWORD={len(typed.split())}
        _workshop_completion workshop
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True
    ).stdout.split() == [offered]


@pytest.mark.slow
def test_near_misses_get_the_right_advice(workshop):
    workshop.write("agents/fenced.md", "# Fenced\n```\nreturn 1\n```\n")
    assert "ok, as a chat" in workshop("check", "fenced").out
    assert "did you mean 'fenced'" in workshop("fencd").err
    assert "did you mean '--help'" in workshop("help").err
    assert "did you mean 'agents/fenced.md'" in workshop("run", "agents/fenced").err
    workshop.agent("models.loop('hi')", front="model: lab/m")
    assert "models.use" in workshop("run", "test").err
    workshop.agent("models.loop('hi')")
    assert "must be a table, not string" in workshop("run", "test").err
    workshop.configure('[web]\nallow_hosts = ["http://localhost:3000"]')
    assert re.search(r"workshop.toml:\d+: web.allow_hosts .* bare hosts", workshop("agents").err)


def test_the_help_lists_every_command(workshop):
    from workshop.frontends.cli.app import COMMANDS

    listed = workshop("--help").out.partition("Commands:")[2].split()
    assert COMMANDS.keys() <= set(listed)
