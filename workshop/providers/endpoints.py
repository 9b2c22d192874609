"""Says where each provider is and which key it gets, from presets, environment and settings."""

import os
import shutil
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from workshop.config.rules import is_web_address
from workshop.config.values import Config
from workshop.errors import WorkshopError
from workshop.providers.quirks import Quirks

SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "local/Qwen/Qwen3-1.7B"
EMBEDDED = {
    TOOL_MODEL: "runs here and can use tools; a 4 GB download",
    SMALL_MODEL: "tiny, only for trying things; a 270 MB download",
}
INSTALL_LOCAL = "run `pip install mistralrs huggingface-hub`, which is Workshop's `local` extra"
NO_MODEL = f"""No model is set up. Any one of these gives you one:
  - set ANTHROPIC_API_KEY, OPENAI_API_KEY, OPENROUTER_API_KEY, DEEPSEEK_API_KEY or GEMINI_API_KEY
  - name a model on your own server, such as -m ollama/qwen3:8b (or lmstudio/, llamacpp/, vllm/)
  - use a coding CLI that you are logged in to: -m claude-code or -m codex
  - for a model that needs no server, {INSTALL_LOCAL}"""

# The module that holds each protocol's `Adapter`.
MODULES = {
    "anthropic": "http.anthropic_messages",
    "openai-responses": "http.openai_responses",
    "openai-chat": "http.openai_chat",
    "local": "local.adapter",
    "claude-code": "coding_cli.claude_code",
    "codex": "coding_cli.codex",
}
# The command of each coding CLI, and its npm package.
CODING_CLIS = {
    "claude-code": ("claude", "@anthropic-ai/claude-code"),
    "codex": ("codex", "@openai/codex"),
}


