"""Text files as people save them. A model sees plain text with LF; the file keeps its own form."""

import codecs
import errno
import hashlib
import io
import os
import stat
from functools import cached_property

from workshop.text import decode, decoding, with_lf

MAX_FILE_BYTES = 8 * 2**20  # to change a file, or to count its lines
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_STRAY_BYTES = {0xDC00 + byte: decode(bytes([byte]))[0] for byte in range(0x80, 0x100)}
_SNIFFED = 8192


def open_regular(path: str | os.PathLike[str]) -> io.BufferedReader:
    """Open a regular file. A pipe or a device is refused, since even opening one can block."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "it is a folder; use ls")
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "it is a device, pipe or socket, not a file")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def is_binary(data: bytes) -> bool:
    return "\0" in decode(data[:_SNIFFED])[0]


def is_guessed(start: bytes, *, is_whole: bool) -> bool:
    """Say whether a file that begins with `start` is not UTF-8, and so is read as Windows-1252."""
    return decode(start if is_whole else start[: start.rfind(b"\n") + 1])[1]


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def as_text(file: io.BufferedReader) -> io.TextIOWrapper | None:
    """Wrap `file` so that it is decoded as it is read, or return None if it is binary."""
    return None if is_binary(file.peek(_SNIFFED)) else decoding(file, newline="\n")


def shared_ends(old: str, new: str) -> tuple[int, int]:
    """Count the characters that the two share at the start, and after that at the end."""
    start = _shared_start(old, new)
    return start, _shared_start(old[start:][::-1], new[start:][::-1])


def _shared_start(old: str, new: str) -> int:
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if old[low:middle] == new[low:middle] else (low, middle - 1)
    return low


class TextFile:
    """A whole file, decoded in a way that can be reversed byte for byte."""

    def __init__(self, mark: bytes, codec: str, exact: str) -> None:
        self.mark, self.codec = mark, codec
        self.exact = exact  # with its own line ends, and a surrogate for each byte not in UTF-8

    @classmethod
    def of(cls, data: bytes) -> "TextFile | None":
        if is_binary(data):
            return None
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        codec = _MARKS.get(mark, "utf-8")
        try:
            errors = "surrogateescape" if codec == "utf-8" else "strict"
            return cls(mark, codec, data[len(mark) :].decode(codec, errors))
        except UnicodeDecodeError:
            return None

    @cached_property
    def text(self) -> str:
        """Return the text that `read` shows."""
        try:
            self.exact.encode()
        except UnicodeEncodeError:
            return with_lf(self.exact.translate(_STRAY_BYTES))
        return with_lf(self.exact)

    def with_change(self, start: int, end: int, new: str) -> bytes:
        """Put `new` in place of `text[start:end]`. What is the same in both keeps its bytes."""
        before, after = shared_ends(self.text[start:end], new)
        new = new[before : len(new) - after]
        start, end = self._exact_place(start + before), self._exact_place(end - after)
        nearest = self.exact.find("\n", start)
        nearest = nearest if nearest >= 0 else self.exact.rfind("\n")
        usual = "\r\n" if self.exact[nearest - 1 : nearest + 1] == "\r\n" else "\n"
        own_ends = {
            line.removesuffix("\r"): "\r\n" if line.endswith("\r") else "\n"
            for line in self.exact[start:end].split("\n")[:-1]
        }
        *lines, last = new.split("\n")
        new = "".join(line + own_ends.get(line, usual) for line in lines) + last
        return self._encode(self.exact[:start] + self._spell(new) + self.exact[end:])

    def with_content(self, content: str) -> bytes:
        """Encode new content in this file's encoding, and with CRLF if all its lines had that."""
        if "\r" not in content and 0 < self.exact.count("\r\n") == self.exact.count("\n"):
            content = content.replace("\n", "\r\n")
        return self._encode(self._spell(content.lstrip("\ufeff") if self.mark else content))

    def _exact_place(self, place: int) -> int:
        """Find where `text[place]` is in `exact`."""
        rest_of_file = self.exact.split("\n", self.text.count("\n", 0, place))[-1]
        column = place - self.text.rfind("\n", 0, place) - 1
        return len(self.exact) - len(rest_of_file) + column

    def _spell(self, new: str) -> str:
        """Fit `new` to the encoding of a file that is not UTF-8, or raise if it does not fit."""
        well_read = self.exact.encode(errors="ignore").decode()
        if self.mark or well_read == self.exact:
            return new
        # If a part of it does read as UTF-8, only ASCII is sure to be right.
        codec = "cp1252" if well_read.isascii() else "ascii"
        try:
            return new.encode(codec).decode("ascii", "surrogateescape")
        except UnicodeEncodeError as error:
            raise OSError(
                errno.EILSEQ,
                f"it is not UTF-8 and can't hold {new[error.start]!r}; use an escape, or convert "
                "the file first, as with iconv",
            ) from None

    def _encode(self, exact: str) -> bytes:
        return self.mark + exact.encode(self.codec, "surrogateescape")
