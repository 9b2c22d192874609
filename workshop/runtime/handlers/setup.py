"""Requests for what the project and the user have set up: instructions, skills, modules and agents.

None of this is asked about, so the user's own files go only to a run that is trusted.
"""

import asyncio
import contextlib
import datetime
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path

from workshop.agentfile import Catalog, build_args, modules, parse, programs, skills
from workshop.agentfile.skills import Bounds, Instructions, read_text
from workshop.events import Event, Warned
from workshop.runtime import project
from workshop.runtime.context import RunContext
from workshop.runtime.handlers.tool_calls import ToolContext
from workshop.runtime.requests import Answer, Request
from workshop.tools.base import Result, ToolError, View
from workshop.tools.cutting import by_offset, count_lines, for_model
from workshop.types.errors import Code, Failure, NeedsTrust, WorkshopError, did_you_mean, ignoring
from workshop.types.messages import Json, without_none
from workshop.util.files import real_path
from workshop.util.git import GitError, git, repository_root, split
from workshop.util.text import to_json, well_formed

NOTHING = {"instructions": [], "skills": [], "prompts": [], "has_search": False}
_GIT_SECONDS, _MOST_CHANGES = 2, 20


def instructions(run: RunContext, request: Request) -> Answer:
    folder, files = _folder(run, request), Instructions(run.permissions.is_closed)
    files.add_project(repository_root(folder), folder)
    if files.unreadable:
        raise ToolError(files.unreadable[0])
    texts = (f"From {file['file']}:\n\n{file['text']}" for file in _for_lua(run, files))
    return Answer("\n\n".join(texts))


def nested_instructions(run: RunContext, request: Request) -> Answer:
    folder, files = _folder(run, request), Instructions(run.permissions.is_closed)
    if "\0" not in (path := request.args["path"]):
        files.add_project(repository_root(folder), real_path(folder / path), below=folder)
    return Answer(_for_lua(run, files), events=_warnings(files.unreadable + files.refused))


def everything(run: RunContext, request: Request) -> Answer:
    config, folder, shelf = run.project.config, _folder(run, request), _shelf(run, request)
    files = Instructions(run.permissions.is_closed)
    if run.permissions.is_trusted:
        files.add_personal(config.user_file.parent)
    files.add_project(repository_root(folder), folder)
    found = {
        "instructions": _for_lua(run, files),
        "skills": [_listed(skill) for skill in shelf.skills().values()],
        "prompts": [_listed(prompt) for prompt in shelf.prompts().values()],
        "unused": [well_formed(name) for name in shelf.sub_agents()],
        "has_search": bool(config.web.search or config.web.search_url),
    }
    return Answer(found, events=_warnings(files.unreadable + files.refused + shelf.problems))


async def environment(run: RunContext, request: Request) -> Answer:
    folder = _folder(run, request)
    state = await asyncio.to_thread(_git_state, folder, request.args.get("changes", False))
    found = without_none(
        date=datetime.date.today().isoformat(),
        system=f"{platform.system().replace('Darwin', 'macOS')} {platform.machine()}",
        attended=run.waits.can_ask,
        git=state,
    )
    return Answer(found)


def _git_state(folder: Path, with_changes: bool) -> Json | None:
    def ask(*arguments: str, variables: dict[str, str] | None = None) -> bytes:
        return git(folder, *arguments, variables=variables, seconds=_GIT_SECONDS)

    state: Json = {}
    if not (repository_root(folder) / ".git").exists():
        return None
    with contextlib.suppress(GitError, subprocess.TimeoutExpired):
        state["branch"] = ask("branch", "--show-current").decode(errors="replace").strip()
        if with_changes:
            # Nobody has approved this, so none of the repository's filters may run.
            settings = split(ask("config", "--list", "--name-only", "-z"))
            filters = [name for name in settings if name.startswith("filter.")]
            variables = {"GIT_CONFIG_COUNT": str(len(filters)), "GIT_NO_LAZY_FETCH": "1"}
            for at, name in enumerate(filters):
                variables |= {f"GIT_CONFIG_KEY_{at}": name, f"GIT_CONFIG_VALUE_{at}": ""}
            options = "--porcelain", "--no-renames", "--ignore-submodules=all", "."
            status = ask("--no-optional-locks", "status", *options, variables=variables)
            lines = status.decode(errors="replace").splitlines()
            state |= {"changes": lines[:_MOST_CHANGES], "changed": len(lines)}
    return state or None


def prompt(run: RunContext, request: Request) -> Answer:
    found = _named("prompt", _shelf(run, request).prompts(), request.args["name"])
    return Answer(run.project.secrets.hide(found.body))


def skill(run: RunContext, request: Request) -> Answer:
    found = _named("skill", _shelf(run, request).skills(), request.args["name"])
    file = request.args.get("file")
    text = _file_of(found, file, run.permissions.is_closed) if file else found.body
    text = _page(text, max(1, request.args.get("offset", 1)), ToolContext(run, request))
    return Answer({"text": text, "folder": well_formed(str(found.path.parent))})


