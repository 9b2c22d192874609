"""The library leaves its caller's process as it found it."""

import subprocess
import sys

import pytest

# A fresh process, since pytest has its own hold on the streams, the signals and the loggers.
HOST = '''
import asyncio, gc, logging, os, signal, sys, threading, time, warnings

def surroundings():
    return {
        "streams": (sys.stdin, sys.stdout, sys.stderr, sys.stdout.errors, os.get_blocking(1)),
        "signals": [signal.getsignal(it) for it in signal.valid_signals()],
        "wake-up": signal.set_wakeup_fd(-1),
        "folder": os.getcwd(),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "loop": (kind_of_new_loops(), asyncio.get_event_loop()),
        "environment": dict(os.environ),
        "hooks": (sys.excepthook, threading.excepthook, sys.getrecursionlimit()),
        "logging": (logging.root.level, list(logging.root.handlers)),
    }

def kind_of_new_loops():
    loop = asyncio.new_event_loop()
    loop.close()
    return type(loop)

def held():
    return threading.active_count(), len(os.listdir("/dev/fd"))

def noisy() -> str:
    """Print."""
    print("from the tool")
    return "quiet"

def check(*_):
    changed = [name for name, value in surroundings().items() if value != before[name]]
    assert not changed, changed

def work():
    result = workshop.run("test", folder=sys.argv[1], tools=[noisy], allow="bash")
    assert result.text == "echo: quiet"
    check()
    workshop.run("chat", "hi", on_event=check)
    for agent in ("failing", "missing"):
        try:
            workshop.run(agent, folder=sys.argv[1])
        except workshop.WorkshopError:
            check()

asyncio.set_event_loop(asyncio.new_event_loop())
before, at_first = surroundings(), held()
import workshop
gc.disable()  # Nothing may depend on a collection to be closed.
before["collector"] = surroundings()["collector"]
work()
work()
deadline = time.monotonic() + 20
while held() != at_first:
    assert time.monotonic() < deadline, (at_first, held(), threading.enumerate())
    time.sleep(0.01)
asyncio.get_event_loop().close()
print("the host's own")
'''


def python(*arguments, cwd=None):
    command = [sys.executable, "-W", "error::ResourceWarning", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
def test_nothing_is_changed_printed_or_left_open(project, tmp_path, api):
    project.configure(api=api)
    project.agent("error('no')", name="failing")
    project.agent("""
        print('from the script')
        tools.call('bash', { command = 'echo from the shell' })
        return models.infer(tools.call('noisy'))
    """)
    assert python("-c", HOST, project.project, cwd=tmp_path) == "the host's own\n"


def test_the_import_loads_nothing_else():
    program = "import sys; had = {*sys.modules}; import workshop; print(*{*sys.modules} - had)"
    assert set(python("-c", program).split()) <= {"workshop", "importlib", "warnings"} | {
        "importlib._bootstrap",
        "importlib._bootstrap_external",
    }
