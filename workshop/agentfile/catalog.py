"""Finds agents (the project's, then the user's, then the built-ins), and creates new ones."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Literal

from msgspec import Struct

from workshop.agentfile.agent import Agent, AgentFileError, Fault, FaultList
from workshop.agentfile.parser import parse, parse_once, source_of, stem_of
from workshop.config import quarantine
from workshop.config.values import Config
from workshop.types.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.types.messages import Json
from workshop.util.files import (
    is_within,
    read_regular,
    real_path,
    shortened,
    writing,
)
from workshop.util.text import one_line, well_formed

Origin = Literal["project", "user", "builtin", "path"]

_PACKAGE = Path(__file__).resolve().parent.parent
_IN_CHECKOUT = (_PACKAGE.parent / "pyproject.toml").is_file()
_LIVE = _PACKAGE.parent / "builtin"
BUILTIN = _LIVE if _IN_CHECKOUT and _LIVE.is_dir() else _PACKAGE / "builtin"

RAISE_THE_LIMIT = "raise agent_file_bytes under [limits] in workshop.toml"

_STARTER = Path(__file__).with_name("starter.md")
_NAME = r"\w(?:[\w .-]{0,62}\w)?"
_NAME_LINE = r"\A(\s*---.*\n(?:(?!\s*---).*\n)*?name:[ \t]+)[^\s|>].*(?=\n\S)"


class AgentEntry(Struct, frozen=True):
    name: str
    path: Path
    origin: Origin
    shadows_builtin: bool
    trusted: bool
    file: str  # the path as errors cite it
    max_bytes: int
    is_stray_link: bool = False  # An untrusted folder could link to any file of the user's.
    copy: bytes | None = None  # It is read in place of the file.
    data: Path | None = None  # where the quarantine keeps its records
    store: str | None = None  # the key of its store, if its path does not decide that

    def load(self, cache_in: Path | None = None) -> Agent:
        data = self._read()
        return parse_once(data, self.file, cache_in) if cache_in else parse(data, self.file)

    def text(self) -> str:
        """Return the file's text, with LF line ends."""
        return source_of(self._read(), FaultList(self.file))

    def _read(self) -> bytes:
        if self.copy is not None:
            return self.copy
        if self.is_stray_link and os.path.isfile(self.path):
            raise self._unreadable(
                f"this links to {well_formed(str(real_path(self.path)))}, which is not one of the "
                f"project's {self.path.suffix} files; remove the link, or look it over and run "
                "`workshop trust`"
            )
        try:
            data = read_regular(self.path, self.max_bytes, f"shorten it, or {RAISE_THE_LIMIT}")
        except WorkshopError as error:
            raise self._unreadable(error.message) from None
        if self.data and quarantine.is_held(self.data, self.path, data):
            raise self._unreadable(f"this file {quarantine.HELD}; look it over first")
        return data

    def has_source(self, source: str) -> bool:
        """Whether the file still reads as `source`. One that can't be read does not."""
        try:
            return self.text() == source
        except AgentFileError:
            return False

    def _unreadable(self, message: str) -> AgentFileError:
        return AgentFileError([Fault(self.file, 1, message)])


