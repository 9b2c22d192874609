"""Records which parts of a project the user has agreed to. Trust lapses for a part that changes."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from workshop import migrations
from workshop.config import mcp_servers, quarantine
from workshop.config.reading import MAX_BYTES, Table, read
from workshop.config.values import Config, PartName, Settings
from workshop.types.errors import WorkshopError
from workshop.util.files import file_digest, sha256, write_atomically, writing
from workshop.util.secrets import is_secret_variable, variables_in
from workshop.util.text import printable, well_formed

_HARMLESS = ("project", "model", "agents", "roles")
_GUARDED = tuple(key for key in Settings.__struct_encode_fields__ if key not in _HARMLESS)
_NARROWING = ("deny", "ask")  # These only take permissions away, so need no trust.
_BY_ENTRY = ("providers", "mcp", "apis")


class Part(Struct, frozen=True):
    """One thing that a project asks for, and may not have until it is trusted."""

    name: PartName
    digest: str
    summary: str  # It holds no secret, since it is shown and stored.
    source: str = ""  # of a Python file, from which a later change is shown


class ProjectParts(Struct, frozen=True):
    """All that a project asks for, as its files stand."""

    project: Path
    data: Path
    settings: Table
    tools: tuple[Path, ...]
    mcp_json: mcp_servers.McpFile

    @classmethod
    def of(cls, project: Path, settings: Table, user_folder: Path, data: Path) -> "ProjectParts":
        folder = project / "tools"
        is_users = os.path.realpath(folder) == os.path.realpath(user_folder / "tools")
        tools = () if is_users else tuple(sorted(filter(os.path.isfile, folder.glob("*.py"))))
        return cls(project, data, settings, tools, mcp_servers.read(project))

    @classmethod
    def today(cls, config: Config) -> "ProjectParts":
        settings = read(config.project_file) if config.project_file else {}
        return cls.of(config.project, settings, config.user_file.parent, config.data)

    def _tables(self) -> Table:
        permissions = self.settings.get("permissions", {})
        widening = {key: value for key, value in permissions.items() if key not in _NARROWING}
        settings = self.settings | {"permissions": widening}
        return {key: settings[key] for key in _GUARDED if settings.get(key)}

    def parts(self, *, with_source: bool = False) -> list[Part]:
        parts = [Part(key, _digest(value), _summary(key, value)) for key, value in self._values()]
        for tool in self.tools:
            name = well_formed(tool.name)
            digest, summary = file_digest(tool) or "", f"Python tools: tools/{name}"
            source = _start_of(tool) if with_source else ""
            parts.append(Part(PartName("tools", name), digest, summary, source))
        return parts

    def _values(self) -> Iterator[tuple[PartName, object]]:
        for kind, table in self._tables().items():
            if kind in _BY_ENTRY:
                yield from ((PartName(kind, key), value) for key, value in table.items())
            elif kind == "permissions":
                yield from ((PartName("allow", rule), rule) for rule in table.get("allow", ()))
                yield from ((PartName(kind, key), table[key]) for key in table if key != "allow")
            else:
                yield PartName(kind), table
        for key, server in self.mcp_json.servers.items():
            if key not in self.settings.get("mcp", {}):
                yield PartName(mcp_servers.FILE_NAME, key), server

    def settings_without(self, held: Iterable[PartName]) -> Table:
        """Return the project's settings and its .mcp.json, less the parts that wait for trust."""
        settings = self.settings | {"mcp": self.mcp_json.servers | self.settings.get("mcp", {})}
        for kind, key in held:
            if kind == "allow":
                permissions = settings["permissions"]
                allow = [rule for rule in permissions["allow"] if rule != key]
                settings["permissions"] = permissions | {"allow": allow}
            elif not key:
                del settings[kind]
            elif kind != "tools":
                table = "mcp" if kind == mcp_servers.FILE_NAME else kind
                settings[table] = without_entry(settings[table], key)
        return settings

    @property
    def record(self) -> Path:
        """The project's trust file. Each has its own, so two commands can't collide."""
        folder = os.fsencode(os.path.realpath(self.project))
        return self.data / "trusted" / sha256(folder)

    def agreed(self) -> dict[PartName, Part] | None:
        """Return the parts as they were trusted, or None if the project is not trusted."""
        try:
            data = self.record.read_bytes()
        except OSError:
            return None
        try:
            parts: list[Part] | None = msgspec.json.decode(data, type=_TrustRecord).parts
        except (msgspec.DecodeError, UnicodeError):
            parts = self._trusted_as_a_whole(*migrations.trusted_digests(data))
        return None if parts is None else {part.name: part for part in parts}

    def _trusted_as_a_whole(self, project: str, servers: str | None) -> list[Part] | None:
        """Agree to each part that one of these two digests covers."""
        code = {tool.name: file_digest(tool) for tool in self.tools}
        if project != _digest([self._tables(), code]):
            return None
        parts = self.parts(with_source=True)
        if servers != _digest(self.mcp_json.servers):
            parts = [part for part in parts if part.name.kind != mcp_servers.FILE_NAME]
        with contextlib.suppress(WorkshopError):
            self.agree_to(parts)
        return parts

    def agree_to(self, parts: Iterable[Part]) -> None:
        record = _TrustRecord(ascii(str(self.project)), list(parts))
        with writing(self.record):
            self.data.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(self.record, msgspec.json.encode(record), 0o600)


