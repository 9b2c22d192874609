"""Steps Lua, performs or replays what it asks, records that, and tells the front ends."""

from workshop.runtime.host import Host
from workshop.runtime.launch import Opening, Options, Start
from workshop.runtime.run import Run

__all__ = ["Host", "Opening", "Options", "Run", "Start"]
