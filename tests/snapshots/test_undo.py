"""Undo takes back what the turns' tools did, and nothing that anyone else did meanwhile."""

import os
import random
import sys
from pathlib import Path

import pytest
from support.play import play
from support.turns import COMMIT, SHELL, ask, changed, go_on, listed, message, plan, sh, undo
from support.workshop import everything

from workshop.types.options import Fork, Resume

pytestmark = pytest.mark.slow


def stored(workshop):
    files = (path for path in workshop.home.glob("data/stores/**/*") if path.is_file())
    return {path.name: path.read_text() for path in files}


def meanwhile(server, command):
    """Run a command as the user, while the agent waits for its model."""
    server.respond = lambda request: sh(command) or "ok"


@pytest.mark.parametrize("step", [["write", "third", "3"], "echo 3 > third"], ids=str)
def test_what_the_user_saves_during_a_turn_stays(server, turns, step):
    sh(f"echo old > saved; {COMMIT}")
    meanwhile(server, "echo mine | tee saved > made")
    run = turns(["all", ":", ["think"], step, ["think"], ":"])
    assert changed(run) == [("added", "third")]
    assert undo(run).paths == ["third"]
    assert Path("saved").read_text() == Path("made").read_text() == "mine\n"


@pytest.mark.parametrize("step", [["edit", "a", "one", "1"], "sed -i s/one/1/ a"], ids=str)
def test_later_edits_to_other_lines_stay(server, turns, step):
    Path("a").write_bytes(b"one\r\n-\r\ntwo\r\n-\r\nthree\r\n-\r\n")
    meanwhile(server, "sed -i s/two/mine/ a")
    run = turns(step, ["think"], ["edit", "a", "three", "3"])
    sh("printf '# note' >> a; chmod 700 a")
    edited = Path("a").read_bytes()
    assert listed(run) == {"a": False} and undo(run).paths == ["a"]
    assert Path("a").read_bytes() == b"one\r\n-\r\nmine\r\n-\r\nthree\r\n-\r\n# note"
    assert Path("a").stat().st_mode & 0o777 == 0o700
    ask("restore", run, ask("plan_unrestore", run).files)
    assert Path("a").read_bytes() == edited


@pytest.mark.parametrize("edit", ["sed -i s/1/11/ a", "printf '\\0' >> a", "rm a; ln -s b a"])
def test_an_edit_that_cannot_be_merged_is_marked(turns, edit):
    Path("a").write_text("one\n-\n-\n")
    run = turns(["edit", "a", "one", "1"])
    sh(edit)
    assert listed(run) == {"a": True}


def test_an_edit_between_two_writes_of_one_turn_is_marked(server, turns):
    meanwhile(server, "echo mine >> a")
    run = turns(["all", ["write", "a", "1\n"], ["think"], ["edit", "a", "1", "2"]])
    assert listed(run) == {"a": True}
    assert not any("+mine" in change.diff for change in ask("changes", run))


@pytest.mark.parametrize("step", [["edit", "a", "old", "new"], ["write", "a", "new"]], ids=str)
def test_what_the_user_saves_while_a_write_awaits_approval_stays(workshop, step):
    def approve(event, post):
        if event["kind"] == "approval_requested":
            sh("echo mine >> a")
            post("approval", "once", event["approval"])
        elif event["kind"] == "input_requested" and "mine" in Path("a").read_text():
            post("end_input")

    sh("echo old > a")
    run = play(workshop.agent(SHELL), message(step), on_event=approve, attended=True).run
    assert listed(run) == ({"a": False} if step[0] == "edit" else {})
    undo(run)
    assert Path("a").read_text() == "old\nmine\n"


def test_what_the_user_saves_while_a_command_only_reads_stays(workshop, turns):
    os.mkfifo(gate := workshop.home / "gate")
    steps = ["all", ["write", "a", "1"], f"cat {gate}", "touch b"]
    process = workshop.start("run", "test", "-n", "x", "--allow", "all", message(steps))
    with gate.open("w"):
        sh("echo mine | tee a > own")
    workshop.finish(process)
    assert listed("x") == {"a": True, "b": False}
    assert [file.name for file in plan("x").files if file.by_command] == ["b"]


def test_what_another_run_does_during_a_command_stays(workshop, turns):
    os.mkfifo(gate := workshop.home / "gate")
    workshop.write("edited", "old")
    command = f"touch own; cat {gate}"
    process = workshop.start("run", "test", "-n", "x", "--allow", "all", command)
    with gate.open("w"):
        steps = ["write", "written", "1"], ["edit", "edited", "old", "new"], "touch touched"
        other = turns(*steps, "touch un$(echo named)")
    workshop.finish(process)
    assert listed("x") == {"own": False, "unnamed": True}
    assert listed(other) == {"edited": False, "touched": False, "unnamed": True, "written": False}


def test_a_job_counts_as_the_agent_only_while_it_is_waited_for(server, turns):
    meanwhile(server, "touch mine")
    start = ["call", "bash", {"command": "sleep 60; :", "background": True}]
    wait = ["call", "job_output", {"id": 1, "until": "done"}]
    sh("echo old > a")
    run = turns(["all", start, ["think"], ["edit", "a", "old", "new"]])
    assert listed(run) == {"a": False, "mine": True}
    slow = ["call", "bash", {"command": "sleep 1; touch built; echo done", "background": True}]
    assert listed(turns(["all", slow, wait])) == {"built": False}


