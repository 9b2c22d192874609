"""Keys stay hidden, and names are fitted to what model APIs accept."""

import pytest
from support.models import Models, config
from support.server import Fail

from workshop.config.values import ProviderConfig, WebConfig
from workshop.names import plain_name
from workshop.providers import Providers
from workshop.providers.base import ProviderError
from workshop.secrets import Secrets


@pytest.mark.parametrize(
    ("value", "is_hidden"),
    [
        *((key, True) for key in ("twelve-chars", "hunter2", "sk-123")),
        *((other, False) for other in ("", "x1", "none", "ollama", "lm-studio", "123456")),
    ],
)
def test_a_key_is_hidden_and_a_placeholder_is_not(monkeypatch, value, is_hidden):
    monkeypatch.setenv("LAB_KEY", f" {value}\n")
    assert Secrets(["LAB_KEY"]).hide(f"<{value}>") == ("<[key]>" if is_hidden else f"<{value}>")


def test_a_key_that_holds_another_is_hidden_whole(monkeypatch):
    monkeypatch.setenv("A", "sk-very-secret")
    monkeypatch.setenv("B", "sk-very-secret-indeed")
    assert Secrets("AB").hide("sk-very-secret-indeed, sk-very-secret") == "[key], [key]"


def test_the_secrets_cover_presets_tables_and_web_search():
    tables = {"openai": ProviderConfig(None, None, api_key_env="MY_KEY")}
    providers = Providers(config(providers=tables, web=WebConfig(api_key_env="SEARCH_KEY")))
    assert providers.secrets.variables >= {"OPENAI_API_KEY", "MY_KEY", "SEARCH_KEY"}
    assert "" not in providers.secrets.variables


def test_a_key_that_is_changed_later_is_hidden_too(server, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "sk-the-first-key")
    server.script(Fail(401, "neither sk-the-first-key nor sk-the-second-key"))
    with Models.on(server.url, api_key_env="LAB_KEY") as models:
        monkeypatch.setenv("LAB_KEY", "sk-the-second-key")
        with pytest.raises(ProviderError, match=r"neither \[key\] nor \[key\]"):
            models.ask()


def test_plain_names_keep_the_spelling_that_mcp_clients_have_stored():
    assert plain_name("my-agent_2") == "my-agent_2"
    assert plain_name("café & thé") == "cafe_the_6f3f4453"
    assert plain_name("n" * 65) == "n" * 55 + "_ff6de71f"
    assert plain_name("time.now", distinct=False) == "time_now"
