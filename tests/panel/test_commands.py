"""Slash commands in the page."""

import pytest
from support.controls import press, say
from support.server import Say

expect = pytest.importorskip("playwright.sync_api").expect


def test_commands_are_completed_asked_about_and_lead_to_other_runs(page, panel, server, workshop):
    workshop.configure('[permissions]\nallow = ["write"]')
    server.script(Say(calls=[("write", {"path": "a.txt", "content": "new"})]), "Written.")
    page.goto(f"{panel.url}#/run/{panel.run('coder', text='one')}")
    expect(page.get_by_text("Written.")).to_be_visible()
    box, dialog = page.get_by_label("Message"), page.get_by_role("dialog")
    box.fill("/")
    expect(page.get_by_label("Commands")).to_contain_text("/plan")
    box.fill("/he")
    box.press("Tab")
    box.press("Enter")
    expect(dialog).to_contain_text("Take back the last message")
    press(page, "Close")
    say(page, "/diff")
    expect(dialog).to_contain_text("+new")
    press(page, "Close")
    say(page, "/fork")
    expect(dialog).to_contain_text("The end")
    press(page, "1. one")
    press(page, "Yes, restore 1 file")
    expect(box).to_have_value("one")
    assert not (workshop.project / "a.txt").exists()
    say(page, "/tmp is full")
    expect(page.get_by_text("echo: /tmp is full")).to_be_visible()
    say(page, "/reload")
    expect(page.locator(".notice", has_text="Reloaded")).to_be_visible()
    say(page, "/new")
    expect(page.get_by_text("echo: /tmp is full")).to_have_count(0)
    say(page, "two")
    expect(page.get_by_text("echo: two")).to_be_visible()
    assert len(server.requests) == 4


def test_the_head_names_the_mode_and_a_search_its_questions(page, panel, server):
    server.script(Say(calls=[("explore", {"questions": ["Where is main?"]})]), "Here.", "Found.")
    page.goto(f"{panel.url}#/run/{panel.run('coder', text='one')}")
    expect(page.get_by_text("Found.")).to_be_visible()
    expect(page.locator("summary", has_text="explore").first).to_contain_text("Where is main?")
    say(page, "/plan")
    expect(page.get_by_text("plan · ask")).to_be_visible()
    page.reload()
    expect(page.get_by_text("plan · ask")).to_be_visible()
