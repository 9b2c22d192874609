import pytest


@pytest.mark.parametrize(
    ("model", "package"),
    [("claude-code/opus:high", "@anthropic-ai/claude-code"), ("codex", "@openai/codex")],
)
def test_a_missing_cli_says_what_to_install(workshop, monkeypatch, tmp_path, model, package):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = workshop("run", "chat", "-m", model, "hi")
    assert done.code == 2
    assert f"npm install -g {package}" in done.err


@pytest.fixture
def broken_codex(monkeypatch, tmp_path):
    (tmp_path / "codex").write_text("#!/bin/sh\n: > started\necho 'unknown command' >&2\n")
    (tmp_path / "codex").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_a_cli_that_ends_early_is_quoted(workshop, broken_codex):
    done = workshop("run", "chat", "-m", "codex", "hi")
    assert done.code == 1
    assert "Codex ended early: unknown command" in done.err


def test_an_agent_cannot_pick_a_cli(workshop, lua, broken_codex):
    played = lua("return models.get('codex/default'):infer('hi')")
    assert "which you have not set up" in played.error
    assert not (workshop.project / "started").exists()
