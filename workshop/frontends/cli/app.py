"""The table of commands, and the one place where errors become exit statuses."""

import importlib
import io
import shlex
import sys

import click

from workshop.errors import CANCELLED, COMPLETED, FAILED, WorkshopError, did_you_mean
from workshop.frontends.cli.console import complain

# A command's module is imported only when it is run.
COMMANDS = {
    "run": "running",
    "resume": "running",
    "answer": "running",
    "fork": "running",
    "attach": "following",
    "cancel": "following",
    "replay": "replaying",
    "runs": "reading",
    "show": "reading",
    "export": "reading",
    "forget": "reading",
    "agents": "listing",
    "models": "listing",
    "tools": "listing",
    "trust": "listing",
    "new": "authoring",
    "check": "authoring",
    "get": "sharing",
    "update": "sharing",
    "remove": "sharing",
    "serve": "panel",
    "mcp": "mcp",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"workshop.frontends.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"there is no command '{args[0]}'{_advice(args[0])}")
        return super().resolve_command(ctx, args)


def _advice(word: str) -> str:
    from workshop.frontends.cli.completing import agent_names

    if word in agent_names() or word.lower().endswith(".md"):
        return f"; to run that agent: workshop run {shlex.quote(word)}"
    return did_you_mean(word, [*COMMANDS, "--help"]) or "; to ask something: workshop run chat TEXT"


@click.group(
    cls=Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option("-m", "--model", metavar="MODEL", help="The model, as provider/model[:effort].")
@click.option("-c", "--continue", "again", is_flag=True, help="Continue this folder's latest run.")
@click.version_option(package_name="workshop", message="workshop %(version)s")
@click.pass_context
def workshop(context: click.Context, model: str | None, again: bool) -> int | None:
    """Agents in one Markdown file, scripted in Lua. With no command, chat."""
    if context.invoked_subcommand is None:
        from workshop.frontends.cli.running import chat

        return chat(model, again)
    if model or again:
        context.fail(f"put options after the command: workshop {context.invoked_subcommand} ...")
    return None


def run_command_line() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        code = workshop.main(prog_name="workshop", standalone_mode=False)
        if sys.stdout and not code:  # output that was lost is no success
            sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except WorkshopError as error:
        complain(str(error))
        return error.exit_code
    except (KeyboardInterrupt, click.Abort):
        return CANCELLED
    except (SystemExit, BrokenPipeError):  # a completion has ended, or a pipe's reader has gone
        return COMPLETED
    except OSError as error:  # such as a full disk behind stdout
        complain(f"{error.filename or 'the command failed'}: {error.strerror or error}")
        return FAILED
    return code if isinstance(code, int) else COMPLETED
