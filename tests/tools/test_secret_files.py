"""Secret files and variables stay closed on every route, and Claude Code's deny rules apply."""

import json
import subprocess

import pytest
from support.play import drive, play

from workshop import config
from workshop.runtime.permissions.secret_files import met_by_ripgrep
from workshop.types.errors import WorkshopError
from workshop.types.options import Fork, Opening, Options, Resume
from workshop.util.secrets import is_secret_file

PEM = "-----BEGIN {}-----\nabc\n"


@pytest.fixture
def dotenv(workshop):
    return workshop.write(".env", "PASSWORD=plum\nPORT=1\n")


def claude_denies(workshop, *rules, file=".claude/settings.json"):
    workshop.write(file, json.dumps({"permissions": {"deny": rules, "allow": ["Bash"]}}))


@pytest.mark.parametrize(
    ("name", "text", "is_secret"),
    [
        *((name, "x", True) for name in (".env", ".ENV", ".env.local", "prod.env", ".envrc")),
        *((name, "x", True) for name in ("id_rsa", ".netrc", "credentials.json", "master.key")),
        *((name, "x", True) for name in ("example.com.key", ".ssh/work", ".kube/config")),
        *((name, "x", False) for name in (".env.example", ".env.local.sample", "example.env")),
        *((name, "x", False) for name in ("id_rsa.pub", "secrets.py", "env.py", ".env.d.ts")),
        ("server.pem", PEM.format("RSA PRIVATE KEY"), True),
        ("deploy_key", PEM.format("OPENSSH PRIVATE KEY"), True),
        ("shop-0123456789ab.json", json.dumps({"private_key": PEM.format("PRIVATE KEY")}), True),
        ("cacert.pem", PEM.format("CERTIFICATE"), False),
        (".mcp.json", '{"headers": {"Authorization": "Bearer abc-123"}}', True),
        (".mcp.json", '{"headers": {"Authorization": "Bearer ${TOKEN}"}}', False),
        ("accounts.json", "[]", False),
        (".npmrc", "//host/:_authToken=abc", True),
        (".npmrc", "//host/:_authToken=${NPM_TOKEN}", False),
    ],
)
def test_which_files_are_secret(workshop, name, text, is_secret):
    assert is_secret_file(workshop.write(name, text)) == is_secret


def test_no_file_tool_gives_a_secret_away(workshop, attempt, dotenv):
    (workshop.project / "link").symlink_to(dotenv)
    code = """
        try('read', { path = '.env' }) try('read', { path = 'link' }) put '.env'
        try('grep', { pattern = 'P', path = '.env' })
        try('edit', { path = '.env', old_text = 'PORT=1', new_text = 'PORT=2' })
        try('edit', { path = 'link', old_text = 'PASSWORD = p', new_text = '' })
        pcall(tools.call, 'grep', { pattern = 'P' }) try('ls', {})
    """
    played = attempt(code, [], allow=("read", "grep", "edit", "write"))
    assert played.said[:6] == ["denied"] * 6 and ".env" in played.said[6]
    assert len(played.asked) == 6 and "plum" not in json.dumps(played.events)
    assert dotenv.read_text() == "PASSWORD=plum\nPORT=1\n"


def test_a_scripts_search_names_the_secret_files_that_it_left_out(workshop, attempt, dotenv):
    workshop.write("notes.txt", "PORT=2\n")
    played = attempt("try('grep', { pattern = 'PORT' })")
    assert played.said == ["notes.txt:1:PORT=2"]
    [warning] = played.of_kind("warning")
    assert "left out secret files: .env;" in warning["message"]
    assert not attempt("try('grep', { pattern = 'PORT', glob = '*.txt' })").of_kind("warning")


@pytest.mark.parametrize("rule", ["read(.env)", "read(./.env)", "all"])
def test_a_rule_opens_a_secret_file(attempt, dotenv, rule):
    said = attempt(
        "try('read', { path = '.env' }) try('grep', { pattern = 'P' })", allow=(rule,)
    ).said
    assert ["plum" in text for text in said] == [True, True]


def test_the_advice_and_each_answer_open_only_that_file(workshop, attempt, dotenv):
    workshop.write("a (b),c/.env", "pear")
    code = (
        "for _, at in ipairs { '.', '.', 'a (b),c' } do try('read', { path = at .. '/.env' }) end"
    )
    assert "--allow 'read(./.env)'" in attempt(code).of_kind("warning")[0]["shell"]
    assert [text[-6:] for text in attempt(code, ["a"]).said] == ["PORT=1", "PORT=1", "denied"]
    attempt(code, ["r", "r"])
    assert [text[-6:] for text in attempt(code).said] == ["PORT=1", "PORT=1", "pear"]


def test_instructions_import_no_secret(workshop, attempt, dotenv):
    workshop.write("AGENTS.md", "Read @.env first.")
    assert attempt("print(workspace.instructions())").said == [
        "From AGENTS.md:\n\nRead @.env first."
    ]


def test_a_store_in_the_project_holds_its_secrets_back(workshop, lua, dotenv):
    assert "was refused" in lua("return store.read('.env')", store=workshop.project).error


@pytest.mark.parametrize(
    "line",
    [
        *("cat .env", "cat .e*", "cat ./{.env,a}", "cat link", "cd sub && cat ../.env"),
        *(
            "grep -rn PASS .",
            "grep -R PASS",
            "grep -rv sub/a",
            "grep --file=.env a",
            "git show HEAD:.env",
        ),
    ],
)
def test_a_pattern_lets_no_command_read_a_secret(workshop, attempt, dotenv, line):
    workshop.write("sub/a", "PASS")
    (workshop.project / "link").symlink_to(dotenv)
    allow = ("bash(cat *)", "bash(cd *)", "bash(grep *)", "bash(git *)", "bash(ls *)")
    said = attempt(f"sh '{line}' sh 'grep -r PASS sub' sh 'ls .env'", allow=allow).said
    assert said == ["denied", "sub/a:PASS", ".env"]


