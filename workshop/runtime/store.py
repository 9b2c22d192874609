"""An agent's store: text files in a real folder, out of which no path leads."""

import contextlib
import errno
import fnmatch
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workshop import locks
from workshop.errors import Failure, WorkshopError
from workshop.files import DRAFT, read_limited
from workshop.journal import JournalError
from workshop.messages import Json
from workshop.paths import real_path
from workshop.runtime.store_changes import Changes, digest, length_of, missing_part
from workshop.text import decode, one_line, size

CHANGING_ACTIONS = ("write", "append", "str_replace", "delete", "update")

_MOST_PATH_BYTES, _MOST_NAME_BYTES = 1024, 255
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DEVICE = re.compile(r"(con|prn|aux|nul|com[1-9]|lpt[1-9])(\.|$)", re.I)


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


class Store:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder.resolve()
        self._limit = limit

    def perform(
        self,
        args: Json,
        intent: Json | None = None,
        intend: Callable[[Json], None] = lambda intent: None,
    ) -> Any:
        """Do one operation.

        A change is first described to `intend`. Given the last such `intent` after a crash, it is
        made only if it has not been.
        """
        with failing_as(args["action"], args["path"]):
            return self._perform(args, intent, intend)

    def _perform(self, args: Json, intent: Json | None, intend: Callable[[Json], None]) -> Any:
        action, name = args["action"], args["path"]
        try:
            if action == "glob":
                return self._glob(name)
            path = self._locate(name)
            if action == "exists":
                return path.exists()
            if action == "read_for_update":
                return self._versioned(path)
            if action not in CHANGING_ACTIONS:
                return lines_of(self._read(path), args, numbered=action == "read_numbered")
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locks.holding_folder(self._folder):  # Runs in other processes may share it.
                is_made = self._change(Changes(self._folder, intend), path, args, intent or {})
            return is_made if action == "update" else None
        except locks.StillLocked as error:
            raise JournalError.from_wait(error) from None
        except OSError as error:
            if error.errno in _DISK_FULL:  # no answer is recorded, so a resume tries again
                raise JournalError(
                    f"can't write {self._folder / name}: {error.strerror}. "
                    "Free some disk space, then `workshop resume`"
                ) from None
            raise WorkshopError(error.strerror or str(error)) from None

    def copy_to(self, folder: Path) -> None:
        if self._folder.is_dir():
            shutil.copytree(self._folder, folder, symlinks=True)

    def _locate(self, name: str) -> Path:
        check_path(name)
        path = self._folder / name
        if not real_path(path).is_relative_to(self._folder):
            raise WorkshopError("a link on this path leads out of the store")
        return path

    def _read(self, path: Path) -> str:
        if not path.is_file():
            raise WorkshopError("it is a directory" if path.is_dir() else "file not found")
        return decode(read_limited(path, self._limit))[0]

    def _versioned(self, path: Path) -> Json:
        """Read a file with a digest of its text, by which an update detects a change.

        The text itself can't be compared, because Lua gets it with keys hidden.
        """
        if not path.exists():
            return {"version": "absent"}
        text = self._read(path)
        return {"text": text, "version": digest(text)}

    def _change(self, changes: Changes, path: Path, args: Json, intent: Json) -> bool:
        """Make a change. Return False for an update of a file that has changed since it was read.

        Older runs have intents with no draft: a file's `size` before an append, and its digest
        `after` a replacement.
        """
        changes.finish_pending_append(self._locate)
        if changes.was_made(intent):
            return True
        match args["action"]:
            case "delete" if path.is_dir() and not path.is_symlink():
                path.rmdir()
            case "delete":
                if os.path.lexists(path):
                    changes.delete(path)
            case _ if path.is_dir():
                raise WorkshopError("it is a directory")
            case "append":
                data = args["text"].encode()
                if "size" in intent:
                    data = missing_part(path, intent["size"], data)
                    if not data and path.exists():
                        return True
                check_size(length_of(path) + len(data), self._limit)
                changes.append(path, data)
            case "str_replace":
                text = self._read(path)
                if "after" not in intent or intent["after"] != digest(text):
                    self._write(changes, path, replace_once(text, args["old"], args["new"]))
            case "update" if self._versioned(path)["version"] != args["version"]:
                return False
            case _:
                self._write(changes, path, args["text"])
        return True

    def _write(self, changes: Changes, path: Path, text: str) -> None:
        check_size(len(data := text.encode()), self._limit)
        changes.replace(path, data)

    def _glob(self, pattern: str) -> list[str]:
        reached = {""}  # the paths that the pattern so far matches, each with a leading slash
        for part in pattern_parts(pattern):
            if part == "**":
                reached = self._with_all_below(reached)
            else:
                reached = {f"{at}/{name}" for at in reached for name in self._names(at, part)}
        found = []
        for name in sorted(path[1:] for path in reached):
            with contextlib.suppress(WorkshopError):
                if os.path.isdir(self._locate(name)) == pattern.endswith("/"):
                    found.append(name)
        return found

    def _with_all_below(self, paths: set[str]) -> set[str]:
        found, level = set(paths), paths
        while level := {f"{at}/{name}" for at in level for name in self._names(at, "*")} - found:
            found |= level
        return found

    def _names(self, within: str, part: str) -> list[str]:
        """List the names in a folder that fit `part`. Only a star needs the folder to be read."""
        folder = f"{self._folder}{within}"
        if os.path.islink(folder) or part in ("", ".", ".."):
            return []
        if "*" not in part:
            return [part] if os.path.lexists(f"{folder}/{part}") else []
        try:
            return fnmatch.filter(os.listdir(folder), stars_only(part))
        except OSError:
            return []


def call_label(action: str, name: str) -> str:
    """Write a store call as the script wrote it."""
    return f"store.{action.removeprefix('read_for_')}('{name}')"


@contextlib.contextmanager
def failing_as(action: str, name: str) -> Iterator[None]:
    """Turn what is wrong with an operation into a failure that the script can catch."""
    try:
        yield
    except WorkshopError as error:
        if type(error) is not WorkshopError:  # It is the journal's, not this operation's.
            raise
        raise Failure("lua", f"{call_label(action, one_line(name, 200))}: {error}") from None


def check_size(count: int, limit: int) -> None:
    if count > limit:
        raise WorkshopError(f"the file would be over the limit of {size(limit)}")


def pattern_parts(pattern: str) -> list[str]:
    _check_characters(pattern)
    wanted = pattern.removesuffix("/").split("/")
    if any("**" in part and part != "**" for part in wanted):
        raise WorkshopError("** must be a whole part of the pattern, as in notes/**/*.md")
    return wanted


def stars_only(part: str) -> str:
    """Escape `?` and `[`, since `*` is the only wildcard in a store's pattern."""
    return re.sub(r"[\[?]", r"[\g<0>]", part)


def replace_once(text: str, old: str, new: str) -> str:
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


def lines_of(text: str, args: Json, *, numbered: bool) -> str:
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
