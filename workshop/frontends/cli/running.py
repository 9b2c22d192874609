"""The commands that start or resume a run, and the choice of how to show it."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import click
from msgspec.structs import asdict, replace

from workshop import api, config
from workshop.agentfile import programs
from workshop.agentfile.programs import Needs
from workshop.api import Workshop
from workshop.config import trusting
from workshop.config.stored_rules import SavedRules
from workshop.engine import Engine, Run
from workshop.engine.service import StopSignals
from workshop.events import ApprovalRequested, Event, InputRequested, QuestionAsked
from workshop.frontends.cli import console, stdin
from workshop.frontends.cli.authoring import RunCommand
from workshop.frontends.cli.console import (
    json_text,
    tell,
    with_workshop,
)
from workshop.frontends.cli.flags import ARGS, DETACH, FOLDER, CliFlags, output_options, run_options
from workshop.frontends.cli.pipe import JsonLines, PlainText, Stdout
from workshop.frontends.commands import warning_for_text
from workshop.types.errors import CANCELLED, COMPLETED, Code, Failure, Remedy, WorkshopError
from workshop.types.options import Post, Resume
from workshop.util.files import known_encoding
from workshop.util.text import visible
from workshop.views import waiting


@click.command("workshop", cls=RunCommand)
@click.argument("agent", required=False)
@click.argument("text", nargs=-1)
@click.option("-c", "--continue", "again", is_flag=True, help="Continue this folder's latest run.")
@ARGS
@run_options
def open_command(agent: str | None, again: bool, args: dict[str, object], **given: Any) -> int:
    """Open an agent. At a terminal, the conversation continues after TEXT."""
    flags = CliFlags(**given)
    is_scripted = flags.as_json or flags.quiet or flags.each_line or flags.no_stdin
    if _is_at_a_terminal() and not (is_scripted or flags.detach or flags.queue):
        flags = replace(flags, interactive=True)
    if not again:
        return _start(agent, args, flags)
    if args:
        raise click.UsageError("--arg was fixed when the run started")
    _refuse_for_old_runs(flags, "name", "input")
    text = (agent, *flags.text) if agent else flags.text  # With -c, no word names an agent.
    return _resume(None, replace(flags, text=text), latest=True)


@click.command("run", cls=RunCommand)
@click.argument("agent", shell_complete=console.agents)
@click.argument("text", nargs=-1)
@ARGS
@run_options
def run_command(agent: str, args: dict[str, object], **flags: Any) -> int:
    """Run an agent: a name, or the path of a .md file."""
    return _start(agent, args, CliFlags(**flags))


@click.command("resume")
@click.argument("run", required=False, shell_complete=console.runs)
@click.argument("text", nargs=-1)
@click.option("--folder", type=FOLDER, metavar="DIR", help="Where the run's project has moved.")
@run_options
def resume_command(run: str | None, folder: Path | None, **given: Any) -> int:
    """Resume a run or a batch from where it stopped."""
    _refuse_for_old_runs(flags := CliFlags(**given), "name", "input")
    return _resume(run, flags, folder)


@click.command("answer")
@click.argument("run", shell_complete=console.runs)
@click.argument("text", nargs=-1, required=True)
@click.option("--to", metavar="ID", help="Which question, if several are open.")
@output_options
@DETACH
def answer_command(run: str, text: tuple[str, ...], to: str | None, **given: Any) -> int:
    """Answer the question or the approval that a run or a batch waits for."""
    flags, answer = CliFlags(no_stdin=True, **given), _typed_text(text)

    async def work(shop: Workshop) -> int:
        async def answered(_text: str, **_flags: object) -> Run:
            return await shop.answer(run, answer, to=to, detach=flags.detach)

        if (record := shop.engine.find(run)).is_batch and not flags.detach:
            from workshop.frontends.cli.batch import resume_batch

            return await resume_batch(shop.engine, Resume(run, answer=answer, answer_to=to), flags)
        if not record.is_batch and (record.status != "running" or flags.detach):
            return await Launcher(shop.engine, flags).launch(answered)
        await shop.engine.post(record.id, Post("answer", answer, to or ""))
        tell(f"the run has its answer; to follow it: {Remedy('attach', record.label).command}")
        return COMPLETED

    return with_workshop(work)


@click.command("fork")
@click.argument("run", shell_complete=console.runs)
@click.argument("text", nargs=-1)
@click.option("--at", type=int, required=True, metavar="N", help="The first message to leave out.")
@run_options
def fork_command(run: str, at: int, **given: Any) -> int:
    """Make a new run from just before another's Nth message."""
    _refuse_for_old_runs(flags := CliFlags(**given), "input")

    async def work(shop: Workshop) -> int:
        fork = partial(shop.fork, run, at=at, name=flags.name)
        return await Launcher(shop.engine, flags).launch(fork)

    _review_changes(flags)
    return with_workshop(work)


def _typed_text(words: tuple[str, ...]) -> str:
    return os.fsencode(" ".join(words)).decode(errors="replace")


