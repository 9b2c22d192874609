"""Defines what a host tool is, and what it may ask of the run that calls it."""

import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Struct

from workshop.types.errors import Failure
from workshop.types.messages import Json
from workshop.util.secrets import Secrets

T = TypeVar("T")

# PromptForge's ids for the web tools are accepted wherever a tool is named.
WEB_IDS = {
    f"{plugin}/{name}": name
    for plugin in ("web", "promptforge/web")
    for name in ("fetch", "search")
}

# What a sandboxed command may ask for, by the name of its argument and of its permission.
OPENINGS = {"network": "the network", "git": "a writable .git"}

# A schema lists its names under this key if optional ones have an order. No model is sent it.
ORDER = "x-order"
# Under these keywords of a schema, the keys are the author's own names and not keywords.
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")

NEVER_SEEN = ""  # stands for the version of a file that a model could read, and has not

_DEEPEST = 100  # Lua reads 128 levels, some of which the answer itself takes.

ServerState = Literal[
    "not started", "starting", "ready", "failed", "needs sign-in", "waits for trust"
]


class View(Struct, frozen=True):
    """How a model is to see a result. None of this reaches a script's data."""

    text: str | None = None  # in place of the result's
    if_empty: str = ""
    notes: tuple[str, ...] = ()  # They follow the text, so that no cut loses one.
    lines: int | None = None  # to show fewer than usual
    characters: int | None = None
    keeps_end: bool = False
    is_partial: bool = False  # There is more than the text holds.
    # Given the part that fits, it says how to get the rest. By default that is saved in a file.
    rest: Callable[[str], str] | None = None


class ToolError(Failure):
    """The message goes to the model, so it says what to try."""

    def __init__(self, message: str, *, view: View | None = None, **fields: Any) -> None:
        super().__init__("tool", message, **fields)
        self.view = view


class Result(Struct, frozen=True):
    text: str  # whole, and with nothing added
    structured: Any = None  # what tools.call gives a script in place of the text
    diff: str | None = None  # shown to the operator, not to the model
    edition: str | None = None  # the `ServerInfo.edition` of its MCP server after the call
    # The script gets this result, but the call did not do its job, so a resume may make it again.
    failed: bool | None = None
    view: View | None = None
    shown: str | None = None  # For a script, `cutting.delivered` puts here what a model would get.
    # A script gets this in place of the text. In `structured`, older runs' Lua would take it too.
    scalar: bool | int | float | None = None


class ServerInfo(Struct, frozen=True):
    """What the tools of one MCP server have in common."""

    name: str
    edition: str = ""  # a digest of its list of tools, by which Lua sees that the list changed
    instructions: str | None = None


class ServerStatus(Struct, frozen=True):
    name: str
    state: ServerState
    detail: str = ""  # how many tools it has, or why it failed and the end of its log


class Approval(Struct, frozen=True):
    """Something that a tool is about to do."""

    tool: str
    summary: str  # one line, such as "edit src/main.py"
    preview: str = ""  # the command, the diff or the arguments
    language: str = ""  # of the preview: bash, diff or json
    is_outside: bool = False  # it writes outside the workspace, which is a permission of its own
    has_effects: bool = True  # It must not run again after a crash.
    is_users_own: bool = False  # It is the user's own code, so a trusted agent need not ask.
    is_sandboxed: bool = False  # it stays within the walls of the run's sandbox
    opens: tuple[str, ...] = ()  # "network" and "git", each of which is a permission of its own
    is_free: bool = False  # It needs no approval, unless a rule says otherwise.
    command: str | None = None  # the line that a shell will run
    paths: tuple[Path, ...] = ()  # the file as it was named, and then with its links resolved
    can_be_sandboxed: bool = False  # The command would run inside, if the sandbox were on.
    folder: Path | None = None  # where the command starts
    secrets: tuple[Path, ...] = ()  # the secret files that it would come upon without naming them
    host: str = ""  # of the page that it fetches

    @classmethod
    def of_call(cls, tool: str, arguments: Json, *, is_users_own: bool = False) -> "Approval":
        """Describe a call of which only the name and the arguments are known."""
        preview = json.dumps(arguments, indent=2, ensure_ascii=False)
        return cls(tool, f"call {tool}", preview, "json", is_users_own=is_users_own)


