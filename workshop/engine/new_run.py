"""Prepares a new run, by loading its agent and settling all that it pins, and then records it."""

import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from workshop import lua
from workshop.agentfile import Agent, AgentEntry, build_args, defaulted, programs
from workshop.agentfile.arguments import check_args, json_object
from workshop.agentfile.programs import Needs
from workshop.engine import queueing
from workshop.engine.follower import Follower
from workshop.events import MAIN_TASK, Warned
from workshop.journal import Entry
from workshop.providers import HOW_TO_GET_A_MODEL, NO_MODEL, Providers
from workshop.runtime.context import own_tools
from workshop.runtime.local_run import LocalRun
from workshop.runtime.messages import InitialInput, input_text, title_of
from workshop.runtime.permissions import misspelt
from workshop.runtime.project import Project, own_model, prepare_program
from workshop.runtime.recorder import now
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan
from workshop.types.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.types.messages import Json, without_none
from workshop.types.options import Options, Start
from workshop.types.records import RunRecord, RunSettings
from workshop.util.files import sha256
from workshop.util.text import ENCODING_FLAG, Decoder, one_line, to_json, well_formed

NO_INPUT = InitialInput("", [], {}, ())


class NewRun(Struct, frozen=True):
    record: RunRecord
    entries: list[Entry]
    warnings: dict[str, str]  # with what a terminal adds to each
    set_up: Callable[[], None] | None = None  # This makes its files, once it is known to be new.


class LoadedAgent(NamedTuple):
    entry: AgentEntry
    agent: Agent
    needs: Needs
    store: str

    @classmethod
    def of(cls, project: Project, entry: AgentEntry, user: str | None = None) -> "LoadedAgent":
        agent = programs.load(entry, cache_in=project.config.data)
        store = programs.store_key(agent, project.with_store(entry), user)
        return cls(entry, agent, Needs.of(agent, project.catalog), store)

    def settings(self, options: Options) -> RunSettings:
        """Return the settings that a run and a batch of this agent both begin with."""
        return RunSettings(
            store=str(options.store.resolve()) if options.store else self.store,
            budget=options.budget,
            output_name=self.agent.output.path if self.agent.output else None,
            path=well_formed(str(self.entry.path)),
            trusted=self.entry.trusted,
        )


def run_id(key: str | None) -> str:
    """Make a run's id, which is random unless a key fixes it for every process."""
    return sha256(key)[:12] if key else os.urandom(6).hex()


async def create(
    project: Project, new: NewRun, options: Options, initial: InitialInput
) -> LocalRun | Follower | None:
    """Record the run for this process or a worker, or return None if its name or id is taken."""
    if options.queue:
        new.warnings.update(dict.fromkeys(initial.guesses, ENCODING_FLAG))
        return await _create_for_workers(project, new)
    record, journal = new.record, project.journal
    lease = journal.own(record.id, record.label)
    try:
        if not (_set_up(project, new) and journal.create(record, new.entries)):
            lease.release()
            return None
        run = LocalRun(project, record, lease, Plan(RunLog(record.id, new.entries)), options)
    except BaseException:
        lease.release()
        raise
    run.open_with(initial, is_recorded=True)
    for warning, shell in new.warnings.items():
        run.warn(warning, shell)
    return run


async def _create_for_workers(project: Project, new: NewRun) -> Follower | None:
    record, journal = new.record, project.journal
    queueing.mark(record, Options())
    if not _set_up(project, new):
        return None
    notes = [("note", Warned(*warning).as_body()) for warning in new.warnings.items()]
    entries = [*new.entries, *as_entries(project, notes, after=new.entries[-1].seq)]
    is_created = await journal.off_loop(lambda: journal.create(record, entries))
    return Follower(journal, record) if is_created else None


def _set_up(project: Project, new: NewRun) -> bool:
    """Make any files that the run begins with, or return False if its name or id is taken."""
    if new.set_up:
        record, journal = new.record, project.journal
        if journal.with_id(record.id) or (record.name and journal.named(record.name)):
            return False
        new.set_up()
    return True


def fingerprint(*identity: object) -> str:
    return sha256(to_json(identity))


def check_name(name: str | None) -> None:
    if name is not None and (not name.strip() or name != one_line(name, 200)):
        raise WorkshopError("a run's name is one line of up to 200 characters, with single spaces")


def resolved(providers: Providers, roles: Mapping[str, str], model: str | None) -> dict[str, str]:
    return {label: str(providers.resolve(name, model)) for label, name in roles.items()}


