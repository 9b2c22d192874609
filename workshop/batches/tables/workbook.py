"""Reads and writes Excel's workbooks. Its library is slow to load, so import this when needed."""

import contextlib
import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, BinaryIO
from xml.parsers import expat

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape

from workshop.batches.tables.table import (
    SAMPLE_LINES,
    Record,
    Row,
    Style,
    Table,
    cell_text,
    column_names,
    count_named,
    find_header,
    skipped_lines,
)
from workshop.types.errors import Remedy, WorkshopError, did_you_mean
from workshop.util.text import one_line, size, well_formed, with_lf

_MOST_UNPACKED = 2**30
_MOST_ROWS, _MOST_UNITS, _MOST_DIGITS = 2**20, 32_767, 15  # Excel's limits
_LONG_CELLS = "Long cells"
_CONTINUED = f" [continued on the sheet '{_LONG_CELLS}']"
_LITERALS = re.compile(r'"[^"]*"|\\.|_.|\[[^\]]*\]')  # in a number's format
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


@contextlib.contextmanager
def read(
    name: str, file: BinaryIO, wanted: Collection[str], sheet: str | None, *, may_ask: bool
) -> Iterator[Table]:
    with _explaining(name):
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MOST_UNPACKED:
            raise WorkshopError(f"{name} unpacks to over {size(_MOST_UNPACKED)}; split it")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    with contextlib.closing(book):
        sheets = [_Sheet(name, page, wanted) for page in book.worksheets]
        shown = [one for one in sheets if one.page.sheet_state == "visible" and one.header]
        chosen = _named(name, sheets, sheet) if sheet else _likeliest(name, shown, may_ask)
        others = [one.page.title for one in shown if one is not chosen]
        chosen.name = f"{name}[{chosen.page.title}]" if others else name
        style, notes = Style(), chosen.prepare()
        if others and not sheet:
            notes.append(f"only the sheet '{chosen.page.title}' of {name} is read")
        titles = [chosen.page.title, *others]
        rows = chosen.rows(style)
        yield Table(chosen.name, rows, style, separator="", warnings=notes, sheets=titles)


def _named(name: str, sheets: list["_Sheet"], title: str) -> "_Sheet":
    for sheet in sheets:
        if sheet.page.title.strip().casefold() == title.strip().casefold():
            return sheet
    titles = [sheet.page.title for sheet in sheets]
    hint = did_you_mean(title, titles) or f"; it has: {one_line(', '.join(titles), 200)}"
    raise WorkshopError(f"{name} has no sheet '{one_line(title)}'{hint}")


def _likeliest(name: str, sheets: list["_Sheet"], may_ask: bool) -> "_Sheet":
    """Return the one sheet that has most of the wanted columns."""
    if not sheets:
        raise WorkshopError(f"{name} has no rows; a table's first line is its header")
    most = max(sheet.named for sheet in sheets)
    best = [sheet for sheet in sheets if sheet.named == most]
    if best[1:] and not may_ask:
        titles = one_line(", ".join(sheet.page.title for sheet in best), 200)
        raise WorkshopError(
            f"{name} has several sheets ({titles}); choose one",
            remedy=Remedy(hint=" with --sheet NAME"),
        )
    return best[0]


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about what saving would lose.
            yield
    except WorkshopError:
        raise
    except Exception as error:  # The library lets through whatever its parsers raise.
        raise WorkshopError(
            f"{name} can't be read as a workbook ({one_line(str(error))}); in a spreadsheet, save "
            "it again as .xlsx with no password, or as CSV"
        ) from None


