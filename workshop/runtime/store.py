"""An agent's store: the rules for its text files, and every back end but the real folder."""

import abc
import asyncio
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

from workshop.journal import Entry
from workshop.runtime.file_history import Content, File, FileChange
from workshop.types.errors import Failure, WorkshopError
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.files import DRAFT, sha256
from workshop.util.secrets import Secrets, restored
from workshop.util.text import KEY_MARK, decode, is_unicode, one_line, size

if TYPE_CHECKING:
    from workshop.journal.postgres.journal import PostgresJournal

CHANGING_ACTIONS = ("write", "append", "str_replace", "delete", "update")
_MOST_PATH_BYTES, _MOST_NAME_BYTES = 1024, 255
_DEVICE = re.compile(r"(con|prn|aux|nul|com[1-9]|lpt[1-9])(\.|$)", re.I)

Prove = Callable[[FileChange], list[Entry]]


class Store(abc.ABC):
    """A folder exists while a file is in it, unless it is a real one."""

    def __init__(self, limit: int, secrets: Secrets | None = None) -> None:
        self.limit, self._secrets = limit, secrets or Secrets()

    # Where the files are

    def opened(self, *, to_change: bool) -> AbstractContextManager[Self]:
        """Use the files within this. While they are open to change, no other run changes them."""
        return contextlib.nullcontext(self)

    @abc.abstractmethod
    def get(self, path: str) -> Content: ...

    @abc.abstractmethod
    def put(self, path: str, content: Content, folders: int = 0) -> None:
        """Write a file, or delete it along with that many empty folders above it."""

    @abc.abstractmethod
    def paths(self, prefix: str) -> Iterable[str]: ...

    def length(self, path: str) -> int | None:
        return None if (content := self.get(path)) is None else len(content)

    def append(self, path: str, data: bytes) -> None:
        self.put(path, (self.get(path) or b"") + data)

    def encoding(self, path: str) -> str:
        """Name a file's encoding. Only a real folder can have files that a person has saved."""
        return "utf-8"

    def is_folder(self, path: str) -> bool:
        return any(self.paths(f"{path}/"))

    def delete_folder(self, path: str) -> None:
        raise WorkshopError("Directory not empty")

    def folders_to_make(self, path: str) -> int:
        if any(self.length(folder) is not None for folder in _folders_above(path)):
            raise WorkshopError("Not a directory")
        return 0

    def glob(self, pattern: str) -> list[str]:
        parts, paths = pattern_parts(pattern), self.paths(pattern.partition("*")[0].rstrip("/"))
        if pattern.endswith("/"):
            paths = {folder for path in paths for folder in _folders_above(path)}
        return sorted(path for path in paths if _matches(parts, path.split("/")))

    def has_made(self, args: Json) -> bool:
        """Say whether a killed process has already made this change."""
        return False

    def announce(self, change: FileChange) -> None:  # noqa: B027
        """Hear of the change that is about to be made."""

    # What a script does with them

    def perform(self, args: Json) -> Any:
        action, path = args["action"], args["path"]
        with _failing_as(action, path):
            if action != "glob":
                check_path(path)
            with self.opened(to_change=action in CHANGING_ACTIONS):
                if action not in CHANGING_ACTIONS:
                    found = _read(self, args)
                    text = found.get("text") if isinstance(found, dict) else found
                    if isinstance(text, str):
                        self._secrets.note_read(text)
                    return found
                is_made = self.has_made(args) or self._change(args)
                return is_made if action == "update" else None

    def _change(self, args: Json) -> bool:
        """Make a change. Return False for an update of a file that changed after its read."""
        action, path = args["action"], args["path"]
        if self.is_folder(path):
            if action != "delete":
                raise WorkshopError("it is a directory")
            self.delete_folder(path)
            return True
        if action == "append":
            data, length = args["text"].encode(), self.length(path)
            _check_can_append(data, self.encoding(path))
            self._secrets.check_copy(None, data)
            self._prepare(path, FileChange.appending(length, data))
            self.append(path, data)
            return True
        if action == "update" and _versioned(self, path)["version"] != args["version"]:
            return False
        is_too_large = (self.length(path) or 0) > self.limit
        old, hide = b"" if is_too_large else self.get(path), self._secrets.hide
        text: str | None = None if action == "delete" else args.get("text")
        if action == "str_replace":  # The script knows the file only with its keys masked.
            text = _replace_once(hide(_text(self, path)), args["old"], args["new"])
        if old and text and KEY_MARK in text:
            text = restored(self._secrets.keys, decode(old)[0], text)
        new = None if text is None else text.encode()
        self._check_size(len(new or b""))
        self._secrets.check_copy(old, new or b"")
        change = FileChange.between(old, new, hide)
        change.is_update = action == "update"
        change.removed = None if is_too_large else change.removed
        self._prepare(path, change)
        self.put(path, new)
        return True

    def _prepare(self, path: str, change: FileChange) -> None:
        self._check_size(change.at + change.length)
        change.folders = 0 if change.after is None else self.folders_to_make(path)
        self.announce(change)

    def _check_size(self, count: int) -> None:
        if count > self.limit:
            raise WorkshopError(f"the file would be over the limit of {size(self.limit)}")


