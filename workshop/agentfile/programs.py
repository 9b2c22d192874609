"""Turns a parsed agent into its program: the JSON that Lua runs, and that a run pins."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from workshop.agentfile import modules
from workshop.agentfile.agent import Agent, AgentFileError, Block, Fault, Role, Section
from workshop.agentfile.arguments import json_object
from workshop.agentfile.catalog import AgentEntry, Catalog
from workshop.agentfile.hints import code_fault
from workshop.agentfile.lua_names import identifiers
from workshop.agentfile.parser import stem_of
from workshop.config.values import WebConfig
from workshop.tools.base import Tool
from workshop.types.errors import did_you_mean
from workshop.types.messages import Json, without_none
from workshop.util.files import sha256

USER_INPUT, WEB = "promptforge/user-input", "promptforge/web"

_ROUNDS = {"infer", "chat", "loop"}
_CHOOSES_MODEL = re.compile(r"\bmodels\s*\.\s*(get|use)\b")

# These are the names that other assistants give to our tools.
_CLAUDE_CODE = {"glob": "find", "multiedit": "edit", "webfetch": "fetch", "websearch": "search"}
_MCP_TOOL = re.compile(r"mcp__(.+?)(?:__(.+))?")
# Copilot names a set of tools, a tool, or both, as in edit/editFiles.
_COPILOT_SETS = {"search": "grep", "execute": "bash", "shell": "bash", "web": "fetch"}
_COPILOT_TOOLS = {
    **dict.fromkeys(("codebase", "textsearch", "usages"), "grep"),
    **dict.fromkeys(("filesearch", "listdirectory"), "find"),
    **dict.fromkeys(("runinterminal", "runcommands"), "bash"),
    "readfile": "read",
    "editfiles": "edit",
    "createfile": "write",
}
_ONLY_COPILOTS = re.compile(r"(search|edit|execute|read|vscode)/.+|editfiles|runcommands")


def program(agent: Agent, args: str, roles: Collection[str]) -> Json:
    """Build the agent's program. `roles` are the labels that the user has bound to a model."""
    known_roles: Json = {label: {"description": ""} for label in roles}
    for label, role in agent.roles.items():
        known_roles[label] = _json(role) | without_none(
            declared=True, thinking=wants_thinking(role)
        )
    for label in roles:
        known_roles[label]["bound"] = True
    bound, others, _ = bind_tools(agent)
    return without_none(
        file=agent.file,
        root=_json(agent.root),
        shared=agent.shared and _json(agent.shared),
        system=agent.system,
        named_model=agent.model,
        args=args,
        declares_args=agent.args is not None,
        asks_input=has_input_plugin(agent),
        max_tool_iterations=agent.max_tool_iterations,
        roles=known_roles,
        tools=bound,
        unbound_tools={name: tool for name, tool in agent.tools.items() if name not in bound}
        or None,
        undeclared_tools=others,
        offered=offered(agent),
    )


def program_like(recorded: Json, agent: Agent, args: str) -> Json:
    """Build the agent's program with the roles and tools that the recorded one was given."""
    bound = [label for label, role in recorded["roles"].items() if role.get("bound")]
    known = [name for name in offered(agent) if name not in recorded.get("unknown_tools", ())]
    return program(agent, args, bound) | without_none(input=recorded.get("input"), offered=known)


def given_args(program: Json) -> tuple[Json, str]:
    """Return the args and the text that a recorded run was given, without the file's defaults."""
    declared = json_object(program["args"]) if program["declares_args"] else None
    if declared is None:
        return {}, program["args"]
    left_out = program.get("defaulted", ())
    return {k: v for k, v in declared.items() if k not in left_out}, ""


def sections(section: Section) -> Iterator[Section]:
    yield section
    for child in section.children:
        yield from sections(child)


def blocks(agent: Agent) -> list[Block]:
    own = [block for section in sections(agent.root) for block in section.blocks]
    return [agent.shared, *own] if agent.shared else own


def code_faults(agent: Agent) -> list[Fault]:
    found = (code_fault(block.code, block.line) for block in blocks(agent))
    return [Fault(agent.file, *fault) for fault in found if fault]


def load(entry: AgentEntry, cache_in: Path | None = None) -> Agent:
    """A pinned copy is parsed once, since each row of a batch that is reloaded loads it."""
    return _load(entry, cache_in) if entry.copy is None else _load_copy(entry, cache_in)


def _load(entry: AgentEntry, cache_in: Path | None) -> Agent:
    agent = entry.load(cache_in)
    if faults := code_faults(agent):
        raise AgentFileError(faults)
    return agent


_load_copy = lru_cache(maxsize=16)(_load)


def announcements(agent: Agent, entry: AgentEntry) -> list[str]:
    if entry.trusted or not entry.shadows_builtin:
        return list(agent.warnings)
    shadowing = f"using {entry.path} in place of the built-in {entry.name}"
    if entry.origin == "project":
        shadowing += "; if you mean to, `workshop trust` ends this warning"
    return [shadowing, *agent.warnings]


