"""`[apis.NAME]` and raw data, through the real VM against a server on loopback."""

import json
import re
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import pytest
from support.server import Say

from workshop import config
from workshop.types.errors import WorkshopError

KEY = "tk/9f+Zq=0123456789"
PAGE = Path(__file__).parents[2] / "docs/reference/web-and-mcp.md"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append(self)
        status, headers, body = self.server.pages.get(self.path.partition("?")[0], (404, {}, "no"))
        if body is None:
            return self.server.leaving.wait()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body.encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def api(workshop, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.pages, server.requests, server.leaving = {}, [], threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.table = f"""
        [web]
        allow_hosts = ["127.0.0.1:{server.server_port}"]
        [apis.tracker]
        base_url = "{server.url}/api"
        headers = {{ Authorization = "Bearer ${{TRACKER_TOKEN}}" }}
        """
    workshop.configure(server.table)
    config.trust(config.load())
    monkeypatch.setenv("TRACKER_TOKEN", KEY)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.leaving.set()
    server.shutdown()
    server.server_close()


def example(heading):
    return re.search(rf"## {heading}\n.*?```lua\n(.*?)```", PAGE.read_text(), re.S)[1]


def stored(workshop):
    return b"".join(it.read_bytes() for it in (workshop.home / "data").rglob("*") if it.is_file())


def test_the_manuals_example_and_only_its_post_records_an_intent(api, lua, workshop):
    api.pages = {"/api/issues": (200, {}, '[{"id": 7}]'), "/api/issues/7/labels": (201, {}, "")}
    played = lua(example("HTTP APIs"))
    assert played.result == "201"
    get, post = api.requests
    assert (get.path, get.headers["Authorization"]) == ("/api/issues?state=open", f"Bearer {KEY}")
    assert (post.body, post.headers["Content-Type"]) == ('["bug"]', "application/json")
    journal = workshop.journal()
    kinds = [entry.kind for entry in journal.entries(played.run)]
    journal.close()
    assert kinds.count("intent") == 1


def test_a_long_id_keeps_its_digits(api, lua):
    numbers = [2**63 - 1, 2**63 + 1, -(2**64) - 1, 5972 * 10**21, 1.2345678901234567e19]
    api.pages["/api/ids"] = 200, {}, json.dumps(numbers)
    played = lua("""
        local reply = tools.call('tracker.request', { path = 'ids' })
        assert(json.encode(reply.json) == json.encode(json.decode(reply.body)))
        return json.encode(reply.json)
        """)
    expected = [2**63 - 1, str(2**63 + 1), str(-(2**64) - 1), 5.972e24, 1.2345678901234567e19]
    assert json.loads(played.result) == expected


def test_an_echoed_key_reaches_neither_lua_nor_the_model_nor_the_journal(
    api, lua, server, workshop
):
    forms = [KEY, KEY.replace("/", r"\/"), KEY.replace("+", r"\u002B"), quote(KEY, safe="")]
    body = "[" + ", ".join(f'"{form}"' for form in forms) + "]"
    api.pages["/api/echo"] = 401, {"X-Seen": KEY, "Set-Cookie": "s=1"}, body
    server.script(Say(calls=[("tracker_request", {"path": "echo"})]))
    played = lua(
        """
        local r = tools.call('tracker.request', { path = 'echo' })
        print(r.status, table.concat(r.json), r.headers['x-seen'], r.headers['set-cookie'])
        print(tools.call('bash', { command = 'echo "<${#TRACKER_TOKEN}>"' }))
        models.loop(messages.new():user('go'), { tools = { 'tracker.request' } })
        """,
        allow=("bash",),
    )
    assert played.printed[0] == "401\t[key][key][key][key]\t[key]\tnil"
    assert "<0>" in played.printed[1]
    assert re.search(r"<untrusted_input_\w+>\nHTTP 401\n", server.requests[-1].last)
    assert "0123456789" not in server.requests[-1].last
    assert b"0123456789" not in stored(workshop).replace(b"0123456789abc", b"")


def test_no_path_leaves_the_base_url(api, lua):
    paths = ["../x", "a/../../x", "%2e%2e/x", "..%2Fx", "%252e%252e/x", "..;/x", "..\\x"]
    paths += [f"{api.url}/x", f"{api.url}/api2", api.url.replace("//", "//me@") + "/api"]
    played = lua(f"""
        for _, path in ipairs(json.decode([==[{json.dumps(paths)}]==])) do
          print(select(2, pcall(tools.call, 'tracker.request', {{ path = path }})))
        end
        tools.call('tracker.request', {{ path = '{api.url}/api/a%2Fb?page=2' }})
        tools.call('tracker.request', {{ path = 'q?a=1', query = {{ b = {{ 'x&y', 2 }} }} }})
        """)
    assert ["leads outside" in line for line in played.printed] == [True] * len(paths)
    assert [it.path for it in api.requests] == ["/api/a%2Fb?page=2", "/api/q?a=1&b=x%26y&b=2"]


def test_only_a_get_is_redirected_and_only_within_the_base_url(api, lua, server):
    moves = {"in": "/api/new", "up": "/x", "away": f"{server.url}/api/new", "round": "round"}
    api.pages = {f"/api/{name}": (307, {"Location": to}, "") for name, to in moves.items()}
    api.pages["/api/new"] = 200, {}, "{}"
    played = lua("""
        for _, path in ipairs{ 'in', 'up', 'away', 'round' } do
          print(tools.call('tracker.request', { path = path }).status)
        end
        print(tools.call('tracker.request', { method = 'POST', path = 'in' }).status)
        """)
    assert played.printed == ["200", "307", "307", "307", "307"]
    assert "/x" not in [it.path for it in api.requests] and "/api/new" not in server.gets


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("path = 'large'", "over the limit of 16"),
        ("path = 'a', json = {}", "a GET sends no json"),
        ("path = 'a', method = 'POST', json = {}, body = ''", "not both"),
        ("path = 'a#b'", "%23"),
    ],
)
def test_what_is_refused(api, lua, arguments, told):
    api.pages["/api/large"] = 200, {}, "x" * (17 * 2**20)
    assert told in lua(f"tools.call('tracker.request', {{ {arguments} }})").error


