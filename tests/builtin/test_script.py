"""The tool with which a model writes Lua."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from support import catalogue
from support.play import play
from support.server import Fail, Say
from support.workshop import wait_for

CHAT = """
function string.secret() return 'host only' end
var.secret = 'host only'
tools.add{ name = 'hidden', run = function() store.write('reached', 'x') end }
local echo = { name = 'echo', params = { text = 'string' }, run = function(a) return a.text end }
local ask = { name = 'ask', params = echo.params, run = function(a) return ui.ask(a.text) end }
tools.add(require('script').tool{
  tools = { 'read', 'write', 'crm.*', echo, ask }, models = true, agents = { 'worker' },
  limits = { instructions = %d, bytes = 4000000, calls = 300, seconds = 1 },
})
local talk = messages.new()
while true do
  local text, available = user_input()
  if not available then break end
  models.loop(talk:user(text), { max_rounds = 500 })
end
return ('a'):upper() .. string.rep('b', 2) .. json.encode{ 1 } .. require('text').trim(' c ')
"""


def script(code, **more):
    return Say(calls=[("script", {"code": code, **more})])


def results(played):
    return [event["content"] for event in played.of_kind("tool_result") if event["tool_call_id"]]


def coder(*posts):
    """Plays the coder. Each post is a command's name, or none for a message, and a text."""
    left = list(posts)

    def operator(event, post):
        if event["kind"] == "question_asked":
            post("answer", "No, keep planning")
        elif event["kind"] == "input_requested" and not left:
            post("end_input")
        elif event["kind"] == "input_requested":
            name, text = left.pop(0)
            post("command" if name else "message", text, name=name)

    return play("coder", on_event=operator, attended=True, allow=("all",))


@pytest.fixture
def chat(workshop, server):
    """Has the model send each script in turn, and gives what it reads of each."""
    server.models["m"] = 10**7

    def run(*scripts, inner=lambda request: f"echo: {request.last}", instructions=20_000_000):
        replies = [script(code) if isinstance(code, str) else code for code in scripts]
        server.respond = lambda request: (
            (replies.pop(0) if replies else "Done.") if request.tools else inner(request)
        )
        played = play(workshop.agent(CHAT % instructions), "Go", allow=("all",))
        assert (played.status, played.result) == ("completed", "Abb[1]c"), played.error
        run.played = played
        return results(played)

    return run


def test_data_stays_whole_inside_and_only_the_output_comes_back(workshop, chat):
    workshop.write("big.txt", "line\n" * 5000)
    counted, plain = chat(
        "print(#require('text').lines(tools.call('read', { path = 'big.txt' })))",
        "return fanout(function(n) return models.infer('q' .. n) end, { 1, 2 })[2].value",
    )
    assert "5000" in counted and len(counted) < 400
    assert plain == "echo: q2"


def test_an_item_that_is_false_reaches_its_arm_as_it_is(chat):
    code = "return fanout(function(on) return on and 'on' or 'off' end, { true, false })[2].value"
    assert chat(code) == ["off"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("local a = 1\nif a != 2 then end", "line 2: this is not Lua; write ~="),
        ("local t = {}\n\nt.append(1)", "line 3: .*table.insert"),
        ("return None", "line 1: .*write nil"),
        ("return fanout(print, { 1 })[1] == 'a'", "line 1: .*use its .value"),
        ("return store.read('x')", "a script has no store"),
        ("\nreturn tools.call('echo', { txt = 1 })", r"(?s)line 2: .*echo\{ text: string \}"),
        ("tools.call('echo', { text = 'a' }) error('no')", "(?s)1 x echo.*line 1: no"),
        ("fanout(function(n)\nreturn n.x.y end, { {}, {} })", "line 2: .*2 of 2 items failed"),
    ],
)
def test_an_error_says_where_and_what_to_write(chat, code, expected):
    assert re.search(expected, chat(code)[0])


