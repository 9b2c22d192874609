"""A script gets whole data or an error, and a model gets text that has been cut once."""

import codecs
import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.pdf import document
from support.play import play
from support.server import Raw, Say
from support.tools import Bench

import workshop as api
from workshop.tools.cutting import MAX_BYTES
from workshop.types.errors import WorkshopError

LINES = "".join(f"line {number}\n" for number in range(1, 2501))
NUMBERS = "".join(f"{number}\n" for number in range(1, 5001))
ECHO = "return store.read('in.txt')"
INPUT = "input: {path: in.txt, description: An invoice}"


def repeat(count: int) -> str:
    """Give that many characters."""
    return "x" * count


@pytest.fixture
def script(lua):
    def run(code, **options):
        played = lua(code, allow=("all",), **options)
        assert played.status == "completed", played.error
        return played.result

    return run


@pytest.fixture
def model_gets(script, server):
    def run(code, name, **arguments):
        server.script(Say(calls=[(name, arguments)]), "Done.")
        script(f"{code}\nmodels.loop(messages.new():user('Go'))")
        return server.requests[-1].last

    return run


@pytest.fixture
def bench():
    bench = Bench()
    bench.wants_whole = True
    return bench


def test_a_script_reads_changes_and_writes_a_long_file(script, workshop):
    path = workshop.write("a", text := LINES + "y" * 100_000)
    script(
        "tools.call('write', { path = 'a', content = tools.call('read', {path = 'a'}):upper() })"
    )
    assert path.read_text() == text.upper()


