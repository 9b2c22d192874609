"""An attended run, on whatever terminal there is."""

from typing import TYPE_CHECKING

from workshop.events import Event, Link
from workshop.terminal.plain import PlainScreen
from workshop.terminal.screen import Screen
from workshop.terminal.theme import is_dumb

if TYPE_CHECKING:
    from workshop.runtime import Host, Options


async def chat(host: "Host", run: Link, options: "Options", *, verbose: bool) -> Event:
    """Talk until the user leaves, and return the run_finished event of the last run."""
    screen = PlainScreen if is_dumb() else Screen
    return await screen(host, run, options, verbose=verbose).run()
