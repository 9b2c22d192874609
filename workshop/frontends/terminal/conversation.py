"""One attended run in the terminal: its view, its `!` commands, and what has yet to be sent."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from workshop import config, events
from workshop.engine import CommandOutput, Engine, Run, Servers, Workspace
from workshop.events import Event
from workshop.frontends.commands.front_end import agents_commands, is_built_in
from workshop.frontends.terminal import activity, cards
from workshop.frontends.terminal.asking import Asked
from workshop.frontends.terminal.run_view import RunView
from workshop.frontends.terminal.scroll import Card
from workshop.frontends.terminal.theme import Row, is_dumb
from workshop.types.errors import WorkshopError
from workshop.types.messages import as_one_message, file_block
from workshop.types.options import Options, Post
from workshop.types.records import RunRecord
from workshop.util.text import one_line

# Markdown's picture, and a line of nothing but exclamation marks, are messages.
SHELL_LINE = re.compile(r"(?P<marks>!!?)(?![!\[])\s*(?P<command>\S.*)", re.DOTALL)
_LIVE_CHARACTERS = 4000

POLL_SECONDS = 0.5


class Conversation:
    def __init__(
        self,
        engine: Engine,
        run: Run,
        options: Options,
        heading: Callable[[int], list[Row]],
        changed: Callable[[], None],
        *,
        verbose: bool,
        echo: bool,
    ) -> None:
        self.record = run.record
        self.state = run.state
        self.opened = time.monotonic()
        # Later runs inherit these options, but not the flags for how this one was resumed.
        self.options = replace(options, reload=False, redo=False, unknown=None, stale=None)
        self.view = RunView(self.state, verbose=verbose, echo=echo)
        self.view.expand_hint = "" if is_dumb() else " · Ctrl-O"
        self.workspace = engine.workspace(run.record)
        self.shell_commands = ShellCommands(self.workspace, self.view, changed)
        self.handed_back: list[str] = []  # text for the editor
        self.unsent = ""  # handed back just now, and lost if the terminal closes
        self.attachments: list[str] = []  # for the next message
        self.drawn_asked: Asked | None = None  # what was open when rows were last taken
        self.misanswered: Asked | None = None  # The text that was handed back may answer it.
        self.saved_files = SavedFiles(engine, run.record, is_new=run.is_local and not run.history())
        self.known_windows: dict[str | None, int | None] = {}  # looked up, by model
        self.stays_open = False  # when its run has ended
        self.is_ending = False  # at the operator's wish
        self._is_abandoned = False
        self._is_reloading = False
        self._answered_question: events.QuestionAsked | None = None
        self._answered_request: events.InputRequested | None = None
        self._run = run
        self._changed = changed
        self._replaced_commands: set[str] = set()  # of which the user has been told
        self.view.scroll.add(Card(heading, once=True))
        self.view.draw_recap(run.history(), self.record.label)
        self._warn_of_replaced_commands()
        run.listen(self._on_event)
        self.finished = asyncio.ensure_future(run.finish())

    @property
    def agent(self) -> str:
        return self.record.agent

    @property
    def model(self) -> str | None:
        return self.state.model if self.state.started else self.record.settings.model

    @property
    def window(self) -> int | None:
        """The size of the model's context window in tokens, if it is known."""
        return self.state.window or self.known_windows.get(self.model)

    @property
    def servers(self) -> Servers:
        return self._run.servers

    @property
    def is_busy(self) -> bool:
        return self.state.is_busy

    @property
    def is_working(self) -> bool:
        """Whether a turn, or a shell command of the operator's, is under way."""
        return self.is_busy or self.shell_commands.is_running

    @property
    def is_ready(self) -> bool:
        """Whether the agent waits for input, and nothing has been sent to it yet."""
        request = self.state.input_request
        is_open = request is not None and request is not self._answered_request
        return is_open and not (self._is_reloading and not self.is_busy)

    @property
    def asked(self) -> Asked | None:
        """What the operator is to answer next."""
        unanswered = (
            asked for asked in self.state.questions.values() if asked is not self._answered_question
        )
        return self.state.approval or next(unanswered, None)

    @property
    def is_parked(self) -> bool:
        """Whether the run has ended, and its tab stays open for a command such as /reload."""
        return self.stays_open and self.finished.done()

    @property
    def can_resume(self) -> bool:
        """Whether this run, now finished, has anything to resume."""
        status, state = self.finished.result().status, self.state
        if status in ("cancelled", "interrupted"):
            has_spent = state.total_tokens > self.record.carried.total_tokens
            return bool(state.messages or has_spent or state.context_tokens)
        if status == "completed" and self.is_ending:
            return bool(state.messages)
        return self.finished.result().remedy is not None

    def take_rows(self, width: int, most: int | None = None) -> list[Row]:
        rows = [row for row, _ in self.view.scroll.take(width, most)]
        self.drawn_asked = self.asked
        return rows

    def post(self, post: Post) -> None:
        if not self.finished.done():
            self._run.post(post)
            if post.kind in ("message", "queue", "end_input"):
                self._answered_request = self.state.input_request
            elif post.kind == "answer":
                self._answered_question = self.state.questions.get(post.name)
            self._is_reloading |= post.kind == "reload"
            self.is_ending |= post.kind in ("end_input", "cancel")

    def stop(self) -> bool:
        """Stop the operator's shell command, or else the turn. Return whether there was either."""
        if self.shell_commands.is_running:
            self.shell_commands.stop()
        elif self.is_busy:
            self.post(Post("stop"))
        else:
            return False
        return True

    def end(self, *, keep_question: bool = False) -> None:
        """End the run. With `keep_question`, one that only waits for an answer is left waiting."""
        if not self._run.is_local:
            return self._run.leave()  # It continues in its own process.
        only_waits = self.state.question and not (self.state.rounds or self.is_ending)
        if self.is_busy and not (keep_question and only_waits):
            self.post(Post("stop"))
        self.post(Post("end_input"))

    def offer_reload(self) -> None:
        """Suggest /reload if one of the run's files has been saved."""
        if self._is_reloading or (self.is_ending and not self.is_parked):
            return
        if files := self.saved_files.newly_changed():
            has, pronoun = ("has", "it") if len(files) == 1 else ("have", "them")
            named = files if len(files) <= 2 else [files[0], f"{len(files) - 1} other files"]
            self.view.tell(
                cards.note, f"{' and '.join(named)} {has} changed; /reload takes {pronoun}."
            )
            self._changed()

    def abandon(self) -> None:
        """Cancel quietly. The agent's closing code must not act on what is being taken back."""
        self._is_abandoned = True
        self.post(Post("stop"))  # this hands back the untaken messages
        self.post(Post("cancel"))

    def _warn_of_replaced_commands(self) -> None:
        for name in filter(is_built_in, agents_commands(self.state)):
            if name not in self._replaced_commands:
                self._replaced_commands.add(name)
                warning = f"{self.agent} has its own /{name}, which replaces the built-in command."
                self.view.tell(cards.warning, warning)

    def _hand_back(self, text: str) -> None:
        self.handed_back.append(text)
        self.unsent = text

    def _on_event(self, event: Event) -> None:
        # A warning still matters then, since it names the jobs that end with the run.
        if not self._is_abandoned or isinstance(event, events.Warned):
            self.view.draw(event)
        match event:
            case events.ModelSelected():
                self.options = replace(self.options, model=event.model)
            case events.InputRequested() | events.InputTaken():
                self.unsent = ""
            case events.Reloaded() | events.ReloadRefused() if self._is_reloading:
                self._is_reloading = False
                self.saved_files.start_over()
            case events.CommandsChanged():
                self._warn_of_replaced_commands()
            case events.TypedBack():
                self._hand_back(event.text)
            case events.RunFinished():
                if self._is_reloading and not self.is_ending and event.status != "running":
                    self.view.tell(cards.note, "The run ended before it could be reloaded.")
                self._is_reloading = False
                untaken = as_one_message(self.state.steering + self.state.queued)
                if untaken and event.status == "running":  # we only stopped following it
                    self.view.tell(cards.note, f"The agent will still get: {untaken}")
                elif untaken:
                    self._hand_back(untaken)
        self._changed()


