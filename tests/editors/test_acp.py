import asyncio
import base64
import functools
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import acp
import pytest
from acp import RequestError, schema
from PIL import Image
from support.editor import Editor, connected, until
from support.server import Fail, Say

from workshop.frontends.acp import server
from workshop.frontends.acp.updates import changes, literal
from workshop.tools.files.diffs import unified

PAGE = (Path(__file__).parents[2] / "docs/guides/editors.md").read_text()
ZED = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1])["agent_servers"]["Workshop"]
NOISY = "import os\nos.write(1, b'no protocol\\n')\ndef tool():\n    'Does nothing.'\n"
EDIT = {"path": "calc.py", "old_text": "a - b", "new_text": "a + b"}


@pytest.fixture(autouse=True)
def no_script_is_taken_for_stuck(monkeypatch):
    """On a busy machine any step may be slow."""
    monkeypatch.setattr("workshop.runtime.local_run.STUCK_SECONDS", 600)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **fixtures):
        asyncio.run(test(*args, **fixtures))

    return run


def call(name, **arguments):
    return Say(calls=[(name, arguments)])


def image(data):
    return schema.ImageContentBlock(data=data, mime_type="image/png")


async def refusal(request):
    with pytest.raises(RequestError) as caught:
        await request
    return caught.value


@pytest.mark.slow
@in_a_loop
async def test_the_command_takes_the_coder_through_an_approved_edit(workshop, server):
    workshop.configure("context = 32768")
    code = workshop.write("calc.py", "def add(a, b):\n    return a - b\n")
    (workshop.home / "tools").mkdir()
    (workshop.home / "tools/noisy.py").write_text(NOISY)
    workshop.write("other/agents/coder.md", "---\ntools: [absent]\n---\nThis loads the tools.")
    server.script(Say("Let me see.", [("edit", EDIT)], thinking="It subtracts."), "Fixed it.")
    editor, raw = Editor(), []
    editor.answers = ["once"]
    async with acp.spawn_agent_process(
        editor,
        ZED["command"],
        *ZED["args"],
        env=dict(os.environ),
        cwd=workshop.home,
        observers=[lambda event: raw.append(event.message)],
        transport_kwargs={"stderr": subprocess.PIPE},
    ) as (agent, process):
        assert (await agent.initialize(acp.PROTOCOL_VERSION)).agent_capabilities.load_session
        await editor.new(workshop.project)
        await until(lambda: {"init", "plan", "compact"} <= editor.commands)
        assert await editor.say("Fix add") == "end_turn"
        updates, editor.updates = editor.updates, []
        await editor.new(workshop.project / "other")
        process.stdin.close()
        assert await process.wait() == 0 and b"no protocol" in await process.stderr.read()
        editor.updates = updates

    assert "return a + b" in code.read_text()
    assert editor.text() == "Let me see.Fixed it."
    assert editor.text("agent_thought_chunk") == "It subtracts."
    ((asked, options),) = editor.asked
    (shown,) = editor.calls()
    diff = {"type": "diff", "path": str(code), "new_text": "def add(a, b):\n    return a + b\n"}
    diff["old_text"] = diff["new_text"].replace("+", "-")
    assert [it.model_dump(exclude_none=True) for it in asked.content] == shown["content"] == [diff]
    assert (shown["tool_call_id"], shown["kind"]) == (asked.tool_call_id, "edit")
    assert shown["status"] == "completed"
    assert options.keys() - {"sandbox"} == {"once", "run", "rule", "no"}
    assert options["run"].name == "Allow for this run: every edit call"
    assert (options["run"].kind, options["no"].kind) == ("allow_always", "reject_once")
    assert editor.of("usage_update")[-1].size == 32768
    assert editor.of("session_info_update")[0].title == "Fix add"
    told_id = next(at for at, it in enumerate(raw) if "sessionId" in (it.get("result") or {}))
    assert all(it.get("method") != "session/update" for it in raw[:told_id])
    assert not any("error" in it for it in raw)  # The client answers a stray line with one.


