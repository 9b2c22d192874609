"""Reads what a repository or the user has set up for agents: instructions, skills and prompts."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from workshop.agentfile.agent import AgentFileError, FaultList
from workshop.agentfile.arguments import from_text
from workshop.agentfile.catalog import BUILTIN
from workshop.agentfile.parser import cached
from workshop.config.values import Config
from workshop.types.errors import WorkshopError
from workshop.util.files import is_ordinary_file_in, read_limited, real_path, sha256
from workshop.util.text import decode, one_line, well_formed, with_lf

MOST_BYTES = 2**20
_MOST_IMPORTS, _DEEPEST_IMPORT = 100, 5
_MOST_RULES, _DEEPEST_FOLDER = 100, 4
_NAMES = ("AGENTS.md", "CLAUDE.md", ".agents/AGENTS.md", ".claude/CLAUDE.md")
# The first two alternatives pass over code, in which an @ imports nothing.
_IMPORT = re.compile(r"^ *(```|~~~).*?(?:^ *\1|\Z)|`[^`\n]*`|(?<!\S)@([^\s`\0]+)", re.M | re.S)

MOST_OF_A_KIND = 500
_LONGEST_DESCRIPTION = 1024  # as the specification of skills says
_DEEPEST_GROUP = 4
# Each folder has the name of the tool by whose rules its files are read.
_HOMES = {".agents": "workshop", ".claude": "claude", ".pi": "pi"}
# YAML would end such text at " #", and take a later line with a colon for a key.
_BARE_TEXT = re.compile(
    r"""^(description|when_to_use):\s*?[ \t]+(?![\s|>"'#])(.+(?:\n+[ \t]+\S.*)*)""", re.M
)
_FRONTMATTER = re.compile(r"\s*---[ \t]*\n(?:.*?^---[ \t]*$|.*)", re.M | re.S)


class Bounds(Struct, frozen=True):
    """A folder whose files are read without asking. No link or import may lead out of it."""

    root: Path
    is_closed: Callable[[Path], bool]  # by a permission rule

    def holds(self, path: Path) -> bool:
        return is_ordinary_file_in(path, self.root) and not self.is_closed(path)


class Instruction(Struct, frozen=True):
    file: str
    text: str
    is_import: bool


class Instructions:
    """Gathers files and their imports, each once. An unreadable one is noted and left out."""

    def __init__(self, is_closed: Callable[[Path], bool]) -> None:
        self.found: list[Instruction] = []
        self.unreadable: list[str] = []
        self.refused: list[str] = []
        self._is_closed = is_closed
        self._seen: set[Path] = set()
        self._imports = 0

    def add_personal(self, settings_folder: Path) -> None:
        home = Path.home()
        places = settings_folder / "AGENTS.md", home / _NAMES[2], home / _NAMES[3]
        first = islice(filter(os.path.isfile, [*places, home / ".pi/agent/AGENTS.md"]), 1)
        for path in (*first, *self._rules(home)):
            if self._is_closed(path):
                self.refused.append(f"{from_home(path)} is closed by a permission rule")
            else:
                self._add(path, from_home(path), Bounds(real_path(path).parent, self._is_closed))

    def add_project(self, root: Path, folder: Path, *, below: Path | None = None) -> None:
        """Add each folder's file, from `root` or else from just under `below`, down to `folder`."""
        bounds = Bounds(root, self._is_closed)
        for place in reversed([folder, *folder.parents]):
            if place.is_relative_to(root) and not (below and below.is_relative_to(place)):
                self._add_first((place / name for name in _NAMES), bounds)
                for path in (*self._rules(place), place / "CLAUDE.local.md"):
                    self._add_first([path], bounds)

    def _rules(self, folder: Path) -> list[Path]:
        paths = list(islice(markdown_below(folder / ".claude/rules"), _MOST_RULES + 1))
        if len(paths) > _MOST_RULES:
            self.refused.append(f"only the first {_MOST_RULES} files of .claude/rules were read")
        return paths[:_MOST_RULES]

    def _add_first(self, paths: Iterable[Path], bounds: Bounds) -> None:
        for path in filter(os.path.isfile, paths):
            name = well_formed(str(path.relative_to(bounds.root)))
            # A cloned repository could link this name to any file of the user's.
            if bounds.holds(path) and real_path(path).suffix.lower() == ".md":
                return self._add(path, name, bounds)
            self.refused.append(f"{name} is not one of the project's readable .md files")

    def _add(self, path: Path, name: str, bounds: Bounds, depth: int = 0) -> None:
        if real_path(path) in self._seen:
            return
        self._seen.add(real_path(path))
        try:
            text = read_text(path).strip()
        except WorkshopError as error:
            return (self.refused if depth else self.unreadable).append(str(error))
        self.found.append(Instruction(name, text, depth > 0))
        folder = real_path(path).parent
        for written in dict.fromkeys(match[2] for match in _IMPORT.finditer(text) if match[2]):
            spellings = (
                os.path.expanduser(spelling) for spelling in (written, written.rstrip(".,;:!?)"))
            )
            paths = (os.path.join(folder, spelling) for spelling in spellings)
            if not (file := next(filter(os.path.isfile, paths), None)):
                continue  # With no such file, the @ names a person or a package.
            if self._is_closed(imported := Path(file)):
                self.refused.append(
                    f"{name} imports {written}, which is secret or closed by a permission rule"
                )
            elif not bounds.holds(imported):
                self.refused.append(f"{name} imports {written}, which is out of its bounds")
            elif depth == _DEEPEST_IMPORT or self._imports == _MOST_IMPORTS:
                return self.refused.append(f"{name} imports {written}, past the limit on imports")
            else:
                self._imports += 1
                cited = well_formed(str(real_path(imported).relative_to(real_path(bounds.root))))
                self._add(imported, cited, bounds, depth + 1)


class SkillFolder(Struct, frozen=True):
    """A folder that may hold skills/, commands/ and prompts/."""

    folder: Path
    bounds: Bounds | None = None  # Only the links of an untrusted project are confined.
    is_built_in: bool = False
    dialect: str = "workshop"


class Skill(Struct, frozen=True):
    """A skill or a prompt file."""

    name: str
    description: str
    body: str
    path: Path
    place: SkillFolder
    is_for_model: bool = True
    is_for_user: bool = True
    arguments: tuple[str, ...] | None = None  # their names, if the file says that it takes any


def project_places(root: Path, workspace: Path, bounds: Bounds | None) -> list[SkillFolder]:
    folders = (folder for folder in (workspace, *workspace.parents) if folder.is_relative_to(root))
    return [
        SkillFolder(folder / home, bounds, dialect=dialect)
        for folder in folders
        for home, dialect in _HOMES.items()
    ]


def user_places(config: Config) -> list[SkillFolder]:
    homes = (
        SkillFolder(Path.home() / home / ("agent" if dialect == "pi" else ""), dialect=dialect)
        for home, dialect in _HOMES.items()
    )
    return [SkillFolder(config.user_file.parent), *homes]


class SkillLibrary:
    """Reads the skills and prompts in some places. Of two with one name, the earlier is kept."""

    def __init__(
        self, places: list[SkillFolder], config: Config, is_closed: Callable[[Path], bool]
    ) -> None:
        self._places, self._config = [*places, SkillFolder(BUILTIN, is_built_in=True)], config
        self._is_closed = is_closed
        self.problems: list[str] = []

    def skills(self) -> dict[str, Skill]:
        return self._gather("skill", _skill_files)

    def prompts(self) -> dict[str, Skill]:
        """People group prompt files in folders, which are no part of the name."""
        return self._gather("prompt", _prompt_files)

    def sub_agents(self) -> list[str]:
        """Name the files of Claude Code's sub-agents, which Workshop does not load."""
        folders = (place.folder / "agents" for place in self._places if place.dialect == "claude")
        files = (path for folder in folders for path in markdown_below(folder))
        return [self._cited(path) for path in islice(files, MOST_OF_A_KIND)]

    def _gather(self, kind: str, find: Callable[[SkillFolder], Iterator[Path]]) -> dict[str, Skill]:
        files = ((place, path) for place in self._places for path in find(place))
        found: dict[str, Skill] = {}
        for place, path in islice(files, MOST_OF_A_KIND):
            try:
                self._add(kind, self._read(kind, place, path), found)
            except WorkshopError as error:
                self.problems.append(f"the {kind} {self._cited(path)} is left out: {error}")
        if next(files, None):
            self.problems.append(f"only the first {MOST_OF_A_KIND} {kind}s were read")
        return found

    def _add(self, kind: str, item: Skill, found: dict[str, Skill]) -> None:
        first = found.setdefault(item.name, item)
        if first.body == item.body or item.place.is_built_in:
            return
        clash = f"{self._cited(first.path)} has the same name"
        group = item.path.parents[1 if kind == "skill" else 0].name
        name = _as_name(f"{group}-{item.name}")
        if first.place != item.place or name in found:
            raise WorkshopError(clash)
        found[name] = replace(item, name=name)
        self.problems.append(f"the {kind} {self._cited(item.path)} is /{name}, since {clash}")

    def _cited(self, path: Path) -> str:
        here = self._config.workspace
        return str(path.relative_to(here)) if path.is_relative_to(here) else from_home(path)

    def _read(self, kind: str, place: SkillFolder, path: Path) -> Skill:
        if not place.is_built_in and self._is_closed(path):
            raise WorkshopError("a permission rule closes it")
        if place.bounds and not (
            place.bounds.holds(path) and real_path(path).suffix.lower() == ".md"
        ):
            raise WorkshopError(
                "it is not one of the project's readable .md files; if it is a link, "
                "look it over and run `workshop trust`"
            )
        if not os.path.isfile(path):
            raise WorkshopError("it is not a regular file")
        text = read_text(path).replace("\r", "\n")
        header = match[0] if (match := _FRONTMATTER.match(text)) else ""
        fields = self._fields(header) if header else {}
        body = text[len(header) :].strip()
        description = fields.get("description", "").strip()
        if kind == "prompt":
            name, description = path.stem, description or one_line(body.lstrip("# "), 60)
        elif description or (body and place.dialect == "claude"):
            own_name = path.parent.name if path.name.lower() == "skill.md" else path.stem
            name = fields.get("name", "").strip() or own_name
            description = description or body.lstrip("# ").partition("\n\n")[0]
            description += " " + fields.get("when_to_use", "")
        else:
            raise WorkshopError("it needs frontmatter with a description")
        for variable, folder in (("SKILL", path.parent), ("PROJECT", self._config.workspace)):
            body = body.replace(f"${{CLAUDE_{variable}_DIR}}", well_formed(str(folder)))
        takes_arguments = "arguments" in fields or "argument-hint" in fields
        return Skill(
            _as_name(name),
            one_line(description.strip(), _LONGEST_DESCRIPTION),
            body,
            path,
            place,
            is_for_model=not from_text(fields.get("disable-model-invocation", ""), "boolean"),
            is_for_user=from_text(fields.get("user-invocable", ""), "boolean") is not False,
            arguments=tuple(fields.get("arguments", "").split()) if takes_arguments else None,
        )

    def _fields(self, header: str) -> dict[str, str]:
        name = sha256(header)
        slot = self._config.data / "parsed" / ".skill-fields" / name
        return cached(slot, b"", dict[str, str], lambda: _parse(header))


def _as_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text)[:64]


