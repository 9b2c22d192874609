"""The command that serves the web panel."""

import asyncio

import click

from workshop.engine import Engine
from workshop.engine.sleepers import keep_waking
from workshop.frontends.cli.console import tell, with_engine


@click.command("serve")
@click.option(
    "--port", metavar="N", type=click.IntRange(0, 65535), default=0, help="By default, a free one."
)
def serve_command(port: int) -> None:
    """Serve the web panel, to this machine only, and wake sleeping runs."""
    from workshop.frontends.panel.server import serve

    def announce(address: str) -> None:
        print(address, flush=True)
        tell("Open that address, and keep it to yourself. Ctrl-C stops the panel; runs go on.")

    async def work(engine: Engine) -> None:
        waking = asyncio.create_task(keep_waking(engine, lambda why: tell(f"warning: {why}")))
        try:
            await serve(engine, port, announce)
        finally:
            waking.cancel()

    with_engine(work)
