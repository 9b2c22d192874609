"""Pins a run's code for batches and workers, and moves runs to and from the workers' queue.

Whoever queues a run, or takes it from the queue, must hold its lease.
"""

import contextlib
import json
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from workshop.agentfile import AgentEntry, Catalog, parse
from workshop.agentfile.lua_names import without_comments
from workshop.events import Wait
from workshop.runtime import file_history
from workshop.runtime.handlers.tool_calls import argument
from workshop.runtime.permissions.shell_rules import only_reads
from workshop.runtime.project import Project
from workshop.runtime.requests import Reach
from workshop.runtime.resume.log import RunLog
from workshop.types.errors import Remedy, WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Options
from workshop.types.records import QueuedResume, RunRecord
from workshop.util.files import sha256
from workshop.util.text import counted, one_line, to_json, well_formed

_OF_THE_WORKER = "a worker uses its own permissions, so give `{}` to the worker"
_NOT_HERE = "a worker can't use this machine's files, so leave out `{}`"


class PinnedCatalog(Catalog):
    """Reads each file once. A pin is such a copy, in the form of a run's `source` entry."""

    def __init__(self, project: Project, agent: AgentEntry) -> None:
        super().__init__(project.config)
        self.agent = agent
        with contextlib.suppress(WorkshopError):  # A worker may not have the file.
            self.agent = _copied(agent)
        self.edited: list[str] = []  # the files that differ from their restored pins
        self.packed: str | None = None  # the hash under which workers find these copies
        self._hide_keys = project.secrets.hide
        self._entries: dict[tuple[str, str], AgentEntry] = {}
        self._recorded: dict[tuple[Path, str], AgentEntry] = {}
        self._save: Callable[[Json], object] = lambda pin: None

    def restore(self, pins: Iterable[Json]) -> None:
        """Use the copies that earlier commands made."""
        for pin in pins:
            if kind := next((kind for kind in ("name", "module") if kind in pin), None):
                entry = self._restored(pin, partial(self._todays, kind, pin[kind]))
                self._entries[kind, pin[kind]] = replace(entry, store=pin.get("store"))
            else:
                entry = self._restored(pin, lambda: self.agent)
                self.agent = replace(entry, store=pin.get("store"))

    def save_with(self, save: Callable[[Json], object]) -> None:
        """Give `save` each pin, the agent's first, and later those of newly read files."""
        self._save = save
        save(pin_of(self.agent))
        for (kind, name), entry in self._entries.items():
            save({kind: name} | pin_of(entry))

    def find(self, name: str, *, paths: bool = False) -> AgentEntry:
        # Only the main agent is looked up by path, which for an old row may be a former one.
        return self.agent if paths else self._pinned("name", name)

    def module(self, name: str) -> AgentEntry:
        return self._pinned("module", name.replace("/", "."))

    def recorded(self, path: Path, file: str) -> AgentEntry:
        if (path, file) not in self._recorded:
            self._recorded[path, file] = super().recorded(path, file)
        return self._recorded[path, file]

    def _pinned(self, kind: str, name: str) -> AgentEntry:
        if (kind, name) not in self._entries:
            entry = self._todays(kind, name)
            entry = self.agent if entry.path == self.agent.path else _copied(entry)
            self._save({kind: name} | pin_of(entry))
            self._entries[kind, name] = entry
        return self._entries[kind, name]

    def _todays(self, kind: str, name: str) -> AgentEntry:
        return super().module(name) if kind == "module" else super().find(name)

    def _restored(self, pin: Json, find: Callable[[], AgentEntry]) -> AgentEntry:
        entry = self.recorded(self._config.workspace / pin["file"], pin["file"])
        with contextlib.suppress(WorkshopError):  # The file may be gone.
            entry = find()
            # The pin has no keys in it, so the file itself is the better copy.
            if self._hide_keys((today := _copied(entry)).text()) == pin["source"]:
                return today
        self.edited.append(entry.file)
        return replace(entry, copy=pin["source"].encode(), trusted=entry.trusted and pin["trusted"])


def pin_of(entry: AgentEntry) -> Json:
    return {"file": entry.file, "source": entry.text(), "trusted": entry.trusted}


def _copied(entry: AgentEntry) -> AgentEntry:
    return replace(entry, copy=entry.text().encode())


def pack(project: Project, agent: AgentEntry) -> str:
    """Keep today's files in the journal, once for all the runs that have them, under a hash."""
    catalog = project.catalog
    if not isinstance(catalog, PinnedCatalog):
        catalog = PinnedCatalog(project, agent)
    if not catalog.packed:
        pins = {}
        for label, entry in _files_for(catalog):
            pin = label | pin_of(entry)
            if "module" not in label:
                pin["store"] = project.with_store(entry).store
            pins[to_json(label)] = project.secrets.hide(to_json(pin))
            _remember(project, entry)
        catalog.packed = project.journal.pin(pins)
    return catalog.packed


