"""What small models get wrong, and what a loop makes of it."""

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


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN,
        f"Let me see.\n{WRITTEN}",
        f"Let me see. {WRITTEN}",
        '{"name": "look_up", "parameters": {"offset": 1}}',
        '```json\n{"name": "look_up", "arguments": {"offset": 1}}\n```',
        '<function_calls>\n<invoke name="look_up"></invoke>\n</function_calls>',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.look_up:0<|tool_call_end|>",
        Say(thinking=f"I should look.\n{WRITTEN}"),
    ],
)
def test_a_call_that_is_written_as_text_is_asked_for_again(lua, server, text):
    server.script(text, Say(calls=[("look_up", {"offset": 2})]), "Done.")
    played = lua(LOOK)
    assert (played.result, len(played.of_kind("tool_result"))) == ('{"offset":2}', 1)
    assert "as text" in played.of_kind("warning")[0]["message"]
    assert "tool-calling interface" in server.requests[1].last


def test_a_turn_that_ends_in_reasoning_alone_says_so(lua, server):
    server.script(Say(calls=[("look_up", {"offset": 2})]), Say(thinking="Hm."))
    assert "but no answer" in lua(LOOK).of_kind("warning")[0]["message"]


def test_a_model_that_only_ever_writes_its_calls_is_no_success(lua, server):
    server.respond = lambda request: WRITTEN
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
