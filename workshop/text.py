"""Text on its way in from files and pipes, and on its way out to a terminal."""

import codecs
import io
import json
import re
from typing import Any

KEY_MARK = "[key]"  # what stands where a key was taken out

_SEQUENCES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links, the clipboard
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_SURROGATES = re.compile("[\ud800-\udfff]")


def decode(data: bytes) -> tuple[str, bool]:
    """Return the text of `data`, and whether its encoding had to be guessed.

    A byte order mark is honoured. Bytes that are not UTF-8 are read as Windows-1252, one by one, so
    a stray byte does not spoil the UTF-8 around it.
    """
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace"), False
    try:
        return data.decode("utf-8-sig"), False
    except UnicodeDecodeError:
        return data.decode("utf-8-sig", "workshop-cp1252"), True


def decoding(file: io.BufferedReader, newline: str = "") -> io.TextIOWrapper:
    """Wrap `file` so that it is read in pieces as `decode` would read it whole.

    Line ends are left as they are. With `newline="\\n"`, a lone CR does not end a line.
    """
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16", "replace", newline=newline)
    return io.TextIOWrapper(file, "utf-8-sig", "workshop-cp1252", newline=newline)


def _as_cp1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("workshop-cp1252", _as_cp1252)


def well_formed(text: str) -> str:
    """Make `text` valid for UTF-8, by joining surrogate pairs and replacing lone surrogates."""
    if text.isascii() or not _SURROGATES.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def with_lf(text: str) -> str:
    """Turn each CRLF into LF. A lone CR stays."""
    return text.replace("\r\n", "\n")


def without_cr(text: str) -> str:
    """Turn each CRLF into LF, and each lone CR too."""
    return with_lf(text).replace("\r", "\n")


def to_json(value: Any) -> str:
    return well_formed(_encode(value))


def well_formed_data(value: Any) -> Any:
    """Return a copy of JSON data in which every text is `well_formed`."""
    return json.loads(to_json(value))


def printable(text: str) -> str:
    """Remove all that a terminal would obey. Tabs and newlines stay."""
    return _SEQUENCES.sub("", well_formed(text))


def visible(text: str) -> str:
    """Escape each character that a terminal would obey or would not show."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def visible_line(text: str) -> str:
    """Escape `text` as `visible` does, and its newlines too."""
    return visible(text).replace("\n", "\\n")


def one_line(text: str, width: int = 80) -> str:
    """Put `text` on a single line of at most `width` characters."""
    line = " ".join(printable(text[: width * 8]).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def size(count: int) -> str:
    """Write a number of bytes for people to read, such as "1.5 MiB"."""
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.4g} {unit}"
    return f"{count} bytes"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
