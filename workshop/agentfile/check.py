"""Finds what is wrong with an agent file or a module without running it.

Lua is read as tokens, not parsed. Where tokens leave any doubt, nothing is reported.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from msgspec import Struct

from workshop.agentfile import (
    Agent,
    AgentEntry,
    AgentFileError,
    Block,
    Catalog,
    Fault,
    Section,
    hints,
    modules,
    parse,
    programs,
)
from workshop.agentfile.agent import MOST_FAULTS
from workshop.agentfile.hints import code_fault
from workshop.agentfile.lua_names import BlockNames, Use, names_in
from workshop.agentfile.modules import is_module_name
from workshop.lua import syntax_error
from workshop.tools.base import WEB_IDS
from workshop.types.errors import WorkshopError
from workshop.util.text import one_line

_OWNER = r"(?:\b(?!table\.(?:insert|concat)\b)(\w++)|[)\]])"  # what comes before a method's name
_STANDARD_TABLES = ("string", "table", "math", "utf8")

_ONLY_IN_BLOCKS = ("var", "args", "argv", "item", "prose", "sys")

_LISTS = ("list_from_section", "prompt.list")
_WORKERS = ("fanout", "tasks.fanout", "tasks.spawn")
_TAKE_A_TARGET = ("jump", "call", "require", *_LISTS, *_WORKERS)
_TAKE_A_TOOL = ("tools.add", "tools.always", "tools.call", "tools.offer", "tools.always_offer")
_PLUGINS = ("web/", "user-input/", "promptforge/")


class NameCheck:
    """Judges the names in blocks that share their globals. `own` are those that the host adds.

    With a `catalog`, the agents that they run must be in it.
    """

    def __init__(
        self,
        blocks: Iterable[BlockNames],
        agent: Agent | None,
        own: Iterable[str] = (),
        is_module: bool = False,
        catalog: Catalog | None = None,
    ) -> None:
        self.blocks, self.agent, self.catalog = list(blocks), agent, catalog
        self.text = "\n".join(code.masked for code in self.blocks)
        self.members = {name for code in self.blocks for name in code.members}
        self.own = {*own, *(name for code in self.blocks for name in code.globals)}
        self.has_input = not agent or programs.has_input_plugin(agent)
        uses = [use for code in self.blocks for use in code.uses]
        # A name that also stands alone may be tested first, as in `if os then os.exit() end`.
        self.bare = {use.name for use in uses if not (use.is_called or use.is_indexed)}
        required = {use.literal for use in uses if use.path == "require"}
        # A value from another file may have any method.
        self.is_self_contained = not is_module and required <= {*hints.MODULES}
        self.has_modules = bool(required)
        self.makes_globals = any(
            {"_G", "_ENV"} & {*code.locals, *code.globals, *(use.name for use in code.uses)}
            for code in self.blocks
        )

    def is_the_authors(self, use: Use, code: BlockNames) -> bool:
        return use.name in code.locals or use.name in self.own

    def fault(self, use: Use, code: BlockNames) -> str | None:
        api = hints.api()
        if self.is_the_authors(use, code):
            is_list = use.name in code.locals and code.holds_messages.get(use.name)
            if is_list and use.is_called:
                return self._member_fault(use, api["Messages"], ":")
            return None
        if use.name not in api[""]:
            return None if self.makes_globals else self._global_fault(use, code)
        if use.name == "input" and use.joint and not self.has_input:
            return "input needs `plugins: [user-input]` in the frontmatter; or use user_input()"
        if use.path == "args.length":
            return f"there is no args.length; {hints.METHODS['length']}"
        if use.name == "args" and use.joint == "." and not use.is_called:
            return f"args is the input as text; a declared argument is argv.{use.member}"
        if use.path == "tools.allow_tasks":
            return "tools.allow_tasks is not supported; offer a tool that calls agents.run"
        if use.path == "agents.run" and use.literal:
            return self._agent_fault(use.literal)
        return self._member_fault(use, api[use.name], ".") if use.name in api else None

    def _agent_fault(self, name: str) -> str | None:
        is_own = self.agent and self.agent.stem == name  # Its file may not be saved yet.
        try:
            if self.catalog and not is_own:
                self.catalog.find(name)
        except WorkshopError as error:
            return str(error)
        return None

    def habits(self, certain: bool) -> list[tuple[int, str]]:
        """List the line and advice of each habit that is certainly, or else likely, a mistake."""
        return [habit for habit, is_certain in self._habits.items() if is_certain == certain]

    @cached_property
    def _habits(self) -> dict[tuple[int, str], bool]:
        blocks = [code for code in self.blocks if not syntax_error(code.source, code.line)]
        found: dict[tuple[int, str], bool] = {}
        for line, trap in hints.traps_in(blocks, self.text):
            found.setdefault((line, trap.advice), trap.is_certain)
        # `fault` has a better word for a call whose owner is not defined at all.
        undefined = {
            use.name for code in blocks for use in code.uses if not self.is_the_authors(use, code)
        } - {*hints.api()[""]}
        advice = hints.METHODS | hints.NOT_MEMBERS
        # The methods of text are left out, since right programs are full of them.
        foreign = "|".join(advice.keys() - {*hints.STRING_METHODS})
        call = rf'{_OWNER}(\.(?:{"|".join(advice)})|:(?:{foreign})) *+[({{"]'
        for line, match in hints.matches(call, blocks):
            owner, member = match[1] or "", match[2]
            if owner not in undefined and self._lacks_method(owner, member):
                found[line, f"there is no {owner}{member}; {advice[member[1:]]}"] = True
        return found

    def _lacks_method(self, owner: str, member: str) -> bool:
        if member[1:] in self.members:
            return False
        if owner in _STANDARD_TABLES:
            return member[1:] in hints.METHODS
        api_tables = "|".join([*_STANDARD_TABLES, *hints.api().keys() & hints.api()[""]])
        if owner and re.fullmatch(api_tables, owner):
            return False  # `fault` judges the members of these.
        alias = rf"\bNAME\b[\w, ]*=[\w, ]*\b(?:require|(?:{api_tables})\b(?![.:(]))"
        gains_methods = r"\] *= *function\b"
        if (owner and hints.has(alias, owner, self.text)) or hints.has(
            gains_methods, "", self.text
        ):
            return False
        is_shared = member == ":append" or (
            self.has_modules and member in (".split", ".trim", ".format", ".parse")
        )
        if self.is_self_contained and not is_shared:
            return True
        is_literal = bool(owner) and hints.has(hints.IS_LITERAL, owner, self.text)
        return is_literal and not hints.has(r"\b(?:setmetatable|messages\.new)\b", "", self.text)

    def _global_fault(self, use: Use, code: BlockNames) -> str | None:
        if use.name in hints.CONSTANTS:
            return f"'{use.name}' is not defined; {hints.CONSTANTS[use.name]}"
        if use.name in self.bare or use.name == "self":
            return None
        if any(use.name in other.locals for other in self.blocks):
            return f"'{use.name}' is local to another block; make it a global, or keep it in var"
        hint = hints.for_global(use.name, sorted({*self.own, *code.locals}))
        advice = hint or "; define it, or see `workshop docs language`"
        return f"'{use.name}' is not defined{advice}"

    def _member_fault(self, use: Use, known: list[str], joint: str) -> str | None:
        if not use.member:
            return None
        if use.member in known:
            return None if use.joint == joint else f"write {use.name}{joint}{use.member}"
        hint = hints.nearest(use.member, known, use.name + joint)
        if use.name == "json" and use.member in hints.METHODS:
            hint = f"; {hints.METHODS[use.member]}"
        if use.member in self.members or not (hint or use.is_called or use.name == "sys"):
            return None
        return f"there is no {use.path}{hint or f'; {use.name} has ' + ', '.join(known)}"


class ModuleCheck:
    """Follows every `require` from one file. `found` then has each module that has a file."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._agent: Agent | None = None
        self.found: dict[str, AgentEntry] = {}
        # A `require` inside a function runs after the module has loaded, so it makes no cycle.
        self._loads: dict[str, dict[str, int]] = {}
        self._pending: list[tuple[str, Use]] = []

    def of_agent(self, agent: Agent) -> list[Fault]:
        self._agent = agent
        for block in programs.blocks(agent):
            self._pending += ((agent.file, use) for use in modules.required_in(block))
        return self._follow()

    def of_module(self, name: str, source: str) -> list[Fault]:
        """Check `source` as if it had been saved as that module."""
        self.found[name] = self.catalog.module(name)
        return [*islice(self._faults_in(name, source), MOST_FAULTS), *self._follow()]

    def _follow(self) -> list[Fault]:
        faults: list[Fault] = []
        while self._pending and len(faults) <= MOST_FAULTS:
            file, use = self._pending.pop(0)
            if (name := _name_in(use)) in self.found:
                continue
            try:
                entry = self.found[name] = self.catalog.module(use.literal or "")
                faults += islice(self._faults_in(name, entry.text()), MOST_FAULTS)
            except AgentFileError as error:
                faults += error.faults
            except WorkshopError as error:
                faults.append(Fault(file, use.line, str(error)))
        return [*faults, *self._cycle()]

    def _faults_in(self, name: str, source: str) -> Iterator[Fault]:
        file, block = self.found[name].file, Block(source, 1)
        if fault := code_fault(source, 1):
            yield Fault(file, *fault)
            return
        required = modules.required_in(block)
        self._pending += ((file, use) for use in required)
        self._loads[name] = {_name_in(use): use.line for use in required if not use.is_in_function}
        code = names_in(block)
        names = NameCheck([code], self._agent, is_module=True, catalog=self.catalog)
        for use in code.uses:
            if use.name in _ONLY_IN_BLOCKS and not names.is_the_authors(use, code):
                yield Fault(file, use.line, f"a module has no {use.name}; pass in what it needs")
            elif message := names.fault(use, code):
                yield Fault(file, use.line, message)
        yield from (Fault(file, *habit) for habit in names.habits(certain=True))

    def _cycle(self) -> Iterator[Fault]:
        try:
            TopologicalSorter(self._loads).prepare()
        except CycleError as error:
            ring = error.args[1][::-1]
            yield Fault(
                self.found[ring[-2]].file,
                self._loads[ring[-2]][ring[-1]],
                f"these modules require each other: {', '.join(ring)}; "
                "move what they share into another",
            )


