"""Embedded models. The engine blocks, logs to stdout and can crash, so it gets a child process."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from typing import IO

from msgspec.structs import replace

from workshop.config.values import Limits
from workshop.messages import Json, Message, Reply
from workshop.providers import faults
from workshop.providers.base import Listener, ModelInfo, ModelName, ProviderError, Request
from workshop.providers.chat_format import ChatReplyBuilder, records
from workshop.providers.encoding import Encoder, with_list
from workshop.providers.endpoints import EMBEDDED, SMALL_MODEL, Endpoint
from workshop.providers.local import weights
from workshop.providers.reply_builder import event_limit
from workshop.providers.schemas import closed


class Engine:
    """One model in one child, which takes a request a line and answers in numbered lines."""

    def __init__(self, name: str, process: asyncio.subprocess.Process, log: IO[bytes]) -> None:
        self.name, self.process, self._log = name, process, log
        self.loaded: Json | None = None
        self.rounds = 0

    @classmethod
    async def start(cls, name: str, line_limit: int) -> "Engine":
        log = tempfile.TemporaryFile()  # noqa: SIM115
        process = await asyncio.create_subprocess_exec(
            # -P: nothing in the working directory may stand in for a module.
            *(sys.executable, "-P", "-m", "workshop.providers.local.engine", name),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env={**os.environ, "NO_COLOR": "1"},
            limit=line_limit,
            start_new_session=True,  # Ctrl-C stops a turn, not the engine
        )
        return cls(name, process, log)

    def send(self, line: bytes) -> None:
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(line + b"\n")

    async def receive(self) -> Json:
        assert self.process.stdout
        if (line := await self.process.stdout.readline()).endswith(b"\n"):
            event: Json = json.loads(line)
            return event
        code = await self.process.wait()
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        reason = "it was killed, perhaps for lack of memory" if code == -9 else last
        raise ProviderError(f"the embedded engine stopped (status {code}): {reason}")

    async def stop(self) -> None:
        self._log.close()
        try:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                self.process.terminate()  # lets a download remove its unfinished file
                await asyncio.wait_for(self.process.wait(), 0.5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
        await self.process.communicate()


class Adapter:
    def __init__(self, endpoint: Endpoint, limits: Limits) -> None:
        self._limits = limits
        self._engine: Engine | None = None
        self._turn = asyncio.Lock()  # rounds share the processor, so they take turns
        self._warned: set[str] = set()
        self._known: dict[str, ModelInfo] = {}

    async def round(self, request: Request, listener: Listener) -> Reply:
        model = request.model.id
        if model == SMALL_MODEL:
            self._warn(listener, f"{model} is a tiny model for trying things; expect poor answers")
        if any(message.has_picture for message in request.messages):
            self._warn(listener, f"{model} reads only text, so images are left out")
        async with self._turn:
            engine = await self._start(request.model.name)
            loaded = await self._wait_until_loaded(engine, listener)
            if request.tools and not loaded["tools"]:
                self._warn(listener, f"{model} cannot use tools: its template has none")
                request = replace(request, tools=())
            encoder = Encoder(request)
            builder = ChatReplyBuilder(encoder, listener, self._limits.text_bytes)
            engine.rounds += 1
            history = (encoder.once(message, _text_records) for message in request.messages)
            engine.send(with_list(_fields(encoder, engine.rounds), "messages", history))
            try:
                while builder.finish is None:
                    event = await engine.receive()
                    if event["round"] != engine.rounds:
                        continue  # the tail of a round that was stopped
                    if "error" in event:
                        raise faults.from_event(event)
                    builder.take(event)
            finally:
                if builder.finish is None:
                    engine.send(b"{}")  # any new line ends the round under way
            return builder.reply()

    async def _start(self, name: str) -> Engine:
        engine = self._engine
        if not engine or engine.name != name or engine.process.returncode is not None:
            await self.close()
            engine = self._engine = await Engine.start(name, event_limit(self._limits.text_bytes))
        return engine

    async def _wait_until_loaded(self, engine: Engine, listener: Listener) -> Json:
        try:
            while engine.loaded is None:
                event = await engine.receive()
                if "error" in event:
                    raise ProviderError(event["error"])
                if "done" in event:
                    listener.progress(f"Downloading {engine.name}", event["done"], event["total"])
                engine.loaded = event.get("loaded")
        except BaseException:
            await self.close()  # a download must not outlive the turn that asked for it
            raise
        return engine.loaded

    async def preload(self, model: ModelName) -> None:
        """Only what is on disk: a download waits for a round, where its progress is seen."""
        if await asyncio.to_thread(weights.find, model.name):
            async with self._turn:
                await self._start(model.name)

    async def info(self, model: ModelName) -> ModelInfo:
        if model.id in self._known:
            return self._known[model.id]
        window = await asyncio.to_thread(weights.window, model.name)
        info = ModelInfo(model.id, window, note=EMBEDDED.get(model.id, ""))
        return self._known.setdefault(model.id, info) if window else info

    async def models(self) -> list[ModelInfo]:
        names = dict.fromkeys([*EMBEDDED, *self._known])
        return [await self.info(ModelName("local", name.partition("/")[2])) for name in names]

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            await engine.stop()

    def _warn(self, listener: Listener, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            listener.warning(message)


def _text_records(encoder: Encoder, message: Message) -> list[Json]:
    return records(encoder, replace(message, parts=(message.text,), native=None))


def _fields(encoder: Encoder, number: int) -> Json:
    request = encoder.request
    fields: Json = {
        "round": number,
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "thinking": request.wants_thinking,
        "tools": [{"type": "function", "function": encoder.tool(tool)} for tool in request.tools],
        "schemas": [],
    }
    # A grammar leaves no way to call a tool. The engine uses the first schema that it can.
    if request.schema is not None and not request.tools:
        fields["schemas"] = list(filter(None, [request.schema, closed(request.schema)]))
    return fields
