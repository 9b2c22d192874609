"""Decides what each row gives the agent, and keeps a copy of the rows on disk."""

import asyncio
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from workshop.agentfile import Agent
from workshop.agentfile.arguments import from_text
from workshop.batches.tables import NumberColumn, Row, Table, cell_text, column_key
from workshop.types.errors import Code, Remedy, WorkshopError, did_you_mean
from workshop.types.records import BatchState
from workshop.util.files import file_digest
from workshop.util.text import one_line

T = TypeVar("T")

PAGE_ROWS = 400
_PAGE_BYTES = 2**20

_USUAL_TEXT = "text"  # A column of this name is the message, unless --text names another.
_key_of = lru_cache(maxsize=4096)(column_key)

Cells = Mapping[str, object]  # by the keys of their columns


class Spool(Generic[T]):
    """A list in a temporary file, so that a long table takes little memory."""

    def __init__(self, folder: Path, kind: type[T]) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)  # Dropping the spool closes it too.
        self._decoder = msgspec.json.Decoder(kind)
        self._ends = [0]  # of each page
        self.count = 0

    def add(self, row: T) -> None:
        self._file.write(msgspec.json.encode(row) + b"\n")
        self.count += 1
        if self.count % PAGE_ROWS == 0 or self._file.tell() - self._ends[-1] > _PAGE_BYTES:
            self._ends.append(self._file.tell())

    def pages(self) -> Iterator[list[T]]:
        """Yield the rows a page at a time. Several readers may be under way at once."""
        self._file.flush()
        for start, end in zip(self._ends, [*self._ends[1:], self._file.tell()], strict=True):
            yield self._decoder.decode_lines(os.pread(self._file.fileno(), end - start, start))

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self.pages())

    async def numbered(self) -> AsyncIterator[tuple[int, T]]:
        """Yield each row after its position, and let other tasks run now and then."""
        for at, row in enumerate(self):
            yield at, row
            if at % PAGE_ROWS == 0:
                await asyncio.sleep(0)


class RowJob(Struct, frozen=True, array_like=True):
    row: Row
    args: dict[str, object]
    text: str
    path: str | None = None  # The row is this file of a folder.
    content: str | None = None  # that file's digest
    is_attached: bool = False  # Otherwise an arg has that path.


class Layout(Struct, frozen=True):
    """Which of a table's columns reach the agent, and how. Each is named by its key."""

    columns: frozenset[str]
    args: tuple[str, ...]
    text: str | None  # the column that --text names
    is_folder: bool
    has_input: bool  # The agent gets the message as its input file.

    def cells(self, row: Row) -> Cells:
        return {key: value for key, value in _cells_of(row).items() if key in self.columns}

    def message_column(self, cells: Cells) -> str | None:
        """Return the column that has the row's message, or the name of the file to attach."""
        if self.text:
            return self.text if self.text in cells else None
        key = next(iter(cells)) if len(cells) == 1 else _USUAL_TEXT
        return key if key in cells and key not in self.args else None

    def message(self, cells: Cells) -> str:
        return "" if (key := self.message_column(cells)) is None else cell_text(cells[key])


