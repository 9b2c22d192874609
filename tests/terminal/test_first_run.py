import tomllib

import pytest
from support.server import Fail
from support.terminal import ENTER, ESC, Terminal


@pytest.fixture
def settings(workshop):
    """A provider is set up, but no model is chosen."""
    path = workshop.home / "workshop.toml"
    path.write_text(path.read_text().replace('model = "lab/m"\n', ""))
    return path


@pytest.mark.slow
def test_a_model_is_asked_for_once(settings, server):
    server.models["other"] = 4096
    with Terminal() as terminal:
        terminal.expect("→ lab").type(ENTER)
        terminal.expect("lab/other").send("oth")
        terminal.expect("chat · lab/other").send("hi")
        terminal.expect("echo: hi")
    assert tomllib.loads(settings.read_text())["model"] == "lab/other"
    with Terminal() as again:
        assert "Choose" not in again.expect("chat · lab/other").text


def test_a_server_that_fails_is_explained_and_the_menu_comes_back(settings, server):
    server.pages["/v1/models"] = Fail(401, "who are you")
    with Terminal() as terminal:
        terminal.expect("→ lab").type(ENTER)
        terminal.expect("who are you").expect("→ lab").send("lab/typed")
        terminal.expect("chat · lab/typed")


@pytest.mark.parametrize("key", ["", "sk-typed-0123456789"])
def test_a_server_of_ones_own_is_added(settings, server, key):
    settings.unlink()
    with Terminal() as terminal:
        terminal.expect("→ Anthropic").type("another")
        terminal.expect("→ Another server").type(ENTER)
        terminal.expect("Address:").send(f"{server.url}/v1")
        terminal.expect("A name for it (home):").send("Box")
        terminal.expect("Key for box (hidden):").send(key)
        terminal.expect("→ box/m").type(ENTER)
        terminal.expect("chat · box/m").send("hi")
        terminal.expect("echo: hi")
    saved = {"model": "box/m", "providers": {"box": {"base_url": f"{server.url}/v1"}}}
    assert tomllib.loads(settings.read_text()) == saved
    assert server.requests[-1].headers.get("Authorization") == (f"Bearer {key}" if key else None)


def test_declining_saves_nothing(settings):
    before = settings.read_text()
    with Terminal() as terminal:
        terminal.expect("→ lab").type(ESC)
        terminal.until(lambda: "→ lab" not in terminal.text)
    assert settings.read_text() == before


def test_a_dumb_terminal_gets_numbers(settings):
    with Terminal(env={"TERM": "dumb"}) as terminal:
        terminal.expect("1. lab").send("1")
        terminal.expect("1. lab/m").send("1")
        terminal.expect("Saved lab/m")


def test_hosted_providers_are_listed_and_a_key_is_taken(settings, server):
    settings.write_text(settings.read_text() + 'api_key_env = "LAB_KEY"\n')
    with Terminal() as terminal:
        terminal.expect("→ Anthropic").expect("asks for your key").type("lab")
        terminal.expect("→ lab").type(ENTER)
        terminal.expect("Key for lab (hidden):").send("sk-typed-0123456789")
        terminal.expect("→ lab/m").type(ENTER)
        terminal.expect("chat · lab/m").send("hi")
        assert "sk-typed" not in terminal.expect("echo: hi").raw
    assert "Bearer sk-typed-0123456789" in server.requests[-1].headers.values()
