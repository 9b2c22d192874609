"""Resolves the paths and globs that a model names, and asks before it reads outside."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from workshop.tools.base import Approval, Context, ToolError
from workshop.types.errors import did_you_mean
from workshop.util.files import real_path

_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚‛ʼ′", "'")
    | dict.fromkeys("“”„‟″", '"')
    | dict.fromkeys("‐‑‒–—―−", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
    | {"…": "..."}
)

PATH = {"type": "string", "description": "Relative to the workspace, or absolute"}

MAX_ALTERNATIVES = 10_000  # that the braces of one glob may stand for

Matcher = Callable[[str], bool]


def plain(text: str) -> str:
    """Spell `text` so that look-alikes are equal. Its lines stay as they are."""
    if text.isascii():
        return text
    return re.sub(r"[^\S\t-\r ]", " ", unicodedata.normalize("NFC", text).translate(_PLAIN))


def differences(actual: str, typed: str) -> str:
    """Name the characters beyond ASCII that are in `actual` and were not typed."""
    odd = [char for char in dict.fromkeys(actual) if not char.isascii() and char not in typed]
    return ", ".join(f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip() for char in odd[:6])


class ToolPath(Struct, frozen=True):
    name: str  # as the model gave it
    named: Path  # in full, with its links as they are
    real: Path  # with links resolved
    is_outside: bool
    look_alike: str = ""  # the name that stands in for one that does not exist

    @classmethod
    def of(cls, name: str, context: Context) -> "ToolPath":
        if "\0" in name:
            raise ToolError("a path can't hold a NUL character")
        named = context.as_commands_see(context.folder / os.path.expanduser(name))
        real, named = real_path(named), Path(os.path.abspath(named))
        look_alike = ""
        is_missing = not os.path.lexists(real) and context.is_inside(real)
        if is_missing and (found := _look_alike(real, context)) and found != real:
            look_alike = os.path.relpath(found, context.folder)
            real = real_path(found)
        context.rules.check_open(name or ".", (named, real))
        return cls(name or ".", named, real, not context.is_inside(real), look_alike)

    @classmethod
    async def to_read(cls, tool: str, name: str, context: Context) -> "ToolPath":
        place = cls.of(name, context)
        if place.is_outside:
            # The model sees the summary in a refusal, so where a link leads goes in the preview.
            summary = f"{tool} {place.name} (outside the workspace)"
            approval = Approval(
                tool, summary, str(place.real), has_effects=False, paths=place.paths
            )
            await context.require(approval)
        else:
            summary = f"{tool} {place.name}"
            await context.require(Approval(tool, summary, is_free=True, paths=place.paths))
        place.check_unmoved(context)
        return place

    @property
    def paths(self) -> tuple[Path, Path]:
        return self.named, self.real

    def check_unmoved(self, context: Context) -> None:
        leads_to = real_path(context.folder / os.path.expanduser(self.name))
        # Only a look-alike's name leads elsewhere without having moved.
        if leads_to != self.real and ToolPath.of(self.name, context).real != self.real:
            raise ToolError(f"{self.name} leads somewhere else than when it was approved; retry")

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turns the system's errors into ones for the model."""
        try:
            yield
        except FileNotFoundError:
            raise ToolError(f"{self.name} does not exist{self._near_miss()}") from None
        except OSError as error:
            raise ToolError(f"can't {verb} {self.name}: {error.strerror}") from None

    def _near_miss(self) -> str:
        with suppress(OSError):
            if not self.is_outside:  # Approving one path does not permit listing its neighbours.
                return did_you_mean(self.real.name, os.listdir(self.real.parent)[:2000])
        return ""


def _look_alike(path: Path, context: Context) -> Path | None:
    """Respell each missing part of `path` as the only name in the workspace that looks the same.

    From a part that resembles nothing, the rest stays as it is: it may be a file to be made.
    """
    found = next(place for place in (path, *path.parents) if os.path.lexists(place))
    parts = path.relative_to(found).parts
    for at, part in enumerate(parts):
        try:
            names = os.listdir(found) if context.is_inside(found) else []
        except OSError:
            return None
        wanted = plain(part)
        alike = [part] if part in names else [entry for entry in names if plain(entry) == wanted]
        if not alike:
            return found.joinpath(*parts[at:])
        if len(alike) > 1:
            return None
        found /= alike[0]
    return found


class BadGlob(ValueError):
    pass


def matcher(globs: list[str]) -> Matcher:
    """Match relative paths by git's rules: a glob with no slash matches a name at any depth."""
    from wcmatch import glob  # A search that has no glob and no rule is spared the import.

    anchored = [
        pattern.removeprefix("/") if "/" in pattern else f"**/{pattern}" for pattern in globs
    ]
    flags = glob.GLOBSTAR | glob.GLOBSTARLONG | glob.DOTGLOB | glob.FORCEUNIX
    return glob.compile(anchored, flags=flags, limit=0).match


def readings(glob: str, is_negated: bool) -> list[str]:
    """List the plain globs that a model may have meant by this one."""
    import bracex

    try:
        globs = bracex.expand(glob, keep_escapes=True, limit=MAX_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise BadGlob(f"its braces stand for over {MAX_ALTERNATIVES} globs") from None
    if ".." in glob:  # Braces such as {1..3} may be a range, or part of a name.
        globs.append(glob)
    # Models list globs with commas, and leave the brackets of app/[id]/page.tsx bare.
    listed = [part.strip() for pattern in globs if "," in pattern for part in pattern.split(",")]
    globs += [
        pattern.removeprefix("!") if is_negated else pattern
        for pattern in listed
        if pattern.strip("*")
    ]
    return globs + [re.sub(r"(?<!\\)\[", r"\\[", pattern) for pattern in globs if "[" in pattern]


@functools.lru_cache(maxsize=4096)  # Each rule is asked about each path, and compiling is slow.
def within(globs: tuple[str, ...], *, any_case: bool = True) -> Callable[[str], bool]:
    """Make a test of whether a path fits one of the globs, or is in a folder that does."""
    if not globs:
        return lambda path: False
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
    flags |= glob.IGNORECASE if any_case else glob.CASE
    bare = [pattern.removesuffix("/**") for pattern in globs]
    return glob.compile([*bare, *(f"{pattern}/**" for pattern in bare)], flags=flags, limit=0).match