class PrivateStore(Store):
    """Changes that are kept in memory, perhaps over another store, which they never reach."""

    def __init__(self, limit: int, beneath: Store | None = None) -> None:
        super().__init__(limit)
        self.own: dict[str, Content] = {}
        self._beneath = beneath

    def get(self, path: str) -> Content:
        if path in self.own or not self._beneath:
            return self.own.get(path)
        with self._beneath.opened(to_change=False) as files:
            return files.get(path)

    def put(self, path: str, content: Content, folders: int = 0) -> None:
        self.own[path] = content

    def paths(self, prefix: str) -> Iterable[str]:
        found = [path for path in self.own if path.startswith(prefix)]
        if self._beneath:
            with self._beneath.opened(to_change=False) as files:
                found += files.paths(prefix)
        return {path for path in found if self.own.get(path, b"") is not None}


def call_label(action: str, name: str) -> str:
    """Write a store call as the script wrote it."""
    return f"store.{action.removeprefix('read_for_')}('{name}')"


@contextlib.contextmanager
def _failing_as(action: str, name: str) -> Iterator[None]:
    """Turn what is wrong with an operation into a failure that the script can catch."""
    try:
        yield
    except WorkshopError as error:
        if type(error) is not WorkshopError:  # It is the journal's, not this operation's.
            raise
        raise Failure("lua", f"{call_label(action, one_line(name, 200))}: {error}") from None


def _check_can_append(data: bytes, encoding: str) -> None:
    if not encoding.startswith("utf-8") and (is_unicode(encoding) or not data.isascii()):
        raise WorkshopError(
            f"the file seems to be in {encoding}, and adding UTF-8 would garble it; save it as "
            "UTF-8, or use store.update, which converts it"
        )


def _check_characters(text: str) -> None:
    if not 1 <= len(text.encode("utf-8", "replace")) <= _MOST_PATH_BYTES:
        raise WorkshopError(f"it must be 1 to {_MOST_PATH_BYTES} bytes long")
    if re.search(r"[\x00-\x1f\x7f-\x9f\\]", text):
        raise WorkshopError("it has a control character or a backslash; separate folders with /")


def check_path(path: str) -> None:
    _check_characters(path)
    for segment in path.split("/"):
        if not segment or segment.endswith((".", " ")):
            raise WorkshopError(
                "a path is relative, and no part of it is empty or ends in a dot or a space"
            )
        if len(segment.encode("utf-8", "replace")) > _MOST_NAME_BYTES:
            raise WorkshopError(f"no part of a path may be over {_MOST_NAME_BYTES} bytes long")
        if _DEVICE.match(segment):
            raise WorkshopError(f"'{segment}' is the name of a device on Windows; pick another")
        if DRAFT.fullmatch(segment):
            raise WorkshopError(f"'{segment}' is a name for the store's own drafts; pick another")


def _folders_above(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def pattern_parts(pattern: str) -> list[str]:
    _check_characters(pattern)
    wanted = pattern.removesuffix("/").split("/")
    if any("**" in part and part != "**" for part in wanted):
        raise WorkshopError("** must be a whole part of the pattern, as in notes/**/*.md")
    return wanted


def stars_only(part: str) -> str:
    """Escape `?` and `[`, since `*` is the only wildcard in a store's pattern."""
    return re.sub(r"[\[?]", r"[\g<0>]", part)


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}  # how many of the names the parts so far can cover
    for part in parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            fits = (at for at in reached if at < len(names))
            reached = {at + 1 for at in fits if fnmatchcase(names[at], stars_only(part))}
    return len(names) in reached


def _read(files: Store, args: Json) -> Any:
    path = args["path"]
    match args["action"]:
        case "glob":
            return files.glob(path)
        case "exists":
            return files.length(path) is not None or files.is_folder(path)
        case "read_for_update":
            return _versioned(files, path)
    return _lines_of(_text(files, path), args, numbered=args["action"] == "read_numbered")


def _text(files: Store, path: str) -> str:
    if (data := files.get(path)) is None:
        raise WorkshopError("it is a directory" if files.is_folder(path) else "file not found")
    return decode(data)[0]


def _versioned(files: Store, path: str) -> Json:
    """Read a file with a digest of its text, by which an update detects a change.

    The text itself can't be compared, because Lua gets it with keys hidden.
    """
    if files.length(path) is None and not files.is_folder(path):
        return {"version": "absent"}
    return {"text": (text := _text(files, path)), "version": sha256(text)}


