"""Keeps a coding CLI's processes between rounds, one for each conversation."""

from typing import ClassVar

from workshop.config.values import Config
from workshop.messages import Json, Reply
from workshop.providers import faults
from workshop.providers.base import (
    Listener,
    ModelInfo,
    ModelName,
    Overflow,
    ProviderError,
    Request,
)
from workshop.providers.coding_cli.process import CliProcess
from workshop.providers.endpoints import Endpoint

_MAX_IDLE = 4  # Each process that is kept between rounds takes hundreds of megabytes.


class CliAdapter:
    """A provider behind a coding CLI. A subclass names the class that speaks to it."""

    process_type: ClassVar[type[CliProcess]]

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        self._endpoint = endpoint
        self._idle: dict[tuple[str, str], CliProcess] = {}  # The longest unused is first.
        self._lost_steps: dict[tuple[str, str], list[Json]] = {}

    async def round(self, request: Request, listener: Listener) -> Reply:
        key = request.conversation, request.model.id
        process = self._idle.pop(key, None)  # Two rounds at once must never share one.
        if process and not process.continues(request):
            process.close()
            process = None
        process = process or self.process_type(self._endpoint.program, request, listener)
        try:
            reply = await process.round(request, listener, self._lost_steps.pop(key, []))
        except BaseException as error:
            process.close()
            if process.steps:
                self._lost_steps[key] = process.steps
            if isinstance(error, ProviderError) and faults.is_overflow(str(error)):
                raise Overflow(str(error)) from None
            raise
        if other := self._idle.pop(key, None):
            other.close()
        self._idle[key] = process
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(next(iter(self._idle))).close()
        return reply

    async def models(self) -> list[ModelInfo]:
        return [ModelInfo(f"{self._endpoint.name}/{name}") for name in self.process_type.models]

    async def info(self, model: ModelName) -> ModelInfo:
        return ModelInfo(model.id)  # It has no window, since the CLI compacts for itself.

    async def preload(self, model: ModelName) -> None:
        pass

    async def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()
