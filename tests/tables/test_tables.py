"""Tables as spreadsheets save them, and as they will open ours."""

import csv
import io
from pathlib import Path

import pytest

from workshop.errors import WorkshopError
from workshop.tables import Style, column_key, format_for, open_table

CLEAN = 'id,text\n1,"café, au lait"\n2,"two\nlines"\n'
ROWS = [{"id": "1", "text": "café, au lait"}, {"id": "2", "text": "two\nlines"}]


def read(data, name="rows.csv"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with open_table(Path(name), ["text"], has_columns=False) as table:
        return [{column_key(key): it for key, it in row.cells.items()} for row in table.rows]


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        CLEAN.replace("\n", "\r\n"),
        'id;text\n1;café, au lait\n2;"two\nlines"',
        'sep=;\nid;text\n1;café, au lait\n2;"two\nlines"',
        'id\ttext\n1\tcafé, au lait\n2\t"two\nlines"',
        ' ID , Text ,,\n\n1, "café, au lait",,\n,,,\n2,"two\nlines"\n,\n',
        f"Drinks, 2024\nExported today,\n\n{CLEAN}",
        f"Text,\n{CLEAN}",
        f"```csv\n{CLEAN}```\n",
    ],
)
def test_each_way_of_saving_gives_the_same_rows(data):
    assert read(data) == ROWS


def test_one_column_keeps_its_commas():
    assert read("review\nslow, cold\nfine, thanks\n") == [
        {"review": "slow, cold"},
        {"review": "fine, thanks"},
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("rows.csv", 'id,text\n1,a\n2,"open\n3,c\n', "rows.csv:3: a cell that opens with a quote"),
        ("rows.csv", "text,Text\na,b\n", "rows.csv:1: two columns"),
        ("rows.csv", "PK\3\4\0\0", "not text"),
        ("rows.xlsx", "", "save its sheet as CSV"),
        ("rows.jsonl", '{"a": 1}\n\n{a}\n', "rows.jsonl:3: this line is not JSON"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(name, data, cause):
    with pytest.raises(WorkshopError, match=cause):
        read(data, name)


def test_no_cell_runs_as_a_formula():
    form = format_for(Path("out.csv"), ["=name", "result"], Style())
    form.make_room(result := {"@a": " +cmd", "b": -1.5})
    written = form.header() + form.line({"=name": "=1+1", "result": "-3"}, result, "-2+3")
    assert list(csv.reader(io.StringIO(written.decode()))) == [
        ["'=name", "input.result", "'@a", "b", "error"],
        ["'=1+1", "-3", "' +cmd", "-1.5", "'-2+3"],
    ]
