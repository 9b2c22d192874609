"""The command that serves agents to editors and other assistants."""

import click

from workshop.config import permission_rules
from workshop.engine import Engine
from workshop.frontends.cli.console import model_option, tell, with_engine
from workshop.frontends.offered import Offered
from workshop.launch import Options


@click.command("mcp")
@model_option
@click.option("--allow", metavar="TOOL|all", multiple=True, help="Approve a tool in advance.")
@click.option("--agent", "agents", metavar="NAME", multiple=True, help="Offer only this agent.")
def mcp_command(model: str | None, allow: tuple[str, ...], agents: tuple[str, ...]) -> None:
    """Offer the agents as MCP tools, over stdin and stdout."""
    permission_rules.parse(allow)

    async def work(engine: Engine) -> None:
        from workshop.frontends.mcp.server import AgentServer

        if model:
            engine.providers.resolve(model)
        options = Options(model=model, allow=allow)
        await AgentServer(engine, Offered(engine, agents), options, tell).serve()

    with_engine(work)
