"""What docs/reference/trust.md promises of rules, of approvals, and of choosing the sandbox."""

import pytest
from support.play import play
from support.server import Say
from support.tools import TRY

import workshop as api
from workshop import config
from workshop.tools.shell import process
from workshop.types.errors import WorkshopError


def rules(workshop, text):
    workshop.configure(f"[permissions]\n{text}")


def offered(asked):
    return [offer["answer"] for offer in asked["offers"]]


def test_a_flag_may_list_patterns_beside_names(attempt):
    code = "sh 'echo a,b/c' sh 'echo a; true' sh 'echo a > b' put 'a'"
    said = attempt(code, allow=("bash(echo a*),write",)).said
    assert said[:3] == ["a,b/c", "denied", "denied"] and said[3].startswith("Created")


def test_deny_beats_ask_which_beats_allow_all(workshop, attempt):
    rules(workshop, 'deny = ["bash(echo no*)"]\nask = ["bash(echo *)"]')
    played = attempt("sh 'true; echo no' sh 'echo 1' sh 'echo 2' sh 'true'", ["a"], allow=("all",))
    assert played.said == ["denied", "1", "denied", ""]
    assert [offered(asked) for asked in played.asked] == [["once", "no"]] * 2


def test_a_line_that_might_break_a_deny_is_asked_about(workshop, attempt):
    rules(workshop, 'deny = ["bash(echo no*)"]')
    played = attempt("sh 'word=no; echo $word'", allow=("all",))
    assert played.said == ["denied"]
    assert "can't be checked against bash(echo no*)" in played.of_kind("warning")[0]["message"]


def test_ask_holds_even_for_ones_own_tool(workshop, attempt):
    def refund() -> str:
        """Pay back."""
        return "paid"

    rules(workshop, 'ask = ["refund"]')
    assert attempt("try('refund', {}) try('refund', {})", ["y"], tools=(refund,)).said == [
        "paid",
        "denied",
    ]


@pytest.mark.parametrize("pattern", [".env", "keys", "keys/**", "./keys/", "keys/.env", "*.env"])
def test_a_denied_path_is_closed_to_every_file_tool(workshop, attempt, pattern):
    rules(workshop, f'deny = ["read({pattern})"]')
    secret = workshop.write("keys/.env", "plum")
    (workshop.project / "link").symlink_to(secret)
    workshop.write("open.txt", "plum too")
    code = """
        try('read', { path = 'keys/.env' }) try('read', { path = 'link' }) put 'keys/../keys/.env'
        try('edit', { path = 'link', old_text = 'Plum', new_text = '' })
        try('grep', { pattern = 'plum', path = 'link' }) try('ls', { path = 'keys/.env' })
        try('grep', { pattern = 'plum', include_ignored = true }) try('find', { pattern = '*' })
    """
    *refused, grepped, found = attempt(code, allow=("all",)).said
    assert refused == ["denied"] * 6 and secret.read_text() == "plum"
    assert "open.txt" in grepped and ".env" not in grepped + found and "left out" not in found


def test_a_path_rule_allows_only_where_it_really_leads(workshop, attempt):
    rules(workshop, 'allow = ["edit(src/**)", "edit(*.toml)"]\ndeny = ["edit(*.lock)"]')
    workshop.write("src/a.lock", "kept")
    (workshop.project / "src/up").symlink_to(workshop.project)
    code = (
        "put 'src/a' put 'b' put 'src/up/b' put 'src/.git/c' put 'workshop.toml' put 'src/a.lock'"
    )
    first, *refused, read = attempt(code + " try('read', { path = 'src/a.lock' })").said
    assert first.startswith("Created") and refused == ["denied"] * 5 and "kept" in read


def test_a_projects_deny_applies_before_trust_and_its_allow_does_not(workshop, attempt):
    workshop.write("workshop.toml", '[permissions]\ndeny = ["bash"]\nallow = ["write"]')
    assert attempt("sh 'true' put 'a'", allow=("bash",)).said == ["denied", "denied"]
    config.trust(config.load())
    workshop.write("workshop.toml", '[permissions]\nask = ["edit"]\nallow = ["write"]')
    assert config.load().project_trusted


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        ("bash(git push", "TOOL"),
        ("bsh(ls)", "did you mean 'bash'"),
        ("bash()", "empty"),
        ("bash(a && b)", "one command"),
        ("bash(echo 'a)", "quote"),
        ("git push", "write bash"),
    ],
)
def test_a_rule_that_cannot_be_read_is_an_error_with_its_line(workshop, rule, hint):
    workshop.write("workshop.toml", f'[permissions]\ndeny = [\n  "edit",\n  "{rule}",\n]')
    with pytest.raises(WorkshopError, match=f"workshop.toml:4: permissions.deny: .*{hint}"):
        config.load()


