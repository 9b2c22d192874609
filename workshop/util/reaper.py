"""The parent of a `processes.Child`, which kills all that it started once the lifeline closes.

It starts before every command, so it imports as little as it can.
"""

import marshal
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def main(lifeline: int) -> None:
    with open(lifeline, "rb", closefd=False) as orders:
        file_limit, rules, module, function, arguments = marshal.load(orders)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit, hard))
    _adopt_orphans()
    if child := os.fork():
        os._exit(_supervise(child, lifeline, *rules))
    os.setsid()
    os.close(lifeline)
    getattr(__import__(module, fromlist=[function]), function)(*arguments)


def become(command: list[str], environment: dict[str, str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"can't start {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(126)


def _supervise(
    child: int, lifeline: int, patience: float, grace: float, leaves_nothing: bool
) -> int:
    """Return the child's exit code."""
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    for stream in (0, 1):  # Otherwise Workshop would not notice when the child closes its own.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    code = _wait(child, signals, [lifeline])
    if code is None and patience:
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, patience)
        code = _wait(child, signals, [])
    if code is None or (leaves_nothing and not _children_end_soon(signals)):
        _kill_tree(child, grace)
    return 128 + signal.SIGTERM if code is None else code


def _wait(child: int, signals: int, others: list[int]) -> int | None:
    """Return the exit code, or None if a signal comes or one of the `others` closes first."""
    poller = select.poll()  # `select` fails on the high numbers of a busy Workshop's descriptors.
    for descriptor in (signals, *others):
        poller.register(descriptor, select.POLLIN)
    while (code := _reap().get(child)) is None:
        is_closed = any(descriptor in others for descriptor, _ in poller.poll())
        if is_closed or set(os.read(signals, 512)) != {signal.SIGCHLD}:
            return None
    return code if code >= 0 else 128 - code


def _children_end_soon(signals: int) -> bool:
    """Wait briefly for a sandbox to end, which is cheaper than listing all processes."""
    try:
        for _ in range(4):
            if not os.waitpid(-1, os.WNOHANG)[0] and select.select([signals], [], [], 0.03)[0]:
                os.read(signals, 512)
    except ChildProcessError:
        return sys.platform == "linux"  # Elsewhere an orphan is not our child.
    return False


def _adopt_orphans() -> None:
    """On Linux, keep even a daemon that has forked twice as our descendant."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _reap() -> dict[int, int]:
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _kill_tree(child: int, grace: float) -> None:
    """Send SIGTERM before SIGKILL, so that a program such as git can remove its lock."""
    began = time.monotonic()
    tree = _family({os.getpid()})
    _send(signal.SIGTERM, tree | {-child})
    while tree and (waited := time.monotonic() - began) < 2:
        if waited > grace:
            _send(signal.SIGKILL, tree | {-child})
        time.sleep(0.01)
        _reap()
        tree = _family(tree | {os.getpid()})
    _send(signal.SIGKILL, {-child})


def _send(number: int, targets: set[int]) -> None:
    for target in targets:
        with suppress(OSError):
            os.kill(target, number)


def _family(roots: set[int]) -> set[int]:
    """Find those of `roots` that still exist and their descendants, except this process."""
    parents = _parents()
    found = roots & parents.keys()
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {os.getpid()}


def _parents() -> dict[int, int]:
    parents = {}
    if sys.platform == "linux":
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
                parents[int(pid)] = int(file.read().rpartition(b")")[2].split()[1])
    else:
        import subprocess

        with subprocess.Popen(["/bin/ps", "-Ao", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            rows = map(bytes.split, ps.communicate()[0].splitlines())
        parents = {int(pid): int(parent) for pid, parent in rows if int(pid) != ps.pid}
    return parents
