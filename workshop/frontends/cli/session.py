"""Decides who is at the other end of a run, and hands it to the front end that suits."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from workshop.errors import COMPLETED, Failure, WorkshopError
from workshop.frontends.cli import stdin
from workshop.frontends.cli.console import json_text, tell
from workshop.frontends.cli.pipe import JsonLines, PlainText, Stdout
from workshop.frontends.typed_link import TypedLink
from workshop.json_events import Event, Link, Post
from workshop.runtime import Host, Launch, Opening, Options, Run, prepare
from workshop.text import decode

if TYPE_CHECKING:
    from workshop.runtime.follower import Follower


class Flags(Struct, frozen=True):
    text: tuple[str, ...] = ()
    model: str | None = None
    roles: dict[str, str] = {}
    name: str | None = None
    files: tuple[Path, ...] = ()
    interactive: bool = False
    each_line: bool = False
    no_stdin: bool = False
    as_json: bool = False
    quiet: bool = False
    verbose: bool = False
    detach: bool = False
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
        # A name stands for all of the input, and another process can't read ours.
        reads_ahead = bool(flags.name or flags.interactive or flags.detach)
        if not flags.each_line:
            piped = stdin.read_all(limit) if is_piped else ""
        elif reads_ahead:
            lines = tuple(stdin.lines(limit))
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
            more_input=flags.each_line and not reads_ahead,
            allow=flags.allow,
            budget=flags.budget,
            store=flags.store,
            output=flags.output,
        )

    def _is_attended(self) -> bool:
        flags = self._flags
        if flags.interactive:
            if not (flags.detach or sys.stdin.isatty() or stdin.reopen_terminal()):
                raise WorkshopError("-i needs a terminal, and there is none; try --each-line")
            return True
        has_terminal = sys.stdin is not None and sys.stdin.isatty()
        return has_terminal and not (flags.text or flags.each_line or flags.no_stdin)

    async def ask_for_a_model_once(self, agent: str) -> None:
        host = self._host
        if (
            not (self.options.attended and _draws(self._flags))
            or self.options.model
            or host.config.model
        ):
            return
        if prepare.may_use_a_model(prepare.load(host.catalog.find(agent, paths=True))):
            from workshop.frontends.terminal.first_run import choose_model

            self.options = replace(self.options, model=await choose_model(host))

    async def launch(self, launch: Launch) -> int:
        """Run to the end, and return the exit status."""
        host, flags = self._host, self._flags
        if flags.detach:
            return await self._detach(launch)
        run = await host.open(launch, self.options, self.opening)
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, host.interrupt, 128 + number)
        if self.options.attended and _draws(flags) and isinstance(run, Run):
            return await _chat(host, run, self.options, flags)

        feeder = None
        if self.options.more_input or self.options.attended:
            feeder = stdin.LineFeeder(TypedLink(run), self._limit, prompts=self.options.attended)
        code = await _show(run, flags, leave=lambda: run.post(Post("cancel")))
        if feeder and feeder.error:
            raise feeder.error
        return code

    async def _detach(self, launch: Launch) -> int:
        from workshop.runtime.detached import detach

        run = await detach(launch, self.options, self.opening, self._host.config.workspace)
        if self._flags.as_json:
            print(json_text({"kind": "run_detached", "run": run}))
        else:
            print(run, flush=True)
            tell(f"to follow it: workshop attach {self._flags.name or run}")
        return COMPLETED


async def follow(host: Host, run: "Follower", flags: Flags) -> int:
    """Attach to a run in another process."""
    has_terminal = sys.stdin is not None and sys.stdin.isatty()
    if has_terminal and _draws(flags) and run.record.status == "running":
        return await _chat(host, run, Options(attended=True), flags)

    def point_to_a_terminal(event: Event) -> None:
        if event["kind"] in ("approval_requested", "input_requested") and run.attended:
            wanted = f"approval to {event['summary']}" if "summary" in event else "input"
            tell(f"the run waits for {wanted}; attach at a terminal to answer")

    run.listen(point_to_a_terminal)
    return await _show(run, flags, leave=run.detach)


def _draws(flags: Flags) -> bool:
    return sys.stdout.isatty() and not (flags.as_json or flags.quiet)


async def _chat(host: Host, run: "Run | Follower", options: Options, flags: Flags) -> int:
    from workshop.frontends.terminal.chat import chat

    return (await chat(host, run, options, verbose=flags.verbose)).exit_code or COMPLETED


async def _show(run: Link, flags: Flags, leave: Callable[[], None]) -> int:
    """Without an input line. `leave` is what Ctrl-C does, and the loss of the reader."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, leave)
    if _draws(flags):
        from workshop.frontends.terminal.watch import watch

        return (await watch(run, verbose=flags.verbose)).exit_code or COMPLETED
    out = Stdout(on_closed=leave)
    link = TypedLink(run)
    show = (
        JsonLines(out, link.state)
        if flags.as_json
        else PlainText(out, link.state, flags.quiet, flags.verbose)
    )
    link.listen(lambda event: None if out.fault else show(event))
    end = await link.finish()
    if isinstance(out.fault, BrokenPipeError):
        return COMPLETED  # the reader has all that it wants
    if out.fault:
        raise Failure("internal", f"can't write to stdout: {out.fault.strerror}")
    return end.exit_code or COMPLETED