class ShellCommands:
    """The commands that the operator runs with `!`, one at a time, and their unsent output."""

    def __init__(self, workspace: Workspace, view: RunView, changed: Callable[[], None]) -> None:
        self.unsent: list[tuple[str, str]] = []  # a name and a text, for the next message
        self.held: list[tuple[str, Callable[[], None]]] = []  # each line, and how to act on it
        self._workspace, self._view, self._changed = workspace, view, changed
        self._task: asyncio.Task[None] | None = None
        self._stop = asyncio.Event()
        self._command = self._latest_output = ""

    @property
    def is_running(self) -> bool:
        return self._task is not None

    @property
    def was_stopped(self) -> bool:
        return self._stop.is_set()

    def start(self, line: re.Match[str], then: Callable[[], None]) -> None:
        self._command, self._latest_output = line["command"].strip(), ""
        self._stop.clear()
        self._task = asyncio.create_task(self._run(then, is_shared=line["marks"] == "!"))

    def stop(self) -> None:
        self._stop.set()

    def with_output(self, message: str) -> str:
        """Add the unsent output to a message, in the form that an attached file has."""
        files = [file_block(name, text) for name, text in self.unsent]
        return "\n\n".join(filter(None, (message, *files)))

    def live_rows(self, width: int) -> list[Row]:
        if not self.is_running:
            return []
        return ["", *activity.shell_command(self._command, self._latest_output, width)]

    async def _run(self, then: Callable[[], None], *, is_shared: bool) -> None:
        try:
            output = await self._workspace.run(self._command, self._take, self._stop)
        except WorkshopError as error:
            self._view.tell(cards.error, error.in_shell)
            self.stop()
        else:
            text = _with_ending(output)
            draw = partial(cards.shell_command, self._command, text, ok=output.exit_code == 0)
            self._view.tell_in_brief(draw)
            if is_shared:
                name = f"output of `{one_line(self._command, 60)}`".replace('"', "'")
                self.unsent.append((name, f"$ {self._command}\n{text}"))
        self._task = None
        then()
        self._changed()

    def _take(self, text: str) -> None:
        self._latest_output = (self._latest_output + text)[-_LIVE_CHARACTERS:]
        self._changed()