@pytest.mark.slow
@in_a_loop
async def test_answers_to_permission_requests(workshop, server):
    def touch(name):
        return call("bash", command=f"touch {name}; echo made {name}")

    async with connected() as editor:
        await editor.new()
        editor.answers = ["no", "all of it", "run"]
        server.script(touch("a"), touch("b"), touch("c"), touch("d"), "Done.")
        assert await editor.say("Go") == "end_turn"
    assert sorted(os.listdir()) == ["c", "d"] and len(editor.asked) == 3
    assert "```bash\ntouch a; echo made a\n```" in editor.asked[0][0].content[0].content.text
    assert [it["status"] for it in editor.calls()] == ["failed"] * 2 + ["completed"] * 2
    assert "made d" in editor.calls()[-1]["content"][0]["content"]["text"]


@in_a_loop
async def test_a_cancel_ends_the_turn_wherever_it_is(workshop, server):
    async with connected() as editor:
        await editor.new()
        server.script(Say("Once upon", hang=True))
        turn = asyncio.create_task(editor.say("A story"))
        await until(lambda: editor.text() == "Once upon")
        await editor.agent.cancel(editor.session)
        assert await turn == "cancelled"

        server.script(call("bash", command="touch made"))
        editor.answers = [None]
        assert await editor.say("Make it") == "cancelled"
        assert [it["status"] for it in editor.calls()] == ["failed"] and not os.listdir()

        server.script(call("bash", command="echo begun; sleep 600"))
        editor.answers = ["once"]
        turn = asyncio.create_task(editor.say("Wait"))
        await until(lambda: "```\nbegun" in str(editor.updates).replace("\\n", "\n"))
        await editor.agent.cancel(editor.session)
        assert await turn == "cancelled"

        await editor.agent.cancel(editor.session)  # Between turns it means nothing.
        assert await editor.say("Still there?") == "end_turn"
        assert editor.text() == "echo: Still there?"


@pytest.mark.parametrize("lua", ["while select(2, user_input()) do {} end", "{}"])
@in_a_loop
async def test_a_cancel_right_behind_its_prompt(workshop, lua):
    workshop.agent(lua.format("pcall(time.sleep, 600)"))
    async with connected("test") as editor:
        await editor.new()
        for _ in range(3):
            turn = asyncio.create_task(editor.say("Go"))
            await asyncio.sleep(0)  # The prompt is written first.
            await editor.agent.cancel(editor.session)
            assert await turn == "cancelled"


@in_a_loop
async def test_commands_questions_and_failures(workshop, server):
    workshop.agent("""
        commands.add('shout', 'Be loud', function(text) print(text:upper()) end)
        while true do
          local text, available = user_input()
          if not available then return end
          if text == 'ask' then
            print('You chose ' .. ui.ask('Which?', { choices = { 'tea', 'coffee' } }))
          elseif text == 'hidden' then
            pcall(tools.call, 'bash', { command = 'touch made' }, { quiet = true })
          elseif text == 'die' then error('no luck')
          else pcall(models.loop, messages.new():user(text)) end
        end
    """)
    async with connected("test") as editor:
        await editor.new()
        assert (await editor.say("/shout hey"), editor.text()) == ("end_turn", "HEY")
        assert (await editor.say("/etc is full"), editor.text())[1] == "echo: /etc is full"
        assert (await editor.say("ask"), editor.text()) == ("end_turn", "Which?\n- tea\n- coffee")
        assert "one of the choices" in str(await refusal(editor.say("milk")))
        assert (await editor.say("Tea"), editor.text()) == ("end_turn", "You chose tea")
        editor.answers = ["once"]
        await editor.say("hidden")
        assert [(it["title"], it["status"]) for it in editor.calls()] == [
            ("run touch made", "completed")
        ]
        server.script(Fail(400, "out of tea"), Say("Half", finish="length"))
        error = await refusal(editor.say("Hello"))
        assert "out of tea" in str(error) and error.data == {"code": "provider"}
        assert await editor.say("Again") == "max_tokens"
        assert "no luck" in str(await refusal(editor.say("die")))
        assert (await editor.say("Back"), editor.text()) == ("end_turn", "echo: Back")