def _name_in(use: Use) -> str:
    return (use.literal or "").replace("/", ".")


def faults(agent_bytes: bytes, file: str, modules: ModuleCheck | None = None) -> list[Fault]:
    return examine(lambda: parse(agent_bytes, file), modules)[0]


def examine(
    load: Callable[[], Agent], modules: ModuleCheck | None = None
) -> tuple[list[Fault], list[str]]:
    """Return the faults of an agent by line, followed by its modules', and also its warnings."""
    found: list[Fault] = []
    try:
        agent = load()
    except AgentFileError as error:
        if not error.partial:
            return error.faults, []
        agent, found = error.partial, error.faults
    faulty = {fault.line for fault in found}
    found += [gap for gap in islice(_gaps(agent), MOST_FAULTS + 1) if gap.line not in faulty]
    found += programs.code_faults(agent)
    script = _Script(agent, modules.catalog if modules else None)
    found += islice(script.faults(), MOST_FAULTS + 1)
    if not found and (advice := _why_nothing_runs(agent)):
        found.append(Fault(agent.file, agent.root.line, f"there is nothing to run; {advice}"))
    if modules:
        found += modules.of_agent(agent)
    ordered = sorted(
        dict.fromkeys(found), key=lambda fault: (fault.file != agent.file, fault.file, fault.line)
    )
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
        return [
            section
            for group in self.groups
            for section in group.get(heading, ())
            if section is not self.own
        ]

    def headings(self) -> list[str]:
        own = self.own and _heading(self.own)
        return [heading for group in self.groups for heading in group if heading != own]