def _with_ending(output: CommandOutput) -> str:
    text = output.text.rstrip()
    if output.exit_code == 0:
        return text or "(no output)"
    ending = "[Stopped]" if output.exit_code is None else f"[Exit code {output.exit_code}]"
    return f"{text}\n{ending}" if text else ending


class SavedFiles:
    """Watches a run's files. It parses and compares them only when a size or a time changes."""

    def __init__(self, engine: Engine, record: RunRecord, *, is_new: bool) -> None:
        """The files of a run that is not new may have been edited since it last ran."""
        self._engine, self._run = engine, record.id
        self._file = Path(record.settings.path)
        settings = engine.config
        if Path(record.workspace) != settings.workspace:
            with contextlib.suppress(WorkshopError):
                settings = config.load(Path(record.workspace))
        self._folders = settings.user_agents, settings.project_agents
        self._seen = self._stamps() if is_new else None
        self._reported: list[str] = []

    def newly_changed(self) -> list[str]:
        """Return the files that differ from the run's, and that have not been returned before."""
        if (stamps := self._stamps()) == self._seen:
            return []
        self._seen, reported = stamps, self._reported
        with contextlib.suppress(WorkshopError):  # /reload will say what is wrong
            self._reported = self._engine.changed_files(self._engine.find(self._run))
        return [file for file in self._reported if file not in reported]

    def start_over(self) -> None:
        """Take the files as they are now for the baseline, since a reload is what reads them."""
        self._seen, self._reported = self._stamps(), []

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        files, stamps = [self._file], {}
        for folder in self._folders:
            with contextlib.suppress(OSError):
                files += [folder / name for name in os.listdir(folder) if name[0] != "."]
        for file in files:
            with contextlib.suppress(OSError):
                status = file.stat()
                stamps[file] = status.st_mtime_ns, status.st_size
        return stamps