@pytest.mark.parametrize("allow", [("bash",), ("bash(cat .env)",), ("bash(cat *)", "read(.env)")])
def test_a_command_may_be_allowed_to_read_a_secret(attempt, dotenv, allow):
    assert "plum" in attempt("sh 'cat .env'", allow=allow).said[0]


def test_the_sandbox_hides_secret_files_and_variables(
    workshop, attempt, dotenv, has_sandbox, monkeypatch
):
    workshop.write("deep/er/.env.local", "plum")
    workshop.write(".env.example", "pear")
    monkeypatch.setenv("STRIPE_SECRET_KEY", "plum")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:plum@db/shop")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    subprocess.run(["git", "init", "-q"], check=True)
    code = "sh 'cat .env deep/er/.env.local .env.example; grep -r plu. .; env; git status -s'"
    [said] = attempt(code, sandbox=True).said
    assert "plum" not in said and "pear" in said and "us-east-1" in said
    [said] = attempt(code, sandbox=True, allow=("read(./.env)", "env(STRIPE_*)")).said
    assert "PASSWORD=plum" in said and "KEY=plum" in said and "me:plum" not in said


def test_git_works_in_the_sandbox_beside_a_committed_secret(workshop, attempt, dotenv, has_sandbox):
    workshop.write("a", "one\n")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(f"{commit} && echo two > a && echo B=plum >> .env", shell=True, check=True)
    status, diff = attempt("sh 'git status -s -uno' sh 'git diff'", sandbox=True).said
    assert status == "M a" and "+two" in diff and "plum" not in diff


def test_a_coding_clis_search_meets_an_ignored_secret_only_by_a_glob(workshop, dotenv):
    key = workshop.write("app/id_rsa", "x")
    workshop.write(".gitignore", ".env")
    met = {only: set(met_by_ripgrep(workshop.project, only)) for only in ("", "*.py", ".env*")}
    assert met == {"": {key}, "*.py": set(), ".env*": {dotenv}}


def test_the_sandbox_asks_for_a_secret_file_elsewhere(workshop, attempt, has_sandbox):
    workshop.write("../other/.env", "plum")
    assert attempt("sh 'cat ../other/.env'", sandbox=True).said == ["denied"]


@pytest.mark.parametrize("way_on", [Resume, lambda run: Fork(run, 2)])
def test_the_choice_of_the_sandbox_lasts(workshop, has_sandbox, dotenv, way_on):
    code = """
        user_input() tools.call('bash', { command = 'true' })
        for _ = 1, 2 do user_input() print(tools.call('bash', { command = 'cat .env; true' })) end
    """

    def operator(event, post):
        if event["kind"] == "approval_requested":
            post("approval", "s", event["approval"])
        elif event["kind"] == "print":
            post("cancel")

    first = play(workshop.agent(code), "one", "two", on_event=operator, attended=True)
    launch = way_on(first.run)
    later = drive(lambda engine: engine.open(launch, Options(allow=("bash",)), Opening("three")))
    assert "Permission denied" in later.printed[-1]


@pytest.mark.parametrize("rule", ["Read(./.env)", "Read(.env*)", "Read(/.env)", "Read(**/.env)"])
def test_claude_codes_deny_rules_beat_allow_all(workshop, attempt, dotenv, rule):
    claude_denies(workshop, rule, "Bash(git\xa0push:*)")
    claude_denies(workshop, "Edit(docs/**)", "Task", file=".claude/settings.local.json")
    code = """
        try('read', { path = '.env' }) sh 'cat <.env' sh 'git -C . push' put 'a/docs/b' sh 'ls .env'
    """
    assert attempt(code, allow=("all",)).said == ["denied"] * 4 + [".env"]


def test_claude_codes_rules_are_translated_and_its_allow_is_not(workshop):
    rules = "Read(//etc/x)", "Read(~/x)", "WebFetch(domain:a.test)", "mcp__db", "mcp__crm__drop"
    claude_denies(workshop, *rules, "Write", "Read(src/a/*)", "Bash(a | b)")
    (workshop.project / ".git").mkdir()
    workshop.write(".git/HEAD", "")
    workshop.write("sub/a", "")
    loaded = config.load(workshop.project / "sub")
    assert loaded.permissions.allow == () and "Bash(a | b)" in loaded.notices[0]
    assert loaded.permissions.deny == (
        *("read(/etc/x)", "read(~/x)", "fetch(a.test)", "db.*", "crm.drop", "write"),
        f"read({workshop.project}/src/a/*)",
    )


def test_a_denied_host_is_not_fetched(workshop, attempt, server):
    workshop.configure('[web]\nallow_hosts = ["127.0.0.1"]')
    claude_denies(workshop, "WebFetch(domain:127.0.0.1)")
    assert attempt(f"try('fetch', {{ url = '{server.url}' }})", allow=("web",)).said == ["denied"]


def test_deny_rules_that_cannot_be_read_stop_workshop(workshop):
    workshop.write(".claude/settings.json", '{"model": "x",}')
    assert config.load().notices == ()
    workshop.write(".claude/settings.json", '{"permissions":\n{"deny": ["Read(.env)",]}}')
    with pytest.raises(WorkshopError, match=r"settings\.json:2: not valid JSON"):
        config.load()
