"""`workshop login` and `logout`."""

import sys

import click

from workshop.config.keys import LONGEST_KEY
from workshop.engine import Engine
from workshop.errors import WorkshopError
from workshop.frontends.cli import mcp_login
from workshop.frontends.cli.console import print_table, tell, with_engine
from workshop.text import decode


@click.command("login", context_settings={"allow_extra_args": True})
@click.argument("provider", required=False)
@click.pass_context
def login_command(context: click.Context, provider: str | None) -> None:
    """Store a provider's key, or sign in to an MCP server.

    A key is read from a hidden prompt or stdin.
    Without PROVIDER, list the providers and where their keys come from.
    """
    if context.args:  # Click's own message would repeat the key.
        raise WorkshopError("give the key at the prompt or on stdin, where no history keeps it")

    async def work(engine: Engine) -> None:
        logins = engine.providers.logins
        if provider is None:
            print_table([("PROVIDER", "KEY"), *logins.sources().items()])
            tell("to store a key: workshop login PROVIDER")
        elif server := mcp_login.server_named(engine, provider):
            await mcp_login.sign_in(engine, server)
        else:
            label = logins.find(provider).label
            tell(logins.add(provider, await _read_key(label)))

    with_engine(work)


@click.command("logout")
@click.argument("provider")
def logout_command(provider: str) -> None:
    """Remove a provider's stored key, or an MCP server's tokens."""

    async def work(engine: Engine) -> None:
        if server := mcp_login.server_named(engine, provider):
            await mcp_login.sign_out(engine, server)
        else:
            tell(engine.providers.logins.remove(provider))

    with_engine(work)


async def _read_key(label: str) -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        from workshop.frontends.terminal.line_input import read_key

        return await read_key(label)
    return decode(sys.stdin.buffer.read(4 * LONGEST_KEY))[0]
