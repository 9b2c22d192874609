import asyncio
import json

import pytest
from support.play import play
from support.server import Fail, Say
from support.workshop import wait_for

SHOUT = """
tools.add{ name = 'shout', description = 'Upper-case.', params = { text = 'string' },
           run = function(a) return a.text:upper() end }
local talk = messages.new():user('go')
"""


@pytest.fixture(autouse=True)
def nothing_is_refused(server):
    yield
    assert server.refused == []


def results(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


def test_a_tool_defined_on_the_spot(lua, server):
    server.script(
        Say("Let me.", calls=[("shout", {"text": "a"}), ("shout", {"text": "b"})]), "Done"
    )
    played = lua(SHOUT + "models.loop(talk) return json.encode(talk)")
    talk = json.loads(played.result)
    assert [record["role"] for record in talk] == ["user", "assistant", "tool", "tool", "assistant"]
    assert talk[1]["tool_calls"][0]["arguments"] == {"text": "a"}
    assert results(server.requests[1]) == ["A", "B"]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (("whisper", {}), "no tool 'whisper'"),
        (("shout", '{"text": '), "JSON"),
        (("shout", {"text": 5}), "text: 5 is not of type 'string'"),
        (("shout", ""), "'text' is a required property"),
    ],
)
def test_a_bad_call_runs_nothing_and_the_model_is_told(lua, server, call, told):
    server.script(Say(calls=[call]), "Sorry")
    assert lua(SHOUT + "models.loop(talk)").status == "completed"
    assert told in results(server.requests[1])[0]


def test_a_tool_with_no_parameters(lua, server):
    server.script(Say(calls=[("ping", "")]), "Done")
    lua("""
        tools.add{ name = 'ping', run = function(a) return { got = a } end }
        models.loop(messages.new():user('go'))
    """)
    parameters = server.requests[0].body["tools"][0]["function"]["parameters"]
    assert parameters == {"type": "object", "properties": {}, "required": []}
    assert results(server.requests[1]) == ['{"got":{}}']


def test_what_a_tool_raises_goes_to_the_model(lua, server):
    server.script(Say(calls=[("t", {})]), "Oh")
    lua("""
        tools.add{ name = 't', run = function() error('no luck', 0) end }
        models.loop(messages.new():user('go'))
    """)
    assert results(server.requests[1]) == ["Error: no luck"]


def test_repeated_call_ids_are_replaced(lua, server):
    call = ("shout", {"text": "a"}, "same")
    server.script(Say(calls=[call]), Say(calls=[call]), "Done")
    talk = json.loads(lua(SHOUT + "models.loop(talk) return json.encode(talk)").result)
    assert talk[2]["tool_call_id"] == "same" != talk[4]["tool_call_id"]


def test_a_loop_that_never_ends_is_stopped(lua, server):
    server.respond = lambda request: Say(calls=[("shout", {"text": "a"})])
    code = SHOUT + "return select(2, pcall(models.loop, talk)).kind"
    played = lua(code, front="max_tool_iterations: 3")
    assert (played.result, len(server.requests)) == ("tool_loop_exhausted", 3)
    assert "3 rounds" in played.of_kind("round_failed")[0]["message"]


def test_a_blank_reply_after_a_tool_ends_the_loop(lua, server):
    server.script(Say(calls=[("shout", {"text": "a"})]), "")
    played = lua(SHOUT + "models.loop(talk) models.loop(talk:user('more')) return talk[4].content")
    assert played.result == ""


def test_edits_to_the_list_are_what_is_sent(lua, server):
    lua("""
        local talk = messages.new():system('old'):user('a')
        models.loop(talk) models.loop(talk:user({ { type = 'text', text = 'b' } }))
        talk[1].content, talk[4].content[1].text = 'new', 'B'
        table.remove(talk, 2) table.remove(talk, 2)
        models.loop(talk:user('c'))
    """)
    sent = [message["content"] for message in server.requests[-1].messages]
    assert sent == ["new", "B", "echo: b", "c"]


def test_use_sets_the_model_and_its_options(lua, server):
    lua("models.use('lab/other', { temperature = 0.5, max_tokens = 7 }) models.infer('x')")
    body = server.requests[0].body
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("other", 0.5, 7)


def test_a_failed_round_is_shown_even_when_caught(lua, server):
    server.script(Fail(400, "no way"))
    played = lua("local _, e = pcall(models.infer, 'x') return e.kind .. ': ' .. e")
    assert played.result.startswith("internal: ") and "no way" in played.result
    assert len(played.of_kind("round_failed")) == 1


def chat(*script):
    """An operator who does the next thing of `script` whenever the agent asks."""
    steps = iter(script)

    def on_event(event, post):
        if event["kind"] == "input_requested":
            while isinstance(step := next(steps, None), tuple):
                post(*step)
            post("message", step) if step else post("end_input")

    return on_event


