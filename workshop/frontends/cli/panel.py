"""The command that serves the web panel."""

import click

from workshop.engine import Engine
from workshop.frontends.cli.console import tell, with_engine


@click.command("serve")
@click.option(
    "--port", metavar="N", type=click.IntRange(0, 65535), default=0, help="By default, a free one."
)
def serve_command(port: int) -> None:
    """Serve the web panel, to this machine only."""
    from workshop.frontends.panel.server import serve

    def announce(address: str) -> None:
        print(address, flush=True)
        tell("Open that address, and keep it to yourself. Ctrl-C stops the panel; runs go on.")

    async def work(engine: Engine) -> None:
        await serve(engine, port, announce)

    with_engine(work)
