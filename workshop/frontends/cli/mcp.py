"""The command that serves agents to editors and other assistants."""

import click

from workshop.frontends.cli.console import tell, with_host
from workshop.runtime import Host
from workshop.runtime.launch import Options


@click.command("mcp")
@click.option("-m", "--model", metavar="MODEL", help="The model, as provider/model[:effort].")
@click.option("--allow", metavar="TOOL|all", multiple=True, help="Approve a tool in advance.")
def mcp_command(model: str | None, allow: tuple[str, ...]) -> None:
    """Offer the agents as MCP tools, over stdin and stdout."""

    async def work(host: Host) -> None:
        from workshop.frontends.mcp.server import AgentServer

        if model:
            host.providers.resolve(model)
        await AgentServer(host, Options(model=model, allow=allow), tell).serve()

    with_host(work)
