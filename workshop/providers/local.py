"""Runs embedded models in a child, since the engine blocks, logs to stdout and can crash."""

import asyncio
import json
import os
import signal
import sys
import time

from msgspec.structs import replace

from workshop.config.values import Config
from workshop.providers import faults, local_engine
from workshop.providers.base import (
    Listener,
    ModelInfo,
    ModelName,
    ModelRequest,
    ProviderError,
    Warnings,
)
from workshop.providers.encoding import Encoder, closed
from workshop.providers.endpoints import EMBEDDED, SMALL_MODEL, Endpoint
from workshop.providers.model_json import write_call
from workshop.providers.reply_builder import PartialCall, ReplyBuilder, event_limit
from workshop.types.messages import Json, Message, Reply, Usage, without_none
from workshop.util import threads
from workshop.util.fast_json import dump
from workshop.util.processes import Child

DEFAULT_MAX_TOKENS = 4096  # Small models can repeat themselves without end.
_USE_A_SERVER = "if the embedded engine can't run this model, serve it with Ollama or llama.cpp"
# The engine would put its backtrace into the text of every error.
_PLAIN_OUTPUT = {"NO_COLOR": "1", "RUST_BACKTRACE": "0", "RUST_LIB_BACKTRACE": "0"}


class EngineProcess(Child):
    """A child process with one model. It reads a request a line, and answers in numbered lines."""

    def __init__(self, name: str, longest_line: int) -> None:
        # The grace lets a download remove its unfinished file.
        super().__init__(longest_line=longest_line, grace=0.5)
        self.name = name
        self.loaded: Json | None = None
        self.rounds = 0

    async def receive(self) -> Json:
        if (line := await self.output.readline()).endswith(b"\n"):
            event: Json = json.loads(line)
            return event
        await self.wait()
        reason = (await self.last_words()).rpartition("\n")[2]
        if self.code == 128 + signal.SIGKILL:
            reason = "it was killed, perhaps for lack of memory"
        raise ProviderError(f"the embedded engine stopped (status {self.code}): {reason}")


class EngineReplyBuilder(ReplyBuilder):
    def feed(self, event: Json) -> bool:
        self.thinking(event["thinking"])
        self.text(event["text"])
        self.calls += [PartialCall(name=name, arguments=[text]) for name, text in event["calls"]]
        self.finish, self.usage = event["finish"], Usage(*event["tokens"])
        return self.finish is not None

    def native(self) -> None:
        return None


class Adapter:
    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        self._limits, self._folder = config.limits, config.workspace
        self._engine: EngineProcess | None = None
        self._lock = asyncio.Lock()  # Rounds share the processor, so they take turns.
        self._warnings = Warnings()
        self._known: dict[str, ModelInfo] = {}

    async def round(self, request: ModelRequest, listener: Listener) -> Reply:
        model = request.model.id
        self._warnings.sampling(listener, request, "temperature", "top_p")
        if model == SMALL_MODEL:
            self._warnings.give(
                listener, f"{model} is a tiny model for trying things; expect poor answers"
            )
        if any(message.has_picture for message in request.messages):
            self._warnings.give(listener, f"{model} reads only text, so images are left out")
        asked = time.monotonic()
        async with self._lock:
            engine = await self._start(request.model.name)
            loaded = await self._wait_until_loaded(engine, listener)
            queued = time.monotonic() - asked
            if request.tools and not loaded["tools"]:
                self._warnings.give(listener, f"{model} cannot use tools: its template has none")
                request = replace(request, tools=())
            encoder = Encoder(request)
            builder = EngineReplyBuilder(encoder, listener, self._limits.text_bytes)
            engine.rounds += 1
            engine.send(dump(_request(encoder, engine.rounds, loaded["is_tagged"])) + b"\n")
            try:
                while builder.finish is None:
                    event = await engine.receive()
                    if event["round"] != engine.rounds:
                        continue  # This is the tail of a round that was stopped.
                    if "error" in event:
                        error = faults.from_event(event)
                        raise error if error.refusal else ProviderError(f"{error}; {_USE_A_SERVER}")
                    builder.feed(event)
            finally:
                if builder.finish is None:
                    engine.send(b"{}\n")  # Any new line ends the round under way.
            return replace(builder.build(), queued_seconds=queued)

    async def _start(self, name: str) -> EngineProcess:
        engine = self._engine
        if not (engine and engine.name == name and engine.is_alive):
            await self.close()
            engine = EngineProcess(name, event_limit(self._limits.text_bytes))
            # -P: nothing in the working directory may stand in for a module.
            command = [sys.executable, "-P", "-m", local_engine.__name__, name, str(self._folder)]
            await engine.start(command, os.environ | _PLAIN_OUTPUT)
            self._engine = engine
        return engine

    async def _wait_until_loaded(self, engine: EngineProcess, listener: Listener) -> Json:
        try:
            while engine.loaded is None:
                event = await engine.receive()
                if "error" in event:
                    advice = f"; {_USE_A_SERVER}" if event.get("is_unfit") else ""
                    raise ProviderError(event["error"].rstrip(".\n") + advice)
                if "done" in event:
                    listener.progress(f"Downloading {engine.name}", event["done"], event["total"])
                engine.loaded = event.get("loaded")
        except BaseException:
            await self.close()  # A download must not outlive the turn that asked for it.
            raise
        return engine.loaded

    async def preload(self, model: ModelName) -> None:
        """Load a model that is on disk. A download waits for a round, which shows its progress."""
        if await threads.on_thread(local_engine.find, model.name, self._folder):
            async with self._lock:
                await self._start(model.name)

    async def info(self, model: ModelName) -> ModelInfo:
        if model.id in self._known:
            return self._known[model.id]
        window = await threads.on_thread(local_engine.window, model.name, self._folder)
        info = ModelInfo(model.id, window, note=EMBEDDED.get(model.id, ""))
        return self._known.setdefault(model.id, info) if window else info

    async def models(self) -> list[ModelInfo]:
        names = dict.fromkeys([*EMBEDDED, *self._known])
        return [await self.info(ModelName("local", name.partition("/")[2])) for name in names]

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            await engine.stop()


def _as_text(encoder: Encoder, message: Message, is_tagged: bool) -> Json:
    """The engine reads only a message's role and content, so a model would not see its calls."""
    calls = (replace(call, name=encoder.wire_name(call.name)) for call in message.tool_calls)
    lines = [message.text, *(write_call(call, tagged=is_tagged) for call in calls)]
    return {"role": message.role, "content": "\n".join(filter(None, lines))}


def _request(encoder: Encoder, number: int, is_tagged: bool) -> Json:
    request = encoder.request
    fields: Json = {
        "round": number,
        "options": without_none(
            messages=[_as_text(encoder, message, is_tagged) for message in request.messages],
            max_tokens=request.max_tokens or DEFAULT_MAX_TOKENS,
            temperature=request.temperature,
            top_p=request.top_p,
            enable_thinking=request.wants_thinking,
        ),
        "tools": [{"type": "function", "function": encoder.tool(tool)} for tool in request.tools],
        "schemas": [],
    }
    # A grammar leaves no way to call a tool. The engine uses the first schema that it can.
    if request.schema is not None and not request.tools:
        fields["schemas"] = list(filter(None, [request.schema, closed(request.schema)]))
    return fields
