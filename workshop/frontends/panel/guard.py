"""Who may ask, and what a browser may do with the answer.

The token is the first part of each of the panel's paths. A cookie would also be sent to each other
port of this machine, and a header can't go with a reload, a script or a style sheet. Under /v1 the
token is the bearer key, as that protocol has it.
"""

import hmac
import os
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workshop.errors import WorkshopError
from workshop.frontends.completions.refusals import ApiError

_TOKEN = re.compile(r"[\w.~+=-]{3,}", re.ASCII)  # With three it is neither `v1` nor `..`.
# What an OpenAI client asks for if its base URL lacks /v1, or is the panel's address.
_WRONG_BASE_URL = re.compile(r"(/[^/]+)?(/v1)?/(models|chat/completions)")
_SHORTEST_EXPOSED = 16
_ADVICE = "try: export WORKSHOP_TOKEN=$(openssl rand -hex 24)"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types rendered"
    ),
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-store",
}


def chosen_token(host: str | None) -> str:
    """Return WORKSHOP_TOKEN, or else a new token.

    No token is kept between launches, since an open page sends its own to whatever takes the port
    next.
    """
    token = os.environ.get("WORKSHOP_TOKEN", "").strip()
    if token and not _TOKEN.fullmatch(token):
        raise WorkshopError(
            "WORKSHOP_TOKEN goes into addresses, so it may have only letters, digits and "
            f"-_.~+=, and needs at least three; {_ADVICE}"
        )
    if host is not None and len(token) < _SHORTEST_EXPOSED:
        raise WorkshopError(
            f"--host needs WORKSHOP_TOKEN, of at least {_SHORTEST_EXPOSED} characters; {_ADVICE}"
        )
    return token or secrets.token_urlsafe(24)


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


class Guard:
    def __init__(self, panel: ASGIApp, completions: ASGIApp, token: str, host: str | None) -> None:
        """`host` is the name or the address that --host gave."""
        self._panel, self._completions = panel, completions
        self._token, self._host = token, host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        first = scope["path"].removeprefix("/").partition("/")[0]
        if first == "v1":
            await self._for_completions(scope)(scope, receive, send_guarded)
        else:
            app = self._for_panel(scope, first)
            await app({**scope, "root_path": f"/{self._token}"}, receive, send_guarded)

    def _for_panel(self, scope: Scope, given: str) -> ASGIApp:
        why = self._wrong_host(scope) or _wrong_origin(scope)
        if not why and _WRONG_BASE_URL.fullmatch(scope["path"]):
            why = "the base URL is the host and the port, then /v1; the token is the API key"
            return ApiError(403, "forbidden", why).response()
        if not (why or self._is_token(given)):
            why = "the token is missing or old; open the address that `workshop serve` printed"
        return JSONResponse({"error": why}, 403) if why else self._panel

    def _for_completions(self, scope: Scope) -> ASGIApp:
        """Check a request under /v1. With --host, other machines may know this one by any name."""
        if why := (not self._host and self._wrong_host(scope)) or _wrong_origin(scope):
            return ApiError(403, "forbidden", why).response()
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not self._is_token(given.strip()):
            why = "the key is missing or wrong; it is the token in the address that `serve` printed"
            return ApiError(401, "invalid_api_key", why).response()
        return self._completions

    def _wrong_host(self, scope: Scope) -> str | None:
        """Say why the Host header is refused, if it is. This is what stops DNS rebinding."""
        names = ["127.0.0.1", "localhost"]
        if self._host:
            names += [in_url(self._host.lower()), in_url(scope["server"][0])]
        # Any port will do, since a tunnel may change it.
        if re.sub(r":\d+\Z", "", Headers(scope=scope).get("host", "").lower()) in names:
            return None
        return f"the panel answers only as {' or '.join(dict.fromkeys(names))}"

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), self._token.encode())


def _wrong_origin(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    own = f"http://{headers.get('host', '').lower()}"
    return None if headers.get("origin", own) == own else "the panel answers only its own page"
