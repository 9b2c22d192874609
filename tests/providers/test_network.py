"""Everything that speaks HTTP, behind a company's proxy and certificate; and few open files."""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from httpx2 import URL
from support.collector import Collector
from support.models import Models
from support.proxies import Proxy, TlsFront
from support.server import Fail
from support.tools import Bench

from workshop.config import mcp_servers
from workshop.config.values import ApiConfig, ProviderConfig, WebConfig
from workshop.providers.base import ProviderError
from workshop.tools import web
from workshop.tools.base import ToolError
from workshop.tools.mcp.credentials import Variables
from workshop.tools.sandbox import seatbelt
from workshop.util import network

SITE = "https://corp.test"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The only names that can be looked up. All of them are on loopback."""
    known = {"127.0.0.1": "127.0.0.1"}

    def resolve(host, port, *_, **__):
        if not (address := known.get(host.decode() if isinstance(host, bytes) else host)):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return known


@pytest.fixture
def proxy(server, tmp_path, monkeypatch):
    pem = str(tmp_path / "company.pem")
    with TlsFront(urlsplit(server.url).port, pem) as front, Proxy() as proxy:
        proxy.behind, proxy.front, proxy.pem = front.port, front, pem
        for name in network.variables_for_child():  # The machine may have some of its own.
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", pem)
        yield proxy


def ask(url=SITE, api="openai-chat"):
    with Models.on(url, api) as models:
        return models.ask().text


def get(url=SITE):
    async def send():
        async with network.client() as client:
            return await client.get(f"{url}/v1/models")

    return asyncio.run(send())


def use(tool, **arguments):
    return asyncio.run(Bench().use(tool, arguments)).text


def web_tool(name, *settings):
    return next(tool for tool in web.tools(WebConfig(*settings)) if tool.name == name)


@pytest.mark.parametrize(
    ("api", "scheme", "bundle"),
    [
        ("openai-chat", "socks", "REQUESTS_CA_BUNDLE"),
        ("openai-chat", "socks5h", "SSL_CERT_FILE"),
        ("anthropic", "http", "NODE_EXTRA_CA_CERTS"),
        ("openai-responses", "SOCKS5", "CURL_CA_BUNDLE"),
    ],
)
def test_a_model_is_reached(proxy, monkeypatch, api, scheme, bundle):
    monkeypatch.delenv("HTTPS_PROXY")
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://{proxy.address}/")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "/gone.pem")
    monkeypatch.setenv(bundle, proxy.pem)
    assert ask(api=api) == "echo: hi" and set(proxy.asked) == {"corp.test:443"}


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("REQUESTS_CA_BUNDLE", "", "not trusted .* set NODE_EXTRA_CA_CERTS"),
        ("REQUESTS_CA_BUNDLE", "/gone.pem", "REQUESTS_CA_BUNDLE names /gone.pem"),
        ("SSL_CERT_FILE", __file__, "SSL_CERT_FILE names .* no PEM"),
        ("https_proxy", "socks4://kim:hunter2@127.0.0.1", "https_proxy names no proxy"),
        ("HTTPS_PROXY", "http://kim:hunter2/@127.0.0.1", "HTTPS_PROXY names no proxy"),
        ("HTTPS_PROXY", "kim:hunter2@gone.test:3128", "proxy at gone.test:3128 .* NO_PROXY"),
    ],
)
def test_a_failure_names_the_setting(proxy, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    with pytest.raises(network.Blocked, match=words) as raised:
        get()
    assert "hunter2" not in str(raised.value)


def test_a_proxy_that_wants_a_password(proxy, monkeypatch):
    proxy.login = "kim:p@ss"
    with pytest.raises(ProviderError, match=r"corp.test: .*407.*PASSWORD.* HTTPS_PROXY"):
        ask(api="anthropic")
    monkeypatch.setenv("HTTP_PROXY", proxy.address)
    with pytest.raises(network.Blocked, match="407"):
        get("http://corp.test")
    monkeypatch.setenv("HTTPS_PROXY", f"http://kim:p%40ss@{proxy.address}")
    assert get().is_success


def test_what_goes_direct(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "proxy.test:1")
    monkeypatch.setenv("NO_PROXY", "A.test, .b.test,*.c.test d.test:8443,10.0.0.0/8,fd00::/8,[")
    direct = "a.test x.a.test b.test x.c.test d.test:8443 10.1.2.3 [fd00::1] localhost [::1]"
    assert not any(network.proxy_for(URL(f"https://{host}")) for host in direct.split())
    others = ["nota.test", "d.test", "11.0.0.1", "localhost.test"]
    assert all(network.proxy_for(URL(f"https://{host}")) for host in others)


@pytest.mark.parametrize("scheme", ["http", "socks"])
def test_fetch_asks_the_proxy_only_for_an_address_that_it_checked(
    proxy, names, monkeypatch, scheme
):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{proxy.address}")
    fetch, url = web_tool("fetch"), f"{SITE}/v1/models"
    assert "can't be checked" in use(fetch, url=url)
    names["corp.test"] = "127.0.0.1"
    with pytest.raises(ToolError, match="no public address"):
        use(fetch, url=url)
    assert not proxy.asked
    monkeypatch.setattr("workshop.tools.web.fetch.is_public", lambda address: True)
    assert '"m"' in use(fetch, url=url) and proxy.asked == ["127.0.0.1:443"]


def test_search_an_api_and_an_allowed_host(proxy, server):
    server.pages["/search"] = {"results": [{"url": "https://a.test/"}]}
    assert "a.test" in use(web_tool("search", (), "searxng", SITE), query="bees")
    assert "a.test" in use(web.api_tool("corp", ApiConfig(SITE), lambda key: None), path="/search")
    assert "a.test" in use(web_tool("fetch", ("corp.test",)), url=f"{SITE}/search")
    assert proxy.asked == ["corp.test:443"] * 3


def test_traces_are_delivered(proxy, workshop, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"socks://{proxy.address}")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", os.environ.pop("REQUESTS_CA_BUNDLE"))
    with Collector() as collector:
        proxy.front.behind = urlsplit(collector.url).port
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", SITE)
        workshop("run", workshop.agent("return 1"))
        assert collector.spans and set(proxy.asked) == {"corp.test:443"}


def test_a_servers_command_gets_the_settings(proxy, monkeypatch):
    monkeypatch.setenv("all_proxy", "socks://kim:long-password@proxy.test:1")
    variables = Variables()
    assert variables.environment({"https_proxy": ""}) == {
        "https_proxy": "",
        "all_proxy": "socks5://kim:long-password@proxy.test:1",
        "NODE_USE_ENV_PROXY": "1",
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "localhost,127.0.0.1,::1"),
        **dict.fromkeys(["REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"], proxy.pem),
    }
    assert variables.hidden("long-password") == "[hidden]"


@pytest.mark.parametrize("route", ["chat/completions", "messages/", "responses"])
def test_a_base_url_may_be_the_whole_address(server, route):
    lab = ProviderConfig(base_url=f"{server.url}/v1/{route}")
    with Models(providers={"lab": lab}) as models:
        assert models.ask().text == "echo: hi"
    assert server.requests[-1].path == f"/v1/{route}".rstrip("/")


def test_a_404_names_its_address(server):
    server.script(Fail(404, "Not Found"))
    with pytest.raises(ProviderError, match=f"went to {server.url}/v1/chat/completions"):
        ask(server.url.replace("//", "//kim:hunter2@"))


def test_mcp_json_honours_a_timeout_and_names_what_it_does_not():
    servers = {
        "slow": {"command": "a", "timeout": 900_000, "disabled": False, "autoApprove": []},
        "odd": {"command": "a", "timeout": 60, "cwd": "lib", "envFile": ".env"},
    }
    Path(".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    read = mcp_servers.read(Path())
    assert [server.get("timeout_seconds") for server in read.servers.values()] == [900, None]
    keys, timeout = read.problems
    assert '"cwd", "envFile"' in keys and "milliseconds" in timeout


@pytest.mark.slow
def test_a_hundred_rows_run_at_once_under_a_macs_limit(workshop, server):
    everyone = threading.Barrier(100, timeout=60)
    server.respond = lambda request: (everyone.wait(), "done")[1]
    ask = "models.loop({ { role = 'user', content = 'hi' } })"
    limit = "tools.call('bash', { command = 'ulimit -Sn' })"
    agent = workshop.agent(f"{ask}\nreturn args == '0' and {limit} or 'done'")
    Path("rows.txt").write_text("".join(f"{number}\n" for number in range(100)))
    batch = ["batch", agent, "rows.txt", "-j", "100", "--allow", "bash", "-o", "out.jsonl"]
    command = ["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh", sys.executable, "-m", "workshop"]
    done = subprocess.run([*command, *batch], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "256" in Path("out.jsonl").read_text().splitlines()[0]


def test_running_out_of_files_is_named(server):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    async def send():
        async with network.client() as client:
            await client.get(f"{server.url}/v1/models", headers={"connection": "close"})
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                await client.get(f"{server.url}/v1/models")
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    with pytest.raises(network.Blocked, match="limit of 3 open files"):
        asyncio.run(send())


@pytest.mark.parametrize("flags", ["", "-d", "-t build", "-dt build", "-d -t 'a b'"])
def test_a_macs_mktemp_is_given_the_sandboxs_folder(tmp_path, flags):
    environment = seatbelt._environment(tmp_path)
    made = subprocess.check_output(f"mktemp {flags}", shell=True, env=environment, text=True)
    path = Path(made.strip())
    assert path.parent == tmp_path and path.exists() and path.is_dir() == ("-d" in flags)
