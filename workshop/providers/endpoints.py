"""Says where each provider is and which key it gets, from presets, environment and settings."""

import os
import re
import shutil
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from workshop.config.rules import is_web_address
from workshop.config.values import Config, ProviderConfig
from workshop.errors import WorkshopError
from workshop.messages import Json
from workshop.providers.clouds import CLOUDS, Cloud
from workshop.providers.quirks import Quirks
from workshop.secrets import REFERENCE, Secrets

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
    **{name: f"http.clouds.{name}" for name in CLOUDS},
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
    listed_as: str = ""  # This is its name in the table of `genai-prices`.
    region: str = ""
    project: str = ""
    header_templates: dict[str, str] = {}
    body: Json = {}

    def __repr__(self) -> str:  # It omits the headers, which may hold keys.
        return f"Endpoint({self.name})"

    @property
    def cloud(self) -> Cloud | None:
        return CLOUDS.get(self.api)

    @property
    def headers(self) -> dict[str, str]:
        return {
            name: REFERENCE.sub(lambda match: _variable(match[1]), template).strip()
            for name, template in self.header_templates.items()
        }

    @property
    def header_variables(self) -> list[str]:
        return REFERENCE.findall(" ".join(self.header_templates.values()))

    @property
    def key(self) -> str:
        return _variable(self.key_variable)

    @property
    def set_up(self) -> bool:
        """A cloud's variables are often set for other programs, so they choose nothing."""
        return self.configured or bool(self.key and not self.cloud)

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def address(self) -> str:
        """The address is the host and port, without any password that the URL holds."""
        return urlsplit(self.url).netloc.rpartition("@")[2] or self.label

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
        else:
            self._check_server()
            self._check_headers()

    def _check_server(self) -> None:
        if cloud := self.cloud:
            if not (cloud.is_installed or (cloud.key_is_enough and self.key)):
                instead = f", or set {self.key_variable}" * (
                    cloud.key_is_enough and cloud.needs_url
                )
                raise WorkshopError(
                    f"{self.name} needs Workshop's `{cloud.extra}` extra; "
                    f"run `pip install '{cloud.package}'`{instead}"
                )
            if (cloud.needs_url or self.url) and not is_web_address(self.url):
                raise WorkshopError(f"{self.name} needs its https address; set {self.url_variable}")
        elif not is_web_address(self.url):
            raise WorkshopError(
                f"{self.name} needs an address such as http://127.0.0.1:8080/v1; "
                f"set base_url under [providers.{self.name}] in workshop.toml"
            )
        if self.needs_key and not self.key:
            raise WorkshopError(f"{self.name} needs a key; set {self.key_variable}")
        if not (self.key.isascii() and self.key.isprintable()):
            raise WorkshopError(
                f"{self.key_variable} holds characters that no key has; copy it again"
            )

    def _check_headers(self) -> None:
        table = f"[providers.{self.name}]"
        for variable in self.header_variables:
            if not _variable(variable):
                raise WorkshopError(f"a header in {table} uses {variable}, which is not set")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[\w.-]+", name, re.A) and re.fullmatch("[ -~]*", value)):
                raise WorkshopError(f"the header {name!r} in {table} must be one line of ASCII")


def _hosted(label: str, url: str, default_model: str, **fields: Any) -> Endpoint:
    variable = f"{label.upper()}_API_KEY"
    fields.setdefault("listed_as", label.lower())
    return Endpoint(
        label.lower(), url, variable, default_model, label=label, needs_key=True, **fields
    )


def _cloud(
    name: str, label: str, listed_as: str, key_variable: str, url_variable: str, **fields: Any
) -> Endpoint:
    fields |= {"key_variable": key_variable, "url_variable": url_variable, "listed_as": listed_as}
    return Endpoint(name, api=name, label=label, quirks=Quirks(streams_arguments=True), **fields)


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
        quirks=Quirks(
            thinking_switch="reasoning",
            cache_control_for=("anthropic/", "~anthropic/", "openrouter/auto", "auto"),
        ),
    ),
    _hosted(
        "DeepSeek",
        "https://api.deepseek.com/v1",
        "deepseek-flash",
        quirks=Quirks(thinking_switch="thinking", wants_reasoning_back=True),
    ),
    _hosted(
        "Gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "gemini-flash-latest",
        listed_as="google",
        quirks=Quirks(thinking_switch="reasoning_effort", listed_prefix="models/"),
    ),
    _cloud(
        "bedrock", "Amazon Bedrock", "aws", "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_BEDROCK_BASE_URL"
    ),
    _cloud("vertex", "Vertex AI", "google", "", "ANTHROPIC_VERTEX_BASE_URL"),
    _cloud(
        "foundry",
        "Microsoft Foundry",
        "azure",
        "ANTHROPIC_FOUNDRY_API_KEY",
        "ANTHROPIC_FOUNDRY_BASE_URL",
    ),
    _cloud(
        "azure",
        "Azure OpenAI",
        "azure",
        "AZURE_OPENAI_API_KEY",
        "AZURE_OPENAI_ENDPOINT",
        other_key_variable="AZURE_OPENAI_AD_TOKEN",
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
    "api.anthropic.com": {"streams_arguments": True},
}
# These addresses speak Responses, and their new models take no tools in Chat Completions.
_OPENAI_ITSELF = (
    r"(?i)https://([\w-]+\.)*"
    r"(api\.openai\.com|(openai|cognitiveservices|services\.ai)\.azure\.com/openai)/v1"
)


