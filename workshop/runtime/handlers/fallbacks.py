"""Gives a round to the models in `[fallbacks]`, once its own model's retries are spent."""

from collections.abc import Awaitable, Callable

from workshop.errors import WorkshopError
from workshop.providers.base import ModelName, ProviderError
from workshop.runtime.context import RunContext
from workshop.runtime.handlers.round_stream import RoundStream
from workshop.runtime.requests import Answer, Request


async def first_answer(
    run: RunContext,
    request: Request,
    stream: RoundStream,
    model: ModelName,
    ask: Callable[[ModelName], Awaitable[Answer]],
) -> Answer:
    """Ask `model`, and then each of its fallbacks. If all fail, raise the error of `model`."""
    try:
        return await ask(model)
    except ProviderError as error:
        if not error.retryable:
            raise
        first = latest = error
    for name in run.project.providers.fallbacks(model):
        if request.has_acted:  # A coding CLI has done what another model would do again.
            break
        if fallback := await _usable(run, stream, name):
            stream.start_over(f"trying {fallback}")
            stream.warning(f"{latest}; falling back to {fallback}")
            try:
                answer = await ask(fallback)
            except ProviderError as error:
                latest = error
            else:
                answer.value["in_place_of"] = str(model)
                return answer
    if latest is not first:
        stream.warning(str(latest))
    stream.use(model)
    raise first


async def _usable(run: RunContext, stream: RoundStream, name: str) -> ModelName | None:
    providers = run.project.providers
    try:
        model = providers.resolve(name)
        if isinstance(run.record.settings.budget, str):
            await providers.pricing.require(model)
    except WorkshopError as error:
        stream.warning(f"can't fall back to {name}: {error}")
        return None
    return model
