"""The matcher of `bash(...)` rules, by example and against the real bash."""

import random
import shutil
import subprocess

import pytest

from workshop.runtime.permissions.shell_rules import catches, covers, may_catch, proposal

ALLOWED = ["git status*", "pytest*", "head *"]


@pytest.mark.parametrize(
    "line",
    [
        "git status",
        "git  'status' --short # why not",
        "pytest -k 'a; b $(c)' 2>&1 | head",
        "(pytest tests/*.py && git status) >/dev/null\ngit status",
        'pytest \\\n  -k "a|b"',
    ],
)
def test_a_line_is_covered_if_each_of_its_commands_is(line):
    assert covers(ALLOWED, line)


@pytest.mark.parametrize(
    "line",
    [
        "git status; touch a",
        "git status\n\\touch a",
        "git status $(pytest)",
        'git status "`pytest`"',
        "git status $HOME",
        "head <(pytest)",
        "git status > a",
        "git status >& a",
        "head < a",
        "A=1 pytest",
        "export A=1; pytest",
        "pytest() { head; }",
        "pytest 'open",
        "pytest/../mine",
        "./pytest",
        "'git status'",
        "# nothing",
    ],
)
def test_anything_else_is_not(line):
    assert not covers(ALLOWED, line)


@pytest.mark.parametrize(
    "line",
    [
        "true && git push",
        'echo "$(git push origin)"',
        "if true; then A=1 g'it' \"push\" > log; fi",
        "/usr/bin/git push",
        "timeout 5 env A=1 git push",
        "/bin/bash -lc 'cd a; git push'",
        "eval git push",
        "cat <<E\n$(git push)\nE",
    ],
)
def test_a_command_is_caught_anywhere(line):
    assert catches("git push*", line) and catches("git push:*", line)


@pytest.mark.parametrize(
    ("line", "is_doubtful"),
    [
        ("git $verb", True),
        ("$tool push", True),
        ("git pus{h,}", True),
        ('sh -c "$line"', True),
        ("git 2>&1 push", True),
        ("echo 'open", True),
        ("echo git push $HOME", False),
        ("git log -- *.py", False),
        ("[ -f a ] && for n in 1 2; do echo $n; done", False),
        ("cat > a <<'E'\n$(git push)\nE", False),
    ],
)
def test_what_is_known_only_once_it_runs_is_doubted(line, is_doubtful):
    assert (catches("git push*", line) or may_catch("git push*", line)) == is_doubtful


@pytest.mark.parametrize(
    ("line", "patterns"),
    [
        ("git diff --stat | head -3", ["git diff *"]),
        ("python -m pytest -q && rm 'a b'", ["python -m pytest *", "rm 'a b'"]),
        ("npm run build", ["npm run build"]),
        (".venv/bin/pip install six", [".venv/bin/pip install *"]),
        ("python -m pip install six", ["python -m pip install *"]),
        ("git -c a=b log", ["git -c a=b log"]),
        ("""python -c "print('a')\"""", ["""python -c "print('a')\""""]),
        ("rm *.pyc", []),
        ("ls > a", []),
    ],
)
def test_a_proposal_is_narrow_and_covers_its_line(line, patterns):
    assert proposal(ALLOWED, line) == patterns
    assert covers(ALLOWED + patterns, line) == bool(patterns)


PIECES = [
    *["ok", "ok", "ok a", "other", "other", "o'k'", '"other"', "oth\\er", "a", "1", "x=1", "$x"],
    *[" "] * 10,
    *[";", "; ", "&&", "||", "|", "&", "\n", "\n", "\t", "\r", "\\\n", "\\", "\\ ", "#", " #", "!"],
    *[
        "'",
        '"',
        "`",
        "$(",
        "(",
        ")",
        "{ ",
        "; }",
        "{",
        "}",
        ",",
        "$",
        "$'",
        "${",
        "*",
        "=",
        "[",
        "]",
    ],
    *[">a", "2>&1", ">/dev/null", "<(", "<<E\n", "\nE\n", "<<<", "$(other)", "`other`", "\xa0"],
]
# The two programs only note that they ran, and there is no other on the path.
PROGRAMS = "".join(f"{name}() {{ echo {name} >> ../ran; }}\n" for name in ("ok", "other"))
PROGRAMS += "command_not_found_handle() { echo unknown >> ../ran; }\n"


