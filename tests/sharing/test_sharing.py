import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from workshop.sharing.source import Source, parse
from workshop.types.errors import WorkshopError


def agent(code):
    return f"---\npromptforge: 0\n---\n# Test\n## Main\n```lua\n{code}\n```\n"


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True)
        self.git("init", "-b", "main")

    def git(self, *words):
        command = ["git", "-c", "user.name=T", "-c", "user.email=t@example.com", *words]
        return subprocess.check_output(command, cwd=self.path, text=True).strip()

    def commit(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_text(text)
        self.git("add", ".")
        self.git("commit", "-m", "Change")
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """Stands in for owner/repo on GitHub. Git may use no transport but files."""
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    rewrite = f'[url "{tmp_path}/hub/"]\ninsteadOf = https://github.com/\n'
    (tmp_path / "home/.gitconfig").write_text(rewrite)
    made = Repository(tmp_path / "hub/owner/repo.git")
    made.first = made.commit({"agents/review.md": agent("return 'one'")})
    made.git("tag", "-am", "First", "v1")
    return made


@pytest.fixture
def review(workshop):
    return workshop.home / "agents/review.md"


@pytest.mark.needs("git")
def test_the_commands_in_the_docs(workshop, repo, review):
    page = (Path(__file__).parents[2] / "docs/guides/sharing.md").read_text()
    for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines():
        done = workshop(*shlex.split(line, comments=True)[1:])
        assert done.code == 0, done.err
        assert review.exists() == ("remove" not in line)


@pytest.mark.needs("git")
def test_only_sound_agents_are_installed(workshop, repo, review):
    workshop.configure('[permissions]\nallow = ["edit"]\n[limits]\nagent_file_bytes = 2000')
    (repo.path / "agents/link.md").symlink_to("review.md")
    commit = repo.commit(
        {
            "CHANGELOG.md": "# Changes\n```lua\nx()\n```\n",
            "notes.md": "Some notes.\n",
            "top.md": "---\ndescription: Brief\n---\nBe brief.\n",
            "agents/broken.md": agent("if if"),
            "agents/huge.md": "x" * 2001,
        }
    )
    done = workshop("get", repo.path)
    assert done.code == 1
    assert "agents/broken.md:7" in done.err and "huge.md:1: the file is over" in done.err
    assert "[permissions]: edit" in done.out
    assert sorted(it.name for it in review.parent.glob("*.md")) == ["review.md", "top.md"]
    record = json.loads((review.parent / ".installed.json").read_text())
    assert (record["version"], record["agents"]["top"]["commit"]) == (1, commit)
    assert workshop("run", "review").out == "one\n"


@pytest.mark.slow
@pytest.mark.needs("git")
def test_update_spares_edits_and_keeps_what_works(workshop, repo, review):
    workshop("get", "owner/repo/agents@main")
    repo.commit({"agents/review.md": agent("return 'two'")})
    assert workshop("update").code == 0 and "two" in review.read_text()
    repo.commit({"agents/review.md": agent("if if")})
    assert "review.md:7" in workshop("update", "--yes").err and "two" in review.read_text()
    repo.commit({"agents/review.md": agent("return 'three'")})
    review.write_text("Mine.")
    for command in ("update", "remove"):
        assert "--yes" in workshop(command, "review").err and review.read_text() == "Mine."
    assert workshop("update", "--yes").code == 0 and "three" in review.read_text()


@pytest.mark.parametrize("by_tag", [True, False])
@pytest.mark.needs("git")
def test_a_pin_stays(workshop, repo, review, by_tag):
    repo.commit({"agents/review.md": agent("return 'two'")})
    workshop("get", f"file://{repo.path}@{'v1' if by_tag else repo.first[:8]}")
    assert "pinned" in workshop("update").out and "one" in review.read_text()


@pytest.mark.slow
def test_replacing_and_shadowing_need_a_yes(workshop, review):
    review.parent.mkdir()
    review.write_text("Mine.")
    for name in ("review.md", "chat.md"):
        assert "--yes" in workshop("get", workshop.write(name, agent("store.write('a', 'b')"))).err
    assert review.read_text() == "Mine." and not review.with_name("chat.md").exists()
    assert "shadows the built-in chat" in workshop("get", "chat.md", "--yes").out
    workshop("run", "chat")
    store = workshop("remove", "chat").out.split("stays, in ")[1].strip()
    assert Path(store, "a").read_text() == "b"
    assert "built in" in workshop("remove", "chat").err


@pytest.mark.needs("git")
def test_what_is_missing_is_named(workshop, repo):
    assert "no branch, tag or commit 'v9'" in workshop("get", "owner/repo@v9").err
    assert "did you mean 'agents/review.md'" in workshop("get", "owner/repo/agents/reviw").err


@pytest.mark.parametrize("text", ["", "--bare", "a/b@--all", "a/b@x:y", "ext::x", "./gone.md"])
def test_bad_sources_never_reach_git(text):
    with pytest.raises(WorkshopError):
        parse(text)


def test_a_login_is_not_a_ref_and_is_not_shown():
    assert parse("git@example.com:a/b.git@x/y") == Source("git@example.com:a/b.git", ref="x/y")
    assert str(parse("https://me:token@example.com/a.git")) == "https://example.com/a.git"


@pytest.mark.slow
@pytest.mark.needs("git")
def test_each_skill_is_named_after_its_folder(workshop, repo):
    skill = "---\ndescription: A skill\n---\n{}\n"
    workshop.write("pdf/SKILL.md", skill.format("PDF"))
    file = workshop.write("sheets/SKILL.md", skill.format("Sheets"))
    (repo.path / "skills").mkdir()
    repo.commit({"SKILL.md": skill.format("Top"), "skills/maps/SKILL.md": skill.format("Maps")})
    for source in ("./pdf", file, "owner/repo/SKILL.md", "owner/repo/skills"):
        assert workshop("get", source).code == 0
    file.write_text(skill.format("Newer"))
    assert workshop("update").code == 0
    installed = {it.stem: it.read_text().split()[-1] for it in workshop.home.glob("agents/*.md")}
    assert installed == {"pdf": "PDF", "sheets": "Newer", "repo": "Top", "maps": "Maps"}


@pytest.mark.needs("git")
def test_a_repository_brings_the_modules_beside_an_agent(workshop, repo):
    repo.commit({"agents/review.md": agent("return require 'x'"), "agents/lib/x.lua": "return 7"})
    assert workshop("get", "owner/repo").code == 0
    assert workshop("run", "review").out == "7\n"
