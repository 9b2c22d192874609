"""What is wrong with an agent file, gathered so that its author sees all of it at once."""

from collections.abc import Iterable

from msgspec import Struct

from workshop.agentfile.agent import Agent
from workshop.errors import Code, WorkshopError

MOST_FAULTS = 200


class Fault(Struct, frozen=True):
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class AgentFileError(WorkshopError):
    """`partial` is as much of the agent as could be read, so a checker can go on to its Lua."""

    code = Code.BROKEN_AGENT

    def __init__(self, faults: Iterable[Fault], partial: Agent | None = None) -> None:
        self.faults = sorted(faults, key=lambda fault: fault.line)
        self.partial = partial
        super().__init__("\n".join(map(str, self.faults)))


class Report:
    def __init__(self, file: str) -> None:
        self.file = file
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []

    def fault(self, line: int, message: str) -> None:
        if len(self.faults) == MOST_FAULTS:
            last = Fault(self.file, line, "too many faults to go on; is this an agent file?")
            raise AgentFileError([*self.faults, last])
        self.faults.append(Fault(self.file, line, message))

    def warn(self, line: int, message: str) -> None:
        if len(self.warnings) < MOST_FAULTS:
            self.warnings.append(Fault(self.file, line, message))
