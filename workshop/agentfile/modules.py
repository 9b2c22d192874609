"""Lua modules: `require 'name'` is `lib/name.lua` in a folder of agents."""

import contextlib
import functools
from collections.abc import Iterable

from msgspec import Struct

from workshop.agentfile.agent import AgentFileError, Block, Fault
from workshop.agentfile.catalog import AgentEntry, Catalog
from workshop.agentfile.hints import syntax_fault
from workshop.agentfile.lua_names import Use, identifiers, names_in
from workshop.types.errors import WorkshopError


class Module(Struct, frozen=True):
    entry: AgentEntry
    source: str

    @property
    def block(self) -> Block:
        return Block(self.source, 1)


def load(catalog: Catalog, name: str) -> Module:
    """Load a module, or raise if there is none or Lua can't compile it."""
    entry = catalog.module(name)
    return Module(entry, compiled(entry.text(), entry.file).code)


@functools.lru_cache(maxsize=128)
def compiled(source: str, file: str) -> Block:
    """Return the source as a block, or raise if Lua can't compile it."""
    if fault := syntax_fault(source, 1):
        raise AgentFileError([Fault(file, *fault)])
    return Block(source, 1)


def is_module_name(target: str | None) -> bool:
    """Whether a target of `require` names a module, rather than the heading of a section."""
    return bool(target and not target.lstrip().startswith("#"))


@functools.lru_cache(maxsize=128)
def required_in(block: Block) -> tuple[Use, ...]:
    """List each `require` that names its module by a string, which is then its `literal`."""
    uses = names_in(block).uses if "require" in identifiers(block) else ()
    return tuple(use for use in uses if use.path == "require" and is_module_name(use.literal))


def names_required_in(blocks: Iterable[Block]) -> list[str]:
    return [use.literal for block in blocks for use in required_in(block) if use.literal]


def reachable(catalog: Catalog, blocks: Iterable[Block]) -> dict[str, Module]:
    """Load the modules that some code requires, directly or not, skipping any that fail."""
    found: dict[str, Module] = {}
    wanted = names_required_in(blocks)
    while wanted:
        if (name := wanted.pop()) not in found:
            with contextlib.suppress(WorkshopError):
                found[name] = load(catalog, name)
                wanted += names_required_in([found[name].block])
    return found
