"""The commands for authors: new, check, the manual, and an agent's own --help."""

import json
import posixpath
import re
import shlex
import shutil
import sys
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from workshop.agentfile import Agent, Arg, Catalog
from workshop.agentfile.catalog import BUILTIN, clean_name, create
from workshop.agentfile.hints import DEFINITIONS
from workshop.frontends.cli import console
from workshop.frontends.cli.console import complain, print_table, settings
from workshop.types.errors import COMPLETED, COULD_NOT_START, WorkshopError, did_you_mean
from workshop.util.text import one_line, printable

# These folders stand side by side in a wheel as in a clone, so the links between them hold.
_DOCS, _EXAMPLES = BUILTIN.with_name("docs"), BUILTIN.with_name("agents")
_TIERS = ("start", "guides", "reference")
_WIDEST_PAGE = 110


@click.command("new")
@click.argument("name")
@click.option(
    "--from",
    "original",
    metavar="AGENT",
    shell_complete=console.agents,
    help="Copy this agent: a name or a path.",
)
def new_command(name: str, original: str | None) -> None:
    """Write a new agent into this project."""
    name = clean_name(name)
    config = settings()
    catalog = Catalog(config)
    hidden = [entry for entry in catalog.entries() if entry.name == name]
    create(config, name, catalog.find(original, paths=True).load().source if original else None)

    lines = [f"Wrote {catalog.find(name).file}"]
    lines += [f"In this project it takes the place of {entry.path}" for entry in hidden]
    word = shlex.quote(name)
    lines += ["Edit it, then:", f"  workshop check {word}", f"  workshop run {word}"]
    print(printable("\n".join([*lines, f"Lua definitions for your editor: {DEFINITIONS}"])))


@click.command(
    "check", epilog=f"\b\nLua definitions for your editor:\n{DEFINITIONS}\n{BUILTIN / 'lib'}"
)
@click.argument("agents", metavar="[AGENT]...", nargs=-1, shell_complete=console.agents)
def check_command(agents: tuple[str, ...]) -> int:
    """Find faults in agents without running them.

    Each AGENT is a name or the path of a .md file. With none, all are checked.
    """
    from workshop.agentfile import check
    from workshop.agentfile.check import ModuleCheck

    catalog, status = Catalog(settings()), COMPLETED
    for name in agents or [entry.name for entry in catalog.entries()]:
        try:
            entry = catalog.find(name, paths=True)
        except WorkshopError as error:
            complain(error.in_shell)
            status = COULD_NOT_START
            continue
        faults, warnings = check.examine(entry.load, ModuleCheck(catalog))
        lines = [re.sub(r":\d+: ", r"\g<0>warning: ", warning, count=1) for warning in warnings]
        lines += [str(fault) for fault in faults] or [f"{entry.file}: {_verdict(entry.load())}"]
        print(printable("\n".join(lines)))
        if faults:
            status = COULD_NOT_START
    return status


def _verdict(agent: Agent) -> str:
    has_fence = agent.system and re.search(r"^\s*(```|~~~)", agent.system, re.M)
    return "ok, as a chat: none of its fences runs as top-level ```lua" if has_fence else "ok"


class RunCommand(click.Command):
    """A command whose help ends with the arguments, roles and files of the named agent."""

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


def _files() -> dict[str, Path]:
    """Map the name of each page, and then of each agent, to its file."""
    folders = [*(_DOCS / tier for tier in _TIERS), _DOCS]
    files = {path.stem: path for folder in folders for path in sorted(folder.glob("*.md"))}
    for folder in (_EXAMPLES, BUILTIN):
        files |= {f"{folder.name}/{path.stem}": path for path in sorted(folder.glob("*.md"))}
    return files


def _complete(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(name) for name in _files() if name.startswith(typed)]


@click.command("docs")
@click.argument("page", required=False, shell_complete=_complete)
def docs_command(page: str | None) -> None:
    """List the manual's pages, or print one.

    \b
    workshop docs tutorial          A page
    workshop docs language#tools    One section of it
    workshop docs agents/dice       The file of an example
    """
    files = _files()
    if page is None:
        listed = {name: path for name, path in files.items() if path.parent != BUILTIN}
        print_table([(name, _summary(path)) for name, path in listed.items()])
        return
    link, _, anchor = page.strip().lower().partition("#")
    # A link from any page serves as a name, so the folders that lead to its file are dropped.
    folders = posixpath.normpath(link).removesuffix(".md").split("/")
    name = "/".join(part for part in folders if part not in ("..", "docs", *_TIERS))
    if name not in files:
        advice = did_you_mean(name[:80], files) or "; `workshop docs` lists them"
        raise click.UsageError(f"the manual has no page '{one_line(link)}'{advice}")
    text = files[name].read_text(encoding="utf-8")
    text = _section(text, anchor) if anchor else text
    is_drawn = sys.stdout.isatty() and files[name].is_relative_to(_DOCS)
    print(_drawn(text) if is_drawn else text.rstrip())


def _summary(path: Path) -> str:
    """Return a page's title, or an agent's description."""
    found = re.search(r"^(?:# |description: )(.*)", path.read_text(encoding="utf-8"), re.M)
    return found[1] if found else ""


def _section(text: str, anchor: str) -> str:
    """Cut out the section that a link's anchor names, with those under it."""
    from workshop.views.dialect import line_range, parse

    headings = [node for node in parse(text).children if node.type == "heading"]
    anchors = [_anchor(node.children[0].content) for node in headings]
    if _anchor(anchor) not in anchors:
        known = ", ".join(anchors[1:]) or "none"
        raise click.UsageError(f"that page has no section '{one_line(anchor)}'; it has {known}")
    first, *later = headings[anchors.index(_anchor(anchor)) :]
    end = next((line_range(node)[0] for node in later if node.tag <= first.tag), None)
    return "\n".join(text.split("\n")[line_range(first)[0] : end])


def _anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def _drawn(text: str) -> str:
    from workshop.frontends.terminal.markdown import render
    from workshop.views.dialect import line_range, parse

    # A reply keeps its line breaks on the screen, but a page's are only where its source wraps.
    lines = text.split("\n")
    paragraphs = [line_range(node) for node in parse(text).walk() if node.type == "paragraph"]
    for first, end in reversed(paragraphs):
        lines[first:end] = [" ".join([lines[first], *map(str.strip, lines[first + 1 : end])])]
    return "\n".join(
        render("\n".join(lines), min(shutil.get_terminal_size().columns, _WIDEST_PAGE))
    )
