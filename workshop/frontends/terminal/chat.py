"""Opens the chat. On a terminal that can't move its cursor, it is one line after another."""

import asyncio
import select
import signal
import sys
import termios

from workshop.engine import Engine, Run
from workshop.events import ApprovalRequested, RunFinished
from workshop.frontends.terminal import asking, cards
from workshop.frontends.terminal.asking import Asked
from workshop.frontends.terminal.dispatch import submit
from workshop.frontends.terminal.mentions import mentioned_files
from workshop.frontends.terminal.menu import (
    choose_by_number,
    line_width,
    read_line,
    until_typed_or,
    write,
)
from workshop.frontends.terminal.screen import Screen
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import FRAME, is_dumb
from workshop.types.options import Options


async def chat(engine: Engine, run: Run, options: Options, *, verbose: bool) -> RunFinished:
    """Talk until the user leaves, and return how the last run ended."""
    screen = PlainScreen if is_dumb() else Screen
    return await screen(engine, run, options, verbose=verbose).run()


class PlainScreen:
    def __init__(self, engine: Engine, run: Run, options: Options, *, verbose: bool) -> None:
        self._changed = asyncio.Event()
        self._prompt = ""  # of the line that is being read
        self._tabs = Tabs(
            engine,
            run,
            options,
            verbose=verbose,
            choose=choose_by_number,
            changed=self._draw,
            echo=False,
        )

    async def run(self) -> RunFinished:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        reading = asyncio.ensure_future(self._read())
        try:
            return await self._tabs.finish()
        finally:
            reading.cancel()
            loop.remove_signal_handler(signal.SIGINT)

    async def _read(self) -> None:
        while True:
            conversation = self._tabs.current
            self._changed.clear()
            asked = conversation.asked
            if conversation.is_ending and not conversation.is_parked:
                await self._changed.wait()  # or a closed terminal would be read for ever
                continue
            if conversation.shell_commands.is_running:
                await self._changed.wait()
                continue
            if select.select([sys.stdin], [], [], 0)[0]:
                asked, prompt = None, ""  # a line that was typed ahead is a message
            elif asked:
                termios.tcflush(sys.stdin, termios.TCIFLUSH)  # nor may half of one be an answer
                prompt = f"\n{self._hint(asked)}\n> "
            elif conversation.is_ready or conversation.is_parked:
                prompt = "\n> "
            else:
                await until_typed_or(self._changed)
                continue
            self._prompt = prompt
            line = await read_line(prompt)
            self._prompt = ""
            if line is None:
                write("\n")
                await self._tabs.leave()
            else:
                files = mentioned_files(line, conversation.workspace.folder)
                await submit(self._tabs, line, asked=asked, files=files)
            await asyncio.sleep(FRAME)  # for the run to take it

    def _hint(self, asked: Asked) -> str:
        if isinstance(asked, ApprovalRequested):
            return asking.approval_hint(asked, has_keys=False)
        reminder = self._tabs.current.view.question_reminder(asked, line_width())
        return "\n".join([*reminder, asking.question_hint(asked)])

    def _draw(self) -> None:
        conversation = self._tabs.current
        while conversation.handed_back:  # there is no editor to put it in
            conversation.unsent = ""
            conversation.view.tell(cards.note, f"Not sent: {conversation.handed_back.pop()}")
        rows = self._tabs.final_rows(line_width())
        write("".join(f"{row}\n" for row in rows))
        if rows and self._prompt and not conversation.finished.done():
            write(self._prompt)
        self._changed.set()

    def _interrupt(self) -> None:
        if not self._tabs.press_ctrl_c():
            write("\nPress Ctrl-D to leave.\n> ")