class _TrustRecord(Struct):
    project: str  # for a person who looks through the folder
    parts: list[Part]


def without_entry(table: Table, key: str) -> Table:
    return {name: value for name, value in table.items() if name != key}


def changed(parts: Iterable[Part], agreed: dict[PartName, Part]) -> list[Part]:
    return [
        part for part in parts if part.name not in agreed or agreed[part.name].digest != part.digest
    ]


def trust(config: Config) -> list[str]:
    """Record the project as trusted as it now stands, and say what that puts into effect."""
    claims = ProjectParts.today(config)
    claims.agree_to(parts := claims.parts(with_source=True))
    lines = [*(part.summary for part in parts), *claims.mcp_json.problems]
    for file in quarantine.held_in(config.data, config.project):
        quarantine.accept(config.data, file)
        lines.append(f"{well_formed(str(file))}, as a sandboxed command left it")
    lines.append(f"agents in {claims.project} get your standing [permissions]")
    return [printable(line).replace("\n", " ") for line in lines]


def changes(config: Config) -> list[tuple[Part, str]]:
    """List the parts that have changed since the project was trusted, each with a diff."""
    import difflib

    claims = ProjectParts.today(config)
    if not claims.record.exists():
        return []
    agreed, found = claims.agreed() or {}, []
    for part in changed(claims.parts(with_source=True), agreed):
        old, new = (
            (side.source or side.summary).splitlines() if side else []
            for side in (agreed.get(part.name), part)
        )
        lines = list(difflib.unified_diff(old, new, lineterm=""))[2:]
        unseen = [part.summary, "(the change is in a value that is not shown; see the file)"]
        found.append((part, "\n".join(lines or unseen)))
    return found


def accept(config: Config, part: Part) -> None:
    """Trust one part as it was shown, whatever its file holds by now."""
    claims = ProjectParts.today(config)
    claims.agree_to(((claims.agreed() or {}) | {part.name: part}).values())


def _start_of(tool: Path) -> str:
    with contextlib.suppress(OSError), tool.open("rb") as file:
        rest = "\n(the rest of this long file is not shown)"
        return file.read(MAX_BYTES).decode(errors="replace") + (rest if file.read(1) else "")
    return ""


def _summary(name: PartName, value: object) -> str:
    kind, key = name
    if not isinstance(value, dict):
        setting = f"{key or kind} = {json.dumps(value)}"
        return f"permissions: allow {key}" if kind == "allow" else f"{kind}: {setting}"
    match kind:
        case "providers":
            return f"provider {key}: {_listed(value)}"
        case "mcp":
            return f"MCP server {key}: {_server_effect(value)}"
        case mcp_servers.FILE_NAME:
            return f"MCP server {key}, from {kind}: {_server_effect(value)}"
        case "apis":
            return f"API {key}: {_server_effect(value | {'url': value['base_url']})}"
        case "journal" if "url" in value:
            return f"journal: all runs go to {value['url'].partition('?')[0].rpartition('@')[2]}"
    return f"{kind}: {_listed(value)}"


def _listed(table: Table) -> str:
    headers = {
        name: "..." if is_secret_variable(name, text) and not variables_in([text]) else text
        for name, text in table.get("headers", {}).items()
    }
    shown = table | {"headers": headers} if headers else table
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in shown.items())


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
    return sha256(json.dumps(value, sort_keys=True))