class Catalog:
    """Reads the folders afresh on every call, and opens no file until `AgentEntry.load`."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def entries(self) -> list[AgentEntry]:
        found = [self._entry(*place) for place in self._places().values()]
        return sorted(found, key=lambda entry: (entry.name.casefold(), entry.name))

    def _places(self) -> dict[str, tuple[Path, Origin]]:
        return {
            name: (path, origin)
            for origin, folder in self._folders()
            for name, path in agents_in(folder).items()
        }

    def _folders(self) -> list[tuple[Origin, Path]]:
        """List the folders of agents. A later one's files take precedence."""
        config = self._config
        folders: list[tuple[Origin, Path]] = [("builtin", BUILTIN), ("user", config.user_agents)]
        is_apart = not self._is_users_or_builtin(config.project_agents)
        return [*folders, ("project", config.project_agents)] if is_apart else folders

    def _is_users_or_builtin(self, folder: Path) -> bool:
        return real_path(folder) in (real_path(self._config.user_agents), real_path(BUILTIN))

    def module(self, name: str) -> AgentEntry:
        """Find the file of a Lua module. The folders take precedence as they do for agents."""
        within = module_path(name)
        for origin, folder in reversed(self._folders()):
            if os.path.lexists(folder / within):
                return self._entry(folder / within, origin, within)
        hint = did_you_mean(name.removesuffix(".lua"), self.module_names())
        hint = hint or f"; write {self._cited(self._config.project_agents / within)}"
        raise WorkshopError(f"there is no module '{name}'{hint}", code=Code.NO_SUCH_AGENT)

    def module_names(self) -> dict[str, Origin]:
        return {
            ".".join(file.relative_to(folder / "lib").with_suffix("").parts): origin
            for origin, folder in self._folders()
            for file in sorted((folder / "lib").rglob("*.lua"))
        }

    def lists(self, folder: Path) -> bool:
        return any(real_path(folder) == real_path(own) for _, own in self._folders())

    def find(self, name: str, *, paths: bool = False) -> AgentEntry:
        """Find the listed agent of that name or, with `paths`, the .md file that it points to."""
        listed = self._places()
        wanted = unicodedata.normalize("NFC", name)
        if wanted in listed:
            return self._entry(*listed[wanted])
        if paths and name.lower().endswith(".md"):
            for spelling in (name, wanted, unicodedata.normalize("NFD", name)):
                path = self._config.workspace / os.path.expanduser(spelling)
                if os.path.lexists(path):
                    return self._entry(path, "path")
            raise _not_found(f"file {one_line(name, 200)}", did_you_mean(stem_of(name), listed))
        lowered = {known.lower(): known for known in listed}
        if paths and os.path.isfile(self._config.workspace / f"{name}.md"):
            hint = f"; did you mean '{one_line(name)}.md'?"
        elif wanted.lower() in lowered:
            hint = f"; did you mean '{lowered[wanted.lower()]}'?"
        else:
            hint = did_you_mean(wanted[:80], listed)
        raise _not_found(f"agent named '{one_line(name)}'", hint)

    def named_by(self, pin: Json) -> AgentEntry | None:
        """Find today's file for a run's copy of a module or a sub-agent. Its own has no name."""
        if "module" in pin:
            return self.module(pin["module"])
        return self.find(pin["name"]) if "name" in pin else None

    def recorded(self, path: Path, file: str) -> AgentEntry:
        """Find today's version of a file that a run has copied, and cites as `file`."""
        is_in_workspace = path == self._config.workspace / file and os.path.lexists(path)
        if file.startswith("builtin/") and not is_in_workspace:  # An upgrade may have moved it.
            return self._entry(BUILTIN / file.removeprefix("builtin/"), "builtin")
        is_users_module = path.suffix == ".lua" and path.is_relative_to(self._config.user_agents)
        return self._entry(path, "user" if is_users_module else "path")

    def _entry(self, path: Path, origin: Origin, within: Path | None = None) -> AgentEntry:
        """`within` is the path of a module in its folder of agents."""
        config, name = self._config, stem_of(path.name)
        shadows = origin in ("user", "project") and (BUILTIN / (within or f"{name}.md")).exists()
        trusted = (
            origin in ("builtin", "user")
            or self._is_users_or_builtin(path.parent)
            or (config.project_trusted and is_within(path, config.project))
        )
        file = f"builtin/{path.relative_to(BUILTIN)}" if origin == "builtin" else self._cited(path)
        limit = config.limits.agent_file_bytes
        is_stray = not trusted and self._is_stray_link(path)
        data = None if origin == "builtin" else config.data
        return AgentEntry(name, path, origin, shadows, trusted, file, limit, is_stray, data=data)

    def _is_stray_link(self, path: Path) -> bool:
        config, real = self._config, real_path(path)
        named = Path(os.path.abspath(path))
        if config.project_trusted or real == named or not named.is_relative_to(config.project):
            return False
        homes = config.project, config.user_agents, BUILTIN
        is_at_home = is_within(real, *homes)
        return not (is_at_home and real.suffix.lower() == path.suffix.lower())

    def _cited(self, path: Path) -> str:
        return well_formed(str(shortened(path, self._config.workspace)))


def _not_found(what: str, hint: str) -> WorkshopError:
    remedy = None if hint else Remedy(hint="; `workshop agents` lists them")
    return WorkshopError(f"there is no {what}{hint}", code=Code.NO_SUCH_AGENT, remedy=remedy)


def module_path(name: str) -> Path:
    """Return the path of a module's file within a folder of agents."""
    if not re.fullmatch(r"[\w-]{1,64}([./][\w-]{1,64}){0,7}", name):
        raise WorkshopError("a module's name is words joined by dots, as in 'shop.orders'")
    return Path("lib", name.replace(".", "/") + ".lua")


def agents_in(folder: Path) -> dict[str, Path]:
    try:
        names = sorted(os.listdir(folder))  # So a.md comes after a.MD, and wins.
    except OSError:
        # A folder that cannot be listed may still hold a chat.md, which must not be passed over.
        names = ["chat.md"] if os.path.lexists(folder / "chat.md") else []
    return {
        stem_of(name): folder / name
        for name in names
        if name.lower().endswith(".md") and name.lower() != "readme.md" and name[0] != "."
    }


def clean_name(name: str) -> str:
    name = unicodedata.normalize("NFC", re.sub(r"(?i)\.md$", "", name.strip()))
    if not re.fullmatch(_NAME, name) or name.lower() == "readme":
        raise WorkshopError(
            f"'{one_line(name)}' can't name an agent; use up to 64 letters, digits, - or _, "
            "as in my-helper (README is never an agent)"
        )
    return name


def create(config: Config, name: str, text: str | None = None) -> None:
    """Write `text`, or else the starter, as a new agent whose name is from `clean_name`."""
    path = config.project_agents / f"{name}.md"
    text = _STARTER.read_text("utf-8") if text is None else text
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for taken in os.listdir(path.parent):
            if _folded(taken) == _folded(path.name):
                raise WorkshopError(f"{path.with_name(taken)} exists already; pick another name")
        path.touch(exist_ok=False)
        try:
            path.write_text(re.sub(_NAME_LINE, lambda line: line[1] + name, text), "utf-8")
        except OSError:
            path.unlink()
            raise


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
