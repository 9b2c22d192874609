"""Resolves models' names, opens their providers and retries their rounds."""

import asyncio
import contextlib
import re
from urllib.parse import urlsplit

from msgspec.structs import replace

from workshop.config.keys import KeyCommand, KeyFile
from workshop.config.values import Config
from workshop.providers import encoding, pacing
from workshop.providers.base import (
    Choice,
    GuardedListener,
    Listener,
    ListenerFailed,
    ModelInfo,
    ModelName,
    ModelRequest,
    Provider,
    ProviderError,
    Refusal,
    split_effort,
)
from workshop.providers.endpoints import (
    ADAPTERS,
    CODING_CLIS,
    EMBEDDED,
    SMALL_MODEL,
    Endpoint,
    has_local_extra,
)
from workshop.providers.pacing import Pacer
from workshop.providers.presets import PRESETS, endpoints, secrets_of
from workshop.providers.prices import Pricing
from workshop.types.errors import Remedy, WorkshopError, closest, did_you_mean
from workshop.types.messages import Reply
from workshop.util import threads
from workshop.util.text import one_line
from workshop.util.throttle import Throttle, of_this_process

_MOST_MODELS_NAMED = 12


class Providers:
    """Every model that one configuration can reach.

    An instance belongs to the event loop that first uses it, and shares only rate limits.
    """

    def __init__(self, config: Config, shared_throttle: Throttle | None = None) -> None:
        self._config = config
        self._throttle = shared_throttle or of_this_process(config.data)
        self._endpoints = endpoints(config)
        self.secrets = secrets_of(config, self._endpoints)
        self.pricing = Pricing(self._endpoints, config.data)
        self.logins = Logins(self._endpoints, KeyFile(config.data))
        self._open: dict[str, Provider] = {}
        self._picked: set[str] = set()
        self._models_refusing_pictures: set[str] = set()
        self._preloads: set[asyncio.Task[None]] = set()

    def resolve(
        self, name: str, selected: ModelName | str | None = None, *, by_agent: bool = False
    ) -> ModelName:
        """Find the model that `name` means. An agent may only name one that the user set up."""
        self._config.require_trust(name)
        provider = str(selected or self._config.model or "").partition("/")[0]
        model = parse(name, self._endpoints, provider if provider in self._endpoints else None)
        self._config.require_trust(model.id)  # The name may have left the provider out.
        if by_agent and not self._was_chosen_by_user(model, str(selected)):
            raise WorkshopError(
                f"the agent asks for {model.id}, which you have not set up; "
                "to use it, name it in workshop.toml, or choose it as the model or for a role",
                remedy=Remedy(hint=" (-m, --role)"),
            )
        self._endpoints[model.provider].check()
        self._picked.add(model.id)
        return model

    def _was_chosen_by_user(self, model: ModelName, selected: str) -> bool:
        named = {*self._picked, selected, self._config.model or "", *self._config.roles.values()}
        if self._endpoints[model.provider].api == "local":  # Each of its models is a download.
            return model.id == SMALL_MODEL or bool({model.id, str(model)} & named)
        is_named = any(name.startswith(f"{model.provider}/") for name in named)
        return is_named or self._endpoints[model.provider].set_up

    def fallbacks(self, model: ModelName) -> tuple[str, ...]:
        """Name the models that stand in for `model`. An entry with no effort covers every one."""
        entries = {}
        for name, others in self._config.fallbacks.items():
            provider, _, rest = name.strip().partition("/")
            entries[f"{provider.lower()}/{rest}"] = others
        return entries.get(str(model), entries.get(model.id, ()))

    def default_model(self) -> str | None:
        for endpoint in self._endpoints.values():
            if endpoint.has_key and endpoint.default_model:
                return f"{endpoint.name}/{endpoint.default_model}"
        return SMALL_MODEL if has_local_extra() else None

    def choices(self) -> list[Choice]:
        """List what the first-run menu offers, with what is ready to use first."""
        ready, hosted, servers = list[Choice](), list[Choice](), list[Choice]()
        for endpoint in self._endpoints.values():
            if endpoint.api in ("local", *CODING_CLIS) or endpoint.cloud:
                continue  # A cloud lists no models.
            label, model = endpoint.label, f"{endpoint.name}/{endpoint.default_model}".rstrip("/")
            if self.logins.is_missing(endpoint.name):
                hosted.append(Choice(label, model, "asks for your key"))
            elif endpoint.has_key and endpoint.default_model:
                key = endpoint.key_source or "your stored key"
                ready.append(Choice(label, model, f"{model}, with {key}"))
            else:
                url = (
                    endpoint.url
                    and urlsplit(endpoint.url)._replace(netloc=endpoint.address).geturl()
                )
                choice = Choice(label, endpoint.name, f"a server at {endpoint.address}", url)
                (ready if endpoint.set_up else servers).append(choice)
        embedded = [Choice(name.rpartition("/")[2], name, hint) for name, hint in EMBEDDED.items()]
        return ready + hosted + (embedded if has_local_extra() else []) + servers

    def is_vendor(self, name: str) -> bool:
        """Whether the name is built in for something other than a server that the user runs."""
        return any(
            endpoint.name == name and (endpoint.default_model or endpoint.cloud)
            for endpoint in PRESETS
        )

    async def round(self, request: ModelRequest, listener: Listener | None) -> Reply:
        """Get the model's reply, retrying where that may help.

        A failure is a `ProviderError`. What `listener` raises passes unchanged.
        """
        name, listener = request.model.provider, GuardedListener(listener)
        if name not in self._open:  # Import it first, or paced requests would bunch up meanwhile.
            with contextlib.suppress(Exception):  # The first try will report the fault.
                await self._provider(name)
        pacer = Pacer(self._throttle, self._endpoints.get(name) or Endpoint(name), listener)
        try:
            return await self._round_with_retries(request, listener, pacer)
        except ListenerFailed as failed:
            error = failed.error
        finally:
            pacer.close()
        raise error  # Outside the handler, it is not chained to its wrapper.

    async def _round_with_retries(
        self, request: ModelRequest, listener: Listener, pacer: Pacer
    ) -> Reply:
        model, attempt = request.model, 0
        while True:
            async with pacer.turn():
                if self.refuses_pictures(model):
                    request = encoding.without_withdrawn(request)
                outcome = await self._try(request, listener)
                if isinstance(outcome, Reply):
                    pacer.note_reply()
                    return outcome
                if encoding.refuses_pictures(request, outcome):
                    self._withdraw_pictures(request, listener, outcome)
                    continue
                if outcome.refusal is Refusal.MODEL:
                    raise outcome.reworded(f"{outcome}{await self._models_on_offer(model)}")
                wait = pacer.wait_after(outcome, has_fallback=bool(self.fallbacks(model)))
            attempt += 1
            listener.retrying(attempt, wait, str(outcome))
            await pacing.pause(wait)

    async def _try(self, request: ModelRequest, listener: Listener) -> Reply | ProviderError:
        try:
            provider = await self._provider(request.model.provider)
            replying = provider.round(request, listener)
            return await self.pricing.look_up_during(request.model, replying)
        except Exception as raised:
            message = self._describe(request.model.id, raised)
            known = raised if isinstance(raised, ProviderError) else ProviderError(message)
            return known.reworded(message)

    async def _models_on_offer(self, wanted: ModelName) -> str:
        """Return a clause that lists the server's models, with the likeliest one first."""
        names = [model.id for model in (await self.catalog(wanted.provider))[0]]
        if not names:
            return ""
        likeliest = closest(wanted.id, names)
        names.sort(key=lambda name: name != likeliest)
        clause = f"; the server has {', '.join(names[:_MOST_MODELS_NAMED])}"
        if len(names) > _MOST_MODELS_NAMED:
            clause += f" and {len(names) - _MOST_MODELS_NAMED} more"
        return clause

    def _withdraw_pictures(
        self, request: ModelRequest, listener: Listener, error: ProviderError
    ) -> None:
        if not encoding.withdraw_pictures(request):
            raise error.reworded(f"{error}; choose another model, or continue without the picture")
        self._models_refusing_pictures.add(request.model.id)
        listener.warning(f"{error}; continuing without the pictures")

    def refuses_pictures(self, model: ModelName) -> bool:
        return model.id in self._models_refusing_pictures

    def compacts_for_itself(self, model: ModelName) -> bool:
        return self._endpoints[model.provider].api in CODING_CLIS

    async def info(self, model: ModelName) -> ModelInfo:
        """Return what is known of `model`, with a published window where none is reported."""
        info = await self.reported(model)
        return replace(info, context=info.context or (await self.pricing.find(model)).context)

    async def reported(self, model: ModelName) -> ModelInfo:
        """Return what the settings or the server say. A server that can't be asked is no error."""
        with contextlib.suppress(Exception):
            if context := self._endpoints[model.provider].context:
                return ModelInfo(model.id, context)
            provider = self._open.get(model.provider) or await self._provider(model.provider)
            return await provider.info(model)
        return ModelInfo(model.id)

    async def catalog(self, provider: str | None = None) -> tuple[list[ModelInfo], list[str]]:
        """List the models of `provider`, or of every provider in use, and any failures."""
        named = [*self._picked, self._config.model or "", *self._config.roles.values()]
        wanted = {name.partition("/")[0] for name in named if "/" in name}
        if has_local_extra():
            wanted.add("local")
        names = [
            name for name, endpoint in self._endpoints.items() if endpoint.set_up or name in wanted
        ]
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
        """Get ready for `model` in the background, while a person types. Call it on the loop."""

        async def prepare() -> None:
            await threads.give_way()
            with contextlib.suppress(Exception):  # The first round will report the fault.
                await (await self._provider(model.provider)).preload(model)

        task = asyncio.create_task(prepare())
        self._preloads.add(task)
        task.add_done_callback(self._preloads.discard)

    async def close(self) -> None:
        for task in self._preloads:
            task.cancel()
        await asyncio.gather(*self._preloads, return_exceptions=True)
        opened, self._open = self._open, {}
        await asyncio.gather(
            *(provider.close() for provider in opened.values()), return_exceptions=True
        )

    async def _provider(self, name: str) -> Provider:
        self.secrets.refresh()  # The embedding program may have set a key since the last request.
        if name not in self._open:
            if name not in self._endpoints:
                raise WorkshopError(f"there is no provider '{name}'; add it to workshop.toml")
            endpoint = self._endpoints[name]
            endpoint.check()
            if endpoint.key_command:
                await self._fetch_key(endpoint.key_command)
            if endpoint.needed_sdk:
                await threads.preload(endpoint.needed_sdk)
            module_name, _, adapter = ADAPTERS[endpoint.api].rpartition(".")
            module = await threads.preload(f"workshop.providers.{module_name}")
            if name not in self._open:
                self._open[name] = getattr(module, adapter)(endpoint, self._config)
        return self._open[name]

    async def learn_keys(self) -> None:
        """Run the key command of each provider in use, so that its key can be masked.

        Each is tried once here. A round that needs one that has failed tries again, and says why.
        """
        in_use = {model.partition("/")[0] for model in (*self._picked, *self._config.named_models)}
        for name, endpoint in self._endpoints.items():
            command = endpoint.key_command
            if command and name in in_use and not command.has_failed:
                with contextlib.suppress(ProviderError):
                    await self._fetch_key(command)

    async def _fetch_key(self, command: KeyCommand) -> None:
        try:
            self.secrets.add(command.key or await threads.on_thread(command.run))
        except WorkshopError as error:
            raise ProviderError(str(error), Refusal.ACCOUNT) from None

    def _describe(self, subject: str, error: Exception) -> str:
        """Put `error` on one line, without keys or the password of a URL."""
        message = str(error)
        if not isinstance(error, WorkshopError):
            message = f"the request failed ({type(error).__name__}: {error})"
        message = re.sub(r"(?<=://)[^/\s@]+@", "", self.secrets.hide(message)[:8000])
        return one_line(f"{subject}: {message}", 800)


