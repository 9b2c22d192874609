"""`workshop.run` and `workshop.resume`."""

import asyncio
import contextvars
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.server import Fail, Say

import workshop
from workshop import Code

TOUCH = "return tools.call('bash', { command = 'touch made' })"
ITEM = "args: {item: {type: string}}"


def stock(item: str) -> int:
    """How many are left."""
    return {"tea": 7}[item]


def test_a_result_has_the_text_and_what_it_cost(project, server):
    server.script(Say("Hello.", usage=(10, 5, 4)))
    result = workshop.run("chat", "hi")
    assert (result.status, result.text, result.value) == ("completed", "Hello.", "Hello.")
    assert result.usage == workshop.Usage(15, 10, 5, 4)
    assert "Hello." in project("show", result.id).out


def test_the_flags_have_the_names_of_the_command(project, server):
    server.models["other"] = 4096
    project.write("note.txt", "a heron")
    result = workshop.run("chat", "one", model="lab/other", attach="note.txt", messages=["two"])
    first, _ = server.requests
    assert first.model == "other" and "a heron" in first.last
    assert result.text == "echo: two"


def test_paths_start_at_the_folder(project, tmp_path, monkeypatch):
    front = "input: {path: in.txt, description: Some words}"
    project.agent("return store.read('in.txt'):upper()", front=front)
    project.write("words.txt", "quiet")
    monkeypatch.chdir(tmp_path)
    result = workshop.run("agents/test.md", folder=project.project, input="words.txt")
    assert result.text == "QUIET"


def test_a_named_run_happens_once(project, server):
    first, again = (workshop.run("chat", "hi", name="once") for _ in range(2))
    assert first == again and len(server.requests) == 1


@pytest.mark.parametrize(
    ("lua", "value", "text"),
    [
        ("{ teas = 2, at = { 'north' } }", {"at": ["north"], "teas": 2}, None),
        ("json.decode('[]')", [], "[]"),
        ("json.encode{ 1 }", "[1]", "[1]"),
        ("3", 3, "3"),
    ],
)
def test_a_table_is_the_value_now_and_when_it_is_told_again(project, lua, value, text):
    project.agent(f"return {lua}")
    result = workshop.run("test")
    assert (result.value, result.text) == (value, text or '{"at":["north"],"teas":2}')
    assert workshop.resume(result.id) == result


def test_a_table_comes_through_from_a_sub_agent(project):
    project.agent("return { teas = 2 }", name="count")
    project.agent("return { twice = agents.run('count').teas * 2 }")
    assert workshop.run("test").value == {"twice": 4}


def test_a_function_is_a_tool_of_this_run_alone(project, server):
    project.agent("tools.add('stock') models.loop(messages.new():user(args))")
    server.script(Say(calls=[("stock", {"item": "tea"})]))
    assert workshop.run("test", "How many?", tools=[stock]).text == "echo: 7"
    with pytest.raises(workshop.RunFailed, match="stock"):
        workshop.run("test", "How many?")


@pytest.mark.parametrize(
    ("returned", "value"),
    [
        ("false", False),
        ("0", 0),
        ("1 / 3", 1 / 3),
        ("'3'", "3"),
        ("1 / 0", "inf"),
        ("0 / 0", "nan"),
    ],
)
def test_a_result_keeps_its_type(project, returned, value):
    project.agent(f"return {returned}")
    assert repr(workshop.run("test").value) == repr(value)
    written = workshop.batch("test", ["row"], output="out.jsonl").output
    assert repr(json.loads(Path(written).read_text())["result"]) == repr(value)


@pytest.mark.parametrize(
    "setup", ["", "tools.add{ wraps = 'is_even', run = function(a, call) return call(a) end }"]
)
def test_a_boolean_or_a_number_from_a_function_stays_one_for_the_script(project, server, setup):
    def is_even(number: int) -> object:
        """Whether the number is even."""
        return {4: 0, 5: 0.5, 6: 2**63}.get(number, number % 2 == 0)

    project.agent(
        f"tools.add('is_even') {setup} local talk = messages.new():user('?') models.loop(talk) "
        "local all = {} for n = 1, 6 do all[n] = tools.call('is_even', { number = n }) end "
        "return { all, talk[3].content }"
    )
    server.script(Say(calls=[("is_even", {"number": 3})]))
    value = workshop.run("test", tools=[is_even]).value
    assert repr(value) == repr([[False, True, False, 0, 0.5, str(2**63)], "false"])


