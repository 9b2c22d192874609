"""One conversation in the editor: the run behind it, and what the user does to that run.

A session has the id of its first run. An agent that ends after each message gets a new run for the
next one, as /new and /undo make one too. Those runs' keys are made from that id, so that loading
the session finds them all.
"""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable, Sequence

import acp
from acp import schema
from msgspec.structs import replace

from workshop import events
from workshop.agentfile import programs
from workshop.agentfile.programs import Needs
from workshop.engine import EFFORTS, Engine, ModelInfo, Run, split_effort
from workshop.engine.new_run import run_id
from workshop.events import Event
from workshop.frontends import commands
from workshop.frontends.acp import prompts
from workshop.frontends.acp.prompts import Turns
from workshop.frontends.acp.updates import Approvals, Outbox, SessionWriter
from workshop.frontends.commands.front_end import Between, FrontEnd, Item, Items
from workshop.types.changes import Change
from workshop.types.errors import Code, WorkshopError, ignoring
from workshop.types.options import Fork, Launch, Opening, Options, Post, Resume, Start
from workshop.types.records import RunRecord
from workshop.types.state import RunState
from workshop.util.text import one_line, visible
from workshop.views.phrases import fenced

_MODEL, _EFFORT, _DEFAULT_EFFORT = "model", "effort", "default"
_LISTING_SECONDS = 2  # A session opens without the list if a provider takes longer.

_CLOSING_SECONDS = 5  # for an agent's closing code
_MOST_BUTTONS = 12  # in one question


class ModelMenu:
    def __init__(self, engine: Engine, selected: str | None) -> None:
        self.selected = selected or engine.config.model or engine.providers.default_model()
        self._engine = engine
        self._listed: list[ModelInfo] = []
        self._listing: asyncio.Task[None] | None = None

    async def fill(self, when_late: Callable[[], None]) -> None:
        """Ask the providers for their models. One that fails will say why when it is used."""
        is_late = False

        async def ask() -> None:
            self._listed, _ = await self._engine.providers.catalog()
            if is_late:
                when_late()

        self._listing = asyncio.create_task(ask())
        await asyncio.wait([self._listing], timeout=_LISTING_SECONDS)
        is_late = True

    def close(self) -> None:
        if self._listing:
            self._listing.cancel()

    def options(self) -> list[schema.SessionConfigOptionSelect]:
        if not self.selected:
            return []
        model, effort = self._parts()
        models = list(dict.fromkeys([*(listed.id for listed in self._listed), model]))
        return [
            _select(_MODEL, "Model", "model", model, models),
            _select(_EFFORT, "Effort", "thought_level", effort, [_DEFAULT_EFFORT, *EFFORTS]),
        ]

    def named_by(self, option: str, value: str) -> str:
        """Return the model's full name once `option` has `value`. A new model resets the effort."""
        if option == _MODEL:
            return value
        if option == _EFFORT and value in (_DEFAULT_EFFORT, *EFFORTS):
            return self._parts()[0] + (f":{value}" if value in EFFORTS else "")
        raise WorkshopError(
            f"there is no option '{one_line(option)}' that takes '{one_line(value)}'"
        )

    def _parts(self) -> tuple[str, str]:
        model, effort = split_effort(self.selected or "")
        return model, effort or _DEFAULT_EFFORT


def _select(
    option: str, name: str, category: str, current: str, values: list[str]
) -> schema.SessionConfigOptionSelect:
    choices = [schema.SessionConfigSelectOption(value=value, name=value) for value in values]
    return schema.SessionConfigOptionSelect(
        id=option, name=name, category=category, current_value=current, options=choices
    )


