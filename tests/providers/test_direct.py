"""A request that is posted directly is the one that the vendor's SDK would have made."""

import re
import subprocess
import sys

import pytest
from support.models import Models

from workshop.providers.http.connection import Connection

APIS = ["anthropic", "openai-responses"]
VENDORS = {"anthropic": "anthropic", "openai-responses": "openai"}


@pytest.fixture
def sent(monkeypatch):
    """Every request as it leaves, the list of models included."""
    requests, authorize = [], Connection._authorize

    async def noting(connection, request):
        await authorize(connection, request)
        requests.append(request)

    monkeypatch.setattr(Connection, "_authorize", noting)
    return requests


def essence(request):
    """Leave out the headers in which an SDK describes itself."""
    own = ("x-stainless-", "user-agent")
    headers = {name: value for name, value in request.headers.items() if not name.startswith(own)}
    if request.method == "GET":
        headers.pop("content-type", None)  # It has no body.
    return request.method, str(request.url), request.content, headers


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("is_vendor", [True, False])
@pytest.mark.parametrize("login", ["", "me:pass@"])
def test_both_ways_send_the_same(server, sent, monkeypatch, api, is_vendor, login):
    monkeypatch.setenv("LAB_KEY", "sk-lab-secret")
    name, url = VENDORS[api] if is_vendor else "lab", server.url.replace("//", f"//{login}")
    for is_typing in (False, True):
        with Models.on(url, api, name, api_key_env="LAB_KEY", headers={"X-Team": "a"}) as models:
            if is_typing:
                provider = models.run(models.providers._provider(name))
                models.run(provider.preload(models.providers.resolve(models.model)))
            models.info()
            assert models.ask().text == "echo: hi"
    by_sdk = ["Python" in request.headers["user-agent"] for request in sent]
    assert by_sdk == [False, False, True, True]
    assert list(map(essence, sent[:2])) == list(map(essence, sent[2:]))


@pytest.mark.parametrize(
    ("api", "variable", "value", "header"),
    [
        ("anthropic", "ANTHROPIC_CUSTOM_HEADERS", "X-Team: mine", "x-team"),
        ("openai-responses", "OPENAI_CUSTOM_HEADERS", "X-Team: mine", "x-team"),
        ("openai-responses", "OPENAI_ORG_ID", "mine", "openai-organization"),
        ("openai-responses", "OPENAI_PROJECT_ID", "mine", "openai-project"),
    ],
)
def test_an_sdks_own_settings_count(server, sent, monkeypatch, api, variable, value, header):
    vendor = VENDORS[api]
    route = "/messages" if api == "anthropic" else "/responses"
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", f"{server.url}/v1{route}")
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", "sk-lab-secret")
    monkeypatch.setenv(variable, value)
    with Models(f"{vendor}/m") as models:
        models.ask()
    assert {request.headers[header] for request in sent} == {"mine"}


UNUSED_BY_A_ONE_SHOT = """
    anthropic openai pydantic genai_prices mcp acp starlette uvicorn psycopg opentelemetry
    prompt_toolkit rich pygments markdown_it yaml tomlkit jsonschema regex tree_sitter wcmatch
    PIL pypdf openpyxl bs4 lxml chardet
    workshop.batches workshop.frontends.panel workshop.frontends.terminal
    workshop.journal.postgres workshop.providers.coding_cli workshop.providers.local
    workshop.sharing workshop.tools.sandbox workshop.tools.shell workshop.tools.web
"""


@pytest.mark.slow
@pytest.mark.parametrize("api", [*APIS, "openai-chat"])
def test_a_one_shot_imports_only_what_it_uses(workshop, api):
    workshop.configure(api=api)
    command = [sys.executable, "-v", "-m", "workshop", "run", "chat", "hi"]
    for _ in range(3):  # One launch makes the data folder, and the next caches the parsed agent.
        done = subprocess.run(command, capture_output=True, text=True, input="", check=True)
    imported = set(re.findall(r"^import '([\w.]+)'", done.stderr, re.MULTILINE))
    assert done.stdout == "echo: hi\n" and "workshop.providers.http" in imported
    assert sorted(imported.intersection(UNUSED_BY_A_ONE_SHOT.split())) == []