def _replace_once(text: str, old: str, new: str) -> str:
    if not old:
        raise WorkshopError("the text to replace is empty")
    if old not in text:
        raise WorkshopError(f"'{one_line(old, 40)}' was not found")
    if text.find(old) != text.rfind(old):
        count = max(text.count(old), 2)  # which misses those that overlap
        raise WorkshopError(
            f"'{one_line(old, 40)}' occurs {count} times; add context so it occurs once"
        )
    return text.replace(old, new)


def _lines_of(text: str, args: Json, *, numbered: bool) -> str:
    first, last = args.get("first"), args.get("last")
    if first is None and last is not None:
        raise WorkshopError("a last line needs a first line")
    if first is None and not numbered:
        return text
    first = 1 if first is None else first
    if first < 1:
        raise WorkshopError("lines are counted from 1")
    lines = re.split(r"\r?\n", text)
    if not lines[-1]:
        lines.pop()
    if first > len(lines):
        return ""
    last = len(lines) if last is None else min(last, len(lines))
    if last < first:
        raise WorkshopError("the last line is before the first")
    shown = lines[first - 1 : last]
    if numbered:
        shown = [f"{at:>{len(str(last))}}| {line}" for at, line in enumerate(shown, first)]
    return "\n".join(shown)


class DatabaseStore(Store):
    def __init__(
        self, journal: "PostgresJournal", key: str, run: str, limit: int, secrets: Secrets
    ) -> None:
        super().__init__(limit, secrets)
        self._journal, self._key, self._run = journal, key, run
        self._prove: Prove = lambda change: []
        self._proof: list[Entry] = []
        self._has_landed = False

    def recording(self, prove: Prove, intent: Json | None) -> "DatabaseStore":
        """Log the entries from `prove` in the next change's own commit.

        So an `intent` is in the log only if its change was made.
        """
        self._prove, self._has_landed = prove, bool(intent and intent.get("landed"))
        return self

    @contextlib.contextmanager
    def opened(self, *, to_change: bool) -> Iterator[Self]:
        journal, key = self._journal, self._key
        changing = journal.changing_store(key, self._run, self._proof)
        with changing if to_change else journal.reading_store(key) as self._rows:
            yield self

    def get(self, path: str) -> Content:
        return self._rows.get(path)

    def put(self, path: str, content: Content, folders: int = 0) -> None:
        if content is None:
            self._rows.delete(path)
        else:
            self._rows.put(path, content)

    def paths(self, prefix: str) -> Iterable[str]:
        return self._rows.paths(prefix)

    def is_folder(self, path: str) -> bool:
        return bool(self._rows.paths(f"{path}/", limit=1))

    def has_made(self, args: Json) -> bool:
        return self._has_landed

    def announce(self, change: FileChange) -> None:
        change.clock = self._rows.locked_at
        self._proof += self._prove(change)


class Drafts:
    """The files that a row has written whole. It reads its own text, whatever other rows write.

    Each change reaches the shared store too, so that nothing is left to do when the row ends.
    """

    def __init__(self, record: RunRecord, limit: int) -> None:
        self._record, self._limit = record, limit
        self._stores: dict[str, PrivateStore] = {}
        self._written: dict[File, bytes] = {}

    def holding(self, file: File) -> PrivateStore | None:
        return self._stores[file.store] if file in self._written else None

    def note(self, args: Json) -> None:
        """Take in a store request that has succeeded."""
        is_sharing = self._record.batch and not self._record.settings.baseline
        if not is_sharing or args["action"] not in CHANGING_ACTIONS:
            return
        file = File.in_store(args.get("store"), args["path"], self._record)
        if args["action"] == "write":
            self._stores.setdefault(file.store, PrivateStore(self._limit))
            self._written[file] = args["text"].encode()
        if draft := self.holding(file):
            draft.perform(args)

    def to_share(self, file: File, args: Json, shared: Store) -> Json:
        """Return the request that brings a change of the row's own file to the shared store."""
        if args["action"] in ("write", "delete"):
            return args
        if args["action"] == "append" and self._written[file]:
            with shared.opened(to_change=False) as files:
                if (files.get(file.path) or b"").startswith(self._written[file]):
                    return args  # Several rows have written the same heading, and share the rest.
        changed = PrivateStore(self._limit, self._stores[file.store])
        changed.perform(args)
        return args | {"action": "write", "text": (changed.get(file.path) or b"").decode()}


class UpdateTurns:
    """Runs in one process take turns at a `store.update`, so that none has to try again."""

    def __init__(self, locks: WeakValueDictionary[tuple[Path, str], asyncio.Lock]) -> None:
        self._locks = locks
        self._held: asyncio.Lock | None = None

    async def take_turn(self, store: Path, path: str) -> None:
        self.end_turn()
        lock = self._locks.setdefault((store, path), asyncio.Lock())
        await lock.acquire()
        self._held = lock

    def end_turn(self) -> None:
        if self._held:
            self._held.release()
        self._held = None
