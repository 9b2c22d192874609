"""Finds what is wrong with the modules that some code requires, each fault in its own file."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from workshop.agentfile import (
    Agent,
    AgentFileError,
    Block,
    Catalog,
    Entry,
    Fault,
    modules,
    programs,
)
from workshop.agentfile.faults import MOST_FAULTS
from workshop.agentfile.lua_names import Use, names_in
from workshop.agentfile.name_check import NameCheck
from workshop.errors import WorkshopError
from workshop.lua import syntax_error

_ONLY_IN_BLOCKS = ("var", "args", "argv", "item", "prose", "sys")


class ModuleCheck:
    """Follows every `require` from one file. `found` then has each module that has a file."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._agent: Agent | None = None
        self.found: dict[str, Entry] = {}
        # A `require` inside a function runs after the module has loaded, so it makes no cycle.
        self._loads: dict[str, dict[str, int]] = {}
        self._pending: list[tuple[str, Use]] = []

    def of_agent(self, agent: Agent) -> list[Fault]:
        self._agent = agent
        self._pending += ((agent.file, use) for use in modules.required_in(programs.blocks(agent)))
        return self._follow()

    def of_module(self, name: str, source: str) -> list[Fault]:
        """Check `source` as if it had been saved as that module."""
        self.found[name] = self._catalog.module(name)
        return [*islice(self._faults_in(name, source), MOST_FAULTS), *self._follow()]

    def _follow(self) -> list[Fault]:
        faults: list[Fault] = []
        while self._pending and len(faults) <= MOST_FAULTS:
            file, use = self._pending.pop(0)
            if (name := _name_in(use)) in self.found:
                continue
            try:
                entry = self.found[name] = self._catalog.module(use.literal or "")
                faults += islice(self._faults_in(name, entry.text()), MOST_FAULTS)
            except AgentFileError as error:
                faults += error.faults
            except WorkshopError as error:
                faults.append(Fault(file, use.line, str(error)))
        return [*faults, *self._cycle()]

    def _faults_in(self, name: str, source: str) -> Iterator[Fault]:
        file, block = self.found[name].file, Block(source, 1)
        if fault := syntax_error(source, 1):
            yield Fault(file, *fault)
            return
        required = list(modules.required_in([block]))
        self._pending += ((file, use) for use in required)
        self._loads[name] = {_name_in(use): use.line for use in required if not use.is_in_function}
        code = names_in(block)
        names = NameCheck([code], self._agent)
        for use in code.uses:
            if use.name in _ONLY_IN_BLOCKS and not names.is_the_authors(use, code):
                yield Fault(file, use.line, f"a module has no {use.name}; pass in what it needs")
            elif message := names.fault(use, code):
                yield Fault(file, use.line, message)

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
