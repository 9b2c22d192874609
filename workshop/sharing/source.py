"""Where agents come from, and which ones a source holds. Each is checked, and none is run."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from workshop.agentfile import AgentEntry, modules, programs
from workshop.agentfile.agent import FaultList
from workshop.agentfile.catalog import RAISE_THE_LIMIT, module_path
from workshop.agentfile.parser import source_of, stem_of
from workshop.types.errors import WorkshopError, did_you_mean
from workshop.util.files import read_limited, real_path
from workshop.util.git import GitError, GitFailed, git
from workshop.util.text import decode, one_line, size

# An @ before the path belongs to a user's name; the first one after it starts the ref.
_URL = re.compile(r"((?:[a-z][a-z0-9+]*://[^/]*/|\w[\w.-]*@\w[\w.-]*:)[^@]+)(?:@(.*))?", re.I)
_GITHUB = re.compile(r"(\w[\w-]*)/(\w[\w.-]*|\.\w[\w.-]*)(?:/([^@]*))?(?:@(.*))?")
_GITHUB_PAGE = re.compile(r"https://github\.com/([^/]+)/([^/]+)/(?:blob|tree)/([^/]+)/?(.*)")
_REF = re.compile(r"\w[\w./+@-]*")

TIMEOUT_SECONDS = 300

_DOCUMENT = re.compile(
    r"(readme|changelog|changes|history|contributing|licen[cs]e|code_of_conduct|agents|claude)"
    r"(\..*)?",
    re.I,
)
_FRONTMATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)(\n---|\Z)", re.S)
_AGENT_KEY = re.compile(r"^(promptforge|runvil|name|description|tools|model)\s*:", re.M)
_LUA_FENCE = re.compile(r"^```lua\b", re.M | re.I)


class Source(Struct, frozen=True):
    location: str  # a git URL, or an absolute path
    is_git: bool = True
    path: str = ""  # of a file or folder in the repository
    ref: str | None = None

    def __post_init__(self) -> None:
        if self.ref is not None and (not _REF.fullmatch(self.ref) or ".." in self.ref):
            raise WorkshopError(f"'{one_line(self.ref)}' is not a branch, tag or commit")

    def __str__(self) -> str:
        return without_login(self.location) + (f"@{self.ref}" if self.ref else "")

    @property
    def whole(self) -> "Source":
        return replace(self, path="")


def without_login(text: str) -> str:
    return re.sub(r"(https?://)[^/\s]*@", r"\1", text)


def parse(text: str) -> Source:
    """Read a source as it was typed. A path that exists here wins over a name on GitHub."""
    text = text.strip()
    if local := _local(text):
        return local
    if page := _GITHUB_PAGE.fullmatch(text):
        owner, repository, ref, path = page.groups()
        return _on_github(owner, repository, path, ref)
    if url := _URL.fullmatch(text):
        return Source(url[1], ref=url[2])
    if (short := _GITHUB.fullmatch(text)) and not short[2].lower().endswith(".md"):
        return _on_github(short[1], short[2], short[3] or "", short[4])
    raise WorkshopError(
        f"there is no file or folder '{one_line(without_login(text), 200)}'; "
        "a source is owner/repo[/path][@ref], a git URL, a local repository or a file"
    )


def _on_github(owner: str, repository: str, path: str, ref: str | None) -> Source:
    url = f"https://github.com/{owner}/{repository.removesuffix('.git')}.git"
    return Source(url, path=path.strip("/"), ref=ref)


def _local(text: str) -> Source | None:
    readings: list[tuple[str, str | None]] = [(text, None)]
    readings += [(text[: at.start()], text[at.end() :]) for at in re.finditer("@", text)]
    for written, ref in readings:
        path = os.path.abspath(os.path.expanduser(written))
        if not written or not os.path.exists(path):
            continue
        is_bare = os.path.isfile(f"{path}/HEAD") and os.path.isdir(f"{path}/objects")
        is_git = is_bare or os.path.exists(f"{path}/.git")
        if is_git or ref is None:
            return Source(path, is_git, ref=ref)
    return None


class Bundle(Struct, frozen=True):
    """An agent's file, and the modules that it requires, directly or not."""

    data: bytes
    modules: dict[str, bytes]
    absent: set[str]  # The source lacks these, so they are built in or the user's own.


