"""MCP servers that a program, such as an editor, lends to the runs that it starts."""

from msgspec import Struct
from msgspec.structs import replace

from workshop.config.values import Config, McpConfig


class LentServers(Struct, frozen=True):
    """These servers are stored nowhere, and need no trust: their lender has started Workshop."""

    configs: dict[str, McpConfig] = {}
    secrets: tuple[str, ...] = ()  # These are hidden as the providers' keys are.

    def added_to(self, config: Config) -> Config:
        """Add the servers. A configured one keeps its name, since the user's rules use it."""
        return replace(config, mcp=self.configs | config.mcp) if self.configs else config


NO_LENT_SERVERS = LentServers()