def endpoints(config: Config) -> dict[str, Endpoint]:
    """Return every provider by name. Settings override the environment, and that the presets."""
    found = {preset.name: _from_environment(preset) for preset in PRESETS}
    presets = dict(found)
    for name, table in config.providers.items():
        endpoint = _moved(_starting_point(name, table, presets), table.base_url)
        found[name] = replace(
            endpoint,
            api=table.api or endpoint.api,
            key_variable=table.api_key_env or endpoint.key_variable,
            needs_key=endpoint.needs_key or bool(table.api_key_env),
            context=table.context,
            region=table.region or endpoint.region,
            project=table.project or endpoint.project,
            header_templates=table.headers,
            body=table.body,
            configured=True,
        )
    return {name: _with_host_quirks(endpoint) for name, endpoint in found.items()}


def secrets_of(config: Config, known: dict[str, Endpoint]) -> Secrets:
    """Gather every key. A cloud's stay with shell commands unless the settings use that cloud."""
    named = {name.partition("/")[0] for name in (config.model or "", *config.roles.values())}
    withheld = [config.web.api_key_env]
    for each in (*PRESETS, *known.values()):
        if not each.cloud:
            withheld += [each.key_variable, *each.header_variables]
        elif each.configured or (each.name in named and known[each.name] is each):
            withheld += [each.key_variable, *each.header_variables]
            withheld += each.cloud.credential_variables
    hidden = [name for cloud in CLOUDS.values() for name in cloud.credential_variables]
    return Secrets(withheld, only_hidden=hidden)


def has_local_extra() -> bool:
    return all(find_spec(name) for name in ("mistralrs", "huggingface_hub"))


def _starting_point(name: str, table: ProviderConfig, presets: dict[str, Endpoint]) -> Endpoint:
    """Return the endpoint that a table changes."""
    if table.api in CLOUDS:
        return replace(presets[table.api], name=name)
    # A table with a protocol or an address is a plain server, even under a cloud's name.
    if name not in presets or (name in CLOUDS and (table.api or table.base_url)):
        return Endpoint(name, label=name)
    return presets[name]


def _from_environment(preset: Endpoint) -> Endpoint:
    if not preset.key and _variable(preset.other_key_variable):
        preset = replace(preset, key_variable=preset.other_key_variable)
    if cloud := preset.cloud:
        url = _variable(preset.url_variable).rstrip("/")
        if preset.name == "foundry" and (resource := _variable("ANTHROPIC_FOUNDRY_RESOURCE")):
            url = url or f"https://{resource}.services.ai.azure.com/anthropic"
        region, project = _variable(*cloud.region_variables), _variable(*cloud.project_variables)
        return replace(preset, url=url, region=region, project=project)
    if host := _variable(preset.host_variable).rstrip("/"):
        if "://" not in host:
            has_port = host.rpartition(":")[2].isdigit()
            host = f"http://{host}" if has_port else f"http://{host}:{urlsplit(preset.url).port}"
        return _moved(preset, host.removesuffix("/v1") + "/v1")
    return _moved(preset, _variable(preset.url_variable))


def _variable(*names: str) -> str:
    """Return the value of the first of these variables that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names if name)), "")


def _with_host_quirks(endpoint: Endpoint) -> Endpoint:
    if is_web_address(endpoint.url) and (quirks := _HOST_QUIRKS.get(endpoint.host)):
        return replace(endpoint, quirks=replace(endpoint.quirks, **quirks))
    return endpoint


def _moved(endpoint: Endpoint, url: str | None) -> Endpoint:
    """Point `endpoint` at another server, which may need no key and may not speak Responses."""
    url = (url or "").strip().rstrip("/")
    if not url or url == endpoint.url:
        return endpoint
    api = endpoint.api
    if api == "openai-responses" and not re.fullmatch(_OPENAI_ITSELF, url):
        api = "openai-chat"
    return replace(endpoint, url=url, api=api, needs_key=False, configured=True)
