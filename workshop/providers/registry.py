"""The host's one door to every model: names, retries, lists and windows."""

import asyncio
import contextlib
import random
import re

from msgspec.structs import replace

from workshop import threads
from workshop.config.values import Config
from workshop.errors import WorkshopError
from workshop.messages import Reply
from workshop.providers import pictures
from workshop.providers.base import (
    Choice,
    Listener,
    ModelInfo,
    ModelName,
    Overflow,
    Provider,
    ProviderError,
    Request,
)
from workshop.providers.endpoints import (
    CODING_CLIS,
    EMBEDDED,
    MODULES,
    PRESETS,
    SMALL_MODEL,
    endpoints,
    has_local_extra,
)
from workshop.providers.naming import parse
from workshop.text import KEY_MARK, one_line

LONGEST_WAIT = 600


class Providers:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._endpoints = endpoints(config)
        self._open: dict[str, Provider] = {}
        self._picked: set[str] = set()
        self._refused_pictures: set[str] = set()  # models that have
        self._preloads: set[asyncio.Task[None]] = set()

    def resolve(
        self, name: str, selected: ModelName | str | None = None, *, by_agent: bool = False
    ) -> ModelName:
        """A name that comes from an agent's file, not from the user, can't pick a new server."""
        self._config.require_trust(name)
        provider = str(selected or self._config.model or "").partition("/")[0]
        model = parse(name, self._endpoints, provider if provider in self._endpoints else None)
        if by_agent and not self._is_the_users(model, str(selected)):
            raise WorkshopError(
                f"the agent asks for {model.id}, which you have not set up; "
                "name it with -m, --role or in workshop.toml if you want it used"
            )
        self._endpoints[model.provider].check()
        self._picked.add(model.id)
        return model

    def _is_the_users(self, model: ModelName, selected: str) -> bool:
        named = {*self._picked, selected, self._config.model or "", *self._config.roles.values()}
        if model.provider == "local":  # each of its models is a download
            return model.id == SMALL_MODEL or bool({model.id, str(model)} & named)
        is_named = any(name.startswith(f"{model.provider}/") for name in named)
        return is_named or self._endpoints[model.provider].set_up

    def default_model(self) -> str | None:
        for endpoint in self._endpoints.values():
            if endpoint.key and endpoint.default_model:
                return f"{endpoint.name}/{endpoint.default_model}"
        return SMALL_MODEL if has_local_extra() else None

    def choices(self) -> list[Choice]:
        ready: list[Choice] = []
        servers: list[Choice] = []
        for each in self._endpoints.values():
            if each.api in ("local", *CODING_CLIS) or (each.needs_key and not each.key):
                continue
            if each.key and each.default_model:
                model = f"{each.name}/{each.default_model}"
                ready.append(Choice(each.label, model, f"{model}, with {each.key_variable}"))
            else:
                choice = Choice(each.label, each.name, f"a server at {each.address}")
                (ready if each.set_up else servers).append(choice)
        embedded = [Choice(name.rpartition("/")[2], name, hint) for name, hint in EMBEDDED.items()]
        return ready + (embedded if has_local_extra() else []) + servers

    async def round(self, request: Request, listener: Listener) -> Reply:
        attempt = 0
        while True:
            if request.model.id in self._refused_pictures:
                request = pictures.without_withdrawn(request)
            try:
                provider = await self._provider(request.model.provider)
                return await provider.round(request, listener)
            except Exception as error:
                message = self._describe(request.model.id, error)
                if isinstance(error, Overflow):
                    raise Overflow(message) from None
                if pictures.are_refused(request, error):
                    if not pictures.withdraw(request):
                        advice = "choose another model, or take the picture back with /undo"
                        raise ProviderError(f"{message}; {advice}") from None
                    self._refused_pictures.add(request.model.id)
                    listener.warning(f"{message}; going on without the pictures")
                    continue
                attempt += 1
                if not (isinstance(error, ProviderError) and error.retryable):
                    raise ProviderError(message) from None
                if attempt > error.retries:
                    raise ProviderError(message) from None
                wait = _backoff(attempt) if error.wait is None else error.wait
                if wait > LONGEST_WAIT:
                    raise ProviderError(f"{message} (try again in {wait / 60:.0f} min)") from None
            listener.retrying(attempt, wait, message)
            await asyncio.sleep(wait)

    async def info(self, model: ModelName) -> ModelInfo:
        with contextlib.suppress(Exception):
            if context := self._endpoints[model.provider].context:
                return ModelInfo(model.id, context)
            return await (await self._provider(model.provider)).info(model)
        return ModelInfo(model.id)

    async def catalog(self, provider: str | None = None) -> tuple[list[ModelInfo], list[str]]:
        """The models of `provider`, or of all that are set up, named or picked; and what failed."""
        named = [*self._picked, self._config.model or "", *self._config.roles.values()]
        wanted = {name.partition("/")[0] for name in named if "/" in name}
        if has_local_extra():
            wanted.add("local")
        names = [name for name, each in self._endpoints.items() if each.set_up or name in wanted]
        problems = []

        async def listed(name: str) -> list[ModelInfo]:
            try:
                models = await (await self._provider(name)).models()
            except Exception as error:
                problems.append(self._describe(name, error))
                return []
            context = self._endpoints[name].context
            return [replace(model, context=context or model.context) for model in models]

        lists = await asyncio.gather(*map(listed, [provider] if provider else names))
        return [model for models in lists for model in models], sorted(problems)

    def preload(self, model: ModelName) -> None:
        """Get ready for `model` in the background. Call it on the loop."""

        async def prepare() -> None:
            with contextlib.suppress(Exception):  # the first round meets the fault and tells of it
                await (await self._provider(model.provider)).preload(model)

        task = asyncio.create_task(prepare())
        self._preloads.add(task)
        task.add_done_callback(self._preloads.discard)

    async def close(self) -> None:
        for task in self._preloads:
            task.cancel()
        await asyncio.gather(*self._preloads, return_exceptions=True)
        opened, self._open = self._open, {}
        await asyncio.gather(*(each.close() for each in opened.values()), return_exceptions=True)

    def key_variables(self) -> set[str]:
        return {endpoint.key_variable for endpoint in (*PRESETS, *self._endpoints.values())}

    def without_keys(self, text: str) -> str:
        for endpoint in self._endpoints.values():
            # Servers that want no key are given stand-ins such as "x", which are no secret.
            if len(endpoint.key) >= 6 and endpoint.key != endpoint.name:
                text = text.replace(endpoint.key, KEY_MARK)
        return text

    async def _provider(self, name: str) -> Provider:
        if name not in self._open:
            if name not in self._endpoints:
                raise WorkshopError(f"there is no provider '{name}'; add it to workshop.toml")
            endpoint = self._endpoints[name]
            endpoint.check()
            module = await threads.preload(f"workshop.providers.{MODULES[endpoint.api]}")
            if name not in self._open:
                self._open[name] = module.Adapter(endpoint, self._config.limits)
        return self._open[name]

    def _describe(self, subject: str, error: Exception) -> str:
        message = str(error)
        if not isinstance(error, WorkshopError):
            message = f"the request failed ({type(error).__name__}: {error})"
        message = re.sub(r"(?<=://)[^/\s@]+@", "", self.without_keys(message)[:8000])
        return one_line(f"{subject}: {message}", 800)


def _backoff(attempt: int) -> float:
    """Doubling from half a second, spread so that tasks which failed together come back apart."""
    return round(2.0 ** (attempt - 2) * random.uniform(0.8, 1.2), 1)