def for_lua(tool: Tool, alias: str | None = None) -> Json:
    name = alias or tool.name
    spec = {"name": name, "description": tool.description, "parameters": tool.parameters}
    described = {"spec": spec, "host": tool.name, "untrusted": tool.untrusted}
    described |= {"claims_no_effects": True} if tool.claims_no_effects else {}
    return described | ({"only_reads": True} if tool.only_reads else {})


def store_key(agent: Agent, entry: AgentEntry, user: str | None = None) -> str:
    """Return the key of the agent's store, which starts with `run/` if each run has its own."""
    if agent.store == "run":
        return f"run/{agent.stem}"
    key = lasting_store_key(entry)
    return key if agent.store == "agent" else store_key_for(user, key)


def lasting_store_key(entry: AgentEntry) -> str:
    is_global = entry.origin in ("builtin", "user")
    return entry.store or (f"stores/{entry.name}" if is_global else store_key_at(entry.path))


def store_key_for(user: str | None, key: str) -> str:
    """Key a served user's own store. It lies beside the agent's, so that neither has the other."""
    return f"{key}@{sha256(user)[:32]}" if user else key


def store_key_at(file: Path) -> str:
    """Key a store by its agent's folder, so a stranger's agent can't reach it by name."""
    place = sha256(bytes(file.parent.resolve()))[:8]
    return f"stores/{stem_of(file.name)}-{place}"


def has_input_plugin(agent: Agent) -> bool:
    return any(capability.ref == USER_INPUT for capability in agent.capabilities)


def wants_thinking(role: Role) -> bool | None:
    switches = [word == "thinking" for word in role.keywords if word.endswith("thinking")]
    return switches[-1] if switches else None


def bind_tools(agent: Agent) -> tuple[Json, list[Json], list[str]]:
    """Return the tools behind the frontmatter's aliases, those with none, and what is missing."""
    declared = [capability.ref for capability in agent.capabilities]
    supplied: dict[str, Tool] = {}
    if WEB in declared:
        from workshop.tools import web

        supplied = {f"{WEB}/{tool.name}": tool for tool in web.tools(WebConfig())}
    gaps = [
        f"the capability {wanted.ref} is not available{did_you_mean(wanted.ref, [WEB, USER_INPUT])}"
        for wanted in agent.capabilities
        if wanted.ref not in (WEB, USER_INPUT) and not wanted.optional
    ]
    for alias, path in agent.tools.items():
        pack = path.rpartition("/")[0]
        if pack not in declared:
            gaps.append(f"the tool '{alias}' needs {pack} to be listed under capabilities")
        elif pack != WEB:
            gaps.append(f"the tool '{alias}' needs {pack}, which supplies no tools here")
    bound = {
        alias: for_lua(supplied[path], alias)
        for alias, path in agent.tools.items()
        if path in supplied
    }
    others = [for_lua(tool) for path, tool in supplied.items() if path not in agent.tools.values()]
    return bound, others, gaps


def offered(agent: Agent) -> list[str]:
    return list(dict.fromkeys(_our_tools(agent.offered, agent.file)))


def _our_tools(names: Collection[str], file: str) -> Iterator[str]:
    """Translate lower-case tool names. `search` means the web, unless the file is Copilot's."""
    is_copilots = file.lower().endswith((".agent.md", ".chatmode.md"))
    is_copilots |= any(map(_ONLY_COPILOTS.fullmatch, names))
    for name in names:
        if mcp := _MCP_TOOL.fullmatch(name):
            yield f"{mcp[1]}.{mcp[2] or '*'}"
        elif is_copilots:
            yield _COPILOT_SETS.get(name) or _COPILOT_TOOLS.get(name.rpartition("/")[2], name)
        else:
            yield _CLAUDE_CODE.get(name, name)


def _json(value: Any) -> Any:
    if isinstance(value, Struct):
        return without_none(**{name: _json(part) for name, part in asdict(value).items()})
    return list(map(_json, value)) if isinstance(value, tuple) else value


class Needs(Struct, frozen=True):
    may_take_input: bool
    may_use_a_model: bool
    reads_selection: bool  # It asks ui() which model the operator has selected.
    needs_selection: bool  # Its rounds name no model of their own.

    @classmethod
    def of(cls, agent: Agent, catalog: Catalog) -> "Needs":
        if agent.system is not None:
            return cls(True, True, reads_selection=False, needs_selection=True)
        code = blocks(agent)
        code += [module.block for module in modules.reachable(catalog, code).values()]
        names = {name for block in code for name in identifiers(block)}
        ways_to_ask = {"user_input", "_G"}
        if has_input_plugin(agent):
            ways_to_ask.add("input")
        reads_selection = "selected_model" in names
        chooses = any(_CHOOSES_MODEL.search(block.code) for block in code)
        names_no_model = "models" in names and names & _ROUNDS and not chooses
        return cls(
            may_take_input=bool(names & ways_to_ask),
            may_use_a_model=reads_selection or bool(agent.roles or names & {"models", "agents"}),
            reads_selection=reads_selection,
            needs_selection=reads_selection or bool(names_no_model and not agent.roles),
        )
