"""Scores and comparisons on the panel's pages."""

import threading

import pytest
from support.controls import press

from workshop import batch, run

expect = pytest.importorskip("playwright.sync_api").expect


def follow(page, name):
    page.get_by_role("main").get_by_role("link", name=name, exact=True).click()


def test_from_a_scored_table_to_a_comparison_of_an_edit(page, panel, workshop, server):
    server.respond = lambda request: request.last.upper()
    agent = workshop.agent("return models.infer(args)")
    page.goto(f"{panel.url}#/table/test")
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a table")
    chooser.value.set_files(workshop.write("rows.csv", "review,label\na,a\nb,b\nc,x\n"))
    page.get_by_label("Expected").select_option("label")
    press(page, "Start the batch")
    expect(page.locator(".figures")).to_contain_text("2 of 3 pass (66%)")
    expect(page.locator("tbody .status")).to_have_text(["pass", "pass", "wrong"])
    page.get_by_role("button", name="Wrong").click()
    expect(page.locator("tbody a")).to_have_text(["c"])

    may_reply = threading.Event()
    server.respond = lambda request: may_reply.wait(60) and request.last.upper()
    follow(page, "test")
    edited = agent.read_text().replace("(args)", "(({ a = 'a', b = '<b>b', c = 'x' })[args])")
    page.get_by_label("Source").fill(edited)
    follow(page, "Compare")
    press(page, "Compare")
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "1")
    may_reply.set()
    report = page.locator(".comparison")
    expect(report).to_contain_text("1 fixed and 1 broken")
    expect(report.locator("h2")).to_have_text(["Broken (1)", "Fixed (1)", "Cost"])
    expect(report.locator("article .sides .typed")).to_have_text(["B", "<B>B", "C", "X"])
    expect(report.get_by_text("rows.csv:3", exact=True)).to_be_visible()
    assert len(server.requests) == 5
    with page.expect_download() as download:
        follow(page, "Download")
    assert "1 fixed and 1 broken" in download.value.path().read_text()
    report.get_by_role("link", name="Open the run").last.click()
    expect(page.locator(".result")).to_contain_text("X")


def test_a_completed_batch_takes_an_edit_to_a_file_that_its_rows_read(page, panel, workshop):
    workshop.write("rubric.md", "old")
    workshop.agent("return tools.call('read', { path = 'rubric.md' }) .. ' ' .. args")
    done = batch("test", workshop.write("rows.csv", "text\na\n"), output="out.csv")
    workshop.write("rubric.md", "new")
    page.goto(f"{panel.url}#/batch/{done.id}")
    press(page, "Reload the rows")
    expect(page.locator("tbody")).to_contain_text("new a")


def test_a_comparison_that_stopped_goes_on_from_its_page(page, panel, workshop, server):
    workshop.agent("return models.infer(args)")
    workshop.agent("return { pass = args:find('!') ~= nil, reason = 'by its tone' }", "judge")
    done = batch("test", list("abcdefghij"), output="out.csv", judge="judge")
    workshop.agent("return models.infer(args .. '!')")
    page.goto(f"{panel.url}#/batch/{done.id}")
    expect(page.locator("tbody td > small")).to_have_text(["by its tone"] * 10)
    expect(page.locator("tbody tr")).to_have_count(10)
    follow(page, "Compare")
    page.get_by_label("Expected").fill("label")
    press(page, "Compare")
    expect(page.get_by_role("alert")).to_contain_text("has no column 'label'")
    page.get_by_label("Expected").fill("")
    page.get_by_label("Budget").fill("1")
    press(page, "Compare")
    expect(page.locator(".standing .fault")).to_contain_text("budget")
    follow(page, "Compare again")
    page.get_by_label("Budget").fill("")
    press(page, "Compare")
    expect(page.locator(".comparison")).to_contain_text("10 fixed and 0 broken")
    assert len(server.requests) == 20


def test_a_judge_is_named_and_a_report_outlives_its_baseline(panel, workshop):
    judge = workshop.agent("return { pass = true }")
    single = run("test")
    assert [each["id"] for each in panel.get("baselines?agent=test")["baselines"]] == [single.id]
    refused = panel.http.post("comparisons", json={"baseline": single.id, "judge": str(judge)})
    assert refused.json()["code"] == "no_such_agent"
    compared = workshop("compare", single.id, "--json").events[0]["id"]
    workshop("forget", single.id)
    shown = panel.get(f"batches/{compared}") | panel.get(f"comparisons/{compared}")
    assert (shown["baseline"], "No result has changed." in shown["html"]) == (None, True)
