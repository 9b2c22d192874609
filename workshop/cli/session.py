"""Decides who is at the other end of a run, and hands it to the front end that suits."""

import asyncio
import os
import signal
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from workshop.cli import stdin
from workshop.cli.console import tell
from workshop.cli.pipe import JsonLines, PlainText, Stdout
from workshop.errors import COMPLETED, Failure, WorkshopError
from workshop.events import Event, Link, Post
from workshop.runtime import Host, Opening, Options, Run, prepare
from workshop.text import decode


@dataclass(frozen=True)
class Flags:
    text: tuple[str, ...] = ()
    model: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    name: str | None = None
    files: tuple[Path, ...] = ()
    interactive: bool = False
    each_line: bool = False
    no_stdin: bool = False
    as_json: bool = False
    quiet: bool = False
    verbose: bool = False
    allow: tuple[str, ...] = ()
    store: Path | None = None
    input: Path | None = None
    output: Path | None = None
    budget: int | None = None


class Session:
    def __init__(self, host: Host, flags: Flags) -> None:
        self._host, self._flags = host, flags
        self._limit = limit = host.config.limits.text_bytes
        if flags.each_line and flags.no_stdin:
            raise WorkshopError("--each-line reads stdin, so it can't go with --no-stdin")
        is_piped = stdin.is_piped() and not flags.no_stdin
        piped, lines = "", tuple[str, ...]()
        if not flags.each_line:
            piped = stdin.read_all(limit) if is_piped else ""
        elif flags.name or flags.interactive:
            lines = tuple(stdin.lines(limit))  # a name stands for all of the input
        text = decode(os.fsencode(" ".join(flags.text)))[0]
        if text and piped.strip():
            text = piped.rstrip("\r\n") + "\n\n" + text
        elif piped.strip():
            text = piped
        self.opening = Opening(text, tuple(map(str, flags.files)), lines)
        self.options = Options(
            model=flags.model,
            roles=flags.roles,
            attended=self._is_attended(),
            more_input=flags.each_line and not (flags.name or flags.interactive),
            allow=flags.allow,
            budget=flags.budget,
            store=flags.store,
            output=flags.output,
        )

    def _is_attended(self) -> bool:
        flags = self._flags
        if flags.interactive:
            if not sys.stdin.isatty() and not stdin.reopen_terminal():
                raise WorkshopError("-i needs a terminal, and there is none; try --each-line")
            return True
        has_terminal = sys.stdin is not None and sys.stdin.isatty()
        return has_terminal and not (flags.text or flags.each_line or flags.no_stdin)

    @property
    def _draws(self) -> bool:
        return sys.stdout.isatty() and not (self._flags.as_json or self._flags.quiet)

    async def ask_for_a_model_once(self, agent: str) -> None:
        host = self._host
        if not (self.options.attended and self._draws) or self.options.model or host.config.model:
            return
        if prepare.may_use_a_model(prepare.load(host.catalog.find(agent, paths=True))):
            from workshop.terminal.first_run import choose_model

            self.options = replace(self.options, model=await choose_model(host))

    async def drive(self, run: Link) -> int:
        """Run to the end, and return the exit status."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, self._host.interrupt, 128 + number)
        if self.options.attended and self._draws and isinstance(run, Run):
            from workshop.terminal.chat import chat

            end = await chat(self._host, run, self.options, verbose=self._flags.verbose)
            return int(end["exit_code"])

        loop.add_signal_handler(signal.SIGINT, run.post, Post("cancel"))
        feeder = None
        if self.options.more_input or self.options.attended:
            feeder = stdin.LineFeeder(run, self._limit)
        code = await self._show(run)
        if feeder and feeder.error:
            raise feeder.error
        return code

    async def _show(self, run: Link) -> int:
        flags = self._flags
        if self._draws:
            from workshop.terminal.watch import watch

            return int((await watch(run, verbose=flags.verbose))["exit_code"])
        out = Stdout(on_closed=lambda: run.post(Post("cancel")))
        show = JsonLines(out) if flags.as_json else PlainText(out, flags.quiet, flags.verbose)
        run.listen(lambda event: None if out.fault else show(event))
        if self.options.attended:
            run.listen(_prompt_on_stderr)
        end = await run.finish()
        if isinstance(out.fault, BrokenPipeError):
            return COMPLETED  # the reader has all that it wants
        if out.fault:
            raise Failure("internal", f"can't write to stdout: {out.fault.strerror}")
        return int(end["exit_code"])


def _prompt_on_stderr(event: Event) -> None:
    if event["kind"] == "input_requested":
        tell("(type a line, or Ctrl-D to end)")
