"""A parsed agent file. Every value is JSON data, so a run can pin it and hand it to Lua."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Block:
    code: str
    line: int  # of the code's first line in the file
    prose: str = ""


@dataclass(frozen=True)
class Section:
    name: str
    level: int  # 1 for the H1 body
    line: int
    blocks: tuple[Block, ...] = ()
    children: tuple["Section", ...] = ()
    items: tuple[str, ...] | None = None  # set for a list section


@dataclass(frozen=True)
class Arg:
    type: str
    optional: bool = False
    default: Any = None
    description: str = ""


@dataclass(frozen=True)
class Role:
    keywords: tuple[str, ...] = ()
    min_context: int | None = None
    description: str = ""


@dataclass(frozen=True)
class Capability:
    ref: str  # ns/pack; short names are expanded
    optional: bool = False


@dataclass(frozen=True)
class StoreFile:
    path: str
    description: str


@dataclass(frozen=True)
class Agent:
    stem: str  # what the agent is listed and run as
    file: str  # the file's name as errors cite it, such as chat.md
    source: str  # decoded, with LF line ends
    name: str
    description: str
    root: Section  # the H1 body; its children are the H2 sections
    shared: Block | None = None
    store: Literal["agent", "run"] = "agent"
    max_tool_iterations: int = 24
    input: StoreFile | None = None
    output: StoreFile | None = None
    capabilities: tuple[Capability, ...] = ()
    tools: dict[str, str] = field(default_factory=dict)  # alias -> ns/pack/name, expanded
    roles: dict[str, Role] = field(default_factory=dict)
    args: dict[str, Arg] | None = None
    # A prose agent has no Lua: it is a chat with this system message, model and tools.
    system: str | None = None
    model: str | None = None
    offered: tuple[str, ...] = ()  # in lower case
    warnings: tuple[str, ...] = ()  # each starts with file:line
