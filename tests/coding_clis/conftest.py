"""The real CLIs, each with a scratch home, a dummy key and the loopback server as its API."""

import os
import sys
from pathlib import Path

import pytest

FOLDER = os.environ.get("WORKSHOP_TEST_CLIS")


class Claude:
    model = "claude-code/sonnet"

    def lua(self, name, **arguments):
        return f"mcp__workshop__{name}", arguments

    def shell(self, command):
        return "Bash", {"command": command}

    def write(self, path, line):
        return "Write", {"file_path": str(path), "content": f"{line}\n"}

    def effort(self, body):
        return body["output_config"]["effort"]


class Codex:
    model = "codex/gpt-5.5"

    def lua(self, name, **arguments):
        return f"workshop_{name}", arguments

    def shell(self, command):
        return "exec_command", {"cmd": command}

    def write(self, path, line):
        return "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{line}\n*** End Patch\n"

    def effort(self, body):
        return body["reasoning"]["effort"]


@pytest.fixture
def installed(isolated, workshop, server, monkeypatch):
    if not FOLDER:
        pytest.skip("set WORKSHOP_TEST_CLIS to a folder that holds `claude` and `codex`")
    assert all(Path(FOLDER, name).exists() for name in ("claude", "codex")), "give a full path"
    for name, value in {
        "PATH": os.pathsep.join([FOLDER, os.path.dirname(sys.executable), os.environ["PATH"]]),
        "CLAUDE_CONFIG_DIR": workshop.home / "claude",
        "ANTHROPIC_BASE_URL": f"{server.url}/cli",
        "ANTHROPIC_API_KEY": "dummy-claude",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "DISABLE_AUTOUPDATER": 1,
        "DISABLE_TELEMETRY": 1,
        "CODEX_HOME": workshop.home / "codex",
        "OPENAI_API_KEY": "dummy-codex",
    }.items():
        monkeypatch.setenv(name, str(value))
    (workshop.home / "codex").mkdir()
    (workshop.home / "codex/config.toml").write_text(f"""
        model_provider = "lab"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        [model_providers.lab]
        name = "lab"
        base_url = "{server.url}/cli/v1"
        wire_api = "responses"
        env_key = "OPENAI_API_KEY"
    """)


@pytest.fixture
def claude(installed):
    return Claude()


@pytest.fixture
def codex(installed):
    return Codex()


@pytest.fixture(params=["claude", "codex"])
def cli(request):
    return request.getfixturevalue(request.param)