def test_after_a_stop_the_model_sees_what_it_had_said(workshop, server):
    server.script(Say("Once upon", chunks=1, hang=True))
    talking = chat("a story", "go on")

    def operator(event, post):
        if event["kind"] == "text_delta" and event["text"] == "Once upon":
            post("stop")
        talking(event, post)

    assert play("chat", on_event=operator, attended=True).status == "completed"
    sent = [message["content"] for message in server.requests[1].messages]
    assert sent == ["a story", "Once upon\n\n[The user stopped this reply here.]", "go on"]


@pytest.mark.parametrize("commands", [(), ("/compact",)])
def test_a_stop_between_a_result_and_the_reply_is_marked(workshop, server, commands):
    server.script(Say(calls=[("ls", {})]), Say("", hang=True))
    talking = chat("look", *commands, "skip that")

    def operator(event, post):
        if event["kind"] == "round_started" and len(server.requests) == 1:
            waiting = asyncio.to_thread(wait_for, lambda: len(server.requests) == 2)
            asyncio.ensure_future(waiting).add_done_callback(lambda _: post("stop"))
        talking(event, post)

    assert play("coder", on_event=operator, attended=True).status == "completed"
    _, stopped, after = server.requests[:3]
    mark = "[The user stopped this reply here.]"
    if commands:
        assert after.last.endswith(mark)
    else:
        assert after.messages[:-2] == stopped.messages
        assert [message["content"] for message in after.messages[-2:]] == [mark, "skip that"]


def test_a_failed_commands_output_is_not_called_an_error(lua, server):
    commands = ["echo 3 passed; exit 1", "echo Error: no; exit 2"]
    server.script(Say(calls=[("bash", {"command": command}) for command in commands]))
    lua("models.loop(messages.new():user('go'), { tools = { 'bash' } })", allow=("bash",))
    assert results(server.requests[1]) == [
        "The command failed. Its output:\n3 passed\n\n[Exit code 1]",
        "The command failed. Its output:\nError: no\n\n[Exit code 2]",
    ]


def test_after_a_stop_in_a_tool_every_call_has_a_result(lua, server):
    server.script(Say(calls=[("slow", {}), ("slow", {})]))
    played = lua(
        """
        tools.add{ name = 'slow', run = function() time.sleep(600) end }
        local talk = messages.new():user('go')
        local _, stop = pcall(models.loop, talk)
        models.loop(talk:user('hi'))
        return stop.kind
        """,
        on_event=lambda event, post: event["kind"] == "tool_call_started" and post("stop"),
    )
    assert played.result == "stopped"
    assert [("stopped" in text.lower()) for text in results(server.requests[1])] == [True, True]


def test_a_stop_that_is_not_caught_cancels_the_run(lua, server):
    server.script(Say("...", hang=True))
    stop = lambda event, post: event["kind"] == "round_started" and post("stop")  # noqa: E731
    played = lua("models.infer('x')", on_event=stop)
    assert (played.status, played.exit_code) == ("cancelled", 130)


@pytest.mark.parametrize("api", ["anthropic", "openai-responses"])
def test_signed_reasoning_goes_only_to_the_model_that_made_it(workshop, server, api):
    workshop.configure(api=api)
    server.script(Say("first", thinking="a private thought"))
    play("chat", on_event=chat("a", "b", ("model", "other"), "c"), attended=True)
    _, same, other = server.requests
    assert (same.model, other.model) == ("m", "other")
    assert "a private thought" in json.dumps(same.body)
    assert "a private thought" not in json.dumps(other.body)


def test_a_prose_agent_sets_its_own_limit_of_rounds(workshop, server):
    workshop.write("agents/plain.md", "---\ntools: ls\nmax_tool_iterations: 2\n---\nLook.")
    server.respond = lambda request: Say(calls=[("ls", {})])
    played = play("plain", "hi")
    assert "after 2 rounds" in played.error and played.of_kind("warning") == []


def test_an_empty_table_fits_an_optional_list(lua):
    played = lua("""
        local maybe = { anyOf = { { type = 'array' }, { type = 'null' } } }
        local schema = { type = 'object', properties = { tags = maybe } }
        tools.add{ name = 'count', schema = schema, run = function(given) return #given.tags end }
        return tools.call('count', { tags = {} })
    """)
    assert played.result == "0"


def test_a_concurrency_that_cannot_be_had_is_told_once(lua):
    played = lua("tasks.concurrency(8) tasks.concurrency(50) return tasks.concurrency(60)")
    (warning,) = played.of_kind("warning")
    assert played.result == "8" and "(50) gives only 8: fanout_arms" in warning["message"]


def test_a_wrapped_edit_keeps_its_approval_and_its_diff(lua, workshop, server):
    file = workshop.write("a.txt", "old")
    code = """
        tools.add{ wraps = 'edit', run = function(arguments, original)
          arguments.new_text = arguments.new_text:upper()
          return original(arguments)
        end }
        models.loop(messages.new():user('go'))
        """
    edit = Say(calls=[("edit", {"path": "a.txt", "old_text": "old", "new_text": "new"})])
    server.script(edit, "Done.", edit, "Done.")
    lua(code)
    assert "was refused" in server.requests[-1].last and file.read_text() == "old"
    (result,) = lua(code, allow=("edit",)).of_kind("tool_result")
    assert "+NEW" in result["diff"] and file.read_text() == "NEW"
