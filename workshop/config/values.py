"""Declares every setting: its key, type, validator and default. To add one, add a field here.

A struct is a table with fixed keys, and a dict is one whose keys the user chooses.
"""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Struct, field

from workshop.config import validators
from workshop.types.errors import NeedsTrust
from workshop.util.text import well_formed

MIB = 2**20


class AgentsConfig(Struct, frozen=True):
    path: Annotated[str, validators.text('a folder such as "agents"')] = "agents"


_PROTOCOLS = ("openai-chat", "openai-responses", "anthropic")
_CLOUDS = ("bedrock", "vertex", "foundry", "azure")


class ProviderConfig(Struct, frozen=True):
    """A `[providers.x]` table. Under a preset's name, what is unset comes from the preset."""

    api: Annotated[str | None, validators.one_of(*_PROTOCOLS, *_CLOUDS)] = None
    base_url: Annotated[str | None, validators.url("http://127.0.0.1:8080/v1")] = None
    api_key_env: Annotated[str | None, validators.VARIABLE] = None
    context: Annotated[int | None, validators.COUNT] = None
    region: Annotated[str | None, validators.REGION] = None
    project: Annotated[str | None, validators.text("the id of a Google Cloud project")] = None
    headers: dict[str, Annotated[str, validators.ANY_TEXT]] = {}
    body: Annotated[dict[str, Any], validators.REQUEST_FIELDS] = {}
    price: Annotated[dict[str, float] | None, validators.PRICE] = None
    requests_per_minute: Annotated[int | None, validators.COUNT] = None
    concurrency: Annotated[int | None, validators.COUNT] = None
    api_key_command: Annotated[
        tuple[str, ...], validators.command_line('["pass", "show", "lab"]')
    ] = ()

    def __repr__(self) -> str:  # It omits the headers, which may hold keys.
        return f"ProviderConfig({self.api}, {self.base_url})"


class McpConfig(Struct, frozen=True):
    """An `[mcp.x]` table, which has either a command or a URL."""

    command: Annotated[
        tuple[str, ...], validators.command_line('["mcp-server-time", "--verbose"]')
    ] = ()
    url: Annotated[str | None, validators.url("https://example.com/mcp")] = None
    env: dict[str, Annotated[str, validators.ANY_TEXT]] = {}
    headers: dict[str, Annotated[str, validators.ANY_TEXT]] = {}
    transport: Annotated[str, validators.one_of("http", "sse")] = "http"  # for a URL
    timeout_seconds: Annotated[float, validators.SECONDS] = 300  # for one call

    @property
    def can_sign_in(self) -> bool:
        """Whether it is at a URL, and its settings don't already say who the user is."""
        if not self.url or "@" in self.url.partition("//")[2].partition("/")[0]:
            return False
        return "authorization" not in map(str.lower, self.headers)

    def __repr__(self) -> str:  # It omits env and headers, which may hold keys.
        return f"McpConfig({self.command or self.url})"


class ApiConfig(Struct, frozen=True):
    """An `[apis.x]` table, which makes the tool `x.request`."""

    base_url: Annotated[str, validators.BASE_URL]
    headers: dict[str, Annotated[str, validators.ANY_TEXT]] = {}
    description: Annotated[str, validators.text("text that tells a model how to use the API")] = ""
    timeout_seconds: Annotated[float, validators.SECONDS] = 30

    def __repr__(self) -> str:  # It omits the headers, which may hold keys.
        return f"ApiConfig({self.base_url})"


class PermissionsConfig(Struct, frozen=True):
    allow: Annotated[tuple[str, ...], validators.permissions('["edit", "time.*"]')] = ()
    ask: Annotated[tuple[str, ...], validators.permissions('["refund"]', narrows=True)] = ()
    deny: Annotated[tuple[str, ...], validators.permissions('["read(.env)"]', narrows=True)] = ()
    sandbox: Annotated[bool, validators.SWITCH] = False


class WebConfig(Struct, frozen=True):
    # These are exempt from fetch's address rules.
    allow_hosts: Annotated[tuple[str, ...], validators.HOSTS] = ()
    search: Annotated[str | None, validators.one_of("searxng", "brave")] = None
    search_url: Annotated[str | None, validators.url("https://search.example.com")] = None
    api_key_env: Annotated[str | None, validators.VARIABLE] = None
    contact: Annotated[str | None, validators.CONTACT] = None  # sent to sites in the User-Agent


class TerminalConfig(Struct, frozen=True):
    agent: Annotated[str, validators.text('the name of an agent such as "coder"')] = "chat"
    bell: Annotated[bool, validators.SWITCH] = True


class JournalConfig(Struct, frozen=True):
    # Without one, runs are kept on this machine.
    url: Annotated[str | None, validators.DATABASE] = None

    @property
    def password(self) -> str:
        """The password is kept as the address spells it, since a run would find it so."""
        found = re.search(r"://[^:/@]*:([^@]*)@|[?&]password=([^&]*)", self.url or "")
        return (found[1] or found[2] or "") if found else ""

    def __repr__(self) -> str:  # The address may hold a password.
        return f"JournalConfig({'shared' if self.url else 'local'})"


