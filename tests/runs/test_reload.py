"""Going on with an edited file: the conversation stays, and only what changed is done."""

import asyncio
import shutil

import pytest
from support.server import Fail, Say

import workshop as api
from workshop import events
from workshop.agentfile import catalog
from workshop.types.options import Post

pytestmark = pytest.mark.slow

CHAT = """
local talk = messages.new():system('Be brief.')
local turns = 0
while true do
  local text, available = user_input()
  if not available then return end
  turns = turns + 1
  pcall(models.loop, talk:user(text))
  -- end of turn
end
"""
ROLL = "tools.add{ name = 'roll', run = function() return 4 end }\n"


def contents(request):
    return [message["content"] for message in request.messages]


def edited(old, new):
    return CHAT.replace(old, new)


@pytest.fixture
def talked(workshop):
    """The id of a chat of two turns."""
    workshop.agent(CHAT)
    return api.run("test", "one", messages=["two"]).id


def log_of(workshop, run):
    return workshop.journal().entries(run, superseded=True)


def test_a_new_prompt_and_tool_apply_from_the_next_message(workshop, server, talked):
    workshop.agent(ROLL + edited("Be brief.", "Be kind.").replace("-- end of turn", "print(turns)"))
    assert api.resume(talked, reload=True).status == "completed"
    assert len(server.requests) == 2
    assert workshop("resume", talked, "three").out == "echo: three\n3\n"
    assert contents(server.requests[-1]) == [
        *("Be kind.", "one", "echo: one", "two", "echo: two", "three")
    ]
    assert server.requests[-1].tools == ["roll"]
    shown = workshop("show", talked).out
    assert [shown.count(f"echo: {word}") for word in ("one", "two", "three")] == [1, 1, 1]


@pytest.mark.parametrize(("offer", "name"), [(ROLL, "roll"), ("tools.add('ls')", "ls")])
def test_a_tool_that_was_used_can_be_removed_and_its_results_stay(workshop, server, offer, name):
    workshop.agent(offer + CHAT)
    server.script(Say(calls=[(name, {})]), "Done.")
    run = api.run("test", "one").id
    before = contents(server.requests[-1])
    workshop.agent(CHAT)
    for word in ("two", "three"):
        api.resume(run, word, reload=True)
        assert contents(server.requests[-1])[:6] == [*before, "Done.", "two"]
    assert (server.requests[-1].tools, len(server.requests)) == ([], 4)
    assert workshop("replay", run).code == 0


def test_a_reloaded_chat_forks_replays_and_reloads_again(workshop, server, talked):
    for word in ("kind", "terse"):
        workshop.agent(edited("brief", word))
        assert api.resume(talked, word, reload=True).text == f"echo: {word}"
    assert len(server.requests) == 4
    assert workshop("fork", talked, "--at", "2", "other").out == "echo: other\n"
    assert contents(server.requests[-1]) == ["Be terse.", "one", "echo: one", "other"]
    assert workshop("replay", talked, "--agent", "test").code == 0


def test_a_file_that_now_has_the_name_takes_over_from_the_built_in(workshop, server):
    run = api.run("chat", "one").id
    workshop.agent(CHAT, "chat")
    api.resume(run, "two", reload=True)
    assert contents(server.requests[-1]) == ["Be brief.", "one", "echo: one", "two"]


def test_a_built_in_is_found_by_name_after_an_upgrade_has_moved_it(workshop, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(catalog, "BUILTIN", shutil.copytree(catalog.BUILTIN, tmp_path / "old"))
        run = api.run("chat", "one").id
    shutil.rmtree(tmp_path / "old")
    assert api.resume(run, "two", reload=True).text == "echo: two"


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (CHAT + "end", "agents/test.md:"),
        (edited("-- end of turn", "assert(turns < 2)"), "after 2 messages: agents/test.md:14"),
        (edited("-- end of turn", "models.infer('title')"), "test.md:14: it asks for a model"),
        (edited("-- end of turn", "tools.call('bash', {command = ': > x'})"), "the tool bash"),
        (edited("-- end of turn", "ui.ask('Well?')"), "the question 'Well?'"),
        (edited("-- end of turn", "store.write('a', 'b') if turns then return end"), "ends there"),
        (edited("pcall(models.loop, talk:user(text))", ""), "no longer asks for the reply"),
        (edited("user(text))", "user(text), { tool = {} })"), "its loop failed: agents/test.md:13"),
    ],
)
def test_a_broken_or_unfitting_file_leaves_the_run_as_it_was(
    workshop, server, talked, code, complaint
):
    before = log_of(workshop, talked)
    workshop.agent(code)
    with pytest.raises(api.WorkshopError) as refusal:
        api.resume(talked, "three", reload=True, allow="all")
    assert complaint in str(refusal.value)
    assert log_of(workshop, talked) == before and len(server.requests) == 2
    assert not list(workshop.home.rglob("a")) and not (workshop.project / "x").exists()
    assert api.resume(talked, "three").text == "echo: three"


