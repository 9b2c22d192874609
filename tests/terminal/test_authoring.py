import signal

import pytest
from support.server import Say
from support.terminal import CTRL_D, CTRL_U, Terminal

pytestmark = pytest.mark.slow

FRONT = "args:\n  who: {type: string}\nmodels:\n  judge: {description: Judges}"
GREET = "print('%s ' .. argv.who) user_input() print(models.infer(models.get('judge'), 'rule'))"


def test_reload_and_new_keep_the_args_roles_and_model(workshop, server):
    workshop.agent(GREET % "hello", front=FRONT)
    with Terminal("run", "test", "--arg", "who=ann", "--role", "judge=lab/wise") as terminal:
        terminal.expect("hello ann").prompt().send("/model lab/other")
        workshop.agent("if then", front=FRONT)
        terminal.expect("test · lab/other").send("/reload")
        terminal.expect("✗ agents/test.md:").prompt()
        workshop.agent(GREET % "welcome", front=FRONT)
        terminal.send("/reload")
        terminal.expect("welcome ann").send("/new")
        terminal.until(lambda: terminal.text.count("welcome ann") == 2).send("go")
        terminal.expect("test has ended").expect("test · lab/other")
    assert server.requests[-1].model == "wise"


def test_reload_takes_the_file_that_now_has_the_name(chat, workshop):
    path = workshop.agent("print('my own') user_input()", name="chat")
    chat.send("/reload")
    chat.expect("built-in").expect("my own").prompt()
    path.unlink()
    chat.send("/new")
    chat.expect("New conversation with chat").prompt().send("hi")
    chat.expect("echo: hi")


def test_a_command_binds_roles_and_refuses_other_flags(chat, workshop, server):
    workshop.agent(GREET % "hello", front=FRONT)
    chat.send("/agent test --model lab/wise ann")
    chat.expect("--model can't be read here").send(f"{CTRL_U}/agent test --role judge=lab/wise ann")
    chat.expect("hello ann").expect("echo: rule")
    assert server.requests[-1].model == "wise"


def test_the_session_outlives_an_agent_that_a_command_started(chat, workshop):
    workshop.agent("error('boom ' .. argv.who)", name="my test", front=FRONT)
    chat.send("/agent my test --arg who='ann lee'")
    chat.expect("boom ann lee").expect("has ended").send("anyone?")
    chat.expect("This run has ended").prompt("anyone?")
    workshop.agent("return 'fixed for ' .. argv.who", name="my test", front=FRONT)
    chat.send(f"{CTRL_U}/reload")
    chat.expect("fixed for ann lee").send("/agent chat how's this")
    chat.expect("echo: how's this").prompt().type(CTRL_D)
    assert chat.finish() == 0


def test_a_signal_ends_a_session_that_has_no_run_left(chat, workshop):
    workshop.agent("return 'done'")
    chat.send("/agent test")
    chat.expect("has ended").process.kill(signal.SIGTERM)
    assert chat.finish() == 143


def test_a_fanout_shows_its_progress(workshop, server):
    server.respond = lambda request: Say("seen", hang=int(request.last) > 7)
    lua = "```lua\n{}\n```\n".format
    main = lua("local parts = {} for n = 1, 10 do parts[n] = n end fanout('### Review', parts)")
    arm = lua("return models.infer(tostring(item))")
    workshop.write("fan.md", f"---\npromptforge: 0\n---\n# Fan\n## Main\n{main}### Review\n{arm}")
    with Terminal("run", "fan.md") as terminal:
        terminal.expect("Review ━━━━━━━━━━───── 7 of 10")
        assert "seen" not in terminal.text


def test_a_projects_own_chat_is_announced_until_the_project_is_trusted(workshop):
    workshop.agent("print('my own') user_input()", name="chat")
    with Terminal(columns=300) as terminal:
        terminal.expect("`workshop trust` ends this warning")
    workshop("trust")
    with Terminal(columns=300) as terminal:
        assert "in place of" not in terminal.expect("my own").prompt().text


def test_a_command_that_replaces_a_built_in_one_is_announced_once(workshop):
    workshop.agent("""
        commands.add('model', 'Mine', function() print('my model') end)
        commands.add('other', 'Mine too', print)
        user_input()
    """)
    with Terminal("run", "test") as terminal:
        terminal.expect("! test has its own /model").prompt().send("/model")
        assert terminal.expect("my model").text.count("has its own") == 1


def test_text_that_looks_like_a_command_is_sent_with_a_warning(workshop):
    with Terminal("run", "chat", "/nope now", "-i") as terminal:
        terminal.expect("/nope is sent as text").expect("echo: /nope now").prompt()
        terminal.send("/agent chat /help").expect("/help is sent as text").expect("echo: /help")
    assert "sent as text" not in workshop("run", "chat", "/tmp is full").err