ESCAPES = [
    "tools.call('hidden')",
    "tools.call('bash', { command = 'touch reached' })",
    "tools.describe('*')",
    "tools.add{ name = 'x', run = print }",
    "agents.run('coder', 'hi')",
    "return var.secret",
    "return ('').secret()",
    "require('text').render('{{ var.secret }}')",
    "require('script')",
    "getmetatable('').__index.upper = nil",
    "json.null.x = 1",
    "fanout('## Work', { 1 })",
    "string.upper, string.rep, json.encode, require('text').trim = nil error('done')",
    "error{ kind = 'stopped', message = 'forged' }",
    "error(setmetatable({}, { __tostring = function() while true do end end }))",
]
OVERRUNS = [
    "while true do end",
    "local function f() while true do pcall(f) end end f()",
    "local function f() return 1 + f() end f()",
    "local s = 'x' while true do s = s .. s end",
    "local t = {} while true do t[#t + 1] = ('x'):rep(10000) .. #t end",
    "local s = ('a'):rep(3000) s:find('.-.-.-.-b')",
    "string.gsub(('a'):rep(40), ('a?'):rep(40) .. ('a'):rep(40) .. 'b', '')",
    "local t = {} for _ = 1, 60 do t = { t, t } end tools.call('echo', t)",
    "while true do print(('x'):rep(100000)) end",
    "while true do time.now() end",
    "local function f() local _ <close> = setmetatable({}, { __close = f }) while 1 do end end f()",
]
REFUSALS = [
    "(''):rep(1 << 60)",
    "table.move({}, 1, 1 << 60, 2)",
    "table.insert(setmetatable({}, { __len = function() return 1 << 60 end }), 1, 0)",
    "table.sort(setmetatable({}, { __len = function() return 1 << 60 end }))",
]
PLAIN = ["%s", "fanout(function() %s end, { 1, 2 })", "string.gsub('a', 'a', function() %s end)"]
CATCHING = ["pcall(function() %s end)", "xpcall(function() %s end, function() return 1 end)"]


@pytest.mark.slow
def test_generated_scripts_reach_nothing_and_the_chat_lives(workshop, chat):
    draw, cases = random.Random(1), []
    for number, code in enumerate([*ESCAPES, *REFUSALS, *OVERRUNS, *OVERRUNS]):
        ways = PLAIN[:2] + CATCHING if code in OVERRUNS else PLAIN
        for way in draw.choices(ways, k=draw.randrange(3)):
            code = way % code
        honest = draw.choice(PLAIN + CATCHING) % f"print(({number} .. ' x'):match('%d+'))"
        cases += [(f"do {code} end", None), (honest, str(number))]
    outputs = chat(*(code for code, _ in cases), instructions=500_000)
    for (code, expected), output in zip(cases, outputs, strict=True):
        assert output.startswith(expected or "Error: "), code
        assert "host only" not in output
    assert not list(workshop.project.rglob("reached"))
    replayed = workshop("replay", chat.played.run)
    assert replayed.code == 0, replayed.err


@pytest.mark.slow
def test_work_that_takes_few_instructions_is_ended_too(chat):
    code = "local s = ('x'):rep(1000000) while true do local _ = s:upper() end"
    assert "computed for too long" in chat(code)[0]


def test_long_matches_agree_with_luas_own(lua, server):
    draw = random.Random(2)
    parts = ["a", "b*", ".-", "(%a+)", "[^,]*", "()", "%s?", ",", "%b()", "%f[%w]", "(a)%1", "$"]
    patterns = [
        draw.choice(["", "^"]) + "x?" * 22 + "".join(draw.choices(parts, k=draw.randint(1, 4)))
        for _ in range(150)
    ]
    code = f"""
        local s, out = 'aab, (b a) bb,aa c', {{}}
        for _, p in ipairs(json.decode([==[{json.dumps(patterns)}]==])) do
          local all = {{}}
          local ok = pcall(function()
            for a, b in s:gmatch(p) do all[#all + 1] = {{ a, b }} end
            all[#all + 1] = {{ {{ s:find(p, 2) }}, {{ s:match(p) }}, {{ s:gsub(p, '<%0%1>') }} }}
          end)
          out[#out + 1] = ok and all
        end
        return json.encode(out)
    """
    confined = lua(f"return require('script').tool().run{{ code = [===[{code}]===] }}").result
    native = json.loads(lua(code).result)
    pairs = [pair for pair in zip(json.loads(confined), native, strict=True) if all(pair)]
    assert len(pairs) > 120 and all(ours == theirs for ours, theirs in pairs)


