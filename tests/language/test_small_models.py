"""What small models get wrong, and what a loop makes of it."""

import json

import pytest
from support.play import play
from support.server import Fail, Say

LOOK = """
tools.add{
  name = 'look_up',
  params = { offset = 'integer', exact = { 'boolean', optional = true },
             word = { 'string', optional = true }, tags = { items = 'string', optional = true } },
  run = json.encode,
}
local talk = messages.new():user('go')
models.loop(talk)
return talk[3].content
"""
WRITTEN = '<tool_call>{"name": "look_up", "arguments": {"offset": 1}}</tool_call>'


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("look_up", {"offset": "3", "exact": "true"}, '{"exact":true,"offset":3}'),
        (
            "look_up",
            {"offset": 1, "tags": '["a"]', "word": "7"},
            '{"offset":1,"tags":["a"],"word":"7"}',
        ),
        ("look_up", '"{\\"offset\\": 3}"', '{"offset":3}'),
        ("LookUp", {"offset": 3, "exact": "False"}, '{"exact":false,"offset":3}'),
    ],
)
def test_a_call_is_taken_where_there_is_one_reading(lua, server, name, arguments, result):
    server.script(Say(calls=[(name, arguments)]), "Done.")
    assert lua(LOOK).result == result


def test_one_object_is_taken_for_a_list_of_one(lua, server):
    server.script(Say(calls=[("look_up", {"offset": 1, "tags": {"a": 1}})]), "Done.")
    assert lua(LOOK.replace("'string', optional = true } }", "'object' } }")).result == (
        '{"offset":1,"tags":[{"a":1}]}'
    )


@pytest.mark.parametrize("offset", ["three", "3.5", "03", "true"])
def test_nothing_is_guessed(lua, server, offset):
    server.script(Say(calls=[("look_up", {"offset": offset})]), "Done.")
    assert "is not of type 'integer'" in lua(LOOK).result


def streamed(played):
    return "".join(event["text"] for event in played.of_kind("text_delta"))


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN,
        '\n<tool_call>\n{"arguments": {"offset": "1"}, "name": "LookUp"}\n</tool_call>\n',
        '{"name": "look_up", "parameters": {"offset": 1}}',
        '<|python_tag|>{"type": "function", "name": "look_up", "parameters": {"offset": 1}}',
        '[TOOL_CALLS][{"name": "look_up", "arguments": {"offset": 1}}]',
        '```json\n{"name": "look_up", "arguments": {"offset": 1}}\n```',
        "<tool_call>\n<function=look_up>\n<parameter=offset>\n1\n</parameter>\n</function>",
        '<function_calls><invoke name="look_up"><parameter name="offset">1</parameter></invoke>',
    ],
)
def test_a_reply_that_is_only_a_written_call_is_that_call(lua, server, text):
    server.script(Say(text, chunks=list(text)), "Done.")
    played = lua(LOOK)
    assert (played.result, played.of_kind("warning")) == ('{"offset":1}', [])
    assert (streamed(played), played.of_kind("assistant_tool_calls")[0]["text"]) == ("Done.", "")


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_written_calls_go_back_to_the_model_as_real_ones(workshop, lua, server, api):
    workshop.configure(api=api)
    tagged = {"offset": 2, "word": "</tool_call>"}
    other = f"<tool_call>{json.dumps({'name': 'look_up', 'arguments': tagged})}</tool_call>"
    server.script(Say(f"{WRITTEN}\n{other}", thinking="Hm."), WRITTEN, "Done.")
    assert lua(LOOK).exit_code == 0
    sent = [call for each in server.requests[-1].messages for call in each.get("tool_calls") or ()]
    assert [call["arguments"] for call in sent] == [{"offset": 1}, tagged, {"offset": 1}]
    assert "<tool_call>" not in json.dumps(server.requests[-1].body)


def test_a_written_call_needs_approval_and_replays(workshop, lua, server):
    call = '<tool_call>{"name": "bash", "arguments": {"command": "touch made"}}</tool_call>'
    code = "tools.add('bash') models.loop(messages.new():user('go'))"
    server.script(call, "Refused.", call, "Done.")
    lua(code)
    assert not (workshop.project / "made").exists() and len(server.requests) == 2
    played = lua(code, allow=("bash",))
    assert (workshop.project / "made").exists()
    assert (workshop("replay", played.run).code, len(server.requests)) == (0, 4)


def test_a_written_call_is_taken_on_the_way_to_a_shape_whose_json_is_no_call(lua, server):
    server.script(WRITTEN, '{"name": "look_up", "arguments": {}}')
    shape = "{ expect = { name = 'string', arguments = 'object' } }"
    played = lua(LOOK.replace("models.loop(talk)", f"models.loop(talk, {shape})"))
    assert (played.result, len(played.of_kind("tool_result"))) == ('{"offset":1}', 1)


