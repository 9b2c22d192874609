"""Which agents a server offers to other programs: those that `--agent` names, or else all."""

import unicodedata
from collections.abc import Iterable

from workshop.agentfile import Entry
from workshop.engine import Engine
from workshop.errors import Code, WorkshopError
from workshop.text import one_line


class Offered:
    """It stands in for the catalog, and like that it reads the folders afresh on every call."""

    def __init__(self, engine: Engine, names: Iterable[str] = ()) -> None:
        """It raises for a name that no agent has, so that a misspelt flag stops the server."""
        self._engine = engine
        self._names = sorted({engine.catalog.find(name).name for name in names})

    def includes(self, name: str) -> bool:
        return not self._names or unicodedata.normalize("NFC", name) in self._names

    def entries(self) -> list[Entry]:
        return [entry for entry in self._engine.catalog.entries() if self.includes(entry.name)]

    def find(self, name: str) -> Entry:
        """The error is the same whether a name is held back or unknown, and hints at no other."""
        if not self.includes(name):
            raise WorkshopError(
                f"no agent named '{one_line(name)}' is offered here; "
                f"there is only {', '.join(self._names)}",
                code=Code.NO_SUCH_AGENT,
            )
        return self._engine.catalog.find(name)
