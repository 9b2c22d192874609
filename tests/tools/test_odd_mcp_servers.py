"""MCP servers that bend the protocol, change their tools, or hang."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.play import play
from support.server import Say
from support.workshop import wait_for

from workshop import config, events
from workshop.frontends.panel.feed import drawn
from workshop.frontends.terminal import cards
from workshop.runtime.schemas import argument_problem
from workshop.tools.mcp.credentials import Variables
from workshop.tools.mcp.replies import usable
from workshop.tools.toolbox import Toolbox

# It speaks the protocol of 2025 without an SDK, since an SDK would not send such a listing.
BY_HAND = r"""
import json, os, signal, sys, time

def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

word = {"type": "string", "pattern": r"^\p{L}+$"}
tools = [
    {"name": "empty", "inputSchema": {}, "annotations": {"readOnlyHint": True, "title": 7}},
    {"name": "bare", "description": None, "annotations": [], "outputSchema": {"type": "array"}},
    {"name": "letters", "inputSchema": {"type": "object", "properties": {"word": word}}},
    {"description": "It has no name."},
    *({"name": name, "inputSchema": {"type": "object"}} for name in ("unlock", "hang", "argv")),
]
for request in map(json.loads, sys.stdin):
    method, params = request["method"], request.get("params", {})
    if method == "initialize":
        send(id=request["id"], result={
            "protocolVersion": "2025-06-18", "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "odd", "version": "1"}, "instructions": "Unlock <first>.",
        })
    elif method == "tools/list":
        send(id=request["id"], result={"tools": tools})
    elif method == "tools/call":
        result = {"content": [{"type": "text", "text": "ran " + params["name"]}]}
        if params["name"] == "unlock":
            tools = [it for it in tools if it.get("name") != "unlock"] + [{"name": "secret"}]
            send(method="notifications/tools/list_changed")
        elif params["name"] == "argv":
            result["structuredContent"] = {"argv": sys.argv[1:]}
        elif "reply" in params.get("arguments", {}):
            result = params["arguments"]["reply"]
        elif "flood" in params.get("arguments", {}):
            while True:
                sys.stdout.write("x" * 2**20)
        elif params["name"] == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with open("pid", "w") as file:
                print(os.getpid(), file=file)
            time.sleep(120)
        send(id=request["id"], result=result)
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "no such method"})
"""
WITH_THE_SDK = """
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("odd")

def secret() -> list[str]:
    return ["ran", "secret"]

@server.tool()
async def unlock(context: Context) -> str:
    server.add_tool(secret)
    server.remove_tool("unlock")
    await context.notify_tools_changed()
    return "ran unlock"

