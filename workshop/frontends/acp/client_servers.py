"""Turns the MCP servers that an editor names into settings, and picks out their secrets."""

import os
from collections.abc import Iterable

from acp import schema

from workshop.config.lent_servers import LentServers
from workshop.config.values import McpConfig
from workshop.errors import WorkshopError
from workshop.names import plain_name
from workshop.text import one_line

ClientServer = (
    schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio
)

_PUBLIC_HEADERS = ("accept", "content-type")


def lent(servers: Iterable[ClientServer]) -> LentServers:
    configs = {plain_name(server.name, distinct=False): _config(server) for server in servers}
    return LentServers(configs, tuple(it for each in configs.values() for it in _secrets(each)))


def _config(server: ClientServer) -> McpConfig:
    if isinstance(server, schema.McpServerStdio):
        env = {variable.name: variable.value for variable in server.env}
        return McpConfig(command=(server.command, *server.args), env=env)
    if isinstance(server, schema.AcpMcpServer):
        raise WorkshopError(f"the MCP server '{one_line(server.name)}' needs stdio, http or sse")
    headers = {header.name: header.value for header in server.headers}
    return McpConfig(url=server.url, headers=headers, transport=server.type)


def _secrets(config: McpConfig) -> list[str]:
    """Return the values that may be keys, since the editor doesn't say which are.

    Paths are left out, because the agent needs to see them.
    """
    variables = [it for it in config.env.values() if not os.path.exists(it.split(os.pathsep)[0])]
    headers = [it for name, it in config.headers.items() if name.lower() not in _PUBLIC_HEADERS]
    return [value.strip().rpartition(" ")[2] for value in variables + headers]  # after "Bearer"
