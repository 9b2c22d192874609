"""All that a handler may use of the run that it serves.

What it knows of earlier requests is read from the journal, so it holds after a resume or a fork.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from workshop.events import JobsChanged
from workshop.journal import Entry, Journal
from workshop.providers import HOW_TO_GET_A_MODEL, NO_MODEL, Providers
from workshop.providers.base import ModelName, split_effort
from workshop.runtime.file_history import Copies, FileRecorder
from workshop.runtime.messages import Images, MessageLog
from workshop.runtime.outcome import OutcomeJudge
from workshop.runtime.permissions import Permissions
from workshop.runtime.private_files import PrivateFiles
from workshop.runtime.project import Project
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Request
from workshop.runtime.snapshots import Snapshots
from workshop.runtime.store import Drafts, UpdateTurns
from workshop.runtime.waits import Inbox, Waits
from workshop.tools.base import Tool
from workshop.types.errors import COULD_NOT_START, Code, Failure, NeedsTrust, Remedy, WorkshopError
from workshop.types.messages import Json
from workshop.types.options import Options
from workshop.types.records import RunSettings
from workshop.util.processes import Child
from workshop.util.text import to_json

if TYPE_CHECKING:
    from workshop.tools.shell.bash import Jobs


class Children:
    """The processes that a run's rounds and jobs start. None of them outlives the run."""

    def __init__(self, jobs_changed: Callable[[list[str]], None]) -> None:
        self._jobs_changed = jobs_changed
        self._started: list[Child] = []
        self._jobs: Jobs | None = None

    def jobs(self, run_folder: Path) -> "Jobs":
        from workshop.tools.shell.bash import Jobs

        self._jobs = self._jobs or Jobs(run_folder / "jobs.txt", self._jobs_changed)
        return self._jobs

    def has_jobs(self) -> bool:
        return bool(self._jobs and self._jobs.running)

    async def start(self, command: list[str], folder: Path, environment: dict[str, str]) -> Child:
        child = Child()
        await child.start(command, environment | {"PWD": str(folder)}, cwd=folder)
        self._started = [other for other in self._started if other.code is None] + [child]
        return child

    async def end(self) -> list[str]:
        """End them all, and describe the jobs that were still running."""
        stopped = await self._jobs.end() if self._jobs else []
        await asyncio.gather(*(child.stop() for child in self._started))
        return stopped


class NoModel(Failure):
    code = Code.NO_MODEL
    exit_code = COULD_NOT_START

    def __init__(self) -> None:
        super().__init__("internal", NO_MODEL, remedy=Remedy(hint=HOW_TO_GET_A_MODEL))


class Bindings:
    """Decides which model a request means: the selected one, a role's, or one that it names."""

    def __init__(self, providers: Providers, settings: RunSettings) -> None:
        self._providers = providers
        self._settings = settings
        self._at_launch = settings.model

    @property
    def selected(self) -> str | None:
        return self._settings.model

    def select(self, name: str) -> str:
        model = self._providers.resolve(name, self.selected)
        self._settings.model = str(model)
        self._at_launch = self._at_launch or str(model)
        self._providers.preload(model)
        return str(model)

    def resolve(self, args: Json) -> ModelName:
        """Find the model that a request names, by id or by role.

        The default is the selected one.
        """
        name = args.get("model")
        if name in self._settings.roles:
            name = self._settings.roles[name]
        elif args.get("role"):
            name = self._at_launch
        elif name is None or name in self._settings.replaced:
            name = self.selected
        if name is None:
            raise NoModel
        is_the_users = name in (self.selected, self._at_launch, *self._settings.roles.values())
        try:
            return self._providers.resolve(name, self.selected, by_agent=not is_the_users)
        except NeedsTrust:
            raise
        except WorkshopError as error:
            is_bound = args.get("model") in self._settings.roles
            flag = f"--role {args['model']}=MODEL" if is_bound else "-m MODEL"
            advice = f"; {flag} chooses another" if is_the_users else ""
            raise Failure(
                "internal", str(error), remedy=Remedy(hint=error.shell + advice)
            ) from None