def parse(text: str, known: dict[str, Endpoint], selected: str | None) -> ModelName:
    """Read a model's name. A bare one may belong to `selected`, the selected model's provider."""
    name, effort = split_effort(text)
    if not name.isprintable():
        raise WorkshopError(f"the model {name!a:.200} has an invisible character; type it again")
    if not name:
        raise WorkshopError("the model's name is empty; write provider/model")
    first, slash, rest = (part.strip() for part in name.partition("/"))
    provider = first if first in known else first.lower()
    if provider in known:
        name = rest or known[provider].default_model
        if not name:
            raise WorkshopError(f"'{first}' is a provider; name its model too: {provider}/MODEL")
    elif slash:
        hint = did_you_mean(first, known) or f"; the providers are {', '.join(known)}"
        raise WorkshopError(f"unknown provider '{first}' in the model '{name}'{hint}")
    else:
        provider = _provider_of(name, known, selected)
    return ModelName(provider, name, effort.lower() or None)


def _provider_of(name: str, known: dict[str, Endpoint], selected: str | None) -> str:
    vendors = (endpoint for endpoint in known.values() if endpoint.model_pattern)
    vendor = next(
        (endpoint.name for endpoint in vendors if re.match(endpoint.model_pattern, name)), None
    )
    set_up = [endpoint.name for endpoint in known.values() if endpoint.set_up]
    likely = selected or (set_up[0] if len(set_up) == 1 else None)
    if vendor:
        # A gateway may serve any vendor's models, but one vendor never serves the other's.
        is_gateway = likely and (known[likely].configured or not known[likely].own_models_only)
        if vendor in set_up or not is_gateway:
            return vendor
    if likely:
        return likely
    options = " or ".join(f"{provider}/{name}" for provider in set_up or ["ollama"])
    raise WorkshopError(f"the model '{name}' needs its provider in front, such as {options}")


