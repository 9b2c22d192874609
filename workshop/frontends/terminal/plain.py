"""The attended session on a terminal that can't move its cursor: one line after another."""

import asyncio
import contextlib
import os
import select
import shutil
import signal
import sys
import termios
import time
from collections.abc import Sequence

from workshop.frontends.terminal import approval, cards
from workshop.frontends.terminal.conversation import Attended
from workshop.frontends.terminal.menu import Items
from workshop.frontends.terminal.session import TWICE, Session
from workshop.frontends.terminal.theme import FRAME
from workshop.json_events import Event, Post
from workshop.runtime import Host, Options
from workshop.text import decode, one_line


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal is gone, and reading will find that out
        print(text, end="", flush=True)


async def _until_typed_or(woken: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    loop.add_reader(sys.stdin, woken.set)
    try:
        await woken.wait()
    finally:
        loop.remove_reader(sys.stdin)


async def read_line(prompt: str) -> str | None:
    """The next line, or None at the end of input. A line that ends in a backslash goes on."""
    _write(prompt)
    try:
        await _until_typed_or(asyncio.Event())
        data = os.read(sys.stdin.fileno(), 2**16)
    except OSError:
        return None
    line = decode(data)[0].rstrip("\r\n")
    if line.endswith("\\"):
        return f"{line[:-1]}\n{await read_line('  ') or ''}"
    return line if data else None


async def choose(title: str, items: Items, current: str = "") -> str | None:
    items = items if isinstance(items, Sequence) else await items
    for number, item in enumerate(items, 1):
        print(f"{number:3}. {one_line(f'{item.name} - {item.detail}'.removesuffix(' - '), 200)}")
    numbered = {str(number): item.value for number, item in enumerate(items, 1)}
    while True:
        answer = (await read_line(f"{title} (a number or a name): ") or "").strip()
        if answer in numbered or not (answer.isdecimal() and len(answer) < 4):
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
            if conversation.is_ending and not conversation.is_parked:
                await self._changed.wait()  # or a closed terminal would be read for ever
                continue
            if select.select([sys.stdin], [], [], 0)[0]:
                asked, prompt = None, ""  # a line that was typed ahead is a message
            elif asked:
                termios.tcflush(sys.stdin, termios.TCIFLUSH)  # nor may half of one be an answer
                prompt = f"\n{approval.HINT}\n> "
            elif conversation.ready or conversation.is_parked:
                prompt = "\n> "
            else:
                await _until_typed_or(self._changed)
                continue
            if (line := await read_line(prompt)) is None:
                _write("\n")
                await self._session.leave()
            else:
                await self._session.submit(line, asked=asked)
            await asyncio.sleep(FRAME)  # for the run to take it

    def _draw(self) -> None:
        conversation = self._session.conversation
        while conversation.handed_back:  # there is no editor to put it in
            conversation.unsent = ""
            conversation.transcript.tell(cards.note, f"Not sent: {conversation.handed_back.pop()}")
        rows = self._session.final_rows(shutil.get_terminal_size().columns - 1)
        _write("".join(f"{row}\n" for row in rows))
        self._changed.set()

    def _interrupt(self) -> None:
        conversation = self._session.conversation
        if time.monotonic() - self._interrupted < TWICE:
            self._session.cancel()
        elif conversation.busy:
            conversation.post(Post("stop"))
        else:
            _write("\nPress Ctrl-D to leave.\n> ")
        self._interrupted = time.monotonic()
