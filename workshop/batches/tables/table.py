"""A table that is being read: where its header is, and how its numbers are written."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from workshop.types.errors import WorkshopError
from workshop.util.text import one_line, to_json

MOST_ROW_CHARACTERS = 2**24
SAMPLE_LINES = 50  # The header is looked for in these.

Record = tuple[int, list[Any]]  # its line, and its cells up to the last that is filled

_LONGEST = 100
_DATE = re.compile(r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})(?:[ T](\d\d?):(\d\d)(?::\d\d)?)?")
_USUAL_MARKS = {",": ".", ";": ","}  # Excel separates with semicolons where 3,25 is a number.


class Row(Struct, frozen=True):
    place: str  # as an error cites it, such as rows.csv:12
    cells: dict[str, Any]


class Style(Struct):
    """How a spreadsheet saved a table, and so how it will open one. Reading the rows fills it."""

    delimiter: str = ","
    decimal_mark: str = "."
    wants_bom: bool | None = None  # With None, only output that is not ASCII gets one.
    number_formats: dict[str, str] = {}  # of a workbook's columns


class Table(Struct, frozen=True):
    name: str
    rows: Iterator[Row]
    style: Style = field(default_factory=Style)
    folder: Path | None = None  # Each row of a folder has the name of a file in it, as `file`.
    separator: str | None = None  # It is "" in a workbook, and None where nobody typed the cells.
    warnings: list[str] = []  # what was skipped, or may be misread
    guesses: list[str] = []  # a warning, if the encoding was guessed
    sheets: list[str] = []  # A workbook has these, and the one that is read comes first.


def cell_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value)


def column_key(name: str) -> str:
    """Fold a column's name, so that `First Name`, `first-name` and `first_name` are the same."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def count_named(cells: Sequence[object], wanted: Collection[str]) -> int:
    """Count the `wanted` columns that these cells would name as a header."""
    return len({column_key(cell_text(cell)) for cell in cells} & set(map(column_key, wanted)))


def find_header(records: Sequence[Record], wanted: Collection[str]) -> int:
    """Return the index of the first record that is as wide as the table, so no title is taken.

    A later one is taken only if the first names none of `wanted`, while the later one does, looks
    like a header and is set off from the lines above it, as it is beneath `Exported:,today`.
    """
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    width = min(widths, key=lambda width: (-widths[width], width), default=1)
    wide = [at for at, (_, cells) in enumerate(records) if _spans(cells, width)] or [0]
    named = [count_named(cells, wanted) for _, cells in records]
    first = wide[0]
    if named[first] and _is_like_header(records[first][1]):
        return first
    for at, (_, cells) in enumerate(records[: first + 1]):
        if named[at] and len(cells) > 1:  # It is the rows that are too wide.
            return at
    for at in wide[1:]:
        (line, cells), (line_above, above) = records[at], records[at - 1]
        is_set_off = line > line_above + 1 + sum(cell_text(cell).count("\n") for cell in above)
        follows_title = at == wide[1] and not _is_like_header(records[first][1])
        if named[at] and _is_like_header(cells) and (is_set_off or follows_title):
            return at
        if is_set_off:
            break
    return first


def _spans(cells: list[Any], width: int) -> bool:
    filled = sum(cell != "" for cell in cells)
    return len(cells) >= width and (filled >= width - 1 or filled > width / 2)


def _is_like_header(cells: list[Any]) -> bool:
    return all(any(map(str.isalpha, cell_text(cell))) for cell in cells)


def skipped_lines(name: str, records: Sequence[Record], header: int) -> list[str]:
    """Warn if a line above the header could have been a row."""
    line, cells = records[header]
    if all(len(above) < len(cells) for _, above in records[:header]):
        return []
    return [f"{name}:{line} was taken as the header, and the lines above it as a title"]


def column_names(place: str, header: Sequence[object]) -> list[str]:
    columns = [cell_text(cell) or f"column {at}" for at, cell in enumerate(header, 1)]
    seen = set[str]()
    for column in columns:
        if column_key(column) in seen:
            raise WorkshopError(f"{place}: two columns are '{one_line(column)}'; rename one")
        seen.add(column_key(column))
    return columns


