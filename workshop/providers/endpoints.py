"""Describes one provider: where it is, which key it gets, and whether it can be used."""

import os
import platform
import re
import shutil
import sys
from datetime import date, datetime, time
from importlib.util import find_spec
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from workshop.config.keys import KeyCommand, KeyFile
from workshop.config.validators import is_header, is_web_address
from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.messages import Json
from workshop.util.secrets import REFERENCE
from workshop.util.throttle import RateLimits

# Each value names the field of Chat Completions that turns thinking on and off.
ThinkingSwitch = Literal["chat_template_kwargs", "reasoning_effort", "reasoning", "thinking"]


class Price(Struct, frozen=True, omit_defaults=True):
    """Dollars for a million tokens of each kind, and the rounds to which they apply."""

    input: float
    output: float
    cached: float | None = None  # Without a rate of its own, input costs the same cached or not.
    cache_write: float | None = None
    min_input: int = 0  # A long prompt raises the rates of the whole round.
    since: date | None = None
    hours: tuple[time, time] | None = None  # Each has a zone, and they may span midnight.

    def applies(self, input_tokens: int, when: datetime) -> bool:
        if input_tokens < self.min_input or (self.since and when.date() < self.since):
            return False
        if not self.hours:
            return True
        (start, end), now = self.hours, when.timetz()
        return start <= now < end if start <= end else not end <= now < start


class Quirks(Struct, frozen=True, kw_only=True):
    """The defaults suit a server of which nothing is known."""

    # This vendor's SDK may add its own headers from the environment. No other server gets them.
    vendor: str | None = None

    # What a Chat Completions request holds
    thinking_switch: ThinkingSwitch = "chat_template_kwargs"
    reports_cost: bool = False  # Each reply says what it cost.
    max_tokens_field: str = "max_tokens"
    strict_schemas: bool = False  # It takes OpenAI's subset of JSON Schema, even beside tools.
    takes_cache_key: bool = False
    cache_control_for: str = "(?i)claude"  # Models that match this cache only when asked.
    wants_signed_calls: bool = False  # A reply's first call needs Gemini's thought signature.
    wants_reasoning_back: bool = False  # Every assistant message needs `reasoning_content`.
    short_call_ids: bool = False  # A call's id is exactly nine letters and digits.
    assistant_follows_results: bool = False  # No user message may come straight after a result.

    # What a Messages request holds
    streams_arguments: bool = False  # It takes `eager_input_streaming`, which gateways may refuse.

    # What the server answers
    silent_on_overflow: bool = False  # It sends an empty body when the conversation is too long.
    listed_prefix: str = ""  # Its list puts this before each model's name.
    loaded_models_page: Literal["/api/ps", "/api/v1/models"] | None = None  # It gives the windows.

    def for_model(self, name: str) -> "Quirks":
        """Add the rules of Mistral and of Gemini, which hold wherever their models are served."""
        if "gemini" in name.lower():
            return replace(self, wants_signed_calls=True)
        if re.search("(?i)[sx]tral", name):
            return replace(self, short_call_ids=True, assistant_follows_results=True)
        return self


class Cloud(Struct, frozen=True, kw_only=True):
    extra: str  # This extra of Workshop's installs `module`.
    module: str
    key_is_enough: bool = True  # The extra is needed only to sign in without a key.
    sign_in: str  # This is the advice when no credentials are found.
    credential_variables: tuple[str, ...]
    region_variables: tuple[str, ...] = ()
    project_variables: tuple[str, ...] = ()
    needs_url: bool = False  # Otherwise the SDK makes the address from the region.

    @property
    def is_installed(self) -> bool:
        try:
            return bool(find_spec(self.module))
        except ModuleNotFoundError:  # The module's parent is missing too.
            return False


def _microsoft(*key_variables: str) -> Cloud:
    return Cloud(
        extra="azure",
        module="azure.identity",
        sign_in=f"set {key_variables[0]}, or run `az login`",
        credential_variables=(*key_variables, "AZURE_CLIENT_SECRET"),
        needs_url=True,
    )


