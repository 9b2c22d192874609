"""Puts the routes together, and serves them on loopback."""

import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from msgspec import to_builtins
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from workshop.engine import Engine
from workshop.errors import WorkshopError
from workshop.frontends.panel.agents import Agents
from workshop.frontends.panel.bodies import Reply
from workshop.frontends.panel.feed import Feeds
from workshop.frontends.panel.guard import Guard
from workshop.frontends.panel.runs import Runs
from workshop.reports import markup

_STATIC = Path(__file__).with_name("static")
_PARTING_SECONDS = 3


async def serve(engine: Engine, port: int, announce: Callable[[str], None]) -> None:
    # New each time: an open page keeps sending its token to whatever takes the port next.
    token, feeds = secrets.token_urlsafe(24), Feeds(engine)
    app = Starlette(
        routes=[
            Route("/", _page),
            Route("/static/markup.css", lambda _: FileResponse(markup.STYLE)),
            Mount("/static", StaticFiles(directory=_STATIC)),
            Mount("/api", routes=[*Agents(engine).routes(), *Runs(engine, feeds).routes()]),
        ],
        exception_handlers={WorkshopError: _refuse},
    )
    config = uvicorn.Config(
        Guard(app, token),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_PARTING_SECONDS,
    )

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            announce(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            feeds.close()
            await super().shutdown(sockets)

    with _listen(port) as listener:
        await Server(config).serve([listener])


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise WorkshopError(f"can't listen on port {port}: {why}; try another --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def _page(request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


async def _refuse(request: Request, error: Exception) -> Response:
    """The page words a remedy itself, so `message` is the error without its shell command."""
    assert isinstance(error, WorkshopError)
    parts = {"message": error.message, "code": error.code, "remedy": to_builtins(error.remedy)}
    return Reply({"error": str(error), **parts}, 400)
