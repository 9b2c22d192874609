"""The commands that serve agents: to a browser, an editor, an MCP client or a queue."""

import asyncio

import click

from workshop.config import permission_rules
from workshop.engine import Engine
from workshop.engine.service import StopSignals, keep_waking
from workshop.frontends.cli.console import (
    allow_option,
    model_option,
    run_loop,
    sandbox_option,
    tell,
    with_engine,
)
from workshop.frontends.intake import Offered
from workshop.types.errors import COMPLETED, FAILED, WorkshopError
from workshop.types.options import Options
from workshop.util.text import counted


@click.command("acp")
@click.argument("agent", default="coder")
@model_option
@allow_option
@sandbox_option
def acp_command(agent: str, model: str | None, allow: tuple[str, ...], sandbox: bool) -> int:
    """Be an editor's agent, by the Agent Client Protocol. AGENT is coder unless given."""
    permission_rules.parse(allow)
    try:
        from workshop.frontends.acp.server import serve
    except ModuleNotFoundError as error:
        raise WorkshopError(
            f"`workshop acp` needs the `acp` extra, and {error.name} is missing; install "
            "Workshop again with it: see `workshop docs install`"
        ) from None
    return run_loop(serve(agent, Options(model=model, allow=allow, sandbox=sandbox)))


@click.command("mcp")
@model_option
@click.option("--allow", metavar="TOOL|all", multiple=True, help="Approve a tool in advance.")
@click.option("--agent", "agents", metavar="NAME", multiple=True, help="Offer only this agent.")
def mcp_command(model: str | None, allow: tuple[str, ...], agents: tuple[str, ...]) -> None:
    """Offer the agents as MCP tools, over stdin and stdout."""
    permission_rules.parse(allow)

    async def work(engine: Engine) -> None:
        from workshop.frontends.mcp import AgentServer

        if model:
            engine.providers.resolve(model)
        options = Options(model=model, allow=allow)
        await AgentServer(engine, Offered(engine, agents), options, tell).serve()

    with_engine(work)


@click.command("serve")
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    default=0,
    help="By default, the folder's usual one.",
)
@click.option(
    "--host",
    metavar="ADDRESS",
    help="Listen there, not on 127.0.0.1. It needs WORKSHOP_API_KEY or WORKSHOP_TOKEN.",
)
@click.option("--agent", "agents", metavar="NAME", multiple=True, help="Offer only these agents.")
def serve_command(port: int, host: str | None, agents: tuple[str, ...]) -> None:
    """Serve the web panel and an OpenAI endpoint, and wake sleeping runs."""
    from workshop.frontends.panel.guard import Keys
    from workshop.frontends.panel.server import serve

    def announce(origin: str, keys: Keys) -> None:
        print(f"{origin}/{keys.token}/", flush=True)
        tell("Open that address, and keep it private. After Ctrl-C, the panel's runs continue.")
        tell(f"For OpenAI clients, the base URL is {origin}/v1 and this key opens nothing else:")
        tell(f"WORKSHOP_API_KEY={keys.api_key}")

    async def work(engine: Engine) -> None:
        offered = Offered(engine, agents)
        await serve(engine, offered, host, port, announce, lambda why: tell(f"warning: {why}"))

    with_engine(work)


@click.command("worker")
@click.option(
    "--jobs", type=click.IntRange(1, 1000), default=8, metavar="N", help="Runs at once (8)."
)
@allow_option
@sandbox_option
@click.option("--park", is_flag=True, help="Let other calls wait for anyone's `workshop answer`.")
def worker_command(jobs: int, allow: tuple[str, ...], sandbox: bool, park: bool) -> int:
    """Take this project's queued runs, in this folder and with these permissions."""
    permission_rules.parse(allow)

    async def work(engine: Engine) -> int:
        StopSignals(engine, tell)
        if engine.is_shared:
            from workshop.engine.worker import Worker  # It needs the `postgres` extra.

            engine.runs(limit=1)  # A wrong address is an error now, and not something to wait for.
            name, folder = engine.config.name, engine.config.workspace
            tell(f"taking queued runs of the project '{name}' in {folder}, {jobs} at a time")
            await Worker(engine, Options(allow=allow, sandbox=sandbox, park=park), tell).work(jobs)
        else:
            tell("there is no queue without [journal] url, so this worker only wakes sleeping runs")
            waking = asyncio.ensure_future(keep_waking(engine, tell))
            engine.on_interrupt.append(lambda _: waking.cancel())
            await asyncio.wait([waking])
        return COMPLETED

    return with_engine(work)


@click.command("copy-journal")
def copy_journal_command() -> int:
    """Copy this machine's runs and stores to the database of [journal] url."""
    from workshop.engine.maintenance import copy_journal

    async def work(engine: Engine) -> int:
        copied = copy_journal(engine.home)
        for reason in copied.left_out:
            tell(f"not copied: {reason}")
        tell(f"copied {counted(copied.runs, 'run')} and {counted(copied.files, 'store file')}")
        return FAILED if copied.left_out else COMPLETED

    return with_engine(work)
