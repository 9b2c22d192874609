"""The settings in force, as plain values."""

from pathlib import Path

from msgspec import Struct

from workshop.errors import WorkshopError

MIB = 2**20


class ProviderConfig(Struct, frozen=True):
    """A `[providers.x]` table. Under a preset's name, what is unset comes from the preset."""

    api: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    context: int | None = None


class McpConfig(Struct, frozen=True):
    """An `[mcp.x]` table, which has either a command or a URL."""

    command: tuple[str, ...] = ()
    url: str | None = None
    env: dict[str, str] = {}
    headers: dict[str, str] = {}

    def __repr__(self) -> str:  # the last two may hold keys
        return f"McpConfig({self.command or self.url})"


class WebConfig(Struct, frozen=True):
    allow_hosts: tuple[str, ...] = ()  # exempt from the address rules of fetch; in lower case
    search: str | None = None  # searxng or brave
    search_url: str | None = None
    api_key_env: str | None = None


class Limits(Struct, frozen=True):
    fanout_arms: int = 8
    lua_heap_bytes: int = 64 * MIB
    agent_file_bytes: int = MIB
    text_bytes: int = 16 * MIB  # one reply, input message or store file
    idle_seconds: float = 120  # between the chunks of a reply


class Config(Struct, frozen=True):
    user_file: Path  # the user's workshop.toml, which need not exist
    user_agents: Path
    data: Path
    workspace: Path  # the working directory
    project: Path  # the folder of the project's workshop.toml, else the working directory
    project_agents: Path
    project_trusted: bool = False
    model: str | None = None  # WORKSHOP_MODEL, else the files
    providers: dict[str, ProviderConfig] = {}
    roles: dict[str, str] = {}
    limits: Limits = Limits()
    notices: tuple[str, ...] = ()  # for stderr, such as settings that wait for `workshop trust`
    mcp: dict[str, McpConfig] = {}
    allow: tuple[str, ...] = ()  # [permissions]: the user's, then a trusted project's
    web: WebConfig = WebConfig()
    tool_folders: tuple[Path, ...] = ()  # of Python tools: the user's, then a trusted project's
    project_file: Path | None = None
    held_models: tuple[str, ...] = ()  # those a project names on providers that wait for trust

    def require_trust(self, model: str) -> None:
        """Refuse a held model. A provider of the same name is not the one that was meant."""
        if model in self.held_models:
            raise WorkshopError(
                f"the provider of '{model}' is set up in {self.project_file}, which is not "
                "trusted; read that file and run `workshop trust`, or choose a model with -m"
            )
