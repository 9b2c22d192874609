"""These routes list agents, and edit agents and modules, by name and never by path."""

import asyncio
import contextlib
import re
from typing import Literal

from msgspec.structs import asdict, replace
from starlette.responses import Response

from workshop.agentfile import AgentEntry, catalog
from workshop.agentfile.check import ModuleCheck, examine
from workshop.agentfile.parser import parse
from workshop.frontends.panel.routes import Panel, Reply, Routes, as_json
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.util.files import read_limited, sha256, write_atomically, writing
from workshop.util.text import decode, size

Kind = Literal["agents", "modules"]
routes = Routes()


@routes.get("/agents")
async def listing(panel: Panel) -> Json:
    agents = await asyncio.to_thread(list, map(_description, panel.offered.entries()))
    with contextlib.suppress(WorkshopError):  # The list of models tells of broken settings.
        panel.engine.refresh()
    return {
        "agents": agents,
        "workspace": str(panel.engine.config.workspace),
        "has_model": bool(panel.engine.config.model),
        "upload_bytes": panel.upload_bytes,
    }


@routes.post("/agents")
async def create(
    panel: Panel, name: str, original: str | None = None, source: str | None = None
) -> Json:
    """Write `source`, a copy of `original`, or else the starter."""
    engine, name = panel.engine, catalog.clean_name(name)
    if original and source is None:
        source = engine.catalog.find(original).load().source
    catalog.create(engine.config, name, source)
    return {"name": name}


@routes.get("/{kind}/{name}")
async def read(panel: Panel, kind: Kind, name: str) -> Json:
    entry = _entry(panel, kind, name)
    data = read_limited(entry.path, entry.max_bytes)
    return {
        "name": entry.name,
        "origin": entry.origin,
        "shadows_builtin": entry.shadows_builtin,
        "file": entry.file,
        "source": decode(data)[0].replace("\r\n", "\n"),
        "version": sha256(data),
    }


@routes.post("/{kind}/{name}/check")
async def check(panel: Panel, kind: Kind, name: str, source: str) -> Json:
    entry, modules = _entry(panel, kind, name), ModuleCheck(panel.engine.catalog)
    data, warnings = _encoded(source, entry), list[str]()
    if kind == "modules":
        faults = await asyncio.to_thread(modules.of_module, name, source)
        modules.found.pop(name, None)
    else:
        faults, warnings = await asyncio.to_thread(
            examine, lambda: parse(data, entry.file), modules
        )
    return {
        "faults": list(map(asdict, faults)),
        "warnings": list(map(_as_fault, warnings)),
        "modules": [{"name": name, "file": used.file} for name, used in modules.found.items()],
    }


@routes.post("/{kind}/{name}")
async def save(panel: Panel, kind: Kind, name: str, source: str, version: str) -> Reply:
    """`version` is that of the file as it was opened."""
    entry = _entry(panel, kind, name)
    old, path = read_limited(entry.path, entry.max_bytes), entry.path
    data = _encoded(source.replace("\n", "\r\n") if b"\r\n" in old else source, entry)
    if sha256(old) != version and old != data:
        return _conflict(entry)
    if entry.origin == "builtin":
        path = panel.engine.config.project_agents / path.relative_to(catalog.BUILTIN)
    with writing(path):
        write_atomically(path, data)
    return await read(panel, kind, name)


@routes.post("/{kind}/{name}/delete")
async def delete(panel: Panel, kind: Kind, name: str, version: str) -> Reply:
    entry = _entry(panel, kind, name)
    if entry.origin != "project":
        raise WorkshopError(f"{entry.file} is not this project's, so it can't be deleted here")
    if sha256(read_limited(entry.path, entry.max_bytes)) != version:
        return _conflict(entry)
    try:
        entry.path.unlink()
    except OSError as error:
        raise WorkshopError(f"can't delete {entry.file}: {error.strerror}") from None
    return {}


def _entry(panel: Panel, kind: Kind, name: str) -> AgentEntry:
    files = panel.engine.catalog
    return files.find(name) if kind == "agents" else replace(files.module(name), name=name)


def _conflict(entry: AgentEntry) -> Response:
    return as_json({"error": f"{entry.file} has changed since you opened it"}, 409)


def _as_fault(warning: str) -> Json:
    """Give a warning, which starts with its file and line, the fields of a fault."""
    file, line, message = re.split(r":(\d+): ", warning, maxsplit=1)
    return {"file": file, "line": int(line), "message": message}


def _description(entry: AgentEntry) -> Json:
    about = {"name": entry.name, "origin": entry.origin}
    try:
        agent = entry.load()
    except WorkshopError as error:
        return about | {"error": str(error)}
    # These are lists, since a JavaScript object may reorder its keys.
    args = [{"name": name, **asdict(arg)} for name, arg in (agent.args or {}).items()]
    return about | {
        "description": agent.description,
        "args": None if agent.args is None else args,
        "roles": [{"name": name, **asdict(role)} for name, role in agent.roles.items()],
        "input": agent.input and asdict(agent.input),
        "model": agent.model,
    }


def _encoded(source: str, entry: AgentEntry) -> bytes:
    if len(data := source.encode()) > entry.max_bytes:
        raise WorkshopError(f"an agent's file may have up to {size(entry.max_bytes)}; shorten it")
    return data
