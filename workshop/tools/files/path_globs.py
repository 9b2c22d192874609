"""Matches whole paths against the globs that permission rules stand for."""

import functools
from collections.abc import Callable


@functools.lru_cache(maxsize=4096)  # Each rule is asked about each path, and compiling is slow.
def within(globs: tuple[str, ...], *, any_case: bool = True) -> Callable[[str], bool]:
    """Make a test of whether a path fits one of the globs, or is in a folder that does."""
    if not globs:
        return lambda path: False
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
    flags |= glob.IGNORECASE if any_case else glob.CASE
    bare = [each.removesuffix("/**") for each in globs]
    return glob.compile([*bare, *(f"{each}/**" for each in bare)], flags=flags, limit=0).match
