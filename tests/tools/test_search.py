import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tools import Bench

from workshop.tools.cutting import MAX_BYTES
from workshop.tools.files import search
from workshop.tools.files.scanner import Walk

ENDLESS = {"pattern": "^(a+)+$"}


@pytest.fixture
def bench():
    return Bench()


def test_ls(bench):
    for name in ("b.txt", "A/deep", ".env", "x.log", ".git/config"):
        bench.put(name)
    bench.put(".gitignore", "\ufeff*.log \r\n")
    os.symlink("b.txt", "link")
    os.mkdir("void")
    listing, note = bench("ls").split("\n\n")
    assert listing.split("\n") == [".env", ".gitignore", "A/", "b.txt", "link -> b.txt", "void/"]
    assert "1 left out" in note and "x.log" in bench("ls", include_ignored=True)
    assert (bench("ls", path="void"), bench("ls", path="b.txt")) == ("(empty folder)", "b.txt")
    assert "does not exist" in bench.error("ls", path="absent")
    assert bench.approvals == []


@pytest.mark.parametrize(
    ("pattern", "path", "found"),
    [
        ("*.py", "", "a.py src/b.py src/lib/c.py"),
        ("**/*.py", "src", "src/b.py src/lib/c.py"),
        ("src/*.py", "", "src/b.py"),
        ("src/*.py", "src", "src/b.py"),
        ("./*.py", "", "a.py"),
        ("src/**/*.{ts,py}", "", "src/b.py src/d.ts src/lib/c.py"),
        ("[!ab].py", "", "src/lib/c.py"),
        ("*/", "", "src/ src/lib/"),
        ("HERE/src/?.ts", "", "src/d.ts"),
        ("*.rs", "", "(no matches)"),
    ],
)
def test_find(bench, pattern, path, found):
    for name in ("a.py", "src/b.py", "src/lib/c.py", "src/d.ts"):
        bench.put(name)
    pattern = pattern.replace("HERE", str(bench.folder))
    assert bench("find", pattern=pattern, path=path).split() == found.split()


def test_grep(bench):
    bench.put("a.py", "one\nf(x)\nthree\nfour\nfive\nF(1)\n")
    bench.put("b/c.txt", "f(x)")
    bench.put("binary", b"\0f(x)")
    assert bench("grep", pattern=r"f\(") == "a.py:2:f(x)\nb/c.txt:1:f(x)"
    assert bench("grep", pattern="f(", literal=True, glob="!*.py") == "b/c.txt:1:f(x)"
    assert bench("grep", pattern="f", names_only=True) == "a.py\nb/c.txt"
    assert bench("grep", pattern="[[:digit:]]", path="a.py") == "a.py:6:F(1)"
    around = bench("grep", pattern=r"f\(", glob="*.py", ignore_case=True, context=1)
    assert around == "a.py-1-one\na.py:2:f(x)\na.py-3-three\na.py-5-five\na.py:6:F(1)"
    assert "literal=true" in bench.error("grep", pattern="f(")
    assert "binary" in bench.error("grep", pattern="f", path="binary")


def test_globs_as_models_write_them(bench):
    for name in ("app/[id]/page.tsx", "a.py", "b.ts", "c.md"):
        bench.put(name, "x")
    assert bench("find", pattern="app/[id]/page.tsx") == "app/[id]/page.tsx"
    assert bench("grep", pattern="x", glob="*.py, *.ts", names_only=True) == "a.py\nb.ts"
    assert bench("grep", pattern="x", glob="!*.py, !*.ts*", names_only=True) == "c.md"
    assert bench("grep", pattern="x", glob="app/**, !*.md", names_only=True) == "app/[id]/page.tsx"
    assert bench("find", pattern="*,*").startswith("(no matches)")


def test_malformed_and_explosive_globs(bench):
    for name in ("a", "d/b", "f{1..2}"):
        bench.put(name)
    bench.put(".gitignore", "a\\\nd//b\n[z-a]\n[\n/\n!\n")
    assert bench("find", pattern="[ab]") == "a\nd/b"
    assert bench("find", pattern="f{1..2}") == "f{1..2}"
    assert "over 10000 globs" in bench.error("find", pattern="{a,b}" * 40)


