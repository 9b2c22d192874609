"""The command that serves agents to editors and other assistants."""

import click

from workshop.engine import Engine
from workshop.frontends.cli.console import tell, with_engine
from workshop.launch import Options


@click.command("mcp")
@click.option("-m", "--model", metavar="MODEL", help="The model, as provider/model[:effort].")
@click.option("--allow", metavar="TOOL|all", multiple=True, help="Approve a tool in advance.")
def mcp_command(model: str | None, allow: tuple[str, ...]) -> None:
    """Offer the agents as MCP tools, over stdin and stdout."""

    async def work(engine: Engine) -> None:
        from workshop.frontends.mcp.server import AgentServer

        if model:
            engine.providers.resolve(model)
        await AgentServer(engine, Options(model=model, allow=allow), tell).serve()

    with_engine(work)