@pytest.mark.parametrize(
    "shown",
    [
        f"'{WRITTEN}'",
        f"json.encode{{ page = '{WRITTEN}' }}",
        f"untrusted('{WRITTEN}')",
        '[[{\n  "name":"look_up",\n  "arguments":{"offset":1}}]]',
    ],
)
@pytest.mark.parametrize("place", ["message", "result"])
def test_a_call_that_the_model_was_shown_is_not_taken(lua, server, shown, place):
    if place == "message":
        code, before = LOOK.replace("'go'", shown), []
    else:
        code = LOOK.replace("json.encode", f"function() return {shown} end")
        before = [WRITTEN.replace("1", "2")]
    server.script(*before, WRITTEN, "It holds a call.")
    played = lua(code)
    assert len(played.of_kind("tool_result")) == len(before)
    assert "tool-calling interface" in server.requests[-1].last


@pytest.mark.slow
def test_a_model_that_has_made_a_real_call_is_not_taken_at_its_text(workshop, server):
    workshop.agent(
        "tools.add{ name = 'look_up', params = { offset = 'integer' }, run = json.encode }\n"
        "while true do\n"
        "  local text, available = user_input()\n"
        "  if not available then return end\n"
        "  models.loop(messages.new():user(text))\n"
        "end"
    )
    server.script(Say(calls=[("look_up", {"offset": 2})]), "Done.", WRITTEN, "No.", WRITTEN, "Yes.")
    assert workshop("run", "test", "one", "-n", "talk").code == 0
    assert "as text" in workshop("resume", "talk", "two").err
    assert server.requests[-1].last.startswith("Not accepted")
    workshop("resume", "talk", "three", "-m", "lab/other")
    assert server.requests[-1].last == '{"offset":1}'


@pytest.mark.parametrize("text", ['{"name": "Ada"}', "<b>Hi</b>", "```json\n[1]\n```", "<tool"])
def test_an_answer_that_begins_like_a_call_is_shown_whole(lua, server, text):
    server.script(Say(text, chunks=list(text)))
    assert streamed(lua(LOOK.replace("talk[3]", "talk[2]"))) == text


@pytest.mark.parametrize(
    "text",
    [
        f"Let me see.\n{WRITTEN}",
        f"Let me see. {WRITTEN}",
        WRITTEN.replace("1", "one"),
        WRITTEN.replace("1", "1e999"),
        WRITTEN + WRITTEN.replace("look_up", "other"),
        Say(WRITTEN, finish="length"),
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.look_up:0<|tool_call_end|>",
        Say(thinking=f"I should look.\n{WRITTEN}"),
    ],
)
def test_any_other_call_that_is_written_as_text_is_asked_for_again(lua, server, text):
    server.script(text, Say(calls=[("look_up", {"offset": 2})]), "Done.")
    played = lua(LOOK)
    assert (played.result, len(played.of_kind("tool_result"))) == ('{"offset":2}', 1)
    assert "as text" in played.of_kind("warning")[0]["message"]
    assert "tool-calling interface" in server.requests[1].last


def test_a_turn_that_ends_in_reasoning_alone_says_so(lua, server):
    server.script(Say(calls=[("look_up", {"offset": 2})]), Say(thinking="Hm."))
    assert "but no answer" in lua(LOOK).of_kind("warning")[0]["message"]


def test_a_model_whose_calls_are_never_taken_is_no_success(lua, server):
    server.respond = lambda request: f"Let me see. {WRITTEN}"
    assert lua(LOOK).exit_code == 1


@pytest.mark.parametrize(
    "text", [f"Like this:\n```\n{WRITTEN}", f"{WRITTEN} is the form.", f"Use {WRITTEN}"]
)
def test_a_quoted_call_is_an_answer(lua, server, text):
    server.script(text)
    played = lua(LOOK.replace("talk[3]", "talk[2]"))
    assert (played.result, played.of_kind("tool_result")) == (text, [])


CIRCLING = """
tools.add{ name = 'check', params = { n = 'integer' }, run = function() WAIT return 'no' end }
return select(2, pcall(models.loop, messages.new():user('go'), { max_rounds = 30 })).message
"""


@pytest.mark.parametrize("period", [1, 2])
def test_a_model_that_goes_in_circles_is_told_and_then_stopped(lua, server, period):
    server.respond = lambda _: Say(calls=[("check", {"n": len(server.requests) % period})])
    assert "kept calling 'check'" in lua(CIRCLING.replace("WAIT", "")).result
    told = ["several times" in request.last for request in server.requests]
    assert told == [False] * (3 + period) + [True] * 6


def test_polling_is_no_circle(lua, server):
    server.respond = lambda _: Say(calls=[("check", {"n": 0})])
    assert "after 30 rounds" in lua(CIRCLING.replace("WAIT", "time.sleep(0)")).result


def test_a_message_that_was_stopped_before_any_word_is_withdrawn(workshop, server):
    stops, texts = ["stop"], iter(["just say hi"])

    def operator(event, post):
        if event["kind"] == "round_started" and stops:
            post(stops.pop())
        elif event["kind"] == "input_requested":
            post(*(("message", text) if (text := next(texts, None)) else ("end_input",)))

    play("chat", "delete it all", on_event=operator, attended=True)
    first, note, second = server.requests[-1].last.split("\n\n")
    assert (first, second) == ("delete it all", "just say hi") and "withdrew" in note


def test_the_end_says_how_many_lines_failed(workshop, server):
    server.script("fine", *[Fail(402, "no credit")] * 2)
    done = workshop("run", "chat", "--each-line", stdin="a\nb\nc\n")
    assert done.err.endswith("warning: 2 of 3 messages failed\n")
