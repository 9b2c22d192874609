"""Each limit of docs/limits.md refuses, in a process with little memory and little CPU time."""

import resource
import subprocess
import sys

import pytest
from support.server import Say
from support.workshop import COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
MIB = 2**20
SLOW_PATTERN = """
local schema = { properties = { a = { pattern = '^(a|a)+$' } } }
tools.call({ name = 't', schema = schema, run = print }, { a = ('a'):rep(60) .. '!' })
"""


def capped(*args, stdin=subprocess.DEVNULL):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (600 * MIB, 600 * MIB))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    done = subprocess.run([*COMMAND, *args], stdin=stdin, capture_output=True, preexec_fn=cap)
    assert b"Traceback" not in done.stderr and done.returncode >= 0, done.stderr[-2000:]
    return done.returncode, (done.stdout + done.stderr).decode()


def aliases():
    levels = [f"      k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["capabilities:\n  - ref: a/b\n    config:\n      k0: &k0 [x]", *levels])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("x" * 2 * MIB, "1 MiB"),
        (f"---\npromptforge: 0\n{aliases()}\n---\n", "20000 values"),
        ("---\npromptforge: 0\ncapabilities: " + "[" * 100_000 + "\n---\n", "nest"),
        ("## A\n```lua\nreturn " + "(" * 100_000 + "\n```\n", "overflow"),
    ],
    ids=["size", "aliases", "yaml nesting", "lua nesting"],
)
def test_agent_files(workshop, text, told):
    workshop.write("agents/test.md", text)
    code, output = capped("run", "test")
    assert code == 2 and told in output


@pytest.mark.parametrize(
    ("lua", "told"),
    [
        ("local s = 'x' while true do s = s .. s end", "not enough memory"),
        ("local t = {} while true do t = { t } end", "not enough memory"),
        ("local t = {} for _ = 1, 1000 do t = { t } end var.t = t", "128 deep"),
        ("json.decode(('['):rep(1000000))", "nesting"),
        (
            "local t = {} for _ = 1, 60 do t = { t, t } end json.encode(t)",
            "memory",
        ),
        (
            "local t = {} for _ = 1, 60 do t = { t, t } end var.t = t",
            "memory",
        ),
        ("while true do tasks.spawn(function() end) end", "10000 tasks"),
        (SLOW_PATTERN, "takes too long"),
        ("tools.call({ name = 't', schema = { ['$ref'] = '#/x' }, run = print })", "can't be used"),
        ("agents.run('test')", "more than 8 deep"),
        ("store.write('a', ('x'):rep(17 * 2^20))", "16 MiB"),
        ("store.write(('x'):rep(2000), '')", "1024 bytes"),
    ],
)
def test_scripts(workshop, lua, told):
    workshop.agent(lua)
    code, output = capped("run", "test")
    assert code == 1 and told in output


def test_input(workshop):
    with open("/dev/zero") as endless:
        code, output = capped("run", "chat", stdin=endless)
        assert code == 2 and "16 MiB" in output
        code, output = capped("run", "chat", "--each-line", stdin=endless)
        assert code == 2 and "16 MiB" in output
    code, output = capped("run", "chat", "hi", "-a", "/dev/zero")
    assert code == 2 and "16 MiB" in output


def test_a_reply(workshop, server):
    server.script(Say("x" * 17 * MIB, chunks=300))
    code, output = capped("run", "chat", "hi", "--quiet")
    assert code == 1 and "16 MiB" in output


def test_tool_output(workshop):
    workshop.agent("return #tools.call('bash', { command = 'yes | head -c 900000000' }) // 1024")
    code, output = capped("run", "test", "--allow", "bash", "--quiet")
    assert code == 0 and int(output) <= 51