class _Sheet:
    def __init__(self, name: str, page: Any, wanted: Collection[str]) -> None:
        self.name, self.page, self._wanted = name, page, wanted
        self._merged: dict[int, list[tuple[int, int]]] = {}  # by top row: column and last row
        self._formats: dict[int, str] = {}  # of the numbers and dates in each column
        page.reset_dimensions()  # Some programs declare a size that would cut the sheet short.
        self._find_header()

    def _find_header(self) -> None:
        self._sample = list(islice(self._records(), SAMPLE_LINES))
        self._header_at = find_header(self._sample, self._wanted) if self._sample else 0
        self.header = self._sample[self._header_at][1] if self._sample else []
        self.named = count_named(self.header, self._wanted)

    def prepare(self) -> list[str]:
        """Find the merged cells, and any formula without a value. Return warnings.

        The library tells of neither when it streams a sheet.
        """
        cell, is_formula, is_text = "", False, False

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal cell, is_formula, is_text
            if (tag := tag.rpartition(":")[2]) == "c":
                cell, is_text = attributes.get("r", ""), attributes.get("t") == "str"
            elif tag == "f" and not is_text:  # Text may be empty.
                is_formula = bool(cell)
            elif tag == "v" and is_formula:
                parser.CharacterDataHandler = note_value
            elif tag == "mergeCell":
                left, top, _, bottom = range_boundaries(attributes["ref"])
                if left and top and bottom and bottom > top:
                    self._merged.setdefault(top, []).append((left - 1, bottom))

        def note_value(value: str) -> None:
            nonlocal is_formula
            is_formula, parser.CharacterDataHandler = False, None

        def end(tag: str) -> None:
            nonlocal cell
            if tag == "c" or tag.endswith(":c"):
                if is_formula:
                    raise WorkshopError(
                        f"{self.name}: the formula in {cell} has never been calculated; open the "
                        "file in a spreadsheet, and save it"
                    )
                cell = ""

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start, end
        with _explaining(self.name), self.page._get_source() as source:
            parser.ParseFile(source)
        self._find_header()
        return skipped_lines(self.name, self._sample, self._header_at) if self._sample else []

    def rows(self, style: Style) -> Iterator[Row]:
        records = islice(self._records(), self._header_at, None)
        line, header = next(records, (1, []))
        columns = column_names(f"{self.name}:{line}", header)
        self._formats.clear()
        for line, cells in records:
            columns += (f"column {at + 1}" for at in range(len(columns), len(cells)))
            cells += [""] * (len(columns) - len(cells))
            yield Row(f"{self.name}:{line}", dict(zip(columns, cells, strict=True)))
        style.number_formats = {columns[at]: form for at, form in self._formats.items()}

    def _records(self) -> Iterator[Record]:
        """Yield the rows that are not empty. A cell that is merged downwards is in each of them."""
        spanning: dict[int, tuple[Any, int]] = {}  # by column: the value and its last row
        for line, row in enumerate(self._library_rows(), 1):
            if line > _MOST_ROWS:
                raise WorkshopError(f"{self.name}: a sheet is limited to {_MOST_ROWS:,} rows")
            values = {at: self._value(at, cell) for at, cell in enumerate(row)}
            if not (filled := {at: value for at, value in values.items() if value != ""}):
                continue
            filled |= {at: value for at, (value, last) in spanning.items() if line <= last}
            for at, last in self._merged.get(line, ()):
                if at in filled:
                    spanning[at] = filled[at], last
            yield line, [filled.get(at, "") for at in range(max(filled) + 1)]

    def _library_rows(self) -> Iterator[Sequence[Any]]:
        rows = self.page.iter_rows()
        while True:
            with _explaining(self.name):
                if not (some := list(islice(rows, SAMPLE_LINES))):
                    return
            yield from some

    def _value(self, column: int, cell: Any) -> Any:
        """Return a cell as JSON data: a number as one, and a date as ISO text."""
        value = cell.value
        if value is None or isinstance(value, str):
            return with_lf(well_formed(unescape(value or ""))).strip()
        if isinstance(value, bool):
            return value
        if (form := cell.number_format) not in ("General", "@"):
            self._formats[column] = form
        if isinstance(value, int | float):
            return _number(value, _LITERALS.sub("", form), form)
        if isinstance(value, datetime.timedelta):
            minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        return str(value.date() if is_day and is_datetime(form.lower()) == "date" else value)


