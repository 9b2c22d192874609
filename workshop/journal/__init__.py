"""Runs in SQLite: a row for each run, and its log of entries in one order."""

from workshop.journal.database import Journal, JournalError
from workshop.journal.entries import FORMAT, FROM_LUA, Entry, Mark
from workshop.journal.lock import RunLock

__all__ = ["FORMAT", "FROM_LUA", "Entry", "Journal", "JournalError", "Mark", "RunLock"]
