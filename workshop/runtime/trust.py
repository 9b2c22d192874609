"""Whether a run that goes on is trusted today, which may not be as it was at its start."""

from collections.abc import Iterable
from pathlib import Path

from workshop.agentfile import Catalog
from workshop.messages import Json
from workshop.records import RunRecord


def is_trusted(catalog: Catalog, record: RunRecord, sources: Iterable[Json]) -> bool:
    """Say whether all of `sources` are trusted: the run's agent, sub-agents and modules."""
    for pinned in sources:
        is_main = "name" not in pinned and "module" not in pinned
        path = Path(record.workspace, record.settings.path if is_main else pinned["file"])
        entry = catalog.recorded(path, pinned["file"])
        if not entry.trusted:
            return False
        # Trust that came later was given to the file as it is now, and not to an older copy.
        if not record.settings.trusted and not entry.has_source(pinned["source"]):
            return False
    return True