async def started(
    project: Project,
    start: Start,
    options: Options,
    initial: InitialInput,
    loaded: LoadedAgent | None = None,
    given_id: str | None = None,
) -> NewRun:
    check_name(start.name)
    is_in_a_batch = loaded is not None
    loaded = loaded or LoadedAgent.of(
        project, project.catalog.find(start.agent, paths=start.is_path_allowed), start.user
    )
    entry, agent, needs, _ = loaded
    tools = own_tools(options)
    check_args(start.args, project.config.limits.text_bytes)
    args = build_args(agent, start.args, initial.first)
    decoder = Decoder(options.encoding)
    supplied = _input_file(agent, start, project.config.limits.text_bytes, decoder)
    if options.output and not agent.output:
        raise WorkshopError(f"{agent.file} declares no output file; redirect stdout instead")

    warnings = programs.announcements(agent, entry) + misspelt(options.allow, agent.source)
    if not (options.store or is_in_a_batch):  # A batch does this once for all of its rows.
        warnings += project.follow_move(entry, agent)
    if not needs.may_take_input and _would_ignore_input(agent, args, initial, options):
        warnings.append(f"{agent.stem} never asks for input, so it will not see all that you gave")
    for label in options.roles:
        if label not in agent.source:
            hint = did_you_mean(label, agent.roles)
            warnings.append(f"{agent.stem} does not mention the role '{label}'{hint}")
    model = launch_model(project, loaded, options, warnings)
    settings = replace(
        loaded.settings(options),
        model=model,
        roles=project.config.roles | resolved(project.providers, options.roles, model),
        output=str(options.output.resolve()) if options.output else None,
        sandbox=options.sandbox,
        accepts_edits=options.accepts_edits,
        reads_selection=needs.reads_selection,
        takes_input=needs.may_take_input,
        user=start.user,
        heap_bytes=project.config.limits.lua_heap_bytes,
    )
    if isinstance(start.input, Path) and start.input.is_file():  # A pipe can't be read again.
        settings.input = well_formed(str(start.input.resolve()))
        settings.encoding = options.encoding
    if isinstance(options.budget, str):  # Any other model is checked before its first round.
        named = [settings.roles[label] for label in options.roles]
        for name in filter(None, [model if needs.needs_selection else None, *named]):
            await project.providers.pricing.require(project.providers.resolve(name))
    program = await prepare_program(project, agent, args, settings.roles, model, warnings, tools)
    program["defaulted"] = defaulted(agent, start.args, initial.first)
    given = programs.given_args(program)
    settings.fingerprint = fingerprint(agent.stem, given, initial.messages, supplied)
    given_texts = [*start.args.values(), supplied.get("input", {}).get("text")]
    record = RunRecord(
        id=given_id or run_id(start.key),
        name=start.name,
        agent=agent.stem,
        workspace=well_formed(str(project.config.workspace)),
        library=project.journal.pin(lua.library()),
        settings=settings,
        started=now(),
        updated=now(),
        title=title_of(project.secrets.hide(initial.first or _first_text(given_texts))),
    )
    if options.queue:
        queueing.assign(project, record, entry)
    bodies = [
        ("source", {"file": agent.file, "source": agent.source}),
        *opening_of(initial),
        ("start", _start_of(record, program | supplied, project.config.limits.fanout_arms)),
    ]
    guesses = dict.fromkeys(decoder.guesses, ENCODING_FLAG)
    return NewRun(record, as_entries(project, bodies), dict.fromkeys(warnings, "") | guesses)


def _first_text(values: list[object]) -> str:
    return next((value for value in values if isinstance(value, str)), "")


def opening_of(initial: InitialInput) -> list[tuple[str, Json]]:
    images: list[tuple[str, Json]] = [
        ("image", {name: url}) for name, url in initial.images.items()
    ]
    return [*images, ("opening", {"messages": initial.messages})]


def as_entries(project: Project, bodies: list[tuple[str, Json]], after: int = 0) -> list[Entry]:
    return [
        Entry(seq, kind, 0, MAIN_TASK, now(), project.secrets.hide(to_json(body)))
        for seq, (kind, body) in enumerate(bodies, after + 1)
    ]


def _would_ignore_input(agent: Agent, args: str, initial: InitialInput, options: Options) -> bool:
    has_lines = options.more_input or len(initial.messages) > bool(initial.first)
    is_json = initial.first.lstrip().startswith("{")
    declared = None if agent.args is None else json_object(args)
    fills_no_arg = declared is not None and initial.first not in declared.values()
    return has_lines or bool(initial.first and fills_no_arg and not is_json)


def _input_file(agent: Agent, start: Start, limit: int, decoder: Decoder) -> Json:
    if not agent.input:
        if start.input is not None:
            raise WorkshopError(
                f"{agent.file} declares no input file; attach it instead",
                remedy=Remedy(hint=" with -a"),
            )
        return {}
    if start.input is None:
        raise WorkshopError(
            f"{agent.stem} needs its input: {agent.input.description}",
            remedy=Remedy(hint="; give it with --input FILE"),
        )
    return {"input": {"path": agent.input.path, "text": input_text(start.input, limit, decoder)}}


def launch_model(
    project: Project, loaded: LoadedAgent, options: Options, warnings: list[str]
) -> str | None:
    is_needed = loaded.needs.may_use_a_model
    name = options.model or project.config.model or project.providers.default_model()
    if not options.model:
        name = own_model(loaded.agent, project.providers, name, warnings) or name
    try:
        model = project.providers.resolve(name) if name else None
    except WorkshopError as error:
        if options.model or (is_needed and (options.require_model or not options.attended)):
            raise
        if is_needed:
            warnings.append(str(error))
        model = None
    if not model and options.require_model and loaded.needs.needs_selection:
        raise WorkshopError(NO_MODEL, code=Code.NO_MODEL, remedy=Remedy(hint=HOW_TO_GET_A_MODEL))
    if model and is_needed and options.attended:
        project.providers.preload(model)
    return str(model) if model else None


def _start_of(record: RunRecord, program: Json, fanout_arms: int) -> Json:
    when = datetime.fromtimestamp(record.started, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")
    return {
        "lua": lua.VERSION,
        "program": program,
        "execution": record.id,
        **without_none(user=record.settings.user),
        "when": when[:-3].rstrip("0").rstrip(".") + "Z",
        "seed": int.from_bytes(os.urandom(6)),
        "nonce": os.urandom(16).hex(),
        "fanout_arms": fanout_arms,
    }
