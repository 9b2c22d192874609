"""Stops, steering, provider faults, model switches, kills and resumes, in a seeded random order.

Two rules hold throughout: no accepted turn is lost, and no request is one that a strict provider
refuses.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import threading
import time

import pytest
from support.server import Fail, Say
from support.workshop import wait_for

from workshop.engine import follower
from workshop.errors import WorkshopError
from workshop.posts import Post

SEEDS = int(os.environ.get("WORKSHOP_TEST_SEEDS", "2"))
MODELS = ["lab/m", "lab/other", "messages/m", "responses/m"]
AGENT = """
tools.add{ name = 'slow', run = function() time.sleep(0.05) return 'slept' end }
tools.add('bash')
local talk = messages.new()
while true do
  local text, available = user_input()
  if not available then return end
  pcall(models.loop, talk:user(text))
end
"""


class Operator:
    """Holds the run's process, and keeps the turns that it was told are accepted."""

    def __init__(self, workshop, *command):
        self.workshop, self.accepted = workshop, []
        self.start(*command)

    def start(self, *command):
        flags = ("--each-line", "--json", "--allow", "bash")
        self.process = self.workshop.start(*command, *flags, stdin=subprocess.PIPE)
        self.run = json.loads(self.process.stdout.readline())["run"]
        self.is_asked = False
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self):
        for line in self.process.stdout:
            with contextlib.suppress(ValueError):  # cut short by a kill
                event = json.loads(line)
                if event["kind"] in ("user_input", "assistant_reply", "round_stopped"):
                    self.accepted.append(event["text"])
                elif event["kind"] in ("input_requested", "input_taken"):
                    self.is_asked = event["kind"] == "input_requested"

    def post(self, *fields):
        journal = self.workshop.journal()
        with contextlib.suppress(WorkshopError):
            asyncio.run(follower.send(journal, journal.find(self.run), Post(*fields)))

    def kill(self):
        self.process.kill()
        self.reader.join()
        self.process.wait()


def unreliable(chance):
    numbers = itertools.count()

    def respond(request):
        text = f"<reply {next(numbers)}>"
        if request.last.endswith("<last>"):
            return text
        calls = [("slow", {}), ("bash", {"command": "sleep 0.05"}), ("slow", "{"), ("none", {})]
        return chance.choice(
            [
                Say(text),
                Say(text, thinking="hm", chunks=4, chunk_delay=0.02),
                Say(text, hang=True),
                Say(text, finish="length"),
                Say(text, calls=chance.sample(calls, 2), thinking="hm"),
                Say(calls=chance.sample(calls, 1)),
                Say(text, cut=True),
                Say(""),
                Fail(400, "not this one"),
                Fail(429, "later", {"Retry-After": "0"}),
            ]
        )

    return respond


@pytest.mark.parametrize(("sent", "refusals"), [(b"", 0), (b'{"mo', 0), (b'{"model"', 1)])
def test_only_a_request_that_arrived_whole_counts_as_refused(server, sent, refusals):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(b"POST /v1/messages HTTP/1.1\r\nContent-Length: 8\r\n\r\n" + sent)
        client.shutdown(socket.SHUT_WR)
        client.makefile("rb").read()
    assert len(server.refused) == refusals


@pytest.mark.parametrize("seed", range(SEEDS))
def test_nothing_accepted_is_lost_and_nothing_sent_is_refused(workshop, server, seed):
    chance = random.Random(seed)
    workshop.configure(f"""
        [providers.messages]
        api = "anthropic"
        base_url = "{server.url}"
        [providers.responses]
        api = "openai-responses"
        base_url = "{server.url}/v1"
    """)
    workshop.agent(AGENT)
    server.script("<ready>")  # an unattended chat whose first round fails takes no more input
    server.respond = unreliable(random.Random(seed))
    operator = Operator(workshop, "run", "test", "<first>")
    wait_for(lambda: operator.is_asked)

    for step in range(80):
        action = chance.choices(["message", "queue", "stop", "model", "kill"], [12, 3, 8, 3, 1])[0]
        if action == "kill":
            operator.kill()
            operator.start("resume", operator.run)
        else:
            operator.post(action, chance.choice(MODELS) if action == "model" else f"<line {step}>")
        time.sleep(chance.random() / 7)

    wait_for(lambda: operator.post("stop") or operator.is_asked)
    operator.post("message", "<last>")
    wait_for(lambda: server.requests[-1].last.endswith("<last>") and operator.is_asked)
    operator.kill()

    assert server.refused == []
    sent, at = "".join(message["content"] for message in server.requests[-1].messages), 0
    turns = operator.accepted[: operator.accepted.index("<last>")]
    for text in turns:
        assert text in sent[at:], f"{text} was lost"
        at = sent.index(text, at) + len(text)
    assert len(turns) > 10
    assert workshop("replay", operator.run).code == 0
