"""The routes under /v1, which admit each request and find it a turn."""

import asyncio
import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from workshop.agentfile import Entry, programs
from workshop.engine import Engine
from workshop.errors import WorkshopError
from workshop.files import too_long
from workshop.frontends.completions.conversations import Conversations
from workshop.frontends.completions.refusals import ApiError
from workshop.frontends.completions.request import ChatRequest, read
from workshop.frontends.completions.responses import TurnResponse
from workshop.frontends.completions.turn import Turn
from workshop.frontends.http.bodies import read_body
from workshop.frontends.offered import Offered
from workshop.messages import Json

_ROUTES = "this server has GET /v1/models and POST /v1/chat/completions"


class Endpoint:
    def __init__(self, engine: Engine, offered: Offered) -> None:
        self._engine, self._offered, self._limits = engine, offered, engine.config.limits
        self._conversations = Conversations(engine)
        self._turns: dict[object, Turn] = {}  # under way, each by its key or else by itself
        self._created = int(time.time())

    def app(self) -> ASGIApp:
        return Starlette(
            routes=[
                Route("/v1/models", self.models),
                Route("/v1/models/{name}", self.model),
                Route("/v1/chat/completions", self.complete, methods=["POST"]),
            ],
            exception_handlers=dict.fromkeys((ApiError, WorkshopError, HTTPException), _refuse),
        )

    def close(self) -> None:
        for turn in self._turns.values():
            turn.abandon()

    async def models(self, request: Request) -> Response:
        models = await asyncio.to_thread(
            list, map(self._as_model_if_valid, self._offered.entries())
        )
        return JSONResponse({"object": "list", "data": [model for model in models if model]})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._as_model(self._offered.find(request.path_params["name"])))

    async def complete(self, request: Request) -> TurnResponse:
        chat = read(await self._body(request), request.headers.get("idempotency-key"))
        return TurnResponse(await self._turn_for(chat), chat)

    async def _turn_for(self, chat: ChatRequest) -> Turn:
        turn = Turn(self._engine, self._conversations, self._offered.find(chat.agent), chat)
        key = turn.key or turn
        while earlier := self._turns.get(key):
            turn.check_same(earlier.fingerprint)
            if not earlier.is_abandoned:
                return earlier
            await asyncio.wait([earlier.outcome])
        if len(self._turns) >= (most := self._limits.served_runs):
            raise ApiError(
                429,
                "too_many_runs",
                f"the server is at its limit of {most:,} runs at once; try again shortly, "
                "or raise served_runs under [limits] in workshop.toml",
            )
        self._turns[key] = turn
        turn.start(on_done=lambda: self._turns.pop(key))
        return turn

    async def _body(self, request: Request) -> bytes:
        limit = self._limits.text_bytes
        too_large = ApiError(413, "request_too_large", too_long("the request", limit).message)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        return await read_body(request, limit, too_large)

    def _as_model_if_valid(self, entry: Entry) -> Json | None:
        try:
            return self._as_model(entry)
        except WorkshopError:
            return None  # Whoever asks for it by name is told its fault.

    def _as_model(self, entry: Entry) -> Json:
        return {
            "id": entry.name,
            "object": "model",
            "created": self._created,
            "owned_by": "workshop",
            "description": programs.load(entry, cache_in=self._engine.config.data).description,
        }


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, "unknown_route", _ROUTES)
    elif isinstance(error, WorkshopError):
        error = ApiError.of(error)
    assert isinstance(error, ApiError)
    return error.response()
