"""A run's question about a stale call, as a pipe, Python and the readers of a run meet it."""

import json

import pytest

import workshop as library

CODE = """
tools.call('write', { path = 'code.txt', content = 'old' })
store.append('seen', 'old')
return tools.call('bash', { command = 'cat code.txt' })
"""


@pytest.fixture
def edited(workshop):
    workshop.agent(CODE)
    library.run("test", name="job", allow="all")
    workshop.agent(CODE.replace("old", "new"))


@pytest.mark.slow
@pytest.mark.parametrize("line", [-2, -1], ids=["answer", "resume"])
def test_a_pipe_is_told_what_is_stale_why_and_what_to_type(workshop, edited, line):
    done = workshop("resume", "job", "--reload", "--allow", "all")
    assert done.code == 3 and not done.out
    for part in ("'cat code.txt' is stale", "code.txt has changed", "keep: don't", "--stale redo"):
        assert part in done.err
    command = done.err.splitlines()[line].partition("workshop ")[2].removesuffix(" (or keep)")
    assert workshop(*command.split()).out == "new\n"


@pytest.mark.parametrize(("choice", "text"), [("redo", "new"), ("keep", "old")])
def test_python_gets_the_question_as_a_wait(edited, choice, text):
    result = library.resume("job", reload=True, allow="all")
    (wait,) = result.waits
    assert wait.is_about_stale_call and "is stale" in wait.text and result.remedy.action == "answer"
    assert library.answer("job", choice, to=wait.id).text == text


@pytest.mark.slow
def test_a_run_that_has_kept_a_stale_call_is_shown_exported_and_replayed(workshop, edited):
    library.resume("job", reload=True, allow="all")
    assert "--stale redo" in workshop("show", "job").out
    library.answer("job", "keep")
    assert json.loads(workshop("show", "job", "--json").out)["status"] == "completed"
    for command in (["show"], ["export", "--format", "md"], ["export", "--format", "html"]):
        assert "kept, though stale" in workshop(*command, "job").out
    assert json.loads(workshop("export", "job", "--format", "trace").out)
    assert workshop("export", "job", "-o", "job.jsonl").code == 0
    assert workshop("replay", "job.jsonl", "--agent", "test").code == 0
