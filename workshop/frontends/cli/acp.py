"""The command that puts an agent inside an editor."""

import click

from workshop.config import permission_rules
from workshop.errors import WorkshopError
from workshop.frontends.cli.console import allow_option, model_option, run_loop, sandbox_option
from workshop.launch import Options


@click.command("acp")
@click.argument("agent", default="coder")
@model_option
@allow_option
@sandbox_option
def acp_command(agent: str, model: str | None, allow: tuple[str, ...], sandbox: bool) -> int:
    """Be an editor's agent, by the Agent Client Protocol. AGENT is coder unless given."""
    permission_rules.parse(allow)
    try:
        from workshop.frontends.acp.stdio import serve
    except ModuleNotFoundError as error:
        raise WorkshopError(
            f"`workshop acp` needs the `acp` extra, and {error.name} is missing; install "
            "Workshop again with it, as in: pip install '.[acp]'"
        ) from None
    return run_loop(serve(agent, Options(model=model, allow=allow, sandbox=sandbox)))
