"""The examples of docs/reference/python.md and of the README, run as a reader would run them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import workshop

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference/python.md").read_text()


def fences(text, label):
    found = re.findall(r"^(`{3,})(\w+)\n(.*?)^\1$", text, re.S | re.M)
    return [code for _, kind, code in found if kind == label]


def run(*command):
    return subprocess.run(command, input="", capture_output=True, text=True)


@pytest.mark.slow
def test_the_examples_run_and_their_replay_notices_an_edit(project, server):
    order = '{"item": "tea", "count": 2}'
    server.respond = lambda request: order if "Two teas" in request.last else "Fine."
    agent = project.write("agents/orders.md", *fences(PAGE, "markdown"))
    *examples, tests = fences(PAGE, "python")
    readme = (ROOT / "README.md").read_text()
    project.write("agents/critics.md", fences(readme, "markdown")[1])
    program = "\n".join([*fences(readme, "python"), *examples])
    project.write("test_orders.py", tests)
    for command in (
        [sys.executable, project.write("program.py", program)],
        ["bash", "-c", *fences(PAGE, "sh")],
        [sys.executable, "-m", "pytest"],
    ):
        done = run(*command)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in done.stdout

    agent.write_text(agent.read_text().replace("order.count <=", "order.count >"))
    assert "1 failed" in run(sys.executable, "-m", "pytest", "-k", "recorded").stdout


def test_the_page_lists_every_public_name():
    listed = PAGE.partition("## Public names")[2]
    assert [name for name in workshop.__all__ if f"{name}`" not in listed] == []
    assert all(getattr(workshop, name) for name in workshop.__all__)
