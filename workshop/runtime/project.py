"""One folder's settings, and the agents, models and tools that its runs share."""

import asyncio
import contextlib
import copy
import glob
import json
import os
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakValueDictionary

from msgspec.structs import replace

from workshop.agentfile import Agent, AgentEntry, Catalog, programs
from workshop.config import Config, load
from workshop.config.mcp_servers import NO_LENT_SERVERS, LentServers, secrets_of
from workshop.journal import Journal, JournalError
from workshop.providers import Providers
from workshop.runtime import file_history
from workshop.runtime.file_history import FileChange
from workshop.runtime.folder_store import FolderStore
from workshop.tools.base import ToolError
from workshop.types.errors import Failure, NeedsTrust, Remedy, WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.files import real_path, sha256, write_atomically
from workshop.util.text import well_formed

if TYPE_CHECKING:
    from workshop.journal.postgres.journal import PostgresJournal
    from workshop.runtime.store import DatabaseStore
    from workshop.tools.toolbox import Toolbox


class _Place(NamedTuple):
    """Where an agent with a store last ran, and how to know it after a move."""

    file: str
    version: str  # a digest of the file's text and time
    folder: str  # the device and inode

    @classmethod
    def of(cls, file: Path, source: str) -> "_Place":
        folder, version = file.parent.stat(), sha256(f"{file.stat().st_mtime_ns} {source}")
        return cls(
            str(real_path(file.parent) / file.name), version, f"{folder.st_dev}:{folder.st_ino}"
        )

    @classmethod
    def read(cls, note: Path) -> "_Place | None":
        try:
            return cls(*json.loads(note.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


def _with_users(store: Path) -> list[Path]:
    """List a store and those of its served users, as far as they exist."""
    users = store.parent.glob(f"{glob.escape(store.name)}@*")
    return [folder for folder in (store, *users) if folder.is_dir()]


def _take_over(store: Path, notes: Path, here: _Place, is_trusted: bool) -> list[str]:
    """Link a new store to the one that its agent has left behind, or else name those it may be."""
    warnings = []
    for note in sorted(notes.glob(f"{glob.escape(store.name[:-8])}{'?' * 8}")):
        old, former = store.with_name(note.name), _Place.read(note)
        if not former or os.path.exists(former.file) or not (folders := _with_users(old)):
            continue
        if former.version == here.version or (is_trusted and former.folder == here.folder):
            for folder in folders:
                with contextlib.suppress(FileExistsError):  # Another process was quicker.
                    store.with_name(store.name + folder.name[len(old.name) :]).symlink_to(
                        folder.name
                    )
            note.unlink(missing_ok=True)
            return []
        warnings.append(
            f"this agent starts with an empty store, {store}. If it has moved from {former.file}, "
            f"copy in the files of {old}"
        )
    return warnings[:3]


class Project:
    def __init__(
        self,
        config: Config,
        journal: Journal,
        family: list["Project"] | None = None,
        lent: LentServers = NO_LENT_SERVERS,
    ) -> None:
        self._lent = lent
        self.family = [] if family is None else family  # every project of one engine
        self.family.append(self)
        self._tool_files = _tool_files(config)
        self.config = config
        self.catalog = Catalog(config)
        self.providers = Providers(config, journal.throttle)
        self.secrets = self.providers.secrets
        for secret in chain(lent.secrets, *map(secrets_of, config.mcp.values())):
            self.secrets.add(secret)
        self.journal = journal
        self.written: dict[Path, tuple[int, ...] | None] = {}
        # What the rows of a batch have found of changed files. Only a pinned copy keeps that.
        self.surveys: dict[str, Any] | None = None
        self.update_locks = WeakValueDictionary[tuple[Path, str], asyncio.Lock]()

    def afresh(self, folder: Path | None = None) -> "Project":
        """Read a folder's settings again. Equal settings share one project, and its servers."""
        if not (folder and folder.is_dir()):
            folder = self.config.workspace
        loaded = self._lent.added_to(load(folder))
        identity = loaded, _tool_files(loaded)
        same = (
            project for project in self.family if (project.config, project._tool_files) == identity
        )
        return next(same, None) or Project(loaded, self.journal, self.family, self._lent)

    def with_catalog(self, catalog: Catalog) -> "Project":
        _ = self.toolbox  # It is made now, so that the copy shares it and it gets closed.
        pinned = copy.copy(self)
        pinned.catalog, pinned.surveys = catalog, {}
        return pinned

    def with_store(self, agent: AgentEntry) -> AgentEntry:
        """Settle an agent's store. Trusted checkouts that share a journal have the same one."""
        key, config = programs.lasting_store_key(agent), self.config
        is_ours = agent.origin in ("project", "path") and agent.path.is_relative_to(config.project)
        if is_ours and agent.trusted and not (agent.store or self.journal.is_local):
            file = well_formed(str(agent.path.relative_to(config.project)))
            key = cast("PostgresJournal", self.journal).store_of(config.name, file, key)
        return replace(agent, store=key)

    def follow_move(self, entry: AgentEntry, agent: Agent) -> list[str]:
        """Give an agent the store that it had before its folder moved, and list any doubts.

        A name alone proves nothing, since a stranger's agent could take it. The file must be the
        same down to its time, or else be a trusted one in the same folder under a new name.
        """
        key = programs.lasting_store_key(entry)
        has_no_place = agent.store == "run" or entry.origin in ("builtin", "user")
        if has_no_place or not (self.journal.is_local and entry.path.is_file()):
            return []
        store = self.config.data / key
        note = self.config.data / "store-places" / store.name
        try:
            here = _Place.of(entry.path, agent.source)
            if (known := _Place.read(note)) == here:
                return []
            is_new = not (known or _with_users(store))
            warnings = _take_over(store, note.parent, here, entry.trusted) if is_new else []
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(note, json.dumps(here).encode(), 0o600)
        except OSError as error:
            return [f"the store of {agent.stem} can't follow a move: {error.strerror}"]
        return warnings

    @cached_property
    def toolbox(self) -> "Toolbox":
        from workshop.tools.toolbox import Toolbox

        return Toolbox(self.config, self.secrets.add)

    def run_folder(self, run: RunRecord) -> Path:
        return self.config.data.joinpath("runs", run.id)

    def worktrees_folder(self, run: RunRecord) -> Path:
        return self.run_folder(run) / "worktrees"

    def store_folder(self, run: RunRecord, key: str | None = None) -> Path:
        """Return the folder of the run's own store, or with `key` that of a sub-agent's."""
        key = key or run.settings.store
        if key.startswith("run/"):
            return self.run_folder(run) / "stores" / key.removeprefix("run/")
        return self.config.data / key  # the folder of --store is absolute

    def store(self, run: RunRecord, key: str | None = None) -> "FolderStore | DatabaseStore":
        folder, limit = self.store_folder(run, key), self.config.limits.text_bytes
        if self.journal.is_local or Path(key or run.settings.store).is_absolute():
            return FolderStore(folder, limit, self.secrets)
        from workshop.runtime.store import DatabaseStore

        shared = cast("PostgresJournal", self.journal)
        name = str(folder.relative_to(self.config.data))
        return DatabaseStore(shared, name, run.id, limit, self.secrets)

    def relocate(self, record: RunRecord, folder: Path) -> None:
        """Update the record of a run whose project has moved to `folder`."""
        if not folder.is_dir():
            raise WorkshopError(
                f"{folder} is not a folder; give the new place of {record.workspace}"
            )
        old, new, settings = Path(record.workspace), real_path(folder), record.settings

        def moved(path: str) -> str:
            return (
                str(new / Path(path).relative_to(old)) if Path(path).is_relative_to(old) else path
            )

        def own_store() -> str:
            user = settings.user if "@" in settings.store else None
            return programs.store_key_for(user, programs.store_key_at(Path(settings.path)))

        is_its_store = settings.store == own_store()
        record.workspace, settings.path = str(new), moved(settings.path)
        settings.former_workspaces = [*settings.former_workspaces, str(old)]
        settings.output = settings.output and moved(settings.output)
        settings.store = moved(settings.store)
        if is_its_store:
            # A store is found by the place of its agent's file, so new runs there get it by a link.
            link = self.config.data / own_store()
            with contextlib.suppress(OSError):  # The agent has a store there already.
                if self.store_folder(record).is_dir():
                    link.symlink_to(Path(settings.store).name)

    def take_back(
        self, run: RunRecord, changes: Sequence[FileChange], *, only_check: bool = False
    ) -> None:
        """Put one file back as it was before these changes of it, or raise `CantTakeBack`."""
        file, folders = changes[0].file, changes[0].folders
        try:
            if file.store == file_history.WORKSPACE:
                now = file_history.content_of(path := Path(run.workspace, file.path))
                if (earlier := file_history.without(changes, now)) != now and not only_check:
                    file_history.put(path, earlier, folders)
                return
            with self.store(run, file.store_key).opened(to_change=True) as files:
                now = files.get(file.path)
                if (earlier := file_history.without(changes, now)) != now and not only_check:
                    files.put(file.path, earlier, folders)
        except JournalError:
            raise
        except (OSError, WorkshopError) as error:
            raise file_history.CantTakeBack(str(error)) from None

    def kept_output(self, run: RunRecord) -> Path:
        """Where a completed run has its own copy of an output that other runs may write over."""
        return self.run_folder(run) / "kept-output"

    def output(self, run: RunRecord) -> str | None:
        """Return the text of the agent's output file, or None if it declares none."""
        if not (name := run.settings.output_name):
            return None
        if run.status == "completed" and (kept := self.kept_output(run)).is_file():
            return kept.read_bytes().decode()
        try:
            return str(self.store(run).perform({"action": "read", "path": name}))
        except Failure as error:
            raise WorkshopError(f"the agent left no output: {error}") from None

    async def close(self) -> None:
        if "toolbox" in vars(self):
            await self.toolbox.close()
        await self.providers.close()


def _tool_files(config: Config) -> list[tuple[Path, int]]:
    files = (file for folder in config.tool_folders for file in sorted(folder.glob("*.py")))
    return [(file, file.stat().st_mtime_ns) for file in files if file.is_file()]


def own_model(
    agent: Agent, providers: Providers, selected: str | None, warnings: list[str]
) -> str | None:
    """Resolve a prose agent's `model:`. An unusable one, such as `sonnet`, only gets a warning."""
    name = agent.model
    if not name:
        return None
    try:
        if name.isalpha():
            raise WorkshopError("write it as provider/model")
        return str(providers.resolve(name, selected, by_agent=True))
    except NeedsTrust:
        raise
    except WorkshopError as error:
        warnings.append(f"{agent.file}: using the selected model in place of '{name}': {error}")
        return None


async def _role_gaps(
    agent: Agent, providers: Providers, roles: Mapping[str, str], selected: str | None
) -> dict[str, str]:
    """Describe what the models lack, each with the label of its role."""
    gaps = {}
    for label, role in agent.roles.items():
        name, thinking = roles.get(label, selected), programs.wants_thinking(role)
        if name is None or (role.min_context is None and thinking is None):
            continue
        info = await providers.info(providers.resolve(name, selected))
        advice = "choose another model"
        if role.min_context and info.context and info.context < role.min_context:
            gap = (
                f"role '{label}' needs a window of {role.min_context:,} tokens, "
                f"and {name} has {info.context:,}; {advice}"
            )
            gaps[gap] = label
        if thinking is not None and info.thinks == ("never" if thinking else "always"):
            wanted = "thinking" if thinking else "no-thinking"
            gap = f"role '{label}' asks for {wanted}, and {name} {info.thinks} thinks; {advice}"
            gaps[gap] = label
    return gaps


async def prepare_program(
    project: Project,
    agent: Agent,
    args: str,
    roles: Mapping[str, str],
    selected: str | None,
    warnings: list[str],
    own_tools: Container[str] = (),
) -> Json:
    """Return the program that Lua runs. `own_tools` are those that the caller gave this run."""
    project.config.require_trust_for_a_run()
    gaps = programs.bind_tools(agent)[2]
    unmet = await _role_gaps(agent, project.providers, roles, selected)
    if gaps or unmet:
        flags = " ".join(f"--role {label}=MODEL" for label in dict.fromkeys(unmet.values()))
        lines = [f"{agent.file}: RequirementsUnmet", *gaps, *unmet]
        raise WorkshopError("\n  ".join(lines), remedy=Remedy(hint=flags and f" with {flags}"))
    prepared = programs.program(agent, args, roles)
    for name in programs.offered(agent):
        try:
            if name not in own_tools:
                await project.toolbox.find(name)
        except ToolError as error:
            from workshop.tools.toolbox import NoSuchTool

            # A file may name another assistant's tool. One that is set up here must work.
            if not isinstance(error, NoSuchTool):
                raise WorkshopError(f"{agent.file} needs the tool '{name}': {error}") from None
            warnings.append(f"{agent.file}: {error}")
            prepared["offered"].remove(name)
            prepared.setdefault("unknown_tools", []).append(name)
    return prepared