def _review_changes(flags: CliFlags) -> None:
    """Show the operator each part of a trusted project that has changed, and ask about it."""
    if not (stdin.is_terminal() and (flags.interactive or not flags.is_scripted)):
        return
    if not (loaded := config.load()).held_parts:
        return
    for part, diff in trusting.changes(loaded):
        tell(visible(f"{part.name} has changed since you trusted this project:\n{diff}"))
        if click.confirm("Trust it as it is now?", err=True):
            trusting.accept(loaded, part)


class Launcher:
    def __init__(self, engine: Engine, flags: CliFlags) -> None:
        self._engine, self._flags = engine, flags
        self._limit = limit = engine.config.limits.text_bytes
        if flags.each_line and flags.no_stdin:
            raise WorkshopError("--each-line reads stdin, so it can't go with --no-stdin")
        is_piped = stdin.is_piped() and not flags.no_stdin
        encoding = known_encoding(flags.encoding)
        piped, lines = "", tuple[str, ...]()
        # Lines are read up front for a named run, whose name stands for all of its input, and
        # wherever the run won't have this stdin later.
        reads_ahead = bool(flags.name or flags.interactive or flags.detach or flags.queue)
        if not flags.each_line:
            piped = stdin.read_all(limit, encoding) if is_piped else ""
        elif reads_ahead:
            lines = tuple(stdin.lines(limit, encoding))
        text = _typed_text(flags.text)
        if text and piped.strip():
            text = piped.rstrip("\r\n") + "\n\n" + text
        elif piped.strip():
            text = piped
        self._text, self._attended = text, self._is_attended()
        self._reads_lines = flags.each_line and not reads_ahead
        given = {name: value for name, value in asdict(flags).items() if name in api.FLAGS}
        self._given = cast(api.Flags, given) | api.Flags(
            messages=lines,
            attended=self._attended,
            more_input=self._reads_lines,
            require_model=False,  # An agent may well get by without one.
        )

    def _is_attended(self) -> bool:
        flags = self._flags
        if flags.interactive:
            if not (flags.detach or sys.stdin.isatty() or stdin.reopen_terminal()):
                raise WorkshopError("-i needs a terminal, and there is none; try --each-line")
            return True
        return stdin.is_terminal() and not flags.is_scripted

    async def ask_for_a_model_once(self, agent: str) -> None:
        engine, flags = self._engine, self._flags
        if not (self._attended and _can_draw(flags)) or flags.model or engine.config.model:
            return
        loaded = programs.load(engine.catalog.find(agent, paths=True))
        if Needs.of(loaded, engine.catalog).may_use_a_model:
            from workshop.frontends.terminal.pickers import choose_model

            self._given["model"] = await choose_model(engine)

    async def offer_the_sandbox_once(self, agent: str) -> None:
        """At the coder's first start in a project, ask. Later starts there follow the answer."""
        engine, flags = self._engine, self._flags
        if agent != "coder" or not (self._attended and _can_draw(flags) and stdin.is_terminal()):
            return
        if flags.sandbox or flags.allow or flags.queue or engine.config.permissions.sandbox:
            return
        saved = SavedRules(engine.config)
        if saved.sandbox_choice() is None and await engine.has_sandbox():
            from workshop.frontends.terminal.pickers import choose_sandbox

            if (is_wanted := await choose_sandbox()) is not None:
                saved.choose_sandbox(is_wanted)
        self._given["sandbox"] = bool(saved.sandbox_choice())

    async def launch(self, open_run: Callable[..., Awaitable[Run]]) -> int:
        """Call a method of `Workshop`, show its run to the end, and return the exit status."""
        run = await open_run(self._text, **self._given)
        code = await self._attend(run)
        if (batch := run.record.batch) and run.record.status in ("completed", "failed"):
            from workshop.batches import recount

            try:
                await recount(self._engine, self._engine.find(batch))
            except WorkshopError as error:
                if error.code is not Code.RUN_IS_LIVE:
                    tell(f"warning: the batch's counts and output are out of date: {error}")
        return code

    async def _attend(self, run: Run) -> int:
        engine, flags = self._engine, self._flags
        if warning := warning_for_text(_typed_text(flags.text)):
            tell(f"warning: {warning}")
        if flags.detach or run.record.status == "queued":
            return self._report_detached(run)

        def cancel(grace: float = 0) -> None:
            if grace and engine.calls_under_way:
                run.leave(CANCELLED, grace)
            else:
                run.post(Post("cancel"))

        def on_closed() -> None:
            if not (signals and signals.has_come):  # Ctrl-C also ends the rest of a pipeline.
                cancel()

        signals = None if self._attended else StopSignals(engine, run.warn, cancel)
        if self._attended:
            loop = asyncio.get_running_loop()
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, engine.interrupt, 128 + number)
            if _can_draw(flags) and run.is_local:
                return await _chat(engine, run, flags)
            loop.add_signal_handler(signal.SIGINT, cancel)

        feeder = None
        if self._reads_lines or self._attended:
            feeder = stdin.LineFeeder(run, self._limit, prompts=self._attended)
        code = await _show(run, flags, on_closed)
        if feeder and feeder.error:
            raise feeder.error
        return code

    def _report_detached(self, run: Run) -> int:
        if self._flags.as_json:
            print(json_text({"kind": "run_detached", "run": run.id}))
        else:
            print(run.id, flush=True)
            tell(f"to follow it: {Remedy('attach', run.record.label).command}")
        return COMPLETED


