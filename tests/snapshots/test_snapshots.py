"""Turns run real shell commands in a real repository, and the engine takes them back."""

import asyncio
import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.play import drive, play
from support.workshop import everything, wait_for

from workshop.engine import Engine
from workshop.launch import Fork, Opening, Options, Resume
from workshop.snapshots import survey

SHELL = """
while true do
  local text, ok = user_input()
  if not ok then break end
  if text ~= "talk" then tools.call("bash", {command = text}) end
end
"""
ALLOWED = {"allow": ("bash",)}
COMMIT = "git init -q; git add -A; git -c user.name=t -c user.email=t@t commit -qm first"


def sh(command):
    subprocess.run(["bash", "-ec", command], check=True)


def ask(method, run, *arguments):
    async def asked():
        engine = Engine()
        try:
            record = run if method == "forget" else engine.find(run)
            return await getattr(engine, method)(record, *arguments)
        finally:
            await engine.close()

    return asyncio.run(asked())


def changed(run, turn=None):
    return [(change.kind, change.path) for change in ask("changes", run, turn)]


def undo(run, before=1):
    return ask("restore", run, ask("plan_restore", run, before))


def go_on(launch, *messages, **options):
    opening, options = Opening(lines=messages), Options(**ALLOWED, **options)
    return drive(lambda engine: engine.open(launch, options, opening)).run


@pytest.fixture
def turns(workshop):
    agent = workshop.agent(SHELL)

    def run(*commands):
        played = play(agent, *commands, **ALLOWED)
        assert played.status == "completed", played.error
        run.warnings = [event["message"] for event in played.of_kind("warning")]
        return played.run

    return run


@pytest.fixture
def kept(workshop):
    return workshop.home / "data/snapshots"


@pytest.mark.parametrize("set_up", [COMMIT, "true"], ids=["repository", "plain folder"])
def test_everything_goes_back_to_the_byte_and_forward_again(turns, set_up):
    sh(rf"""
        printf 'a\r\nb\r\n$Id$' > crlf.txt; echo '* text=auto eol=lf ident' > .gitattributes
        echo secret > .env; chmod 600 .env; echo x > run.sh; chmod 750 run.sh; echo m > mode
        ln -s crlf.txt link; echo f > was-file; mkdir was-folder linked nested; : > empty
        echo d > was-folder/d; echo l > linked/l; echo o > $'odd \n\xff"*'
        {set_up}; echo g > 'git~1'
        cd nested; echo n > n; {COMMIT}
    """)
    before = everything()
    run = turns(r"""
        echo new > crlf.txt; rm .env odd* empty 'git~1'; chmod 644 run.sh; chmod 600 mode
        ln -sfn mode link; rm was-file; mkdir -p was-file/deep; echo i > was-file/deep/i
        rm -r was-folder linked; echo now > was-folder; ln -s nested linked; echo more >> nested/n
    """)
    after = everything()
    assert "+more" in next(it.diff for it in ask("changes", run, 1) if it.path == "nested/n")
    assert undo(run).left == {}
    assert everything() == before
    assert ask("restore", run, ask("plan_unrestore", run)).left == {}
    assert everything() == after


def test_ignored_files_are_never_kept_or_deleted_but_tracked_ones_are_kept(turns):
    sh(f"""
        echo t > tracked.log; {COMMIT}; printf '*.log\nbuild/\n' > .gitignore; mkdir build logs
        echo own >> .git/info/exclude; touch own build/out logs/a.log
    """)
    run = turns(": > .gitignore; echo x | tee own build/out logs/a.log logs/new tracked.log")
    assert changed(run) == [
        ("changed", ".gitignore"),
        ("added", "logs/new"),
        ("changed", "tracked.log"),
    ]
    undo(run)
    assert [Path(it).read_text() for it in ("own", "build/out", "logs/a.log")] == ["x\n"] * 3


@pytest.mark.parametrize(("rule", "expected"), [("*.log", ["a"]), ("sub/", ["a", "b.log"])])
def test_a_subfolder_follows_the_rules_above_unless_it_is_ignored_whole(
    workshop, turns, monkeypatch, rule, expected
):
    sh(f"git init -q; echo '{rule}' > .gitignore; mkdir sub")
    monkeypatch.chdir("sub")
    assert [path for _, path in changed(turns("touch a b.log ../outside"))] == expected


def test_no_program_of_gits_settings_is_run(workshop, turns):
    trace, spy = workshop.home / "ran", workshop.home / "hooks/reference-transaction"
    sh(f"""
        echo a > a; echo '* filter=spy diff=spy' > .gitattributes; {COMMIT}
        mkdir {spy.parent}; printf '#!/bin/sh\ntouch {trace}\n' > {spy}; chmod +x {spy}
        for scope in --global --local; do
          git config $scope core.hooksPath {spy.parent}
          for key in core.fsmonitor filter.spy.clean filter.spy.smudge diff.spy.textconv; do
            git config $scope $key {spy}
          done
        done
    """)
    run = turns("echo b > a")
    assert (changed(run), undo(run).paths) == ([("changed", "a")], ["a"])
    assert not trace.exists()