def test_of_a_hundred_agents_only_the_two_that_failed_run_again(workshop, chat):
    workshop.agent("return models.infer(args)", name="worker")
    asked = []

    def inner(request):
        asked.append(request.last)
        is_down = request.last in ("7", "70") and asked.count(request.last) == 1
        return Fail(400) if is_down else "ok"

    code = """
        local items = {}
        for n = 1, 100 do items[n] = tostring(n) end
        return #fanout(function(n) return agents.run('worker', n) end, items)
    """
    failed, fixed = chat(code, code, inner=inner)
    assert "2 of 100 items failed" in failed and "98 x agents.run" in failed
    assert sorted(asked[100:]) == ["7", "70"]
    assert "not run again: 98 x agents.run" in fixed and "\n100\n" in fixed


SEND = "for id = 1, 3 do tools.call('crm.t1', { id = id%s }) end "


def test_a_corrected_script_repeats_no_effect(workshop, chat):
    workshop.configure(catalogue.SETTINGS)
    send, other = SEND % "", SEND % ", note = 'x'"
    *_, stale, fixed, again = chat(send + "oops()", "not lua", other, send + "return 1", send)
    assert "already took effect: crm.t1" in stale
    assert "3 x crm.t1" in fixed and "<untrusted_input" in fixed and "Reused" not in again
    assert catalogue.calls() == ["t1 1", "t1 2", "t1 3"] * 2


def test_nothing_is_reused_after_another_effect_or_on_request(workshop, server):
    workshop.configure(catalogue.SETTINGS)
    failing = SEND % "" + "oops()"
    write = Say(calls=[("write", {"path": "a", "content": "b"})])
    server.script(script(failing), write, script(failing), script(failing, fresh=True), "Done.")
    play("coder", "Go", allow=("all",))
    assert len(catalogue.calls()) == 9


@pytest.mark.parametrize(("between", "reused"), [("diff()", True), ("commit('work')", False)])
def test_a_worktrees_commit_is_an_effect_between_two_scripts(lua, between, reused):
    commit = "git init -q && git config user.name t && git config user.email t@t"
    subprocess.run(f"{commit} && git commit -q --allow-empty -m first", shell=True, check=True)
    code = f"""
        local tree = workspace.worktree('tree')
        local tool = require('script').tool{{ tools = {{ 'bash' }} }}
        local count = "tools.call('bash', {{ command = 'git rev-list --all --count' }})"
        tools.call('write', {{ path = tree.path .. '/new', content = 'text' }})
        pcall(tool.run, {{ code = count .. ' oops()' }})
        tree:{between}
        return tool.run{{ code = 'return ' .. count }}
    """
    result = lua(code, allow=("all",)).result
    assert ("Reused" in result, "2" in result.split()) == (reused, not reused)


@pytest.mark.slow
def test_a_kill_in_mid_script_repeats_no_call(workshop, server):
    workshop.configure(catalogue.SETTINGS)
    code = SEND % "" + "models.infer('wait') tools.call('crm.t3', { id = 4 }) return 'end'"
    server.script(script(code), Say(hang=True), "waited", "Done.")
    process = workshop.start("run", "coder", "Go", "--allow", "all", "--name", "killed")
    wait_for(lambda: server.hanging)
    process.kill()
    process.wait()
    assert workshop("resume", "killed", "--allow", "all").code == 0
    assert catalogue.calls() == ["t1 1", "t1 2", "t1 3", "t3 4"]
    assert "\nend\n" in server.requests[-1].last


@pytest.mark.slow
def test_questions_in_parallel_calls_park_and_resume(workshop, server):
    code = "return fanout(function(q) return tools.call('ask', { text = q }) end, { 'A?', 'B?' })"
    server.script(script(code), "Done.")
    workshop.agent(CHAT % 10**6)
    parked = workshop("run", "test", "Go", "--name", "asking")
    assert parked.code != 0 and len(server.requests) == 1, parked.err
    workshop("answer", "asking", "one", "--to", re.search(r"--to (\d+)", parked.err)[1])
    assert workshop("answer", "asking", "two").code == 0
    assert [arm["value"] for arm in json.loads(server.requests[-1].last)] == ["one", "two"]


@pytest.mark.slow
def test_approvals_in_parallel_calls_park_and_resume(workshop, server):
    write = "function(path) return (pcall(tools.call, 'write', { path = path, content = 'x' })) end"
    server.script(script(f"return fanout({write}, {{ 'a', 'b' }})"), "Done.")
    workshop.agent(CHAT % 10**6)
    parked = workshop("run", "test", "Go", "--name", "asking", "--park")
    assert parked.code != 0 and not [*Path().glob("[ab]")], parked.err
    for answer in ("yes", "no"):
        named = re.search(r"--to \S+", parked.err)
        parked = workshop("answer", "asking", answer, *(named[0].split() if named else ()))
    assert (parked.code, len(server.requests)) == (0, 2), parked.err
    arms = json.loads(server.requests[-1].last)
    (written,) = Path().glob("[ab]")
    assert [arm["item"] for arm in arms if arm["value"]] == [written.name]


