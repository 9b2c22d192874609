"""These routes list agents, and edit agents and modules, by name and never by path."""

import asyncio
import contextlib
import hashlib
import re

from msgspec.structs import asdict, replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from workshop.agentfile import AgentEntry, catalog, check
from workshop.agentfile.catalog import BUILTIN
from workshop.agentfile.check import ModuleCheck
from workshop.agentfile.parser import parse
from workshop.frontends.http import Body, JsonReply, upload_bytes
from workshop.frontends.panel.routes import Routes
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.util.files import read_limited, write_atomically
from workshop.util.text import decode, size


class CreateBody(Body):
    name: str
    original: str | None = None
    source: str | None = None  # to write in place of the starter


class DeleteBody(Body):
    version: str


class CheckBody(Body):
    source: str


class SaveBody(CheckBody):
    version: str  # of the file as it was opened


class AgentRoutes(Routes):
    def routes(self) -> list[Route]:
        return [
            Route("/agents", self.listing),
            Route("/agents", self.create, methods=["POST"]),
            Route("/agents/{name}", self.read),
            Route("/agents/{name}", self.save, methods=["POST"]),
            Route("/agents/{name}/check", self.check, methods=["POST"]),
            Route("/agents/{name}/delete", self.delete, methods=["POST"]),
            Route("/modules/{module}/delete", self.delete, methods=["POST"]),
            Route("/modules/{module}", self.read),
            Route("/modules/{module}", self.save, methods=["POST"]),
            Route("/modules/{module}/check", self.check, methods=["POST"]),
        ]

    async def listing(self, request: Request) -> Response:
        agents = await asyncio.to_thread(list, map(_description, self._offered.entries()))
        with contextlib.suppress(WorkshopError):  # The list of models tells of broken settings.
            self._engine.refresh()
        config = self._engine.config
        return JsonReply(
            {
                "agents": agents,
                "workspace": str(config.workspace),
                "has_model": bool(config.model),
                "upload_bytes": upload_bytes(self._limit),
            }
        )

    async def create(self, request: Request) -> Response:
        body = await CreateBody.of(request, self._limit)
        original = self._engine.catalog.find(body.original) if body.original else None
        name = catalog.clean_name(body.name)
        text = original.load().source if original and body.source is None else body.source
        catalog.create(self._engine.config, name, text)
        return JsonReply({"name": name})

    async def read(self, request: Request) -> Response:
        return JsonReply(_opened(self._entry(request)))

    async def check(self, request: Request) -> Response:
        body, entry = await CheckBody.of(request, self._limit), self._entry(request)
        data, modules = _encoded(body.source, entry), ModuleCheck(self._engine.catalog)
        warnings: list[str] = []
        if name := request.path_params.get("module"):
            faults = await asyncio.to_thread(modules.of_module, name, body.source)
        else:
            faults, warnings = await asyncio.to_thread(
                check.examine, lambda: parse(data, entry.file), modules
            )
        used = [
            {"name": module, "file": found.file}
            for module, found in modules.found.items()
            if module != name
        ]
        found = {"faults": list(map(asdict, faults)), "warnings": list(map(_as_fault, warnings))}
        return JsonReply(found | {"modules": used})

    async def save(self, request: Request) -> Response:
        body, entry = await SaveBody.of(request, self._limit), self._entry(request)
        old = read_limited(entry.path, entry.max_bytes)
        source = body.source.replace("\n", "\r\n") if b"\r\n" in old else body.source
        data, path = _encoded(source, entry), entry.path
        if _version(old) != body.version and old != data:
            return _conflict(entry)
        if entry.origin == "builtin":
            path = self._engine.config.project_agents / path.relative_to(BUILTIN)
        try:
            write_atomically(path, data)
        except OSError as error:
            raise WorkshopError(f"can't write {path}: {error.strerror}") from None
        return JsonReply(_opened(self._entry(request)))

    async def delete(self, request: Request) -> Response:
        body, entry = await DeleteBody.of(request, self._limit), self._entry(request)
        if entry.origin != "project":
            raise WorkshopError(f"{entry.file} is not this project's, so it can't be deleted here")
        if _version(read_limited(entry.path, entry.max_bytes)) != body.version:
            return _conflict(entry)
        try:
            entry.path.unlink()
        except OSError as error:
            raise WorkshopError(f"can't delete {entry.file}: {error.strerror}") from None
        return JsonReply({})

    def _entry(self, request: Request) -> AgentEntry:
        if name := request.path_params.get("module"):
            return replace(self._engine.catalog.module(name), name=name)
        return self._engine.catalog.find(request.path_params["name"])


def _conflict(entry: AgentEntry) -> Response:
    return JsonReply({"error": f"{entry.file} has changed since you opened it"}, 409)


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
    return about | {
        "description": agent.description,
        # Lists, since a JavaScript object may reorder its keys.
        "args": agent.args and [{"name": name, **asdict(arg)} for name, arg in agent.args.items()],
        "roles": [{"name": name, **asdict(role)} for name, role in agent.roles.items()],
        "input": agent.input and asdict(agent.input),
        "model": agent.model,
    }


def _opened(entry: AgentEntry) -> Json:
    data = read_limited(entry.path, entry.max_bytes)
    return {
        "name": entry.name,
        "origin": entry.origin,
        "shadows_builtin": entry.shadows_builtin,
        "file": entry.file,
        "source": decode(data)[0].replace("\r\n", "\n"),
        "version": _version(data),
    }


def _encoded(source: str, entry: AgentEntry) -> bytes:
    if len(data := source.encode()) > entry.max_bytes:
        raise WorkshopError(f"an agent's file may have up to {size(entry.max_bytes)}; shorten it")
    return data


def _version(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
