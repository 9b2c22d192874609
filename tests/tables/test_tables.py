"""Tables as spreadsheets save them, and as they will open ours."""

import csv
import io
from pathlib import Path

import pytest

from workshop.batches.tables import Line, NumberColumn, Style, column_key, format_for, open_table
from workshop.types.errors import WorkshopError

CLEAN = 'id,text\n1,"café, au lait"\n2,"two\nlines"\n'
ROWS = [{"id": "1", "text": "café, au lait"}, {"id": "2", "text": "two\nlines"}]


def read(data, name="rows.csv", **options):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with open_table(Path(name), ["text"], has_columns=False, **options) as table:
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
        f"Report:,Drinks\nBy:,Sales\n\n{CLEAN}",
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
        ("rows.csv", "\x7fELF\0\0", "not text"),
        ("rows.xls", "", "save it as .xlsx or CSV"),
        ("rows.xlsx", "PK\3\4\0\0", "can't be read as a workbook"),
        ("rows.csv", "id,text\n1,a,b\n2,c,d\n", "rows.csv:2: this row has 3 cells"),
        ("rows.jsonl", '{"a": 1}\n\n{a}\n', "rows.jsonl:3: this line is not JSON"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(name, data, cause):
    with pytest.raises(WorkshopError, match=cause):
        read(data, name)


@pytest.mark.parametrize("gap", ["", "\n"])
@pytest.mark.parametrize("title", ["", "Feedback\n", "Feedback,,\n,,\n"])
def test_a_cell_that_names_a_column_is_no_header(title, gap):
    channels = ["Mail", "Phone", "Text", "Mail", "Text"]
    lines = [f"{at},{channel},fine\n{gap}" for at, channel in enumerate(channels)]
    rows = read("".join([title, "ID,Channel,Comment\n", *lines]))
    assert [row["channel"] for row in rows] == channels


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "这个产品很好用"),
        ("cp932", "配送が遅かったです"),
        ("cp1251", "Доставка была медленной"),
        ("cp1252", "It’s naïve, for 5 €"),
        ("cp1252", "Hélène"),
        ("cp1252", "Nuñez"),
        ("cp1252", "Genève"),
        ("cp1250", "Jiří Dvořák"),
    ],
)
@pytest.mark.parametrize("before", [0, 3000])
def test_a_legacy_encoding_is_read_and_named(encoding, text, before):
    path = Path("rows.csv")
    path.write_bytes(
        "".join(["id;text\n", f"1;{'a' * 400}\n" * before, f"2;{text}"]).encode(encoding)
    )
    with open_table(path, ["text"], has_columns=False) as table:
        assert list(table.rows)[-1].cells["text"] == text
    (warning,) = table.guesses
    assert "was guessed" in warning and text[:8] in warning


def test_a_named_encoding_is_used_or_refused_at_its_line():
    data = "text\nok\nvoilà\n".encode("mac_roman")
    assert read(data, encoding="mac_roman")[1] == {"text": "voilà"}
    with pytest.raises(WorkshopError, match=r"rows\.csv:3: this is not utf-8"):
        read(data, encoding="utf-8")


def test_a_txt_is_a_table_only_as_excel_saves_one():
    assert read("ID\tNote\r\n1\tné\r\n".encode("utf-16"), "a.txt") == [{"id": "1", "note": "né"}]
    assert read("id\ttext\n1\ta, b\n", "a.txt") == [{"id": "1", "text": "a, b"}]
    assert read("one\ttwo\nthree\n", "a.txt") == [{"text": "one\ttwo"}, {"text": "three"}]
    assert read("one\ntwo\n".encode("utf-16"), "a.txt") == [{"text": "one"}, {"text": "two"}]


def numbers(separator, cells, is_whole=False):
    column = NumberColumn("price", separator, is_whole=is_whole)
    for cell in cells:
        column.note(cell)
    return [float(column.plain(cell, "rows.csv:2")) for cell in cells]


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (";", ["3,25", "1.234", "1,234"], [3.25, 1234, 1.234]),
        (";", ["1.234", "1,234", "0.5"], [1.234, 1234, 0.5]),
        (";", ["1,234"], [1.234]),
        (",", ["1,234", "1.234"], [1234, 1.234]),
        (",", ["1,234", "3,25"], [1.234, 3.25]),
        ("\t", ["1,234.50", "12,34,567", "1'234.5"], [1234.5, 1234567, 1234.5]),
        ("\t", ["1\u202f234,5 €", "0,125", "1,5E+03"], [1234.5, 0.125, 1500]),
        ("", ["-$5", "(12.50)", "7-", "\u22123", "12.345%"], [-5, -12.5, -7, -3, 0.12345]),
    ],
)
def test_a_number_is_read_by_its_column_and_the_separator(separator, cells, values):
    assert numbers(separator, cells) == values


@pytest.mark.parametrize(
    ("separator", "cells"), [(";", ["1.234"]), ("\t", ["1,234"]), (",", ["1,234", "3,25", "0.5"])]
)
def test_a_number_in_doubt_is_refused(separator, cells):
    with pytest.raises(WorkshopError, match=r"rows\.csv:2: '1.234' .* could be 1234 or 1\.234; "):
        numbers(separator, cells)


def test_a_whole_number_has_no_decimals():
    assert numbers(";", ["1.234"], is_whole=True) == [1234]


def written(line, style):
    form = format_for(Path("out.csv"), list(line.cells), style)
    form.make_room(line)
    form.write(file := io.BytesIO(), [line])
    return file.getvalue().decode()


def test_no_cell_runs_as_a_formula():
    line = Line({"=name": "=1+1", "result": "-3"}, {"@a": " +cmd", "b": -1.5}, "-2+3")
    assert list(csv.reader(io.StringIO(written(line, Style())))) == [
        ["'=name", "input.result", "'@a", "b", "error"],
        ["'=1+1", "-3", "' +cmd", "-1.5", "'-2+3"],
    ]


@pytest.mark.parametrize(
    ("data", "result", "expected"),
    [
        (b"text\na", "b", "text,result,error\r\na,b,\r\n"),
        (b"text\na", "“b”", "\ufefftext,result,error\r\na,“b”,\r\n"),
        (b"text\ncaf\xe9", "b", "\ufefftext,result,error\r\ncafé,b,\r\n"),
        ("text\ncafé".encode(), "“b”", "text,result,error\r\ncafé,“b”,\r\n"),
        (b"ID;text\n1;a", 1.5, '"ID";text;result;error\r\n1;a;1,5;\r\n'),
        (b"n;text\n0.5;a", 1.5, "n;text;result;error\r\n0.5;a;1.5;\r\n"),
    ],
)
def test_the_output_opens_in_the_spreadsheet_that_saved_the_input(data, result, expected):
    Path("rows.csv").write_bytes(data)
    with open_table(Path("rows.csv"), ["text"], has_columns=False) as table:
        (row,) = table.rows
    assert written(Line(row.cells, result, None), table.style) == expected