def test_so_is_a_flag(workshop):
    done = workshop("run", "coder", "hi", "--allow", "bash(ls")
    assert done.code == 2 and "can't read the rule 'bash(ls'" in done.err


def test_a_rule_is_saved_as_shown_and_for_this_project_alone(workshop, attempt, monkeypatch):
    played = attempt("sh 'ls -d .' sh 'ls -d ..' sh 'ls > a'", ["rule"])
    assert played.said == [".", "..", "denied"] and "rule" not in offered(played.asked[1])
    assert played.asked[0]["offers"][2]["rules"] == ("bash(ls *)",)
    [file] = (config.load().data / "permissions").iterdir()
    assert file.read_text().endswith("\nbash(ls *)\n")
    assert attempt("sh 'ls -d .'").said == ["."]
    workshop.agent(TRY + "sh 'ls'", "theirs")
    assert play("theirs").printed == ["denied"]
    monkeypatch.chdir(workshop.home)
    assert play("mine").printed == ["denied"]


def test_the_model_gets_the_reason_for_a_no(workshop, server, attempt):
    server.script(Say(calls=[("bash", {"command": "ls"})]), "Very well.")
    attempt("models.loop(messages.new():user('go'), { tools = { 'bash' } })", ["No, use find"])
    assert 'the operator said no, and added: "use find"' in server.requests[1].last
    assert "follow what they added" in server.requests[1].last
    assert "another way" not in server.requests[1].last


@pytest.mark.slow
def test_workshop_answer_takes_the_same_offers(workshop, attempt):
    run = attempt("sh 'ls -d .' sh 'ls -d ..' sh 'ls > a'", park=True).run
    waiting = workshop("answer", run, "rule")
    assert waiting.out == ".\n..\n" and "or run (for this run: every bash call)" in waiting.err
    assert "offers only" in workshop("answer", run, "rule").err
    assert workshop("answer", run, "no", "thanks").out == "denied\n"


def test_so_does_a_python_callback(attempt):
    attempt("sh 'ls -d .'")
    api.run("mine", approve=lambda asked: next(it for it in asked.offers if it.answer == "rule"))
    assert play("mine").printed[0].strip() == "."


def test_the_sandbox_frees_edits_and_commands_but_not_what_is_trusted_later(attempt, has_sandbox):
    code = """
        put 'src/a' sh 'cat src/a'
        put 'workshop.toml' put 'agents/a.md' put 'Agents/a.md' put '.git/config' put '../a'
    """
    first, *rest = attempt(code, sandbox=True).said
    assert first.startswith("Created") and rest == ["x", *["denied"] * 5]


def test_rules_hold_in_the_sandbox(workshop, attempt, has_sandbox):
    rules(workshop, 'sandbox = true\ndeny = ["read(.env)", "edit(kept)", "bash(rm *)"]')
    workshop.write("deep/.env", "plum")
    kept = workshop.write("kept", "as it was")
    said = attempt("sh 'echo in; cat deep/.env; echo > kept; true' sh 'rm kept'").said
    assert said[0].startswith("in") and "plum" not in said[0] and said[1] == "denied"
    assert kept.read_text() == "as it was"


def test_no_pattern_lets_a_command_out_of_the_sandbox(attempt, has_sandbox):
    code = "try('bash', { command = 'ls', outside = true })"
    played = attempt(code, [], sandbox=True, allow=("bash(ls *)",))
    assert played.said == ["denied"] and offered(played.asked[0]) == ["once", "run", "no"]


def test_the_command_that_was_answered_with_the_sandbox_runs_inside(workshop, attempt, has_sandbox):
    played = attempt("sh 'touch ../out in; true' put 'a'", ["sandbox"])
    assert len(played.asked) == 1 and (workshop.project / "in").exists()
    assert not (workshop.project.parent / "out").exists()
    assert played.of_kind("permissions_changed")[-1]["mode"] == "sandbox"


def test_the_setting_frees_no_untrusted_agent(workshop, lua, has_sandbox):
    rules(workshop, "sandbox = true")
    assert lua(TRY + "sh 'true' put 'a'").printed == ["denied", "denied"]


def test_a_sandbox_that_cannot_be_had_frees_nothing(attempt, monkeypatch):
    async def refuse():
        return "no namespaces"

    monkeypatch.setattr(process, "probe", refuse)
    played = attempt("sh 'true' put 'a'", [], sandbox=True)
    assert played.said == ["denied", "denied"]
    assert not any("sandbox" in offered(asked) for asked in played.asked)
    [warning] = played.of_kind("warning")
    assert warning["message"].endswith("approvals are needed as usual: no namespaces")
