"""A parsed agent file, as JSON data that a run can pin, and the faults that one can have."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from workshop.types.errors import Code, WorkshopError

MOST_FAULTS = 200


class Block(Struct, frozen=True):
    code: str
    line: int  # of the code's first line in the file
    prose: str = ""


class Section(Struct, frozen=True):
    name: str
    level: int  # 1 for the H1 body
    line: int
    blocks: tuple[Block, ...] = ()
    children: tuple["Section", ...] = ()
    items: tuple[str, ...] | None = None  # set for a list section


class Arg(Struct, frozen=True):
    type: str
    optional: bool = False
    default: Any = None
    description: str = ""

    @property
    def is_required(self) -> bool:
        return not self.optional and self.default is None


class Role(Struct, frozen=True):
    keywords: tuple[str, ...] = ()
    min_context: int | None = None
    description: str = ""


class Capability(Struct, frozen=True):
    ref: str  # ns/pack; short names are expanded
    optional: bool = False


class StoreFile(Struct, frozen=True):
    path: str
    description: str


class Agent(Struct, frozen=True):
    stem: str  # what the agent is listed and run as
    file: str  # the file's name as errors cite it, such as chat.md
    source: str  # decoded, with LF line ends
    name: str
    description: str
    root: Section  # the H1 body; its children are the H2 sections
    shared: Block | None = None
    store: Literal["agent", "run"] | None = None  # With neither, each served user has their own.
    max_tool_iterations: int = 24
    input: StoreFile | None = None
    output: StoreFile | None = None
    capabilities: tuple[Capability, ...] = ()
    tools: dict[str, str] = {}  # alias -> ns/pack/name, expanded
    roles: dict[str, Role] = {}
    args: dict[str, Arg] | None = None
    # A prose agent has no Lua: it is a chat with this system message, model and tools.
    system: str | None = None
    model: str | None = None
    offered: tuple[str, ...] = ()  # in lower case
    warnings: tuple[str, ...] = ()  # each starts with file:line


class Fault(Struct, frozen=True):
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class AgentFileError(WorkshopError):
    """`partial` is as much of the agent as could be read, so that a checker can read its Lua."""

    code = Code.BROKEN_AGENT

    def __init__(self, faults: Iterable[Fault], partial: Agent | None = None) -> None:
        self.faults = sorted(faults, key=lambda fault: fault.line)
        self.partial = partial
        super().__init__("\n".join(map(str, self.faults)))


class FaultList:
    def __init__(self, file: str) -> None:
        self.file = file
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []

    def fault(self, line: int, message: str) -> None:
        if len(self.faults) == MOST_FAULTS:
            last = Fault(self.file, line, "too many faults to continue; is this an agent file?")
            raise AgentFileError([*self.faults, last])
        self.faults.append(Fault(self.file, line, message))

    def warn(self, line: int, message: str) -> None:
        if len(self.warnings) < MOST_FAULTS:
            self.warnings.append(Fault(self.file, line, message))
