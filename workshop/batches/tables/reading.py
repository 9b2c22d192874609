"""Opens a table of any kind: a workbook, CSV, TSV, JSON Lines, plain lines or a folder."""

import codecs
import contextlib
import csv
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from workshop.batches.tables import table
from workshop.batches.tables.table import (
    MOST_ROW_CHARACTERS,
    SAMPLE_LINES,
    Record,
    Row,
    Style,
    Table,
    column_names,
    count_named,
    find_header,
    skipped_lines,
)
from workshop.types.errors import Remedy, WorkshopError
from workshop.util.text import (
    blocks_of,
    counted,
    encoding_of,
    is_unicode,
    one_line,
    to_json,
    well_formed,
    with_lf,
)

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS = 2**20
_MOST_COLUMNS = 100_000

JSON_LINES = (".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm")
_DELIMITED = (".csv", ".tsv", ".tab")
_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".parquet")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_TOTAL = re.compile(r"(?i)(grand |sub-? ?)?(totals?|sum|summe|gesamt|totale|totaal|合计|合計):?")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def _delimited_table(
    name: str, lines: Iterator[str], wanted: Collection[str], style: Style
) -> Table:
    """Read with the delimiter whose header names most of `wanted`, or else is the widest."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    sample, choices = _sample_of(lines), _DELIMITERS
    if sample and (declared := re.fullmatch(r'(?i)sep=([^"\r\n])\s*', sample[0])):  # Excel's hint
        sample[0], choices = "\n", declared[1]
    elif name.lower().endswith((".tsv", ".tab", ".txt")):
        choices = "\t,;|"
    best = max((_Reading(sample, choice, wanted) for choice in choices), key=_Reading.fit)
    delimiter, header = best.delimiter, best.header
    style.delimiter = delimiter
    style.decimal_mark = table.usual_mark(delimiter, (cells for _, cells in best.records))
    records = islice(_records(name, chain(sample, lines), delimiter), header, None)
    warnings = skipped_lines(name, best.records, header) if header else []
    rows = _rows(name, records, delimiter)
    return Table(name, rows, style, separator=delimiter, warnings=warnings)


def _is_tabbed(sample: list[str], wanted: Collection[str], *, is_utf16: bool) -> bool:
    """Tell a table with tabs from plain lines. Excel's "Unicode Text" is such a one, in UTF-16."""
    reading = _Reading(sample, "\t", wanted)
    named, width, _ = reading.fit()
    return sum([bool(named), width > 1, is_utf16]) >= 2


def _sample_of(lines: Iterator[str]) -> list[str]:
    sample, room = [], _SAMPLE_CHARACTERS
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        if (room := room - len(line)) <= 0:
            break
    return sample


class _Reading:
    """The start of a table, as it would be with one delimiter."""

    def __init__(self, sample: list[str], delimiter: str, wanted: Collection[str]) -> None:
        self.delimiter, self._wanted = delimiter, wanted
        self.records: list[Record] = []
        starts = (line[:_SAMPLE_CHARACTERS] for line in sample)
        reader, line = csv.reader(starts, delimiter=delimiter, skipinitialspace=True), 1
        widths = []  # with the empty cells at the end
        with contextlib.suppress(csv.Error):  # It is reported when the rows are read.
            for record in reader:
                if cells := _trimmed(record):
                    self.records.append((line, cells))
                    widths.append(len(record))
                line = reader.line_num + 1
        self.header = find_header(self.records, wanted) if self.records else 0
        if self.header and widths[0] == 1 and self._is_prose(widths):
            self.header = 0

    def fit(self) -> tuple[int, int, int]:
        header, *rows = [cells for _, cells in self.records[self.header :]] or [[]]
        too_wide = sum(len(cells) > len(header) for cells in rows)
        return count_named(header, self._wanted), len(header), -too_wide

    def _is_prose(self, widths: list[int]) -> bool:
        """Say whether this is one column of text, which only happens to have the delimiter."""
        (line, header), below = self.records[self.header], widths[self.header + 1 :]
        if len(header) == 1:
            return False
        if sum(width > 1 for width in below) <= len(below) / 2:
            return True
        is_set_off = line > self.records[self.header - 1][0] + 1
        is_regular = len(below) > 1 and set(below) == {len(header)} and len(header) > 2
        return not (is_set_off or is_regular or count_named(header, self._wanted))


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    is_fence = len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])  # as pasted from a chat
    return [] if is_fence else cells


