import json

import pytest

from workshop.providers.coding_cli.adapter import clipped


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


@pytest.mark.parametrize("asks_early", [False, True])
def test_output_counts_whenever_claude_code_asks(workshop, monkeypatch, tmp_path, asks_early):
    def streamed(**event):
        return {"type": "stream_event", "event": event}

    start = streamed(type="message_start", message={"usage": {"input_tokens": 10}})
    end = streamed(type="message_delta", usage={"output_tokens": 5})
    call = {"tool_name": "Bash", "input": {"command": "make"}, "tool_use_id": "a"}
    asking = {"type": "control_request", "request_id": "1"}
    asking["request"] = {"subtype": "can_use_tool", **call}
    first = [start, asking, end] if asks_early else [start, end, asking]
    lines = "\n".join(map(json.dumps, [*first, start, end, {"type": "result", "result": "Done."}]))
    (tmp_path / "claude").write_text(f"#!/bin/sh\necho '{lines}'\nwhile read line; do :; done\n")
    (tmp_path / "claude").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    done = workshop("run", "chat", "-m", "claude-code", "--json", "hi")
    assert done.of_kind("usage")[-1]["total_tokens"] == 2 * 15


def test_an_agent_cannot_pick_a_cli(workshop, lua, broken_codex):
    played = lua("return models.get('codex/default'):infer('hi')")
    assert "which you have not set up" in played.error
    assert not (workshop.project / "started").exists()


@pytest.mark.parametrize("has_gateway", [False, True])
def test_claude_code_gets_a_key_only_for_a_named_server(
    workshop, server, monkeypatch, tmp_path, has_gateway
):
    script = 'echo "$ANTHROPIC_API_KEY$ANTHROPIC_AUTH_TOKEN" > given'
    (tmp_path / "claude").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "claude").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "b")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url if has_gateway else "")
    workshop("run", "chat", "-m", "claude-code", "hi")
    assert (workshop.project / "given").read_text() == ("ab\n" if has_gateway else "\n")


def test_a_shortened_result_says_how_much_is_missing():
    assert "3,000 characters are left out" in clipped("x" * 5000)


def test_a_reply_outlasts_claude_codes_ways_to_retry(workshop, monkeypatch, tmp_path):
    """The lines have the order that the real CLI gives them in `test_real_clis.py`."""

    def begun(name, text):
        message = {"id": name, "usage": {"input_tokens": 10}}
        delta = {"delta": {"type": "text_delta", "text": text}}
        events = {"type": "message_start", "message": message}, delta
        return [{"type": "stream_event", "event": event} for event in events]

    def kept(name, text, **rest):
        content = [{"type": "text", "text": text}]
        return {"type": "assistant", "message": {"id": name, "content": content, **rest}}

    retry = {"type": "system", "subtype": "api_retry", "attempt": 1, "retry_delay_ms": 0}
    whole = kept("c", "lf a word.", usage={"input_tokens": 10, "output_tokens": 5})
    said = [*begun("a", "Ha"), kept("a", "Ha"), retry, *begun("b", "lf"), whole, {"type": "result"}]
    lines = "\n".join(map(json.dumps, said))
    (tmp_path / "claude").write_text(f"#!/bin/sh\necho '{lines}'\nwhile read line; do :; done\n")
    (tmp_path / "claude").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    done = workshop("run", "chat", "-m", "claude-code", "--json", "hi")
    assert done.events[-1]["last_reply"] == "Half a word."
    assert done.of_kind("usage")[-1]["total_tokens"] == 3 * 10 + 5
