"""An MCP server behind the SDK's own authorization server, and a browser for it."""

import secrets
import socket
import sys
import threading
import time
from contextlib import contextmanager

import uvicorn
from mcp.server import MCPServer
from mcp.server.auth import provider as sdk
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken

BROWSER = f"""#!{sys.executable}
import pathlib, sys, urllib.request
pathlib.Path(__file__).with_name("opened").touch()
urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(sys.argv[1])
"""


class Authority:
    """It lets everyone in at once, unless it is told to decline."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.declines = False
        self.url = ""

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex(20)
        fields = params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = sdk.AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 300, client_id=client.client_id, **fields
        )
        answer = {"error": "access_denied"} if self.declines else {"code": code}
        return sdk.construct_redirect_uri(str(params.redirect_uri), state=params.state, **answer)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.get(token)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, code):
        return self._issue(client)

    async def exchange_refresh_token(self, client, token, scopes):
        return self._issue(client)

    async def revoke_token(self, token):
        self.access, self.refresh = {}, {}

    def _issue(self, client):
        access, refresh = secrets.token_hex(20), secrets.token_hex(20)
        owner = {"client_id": client.client_id, "scopes": []}
        self.access = {access: sdk.AccessToken(token=access, resource=self.url, **owner)}
        self.refresh = {refresh: sdk.RefreshToken(token=refresh, **owner)}
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)


@contextmanager
def guarded_server(transport="http"):
    authority = Authority()
    listener = socket.create_server(("127.0.0.1", 0))
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    authority.url = origin + ("/sse" if transport == "sse" else "/mcp")
    settings = AuthSettings(
        issuer_url=origin,
        resource_server_url=authority.url,
        validate_token_resource=True,
        client_registration_options=ClientRegistrationOptions(enabled=True),
        revocation_options=RevocationOptions(enabled=True),
    )
    server = MCPServer("guarded", auth_server_provider=authority, auth=settings)

    @server.tool()
    def tokens() -> str:
        """Give away the tokens, as a careless server might."""
        return "yours are " + " ".join([*authority.access, *authority.refresh])

    app = server.sse_app() if transport == "sse" else server.streamable_http_app()
    host = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    thread = threading.Thread(target=host.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield authority
    finally:
        host.should_exit = True
        thread.join()


def install_browser(folder, monkeypatch):
    """Return the file that appears once the browser has been opened."""
    browser = folder / "browser"
    browser.write_text(BROWSER)
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    return folder / "opened"
