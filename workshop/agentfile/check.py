"""Finds what is wrong with an agent file without running it.

Lua is read as tokens, not parsed. Where tokens leave any doubt, nothing is reported.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec import Struct

from workshop.agentfile import (
    Agent,
    AgentFileError,
    Block,
    Fault,
    Section,
    hints,
    modules,
    parse,
    programs,
)
from workshop.agentfile.faults import MOST_FAULTS
from workshop.agentfile.lua_names import Code, Use, names_in
from workshop.lua import syntax_error
from workshop.text import one_line
from workshop.tools.base import WEB_IDS

_LISTS = ("list_from_section", "prompt.list")
_WORKERS = ("fanout", "tasks.fanout", "tasks.spawn")
_TAKE_A_TARGET = ("jump", "call", "require", *_LISTS, *_WORKERS)
_TAKE_A_TOOL = ("tools.add", "tools.always", "tools.call", "tools.offer", "tools.always_offer")
_PLUGINS = ("web/", "user-input/", "promptforge/")


def faults(agent_bytes: bytes, file: str) -> list[Fault]:
    return examine(lambda: parse(agent_bytes, file))[0]


def examine(load: Callable[[], Agent]) -> tuple[list[Fault], list[str]]:
    """The faults of an agent in the order of their lines, and its warnings."""
    found: list[Fault] = []
    try:
        agent = load()
    except AgentFileError as error:
        if not error.partial:
            return error.faults, []
        agent, found = error.partial, error.faults
    faulty = {fault.line for fault in found}
    found += [gap for gap in islice(_gaps(agent), MOST_FAULTS + 1) if gap.line not in faulty]
    found += programs.syntax_faults(agent)
    script = _Script(agent)
    found += script.faults()
    if not found and (advice := _why_nothing_runs(agent)):
        found.append(Fault(agent.file, agent.root.line, f"there is nothing to run; {advice}"))
    ordered = sorted(dict.fromkeys(found), key=lambda fault: fault.line)
    warnings = map(str, islice(script.warnings(), MOST_FAULTS))
    return ordered[: MOST_FAULTS + 1], [*agent.warnings, *warnings]


def _why_nothing_runs(agent: Agent) -> str | None:
    if agent.system is not None:
        is_blank = not (agent.system or agent.offered or agent.model)
        return "write a system message, or a ```lua block" if is_blank else None
    walked = (agent.root, *agent.root.children)
    if any(block.code.strip() for section in walked for block in section.blocks):
        return None
    if any(section.blocks for section in programs.sections(agent.root) if section.level > 2):
        return "a ### section runs only when a block of its parent names it, as with jump"
    return "add a ```lua block, or remove `promptforge` to make the text a system message"


def _line_of(word: str, agent: Agent) -> int:
    found = re.search(rf"^(?!description:).*(?<![\w-]){word}(?![\w-])", agent.source, re.M)
    return agent.source.count("\n", 0, found.start()) + 1 if found else 1


def _alias_line(alias: str, agent: Agent) -> int:
    return _line_of(rf"{re.escape(alias)}['\"]? *:(?= )", agent)


def _gaps(agent: Agent) -> Iterator[Fault]:
    for gap in programs.bind_tools(agent)[2]:
        _, kind, subject, *_ = gap.split()
        if kind == "tool":
            yield Fault(agent.file, _alias_line(subject.strip("'"), agent), gap)
        else:
            yield Fault(agent.file, _line_of(re.escape(subject), agent), gap)


def _heading(section: Section) -> str:
    return f"{'#' * section.level} {section.name}"


def _tidy(target: str) -> str:
    return re.sub(r"^(#+)\s+", r"\1 ", target.strip())


def _by_heading(sections: Iterable[Section]) -> dict[str, list[Section]]:
    found: dict[str, list[Section]] = {}
    for section in sections:
        found.setdefault(_heading(section), []).append(section)
    return found


class _Visible(Struct, frozen=True):
    """The sections that a block can name. Siblings share a group, so none has a list of its own."""

    groups: list[dict[str, list[Section]]]
    own: Section | None = None

    def named(self, heading: str) -> list[Section]:
        return [it for group in self.groups for it in group.get(heading, ()) if it is not self.own]

    def headings(self) -> list[str]:
        own = self.own and _heading(self.own)
        return [heading for group in self.groups for heading in group if heading != own]


class _Script:
    """All the Lua of one file. A global that any block assigns is the author's in every block."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.code = {block.line: names_in(block) for block in programs.blocks(agent)}
        self.sections = list(programs.sections(agent.root))[1:]
        self.everything = _Visible([_by_heading(self.sections)])
        self.members = {name for code in self.code.values() for name in code.members}
        self.own = {name for code in self.code.values() for name in code.globals}
        self.own |= {*agent.tools, *agent.roles}
        uses = [use for code in self.code.values() for use in code.uses]
        self.required = {
            use.literal and _tidy(use.literal) for use in uses if use.path == "require"
        }
        # A name that also stands alone may be tested first, as in `if os then os.exit() end`.
        self.bare = {use.name for use in uses if not (use.is_called or use.is_indexed)}
        self.makes_globals = any(
            {"_G", "_ENV"} & {*code.locals, *code.globals, *(use.name for use in code.uses)}
            for code in self.code.values()
        )

    def _blocks(self) -> Iterator[tuple[Block, _Visible]]:
        root = self.agent.root
        if self.agent.shared:
            yield self.agent.shared, self.everything
        top = _Visible([_by_heading(root.children)])
        yield from ((block, top) for block in root.blocks)
        for parent in (root, *self.sections):
            siblings = _by_heading(parent.children)
            for section in parent.children:
                visible = _Visible([siblings, _by_heading(section.children)], section)
                # A required section sees what its user sees.
                is_lent = bool({None, _heading(section)} & self.required)
                for block in section.blocks:
                    yield block, self.everything if is_lent else visible

    def faults(self) -> Iterator[Fault]:
        count = 0
        for block, visible in self._blocks():
            code = self.code[block.line]
            for use in [] if syntax_error(block.code, block.line) else code.uses:
                if message := self._fault(use, code, visible):
                    yield Fault(self.agent.file, use.line, message)
                    if (count := count + 1) > MOST_FAULTS:
                        return

    def _fault(self, use: Use, code: Code, visible: _Visible) -> str | None:
        api = hints.api()
        if use.name in code.locals or use.name in self.own:
            is_list = use.name in code.locals and code.holds_messages.get(use.name)
            return self._member_fault(use, "Messages", ":") if is_list and use.is_called else None
        if use.name not in api[""]:
            return None if self.makes_globals else self._global_fault(use, code)
        if use.name == "input" and use.joint:
            if all(it.ref != programs.USER_INPUT for it in self.agent.capabilities):
                return "input needs `plugins: [user-input]` in the frontmatter; or use user_input()"
        elif use.name == "args" and use.joint == "." and not use.is_called:
            return f"args is the input as text; a declared argument is argv.{use.member}"
        elif use.path == "tools.allow_tasks":
            return "tools.allow_tasks is not supported; offer a tool that calls agents.run"
        elif use.path == "require" and use.literal and modules.is_module_name(use.literal):
            return None
        elif use.path in _TAKE_A_TARGET and use.literal is not None:
            return self._target_fault(use.path, _tidy(use.literal), visible)
        return self._member_fault(use, use.name, ".") if use.name in api else None

    def _global_fault(self, use: Use, code: Code) -> str | None:
        if use.name in self.bare or use.name == "self":
            return None
        if any(use.name in other.locals for other in self.code.values()):
            return f"'{use.name}' is local to another block; make it a global, or keep it in var"
        hint = hints.for_global(use.name, sorted({*self.own, *code.locals}))
        return f"'{use.name}' is not defined{hint or '; define it, or see docs/language.md'}"

    def _member_fault(self, use: Use, owner: str, joint: str) -> str | None:
        known = hints.api()[owner]
        if not use.member:
            return None
        if use.member in known:
            return None if use.joint == joint else f"write {use.name}{joint}{use.member}"
        hint = hints.nearest(use.member, known, use.name + joint)
        if use.member in self.members or not (hint or use.is_called or owner == "sys"):
            return None
        return f"there is no {use.path}{hint or f'; {use.name} has ' + ', '.join(known)}"

    def _target_fault(self, function: str, target: str, visible: _Visible) -> str | None:
        shown = one_line(target)
        lists = [bool(it.items) for it in visible.named(target)]
        if function in _LISTS and lists and not any(lists):
            return f"'{shown}' is not a list section; give it only lines such as '- item'"
        if function in _WORKERS and lists and all(lists):
            return f"'{shown}' is a list, so it can't run; name a section that has a lua block"
        if lists:
            return None
        if self.everything.named(target):
            hint = "; a section can name only its siblings and its own children, and not itself"
        else:
            by_name = {it.partition(" ")[2].lower(): it for it in visible.headings()}
            close = hints.closest(target.lstrip("# "), by_name)
            listed = one_line(", ".join(f"'{it}'" for it in by_name.values()), 200)
            hint = f"; from here you can reach {listed or 'no other section'}"
            hint = f"; did you mean '{by_name[close]}'?" if close else hint
        return f"section '{shown}' not found{hint}"

    def warnings(self) -> Iterator[Fault]:
        agent = self.agent
        bound, _, gaps = programs.bind_tools(agent)
        for alias, path in agent.tools.items():
            if alias not in bound and not gaps:
                message = f"there is no tool {path}, so '{alias}' is unbound; check its last part"
                yield Fault(agent.file, _alias_line(alias, agent), message)
        for code in self.code.values():
            for use in code.uses:
                if use.name not in code.locals and (doubt := self._doubt(use)):
                    yield Fault(agent.file, use.line, doubt)

    def _doubt(self, use: Use) -> str | None:
        """No fault, since a Python tool may have the name, and `call` may bring another argv."""
        tools, args = self.agent.tools, self.agent.args or {}
        if use.name == "argv" and use.member not in args and use.member not in self.members:
            hint = hints.nearest(use.member, args, "argv.")
            return hint and f"{use.path} is not declared{hint}"
        if use.path in _TAKE_A_TOOL and use.literal and use.literal not in (*tools, *WEB_IDS):
            if use.literal.startswith(_PLUGINS):
                hint = hints.nearest(use.literal, WEB_IDS) or "; there are web/fetch and web/search"
                return f"there is no tool '{one_line(use.literal)}'{hint}"
            hint = hints.nearest(use.literal, tools)
            return hint and f"'{one_line(use.literal)}' is not an alias{hint}"
        return None