def test_a_post_that_times_out_may_have_been_done(api, lua, workshop):
    workshop.configure(api.table + "timeout_seconds = 0.2")
    api.pages["/api/slow"] = 200, {}, None
    error = lua("tools.call('tracker.request', { method = 'POST', path = 'slow' })").error
    assert "no whole reply in 0.2 s" in error and "may have acted" in error


@pytest.mark.parametrize("body", ["[" * 500 + "]" * 500, "[NaN]", "[1e999]", "<p>"], ids=len)
def test_a_body_that_lua_cannot_read_has_no_json(api, lua, body):
    api.pages["/api/odd"] = 200, {}, body
    played = lua("local r = tools.call('tracker.request', { path = 'odd' }) print(r.json, r.body)")
    assert played.printed == [f"nil\t{body}"]


@pytest.mark.parametrize(("value", "told"), [("", "needs the variable"), ("a\nb", "one line")])
def test_a_key_that_cannot_be_sent(api, lua, monkeypatch, value, told):
    monkeypatch.setenv("TRACKER_TOKEN", value)
    assert told in lua("tools.call('tracker.request', { path = 'a' })").error
    assert not api.requests


def test_an_untrusted_project_must_ask_and_cannot_set_up_an_api(api, lua, workshop):
    table = f'[apis.own]\nbase_url = "{api.url}"\nheaders = {{ A = "x ${{TRACKER_TOKEN}}" }}'
    workshop.write("workshop.toml", table)
    shutil.rmtree(config.load().data / "trusted")
    assert "needs [apis.own]" in lua("tools.call('own.request', { path = 'a' })").error
    call = "return tools.call('tracker.request', { path = 'a' }).status"
    assert "was refused" in lua(call).error and not api.requests
    assert lua(call, allow=("tracker.request",)).result == "404"
    assert f"API own: {api.url}, setting A, from your $TRACKER_TOKEN" in config.trust(config.load())


def test_a_rule_binds_it_even_behind_a_wrapper(api, lua, workshop):
    code = """
        tools.add{ wraps = 'tracker.request', run = function(_, original) return original() end }
        return tools.call('tracker.request', { path = 'a' }).status
        """
    assert lua(code).result == "404"
    workshop.configure(api.table + '[permissions]\n        deny = ["tracker.*"]')
    assert lua(code).status == "failed" and len(api.requests) == 1


@pytest.mark.parametrize("line", ["", 'base_url = "https://me:pw@example.com"'])
def test_a_table_needs_a_plain_base_url(workshop, line):
    workshop.configure(f"[apis.a]\n{line}")
    with pytest.raises(WorkshopError, match="base_url"):
        config.load()


def test_the_manuals_pattern_reads_long_json_from_fetch(api, lua):
    api.pages["/a"] = 200, {}, json.dumps({"pad": "x" * 90_000, "title": "a < b [INST]"})
    played = lua(example("Data for scripts"), f"{api.url}/a", allow=("fetch",))
    assert played.result == "a < b [INST]"
    assert not played.of_kind("tool_result")[0]["shown"]


def test_raw_fetch_keeps_html_and_raises_what_it_could_not_fetch(api, lua):
    api.pages["/a"] = 200, {"Content-Type": "text/html"}, "<p>One\n  two</p>"
    code = "return tools.call('fetch', { url = args }, { raw = true })"
    assert lua(code, f"{api.url}/a", allow=("fetch",)).result == "<p>One\n  two</p>"
    assert "HTTP 404" in lua(code, f"{api.url}/b", allow=("fetch",)).error


MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("own")

@server.tool()
def table() -> dict[str, str]:
    return {"rule": "a < b"}

@server.tool(structured_output=False)
def lines() -> str:
    return "<line>\\n" * 3000

server.run()
"""


@pytest.mark.slow
def test_raw_mcp_gives_structured_content_or_all_of_the_text(lua, workshop):
    workshop.configure(f'[mcp.own]\ncommand = ["python", "{workshop.write("s.py", MCP_SERVER)}"]')
    played = lua(
        """
        print(tools.call('own.table', {}, { raw = true }).rule)
        print(tools.call('own.lines', {}, { raw = true }) == ('<line>\\n'):rep(3000))
        print(type(tools.call('own.table')))
        """,
        allow=("own.*",),
    )
    assert played.printed == ["a < b", "true", "string"]