class EarlierResults:
    """The recorded results of tool calls, for a reloaded file that has dropped the tool."""

    def __init__(self, journal: Journal, run: str) -> None:
        self._journal, self._run = journal, run

    def take(self, name: str, call: str) -> Json | None:
        """Return a call's recorded result. Some servers repeat an id, so each is given once."""
        results = self._by_call[name, call]
        return results.popleft() if results else None

    @cached_property
    def _by_call(self) -> dict[tuple[str, str], deque[Json]]:
        found: dict[tuple[str, str], deque[Json]] = defaultdict(deque)
        for event in map(Entry.data, self._journal.entries(self._run, kind="event")):
            if event["kind"] == "tool_result":
                kept = ("content", "trusted", "ok", "diff", "denied")
                result = {name: event[name] for name in kept if event.get(name) is not None}
                found[event["alias"], event["tool_call_id"]].append(result)
        return found


class PastAnswers:
    """What the recorded answers say of the models: which files they saw, and how they call."""

    def __init__(self, journal: Journal, run: str) -> None:
        self._journal, self._run = journal, run
        self._read_until = 0
        self._versions: dict[str, dict[str, str]] = {}  # by path, then by task, the latest last
        self._callers: set[str] = set()

    def version_seen(self, path: str, task: str) -> str | None:
        """Return the version that `task` last saw, or else the one that any task last saw.

        A task may have been handed the conversation of the task that read the file.
        """
        self._catch_up()
        by_task = self._versions.get(path, {})
        return by_task.get(task) or next(reversed(by_task.values()), None)

    def has_called_tools(self, model_id: str) -> bool:
        """Whether the model has made a real tool call, rather than writing one as text."""
        self._catch_up()
        return model_id in self._callers

    def _catch_up(self) -> None:
        for entry in self._journal.entries(self._run, after=self._read_until, kind="answer"):
            self._read_until = entry.seq
            match entry.data():
                case {"value": {"seen_files": dict(seen)}}:
                    for path, version in seen.items():
                        by_task = self._versions.setdefault(path, {})
                        by_task.pop(entry.task, None)
                        by_task[entry.task] = version
                case {"value": {"calls": _, "model": str(model), "metrics": _, **rest}}:
                    if not rest.get("was_text"):
                        self._callers.add(split_effort(model)[0])


class RunContext:
    def __init__(
        self,
        project: Project,
        recorder: Recorder,
        options: Options,
        judge: OutcomeJudge,
        *,
        is_checking_reload: bool = False,
    ) -> None:
        self.recorder, self.options, self.judge = recorder, options, judge
        self.record = recorder.run
        self.is_checking_reload = is_checking_reload  # Then nothing may change.
        self.waits = Waits(options)
        self.inbox = Inbox(recorder, self.waits, options.has_input)
        self.images = Images()
        self.message_log = MessageLog(self.images)
        self.children = Children(lambda running: recorder.emit(JobsChanged(running)))
        self.earlier_results = EarlierResults(project.journal, self.record.id)
        self.snapshots = Snapshots(recorder, project.config.data, self.children.has_jobs)
        copies = Copies(project.config.data, self.record)
        self.files = FileRecorder(
            recorder, project.journal, project.secrets.hide, copies, project.written
        )
        self.drafts = Drafts(self.record, project.config.limits.text_bytes)
        self.updates = UpdateTurns(project.update_locks)
        self.open_requests: dict[int, Request] = {}
        self.sub_agents: dict[str, Json] = {}  # by name, each as it was at its first call
        self.modules: dict[str, Json] = {}
        self.own_tools = own_tools(options)
        self.permissions = Permissions(recorder, self.waits, options, self.own_tools)
        self.private = PrivateFiles(project, self.record) if self.record.settings.baseline else None
        self.use(project)

    def use(self, project: Project) -> None:
        """Take a folder's settings as they are now."""
        self.project = project
        self.past = PastAnswers(project.journal, self.record.id)  # A reload rewrites the log.
        self.bindings = Bindings(project.providers, self.record.settings)
        self.permissions.use(project)

    async def find_tools(self, name: str) -> list[Tool]:
        if name in self.own_tools:
            return [self.own_tools[name]]
        return await self.project.toolbox.find(name)

    def record_images(self) -> None:
        while self.images.unrecorded:
            digest = self.images.unrecorded.pop()
            self.recorder.add("image", to_json({digest: self.images.urls[digest]}))


def own_tools(options: Options) -> dict[str, Tool]:
    """Make tools of the functions that the caller gave this run."""
    if not options.tools:
        return {}
    from workshop.tools.toolbox import tools_from

    return {tool.name: tool for tool in tools_from(options.tools)}
