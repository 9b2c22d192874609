"""Puts the routes together, and serves them: on loopback, unless a host is given."""

import asyncio
import os
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress
from errno import EACCES, EADDRINUSE
from pathlib import Path

import uvicorn
from msgspec import to_builtins
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from workshop.engine import Engine
from workshop.engine.service import keep_waking
from workshop.frontends.completions.endpoint import CompletionsEndpoint
from workshop.frontends.intake import Offered
from workshop.frontends.panel import (
    agents,
    batches,
    commands,
    feed,
    models,
    run_lists,
    runs,
    timeline,
)
from workshop.frontends.panel.guard import Guard, Keys, in_url
from workshop.frontends.panel.remedies import with_advice
from workshop.frontends.panel.routes import Panel, as_json
from workshop.types.errors import WorkshopError
from workshop.views import markup

# The agents' routes come last, since their paths begin with a parameter.
_MODULES = (runs, feed, run_lists, timeline, commands, batches, models, agents)
_STATIC = Path(__file__).with_name("static")
_USUAL_PORTS = range(20_000, 30_000)  # The system gives out higher ones by itself.
_SHUTDOWN_SECONDS = 3
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # No browser opens "every address".


async def serve(
    engine: Engine,
    offered: Offered,
    host: str | None,
    port: int,
    announce: Callable[[str, Keys], None],
    warn: Callable[[str], None],
) -> None:
    """Serve until a signal comes. `announce` gets the origin and the keys once it answers."""
    keys, panel = Keys.chosen(host), Panel(engine, offered)
    endpoint = CompletionsEndpoint(engine, offered)
    config = uvicorn.Config(
        Guard(panel_app(panel), endpoint.app(), keys, host),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            address, bound = listener.getsockname()[:2]
            announce(f"http://{in_url(_LOOPBACK_OF.get(address, address))}:{bound}", keys)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            for follower in panel.followers:
                follower.leave()
            waking.cancel()
            await endpoint.close()
            await super().shutdown(sockets)

    with _listen(host or "127.0.0.1", port, _usual_port(engine)) as listener:
        waking = asyncio.create_task(keep_waking(engine, warn, endpoint.wake))
        await Server(config).serve([listener])


def _usual_port(engine: Engine) -> int:
    """A browser keeps drafts by port, so each folder has its own, and the same at every start."""
    folders = bytes(engine.config.data) + bytes(engine.config.workspace)
    return _USUAL_PORTS[zlib.crc32(folders) % len(_USUAL_PORTS)]


def _listen(host: str, port: int, preferred: int = 0) -> socket.socket:
    """With no `port`, take the `preferred` one, or else any that is free."""
    if preferred and not port:
        with suppress(WorkshopError):
            return _listen(host, preferred)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if not (isinstance(error, OSError) and error.errno in (EADDRINUSE, EACCES)):
            raise WorkshopError(
                f"can't listen on {host}, which is no address of this machine; "
                "--host 0.0.0.0 listens on all of them"
            ) from None
        why = os.strerror(error.errno or 0)
        raise WorkshopError(f"can't listen on port {port}: {why}; try another --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def panel_app(panel: Panel) -> Starlette:
    app = Starlette(
        routes=[
            Route("/", lambda _: FileResponse(_STATIC / "index.html")),
            Route("/static/markup.css", lambda _: FileResponse(markup.STYLE)),
            Mount("/static", StaticFiles(directory=_STATIC)),
            Mount("/api", routes=[route for module in _MODULES for route in module.routes]),
        ],
        exception_handlers={WorkshopError: _refuse},
    )
    app.state.panel = panel
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    """Reply with an error. The page words its remedy."""
    assert isinstance(error, WorkshopError)
    message = with_advice(error.message, error.code)
    parts = {"message": message, "code": error.code, "remedy": to_builtins(error.remedy)}
    return as_json({"error": str(error), **parts}, 400)