@pytest.mark.parametrize("ending", ["stop", "cancel"])
def test_a_command_that_is_cut_off_is_taken_back_and_no_more(workshop, ending):
    def cut_off(event, post):
        if event["kind"] == "tool_output":
            post(ending)

    command = "touch made; echo begun; sleep 60"
    run = play(workshop.agent(SHELL), command, on_event=cut_off, allow=("bash",)).run
    sh("touch mine")
    assert listed(run) == {"made": False}


def test_a_python_tool_and_an_mcp_tool_are_undone(workshop, turns):
    code = 'def touch(name: str):\n    """Make a file."""\n    open(name, "w").close()\n'
    (workshop.home / "tools").mkdir()
    (workshop.home / "tools/touch.py").write_text(code)
    (served := workshop.home / "served.py").write_text(
        f"from mcp.server import MCPServer\napp = MCPServer('s')\n@app.tool()\n{code}app.run()"
    )
    workshop.configure(f'[mcp.s]\ncommand = ["{sys.executable}", "{served}"]')
    run = turns(["call", "touch", {"name": "a"}], ["call", "s.touch", {"name": "b"}])
    assert undo(run).paths == ["a", "b"]


def test_writes_to_ignored_linked_and_outside_files_go_back_without_git(
    workshop, turns, kept, monkeypatch
):
    far = workshop.home / "far"
    sh(f"""
        echo .env > .gitignore; echo old > .env; chmod 600 .env; mkdir empty {far}; {COMMIT}
        echo old > {far}/target; ln -s {far}/target link; ln -s {far} linked
    """)
    before = everything(), everything(far)
    monkeypatch.setenv("PATH", "/nowhere")
    writes = [["write", name, "new"] for name in ("link", "linked/a/b", "empty/c/d", "empty/c/e")]
    run = turns(["edit", ".env", "old", "new"], *writes)
    after = everything(), everything(far)
    assert (turns.warnings, plan(run).irreversible) == ([], [])
    assert "-old\n+new" in ask("changes", run, 1)[0].diff
    assert undo(run).left == {}
    assert (everything(), everything(far)) == before
    ask("restore", run, ask("plan_unrestore", run).files)
    assert (everything(), everything(far)) == after
    assert not list(kept.glob("*/git"))


def test_a_command_on_an_ignored_file_that_the_agent_wrote_goes_back_too(turns):
    sh("echo .env > .gitignore; echo old > .env")
    run = turns(["edit", ".env", "old", "new"], "echo more >> .env")
    assert (listed(run), plan(run).irreversible) == ({".env": False}, [])
    undo(run)
    assert Path(".env").read_text() == "old\n"


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("mv src lib", {"lib/a": False, "lib/local": True, "src/a": False}),
        ("mv ../report .", {"report": True}),
        ("mv ../report src/a", {"src/a": True}),
        ("sh tidy", {"local": True}),
        ("cp -p ../report .", {"report": False}),
        ("echo new > draft; mv draft final", {"final": False}),
    ],
)
def test_a_moved_file_that_would_not_come_back_is_marked(turns, step, expected):
    sh("""
        echo src/local > .gitignore; mkdir src; echo a > src/a; echo mine > src/local
        echo 'mv src/local .' > tidy; echo report > ../report; touch -t 202001010000 src/* ../report
    """)
    assert listed(turns(step)) == expected


def test_a_file_that_was_edited_and_then_moved_is_marked(server, turns):
    Path("a").write_text("one\n")
    meanwhile(server, "echo mine >> a")
    run = turns(["edit", "a", "one", "1"], ["think"], "mv a b")
    assert listed(run) == {"a": True, "b": True}


def test_caches_are_not_named_among_what_cannot_be_taken_back(turns):
    sh("printf '__pycache__/\\nbuild/\\n' > .gitignore; mkdir src; touch src/a.py")
    run = turns("mkdir src/__pycache__ build; touch src/__pycache__/a.pyc build/a")
    (named,) = plan(run).irreversible
    assert "build/" in named


def test_a_written_file_can_be_overwritten_after_a_fork_whose_parent_is_gone(turns, kept):
    sh("seq 9 > a; chmod 700 a")
    run = turns(["edit", "a", "2", "two"], ["edit", "a", "8", "eight"], ["edit", "a", "5", "five"])
    fork = go_on(Fork(run, 3))
    ask("forget", run)
    sh("rm a")
    assert "-8\n+eight" in ask("changes", fork, 2)[0].diff
    assert listed(fork, 2) == {"a": True}
    undo(fork, 2)
    assert Path("a").read_text().split() == ["1", "two", *"3456789"]
    assert Path("a").stat().st_mode & 0o777 == 0o700
    ask("forget", fork)
    assert not any(path.is_file() for path in kept.rglob("*"))


