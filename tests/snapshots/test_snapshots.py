"""Turns run real shell commands in a real repository, and the engine takes them back."""

import json
import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.turns import ALLOWED, COMMIT, SHELL, ask, changed, go_on, plan, sh, space, undo
from support.workshop import everything, wait_for

from workshop.journal import Entry
from workshop.runtime import snapshot_repository
from workshop.runtime.file_history import snapshots_folder
from workshop.runtime.permissions.shell_rules import only_reads
from workshop.types.options import Fork, Resume
from workshop.util import git

pytestmark = pytest.mark.needs("git")


def named(run):
    """The files that are named as beyond a snapshot."""
    lines = plan(run).irreversible
    return [line.removeprefix("a command's change to ").partition(",")[0] for line in lines]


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
    assert ask("restore", run, ask("plan_unrestore", run).files).left == {}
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
    assert named(run) == ["build/", "logs/a.log", "own"]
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
    files = plan(run).files
    assert {it.path: it.is_edited for it in files} == {
        "after": True,
        "between": True,
        "plain": False,
    }
    assert not any(it.is_edited for it in plan(run, 2).files)
    assert not any("+mine" in change.diff for change in ask("changes", run))
    sh("echo late >> plain")
    assert list(ask("restore", run, files).left) == ["plain"]
    ask("restore", run, ask("plan_unrestore", run).files[:1])
    assert Path("after").read_text() == "1\nmine\n"


def test_after_a_kill_no_change_is_taken_for_the_agents(workshop, turns):
    process = workshop.start("run", "test", "-n", "cut", "--allow", "bash", "touch made; sleep 60")
    wait_for(Path("made").exists)
    process.kill()
    workshop.finish(process)
    sh("touch own")
    assert [(it.path, it.is_edited) for it in plan("cut").files] == [("made", True), ("own", True)]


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

    assert space(kept) > 500_000
    assert [stat.S_IMODE(it.stat().st_mode) for it in kept.iterdir()] == [0o700]
    ask("forget", run)
    assert space(kept) < 50_000
    assert changed(fork) == [("added", "one")]
    assert undo(fork).paths == ["one"]
    ask("forget", fork)
    assert space(kept) == 0


def test_snapshots_follow_a_project_that_has_moved(workshop, turns, monkeypatch):
    run = turns("touch one")
    moved = Path(shutil.copytree(workshop.project, workshop.project.with_name("moved")))
    go_on(Resume(run, moved_to=moved), "touch two")
    assert undo(run).paths == ["one", "two"]
    assert Path("one").exists()
    assert not (moved / "one").exists()


def test_talk_and_pipelines_pay_nothing(turns, lua, kept):
    assert plan(turns("talk", "ls; cat a | wc -l")).files == []
    lua("tools.call('bash', {command = 'touch made'})", **ALLOWED)
    assert Path("made").exists()
    assert not kept.exists()


@pytest.mark.parametrize("cause", ["more than 2 files", "home folder", "git is not installed"])
def test_a_refusal_is_one_notice_and_the_work_continues(workshop, turns, monkeypatch, cause):
    sh("touch a b c")
    if "files" in cause:
        monkeypatch.setattr(snapshot_repository, "MOST_FILES", 2)
    elif "home" in cause:
        monkeypatch.setenv("HOME", str(workshop.project))
    else:
        (workshop.home / "bash").symlink_to(shutil.which("bash"))
        monkeypatch.setenv("PATH", str(workshop.home))
    run = turns(": > one", ": > two")
    assert [cause in warning for warning in turns.warnings] == [True]
    assert Path("two").exists()
    assert changed(run) == []
    assert plan(run).irreversible == ["whatever commands changed: no snapshot could be taken"]


def test_a_file_that_was_too_large_to_keep_is_not_deleted(turns):
    sh("touch large")
    os.truncate("large", snapshot_repository.MOST_FILE_BYTES + 1)
    assert changed(run := turns("echo small | tee large new")) == [("added", "new")]
    assert named(run) == ["large"]


def test_nothing_is_written_through_a_link(workshop, turns):
    sh("mkdir sub; touch sub/file")
    run = turns("rm -r sub")
    Path("sub").symlink_to(workshop.home)
    assert undo(run).left == {"sub/file": "its folder is now a link"}
    assert not (workshop.home / "file").exists()


@pytest.mark.slow
def test_runs_in_one_folder_share_the_repository(workshop, turns):
    def run(name):
        return workshop("run", "test", "-n", name, "--allow", "bash", f"touch {name}").err

    with ThreadPoolExecutor() as pool:
        assert not any("undone" in said for said in pool.map(run, "xyz"))
    assert all(("added", name) in changed(name) for name in "xyz")


@pytest.mark.parametrize(
    ("command", "paths"),
    [
        (":", []),
        ("echo 3 > a/f; touch -r b/f a/f", ["a/f"]),
        ("chmod 600 a/f", ["a/f"]),
        ("mv a c; mv b a; mv c b", ["a/f", "b/f"]),
        ("rm b/f", ["b/f"]),
        ("touch empty/deep/f", ["empty/deep/f"]),
        ("touch logs/f", ["logs/f"]),
        ("ln -sf b/f a/f", ["a/f"]),
    ],
)
def test_the_short_cut_for_unchanged_files_misses_no_change(turns, command, paths):
    sh(f"""
        mkdir -p a b empty/deep logs; echo 1 > a/f; echo 2 > b/f; touch logs/a.log
        touch -d 2020-01-01 a/f; touch -d 2021-01-01 b/f; echo '*.log' > .gitignore; {COMMIT}
    """)
    assert [path for _, path in changed(turns(":", command), 2)] == paths


