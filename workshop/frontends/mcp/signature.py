"""Turns an agent's args into a tool's schema, and a call's arguments into the start of a run."""

from workshop.agentfile import Agent
from workshop.agentfile.agent import Arg
from workshop.errors import WorkshopError
from workshop.launch import Opening, Start
from workshop.messages import Json, without_none
from workshop.text import one_line, well_formed

TEXT = "text"


def schema(agent: Agent) -> Json:
    args = _args(agent)
    properties = {
        name: without_none(type=arg.type, description=arg.description or None, default=arg.default)
        for name, arg in args.items()
    }
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name, arg in args.items() if _is_required(arg)],
        "additionalProperties": False,
    }


def launch(agent: Agent, arguments: Json) -> tuple[Start, Opening]:
    args = _args(agent)
    given = {name: value for name, value in arguments.items() if value is not None}
    problems = [f"has no argument '{one_line(name)}'" for name in given if name not in args][:10]
    for name, arg in args.items():
        if name not in given and _is_required(arg):
            problems.append(f"needs the argument '{name}'")
        elif arg.type == "string" and not isinstance(given.get(name, ""), str):
            problems.append(f"needs '{name}' to be a string")
    if problems:
        takes = ", ".join(args) or "none"
        raise WorkshopError(f"{agent.stem} {' and '.join(problems)}; it takes {takes}")
    supplied = well_formed(given.pop(_input_name(agent))) if agent.input else None
    text = well_formed(given.pop(TEXT, "")) if agent.args is None else ""
    return Start(agent.stem, args=given, input=supplied), Opening(text)


def _args(agent: Agent) -> dict[str, Arg]:
    text = Arg("string", optional=agent.system is None, description="What to tell the agent")
    args = {TEXT: text} if agent.args is None else dict(agent.args)
    if agent.input:
        about = f"The text of {agent.input.path}: {agent.input.description}"
        args[_input_name(agent)] = Arg("string", description=about)
    return args


def _input_name(agent: Agent) -> str:
    name = "input"
    while name in (agent.args or {}):
        name += "_file"
    return name


def _is_required(arg: Arg) -> bool:
    return not arg.optional and arg.default is None