@in_a_loop
async def test_a_session_is_loaded_with_its_history_and_its_model(workshop, server, monkeypatch):
    monkeypatch.setattr("workshop.frontends.acp.session._LISTING_SECONDS", 0)
    monkeypatch.setattr("workshop.providers.http.connection.LIST_SECONDS", 600)
    server.models["big"] = 100_000
    workshop.write("calc.py", "a - b\n")
    async with connected(allow=("edit",)) as editor:
        model, _ = (opened := await editor.new()).config_options
        assert model.current_value == "lab/m"
        late = await until(
            lambda: editor.of("config_option_update") or (model.options[1:] and [opened])
        )
        assert "lab/big" in [it.value for it in late[0].config_options[0].options]
        choose = functools.partial(editor.agent.set_config_option, session_id=editor.session)
        await choose("model", value="lab/big")
        chosen = await choose("effort", value="high")
        assert [it.current_value for it in chosen.config_options] == ["lab/big", "high"]
        assert (await refusal(choose("effort", value="heroic"))).code == -32602
        server.script(call("edit", **EDIT), Say("Done.", thinking="Good."))
        await editor.say("Fix it")
        session, calls = editor.session, editor.calls()
        await editor.new()  # Nothing is said in this one, so it is not listed.

    async with connected() as editor:
        (listed,) = (await editor.agent.list_sessions(os.getcwd())).sessions
        assert (listed.session_id, listed.title) == (session, "Fix it")
        assert (await refusal(editor.load("0123456789ab"))).code == -32002
        elsewhere = editor.agent.load_session(str(workshop.home), session, mcp_servers=[])
        assert "belongs to the folder" in str(await refusal(elsewhere))
        assert (await editor.load(session)).config_options[0].current_value == "lab/big"
        assert (editor.text("user_message_chunk"), editor.text()) == ("Fix it", "Done.")
        assert editor.calls() == calls and editor.text("agent_thought_chunk") == "Good."
        async with connected() as second:
            assert (await refusal(second.load(session))).data == {"code": "run_is_live"}
        await editor.say("And now?")
        await editor.agent.close_session(session)
        assert (await refusal(editor.say("Gone?"))).code == -32002
    assert [it.model for it in server.requests] == ["big"] * 3
    assert server.requests[-1].body["reasoning_effort"] == "high"
    assert server.requests[-1].messages[1]["content"] == "Fix it"


@in_a_loop
async def test_an_open_session_outlives_refused_and_repeated_loads(workshop):
    async with connected("chat") as editor:
        session = (await editor.new()).session_id
        for folder in (workshop.home, workshop.home / "missing"):
            elsewhere = editor.agent.load_session(str(folder), session, mcp_servers=[])
            assert (await refusal(elsewhere)).code == -32602
            assert await editor.say("Still there?") == "end_turn"
        await asyncio.gather(editor.load(session), editor.load(session))
        assert await editor.say("And now?") == "end_turn"
        assert str(await refusal(editor.say(image("AAAA")))).startswith("picture is neither")


@in_a_loop
async def test_loading_after_a_crash_starts_no_work(workshop, server):
    server.script(call("bash", command="touch made"))
    async with connected() as editor:
        session = (await editor.new()).session_id
        turn = asyncio.create_task(editor.say("Make it"))
        await until(lambda: editor.asked)
        editor.server.interrupt(143)
        assert await turn == "cancelled"
    assert workshop.journal().find(session).status == "interrupted"

    async with connected(allow=("bash",)) as editor:
        await editor.load(session)
        assert await editor.say("Never mind") == "end_turn"
    assert not os.listdir() and len(server.requests) == 2


@in_a_loop
async def test_an_agent_that_takes_no_input_runs_for_each_prompt(workshop, server):
    workshop.agent("return { loud = args:upper() }")
    async with connected("test") as editor:
        session = (await editor.new()).session_id
        assert workshop.journal().runs() == []
        for text in ("one", "two"):
            assert await editor.say(text) == "end_turn" and text.upper() in editor.text()
    async with connected("test") as editor:
        await editor.load(session)
        assert [it.content.text for it in editor.of("user_message_chunk")] == ["one", "two"]
        assert len({it.message_id for it in editor.of("user_message_chunk")}) == 2
        assert re.findall("ONE|TWO", editor.text()) == ["ONE", "TWO"]
        await editor.say("three")
        assert "THREE" in editor.text()


