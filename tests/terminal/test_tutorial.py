"""The tutorial's conversation, typed and edited as the page says."""

import re
import subprocess
from pathlib import Path

from support.server import Say
from support.terminal import Terminal, said

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text().partition("## Sections")[0]
CALLS = {
    "What is 1234 times 5678?": ("multiply", {"a": 1234, "b": 5678}),
    "Note that I like green tea.": ("note", {"fact": "Likes green tea."}),
}
ENDS = {"/reload": "Reloaded agents/chat.md", "/new": "New conversation", "/count": " in all"}


def respond(request):
    return Say(calls=[CALLS[request.last]]) if request.last in CALLS else "Gladly."


def type_in(chat, lines):
    for line in lines.splitlines():
        if not line.startswith("› "):
            chat.expect(line)
            continue
        end = ENDS.get(line[2:], "Gladly.")
        wanted = chat.text.count(end) + 1
        chat.send(line[2:])
        chat.until(lambda: chat.text.count(end) == wanted, end).prompt()  # noqa: B023


def test_the_chat_grows_in_the_middle_of_a_conversation(workshop, server):
    server.respond = respond
    file = workshop.project / "agents/chat.md"
    steps = re.findall(r"(.*?)^(`{3,})(\w+)\n(.*?)^\2$", PAGE, re.S | re.M)
    with Terminal() as chat:
        chat.prompt()
        for prose, _, kind, code in steps:
            if kind == "text":
                type_in(chat, code)
            elif kind == "sh":
                subprocess.run(code, shell=True, check=True, capture_output=True)
            elif kind == "markdown":
                file.write_text(code)
                chat.expect("agents/chat.md has changed")
            else:
                place = re.search(r"above\s`(.*?)`", prose)[1]
                file.write_text(file.read_text().replace(place, code + place))
    assert workshop("check", "chat").code == 0

    assert len(server.requests) == 8  # There were six messages and two calls; no reload asked.
    before_new = [record["content"] for record in server.requests[-2].messages]
    assert before_new[0].startswith("Answer in one or two sentences.")
    assert before_new[1] == "Hello" and "7006652" in before_new
    system, question = said(server)
    assert system[1].count("- Likes green tea.") == 1 and question[1] == "What do I drink?"

    with Terminal("-c") as chat:
        chat.expect("What do I drink?").prompt().send("/count").expect("1 here, 2 in all")
