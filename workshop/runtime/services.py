"""What the host does for each kind of request. These names and their fields are the format."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from workshop.agentfile import build_args, parse
from workshop.errors import Failure, WorkshopError
from workshop.journal import to_json
from workshop.messages import Json
from workshop.providers import NO_MODEL
from workshop.runtime import prepare, schemas
from workshop.runtime.attachments import Images
from workshop.runtime.bindings import Bindings
from workshop.runtime.effects import Effects
from workshop.runtime.inbox import Inbox
from workshop.runtime.launch import Options
from workshop.runtime.permissions import Permissions
from workshop.runtime.recorder import Recorder, now
from workshop.runtime.requests import Answer, Asked, without_none
from workshop.runtime.resources import Resources
from workshop.runtime.rounds import Rounds
from workshop.runtime.transcript import Transcript
from workshop.runtime.verdict import Verdict


class Services:
    def __init__(
        self,
        host: Resources,
        recorder: Recorder,
        options: Options,
        inbox: Inbox,
        bindings: Bindings,
    ) -> None:
        self._host, self._recorder, self._run = host, recorder, recorder.run
        self.options = options
        self.inbox, self.bindings = inbox, bindings
        self.verdict = Verdict(options.attended)
        self.images = Images()
        self.transcript = Transcript(self.images)
        is_here = Path(self._run.workspace).is_relative_to(host.config.project)
        self.permissions = Permissions(recorder, options, host.config.allow if is_here else ())
        effects = Effects(host, recorder, self.permissions, self.images)
        self.rounds = rounds = Rounds(effects, bindings, self.transcript)
        self.sub_agents: dict[str, Json] = {}  # by name, each as it was at its first call

        # Done at the moment when Lua is given the answer, so they happen in the journal's order.
        self.immediate: dict[str, Callable[[Asked], Answer]] = {
            "events": self._events,
            "instructions": effects.instructions,
            "now": lambda _: Answer(now()),
            "steering": inbox.take_steering,
            "store": self._store,
            "ui": self._ui,
            "validate": self._validate,
        }
        self.waiting: dict[str, Callable[[Asked], Awaitable[Answer]]] = {
            "agent": self._agent,
            "input": self._input,
            "model": rounds.facts,
            "round": rounds.perform,
            "sleep": _sleep,
            "timer": _sleep,
            "tool": effects.call_tool,
            "tools": effects.look_up_tools,
            "worktree": effects.worktree,
        }

    def record_images(self) -> None:
        while self.images.unrecorded:
            digest = self.images.unrecorded.pop()
            self._recorder.add("image", to_json({digest: self.images.urls[digest]}))

    def _events(self, asked: Asked) -> Answer:
        after, task = min(asked.args.get("last", 0), 2**32), asked.args["task"]
        entries = self._host.journal.entries(self._run.id, after=after)
        own = (entry for entry in entries if entry.is_event and entry.task == task)
        events = (entry.event(self._run.id) for entry in own)
        return Answer([without_none(**e) for e in events if not e["kind"].startswith("run_")])

    def _store(self, asked: Asked) -> Answer:
        store = self._host.store(self._run, asked.args.get("store"))
        return Answer(
            store.perform(asked.args, asked.intent, lambda it: self._recorder.intend(asked, it))
        )

    def _ui(self, _: Asked) -> Answer:
        model = self.bindings.selected
        events = []
        if model is None and self._run.settings.reads_selection:
            self.verdict.lacked_a_model = True
            if self.options.attended:
                events.append({"kind": "warning", "message": NO_MODEL})
        state = without_none(selected_model=model, workspace_root=self._run.workspace)
        return Answer(state, events=events)

    def _validate(self, asked: Asked) -> Answer:
        return Answer(schemas.argument_problem(asked.args["value"], asked.args["schema"]))

    async def _input(self, asked: Asked) -> Answer:
        return Answer({}) if self.verdict.is_stalled else await self.inbox.take(asked)

    async def _agent(self, asked: Asked) -> Answer:
        args, settings, host = asked.args, self._run.settings, self._host
        is_new, warnings = args["name"] not in self.sub_agents, list[str]()
        try:
            pinned = self.sub_agents.get(args["name"]) or self._find(args["name"], warnings)
            agent = parse(pinned["source"].encode(), pinned["file"])
            if agent.input:
                raise WorkshopError(f"it needs the input file {agent.input.path}")
            text = build_args(agent, args.get("args") or {}, args.get("text", ""))
            own_model = prepare.own_model(agent, host.providers, settings.model, warnings)
            model = str(self.bindings.resolve(args)) if "model" in args else settings.model
            program = await prepare.prepare(host, agent, text, settings.roles, model, warnings)
        except WorkshopError as error:
            raise Failure("lua", f"agents.run('{args['name']}'): {error}") from None
        if is_new:
            self.sub_agents[args["name"]] = self._recorder.add("source", to_json(pinned)).data()
        program |= without_none(store=pinned["store"], model=own_model)
        events = [{"kind": "warning", "message": text} for text in warnings if is_new]
        return Answer(program, events=events)

    def _find(self, name: str, warnings: list[str]) -> Json:
        entry = self._host.catalog.find(name)
        agent = prepare.load(entry)
        warnings += prepare.announcements(agent, entry)
        # Tasks share one VM, so the run is only as trustworthy as the least of its agents.
        self._run.settings.trusted &= entry.trusted
        store = prepare.store_key(agent, entry)
        return {"name": name, "file": agent.file, "source": agent.source, "store": store}


async def _sleep(asked: Asked) -> Answer:
    await asyncio.sleep(asked.time + asked.args["seconds"] - time.time())
    return Answer()
