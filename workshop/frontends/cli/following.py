"""The commands for a run in another process: attach and cancel."""

import click

from workshop.frontends.cli import completing
from workshop.frontends.cli.console import tell, with_host
from workshop.frontends.cli.session import Flags, follow
from workshop.runtime import Host, follower


@click.command("attach")
@click.argument("run", shell_complete=completing.runs)
@click.option("--json", "as_json", is_flag=True, help="Write one JSON event a line.")
@click.option("--quiet", is_flag=True, help="Write only the result, or else the last reply.")
@click.option("--verbose", is_flag=True, help="Show what the agent logs.")
def attach_command(run: str, as_json: bool, quiet: bool, verbose: bool) -> int:
    """Follow a run from its start. Leaving does not stop it."""

    async def work(host: Host) -> int:
        flags = Flags(as_json=as_json, quiet=quiet, verbose=verbose)
        link = follower.Follower(host.journal, host.journal.find(run))
        return await follow(host, link, flags)

    return with_host(work)


@click.command("cancel")
@click.argument("run", shell_complete=completing.runs)
def cancel_command(run: str) -> None:
    """Cancel a run. What it has accepted stays, and it can be resumed."""

    async def work(host: Host) -> None:
        record = await follower.cancel(host.journal, host.journal.find(run))
        ended = "is cancelled" if record.status == "cancelled" else f"had already {record.status}"
        tell(f"run {record.label} {ended}")

    with_host(work)
