"""`workshop replay`."""

from pathlib import Path

import click

from workshop.frontends.cli import completing
from workshop.frontends.cli.console import with_host
from workshop.journal.recording import Recording
from workshop.runtime import Host, prepare
from workshop.runtime.replay import replay
from workshop.text import counted


@click.command("replay")
@click.argument("source", metavar="RUN|FILE", shell_complete=completing.runs_or_files)
@click.option(
    "--agent",
    metavar="AGENT",
    shell_complete=completing.agents,
    help="Run this agent as it is today.",
)
def replay_command(source: str, agent: str | None) -> None:
    """Check an agent against a recorded run, with no model and no side effect."""

    async def work(host: Host) -> None:
        if Path(source).is_file() or source.lower().endswith(".jsonl"):
            recording = Recording.read(Path(source))
        else:
            recording = Recording.of(host.journal, host.journal.find(source))
        today = prepare.load(host.catalog.find(agent, paths=True)) if agent else None
        count = await replay(recording, today, host.config.limits.lua_heap_bytes)
        print(f"Same as recorded: {counted(count, 'request')} and the result.")

    with_host(work)
