"""`workshop docs`, from a clone and from a wheel, and the skill that leans on it."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from support.play import play
from support.server import Say
from support.terminal import Terminal

ROOT = Path(__file__).parents[2]


def test_every_page_and_example_is_listed_with_what_it_is(workshop):
    rows = dict(line.split(maxsplit=1) for line in workshop("docs").out.splitlines())
    pages = {path.stem for path in ROOT.glob("docs/**/*.md")}
    assert set(rows) == pages | {f"agents/{path.stem}" for path in ROOT.glob("agents/*.md")}
    assert rows["tutorial"] == "Tutorial" and "game master" in rows["agents/dice"]


@pytest.mark.parametrize(
    ("typed", "file"),
    [
        ("language", "docs/reference/language.md"),
        ("./docs/Resume.MD ", "docs/guides/resume.md"),
        ("../guides/resume.md", "docs/guides/resume.md"),
        ("../builtin/chat.md", "builtin/chat.md"),
    ],
)
def test_a_pipe_gets_the_file_even_with_broken_settings(workshop, typed, file):
    workshop.configure("not toml")
    assert workshop("docs", typed).out == (ROOT / file).read_text()


def test_a_section_holds_those_under_it_and_no_heading_in_code_ends_it(workshop):
    text = workshop("docs", "language.md#running").out
    assert text.startswith("## Running\n") and "### Square" in text and "## Lua" not in text
    assert "### The loop" in workshop("docs", "language#Models").out


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("tutoral", "tutorial"),
        ("../../pyproject.toml", "`workshop docs` lists them"),
        ("language#nothing", "the-store"),
    ],
)
def test_a_wrong_name_gets_advice(workshop, typed, advice):
    done = workshop("docs", typed)
    assert (done.code, done.out) == (2, "") and advice in done.err


def test_a_terminal_gets_the_page_drawn_to_its_width(workshop):
    with Terminal("docs", "authoring#checking", columns=60, lines=80) as terminal:
        assert terminal.finish() == 0
    assert terminal.lines[0] == "Checking" and terminal.cell("Checking").bold
    assert "`" not in terminal.text and "|---|" not in terminal.text
    assert "nothing and" in terminal.text  # The source breaks its line between these.


def test_the_wheel_carries_the_manual_and_the_skill(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    (site / "workshop/docs/only-here.md").write_text("# Only here\n")

    def docs(*words):
        command = [sys.executable, "-m", "workshop", "docs", *words]
        return subprocess.run(command, cwd=site, capture_output=True, text=True).stdout

    assert "Only here" in docs() and "agents/dice" in docs()
    assert docs("tutorial") == (ROOT / "docs/start/tutorial.md").read_text()
    assert (site / "workshop/builtin/skills/write-agent/SKILL.md").is_file()


@pytest.mark.slow
def test_the_coder_writes_checks_fixes_and_tries_an_agent(workshop, server):
    """The scripted model runs the commands as the skill spells them."""
    skill = (ROOT / "builtin/skills/write-agent/SKILL.md").read_text()
    commands = re.findall(r"`(workshop (?:docs|new|check|run|show)[^`]*)`", skill)
    reference, lua, listing, example, new, check, run, show = (
        ("bash", {"command": it.replace("NAME", "shout")}) for it in commands
    )
    path, source = "agents/shout.md", "# Shout\n```lua\nreturn model.infer(args):upper()\n```\n"
    calls = [
        ("skill", {"name": "write-agent"}),
        *(reference, lua, listing, example, new),
        ("read", {"path": path}),
        ("write", {"path": path, "content": source}),
        check,
        ("edit", {"path": path, "old_text": "model.", "new_text": "models."}),
        *(check, run, show),
    ]
    replies = iter([*(Say(calls=[call]) for call in calls), "It is in agents/shout.md."])
    server.models["m"] = 200_000
    server.respond = lambda request: next(replies) if request.tools else f"echo: {request.last}"
    played = play("coder", "Write an agent that shouts.", allow=("bash", "write", "edit"))
    assert played.status == "completed" and not server.refused

    assert "write-agent" in [it["name"] for it in played.of_kind("commands")[-1]["commands"]]
    system, *records = server.requests[-1].messages
    assert "- write-agent: " in system["content"]
    told = [record["content"] for record in records if record["role"] == "tool"]
    assert "Don't guess" in told[0] and "agents/notes" in told[3] and "remember" in told[4]
    assert (
        told[1].strip() == (ROOT / "docs/reference/language.md").read_text().strip()
    )  # It is not cut.
    assert "agents/shout.md:3" in told[8] and "agents/shout.md: ok" in told[10]
    assert "ECHO: TEXT" in told[11] and "ECHO: TEXT" in told[12]