def test_git_is_not_run_while_nothing_changes(turns, monkeypatch):
    sh(f"touch a; {COMMIT}")
    commands, run = [], subprocess.run

    def spy(words, **options):
        commands.extend(words)
        return run(words, **options)

    monkeypatch.setattr(git.subprocess, "run", spy)
    turns(":", ":", ":", "touch b", ":")
    assert commands.count("write-tree") == 2


def test_a_fresh_file_rules_out_the_short_cut(workshop, monkeypatch):
    sh(f"touch a; {COMMIT}")
    monkeypatch.setattr(snapshot_repository, "TICK_SECONDS", 3600)
    monkeypatch.setattr(snapshot_repository, "COARSE_TICK_SECONDS", 3600)
    assert not snapshot_repository.Survey(
        workshop.project, workshop.home, workshop.home
    ).is_current()


@pytest.mark.parametrize(
    ("expected", "line"),
    [
        (True, "cd src && ls -l *.py | wc -l; git status --short 2>&1"),
        (True, "sed -n 1,20p a.py; rg --pretty -n 'x y' . | head; find . -name '*.py'"),
        *((False, line) for line in ("ls > a", "cat $(make)", "ls; make", "./ls", "X=1 ls", "")),
        *((False, line) for line in ("find . -delete", "find . -exec rm {} +", "rg --pre=x y")),
        *((False, line) for line in ("sed -n 1p -i a", "sed -n 'w b' a", "git diff --output=a")),
        *((False, line) for line in ("git stash", "git -c alias.log=x log", "cat <<E >a\nE")),
    ],
)
def test_only_a_command_that_surely_reads_goes_without_snapshots(line, expected):
    assert only_reads(line) == expected


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("echo b > a; git -c user.name=t -c user.email=t@t commit -qam b", "a commit or checkout"),
        ("echo b > a; git branch deep/er", "a change to git's branches"),
        ("echo b > a; git add a", "a change to what is staged"),
        ("echo b > a; rm -rf .git", "the removal of .git"),
    ],
)
def test_a_change_to_the_repository_is_named(turns, command, start):
    sh(f"echo a > a; {COMMIT}")
    run = turns("git status; :", command)
    assert [line.startswith(start) for line in plan(run).irreversible] == [True]
    assert undo(run).paths == ["a"]


def test_a_commit_that_changes_no_file_is_named_but_not_the_users_own(turns):
    commit = "git -c user.name=t -c user.email=t@t commit -qm more --allow-empty"
    sh(f"touch a; {COMMIT}")
    run = turns(":", commit)
    made = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
    sh(commit)
    go_on(Resume(run), ":")
    assert [f"to {made};" in line for line in plan(run).irreversible] == [True]
    assert plan(run, 3).irreversible == []


def test_only_the_ignored_files_that_a_command_changed_are_named(turns):
    sh("""
        printf '*.log\\ndeps/\\nlib/\\nout/\\n' > .gitignore; mkdir -p deps/a/b lib/c out
        touch deps/a/b/f lib/c/f out/f gone.log mine.log same.log
    """)
    run = turns("echo x > deps/a/b/f; rm gone.log lib/c/f; touch new.log")
    sh("echo mine > mine.log")
    assert named(run) == ["deps/", "gone.log", "lib/", "new.log"]


def test_a_new_repository_stays_whole(turns):
    sh("mkdir old; echo 1 > old/f")
    run = turns(
        ["write", "app/first", "1"],
        f"touch beside; cd app; touch second a.log; echo '*.log' > .gitignore; {COMMIT}",
        f"cd old; echo 2 > f; {COMMIT}",
    )
    app = everything(Path("app"))
    assert plan(run).irreversible == ["the new repository app/", "the new repository old/.git"]
    assert undo(run).paths == ["beside", "old/f"]
    assert everything(Path("app")) == app


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["bash", "edit"])
def test_what_is_kept_grows_with_the_change(workshop, turns, tool):
    Path("large").write_text(first := f"{os.urandom(2**20).hex()}<0>")
    steps = {
        "bash": [f"echo {number} >> large" for number in range(12)],
        "edit": [["edit", "large", f"<{number}>", f"<{number + 1}>"] for number in range(12)],
    }
    run = turns(*steps[tool])
    assert space(workshop.home / "data") < 3 * 2**20  # One copy takes 1.1 MiB.
    undo(run)
    assert Path("large").read_text() == first


def test_a_run_of_format_3_is_undone_from_the_snapshots_around_its_turn(workshop, turns):
    """Its notes say nothing of repositories, and its log has no changes."""
    sh(f"echo old > a; {COMMIT}")
    journal = workshop.journal()
    record = journal.find(turns("talk"))
    folder = snapshots_folder(workshop.home / "data", record) / "git"
    folder.mkdir(parents=True)
    for seq, edge in enumerate(("start", "end"), journal.last_seq(record.id) + 1):
        script = f"""
            export GIT_DIR={folder} GIT_WORK_TREE=.; git init -q; git add -A
            notes=$(echo '{{"left_out": [], "modes": {{}}}}' | git hash-object -w --stdin)
            printf '040000 tree %s\\tfiles\\n100644 blob %s\\tnotes\\n' $(git write-tree) $notes |
              git mktree
            echo new | tee a > b
        """
        taken = subprocess.check_output(["bash", "-ec", script], text=True).strip()
        body = json.dumps({"turn": 1, "edge": edge, "id": taken})
        journal.append(record, [Entry(seq, "snapshot", 0, "0", record.updated, body)])
    assert changed(record.id) == [("changed", "a"), ("added", "b")]
    assert plan(record.id).irreversible == []
    undo(record.id)
    assert (Path("a").read_text(), Path("b").exists()) == ("old\n", False)