@pytest.mark.parametrize(
    ("value", "use"),
    [
        ("{ count = 3 }", "result.count"),
        ("{ passed = false }", "result.passed"),
        ("{ 'a', 'b' }", "#result"),
        ("{ 'a', 'b' }", "ipairs(result)(result, 0)"),
        ("'tea'", "result:upper()"),
        ("3", "1 + result"),
        ("3", "result > 2"),
    ],
)
def test_a_result_of_fanout_does_not_pass_for_what_its_arm_returned(project, value, use):
    project.agent(f"local result = fanout(function() return {value} end, {{ 1 }})[1] return {use}")
    with pytest.raises(workshop.RunFailed, match=r"test\.md:\d+: .*is its \.value"):
        workshop.run("test")


def test_a_result_of_fanout_gives_the_number_in_its_text(project):
    project.agent(
        "local results = fanout(function(text) return text end, { '12', 'ff' }) "
        "return { tonumber(results[1]), tonumber(results[2], 16), results[1].absent == nil }"
    )
    assert workshop.run("test").value == [12, 255, True]


def test_a_fraction_in_a_whole_number_format_says_what_to_write(project):
    project.agent("return ('%d'):format(7 / 2)")
    with pytest.raises(workshop.RunFailed, match=r"write %\.2f"):
        workshop.run("test")


def test_a_function_sees_the_context_of_its_caller(project):
    customer = contextvars.ContextVar("customer")

    def who() -> str:
        """The customer."""
        return customer.get()

    project.agent("return tools.call('who')")
    customer.set("north")
    assert workshop.run("test", tools=[who]).text == "north"


def test_events_stream_on_the_callers_thread(project, server):
    server.script(Say("abc", chunks=3))
    heard = []
    workshop.run("chat", "hi", on_event=lambda it: heard.append((it, threading.current_thread())))
    events, threads = zip(*heard, strict=True)
    assert "".join(it.text for it in events if it.kind == "text_delta") == "abc"
    assert (events[0].kind, events[-1].kind) == ("run_started", "run_finished")
    assert set(threads) == {threading.current_thread()}


def test_the_caller_approves(project):
    project.agent(TOUCH)
    asked = []
    workshop.run("test", approve=lambda request: asked.append(request) or True)
    assert [(it.tool, "touch made" in it.summary + it.preview) for it in asked] == [("bash", True)]
    assert (project.project / "made").exists()


@pytest.mark.parametrize("approve", [None, lambda request: False])
def test_a_refused_run_fails_and_its_remedy_leads_on(project, approve):
    project.agent(TOUCH)
    with pytest.raises(workshop.RunFailed) as raised:
        workshop.run("test", approve=approve)
    failed = raised.value.result
    assert (failed.status, failed.code) == ("failed", Code.REFUSED)
    assert not (project.project / "made").exists()
    assert failed.remedy.allow == (() if approve else ("bash",))
    assert workshop.resume(failed.remedy.run, allow="bash").status == "completed"
    assert (project.project / "made").exists()


async def refuse_later(request):
    return False


@pytest.mark.parametrize("approve", [lambda request: "no", refuse_later])
def test_only_true_approves(project, approve):
    project.agent(TOUCH)
    with pytest.raises(TypeError, match="approve"):
        workshop.run("test", approve=approve)
    assert not (project.project / "made").exists()


def test_resuming_from_a_failure_repeats_no_work(project, server):
    project.agent("return models.infer('one') .. models.infer('two')")
    server.script("1", Fail(400, "not today"), "2")
    with pytest.raises(workshop.RunFailed, match="not today") as raised:
        workshop.run("test")
    failure = pickle.loads(pickle.dumps(raised.value))
    assert (failure.code, failure.result.remedy.action) == (Code.PROVIDER, "resume")
    assert workshop.resume(failure.result.id).text == "12"
    assert [it.last for it in server.requests] == ["one", "two", "two"]


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_a_listeners_exception_reaches_the_caller_and_the_run_resumes(project, server, fault):
    def listener(event):
        if event.kind == "text_delta":
            raise fault

    server.script(Say("Hel", hang=True), "Hello.")
    with pytest.raises(fault):
        workshop.run("chat", "hi", name="cut", on_event=listener)
    assert project.journal().find("cut").status == "interrupted"
    assert workshop.resume("cut").text == "Hello."


