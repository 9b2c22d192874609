"""The attended session on a terminal that can't move its cursor: one line after another."""

import asyncio
import os
import select
import shutil
import signal
import sys
import termios
import time
from collections.abc import Sequence

from workshop.events import Event, Post
from workshop.runtime import Host, Options
from workshop.terminal import approval
from workshop.terminal.conversation import Attended
from workshop.terminal.menu import Items
from workshop.terminal.session import TWICE, Session
from workshop.terminal.theme import FRAME
from workshop.text import decode, one_line


async def read_line(prompt: str) -> str | None:
    """The next line, or None at the end of input. A line that ends in a backslash goes on."""
    print(prompt, end="", flush=True)
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
        data = os.read(sys.stdin.fileno(), 2**16)
    except OSError:
        return None
    finally:
        loop.remove_reader(sys.stdin)
    line = decode(data)[0].rstrip("\r\n")
    if line.endswith("\\"):
        return f"{line[:-1]}\n{await read_line('  ') or ''}"
    return line if data else None


async def choose(title: str, items: Items, current: str = "") -> str | None:
    items = items if isinstance(items, Sequence) else await items
    for number, item in enumerate(items, 1):
        print(f"{number:3}. {one_line(f'{item.name} - {item.detail}'.removesuffix(' - '), 200)}")
    answer = (await read_line(f"{title} (a number or a name): ") or "").strip()
    numbered = {str(number): item.value for number, item in enumerate(items, 1)}
    return numbered.get(answer, answer) or None


class PlainScreen:
    def __init__(self, host: Host, run: Attended, options: Options, *, verbose: bool) -> None:
        self._changed = asyncio.Event()
        self._interrupted = 0.0
        self._session = Session(
            host, run, options, verbose=verbose, choose=choose, changed=self._draw, echo=False
        )

    async def run(self) -> Event:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        reading = asyncio.ensure_future(self._read())
        try:
            return await self._session.finish()
        finally:
            reading.cancel()
            loop.remove_signal_handler(signal.SIGINT)

    async def _read(self) -> None:
        while True:
            conversation = self._session.conversation
            self._changed.clear()
            asked = conversation.request
            if not (asked or conversation.ready or conversation.is_parked):
                await self._changed.wait()
                continue
            if asked and select.select([sys.stdin], [], [], 0)[0]:
                asked, prompt = None, ""  # a line that was typed ahead is a message
            elif asked:
                termios.tcflush(sys.stdin, termios.TCIFLUSH)  # nor may half of one be an answer
                prompt = f"\n{approval.HINT}\n> "
            else:
                prompt = "\n> "
            if (line := await read_line(prompt)) is None:
                print()
                await self._session.leave()
            else:
                await self._session.submit(line, asked=asked)
            if asked:
                await asyncio.sleep(FRAME)  # for the run to take the answer

    def _draw(self) -> None:
        for row in self._session.final_rows(shutil.get_terminal_size().columns - 1):
            print(row, flush=True)
        self._changed.set()

    def _interrupt(self) -> None:
        conversation = self._session.conversation
        if time.monotonic() - self._interrupted < TWICE:
            self._session.cancel()
        elif conversation.busy:
            conversation.post(Post("stop"))
        else:
            print("\nPress Ctrl-D to leave.\n> ", end="", flush=True)
        self._interrupted = time.monotonic()
