"""`@file` in a message: the fuzzy search that completes it, and the files that then go with it."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from workshop.engine import Workspace
from workshop.frontends.commands.front_end import Item
from workshop.frontends.terminal.menu import listing
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import GREY, Row, paint
from workshop.frontends.terminal.widgets import escape_alone
from workshop.types.messages import attached_name
from workshop.util.files import image_type
from workshop.util.threads import on_thread

MOST_PATHS = 100_000
_MOST_MATCHES = 50
_FIRST_REDRAW, _LATER_REDRAWS = 0.02, 0.25  # seconds between redraws while the folder is read

Entry = tuple[str, str, str]  # a path, that path in lower case, and the last part of that

_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n\0]+)"|([^\s\0]+))')
_UNFINISHED = re.compile(r'(?<![^\s(])@(?:"([^"\n]{0,200})|([^\s"]{0,200}))\Z')
_LARGEST_TEXT = 100 * 1024
_MOST_MENTIONS = 50


def mentioned_files(line: str, folder: Path) -> list[str]:
    """Return the pictures and the short text files that `line` names. Others are only named."""
    files = []
    for quoted, bare in _MENTION.findall(line)[:_MOST_MENTIONS]:
        for name in (quoted,) if quoted else (bare, bare.rstrip(".,;:!?)")):
            path = os.path.join(folder, os.path.expanduser(name))
            # A message that /undo has handed back holds its files already.
            is_included = (
                f' name="{attached_name(Path(path), folder)}">' in line
                or f"[image {Path(name).name} #" in line
            )
            if _is_worth_sending(path) and not (is_included or _is_link_out(path, folder)):
                files.append(path)
    return list(dict.fromkeys(files))


def _is_link_out(path: str, folder: Path) -> bool:
    """Whether `path` leaves `folder` by a symlink.

    A repository could otherwise give a harmless name to any of the user's files.
    """
    looks_inside = Path(os.path.abspath(path)).is_relative_to(folder)
    return looks_inside and not Path(path).resolve().is_relative_to(folder)


def _is_worth_sending(path: str) -> bool:
    if not is_readable_file(path):
        return False
    with open(path, "rb") as file:
        start = file.read(_LARGEST_TEXT + 1)
    is_short_text = len(start) <= _LARGEST_TEXT and b"\0" not in start
    return bool(image_type(start)) or (is_short_text and not start.startswith(b"%PDF"))


def is_readable_file(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


class FileIndex:
    def __init__(self, workspace: Workspace, changed: Callable[[], None]) -> None:
        self._workspace, self._changed = workspace, changed
        self._entries: list[Entry] = []
        self._stamps: dict[str, int] = {}  # when each folder and ignore file was last changed
        self._reading: asyncio.Future[None] | None = None
        self._latest: tuple[str, list[str]] | None = None  # Every frame asks the same again.

    @property
    def is_being_read(self) -> bool:
        return bool(self._reading and not self._reading.done())

    def refresh(self) -> None:
        """Read the folder on a thread, if it has changed. Meanwhile the old paths answer."""
        if not self.is_being_read:
            self._reading = asyncio.ensure_future(self._read())

    def find(self, query: str) -> list[str]:
        if not self._latest or self._latest[0] != query:
            self._latest = query, best_matches(self._entries, query)
        return self._latest[1]

    async def _read(self) -> None:
        found: list[Entry] = []
        reading = asyncio.ensure_future(on_thread(self._gather, found))
        pause, is_first = _FIRST_REDRAW, not self._entries
        while is_first and not reading.done():  # What has been found so far is better than nothing.
            await asyncio.wait([reading], timeout=pause)
            self._show(found.copy())
            pause = _LATER_REDRAWS
        self._show(await reading)

    def _show(self, entries: list[Entry]) -> None:
        if entries is not self._entries:
            self._entries, self._latest = entries, None
        self._changed()

    def _gather(self, found: list[Entry]) -> list[Entry]:
        """Return every entry, those nearest the top first. `found` gets each as it comes."""
        if self._stamps and all(self._stamp(path) == stamp for path, stamp in self._stamps.items()):
            return self._entries
        self._stamps = {"": self._stamp("")}
        with contextlib.suppress(OSError):
            for path in filter(str.isprintable, islice(self._workspace.paths(), MOST_PATHS)):
                found.append(entry_for(path))
                if path.endswith(("/", ".gitignore")):
                    self._stamps[path] = self._stamp(path)
        return sorted(found, key=lambda entry: (entry[0].count("/", 0, -1), len(entry[2])))

    def _stamp(self, path: str) -> int:
        try:
            return os.stat(os.path.join(self._workspace.folder, path)).st_ctime_ns
        except OSError:
            return 0


def entry_for(path: str) -> Entry:
    lower = path.lower()
    return path, lower, lower.rstrip("/").rpartition("/")[2]


def best_matches(entries: list[Entry], query: str) -> list[str]:
    """Return the paths that hold the letters of `query` in order, the closest first."""
    best: dict[str, None] = {}
    for path in _closest_first(entries, query.lower().removeprefix("./")):
        best[path] = None
        if len(best) == _MOST_MATCHES:
            break
    return list(best)


def _closest_first(entries: list[Entry], query: str) -> Iterator[str]:
    """Yield the matching paths, best first, and some of them more than once.

    The slower tests run only if the caller reads that far.
    """
    found = [entry for entry in entries if query in entry[1]]
    yield from (path for path, lower, name in found if query in (lower, name))
    yield from (path for path, _, name in found if name.startswith(query))
    yield from (path for path, _, name in found if query in name)
    yield from (path for path, _, _ in found)
    # Each letter is taken at its first chance and never given back, so a miss costs one pass.
    spells = re.compile("".join(f"[^{c}]*+{c}" for c in map(re.escape, query))).match
    found = [entry for entry in entries if spells(entry[1])]
    yield from (path for path, _, name in found if spells(name))
    yield from (path for path, _, _ in found)


class FileList:
    """The files that could complete a mention. It opens on typing, not on a recall or a paste."""

    def __init__(self, tabs: Tabs, buffer: Buffer) -> None:
        self._tabs, self._buffer = tabs, buffer
        self._indexes: dict[Path, FileIndex] = {}
        self._is_open = False
        self._selected = 0
        buffer.on_text_insert += self._open
        buffer.on_text_changed += self._follow

    def close(self) -> None:
        self._is_open = False

    def rows(self, width: int) -> list[Row]:
        if paths := self._paths():
            return listing([Item(path) for path in paths], self._selected % len(paths), width)
        is_waiting = self._is_open and self._index.is_being_read
        return [paint("  Looking…", GREY)] if is_waiting else []

    def keys(self) -> KeyBindings:
        keys, is_shown = KeyBindings(), Condition(lambda: bool(self._paths()))
        for name, step in (("up", -1), ("c-p", -1), ("s-tab", -1), ("down", 1), ("c-n", 1)):

            def move(_: KeyPressEvent, step: int = step) -> None:
                self._selected += step

            keys.add(name, filter=is_shown)(move)

        # Enter sends a message that ends in a whole path.
        is_partial = Condition(lambda: self._choice() != self._query())
        keys.add("enter", filter=is_shown & is_partial)(self._accept)
        keys.add("tab", filter=is_shown)(self._accept)
        keys.add("escape", filter=is_shown, eager=escape_alone)(lambda _: self.close())
        return keys

    @property
    def _index(self) -> FileIndex:
        workspace = self._tabs.current.workspace
        if workspace.folder not in self._indexes:
            self._indexes[workspace.folder] = FileIndex(workspace, self._tabs.changed)
        return self._indexes[workspace.folder]

    def _mention(self) -> re.Match[str] | None:
        text, cursor = self._buffer.text, self._buffer.cursor_position
        if text.startswith("!") or self._buffer.complete_state:
            return None
        return _UNFINISHED.search(text, max(cursor - 202, 0), cursor)

    def _query(self) -> str | None:
        mention = self._mention() if self._is_open else None
        return (mention[1] or mention[2] or "") if mention else None

    def _paths(self) -> list[str]:
        query = self._query()
        return [] if query is None else self._index.find(query)

    def _choice(self) -> str:
        paths = self._paths()
        return paths[self._selected % len(paths)]

    def _open(self, _: Buffer) -> None:
        if not self._is_open and self._mention():
            self._is_open = True
            self._index.refresh()

    def _follow(self, _: Buffer) -> None:
        self._selected = 0
        self._is_open = self._query() is not None

    def _accept(self, _: KeyPressEvent) -> None:
        path, mention = self._choice(), self._mention()
        assert mention
        if path.endswith("/") and path != self._query():  # The list continues inside the folder.
            text = f'"{path}' if " " in path else path
        else:
            text = f'"{path}" ' if " " in path else f"{path} "
        self._buffer.delete_before_cursor(len(mention[0]) - 1)
        self._buffer.insert_text(text)