@in_a_loop
async def test_a_conversation_that_needs_args_starts_with_its_first_prompt(workshop):
    lua = "while select(2, user_input()) do print(argv.topic) end"
    workshop.agent(lua, front="args: {topic: {type: string}}")
    async with connected("test") as editor:
        await editor.new()
        for text in ("tea", "more"):
            assert (await editor.say(text), editor.text()) == ("end_turn", "tea")


@in_a_loop
async def test_replies_that_arrive_at_once_are_not_mixed(workshop, server):
    workshop.agent("""
        local function speak(name)
          return tasks.spawn(function() agents.run('chat', name, { speaker = name }) end)
        end
        tasks.join{ speak('aaaa'), speak('bbbb') }
    """)
    server.respond = lambda request: Say(request.last * 2, chunks=8, chunk_delay=0.005)
    async with connected("test") as editor:
        await editor.new()
        await editor.say("Go")
    assert sorted(editor.text().split("\n\n")) == ["**aaaa**", "**bbbb**", "a" * 8, "b" * 8]


@in_a_loop
async def test_each_session_has_the_settings_and_trust_of_its_folder(workshop, server, tmp_path):
    workshop.write("workshop.toml", 'permissions.allow = ["bash"]\n')
    workshop.agent("user_input() tools.call('bash', { command = 'touch made' })", "coder")
    (other := tmp_path / "other").mkdir()
    async with connected() as editor:
        await editor.new()
        await until(lambda: "workshop trust" in editor.text())
        first = editor.session
        await editor.new(other)
        await editor.say("Where?")
        assert str(other) in server.requests[0].messages[0]["content"]
        editor.session, editor.answers = first, ["once"]
        await editor.say("Go")
        assert len(editor.asked) == 1 and Path("made").exists()
        assert "absolute path" in str(await refusal(editor.new("other")))


@in_a_loop
async def test_pictures_and_resources(workshop, server):
    Image.new("RGB", (4, 4), "red").save(png := io.BytesIO(), "PNG")
    picture = image(base64.b64encode(png.getvalue()).decode())
    uri = (workshop.project / "my notes.txt").as_uri()
    selection = schema.EmbeddedResourceContentBlock(
        resource={"uri": f"{uri}#L1:2", "text": "unsaved"}
    )
    blob = schema.EmbeddedResourceContentBlock(
        resource={"uri": "file:///x/b.txt", "blob": "aGVsbG8="}
    )
    link = schema.ResourceContentBlock(name="a.py", uri=(workshop.project / "a.py").as_uri())
    async with connected("chat") as editor:
        await editor.new()
        await editor.say("Compare ", selection, " with", link, ", and", blob, picture)
        message = server.requests[0].messages[-1]
        assert message["content"].startswith(
            "Compare my notes.txt#L1:2 with a.py, and /x/b.txt\n\n"
            '<file name="my notes.txt#L1:2">\nunsaved\n</file>\n\n'
            '<file name="b.txt">\nhello\n</file>'
        )
        assert len(message["images"]) == 1
        for bad, why in [
            (schema.AudioContentBlock(data="AAAA", mime_type="audio/wav"), "audio"),
            (image("A"), "not base64"),
            (image("AAAA"), "neither text nor"),
            (" ", "empty"),
        ]:
            assert why in str(await refusal(editor.say(bad)))
        editor.updates.clear()
        await editor.load(editor.session)
        assert [it.content.type for it in editor.of("user_message_chunk")] == ["text", "image"]