def _file_of(skill: skills.Skill, name: str, is_closed: Callable[[Path], bool]) -> str:
    folder = skill.path.parent
    all_bounds = Bounds(folder, is_closed), skill.place.bounds
    if "\0" in name or not all(bounds.holds(folder / name) for bounds in all_bounds if bounds):
        raise ToolError(f"{name} is not a readable file of the skill; name one within its folder")
    try:
        if (path := folder / name).is_dir():
            return "\n".join(
                well_formed(child.name) + "/" * child.is_dir() for child in sorted(path.iterdir())
            )
        if not path.is_file():
            raise ToolError(f"the skill has no file {name}; the file '.' lists those that it has")
        text = read_text(path)
    except (OSError, WorkshopError) as error:
        raise ToolError(str(error)) from None
    if "\0" in text:
        raise ToolError(f"{name} is binary; it is at {path}")
    return text


def _page(text: str, first: int, context: ToolContext) -> str:
    rest = "\n".join(text.split("\n")[first - 1 :])
    return for_model(Result(rest, view=View(rest=by_offset(first, count_lines(text)))), context)


def _folder(run: RunContext, request: Request) -> Path:
    context = ToolContext(run, request)
    return real_path(
        context.folder if context.is_inside(context.folder) else Path(run.record.workspace)
    )


def _shelf(run: RunContext, request: Request) -> skills.SkillLibrary:
    config, folder = run.project.config, _folder(run, request)
    root = repository_root(folder)
    bounds = None if config.project_trusted else Bounds(root, run.permissions.is_closed)
    own = skills.user_places(config) if run.permissions.is_trusted else []
    # The home folder may be the project, and what is in it is then still the user's.
    places = skills.project_places(root, folder, bounds)
    places = [other for other in places if other.folder not in (place.folder for place in own)]
    return skills.SkillLibrary(places + own, config, run.permissions.is_closed)


def _named(kind: str, items: dict[str, skills.Skill], name: str) -> skills.Skill:
    if name not in items:
        raise ToolError(f"there is no {kind} '{name}'{did_you_mean(name, items)}")
    return items[name]


def _listed(item: skills.Skill) -> Json:
    return without_none(
        name=item.name,
        description=item.description,
        for_model=item.is_for_model,
        for_user=item.is_for_user,
        built_in=item.place.is_built_in,
        dialect=item.place.dialect,
        arguments=item.arguments,
    )


def _for_lua(run: RunContext, files: Instructions) -> list[Json]:
    hide = run.project.secrets.hide
    return [
        {"file": file.file, "text": hide(file.text), "imported": file.is_import}
        for file in files.found
    ]


def _warnings(problems: list[str]) -> list[Event]:
    return [Warned(well_formed(problem)) for problem in problems]


def load_module(run: RunContext, request: Request) -> Answer:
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
    return Answer(_module_for_lua(run.modules[name]), events=warnings)


def refresh_module(catalog: Catalog, args: Json, recorded: Json | None) -> Json | None:
    """Return today's module of that name, or the recorded one if its file is gone."""
    with ignoring(Code.NO_SUCH_AGENT):
        module = modules.load(catalog, args["name"])
        return {"file": module.entry.file, "source": module.source}
    return recorded


def _module_for_lua(pinned: Json) -> Json:
    return {"file": pinned["file"], "source": pinned["source"]}


async def load_agent(run: RunContext, request: Request) -> Answer:
    args, settings, name = request.args, run.record.settings, request.args["name"]
    is_new, warnings = name not in run.sub_agents, list[str]()
    try:
        pinned = run.sub_agents.get(name) or _find(run, name, warnings)
        agent = parse(pinned["source"].encode(), pinned["file"])
        if agent.input:
            raise WorkshopError(f"it needs the input file {agent.input.path}")
        text = build_args(agent, args.get("args") or {}, args.get("text", ""))
        own_model = project.own_model(agent, run.project.providers, settings.model, warnings)
        model = str(run.bindings.resolve(args)) if "model" in args else settings.model
        program = await project.prepare_program(
            run.project, agent, text, settings.roles, model, warnings, run.own_tools
        )
    except NeedsTrust:
        raise
    except WorkshopError as error:
        raise Failure("lua", f"agents.run('{name}'): {error}") from None
    if is_new:
        run.sub_agents[name] = run.recorder.add("source", to_json(pinned)).data()
    program |= without_none(store=pinned["store"], model=own_model)
    return Answer(program, events=[Warned(text) for text in warnings if is_new])


def _find(run: RunContext, name: str, warnings: list[str]) -> Json:
    entry = run.project.catalog.find(name)
    agent = programs.load(entry)
    warnings += programs.announcements(agent, entry) + run.project.follow_move(entry, agent)
    run.permissions.limit_trust(entry.trusted)
    store = programs.store_key(agent, run.project.with_store(entry), run.record.settings.user)
    return {"name": name, "file": agent.file, "source": agent.source, "store": store}


def refresh_agent(catalog: Catalog, args: Json, recorded: Json | None) -> Json | None:
    """Return the program of today's file of that name, or the recorded one if it is gone."""
    if recorded is None:
        return None
    try:
        entry = catalog.find(args["name"])
    except WorkshopError as error:
        if error.code is not Code.NO_SUCH_AGENT:
            raise
        return recorded
    agent = programs.load(entry)
    text = build_args(agent, args.get("args") or {}, args.get("text", ""))
    kept = without_none(store=recorded["store"], model=recorded.get("model"))
    return programs.program_like(recorded, agent, text) | kept
