"""Reads CSV and TSV as spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from workshop.errors import WorkshopError
from workshop.tables.table import MOST_ROW_CHARACTERS, Row, column_key
from workshop.text import counted, one_line, with_lf

_DELIMITERS = ",;\t|"
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 50, 2**20  # The header is looked for in these.
_MOST_COLUMNS = 100_000


def read(name: str, lines: Iterator[str], wanted: Collection[str]) -> tuple[str, Iterator[Row]]:
    """Return the delimiter and the rows. The header is the line that names most of `wanted`."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    sample, choices = _sample(lines), _DELIMITERS
    if sample and (declared := re.fullmatch(r'(?i)sep=([^"\r\n])\s*', sample[0])):  # Excel's hint
        sample[0], choices = "\n", declared[1]
    elif name.lower().endswith((".tsv", ".tab")):
        choices = "\t,;"
    keys = set(map(column_key, wanted))
    found = {delimiter: _header(sample, delimiter, keys) for delimiter in choices}
    delimiter = max(found, key=lambda it: found[it][0])
    records = _records(name, chain(sample, lines), delimiter)
    return delimiter, _rows(name, islice(records, found[delimiter][1], None), delimiter)


def _sample(lines: Iterator[str]) -> list[str]:
    sample, room = [], _SAMPLE_CHARACTERS
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (room := room - len(line)) <= 0:
            break
    return sample


def _header(sample: list[str], delimiter: str, wanted: set[str]) -> tuple[tuple[int, ...], int]:
    """Return how well the delimiter fits, and how many records stand above the header."""
    starts = (line[:_SAMPLE_CHARACTERS] for line in sample)
    parsed = csv.reader(starts, delimiter=delimiter, skipinitialspace=True)
    records = [cells for cells in map(_trimmed, parsed) if cells]
    if not records:
        return (), 0
    named = [len(wanted.intersection(map(column_key, cells))) for cells in records]
    # A title has one cell. Of the rows that name as much, the first with several is the header.
    best = [at for at, count in enumerate(named) if count == max(named)]
    is_wide = sum(len(cells) > 1 for cells in records) > len(records) / 2
    at = next((at for at in best if is_wide and len(records[at]) > 1), best[0])
    if not named[at] and delimiter not in sample[0] and not _is_set_off(sample, delimiter):
        at = 0  # It is one column of text that has this character in it.
    too_wide = sum(len(cells) > len(records[at]) for cells in records[at:])
    return (named[at], len(records[at]), -too_wide), at


def _is_set_off(sample: list[str], delimiter: str) -> bool:
    """Whether an empty row is near the top, as there is beneath a title."""
    return any(not line.replace(delimiter, "").strip() for line in sample[:4])


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    is_fence = len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])  # as pasted from a chat
    return [] if is_fence else cells


def _records(name: str, lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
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


def _rows(name: str, records: Iterator[tuple[int, list[str]]], delimiter: str) -> Iterator[Row]:
    line, header = next(records, (1, []))
    columns = [cell or f"column {at}" for at, cell in enumerate(header, 1)]
    seen = set[str]()
    for column in columns:
        if column_key(column) in seen:
            raise WorkshopError(f"{name}:{line}: two columns are '{one_line(column)}'; rename one")
        seen.add(column_key(column))
    for line, cells in records:
        if len(cells) > len(columns):
            raise WorkshopError(
                f"{name}:{line}: this row has {len(cells)} cells, and the header has "
                f"{counted(len(columns), 'name')} ({one_line(', '.join(columns))}); name every "
                f"column, and put quotes around a cell that has {delimiter!r} in it"
            )
        cells += [""] * (len(columns) - len(cells))
        yield Row(f"{name}:{line}", dict(zip(columns, cells, strict=True)))
