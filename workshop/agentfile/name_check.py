"""Finds names that Lua uses and nothing defines, in an agent file or in a module."""

from collections.abc import Iterable

from workshop.agentfile import Agent, hints, programs
from workshop.agentfile.lua_names import BlockNames, Use


class NameCheck:
    """Judges the names in blocks that share their globals. `own` are those that the host adds."""

    def __init__(self, blocks: Iterable[BlockNames], agent: Agent | None, own: Iterable[str] = ()):
        self.blocks = list(blocks)
        self.members = {name for code in self.blocks for name in code.members}
        self.own = {*own, *(name for code in self.blocks for name in code.globals)}
        self.has_input = not agent or programs.has_input_plugin(agent)
        uses = [use for code in self.blocks for use in code.uses]
        # A name that also stands alone may be tested first, as in `if os then os.exit() end`.
        self.bare = {use.name for use in uses if not (use.is_called or use.is_indexed)}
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
        if use.name == "args" and use.joint == "." and not use.is_called:
            return f"args is the input as text; a declared argument is argv.{use.member}"
        if use.path == "tools.allow_tasks":
            return "tools.allow_tasks is not supported; offer a tool that calls agents.run"
        return self._member_fault(use, api[use.name], ".") if use.name in api else None

    def _global_fault(self, use: Use, code: BlockNames) -> str | None:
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
        if use.member in self.members or not (hint or use.is_called or use.name == "sys"):
            return None
        return f"there is no {use.path}{hint or f'; {use.name} has ' + ', '.join(known)}"