def _form(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{other} '’])(?:\d{{2,3}}(?P=gap))*\d{{3}}"
    whole, exponent = rf"(?:{grouped}|\d+)", r"(?:[eE][-+]?\d{1,3})?"
    return re.compile(rf"(?P<whole>{whole})?(?P<part>[{mark}]\d+)?(?P<power>{exponent})")


_FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def readings(cell: str) -> dict[str, str]:
    """Return the number in plain digits, for each decimal mark with which the cell is one."""
    if len(cell) > _LONGEST:
        return {}
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    text = "".join(char for char in text if unicodedata.category(char) != "Sc").strip()
    is_percent, text = text.endswith("%"), text.removesuffix("%")
    is_negative, text = _without_sign(text.strip())
    found = {}
    for mark, form in _FORMS.items():
        if (match := form.fullmatch(text)) and (match["whole"] or match["part"]):
            whole, part = re.sub(r"\D", "", match["whole"] or "0"), (match["part"] or "")[1:]
            number = Decimal(f"{'-' * is_negative}{whole}.{part}{match['power']}")
            found[mark] = f"{number.scaleb(-2) if is_percent else number:f}"
    if is_percent and "." in text and "." in found:  # A workbook's percentages come this way.
        return {".": found["."]}
    return found


def unformatted(cell: str) -> str:
    """Leave out what a spreadsheet changes in a number, a date or a boolean when it saves one."""
    if date := _DATE.fullmatch(cell):
        *day, hour, minute = (int(part) for part in date.groups("0"))
        return to_json([sorted(part % 100 for part in day), hour, minute])
    if found := readings(cell):
        return str(Decimal(next(iter(found.values()))).normalize())
    return cell.lower() if cell.lower() in ("true", "false") else cell


def _without_sign(text: str) -> tuple[bool, str]:
    """Accountants write a negative number as (12) or 12-."""
    if negative := re.fullmatch(r"-(.*)|\((.*)\)|(.*)-", text):
        return True, "".join(negative.groups("")).strip()
    return False, text.removeprefix("+").strip()


def usual_mark(separator: str, records: Iterable[list[str]]) -> str:
    """Return the decimal mark that the spreadsheet which saved these records expects."""
    column = NumberColumn("", separator, is_whole=False)
    for cells in records if separator != "," else ():
        for cell in cells:
            column.note(cell)
    return column.mark or _USUAL_MARKS.get(separator, ".")


class NumberColumn:
    """Decides what 1,234 and 1.234 mean in one column, once it has noted all of its cells."""

    def __init__(self, name: str, separator: str, *, is_whole: bool) -> None:
        self._name, self._separator, self._is_whole = name, separator, is_whole
        self._marks = set[str]()  # Each is the only one with which some cell is a number.

    @property
    def mark(self) -> str | None:
        return next(iter(self._marks)) if len(self._marks) == 1 else None

    def note(self, cell: str) -> None:
        if not cell.isdecimal() and len(found := readings(cell)) == 1:
            self._marks.update(found)

    def plain(self, cell: str, place: str) -> str:
        """Return the cell's number in plain digits, or the cell itself if it is not a number."""
        found = {} if cell.isdecimal() else readings(cell)
        if len(set(found.values())) < 2:
            return next(iter(found.values()), cell)
        if mark := self.mark or self._mark_without_example(cell, found):
            return found[mark]
        small, large = sorted(found.values(), key=lambda number: abs(Decimal(number)))
        fix = "write the column's numbers with no separator of thousands, and"
        fix += " all" if self._marks else " one"
        raise WorkshopError(
            f"{place}: '{cell}' in the column '{self._name}' could be {large} or {small}; {fix} "
            f"of those that have three decimals with a fourth, as in {large} or {small}0"
        )

    def _mark_without_example(self, cell: str, found: dict[str, str]) -> str | None:
        # Programs also write decimal points between semicolons, so there 1.234 stays in doubt.
        if not self._marks and (self._separator == "," or (self._separator == ";" and "," in cell)):
            return _USUAL_MARKS[self._separator]
        whole = [mark for mark, number in found.items() if not Decimal(number) % 1]
        return whole[0] if self._is_whole and len(whole) == 1 else None
