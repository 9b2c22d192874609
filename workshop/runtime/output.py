"""The file that an agent declares as its output, once its run has completed."""

import os
from pathlib import Path

from workshop.errors import Pause
from workshop.files import write_atomically
from workshop.journal import RunRecord
from workshop.runtime.resources import Resources


def collect_output(host: Resources, run: RunRecord) -> None:
    """Copy the agent's output file to where --output said."""
    if (name := run.settings.output_name) and (target := run.settings.output):
        kept = host.store_folder(run) / name
        if Path(target).is_relative_to(run.workspace) and not os.path.isdir(run.workspace):
            raise Pause(f"{run.workspace} is gone, so give --output again; the file is in {kept}")
        try:
            write_atomically(Path(target), (host.output(run) or "").encode())
        except OSError as error:
            raise Pause(f"can't write {target}: {error.strerror}; it is in {kept}") from None


def uncollected_output(host: Resources, run: RunRecord) -> str | None:
    name = run.settings.output_name
    if name and not run.settings.output and os.path.isfile(path := host.store_folder(run) / name):
        return str(path)
    return None
