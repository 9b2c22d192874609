"""Drives `Providers` from plain tests."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from workshop.config.values import Config, Limits, ProviderConfig
from workshop.providers import Providers
from workshop.providers.base import ModelRequest
from workshop.types.messages import Message

APIS = ("openai-chat", "openai-responses", "anthropic")


def config(workspace=None, **settings):
    here = workspace or Path.cwd()
    return Config(here / "workshop.toml", here, here, here, here, here, **settings)


def user(*parts):
    return Message("user", parts)


def said(reply):
    return Message("assistant", (reply.text,), reply.tool_calls, native=reply.native)


def result(call, *parts):
    return Message("tool", parts, tool_call_id=call.id)


@dataclass
class Heard:
    texts: list = field(default_factory=list)
    thoughts: list = field(default_factory=list)
    arriving: list = field(default_factory=list)
    retries: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    def text(self, delta):
        self.texts.append(delta)

    def thinking(self, delta):
        self.thoughts.append(delta)

    def call_arriving(self, name, path, characters):
        self.arriving.append((name, path, characters))

    def retrying(self, attempt, seconds, message):
        self.retries.append((attempt, seconds, message))

    def progress(self, label, done, total):
        self.steps.append((done, total))

    def leaving_out(self, part):
        pass

    def warning(self, message):
        self.warnings.append(message)


class Models:
    def __init__(self, model="lab/m", **settings):
        self.model, self.heard = model, Heard()
        self.providers = Providers(config(**settings))
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    @classmethod
    def on(cls, url, api="openai-chat", name="lab", limits=None, **table):
        providers = {name: ProviderConfig(api, f"{url}/v1", **table)}
        return cls(f"{name}/m", providers=providers, limits=limits or Limits())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.providers.close())
        self._runner.close()

    def round(self, *messages, model=None, **options):
        messages = [user(each) if isinstance(each, str) else each for each in messages or ["hi"]]
        request = ModelRequest(self.providers.resolve(model or self.model), messages, **options)
        return self.providers.round(request, self.heard)

    def ask(self, *messages, **options):
        return self.run(self.round(*messages, **options))

    def info(self, model=None):
        return self.run(self.providers.info(self.providers.resolve(model or self.model)))

    def stop_when(self, condition, *messages, **options):
        """Start a round and cancel it once `condition` holds. True if it ended as cancelled."""

        async def stop():
            task = asyncio.create_task(self.round(*messages, **options))
            while not (condition() or task.done()):
                await asyncio.sleep(0.005)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled()

        return self.run(stop())
