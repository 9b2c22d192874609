"""Records which of a project's settings the user has agreed to, until those settings change."""

import hashlib
import json
import os
import shlex
from pathlib import Path

from msgspec import Struct

from workshop.config import mcp_file
from workshop.config.reading import read
from workshop.config.schema import Table
from workshop.config.values import Config, Settings
from workshop.errors import WorkshopError
from workshop.files import file_digest, write_atomically
from workshop.secrets import variables_in
from workshop.text import printable

_HARMLESS = ("model", "agents", "roles")
GUARDED = tuple(key for key in Settings.__struct_fields__ if key not in _HARMLESS)


def narrowing_rules(settings: Table) -> Table:
    """Return a project's `deny` and `ask`, which only take permissions away, so need no trust."""
    permissions = settings.get("permissions", {})
    return {key: permissions[key] for key in ("deny", "ask") if key in permissions}


class Claims(Struct, frozen=True):
    """All that a project asks for and may not have until it is trusted."""

    project: Path
    tables: Table
    tools: tuple[Path, ...]
    mcp_json: mcp_file.McpFile

    @classmethod
    def of(cls, project: Path, settings: Table, user_folder: Path) -> "Claims":
        folder = project / "tools"
        is_users = os.path.realpath(folder) == os.path.realpath(user_folder / "tools")
        tools = () if is_users else tuple(sorted(filter(os.path.isfile, folder.glob("*.py"))))
        narrowing, permissions = narrowing_rules(settings), settings.get("permissions", {})
        widening = {key: value for key, value in permissions.items() if key not in narrowing}
        settings = settings | {"permissions": widening}
        tables = {key: settings[key] for key in GUARDED if settings.get(key)}
        return cls(project, tables, tools, mcp_file.read(project))

    def names(self) -> list[str]:
        return [f"[{key}]" for key in self.tables] + (["tools/*.py"] if self.tools else [])

    def digest(self) -> str:
        code = {tool.name: file_digest(tool) for tool in self.tools}
        return _digest([self.tables, code])

    def mcp_json_digest(self) -> str:
        """Hash .mcp.json separately, so that another program's edit holds back only its servers."""
        return _digest(self.mcp_json.servers)

    def record(self, data: Path) -> Path:
        """Return the project's trust file. Each has its own, so two commands can't collide."""
        folder = os.fsencode(os.path.realpath(self.project))
        return data / "trusted" / hashlib.sha256(folder).hexdigest()

    def agreed(self, data: Path) -> tuple[str | None, str | None]:
        """Return both digests as they were trusted. An older record has only the first."""
        try:
            lines = self.record(data).read_bytes().decode("ascii", "replace").split("\n")
        except OSError:
            return None, None
        return lines[0], lines[-2] if len(lines) > 3 else None


def trust(config: Config) -> list[str]:
    """Record the project as trusted as it now stands, and say what that puts into effect."""
    settings = read(config.project_file) if config.project_file else {}
    claims = Claims.of(config.project, settings, config.user_file.parent)
    record = os.fsencode(f"{claims.digest()}\n{config.project}\n{claims.mcp_json_digest()}\n")
    try:
        config.data.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(claims.record(config.data), record, 0o600)
    except OSError as error:
        raise WorkshopError(f"cannot record trust in {config.data}: {error.strerror}") from None
    return [printable(line).replace("\n", " ") for line in _effects(claims)]


def _effects(claims: Claims) -> list[str]:
    def listed(table: Table) -> str:
        return ", ".join(f"{key} = {json.dumps(value)}" for key, value in table.items())

    tables = claims.tables
    lines = [
        f"provider {name}: {listed(table)}" for name, table in tables.get("providers", {}).items()
    ]
    for name, server in tables.get("mcp", {}).items():
        lines.append(f"MCP server {name}: {_server_effect(server)}")
    for name, server in claims.mcp_json.servers.items():
        if name not in tables.get("mcp", {}):
            lines.append(f"MCP server {name}, from {mcp_file.FILE_NAME}: {_server_effect(server)}")
    lines += claims.mcp_json.problems
    for name, api in tables.get("apis", {}).items():
        lines.append(f"API {name}: {_server_effect(api | {'url': api['base_url']})}")
    if url := tables.get("journal", {}).get("url"):
        lines.append(f"journal: all runs go to {url.partition('?')[0].rpartition('@')[2]}")
    first = ("permissions", "web")
    for key in dict.fromkeys([*first, *GUARDED]):
        if key in tables and key not in ("providers", "mcp", "apis", "journal"):
            value = tables[key]
            lines.append(f"{key}: {listed(value) if isinstance(value, dict) else value}")
    lines += [f"Python tools: tools/{tool.name}" for tool in claims.tools]
    return [*lines, f"agents in {claims.project} get your standing [permissions]"]


def _server_effect(server: Table) -> str:
    """Describe a server. Values in `env` and `headers` may be secrets, so only names are shown."""
    effect: str = server.get("url") or "runs " + shlex.join(server["command"])
    extras = server.get("env", {}) | server.get("headers", {})
    if extras:
        effect += f", setting {', '.join(extras)}"
    if used := variables_in(extras.values()):
        effect += f", from your {', '.join(f'${name}' for name in dict.fromkeys(used))}"
    return effect


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
