import json
import re
from pathlib import Path

import pytest

PIPELINE = """
---
input: {path: in/draft.md, description: A draft}
output: {path: review.md, description: Its review}
models: {critic: {}}
args: {tone: {type: string, default: kind}}
---
## Review
Be {{ argv.tone }}: {{ draft }}
```lua
assert(not store.exists('review.md'), 'each run has a store of its own')
draft = store.read('in/draft.md')
store.write('review.md', critic:infer(prose))
```
"""


@pytest.mark.slow
def test_input_output_roles_and_args_at_the_command_line(workshop, server):
    workshop.write("agents/review.md", PIPELINE)
    workshop.write("draft.txt", "Owls.")
    command = ("run", "review", "--input", "draft.txt", "--output", "out.md")
    for flags, model, review in [
        ((), "m", "echo: Be kind: Owls."),
        (("--role", "critic=lab/big", "--arg", "tone=blunt"), "big", "echo: Be blunt: Owls."),
    ]:
        assert workshop(*command, *flags).code == 0
        assert server.requests[-1].model == model
        assert (workshop.project / "out.md").read_text() == review


@pytest.mark.slow
def test_an_output_that_nothing_collects_is_pointed_to(workshop):
    workshop.write("agents/review.md", PIPELINE)
    done = workshop("run", "review", "--input", workshop.write("draft.txt", "Owls."))
    place = re.search("The output is in (.*);", done.err)[1]
    assert Path(place).read_text() == "echo: Be kind: Owls."
    run = json.loads(workshop("runs", "--json").out)[0]["id"]
    assert workshop("resume", run, "--output", "got.md").err == ""


def test_a_missing_input_is_refused_before_anything_runs(workshop, server):
    workshop.write("agents/review.md", PIPELINE)
    done = workshop("run", "review")
    assert done.code == 2 and "--input" in done.err and server.requests == []


@pytest.mark.slow
def test_a_reload_reads_the_input_again_and_a_comparison_does_not(workshop, server):
    workshop.write("agents/review.md", PIPELINE)
    draft, out = workshop.write("draft.txt", "Owls."), workshop.project / "out.md"
    workshop("run", "review", "--input", draft, "--output", out, "-n", "job", "--encoding", "gbk")
    draft.write_bytes("猫".encode("gbk"))
    assert workshop("compare", "job").code == 0 and len(server.requests) == 1
    assert workshop("resume", "job", "--reload").code == 0
    assert out.read_text() == "echo: Be kind: 猫"
    draft.unlink()
    assert "keeps its own copy of the input" in workshop("resume", "job", "--reload").err
    assert out.read_text() == "echo: Be kind: 猫" and len(server.requests) == 2


def test_a_reload_does_not_take_the_output_for_the_input(workshop):
    workshop.write("agents/review.md", PIPELINE)
    draft = workshop.write("draft.txt", "Owls.")
    workshop("run", "review", "--input", draft, "--output", draft, "-n", "job")
    assert workshop("resume", "job", "--reload").code == 0
    assert draft.read_text() == "echo: Be kind: Owls."
