"""Opens a table of any kind: CSV, TSV, JSON Lines, plain lines or a folder."""

import codecs
import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

from workshop.errors import WorkshopError
from workshop.tables import delimited
from workshop.tables.table import MOST_ROW_CHARACTERS, Row, Style, Table
from workshop.text import decoding, to_json, well_formed

JSON_LINES = (".jsonl", ".ndjson")
_DELIMITED = (".csv", ".tsv", ".tab")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@contextlib.contextmanager
def open_table(path: Path, wanted: Collection[str], *, has_columns: bool) -> Iterator[Table]:
    """Open a table in the format that its ending names, or else as CSV if it `has_columns`.

    `wanted` are the names of columns by which a header is told from a title above it.
    """
    name, ending = well_formed(str(path)), path.suffix.lower()
    if ending in _WORKBOOKS:
        raise WorkshopError(f"{name} is not text; save its sheet as CSV, and give that file")
    try:
        if path.is_dir():
            yield Table(name, _files(path), folder=path.resolve())
            return
        with path.open("rb") as file:
            start = file.peek(64)
            has_bom = start.startswith(_BOMS)
            is_json = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
            with decoding(file) as text:
                lines = _lines(name, text)
                if ending in (*JSON_LINES, ".json") or (is_json and not ending):
                    yield Table(name, _json_rows(name, lines))
                elif ending in _DELIMITED or has_columns:
                    delimiter, rows = delimited.read(name, lines, wanted)
                    yield Table(name, rows, Style(delimiter, has_bom))
                else:
                    yield Table(name, _plain_rows(name, lines))
    except OSError as error:
        raise WorkshopError(f"can't read {error.filename or name}: {error.strerror}") from None


def table_of(values: Iterable[object]) -> Table:
    """Make a table of a program's own rows, each a mapping or a text."""

    def rows() -> Iterator[Row]:
        for number, value in enumerate(values, 1):
            try:
                data = _mended(dict(value) if isinstance(value, Mapping) else value)
            except (TypeError, ValueError, RecursionError) as error:
                raise WorkshopError(f"row {number} must be JSON data: {error}") from None
            yield _row(f"row {number}", data)

    return Table("the table", rows())


def _lines(name: str, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS), ""), 1):
        if len(line) == MOST_ROW_CHARACTERS:
            raise WorkshopError(
                f"{name}:{number}: a line is limited to {MOST_ROW_CHARACTERS:,} characters"
            )
        if "\0" in line:
            raise WorkshopError(f"{name}:{number}: this is not text; save the table as UTF-8 CSV")
        yield line


def _plain_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _row(f"{name}:{number}", line.strip())


def _json_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                value = _mended(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise WorkshopError(
                    f"{name}:{number}: this line is not JSON ({getattr(error, 'msg', 'too large')})"
                    "; write one whole object on each line, as `jq -c '.[]'` does"
                ) from None
            yield _row(f"{name}:{number}", value)


def _mended(value: object) -> object:
    """Replace lone surrogates. NaN and infinity, which JSON lacks, become empty cells."""
    return json.loads(to_json(value), parse_constant=lambda name: None)


def _row(place: str, value: object) -> Row:
    if isinstance(value, str):
        return Row(place, {"text": value})
    if isinstance(value, dict):
        return Row(place, value)
    raise WorkshopError(
        f"{place}: a row is an object or a text; for a list of rows, put each on a line of its own"
    )


def _files(folder: Path) -> Iterator[Row]:
    """Yield a row for every file beneath the folder that is not hidden, in order of name."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in files if not name.startswith(".")):
            if os.path.isfile(path := os.path.join(parent, name)):
                yield Row(well_formed(path), {"file": well_formed(os.path.relpath(path, folder))})