class SourceFiles(Struct, frozen=True):
    """The Markdown and Lua files of a source, by their paths within it."""

    source: Source
    paths: Collection[str]
    lua_paths: Collection[str]
    read: Callable[[str], bytes]
    commit: str | None = None
    is_pinned: bool = False

    @property
    def version(self) -> str:
        """The words that follow an agent's name, to say which commit it is from."""
        kind = "pinned at" if self.is_pinned else "commit"
        return f" ({kind} {self.commit[:10]})" if self.commit else ""

    def agents(self) -> list[str]:
        wanted = self.source.path
        if not self.source.is_git and Path(self.source.location).is_file():
            return list(self.paths)
        for path in self.paths:
            if wanted in (path, path[: -len(".md")]):
                return [path]
        found = {
            self.name_of(path): path
            for folder in (PurePosixPath(wanted), PurePosixPath(wanted, "agents"))
            for path in sorted(self.paths)
            if PurePosixPath(path).parent == folder and self._is_agent(path)
        }
        found = found or {self.name_of(path): path for path in self._skills_under(wanted)}
        if not found:
            place = f"at '{wanted}'" if wanted else "at its top or in its agents/"
            hint = did_you_mean(wanted, self.paths)
            raise WorkshopError(f"{self.source} has no agent {place}{hint}")
        return list(found.values())

    def name_of(self, path: str) -> str:
        """Every skill's file is SKILL.md, so a skill is named after its folder or repository."""
        if not _is_skill(path):
            return stem_of(path)
        place = self.source.location.rstrip("/").removesuffix(f"/{path}").removesuffix(".git")
        folder = PurePosixPath(path).parent.name or re.split(r"[/:]", place)[-1]
        return stem_of(f"{folder}.md")

    def _skills_under(self, wanted: str) -> list[str]:
        folders = (PurePosixPath(wanted), PurePosixPath(wanted, "skills"))
        skills = filter(_is_skill, sorted(self.paths))
        return [path for path in skills if PurePosixPath(path).parent.parent in folders]

    def checked(self, path: str) -> Bundle:
        """Return the agent's file and its modules, or raise unless all of them load."""
        name = self.name_of(path)
        if path not in self.paths:
            raise WorkshopError(f"{self.source} no longer has {path}")
        if name != one_line(name, 200) or name[0] in ".-" or name.lower() == "readme":
            raise WorkshopError(f"{one_line(path, 200)}: an agent can't have this name; rename it")
        data = self.read(path)
        entry = AgentEntry(name, Path(path), "path", False, False, path, len(data), copy=data)
        wanted = modules.names_required_in(programs.blocks(programs.load(entry)))
        bundle = Bundle(data, {}, set())
        while wanted:
            module = wanted.pop().replace("/", ".")
            try:
                file = str(PurePosixPath(path).parent / module_path(module))
            except WorkshopError as error:
                raise WorkshopError(f"{path} requires '{one_line(module)}': {error}") from None
            if file not in self.lua_paths:
                bundle.absent.add(module)
            elif module not in bundle.modules:
                bundle.modules[module] = self.read(file)
                source = source_of(bundle.modules[module], FaultList(file))
                wanted += modules.names_required_in([modules.compiled(source, file)])
        return bundle

    def _is_agent(self, path: str) -> bool:
        """Judge a file. Any text would load, so outside agents/ it must look like an agent."""
        name = stem_of(path)
        is_filed = PurePosixPath(path).parent.name == "agents"
        is_document = _DOCUMENT.fullmatch(name)
        if name[0] == "." or name.lower() == "readme":
            return False
        if is_filed and not is_document:
            return True
        try:
            text = decode(self.read(path))[0]
        except WorkshopError:
            return not is_document  # so that its fault is reported
        front = _FRONTMATTER.match(text)
        if front and _AGENT_KEY.search(front[1]):
            return True
        return not is_document and bool(_LUA_FENCE.search(text))


@contextmanager
def opened(source: Source, limit: int) -> Iterator[SourceFiles]:
    if source.is_git:
        with tempfile.TemporaryDirectory(prefix="workshop-get-") as scratch:
            yield _in_repository(source, scratch, limit)
    else:
        yield _on_disk(source, limit)


