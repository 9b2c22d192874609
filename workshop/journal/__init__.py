"""Runs in SQLite: a row for each run, and its log of entries in one order."""

from workshop.journal.database import Journal, JournalError
from workshop.journal.lock import RunLock
from workshop.journal.records import FORMAT, Entry, RunRecord, Settings, to_json

__all__ = [
    "FORMAT",
    "Entry",
    "Journal",
    "JournalError",
    "RunLock",
    "RunRecord",
    "Settings",
    "to_json",
]