CLOUDS = {
    "bedrock": Cloud(
        extra="bedrock",
        module="boto3",
        key_is_enough=False,  # The library also decodes the stream.
        sign_in="set AWS_BEARER_TOKEN_BEDROCK or AWS_PROFILE, or run `aws configure`",
        credential_variables=(
            *("AWS_BEARER_TOKEN_BEDROCK", "AWS_ACCESS_KEY_ID"),
            *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
        ),
        region_variables=("AWS_REGION", "AWS_DEFAULT_REGION"),
    ),
    "vertex": Cloud(
        extra="vertex",
        module="google.auth",
        sign_in="run `gcloud auth application-default login`",
        credential_variables=(),  # Google's are in files.
        region_variables=("CLOUD_ML_REGION",),
        project_variables=("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
    ),
    "foundry": _microsoft("ANTHROPIC_FOUNDRY_API_KEY"),
    "azure": _microsoft("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
}

SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "local/ibm-granite/granite-4.0-350m"
EMBEDDED = {
    TOOL_MODEL: "small, runs here and can call simple tools; a 700 MB download",
    SMALL_MODEL: "tiny, only for trying things; a 270 MB download",
}
INSTALL_LOCAL = "install Workshop's `local` extra: see `workshop docs install`"
NO_MODEL = "No model is set up; choose one, or give a provider's key."
HOW_TO_GET_A_MODEL = """ Any one of these gives you one:
  - run `workshop login PROVIDER` for anthropic, openai, openrouter, deepseek or gemini
  - set ANTHROPIC_API_KEY, OPENAI_API_KEY, OPENROUTER_API_KEY, DEEPSEEK_API_KEY or GEMINI_API_KEY
  - name a model on your own server, such as -m ollama/qwen3:8b (or lmstudio/, llamacpp/, vllm/)
  - use a coding CLI that you are logged in to: -m claude-code or -m codex"""


def is_intel_mac() -> bool:
    """The embedded engine has no build for one, so the `local` extra leaves it out there."""
    return sys.platform == "darwin" and platform.machine() == "x86_64"


if not is_intel_mac():
    HOW_TO_GET_A_MODEL += f"\n  - for a model that needs no server, {INSTALL_LOCAL}"

# Each protocol's class, whose module is imported when it is first used.
ADAPTERS = {
    "anthropic": "http.anthropic_messages.Adapter",
    "openai-responses": "http.openai_responses.Adapter",
    "openai-chat": "http.openai_chat.Adapter",
    **{name: f"http.clouds.{name.title()}" for name in CLOUDS},
    "local": "local.Adapter",
    "claude-code": "coding_cli.claude_code.Adapter",
    "codex": "coding_cli.codex.Adapter",
}
# Each vendor's SDK, and the variables that only it reads.
_SDKS = {
    "anthropic": (
        "anthropic",
        ("ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_LOG", "ANTHROPIC_OPEN_TELEMETRY"),
    ),
    "openai-responses": (
        "openai",
        ("OPENAI_CUSTOM_HEADERS", "OPENAI_LOG", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
    ),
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
    price: Price | None = None
    allowance: RateLimits = RateLimits()
    # A stored key stands in for a variable, so it goes only where that variable would. A server
    # that has no variable has its key stored under its address.
    key_slot: str = ""
    key_file: KeyFile | None = None
    key_command: KeyCommand | None = None  # With one, no variable or stored key is used.

    def __repr__(self) -> str:  # It omits the headers, which may hold keys.
        return f"Endpoint({self.name})"

    @property
    def cloud(self) -> Cloud | None:
        return CLOUDS.get(self.api)

    @property
    def needed_sdk(self) -> str | None:
        """The SDK that must make its requests, for a cloud or for a setting in the environment."""
        if self.cloud:
            return "openai" if self.api == "azure" else "anthropic"
        sdk, variables = _SDKS.get(self.api, (None, ()))
        return sdk if any(map(read_variable, variables)) else None

    @property
    def headers(self) -> dict[str, str]:
        return {
            name: REFERENCE.sub(lambda match: read_variable(match[1]), template).strip()
            for name, template in self.header_templates.items()
        }

    @property
    def header_variables(self) -> list[str]:
        return REFERENCE.findall(" ".join(self.header_templates.values()))

    @property
    def has_key(self) -> bool:
        """Whether it has a key, or a command that will give one."""
        return bool(self.key_command or self.key)

    @property
    def key(self) -> str:
        if self.key_command:
            return self.key_command.key
        if (key := read_variable(self.key_variable)) or not (self.key_file and self.key_slot):
            return key
        return self.key_file.read().get(self.key_slot, "")

    @property
    def key_source(self) -> str:
        """The setting or the variable that gives the key in place of a stored one, if one does."""
        if self.key_command:
            return "api_key_command"
        return self.key_variable if read_variable(self.key_variable) else ""

    @property
    def key_advice(self) -> tuple[str, str]:
        """What the user can do when the server refuses the key, and what a terminal adds."""
        login, variable = f" with `workshop login {self.name}`", self.key_variable
        if self.key_command:
            return f"check what the {self.key_command.label} prints, and start Workshop again", ""
        if self.key_source:
            return f"check {variable}, or unset it and store a key", login
        if self.key:
            return "replace the stored key", login
        if self.cloud:
            return self.cloud.sign_in, ""
        other_way = f"set {variable}" if variable else "give the provider an api_key_env"
        return f"{other_way}, or store a key", login

    @property
    def set_up(self) -> bool:
        """Whether the user has chosen this provider.

        A cloud's key alone does not count, since it is often set for other programs.
        """
        return self.configured or bool(self.key and not self.cloud)

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def address(self) -> str:
        """The host and port, without any password that the URL holds."""
        return urlsplit(self.url).netloc.rpartition("@")[2] or self.label

    @property
    def account(self) -> str:
        """The key under which rounds share rate limits. A local server's includes the machine."""
        is_here = self.host in ("", "localhost", "127.0.0.1", "::1") and not self.cloud
        return f"{self.name} {self.address} {os.uname().nodename if is_here else self.region}"

    @property
    def program(self) -> str:
        """The path of its coding CLI, or nothing if that is not installed."""
        found = shutil.which(CODING_CLIS[self.api][0])
        return os.path.abspath(found) if found else ""

    def check(self) -> None:
        """Raise unless a request could be made."""
        if self.api == "local":
            if not has_local_extra() and is_intel_mac():
                raise WorkshopError(
                    "the engine for embedded models has no build for an Intel Mac; "
                    "serve the model with Ollama or llama.cpp",
                    remedy=Remedy(hint=", as in -m ollama/qwen3:8b"),
                )
            if not has_local_extra():
                raise WorkshopError(f"embedded models are not installed; {INSTALL_LOCAL}")
        elif self.api in CODING_CLIS:
            if not self.program:
                command, package = CODING_CLIS[self.api]
                raise WorkshopError(
                    f"{self.name} needs the command `{command}`, which is not on your PATH; "
                    f"run `npm install -g {package}`, then `{command}` to log in"
                )
        else:
            self._check_server()
            self._check_headers()

    def _check_server(self) -> None:
        if cloud := self.cloud:
            if not (cloud.is_installed or (cloud.key_is_enough and self.has_key)):
                can_use_key = cloud.key_is_enough and cloud.needs_url
                instead = f", or set {self.key_variable}" if can_use_key else ""
                raise WorkshopError(
                    f"{self.name} needs Workshop's `{cloud.extra}` extra; "
                    f"see `workshop docs install`{instead}"
                )
            if (cloud.needs_url or self.url) and not is_web_address(self.url):
                raise WorkshopError(f"{self.name} needs its https address; set {self.url_variable}")
        elif not is_web_address(self.url):
            raise WorkshopError(
                f"{self.name} needs an address such as http://127.0.0.1:8080/v1; "
                f"set base_url under [providers.{self.name}] in workshop.toml"
            )
        key = self.key
        if self.needs_key and not self.has_key:
            raise WorkshopError(
                f"{self.name} needs a key; set {self.key_variable}, or store one",
                code=Code.NO_KEY,
                remedy=Remedy(hint=f" with `workshop login {self.name}`"),
            )
        if not (key.isascii() and key.isprintable()):
            raise WorkshopError(
                f"{self.key_variable} holds characters that no key has; copy it again"
            )

    def _check_headers(self) -> None:
        table = f"[providers.{self.name}]"
        for variable in self.header_variables:
            if not read_variable(variable):
                raise WorkshopError(f"a header in {table} uses {variable}, which is not set")
        for name, value in self.headers.items():
            if not is_header(name, value):
                raise WorkshopError(f"the header {name!r} in {table} must be one line of ASCII")


def has_local_extra() -> bool:
    return all(find_spec(name) for name in ("mistralrs", "huggingface_hub"))


def read_variable(*names: str) -> str:
    """Return the value of the first of these variables that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names if name)), "")