async def follow(engine: Engine, reference: str, flags: CliFlags) -> int:
    """Attach to a run in another process. At a terminal, one that waits is given a process."""
    record = engine.find(reference)
    can_answer = stdin.is_terminal() and _can_draw(flags)
    if can_answer and record.status == "waiting" and not record.is_batch:
        await engine.wake(record, attended=True)
    run = engine.attach(reference)
    if run.record.status == "queued":
        whose = f" of the project '{name}'" if (name := run.record.settings.project) else ""
        tell(f"the run is queued; waiting for a worker{whose} to take it")
    if can_answer and run.record.status == "running":
        return await _chat(engine, run, flags)

    def point_to_a_terminal(event: Event) -> None:
        if isinstance(event, QuestionAsked):
            tell(f"the run {waiting.in_full(event.wait)}")
            tell(waiting.how_to_answer(run.record.label, event.wait))
        elif isinstance(event, ApprovalRequested | InputRequested) and run.options.attended:
            wanted = f"approval to {run.state.approval.summary}" if run.state.approval else "input"
            tell(f"the run waits for {wanted}; attach at a terminal to answer")

    run.listen(point_to_a_terminal)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, run.leave)
    return await _show(run, flags, on_closed=run.leave)


def _can_draw(flags: CliFlags) -> bool:
    return sys.stdout.isatty() and not (flags.as_json or flags.quiet)


async def _chat(engine: Engine, run: Run, flags: CliFlags) -> int:
    from workshop.frontends.terminal.chat import chat

    options = replace(run.options, attended=True)  # for the runs that the operator starts there
    return (await chat(engine, run, options, verbose=flags.verbose)).exit_code or COMPLETED


async def _show(run: Run, flags: CliFlags, on_closed: Callable[[], None]) -> int:
    """Show a run that has no input line, and return the exit status.

    `on_closed` is called when the reader of stdout goes away.
    """
    if _can_draw(flags):
        from workshop.frontends.terminal.watch import watch

        return (await watch(run, verbose=flags.verbose)).exit_code or COMPLETED
    out = Stdout(on_closed)
    writer = JsonLines(out) if flags.as_json else PlainText(out, flags.quiet, flags.verbose)
    if not flags.as_json:
        for call in run.calls_to_resume():
            writer(call)
    run.listen(lambda event: None if out.fault else writer(event))
    end = await run.finish()
    if isinstance(out.fault, BrokenPipeError):
        return COMPLETED  # the reader has all that it wants
    if out.fault:
        raise Failure("internal", f"can't write to stdout: {out.fault.strerror}")
    return end.exit_code or COMPLETED


def _start(named: str | None, args: dict[str, object], flags: CliFlags) -> int:
    async def work(shop: Workshop) -> int:
        agent = named or shop.engine.config.terminal.agent
        launcher = Launcher(shop.engine, flags)
        await launcher.ask_for_a_model_once(agent)
        await launcher.offer_the_sandbox_once(agent)
        start = partial(shop.start, agent, args=args, name=flags.name, input=flags.input)
        return await launcher.launch(start)

    _review_changes(flags)
    return with_workshop(work)


def _refuse_for_old_runs(flags: CliFlags, *names: str) -> None:
    for name in names:
        if getattr(flags, name):
            raise click.UsageError(f"--{name} was fixed when the run started")


def _resume(
    reference: str | None, flags: CliFlags, folder: Path | None = None, *, latest: bool = False
) -> int:
    async def work(shop: Workshop) -> int:
        run = reference or (_latest(shop.engine) if latest else await _pick(shop.engine))
        if run is None:
            raise click.Abort
        if shop.engine.find(run).is_batch:
            from workshop.frontends.cli.batch import resume_batch

            return await resume_batch(shop.engine, Resume(run, folder), flags)
        return await Launcher(shop.engine, flags).launch(partial(shop.resume, run, moved_to=folder))

    _review_changes(flags)
    return with_workshop(work)


def _latest(engine: Engine) -> str:
    for run in engine.runs(workspace=str(engine.config.workspace), with_served=False, limit=1):
        return run.id
    raise WorkshopError(
        "no run of yours has started in this folder; `workshop runs` lists them all"
    )


def _is_at_a_terminal() -> bool:
    return stdin.is_terminal() and sys.stdout.isatty()


async def _pick(engine: Engine) -> str | None:
    if not _is_at_a_terminal():
        raise WorkshopError("name the run to resume; `workshop runs` lists them")
    from workshop.frontends.terminal.pickers import pick_run

    return await pick_run(engine)
