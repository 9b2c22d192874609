"""new, check and --help, through the real command."""


def test_the_starter_runs_its_tool(workshop, server):
    from support.server import Say

    assert "workshop run helper" in workshop("new", "helper").out
    server.script(Say(calls=[("count_words", {"text": "a b c"})]))
    assert workshop("run", "helper", "hi").out == "echo: 3\n"


def test_new_never_overwrites_or_strays(workshop):
    mine = workshop.write("agents/Mine.MD", "Be brief.")
    for name in ("mine", "../out", "README"):
        assert workshop("new", name).code == 2
    assert list(workshop.project.rglob("*.*")) == [mine] and mine.read_text() == "Be brief."


def test_check_fails_for_faults_and_not_for_warnings(workshop, server):
    workshop.write("agents/odd.md", "---\ncolor: red\n---\nBe brief.")
    done = workshop("check")
    assert done.code == 0 and "agents/odd.md:2: warning: " in done.out
    done = workshop("check", "absent", workshop.agent("store.wirte()"))
    assert done.code == 2 and "absent" in done.err and done.out.startswith("agents/test.md:7: ")
    assert not server.requests and not server.gets


def test_help_tells_what_the_agent_takes(workshop):
    front = """
        description: Counts
        args: {n: {type: integer, default: 3}}
        models: {judge: {description: Decides}}
        input: {path: a, description: A text}
    """
    workshop.agent("return 1", front=front)
    out = workshop("run", "-m", "lab/m", "test", "--help").out
    for part in ("--quiet", "Counts", "n=INTEGER", "default: 3", "judge=MODEL", "A text"):
        assert part in out
    assert workshop("run", "--help").code == 0
