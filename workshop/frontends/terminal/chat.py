"""An attended run, on whatever terminal there is."""

from workshop.frontends.terminal.conversation import Attended
from workshop.frontends.terminal.plain import PlainScreen
from workshop.frontends.terminal.screen import Screen
from workshop.frontends.terminal.theme import is_dumb
from workshop.json_events import Event
from workshop.runtime import Host, Options


async def chat(host: Host, run: Attended, options: Options, *, verbose: bool) -> Event:
    """Talk until the user leaves, and return the run_finished event of the last run."""
    screen = PlainScreen if is_dumb() else Screen
    return await screen(host, run, options, verbose=verbose).run()
