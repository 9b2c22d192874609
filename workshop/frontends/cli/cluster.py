"""The commands for a journal that several machines share."""

import click

from workshop.engine import Engine
from workshop.errors import COMPLETED, FAILED
from workshop.frontends.cli.console import tell, with_engine
from workshop.text import counted


@click.command("copy-journal")
def copy_journal_command() -> int:
    """Copy this machine's runs and stores to the database of [journal] url."""

    async def work(engine: Engine) -> int:
        copied = engine.copy_journal()
        for reason in copied.left_out:
            tell(f"not copied: {reason}")
        tell(f"copied {counted(copied.runs, 'run')} and {counted(copied.files, 'store file')}")
        return FAILED if copied.left_out else COMPLETED

    return with_engine(work)