class Write(NamedTuple):
    path: Path
    old: bytes | None
    new: bytes


class Effect(Struct, Generic[T], frozen=True):
    """What a tool is ready to do. The run gets approval and records it, and then calls `act`."""

    approval: Approval
    act: Callable[[], Awaitable[T]]
    writes: Write | None = None  # if all that it does is to change one file
    reaches_workspace: bool = True  # Otherwise it leaves the workspace's files as they are.


class Rules(Protocol):
    """What the operator has closed, as far as a tool must mind it by itself."""

    def check_open(self, name: str, paths: tuple[Path, ...]) -> None:
        """Raise a ToolError if a rule closes the file `name`, which is at these paths."""

    def check_host(self, host: str) -> None:
        """Raise a ToolError if a rule denies fetching from this host."""

    def unsearchable(self, folder: Path) -> list[str]:
        """List the globs of what a search of this folder must leave out."""

    def open_secrets(self) -> list[str]:
        """List the globs of the secret files that may be read unasked."""


class TextContext(Protocol):
    """What it takes to make a text fit for a model."""

    secrets: Secrets

    @property
    def scratch(self) -> Path:
        """A private folder of the run's, for output too long to return. It may not exist yet."""


class Context(TextContext, Protocol):
    rules: Rules
    text_bytes: int  # the limit on a result, and on a file that is changed
    is_for_model: bool  # A model made this call, and not a script.
    is_raw: bool  # A script wants the data itself: not fenced, converted or laid out as lines.
    wants_whole: bool  # A script takes the result. Otherwise only its `View` is used.

    @property
    def folder(self) -> Path:
        """The folder where relative paths start and commands run."""

    @property
    def environment(self) -> dict[str, str]:
        """The environment for a child process, which is ours without the keys."""

    def held_at(self, path: Path) -> Path:
        """Return where to read or write a file: in a comparison, that may be a private copy."""

    def last_seen(self, path: Path) -> str | None:
        """Return the version of a file that the calling model last read or wrote.

        Failing that, it is `NEVER_SEEN` if the model could read the file, and otherwise None.
        """

    def remember(self, path: Path, version: str) -> None:
        """Note that this call's result leaves the model knowing that version of the file."""

    def is_inside(self, path: Path) -> bool:
        """Say whether `path`, with its links resolved, is where the run may read without asking."""

    def as_commands_see(self, path: Path) -> Path:
        """Return the file that commands find at `path`, since the sandbox has its own /tmp."""

    def warn(self, message: str) -> None:
        """Tell the operator."""

    async def require(self, approval: Approval) -> None:
        """Get approval for something that has no side effect, or raise a ToolError."""

    def output(self, text: str) -> None:
        """Show the operator output as it comes."""

    def set_output_if_stopped(self, text: str) -> None:
        """Set what the model gets in place of a result, when the call is being stopped."""

    def image(self, name: str, media_type: str, data: bytes) -> str:
        """Return a marker to put in the result's text, which the model gets as the picture.

        A large picture is scaled down. One that can't be raises a ToolError.
        """


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: Json  # JSON Schema; `run` gets only arguments that fit it
    # It also gets a `Context`, and is cancelled when the turn is stopped. Whatever changes the
    # world goes in an `Effect`.
    run: Callable[[Json, Any], Awaitable[Result | Effect[Result]]]
    untrusted: bool = False  # its output comes from strangers
    origin: str = "built-in"  # or an MCP server, a file or a package, for `workshop tools`
    server: ServerInfo | None = None
    only_reads: bool = False  # so a round's calls of such tools may run side by side
    claims_no_effects: bool = False  # by its MCP server's word
    source: str | None = None  # a digest of a Python tool's code
    literals: tuple[str, ...] = ()  # the texts in that code, which may name files


def parsed_for_lua(text: str) -> Any:
    """Return the value of JSON that Lua can take, or None for any other text."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
    level = [value]
    for _ in range(_DEEPEST):
        tables = (item for item in level if isinstance(item, dict | list))
        level = [
            member
            for table in tables
            for member in (table.values() if isinstance(table, dict) else table)
        ]
    return None if level else value


def parameters(*required: str, **properties: Json) -> Json:
    """Build the schema of a tool that takes these arguments and no others."""
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}
