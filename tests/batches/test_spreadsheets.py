"""A batch whose table comes from a spreadsheet, or whose output goes to one."""

import openpyxl
import pytest
from support.server import Fail, Say
from support.workshop import wait_for

import workshop as package

PRICED = "args:\n  price: {type: number}"


def batch(workshop, rows="rows.csv", output="out.csv", **flags):
    return package.batch("test", rows, output=output, folder=workshop.project, **flags)


@pytest.mark.slow
def test_a_killed_batch_with_a_workbook_resumes(workshop, server):
    workshop.agent("return models.infer(args)")
    book, path = openpyxl.Workbook(), workshop.project / "out.xlsx"
    for row in [["Drinks"], [], ["id", "text"], [1, "tea"], [2, "slow"], [3, "café"]]:
        book.active.append(row)
    book.save(workshop.project / "rows.xlsx")
    command = ("batch", "test", "rows.xlsx", "-o", "out.xlsx")

    def written():
        return list(openpyxl.load_workbook(path).active.values) if path.exists() else []

    server.respond = lambda asked: Say(f"={asked.last}", hang=asked.last == "slow")
    process = workshop.start(*command)
    wait_for(lambda: len(written()) == 3)
    process.kill()
    process.wait()
    server.respond = lambda asked: "late"
    assert workshop(*command).code == 0
    assert written() == [
        ("id", "text", "result", "error"),
        (1, "tea", "=tea", None),
        (2, "slow", "late", None),
        (3, "café", "=café", None),
    ]
    assert sorted(asked.last for asked in server.requests) == ["café", "slow", "slow", "tea"]


def test_numbers_are_decided_before_any_round(workshop, server, output):
    workshop.agent("models.infer('hi') return argv.price", front=PRICED)
    workshop.write("rows.csv", "item\tprice\ntea\t3\ncake\t1.234\n")
    done = workshop("batch", "test", "rows.csv", "-o", "out.csv")
    assert done.code == 2 and "rows.csv:3: '1.234'" in done.err and not server.requests
    workshop.write("rows.csv", "item\tprice\ncake\t1.234\ntea\t3,25\n")
    assert batch(workshop).status == "completed"
    assert (output("price"), output("result")) == (["1.234", "3,25"], ["1234", "3.25"])


def test_a_guessed_encoding_is_named_and_can_be_overridden(workshop, table, output):
    table().write_bytes("id,text\n1,Доставка была медленной\n".encode("cp1251"))
    (warning,) = batch(workshop).warnings
    assert warning.startswith("rows.csv is not UTF-8, so cp1251 was guessed")
    assert output("result") == ["echo: Доставка была медленной"]
    table().write_bytes("id,text\n1,voilà\n".encode("cp850"))
    assert not batch(workshop, encoding="IBM850").warnings
    assert output("result") == ["echo: voilà"]
    workshop.write("notes/a.txt", "").write_bytes("Доставка была медленной".encode("cp1251"))
    (warning,) = batch(workshop, "notes", "notes.csv").warnings
    assert warning.startswith("a.txt is not UTF-8, so cp1251 was guessed")


def test_a_reply_that_meets_a_limit_fails_its_row_unless_the_agent_set_it(
    workshop, server, table, output
):
    table("long", "short")
    server.respond = lambda asked: Say("half", finish="length" if asked.last == "long" else None)
    for _ in range(2):
        assert batch(workshop, retry_failed=True).counts.failed == 1
        assert output("result") == ["half", "half"] and len(server.requests) == 2
        assert "cut off at its output limit" in output("error")[0] and not output("error")[1]
    summary = workshop("batch", "test", "rows.csv", "-o", "out.csv").err
    assert "what to change" in summary and "--retry-failed" not in summary
    workshop.agent("models.infer('first') return 'done'")
    assert batch(workshop, reload=True).status == "completed"
    workshop.agent("return models.infer(args, { max_tokens = 5 })")
    assert batch(workshop, reload=True).status == "completed" and output("error") == ["", ""]


def test_a_row_of_totals_is_named(workshop):
    workshop.agent("return tostring(argv.price)", front=PRICED)
    (workshop.project / "rows.csv").write_text("item,price\ntea,3\nTotal,3\ncake,4\n")
    result = batch(workshop)
    assert result.counts.completed == 3
    assert [warning.split(",")[0] for warning in result.warnings] == [
        "rows.csv:3 starts with 'Total'"
    ]


def test_one_stray_byte_does_not_make_utf8_another_encoding(workshop):
    saved = "item,price\ncafé crème,3\n".encode() + b"th\xe9,2\n"
    (workshop.project / "rows.csv").write_bytes(saved)
    workshop.agent("return tools.call('read', { path = 'rows.csv' })", front=PRICED)
    assert "café crème,3\nth\ufffd,2" in workshop("run", "test", "--arg", "price=1").out
    assert (
        "rows.csv:3: this is not utf-8" in workshop("batch", "test", "rows.csv", "-o", "o.csv").err
    )


def test_a_row_that_is_resumed_on_its_own_reaches_the_output(workshop, server, table, output):
    table("tea")
    server.script(Fail(400), "green")
    failed = batch(workshop)
    (row,) = workshop.journal().runs(batch=failed.id)
    assert workshop("resume", row.id).code == 0
    assert (
        output("result") == ["green"] and workshop.journal().find(failed.id).status == "completed"
    )


def test_a_result_that_is_a_number_has_the_tables_decimal_mark(workshop):
    workshop.agent("return #args / 4")
    workshop.write("rows.csv", "id;text\n1;three\n")
    batch(workshop)
    assert "1;three;1,25;" in (workshop.project / "out.csv").read_text()