def test_the_users_edits_are_told_apart_from_the_turns(turns):
    run = turns("echo 1 | tee between after plain")
    sh("echo mine >> between; touch own")
    go_on(Resume(run), "echo 2 | tee -a between plain")
    sh("echo mine >> after")
    plan = ask("plan_restore", run, 1)
    assert {it.path: it.is_edited for it in plan} == {
        "after": True,
        "between": True,
        "plain": False,
    }
    assert not any(it.is_edited for it in ask("plan_restore", run, 2))
    assert not any("+mine" in change.diff for change in ask("changes", run))
    sh("echo late >> plain")
    assert list(ask("restore", run, plan).left) == ["plain"]
    ask("restore", run, ask("plan_unrestore", run)[:1])
    assert Path("after").read_text() == "1\nmine\n"


def test_after_a_kill_no_change_is_taken_for_the_agents(workshop, turns):
    process = workshop.start("run", "test", "-n", "cut", "--allow", "bash", "touch made; sleep 60")
    wait_for(Path("made").exists)
    process.kill()
    workshop.finish(process)
    sh("touch own")
    plan = ask("plan_restore", "cut", 1)
    assert [(it.path, it.is_edited) for it in plan] == [("made", True), ("own", True)]


def test_snapshots_survive_a_reload_a_fork_and_the_parents_end(workshop, turns, kept):
    run = turns("touch one", "talk", "head -c 500000 /dev/urandom > three")
    workshop.agent(f"print('edited')\n{SHELL}")
    go_on(Resume(run), "touch four", reload=True)
    assert [changed(run, turn) for turn in (1, 2, 3, 4)] == [
        [("added", "one")],
        [],
        [("added", "three")],
        [("added", "four")],
    ]
    fork = go_on(Fork(run, 3))
    assert Path("three").exists()

    def space():
        return sum(path.stat().st_size for path in kept.rglob("*") if path.is_file())

    assert space() > 500_000
    assert [stat.S_IMODE(it.stat().st_mode) for it in kept.iterdir()] == [0o700]
    ask("forget", run)
    assert space() < 50_000
    assert changed(fork) == [("added", "one")]
    assert undo(fork).paths == ["one"]
    ask("forget", fork)
    assert space() == 0


def test_snapshots_follow_a_project_that_has_moved(workshop, turns, monkeypatch):
    run = turns("touch one")
    moved = Path(shutil.copytree(workshop.project, workshop.project.with_name("moved")))
    go_on(Resume(run, moved_to=moved), "touch two")
    assert undo(run).paths == ["one", "two"]
    assert Path("one").exists()
    assert not (moved / "one").exists()


def test_talk_and_pipelines_pay_nothing(turns, lua, kept):
    assert ask("plan_restore", turns("talk"), 1) == []
    lua("tools.call('bash', {command = 'touch made'})", **ALLOWED)
    assert Path("made").exists()
    assert not kept.exists()


@pytest.mark.parametrize("cause", ["more than 2 files", "home folder", "git is not installed"])
def test_a_refusal_is_one_notice_and_the_work_goes_on(workshop, turns, monkeypatch, cause):
    sh("touch a b c")
    if "files" in cause:
        monkeypatch.setattr(survey, "MOST_FILES", 2)
    elif "home" in cause:
        monkeypatch.setenv("HOME", str(workshop.project))
    else:
        (workshop.home / "bash").symlink_to(shutil.which("bash"))
        monkeypatch.setenv("PATH", str(workshop.home))
    run = turns(": > one", ": > two")
    assert [cause in warning for warning in turns.warnings] == [True]
    assert Path("two").exists()
    assert changed(run) == []


def test_a_file_that_was_too_large_to_keep_is_not_deleted(turns):
    sh("touch large")
    os.truncate("large", survey.MOST_FILE_BYTES + 1)
    assert changed(turns("echo small | tee large new")) == [("added", "new")]


def test_nothing_is_written_through_a_link(workshop, turns):
    sh("mkdir sub; touch sub/file")
    run = turns("rm -r sub")
    Path("sub").symlink_to(workshop.home)
    assert undo(run).left == {"sub/file": "its folder is now a link"}
    assert not (workshop.home / "file").exists()


def test_runs_in_one_folder_share_the_repository(workshop, turns):
    def run(name):
        return workshop("run", "test", "-n", name, "--allow", "bash", f"touch {name}").err

    with ThreadPoolExecutor() as pool:
        assert not any("undone" in said for said in pool.map(run, "xyz"))
    assert all(("added", name) in changed(name) for name in "xyz")


@pytest.mark.parametrize(
    ("command", "paths"),
    [
        ("true", []),
        ("echo 3 > a/f; touch -r b/f a/f", ["a/f"]),
        ("chmod 600 a/f", ["a/f"]),
        ("mv a c; mv b a; mv c b", ["a/f", "b/f"]),
        ("rm b/f", ["b/f"]),
    ],
)
def test_the_short_cut_for_settled_files_misses_no_change(turns, monkeypatch, command, paths):
    monkeypatch.setattr(survey, "SETTLING_SECONDS", 0)
    sh("mkdir a b; echo 1 > a/f; echo 2 > b/f; touch -d 2020-01-01 a/f; touch -d 2021-01-01 b/f")
    assert [path for _, path in changed(turns(command))] == paths


def test_a_fresh_file_rules_out_the_short_cut(workshop, monkeypatch):
    sh(f"touch a; {COMMIT}")
    monkeypatch.setattr(survey, "SETTLING_SECONDS", 3600)
    assert survey.Survey(workshop.project, workshop.home, workshop.home).fingerprint() is None
