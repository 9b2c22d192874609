"""Reads the escape sequences that prompt_toolkit has no entry for, and would type as text."""

import re
import sys

from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.input.vt100_parser import Vt100Parser

_SEQUENCE = re.compile(
    r"""(\x1b(?:
        \[\[[A-E] | \[\d+\$                     # function keys of the Linux console and of rxvt
      | \[[0-?]*[ -/]*[@-~] | O\d*[@-~]         # other keys, and short reports
      | [\]P_][^\x07\x1b]*(?:\x07|\x1b\\)       # reports that hold a string
    ))""",
    re.VERBOSE,
)
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|O)?\Z")
# A key with its modifiers is reported in kitty's way or in xterm's.
_KITTY = re.compile(r"\x1b\[(?P<code>\d{1,6})(?:;(?P<modifiers>\d{1,3}))?u")
_XTERM = re.compile(r"\x1b\[27;(?P<modifiers>\d{1,3});(?P<code>\d{1,6})~")
_SHIFT, _ALT, _CTRL, _LOCKS = 1, 2, 4, 64 | 128
_SHIFTED = {"\r": "\n", "\t": "\x1b[Z"}


def keyboard() -> Vt100Input:
    keys = Vt100Input(sys.stdin)
    keys.vt100_parser = _Parser(keys.vt100_parser.feed_key_callback)
    return keys


class _Parser(Vt100Parser):
    _unfinished = ""  # the start of a sequence whose end may come with the next read

    def feed(self, data: str) -> None:
        data, self._unfinished = self._unfinished + data, ""
        end = found.start() if (found := _UNFINISHED.search(data)) else len(data)
        for number, piece in enumerate(_SEQUENCE.split(data[:end])):
            is_key = number % 2 and not self._in_bracketed_paste
            known = _in_known_terms(piece) if is_key else piece
            if known:
                super().feed(known)
        self._unfinished = data[end:]

    def flush(self) -> None:
        if not self._in_bracketed_paste:
            unfinished, self._unfinished = self._unfinished, ""
            if len(unfinished) <= 2:  # It was Esc, or Alt and a key.
                super().feed(unfinished)
        super().flush()


def _in_known_terms(sequence: str) -> str:
    """Return what a plainer terminal sends for the same key, or nothing if there is no such key."""
    report = _KITTY.fullmatch(sequence) or _XTERM.fullmatch(sequence)
    if not report:
        return sequence if sequence in ANSI_SEQUENCES else ""
    key = chr(int(report["code"]))
    held = (int(report["modifiers"] or 1) - 1) & ~_LOCKS
    if held & ~(_SHIFT | _ALT | _CTRL) or not (key.isprintable() or key in "\r\t\x1b\x7f"):
        return ""
    if held & _CTRL and key.isprintable():
        if not (key.isascii() and "@" <= key.upper() <= "_"):
            return ""
        key = chr(ord(key) & 0x1F)
    elif held & _SHIFT:
        key = _SHIFTED.get(key, key.upper())
    return f"\x1b{key}" if held & _ALT else key