def test_grep_is_capped_and_shows_the_match_in_a_long_line(bench):
    bench.put("long", "x" * 10**5 + "needle" + "y" * 10**5)
    found = bench("grep", pattern="needle")
    assert len(found) < 600 and "xneedley" in found
    bench.put("many", ("hay" * 30 + "\n") * 60_000 + "last")
    assert "\n\n[Only the first 200 lines." in bench("grep", pattern="hay")
    assert MAX_BYTES - 1000 < len(bench("grep", pattern="hay", limit=5000)) <= MAX_BYTES + 100
    assert bench("grep", pattern="last") == "many:60001:last"


def test_walks_follow_no_link_and_open_no_pipe(bench):
    bench.put("../away/secret", "secret")
    bench.put("../rules", "*")
    bench.put("odd\nname", "secret")
    links = {"folder": "../away", "file": "../away/secret", "loop": ".", ".gitignore": "../rules"}
    for name, target in links.items():
        os.symlink(target, name)
    os.mkfifo("pipe")
    assert bench("grep", pattern="secret") == "odd\\nname:1:secret"
    assert bench("find", pattern="secret") == "(no matches)"
    assert "pipe or socket" in bench.error("grep", pattern="x", path="pipe")
    assert bench.approvals == []


def test_rules_above_count_up_to_the_repository(bench):
    bench.put("../.gitignore", "*.log\n/project/sub/built/*\nvendor/\n")
    for name in ("a.log", "sub/b.log", "sub/c.tmp", "sub/built/d", "sub/e", "vendor/f.log"):
        bench.put(name, "x")
    bench.put(".gitignore", "*.tmp")
    assert bench("find", pattern="*.*", path="sub") == "sub/b.log"
    bench.put("../.git/info/exclude", "a.*")
    assert bench("grep", pattern="^x") == "sub/e:1:x"
    assert bench("grep", pattern="^x", path="vendor") == "vendor/f.log:1:x"


@pytest.mark.needs("git")
def test_the_users_global_excludes_count_in_a_repository(bench):
    for name in (".git/HEAD", "a.swp", "b.bak", "kept.swp", "../home/.config/git/ignore"):
        bench.put(name, "*.swp")
    bench.put(".gitignore", "!kept.swp")
    assert bench("ls").startswith(".gitignore\nb.bak\nkept.swp\n\n[1 left out")
    bench.put("../home/mine", "*.bak")
    subprocess.run(["git", "config", "--global", "core.excludesFile", "~/mine"], check=True)
    assert bench("ls").startswith(".gitignore\na.swp\nkept.swp\n\n[1 left out")


@pytest.mark.needs("git")
def test_it_ignores_what_git_does(bench):
    subprocess.run(["git", "init", "-q"], check=True)
    for folder in ("", "a/", "a/b/", "b/", "b/a/c/"):
        for name in ("x.log", "y.txt", "#z", "s p", "1"):
            bench.put(folder + name)
    words = ["a", "b", "*", "**", "*.log", "?.txt", "[a-b]", "[!a]", r"\#z", "s p ", "[[:digit:]]"]
    globs = st.lists(st.sampled_from(words), min_size=1, max_size=3).map("/".join)
    rule = st.tuples(st.sampled_from(["", "/", "!", "!/", "#"]), globs, st.sampled_from(["", "/"]))
    rules = st.lists(rule.map("".join), max_size=4).map("\n".join)

    @given(rules, rules)
    def check(top, nested):
        bench.put(".gitignore", top)
        bench.put("a/.gitignore", nested)
        listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True)
        walked = Walk(str(bench.folder), str(bench.folder), False).entries()
        ours = {os.path.relpath(entry.path) for entry in walked if entry.is_file()}
        assert ours == set(listed.splitlines())

    check()


def test_no_file_of_the_workspace_is_imported(bench):
    bench.environment["PYTHONPATH"] = "."
    bench.put("re.py", "raise SystemExit('imported')")
    assert bench("ls") == "re.py"


@pytest.mark.needs("ps")
def test_an_endless_pattern_can_be_stopped(bench):
    bench.put("a", "a" * 60 + "!")
    turns = iter(range(20, -1, -1))
    bench.stop(lambda: not next(turns), "grep", **ENDLESS)
    running = subprocess.check_output(["ps", "-Aww", "-o", "ppid=,args="], text=True).splitlines()
    assert not [row for row in running if int(row.split()[0]) == os.getpid() and "reaper" in row]


@pytest.mark.slow
def test_an_endless_pattern_is_given_up_with_what_was_found(bench, monkeypatch):
    monkeypatch.setattr(search, "MAX_SECONDS", 1)
    bench.put("a", "aaa\n" + "a" * 60 + "!")
    assert bench.error("grep", **ENDLESS).startswith("a:1:aaa\n\n[Gave up after 1 s")