def test_history_repeats_no_side_effect_even_if_its_wording_changes(workshop, server):
    step = "tools.call('bash', {command = 'echo old >> log'}) store.append('notes', 'old')"
    workshop.agent(edited("-- end of turn", step))
    run = api.run("test", "one", allow="bash", store="notes").id
    workshop.agent(edited("-- end of turn", step.replace("old", "new")))
    api.resume(run, "two", reload=True, allow="bash")
    assert (workshop.project / "log").read_text() == "old\nnew\n"
    assert (workshop.project / "notes/notes").read_text() == "oldnew"


@pytest.mark.parametrize(("kind", "count"), [("run", "3"), ("agent", "1")])
def test_new_store_changes_in_history_reach_only_the_runs_own_store(workshop, kind, count):
    workshop.agent(CHAT, front=f"store: {kind}")
    run = api.run("test", "one", messages=["two"]).id
    counting = "print(store.update('n', function(n) return (n or 0) + 1 end))"
    workshop.agent(edited("-- end of turn", counting), front=f"store: {kind}")
    done = workshop("resume", run, "three", "--reload")
    assert done.out == f"echo: three\n{count}\n"
    assert ("2 changes to the store" in done.err) == (kind == "agent")


def test_new_set_up_code_may_read_and_prepare(workshop, server, talked):
    workshop.write("STYLE.md", "No adverbs.")
    set_up = """
        if not store.exists('notes') then store.write('notes', 'none yet') end
        local style = tools.call('read', { path = 'STYLE.md' })
    """
    workshop.agent(set_up + edited("'Be brief.'", "style .. store.read('notes')"))
    api.resume(talked, "three", reload=True)
    system = contents(server.requests[-1])[0]
    assert "No adverbs." in system and system.endswith("none yet")
    assert [path.read_text() for path in workshop.home.rglob("notes")] == ["none yet"]


@pytest.mark.parametrize("is_read_at_first", [True, False])
def test_a_file_that_is_read_before_the_first_message_is_todays(workshop, server, is_read_at_first):
    workshop.write("rules.md", "First.")
    reading = edited("'Be brief.'", "tools.call('read', { path = 'rules.md' })")
    workshop.agent(reading if is_read_at_first else edited("'Be brief.'", "'Be plain.'"))
    run = api.run("test", "one").id
    workshop.agent(reading)
    for rules in ("Second.", "Third."):
        workshop.write("rules.md", rules)
        api.resume(run, "more", reload=True)
        assert contents(server.requests[-1])[0] == rules


@pytest.mark.parametrize("front", ["", "store: run"])
def test_a_new_write_before_the_history_does_not_erase_it(workshop, front):
    chat = edited("-- end of turn", "store.append('log', text .. ';') print(store.read('log'))")
    workshop.agent(chat, front=front)
    run = api.run("test", "one").id
    workshop.agent("store.write('log', 'head;')" + chat, front=front)
    assert workshop("resume", run, "two", "--reload").out.endswith("head;one;two;\n")


def test_sub_agents_and_instructions_are_todays(workshop, server):
    workshop.agent("""
        local rules = workspace.instructions()
        while select(2, user_input()) do print(agents.run('helper'), rules) end
    """)
    workshop.agent("return 'old'", "helper")
    run = api.run("test", "one").id
    workshop.agent("return 'new'", "helper")
    workshop.write("AGENTS.md", "Use tabs.")
    out = workshop("resume", run, "two", "--reload").out
    assert out.startswith("new\t") and "Use tabs." in out and "old" not in out


