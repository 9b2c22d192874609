"""Help for those who write agents: new, check, and an agent's own --help."""

import json
import os
import re
import shlex
import unicodedata
from pathlib import Path

import click

from workshop.agentfile import Agent, Arg, Catalog
from workshop.cli.console import complain, settings
from workshop.errors import COMPLETED, COULD_NOT_START, WorkshopError
from workshop.runtime.hints import DEFINITIONS
from workshop.text import one_line, printable

STARTER = Path(__file__).with_name("starter.md")

_NAME = re.compile(r"\w(?:[\w .-]{0,62}\w)?")
_NAME_LINE = re.compile(r"\A(\s*---.*\n(?:(?!\s*---).*\n)*?name:[ \t]+)[^\s|>].*(?=\n\S)")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for taken in os.listdir(path.parent):
            if _folded(taken) == _folded(path.name):
                raise WorkshopError(f"{path.with_name(taken)} exists already; pick another name")
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise WorkshopError(f"can't write {path}: {error.strerror}") from None


@click.command("new")
@click.argument("name")
@click.option("--from", "original", metavar="AGENT", help="Copy this agent: a name or a path.")
def new_command(name: str, original: str | None) -> None:
    """Write a new agent into this project."""
    name = unicodedata.normalize("NFC", re.sub(r"(?i)\.md$", "", name.strip()))
    if not _NAME.fullmatch(name) or name.lower() == "readme":
        raise WorkshopError(
            f"'{one_line(name)}' can't name an agent; use up to 64 letters, digits, - or _, "
            "as in my-helper (README is never an agent)"
        )
    config = settings()
    catalog = Catalog(config)
    text = (
        catalog.find(original, paths=True).load().source if original else STARTER.read_text("utf-8")
    )
    hidden = [entry for entry in catalog.entries() if entry.name == name]
    _create(config.project_agents / f"{name}.md", _NAME_LINE.sub(lambda m: m[1] + name, text))

    lines = [f"Wrote {catalog.find(name).file}"]
    lines += [f"In this project it takes the place of {entry.path}" for entry in hidden]
    word = shlex.quote(name)
    lines += ["Edit it, then:", f"  workshop check {word}", f"  workshop run {word}"]
    print(printable("\n".join([*lines, f"Lua definitions for your editor: {DEFINITIONS}"])))


@click.command("check", epilog=f"\b\nLua definitions for your editor:\n{DEFINITIONS}")
@click.argument("agents", metavar="[AGENT]...", nargs=-1)
def check_command(agents: tuple[str, ...]) -> int:
    """Find faults in agents without running them.

    Each AGENT is a name or the path of a .md file. With none, all are checked.
    """
    from workshop.runtime import check

    catalog, status = Catalog(settings()), COMPLETED
    for name in agents or [entry.name for entry in catalog.entries()]:
        try:
            entry = catalog.find(name, paths=True)
        except WorkshopError as error:
            complain(str(error))
            status = COULD_NOT_START
            continue
        faults, warnings = check.examine(entry.load)
        lines = [re.sub(r":\d+: ", r"\g<0>warning: ", warning, count=1) for warning in warnings]
        lines += [str(fault) for fault in faults] or [f"{entry.file}: ok"]
        print(printable("\n".join(lines)))
        status = COULD_NOT_START if faults else status
    return status


class RunCommand(click.Command):
    """Its help ends with what the named agent takes."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)  # click shows the help before it keeps any argument
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name = self.make_parser(ctx).parse_args(list(ctx.meta.get("words", ())))[0].get("agent")
        if isinstance(name, str):
            _describe(Catalog(settings()).find(name, paths=True).load(), formatter)


def _about(arg: Arg) -> str:
    need = "optional" if arg.optional else "required"
    if arg.default is not None:
        need = f"default: {json.dumps(arg.default, ensure_ascii=False)}"
    return f"{arg.description} [{need}]"


def _describe(agent: Agent, formatter: click.HelpFormatter) -> None:
    args, files = agent.args or {}, {"input": agent.input, "output": agent.output}
    rows = [(f"--arg {name}={arg.type.upper()}", _about(arg)) for name, arg in args.items()]
    for label, role in agent.roles.items():
        needs = [*role.keywords, *([f"{role.min_context:,} tokens"] if role.min_context else [])]
        about = f"{role.description} [{', '.join(needs)}]" if needs else role.description
        rows.append((f"--role {label}=MODEL", about))
    rows += [(f"--{flag} FILE", file.description) for flag, file in files.items() if file]
    with formatter.section(printable(f"{agent.stem} ({agent.file})")):
        formatter.write_text(printable(agent.description) or "It has no description.")
        if rows:
            formatter.write_paragraph()
            formatter.write_dl([(flag, printable(about).strip()) for flag, about in rows])