def _number(value: float, placeholders: str, form: str) -> int | float | str:
    """Keep a number whole, whatever is shown of it. A percentage or a padded code becomes text."""
    exact = Decimal(value if isinstance(value, int) else f"{value:.{_MOST_DIGITS}g}")
    if not exact.is_finite():
        return "#NUM!"
    if "%" in placeholders:
        return f"{exact.scaleb(2):f}%"
    if exact != exact.to_integral_value() or abs(exact) >= 2**63:
        return float(exact)
    pattern = re.sub(r'["\\]', "", form.partition(";")[0])
    if exact >= 0 and re.fullmatch(r"[^\d#?.,%_*\[]*0[-0 ()/]*0", pattern):  # as in 00000-0000
        digits = f"{exact:f}".zfill(places := pattern.count("0"))
        extra = len(digits) - places + 1
        fillers = iter([digits[:extra], *digits[extra:]])
        return re.sub("0", lambda _: next(fillers), pattern)
    return int(exact)


def write(file: BinaryIO, rows: Iterable[Sequence[Any]], formats: Sequence[str | None]) -> None:
    """Write one sheet, whose first columns have these number formats.

    What a cell can't hold continues in a second sheet.
    """
    book = openpyxl.Workbook(write_only=True)
    sheet, overflow = book.create_sheet("Results"), None
    sheet.freeze_panes = "A2"
    for at in range(len(formats)):  # A date would show as #### in the usual width.
        sheet.column_dimensions[get_column_letter(at + 1)].width = 20
    try:
        for line, values in enumerate(rows, 1):
            cells = []
            for at, value in enumerate(values):
                form = formats[at] if at < len(formats) and line > 1 else None
                if cell := _typed_cell(sheet, value, form):
                    cells.append(cell)
                    continue
                first, *rest = _parts(cell_text(value))
                cells.append(_text_cell(sheet, first + _CONTINUED * bool(rest)) if first else None)
                for part in rest:
                    overflow = overflow or book.create_sheet(_LONG_CELLS)
                    place = f"{get_column_letter(at + 1)}{line}"
                    overflow.append([place, _text_cell(overflow, part)])
            sheet.append(cells)
    finally:
        book.save(file)  # Only this removes the library's temporary files.


def _typed_cell(sheet: Any, value: Any, form: str | None) -> Any:
    """Make a cell of a number or a truth value, or of a date or a percentage that was read here."""
    if form and isinstance(value, str):
        with contextlib.suppress(ValueError):
            if "%" in form and re.fullmatch(r"-?[\d.]+%", value):
                value = float(value[:-1]) / 100
            elif is_datetime(form.lower()) and re.fullmatch(r"\d{4}-\d\d-\d\d[ \d:.]*", value):
                value = datetime.datetime.fromisoformat(value)
    is_exact = isinstance(value, int) and abs(value) < 10**_MOST_DIGITS
    if not (is_exact or isinstance(value, float | datetime.datetime)):
        return None
    cell = WriteOnlyCell(sheet, value)
    is_date = isinstance(value, datetime.datetime)
    if form and is_date == bool(is_datetime(form.lower())):
        cell.number_format = form
    return cell


def _text_cell(sheet: Any, text: str) -> Any:
    cell = WriteOnlyCell(sheet, _escaped(text))
    cell.data_type = "s"  # Otherwise =A1 would be a formula, and #N/A an error.
    return cell


def _escaped(text: str) -> str:
    return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _parts(text: str) -> list[str]:
    """Split a text into parts that fit a cell. Excel counts in UTF-16."""

    def excess(part: str) -> int:
        return len(_escaped(part).encode("utf-16-le")) // 2 - _MOST_UNITS

    if excess(text) <= 0:
        return [text]
    parts, start = [], 0
    while part := text[start : start + _MOST_UNITS - len(_CONTINUED)]:
        while excess(part + _CONTINUED) > 0:
            part = part[: len(part) * 3 // 4]
        parts.append(part)
        start += len(part)
    return parts
