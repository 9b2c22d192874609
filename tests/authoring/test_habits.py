"""Habits from Python and JavaScript get the Lua spelling, and right Lua gets no word."""

import re
from pathlib import Path

import pytest

from workshop.agentfile import AgentFileError, Block, check, hints, parse
from workshop.agentfile.check import NameCheck
from workshop.agentfile.lua_names import masked, names_in

ROOT = Path(__file__).parents[2]
GIVEN = "local s = 'a b' local t = { 1, 2 } local x = 1\n"

# The habit is on the first line of each.
NOT_LUA = {
    "if x != 1 then end": "~=",
    "if x !== 1 then end": "~=",
    "if x === 1 then end": "write ==",
    "x += 1": "x = x + 1",
    "s ..= 'b'": "s = s .. 'more'",
    "x++": "x = x + 1",
    "x--\nreturn x": "x = x + 1",
    "if x && s then end": "`and`",
    "x = x || 2": "`or`",
    "x = x ?? 2": "`or`",
    "x = t?.name": "a and a.b",
    "x = x > 1 ? 1 : 2": "test and a or b",
    "x = 1 if s else 2": "test and a or b",
    "if !x then end": "`not`",
    "x = x ** 2": "^",
    "x = (a) => a + 1": "function(x)",
    "x = lambda a: a + 1": "function(x)",
    "s = `it's ${x}`": ":format(",
    "s = “tea”": "straight quotes",
    "s = ‘tea’": "straight quotes",
    "s = 'tea’": "straight quote",
    's = """one\ntwo"""': "[[",
    "s = 'one\ntwo'": "[[",
    "/* note */": "--[[",
    "# don't count\nx = 2": "starts with --",
    "x = 2  # note": "starts with --",
    "// note": "starts with --",
    "x = 2 // the count here\nprint(x)": "starts with --",
    "t = [a * 2 for a in t]": "ipairs",
    "s = s[1:3]": "s:sub",
    "t = [1, 2]": "{ 1, 2 }",
    "t = []": "json.array()",
    "print(x, ['a', 'b'])": "{ 1, 2 }",
    "t = {a: 1}": "{ name = 1 }",
    "t = {a: s\n}": "{ name = 1 }",
    "t = {'a': 1}": "{ name = 1 }",
    "t = {'a' = 1}": "['any key']",
    "for i = 1, 2 do if x then continue end end": "goto continue",
    "continue\nprint(x)": "goto continue",
    "if x then print(1) elif s then print(2) end": "`elseif`",
    "if x then print(1) else if s then print(2) end": "`elseif`",
    "def twice(a):\n    return a * 2": "local function",
    "const a = 1": "local name",
    "let a = 1": "local name",
    "var a = 1": "local name",
    "await models.infer(s)": "waits by itself",
    "try:\n    print(x)\nexcept Exception:\n    pass": "pcall",
    "try {\n  print(x)\n} catch (e) {}": "pcall",
    "try { x = 1; print(x); return } catch (e) {}": "pcall",
    "raise ValueError('no')": "error('why')",
    "throw new Error('no')": "error('why')",
    "import json": "require",
    "from csv import reader": "require",
    "class Shop:\n    pass": "no classes",
    "switch (x) {\n  case 1: break\n}": "elseif",
    "pass\nreturn": "may be empty",
    "del t[1]": "table.remove",
    "for (const a of t) {}": "ipairs",
    "for (let i = 0; i < 3; i++) {}": "for i = 1, n",
    "for i in range(3):\n    print(i)": "for i = 1, n",
    "for a in t:\n    print(a)\nx = 1": "ipairs",
    "if x is None then end": "== nil",
    "if 'a' in s then end": "s:find",
    "if x > 1:\n    print(x)": "if x then",
    "if (x > 1) {\n  print(x)\n}": "if x then",
    "function twice(a) { return a * 2 }": "function f() ... end",
    "local function f(size=10) end": "size = size or 10",
    "if x = 1 then end": "== to compare",
    "models.infer(s, temperature=0)": "in a table",
    "s = ', '.join(t)": "table.concat",
    "s = '{} left'.format(x)": ":format(",
    "s = 'a':upper()": "parentheses",
    r"s = s:match('\d+')": "%d",
    "if x then print(x)": "needs an `end`",
    "for i = 1, 2 do i = 3 end": "read-only",
}