class Limits(Struct, frozen=True):
    fanout_arms: Annotated[int, validators.COUNT] = 8
    lua_heap_bytes: Annotated[int, validators.COUNT] = 64 * MIB
    agent_file_bytes: Annotated[int, validators.COUNT] = MIB
    text_bytes: Annotated[int, validators.COUNT] = 16 * MIB  # a reply, message, file or result
    idle_seconds: Annotated[float | None, validators.SECONDS] = None  # between a reply's chunks
    reply_seconds: Annotated[float, validators.SECONDS] = 3600  # for the whole of one reply
    detached_idle_seconds: Annotated[float, validators.SECONDS] = 300  # until its process ends
    served_runs: Annotated[int, validators.COUNT] = 128  # in the process of `serve`, busy or idle


class Settings(Struct, frozen=True, kw_only=True):
    """All that a workshop.toml may hold. A project needs trust for any key that is added here."""

    project_name: Annotated[str | None, validators.PROJECT] = field(default=None, name="project")
    model: Annotated[str | None, validators.MODEL] = None
    agents: AgentsConfig = AgentsConfig()
    providers: dict[str, ProviderConfig] = {}
    roles: dict[str, Annotated[str, validators.MODEL]] = {}
    fallbacks: dict[str, Annotated[tuple[str, ...], validators.FULL_MODEL_NAMES]] = {}
    limits: Limits = Limits()
    mcp: dict[str, McpConfig] = {}
    apis: dict[str, ApiConfig] = {}
    permissions: PermissionsConfig = PermissionsConfig()
    web: WebConfig = WebConfig()
    terminal: TerminalConfig = TerminalConfig()
    journal: JournalConfig = JournalConfig()


class PartName(NamedTuple):
    """Names a part of a project that is trusted by itself."""

    kind: str  # a table of the settings, or "allow", "tools" or ".mcp.json"
    key: str = ""  # an entry of that table, a rule, a file or a server

    def __str__(self) -> str:
        forms = {
            "allow": "allow = {key!r}",
            "permissions": "[permissions] {key}",
            "tools": "tools/{key}",
            ".mcp.json": "the server {key} of .mcp.json",
        }
        form = forms.get(self.kind, "[{kind}.{key}]" if self.key else "[{kind}]")
        return form.format(kind=self.kind, key=self.key)


_NEEDED_BY_SOME_RUNS = (
    *("providers", "mcp", ".mcp.json", "apis", "tools"),
    *("allow", "web", "terminal"),
)


class Config(Settings, frozen=True):
    """The settings in force for one folder, and the places that they came from."""

    user_file: Path  # the user's workshop.toml, which need not exist
    user_agents: Path
    data: Path
    workspace: Path  # the working directory
    # The folder of the project's workshop.toml, else the working directory.
    project: Path = field(name="project_folder")
    project_agents: Path
    project_trusted: bool = False
    notices: tuple[str, ...] = ()  # for stderr, such as settings that wait for `workshop trust`
    tool_folders: tuple[Path, ...] = ()  # of Python tools: the user's, then a trusted project's
    project_file: Path | None = None
    held_models: tuple[str, ...] = ()  # those a project names on providers that wait for trust
    held_parts: tuple[PartName, ...] = ()  # These wait for trust.
    trusted_parts: dict[PartName, str] = {}  # each with its digest

    @property
    def name(self) -> str:
        """The project's name, by which its checkouts know each other in a shared journal."""
        return self.project_name or well_formed(self.project.name)

    @property
    def typing_history(self) -> Path:
        """The file of all that was typed at a terminal's input line."""
        return self.data / "history"

    @property
    def named_models(self) -> list[str]:
        """The models that the settings name: the selected one, the roles' and the fallbacks."""
        fallbacks = (name for names in self.fallbacks.values() for name in names)
        return [*filter(None, [self.model]), *self.roles.values(), *fallbacks]

    @property
    def held_servers(self) -> tuple[str, ...]:
        held = (key for kind, key in self.held_parts if kind in ("mcp", ".mcp.json"))
        return tuple(key for key in held if key not in self.mcp)

    @property
    def lapsed_parts(self) -> tuple[PartName, ...]:
        """The parts of a trusted project that are new, or have changed."""
        return self.held_parts if self.project_trusted else ()

    def needs_trust(self, part: PartName, user: str) -> NeedsTrust:
        state = "has changed since you trusted the project" if self.project_trusted else ""
        return NeedsTrust(
            f"{user} needs {part} in {self.project}, which {state or 'is not trusted'}; "
            "look it over, then run `workshop trust`"
        )

    def require_trust(self, model: str) -> None:
        """Refuse a model on a held provider. Another of that name is not the one that was meant."""
        provider = model.partition("/")[0].lower()
        for part in self.held_parts if model in self.held_models else self.lapsed_parts:
            if part.kind == "providers" and part.key.lower() == provider:
                raise self.needs_trust(part, f"the model '{model}'")

    def require_trust_for_a_run(self) -> None:
        """Refuse any run while a part that they all depend on waits, such as [journal]."""
        for part in self.lapsed_parts:
            if part.kind not in _NEEDED_BY_SOME_RUNS:
                raise self.needs_trust(part, "every run")
