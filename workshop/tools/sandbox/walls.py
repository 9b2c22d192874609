"""Says what a sandboxed command may write and read, in the workspace, git and the home folder."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from workshop.config.values import Config
from workshop.tools.base import ToolError
from workshop.tools.sandbox.network import Network
from workshop.util.files import is_within, real_path
from workshop.util.git import GitError, git, repository_root, split

TMP = Path("/tmp")
PROTECTED = (".git", "workshop.toml", ".mcp.json", ".agents", ".claude")
# Each cache has the variable that moves it, and its usual place in the home folder.
_MOVABLE_CACHES = {
    "XDG_CACHE_HOME": ".cache",
    "PIP_CACHE_DIR": ".cache/pip",
    "UV_CACHE_DIR": ".cache/uv",
    "GOCACHE": ".cache/go-build",
    "npm_config_cache": ".npm",
    "BUN_INSTALL_CACHE_DIR": ".bun/install/cache",
    "YARN_GLOBAL_FOLDER": ".yarn/berry",
}
# An empty folder can't stand in for these, since offline builds need what they hold.
_OTHER_CACHES = {
    "CARGO_HOME": ".cargo",
    "GOPATH": "go",
    "GRADLE_USER_HOME": ".gradle",
    "MAVEN_USER_HOME": ".m2",
    "PNPM_HOME": ".local/share/pnpm",
}
_CREDENTIALS = (
    *(".ssh", ".gnupg", ".netrc", ".git-credentials", ".password-store", ".pgpass"),
    *(".aws", ".azure", ".kube", ".docker", ".vault-token", ".terraform.d"),
    *(".npmrc", ".pypirc", ".cargo/credentials.toml", ".gem/credentials", ".m2/settings.xml"),
    *(".claude/.credentials.json", ".claude.json", ".codex", ".cache/huggingface/token"),
    *(".config/gcloud", ".config/gh", ".config/glab-cli", ".config/git/credentials", ".config/op"),
    *(".local/share/keyrings", ".pki"),
    *(".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile", ".config/fish"),
    *(".bash_history", ".zsh_history", ".python_history", ".psql_history", ".local/share/fish"),
    *("Library/Keychains", "Library/Cookies", "/run/secrets", "/run/user"),
)
# A browser's profile holds the cookies of every site that the user is signed in to.
_LINUX_BROWSERS = (
    *("google-chrome", "google-chrome-beta", "google-chrome-unstable", "chromium", "mozilla"),
    *("BraveSoftware", "microsoft-edge", "vivaldi", "opera"),
)
_MAC_BROWSERS = (
    *("Google/Chrome", "Google/Chrome Beta", "Google/Chrome Canary", "Chromium", "Firefox"),
    *("BraveSoftware", "Microsoft Edge", "Vivaldi", "com.operasoftware.Opera", "Arc", "zen"),
)
_FLATPAK_BROWSERS = (
    *("org.mozilla.firefox", "com.google.Chrome", "org.chromium.Chromium"),
    *("com.brave.Browser", "com.microsoft.Edge"),
)
_PROFILES = (
    *(".mozilla", ".librewolf", ".zen", ".thunderbird", "snap/firefox", "snap/chromium"),
    *("snap/brave", "Library/Safari", "Library/Containers/com.apple.Safari"),
    *(f".config/{name}" for name in _LINUX_BROWSERS),
    *(f".var/app/{name}" for name in _FLATPAK_BROWSERS),
    *(f"Library/Application Support/{name}" for name in _MAC_BROWSERS),
)

# Each of these names programs, or leads git to another folder's settings.
_CLOSED = ("config", "config.worktree", "hooks", "commondir", "gitdir", "modules", "worktrees")
_HOOKS = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit"),
    *("prepare-commit-msg", "commit-msg", "post-commit", "pre-rebase", "post-checkout"),
    *("post-merge", "pre-push", "reference-transaction", "pre-auto-gc", "post-rewrite"),
    *("sendemail-validate", "post-index-change"),
)


class Walls(Struct, frozen=True):
    """The limits on a sandboxed command. What is not named here can be read but not written."""

    writable: tuple[Path, ...]
    protected: tuple[Path, ...]  # These stay read-only. One that is made is moved aside.
    hidden: tuple[Path, ...]  # These can't be read, except for a writable folder inside one.
    temporary: Path
    network: Network
    data: Path  # where the quarantine keeps its records
    hidden_variables: tuple[str, ...] = ()
    watched: tuple[Path, ...] = ()  # An agent that changes in these must be accepted.
    # The rest is set for one command, by its `Confinement`.
    opens_git: bool = False
    proxy_port: int | None = None
    served_port: int | None = None


class Wrapper(Struct, frozen=True):
    """What a command must be started with so that it runs inside some walls."""

    prefix: list[str] = []  # The command's own words follow these.
    environment: dict[str, str] = {}
    descriptors: list[int] = []  # The child inherits these, and the caller closes them.
    withheld: tuple[str, ...] = ()  # variables


def protected_paths(config: Config, workspace: Path) -> tuple[Path, ...]:
    """List what Workshop or git would later trust or run, whether or not it exists yet."""
    workspace = real_path(workspace)
    named = [folder / name for folder in {workspace, config.project} for name in PROTECTED]
    if not os.path.isdir(workspace / "HEAD"):  # With that file, git may take it for a repository.
        named.append(workspace / "HEAD")
    own = [config.user_agents, config.user_file, config.user_file.parent / "tools", config.data]
    programs = [Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix)]
    programs += [Path(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    servers = [workspace / word for server in config.mcp.values() for word in server.command]
    key_commands = (provider.api_key_command for provider in config.providers.values())
    servers += [config.project / word for words in key_commands for word in words]
    found = [
        *(path for path in programs if real_path(path).is_relative_to(workspace) and path.is_dir()),
        *filter(os.path.isfile, servers),
    ]
    return _not_around(workspace, [*named, *own, *found])


def agent_folders(config: Config, workspace: Path) -> tuple[Path, ...]:
    """List the folders of agents that a command could change, as named and as they really are."""
    named = [config.project_agents, config.project / "agents", real_path(workspace) / "agents"]
    return _not_around(real_path(workspace), [*named, *map(real_path, named)])


def _not_around(workspace: Path, paths: list[Path]) -> tuple[Path, ...]:
    """Leave out a folder that holds the workspace, as when Workshop is started in agents/."""
    kept = (path for path in paths if not workspace.is_relative_to(real_path(path)))
    return tuple(dict.fromkeys(kept))


def credential_paths() -> tuple[Path, ...]:
    home = Path.home()
    return tuple(home / name for name in (*_CREDENTIALS, *_PROFILES))


def guarded_places(walls: Walls) -> Iterator[Path]:
    """Yield each protected path that could be written, or the first part of it that is missing."""
    writable = set(map(real_path, walls.writable))
    places = {path: real_path(path) for path in walls.protected}
    read_only = {Path("/"), *places.values()}
    for path, place in places.items():
        for link in filter(os.path.islink, (path, *path.parents) if path != place else ()):
            if is_open(real_path(link.parent) / link.name, writable, read_only):
                raise ToolError(f"{link} is a link, which the sandbox can't keep read-only")
        if is_open(place, writable, read_only):
            while not os.path.isdir(place.parent):
                place = place.parent
            yield place


def is_open(path: Path, writable: set[Path], closed: set[Path]) -> bool:
    """Say whether the nearest folder above `path` that is in either set is a writable one."""
    for parent in path.parents:
        if parent in writable or parent in closed:
            return parent in writable
    return True


async def prepare_caches(walls: Walls) -> dict[str, str]:
    """Lay a private layer over each cache. Return variables that move the others to /tmp."""
    home, variables = Path.home(), {}
    places = {
        name: real_path(os.environ.get(name) or home / default)
        for name, default in (_MOVABLE_CACHES | _OTHER_CACHES).items()
    }
    temporary = real_path(walls.temporary)
    if sys.platform != "darwin":
        apart = [TMP, temporary, *map(real_path, (*walls.writable, *walls.hidden))]
        caches = [
            place
            for place in dict.fromkeys(places.values())
            if os.path.isdir(place)
            and not any(map(place.is_relative_to, apart))
            and not any(real_path(own).is_relative_to(place) for own in walls.writable)
            and not temporary.is_relative_to(place)
            and not any(parent in places.values() for parent in place.parents)
        ]
        await walls.network.prepare(caches, temporary.with_name("caches"))
        temporary = TMP
    for name in _MOVABLE_CACHES:
        if not is_within(places[name], *walls.network.layers, *walls.writable):
            variables[name] = str(temporary / ".cache" / name.lower())
    return variables


class GitFolders(Struct, frozen=True):
    """What `git = true` opens of a repository, and what stays closed since git would run it."""

    top: Path
    own: Path  # its .git folder, or that of a linked worktree
    common: Path

    @classmethod
    def around(cls, folder: Path) -> "GitFolders | None":
        """Go only by a `.git`, since git's own search accepts a folder that a command has made."""
        top = repository_root(folder)
        with suppress(OSError):
            own = top / ".git"
            if own.is_file():
                own = top / _line(own).removeprefix("gitdir: ")
            common = own / _line(own / "commondir") if (own / "commondir").exists() else own
            if (own / "HEAD").exists() and (common / "objects").is_dir():
                return cls(top, real_path(own), real_path(common))
        return None

    @property
    def closed(self) -> list[Path]:
        return [folder / name for folder in {self.own, self.common} for name in _CLOSED]

    def obeyed(self) -> list[Path]:
        """List the files that git's settings include, and the hooks, wherever those are.

        A setting counts even under a condition that is false now.
        """
        included, hooks, sources = list[Path](), [self.common / "hooks"], ["--includes"]
        for source in sources:  # The list grows on the way.
            for file, name, value in self._path_settings(source):
                if name == "core.hookspath":
                    hooks.append(self.top / value)
                elif real_path(path := file.parent / value) not in map(real_path, included):
                    included.append(path)
                    sources += [f"--file={path}"] if os.path.isfile(path) else []
        return [*included, *(path for folder in set(hooks) for path in self._hooks_in(folder))]

    def _path_settings(self, source: str) -> Iterator[tuple[Path, str, str]]:
        """Yield the file, name and value of each setting that leads to more settings or hooks."""
        names = r"^(include(if\..*)?\.path|core\.hookspath)$"
        query = ("-z", "--show-origin", "--type=path", "--get-regexp", names)
        with suppress(GitError):
            words = split(git(self.top, f"--git-dir={self.own}", "config", source, *query))
            for origin, setting in zip(words[::2], words[1::2], strict=True):
                name, _, value = setting.partition("\n")
                if value and value != os.devnull:
                    yield self.top / origin.removeprefix("file:"), name, value

    def _hooks_in(self, folder: Path) -> list[Path]:
        """List a folder of hooks, and the files that its links lead to."""
        if folder.name == "_":  # Husky's hooks run the scripts in the folder above.
            folder = folder.parent
        hooks = [folder / name for name in _HOOKS]
        linked = list(map(real_path, filter(os.path.islink, hooks)))
        if folder == self.common / "hooks":  # It is among the `closed`.
            return linked
        # A folder that holds the whole project must stay writable.
        return [*(hooks if is_within(self.top, folder) else [folder]), *linked]

    def submodules(self) -> list[Path]:
        """List the `.git` of each submodule, whose settings a plain `git status` obeys."""
        try:
            index = os.stat(self.own / "index")
        except OSError:
            return []
        return _submodules(self.top, self.own, (index.st_ino, index.st_ctime_ns))

    def missing_marks(self, paths: tuple[Path, ...]) -> dict[str, bytes]:
        """Map each mark that makes git pass over a file to the tracked `paths` that lack it.

        Both are needed: a stash or a reset ignores the first, and a sparse checkout the second.
        """
        inside = [str(path) for path in map(real_path, paths) if path.is_relative_to(self.top)]
        if not inside:
            return {}
        lines = git(self.top, "--literal-pathspecs", "ls-files", "-vz", "--", *inside).split(b"\0")
        lacking = {"assume-unchanged": (b"H", b"S"), "skip-worktree": (b"H", b"h")}
        return {
            mark: names
            for mark, tags in lacking.items()
            if (names := b"".join(line[2:] + b"\0" for line in lines if line.startswith(tags)))
        }

    def planned_commands(self) -> list[bytes]:
        """List the lines that `git rebase --continue` would run in a shell."""
        plan = self.own / "rebase-merge/git-rebase-todo"
        text = plan.read_bytes() if os.path.isfile(plan) else b""
        return re.findall(rb"(?m)^\s*(?:x|exec)\s.*", text)


def _line(file: Path) -> str:
    return os.fsdecode(file.read_bytes()).rstrip("\r\n")


@lru_cache(maxsize=16)
def _submodules(top: Path, own: Path, version: tuple[int, int]) -> list[Path]:
    with suppress(GitError):
        entries = split(git(top, f"--git-dir={own}", "ls-files", "-sz"))
        links = (entry.partition("\t")[2] for entry in entries if entry.startswith("160000"))
        return [top / name / ".git" for name in links if ".." not in name.split("/")]
    return []
