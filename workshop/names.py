"""Fits names to what model APIs accept: letters, digits, `_` and `-`, up to a length."""

import re
import unicodedata
import zlib

_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
_UNFIT_RUN = re.compile(f"{_UNFIT.pattern}+")


def plain_name(name: str, limit: int = 64, *, distinct: bool = True) -> str:
    """Return `name` if it fits, or else a spelling that does, ending in a checksum of `name`.

    A caller that deals with clashes itself passes `distinct=False`, and gets `time_now` for
    `time.now`. Clients of `workshop mcp` store these names, so the spelling must never change.
    """
    underscored = _UNFIT.sub("_", name)
    if 0 < len(name) <= limit and (underscored == name or not distinct):
        return underscored
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    ending = f"_{zlib.crc32(name.encode(errors='replace')):08x}"
    return _UNFIT_RUN.sub("_", unaccented)[: limit - len(ending)] + ending