def test_the_turn_that_failed_is_asked_again_under_the_new_prompt(workshop, server):
    workshop.agent(CHAT.replace("pcall(models.loop, ", "models.loop("))
    server.script("first", Fail(400, "no"))
    with pytest.raises(api.RunFailed) as failure:
        api.run("test", "one", messages=["two", "three"])
    workshop.agent(edited("brief", "kind"))
    api.resume(failure.value.result.id, reload=True)
    assert contents(server.requests[-1]) == [
        *("Be kind.", "one", "first", "two", "echo: two", "three")
    ]


def test_tool_calls_and_commands_of_earlier_turns_stay(workshop, server):
    command = "commands.add('note', 'Note', function() models.infer('aside') end)\n"
    workshop.agent(command + "tools.add('bash')" + CHAT)
    server.script(Say(calls=[("bash", {"command": "echo x >> log; echo done"})]), "Ran it.")

    async def talk(shop, run):
        await run.send("run it")
        await idle(run, after="assistant_reply")
        run.post(Post("command", name="note"))
        await idle(run, after="assistant_reply")
        workshop.agent("tools.add('bash')" + edited("brief", "kind"))
        await run.reload()
        await idle(run, after="reloaded")
        assert list(run.state.commands) == ["compact"]
        await run.send("and now?")

    live(talk, allow="bash")
    assert contents(server.requests[-1])[:2] == ["Be kind.", "run it"]
    assert "done" in contents(server.requests[-1])[3] and len(server.requests) == 4
    assert (workshop.project / "log").read_text() == "x\n"


async def idle(run, after):
    """Read events until the agent asks for input, once an event of that kind has come."""
    heard = []
    async for event in run.events():
        heard.append(event)
        if isinstance(event, events.InputRequested) and after in (it.kind for it in heard):
            return heard


def live(talk, **flags):
    async def attend():
        async with api.Workshop() as shop:
            run = await shop.start("test", attended=True, **flags)
            await talk(shop, run)
            await run.end_input()
            return await run.result()

    return asyncio.run(attend())


def test_a_live_reload_waits_for_the_turn_and_keeps_what_is_queued(workshop, server):
    workshop.agent(CHAT)
    server.script(Say("slow", delay=0.2))

    async def talk(shop, run):
        await run.send("one")
        async for event in run.events():
            if event.kind == "round_started":
                break
        workshop.agent(edited("brief", "kind"))
        await run.reload()
        await run.send("two")
        await idle(run, after="reloaded")

    live(talk)
    assert [contents(request) for request in server.requests] == [
        ["Be brief.", "one"],
        ["Be kind.", "one", "slow", "two"],
    ]


def test_a_live_run_continues_as_it_was_when_a_reload_is_refused(workshop, server):
    workshop.agent(CHAT)

    async def talk(shop, run):
        await run.send("one")
        await idle(run, after="assistant_reply")
        workshop.agent(edited("-- end of turn", "boom()"))
        await run.reload()
        async for event in run.events():
            if isinstance(event, events.ReloadRefused):
                assert "test.md:14" in event.message and "boom" in event.message
                break
        await run.send("two")

    assert live(talk).text == "echo: two"


def test_a_live_reload_takes_an_edited_python_tool(workshop):
    tool = workshop.home / "tools/word.py"
    tool.parent.mkdir()
    tool.write_text('def word() -> str:\n    """A word."""\n    return "old"\n')
    workshop.agent("while select(2, user_input()) do last = tools.call('word') end return last")

    async def talk(shop, run):
        await run.send("one")
        await idle(run, after="tool_result")
        tool.write_text(tool.read_text().replace("old", "new"))
        await run.reload()
        await run.send("two")

    assert live(talk, allow="word").text == "new"


def test_a_loose_replay_lets_the_wording_change_but_not_the_course(workshop):
    workshop.agent("return models.infer('Name a fruit')")
    workshop("run", "test", "-n", "good")
    loosely = ("replay", "good", "--agent", "test", "--loose")
    workshop.agent("return models.infer('Please name one fruit')")
    assert (workshop(*loosely).code, workshop(*loosely[:-1]).code) == (0, 1)
    for code in ("models.infer('a') return models.infer('b')", "return models.infer('a') .. '!'"):
        workshop.agent(code)
        assert workshop(*loosely).code == 1
