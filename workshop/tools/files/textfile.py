"""Text files as people save them. A model sees plain text with LF; the file keeps its own form."""

import codecs
import errno
import io
import os
import stat
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate, islice

from workshop.util.files import sha256
from workshop.util.text import blocks_of, encoding_of, is_unicode, shared_ends, with_lf

_MARKS = {  # Python's codecs for marked text would not keep a file's byte order.
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_STRAY_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")
_SNIFFED, _SAMPLED_BLOCKS = 8192, 16


def open_regular(path: str | os.PathLike[str]) -> io.BufferedReader:
    """Open a regular file. A pipe or a device is refused, since even opening one can block."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "it is a folder; use ls")
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "it is a device, pipe or socket, not a file")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def is_binary(data: bytes) -> bool:
    return "\0" in data[:_SNIFFED].decode(_MARKS.get(data[:2], "ascii"), "replace")


def version_of(data: bytes) -> str:
    return sha256(data)[:16]


def as_text(file: io.BufferedReader) -> io.TextIOWrapper | None:
    """Wrap `file` so that it is decoded as it is read, or return None if it is binary."""
    if is_binary(file.peek(_SNIFFED)):
        return None
    encoding = encoding_of(islice(blocks_of(file), _SAMPLED_BLOCKS))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "replace", newline="\n")


class TextFile:
    """A whole file, in which a change leaves all other bytes as they are."""

    def __init__(self, data: bytes) -> None:
        encoding = encoding_of([data])
        marks = (mark for mark in _MARKS if data.startswith(mark) and is_unicode(encoding))
        self.mark = next(marks, b"")
        self.codec = _MARKS.get(self.mark) or encoding.removesuffix("-sig")
        self._body = data[len(self.mark) :]
        # It has its own line ends, and a surrogate for each byte that the encoding lacks.
        self.exact = self._body.decode(self.codec, "surrogateescape")

    @classmethod
    def of(cls, data: bytes) -> "TextFile | None":
        try:
            return None if is_binary(data) else cls(data)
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

    def line_of(self, place: int) -> int:
        """Return the number of the line that holds `text[place]`."""
        return bisect_right(self._line_starts[0], place)

    def with_changes(self, starts: list[int], old: str, new: str) -> bytes:
        """Put `new` in place of `old` at each start. What is the same in both keeps its bytes."""
        before, after = shared_ends(old, new)
        new = new[before : len(new) - after]
        # Shift-JIS and Big5 spell some characters in two ways, so the rest is not encoded again.
        parts, end, byte = [self.mark], 0, 0
        for place in starts:
            start = self._exact_place(place + before)
            kept = len(self._encode(self.exact[end:start]))
            end = self._exact_place(place + len(old) - after)
            parts += self._body[byte : byte + kept], self._encode(self._with_ends(new, start, end))
            byte += kept + len(self._encode(self.exact[start:end]))
        return b"".join([*parts, self._body[byte:]])

    def _with_ends(self, new: str, start: int, end: int) -> str:
        """Give `new` the line ends of the part of `exact` that it replaces."""
        if "\n" not in new:
            return new
        nearest = self.exact.find("\n", start)
        nearest = nearest if nearest >= 0 else self.exact.rfind("\n")
        usual = "\r\n" if self.exact[nearest - 1 : nearest + 1] == "\r\n" else "\n"
        own_ends = {
            line.removesuffix("\r"): "\r\n" if line.endswith("\r") else "\n"
            for line in self.exact[start:end].split("\n")[:-1]
        }
        *lines, last = new.split("\n")
        return "".join(line + own_ends.get(line, usual) for line in lines) + last

    def with_content(self, content: str) -> bytes:
        """Encode new content in this file's encoding, and with CRLF if all its lines had that."""
        if "\r\n" not in content and 0 < self.exact.count("\r\n") == self.exact.count("\n"):
            content = content.replace("\n", "\r\n")
        return self.mark + self._encode(content.lstrip("\ufeff") if self.mark else content)

    def _exact_place(self, place: int) -> int:
        """Find where `text[place]` is in `exact`."""
        (in_text, in_exact), line = self._line_starts, self.line_of(place) - 1
        return in_exact[line] + place - in_text[line]

    @cached_property
    def _line_starts(self) -> list[list[int]]:
        """Where each line starts in `text`, and where in `exact`."""
        return [
            list(accumulate((len(line) + 1 for line in whole.split("\n")), initial=0))
            for whole in (self.text, self.exact)
        ]

    def _encode(self, text: str) -> bytes:
        try:
            return text.encode(self.codec, "surrogateescape")
        except UnicodeEncodeError as error:
            raise OSError(
                errno.EILSEQ,
                f"it seems to be in {self.codec}, which can't hold {text[error.start]!r}; use an "
                "escape, or convert the file to UTF-8 first, as with iconv",
            ) from None
