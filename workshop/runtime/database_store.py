"""An agent's store in the journal's database, where every machine finds it."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workshop.errors import WorkshopError
from workshop.journal import Entry
from workshop.messages import Json
from workshop.runtime import store
from workshop.runtime.store_changes import digest
from workshop.text import decode

if TYPE_CHECKING:
    from workshop.journal.postgres.files import StoreRows
    from workshop.journal.postgres.journal import PostgresJournal

# This intent is committed together with its change, so it is in the log only if that was made.
PROOF_OF_CHANGE = {"landed": True}


class DatabaseStore:
    def __init__(self, journal: "PostgresJournal", key: str, run: str, limit: int) -> None:
        self._journal, self._key, self._run, self._limit = journal, key, run, limit

    def perform(self, args: Json, intent: Json | None = None, proof: Entry | None = None) -> Any:
        """Do one operation.

        If it makes a change, `proof` joins the run's log in the same commit.
        """
        action, path = args["action"], args["path"]
        with store.failing_as(action, path):
            if action != "glob":
                store.check_path(path)
            if action not in store.CHANGING_ACTIONS:
                with self._journal.reading_store(self._key) as rows:
                    return self._read(rows, args)
            is_made, proofs = intent == PROOF_OF_CHANGE, list[Entry]()
            if not is_made:
                with self._journal.changing_store(self._key, self._run, proofs) as rows:
                    is_made = self._change(rows, args)
                    proofs += [proof] if proof and is_made else []
            return is_made if action == "update" else None

    def copy_to(self, folder: Path) -> None:
        with self._journal.reading_store(self._key) as rows:
            for path in rows.paths(""):
                store.check_path(path)
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(rows.get(path) or b"")

    def _read(self, rows: "StoreRows", args: Json) -> Any:
        path = args["path"]
        match args["action"]:
            case "glob":
                return _glob(rows, path)
            case "exists":
                return rows.has_any([path]) or _is_folder(rows, path)
            case "read_for_update":
                return _versioned(rows, path)
        return store.lines_of(_text(rows, path), args, numbered=args["action"] == "read_numbered")

    def _change(self, rows: "StoreRows", args: Json) -> bool:
        path, action = args["path"], args["action"]
        if _is_folder(rows, path):
            raise WorkshopError(
                "Directory not empty" if action == "delete" else "it is a directory"
            )
        if action == "delete":
            rows.delete(path)
            return True
        if rows.has_any(_folders_above(path)):
            raise WorkshopError("Not a directory")
        if action == "update" and _versioned(rows, path)["version"] != args["version"]:
            return False
        if action == "str_replace":
            data = store.replace_once(_text(rows, path), args["old"], args["new"]).encode()
        else:
            data = ((rows.get(path) or b"") if action == "append" else b"") + args["text"].encode()
        store.check_size(len(data), self._limit)
        rows.put(path, data)
        return True


def _is_folder(rows: "StoreRows", path: str) -> bool:
    return bool(rows.paths(f"{path}/", limit=1))


def _folders_above(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def _text(rows: "StoreRows", path: str) -> str:
    if (data := rows.get(path)) is None:
        raise WorkshopError("it is a directory" if _is_folder(rows, path) else "file not found")
    return decode(data)[0]


def _versioned(rows: "StoreRows", path: str) -> Json:
    if not (rows.has_any([path]) or _is_folder(rows, path)):
        return {"version": "absent"}
    return {"text": (text := _text(rows, path)), "version": digest(text)}


def _glob(rows: "StoreRows", pattern: str) -> list[str]:
    parts = store.pattern_parts(pattern)
    paths = rows.paths(pattern.partition("*")[0].removesuffix("/"))
    if pattern.endswith("/"):
        paths = sorted({folder for path in paths for folder in _folders_above(path)})
    return [path for path in paths if _matches(parts, path.split("/"))]


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}  # how many of the names the parts so far can cover
    for part in parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            fits = (at for at in reached if at < len(names))
            reached = {at + 1 for at in fits if fnmatchcase(names[at], store.stars_only(part))}
    return len(names) in reached
