"""Scores, and comparisons: what they report, what they cost, and that they change nothing."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.server import Fail, Say
from support.workshop import everything, wait_for

from workshop import WorkshopError, batch, compare, resume, run
from workshop.batches.scores import matches
from workshop.types.results import sign_test

JUDGE = """
local case = json.decode(args)
local reply = models.infer('judge ' .. case.result)
return { pass = reply:find('B') ~= nil, reason = 'saw ' .. case.input }
"""


@pytest.fixture
def labelled(workshop, server):
    """A batch whose model repeats its prompt, in capitals. Two of its three rows pass."""
    server.respond = lambda request: request.last.upper()
    workshop.write("rows.csv", "review,label\na, a \nb,B\nc,x\n")
    workshop.agent("return models.infer(args)")
    return lambda **flags: batch("test", "rows.csv", output="out.csv", name="job", **flags)


def edit(old, new):
    path = Path("agents/test.md")
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("result", "expected", "is_match"),
    [
        (" Very  good\n", "very good", True),
        (1200, "1,200.00", True),
        ("1e3", 1000, True),
        (True, "TRUE", True),
        ({"a": [1]}, '{"a": ["1.0"]}', True),
        (1200.5, "1 200,50 €", True),
        (3, "\uff13", True),
        (1.234, "1,234", False),
        ("$5", "€5", False),
        ("1,2", "12", False),
        ("12345678901234567890", "12345678901234567891", False),
        ("good.", "good", False),
        ("01234", "1234", False),
        (1234, " 01234", False),
        ({"zip": 1234}, '{"zip": "01234"}', False),
        ("01234 ", "01234", True),
        (0.5, "0.50", True),
    ],
)
def test_matching(result, expected, is_match):
    assert matches(result, expected) is is_match


def test_the_sign_test():
    assert [sign_test(*pair) for pair in ((0, 0), (6, 0), (1, 9))] == [1, 2 / 64, 22 / 1024]


def test_a_batch_is_scored_and_its_labels_stay_hidden(labelled, workshop, server, output):
    counts = labelled(expected="label").counts
    assert (counts.passed, counts.scored, output("pass")) == (2, 3, ["true", "true", "false"])
    assert sorted(request.last for request in server.requests) == ["a", "b", "c"]
    workshop.write("rows.csv", "review,label\na,\nb,B\nc,c\n")
    labelled(expected="label")
    assert (output("pass"), len(server.requests)) == (["", "true", "true"], 3)
    assert "2 of 2 pass (100%)" in workshop("show", "job").out


@pytest.mark.parametrize(("flag", "value"), [("expected", "label"), ("judge", "judge")])
def test_a_batch_keeps_its_scoring_until_it_is_taken_off(labelled, workshop, output, flag, value):
    workshop.write("agents/judge.md", f"# Judge\n```lua\n{JUDGE}\n```\n")
    first = labelled(text="review", **{flag: value})
    assert labelled(text="review", reload=True).counts == first.counts and "pass" in output()[0]
    assert compare("job").after.passed == first.counts.passed
    assert labelled(text="review", **{flag: ""}).counts.scored == 0 and "pass" not in output()[0]


def test_a_field_is_scored_and_a_failed_row_does_not_pass(labelled, workshop, output):
    workshop.agent("assert(args ~= 'a'); return { kind = args }")
    counts = labelled(expected="label=kind").counts
    assert (counts.failed, counts.passed, output("pass")) == (1, 1, ["false", "true", "false"])


def test_expected_numbers_are_read_as_their_table_writes_them(labelled, workshop, output):
    workshop.write("rows.csv", "review;label\n1200.5;1200,50\n1.234;1,234\n1234;1,234\n")
    workshop.agent("return { label = tonumber(args) }")
    assert labelled(expected="label").counts.passed == 2
    assert [row.after.passed for row in compare("job").rows] == [True, True, False]


def test_a_judge_sees_each_result_once(labelled, workshop, server, output):
    workshop.agent(JUDGE, "judge")
    labelled(judge="judge", text="review")
    assert (output("pass"), output("reason")[1]) == (["false", "true", "false"], "saw b")
    edit("infer(args)", "infer(args == 'c' and 'b' or args)")
    found = compare("job")
    assert (found.fixed, found.after.passed, len(server.requests)) == (1, 2, 8)


def test_faults_are_found_before_anything_is_paid_for(labelled, workshop, server):
    with pytest.raises(WorkshopError, match="no column 'lable'; did you mean 'label'"):
        labelled(expected="lable")
    workshop.agent("return { passed = models.infer('PASS or FAIL? ' .. args) }", "judge")
    with pytest.raises(WorkshopError, match="never mentions `pass`"):
        labelled(text="review", judge="judge")
    assert not server.requests
    labelled(text="review")
    edit("(args)", "(args .. '!')")
    workshop.agent("return { pass = 'yes' }", "judge")
    for baseline, flags, fault in (
        ("job", {"expected": "lable"}, "no column 'lable'"),
        ("job", {"expected": "review"}, "reached the agent"),
        ("job", {"judge": "judge"}, "must return { pass"),
        ("job", {"output": "out.csv"}, "not a comparison's report"),
        ("gone", {}, "there is no run"),
    ):
        with pytest.raises(WorkshopError, match=fault):
            compare(baseline, **flags)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "code", ["return models.infer(prose, { expect = { ok = 'boolean' } })", "return { ok = true }"]
)
def test_a_judge_that_has_pass_only_in_its_prose_costs_nothing(labelled, workshop, server, code):
    workshop.write("agents/judge.md", f"Does it pass?\n```lua\n{code}\n```\n")
    with pytest.raises(WorkshopError, match="never mentions `pass`"):
        labelled(text="review", judge="judge")
    assert not server.requests


def test_the_row_that_shows_a_judges_fault_is_kept(labelled, workshop, server):
    workshop.agent("return { pass = 'yes' }", "judge")
    assert "must return" in labelled(text="review", judge="judge").error
    assert len(server.requests) == 1
    workshop.agent("return { pass = true }", "judge")
    assert labelled(text="review", judge="judge").counts.passed == len(server.requests) == 3


def test_false_is_not_the_same_result_as_zero(labelled, workshop):
    workshop.agent("return 0")
    labelled(text="review")
    for returned, changed in (("'0'", 0), ("false", 3)):
        workshop.agent(f"return {returned}")
        assert compare("job").changed == changed


def test_a_judge_may_leave_its_verdict_to_another_agent(labelled, workshop):
    workshop.agent("return { pass = true }", "inner")
    workshop.agent("return agents.run('inner', args)", "judge")
    assert labelled(text="review", judge="judge").counts.passed == 3
    assert len(json.loads(workshop("runs", "--batch", "job", "--json").out)) == 3


def test_a_field_that_no_result_has_is_named(labelled, workshop):
    workshop.agent("return { kind = args }")
    assert "no result has a field 'label' to score" in labelled(expected="label").warnings[0]
    assert labelled(expected="label=kind").warnings == ()


def test_an_edit_to_the_last_of_three_prompts_costs_a_third(labelled, workshop, server):
    workshop.agent("return models.infer('three ' .. models.infer('two ' .. models.infer(args)))")
    labelled(text="review")
    assert (compare("job").changed, len(server.requests)) == (0, 9)
    edit("three", "last")
    found = compare("job")
    assert (found.changed, found.new_rounds, found.reused_rounds) == (3, 3, 6)
    assert compare("job").changed == 3
    assert len(server.requests) == 12
    server.models["n"] = server.models["m"]
    assert compare("job", model="lab/n").new_rounds == 9


@pytest.mark.slow
def test_the_command_reports_and_gates(labelled, workshop):
    labelled(expected="label")
    edit("(args)", "(args == 'c' and 'x' or '<b>=' .. args)")
    done = workshop("compare", "job", "-o", "report.html")
    assert done.code == 1
    assert "before  2 of 3 pass (66%)\nafter   1 of 3 pass (33%)" in done.out
    assert done.out.index("Broken (2)") < done.out.index("Fixed (1)") < done.out.index("paid")
    assert workshop("show", workshop.journal().batches()[0].id).out == done.out
    page = Path("report.html").read_text()
    assert "<ins>&lt;B&gt;=</ins>A" in page
    assert "<B>" not in page
    report = json.loads(workshop("compare", "job", "--json", "-o", "report.csv").out)
    assert [report[name] for name in ("fixed", "broken", "changed", "diverged")] == [1, 2, 3, 0]
    compare("job", output="report.csv")
    assert "rows.csv:4,c,x,fixed,C,false,true,,X," in Path("report.csv").read_text()


def test_files_are_private_and_an_effect_diverges(labelled, workshop):
    workshop.write("notes", "TODO")
    workshop.agent("""
        local reply = models.infer(args)
        store.append('log', reply)
        tools.call('write', { path = args, content = reply })
        if args == 'a' then
          tools.call('edit', { path = 'notes', old_text = 'TODO', new_text = reply })
          return tools.call('read', { path = 'notes' })
        end
        if args == 'b' then return tools.call('bash', { command = 'cat b' }) end
        return store.update('count', function(count) return (count or 0) + 1 end)
    """)
    labelled(text="review", allow="all")
    assert [row.change for row in compare("job").rows] == ["same"] * 3
    edit("infer(args)", "infer(args .. '!')")
    before = everything()
    found = compare("job")
    assert [row.after.result for row in found.rows] == ["A!", None, "1"]
    assert "cat b" in found.rows[1].after.error
    assert (found.diverged, everything()) == (1, before)
    with pytest.raises(WorkshopError, match="belongs to a comparison"):
        resume(found.rows[1].after.run, stale="redo")


def test_a_conversation_is_compared_turn_by_turn(workshop, server):
    server.respond = lambda request: "+".join(each["content"] for each in request.messages)
    workshop.agent("""
        local talk = messages.new():system('old')
        while true do
          local text, is_there = user_input()
          if not is_there then break end
          models.loop(talk:user(text))
        end
    """)
    run("test", "one", messages=["two"], name="talk")
    assert (compare("talk").changed, len(server.requests)) == (0, 2)
    edit("old", "new")
    for _ in range(2):
        found = compare("talk")
        assert [row.before.result for row in found.rows] == ["old+one", "old+one+old+one+two"]
        assert [row.after.result for row in found.rows] == ["new+one", "new+one+old+one+two"]
    assert (found.has_later_turns, len(server.requests)) == (True, 4)


def test_printed_turns_see_the_files_of_their_time(workshop):
    workshop.agent("""
        while true do
          local text, is_there = user_input()
          if not is_there then break end
          store.append('heard', text)
          print(store.read('heard') .. '.')
        end
    """)
    run("test", "a", messages=["b", "c"], name="talk")
    edit("'.'", "'!'")
    results = [(row.before.result, row.after.result) for row in compare("talk").rows]
    assert results == [("a.", "a!"), ("ab.", "ab!"), ("abc.", "abc!")]


def test_a_declared_output_is_the_result(labelled, workshop):
    front = "input: {path: in, description: x}\noutput: {path: out, description: y}"
    workshop.agent("store.write('out', store.read('in') .. '.')", front=front)
    labelled(text="review")
    edit("'.'", "'!'")
    row = compare("job").rows[0]
    assert (row.before.result, row.after.result) == ("a.", "a!")


def test_rows_from_python_and_another_agent(labelled, workshop):
    rows = [{"review": "a", "label": "b"}]
    done = batch("test", rows, output="out.csv", expected="label")
    workshop.agent("return 'b'", "other")
    assert compare(done.id, agent="other").fixed == 1


def test_a_budget_an_outage_and_a_kill_lose_nothing(labelled, workshop, server):
    labelled(expected="label")
    edit("(args)", "(args .. '!')")
    with pytest.raises(WorkshopError, match="budget"):
        compare("job", budget=1, jobs=1)
    server.respond = lambda request: Fail(401, "no credit")
    with pytest.raises(WorkshopError, match="1 of 3 rows were compared"):
        compare("job", jobs=1)
    server.respond = lambda request: Say("late", delay=30) if request.last == "b!" else "C"
    process = workshop.start("compare", "job", "-j", "1")
    wait_for(lambda: [each.last for each in server.requests][-2:] == ["c!", "b!"])
    process.kill()
    process.wait()
    server.respond, paid = lambda request: "x", len(server.requests)
    assert [row.after.result for row in compare("job").rows] == ["A!", "x", "C"]
    assert len(server.requests) == paid + 1


def test_with_a_shared_journal(shared, labelled):
    shared.agent("store.append('log', args); return models.infer(args)")
    shared.agent(JUDGE, "judge")
    labelled(judge="judge", text="review")
    edit("infer(args)", "infer('b') .. store.read('log'):sub(-1)")
    assert sorted(row.after.result for row in compare("job").rows) == ["Ba", "Bb", "Bc"]


def test_a_change_to_a_judges_module_leaves_the_baselines_verdicts(labelled, workshop, server):
    def recorded():
        with closing(sqlite3.connect(workshop.journal().path)) as db:
            return set(db.execute("SELECT id, parent, outcome FROM runs WHERE agent = 'judge'"))

    workshop.write("agents/lib/rule.lua", "return 'B'")
    workshop.agent(JUDGE.replace("'B'", "(require('rule'))"), "judge")
    labelled(judge="judge", text="review")
    before = recorded()
    workshop.write("agents/lib/rule.lua", "return 'J'")
    assert compare("job").after.passed == 3
    assert len(before) == 3 and before < recorded()
    paid = len(server.requests)
    assert (compare("job").after.passed, len(server.requests)) == (3, paid)
