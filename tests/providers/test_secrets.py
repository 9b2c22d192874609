"""Keys stay hidden, and names are fitted to what model APIs accept."""

import pytest
from support.models import Models, config
from support.server import Fail

from workshop.config.values import ProviderConfig, WebConfig
from workshop.providers import Providers
from workshop.providers.base import ProviderError
from workshop.util.secrets import Secrets, restored, secret_in, without
from workshop.util.text import plain_name


@pytest.mark.parametrize(
    ("value", "is_hidden"),
    [
        *((key, True) for key in ("twelve-chars", "hunter2", "sk-123")),
        *((other, False) for other in ("", "x1", "none", "ollama", "lm-studio", "123456")),
        *((other, False) for other in ("not-required", "sk-no-key-required", "YOUR_API_KEY_HERE")),
    ],
)
def test_a_key_is_hidden_and_a_placeholder_is_not(monkeypatch, value, is_hidden):
    monkeypatch.setenv("LAB_KEY", f" {value}\n")
    assert Secrets(["LAB_KEY"]).hide(f"<{value}>") == ("<[key]>" if is_hidden else f"<{value}>")


def test_a_key_that_holds_another_is_hidden_whole(monkeypatch):
    monkeypatch.setenv("A", "sk-very-secret")
    monkeypatch.setenv("B", "sk-very-secret-indeed")
    assert Secrets("AB").hide("sk-very-secret-indeed, sk-very-secret") == "[key], [key]"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("AWS_REGION", "us-east-1", ""),
        ("MODEL", "claude-sonnet-4-5-20250929", ""),
        ("BASE_URL", "https://tracker.example.com/v2", ""),
        ("MAX_TOKENS", "100000", ""),
        ("Authorization", "Bearer plain-words-only", "plain-words-only"),
        ("GITHUB_TOKEN", "plain-words-only", "plain-words-only"),
        ("DB", "postgres://me:hunter2@db/shop", "hunter2"),
        ("CRM", "pat-4fj29dk30slq8vm1", "pat-4fj29dk30slq8vm1"),
    ],
)
def test_only_the_secret_part_of_a_setting_is_masked(name, value, secret):
    assert secret_in(name, value) == secret


def test_a_header_variable_is_masked_only_if_it_is_secret(monkeypatch):
    monkeypatch.setenv("VERSION", "2024-06-01-preview")
    monkeypatch.setenv("GATE", "plain-words-only")
    headers = {"X-Version": "${VERSION}", "X-Api-Key": "${GATE}"}
    secrets = Providers(config(providers={"openai": ProviderConfig(headers=headers)})).secrets
    assert secrets.hide("2024-06-01-preview plain-words-only") == "2024-06-01-preview [key]"


@pytest.mark.parametrize(
    ("old", "change"),
    [
        ("A=sk-one-111\nB=sk-two-222\n", lambda text: "\n".join(reversed(text.split("\n")))),
        ('{"a":"sk-one-111","b":"sk-two-222"}', lambda text: text.replace(":", ": ")),
        ("sk-one-111\nsk-two-222\n", lambda text: f"# keys\n{text}"),
        ("x = t[key]\nk = 'sk-one-111'\n", lambda text: text + "y = u[key]\n"),
        ("k = 'sk-one-111'\nx = t[key]\n", lambda text: text.partition("\n")[2]),
    ],
)
def test_a_change_to_masked_text_is_the_same_change_to_the_real_text(old, change):
    keys = ("sk-one-111", "sk-two-222")
    assert restored(keys, old, change(without(keys, old))) == change(old)