def _records(name: str, lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    """Yield each record that is not empty, with the line on which it starts."""
    line, length = 1, 0

    def limited() -> Iterator[str]:
        nonlocal length
        for text in lines:
            if (length := length + len(text)) > MOST_ROW_CHARACTERS:
                raise WorkshopError(
                    f"{name}:{line}: a row is limited to {MOST_ROW_CHARACTERS:,} characters; "
                    "look for a cell that opens with a quote and does not end with one"
                )
            yield text

    reader = csv.reader(limited(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            if len(record) > _MOST_COLUMNS:
                raise WorkshopError(f"{name}:{line}: a row is limited to {_MOST_COLUMNS:,} cells")
            if cells := _trimmed(record):
                yield line, list(map(with_lf, cells))
            line, length = reader.line_num + 1, 0
    except csv.Error as error:
        raise WorkshopError(
            f"{name}:{line}: a cell that opens with a quote does not end with one ({error}); "
            'put the whole cell in quotes, and write each quote inside it as ""'
        ) from None


def _rows(name: str, records: Iterator[Record], delimiter: str) -> Iterator[Row]:
    line, header = next(records, (1, []))
    columns = column_names(f"{name}:{line}", header)
    for line, cells in records:
        if len(cells) > len(columns):
            raise WorkshopError(
                f"{name}:{line}: this row has {len(cells)} cells, and the header has "
                f"{counted(len(columns), 'name')} ({one_line(', '.join(columns))}); name every "
                f"column, and put quotes around a cell that has {delimiter!r} in it"
            )
        cells += [""] * (len(columns) - len(cells))
        yield Row(f"{name}:{line}", dict(zip(columns, cells, strict=True)))


@contextlib.contextmanager
def open_table(
    path: Path | Iterable[object],
    wanted: Collection[str],
    *,
    has_columns: bool,
    encoding: str | None = None,
    sheet: str | None = None,
    may_ask: bool = False,
) -> Iterator[Table]:
    """Open a table in the format that its ending names, or else as CSV if it `has_columns`.

    `wanted` are the names of columns that tell which delimiter or sheet is meant. If the caller
    `may_ask` which sheet to read, it gets the first of those that fit equally well. In place of a
    path, a program may give its own rows, each a mapping or a text.
    """
    if not isinstance(path, Path):
        yield Table("the table", _given_rows(path))
        return
    name, ending = well_formed(str(path)), path.suffix.lower()
    if ending in _UNREADABLE:
        raise WorkshopError(f"{name} can't be read; save it as .xlsx or CSV, and give that file")
    try:
        if path.is_dir():
            yield Table(name, _files(path), folder=path.resolve())
            return
        with _seekable(path) as file:
            if _start_of(file).startswith(b"PK\3\4") or ending in WORKBOOKS:
                from workshop.batches.tables import workbook

                with workbook.read(name, file, wanted, sheet, may_ask=may_ask) as table:
                    yield _noting_totals(table)
            elif sheet:
                raise WorkshopError(f"{name} is not a workbook, so it has no sheet '{sheet}'")
            else:
                yield _text_table(name, ending, file, wanted, has_columns, encoding)
    except OSError as error:
        raise WorkshopError(f"can't read {error.filename or name}: {error.strerror}") from None


def _noting_totals(table: Table) -> Table:
    """Warn of the first row that looks like a total. It could be data, so it is not left out."""

    def rows() -> Iterator[Row]:
        for row in table.rows:
            yield row
            label = next((cell for cell in row.cells.values() if cell not in ("", None)), "")
            if len(row.cells) > 1 and _TOTAL.fullmatch(str(label)):
                table.warnings.append(
                    f"{row.place} starts with '{label}', and is run like any other row; delete it "
                    "from the table if it only sums the rest"
                )
                break
        yield from table.rows

    return replace(table, rows=rows())


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _start_of(file: BinaryIO) -> bytes:
    start = file.read(64)
    file.seek(0)
    return start


def _text_table(
    name: str,
    ending: str,
    file: BinaryIO,
    wanted: Collection[str],
    has_columns: bool,
    given: str | None,
) -> Table:
    start = _start_of(file)
    if b"\0" in start and not (given or start.startswith(_BOMS)):
        raise _not_text(f"{name}:1")
    encoding = given or encoding_of(blocks_of(file))
    file.seek(0)
    style, guesses = Style(wants_bom=start.startswith(_BOMS) or None), list[str]()
    text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    lines = _lines(name, text, style, None if given or is_unicode(encoding) else guesses)
    sample = _sample_of(lines)
    lines, is_json = chain(sample, lines), "".join(sample).lstrip().startswith("{")
    if ending in (*JSON_LINES, ".json") or (is_json and not ending):
        return Table(name, _json_rows(name, lines), style, guesses=guesses)
    is_table = ending in _DELIMITED or has_columns
    if is_table or _is_tabbed(sample, wanted, is_utf16=encoding == "utf-16"):
        table = _delimited_table(name, lines, wanted, style)
        return _noting_totals(replace(table, guesses=guesses))
    return Table(name, _plain_rows(name, lines), style, guesses=guesses)


def _given_rows(values: Iterable[object]) -> Iterator[Row]:
    for number, value in enumerate(values, 1):
        try:
            data = _as_json_data(dict(value) if isinstance(value, Mapping) else value)
        except (TypeError, ValueError, RecursionError) as error:
            raise WorkshopError(f"row {number} must be JSON data: {error}") from None
        yield _row(f"row {number}", data)


def _lines(
    name: str, file: io.TextIOWrapper, style: Style, guesses: list[str] | None
) -> Iterator[str]:
    """Yield the lines. If the encoding is a guess, add to `guesses` what it makes of the text."""
    number, is_ascii = 0, True
    try:
        for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS), ""), 1):
            if len(line) == MOST_ROW_CHARACTERS:
                raise WorkshopError(
                    f"{name}:{number}: a line is limited to {MOST_ROW_CHARACTERS:,} characters"
                )
            if "\0" in line:
                raise _not_text(f"{name}:{number}")
            if not line.isascii() and _STRAY_BYTE.search(line):
                raise UnicodeError
            if is_ascii and not (is_ascii := line.isascii()):
                if style.wants_bom is None and file.encoding.startswith("utf-8"):
                    style.wants_bom = False  # Whatever wrote this reads UTF-8 without a mark.
                if guesses is not None:
                    guesses.append(_guess(name, number, line, file.encoding))
            yield line.removeprefix("\ufeff")  # Files that were joined have one each.
    except UnicodeError:
        encoding = file.encoding.removesuffix("-sig")
        raise WorkshopError(
            f"{name}:{max(number, 1)}: this is not {encoding}; save the table as UTF-8, or "
            "name its encoding",
            remedy=Remedy(hint=" with --encoding"),
        ) from None


def _guess(name: str, number: int, line: str, encoding: str) -> str:
    first = next(at for at, char in enumerate(line) if not char.isascii())
    example = one_line(line[max(first - 15, 0) :], 40)
    return (
        f"{name} is not UTF-8, so {encoding} was guessed, in which line {number} has '{example}'; "
        "if that is wrong, name the encoding"
    )


def _not_text(place: str) -> WorkshopError:
    return WorkshopError(
        f"{place}: this is not text, since it has a NUL byte; save the table as UTF-8 CSV, or name "
        "its encoding",
        remedy=Remedy(hint=" with --encoding"),
    )


def _plain_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _row(f"{name}:{number}", line.strip())


def _json_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                value = _as_json_data(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise WorkshopError(
                    f"{name}:{number}: this line is not JSON ({getattr(error, 'msg', 'too large')})"
                    "; write one whole object on each line, as `jq -c '.[]'` does"
                ) from None
            yield _row(f"{name}:{number}", value)


def _as_json_data(value: object) -> object:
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