@pytest.mark.parametrize(
    ("agent", "options", "code", "said"),
    [
        ("chta", {}, Code.NO_SUCH_AGENT, "chat"),
        ("header", {}, Code.BROKEN_AGENT, "header.md:3"),
        ("syntax", {}, Code.BROKEN_AGENT, "syntax.md:7"),
        ("test", {"args": {"itme": "tea"}}, Code.BAD_ARGUMENTS, "item"),
        ("test", {"args": {"item": object()}}, Code.BAD_ARGUMENTS, "item"),
        ("chat", {"args": {"item": "tea"}}, Code.BAD_ARGUMENTS, "declares no args"),
        ("test", {}, Code.BAD_ARGUMENTS, "item"),
        ("chat", {"model": "nowhere/m", "roles": {"judge": ""}}, Code.INVALID, "model"),
        ("chat", {"tools": [print]}, Code.INVALID, "print"),
        ("chat", {"budget": 0}, Code.INVALID, "budget"),
        ("chat", {"attach": "gone.txt"}, Code.INVALID, "gone.txt"),
        ("chat", {"folder": "gone"}, Code.INVALID, "gone"),
        ("chat", {"attended": True}, Code.INVALID, "Workshop.start"),
    ],
)
def test_what_cannot_start_is_not_recorded(project, agent, options, code, said):
    project.agent("return 1", name="header", front="args: 3")
    project.agent("return return", name="syntax")
    project.agent("return argv.item", front=ITEM)
    with pytest.raises(workshop.WorkshopError, match=said) as raised:
        workshop.run(agent, "hi" if agent == "chat" else "", **options)
    assert raised.value.code is code and not isinstance(raised.value, workshop.RunFailed)
    assert project.journal().runs() == []


def test_a_misspelt_option_is_a_type_error(project):
    with pytest.raises(TypeError, match="did you mean 'model'"):
        workshop.run("chat", "hi", modle="lab/m")
    assert project.journal().runs() == []


def test_a_missing_model_is_refused_only_where_one_is_needed(project, monkeypatch):
    (project.home / "workshop.toml").write_text("")
    monkeypatch.setattr("workshop.providers.Providers.default_model", lambda self: None)
    with pytest.raises(workshop.WorkshopError) as raised:
        workshop.run("chat", "hi")
    assert raised.value.code is Code.NO_MODEL and project.journal().runs() == []
    project.agent("return 'no model'")
    assert workshop.run("test").text == "no model"


def test_runs_on_several_threads_check_their_schemas(project, server):
    project.agent("""
        local shape = { type = 'object', properties = { n = { type = 'string', pattern = '^x' } } }
        local answer = models.loop(messages.new():user(args), { schema = shape })
        return { n = answer.n, left = tools.call('stock', { item = 'tea' }) }
    """)
    together = threading.Barrier(8, timeout=60)

    def respond(request):
        together.wait()
        return f'{{"n": "{request.messages[-1]["content"][:2]}"}}'

    server.respond = respond
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: workshop.run("test", f"x{n}", tools=[stock]), range(8))
    assert [it.value["n"] for it in results] == [f"x{n}" for n in range(8)]


def test_it_works_inside_a_running_loop(project):
    async def cell():
        loop = asyncio.get_running_loop()
        result = workshop.run("chat", "hi")
        assert asyncio.get_running_loop() is loop
        return result

    assert asyncio.run(cell()).text == "echo: hi"


def test_a_tool_can_run_another_agent(project):
    def ask(question: str) -> str:
        """Ask the chat."""
        return workshop.run("chat", question).text

    project.agent("return tools.call('ask', { question = 'why' })")
    assert workshop.run("test", tools=[ask]).text == "echo: why"