def test_a_write_that_removed_a_key_goes_back_and_no_log_holds_it(workshop, turns, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789abcdefghijklmnop")
    sh(f"printf 'A=1 {key}\\nB=1\\n' > .env")
    before = everything()
    run = turns(
        ["edit", ".env", "A=1", "A=2"], ["edit", ".env", "B=1", "B=2"], ["write", ".env", ""]
    )
    assert key not in "".join(change.diff for change in ask("changes", run, 3))
    assert '"removed"' not in workshop.journal().entries(run, kind="change")[-1].body
    undo(run, 3)
    assert Path(".env").read_text() == f"A=2 {key}\nB=2\n"
    undo(run)
    assert everything() == before


def test_what_was_kept_and_is_gone_is_named(turns, kept):
    sh("echo old > a")
    run = turns(["all", ["write", "a", "new"], ["write", "b", "new"], "touch c"])
    sh(f"rm -r {kept}")
    lost, unseen = plan(run).irreversible
    assert lost == "a: its earlier content was not kept"
    assert unseen.startswith("whatever commands changed: ")
    assert undo(run).paths == ["b"]


def test_the_store_goes_back_and_keeps_what_other_runs_added(workshop, turns):
    turns(["append", "log", "a"], ["append", "fact", "old"], ["append", "gone", "g"])
    run = turns(
        ["append", "log", "b"],
        ["put", "fact", "new"],
        ["put", "made", "m"],
        ["delete", "gone"],
        ["put", "both", "mine"],
    )
    turns(["append", "log", "c"], ["put", "both", "theirs"])
    after = stored(workshop)
    assert changed(run, 2) == [("changed", "fact (in the store)")]
    assert plan(run).irreversible == ["both (in the store): someone else has changed it since"]
    assert undo(run).left == {}
    assert stored(workshop) == {"log": "ac", "fact": "old", "gone": "g", "both": "theirs"}
    ask("restore", run, ask("plan_unrestore", run).files)
    assert stored(workshop) == after


def test_a_store_in_a_database_goes_back(shared, turns):
    run = turns(["put", "fact", "old"], ["all", ["put", "fact", "new"], ["append", "log", "a"]])
    assert undo(run, 2).paths == ["log (in the store)", "fact (in the store)"]
    shared.agent("return store.read('fact') .. tostring(store.exists('log'))")
    assert play().result == "oldfalse"


def test_a_runs_own_store_needs_no_restore(workshop, turns):
    workshop.agent(SHELL, front="store: run")
    assert listed(turns(["append", "log", "a"])) == {}


def test_tasks_that_edit_one_file_beside_a_command_go_back(workshop, turns):
    workshop.agent("""
        user_input()
        local function edit(n)
          tools.call('edit', { path = 'a', old_text = n .. '\\n', new_text = 'x\\n' })
        end
        local running = { tasks.spawn(tools.call, 'bash', { command = 'sleep .1; touch b' }) }
        for n = 1, 5 do running[#running + 1] = tasks.spawn(edit, n) end
        tasks.join(running)
    """)
    sh("seq 5 > a")
    before, run = everything(), turns("go")
    assert Path("a").read_text() == "x\n" * 5
    assert listed(run) == {"a": False, "b": False}
    undo(run)
    assert everything() == before


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_tools_goes_back_to_each_earlier_turn(server, turns, seed):
    """The oracle is the folder as it was before each turn, with the user's own file as it is."""
    rng, names = random.Random(seed), ["a", "b", "d/c", "ignored"]
    sh("echo ignored > .gitignore; mkdir d; echo 0 | tee a d/c d/keep > ignored; chmod 755 a")
    meanwhile(server, "date +%N >> mine")

    def step():
        name, text, other = rng.choice(names), f"{rng.random()}\n", rng.choice(names[:3])
        commands = f"echo {rng.random()} >> {other}", f"rm -f {other}", f"chmod 600 {other}"
        return rng.choice([["write", name, text]] * 3 + [*commands, f"mv {other} b", ["think"]])

    def state():
        return {name: found for name, found in everything().items() if name != "mine"}

    run, states = turns("talk"), []
    for _ in range(4):
        states.append(state())
        go_on(Resume(run), ["all", *(step() for _ in range(5)), ["think"]])
    last, mine = state(), Path("mine").read_text()
    for turn, expected in enumerate(states, 2):
        assert not any(listed(run, turn).values())
        assert undo(run, turn).left == {}
        assert (state(), Path("mine").read_text()) == (expected, mine)
        ask("restore", run, ask("plan_unrestore", run).files)
        assert state() == last


def test_files_that_do_not_fit_in_memory_together_are_all_restored(workshop, monkeypatch):
    monkeypatch.setattr("workshop.runtime.snapshot_repository._MOST_PRELOADED_BYTES", 40)
    contents = {"empty": b"", "lines": b"a blob 1\n\n", "same": b"a blob 1\n\n", "big": b"\0" * 50}
    for name, content in contents.items():
        (workshop.project / name).write_bytes(content)
    run = play(workshop.agent(SHELL), "echo new | tee empty lines same big", allow=("all",)).run
    undo(run)
    assert {name: (workshop.project / name).read_bytes() for name in contents} == contents
