"""A catalog for many runs that must all see the same files."""

from pathlib import Path

from msgspec.structs import replace

from workshop.agentfile.catalog import Catalog, Entry
from workshop.config.values import Config


class PinnedCatalog(Catalog):
    """Reads each agent and module once, so that saving a file later changes nothing."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._agents: dict[tuple[str, bool], Entry] = {}
        self._modules: dict[str, Entry] = {}
        self._recorded: dict[tuple[Path, str], Entry] = {}

    def find(self, name: str, *, paths: bool = False) -> Entry:
        if (name, paths) not in self._agents:
            entry = super().find(name, paths=paths)
            same = (it for it in self._agents.values() if it.path == entry.path)
            self._agents[name, paths] = next(same, None) or _pinned(entry)
        return self._agents[name, paths]

    def module(self, name: str) -> Entry:
        if name not in self._modules:
            self._modules[name] = _pinned(super().module(name))
        return self._modules[name]

    def recorded(self, path: Path, file: str) -> Entry:
        if (path, file) not in self._recorded:
            self._recorded[path, file] = super().recorded(path, file)
        return self._recorded[path, file]


def _pinned(entry: Entry) -> Entry:
    return replace(entry, copy=entry.text().encode())