def _in_repository(source: Source, scratch: str, limit: int) -> SourceFiles:
    run = partial(_git, source, scratch)
    run("init", "--bare", "--template=")
    commit, is_pinned = _fetch(source, run)
    blobs = {}  # each with its size; links and submodules are left out
    for row in run("ls-tree", "-rlz", commit).split(b"\0")[:-1]:
        about, _, path = row.decode(errors="replace").partition("\t")
        mode, _, blob, length = about.split()
        if mode.startswith("100"):
            blobs[path] = blob, int(length)

    def read(path: str) -> bytes:
        blob, length = blobs[path]
        if length > limit:
            raise WorkshopError(f"{path}:1: the file is over {size(limit)}; {RAISE_THE_LIMIT}")
        return run("cat-file", "blob", blob)

    paths = {path for path in blobs if _is_markdown(path)}
    lua_paths = {path for path in blobs if path.endswith(".lua")}
    return SourceFiles(source, paths, lua_paths, read, commit, is_pinned)


def _fetch(source: Source, run: Callable[..., bytes]) -> tuple[str, bool]:
    """Fetch the ref. Return its commit, and whether it is a pin rather than a branch."""
    url, ref = source.location, source.ref or "HEAD"
    names = [ref, f"refs/tags/{ref}", f"refs/heads/{ref}"]
    listed = run("ls-remote", "--", url, *names).decode(errors="replace").split()[1::2]
    fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules")
    if name := next((name for name in names if name in listed), None):
        run(*fetch, "--depth=1", "--", url, name)
    elif re.fullmatch("[0-9a-fA-F]{4,40}", ref):  # Only the history tells what a short id means.
        run(*fetch, "--", url, "refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*")
    try:
        commit = run("rev-parse", "--verify", f"{'FETCH_HEAD' if name else ref}^{{commit}}")
    except WorkshopError:
        lack = f"branch, tag or commit '{source.ref}'" if source.ref else "commits"
        raise WorkshopError(f"{without_login(url)} has no {lack}") from None
    return commit.decode().strip(), not name or name.startswith("refs/tags/")


def _git(source: Source, scratch: str, *words: str) -> bytes:
    try:
        return git(
            Path(),
            f"--git-dir={scratch}",
            *words,
            variables={} if os.isatty(0) else {"GIT_TERMINAL_PROMPT": "0"},
            seconds=TIMEOUT_SECONDS,
            may_prompt=True,
        )
    except subprocess.TimeoutExpired:
        raise WorkshopError(
            f"{source} took over {TIMEOUT_SECONDS} s; clone it, and get from the clone"
        ) from None
    except GitFailed as error:
        reason = one_line(without_login(error.said), 300)
        raise WorkshopError(f"can't fetch {source}: {reason}") from None
    except GitError as error:
        raise WorkshopError(f"getting agents from a repository needs git: {error}") from None


def _on_disk(source: Source, limit: int) -> SourceFiles:
    place = Path(source.location)
    if place.is_dir():
        patterns = ("*", "agents/*", "*/SKILL.md", "skills/*/SKILL.md")
        inside = dict.fromkeys(file for pattern in patterns for file in place.glob(pattern))
        folder, files = place, [file for file in inside if file.is_file() and not file.is_symlink()]
    elif place.is_file() and _is_markdown(place.name):
        folder, files = place.parent, [place]
    else:
        raise WorkshopError(f"there is no Markdown file (.md) or folder at {place}")
    paths = [str(file.relative_to(folder)) for file in files if _is_markdown(file.name)]
    libraries = {(folder / path).parent / "lib" for path in paths}
    lua = (file.relative_to(folder) for library in libraries for file in library.rglob("*.lua"))
    # As in a repository, no link is followed.
    lua_paths = {str(file) for file in lua if real_path(folder / file) == folder.resolve() / file}
    return SourceFiles(source, paths, lua_paths, lambda path: read_limited(folder / path, limit))


def _is_skill(path: str) -> bool:
    return PurePosixPath(path).name.lower() == "skill.md"


def _is_markdown(path: str) -> bool:
    return path.lower().endswith(".md")
