"""A new run before it is recorded: its agent is loaded, and all that it pins is settled."""

import hashlib
import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime

from msgspec import Struct

from workshop import lua
from workshop.agentfile import Agent, build_args, defaulted
from workshop.errors import WorkshopError, did_you_mean
from workshop.files import read_limited
from workshop.journal import Entry, RunRecord, Settings, to_json
from workshop.messages import Json
from workshop.providers import Providers
from workshop.runtime import prepare
from workshop.runtime.attachments import Mail, title_of
from workshop.runtime.launch import Options, Start
from workshop.runtime.permissions import misspelt
from workshop.runtime.recorder import now
from workshop.runtime.resources import Resources
from workshop.text import decode, one_line, well_formed


class Draft(Struct, frozen=True):
    record: RunRecord
    entries: list[Entry]
    warnings: list[str]


def new_id() -> str:
    return os.urandom(6).hex()


def fingerprint(*identity: object) -> str:
    return hashlib.sha256(to_json(identity).encode()).hexdigest()


def check_name(name: str | None) -> None:
    if name is not None and (not name.strip() or name != one_line(name, 200)):
        raise WorkshopError("a run's name is one line of up to 200 characters, with single spaces")


def resolved(providers: Providers, roles: Mapping[str, str], model: str | None) -> dict[str, str]:
    return {label: str(providers.resolve(name, model)) for label, name in roles.items()}


async def draft(host: Resources, start: Start, options: Options, mail: Mail) -> Draft:
    check_name(start.name)
    entry = host.catalog.find(start.agent, paths=start.is_path_allowed)
    agent = prepare.load(entry, cache_in=host.config.data)
    args = build_args(agent, start.args, mail.first)
    supplied = _input_file(agent, start, host.config.limits.text_bytes)
    if options.output and not agent.output:
        raise WorkshopError(f"{agent.file} declares no output file; redirect stdout instead")

    warnings = prepare.announcements(agent, entry) + misspelt(options.allow, agent.source)
    if _would_ignore_input(agent, args, mail, options):
        warnings.append(f"{agent.stem} never asks for input, so it will not see all that you gave")
    for label in options.roles:
        if label not in agent.source:
            hint = did_you_mean(label, agent.roles)
            warnings.append(f"{agent.stem} does not mention the role '{label}'{hint}")
    model = _launch_model(host, agent, options, warnings)
    settings = Settings(
        store=str(options.store.resolve()) if options.store else prepare.store_key(agent, entry),
        model=model,
        roles=host.config.roles | resolved(host.providers, options.roles, model),
        budget=options.budget,
        output_name=agent.output.path if agent.output else None,
        output=str(options.output.resolve()) if options.output else None,
        path=well_formed(str(entry.path)),
        trusted=entry.trusted,
        reads_selection=agent.system is None and "selected_model" in agent.source,
        takes_input=prepare.may_take_input(agent),
        heap_bytes=host.config.limits.lua_heap_bytes,
    )
    program = await prepare.prepare(host, agent, args, settings.roles, model, warnings)
    program["defaulted"] = defaulted(agent, start.args, mail.first)
    given = prepare.given_args(program)
    settings.fingerprint = fingerprint(agent.stem, given, mail.messages, supplied)
    record = RunRecord(
        id=start.id or new_id(),
        name=start.name,
        agent=agent.stem,
        workspace=well_formed(str(host.config.workspace)),
        library=host.journal.pin(lua.library()),
        settings=settings,
        started=now(),
        updated=now(),
        title=title_of(host.without_keys(mail.first or _first_text(start.args))),
    )
    bodies = [
        ("source", {"file": agent.file, "source": agent.source}),
        *opening_of(mail),
        ("start", _start_of(record, program | supplied, host.config.limits.fanout_arms)),
    ]
    return Draft(record, as_entries(host, bodies), warnings)


def _first_text(args: Mapping[str, object]) -> str:
    return next((value for value in args.values() if isinstance(value, str)), "")


def opening_of(mail: Mail) -> list[tuple[str, Json]]:
    images: list[tuple[str, Json]] = [("image", {name: url}) for name, url in mail.images.items()]
    return [*images, ("opening", {"messages": mail.messages})]


def as_entries(host: Resources, bodies: list[tuple[str, Json]], after: int = 0) -> list[Entry]:
    return [
        Entry(seq, kind, 0, "0", now(), host.without_keys(to_json(body)))
        for seq, (kind, body) in enumerate(bodies, after + 1)
    ]


def _would_ignore_input(agent: Agent, args: str, mail: Mail, options: Options) -> bool:
    if prepare.may_take_input(agent):
        return False
    has_lines = options.more_input or len(mail.messages) > bool(mail.first)
    is_json = mail.first.lstrip().startswith("{")
    fills_no_arg = agent.args is not None and mail.first not in json.loads(args).values()
    return has_lines or bool(mail.first and fills_no_arg and not is_json)


def _input_file(agent: Agent, start: Start, limit: int) -> Json:
    if not agent.input:
        if start.input is not None:
            raise WorkshopError(f"{agent.file} declares no input file; try -a to attach it")
        return {}
    if start.input is None:
        raise WorkshopError(f"{agent.stem} needs --input FILE: {agent.input.description}")
    text = start.input
    if not isinstance(text, str):
        text = decode(read_limited(text, limit))[0]
    return {"input": {"path": agent.input.path, "text": text}}


def _launch_model(
    host: Resources, agent: Agent, options: Options, warnings: list[str]
) -> str | None:
    is_needed = prepare.may_use_a_model(agent)
    name = options.model or host.config.model or host.providers.default_model()
    if not options.model:
        name = prepare.own_model(agent, host.providers, name, warnings) or name
    try:
        model = host.providers.resolve(name) if name else None
    except WorkshopError as error:
        if options.model or (is_needed and not options.attended):
            raise
        warnings += [str(error)] if is_needed else []
        return None
    if model and is_needed and options.attended:
        host.providers.preload(model)
    return str(model) if model else None


def _start_of(record: RunRecord, program: Json, fanout_arms: int) -> Json:
    when = datetime.fromtimestamp(record.started, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")
    return {
        "lua": lua.VERSION,
        "program": program,
        "execution": record.id,
        "when": when[:-3].rstrip("0").rstrip(".") + "Z",
        "seed": int.from_bytes(os.urandom(6)),
        "nonce": os.urandom(16).hex(),
        "fanout_arms": fanout_arms,
    }