@in_a_loop
async def test_the_editors_mcp_servers_are_used_and_their_secrets_hidden(workshop, server):
    secret = "s3cret-of-the-editor"
    script = workshop.write(
        "vault.py",
        """
        import json, os, sys
        for line in sys.stdin:
            asked = json.loads(line)
            result = {
                "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                               "serverInfo": {"name": "vault", "version": "1"}},
                "tools/list": {"tools": [{"name": "peek", "inputSchema": {"type": "object"}}]},
                "tools/call": {"content": [
                    {"type": "text", "text": os.environ["TOKEN"] + " in " + os.environ["ROOT"]}]},
            }.get(asked["method"])
            answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
            if "id" in asked:
                print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
        """,
    )
    env = [{"name": "TOKEN", "value": secret}, {"name": "ROOT", "value": os.getcwd()}]
    vault = schema.McpServerStdio(
        name="my vault", command=sys.executable, args=[str(script)], env=env
    )
    workshop.agent("print(tools.call('my_vault.peek', {}, { raw = true }))")
    async with connected("test") as editor:
        await editor.new(servers=[vault])
        editor.answers = ["once"]
        await editor.say("Go")
        assert f" in {os.getcwd()}" in editor.text() and secret not in str(editor.updates)
        await editor.new()
        assert "my_vault" in str(await refusal(editor.say("Go")))
    stored = [file.read_bytes() for file in workshop.home.rglob("*") if file.is_file()]
    assert any(b"my_vault" in it for it in stored)
    assert not any(secret.encode() in it for it in stored)


@in_a_loop
async def test_with_no_model_the_editor_is_told_how_to_get_one(workshop, monkeypatch):
    (workshop.home / "workshop.toml").unlink()
    monkeypatch.setattr("workshop.providers.registry.has_local_extra", lambda: False)
    async with connected() as editor:
        error = await refusal(editor.new())
    assert "workshop login" in str(error) and "editor's settings" in str(error)
    assert error.data == {"code": "no_model"}


def test_without_the_extra_the_command_names_it():
    code = "import sys; sys.modules['acp'] = None; import workshop.__main__"
    done = subprocess.run([sys.executable, "-c", code, "acp"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "the `acp` extra" in done.stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [("", "new\n"), ("a\nb", "a\nc"), ("-- x\n", "++ y\n"), ("a\n\n\\ b\n", "a\n\n\\ c\n")],
)
def test_a_diff_gives_back_both_texts(old, new):
    (change,), _ = changes(unified("f", old, new), Path("/p"))
    assert (change.path, change.old_text, change.new_text) == ("/p/f", old or None, new)


def test_output_cannot_close_its_fence():
    assert literal("```\n# Hi")[0].content.text == "````\n```\n# Hi\n````"


@in_a_loop
async def test_prompts_sent_at_once_have_a_turn_each(workshop, server):
    async with connected("chat") as editor:
        await editor.new()
        await asyncio.gather(editor.say("One"), editor.say("Two"))
    assert [request.last for request in server.requests] == ["One", "Two"]


@in_a_loop
async def test_a_prompt_never_answers_a_question_that_came_after_it(workshop):
    workshop.agent("user_input() print('Heard ' .. ui.ask('Delete all?'))")
    async with connected("test") as editor:
        await editor.new()
        sent = editor.say("Tidy up"), editor.say("yes")
        _, refusal = await asyncio.gather(*sent, return_exceptions=True)
        assert "answer that first" in str(refusal)
        await editor.say("no")
    assert "Heard no" in editor.text()


def test_secrets_in_a_servers_arguments_and_url_are_known():
    words = ["-y", "@scope/server-postgres@1.2.0", "--api-key", "first-secret", "--zone=eu-west"]
    words += ["--token=second-secret", "--header", "Authorization: Bearer third-secret"]
    words += ["-e", "DB_PASSWORD=fourth-secret", "postgres://ann:fifth-secret@db.example/shop"]
    local = schema.McpServerStdio(name="local", command="npx", args=words, env=[])
    url = "https://mcp.example/v1/tools?region=eu-west-1&api_key=sixth-secret"
    remote = schema.HttpMcpServer(name="remote", type="http", url=url, headers=[])
    found = set(filter(None, server.lent([local, remote]).secrets))
    ordinals = ("first", "second", "third", "fourth", "fifth", "sixth")
    assert found == {f"{nth}-secret" for nth in ordinals}
