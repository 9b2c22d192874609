"""Drawing and typing in a pseudo-terminal: python tests/benchmarks/terminal.py (Linux)"""

import contextlib
import statistics
import time
from pathlib import Path

import pexpect
from common import WORKSHOP, scratch
from scale import record_chat
from support.server import Say

PAGE = """## A heading

A paragraph with **bold** words, some `code`, and enough other words to wrap across more than one
line of the terminal, as real replies do.

- One point
- Another point

```python
def add(left, right):
    return left + right
```

"""
KEYS = "αβγδεζηθικλμνξοπρστυ"


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


def spawn(*args):
    process = pexpect.spawn(
        WORKSHOP, list(args), encoding="utf-8", dimensions=(40, 100), maxread=2**16, timeout=120
    )
    process.delaybeforesend = process.delayafterread = None
    process.expect("lab/m")
    return process


def drain(process, seconds):
    with contextlib.suppress(pexpect.TIMEOUT):
        process.expect_exact("\0", timeout=seconds)


def echoes(process):
    times = []
    for key in KEYS:
        drain(process, 0.1)
        began = time.perf_counter()
        process.send(key)
        process.expect_exact(key)
        times.append((time.perf_counter() - began) * 1000)
    process.send("\x15")
    return f"keys echo in {statistics.median(times):.0f} ms, at worst {max(times):.0f} ms"


with scratch() as workshop, spawn() as chat:
    drain(chat, 3)
    before = cpu_seconds(chat)
    drain(chat, 5)
    print(f"Idle for 5 s: {cpu_seconds(chat) - before:.2f} s of CPU")
    for size in (10_000, 100_000):
        text = PAGE * (size // len(PAGE)) + "THE-END"
        workshop.server.script(Say(text, chunks=size // 40, chunk_delay=0.002))
        before = cpu_seconds(chat)
        chat.send("go\r")
        typing = f"; {echoes(chat)}" if size > 10_000 else ""
        chat.expect_exact("THE-END")
        print(f"A reply of {size:,} bytes: {cpu_seconds(chat) - before:.2f} s of CPU{typing}")
        drain(chat, 0.5)

with scratch() as workshop:
    record_chat(10_000)
    with spawn("resume", "long") as chat:
        chat.send("more\r")
        chat.expect_exact("echo: more")
        print(f"A chat of 10,000 turns: {echoes(chat)}")
