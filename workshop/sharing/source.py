"""Where agents come from, as a person writes it."""

import os
import re

from msgspec import Struct

from workshop.errors import WorkshopError
from workshop.text import one_line

# An @ before the path belongs to a user's name; the first one after it starts the ref.
_URL = re.compile(r"((?:[a-z][a-z0-9+]*://[^/]*/|\w[\w.-]*@\w[\w.-]*:)[^@]+)(?:@(.*))?", re.I)
_GITHUB = re.compile(r"(\w[\w-]*)/(\w[\w.-]*|\.\w[\w.-]*)(?:/([^@]*))?(?:@(.*))?")
_GITHUB_PAGE = re.compile(r"https://github\.com/([^/]+)/([^/]+)/(?:blob|tree)/([^/]+)/?(.*)")
_REF = re.compile(r"\w[\w./+@-]*")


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