class JobMaker:
    def __init__(self, state: BatchState, agent: Agent, folder: Path | None) -> None:
        self.agent, self.folder, self.state = agent, folder, state
        self._args = {column_key(name): name for name in agent.args or {}}
        self.columns: dict[str, None] = {}  # in the order in which they were met
        # No agent may see the expected column.
        self._hidden = column_key(expected_column(state.expected)[0]) or None
        self._layout = self.layout(())
        self._numbers: dict[str, NumberColumn] = {}  # by the arg that each fills

    def layout(self, columns: Iterable[str]) -> Layout:
        return Layout(
            frozenset(map(column_key, columns)) - {self._hidden},
            tuple(sorted(self._args)),
            column_key(self.state.text) if self.state.text else None,
            is_folder=bool(self.folder),
            has_input=bool(self.agent.input),
        )

    def jobs(self, table: Table, scratch: Path) -> Iterator[RowJob]:
        """Yield a job for each row, then raise if the whole table does not fit the agent."""
        job, has_text = None, bool(self.folder)
        for row in self._with_numbers_noted(table, scratch):
            self.columns |= dict.fromkeys(row.cells)
            has_text = has_text or self._layout.message_column(self._given(row)) is not None
            content = file_digest(self.folder / row.cells["file"]) if self.folder else None
            yield (job := self.job(row, content))
        if not job:
            raise WorkshopError(f"{table.name} has no rows; a table's first line is its header")
        self._check(table.name, list(self.columns), has_text)

    def _with_numbers_noted(self, table: Table, scratch: Path) -> Iterator[Row]:
        """Yield the rows. The last cell of a column may show what 1,234 means in its first."""
        for name, arg in (self.agent.args or {}).items():
            if arg.type in ("integer", "number") and table.separator is not None:
                is_whole = arg.type == "integer"
                self._numbers[name] = NumberColumn(name, table.separator, is_whole=is_whole)
        if not self._numbers:
            yield from table.rows
            return
        rows = Spool(scratch, Row)
        for row in table.rows:
            rows.add(row)
            cells = _cells_of(row)
            for name, column in self._numbers.items():
                if isinstance(cell := cells.get(_key_of(name)), str):
                    column.note(cell)
        yield from rows

    def _given(self, row: Row) -> dict[str, object]:
        return {key: value for key, value in _cells_of(row).items() if key != self._hidden}

    def job(self, row: Row, content: str | None) -> RowJob:
        cells, path = self._given(row), None
        if self.folder:
            cells["file"] = path = str(self.folder / row.cells["file"])
        args = self.state.args | {
            name: self._as_arg(name, cells[key], row.place)
            for key, name in self._args.items()
            if cells.get(key) not in (None, "")
        }
        if path:
            return RowJob(row, args, "", path, content, is_attached="file" not in self._args)
        return RowJob(row, args, self._layout.message(cells))

    def _as_arg(self, name: str, value: object, place: str) -> object:
        if name in self._numbers and isinstance(value, str):
            plain = self._numbers[name].plain(value, place)
            # A row's run is reloaded when an arg's text changes, so 1.50 and 007 stay as they are.
            return value if from_text(value, "number") == from_text(plain, "number") else plain
        is_text = self.agent.args and self.agent.args[name].type == "string"
        return cell_text(value) if is_text else value

    def _check(self, table: str, columns: list[str], has_text: bool) -> None:
        agent, text = self.agent, self.state.text
        has = _listed(columns)
        check_expected(self.state.expected, table, columns)
        if text and column_key(text) == self._hidden:
            raise WorkshopError(f"'{text}' is the expected column, so it can't be the message")
        if text and (self.folder or not has_text):
            raise _no_column(text, table, columns)
        keys = set(map(column_key, columns)) - {self._hidden}
        if not has_text and keys.isdisjoint(self._args):
            takes = f", and its args are: {', '.join(agent.args)}" if agent.args else ""
            raise WorkshopError(
                f"no column of {table} would reach {agent.stem} ({has}{takes}); "
                "choose the column that is the message",
                remedy=Remedy(hint=" with --text COLUMN"),
                code=Code.BAD_ARGUMENTS,
            )
        given = keys | set(map(column_key, self.state.args))
        lacking = [
            name
            for name, arg in (agent.args or {}).items()
            if arg.is_required and column_key(name) not in given
        ]
        if lacking and not has_text:  # A message may fill an arg, or be taken apart.
            raise WorkshopError(
                f"{agent.stem} needs the arg '{lacking[0]}', and {table} has no such column "
                f"({has}); rename one, or give every row the same value",
                remedy=Remedy(hint=f" with --arg {lacking[0]}=VALUE"),
                code=Code.BAD_ARGUMENTS,
            )


def _cells_of(row: Row) -> dict[str, object]:
    return {_key_of(column): value for column, value in row.cells.items()}


def wanted_columns(state: BatchState, agent: Agent) -> list[str]:
    expected = expected_column(state.expected)[:1] if state.expected else ()
    return [state.text or _USUAL_TEXT, *(agent.args or {}), *expected]


def expected_column(expected: str | None) -> tuple[str, str]:
    """Split COLUMN=FIELD. With no field, it has the column's name."""
    column, _, field = (expected or "").partition("=")
    return column, field or column


def check_expected(expected: str | None, table: str, columns: list[str]) -> None:
    column, _ = expected_column(expected)
    if expected and column_key(column) not in map(column_key, columns):
        raise _no_column(column, table, columns)


def _no_column(column: str, table: str, columns: list[str]) -> WorkshopError:
    hint = did_you_mean(column, columns) or f"; {_listed(columns)}"
    return WorkshopError(f"{table} has no column '{one_line(column)}'{hint}")


def _listed(columns: list[str]) -> str:
    return f"it has: {one_line(', '.join(columns), 200)}"
