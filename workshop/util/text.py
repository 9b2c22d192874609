"""Text on its way in from files and pipes, and on its way out to a terminal or an API."""

import codecs
import json
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, AnyStr, BinaryIO

KEY_MARK = "[key]"  # what stands where a key was taken out

# These are what editors and spreadsheets save. Rarer ones would often win on a short text.
_ENCODINGS = (
    "utf-8 utf-16 utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp874 koi8-r "
    "cp932 euc-jp gb18030 big5 cp949"
)
# A few letters decide little, and then the commonest is likeliest: Hélène, and not Hélčne.
_HEAD_START = {"cp1252": 1.5}
# The middle of a run of ASCII would drown the few bytes that tell. Pairs keep UTF-16 in step.
_LONG_ASCII = re.compile(rb"(?<=[\s!-~]{8})(?:[\s!-~]{2})+(?=[\s!-~]{8})")
_SEQUENCES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links, the clipboard
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_SURROGATES = re.compile("[\ud800-\udfff]")

ENCODING_FLAG = " with --encoding"  # A terminal adds this to the warning about a guess.

_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
_UNFIT_RUN = re.compile(f"{_UNFIT.pattern}+")


def encoding_of(blocks: Iterable[bytes]) -> str:
    """Name the encoding of what someone has saved. It is a guess unless it `is_unicode`."""
    try:
        deque(codecs.iterdecode(blocks, "utf-8"), maxlen=0)
    except UnicodeDecodeError as error:
        if _is_damaged_utf8(error.object):
            return "utf-8-sig"
        import chardet

        sample = _LONG_ASCII.sub(b"", error.object[max(error.start - 8, 0) :][: 2**20])
        candidates = chardet.detect_all(
            sample,
            ignore_threshold=True,
            max_bytes=2**16,
            compat_names=False,
            include_encodings=_ENCODINGS.split(),
        )
        scores = {found["encoding"] or "cp1252": found["confidence"] for found in candidates}
        return max(scores, key=lambda name: scores[name] * _HEAD_START.get(name, 1))
    return "utf-8-sig"


def _is_damaged_utf8(data: bytes) -> bool:
    """Say whether a few stray bytes are all that is wrong, as in a log that was cut somewhere."""
    intact = data.decode("utf-8", "ignore")
    strays = len(data) - len(intact.encode())
    beyond_ascii = len(intact) - len(intact.encode("ascii", "ignore"))
    return data.startswith(codecs.BOM_UTF8) or beyond_ascii >= 2 * strays


def is_unicode(encoding: str) -> bool:
    return encoding.startswith("utf-")


def blocks_of(file: BinaryIO) -> Iterator[bytes]:
    """Read a file in blocks that end with a line, unless that is very long."""
    return iter(lambda: file.read(2**20) + file.readline(2**16), b"")


def decode(data: bytes, encoding: str | None = None) -> tuple[str, str | None]:
    """Return the text that someone has saved, and the name of its encoding if that was guessed."""
    name = encoding or encoding_of([data])
    text = data.decode(name, "replace").removeprefix("\ufeff")
    return text, None if encoding or is_unicode(name) else name


class Decoder:
    """Decodes what a user hands in, and keeps a warning for each encoding that it had to guess."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding, self.guesses = encoding, list[str]()

    def text_of(self, name: str, data: bytes) -> str:
        text, guessed = decode(data, self.encoding)
        if guessed:
            self.guesses.append(
                f"{name} is not UTF-8, so {guessed} was guessed; if that is wrong, "
                "name the encoding"
            )
        return text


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


def shared_ends(old: AnyStr, new: AnyStr) -> tuple[int, int]:
    """Count what the two share at the start, and after that at the end."""
    start = _shared_start(old, new)
    return start, _shared_start(old[start:][::-1], new[start:][::-1])


def _shared_start(old: AnyStr, new: AnyStr) -> int:
    """Halving lets C do the comparing."""
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if old[low:middle] == new[low:middle] else (low, middle - 1)
    return low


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