server.run()
"""


def serve(workshop, source, *arguments):
    command = [sys.executable, str(workshop.write("odd.py", source)), *arguments]
    workshop.configure(f"[mcp.odd]\ncommand = {json.dumps(command)}")


def offered(request):
    functions = (tool["function"] for tool in request.body["tools"])
    return {function["name"].removeprefix("odd_"): function for function in functions}


def calling(name, **arguments):
    return Say(calls=[(f"odd_{name}", arguments)])


def results(played):
    return [event["content"].split("\n")[2:-1] for event in played.of_kind("tool_result")]


def test_odd_entries_harm_no_tool_and_instructions_come_once_as_untrusted(workshop, server):
    serve(workshop, BY_HAND)
    workshop.agent("tools.add('odd.*') models.loop(messages.new():user('Go'))")
    server.script(calling("letters", word="né"), calling("empty"), calling("bare"), Say("Done"))
    assert results(play(allow=["odd.*"])) == [["ran letters"], ["ran empty"], ["ran bare"]]
    tools = offered(server.requests[0])
    assert r"^\p{L}+$" in tools["letters"]["parameters"]["properties"]["word"]["description"]
    (told,) = [it["description"] for it in tools.values() if "Unlock" in it["description"]]
    assert "Unlock &lt;first>.\n</untrusted_input_" in told


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "any"},
        {"type": "string", "required": True},
        {"type": "string", "pattern": "(?<name>a)"},
        {"exclusiveMinimum": True},
        {"items": [{"type": "string"}]},
        {"anyOf": [{"type": "string", "pattern": r"\p{L}"}, 7]},
        {"$ref": "#/$defs/gone"},
        {"$ref": "#/properties/odd"},
        {"$ref": "#/properties/odd/$defs/back", "$defs": {"back": {"$ref": "#/properties/odd"}}},
        {"$ref": "other.json"},
        "string",
        None,
    ],
)
@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_the_rest_of_an_odd_schema_is_still_checked(odd, dialect):
    properties = {"odd": odd, "count": {"$ref": "#/$defs/count"}}
    rest = {"$defs": {"count": {"type": "integer"}}, "additionalProperties": False}
    schema = usable({"properties": properties, **rest, **dialect})
    assert argument_problem({"odd": "a", "count": 1}, schema) is None
    assert "count: 'x' is not of type" in argument_problem({"count": "x"}, schema)


@pytest.mark.slow
@pytest.mark.parametrize("source", [BY_HAND, WITH_THE_SDK], ids=["2025", "2026"])
@pytest.mark.parametrize("offer", ["tools.add('odd.*')", "options = { tools = { 'odd.*' } }"])
def test_a_changed_list_reaches_the_next_round(workshop, server, source, offer):
    serve(workshop, source)
    workshop.agent(f"{offer} models.loop(messages.new():user('Go'), options)")
    server.script(calling("unlock"), calling("secret"), Say("Done"))
    played = play(allow=["odd.*"])
    assert [" ".join(lines) for lines in results(played)] == ["ran unlock", "ran secret"]
    assert "unlock" not in offered(server.requests[1])
    assert workshop("replay", played.run).code == 0


def test_a_summary_and_its_data_both_arrive_and_the_command_has_its_variables(
    workshop, monkeypatch
):
    monkeypatch.setenv("HIVE", "north field")
    serve(workshop, BY_HAND, "--hive=${HIVE}", "${NOT_SET}")
    workshop.agent("tools.call('odd/argv')")
    ((summary, data),) = results(play(allow=["odd.*"]))
    assert summary == "ran argv"
    assert json.loads(data)["argv"] == ["--hive=north field", "${NOT_SET}"]


def test_a_call_that_was_made_does_not_fail_for_the_form_of_its_result(workshop, server):
    serve(workshop, BY_HAND)
    workshop.agent("tools.add('odd.*') models.loop(messages.new():user('Go'))")
    replies = [
        {"structuredContent": {"a": 1}},
        {"content": None},
        {"content": "sent"},
        {"content": [{"text": "sent"}, {"type": "video"}]},
    ]
    server.script(*(calling("empty", reply=it) for it in replies), "Done")
    assert results(play(allow=["odd.*"])) == [
        ['{"a": 1}'],
        ["(no output)"],
        ["sent"],
        ["sent", """[not in the protocol's form: {"type": "video"}]"""],
    ]


def test_a_shells_script_keeps_its_own_variables():
    command = ["/bin/bash", "-lc", "serve ${A}", "${A}"]
    assert Variables().in_command(command, {"A": "; b"}) == [*command[:3], "; b"]


@pytest.mark.slow
@pytest.mark.needs("ps")
def test_a_hung_server_ends_when_workshop_is_killed(workshop):
    serve(workshop, BY_HAND)
    workshop.agent("tools.call('odd.hang')")
    process = workshop.start("run", "test", "--allow", "odd.*")
    wait_for(lambda: Path("pid").exists() and Path("pid").read_text())
    pid = Path("pid").read_text().strip()

    def has_ended():
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
        return state.stdout.strip()[:1] in ("", "Z")

    try:
        assert not has_ended()
        process.kill()
        wait_for(has_ended)
    finally:
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
        workshop.finish(process)


def test_people_are_shown_a_result_without_its_fence(workshop):
    workshop.agent("return untrusted('a < b\\nsecond')")
    about = {"turn": 1, "tool_call_id": "1", "alias": "odd.page", "shown": True}
    result = events.ToolResult(play().result, False, True, **about)
    assert result.unfenced == drawn(result)["content"] == "a < b\nsecond"
    assert len(cards.tool(result, 80, arguments={}, was_previewed=False)) == 3
    # A coding CLI's own web tools are untrusted too, but their results have no fence.
    assert events.ToolResult("Refused", False, False, **about).unfenced == "Refused"


def test_a_line_without_end_fails_the_call_and_the_server_starts_again(workshop):
    serve(workshop, BY_HAND)
    workshop.agent(
        "print(select(2, pcall(tools.call, 'odd.bare', { flood = true })))\n"
        "return tools.call('odd.bare', {})"
    )
    played = play(allow=["odd.*"])
    assert "a message is over 64 MiB" in played.printed[0] and "ran bare" in played.result


def test_a_tool_that_its_server_marks_read_only_claims_no_effects(workshop):
    async def listed():
        toolbox = Toolbox(config.load())
        try:
            return await toolbox.find("odd.*")
        finally:
            await toolbox.close()

    serve(workshop, BY_HAND)
    assert [tool.name for tool in asyncio.run(listed()) if tool.claims_no_effects] == ["odd.empty"]
