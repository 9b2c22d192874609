"""`workshop replay`."""

import click

from workshop.frontends.cli import completing
from workshop.frontends.cli.console import with_workshop
from workshop.text import counted


@click.command("replay")
@click.argument("source", metavar="RUN|FILE", shell_complete=completing.runs_or_files)
@click.option(
    "--agent",
    metavar="AGENT",
    shell_complete=completing.agents,
    help="Run this agent as it is today.",
)
@click.option("--loose", is_flag=True, help="Let the wording of prompts differ.")
def replay_command(source: str, agent: str | None, loose: bool) -> None:
    """Check an agent against a recorded run, with no model and no side effect."""

    count = with_workshop(lambda shop: shop.replay(source, agent=agent, loose=loose))
    print(f"Same as recorded: {counted(count, 'request')} and the result.")