class Logins:
    def __init__(self, endpoints: dict[str, Endpoint], file: KeyFile) -> None:
        self._endpoints, self._file = endpoints, file

    def find(self, provider: str) -> Endpoint:
        """Return the provider of this name, if a key can be stored for it."""
        name = provider.strip().lower()
        if not (endpoint := self._endpoints.get(name)):
            hint = did_you_mean(name, self._endpoints)
            raise WorkshopError(
                f"there is no provider '{provider}'{hint}",
                remedy=None if hint else Remedy(hint="; `workshop login` lists them"),
            )
        if endpoint.api in CODING_CLIS:
            command = CODING_CLIS[endpoint.api][0]
            raise WorkshopError(f"{name} has a login of its own; run `{command}` to use that")
        if not endpoint.key_slot:
            advice = f"; {endpoint.cloud.sign_in}" if endpoint.cloud else ""
            raise WorkshopError(f"{name} takes no key{advice}")
        return endpoint

    def is_missing(self, provider: str) -> bool:
        endpoint = self._endpoints.get(provider)
        return bool(endpoint and endpoint.needs_key and not endpoint.has_key)

    def add(self, provider: str, key: str) -> str:
        """Store a key, and return what to tell the user."""
        endpoint = self.find(provider)
        self._file.store(endpoint.key_slot, key)
        stored = f"Stored the key for {endpoint.name} in {self._file.path}"
        return stored + _overridden(endpoint, "is used in its place")

    def remove(self, provider: str) -> str:
        """Remove a key, and return what to tell the user."""
        endpoint = self.find(provider)
        done = "Removed the" if self._file.remove(endpoint.key_slot) else "There is no"
        return f"{done} stored key for {endpoint.name}" + _overridden(endpoint, "is still used")

    def sources(self) -> dict[str, str]:
        """Say where each provider that can have a key gets it from."""
        return {
            name: _source(endpoint)
            for name, endpoint in self._endpoints.items()
            if endpoint.key_slot
        }


def _overridden(endpoint: Endpoint, effect: str) -> str:
    return endpoint.key_source and f"; {endpoint.key_source} is set, and {effect}"


def _source(endpoint: Endpoint) -> str:
    if endpoint.key_source:
        return f"from {endpoint.key_source}"
    return "stored" if endpoint.key else "-"
