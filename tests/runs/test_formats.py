"""Runs as each format stored them. These files are never made again: every version opens them."""

import shutil
from pathlib import Path

import pytest

from workshop.journal import FORMAT

FORMATS = Path(__file__).with_name("formats")
pytestmark = pytest.mark.parametrize("number", range(1, FORMAT + 1))


@pytest.fixture(autouse=True)
def stored(workshop, number):
    path = workshop.journal().path
    path.parent.mkdir()
    shutil.copy(FORMATS / f"{number}.db", path)


def test_a_chat_is_found_shown_and_resumed(workshop, server):
    assert "talk" in workshop("runs", "two").out
    assert "echo: two" in workshop("show", "talk", "--prompts").out + workshop("show", "talk").out
    assert workshop("resume", "talk", "three").out == "echo: three\n"
    assert len(server.requests[0].messages) == 5 and server.requests[0].messages[0]["images"]


def test_a_killed_run_goes_on(workshop, server):
    assert workshop("resume", "job").out == "42; echo: a, echo: b; shell; echo: last\n"
    assert [request.last for request in server.requests] == ["last"]


def test_an_export_replays(workshop, number):
    for agent in ([], ["--agent", "chat"]):
        assert workshop("replay", FORMATS / f"{number}.jsonl", *agent).code == 0