def test_a_round_trip_keeps_the_bytes_that_it_did_not_change(bench):
    pieces = st.lists(st.sampled_from(["a", "é", " ", "\n", "\r\n", "\r", "\x0c", "\u2028"]))
    forms = [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")]

    @given(pieces.map("".join), st.sampled_from(forms), st.booleans())
    def check(text, form, is_raw):
        mark, codec = form
        path, bench.is_raw = bench.put("a", mark + text.encode(codec)), is_raw
        bench("write", path="a", content=bench("read", path="a").replace("a", "bb"))
        assert path.read_bytes() == mark + text.replace("a", "bb").encode(codec)

    check()


@pytest.mark.slow
def test_read_gives_just_the_lines_or_pages_that_are_asked_for(bench):
    bench.put("a", b"\xef\xbb\xbfone\r\ntwo\r\nthree")
    assert bench("read", path="a", offset=2, limit=1) == "two\n"
    assert bench("read", path="a", limit=5000) == "one\ntwo\nthree"
    bench.put("a.pdf", document(*(f"{number} " + "x" * 3000 for number in range(31))))
    assert re.findall(r"\n(\d+) x", bench("read", path="a.pdf")) == list(map(str, range(31)))
    assert bench("read", path="a.pdf", offset=2, limit=1) == f"[Page 2]\n1 {'x' * 3000}\n"
    bench.is_raw = True
    assert bench("read", path="a") == "\ufeffone\r\ntwo\r\nthree"


def test_nothing_is_an_empty_text(bench):
    assert bench("ls") == bench("find", pattern="*") == bench("grep", pattern="x") == ""
    bench.put("empty")
    assert bench("read", path="empty") == bench("bash", command=":") == bench("job_list") == ""


def test_a_command_gives_what_it_printed(script):
    assert script("return tools.call('bash', { command = 'seq 5000' })") == NUMBERS
    code = r"""
        local long = tools.call('bash', { command = 'seq 100000' })
        local odd = tools.call('bash', { command = [[printf ' \r\na\rb\0']] })
        local _, fault = pcall(tools.call, 'bash', { command = 'seq 5000; exit 1' })
        tools.call('bash', { command = 'seq 5000', background = true })
        local job = tools.call('job_output', { id = 1 }, { raw = true })
        return json.encode{ #long, odd, fault.output, job }
    """
    job = {"output": NUMBERS, "state": "ended with code 0"}
    assert json.loads(script(code)) == [588_895, " \r\na\rb\0", NUMBERS, job]


def test_a_search_gives_every_match_whole(bench):
    bench.put("a", LINES + (long := "line " + "y" * 9000))
    bench.put(".gitignore", "b")
    bench.put("b")
    found = bench("grep", pattern="line").split("\n")
    assert len(found) == 2501 and found[-1] == f"a:2501:{long}"
    assert bench("grep", pattern="line", limit=1) == "a:1:line 1"
    assert bench("ls") == ".gitignore\na"
    bench.put("locked.pdf", document("line", user_password="x", owner_password="y"))
    assert "locked.pdf was not searched" in bench.error("grep", pattern="line")


def test_raw_searches_give_arrays(script, workshop):
    workshop.write("d/odd:\nname", "one\ntwo\n")
    workshop.write("d/sub/b", "")
    os.symlink("sub", "d/link")
    code = """
        local function raw(tool, arguments) return tools.call(tool, arguments, { raw = true }) end
        return json.encode{
          raw('ls', { path = 'd' }), raw('find', { pattern = 'd/odd*' }),
          raw('find', { pattern = 'z' }),
          raw('grep', { pattern = 'two', path = 'd', context = 1 }),
          raw('grep', { pattern = 'two', path = 'd', names_only = true }),
        }
    """
    name = "d/odd:\nname"
    before = {"path": name, "line": 1, "text": "one", "context": True}
    lines = [before, {"path": name, "line": 2, "text": "two"}]
    assert json.loads(script(code)) == [["link", "odd:\nname", "sub/"], [name], [], lines, [name]]


def test_data_past_the_limit_is_an_error(bench):
    bench.text_bytes = 10_000
    bench.put("a", LINES)
    calls = {"read": {"path": "a"}, "grep": {"pattern": "l"}, "bash": {"command": "cat a"}}
    for tool, arguments in calls.items():
        assert "over the limit of 9.766 KiB" in bench.error(tool, **arguments)
    assert bench("read", path="a", offset=2400, limit=1) == "line 2400\n"


def test_a_python_tools_result_is_whole_or_refused_before_it_is_recorded(script, workshop):
    code = """
        local _, fault = pcall(tools.call, 'repeat', { count = 70 * 1024 * 1024 })
        return #tools.call('repeat', { count = 60000 }) .. tostring(fault.unknown) .. fault.message
    """
    result = script(code, tools=(repeat,))
    assert result.startswith("60000true") and "over the limit of 16 MiB" in result
    assert sum(path.stat().st_size for path in workshop.home.rglob("*")) < 8 * 2**20


def test_a_fetched_page_is_whole(script, workshop, server):
    server.pages["/long"] = Raw(NUMBERS * 5, "text/plain")
    workshop.configure('[web]\nallow_hosts = ["127.0.0.1"]')
    page = script(f"return tools.call('fetch', {{ url = '{server.url}/long' }})")
    assert "truncated: false" in page and f"\n{NUMBERS * 5}\n</untrusted" in page


@pytest.mark.parametrize(
    ("tool", "ending"),
    [
        ("'read'", ""),
        ("{ wraps = 'read', run = function(a, original) return original(a) end }", ""),
        ("{ wraps = 'read', run = function(a, original) return original(a) .. '!' end }", "!"),
        ("{ wraps = 'read', run = function(a) return tools.call('read', a) end }", ""),
    ],
)
def test_a_model_pages_through_a_file_with_or_without_a_wrapper(model_gets, workshop, tool, ending):
    workshop.write("a", LINES)
    prefix = "" if "tools.call" in tool else "{0}\t"  # A script's own read has no line numbers.
    first = "".join((prefix + "line {0}\n").format(number) for number in range(1, 2001))
    first += "\n[Lines 1-2000 of 2500. Go on with offset=2001.]"
    assert model_gets(f"tools.add({tool})", "read", path="a") == first + ending


def test_a_wrapper_works_on_the_whole_text(model_gets):
    code = "tools.add{ wraps = 'bash', run = function(a, original) return #original(a) end }"
    assert model_gets(code, "bash", command="seq 5000") == str(len(NUMBERS))
    code = "tools.add{ name = 't', run = function() return tools.call('find', {pattern='z'}) end }"
    assert model_gets(code, "t") == "(no matches)"


@pytest.mark.parametrize(
    "body",
    [
        "return tools.call('read', { path = 'a' }):upper()",
        "return agents.run('long', '')",
        "return 'A heading\\n' .. ('é'):rep(60000)",
        "return untrusted(('x\\n'):rep(3000))",
        "error(('x\\n'):rep(3000), 0)",
    ],
)
def test_a_lua_tools_text_is_cut_once_and_the_rest_is_kept(model_gets, workshop, body):
    workshop.write("a", LINES)
    workshop.agent("return ('x\\n'):rep(3000)", name="long")
    text = model_gets(f"tools.add{{ name = 't', run = function() {body} end }}", "t")
    kept, note = text.split("\n\n[Output is cut")
    assert 3000 < len(kept.encode()) <= MAX_BYTES and kept.count("\n") <= 2000
    assert kept.count("<untrusted_input") == kept.count("</untrusted_input")
    whole = Path(re.search(r" is in (.+); use read", note)[1]).read_text()
    assert len(whole) > len(kept) and whole.startswith(kept[:3000])


def test_an_input_file_may_be_a_pdf(workshop):
    workshop.agent(ECHO, front=INPUT)
    os.mkdir("in")
    Path("in/a.pdf").write_bytes(document("Total 150"))
    Path("in/b.pdf").write_bytes(document(""))
    assert api.run("test", input="in/a.pdf").text == "[Page 1]\nTotal 150\n"
    workshop("batch", "test", "in", "-o", "out.jsonl")
    read, scan = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert "Total 150" in read["result"] and "OCR" in scan["error"]


@pytest.mark.parametrize(
    ("data", "told"),
    [(b"PK\3\4\0\0", "convert it"), (b"GIF89a", "attach it"), (b"%PDF-1.7\n", "damaged")],
)
def test_an_input_file_that_has_no_text_is_refused(workshop, data, told):
    workshop.agent(ECHO, front=INPUT)
    Path("file").write_bytes(data)
    with pytest.raises(WorkshopError, match=told):
        api.run("test", input="file")


def test_an_arg_that_no_run_could_hold_is_refused(workshop):
    workshop.agent("return 1", front="args: {a: {type: string}}")
    cyclic = []
    cyclic.append(cyclic)
    for value, told in [("x" * 50 * 2**20, "16 MiB"), (cyclic, "holds itself")]:
        with pytest.raises(WorkshopError, match=told):
            play(args={"a": value})
        with pytest.raises(WorkshopError, match=told):
            api.batch("test", [{"b": 1}], output="out.csv", args={"a": value})
    assert not os.path.exists("out.csv")
