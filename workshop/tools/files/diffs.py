"""Makes unified diffs for the operator, which are quick and readable however large the file."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from workshop.tools.cutting import head
from workshop.tools.files.textfile import TextFile, open_regular, version_of
from workshop.util.text import shared_ends, size, well_formed

_CONTEXT_LINES, _CONTEXT_CHARACTERS = 3, 1000
_LARGEST_READ = 2**20
_MOST_COMPARISONS = 4_000_000  # difflib's time can grow with the product of the line counts


def of_writing(name: str, path: Path, new: str) -> str:
    """Preview a write that another program makes. The file may be huge or missing."""
    try:
        with open_regular(path) as file:
            old = file.read(_LARGEST_READ)
            old = b"(a large file)\n" if file.read(1) else old
    except OSError:
        old = b""
    return of_bytes(name, old, well_formed(new).encode())


def of_bytes(name: str, old: bytes | None, new: bytes) -> str:
    """Preview a write. Since it awaits approval, `new` is shown even if it looks binary."""
    after = TextFile.of(new)
    return unified(name, _shown(old or b""), after.text if after else new.decode(errors="replace"))


def of_versions(name: str, old: bytes, new: bytes) -> str:
    """Show a change that has been made. A binary file is given by its size and its hash."""
    return unified(name, _shown(old), _shown(new))


def _shown(data: bytes) -> str:
    file = TextFile.of(data)
    return file.text if file else f"(binary, {size(len(data))}, {version_of(data)[:8]})\n"


def unified(name: str, old: str, new: str) -> str:
    """Make a diff. All added text is shown, but long removed or unchanged stretches are cut."""
    if old == new:
        return ""
    before, after = shared_ends(old, new)
    lead = old[max(0, before - _CONTEXT_CHARACTERS) : before].split("\n")[-_CONTEXT_LINES - 1 :]
    start = before - len("\n".join(lead))
    trail = _lines(old[len(old) - after :][:_CONTEXT_CHARACTERS])[: _CONTEXT_LINES + 1]
    unseen = after - len("".join(trail))

    def excerpt(text: str) -> list[str]:
        part = text[start : len(text) - unseen]
        opening = "…" if start and text[start - 1] != "\n" else ""
        return _lines(opening + part + ("…\n" if unseen and not part.endswith("\n") else ""))

    hunks = _hunks(excerpt(old), excerpt(new), old.count("\n", 0, start))
    return f"--- {name}\n+++ {name}\n" + "".join(hunks)


def _hunks(old: list[str], new: list[str], skipped: int) -> Iterator[str]:
    def span(start: int, end: int) -> str:
        return f"{skipped + start + (end > start)},{end - start}"

    if len(old) * len(new) > _MOST_COMPARISONS:
        yield f"@@ -{span(0, len(old))} +{span(0, len(new))} @@\n"
        yield _removed(old) + _marked("+", new)
        return
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES):
        first, last = group[0], group[-1]
        yield f"@@ -{span(first[1], last[2])} +{span(first[3], last[4])} @@\n"
        for kind, old_start, old_end, new_start, new_end in group:
            if kind == "equal":
                yield _marked(" ", old[old_start:old_end])
            else:
                yield _removed(old[old_start:old_end]) + _marked("+", new[new_start:new_end])


def _removed(lines: list[str]) -> str:
    whole = _marked("-", lines)
    shown = head(whole)
    return whole if shown == whole else shown.rstrip("\n") + f"\n-… ({len(lines)} lines in all)\n"


def _marked(sign: str, lines: list[str]) -> str:
    text = "".join(sign + line for line in lines)
    return text + "\n\\ No newline at end of file\n" if text[-1:] not in ("", "\n") else text


def _lines(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)