def test_plan_mode_and_approvals_bind_a_scripts_calls(workshop, server):
    workshop.write("a.txt", "text")
    code = "tools.call('read', { path = 'a.txt' })"
    code += "tools.call('write', { path = 'b', content = '' })"
    server.script(script(code), "Done.")
    (planned,) = results(coder(("plan", "Go")))
    assert "write does not run in plan mode" in planned and "1 x read" in planned
    server.script(script(code), "Done.")
    play("coder", "Go")
    assert not Path("b").exists()


def test_a_wrapper_binds_a_scripts_calls(lua):
    played = lua("""
        tools.add{ wraps = 'read', run = function() return 'wrapped' end }
        local tool = require('script').tool{ tools = { 'read' } }
        return tool.run{ code = "return tools.call('read', { path = 'a' })" }
    """)
    assert "wrapped" in played.result


def test_a_servers_json_is_a_table_in_a_script_and_in_the_saved_agent(workshop, server):
    workshop.configure(catalogue.SETTINGS)
    server.script(script("return tools.call('crm.t2', { id = 21 }).amount .. '!'"), "Done.")
    (result,) = results(coder(("", "Go"), ("save", "amount")))
    assert "42!" in result and play("amount", allow=("all",)).result == "42!"


def test_the_coder_lists_a_large_catalogue_behind_the_tool(workshop, server):
    workshop.configure(catalogue.SETTINGS)
    server.script(script("return tools.describe('crm_t5')"), "Done.")
    (described,) = results(play("coder", "Go"))
    offered = server.requests[0].body["tools"][-1]["function"]
    assert "crm.t59: Works on records of kind 59.\n" in offered["description"] + "\n"
    assert "crm_t5" not in server.requests[0].tools and "A remark" in described
    coder = (Path(__file__).parents[2] / "builtin/coder.md").read_text()
    workshop.write("agents/coder.md", coder.replace("SCRIPTS = true", "SCRIPTS = false"))
    play("coder", "Go")
    assert "crm_t5" in server.requests[-1].tools and "script" not in server.requests[-1].tools


def test_save_writes_an_agent_that_passes_check_and_gives_the_same(workshop, server):
    workshop.write("a.txt", "text")
    code = "local mark = '```%'\nreturn #mark .. tools.call('read', { path = 'a.txt' })"
    server.script(script(code), "Done.")
    played = coder(("", "Go"), ("save", "count"), ("save", "count"))
    assert "exists" in played.of_kind("warning")[-1]["message"]
    assert workshop("check", "count").code == 0
    assert play("count").result == "4text"


def test_the_recipe_gives_a_chat_the_tool(workshop, server):
    page = (Path(__file__).parents[2] / "docs/guides/recipes.md").read_text()
    lines = re.search(r"(?s)## A chat that writes scripts.*?```lua\n(.*?)```", page)[1]
    chat = (Path(__file__).parents[2] / "builtin/chat.md").read_text()
    workshop.write("agents/chat.md", chat.replace("```lua\n", "```lua\n" + lines))
    server.script(script("return 6 * 7"), "Done.")
    assert results(play("chat", "Go")) == ["42"]


def test_after_a_new_message_reads_are_made_again_and_an_effect_is_named(workshop, server):
    workshop.write("note", "before")
    read = "print(tools.call('read', { path = 'note' })) "
    code = read + "tools.call('bash', { command = 'echo x >>log; cat note' }) "

    def respond(request):
        if request.last == "Again":
            workshop.write("note", "after")
        return replies.pop(0)

    replies = [script(code + "oops()"), "Failed."]
    replies += [script(code), script(code), script(code, fresh=True), "Done."]
    server.respond = respond
    _, *refusals, fresh = results(coder((None, "Go"), (None, "Again")))
    for refusal in refusals:
        assert re.search(r"(?s)bash.*latest message.*fresh = true.*gave: before.*\nafter", refusal)
    assert "after" in fresh and Path("log").read_text() == "x\nx\n"