class Endpoint(Struct, frozen=True):
    """All that sets one provider apart from the others that speak its protocol."""

    name: str
    url: str = ""
    key_variable: str = ""
    default_model: str = ""
    api: str = "openai-chat"
    label: str = ""
    needs_key: bool = False
    other_key_variable: str = ""  # It is used when `key_variable` is not set.
    url_variable: str = ""
    host_variable: str = ""  # Unlike a URL, it may leave out the scheme, the port and the path.
    model_pattern: str = ""  # A bare model name that starts like this is this vendor's.
    own_models_only: bool = False  # It is no gateway to other vendors' models.
    quirks: Quirks = Quirks()
    configured: bool = False  # The user gave it a table or an address.
    context: int | None = None

    @property
    def key(self) -> str:
        return _variable(self.key_variable)

    @property
    def set_up(self) -> bool:
        return self.configured or bool(self.key)

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def address(self) -> str:
        """The address is the host and port, without any password that the URL holds."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    @property
    def program(self) -> str:
        """This is the path of its coding CLI, or empty if that is not installed."""
        found = shutil.which(CODING_CLIS[self.api][0])
        return os.path.abspath(found) if found else ""

    def check(self) -> None:
        """Raise unless a request could be made."""
        if self.api == "local":
            if not has_local_extra():
                raise WorkshopError(f"embedded models are not installed; {INSTALL_LOCAL}")
        elif self.api in CODING_CLIS:
            if not self.program:
                command, package = CODING_CLIS[self.api]
                raise WorkshopError(
                    f"{self.name} needs the command `{command}`, which is not on your PATH; "
                    f"run `npm install -g {package}`, then `{command}` to log in"
                )
        elif self.api not in MODULES:
            raise WorkshopError(
                f"[providers.{self.name}] has api = {self.api!r}; "
                "use openai-chat, openai-responses or anthropic"
            )
        elif not is_web_address(self.url):
            raise WorkshopError(
                f"{self.name} needs an address such as http://127.0.0.1:8080/v1; "
                f"set base_url under [providers.{self.name}] in workshop.toml"
            )
        elif self.needs_key and not self.key:
            raise WorkshopError(f"{self.name} needs a key; set {self.key_variable}")
        elif not (self.key.isascii() and self.key.isprintable()):
            raise WorkshopError(
                f"{self.key_variable} holds characters that no key has; copy it again"
            )


def _hosted(label: str, url: str, default_model: str, **fields: Any) -> Endpoint:
    variable = f"{label.upper()}_API_KEY"
    return Endpoint(
        label.lower(), url, variable, default_model, label=label, needs_key=True, **fields
    )


PRESETS = (
    _hosted(
        "Anthropic",
        "https://api.anthropic.com",
        "claude-sonnet-5-6",
        api="anthropic",
        other_key_variable="ANTHROPIC_AUTH_TOKEN",
        url_variable="ANTHROPIC_BASE_URL",
        model_pattern="claude-",
        own_models_only=True,
        quirks=Quirks(vendor="anthropic"),
    ),
    _hosted(
        "OpenAI",
        "https://api.openai.com/v1",
        "gpt-6.2-sol",
        api="openai-responses",
        url_variable="OPENAI_BASE_URL",
        model_pattern="gpt-(?!oss)",
        own_models_only=True,
        quirks=Quirks(vendor="openai", thinking_switch="reasoning_effort"),
    ),
    _hosted(
        "OpenRouter",
        "https://openrouter.ai/api/v1",
        "openrouter/auto",
        quirks=Quirks(thinking_switch="reasoning", cache_control_for=("anthropic/",)),
    ),
    _hosted(
        "DeepSeek",
        "https://api.deepseek.com/v1",
        "deepseek-chat",
        quirks=Quirks(thinking_switch="thinking", wants_reasoning_back=True),
    ),
    _hosted(
        "Gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "gemini-flash-latest",
        quirks=Quirks(thinking_switch="reasoning_effort", listed_prefix="models/"),
    ),
    Endpoint(
        "ollama",
        "http://127.0.0.1:11434/v1",
        label="Ollama",
        host_variable="OLLAMA_HOST",
        quirks=Quirks(thinking_switch="reasoning_effort", loaded_models_page="/api/ps"),
    ),
    Endpoint(
        "lmstudio",
        "http://127.0.0.1:1234/v1",
        "LM_API_TOKEN",
        label="LM Studio",
        quirks=Quirks(
            thinking_switch="reasoning_effort",
            loaded_models_page="/api/v1/models",
            silent_on_overflow=True,
        ),
    ),
    Endpoint("llamacpp", "http://127.0.0.1:8080/v1", "LLAMA_API_KEY", label="llama.cpp"),
    Endpoint("vllm", "http://127.0.0.1:8000/v1", "VLLM_API_KEY", label="vLLM"),
    Endpoint(
        "local", default_model=SMALL_MODEL.removeprefix("local/"), api="local", own_models_only=True
    ),
    Endpoint("claude-code", default_model="default", api="claude-code", label="Claude Code"),
    Endpoint("codex", default_model="default", api="codex", label="Codex"),
)
# These go with the host, whatever the provider that points at it is called.
_HOST_QUIRKS: dict[str, dict[str, Any]] = {
    "api.openai.com": {
        "max_tokens_field": "max_completion_tokens",
        "strict_schemas": True,
        "takes_cache_key": True,
    },
}


def endpoints(config: Config) -> dict[str, Endpoint]:
    """Return every provider by name. Settings override the environment, and that the presets."""
    found = {preset.name: _from_environment(preset) for preset in PRESETS}
    for name, table in config.providers.items():
        endpoint = _moved(found.get(name, Endpoint(name, label=name)), table.base_url)
        found[name] = replace(
            endpoint,
            api=table.api or endpoint.api,
            key_variable=table.api_key_env or endpoint.key_variable,
            needs_key=endpoint.needs_key or bool(table.api_key_env),
            context=table.context,
            configured=True,
        )
    return {name: _with_host_quirks(endpoint) for name, endpoint in found.items()}


def has_local_extra() -> bool:
    return all(find_spec(name) for name in ("mistralrs", "huggingface_hub"))


def _from_environment(preset: Endpoint) -> Endpoint:
    if not preset.key and _variable(preset.other_key_variable):
        preset = replace(preset, key_variable=preset.other_key_variable)
    if host := _variable(preset.host_variable).rstrip("/"):
        if "://" not in host:
            has_port = host.rpartition(":")[2].isdigit()
            host = f"http://{host}" if has_port else f"http://{host}:{urlsplit(preset.url).port}"
        return _moved(preset, host.removesuffix("/v1") + "/v1")
    return _moved(preset, _variable(preset.url_variable))


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip() if name else ""


def _with_host_quirks(endpoint: Endpoint) -> Endpoint:
    if is_web_address(endpoint.url) and (quirks := _HOST_QUIRKS.get(endpoint.host)):
        return replace(endpoint, quirks=replace(endpoint.quirks, **quirks))
    return endpoint


def _moved(endpoint: Endpoint, url: str | None) -> Endpoint:
    """Point `endpoint` at another server, which may need no key and may not speak Responses."""
    url = (url or "").strip().rstrip("/")
    if not url or url == endpoint.url:
        return endpoint
    api = "openai-chat" if endpoint.api == "openai-responses" else endpoint.api
    return replace(endpoint, url=url, api=api, needs_key=False, configured=True)
