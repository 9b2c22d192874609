"""The request for a module's source. A run pins each one when it is first required."""

from workshop.agentfile import Catalog, modules
from workshop.errors import Code, Failure, WorkshopError
from workshop.events import Event, Warned
from workshop.messages import Json
from workshop.runtime.context import RunContext
from workshop.runtime.requests import Answer, Request
from workshop.text import to_json


def load(run: RunContext, request: Request) -> Answer:
    name, warnings = request.args["name"], list[Event]()
    if name not in run.modules:
        try:
            module = modules.load(run.project.catalog, name)
        except WorkshopError as error:
            raise Failure("lua", f"require '{name}': {error}") from None
        entry = module.entry
        run.permissions.limit_trust(entry.trusted)
        if entry.shadows_builtin and not entry.trusted:
            warnings.append(Warned(f"using {entry.path} in place of the built-in module {name}"))
        pinned = {"module": name, "file": entry.file, "source": module.source}
        run.modules[name] = run.recorder.add("source", to_json(pinned)).data()
    return Answer(_for_lua(run.modules[name]), events=warnings)


def refresh(catalog: Catalog, args: Json, recorded: Json | None) -> Json | None:
    """Return today's module of that name, or the recorded one if its file is gone."""
    try:
        module = modules.load(catalog, args["name"])
    except WorkshopError as error:
        if error.code is not Code.NO_SUCH_AGENT:
            raise
        return recorded
    return {"file": module.entry.file, "source": module.source}


def label(args: Json) -> str:
    return f"the module {args['name']}"


def _for_lua(pinned: Json) -> Json:
    return {"file": pinned["file"], "source": pinned["source"]}
