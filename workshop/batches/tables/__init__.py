"""Rows read from and written to files, one at a time. Nothing here knows of agents or runs."""

from workshop.batches.tables.reading import open_table
from workshop.batches.tables.table import (
    NumberColumn,
    Row,
    Style,
    Table,
    cell_text,
    column_key,
    unformatted,
)
from workshop.batches.tables.writing import Format, Line, format_for

__all__ = [
    "Format",
    "Line",
    "NumberColumn",
    "Row",
    "Style",
    "Table",
    "cell_text",
    "column_key",
    "format_for",
    "open_table",
    "unformatted",
]
