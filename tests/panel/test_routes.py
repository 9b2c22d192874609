import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
from support.workshop import wait_for

DOCS = Path(__file__).parents[2] / "docs/guides/web.md"


def refusal(response):
    assert response.status_code in (400, 409)
    return response.json()["error"]


def test_every_route_needs_the_token_the_host_and_the_origin(panel):
    routes = re.findall(r"^\| `(GET|POST) (\S+)`", DOCS.read_text(), re.M)
    assert len(routes) > 40  # The page's table was found.
    bare = f"http://127.0.0.1:{panel.port}/"
    strangers = [{"Host": "example.test"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}]
    for method, route in routes:
        path = route.partition("?")[0].replace("FILE", "main.js").replace("ROUND", "1")[1:]
        allowed = panel.http.request(method, panel.url + path, headers={"Origin": bare[:-1]})
        assert allowed.status_code in (200, 400), route
        assert "default-src 'none'" in allowed.headers["content-security-policy"]
        assert allowed.headers["referrer-policy"] == "same-origin"
        assert "set-cookie" not in allowed.headers
        for start in (bare, f"{bare}é/", f"{panel.url[:-2]}/"):
            assert panel.http.request(method, start + path).status_code == 403
        for headers in strangers:
            assert panel.http.request(method, panel.url + path, headers=headers).status_code == 403
    assert httpx2.get(panel.url[:-1]).headers["location"] == panel.url


def test_a_page_names_no_file_and_grants_nothing(panel, workshop):
    path = str(workshop.write("elsewhere/agent.md", "Be brief."))
    start = {"key": "12345678", "agent": "chat"}
    for body, why in [
        ({"agent": path}, "there is no agent named"),
        ({"files": [path]}, "files"),
        ({"allow": ["all"]}, "allow"),
        ({"text": 7}, "text"),
        ({"agent": "debate"}, "needs the arg 'topic'"),
        ({"text": "x" * 2**24}, "over the limit"),
    ]:
        assert why in refusal(panel.http.post("runs", json=start | body))
    post = {"kind": "message", "files": [path]}
    assert "files" in refusal(panel.http.post("runs/any/post", json=post))
    for name, why in [("../up", "uploads.0.name"), ("..", "can't attach ..")]:
        post = {"kind": "message", "uploads": [{"name": name, "data": ""}]}
        assert why in refusal(panel.http.post("runs/any/post", json=post))
    assert "JSON" in refusal(panel.http.post("runs", content="{"))
    assert "can't name" in refusal(panel.http.post("agents", json={"name": "../up"}))
    assert "no agent" in refusal(panel.http.post("agents", json={"name": "a", "original": path}))
    assert panel.http.get(f"{panel.url}static/%2e%2e/guard.py").status_code == 404
    assert panel.get("runs")["runs"] == []


def test_one_key_is_one_run_even_after_a_restart(panel, workshop):
    workshop.agent("return store.read('in')", front="input: {path: in, description: A text}")

    def start(_=None):
        return panel.post("runs", key="12345678", agent="test", input="/a/path")["id"]

    with ThreadPoolExecutor() as pool:
        (run,) = set(pool.map(start, range(4)))
    assert wait_for(lambda: panel.get(f"runs/{run}")["ending"])["result"] == "/a/path"
    panel.stop()
    panel.start()
    assert start() == run
    assert len(panel.get("runs")["runs"]) == 1
    for form in ("md", "html", "jsonl"):
        exported = panel.http.get(f"runs/{run}/export/{form}").text
        assert exported == workshop("export", run, "--format", form).out
    assert panel.get(f"runs/{run}/export/trace")


def test_a_stuck_script_holds_up_neither_the_panel_nor_its_end(panel, workshop):
    workshop.agent("while true do end")
    run = panel.run("test")
    with httpx2.stream("GET", f"{panel.url}api/runs/{run}/live") as live:
        lines = live.iter_lines()
        next(lines)
        panel.stop()
        assert json.loads(list(lines)[-1])[-1]["status"] == "running"
    panel.start()
    assert panel.post(f"runs/{run}/cancel", any="body")["status"] == "cancelled"


def test_saving_copies_a_builtin_and_never_overwrites_a_change(panel, workshop, server):
    run, opened = panel.run("chat"), panel.get("agents/chat")
    source = opened["source"].replace("talk:user(text)", "talk:user('changed')")
    saved = panel.post("agents/chat", source=source, version=opened["version"])
    copy = workshop.project / "agents/chat.md"
    assert (opened["origin"], saved["origin"], copy.read_text()) == ("builtin", "project", source)
    panel.post(f"runs/{run}/post", kind="message", text="as it was")
    assert wait_for(lambda: server.requests)[0].last == "as it was"

    copy.write_bytes(b"\xef\xbb\xbfBe brief.\r\n")
    stale = panel.http.post("agents/chat", json={"source": "mine", "version": saved["version"]})
    assert "has changed" in refusal(stale)
    opened = panel.get("agents/chat")
    assert opened["source"] == "Be brief.\n"
    panel.post("agents/chat", source="Be kind.\n", version=opened["version"])
    assert copy.read_bytes() == b"Be kind.\r\n"


def test_a_port_that_is_taken_is_explained(panel, workshop):
    done = workshop("serve", "--port", panel.port)
    assert done.code == 2
    assert "try another --port" in done.err


def test_saving_a_built_in_module_writes_a_copy_into_the_project(panel, workshop):
    opened = panel.get("modules/coder.plan")
    saved = panel.post("modules/coder.plan", source="return 1\n", version=opened["version"])
    assert (saved["name"], saved["origin"]) == ("coder.plan", "project")
    assert (workshop.project / "agents/lib/coder/plan.lua").read_text() == "return 1\n"
    assert "words joined by dots" in refusal(panel.http.get("modules/..chat"))
