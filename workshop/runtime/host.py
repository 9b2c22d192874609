"""Starting, resuming and forking runs."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from workshop import lua
from workshop.agentfile import Agent, build_args
from workshop.agentfile import Entry as AgentEntry
from workshop.errors import Failure, WorkshopError, did_you_mean
from workshop.files import read_limited
from workshop.journal import Entry, RunRecord, Settings, to_json
from workshop.messages import Json
from workshop.runtime import prepare
from workshop.runtime.attachments import Images
from workshop.runtime.launch import Opening, Options, Start
from workshop.runtime.past import Past, fork_point, resume_point
from workshop.runtime.recorder import now
from workshop.runtime.resources import Resources
from workshop.runtime.run import FinishedRun, Run, check_size, collect_output
from workshop.runtime.store import CHANGES
from workshop.text import decode, one_line, printable, well_formed

NOTHING = Opening()


class Host(Resources):
    async def start(self, start: Start, options: Options, opening: Opening = NOTHING) -> Run:
        """A new run. Its name, if it has one, must be free."""
        run = await self.start_once(start, options, opening, may_repeat=False)
        assert isinstance(run, Run)
        return run

    async def start_once(
        self, start: Start, options: Options, opening: Opening = NOTHING, may_repeat: bool = True
    ) -> Run | FinishedRun:
        """A new run, or the one that the same start has already made under this name."""
        if start.name is not None and (
            not start.name.strip() or start.name != one_line(start.name, 200)
        ):
            raise WorkshopError(
                "a run's name is one line of up to 200 characters, with single spaces"
            )
        entry = self.catalog.find(start.agent, paths=start.is_path_allowed)
        agent = prepare.load(entry)
        images = Images()
        first, messages = self._messages(opening, images, options)
        args = build_args(agent, start.args, first)
        supplied = self._input_file(agent, start)
        fingerprint = hashlib.sha256(to_json([agent.stem, args, messages, supplied]).encode())

        warnings = list(agent.warnings)
        settings = self._settings(agent, entry, options, warnings)
        settings.fingerprint = fingerprint.hexdigest()
        program = await prepare.prepare(agent, args, self.providers, settings.roles, settings.model)
        record = RunRecord(
            id=_new_id(),
            name=start.name,
            agent=agent.stem,
            workspace=well_formed(str(self.config.workspace)),
            library=self.journal.pin(lua.library()),
            settings=settings,
            started=now(),
            updated=now(),
            title=one_line(first or args),
        )
        bodies = [
            ("source", {"file": agent.file, "source": agent.source}),
            *(("image", {digest: url}) for digest, url in images.urls.items()),
            ("opening", {"messages": messages}),
            ("start", self._start_of(record, program | supplied)),
        ]
        entries = [
            Entry(seq, kind, 0, "0", record.started, to_json(body))
            for seq, (kind, body) in enumerate(bodies, 1)
        ]
        lock = self.journal.own(record.id, record.label)
        if not self.journal.create(record, entries):
            lock.release()
            return self._repeat(record, options, may_repeat)
        run = Run(self, record, lock, Past.read(entries), options)
        run.open_with(messages, files=() if first else opening.files)
        if entry.shadows_builtin:
            run.warn(f"using {entry.path} in place of the built-in {entry.name}")
        for warning in warnings:
            run.warn(warning)
        return run

    def resume(
        self, reference: str, options: Options, opening: Opening = NOTHING
    ) -> Run | FinishedRun:
        found = self.journal.find(reference)
        lock = self.journal.own(found.id, found.label)
        try:
            record = self.journal.find(found.id)  # as its last owner left it
            if record.status == "running":
                record.status = "interrupted"
            entries = self.journal.entries(record.id, superseded=True)
            images = Images()
            first, messages = self._messages(opening, images, options)
            has_input = options.attended or options.more_input
            cut = resume_point(record, entries, bool(messages), has_input)
            if cut is None:
                if messages:
                    raise WorkshopError(
                        f"run {record.label} has ended and takes no more input; "
                        f"try: workshop fork {record.label} --at N TEXT"
                    )
                lock.release()
                return self._finished(record, entries, options, retell=False)
            past = Past.read(entries, cut)
            run = Run(self, record, lock, past, options, self._adjust(record, options))
            run.open_with(
                [*past.unread_opening(), *messages], images.urls, () if first else opening.files
            )
            return run
        except BaseException:
            lock.release()
            raise

    def fork(
        self,
        reference: str,
        at: int,
        options: Options,
        opening: Opening = NOTHING,
        name: str | None = None,
    ) -> Run:
        """A new run that is this one up to just before its `at`th message."""
        parent = self.journal.find(reference)
        entries = self.journal.entries(parent.id)
        cut = fork_point(parent, entries, at)
        images = Images()
        first, messages = self._messages(opening, images, options)
        kept = [entry for entry in Past.read(entries, cut).kept if not _is_finish(entry)]
        record = replace(
            parent,
            id=_new_id(),
            name=name,
            settings=replace(parent.settings, fingerprint="", output=None),
            started=now(),
            updated=now(),
            status="running",
            tokens=0,
            title=parent.title if at > 1 else "",
            parent=parent.id,
            outcome={},
        )
        replaced = self._adjust(record, options)
        lock = self.journal.own(record.id, record.label)
        self._rebuild_stores(record, kept)
        if not self.journal.create(record, kept):
            lock.release()
            shutil.rmtree(self.run_folder(record), ignore_errors=True)
            raise WorkshopError(f"there is already a run named {name}; pick another name")
        run = Run(self, record, lock, Past.read(kept), options, replaced)
        run.open_with(messages, images.urls, () if first else opening.files)
        return run

    def forget(self, reference: str) -> RunRecord:
        record = self.journal.find(reference)
        lock = self.journal.own(record.id, record.label)
        try:
            self.journal.forget(record)
            shutil.rmtree(self.run_folder(record) / "stores", ignore_errors=True)
        finally:
            lock.release()
        return record

    def _repeat(self, wanted: RunRecord, options: Options, may_repeat: bool) -> Run | FinishedRun:
        record = self.journal.find(wanted.label)
        if not may_repeat or record.settings.fingerprint != wanted.settings.fingerprint:
            raise WorkshopError(
                f"the name {record.label} belongs to a different run (of {record.agent}); "
                f"pick another name, or: workshop forget {record.label}"
            )
        if record.status in ("running", "interrupted"):
            return self.resume(record.id, options)
        return self._finished(record, self.journal.entries(record.id), options, retell=True)

    def _finished(
        self, record: RunRecord, entries: Sequence[Entry], options: Options, *, retell: bool
    ) -> FinishedRun:
        self._adjust(record, options)
        if record.status == "completed" and options.output:
            collect_output(self, record)
        events = [entry for entry in entries if entry.is_event and not entry.superseded]
        earlier = [entry for entry in events[:-1] if retell and not _is_finish(entry)]
        return FinishedRun(record, [entry.event(record.id) for entry in (*earlier, events[-1])])

    def _messages(
        self, opening: Opening, images: Images, options: Options
    ) -> tuple[str, list[str]]:
        """The first message, with its attachments, and all the messages."""
        limit = self.config.limits.text_bytes
        first = images.attach(well_formed(opening.text), opening.files, limit)
        if not opening.text and (options.attended or options.more_input):
            first = ""  # the files can be read, and wait for a message to go with
        messages = [first, *opening.lines] if first else list(opening.lines)
        for message in messages:
            check_size(message, limit)
        return first, messages

    def _input_file(self, agent: Agent, start: Start) -> Json:
        if start.input and not agent.input:
            raise WorkshopError(f"{agent.file} declares no input file; try -a to attach it")
        if not agent.input:
            return {}
        if not start.input:
            raise WorkshopError(
                f"{agent.stem} needs --input FILE: {printable(agent.input.description)}"
            )
        text = decode(read_limited(start.input, self.config.limits.text_bytes))[0]
        return {"input": {"path": agent.input.path, "text": text}}

    def _settings(
        self, agent: Agent, entry: AgentEntry, options: Options, warnings: list[str]
    ) -> Settings:
        if options.output and not agent.output:
            raise WorkshopError(f"{agent.file} declares no output file; redirect stdout instead")
        model = self._launch_model(agent, options, warnings)
        for label in options.roles:
            if label not in agent.roles and label not in agent.source:
                hint = did_you_mean(label, agent.roles)
                warnings.append(f"{agent.stem} does not mention the role '{label}'{hint}")
        return Settings(
            store=str(options.store.resolve())
            if options.store
            else prepare.store_key(agent, entry),
            model=model,
            roles=self.config.roles | self._resolved(options.roles, model),
            budget=options.budget,
            output_name=agent.output.path if agent.output else None,
            output=str(options.output.resolve()) if options.output else None,
            path=well_formed(str(entry.path)),
            trusted=entry.trusted,
            reads_selection=agent.system is None and "selected_model" in agent.source,
            heap_bytes=self.config.limits.lua_heap_bytes,
        )

    def _launch_model(self, agent: Agent, options: Options, warnings: list[str]) -> str | None:
        is_needed = prepare.may_use_a_model(agent)
        name = options.model or self.config.model or self.providers.default_model()
        if agent.model and not options.model:
            name = prepare.own_model(agent, self.providers, name, warnings) or name
        try:
            model = self.providers.resolve(name) if name else None
        except WorkshopError as error:
            if options.model or (is_needed and not options.attended):
                raise
            warnings += [str(error)] if is_needed else []
            return None
        if model and is_needed and options.attended:
            self.providers.preload(model)
        return str(model) if model else None

    def _resolved(self, roles: Mapping[str, str], model: str | None) -> dict[str, str]:
        return {label: str(self.providers.resolve(name, model)) for label, name in roles.items()}

    def _adjust(self, record: RunRecord, options: Options) -> str | None:
        """Apply the flags of a resume or a fork. Returns the model that -m replaces."""
        settings, before = record.settings, record.settings.model
        if options.model:
            settings.model = str(self.providers.resolve(options.model, before))
        elif before is None and (name := self.config.model or self.providers.default_model()):
            settings.model = name
        settings.roles = settings.roles | self._resolved(options.roles, settings.model)
        settings.budget = options.budget or settings.budget
        if options.store:
            settings.store = str(options.store.resolve())
        if options.output:
            if not settings.output_name:
                raise WorkshopError(f"{record.agent} declares no output file")
            settings.output = str(options.output.resolve())
        return before if before != settings.model else None

    def _start_of(self, record: RunRecord, program: Json) -> Json:
        when = datetime.fromtimestamp(record.started, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")
        return {
            "program": program,
            "execution": record.id,
            "when": when[:-3].rstrip("0").rstrip(".") + "Z",
            "seed": int.from_bytes(os.urandom(6)),
            "nonce": os.urandom(16).hex(),
            "fanout_arms": self.config.limits.fanout_arms,
        }

    def _rebuild_stores(self, record: RunRecord, entries: Sequence[Entry]) -> None:
        """Make again, in the fork's own folders, each change to a store that belongs to the run."""
        asked = {entry.request: entry for entry in entries if entry.kind == "request"}
        for answer in (entry for entry in entries if entry.kind == "answer"):
            request = asked[answer.request].data()
            args = request["args"]
            is_change = request["op"] == "store" and args["action"] in CHANGES
            is_own = is_change and args.get("store", record.settings.store).startswith("run/")
            if is_own and "error" not in answer.data():
                try:
                    self.store(record, args.get("store")).perform(args)
                except Failure as error:
                    raise WorkshopError(f"can't rebuild the store for the fork: {error}") from None


def _new_id() -> str:
    return os.urandom(6).hex()


def _is_finish(entry: Entry) -> bool:
    return entry.kind == "note" and entry.data()["kind"] == "run_finished"
