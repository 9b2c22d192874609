"""Signing in to an MCP server, with an HTTP client in the browser's place."""

import asyncio

import pytest
from support.guarded_mcp import guarded_server, install_browser
from support.play import play
from support.tools import Bench

from workshop.config import McpConfig, load
from workshop.tools.mcp.servers import Servers
from workshop.types.errors import WorkshopError


@pytest.fixture(autouse=True)
def opened(tmp_path, monkeypatch):
    return install_browser(tmp_path, monkeypatch)


def using(config, steps):
    async def closing():
        servers = Servers({"own": config}, load().data)
        try:
            return await steps(servers)
        finally:
            await servers.close()

    return asyncio.run(closing())


def sign_in(servers):
    return servers.sign_in("own", lambda address: None)


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_sign_in_refresh_and_sign_out(transport, opened):
    async def steps(servers):
        with pytest.raises(WorkshopError, match="`workshop login own`"):
            await servers.tools("own")
        assert servers.statuses()[0].state == "needs sign-in" and not opened.exists()

        shown = []
        await servers.sign_in("own", shown.append)
        assert shown[0].startswith("http://127.0.0.1:") and opened.exists()
        assert (load().data / "mcp/oauth.sqlite3").stat().st_mode & 0o777 == 0o600
        [tool] = await servers.tools("own")
        assert servers.statuses()[0].detail == "1 tool"

        [first] = authority.access
        authority.access.clear()
        text = (await Bench().use(tool, {})).text
        [second] = authority.access
        assert second != first and second in text

        assert await servers.sign_out("own") and not authority.refresh
        assert second.encode() not in (load().data / "mcp/oauth.sqlite3").read_bytes()
        assert (await servers.restart("own")).state == "needs sign-in"
        assert not await servers.sign_out("own")

    with guarded_server(transport) as authority:
        using(McpConfig(url=authority.url, transport=transport), steps)


def test_tokens_revoked_during_a_run_open_no_browser(opened):
    async def steps(servers):
        await sign_in(servers)
        opened.unlink()
        [tool] = await servers.tools("own")
        await authority.revoke_token(None)
        with pytest.raises(WorkshopError, match="/mcp login own"):
            await Bench().use(tool, {})
        assert servers.statuses()[0].state == "needs sign-in" and not opened.exists()
        await sign_in(servers)
        assert "yours" in (await Bench().use(tool, {})).text

    with guarded_server() as authority:
        using(McpConfig(url=authority.url), steps)


def test_what_can_not_be_signed_in_to():
    with guarded_server() as authority:
        authority.declines = True
        for config, why in [
            (McpConfig(url=authority.url), "could not sign in to"),
            (McpConfig(url=authority.url, headers={"authorization": "x"}), "hold its key"),
            (McpConfig(("run",)), "it is a command"),
        ]:
            with pytest.raises(WorkshopError, match=why):
                using(config, sign_in)


def test_a_later_run_uses_the_tokens_and_records_none(workshop):
    with guarded_server() as authority:
        using(McpConfig(url=authority.url), sign_in)
        workshop.configure(f'[mcp.own]\nurl = "{authority.url}"')
        workshop.agent("return tools.call('own.tokens')")
        assert "yours are" in play(allow=("own.*",)).result
        tokens = [*authority.access, *authority.refresh]
    files = [it for it in load().data.rglob("*") if it.is_file() and it.parent.name != "mcp"]
    stored = b"".join(file.read_bytes() for file in files)
    assert b"yours are" in stored and not any(token.encode() in stored for token in tokens)


@pytest.mark.slow
def test_login_and_logout_on_the_command_line(workshop):
    with guarded_server() as authority:
        workshop.configure(f'[mcp.own]\nurl = "{authority.url}"')
        done = workshop("login", "own")
        assert done.code == 0 and "http://127.0.0.1:" in done.err and "has 1 tool" in done.err
        assert "Signed out of own" in workshop("logout", "mcp.own").err and not authority.refresh
