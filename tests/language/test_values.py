"""Values and text that cross into Lua and back. Each example is a batch, for one run is slow."""

import itertools
import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.play import play
from support.server import Say

from workshop.events import ToolResult

pytestmark = pytest.mark.slow

batches = settings(max_examples=20, suppress_health_check=list(HealthCheck))

scalars = (
    st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(codec="utf-8"))
)


def nested(leaves):
    return st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12
    )


def exactly(value):
    """Unlike ==, this tells 1 from 1.0 and from true."""
    return json.dumps(value, sort_keys=True)


@batches
@given(st.lists(nested(scalars | st.none()), min_size=5))
def test_data_survives_json_var_and_a_fanout(workshop, values):
    workshop.write(
        "agents/test.md",
        """
        ## Main
        ```lua
        var.values = json.decode(args)
        local copies = table.concat(fanout('## Copy', var.values), ',')
        return '[' .. json.encode(var.values) .. ',[' .. copies .. ']]'
        ```
        ## Copy
        ```lua
        return json.encode(item)
        ```
        """,
    )
    assert exactly(json.loads(play("test", json.dumps(values)).result)) == exactly([values] * 2)


@batches
@given(st.lists(nested(scalars), min_size=5))
def test_data_survives_a_tool_call(lua, server, values):
    server.script(Say(calls=[("same", {"values": values})]), "Done")
    lua("""
        tools.add{ name = 'same', params = { values = 'array' },
                   run = function(given) return given.values end }
        models.loop(messages.new():user('go'))
    """)
    _, call, result = server.requests[-1].body["messages"]
    sent_back = json.loads(call["tool_calls"][0]["function"]["arguments"])["values"]
    assert exactly(json.loads(result["content"])) == exactly(sent_back) == exactly(values)


@batches
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=20))
def test_a_number_as_text_is_exact_and_has_no_exponent(workshop, numbers):
    workshop.write(
        "agents/test.md",
        """
        ## Main
        ```lua
        return table.concat(fanout('## Give', json.decode(args)), ' ')
        ```
        ## Give
        ```lua
        return item
        ```
        """,
    )
    texts = play("test", json.dumps(numbers)).result.split()
    assert list(map(float, texts)) == numbers
    assert not any("e" in text or text.endswith(".0") for text in texts)


PIECES = {
    "\\{{": "{{",
    "\\}}": "}}",
    "\\\\": "\\",
    "\\n": "\\n",
    "{ ": "{ ",
    "}}": "}}",
    "%1é": "%1é",
    "{{ t }}": '{"a":[],"b":1}',
    "{{t.b}}": "1",
    "{{  args\t}}": None,
}


@batches
@given(st.lists(st.sampled_from(list(PIECES)), min_size=10), st.text("{}\\% argsé", min_size=1))
def test_substitution_is_one_pass(workshop, pieces, text):
    text = f"({text}{{{{ args }}}})"
    block = "```lua\nt = { b = 1, a = json.decode('[]') }\nreturn prose\n```\n"
    workshop.write("agents/test.md", f"## Main\n({''.join(pieces)})\n{block}")
    assert play("test", text).result == f"({''.join(PIECES[it] or text for it in pieces)})"


def in_order(keys):
    known = {(type(key), key) for key in keys}
    array = list(itertools.takewhile(lambda at: (int, at) in known, itertools.count(1)))
    rest = known - {(int, at) for at in array}
    rank = {bool: 0, int: 1, float: 1, str: 2}
    return array + [key for _, key in sorted(rest, key=lambda it: (rank[it[0]], it[1]))]


keys = st.booleans() | st.integers(-2, 6) | st.sampled_from([-0.5, 1.5]) | st.text(max_size=3)


@pytest.mark.parametrize("walk", ["pairs(t)", "next, t"])
@pytest.mark.parametrize("each", ["", "t[key] = nil", "t[key] = nil; next(t)"])
@settings(batches, max_examples=8)
@given(st.lists(st.lists(keys, min_size=6), min_size=10))
def test_keys_come_in_order_whatever_is_cleared(lua, walk, each, tables):
    code = f"""
        for _, keys in ipairs(json.decode(args)) do
          local t, seen = {{}}, {{}}
          for _, key in ipairs(keys) do t[key] = false end
          for key in {walk} do seen[#seen + 1] = key; {each} end
          print(json.encode(seen))
        end
    """
    printed = lua(code, json.dumps(tables)).printed
    assert exactly(list(map(json.loads, printed))) == exactly(list(map(in_order, tables)))


def test_the_largest_message_gets_through_chat(workshop, server):
    server.models = {"m": 2**24}
    server.script("Read.")
    text = ("a" * 63 + "\n") * 2**18
    assert play("chat", text).last_reply == "Read."
    assert len(server.requests[0].last) == len(text)


@pytest.mark.parametrize(
    "use",
    [
        "print('?page=' .. page)",
        "print(page.items)",
        "print(page:upper())",
        "print(#page)",
        "print(page + 1)",
        "print(page > 1)",
        "print(('%d'):format(page))",
        "print(string.upper(page))",
        "for _ in ipairs(page) do end",
        "for _ in pairs(page) do end",
        "store.read(page)",
        "fanout(print, page)",
    ],
)
def test_a_misused_null_is_named(lua, use):
    played = lua(
        f"local page = json.decode('{{\"next\": null}}').next while page do {use} break end"
    )
    assert "json.null" in played.error and "agents/test.md:7" in played.error


def test_print_shows_what_a_table_holds(lua):
    played = lua("""
        local odd = { 'a', run = print }
        odd.itself, var.list = odd, { 1, 2 }
        local own = setmetatable({}, { __tostring = function() return 'x' end })
        print({ name = 'tea' }, var, odd, own)
    """)
    assert played.printed[0].split("\t") == [
        '{"name":"tea"}',
        '{"list":[1,2]}',
        '{1:"a","itself":table: #3,"run":function: #4}',
        "x",
    ]


def test_fenced_text_can_be_read_back(lua):
    texts = ["-a < b\n+a &lt; b", "&lt;", "<", "&amp;lt;", "&amp; <", "&amp; &lt; && <", "&amp;"]
    played = lua(
        "for _, text in ipairs(json.decode(args)) do print(untrusted(text)) end", json.dumps(texts)
    )
    call = {"turn": 1, "tool_call_id": "", "alias": "", "shown": True}
    results = [ToolResult(fenced, False, True, **call) for fenced in played.printed]
    assert [result.unfenced for result in results] == texts
    assert "\n-a &lt; b\n+a &amp;lt; b\n" in played.printed[0]


def test_a_float_has_the_fewest_digits_that_read_back(lua):
    chance = random.Random(1)
    numbers = [0.1 + 0.2 + 0.3, 0.1 + 0.2, 1 / 3, -2 / 3, 1234567890123456.0]
    numbers += [chance.uniform(1, 10) * 10 ** chance.randint(-3, 12) for _ in range(200)]
    played = lua(f"""
        for _, n in ipairs{{ {", ".join(map(repr, numbers))} }} do
          store.write('n', n)
          print(n, tostring(n), ('%%%d%s'):format(1, n):sub(3), table.concat{{ n }}, json.encode(n),
            store.read('n'), untrusted(n):match('>\\n(.*)\\n'))
        end
        return 1 / 3
    """)
    assert [line.split() for line in played.printed] == [[repr(number)] * 7 for number in numbers]
    assert played.result == repr(1 / 3)