def _files_for(catalog: PinnedCatalog) -> Iterator[tuple[Json, AgentEntry]]:
    """Yield all of the project's files, since a script may compute a name.

    The user's own and the built-in ones stay out of the database, unless their name is written.
    """
    yield {}, catalog.agent
    text = catalog.agent.text()
    left = [("name", entry.name, entry.origin) for entry in catalog.entries()]
    left += [("module", name, origin) for name, origin in catalog.module_names().items()]
    while due := [
        (kind, name, origin)
        for kind, name, origin in left
        if origin == "project" or name.rpartition(".")[2] in text
    ]:
        left = [file for file in left if file not in due]
        for kind, name, _ in due:
            with contextlib.suppress(WorkshopError):  # Only a run that needs it will fail.
                entry = catalog.module(name) if kind == "module" else catalog.find(name)
                text += entry.text()
                yield {kind: name}, entry


def unpack(project: Project, record: RunRecord) -> Project:
    """Return the project with the run's own files in place of this folder's."""
    if not record.settings.code:
        return project
    pins = [json.loads(pin) for pin in project.journal.library(record.settings.code).values()]
    agent = project.catalog.recorded(Path(record.settings.path), pins[0]["file"])
    catalog = PinnedCatalog(project, agent)
    catalog.restore([pin | {"trusted": is_trusted(project, record, pin)} for pin in pins])
    return project.with_catalog(catalog)


def is_trusted(project: Project, record: RunRecord, pin: Json) -> bool:
    """Say whether this folder has had that code while it was trusted. Comments don't count."""
    catalog = project.catalog
    try:
        today = catalog.named_by(pin) or catalog.recorded(Path(record.settings.path), pin["file"])
        _remember(project, today)
        return today.trusted and _receipt(project, today, pin["source"]).exists()
    except WorkshopError:
        return False


def remember_all(project: Project) -> None:
    """Note the files as they are now, for runs that will arrive after those have been edited."""
    catalog = project.catalog
    for entry in catalog.entries():
        _remember(project, entry)
    for name in catalog.module_names():
        with contextlib.suppress(WorkshopError):
            _remember(project, catalog.module(name))


def _remember(project: Project, entry: AgentEntry) -> None:
    with contextlib.suppress(WorkshopError, OSError):
        if entry.trusted:
            receipt = _receipt(project, entry, project.secrets.hide(entry.text()))
            receipt.parent.mkdir(0o700, parents=True, exist_ok=True)
            receipt.touch()


def _receipt(project: Project, entry: AgentEntry, source: str) -> Path:
    code = to_json([well_formed(str(entry.path)), _meaning(entry, source)])
    return project.config.data / "trusted-code" / sha256(code)


def _meaning(entry: AgentEntry, source: str) -> object:
    """Reduce a file to what it does, without its comments and the numbers of its lines."""
    if entry.path.suffix == ".lua":
        return without_comments(source)
    agent = parse(source.encode(), entry.file)

    def reduced(part: object) -> object:
        if isinstance(part, tuple):
            return [reduced(member) for member in part]
        if not isinstance(part, msgspec.Struct):
            return msgspec.to_builtins(part)
        return {
            name: without_comments(value) if name == "code" else reduced(value)
            for name, value in msgspec.structs.asdict(part).items()
            if name != "line"
        }

    return reduced(replace(agent, source="", file="", warnings=()))


def check(project: Project, options: Options) -> None:
    if project.journal.is_local:
        raise WorkshopError(
            "the queue needs a journal that workers share; set [journal] url in workshop.toml",
            remedy=Remedy(hint=", or use --detach on this machine"),
        )
    for is_given, message in (
        (options.allow, _OF_THE_WORKER.format("allow")),
        (options.sandbox, _OF_THE_WORKER.format("sandbox")),
        (options.park, _OF_THE_WORKER.format("park")),
        (options.store, _NOT_HERE.format("store")),
        (options.output, _NOT_HERE.format("output")),
        (options.tools, "a queued run can't call this process's functions"),
        (options.has_input, "a queued run takes all of its input at the start"),
    ):
        if is_given:
            raise WorkshopError(message)


def assign(project: Project, record: RunRecord, agent: AgentEntry) -> None:
    """Say which workers may take the run, and with what code."""
    record.settings.project = project.config.name
    record.settings.code = pack(project, agent)


