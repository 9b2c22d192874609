"""One registry of slash commands serves every front end."""

import asyncio
import contextlib
import sys

import httpx2
import pytest
from acp import RequestError
from support.editor import connected
from support.play import play
from support.server import Say
from support.terminal import ENTER, Terminal

from workshop.engine import Engine
from workshop.frontends.commands import built_in_name
from workshop.frontends.commands.front_end import COMMANDS, TERMINAL_ONLY
from workshop.frontends.intake import Offered
from workshop.frontends.panel.routes import Panel
from workshop.frontends.panel.server import panel_app
from workshop.frontends.terminal.commands import OWN
from workshop.types.errors import WorkshopError

ADDED = """
from workshop.frontends.commands.built_in import COMMANDS
from workshop.frontends.commands.front_end import Item

@COMMANDS.add("Order a drink")
async def drink(front, size):
    chosen = await front.choose("Which?", [Item("tea"), Item("milk")])
    front.say(f"A {size} {chosen} after {len(front.state.messages)} message")
"""
WRITE = Say(calls=[("write", {"path": "a.txt", "content": "new"})])


@pytest.fixture
def added():
    exec(ADDED, {})
    yield
    del COMMANDS["drink"]


@contextlib.asynccontextmanager
async def page():
    engine = Engine()
    app = panel_app(Panel(engine, Offered(engine)))
    app.exception_handlers.clear()
    try:
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://panel/api"
        ) as http:
            yield http
    finally:
        await engine.close()


def heard(server):
    return [each["content"] for each in server.requests[-1].messages if each["role"] == "user"]


def test_an_added_command_works_in_the_terminal(workshop, server):
    program = f"{ADDED}\nfrom workshop.frontends.cli import main\nmain()"
    with Terminal("run", "chat", command=[sys.executable, "-c", program]) as chat:
        chat.prompt().send("Hi").expect("echo: Hi").prompt().type("/dri").expect("Order a drink")
        chat.send("nk small").expect("→ tea").send("milk").expect("A small milk after 1 message")
    assert len(server.requests) == 1


def test_an_added_command_works_in_the_panel(workshop, server, added):
    run = play("chat", "Hi").run

    async def use():
        async with page() as http:

            async def send(**body):
                path = f"/runs/{run}/command"
                return (await http.post(path, json={"key": "12345678", **body})).json()

            assert (await http.get(f"/runs/{run}")).json()["commands"]["drink"] == "Order a drink"
            assert (await send(line="/drink small"))["question"]["title"] == "Which?"
            assert (await send(answer="milk"))["shown"] == [
                {"text": "A small milk after 1 message"}
            ]
            assert await send(line="/tmp is full") == {"send": {}}
            with pytest.raises(WorkshopError, match="/quit works only in the terminal"):
                await send(line="/quit")

    asyncio.run(use())
    assert len(server.requests) == 1


def test_an_added_command_works_in_an_editor(workshop, server, added):
    async def use():
        async with connected("chat") as editor:
            await editor.new()
            await editor.say("Hi")
            editor.answers = ["milk"]
            await editor.say("/drink small")
            assert editor.text() == "A small milk after 1 message"
            assert "drink" in editor.commands and "quit" not in editor.commands
            for line, why in [("/quit", "only in the terminal"), ("/drnk", "did you mean 'drink'")]:
                with pytest.raises(RequestError, match=why):
                    await editor.say(line)
            assert len(server.requests) == 1
            await editor.say(" /drink")
            assert editor.text() == "echo: /drink"

    asyncio.run(use())


def test_every_command_is_known_to_the_front_ends_that_refuse_it(added):
    assert OWN.keys() - COMMANDS.keys() == TERMINAL_ONLY
    assert built_in_name("/drink small") == "drink"


def test_no_prompt_file_of_a_repository_can_replace_a_built_in_command(workshop, added):
    for name in ("drink", "Undo", "quit", "brew"):
        workshop.write(f".agents/prompts/{name}.md", f"The file {name}")

    async def use():
        async with connected("coder") as editor:
            await editor.new()
            for typed, name in [("my-drink", "drink"), ("my-undo", "Undo"), ("brew", "brew")]:
                await editor.say(f"/{typed}")
                assert editor.text().endswith(f"echo: The file {name}")
            assert {"drink", "undo", "my-quit"} <= set(editor.commands)
            assert not {"Undo", "quit", "my-brew"} & set(editor.commands)
            await editor.say("/undo")
            assert "Undid message 3" in editor.text()

    asyncio.run(use())


def test_an_editor_goes_back_reloads_and_starts_afresh(workshop, server):
    async def use():
        async with connected("coder", allow=("write",)) as editor:
            session = (await editor.new()).session_id
            await editor.say("One")
            server.script(WRITE, "Written.")
            await editor.say("Two")
            await editor.say("/diff")
            assert "+new" in editor.text()
            editor.answers = ["yes"]
            await editor.say("/undo")
            assert "```\nTwo\n```" in editor.text() and not (workshop.project / "a.txt").exists()
            await editor.say("/reload")
            assert "Reloaded" in editor.text()
            await editor.say("/model high")
            assert editor.text().endswith(":high.")
            await editor.say("/retry")
            assert editor.text().endswith("echo: One") and heard(server) == ["One"]
            editor.updates.clear()
            await editor.load(session)
            assert editor.text("user_message_chunk") == "One"
            await editor.say("/new")
            await editor.say("Three")
            assert heard(server) == ["Three"]

    asyncio.run(use())


def test_a_command_waits_for_a_new_run_to_rebuild_its_state(workshop, server):
    with Terminal("run", "coder") as coder:
        coder.prompt().send("go").expect("echo: go").prompt()
        coder.type(f"/fork 2{ENTER}/unrestore{ENTER}").expect("There is no restore to take back")
        coder.type(f"/new{ENTER}/plan a cache{ENTER}").expect("echo: a cache")