def lines(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        yield (
            "ok"
            + " " * chance.randrange(2)
            + "".join(chance.choices(PIECES, k=chance.randint(1, 7)))
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_the_matcher_agrees_with_bash(tmp_path, seed, count=500):
    bash, folder, log = shutil.which("bash"), tmp_path / "empty", tmp_path / "ran"
    folder.mkdir()
    covered = caught = 0
    for line in lines(seed, count):
        log.write_text("")
        command = [bash, "-c", PROGRAMS + line]
        subprocess.run(
            command, cwd=folder, env={"PATH": "/nowhere"}, input=b"", capture_output=True
        )
        ran, made = set(log.read_text().split()), list(folder.iterdir())
        if covers(["ok *"], line):
            covered += 1
            assert ran <= {"ok"} and not made, repr(line)
        if "other" in ran:
            caught += 1
            assert catches("other *", line) or may_catch("other *", line), repr(line)
        for file in made:
            file.unlink()
    assert covered > count / 20 and caught > count / 50


MESSAGE = "\"$(cat <<'EOF'\nFix it's $(sign)\n\nFor `good`.\nEOF\n)\""


@pytest.mark.parametrize(
    ("line", "patterns"),
    [
        ("cd ROOT && pytest -q 2>&1 | tail -5", []),
        ("cd src; pytest | grep -v -A 2 'a b' | sort -rn | uniq -c | wc -l", []),
        (f"cd ROOT && git add a && git commit -m {MESSAGE}", ["git add *", "git commit *"]),
        ("git commit -F - <<'EOF' | tail -1\n$(text)\nEOF", ["git commit *"]),
        ("cd src && python - <<EOF\nprint(1)\nEOF\n", ["python - << *"]),
        ("cd .. && pytest", ["cd .."]),
        ("cd && pytest", ["cd"]),
        ("cd out && pytest", ["cd out"]),
        ("cd out/.. && pytest", ["cd out/.."]),
        ("cd bare && git status", ["cd bare"]),
        ("cd src && ./check", ["cd src"]),
        ("pytest | tail -5 notes", ["tail -5 notes"]),
        ("pytest | sort -o a", ["sort -o a"]),
        ("pytest | uniq - a", ["uniq - a"]),
        ("pytest | grep -r a", ["grep -r a"]),
        ("pytest | grep -e a notes", ["grep -e a notes"]),
        ("pytest | grep '' notes", ["grep '' notes"]),
    ],
)
def test_only_what_is_harmless_needs_no_rule(tmp_path, line, patterns):
    root = tmp_path / "root"
    for folder in ("src", "bare/HEAD"):
        (root / folder).mkdir(parents=True)
    (root / "out").symlink_to(tmp_path)
    line, saved = line.replace("ROOT", str(root)), ["pytest *", "git status", "./check", "python -"]
    assert proposal(saved, line, root) == patterns
    assert covers(saved, line, root) == (not patterns) and covers(saved + patterns, line, root)


@pytest.mark.parametrize(
    "line",
    [
        "ok | grep *",
        "ok <<E\n$(other)\nE",
        "ok <<'E' > a\ntext\nE",
        "ok <<'E' | other\ntext\nE",
        "ok <<'E'\ntext\nE\nother\nE",
        "(ok; ok) <<'E'\ntext\nE",
        'ok "$(cat <<E\n$(other)\nE\n)"',
        "ok \"$(cat <<'E'\ntext\nE\nother\nE\n)\"",
        'ok "$(cat <<\'E\'\ntext\nE)"; other; "$(\nE\n)"',
    ],
)
def test_nothing_rides_along_with_a_here_document_or_a_filter(line):
    assert not covers(["ok *"], line)


def test_a_shells_here_document_is_searched_for_denied_commands():
    assert catches("git push*", "env bash <<'E'\ngit push\nE")
