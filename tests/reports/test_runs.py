import json
import re
import shlex
import time
from datetime import datetime
from pathlib import Path

import pexpect
import pytest
from rich.cells import cell_len
from support.copies import multiply
from support.play import play
from support.server import Say
from support.workshop import wait_for

from workshop.views.listing import table

pytestmark = pytest.mark.slow


def test_no_runs(workshop):
    assert json.loads(workshop("runs", "--json").out) == []
    done = workshop("runs")
    assert (done.code, done.out, done.err) == (0, "", "there are no runs yet\n")


def test_runs_are_listed_latest_first_and_searched(workshop):
    first = play("chat", "Herons wade", name="birds")
    second = play("chat", "Otters swim")
    runs = json.loads(workshop("runs", "--json").out)
    assert [(run["id"], run["name"]) for run in runs] == [(second.run, None), (first.run, "birds")]
    assert (runs[0]["agent"], runs[0]["status"], runs[0]["tokens"]) == ("chat", "completed", 15)
    assert datetime.fromisoformat(runs[0]["started"]).timestamp() == pytest.approx(
        second.events[0]["time"], abs=60
    )
    head, row = workshop("runs", "HERON", "wade").out.splitlines()
    assert head.split() == ["ID", "NAME", "AGENT", "STATUS", "AGE", "TOKENS", "TITLE"]
    assert re.fullmatch(rf"{first.run} +birds +chat +completed +\d+s +15 +Herons wade", row)
    assert "no run has" in workshop("runs", 'heron "otter* OR (').err


def test_a_search_finds_a_title_and_words_that_no_space_parts(workshop):
    workshop.agent("return 'done'", front="args:\n  topic: {type: string}")
    titled = play("test", args={"topic": "green tea"})
    unspaced = play("chat", "hi", "東京の天気はどうですか")
    for word, played in (("Tea", titled), ("天気", unspaced)):
        assert [run["id"] for run in json.loads(workshop("runs", word, "--json").out)] == [
            played.run
        ]


def test_a_terminal_gets_the_latest_runs_and_a_pipe_gets_all(workshop):
    multiply(workshop.journal(), play("chat", "COPY").run, 120)

    def on_screen(*flags):
        command, *words = (*workshop.command, "runs", *flags)
        return pexpect.spawn(command, words, encoding="utf-8").read().splitlines()

    _, *rows, note = on_screen()
    assert len(rows) == 100 and "copy99x" in rows[-1] and "--limit" in note
    assert len(on_screen("--limit", "110")) == 111
    assert len(workshop("runs").out.splitlines()) == 122
    text = workshop("runs", "--json").out
    assert len(runs := json.loads(text)) == 121 and text == json.dumps(runs, indent=2) + "\n"


def test_many_old_runs_are_forgotten_with_all_of_their_text(workshop):
    journal, old = workshop.journal(), play("chat", "a xylophonic COPY").run
    multiply(journal, old, 450)
    assert workshop("forget", old).code == 0
    play("chat", "keep the albatross", name="kept")
    assert workshop("forget", "--older-than", "55s").err == "forgot 450 runs\n"
    assert [run.name for run in journal.runs() + journal.runs("albatross")] == ["kept", "kept"]
    files = [path for path in workshop.home.rglob("*") if path.is_file()]
    assert not [path for path in files if b"xylophonic" in path.read_bytes()]


def test_the_table_fits_any_terminal(workshop):
    run = play("chat", "日本語の長い題 " * 20, name="a long name " * 9 + "\N{OTTER}").run
    runs = workshop.journal().runs()
    for width in range(12, 260):
        lines = list(table(runs, time.time(), width))
        assert max(map(cell_len, lines)) <= width
        assert lines[1].startswith(run)
    assert len(next(table(runs, time.time(), 80)).split()) == 7


def test_forget_leaves_no_text_in_any_file(workshop):
    play("chat", "keep the albatross", name="kept")
    workshop.agent(
        "store.write('note.md', args) return models.infer(args .. (' pad'):rep(5000))",
        front="store: run",
    )
    play("test", "my xylophonic secret", name="private")

    def holders():
        files = (path for path in workshop.home.rglob("*") if path.is_file())
        return {path.name for path in files if b"xylophonic" in path.read_bytes()}

    reader = workshop.journal()  # with another connection open, SQLite keeps its log
    assert len(reader.runs()) == 2
    assert holders() >= {"note.md", "runs.db"}
    assert workshop("forget", "private").code == 0
    assert holders() == set()
    assert [run.name for run in reader.runs()] == ["kept"]
    assert [run.name for run in reader.runs("albatross")] == ["kept"]


def test_a_live_run_can_be_shown_but_not_forgotten(workshop, server):
    server.script(Say("So", hang=True))
    workshop.start("run", "chat", "hello", "-n", "going")
    wait_for(lambda: server.hanging)
    done = workshop("forget", "going")
    assert done.code == 2
    assert "going is live" in done.err
    assert "still running" in workshop("show", "going").out


@pytest.mark.parametrize("command", ["show", "export", "forget"])
def test_a_mistyped_run(workshop, command):
    play("chat", "hello", name="birds")
    done = workshop(command, "brids")
    assert (done.code, done.out) == (2, "")
    assert "did you mean 'birds'" in done.err


def test_the_manuals_commands(workshop):
    manual = (Path(__file__).parents[2] / "docs/guides/reading-runs.md").read_text()
    lines = "".join(re.findall(r"```sh\n(.*?)```", manual, re.S)).splitlines()
    assert len(lines) > 5
    for line in lines:
        done = workshop(*shlex.split(line, comments=True)[1:])
        assert done.code == 0, (line, done.err)
    assert (workshop.project / "herons.html").read_text().startswith("<!doctype html>")
