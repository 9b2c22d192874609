"""The modules csv, text, markdown and date, held against Python's own and against their page."""

import csv
import io
import json
import random
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support.play import play

from workshop.agentfile.catalog import BUILTIN

PAGE = (Path(__file__).parents[2] / "docs/reference/modules.md").read_text()
PIECES = ["a", "word", "é", "語", "😀", " ", ",", ";", "\t", '"', "\n", "\r\n", "=", "# ", ". "]


@pytest.fixture
def each(lua):
    """Evaluates a Lua expression for each case, as `it`, in one run."""

    def evaluate(expression, cases):
        played = lua(
            "local csv, text, date = require 'csv', require 'text', require 'date'\n"
            f"local all = {{}} for at, it in ipairs(json.decode([=====[{json.dumps(cases)}]=====]))"
            f" do all[at] = {expression} end return json.encode(all)"
        )
        assert played.error is None
        return json.loads(played.result)

    return evaluate


def scrap(chance, most):
    return "".join(chance.choices(PIECES, k=chance.randint(0, most)))


def tables(seed):
    chance = random.Random(seed)
    for _ in range(200):
        width = chance.randint(1, 4)
        rows = [[scrap(chance, 4) for _ in range(width)] for _ in range(chance.randint(1, 5))]
        yield chance.choice(",;\t"), rows


def written(rows, separator, **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **options).writerows(rows)
    return file.getvalue()


def test_csv_reads_what_python_writes(each):
    cases = list(tables(1))
    found = each(
        "csv.decode(it[1], { separator = it[2], header = false, trim = false })",
        [(written(rows, separator), separator) for separator, rows in cases],
    )
    assert found == [[row for row in rows if any(row)] for _, rows in cases]


def test_python_reads_what_csv_writes(each):
    cases = list(tables(2))
    found = each("csv.encode(it[2], { separator = it[1], formulas = true })", cases)
    for text, (separator, rows) in zip(found, cases, strict=True):
        assert list(csv.reader(io.StringIO(text, newline=""), delimiter=separator)) == rows


def test_csv_finds_the_separator_and_writes_no_formula(each):
    cases = [(separator, [list("abcd")[: len(rows[0])], *rows]) for separator, rows in tables(3)]
    found = each("csv.decode(csv.encode(it[2], { separator = it[1] }))", cases)
    for records, (_, (names, *rows)) in zip(found, cases, strict=True):
        safe = [["'" * cell.lstrip().startswith("=") + cell for cell in row] for row in rows]
        assert records == [dict(zip(names, row, strict=True)) for row in safe if any(row)]


def test_chunks_are_bounded_and_lose_nothing(each):
    chance = random.Random(4)
    cases = [(scrap(chance, 80), chance.randint(4, 40)) for _ in range(300)]
    for chunks, (whole, size) in zip(each("text.chunks(it[1], it[2])", cases), cases, strict=True):
        before = ""
        for chunk in chunks:
            assert len(chunk["text"].encode()) <= size and not chunk["text"].endswith("\r")
            assert chunk is chunks[-1] or len(chunk["text"].encode()) >= min(size // 2, size - 3)
            assert chunk["first"] == before.count("\n") + 1
            before += chunk["text"]
            assert chunk["last"] == before[:-1].count("\n") + 1
        assert before == whole


def test_dates_agree_with_python(each):
    chance, format = random.Random(5), "%a %A %d %b %B %m %y %I %p %M %S %Y"
    times = [chance.randint(-30_000_000_000, 253_402_300_799) for _ in range(300)]
    shown = f"date.format(it, '{format}')"
    found = each(
        f"{{ {shown}, date.parse({shown}, '{format}'), date.parse(date.format(it)) }}", times
    )
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    assert found == [[(epoch + timedelta(seconds=it)).strftime(format), it, it] for it in times]


def test_a_heading_in_a_comment_starts_no_section(each):
    text = "# One\n<!-- a -->\nTwo\n---\n<!--\n# Old\n\n```\n-->\n## Three\n"
    [sections] = each("require('markdown').sections(it)", [text])
    assert [section["title"] for section in sections] == ["One", "Two", "Three"]


@pytest.mark.slow
def test_long_runs_of_one_character_are_no_trouble(lua):
    """A pattern that backtracks over these would not finish."""
    code = """
    local csv, text, markdown = require 'csv', require 'text', require 'markdown'
    for _, mark in ipairs{ ' ', '#', '`', '-', '"', '1' } do
      local run = mark:rep(200000)
      for _, source in ipairs{ run, run .. 'x', '# x' .. run .. 'x', '{{' .. run .. '}}' } do
        text.trim(source) text.chunks(source, 100000) markdown.sections(source)
        pcall(text.render, source, {}) pcall(csv.decode, source) csv.encode{ { source } }
      end
    end
    return 'done'
    """
    assert lua(code).result == "done"


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (r"""require('csv').decode('a,b\r\n1,"2\n3,4')""", "line 2: a quote opens here"),
        (r"""require('csv').decode('a,b\n"1"x,2')""", "line 2: text follows a closing quote"),
        (r"require('csv').decode('Sales\na;b\n1;2')", "skip = N"),
        (r"require('csv').decode('a,a\n1,2')", "two columns are named 'a'"),
        (r"require('csv').decode('a,b;c\n1,2;3')", "more than one separator"),
        (r"require('csv').decode('a\n\xE9')", "line 2: this is not UTF-8"),
        ("require('csv').decode('', { sep = ';' })", "has no option 'sep'"),
        ("require('csv').encode{ { a = {} } }", "row 1 has a table at 'a'"),
        ("require('text').trim(nil)", "must be a string, not nil"),
        ("require('date').format(1700000000000)", "milliseconds"),
        ("require('date').format(0, '%Q')", "no code '%Q'"),
        ("require('date').parse('1/2/24')", "give a format"),
    ],
)
def test_an_error_blames_the_caller(lua, call, complaint):
    error = lua(f"return {call}").error
    assert complaint in error and "agents/test.md:7" in error and ".lua" not in error


@pytest.mark.parametrize("name", [file.stem for file in sorted(BUILTIN.glob("lib/*.lua"))])
def test_the_types_and_the_page_name_what_the_vm_offers(lua, name):
    code = f"local all = {{}} for key in pairs(require '{name}') do all[#all + 1] = key end"
    offered = set(json.loads(lua(f"{code} return json.encode(all)").result))
    source = (BUILTIN / f"lib/{name}.lua").read_text()
    typed = re.findall(rf"((?:^---.*\n)+)function {name}\.(\w+)\((.*)\)", source, re.M)
    assert {call for _, call, _ in typed} == offered
    for notes, _, parameters in typed:
        assert re.findall(r"@param (\w+)", notes) == parameters.split(", ") and "@return" in notes
    assert set(re.findall(rf"`{name}\.(\w+)\(", PAGE)) == offered


@pytest.mark.parametrize("code", re.findall(r"(?ms)^```(?:lua|markdown)\n(.*?)^```$", PAGE))
def test_an_example_of_the_page(workshop, code):
    path = workshop.write("a.md", code) if code.startswith("---") else workshop.agent(code)
    assert play(path).result == re.search("--> (.*)", code)[1]