FAULTS = {
    "if True then end": "write true",
    "x = False": "write false",
    "x = await models.infer(s)": "waits by itself",
    "if x == None then end": "write nil",
    "if x == null then end": "json.null",
    "print(f'{x} left')": "no f-strings",
    "x = len(t)": "#x",
    "console.log(x)": "print(x)",
    "s = json.dumps(t)": "json.encode",
    "s = 'left: ' + s": "..",
    "s = s + ' left'": "..",
    "s = '%s left' % s": ":format(",
    "for a in t do end": "ipairs",
    "for a in { 1 } do end": "ipairs",
    "for a in json.decode('[1]') do end": "ipairs",
    "local rows = store.glob('*') for row in rows do end": "ipairs",
    "var.rows = t for row in var.rows do end": "ipairs",
    "t.append(3)": "table.insert",
    "t:append(3)": "table.insert",
    "t:push(3)": "table.insert",
    "t.sort()": "table.sort",
    "s = s.upper()": "s:upper(",
    "t = s:split(' ')": "text.split",
    "t = string.split(s)": "text.split",
    "s = models.infer(s):strip()": "text.trim",
    "s = 'a' .. t.length": "#x",
    "s = 'a' .. args.length": "#x",
    "s = 'a' .. prose.length": "#x",
    "s = 'a' .. t[0]": "start at 1",
    "s = 'a' .. t[-1]": "list[#list]",
    "table.insert(t, s:gsub('a', 'b'))": "parentheses",
    "x = tonumber(s:gsub(',', ''))": "parentheses",
}

# These run to a wrong result, so only `check` can tell.
SILENT_FAULTS = {
    "if t == {} then end": "next(t)",
    "if #t then end": "#x > 0",
    "if not x == 2 then end": "a ~= b",
}

WARNINGS = {
    "print(json.decode(s).choices[0])": "start at 1",
    "for name in ipairs(t) do print(name) end": "is the position",
    "for i = 0, #t - 1 do print(t[i]) end": "start at 1",
    "local _, _, found = tasks.when_any(t)": "`ok`",
}

RUN_ERRORS = {
    "s = s * 3": "s:rep",
    "s = s .. t": "json.encode",
    "s = s .. (x > 1)": "tostring",
    "x = s > 1": "tonumber",
    "x = 0 < x < 2": "a < b and b < c",
    "x = (x > 0) & (x < 2)": "`and`",
    "for _ in ipairs(s) do end": "split text",
    "s = ('{} left'):format(x)": "%s",
}

RIGHT = [
    "-- x != 1, t.append(3)\nprint('x += 1; True', [[ t[0] ]])",
    "local None = {} print(None)",
    "local function f(a) return a end print(f'{x}')",
    "local text = require 'text' print(text.split(s), text.trim(s), require('date').parse(s))",
    "local talk = messages.new() talk:append{ role = 'user' } store.append('a', s) tasks.join(t)",
    "local function add(list) list:append{} end add(t)",
    "local queue = {} function queue:push() end queue:push()",
    "local queue = require('queues').new() queue:push(1)",
    "function string.trim(a) return a end print(s:trim(), s:upper(), string.upper(s))",
    "local S, m = string, models print(S.upper(s), m.get('a'))",
    "print(json.decode(s).length, #'abc' + 1, '10' + 1, x % 2)",
    "local counts = {} counts[x] = 1 print(counts[0])",
    "local days = { [0] = 'Sunday' } print(days[0])",
    "local words = s:gmatch('%a+') for word in words do print(word) end",
    "for i in ipairs(t) do print(i) end for row in ipairs(t) do print(t[row]) end",
    "table.insert(t, (s:gsub('a', 'b'))) print(tonumber((s:gsub(',', ''))))",
    "for i = 1, 2 do if x then goto continue end ::continue:: end",
    "print(x // 2, #t, t[#t], { [1] = 2, s:upper() }, not x == not s)",
]


def examined(code):
    text = f"```lua\n{GIVEN}{code}\n```\n"
    faults, warnings = check.examine(lambda: parse(text, "a.md"))
    return [str(fault) for fault in faults], warnings


@pytest.mark.parametrize(("code", "said"), (NOT_LUA | FAULTS | SILENT_FAULTS).items())
def test_check_gives_the_lua_spelling(code, said):
    faults, _ = examined(code)
    assert said in faults[0], faults
    assert faults[0].startswith("a.md:3: ") or "'end' expected" in faults[0]


@pytest.mark.parametrize(("code", "said"), WARNINGS.items())
def test_a_likely_habit_is_a_warning(code, said):
    faults, [warning] = examined(code)
    assert faults == [] and warning.startswith("a.md:3: ") and said in warning


@pytest.mark.parametrize(("code", "said"), (FAULTS | RUN_ERRORS).items())
def test_a_run_gives_the_lua_spelling(lua, code, said):
    assert said in lua(GIVEN + code).error


def test_a_run_is_refused_with_the_lua_spelling(workshop):
    workshop.agent("if 1 != 2 then end")
    assert "agents/test.md:7: this is not Lua; write ~=" in workshop("run", "test").err


def test_true_is_refused_in_a_module_too(workshop, lua):
    workshop.write("agents/lib/flags.lua", "return { is_on = True }")
    assert (
        "agents/lib/flags.lua:1: 'True' is not defined; write true" in lua("require 'flags'").error
    )


@pytest.mark.parametrize("name", hints.GLOBALS | hints.CONSTANTS)
def test_each_foreign_global_is_explained(name):
    [fault], _ = examined(f"{name}(x)")
    assert fault.endswith((hints.GLOBALS | hints.CONSTANTS)[name])


@pytest.mark.parametrize(("name", "advice"), (hints.METHODS | hints.NOT_MEMBERS).items())
def test_each_foreign_method_is_explained(name, advice):
    [fault], _ = examined(f"t.{name}(x)")
    assert fault.endswith(advice)
    assert hints.for_error(f"attempt to call a nil value (field '{name}')") == f"; {advice}"


