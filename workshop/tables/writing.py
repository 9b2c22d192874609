"""Turns rows, each with its result or its error, into CSV, TSV or JSON Lines."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from workshop.errors import WorkshopError
from workshop.tables.reading import JSON_LINES
from workshop.tables.table import Style, cell_text, column_key
from workshop.text import to_json

MOST_FIELDS = 100  # A result that would need more columns stays whole, as JSON.

_OURS = ("result", "error")
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?%?", re.ASCII)


class Format(Protocol):
    def make_room(self, result: Any) -> bool:
        """Add the columns that `result` needs. Return True if the header has changed."""

    def header(self) -> bytes: ...

    def line(self, cells: Mapping[str, Any], result: Any, error: str | None) -> bytes: ...


def format_for(path: Path, columns: Sequence[str], style: Style) -> Format:
    ending = path.suffix.lower()
    if ending in JSON_LINES:
        return _JsonLines()
    if ending == ".tsv":
        return _Delimited(columns, "\t", style.has_bom)
    if ending == ".csv":
        return _Delimited(columns, ";" if style.delimiter == ";" else ",", style.has_bom)
    raise WorkshopError(f"the output's name must end in .csv, .tsv or .jsonl, and {path} does not")


def _input_name(column: str) -> str:
    """Prefix a column that would clash with ours, as when a batch reads another's output."""
    return f"input.{column}" if re.fullmatch(r"(?i)(input\.)*(result|error)", column) else column


class _JsonLines:
    def make_room(self, result: Any) -> bool:
        return False

    def header(self) -> bytes:
        return b""

    def line(self, cells: Mapping[str, Any], result: Any, error: str | None) -> bytes:
        given = {_input_name(column): value for column, value in cells.items()}
        return f"{to_json(given | {'result': result, 'error': error})}\n".encode()


class _Delimited:
    def __init__(self, columns: Sequence[str], delimiter: str, has_bom: bool) -> None:
        self._columns, self._delimiter, self._has_bom = columns, delimiter, has_bom
        self._fields: dict[str, None] = {}  # of the results that are tables, as they were met
        self._has_whole_results = False

    def make_room(self, result: Any) -> bool:
        if result is None or self._is_spread(result):
            return False
        before = self.header()
        if result and isinstance(result, dict) and len(self._fields | result) <= MOST_FIELDS:
            self._fields |= dict.fromkeys(result)
        elif result or not isinstance(result, dict):
            self._has_whole_results = True
        return self.header() != before

    def header(self) -> bytes:
        given = [_input_name(column) for column in self._columns]
        taken = {column_key(name) for name in (*given, *_OURS)}
        fields = [f"result.{it}" if column_key(it) in taken else it for it in self._fields]
        last = ["result", "error"] if self._has_result_column else ["error"]
        bom = codecs.BOM_UTF8 if self._has_bom else b""
        return bom + self._encoded([*given, *fields, *last])

    def line(self, cells: Mapping[str, Any], result: Any, error: str | None) -> bytes:
        fields, whole = (result, None) if self._is_spread(result) else ({}, result)
        given, spread = map(cells.get, self._columns), map(fields.get, self._fields)
        last = [whole, error] if self._has_result_column else [error]
        return self._encoded([*given, *spread, *last])

    @property
    def _has_result_column(self) -> bool:
        return self._has_whole_results or not self._fields

    def _is_spread(self, result: Any) -> bool:
        return isinstance(result, dict) and result.keys() <= self._fields.keys()

    def _encoded(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter).writerow(map(_cell, values))
        return line.getvalue().encode(errors="replace")


def _cell(value: Any) -> str:
    """Write a value as a cell. An apostrophe keeps a spreadsheet from running it as a formula."""
    text = cell_text(value).replace("\0", "")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
