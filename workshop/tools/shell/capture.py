"""Shows a command's output as it comes, keeps its end for the model, and saves it if it is long."""

import asyncio
import codecs
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from workshop.tools.base import Context, TextContext, View
from workshop.tools.cutting import MAX_BYTES, count_lines, tail, too_large
from workshop.util.files import open_privately
from workshop.util.text import KEY_MARK, printable, size

MAX_SAVED_BYTES = 64 * 2**20
_KEPT = 4 * MAX_BYTES  # more than the model gets, since colours and progress bars will go
# A pace is how many of the latest characters the operator is shown, and how many seconds apart.
_USUAL_PACE, _FLOOD_PACE = (32 * 1024, 0.05), (1024, 1.0)
_FLOOD_CHARACTERS = 256 * 1024


class Output(Struct, frozen=True):
    whole: str | None  # as it was printed, if that was wanted and is within the limit
    view: View

    def shown(self, if_empty: str, *notes: str) -> View:
        text = self.view.text or ""
        text = text if text.strip() or self.view.is_partial else ""
        return replace(self.view, text=text, if_empty=if_empty, notes=notes)

    def data(self, context: Context, *, has_acted: bool = False) -> str:
        if self.whole is None and context.wants_whole:
            raise too_large("the output", context, "send it to a file", has_acted=has_acted)
        return self.whole or ""


class Capture:
    def __init__(self, context: TextContext, show: Callable[[str], None] | None) -> None:
        self._context, self._output = context, show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._keys = [os.fsencode(key) for key in context.secrets.keys]
        self._held = b""  # It may turn out to be the start of a key.
        self._unshown, self._shown = 0, 0
        self._timer: asyncio.TimerHandle | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._kept = ""
        self._unsaved = bytearray()
        self._path: Path | None = None
        self._bytes, self._saved, self._lines = 0, 0, 0
        self._is_cut = False

    def add(self, data: bytes) -> None:
        """Take more output. Keys are hidden first, even one that arrives in two pieces."""
        data = self._held + data
        for key in self._keys:
            data = data.replace(key, KEY_MARK.encode())
        sure = min((_unfinished(key, data) for key in self._keys), default=len(data))
        self._held = data[sure:]
        self._take(data[:sure])

    def _take(self, data: bytes, is_last: bool = False) -> None:
        if self._bytes == self._saved + len(self._unsaved):  # nothing has been lost yet
            self._unsaved += data[: MAX_SAVED_BYTES - self._bytes]
        self._bytes += len(data)
        self._lines += data.count(b"\n")
        if len(self._unsaved) > _KEPT:
            self._save()
        text = self._decoder.decode(data, final=is_last)
        self._is_cut |= len(self._kept) + len(text) > _KEPT
        self._kept = (self._kept + text)[-_KEPT:]
        self._unshown += len(text)
        if not self._timer:
            self._show()

    def finish(self, whole_up_to: int = 0) -> Output:
        """Stop capturing, and return what `take_output` does."""
        self._take(self._held, is_last=True)
        self._held = b""
        self.close()
        return self.take_output(whole_up_to)

    def holds(self, text: str) -> bool:
        """Say whether there is output, and `text` is in it, with or without its colours."""
        return bool(self._kept) and (text in self._kept or text in printable(self._kept))

    def take_output(self, whole_up_to: int = 0) -> Output:
        """Return the output since the last time."""
        is_whole = self._bytes <= min(whole_up_to, self._saved + len(self._unsaved))
        data = self._path.read_bytes() if is_whole and self._saved and self._path else b""
        text = (data + self._unsaved).decode("utf-8", "replace") if is_whole else None
        output = Output(text, self._view())
        self._start_afresh()
        return output

    def _view(self) -> View:
        # As on a terminal, a carriage return hides what came before it on the line.
        lines = self._kept.split("\n")
        text = printable("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))
        if self._is_cut or tail(text) != text:
            self._save()
        count = self._lines + (not self._kept.endswith("\n"))
        total = f"{count} lines, {size(self._bytes)}"
        part = "All of it" if self._saved == self._bytes else f"The first {size(self._saved)}"
        where = f"{part} is in {self._path}; use read or grep" if self._saved else "It is not saved"

        def rest(kept: str) -> str:
            return f"Output is cut to the last {count_lines(kept)} of {total} in all. {where}"

        return View(text, keeps_end=True, is_partial=self._is_cut, rest=rest)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._show(is_last=True)

    def _show(self, is_last: bool = False) -> None:
        self._timer = None
        if not (self._unshown and self._output):
            return
        most, pause = _USUAL_PACE if self._shown < _FLOOD_CHARACTERS else _FLOOD_PACE
        text = self._kept[-min(self._unshown, most) :]
        self._output(text if self._unshown <= most else f"\n[…]\n{text}")
        self._unshown, self._shown = 0, self._shown + len(text)
        if not is_last:
            self._timer = asyncio.get_running_loop().call_later(pause, self._show)

    def _save(self) -> None:
        data, self._unsaved = self._unsaved, bytearray()
        with suppress(OSError):  # a full disk is no reason to fail the command
            self._context.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path = self._path or self._context.scratch / f"bash-{os.urandom(4).hex()}.log"
            with open(self._path, "ab", opener=open_privately) as file:
                file.write(data)
            self._saved += len(data)


def _unfinished(key: bytes, data: bytes) -> int:
    """Find where `data` ends in the start of `key`, or else return its length."""
    places = range(max(0, len(data) - len(key) + 1), len(data))
    return next((at for at in places if key.startswith(data[at:])), len(data))
