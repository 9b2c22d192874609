"""An attended run, on whatever terminal there is."""

from workshop.events import Event
from workshop.runtime import Host, Options
from workshop.terminal.conversation import Attended
from workshop.terminal.plain import PlainScreen
from workshop.terminal.screen import Screen
from workshop.terminal.theme import is_dumb


async def chat(host: Host, run: Attended, options: Options, *, verbose: bool) -> Event:
    """Talk until the user leaves, and return the run_finished event of the last run."""
    screen = PlainScreen if is_dumb() else Screen
    return await screen(host, run, options, verbose=verbose).run()
