"""What `workshop login` and `logout` do when they are given an MCP server's name."""

from workshop.engine import Engine
from workshop.errors import WorkshopError
from workshop.frontends.cli.console import tell
from workshop.reports.phrases import sign_in_notice

_PREFIX = "mcp."


def server_named(engine: Engine, typed: str) -> str | None:
    """Return the MCP server that `typed` names, if any.

    A provider of the same name wins, and `mcp.NAME` always means the server.
    """
    name, config = typed.strip(), engine.config
    if name.lower() in engine.providers.logins.sources():
        return None
    if name.startswith(_PREFIX):
        return engine.servers.named(name.removeprefix(_PREFIX))
    is_server = name.lower() in map(str.lower, (*config.mcp, *config.held_servers))
    return engine.servers.named(name) if is_server else None


async def sign_in(engine: Engine, server: str) -> None:
    def show(address: str) -> None:
        tell(sign_in_notice(server, address))

    await engine.servers.sign_in(server, show)
    status = await engine.servers.restart(server)
    if status.state != "ready":
        raise WorkshopError(f"you are signed in, but {status.detail or 'the server refuses you'}")
    tell(f"Signed in to {server}, which has {status.detail}")


async def sign_out(engine: Engine, server: str) -> None:
    had_tokens = await engine.servers.sign_out(server)
    tell(f"Signed out of {server}" if had_tokens else f"{server} was not signed in")
