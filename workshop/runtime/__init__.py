"""Steps Lua, performs or replays what it asks, records that, and tells the front ends."""

from workshop.runtime.host import Host
from workshop.runtime.launch import Fork, Launch, Opening, Options, Resume, Start
from workshop.runtime.run import Run

__all__ = ["Fork", "Host", "Launch", "Opening", "Options", "Resume", "Run", "Start"]
