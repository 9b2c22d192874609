"""A run keeps the settings and tools of its own folder, wherever it is resumed from."""

import pytest
from support.terminal import Terminal

import workshop

ANSWER_EACH_MESSAGE = """
    while true do
      local text, available = user_input()
      if not available then return end
      models.loop(messages.new():user(text .. ' from ' .. tools.call('place')))
    end
"""


@pytest.fixture
def south(project, tmp_path, monkeypatch):
    """The run `far` began in the north, and now we are in the south. Each has a tool `place`."""
    project.agent(ANSWER_EACH_MESSAGE)
    for name, folder in (("north", project.project), ("south", tmp_path / "south")):
        (folder / "tools").mkdir(parents=True)
        (folder / "tools/place.py").write_text(
            f'def place() -> str:\n    "Where this is."\n    return "the {name}"\n'
        )
        (folder / "workshop.toml").write_text("")
        project.project = folder
        assert project("trust").code == 0
    assert workshop.run("test", "one", name="far").text == "echo: one from the north"
    monkeypatch.chdir(tmp_path / "south")


def test_from_python(south):
    assert workshop.resume("far", "two").text == "echo: two from the north"


@pytest.mark.slow
def test_from_the_command(south, project):
    assert project("resume", "far", "two").out == "echo: two from the north\n"


@pytest.mark.slow
def test_from_the_terminal(south):
    with Terminal() as terminal:
        terminal.prompt().send("/resume far")
        terminal.expect("one from the north").prompt().send("two")
        terminal.expect("echo: two from the north")