def mark(
    record: RunRecord,
    options: Options,
    answer: tuple[Wait, str] | None = None,
    args: dict[str, object] | None = None,
) -> None:
    """Mark the run as queued. Saving the record then adds its job."""
    if record.settings.output or Path(record.settings.store).is_absolute():
        raise WorkshopError(
            f"run {record.label} has a store folder or an output file that no worker can use"
        )
    was = "interrupted" if record.status == "running" else record.status
    record.outcome.order = QueuedResume(
        was, answer, options.reload, options.redo, options.unknown, args, options.stale
    )
    record.status, record.settings.queued = "queued", True


def unmark(record: RunRecord, options: Options) -> tuple[Options, tuple[Wait, str] | None]:
    """Put the record back as it was before it was queued, and return what was asked then."""
    order = record.outcome.order or QueuedResume("interrupted")
    if record.status == "queued":
        record.status = order.was
    # Permissions pass neither from a worker nor to one.
    record.outcome = replace(record.outcome, order=None, allow=(), park=False, attended=False)
    record.settings.queued = options.on_worker
    record.settings.sandbox = record.settings.accepts_edits = False
    options = replace(
        options,
        reload=options.reload or order.reload,
        redo=options.redo or order.redo,
        unknown=options.unknown or order.unknown,
        stale=options.stale or order.stale,
    )
    return options, order.answer


def adopt(project: Project, record: RunRecord, log: RunLog) -> Project:
    """Move a queued run to this folder, and return the project as the run is to see it."""
    check_project(project, record)
    settings, config = record.settings, project.config
    path = agent_path(project, record)
    if record.workspace != str(config.workspace):
        project.relocate(record, config.workspace)
    settings.path, settings.place = path, place_of(config.workspace)
    settings.sandbox = settings.accepts_edits = False
    settings.heap_bytes = min(settings.heap_bytes, config.limits.lua_heap_bytes)
    sources = (entry.data() for entry in log.of("source"))
    settings.trusted = all(is_trusted(project, record, pin) for pin in sources)
    if not settings.queued:  # It has left the workers.
        settings.project = settings.code = None
    return unpack(project, record)


def agent_path(project: Project, record: RunRecord) -> str:
    """Find the place of the run's agent in this folder."""
    path, here = Path(record.settings.path), project.config.workspace
    if path.is_relative_to(record.workspace):
        return str(here / path.relative_to(record.workspace))
    if path.is_relative_to(here):
        return str(path)
    try:
        return str(project.catalog.find(record.agent).path)
    except WorkshopError:  # It runs as a stranger's agent, and no reload looks elsewhere.
        return str(here / path.name)


def place_of(folder: Path) -> str:
    return sha256(socket.gethostname().encode() + b":" + bytes(folder))[:32]


def check_project(project: Project, record: RunRecord) -> None:
    if (name := record.settings.project) not in (None, project.config.name):
        raise WorkshopError(
            f"run {record.label} belongs to the project '{name}', and this is "
            f"'{project.config.name}'; go to that project's folder, or if this is one, set "
            f'project = "{name}" in its workshop.toml'
        )


def check_files(project: Project, record: RunRecord) -> None:
    """Refuse a run whose own changes to files are in another folder, and not in this one."""
    here = project.config.workspace
    if record.settings.place == place_of(here):
        return
    check_project(project, record)
    journal = project.journal
    last_answer = journal.last_seq(record.id, kind="answer")
    changes = file_history.live_changes(journal, record.id)
    # A change after the last answer may never have been made, which the resume finds out.
    made = {change.file: change for change in changes if change.seq < last_answer}
    for file, change in made.items():
        is_in_workspace = file.store == file_history.WORKSPACE
        if is_in_workspace and not change.has_left(file_history.content_of(here / file.path)):
            raise WorkshopError(
                f"run {record.label} changed {file.path} in {record.workspace}, and {here} on "
                f"{socket.gethostname()} does not have that version; start a worker in the first "
                "folder or copy the file over, then resume. A store's files reach every worker"
            )


def commands_left_behind(project: Project, record: RunRecord, log: RunLog) -> str | None:
    """Say which commands may have made files in the folder that the run is leaving."""
    if record.settings.place == place_of(project.config.workspace):
        return None
    answered = (log.requests[answer.request] for answer in log.of("answer"))
    lines = [argument(one.args, "command") for one in answered if one.reach is Reach.COMMAND]
    if not (lines := [line for line in lines if line and not only_reads(line)]):
        return None
    return (
        f"the run has moved here from {record.workspace}, and this folder may lack what its "
        f"{counted(len(lines), 'command')} made there; the last was: {one_line(lines[-1], 100)}"
    )