@pytest.mark.parametrize("value", ["not-required", "sk-very-secret", 'pass"word\\1'])
def test_a_store_file_that_is_written_back_is_unchanged(lua, workshop, monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    notes = workshop.write("store/notes.md", f"The key is {value}.\n")
    code = """
        print(store.read('notes.md'))
        store.write('notes.md', store.read('notes.md') .. 'One\\n')
        store.update('notes.md', function(text) return text .. 'Two\\n' end)
        local first = store.read('notes.md', 1, 1)
        store.str_replace('notes.md', first, '- ' .. first)
    """
    played = lua(code, store=notes.parent)
    assert notes.read_text() == f"- The key is {value}.\nOne\nTwo\n"
    assert (value in played.printed[0]) == (value == "not-required")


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


def key_command(workshop, script):
    workshop.configure(f'api_key_command = ["sh", "-c", "echo >> ran; {script}"]')
    return workshop.home / "ran"


def test_a_key_command_runs_once_when_needed_and_its_key_is_hidden(workshop, server, lua):
    ran = key_command(workshop, "echo sk-from-$((1 + 1))-command; echo user: me")
    assert lua("return 1").result == "1" and not ran.exists()
    server.script("sk-from-2-command", "b", "c")
    played = lua("print(models.infer('a')) fanout(function() models.infer('b') end, { 1, 2 })")
    assert played.printed == ["[key]"] and ran.read_text() == "\n"
    assert server.requests[-1].headers["authorization"] == "Bearer sk-from-2-command"


def test_a_commands_key_is_hidden_before_any_round_has_needed_it(workshop, lua):
    key_command(workshop, "echo sk-from-$((1 + 1))-command")
    workshop.write("notes.txt", "sk-from-2-command")
    assert lua("return tools.call('read', { path = 'notes.txt' })").result == "[key]"


@pytest.mark.parametrize(
    ("script", "said"),
    [("echo locked >&2; exit 3", "status 3: locked"), ("true", "must print the key")],
)
def test_a_key_command_that_fails_is_explained(workshop, server, lua, script, said):
    ran = key_command(workshop, script)
    error = lua("models.infer('a')").error
    assert "api_key_command of [providers.lab]" in error and said in error
    assert ran.read_text() == "\n" and not server.requests


def test_a_projects_key_command_waits_for_trust(workshop, lua):
    workshop.write("workshop.toml", 'providers.lab.api_key_command = ["touch", "ran"]')
    assert lua("models.infer('a')").status == "completed"
    assert not (workshop.project / "ran").exists()


def test_plain_names_keep_the_spelling_that_mcp_clients_have_stored():
    assert plain_name("my-agent_2") == "my-agent_2"
    assert plain_name("café & thé") == "cafe_the_6f3f4453"
    assert plain_name("n" * 65) == "n" * 55 + "_ff6de71f"
    assert plain_name("time.now", distinct=False) == "time_now"


@pytest.mark.parametrize("source", ["store.read('old')", "tools.call('read', { path = 'old' })"])
@pytest.mark.parametrize(
    "write", ["store.write('new', text)", "tools.call('write', { path = 'new', content = text })"]
)
def test_a_copy_that_would_lose_a_key_is_refused(workshop, monkeypatch, source, write):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-real-key-1")
    workshop.write("old", "port = 1\ntoken = sk-the-real-key-1\n")
    workshop.agent(f"""
        local text = {source}
        print(select(2, pcall(function() {write} end)))
        text = 'x = t[key]'
        {write}
    """)
    done = workshop("run", "test", "--store", ".", "--allow", "write")
    assert done.code == 0 and "which a copy would lose" in done.out
    assert (workshop.project / "new").read_text() == "x = t[key]"


@pytest.mark.parametrize(
    "copy",
    [
        "store.append('new', store.read('old'))",
        "store.append('old', store.read('old', 2, 2))",
        "store.write('new', 'export ' .. store.read('old', 2, 2):gsub(' ', ''))",
        "store.write('new', store.read('old'):match('token = (%S+)'))",
        "store.write('new', store.update('old', function() end))",
        "store.write('new', tools.call('grep', { pattern = 'token', path = 'old' }))",
    ],
)
def test_a_copy_of_a_key_is_refused_however_it_is_made(lua, workshop, monkeypatch, copy):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-real-key-1")
    workshop.write("old", text := "port = 1\ntoken = sk-the-real-key-1\n")
    assert "which a copy would lose" in lua(copy, store=workshop.project).error
    assert (workshop.project / "old").read_text() == text
    assert not (workshop.project / "new").exists()


def test_a_copy_of_a_key_is_refused_after_a_resume(workshop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-real-key-1")
    workshop.write("old", "token = sk-the-real-key-1\n")
    workshop.agent("local text = store.read('old') ui.ask('Copy?') store.append('new', text)")
    assert workshop("run", "test", "--store", ".", "--name", "copy").code == 3
    assert "which a copy would lose" in workshop("answer", "copy", "yes").err


def test_an_mcp_servers_secrets_are_hidden_and_its_ids_are_not(lua, workshop, monkeypatch):
    monkeypatch.setenv("TRACKER", "first-secret")
    monkeypatch.setenv("WIKI_TOKEN", "second-secret")
    workshop.configure(
        """
        [mcp.tracker]
        url = "http://127.0.0.1:1/${WIKI_TOKEN}"
        headers = { Authorization = "Bearer ${TRACKER}" }
        [mcp.db]
        command = ["false", "--api-key", "third-secret", "postgres://ann:fourth-secret@db/shop"]
        env = { DB_PASSWORD = "fifth-secret", PAGE = "0123456789abcdef0123" }
        """
    )
    command = "echo $TRACKER $WIKI_TOKEN {third,fourth,fifth}-secret 0123456789abcdef0123"
    played = lua(f"return tools.call('bash', {{ command = '{command}' }})", allow=("bash",))
    assert played.result == "[key] " * 5 + "0123456789abcdef0123\n"
