"""A table that is being read."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from workshop.text import to_json

MOST_ROW_CHARACTERS = 2**24


class Row(Struct, frozen=True):
    place: str  # as an error cites it, such as rows.csv:12
    cells: dict[str, Any]


class Style(Struct, frozen=True):
    """How a spreadsheet saved a table, and so how it will open one."""

    delimiter: str = ","
    has_bom: bool = False


class Table(Struct, frozen=True):
    name: str
    rows: Iterator[Row]
    style: Style = Style()
    folder: Path | None = None  # Each row of a folder has the name of a file in it, as `file`.


def cell_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value)


def column_key(name: str) -> str:
    """Fold a column's name, so that `First Name`, `first-name` and `first_name` are the same."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())