def test_every_pattern_has_an_example():
    samples = [masked(code) for code in NOT_LUA | FAULTS | SILENT_FAULTS | WARNINGS]
    for pattern, *_ in (*hints.SYNTAX, *hints.TRAPS):
        assert any(re.search(pattern, sample, re.M) for sample in samples), pattern


@pytest.mark.parametrize("code", RIGHT)
def test_right_lua_gets_no_word(code):
    assert examined(code) == ([], [])


def right_programs():
    """Each Lua file of ours, and the Lua of each agent and page."""
    for folder in ("agents", "builtin", "docs", "workshop/lua"):
        for path in sorted((ROOT / folder).rglob("*.lua")):
            yield path, [path.read_text()]
        for path in sorted((ROOT / folder).rglob("*.md")):
            yield (
                path,
                re.findall(r"(?ms)^(?:```|~~~)lua[^\n]*\n(.*?)^(?:```|~~~)$", path.read_text()),
            )


@pytest.mark.slow
def test_no_habit_is_seen_in_our_own_lua():
    alarms, count = [], 0
    for path, sources in right_programs():
        blocks = [names_in(Block(source, 1)) for source in sources]
        names = NameCheck(blocks, None, is_module=path.suffix == ".lua")
        for code in blocks:
            count += code.masked.count("\n")
            # Such a match would hide the true cause of a later syntax error.
            matches = (re.search(pattern, code.masked, re.M) for pattern, _ in hints.SYNTAX)
            alarms += [(path.name, found[0]) for found in matches if found]
        alarms += [(path.name, *habit) for habit in (*names.habits(True), *names.habits(False))]
    assert alarms == [] and count > 4000


@pytest.mark.parametrize(
    "call",
    ["tasks.spawn(agents.run, 'chta')", "tasks.spawn(function() agents.run('chta', 'a') end)"],
)
def test_check_finds_a_misspelt_agent(workshop, call):
    workshop.agent(f"agents.run('chat') {call}")
    done = workshop("check", "test")
    assert (
        done.code == 2
        and "test.md:7: there is no agent named 'chta'; did you mean 'chat'?" in done.out
    )


@pytest.mark.parametrize(
    "code",
    [
        "return fanout(print, t)[1] == 'yes'",
        "local all = fanout(print, t) return #all > 0 and all[#all] ~= false",
        "all = fanout(function(a) return a end, t) local one = all[1] return 3 == one",
        "for _, r in ipairs(fanout(function(r) return r end, t)) do x = r == argv.prose end",
        "local all = fanout(print, t) for _, r in pairs(all) do print(r) end "
        "for i, r in ipairs(all) do if x then print(i) elseif r == 'no' then return end end",
        "local keep = fanout(print, t) for i, a in ipairs(t) do if keep[i] then print(a) end end",
        "for i, r in ipairs(fanout(print, t)) do if not r then print(i) end end",
        "for _, r in ipairs(fanout(print, t)) do t[r] = (t[r] or 0) + 1 end",
    ],
)
def test_comparing_a_result_of_fanout_is_refused(lua, code):
    [fault], _ = examined(code)
    assert fault.startswith("a.md:3: ") and "use its .value" in fault
    with pytest.raises(AgentFileError, match=r"use its \.value"):
        lua(GIVEN + code)


@pytest.mark.parametrize(
    "code",
    [
        "return all[1].value == 'a', 'a' == all[1].text, all[3] == nil, all[1] == all[2]",
        "return tostring(all[1]) == 'a', 'a' .. all[1] == 'ab', 'ab' == all[1] .. 'b', #all == 2",
        "for i, r in ipairs(all) do all[i] = r.value end return all[1] == 'a'",
        "local function unwrap(list) list[1] = 1 end unwrap(all) return all[1] == 1",
        "for _, s in ipairs(all) do print(s) end return s == 'a'",
        "for _, r in ipairs(all) do local r = r.value print(r == 1) end",
        "for _, r in ipairs(all) do for _, r in ipairs(t) do print(r == 1) end end",
        "for i, r in ipairs(all) do print(i == 1, function(a, r) return r == 1 end) end",
        "if x then s = all[1] else print(s == 'a') end",
        "local r = all[1] and all[1].value return r == 'a'",
        "local r = all[1] r = r.text return r == 'a'",
        "local r = all[1] local function f() return r == 'a' end r = r.text return f()",
        "local r = all[1] == nil return r == true",
        "if not all[1] then return 'none' end if all[x] then print(all[x].value) end",
        "while true do x = x + 1 if not all[x] then break end end",
        "for _, r in ipairs(all) do if r.value then t[r.text] = tonumber(r.value) end end",
        "x, s = all[1], 1 t.s = all[1] t = { s = all[1] } return s == 1",
    ],
)
def test_other_comparisons_beside_a_fanout_are_left_alone(code):
    assert examined(f"local all = fanout(print, t) {code}") == ([], [])