class Session(FrontEnd):
    def __init__(self, engine: Engine, client: acp.Client, agent: str, options: Options) -> None:
        self.engine, self._agent = engine, agent
        self.options = replace(options, attended=True, require_model=True)
        self._first_key = os.urandom(16).hex()
        self.id = run_id(self._first_key)
        self.outbox = Outbox(client)
        self.menu = ModelMenu(engine, options.model)
        self._writer = SessionWriter(self.outbox, engine.config.workspace)
        self._approvals = Approvals(client, self.outbox, self._writer.calls, self.cancel)
        self._records: list[RunRecord] = []
        self._run: Run | None = None
        self._turns: Turns | None = None
        self._prompting = asyncio.Lock()
        self._reloaded = asyncio.Event()
        self._starts_afresh = False  # After /new, the next message resumes no earlier run.
        self._cancels = 0
        self._title = ""

    async def start(self) -> None:
        await self._start_if_conversational()
        await self._get_ready()

    async def load(self, session_id: str, *, with_history: bool) -> None:
        self._records = [first := self.engine.find(session_id)]
        if first.workspace != str(self.engine.config.workspace):
            raise WorkshopError(f"session {session_id} belongs to the folder {first.workspace}")
        self.id = session_id
        for key in map(self._key, itertools.count(1)):
            if not (later := self._recorded(run_id(key))):
                break
            self._records.append(later)
        if with_history:
            forked = {record.parent for record in self._records}  # A fork has its own history.
            for record in self._records:
                if record.id not in forked:
                    self._replay(record)
        latest = self._records[-1]
        self.menu.selected = latest.settings.model or self.menu.selected
        self.options = replace(self.options, model=None)  # The session keeps its own.
        if latest.status != "failed" and self._can_reuse_run(latest):
            turns = await self._open(Resume(latest.id), Opening())
            if latest.status not in ("waiting", "completed"):
                turns.cancel()  # To open a conversation must not resume an interrupted turn.
        self.options = replace(self.options, model=latest.settings.model)
        await self._get_ready()
        self.outbox.open(session_id)
        await self.outbox.sent()

    async def prompt(self, blocks: Sequence[prompts.Block]) -> schema.StopReason:
        """Give the prompt a turn of its own, after that of any earlier prompt."""
        cancels, is_queued = self._cancels, self._prompting.locked()
        async with self._prompting:
            if is_queued and cancels != self._cancels:
                return "cancelled"
            if is_queued and self._run and self._run.state.question:
                raise WorkshopError(
                    "the agent has asked a question since you sent this; answer that first"
                )
            try:
                with prompts.message_of(blocks, self.engine.config.workspace) as message:
                    is_text = not getattr(blocks[0], "text", "").startswith("/")
                    turns = await self._send(message, cancels, is_text=is_text)
                if not turns:
                    return "end_turn" if cancels == self._cancels else "cancelled"
                await turns.at_rest()
                return turns.stop_reason()
            except asyncio.CancelledError:  # The editor has taken its request back.
                self.cancel()
                raise
            finally:
                await self.outbox.sent()

    def cancel(self) -> None:
        self._cancels += 1
        if self._turns:
            self._turns.cancel()

    def select(self, name: str) -> None:
        model = str(self.engine.providers.resolve(name, self.menu.selected))
        self.menu.selected, self.options = model, replace(self.options, model=model)
        if self._run:
            self._run.post(Post("model", model))

    async def close(self) -> None:
        """End as the terminal does: a question stays open, and the agent's closing code runs."""
        self.menu.close()
        if run := self._run:
            if not run.state.question:
                self.cancel()
            run.post(Post("end_input"))
            await asyncio.wait([run.begin()], timeout=_CLOSING_SECONDS)
        await self.engine.close()
        await self.outbox.close()

    async def _send(self, message: Opening, cancels: int, *, is_text: bool) -> Turns | None:
        """Hand the message to a run, which is opened if there is none, or run it as a command.

        `cancels` is the count of cancels when the prompt came. If it has grown since, this turn is
        cancelled too. A command that begins no turn gives None.
        """
        turns = self._turns
        is_answer = bool(self.state.question) and (
            is_text or not commands.built_in_name(message.text)
        )
        if turns and (turns.is_stopping or not is_text) and not is_answer:
            await turns.at_rest()  # Only then are the commands known, and an earlier stop over.
        self._writer.begin_turn()
        post = Post("message", message.text, files=message.files)
        if is_answer:
            post = Post("answer", message.text)
        elif not is_text and (command := commands.parse(message.text, self)):
            if not (own := await commands.run(*command, self)):
                return None if self._turns is turns else self._turns
            post = replace(own, files=message.files)
        if not turns or self.state.finished:
            turns = await self._open(self._next_launch(), message)
        elif cancels == self._cancels:
            turns.begin()
            turns.post(post)
        if cancels != self._cancels:
            turns.cancel()
        return turns

    async def _open(self, launch: Launch, message: Opening) -> Turns:
        return self._follow(await self.engine.open(launch, self.options, message))

    def _follow(self, run: Run) -> Turns:
        self._run, self._starts_afresh = run, False
        if not self._records or self._records[-1].id != run.id:
            self._records.append(run.record)
        self._turns = turns = Turns(run, self.warn)
        self.menu.selected = run.record.settings.model or self.menu.selected
        run.listen(lambda event: self._on_event(run, event))
        run.listen(turns.watch)
        run.begin()
        return turns

    async def _start_if_conversational(self) -> None:
        """Start a conversational agent now, to list its commands. Any other waits for a prompt."""
        catalog = self.engine.catalog
        if Needs.of(programs.load(catalog.find(self._agent, paths=True)), catalog).may_take_input:
            with ignoring(Code.BAD_ARGUMENTS):
                await self._open(self._next_start(), Opening())

    def _next_launch(self) -> Launch:
        latest = self._recorded(self._records[-1].id) if self._records else None
        if latest and self._can_reuse_run(latest) and not self._starts_afresh:
            return Resume(latest.id)
        return self._next_start()

    def _next_start(self) -> Start:
        key = self._key(len(self._records)) if self._records else self._first_key
        return Start(self._agent, is_path_allowed=True, key=key)

    def _key(self, count: int) -> str:
        return f"acp/{self.id}/{count}"

    def _can_reuse_run(self, record: RunRecord) -> bool:
        """A run that is live elsewhere counts, so that the error says where it is."""
        if record.status in ("running", "waiting"):
            return True
        return record.settings.takes_input and self.engine.can_resume(record)

    def _recorded(self, reference: str) -> RunRecord | None:
        with contextlib.suppress(WorkshopError):
            return self.engine.find(reference)
        return None

    def _replay(self, record: RunRecord) -> None:
        pictures, history = self.engine.pictures(record), self.engine.log(record).events()
        if not record.settings.takes_input:
            given = programs.given_args(self.engine.program(record))[1]
            self._writer.repeat_message(given or record.title, pictures)
        self._writer.replay(history, pictures)

    async def _get_ready(self) -> None:
        for notice in self.engine.config.notices:
            self._writer.warn(notice)
        self._show_commands()
        await self.menu.fill(when_late=self._show_models)

    def _show_commands(self) -> None:
        takes_text = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint="optional"))
        listed = [
            schema.AvailableCommand(name=name, description=description, input=takes_text)
            for name, description in self.descriptions().items()
        ]
        self.outbox.put(schema.AvailableCommandsUpdate(available_commands=listed))

    def _show_models(self) -> None:
        self.outbox.put(schema.ConfigOptionUpdate(config_options=[*self.menu.options()]))

    def _on_event(self, run: Run, event: Event) -> None:
        self._writer.show(event, run.state)
        match event:
            case events.ApprovalRequested():
                self._approvals.ask(run, event)
            case events.ApprovalAnswered():
                self._approvals.close(event)
            case events.CommandsChanged():
                self._show_commands()
            case events.ReloadRefused():
                self.warn(event.message)
            case events.ModelSelected() if event.model != self.menu.selected:
                self.menu.selected = event.model  # It was chosen by someone who has attached.
                self._show_models()
        if isinstance(event, events.Reloaded | events.ReloadRefused | events.RunFinished):
            self._reloaded.set()
        if run.record.title and not self._title:
            self._title = self._records[0].title or run.record.title
            self.outbox.put(schema.SessionInfoUpdate(title=self._title))

    # What slash commands need

    @property
    def record(self) -> RunRecord:
        if not self._records:
            raise WorkshopError("There is no run yet; send a message first")
        return self._run.record if self._run else self._records[-1]

    @property
    def state(self) -> RunState:
        if self._run:
            return self._run.state
        return RunState.of(self.engine.log(self.record).events() if self._records else [])

    @property
    def model(self) -> str | None:
        return self.menu.selected

    def say(self, text: str) -> None:
        self._writer.say(text)

    def warn(self, text: str) -> None:
        self._writer.warn(text)

    def show_list(self, title: str, items: Sequence[Item]) -> None:
        column = max((len(item.name) for item in items), default=0) + 2
        self.say(title)
        if items:
            self.say(fenced("\n".join(item.name.ljust(column) + item.detail for item in items), ""))

    def show_changes(self, title: str, changes: Sequence[Change]) -> None:
        self.say(title)
        for change in changes:
            self.say(
                fenced(visible(f"{change.kind} {change.name}\n{change.diff}".rstrip()), "diff")
            )

    def hand_back(self, text: str) -> None:
        """An agent can't write in an editor's input, so the text is shown, to be copied."""
        self.say(f"Your message was:\n\n{fenced(text, '')}")

    async def choose(self, title: str, items: Items, current: str = "") -> str | None:
        items = items if isinstance(items, Sequence) else await items
        if len(items) <= _MOST_BUTTONS:
            return await self._approvals.choose(title, items)
        self.show_list("Send the command again, followed by one of these:", items)
        return None

    async def post(self, post: Post) -> None:
        if post.kind == "model":
            self.select(post.text)
            self._show_models()
            return self.say(f"The model is now {self.model}.")
        if not self._run or self.state.finished:
            raise WorkshopError("No run is under way; send a message first")
        self._reloaded.clear()
        self._run.post(post)
        if post.kind == "reload" and not self.state.is_busy:
            await self._reloaded.wait()  # An editor may drop what comes after the prompt's end.

    async def restart(self) -> None:
        old, question = self._run, self.state.question
        await self._start_if_conversational()
        self._starts_afresh = self._run is old
        if old:
            old.post(Post("cancel" if question else "end_input"))
            await asyncio.wait([old.begin()], timeout=_CLOSING_SECONDS)
        self.say("New conversation. The model no longer sees what is above.")

    async def switch(
        self,
        launch: Fork | Resume,
        options: Options,
        title: str,
        message: str = "",
        between: Between | None = None,
    ) -> None:
        if isinstance(launch, Fork):
            launch = replace(launch, key=self._key(len(self._records)))
        run = await self.engine.open(launch, options, Opening(message))
        if self._run:
            await self._run.cancel()
        if between:
            await between(run.record)
        self.say(f"{title}.")
        self._follow(run)
