import asyncio
import json
import os
import re
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from support.workshop import wait_for

PAGE = (Path(__file__).parents[2] / "docs/guides/sharing.md").read_text()
SETTINGS = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1])["mcpServers"]["workshop"]


def with_client(work, *flags):
    settings = SETTINGS | {"args": [*SETTINGS["args"], *flags], "env": dict(os.environ)}

    async def connected():
        async with Client(StdioServerParameters(**settings)) as client:
            await asyncio.wait_for(work(client), 60)

    asyncio.run(connected())


def texts(result):
    return [part.text for part in result.content]


def statuses(workshop):
    return sorted(run["status"] for run in json.loads(workshop("runs", "--json").out))


@pytest.mark.slow
def test_agents_are_listed_and_called(workshop, server):
    front = """
        args:
          count: {type: integer}
        input: {path: in.txt, description: Words}
        output: {path: out.txt, description: Loud words}
    """
    workshop.agent("store.write('out.txt', store.read('in.txt'):upper()) return args", "up", front)
    workshop.agent("if if", "broken")
    workshop.agent("error('no luck')", "fails")
    workshop.agent("pcall(tools.call, 'bash', {command = 'touch made'})", "shell")
    workshop.agent("return 'au lait'", "my café")
    server.script("Hello.")

    async def work(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert "broken" not in tools
        (cafe,) = (name for name in tools if re.fullmatch(r"my_cafe_\w{8}", name))
        assert texts(await client.call_tool(cafe, {})) == ["au lait"]
        assert tools["up"].input_schema["required"] == ["count", "input"]
        loud = await client.call_tool("up", {"count": 2, "input": "hi"})
        assert texts(loud) == ['{"count":2}', "HI"]
        assert texts(await client.call_tool("chat", {"text": "Hi"})) == ["Hello."]
        for name, message in [
            ("fails", "no luck"),
            ("up", "needs the argument 'count'"),
            ("agents/fails.md", "no agent named"),
        ]:
            failed = await client.call_tool(name, {})
            assert failed.is_error and message in texts(failed)[0]
        assert "--allow bash" in texts(await client.call_tool("shell", {}))[-1]
        workshop.agent("print('new')", "late")
        assert texts(await client.call_tool("late", {})) == ["new"]

    with_client(work)
    assert not (workshop.project / "made").exists()


@pytest.mark.slow
def test_only_named_agents_are_offered_and_a_table_is_structured(workshop):
    workshop.agent("return json.decode(args)", "data")
    workshop.agent("return args", "my café")

    async def work(client):
        data, cafe = sorted(tool.name for tool in (await client.list_tools()).tools)
        for name, text, structured in [
            (data, '{"teas":[1,2]}', {"teas": [1, 2]}),
            (data, "[1,2]", {"result": [1, 2]}),
            (data, "false", {"result": False}),
            (cafe, '{"is":"text"}', None),
        ]:
            answer = await client.call_tool(name, {"text": text})
            assert (texts(answer), answer.structured_content) == ([text], structured)
        held_back = await client.call_tool("chat", {"text": "Hi"})
        assert held_back.is_error and "is offered here" in texts(held_back)[0]

    with_client(work, "--agent", "data", "--agent", "my café")


@pytest.mark.slow
def test_calls_overlap_report_progress_and_can_be_cancelled(workshop):
    workshop.agent("time.sleep(100)", "slow")
    workshop.agent("return 'done'", "quick")

    async def work(client):
        started = asyncio.Event()

        async def progress(*_):
            started.set()

        slow = asyncio.create_task(client.call_tool("slow", {}, progress_callback=progress))
        await started.wait()
        assert texts(await client.call_tool("quick", {})) == ["done"]
        slow.cancel()
        await asyncio.to_thread(wait_for, lambda: statuses(workshop) == ["cancelled", "completed"])

    with_client(work)


@pytest.mark.slow
@pytest.mark.parametrize("by_signal", [False, True])
def test_runs_are_left_interrupted_when_the_client_goes(workshop, by_signal):
    workshop.agent("print('noise') time.sleep(100)", "slow")
    process = workshop.start("mcp", stdin=-1)

    def send(**message):
        process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        process.stdin.flush()

    about = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    send(id=1, method="initialize", params={"protocolVersion": "2025-11-25", **about})
    process.stdout.readline()
    send(method="notifications/initialized")
    send(id=2, method="tools/call", params={"name": "slow", "_meta": {"progressToken": 1}})
    assert b"notifications/progress" in process.stdout.readline()
    if by_signal:
        process.terminate()
        process.wait(30)
    done = workshop.finish(process)
    assert done.code == (143 if by_signal else 0)
    assert all(message["jsonrpc"] == "2.0" for message in done.events)
    assert statuses(workshop) == ["interrupted"]


@pytest.mark.slow
def test_a_call_whose_run_waits_says_how_to_answer(workshop):
    workshop.agent("return ui.ask('Ship it?')")

    async def work(client):
        [text] = texts(await client.call_tool("test", {}))
        assert "asks: Ship it?" in text
        run = re.search(r"workshop answer (\w+) TEXT", text)[1]
        assert workshop("answer", run, "gladly").out == "gladly\n"

    with_client(work)


def test_a_rule_that_cannot_be_read_stops_the_server_at_its_start(workshop):
    done = workshop("mcp", "--allow", "bash(")
    assert done.code == 2 and "can't read the rule 'bash('" in done.err