class _Script:
    """All the Lua of one file. A global that any block assigns is the author's in every block."""

    def __init__(self, agent: Agent, catalog: Catalog | None) -> None:
        self.agent = agent
        self.code = {block.line: names_in(block) for block in programs.blocks(agent)}
        self.sections = list(programs.sections(agent.root))[1:]
        self.everything = _Visible([_by_heading(self.sections)])
        own = [*agent.tools, *agent.roles]
        self.names = NameCheck(self.code.values(), agent, own, catalog=catalog)
        uses = [use for code in self.code.values() for use in code.uses]
        self.required = {
            use.literal and _tidy(use.literal) for use in uses if use.path == "require"
        }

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
        for block, visible in self._blocks():
            if syntax_error(block.code, block.line):
                continue
            code = self.code[block.line]
            for use in code.uses:
                if message := self._fault(use, code, visible):
                    yield Fault(self.agent.file, use.line, message)
        yield from (Fault(self.agent.file, *habit) for habit in self.names.habits(certain=True))

    def _fault(self, use: Use, code: BlockNames, visible: _Visible) -> str | None:
        takes_target = use.path in _TAKE_A_TARGET and not self.names.is_the_authors(use, code)
        if not takes_target or use.literal is None:
            return self.names.fault(use, code)
        if use.path == "require" and is_module_name(use.literal):
            return None
        return self._target_fault(use.path, _tidy(use.literal), visible)

    def _target_fault(self, function: str, target: str, visible: _Visible) -> str | None:
        shown = one_line(target)
        lists = [bool(section.items) for section in visible.named(target)]
        if function in _LISTS and lists and not any(lists):
            return f"'{shown}' is not a list section; give it only lines such as '- item'"
        if function in _WORKERS and lists and all(lists):
            return f"'{shown}' is a list, so it can't run; name a section that has a lua block"
        if lists:
            return None
        if self.everything.named(target):
            hint = "; a section can name only its siblings and its own children, and not itself"
        else:
            by_name = {known.partition(" ")[2].lower(): known for known in visible.headings()}
            close = hints.closest(target.lstrip("# "), by_name)
            listed = one_line(", ".join(f"'{known}'" for known in by_name.values()), 200)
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
        yield from (Fault(agent.file, *habit) for habit in self.names.habits(certain=False))

    def _doubt(self, use: Use) -> str | None:
        """Return a warning, not a fault: a Python tool or a caller's argv may have the name."""
        tools, args = self.agent.tools, self.agent.args or {}
        if use.name == "argv" and use.member not in args and use.member not in self.names.members:
            hint = hints.nearest(use.member, args, "argv.")
            return hint and f"{use.path} is not declared{hint}"
        if use.path in _TAKE_A_TOOL and use.literal and use.literal not in (*tools, *WEB_IDS):
            if use.literal.startswith(_PLUGINS):
                hint = hints.nearest(use.literal, WEB_IDS) or "; there are web/fetch and web/search"
                return f"there is no tool '{one_line(use.literal)}'{hint}"
            hint = hints.nearest(use.literal, tools)
            return hint and f"'{one_line(use.literal)}' is not an alias{hint}"
        return None