def _parse(header: str) -> dict[str, str]:
    from workshop.agentfile.header import Node, split

    def quoted(match: re.Match[str]) -> str:
        text = " ".join(match[2].split()).replace("'", "''")
        return f"{match[1]}: '{text}'" + "\n" * match[0].count("\n")  # Faults keep their lines.

    def as_text(node: Node) -> str:
        if isinstance(node.value, list):
            return " ".join(map(as_text, node.value))
        return node.value if isinstance(node.value, str) else ""

    header = _BARE_TEXT.sub(quoted, header.replace("\xa0", " "))
    report, keys = FaultList(""), dict[str, Node]()
    with contextlib.suppress(AgentFileError):  # The report has the faults, however many.
        keys = split(header + "\n", report)[0]
    if report.faults:
        raise WorkshopError(f"line {report.faults[0].line}: {report.faults[0].message}")
    return {key.lower(): as_text(node) for key, node in keys.items()}


def _skill_files(place: SkillFolder) -> Iterator[Path]:
    def below(folder: Path, depth: int) -> Iterator[Path]:
        entries = listing(folder)
        if own := [path for path in entries if path.name.lower() == "skill.md"]:
            yield own[0]
        elif depth < _DEEPEST_GROUP and not (folder.is_symlink() and depth > 1):
            for entry in entries:
                yield from below(entry, depth + 1)

    for entry in listing(place.folder / "skills"):
        if place.dialect == "pi" and is_markdown(entry):
            yield entry
        yield from below(entry, 1)


def _prompt_files(place: SkillFolder) -> Iterator[Path]:
    for folder in ("commands", "prompts"):
        yield from markdown_below(place.folder / folder)


def listing(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if name[0] != "."]
    except OSError:
        return []


def is_markdown(path: Path) -> bool:
    return path.suffix.lower() == ".md" and path.stem.lower() != "readme"


def markdown_below(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Yield a folder's own files, and then its groups'. Only a top group may be a link."""
    entries = listing(folder)
    yield from filter(is_markdown, entries)
    for entry in entries if depth < _DEEPEST_FOLDER else ():
        if not (depth and entry.is_symlink()):
            yield from markdown_below(entry, depth + 1)


def read_text(path: Path) -> str:
    return with_lf(decode(read_limited(path, MOST_BYTES))[0])


def from_home(path: Path) -> str:
    home = Path.home()
    return well_formed(f"~/{path.relative_to(home)}" if path.is_relative_to(home) else str(path))
