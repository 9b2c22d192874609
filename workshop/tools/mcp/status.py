"""How an MCP server stands. Reading it needs no SDK."""

from typing import Literal

from msgspec import Struct

State = Literal["not started", "starting", "ready", "failed", "needs sign-in", "waits for trust"]


class Status(Struct, frozen=True):
    name: str
    state: State
    detail: str = ""  # how many tools it has, or why it failed and the end of its log
